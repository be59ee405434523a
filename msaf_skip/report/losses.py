"""`find_losses` and its result: the sections in which songs lose listeners."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from msaf_skip.detectors.options import DetectorOptions
from msaf_skip.display.plot import FIGURE_SUFFIXES, render_figure
from msaf_skip.errors import MsafSkipError, format_truncated_list, make_invalid_choice_error
from msaf_skip.report import loss_formatting, loss_plots, loss_tables
from msaf_skip.report.inputs import deduplicate_errors, list_trend_sources, read_trend
from msaf_skip.report.loss_formatting import TableBlock
from msaf_skip.report.loss_inputs import (
    NO_AUDIO,
    REFERENCE,
    InMemoryProfiles,
    LossSong,
    ProfileSet,
    SectionFinder,
    Sections,
    SongSkipped,
    Titles,
    assign_sections,
    is_in_memory,
    list_tracks_without_audio,
    load_profiles,
    read_titles,
    reject_logs,
    require_group_column,
    resolve_other_mix,
    resolve_songs,
)
from msaf_skip.segmentation import Segmentation
from msaf_skip.skips.catalogue import parse_groups
from msaf_skip.skips.comparisons import OPENING_COLUMNS, GroupComparison, rank_songs
from msaf_skip.skips.drops import rank_drops
from msaf_skip.skips.losses import Trend, compute_retention
from msaf_skip.skips.profile import CatalogueEntry, get_profile_file
from msaf_skip.util.files import PathLike, to_path_list
from msaf_skip.util.overwrite_guard import OverwriteGuard
from msaf_skip.util.parallel import BatchResult, raise_failures, run_batch
from msaf_skip.util.text import format_csv

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_RANKINGS = (*OPENING_COLUMNS, "drops", "level")
_MAX_LISTED_TRACKS = 10
_MAX_NOTEBOOK_TABLES = 5


@dataclass(frozen=True, eq=False)
class Losses:
    """The result of `find_losses`. It prints as text, and displays as tables in a notebook.

    Attributes
    ----------
    table : DataFrame
        `track_id`, `title` if titles were given, and `sections`, which names their source; then
        the columns of `section_losses`. With `by` or `against`, those are replaced by the two
        sides' counts and their `difference`. With `rank`, it is the ranked table.
    failures : list of MsafSkipError
        An error for each invalid input.
    skipped : dict
        The reason, by track id, for each track that lacks audio, a profile, sections or skips.
    notes : list of str
        One line that lists the skipped tracks, and any notes from counting a log.
    totals : DataFrame or None
        With `by`, each comparison over whole songs and across all of them.
    """

    table: pd.DataFrame
    failures: list[MsafSkipError]
    skipped: dict[str, str]
    notes: list[str]
    totals: pd.DataFrame | None
    _rows: pd.DataFrame = field(repr=False)
    _rank: str | None = field(repr=False)
    _songs: Mapping[str, LossSong] = field(repr=False)
    _trend: Trend | None = field(repr=False)
    _make_guard: Callable[..., OverwriteGuard] = field(repr=False)

    @cached_property
    def drops(self) -> pd.DataFrame:
        """The drops that are significant after correction for all songs, the largest first."""
        self._get_trend("drops")
        return rank_drops(self._rows)

    @cached_property
    def levels(self) -> pd.DataFrame:
        """A row for each song, from the highest overall `level` to the lowest."""
        self._get_trend("levels")
        return _rank_levels(self._rows)

    def get_retention(self, track_id: str) -> pd.DataFrame:
        """Return a song's `retention` at each `time`, and the catalogue's, as `expected`."""
        trend = self._get_trend("a retention curve")
        rows, song = self._select_song(track_id), self._songs[str(track_id)]
        sections = Segmentation(np.append(rows["start"], rows["end"].iloc[-1]), list(rows["label"]))
        return compute_retention(song.read_profile(), sections, trend, song.profile_name)

    def plot(self) -> Figure:
        """Draw the table on a new figure. Of many songs, it shows those with the worst findings."""
        import matplotlib.pyplot as plt

        return self._draw_table(plt.figure(layout="constrained"))

    def plot_retention(self, track_id: str | None = None) -> Figure:
        """Draw a song's retention curve. By default, draw those of the songs that `plot` shows."""
        import matplotlib.pyplot as plt

        curves = self._list_retention_curves(track_id)
        return loss_plots.draw_retention(plt.figure(layout="constrained"), curves)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the plot to a PNG, SVG or PDF file, or the table as CSV for any other suffix."""
        if Path(path).suffix.lower() in FIGURE_SUFFIXES:
            self._save_figure(path, self._draw_table, overwrite)
            return
        decimals = {name: 6 for name in self.table if not name.endswith("_value")}
        csv = format_csv(self.table.round(decimals))
        self._make_guard(overwrite=overwrite).write_text(path, csv)

    def save_retention(
        self, path: PathLike, track_id: str | None = None, *, overwrite: bool = False
    ) -> None:
        """Write the figure of `plot_retention` to a PNG, SVG or PDF file."""
        _validate_figure_path(path)
        curves = self._list_retention_curves(track_id)
        self._save_figure(path, partial(loss_plots.draw_retention, curves=curves), overwrite)

    def format_tables(self) -> str:
        """Return the tables as text, without the `notes`."""
        return "\n\n".join(block.to_text() for block in self._build_blocks(self._rows))

    def __str__(self) -> str:
        return "\n".join([self.format_tables(), *self.notes])

    def _repr_html_(self) -> str:
        rows, notes = self._rows, self.notes
        if self._rank is None:
            rows, description = loss_plots.select_clearest(rows, _MAX_NOTEBOOK_TABLES)
            notes = [f"{description}; `table` has all of them.", *notes] if description else notes
        tables = "".join(block.to_html() for block in self._build_blocks(rows))
        return tables + "".join(f"<p>{escape(note)}</p>" for note in notes)

    def _build_blocks(self, rows: pd.DataFrame) -> list[TableBlock]:
        """Format `rows` by song, followed by the tables that cover all songs."""
        song_count = len(self._songs)
        if self._rank in OPENING_COLUMNS:
            return [loss_formatting.format_openings(self.table)]
        if self._rank == "level":
            return [loss_formatting.format_levels(self.table)]
        if self._rank == "drops":
            return [loss_formatting.format_drops(self.table, self._rows)]
        if self._trend is None:
            blocks = loss_formatting.format_differences(rows)
            if self.totals is not None and song_count > 1:
                blocks.append(loss_formatting.format_totals(self.totals))
            return blocks
        blocks = loss_formatting.format_sections(rows)
        if song_count > 1:
            blocks.append(loss_formatting.format_drops(self.drops, self._rows))
        return blocks

    def _draw_table(self, figure: Figure) -> Figure:
        if self._rank in OPENING_COLUMNS:
            return loss_plots.draw_openings(figure, self.table, self._rank)
        if self._rank == "level":
            return loss_plots.draw_levels(figure, self.table)
        if self._trend is None:
            return loss_plots.draw_differences(figure, self._rows)
        return loss_plots.draw_sections(figure, self._rows)

    def _save_figure(
        self, path: PathLike, draw: Callable[[Figure], Figure], overwrite: bool
    ) -> None:
        from matplotlib.figure import Figure

        image = render_figure(draw(Figure(layout="constrained")), Path(path).suffix)
        self._make_guard(overwrite=overwrite).write_bytes(path, image)

    def _list_retention_curves(self, track_id: str | None) -> list[loss_plots.RetentionCurve]:
        self._get_trend("a retention curve")
        if track_id is None:
            rows, _ = loss_plots.select_clearest(self._rows)
        else:
            rows = self._select_song(track_id)
        return [
            (song_rows, self.get_retention(str(song_id)))
            for song_id, song_rows in rows.groupby("track_id", sort=False)
        ]

    def _select_song(self, track_id: str) -> pd.DataFrame:
        if str(track_id) not in self._songs:
            reason = self.skipped.get(track_id) or f"it has {format_truncated_list(self._songs)}"
            raise MsafSkipError(f"track_id={track_id!r} is not in the result: {reason}")
        return self._rows[self._rows["track_id"] == str(track_id)]

    def _get_trend(self, subject: str) -> Trend:
        if self._trend is None:
            raise _make_trend_required_error(subject)
        return self._trend


def find_losses(
    inputs: PathLike | Sequence[PathLike] | InMemoryProfiles,
    *,
    algorithm: str | None = None,
    sections: Sections | None = None,
    skip_profile: PathLike | InMemoryProfiles | None = None,
    catalogue: PathLike | InMemoryProfiles | None = None,
    by: str | None = None,
    groups: str | Sequence[str] | None = (),
    against: PathLike | None = None,
    against_sections: PathLike | None = None,
    rank: str | None = None,
    titles: Titles | None = None,
    out: PathLike | None = None,
    plot: PathLike | None = None,
    retention: PathLike | None = None,
    overwrite: bool = False,
    weights: PathLike | None = None,
    n_jobs: int = -1,
) -> Losses:
    """Find the sections that lose listeners, compared with the catalogue, a group or another mix.

    Parameters
    ----------
    inputs : path, list of paths, DataFrame or dict
        Audio files or skip profiles, directories and globs, a Parquet catalogue, or one data set.
        Or profiles in memory: a DataFrame of plays, the result of `make_profiles`, a dict from
        track id to `SkipProfile`, or one `SkipProfile`.
    algorithm : str, optional
        The detector that finds the sections, or "reference" for a data set's annotations.
        By default `structure-nn` or, without audio, `skipprofile-nn`.
    sections : path, Segmentation, dict or DataFrame, optional
        A single song's sections, as a `Segmentation` or a JAMS, JSON or label file; a dict of
        those by track id; or a DataFrame of `track_id`, `start`, `end` and `label`.
    skip_profile : path, DataFrame or dict, optional
        For audio inputs: a single song's profile, a catalogue, or profiles in memory.
    catalogue : path, DataFrame or dict, optional
        The profiles to compare with. By default, the inputs' and those stored with them.
    by : str, optional
        Compare groups of each song's plays: "region", "day", or any other column that the log was
        counted by, such as "device".
    groups : str or list of str, optional
        With `by`, the groups to compare: "SE", "SE,NO", "2024-05-01" or "2024-05-01..2024-05-07".
        By default, each value of the column.
    against : str or path, optional
        With `by`, the group to compare them with; by default, the others. Without `by`, another
        mix's audio or skip profile.
    against_sections : path, optional
        That mix's sections. By default they are found as the first mix's are.
    rank : {"drops", "level", "intro", "chorus"}, optional
        Return a ranked table: of the worst drops, or of the songs by their overall level, by the
        loss in their intro, or by the loss before their first chorus.
    titles : path, DataFrame or dict, optional
        A table of `track_id` and `title`, or a mapping from track id to title.
    out, plot, retention : path, optional
        A CSV file for the table, and PNG, SVG or PDF files for its plot and for retention curves.
    overwrite : bool
        Also replace files that someone wrote or edited, and other inputs' results.
    weights : path, optional
        Weights to use instead of the shipped ones.
    n_jobs : int
        The number of processes; -1 uses every core.

    Returns
    -------
    Losses
        The `table`, `drops` and `levels`. A song's error is raised only if no song succeeds.

    Examples
    --------
    >>> print(find_losses("song.mp3", skip_profile="all.parquet"))  # doctest: +SKIP
    >>> find_losses("all.parquet", titles="titles.csv").drops  # doctest: +SKIP
    >>> find_losses(plays, by="device").totals  # doctest: +SKIP
    >>> find_losses("radio.mp3", against="album.mp3").plot()  # doctest: +SKIP
    """
    groups = [groups] if isinstance(groups, str) else list(map(str, groups or ()))
    mix = against if by is None else None
    _validate_analysis(catalogue, by, groups, mix, against_sections, rank)
    needs_labels = mix is not None or rank in OPENING_COLUMNS
    needs_trend = by is None and not needs_labels
    outputs = _validate_outputs(out, plot, retention)
    if retention is not None and not needs_trend:
        raise _make_trend_required_error("retention=")
    if sections is not None and algorithm not in (None, REFERENCE):
        raise MsafSkipError(f"sections= and algorithm={algorithm} both give sections; pass one")
    finder = SectionFinder(
        algorithm if sections is None else REFERENCE, DetectorOptions(weights=weights), needs_labels
    )
    comparison = None if by is None else _parse_comparison(by, groups, against)
    column = comparison.column if comparison else None

    paths, profiles = _load_inputs(inputs, skip_profile, column, n_jobs)
    peers: Any = load_profiles(catalogue, None, n_jobs) if is_in_memory(catalogue) else catalogue
    reject_logs([profiles, peers, mix, *(paths or ())])
    songs, failures = resolve_songs(paths, profiles)
    songs = assign_sections(songs, sections)
    other_mixes = [] if mix is None else [resolve_other_mix(mix, profiles, against_sections)]
    song_titles = None if titles is None else read_titles(titles, [song.id for song in songs])
    if peers is None and isinstance(profiles, ProfileSet):
        peers = profiles

    read_files = _list_read_files([*songs, *other_mixes], weights, titles, profiles, peers)
    if needs_trend and not isinstance(peers, ProfileSet):
        read_files += map(get_profile_file, list_trend_sources([s.track for s in songs], peers))
    make_guard = partial(_make_guard, paths or profiles, list(dict.fromkeys(read_files)))
    if outputs:
        make_guard(overwrite=overwrite).check_writable(*outputs)

    trend = None
    if comparison:
        require_group_column(songs, comparison.column)
        compute_rows = partial(loss_tables.compute_group_rows, finder, comparison)
    elif other_mixes:
        other_finder = replace(finder, algorithm=algorithm)
        compute_rows = partial(loss_tables.compute_mix_rows, finder, other_mixes[0], other_finder)
    elif needs_labels:
        compute_rows = partial(loss_tables.compute_opening_row, finder)
    else:
        if isinstance(peers, ProfileSet):
            trend = Trend.of(peers.profiles)
        else:
            trend, peer_failures = read_trend([song.track for song in songs], peers, n_jobs)
            failures += peer_failures
        compute_rows = partial(loss_tables.compute_section_rows, finder, trend)
    batch = run_batch(compute_rows, songs, title="Measuring", n_jobs=n_jobs)
    skipped, failures = _separate_skipped(batch, failures, paths or [])
    skipped |= dict.fromkeys(list_tracks_without_audio(paths or [], profiles, songs), NO_AUDIO)

    rows = loss_tables.build_table(batch.results)
    notes = list(profiles.notes) if isinstance(profiles, ProfileSet) else []
    if song_titles is not None:
        rows.insert(1, "title", rows["track_id"].map(song_titles).fillna(rows["track_id"]))
        if not song_titles:
            notes.append(f"titles= has none of the track ids, such as {songs[0].id!r}")
    losses = Losses(
        _rank_rows(rows, rank),
        failures,
        skipped,
        notes + ([_format_skipped(skipped)] if skipped else []),
        comparison.sum_over_songs(rows) if comparison else None,
        _rows=rows,
        _rank=rank,
        _songs={song.id: song for song, _ in batch.done},
        _trend=trend,
        _make_guard=make_guard,
    )
    for path in filter(None, (out, plot)):
        losses.save(path, overwrite=overwrite)
    if retention is not None:
        losses.save_retention(retention, overwrite=overwrite)
    return losses


def _validate_analysis(
    catalogue: object,
    by: str | None,
    groups: Sequence[str],
    mix: PathLike | None,
    against_sections: PathLike | None,
    rank: str | None,
) -> None:
    """Raise unless the arguments select exactly one kind of table."""
    if rank is not None and rank not in _RANKINGS:
        raise make_invalid_choice_error("ranking", rank, _RANKINGS)
    selectors = {"by": by, "against": mix, "rank": rank}
    if rank is None or rank in OPENING_COLUMNS:
        selectors["catalogue"] = None if catalogue is None else "given"
    if len(names := [name for name, value in selectors.items() if value is not None]) > 1:
        raise MsafSkipError(f"{names[0]}= and {names[1]}= select different tables; pass one")
    if groups and by is None:
        raise MsafSkipError(f"groups={groups[0]} requires by= to name its column")
    if against_sections is not None and mix is None:
        raise MsafSkipError(f"against_sections={against_sections} requires against= to name a mix")


def _validate_outputs(
    out: PathLike | None, plot: PathLike | None, retention: PathLike | None
) -> list[PathLike]:
    """Return the outputs that were given."""
    for path in filter(None, (plot, retention)):
        _validate_figure_path(path)
    outputs = [path for path in (out, plot, retention) if path is not None]
    if len(set(map(os.path.realpath, outputs))) < len(outputs):
        raise MsafSkipError("out=, plot= and retention= must be different files")
    return outputs


def _validate_figure_path(path: PathLike) -> None:
    if Path(path).suffix.lower() not in FIGURE_SUFFIXES:
        raise MsafSkipError(f"{path}: a plot's name must end in {', '.join(FIGURE_SUFFIXES)}")


def _make_trend_required_error(subject: str) -> MsafSkipError:
    return MsafSkipError(
        f"{subject} requires the comparison with the catalogue, which by=, against=, rank=intro "
        "and rank=chorus replace"
    )


def _parse_comparison(by: str, groups: Sequence[str], against: object) -> GroupComparison:
    if len(columns := parse_groups(by)) != 1:
        raise MsafSkipError(f"by={by!r} must name one column")
    return GroupComparison(columns[0], groups, None if against is None else str(against))


def _load_inputs(
    inputs: Any, skip_profile: Any, column: str | None, n_jobs: int
) -> tuple[list[PathLike] | None, PathLike | ProfileSet | None]:
    """Return the input paths, or None for inputs in memory, and the source of their profiles."""
    if is_in_memory(inputs):
        if skip_profile is not None:
            raise MsafSkipError("skip_profile= cannot apply, since inputs already has the profiles")
        return None, load_profiles(inputs, column, n_jobs)
    if is_in_memory(skip_profile):
        skip_profile = load_profiles(skip_profile, column, n_jobs)
    paths = to_path_list(inputs)
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise MsafSkipError(
                f"a list of inputs must contain paths, got a {type(path).__name__}; pass one "
                "DataFrame, or a dict of profiles by track id"
            )
    return paths, skip_profile


def _separate_skipped(
    batch: BatchResult[LossSong, Any], failures: list[MsafSkipError], paths: Sequence[PathLike]
) -> tuple[dict[str, str], list[MsafSkipError]]:
    """Return the skipped songs' reasons and the other errors. Raise if no song succeeded."""
    skipped = {
        song.id: error.reason for song, error in batch.failed if isinstance(error, SongSkipped)
    }
    errors = [error for error in batch.failures if not isinstance(error, SongSkipped)]
    errors = deduplicate_errors(errors + failures)
    if not batch.done:
        reject_logs(paths, search_directories=True)
        raise_failures(errors)
        if not batch.failures:
            raise MsafSkipError("the inputs contain no skip profiles")
        summary = f". {_format_skipped(skipped)}" if len(skipped) > 1 else ""
        raise MsafSkipError(f"{batch.failures[0]}{summary}")
    return skipped, errors


def _format_skipped(skipped: Mapping[str, str]) -> str:
    track_ids = defaultdict(list)
    for track_id, reason in skipped.items():
        track_ids[reason].append(" ".join(track_id.split()))
    clauses = [
        f"{len(ids):,} track{'s' * (len(ids) > 1)} with {reason} "
        f"({format_truncated_list(ids, _MAX_LISTED_TRACKS)})"
        for reason, ids in track_ids.items()
    ]
    return f"Skipped {'; '.join(clauses)}."


def _rank_rows(rows: pd.DataFrame, rank: str | None) -> pd.DataFrame:
    if rank is None:
        return rows
    if rank in OPENING_COLUMNS:
        return rank_songs(rows, OPENING_COLUMNS[rank])
    return rank_drops(rows) if rank == "drops" else _rank_levels(rows)


def _rank_levels(rows: pd.DataFrame) -> pd.DataFrame:
    songs = rows.drop_duplicates("track_id").rename(columns={"reached": "streams"})
    columns = ["track_id", "title", "sections", "streams", "level", "level_low", "level_high"]
    return rank_songs(songs.filter(columns), "level")


def _list_read_files(songs: Sequence[LossSong], *arguments: object) -> list[Path]:
    """Return the files of `songs`, and those of `arguments` that are paths."""
    sources = list(arguments)
    for song in songs:
        track = song.track
        sources += [song.sections, track.audio, track.reference, track.skip_profile, track.analysis]
    return [
        source.catalogue if isinstance(source, CatalogueEntry) else Path(source)
        for source in sources
        if isinstance(source, str | os.PathLike | CatalogueEntry)
    ]


def _make_guard(inputs: Any, read_files: Sequence[Path], *, overwrite: bool) -> OverwriteGuard:
    if isinstance(inputs, ProfileSet):
        digest = hashlib.sha256()
        for profile in inputs.profiles.values():
            digest.update(profile.skips.tobytes())
        inputs = [digest.digest()]
    return OverwriteGuard(inputs, overwrite=overwrite, also_read=read_files)
