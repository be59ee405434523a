"""The experiment of Montecchio, Roy and Pachet (2020), from three data sets to Table 1."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from msaf_skip.datasets.importing import link_audio
from msaf_skip.datasets.layout import Track, list_tracks
from msaf_skip.datasets.leakage import check_roles_disjoint
from msaf_skip.detectors.skipprofile_nn import require_enough_skips
from msaf_skip.detectors.song import Song
from msaf_skip.errors import MsafSkipError
from msaf_skip.evaluation.columns import PAPER_ROWS
from msaf_skip.evaluation.cross_validation import PAPER_CROSS_VALIDATED_ID, assign_folds
from msaf_skip.evaluation.formatting import list_table_paths
from msaf_skip.evaluation.pipeline import find_unrunnable_systems
from msaf_skip.evaluation.result import LeftOut, Table1
from msaf_skip.evaluation.systems import parse_systems
from msaf_skip.evaluation.table1 import table1
from msaf_skip.networks.devices import find_device
from msaf_skip.skips.profile import CatalogueEntry, hash_profile_source, write_profile
from msaf_skip.training.examples import load_cached_spectra
from msaf_skip.training.recipe import train_paper_networks
from msaf_skip.training.stages.skipprofile import read_annotated_profile
from msaf_skip.training.train import train
from msaf_skip.training.validation import check_song
from msaf_skip.util.cache import get_cache_path
from msaf_skip.util.files import PathLike, is_file, write_text
from msaf_skip.util.overwrite_guard import OverwriteGuard
from msaf_skip.util.parallel import run_batch

_CACHE_DIRECTORY_NAME = "reproduce_cache"
_TOP100_LEAKAGE_NOTE = (
    "As in the paper, the weak labels come from a skipprofile-nn that was trained on these songs' "
    "skips and references; no network was trained on their audio."
)


@dataclass(frozen=True)
class Reproduction:
    """The table, the trained weights by id, and the errors of unusable training songs."""

    table: Table1
    weights: dict[str, Path]
    failures: list[MsafSkipError]


@dataclass(frozen=True)
class _Roles:
    """The tracks in each of the paper's data sets. `labeller` is what trains `skipprofile-nn`."""

    salami: Sequence[Track]
    top100: Sequence[Track]
    sp20k: Sequence[Track] = ()
    labeller: Sequence[Track] = ()
    labeller_uses_top100: bool = False

    @property
    def network_ids(self) -> tuple[str, ...]:
        """The networks that these tracks can train."""
        from_skips = ("skipprofile-nn", "audio-nn-skip-profiles") if self.sp20k else ()
        return (*from_skips, "audio-nn-finetune", "audio-nn-salami")


def reproduce(
    salami: PathLike,
    sp20k: PathLike | None,
    top100: PathLike,
    out_dir: PathLike,
    *,
    algorithms: Sequence[str] | None = None,
    steps: int | None = None,
    paper_schedule: bool = False,
    licence: str | None = None,
    note: str = "",
    seed: int = 0,
    device: str = "cpu",
    overwrite: bool = False,
    n_jobs: int = -1,
    on_progress: Callable[[str], object] = lambda _message: None,
) -> Reproduction:
    """Train the paper's networks and write Table 1. An interrupted run resumes.

    The data sets are only read.

    Parameters
    ----------
    salami : path
        A data set with audio and references. If at least half of its songs also have skip
        profiles, they train `skipprofile-nn`. Otherwise `top100` does, as in the paper.
    sp20k : path or None
        A data set with audio and skip profiles. Without it, only `audio-nn-salami` is trained,
        and `audio-nn-finetune` from the shipped weights.
    top100 : path
        The data set to score on.
    out_dir : path
        The directory for `weights/` and for the output of `table1`.
    algorithms : list of str, optional
        The table's rows. By default, those of the paper for which `top100` has the inputs.
    steps, paper_schedule, licence
        As for `train`.
    note, seed, device, overwrite, n_jobs
        As for `table1`.
    on_progress : callable
        Called with a message after each step.

    Returns
    -------
    Reproduction

    Examples
    --------
    >>> reproduce("salami", None, "harmonix", "results").table.summary  # doctest: +SKIP
    """
    output_directory = Path(out_dir)
    weights_directory = output_directory / "weights"
    systems = parse_systems(algorithms or PAPER_ROWS)
    find_device(device)
    roles = _assign_roles(Path(salami), Path(sp20k) if sp20k else None, Path(top100))
    requested = [system.name for system in systems] if algorithms else []
    unrunnable = find_unrunnable_systems(systems, roles.top100, requested)
    runnable = {system.name for system in systems} - unrunnable.keys()
    cross_validate = PAPER_CROSS_VALIDATED_ID in runnable and (
        roles.labeller_uses_top100 or not sp20k
    )
    if cross_validate:  # Rejects too few songs before any training
        assign_folds(_select_tracks(roles.top100, "skip_profile"), seed)
    schedule: dict[str, Any] = {"steps": steps, "paper_schedule": paper_schedule}
    settings: dict[str, Any] = {"seed": seed, "device": device, "n_jobs": n_jobs}
    guard = OverwriteGuard(filter(None, (salami, sp20k, top100)), overwrite=overwrite)
    guard.check_writable(*(weights_directory / f"{name}.safetensors" for name in roles.network_ids))
    OverwriteGuard([top100], overwrite=overwrite).check_writable(
        *list_table_paths(output_directory)
    )

    with _lock_output_directory(output_directory) as cache_directory:
        roles, failures = _exclude_unreadable_tracks(roles, n_jobs, on_progress)
        weights = {}
        for path in _train_networks(
            roles, cache_directory, licence=licence, **schedule, **settings
        ):
            weights[path.stem] = weights_directory / path.name
            guard.write_bytes(weights[path.stem], path.read_bytes())
            on_progress(f"Wrote {weights[path.stem]}")
        if not algorithms:
            for name, reason in unrunnable.items():
                on_progress(str(LeftOut("row", name, reason)))
            trained_ids = {*weights, PAPER_CROSS_VALIDATED_ID}
            systems = [
                system
                for system in systems
                if system.name in runnable and trained_ids.issuperset(system.network_ids)
            ]
        table = table1(
            top100,
            output_directory,
            algorithms=systems,
            weights=weights_directory,
            cross_validate=[PAPER_CROSS_VALIDATED_ID] if cross_validate else False,
            fold_schedule=schedule if cross_validate else None,
            overwrite=overwrite,
            search_baseline="baseline" in runnable,
            published=True,
            note=f"{note} {_TOP100_LEAKAGE_NOTE}".strip() if roles.labeller_uses_top100 else note,
            **settings,
        )
    return Reproduction(table, weights, failures)


def _assign_roles(salami: Path, sp20k: Path | None, top100: Path) -> _Roles:
    training_tracks = _require_tracks("salami", salami, "audio", "reference")
    referenced = _require_tracks("top100", top100, "reference")
    # Annotation sets often come with part of their audio. The other songs have no role.
    test_tracks = [track for track in referenced if track.audio or track.skip_profile]
    if not test_tracks:
        raise MsafSkipError(f"top100={top100}: no track has audio or a skip profile")
    roles = _Roles(training_tracks, test_tracks)
    if sp20k:
        roles = replace(
            roles,
            sp20k=_require_tracks("sp20k", sp20k, "audio", "skip_profile"),
            labeller=_select_tracks(training_tracks, "skip_profile"),
        )
        if 2 * len(roles.labeller) < len(training_tracks):
            labeller = _require_tracks("top100", top100, "reference", "skip_profile")
            roles = replace(roles, labeller=labeller, labeller_uses_top100=True)
    check_roles_disjoint({"SALAMI": roles.salami, "SP20k": roles.sp20k, "TOP100": roles.top100})
    return roles


def _select_tracks(tracks: Sequence[Track], *inputs: str) -> list[Track]:
    return [track for track in tracks if all(getattr(track, name) for name in inputs)]


def _require_tracks(parameter: str, dataset: Path, *inputs: str) -> list[Track]:
    if tracks := _select_tracks(list_tracks(dataset), *inputs):
        return tracks
    names = " and its ".join(name.replace("_", " ") for name in inputs)
    raise MsafSkipError(f"{parameter}={dataset}: no track has its {names}")


def _exclude_unreadable_tracks(
    roles: _Roles, n_jobs: int, on_progress: Callable[[str], object]
) -> tuple[_Roles, list[MsafSkipError]]:
    """Read every training track first, so that one bad file cannot abort the training."""
    failures: list[MsafSkipError] = []
    readable: dict[str, Any] = {}
    for role, check, purpose in (
        ("salami", partial(check_song, algorithm="audio-nn-salami"), "as SALAMI"),
        ("labeller", _check_labeller_track, "for skipprofile-nn"),
        ("sp20k", _check_sp20k_track, "as SP20k"),
    ):
        if not (tracks := getattr(roles, role)):
            continue
        batch = run_batch(check, tracks, title=f"Reading songs {purpose}", n_jobs=n_jobs)
        failures += batch.failures
        readable[role] = [track for track, _ in batch.done]
        if not readable[role]:
            raise MsafSkipError(
                f"{tracks[0].root}: all {len(tracks)} tracks failed to load {purpose}; "
                f"last error: {failures[-1]}"
            )
        counts = f"{len(readable[role])} of {len(tracks)}"
        on_progress(f"Using {counts} songs of {_get_dataset_name(tracks)} {purpose}")
    return replace(roles, **readable), failures


def _check_labeller_track(track: Track) -> None:
    check_song(track, "skipprofile-nn")
    read_annotated_profile(track, level="structural")


def _check_sp20k_track(track: Track) -> None:
    assert track.audio
    song = Song.from_spectra(load_cached_spectra(track.audio), skip_profile=track.skip_profile)
    require_enough_skips(song.profile, song.name)


def _get_dataset_name(tracks: Sequence[Track]) -> str:
    return tracks[0].root.resolve().name


@contextmanager
def _lock_output_directory(directory: Path) -> Iterator[Path]:
    """Exclude a concurrent run, whose weights could enter the table. Yield the cache directory."""
    cache_directory = directory / _CACHE_DIRECTORY_NAME
    write_text(cache_directory / ".gitignore", "*\n")
    try:
        lock = FileLock(cache_directory / "lock").acquire(blocking=False)
    except Timeout as error:
        raise MsafSkipError(f"out_dir={directory} is locked by another process") from error
    with lock:
        yield cache_directory


def _train_networks(roles: _Roles, cache_directory: Path, **settings: Any) -> Iterator[Path]:
    directory = cache_directory / "weights"
    if roles.sp20k:
        sp20k = _link_dataset(roles.sp20k, cache_directory)
        yield from train_paper_networks(roles.salami, sp20k, roles.labeller, directory, **settings)
        return
    for algorithm in roles.network_ids:
        path = directory / f"{algorithm}.safetensors"
        train(roles.salami, algorithm, path, **settings)
        yield path


def _link_dataset(tracks: Sequence[Track], cache_directory: Path) -> Path:
    """Return a data set of links to `tracks`, so that the weak labels go outside the user's."""
    cache_key = [
        (track.id, str(track.audio.resolve()), hash_profile_source(track.skip_profile))
        for track in tracks
        if track.audio and track.skip_profile
    ]
    dataset = get_cache_path(cache_directory, cache_key, "") / _get_dataset_name(tracks)
    for track in tracks:
        assert track.audio and track.skip_profile
        audio = dataset / "audio" / track.audio.name
        profile = dataset / "skip_profiles" / f"{track.id}.csv"
        if is_file(audio) and is_file(profile):
            continue
        link_audio(track.audio, audio)
        if isinstance(track.skip_profile, CatalogueEntry):
            write_profile(profile, track.skip_profile.read())
        else:
            link_audio(track.skip_profile, profile)
    return dataset
