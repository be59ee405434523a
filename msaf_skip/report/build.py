"""`write_report`: select each song's algorithms, render the songs, and write index.html."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msaf_skip.datasets.discovery import is_dataset
from msaf_skip.datasets.layout import Track
from msaf_skip.datasets.names import assign_saved_names
from msaf_skip.detectors.registry import DETECTORS
from msaf_skip.errors import MsafSkipError
from msaf_skip.evaluation.result import Table1, read_table1
from msaf_skip.evaluation.significance import HUMAN
from msaf_skip.evaluation.systems import HumanSystem, Specs, System, parse_systems
from msaf_skip.report.index_page import get_ranking_score, group_track_scores, render_index_page
from msaf_skip.report.inputs import FILES_DIRECTORY, deduplicate_errors, find_tracks, read_trend
from msaf_skip.report.song_page import SongListItem, SongTask, write_song
from msaf_skip.util.files import (
    PathLike,
    is_file,
    list_directory,
    to_path_list,
    translate_os_errors,
)
from msaf_skip.util.overwrite_guard import OverwriteGuard
from msaf_skip.util.parallel import raise_failures, run_batch

_CACHE_DIRECTORY = "report_cache"
# The first of these for which a song has the inputs is featured: drawn on its spectrogram.
_DEFAULT_ALGORITHMS = ("structure-nn", "structure-skip-nn", "skipprofile-nn")
_SONG_FILE_PATTERN = re.compile(r"[0-9a-f]{16}\.\w+")


@dataclass(frozen=True)
class Report:
    """The result of `write_report`.

    Attributes
    ----------
    page : Path
        The path of ``index.html``.
    n_songs : int
        The number of songs on the page.
    failures : list of MsafSkipError
        An error for each input that could not be shown.
    """

    page: Path
    n_songs: int
    failures: list[MsafSkipError]

    def __str__(self) -> str:
        songs = "the song" if self.n_songs == 1 else f"{self.n_songs} songs"
        return f"To see and hear {songs}, open {self.page.absolute().as_uri()}"


def write_report(
    inputs: PathLike | Sequence[PathLike] | Table1,
    out_dir: PathLike,
    *,
    algorithms: Specs | None = None,
    estimates: Mapping[str, PathLike] | None = None,
    weights: PathLike | None = None,
    skip_profile: PathLike | None = None,
    reference: PathLike | None = None,
    catalogue: PathLike | None = None,
    note: str = "",
    overwrite: bool = False,
    device: str = "cpu",
    n_jobs: int = -1,
) -> Report:
    """Write ``index.html`` and `report_files`. Song errors raise only if every song fails.

    Parameters
    ----------
    inputs : path, list of paths or Table1
        Audio files or skip profiles, directories and globs; or one data set, which is scored if it
        has references; or the result of `table1`, or the directory that it wrote.
    out_dir : path
        The directory to write to.
    algorithms : list or dict, optional
        Ids or functions, as `table1` takes them. The first is drawn on the spectrogram, with its
        likelihood and its losses.
    estimates : dict, optional
        For a data set with references: directories of saved predictions, by row name.
    weights : path, optional
        A directory of ``<id>.safetensors``, or one such file, to replace the shipped weights.
    skip_profile, reference : path, optional
        A single song's profile, and its sections in any file that `load` reads.
    catalogue : path, optional
        The profiles that losses are compared with. By default, the inputs' and their data set's.
    note : str
        A caption at the top of the page.
    overwrite : bool
        Also replace a page that someone wrote or edited, or that shows other inputs.
    device : str
        The device that runs the networks.
    n_jobs : int
        The number of processes; -1 uses every core.

    Returns
    -------
    Report
        The `page`, its `n_songs`, and the `failures` of the songs that are not on it.

    Examples
    --------
    >>> write_report(["album"], "report", algorithms=["structure-nn", "olda"])  # doctest: +SKIP
    """
    page = Path(out_dir, "index.html")
    files_directory, cache_directory = (
        page.with_name(FILES_DIRECTORY),
        page.with_name(_CACHE_DIRECTORY),
    )
    paths, table = _resolve_inputs(inputs)
    guard = OverwriteGuard(paths, overwrite=overwrite)
    guard.check_writable(page)
    tracks, failures = find_tracks(paths, skip_profile, reference)
    needs_scoring = (
        not table and any(map(is_dataset, paths)) and any(track.reference for track in tracks)
    )
    has_explicit_rows = bool(algorithms or estimates)
    if estimates and not needs_scoring:
        raise MsafSkipError("estimates= requires a data set with references as the only input")
    trend, catalogue_failures = read_trend(tracks, catalogue, n_jobs)
    if needs_scoring:
        from msaf_skip.evaluation.table1 import table1

        table = table1(
            paths[0],
            cache_directory,
            algorithms=algorithms,
            estimates=estimates,
            weights=weights,
            l_measure=False,  # Slower than all other scores together
            note=note,
            device=device,
            overwrite=True,  # The output directory is a cache
            n_jobs=n_jobs,
        )
        if has_explicit_rows:  # The table has exactly the requested rows, in their order
            algorithms = list(table.summary["algorithm"].unique())
    if table:
        tasks, plan_failures = _plan_scored_songs(tracks, table, algorithms or [], weights, device)
    else:
        tasks, plan_failures = _plan_songs(tracks, algorithms or [], weights, device)
    write_files = partial(
        write_song, trend=trend, files_directory=files_directory, cache_directory=cache_directory
    )
    batch = run_batch(write_files, tasks, title="Drawing", n_jobs=n_jobs)
    failures += plan_failures + batch.failures
    if not (songs := batch.results):
        raise_failures(failures or [MsafSkipError("the inputs contain no songs to show")])
    html = render_index_page(
        songs,
        table,
        featured=next((task.featured for task in tasks if task.scores), ""),
        failed_ids=[task.track.id for task, _ in batch.failed],
        saved_names=assign_saved_names(tracks),
        note=note or (table.note if table else ""),
        expanded=has_explicit_rows,
    )
    guard.write_text(page, html)
    _remove_stale_files(files_directory, songs)
    return Report(page, len(songs), deduplicate_errors(failures + catalogue_failures))


def _resolve_inputs(
    inputs: PathLike | Sequence[PathLike] | Table1,
) -> tuple[list[PathLike], Table1 | None]:
    """Return the paths that contain the songs, and their table if `inputs` is one or names one."""
    if isinstance(inputs, Table1):
        return [inputs.dataset], inputs
    paths = to_path_list(inputs)
    if len(paths) == 1 and is_file(Path(paths[0], "table1.json")):
        return _resolve_inputs(read_table1(paths[0]))
    return paths, None


def _plan_songs(
    tracks: Sequence[Track], requested: Specs, weights: PathLike | None, device: str
) -> tuple[list[SongTask], list[MsafSkipError]]:
    """Assign each track the algorithms for which it has the inputs. Having none is a failure."""
    candidates = parse_systems(requested or _list_default_algorithms(weights))
    if any(isinstance(system, HumanSystem) for system in candidates):
        raise MsafSkipError(f"algorithm {HUMAN!r} requires a data set with references")
    names_by_track = [
        [system.name for system in candidates if _has_inputs(track, system)] for track in tracks
    ]
    used_names = {name for names in names_by_track for name in names}
    systems = {
        system.name: system.load_weights(weights, device)
        for system in candidates
        if system.name in used_names
    }
    tasks, failures = [], []
    for track, names in zip(tracks, names_by_track, strict=True):
        if names:
            tasks.append(SongTask(track, names[0], {name: systems[name] for name in names}))
        elif source := track.audio or track.skip_profile:
            failures.append(_make_missing_input_error(source, candidates[0]))
    if tasks and requested:
        failures += [
            _make_missing_input_error("every song", system)
            for system in candidates
            if system.name not in systems
        ]
    return tasks, failures


def _plan_scored_songs(
    tracks: Sequence[Track],
    table: Table1,
    requested: Specs,
    weights: PathLike | None,
    device: str,
) -> tuple[list[SongTask], list[MsafSkipError]]:
    """Plan the tracks that `table` scored, with its estimates, and then those that it skipped.

    `requested` selects rows, by their names or by the specs that `table1` was given.
    """
    summary = table.summary[table.summary["level"] == table.summary["level"].iloc[0]]
    ranked_names = list(summary.sort_values(get_ranking_score(table), ascending=False)["algorithm"])
    shown_names = _resolve_row_names(table, requested) or ranked_names
    preference = shown_names if requested else (*_DEFAULT_ALGORITHMS, *ranked_names)
    # The second annotator may lack some tracks, and so is featured last.
    featured = next(name for name in sorted(preference, key=HUMAN.__eq__) if name in ranked_names)
    systems: dict[str, System] = {}
    # A stored name is never run as code. Without the weights, the page only lacks the curve.
    algorithm_ids = {row[featured].algorithm for row in table.estimates.values() if featured in row}
    if featured in DETECTORS and algorithm_ids == {featured}:
        with suppress(MsafSkipError):
            systems[featured] = parse_systems(featured)[0].load_weights(weights, device)
    scores = group_track_scores(table)
    tasks = []
    for track in tracks:
        available = table.estimates.get(track.id, {})
        # A track with only beat annotations has no estimates from rows that track no beats.
        if estimates := {name: available[name] for name in shown_names if name in available}:
            name = featured if featured in estimates else next(iter(estimates))
            track_scores = scores.get(track.id, {})
            tasks.append(SongTask(track, name, systems, estimates, track_scores, table.annotator))
    failed = [exclusion for exclusion in table.left_out if exclusion.failed]
    attempted_ids = {*table.estimates, *(item.name for item in failed if item.kind == "track")}
    tasks += [
        SongTask(track, featured, systems)
        for track in tracks
        if systems and track.id not in attempted_ids and _has_inputs(track, systems[featured])
    ]
    messages = list(map(str, failed)) + [
        f"{table.dataset}: track {track_id} was scored but no longer exists"
        for track_id in sorted(table.estimates.keys() - {track.id for track in tracks})
    ]
    return tasks, list(map(MsafSkipError, messages))


def _list_default_algorithms(weights: PathLike | None) -> Sequence[str]:
    """Return the default algorithms or, with `weights`, those of them that it has a file for."""
    if weights is None:
        return _DEFAULT_ALGORITHMS
    names = [name for name in _DEFAULT_ALGORITHMS if is_file(Path(weights, f"{name}.safetensors"))]
    return names or _DEFAULT_ALGORITHMS[:1]


def _resolve_row_names(table: Table1, requested: Specs) -> list[str]:
    """Return the names of the requested rows, without those that `table` excluded."""
    scored_names = set(table.summary["algorithm"])
    known_names = scored_names | {item.name for item in table.left_out if item.kind == "row"}
    specs = (
        [requested]
        if isinstance(requested, str | System) or callable(requested)
        else list(requested)
    )
    names = [spec for spec in specs if isinstance(spec, str) and spec in known_names]
    if len(names) < len(specs):
        try:
            names = [system.name for system in parse_systems(requested)]
        except MsafSkipError:
            names = list(map(str, specs))
    for name in names:
        if name not in known_names:
            raise MsafSkipError(f"the table has no row {name}; add it with table1")
    return [name for name in names if name in scored_names]


def _has_inputs(track: Track, system: System) -> bool:
    return not system.list_missing_inputs(track) and bool(track.audio or track.skip_profile)


def _make_missing_input_error(source: object, system: System) -> MsafSkipError:
    inputs = " and ".join(name.replace("_", " ") for name in system.required_inputs)
    return MsafSkipError(f"{source}: lacks an input of {system.name}, which needs the {inputs}")


def _remove_stale_files(files_directory: Path, songs: Sequence[SongListItem]) -> None:
    """Delete an earlier report's songs, so that sharing this one does not share their audio."""
    current_names = {name for song in songs for name in song.file_names}
    for file in list_directory(files_directory):
        if file.name not in current_names and _SONG_FILE_PATTERN.fullmatch(file.name):
            with translate_os_errors(file, "written"):
                file.unlink()
