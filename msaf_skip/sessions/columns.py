"""The columns of a session log, and the SQL that validates each cell and encodes it as an int8."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

from msaf_skip.sessions.batches import MISSING_CODE, NO_TRACK_KEY
from msaf_skip.tables.dates import build_day_sql
from msaf_skip.tables.reader import Table
from msaf_skip.tables.sql import quote_sql_string

SESSION, POSITION, LENGTH = "session_id", "session_position", "session_length"
REQUIRED_HEADERS = (SESSION, POSITION, "skip_2")
TRACK_HEADERS = ("track_id_clean", "track_id")

# A category's code is its index plus 1. Stored models depend on the codes, so only append.
# Similar categories are adjacent, since trees split on thresholds.
REASONS = "trackdone logout remote appload playbtn clickrow endplay fwdbtn backbtn".split()
CONTEXTS = "catalog user_collection personalized_playlist editorial_playlist charts radio".split()

_DATE_HEADER = "date"
_DATE_PART_FUNCTIONS = {"day": "day", "month": "month", "weekday": "isodow"}
_ISO_DATE_TEMPLATE = "if({cell} LIKE '____-__-__', try_cast({cell} AS DATE), NULL)"
_DATE_ADVICE = "write dates as 2018-07-15, or pass a format such as date_format=%d/%m/%Y"
_MAX_COUNT = 100


@dataclass(frozen=True)
class CellType:
    """How a cell is encoded. Both SQL expressions are NULL for a cell that they cannot parse.

    Attributes
    ----------
    description : str
        The valid values, for error messages.
    fast_template : str
        SQL with a ``{cell}`` field. It parses the challenge's spelling only.
    build_general_sql : callable
        Takes a table and a header, and returns the slower SQL for any other spelling.
    """

    description: str
    fast_template: str
    build_general_sql: Callable[[Table, str], str]


@dataclass(frozen=True)
class SessionColumn:
    """A column's type and accepted headers. The first header is the challenge's."""

    cell_type: CellType
    headers: tuple[str, ...]
    required: bool = False

    def build_sql(self, table: Table) -> str:
        """Return SQL for the column's codes. An invalid cell aborts the query."""
        header = table.find_column(*self.headers)
        if header is None:
            return str(MISSING_CODE)
        session_id = table.build_text_sql(SESSION) if SESSION in table else "NULL"
        error = (
            f"error(concat('session ' || {session_id} || ': ', '{header} is ', "
            f"{build_quoted_cell_sql(table, header)}, ', not {self.cell_type.description}'))"
        )
        is_missing = "false" if self.required else build_missing_test_sql(table, header)
        general = self.cell_type.build_general_sql(table, header)
        fast = self.cell_type.fast_template.format(cell=f"{table.get_column(header).sql}::VARCHAR")
        # With coalesce in place of if, DuckDB would evaluate parts of `slow` for every row.
        slow = f"if({is_missing}, {MISSING_CODE}, if({general} IS NULL, {error}, {general}))"
        return f"if({fast} IS NULL, {slow}, {fast})"


def build_codes_sql(table: Table, names: Sequence[str], date_format: str | None) -> list[str]:
    """Return SQL for the codes of each of `names`, which are keys of `COLUMNS`."""
    # Inferring the order of day and month may scan the file, so the date parts share the result.
    build_date_sql = cache(
        partial(build_day_sql, table, _DATE_HEADER, date_format, advice=_DATE_ADVICE)
    )
    fast_template = "NULL::DATE" if date_format else _ISO_DATE_TEMPLATE
    date_columns = {
        part: _make_date_column(part, lambda *_: build_date_sql(), fast_template)
        for part in _DATE_PART_FUNCTIONS
    }
    return [(COLUMNS | date_columns)[name].build_sql(table) for name in names]


def build_missing_test_sql(table: Table, header: str) -> str:
    """Return SQL that is true for a blank cell, or a null marker of R, pandas or a database."""
    text = table.build_text_sql(header)
    return f"coalesce(lower({text}) IN ('na', 'n/a', '#n/a', 'nan', 'null'), true)"


def build_quoted_cell_sql(table: Table, header: str) -> str:
    """Return SQL for a cell's value as an error message shows it."""
    return f"coalesce('\"' || left({table.build_text_sql(header)}, 40) || '\"', 'blank')"


def build_track_key_sql(table: Table) -> str:
    """Return SQL for the hash of each track id. Stored models depend on this hash function."""
    header = table.find_column(*TRACK_HEADERS)
    key = f"md5_number_lower({build_id_sql(table, header)})" if header else "NULL"
    return f"coalesce({key}, {NO_TRACK_KEY})::UBIGINT"


def build_id_sql(table: Table, header: str) -> str:
    """Return a faster equivalent of `Table.build_text_sql`: only ids with spaces are trimmed."""
    cell, column_type = table.get_column(header)
    if column_type != "VARCHAR":
        return table.build_text_sql(header)
    needs_trim = f"{cell} = '' OR contains({cell}, ' ') OR contains({cell}, '\xa0')"
    return f"if({needs_trim}, {table.build_text_sql(header)}, {cell})"


def _build_boolean_sql(table: Table, header: str) -> str:
    from_number = f"CASE {table.build_number_sql(header)} WHEN 0 THEN false WHEN 1 THEN true END"
    return f"coalesce(try_cast({table.build_text_sql(header)} AS BOOLEAN), {from_number})::TINYINT"


def _build_integer_sql(table: Table, header: str) -> str:
    number = table.build_number_sql(header)
    return f"if({number} >= 0 AND {number} = floor({number}), try_cast({number} AS INTEGER), NULL)"


def _build_count_sql(table: Table, header: str) -> str:
    number = _build_integer_sql(table, header)
    return f"if({number} > {_MAX_COUNT}, {_MAX_COUNT}, {number})"


def _build_hour_sql(table: Table, header: str) -> str:
    number = _build_integer_sql(table, header)
    return f"if({number} < 24, {number}, NULL)"


def _build_integer_template(maximum: int) -> str:
    """A cast would round 1.5, so the result must convert back to the cell's exact text."""
    number = "try_cast({cell} AS UINTEGER)"
    return f"if({number} <= {maximum} AND {number}::VARCHAR = {{cell}}, {number}::INTEGER, NULL)"


def _make_categorical_type(categories: list[str]) -> CellType:
    """Any value that is not among `categories` gets the code 0."""
    cases = " ".join(
        f"WHEN {quote_sql_string(category)} THEN {code}"
        for code, category in enumerate(categories, 1)
    )
    return CellType(
        "a category",
        f"CASE {{cell}} {cases} END",
        lambda table, header: f"CASE lower({table.build_text_sql(header)}) {cases} ELSE 0 END",
    )


def _make_date_column(
    part: str, build_date_sql: Callable[[Table, str], str], fast_template: str = _ISO_DATE_TEMPLATE
) -> SessionColumn:
    function = _DATE_PART_FUNCTIONS[part]
    cell_type = CellType(
        "a date",
        f"{function}({fast_template})",
        lambda table, header: f"{function}({build_date_sql(table, header)})",
    )
    return SessionColumn(cell_type, (_DATE_HEADER,))


_BOOLEAN = CellType("true or false", "try_cast({cell} AS BOOLEAN)::TINYINT", _build_boolean_sql)
_COUNT = CellType("a non-negative integer", _build_integer_template(_MAX_COUNT), _build_count_sql)
_INTEGER = CellType(
    "a non-negative integer", _build_integer_template(2**31 - 1), _build_integer_sql
)
_HOUR = CellType("an hour from 0 to 23", _build_integer_template(23), _build_hour_sql)
_REASON = _make_categorical_type(REASONS)
_BOOLEAN_HEADERS = (
    "skip_1 skip_2 skip_3 not_skipped context_switch no_pause_before_play short_pause_before_play "
    "long_pause_before_play premium"
).split()

POSITION_COLUMN = SessionColumn(_INTEGER, (POSITION,), required=True)
LENGTH_COLUMN = SessionColumn(_INTEGER, (LENGTH,))
COLUMNS = {
    **{
        header: SessionColumn(_BOOLEAN, (header,), required=header in REQUIRED_HEADERS)
        for header in _BOOLEAN_HEADERS
    },
    "shuffle": SessionColumn(_BOOLEAN, ("hist_user_behavior_is_shuffle", "shuffle")),
    "seeks_forward": SessionColumn(_COUNT, ("hist_user_behavior_n_seekfwd",)),
    "seeks_back": SessionColumn(_COUNT, ("hist_user_behavior_n_seekback",)),
    "hour": SessionColumn(_HOUR, ("hour_of_day",)),
    **{part: _make_date_column(part, build_day_sql) for part in _DATE_PART_FUNCTIONS},
    "context": SessionColumn(_make_categorical_type(CONTEXTS), ("context_type",)),
    "reason_start": SessionColumn(_REASON, ("hist_user_behavior_reason_start", "reason_start")),
    "reason_end": SessionColumn(_REASON, ("hist_user_behavior_reason_end", "reason_end")),
}
"""The columns that models read. The keys are a stored format."""
