"""A service's own table: a row for each play, under column names that the user may give."""

import re
from collections.abc import Sequence
from contextlib import suppress

from msaf_skip.errors import MsafSkipError
from msaf_skip.logs.formats import spotify
from msaf_skip.logs.formats.columns import (
    DATE_ALIASES,
    ColumnRequest,
    build_ambiguity_check_sql,
    build_finish_test_sql,
    build_milliseconds_sql,
    build_raw_value_sql,
    has_date_cells,
)
from msaf_skip.logs.formats.roles import (
    END_REASONS,
    FALSE_VALUES,
    TRUE_VALUES,
    ColumnRoles,
    find_column_roles,
    find_id_column,
    is_finish_flag,
)
from msaf_skip.logs.options import LogOptions
from msaf_skip.logs.schema import (
    MAX_MS,
    UNKNOWN_OUTCOME,
    ColumnMapping,
    DropReason,
    PlayIdentity,
    PlayQuery,
)
from msaf_skip.skips.histogram import BIN_MS, PlayOutcome
from msaf_skip.tables.dates import build_day_sql, build_epoch_sql
from msaf_skip.tables.reader import Table
from msaf_skip.tables.sql import quote_sql_list
from msaf_skip.util.column_names import parse_time_unit

COLUMNS = ("track_id", "ms_played")

# A clock time, Unix time, or a spreadsheet's serial day with a fraction.
_TIMESTAMP_CELL = re.compile(r"\d:\d\d|^\d{9}|^\d{5}\.\d")


def build_query(tables: Sequence[Table], options: LogOptions, request: ColumnRequest) -> PlayQuery:
    (table,) = tables
    roles = find_column_roles(table, options, request)
    # The table's normalized names have lost the case that marks the unit in "playedMs".
    unit = options.unit or parse_time_unit(options.position_column or COLUMNS[1])
    position_ms = build_milliseconds_sql(table, roles.position, unit, options)
    duration_ms = None
    if roles.duration:
        duration_unit = options.duration_unit or parse_time_unit(roles.duration) or unit
        duration_ms = build_milliseconds_sql(
            table, roles.duration, duration_unit, options, "duration_unit"
        )
    span_ms = round((options.resolution or 0) * 1000)
    if span_ms > BIN_MS:
        position_ms = f"floor({position_ms} / {span_ms}) * {span_ms}"
    outcome = _build_outcome_sql(table, roles, options)
    if is_resumed := _build_resumed_sql(table, roles, unit, options):
        outcome = f"if({is_resumed}, {DropReason.RESUMED}, {outcome})"
    play_count = None
    if roles.plays:
        number = table.build_number_sql(roles.plays)
        is_count = f"{number} BETWEEN 0 AND 1e15 AND {number} = floor({number})"
        play_count = f"if({is_count}, {number}, 1)::BIGINT"
        outcome = f"if({is_count}, {outcome}, {DropReason.NO_PLAY_COUNT})"
    numeric_names = [name for name in (roles.position, roles.duration, roles.plays) if name]
    groups = request.build_group_sql(table)
    identity = None
    if request.with_identity:
        identity = _find_identity(table, roles, options, request, groups.get("date"))
    return ColumnMapping(
        tables,
        build_raw_value_sql(table, roles.track),
        position_ms,
        build_ambiguity_check_sql(table, numeric_names, outcome),
        groups,
        duration=duration_ms,
        span=str(span_ms) if span_ms > BIN_MS else None,
        play_count=play_count,
        identity=identity,
    ).build_query()


def _build_outcome_sql(table: Table, roles: ColumnRoles, options: LogOptions) -> str:
    if options.all_skips or not (roles.reason or roles.duration):
        return f"{PlayOutcome.SKIP}"
    if roles.reason:
        return _build_reason_lookup_sql(table, roles.reason, options.skip_values)
    return f"""CASE WHEN _duration IS NULL THEN {DropReason.NO_DURATION}
        WHEN {build_finish_test_sql(options)} THEN {PlayOutcome.FINISH}
        ELSE {PlayOutcome.SKIP} END"""


def _build_reason_lookup_sql(table: Table, name: str, skip_values: Sequence[str] | None) -> str:
    """Look the reason up in a map. Unlike a CASE, DuckDB does that once per distinct value."""
    outcomes = {
        reason: outcome
        for outcome in (PlayOutcome.STOP, PlayOutcome.FINISH)
        for reason in END_REASONS[outcome]
    }
    if is_finish_flag(name):
        outcomes |= dict.fromkeys(TRUE_VALUES, PlayOutcome.FINISH)
        default_skips = (*END_REASONS[PlayOutcome.SKIP], *FALSE_VALUES)
    else:
        outcomes |= dict.fromkeys(FALSE_VALUES, PlayOutcome.STOP)
        default_skips = (*END_REASONS[PlayOutcome.SKIP], *TRUE_VALUES)
    outcomes |= dict.fromkeys(skip_values or default_skips, PlayOutcome.SKIP)
    column = build_raw_value_sql(table, name)
    lookup = f"map({quote_sql_list(outcomes)}, {list(map(int, outcomes.values()))})"
    return f"""coalesce({lookup}[lower(trim({column}::VARCHAR))],
        if({column} IS NULL, {PlayOutcome.STOP}, {UNKNOWN_OUTCOME}))"""


def _build_resumed_sql(
    table: Table, roles: ColumnRoles, unit: str | None, options: LogOptions
) -> str | None:
    """Return SQL that is true for a play that did not begin at 0, if the table shows that."""
    conditions = []
    if roles.start:
        start_unit = parse_time_unit(roles.start) or unit
        start_ms = build_milliseconds_sql(table, roles.start, start_unit, options)
        # A larger number is a timestamp, not a position.
        conditions.append(f"if({start_ms} < {MAX_MS}, {start_ms} >= {BIN_MS}, NULL)")
    if roles.start_reason:
        start_reason = f"lower({table.build_text_sql(roles.start_reason)})"
        conditions.append(f"{start_reason} IN {quote_sql_list(spotify.RESUMED_START_REASONS)}")
    return f"coalesce({', '.join(conditions)})" if conditions else None


def _find_identity(
    table: Table, roles: ColumnRoles, options: LogOptions, request: ColumnRequest, day: str | None
) -> PlayIdentity | None:
    epoch = _find_epoch_sql(table, request, day)
    if id_column := find_id_column(table, options, roles.track):
        name, kind = id_column
        if epoch or kind in ("id", "row_id"):
            return PlayIdentity(epoch, build_raw_value_sql(table, name), kind)
    return PlayIdentity(epoch) if epoch else None


def _find_epoch_sql(table: Table, request: ColumnRequest, day: str | None) -> str | None:
    """Return SQL for the first timestamp column. `day` is the SQL of the date column."""
    match = request.find_group_column(table, "date")
    date_column = match[1] if match else None
    for name in (*DATE_ALIASES, date_column):
        if not (name and name in table and _has_time_of_day(table, name)):
            continue
        if name == date_column and day:
            return build_epoch_sql(table, name, day)
        if has_date_cells(table, name):
            with suppress(MsafSkipError):  # An ambiguous timestamp leaves the date column
                return build_epoch_sql(table, name, build_day_sql(table, name))
    return None


def _has_time_of_day(table: Table, name: str) -> bool:
    column_type = table.get_column(name).type
    if column_type.startswith(("DATE", "TIMESTAMP")):
        return column_type != "DATE"
    return any(map(_TIMESTAMP_CELL.search, table.get_head_cells(name)))
