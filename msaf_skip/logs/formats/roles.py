"""Identify the columns of a service's own table, or reject it with the options that would.

Names are matched without their punctuation, so `track_duration_ms` is `trackDurationMs`.
"""

import re
from dataclasses import dataclass, fields

from msaf_skip.errors import MsafSkipError, format_truncated_list
from msaf_skip.logs.formats import apple, spotify
from msaf_skip.logs.formats.columns import (
    DATE_ALIASES,
    ColumnRequest,
    make_missing_columns_error,
)
from msaf_skip.logs.options import LogOptions
from msaf_skip.skips.histogram import PlayOutcome
from msaf_skip.tables.reader import Table, normalize_column_name
from msaf_skip.util.column_names import UNIT_PATTERNS

TRACK_NAMES = ("track_id", "trackid", "isrc")
POSITION_NAMES = ("ms_played", "msplayed")
REGION_NAMES = ("region", "country", "country_code", "conn_country", "market")
END_REASONS = {
    PlayOutcome.SKIP: (*spotify.SKIP_REASONS, *apple.SKIP_REASONS, "skip", "skipped"),
    PlayOutcome.FINISH: (
        *(spotify.FINISH_REASON, apple.FINISH_REASON),
        *("finish", "finished", "complete", "completed"),
    ),
    PlayOutcome.STOP: (*spotify.STOP_REASONS, "stop", ""),
}
TRUE_VALUES = ("true", "t", "1", "1.0", "yes", "y")
FALSE_VALUES = ("false", "f", "0", "0.0", "no", "n")

_UNIT = f"(?:(?:in)?(?:{'|'.join(UNIT_PATTERNS.values())}))"
_REASON = "reasonend|endreason(type)?"
_FLAG = "(is|was|has)?(not)?(skip|skipped|complete|completed|finished)(flag)?"
_DURATION = "(track|song|media|item|content)?(duration|length)"
_START = f"(start|resume)((position|pos|offset){_UNIT}?|{_UNIT})"
_START_REASON = ".*(reasonstart|startreason|starttype)"
_PLAYS = "(n|num|numberof)?plays"
# These may count the plays of a row, or say how popular its track is.
_AMBIGUOUS_PLAYS = (
    "count|cnt|(play|stream|skip|event)s?count|(n|num)?(streams|skips|events|listens)"
)
_AMBIGUOUS_REASON = (
    "(end|stop|exit|skip|play|playback|stream|completion)?(reason|status|outcome|result|action|cause)"
    "(code|type)?|(end|stop|exit|finish)(type|code|event|state)"
)
# Who played what, where and when says nothing about how a play ended.
_DESCRIPTIVE = "|".join(
    [
        "(track|song|artist|album|user|listener|session|device|playlist)(name|title|id|uri)?",
        r"(event|play|stream|row)?id|uuid|name|title|genre|tags|isrc|platform",
        r"date|index|indexlevel\d+|unnamed\d+",
        *(name.replace("_", "") for name in (*REGION_NAMES, *DATE_ALIASES) if name != "time"),
    ]
)
# By descending priority. Each kind is a `PlayIdentity.id_kind`.
_ID_PATTERNS = {
    "id": "(event|play|playback|stream|listen)(id|uuid)|uuid",
    "user": "(user|listener|account|customer)id|uid|user",
    "session": "sessionid",
    "row_id": "(row)?id",
}
_MIN_REASON_CELL_FRACTION = 0.1


@dataclass(frozen=True)
class ColumnRoles:
    """The name of each column, or None where the table lacks an optional one."""

    track: str
    position: str
    reason: str | None
    duration: str | None
    start: str | None
    start_reason: str | None
    plays: str | None


def list_named_columns(options: LogOptions) -> dict[str, str]:
    """Return the column names that the user gave, by option."""
    return {
        option.name: name
        for option in fields(options)
        if option.name.endswith("_column") and (name := getattr(options, option.name))
    }


def find_required_columns(table: Table, options: LogOptions) -> tuple[str | None, str | None]:
    """Return the names of the track and position columns."""
    return (
        table.find_column(*([options.track_column] if options.track_column else TRACK_NAMES)),
        table.find_column(
            *([options.position_column] if options.position_column else POSITION_NAMES)
        ),
    )


def find_column_roles(table: Table, options: LogOptions, request: ColumnRequest) -> ColumnRoles:
    """Take the columns that were named, then those with a known name. Reject any ambiguity."""
    track, position = find_required_columns(table, options)
    named_columns = list_named_columns(options)
    assigned = {normalize_column_name(name) for name in named_columns.values()} | {track, position}
    unassigned = [name for name in table.columns if name not in assigned]

    def match_names(pattern: str) -> list[str]:
        return [name for name in unassigned if re.fullmatch(pattern, _strip_punctuation(name))]

    def match_one_name(pattern: str, option: str) -> str | None:
        if len(names := match_names(pattern)) > 1:
            raise MsafSkipError(f"{table.path}: has {' and '.join(names)}; choose with {option}=")
        return next(iter(names), None)

    # Unlike `completed`, `skipped` also tells a skip from a stop.
    flags = sorted(match_names(_FLAG), key=is_finish_flag)
    reason = options.reason_column or next(iter(match_names(_REASON) + flags), None)
    duration = (
        options.duration_column
        or next(iter(match_names("durationms")), None)
        or match_one_name(_DURATION + _UNIT, "duration_column")
    )
    if options.duration_unit or not reason:  # Otherwise it is not needed, and its unit is unknown
        duration = duration or match_one_name(_DURATION, "duration_column")
    start = options.start_column or match_one_name(_START, "start_column")
    start_reason = next(iter(match_names(_START_REASON)), None)
    plays = options.plays_column or match_one_name(_PLAYS, "plays_column")

    missing = [
        f"{option}={name!r}"
        for option, name in named_columns.items()
        if name not in table and option not in ("date_column", "region_column")
    ]
    if not (track or options.track_column):
        missing.append("the track id (set track_column=)")
    if not (position or options.position_column):
        missing.append("the position (set position_column=)")
    missing += request.describe_missing_groups(table)
    known = {reason, duration, start, start_reason, plays, *match_names(_DESCRIPTIVE)}
    unknown = [name for name in unassigned if name not in known and not name.endswith("_id")]
    if not (reason or options.all_skips):
        if candidates := [name for name in unknown if _is_possible_reason(table, name)]:
            missing.append(
                f"the end reason (set reason_column={candidates[0]} or, if it is none, "
                f"ignore_columns={candidates[0]})"
            )
        elif not (duration or (track and position)):  # The names may be a data row's cells
            missing.append(
                "which plays are skips (set reason_column=, duration_column= or all_skips=True)"
            )
        elif not duration and (candidates := [name for name in unknown if name not in request.by]):
            missing.append(
                f"which plays are skips (if {format_truncated_list(candidates, 5)} says, set "
                "reason_column= or duration_column=; if all are, set all_skips=True)"
            )
    if not plays and (counts := match_names(_AMBIGUOUS_PLAYS)):
        missing.append(
            f"the number of plays in a row (set plays_column={counts[0]} or "
            f"ignore_columns={counts[0]})"
        )
    if missing or not (track and position):
        raise make_missing_columns_error(table, missing)
    return ColumnRoles(track, position, reason, duration, start, start_reason, plays)


def find_id_column(table: Table, options: LogOptions, track: str) -> tuple[str, str] | None:
    """Return the name and the kind of the column that best tells plays apart."""
    if options.id_column:
        return options.id_column, "id"
    for kind, pattern in _ID_PATTERNS.items():
        for name in sorted(table.columns.keys() - {normalize_column_name(track)}):
            if re.fullmatch(pattern, _strip_punctuation(name)):
                return name, kind
    return None


def is_finish_flag(name: str) -> bool:
    """Return whether true, in a column of this name, means that a play was not skipped."""
    match = re.search("(not|no|non|un|in)?(skip|complet|finish)", _strip_punctuation(name))
    return bool(match and (match[2] == "skip") == bool(match[1]))


def _is_possible_reason(table: Table, name: str) -> bool:
    """Return whether a column's name or its first cells suggest that it says how plays ended."""
    if re.fullmatch(_AMBIGUOUS_REASON, _strip_punctuation(name)):
        return True
    cells = [cell.lower() for cell in table.get_head_cells(name)]
    if re.search("skip|complet|finish", name) and {*cells} <= {*TRUE_VALUES, *FALSE_VALUES}:
        return bool(cells)
    reasons = {*END_REASONS[PlayOutcome.SKIP], *END_REASONS[PlayOutcome.FINISH], "logout"}
    return sum(cell in reasons for cell in cells) > _MIN_REASON_CELL_FRACTION * len(cells)


def _strip_punctuation(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())
