"""SQL that reads a table's column as UTC days or as Unix time, in any common spelling."""

import re

from msaf_skip.errors import MsafSkipError
from msaf_skip.tables.reader import Table
from msaf_skip.tables.sql import quote_sql_string

_UTC_ISO_PATTERN = r"'(19|2\d)\d\d-\d\d-\d\d([T ][\d:.]+(Z|\+00:?(00)?)?)?'"
# The day and the month in either order, then the year.
_YEAR_LAST_PATTERN = r"'^(\d\d?)([-/.]) ?(\d\d?)[-/.] ?(\d{4}|\d\d)(\D|$)'"
_MONTH_NAME_PATTERN = r"'(\d+\W+[a-zA-Z]{3,}\W+\d+|[a-zA-Z]{3,}\W+\d+\W+\d{4}|^\d{4}\.\d+\.\d+)'"
_MONTH_NAME_FORMATS = ["%d %b %y", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%Y %m %d"]
_TIME_OF_DAY_PATTERN = r"'(\d\d?):(\d\d)(?::(\d\d))?(?:\.\d+)? ?([ap]m)?'"
_SERIAL_DAY_RANGE = "BETWEEN 20000 AND 80000"
_SERIAL_DAY_OF_UNIX_EPOCH = 25569


def build_day_sql(
    table: Table,
    name: str,
    date_format: str | None = None,
    *,
    advice: str = "write dates as 2018-07-15",
) -> str:
    """Return SQL for the UTC date of each cell of a column, or NULL if the cell is no date.

    If no row shows whether the day or the month comes first, the error ends with `advice`.
    """
    column = table.get_column(name)
    if column.type == "DATE":
        return column.sql
    if column.type.startswith("TIMESTAMP"):
        return _build_utc_day_sql(column.sql)
    text = table.build_text_sql(name)
    if date_format:
        return _build_utc_day_sql(f"try_strptime({text}, {quote_sql_string(date_format)})")
    if not column.is_text:
        return _build_numeric_day_sql(table.build_number_sql(name))
    cell = f"{column.sql}::VARCHAR"
    words = rf"regexp_replace(regexp_extract({text}, {_MONTH_NAME_PATTERN}), '\W+', ' ', 'g')"
    number = f"try_cast({cell} AS DOUBLE)"
    timestamp_day = _restrict_year_sql(_build_utc_day_sql(f"try_cast({text} AS TIMESTAMPTZ)"))
    named_month_day = _restrict_year_sql(f"try_strptime({words}, {_MONTH_NAME_FORMATS})::DATE")
    # A CASE evaluates one branch per row. A COALESCE evaluates parts of all, at 4 µs per row.
    return rf"""CASE
        WHEN regexp_full_match({cell}, {_UTC_ISO_PATTERN}) THEN try_cast(left({cell}, 10) AS DATE)
        WHEN {number} IS NOT NULL THEN {_build_numeric_day_sql(number)}
        {_build_year_last_branch_sql(table, name, advice)}
        WHEN regexp_matches({cell}, '^\d{{4}}-') THEN {timestamp_day}
        ELSE coalesce({timestamp_day}, {named_month_day}) END"""


def build_epoch_sql(table: Table, name: str, day_sql: str) -> str:
    """Return SQL for a column's Unix time in whole seconds, or NULL if a cell has no time of day.

    `day_sql` is the column's `build_day_sql`, for the spellings that DuckDB cannot cast.
    """
    column = table.get_column(name)
    if column.type.startswith("TIMESTAMP"):
        return f"epoch_us({column.sql}) // 1000000"
    number = f"try_cast({column.sql}::VARCHAR AS DOUBLE)"
    serial_seconds = f"round(({number} - {_SERIAL_DAY_OF_UNIX_EPOCH}) * 86400)"
    text = table.build_text_sql(name)
    iso_seconds = rf"""if(regexp_matches({text}, '^\d{{4}}\D.*:'),
        epoch_us(try_cast({text} AS TIMESTAMPTZ)) // 1000000, NULL)"""
    if all(re.match(r"\d{4}-\d\d-\d\d", cell) for cell in table.get_head_cells(name)):
        return iso_seconds  # The other spellings would triple the time to plan the query
    hours, minutes, seconds, meridiem = (
        f"regexp_extract(lower({text}), {_TIME_OF_DAY_PATTERN}, {group})" for group in (1, 2, 3, 4)
    )
    hours = f"try_cast({hours} AS INTEGER)"
    hours = f"if({meridiem} = '', {hours}, {hours} % 12 + if({meridiem} = 'pm', 12, 0))"
    return f"""(CASE
        WHEN {number} {_SERIAL_DAY_RANGE} THEN {serial_seconds}
        WHEN {number} IS NOT NULL THEN floor({_build_unix_seconds_sql(number)})
        ELSE coalesce({iso_seconds},
            epoch({day_sql}) + {hours} * 3600 + try_cast({minutes} AS INTEGER) * 60
                + coalesce(try_cast({seconds} AS INTEGER), 0))
        END)::BIGINT"""


def _build_utc_day_sql(timestamp: str) -> str:
    return f"make_timestamp(epoch_us({timestamp}))::DATE"


def _restrict_year_sql(day: str) -> str:
    """DuckDB would read 01/02/24 as a day in the year 1."""
    return f"if({day} BETWEEN '1900-01-01' AND '2999-12-31', {day}, NULL)"


def _build_unix_seconds_sql(number: str) -> str:
    """Convert Unix time in s, ms, µs or ns, by its magnitude. Other numbers are NULL."""
    cases = " ".join(
        f"WHEN {number} BETWEEN 1e{8 + exponent} AND 1e{11 + exponent} THEN {number} / 1e{exponent}"
        for exponent in (0, 3, 6, 9)
    )
    return f"CASE {cases} END"


def _build_numeric_day_sql(number: str) -> str:
    """Read 20180501, a spreadsheet's serial day, or Unix time."""
    return f"""CASE
        WHEN {number} {_SERIAL_DAY_RANGE} THEN DATE '1899-12-30' + floor({number})::INTEGER
        WHEN {number} BETWEEN 19000101 AND 29991231
            THEN try_strptime({number}::INTEGER::VARCHAR, '%Y%m%d')::DATE
        ELSE DATE '1970-01-01' + floor({_build_unix_seconds_sql(number)} / 86400)::INTEGER END"""


def _build_year_last_branch_sql(table: Table, name: str, advice: str) -> str:
    """Read 31/12/2024 or 12/31/2024, if the column has such dates and shows which comes first."""
    if not any(re.match(_YEAR_LAST_PATTERN[1:-1], cell) for cell in table.get_head_cells(name)):
        return ""
    text = table.build_text_sql(name)
    first, separator, second, year = (
        f"regexp_extract({text}, {_YEAR_LAST_PATTERN}, {group})" for group in (1, 2, 3, 4)
    )
    evidence = table.fetch(
        f"bool_or({first}::INTEGER > 12 OR {separator} = '.') AS is_day_first, "
        f"bool_or({second}::INTEGER > 12) AS is_month_first, "
        f"bool_and({first} = {second}) AS is_symmetric, "
        f"min(regexp_extract({text}, {_YEAR_LAST_PATTERN})) AS example",
        f"WHERE {first} <> ''",
    )
    is_day_first, is_month_first, is_symmetric, example = (row[0] for row in evidence.values())
    if is_day_first == is_month_first and not is_symmetric:
        raise MsafSkipError(
            f"{table.path}: ambiguous date {example.strip()!r}: no row shows whether it is the "
            f"day or the month first; {advice}"
        )
    day, month = (second, first) if is_month_first else (first, second)
    reordered = f"concat_ws(' ', {day}, {month}, {year})"
    return f"WHEN {first} <> '' THEN try_strptime({reordered}, ['%d %m %y', '%d %m %Y'])::DATE"
