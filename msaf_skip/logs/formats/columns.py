"""SQL for the columns that several log formats share: times, groups and identifiers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from msaf_skip.errors import MsafSkipError
from msaf_skip.logs.options import MS_PER_UNIT, LogOptions
from msaf_skip.logs.schema import DropReason
from msaf_skip.tables.dates import build_day_sql
from msaf_skip.tables.reader import FLOAT_TYPES, Table, TableColumn, normalize_column_name
from msaf_skip.tables.sql import quote_sql_string

DATE_ALIASES = (
    *("ts", "timestamp", "datetime", "played_at", "listened_at", "event_time", "event_timestamp"),
    *("ended_at", "end_time", "started_at", "start_time", "created_at", "time"),
    *("event_date", "play_date", "day", "dt"),
)
"""Names that may hold something else, so they count as dates only if their cells look like one."""

_DATE_LIKE_CELL = re.compile(r"\d[-/.] ?\d+[-/.] ?\d|^\d{8}|[A-Za-z]{3}.*\d")
_DATE_ADVICE = "set date_format=%d/%m/%Y or date_format=%m/%d/%Y"


@dataclass(frozen=True)
class ColumnRequest:
    """The optional columns that a query must have.

    Attributes
    ----------
    by : list of str
        The group columns.
    candidates : dict
        For "date" and "region", the names under which the log may have them, best first.
    with_identity : bool
        Whether to add the columns of a `PlayIdentity`.
    """

    by: Sequence[str]
    candidates: Mapping[str, Sequence[str]]
    date_format: str | None
    with_identity: bool = False

    def find_group_column(self, table: Table, group: str) -> tuple[Table, str] | None:
        """Return a group's column name, with the table. A directory's value is added to that."""
        directory_values = parse_directory_values(table.path)
        for name in map(normalize_column_name, self.candidates.get(group, [group])):
            if name in directory_values and name not in table:
                column = TableColumn(quote_sql_string(directory_values[name]), "VARCHAR")
                table = replace(table, columns={**table.columns, name: column})
            is_alias = group == "date" and len(self.candidates[group]) > 1 and name in DATE_ALIASES
            if name in table and (not is_alias or has_date_cells(table, name)):
                return table, name
        return None

    def describe_missing_groups(self, table: Table) -> list[str]:
        """Return a phrase for each column of `by` that the log lacks."""
        return [
            f"the {group} (set {group}_column=)"
            if group in self.candidates
            else f"the column of by={group}"
            for group in self.by
            if not self.find_group_column(table, group)
        ]

    def build_group_sql(self, table: Table) -> dict[str, str]:
        """Return SQL for each column of `by`. A blank is NULL as a date, and otherwise ''."""
        groups = {}
        for group in self.by:
            if not (match := self.find_group_column(table, group)):
                raise make_missing_columns_error(table, self.describe_missing_groups(table))
            if group == "date":
                day = build_day_sql(*match, self.date_format, advice=_DATE_ADVICE)
                groups[group] = f"({day})::DATE"
            else:
                groups[group] = f"coalesce({build_raw_value_sql(*match)}::VARCHAR, '')"
        return groups

    def build_group_select_sql(self, table: Table) -> str:
        """Return the group columns for a subquery's SELECT list, under `group_aliases`."""
        groups = self.build_group_sql(table)
        return "".join(f", {groups[name]} AS {alias}" for name, alias in self.group_aliases.items())

    @property
    def group_aliases(self) -> dict[str, str]:
        return {name: f"_group{index}" for index, name in enumerate(self.by)}


def make_missing_columns_error(table: Table, descriptions: Sequence[str]) -> MsafSkipError:
    *others, last = descriptions
    missing = f"{', '.join(others)} and {last}" if others else last
    return MsafSkipError(
        f"{table.path}: cannot identify {missing} among the columns {table.format_column_names()}"
    )


def has_date_cells(table: Table, name: str) -> bool:
    if table.get_column(name).type.startswith(("DATE", "TIMESTAMP")):
        return True
    cells = table.get_head_cells(name)
    return not cells or any(map(_DATE_LIKE_CELL.search, cells))  # A shard may have no rows


def parse_directory_values(path: Path) -> dict[str, str]:
    """Return the values of a file's Hive partition directories, such as ``date=2024-05-01/``."""
    pairs = (part.partition("=") for part in path.resolve().parent.parts)
    return {normalize_column_name(name): value for name, equals, value in pairs if equals}


def build_raw_value_sql(table: Table, name: str) -> str:
    """Return a column as it is stored, unless it stores integers as floats, such as 7.0."""
    column = table.get_column(name)
    return table.build_text_sql(name) if column.type in FLOAT_TYPES else column.sql


def build_optional_text_sql(table: Table, name: str) -> str:
    return table.build_text_sql(name) if name in table else "NULL::VARCHAR"


def build_optional_number_sql(table: Table, name: str) -> str:
    return table.build_number_sql(name) if name in table else "NULL::DOUBLE"


def build_optional_timestamp_sql(table: Table, *names: str) -> str:
    """Return SQL for the first ISO timestamp among the columns `names`, in UTC."""
    casts = (f"try_cast({build_optional_text_sql(table, name)} AS TIMESTAMPTZ)" for name in names)
    return f"make_timestamp(epoch_us(coalesce({', '.join(casts)})))"


def build_ambiguity_check_sql(table: Table, names: Sequence[str], outcome: str) -> str:
    """Return `outcome`, except in rows whose numbers cannot be read without the decimal mark."""
    if table.decimal_mark:
        return outcome
    conditions = (
        f"{table.build_number_sql(name)} IS NULL AND {table.build_ambiguity_sql(name)}"
        for name in names
    )
    return f"if({' OR '.join(conditions)}, {DropReason.AMBIGUOUS_NUMBER}, {outcome})"


def build_finish_test_sql(options: LogOptions) -> str:
    """Return SQL that is true if `_position` is close enough to `_duration` to be a finish."""
    # Players report a finished play slightly short. In a jingle, a whole second is no rounding.
    tolerance_ms = f"least(1000, _duration / 100) + {(options.resolution or 0) * 1000}"
    if options.finish_within is not None:
        tolerance_ms = f"{options.finish_within * 1000}"
    return f"_position >= _duration - ({tolerance_ms})"


def build_milliseconds_sql(
    table: Table, name: str, unit: str | None, options: LogOptions, unit_option: str = "unit"
) -> str:
    """Return SQL for a column of times: numbers in `unit`, or cells such as 1:23 and 83 s."""
    column = table.get_column(name)
    if column.type in ("INTERVAL", "TIME"):
        return _scale_to_ms_sql(f"epoch({column.sql})", "s")
    cells = table.get_head_cells(name) if column.is_text else []
    _reject_misleading_times(table, name, cells, unit, options)
    clock_ms = _scale_to_ms_sql(table.build_clock_seconds_sql(name), "s")
    if unit is None:
        if cells and all(":" in cell for cell in cells):
            return clock_ms
        raise MsafSkipError(
            f"{table.path}: the unit of column {name!r} is unknown; "
            f"set {unit_option}=ms or {unit_option}=s"
        )
    number_ms = _scale_to_ms_sql(table.build_number_sql(name), unit)
    if not column.is_text:
        return number_ms
    text = f"{column.sql}::VARCHAR"
    suffixed_ms = rf"try_cast(regexp_extract({text}, '^ *(\d+) ?ms$', 1) AS DOUBLE)"
    suffixed_seconds = rf"try_cast(regexp_extract({text}, '^ *([\d.]+) ?s$', 1) AS DOUBLE)"
    return f"""CASE WHEN contains({text}, ':') THEN {clock_ms}
        WHEN ends_with({text}, 's')
            THEN coalesce({suffixed_ms}, {_scale_to_ms_sql(suffixed_seconds, "s")})
        ELSE {number_ms} END"""


def _reject_misleading_times(
    table: Table, name: str, cells: list[str], unit: str | None, options: LogOptions
) -> None:
    """Reject times that can be parsed, but probably not as they were meant."""

    def find_example(column_pattern: str, example_pattern: str) -> str | None:
        if all(re.fullmatch(column_pattern, cell) for cell in cells):
            return next((cell for cell in cells if re.fullmatch(example_pattern, cell)), None)
        return None

    if not options.as_is and (cell := find_example(r"\d+:\d\d:00", r"0*[1-9].*")):
        raise MsafSkipError(
            f"{table.path}: {name!r} has times such as {cell}, which a spreadsheet makes of "
            "minutes and seconds; save them as text or, if they are hours, set as_is=True"
        )
    is_mark_assumed = unit == "ms" and table.decimal_mark == "." and not options.decimal_mark
    if is_mark_assumed and (cell := find_example(r"\d{1,3}(\.\d{3})*", r"[1-9].*\..*")):
        raise MsafSkipError(
            f"{table.path}: {name!r} has ms such as {cell}, whose point may group thousands; "
            "set decimal_mark="
        )


def _scale_to_ms_sql(number: str, unit: str) -> str:
    # Rounded to a nanosecond, or 4.1 s would be 4099.999... ms.
    return number if unit == "ms" else f"round({number} * {MS_PER_UNIT[unit]}, 6)"
