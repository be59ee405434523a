"""Count listening logs into skip profiles: in memory, as CSV files, or as a catalogue.

Every run opens its inputs, plans the update, sums the rows, validates the sums, and only then
writes a catalogue. Profiles in memory and CSV files are read from a temporary catalogue.
"""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from msaf_skip import cluster
from msaf_skip.errors import MsafSkipError
from msaf_skip.logs.aggregate import STREAM_ROWS_SQL, Resources, open_counts, reduce_queries
from msaf_skip.logs.csv_directory import write_profile_directory
from msaf_skip.logs.inputs import Events, open_inputs, split_events
from msaf_skip.logs.options import LogOptions
from msaf_skip.logs.schema import UNKNOWN_OUTCOME
from msaf_skip.logs.tally import Tally
from msaf_skip.logs.update_plan import UpdatePlan, UpdateRequest, find_logs_to_remove, plan_update
from msaf_skip.logs.validation import (
    PlayStatistics,
    compute_statistics,
    count_dropped_rows,
    create_summary,
    find_cutoff_seconds,
    validate_statistics,
)
from msaf_skip.skips.catalogue import (
    STANDARD_GROUPS,
    Catalogue,
    ProfileKey,
    open_catalogue,
    parse_groups,
    quote_group,
    select_groups,
    write_catalogue,
)
from msaf_skip.skips.catalogue_header import CatalogueHeader
from msaf_skip.skips.histogram import MIN_AGREEING_STOPS, PlayOutcome, SkipProfile
from msaf_skip.tables.sql import DEFAULT_MEMORY_GB, Connection, translate_duckdb_errors
from msaf_skip.util.files import (
    PathLike,
    get_status,
    is_directory,
    is_parquet,
    lock_file,
    write_atomically,
)

if TYPE_CHECKING:
    import pandas as pd


class Profiles(dict[Any, SkipProfile]):
    """Profiles by track id or, if counted by groups, by (track id, *values of `by`).

    It can also be read as a `Catalogue` is, and displays as a table in a notebook.
    """

    tally: Tally
    by: list[str]

    @property
    def streams(self) -> dict[str, int]:
        """The stream count of each track."""
        return {key[0]: _count_streams(profile) for key, profile in self.profiles()}

    def profile(self, track_id: str) -> SkipProfile:
        """Return the sum of a track's profiles."""
        return next(self.profiles([track_id]))[1]

    def profiles(
        self, track_ids: Sequence[str] | None = None, by: str | Sequence[str] = ()
    ) -> Iterator[tuple[ProfileKey, SkipProfile]]:
        """Yield the profiles of `track_ids`, or of all tracks, summed over the groups not in `by`.

        Each call reads every key, so ask for many tracks at once.
        """
        indices = [1 + self.by.index(name) for name in select_groups(by, self.by, "the profiles")]
        tracks: dict[str, dict[ProfileKey, list[SkipProfile]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for key, profile in self._iterate_items():
            tracks[key[0]][tuple(key[index] for index in indices)].append(profile)
        for track_id in list(tracks) if track_ids is None else track_ids:
            if track_id not in tracks:
                raise MsafSkipError(f"no profile of track {track_id!r}")
            for values, members in sorted(tracks[track_id].items()):
                yield (track_id, *values), _sum_profiles(members)

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each profile: its key, `streams`, `skips` and `duration`."""
        import pandas as pd

        rows = [
            (*key, _count_streams(profile), round(profile.skips.sum()), profile.duration)
            for key, profile in self._iterate_items()
        ]
        return pd.DataFrame(rows, columns=["track_id", *self.by, "streams", "skips", "duration"])

    def _iterate_items(self) -> Iterator[tuple[ProfileKey, SkipProfile]]:
        return ((key if self.by else (key,), profile) for key, profile in self.items())

    def _repr_html_(self) -> str:
        return self.tally._repr_html_() + self.to_frame().to_html(index=False, max_rows=20)


def make_profiles(
    events: Events,
    *,
    by: str | Sequence[str] = (),
    min_streams: int = 0,
    memory_gb: float = DEFAULT_MEMORY_GB,
    n_jobs: int = -1,
    track_column: str | None = None,
    position_column: str | None = None,
    reason_column: str | None = None,
    duration_column: str | None = None,
    start_column: str | None = None,
    plays_column: str | None = None,
    date_column: str | None = None,
    region_column: str | None = None,
    id_column: str | None = None,
    ignore_columns: str | Sequence[str] | None = None,
    unit: str | None = None,
    duration_unit: str | None = None,
    skip_values: str | Sequence[str] | None = None,
    all_skips: bool = False,
    finish_within: float | None = None,
    resolution: float | None = None,
    date_format: str | None = None,
    decimal_mark: str | None = None,
    video_id: str | None = None,
    video_duration: float | None = None,
    views: int | None = None,
    as_is: bool = False,
    as_new: bool = False,
) -> Profiles:
    """Count logs into 0.1 s skip profiles, and return them.

    Parameters
    ----------
    events : path, DataFrame, or a list of them
        Logs or catalogues, as files, directories or globs.
    by : str or list of str
        Columns to count by: "day", "region", or any other column of the logs, such as "device".
    min_streams : int
        Omit the profiles with fewer streams. An input catalogue's own minimum also applies.
    memory_gb : float
        The memory that DuckDB may use before it spills to the temporary directory.
    n_jobs : int
        The number of threads; -1 uses every core.
    track_column, position_column, reason_column, duration_column : str
        Your table's names for `track_id`, `ms_played`, `reason_end` and `duration_ms`.
    start_column, plays_column, date_column, region_column, id_column : str
        Its names for `start_ms`, `plays`, `date`, `region` and `event_id`.
    ignore_columns : list of str, or one comma-separated str
        Columns that do not mean what their names suggest.
    unit, duration_unit : "ms" or "s"
        The units of positions and of durations, if their columns' names do not say.
    skip_values : list of str, or one comma-separated str
        The end reasons that are skips, instead of the known ones.
    all_skips : bool
        Every row of your table is a skip.
    finish_within : float
        In a table without end reasons, a play that ends this many seconds early still finished.
        By default 1, or a hundredth of a track under 100 s.
    resolution : float
        Seconds between the positions that your table can hold. Counts are spread over them.
    date_format : str
        As for strptime, such as "%d/%m/%Y".
    decimal_mark : "." or ","
        For a CSV file whose first rows do not show it.
    video_id, video_duration, views : str, float, int
        For a YouTube retention curve: its track id (by default the file name), its duration in
        seconds, and its views (by default 10,000, which preserves the curve's two decimals).
    as_is : bool
        Count a log even if it looks misread or incomplete.
    as_new : bool
        Add a log although its path, or its day and region, is already counted.

    Returns
    -------
    dict
        Each `SkipProfile` by track id or, with `by`, by a tuple of the track id, the date, the
        region and the other columns, as far as they are in `by`. Its attribute `tally` says what
        was counted and dropped, and `to_frame()` lists the profiles.

    Examples
    --------
    >>> import pandas as pd
    >>> plays = pd.DataFrame({"track_id": "007", "ms_played": [50, 80, 300], "duration_ms": 300})
    >>> make_profiles(plays)["007"].skips.tolist()
    [2.0, 0.0, 0.0]
    """
    options = LogOptions.from_arguments(locals())
    header = CatalogueHeader(_order_groups(by), min_streams)
    with open_temporary_catalogue(events, header, options, memory_gb, n_jobs) as (catalogue, tally):
        items = catalogue.profiles(by=header.by)
        profiles = Profiles((key if header.by else key[0], profile) for key, profile in items)
    profiles.tally, profiles.by = tally, header.by
    return profiles


def write_profiles(
    events: Events,
    out: PathLike,
    *,
    by: str | Sequence[str] = (),
    min_streams: int | None = None,
    remove: Events = (),
    overwrite: bool = False,
    memory_gb: float = DEFAULT_MEMORY_GB,
    n_jobs: int = -1,
    **log_options: Any,
) -> Tally:
    """Count logs into a directory of profiles, or add them to a catalogue.

    If any log is invalid, nothing is written.

    Parameters
    ----------
    events : path, DataFrame, or a list of them
        Logs or catalogues, as files, directories or globs.
    out : path
        A directory for ``<track_id>.csv``, or a ``.parquet`` catalogue. A new catalogue that is
        made from another has no suppressed counts and no row hashes, and is the one to share.
    by, min_streams
        As for `make_profiles`. An existing catalogue keeps its own by default.
    remove : path, DataFrame, or a list of them
        Counted logs to take out of the catalogue.
    overwrite : bool
        Replace the counts of a log's earlier version or, in a directory, other logs' profiles.
    memory_gb, n_jobs
        As for `make_profiles`.
    **log_options
        The other keywords of `make_profiles`, which say how to read the logs.

    Returns
    -------
    Tally
        The `profiles`, `streams` and `skips` in the output, the `dropped` rows, and `notes`.

    Examples
    --------
    >>> write_profiles("day2.csv", "all.parquet", by="day").streams  # doctest: +SKIP
    >>> write_profiles([], "all.parquet", remove="day1.csv")  # doctest: +SKIP
    """
    options, groups, target = LogOptions(**log_options), _order_groups(by), Path(out)
    entries, frames = split_events(remove)
    if not is_parquet(target):
        if get_status(target) and not is_directory(target):
            raise MsafSkipError(f"{target}: not a directory, and not a .parquet catalogue")
        if entries or frames:
            raise MsafSkipError(f"{target}: remove= requires a .parquet catalogue")
        header = CatalogueHeader(groups, min_streams or 0)
        counting = open_temporary_catalogue(events, header, options, memory_gb, n_jobs, out=target)
        with counting as (catalogue, tally):
            deleted = write_profile_directory(catalogue, target, tally.inputs, overwrite)
        return replace(tally, deleted=deleted)

    target = target.resolve() if target.is_symlink() else target
    with (
        lock_file(target, f".{target.name}.lock"),
        _open_scratch_directory(target) as scratch_directory,
        write_atomically(target) as temporary,
        open_inputs(events, options, target) as inputs,
    ):
        earlier = open_catalogue(target) if get_status(target) else None
        header = _get_next_header(earlier, groups, min_streams)
        removed = find_logs_to_remove([*entries, *frames], target, header)
        resources = Resources(scratch_directory, memory_gb, n_jobs)
        request = UpdateRequest(inputs, header, resources, earlier, removed, overwrite)
        is_copy = header.is_copy or bool(inputs.catalogues and not earlier)
        plan = _plan_copy(request) if is_copy else plan_update(request)
        tally = _execute_plan(plan, temporary, resources, target)
    suppressed_in_inputs = sum(catalogue.n_hidden for catalogue in inputs.catalogues)
    return replace(tally, holds_hidden=not is_copy and tally.too_few_streams > suppressed_in_inputs)


@contextmanager
def open_temporary_catalogue(
    events: Events,
    header: CatalogueHeader,
    options: LogOptions,
    memory_gb: float,
    n_jobs: int,
    *,
    out: Path | None = None,
    any_groups: bool = False,
) -> Iterator[tuple[Catalogue, Tally]]:
    """Yield the counts for the length of a block. `out`, the caller's output, is not an input.

    With `any_groups`, count by date and by region as far as all inputs have them.
    """
    with (
        _open_scratch_directory(out or Path("msaf_skip")) as scratch_directory,
        open_inputs(events, options, out) as inputs,
    ):
        if any_groups:
            header = replace(header, by=inputs.list_shared_groups())
        resources = Resources(scratch_directory, memory_gb, n_jobs)
        plan = plan_update(UpdateRequest(inputs, header, resources, is_temporary=True))
        path = scratch_directory / "counts.parquet"
        tally = _execute_plan(plan, path, resources, scratch_directory)
        yield open_catalogue(path), tally


def _order_groups(by: str | Sequence[str]) -> list[str]:
    names = parse_groups(by)
    return list(dict.fromkeys([*(name for name in STANDARD_GROUPS if name in names), *names]))


def _get_next_header(
    earlier: Catalogue | None, by: list[str], min_streams: int | None
) -> CatalogueHeader:
    header = earlier.header if earlier else CatalogueHeader(by)
    if earlier and by and set(by) != set(header.by):
        raise MsafSkipError(
            f"{earlier.path}: is counted by {' and '.join(['track', *header.by])}; "
            f"for by={','.join(by)}, start a new catalogue"
        )
    return header if min_streams is None else replace(header, min_streams=min_streams)


def _plan_copy(request: UpdateRequest) -> UpdatePlan:
    """Plan a catalogue that is made from others, and that may replace an earlier such copy."""
    earlier = request.earlier
    if earlier and (request.removed or not request.inputs.catalogues):
        raise MsafSkipError(
            f"{earlier.path}: is a copy for sharing, without the suppressed counts; "
            "update the catalogue that it was made from, and copy that again"
        )
    plan = plan_update(replace(request, earlier=None))
    sources = {key: record.omit_row_hashes() for key, record in plan.header.sources.items()}
    if earlier and not request.overwrite and earlier.header.sources.keys() - sources.keys():
        raise MsafSkipError(
            f"{earlier.path}: is a copy of other logs; choose another output, "
            "or replace it with overwrite=True"
        )
    header = replace(plan.header, sources=sources, is_copy=plan.header.min_streams > 1)
    return replace(plan, header=header)


def _execute_plan(plan: UpdatePlan, path: Path, resources: Resources, display_path: Path) -> Tally:
    by = plan.header.by
    queries = [*reduce_queries(plan.file_queries, by, resources), *plan.local_queries]
    with open_counts(queries, by, resources) as database, translate_duckdb_errors(display_path):
        create_summary(database, by)
        statistics = compute_statistics(database, plan)
        validate_statistics(plan, statistics)
        write_catalogue(database, STREAM_ROWS_SQL, path, plan.header)
        return _compute_tally(database, plan, sum(statistics.values(), Counter()))


def _compute_tally(database: Connection, plan: UpdatePlan, statistics: PlayStatistics) -> Tally:
    groups = [quote_group(name) for name in plan.header.by]
    is_visible = f"streams >= {int(plan.header.min_streams)}"
    conditions = [f"outcome <= {UNKNOWN_OUTCOME}", *(f"{group} IS NOT NULL" for group in groups)]
    (totals,) = database.execute(
        f"""SELECT count(*) FILTER ({is_visible}), sum(streams) FILTER ({is_visible}),
            sum(skips) FILTER ({is_visible}), count(*) FILTER (NOT {is_visible}),
            max(skips) FILTER ({is_visible})
        FROM (
            SELECT sum(plays) AS streams, sum(if(outcome = {PlayOutcome.SKIP}, plays, 0)) AS skips
            FROM summary WHERE {" AND ".join(conditions)}
            GROUP BY {", ".join(["track_id", *groups])} HAVING streams > 0)"""
    ).fetchall()
    profiles, streams, skips, suppressed, most_skips = (total or 0 for total in totals)
    ((unknown_durations,),) = database.execute(
        f"""SELECT count(*) FROM (
            SELECT sum(plays) AS streams FROM summary WHERE outcome <= {UNKNOWN_OUTCOME}
            GROUP BY track_id
            HAVING {is_visible} AND count(duration_ms) = 0
                AND NOT bool_or(outcome = {PlayOutcome.FINISH})
                AND sum(if(outcome = {PlayOutcome.SKIP}, 0, plays)) < {MIN_AGREEING_STOPS})"""
    ).fetchall()
    suppressed += sum(catalogue.n_hidden for catalogue in plan.inputs.catalogues)
    return Tally(
        profiles,
        streams,
        skips,
        suppressed,
        most_skips,
        dropped=count_dropped_rows(statistics),
        unknown_reasons=statistics[UNKNOWN_OUTCOME],
        inputs=plan.inputs.files,
        repeated=plan.repeated,
        odd_durations=statistics["other_duration"],
        taken_out=plan.removed_count,
        unknown_durations=unknown_durations,
        cutoff_seconds=find_cutoff_seconds(statistics),
    )


@contextmanager
def _open_scratch_directory(output: Path) -> Iterator[Path]:
    """Yield a directory for partial sums: beside `output`, if a cluster's workers must see it."""
    parent = None
    if cluster.is_connected():
        parent = next(filter(is_directory, output.absolute().parents))
    with tempfile.TemporaryDirectory(prefix=".msaf_skip_", dir=parent) as directory:
        yield Path(directory).absolute()


def _count_streams(profile: SkipProfile) -> int:
    assert profile.listeners is not None
    return round(profile.listeners[0])


def _sum_profiles(profiles: Sequence[SkipProfile]) -> SkipProfile:
    """Sum profiles of one track, which all have the same length."""
    skips, listeners = (
        np.sum([getattr(profile, name) for profile in profiles], axis=0)
        for name in ("skips", "listeners")
    )
    return replace(profiles[0], skips=skips, listeners=listeners)
