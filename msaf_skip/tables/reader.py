"""Open a user's CSV, JSON or Parquet file, or DataFrame, as SQL for DuckDB.

`open_table` reads only the first rows. The `Table` that it returns builds SQL expressions, so the
caller's query streams the rest of the file. CSV and JSON cells stay text until a query asks for
a number or, through `tables.dates`, a date.
"""

import csv
import gzip
import re
import zlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msaf_skip.errors import MsafSkipError
from msaf_skip.tables.sql import (
    Connection,
    format_reader_arguments,
    open_cursor,
    quote_sql_identifier,
    quote_sql_string,
)
from msaf_skip.util.files import (
    PathLike,
    expand_glob,
    is_parquet,
    list_files,
    require_file,
    to_path_list,
)
from msaf_skip.util.types import Array

if TYPE_CHECKING:
    import pandas as pd

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".parquet", ".pq")
FLOAT_TYPES = ("DOUBLE", "FLOAT")

_HEAD_CHARACTER_COUNT = 1_000_000
_HEAD_ROW_COUNT = 1000
_DIALECT_ROW_COUNT = 50
_DELIMITERS = ",;\t| "
# A mark before exactly three digits may group thousands, so it does not show the decimal mark.
# Nor does a mark that occurs twice, as in a date or an IP address.
_DECIMAL_NUMBER = re.compile(
    r"[-+]?(?:(?:0|\d{4,})([.,])\d+|(?!.*\..*\.\d+$|.*,.*,\d+$)[\d.,]*\d([.,])(?:\d\d?|\d{4,}))"
)
_CLOCK_PATTERN = r"'^\s*(?:(\d+):)?(\d+):([0-5]\d(?:\.\d+)?)\s*$'"


class TableColumn(NamedTuple):
    sql: str
    type: str

    @property
    def is_text(self) -> bool:
        return self.type == "VARCHAR" or self.type.startswith("ENUM")

    @property
    def is_list(self) -> bool:
        return self.type.endswith("[]")


@dataclass(frozen=True)
class Table:
    """A file or DataFrame as SQL.

    Attributes
    ----------
    path : Path
        The table's name in error messages.
    source : str
        The SQL that follows FROM.
    columns : dict
        The columns, by the `normalize_column_name` of their names.
    decimal_mark : str or None
        "." or ",", or None if the first rows do not show which.
    frame : DataFrame or None
        The rows, if they are in memory. `attach` registers them with a connection.
    """

    path: Path
    source: str
    columns: dict[str, TableColumn]
    decimal_mark: str | None = "."
    frame: pd.DataFrame | None = None

    def __contains__(self, name: str) -> bool:
        return normalize_column_name(name) in self.columns

    def has_columns(self, names: Iterable[str]) -> bool:
        return all(name in self for name in names)

    def find_column(self, *names: str) -> str | None:
        """Return the first of `names` that the table has."""
        return next((name for name in names if name in self), None)

    def get_column(self, name: str) -> TableColumn:
        return self.columns[normalize_column_name(name)]

    def format_column_names(self) -> str:
        """Return the column names for an error message."""
        # Without a header these are the cells of a row: omit e-mail addresses, IPs and numbers.
        names = [name for name in self.columns if not re.search(r"@|\d[.:]\w*[.:]|^\d", name)]
        return repr(", ".join(names)[:200])

    def attach(self, cursor: Connection) -> None:
        if self.frame is not None:
            cursor.register(self.source, self.frame)

    def fetch(self, select: str, clauses: str = "") -> dict[str, Array]:
        """Run ``SELECT select FROM table clauses``. A column that holds NULL is a masked array."""
        with open_cursor(self.path) as cursor:
            self.attach(cursor)
            return cursor.execute(f"SELECT {select} FROM {self.source} {clauses}").fetchnumpy()

    def get_head_cells(self, name: str) -> list[str]:
        """Return the non-blank cells of a column's first rows, as text."""
        return self._head_cells.get(normalize_column_name(name), [])

    @cached_property
    def _head_cells(self) -> dict[str, list[str]]:
        names = [name for name, column in self.columns.items() if not column.is_list]
        select = ", ".join(
            f"coalesce({self.build_text_sql(name)}, '') AS cell{index}"
            for index, name in enumerate(names)
        )
        arrays = self.fetch(select, f"LIMIT {_HEAD_ROW_COUNT}").values() if names else []
        return {name: list(filter(None, cells)) for name, cells in zip(names, arrays, strict=True)}

    @property
    def blank_row_sql(self) -> str:
        """An SQL condition that is true for a row without any value."""
        return f"coalesce({', '.join(map(self.build_text_sql, self.columns))}) IS NULL"

    def build_text_sql(self, name: str) -> str:
        """Return SQL for a column's trimmed text. A blank cell is NULL."""
        column = self.get_column(name)
        if column.type in FLOAT_TYPES:  # pandas stores integers as floats once one is missing
            return rf"nullif(regexp_replace({column.sql}::VARCHAR, '\.0$', ''), 'nan')"
        return f"nullif(trim({column.sql}::VARCHAR), '')"

    def build_number_sql(self, name: str, *, quick: bool = False) -> str:
        """Return SQL for a column's numbers. An invalid or ambiguous number is NULL.

        With `quick`, grouped thousands may be NULL too, and the query is planned in half the time.
        """
        cell, column_type = self.get_column(name)
        direct_cast = f"try_cast({cell} AS DOUBLE)"
        if column_type != "VARCHAR" or (quick and self.decimal_mark == "."):
            return direct_cast
        separator = {".": "[,", ",": "[.", None: "["}[self.decimal_mark] + " '\xa0\u202f]"
        pattern = rf"\s*[-+]?[1-9]\d{{0,2}}({separator}\d{{3}})+([.,]\d+)?\s*"
        is_grouped = f"regexp_full_match({cell}, {quote_sql_string(pattern)})"
        ungrouped = f"regexp_replace({cell}, {quote_sql_string(separator)}, '', 'g')"
        localized = f"try_cast(replace(if({is_grouped}, {ungrouped}, {cell}), ',', '.') AS DOUBLE)"
        if self.decimal_mark == ".":
            return f"coalesce({direct_cast}, {localized})"
        # Most cells are integers, which need none of the patterns.
        integer = f"if(contains({cell}, '.'), NULL, {direct_cast})"
        return f"coalesce({integer}, if({self.build_ambiguity_sql(name)}, NULL, {localized}))"

    def build_ambiguity_sql(self, name: str) -> str:
        """Return SQL that is true for a cell such as 1.234, if the decimal mark is unknown."""
        cell, column_type = self.get_column(name)
        if column_type != "VARCHAR" or self.decimal_mark:
            return "false"
        return rf"regexp_full_match({cell}, '\s*[-+]?[1-9]\d{{0,2}}([.,]\d{{3}})+([.,]\d+)?\s*')"

    def build_clock_seconds_sql(self, name: str) -> str:
        """Return SQL for the seconds of a time such as 1:23.5 or 0:01:23. Other cells are NULL."""
        text = f"replace({self.get_column(name).sql}::VARCHAR, ',', '.')"
        hours, minutes, seconds = (
            f"try_cast(regexp_extract({text}, {_CLOCK_PATTERN}, {group}) AS DOUBLE)"
            for group in (1, 2, 3)
        )
        return f"(coalesce({hours}, 0) * 3600 + {minutes} * 60 + {seconds})"


def normalize_column_name(name: str) -> str:
    """Return the form in which column names are compared.

    >>> normalize_column_name(" Track ID")
    'track_id'
    """
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def open_table(
    path: PathLike, required: Collection[str], alternatives: Sequence[Collection[str]] = ()
) -> Table:
    """Open a file that has the `required` columns, or those of one of the `alternatives`."""
    table = describe_file(require_file(path), [required, *alternatives])
    return _require_columns(table, required, alternatives)


def open_frame(
    frame: pd.DataFrame, required: Collection[str], alternatives: Sequence[Collection[str]] = ()
) -> Table:
    """Open a DataFrame as `open_table` opens a file."""
    return _require_columns(describe_frame(frame), required, alternatives)


def describe_file(
    file: Path, headers: Sequence[Collection[str]], display_path: Path | None = None
) -> Table:
    """Open a file, whichever columns it has. Errors name `display_path`, by default `file`.

    The suffix selects Parquet, JSON and gzip. Any other file is delimited UTF-8 text, whose header
    is the row that best matches one of `headers`.
    """
    path, name = display_path or file, file.name.lower()
    arguments = format_reader_arguments(file)
    if is_parquet(file):
        return _describe_source(path, f"read_parquet({arguments})")
    arguments += f", compression='{'gzip' if name.endswith('.gz') else 'uncompressed'}'"
    if name.removesuffix(".gz").endswith((".json", ".jsonl", ".ndjson")):
        return _describe_json(path, arguments)
    return _describe_csv(path, _read_head_text(file, path), arguments, headers)


def describe_frame(frame: pd.DataFrame) -> Table:
    """Open a DataFrame, whichever columns it has. A named index becomes columns."""
    if any(frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    return _describe_source(Path("the DataFrame"), f"frame_{id(frame)}", frame)


def find_tables(
    inputs: PathLike | Iterable[PathLike], suffixes: Sequence[str] = TABLE_SUFFIXES
) -> list[Path]:
    """Return the files that files, directories and globs name, once each and in the given order.

    A directory gives its files with `suffixes`, gzipped or not, at any depth. Names that start
    with "." or "_" are skipped: Spark and macOS keep their own files under those.
    """
    files_by_real_path: dict[Path, Path] = {}
    for entry in to_path_list(inputs):
        matches = expand_glob(entry)
        files = [file for path in matches for file in _list_tables(path, tuple(suffixes))]
        if not files:
            cause = f"holds no {', '.join(suffixes)} file" if matches else "no such file"
            raise MsafSkipError(f"{entry}: {cause}")
        for file in files:
            files_by_real_path.setdefault(file.resolve(), file)
    return list(files_by_real_path.values())


def _require_columns(
    table: Table, required: Collection[str], alternatives: Sequence[Collection[str]]
) -> Table:
    if not any(map(table.has_columns, [required, *alternatives])):
        missing = " or ".join(name for name in required if name not in table)
        raise MsafSkipError(
            f"{table.path}: no column {missing} among {table.format_column_names()}"
        )
    return table


def _describe_source(path: Path, source: str, frame: pd.DataFrame | None = None) -> Table:
    with open_cursor(path) as cursor:
        Table(path, source, {}, frame=frame).attach(cursor)
        description = cursor.execute(f"DESCRIBE FROM {source}").fetchall()
    columns = [
        (name, TableColumn(quote_sql_identifier(name), column_type))
        for name, column_type, *_ in description
    ]
    return Table(path, source, _index_columns(path, columns), frame=frame)


def _describe_json(path: Path, arguments: str) -> Table:
    """Read every value as text, since types inferred from the first rows may not fit the rest."""
    inferred = _describe_source(
        path, f"read_json({arguments}, maximum_depth=1, map_inference_threshold=-1)"
    )
    columns = {name: TableColumn(sql, "VARCHAR") for name, (sql, _) in inferred.columns.items()}
    types = ", ".join(f"{column.sql}: 'VARCHAR'" for column in columns.values())
    return Table(path, f"read_json({arguments}, format='auto', columns={{{types}}})", columns)


def _describe_csv(
    path: Path, head: str, arguments: str, headers: Sequence[Collection[str]]
) -> Table:
    lines = head.split("\n")
    try:
        header_index, delimiter, header = _find_header(lines, headers)
        body = lines[header_index + 1 :]
        # DuckDB skips rows, not lines, and a quoted title may span several lines.
        skipped_count = len(list(csv.reader(lines[: header_index + 1], delimiter=delimiter)))
        rows = list(csv.reader(body[:_DIALECT_ROW_COUNT], delimiter=delimiter))
    except csv.Error as error:
        raise MsafSkipError(f"{path}: not a readable table: {error}") from error
    dialect = (
        f"{arguments}, auto_detect=false, header=false, skip={skipped_count}, "
        f"""delim={quote_sql_string(delimiter)}, quote='"', escape='"'"""
    )
    # Unless DuckDB is strict, an unclosed quote silently consumes the rest of the file.
    has_quotes = '"' in head
    is_strict = len(head) == _HEAD_CHARACTER_COUNT or (
        has_quotes and any(line.count('"') % 2 for line in body)
    )
    if is_strict and not has_quotes:  # DuckDB cannot pad rows if a cell spans several lines
        dialect += ", null_padding=true"
    columns = [(name, TableColumn(f"c{index}", "VARCHAR")) for index, name in enumerate(header)]
    source = _build_csv_source_sql(dialect, len(header), is_strict)
    return Table(path, source, _index_columns(path, columns), _find_decimal_mark(rows, delimiter))


def _read_head_text(file: Path, path: Path) -> str:
    opener = gzip.open if file.suffix.lower() == ".gz" else open
    try:
        with opener(file, "rt", encoding="utf-8-sig") as stream:
            return stream.read(_HEAD_CHARACTER_COUNT)
    except UnicodeDecodeError as error:
        raise MsafSkipError(f"{path}: not UTF-8 text; save it as CSV in UTF-8") from error
    except (OSError, EOFError, zlib.error) as error:
        raise MsafSkipError(f"{path}: cannot be read: {error}") from error


def _find_header(
    lines: list[str], headers: Sequence[Collection[str]]
) -> tuple[int, str, list[str]]:
    """Return the line index, delimiter and cells of the row that best matches one of `headers`.

    Without any match, return the widest row, so that the caller's error can list its names.
    DuckDB's sniffer guesses where a name gives certainty, and is slower than reading a profile.
    """
    name_sets = [set(map(normalize_column_name, names)) for names in headers]
    best_row, best_score = (0, ",", [""]), (0.0, 0)
    for index, line in enumerate(lines[:_DIALECT_ROW_COUNT]):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = set(map(normalize_column_name, cells))
            fraction = max(len(names & known) / len(known) if known else 1 for known in name_sets)
            if fraction == 1:
                return index, delimiter, cells
            if (score := (fraction, 0 if delimiter == " " else len(cells))) > best_score:
                best_row, best_score = (index, delimiter, cells), score
    return best_row


def _find_decimal_mark(rows: list[list[str]], delimiter: str) -> str | None:
    matches = [_DECIMAL_NUMBER.fullmatch(cell.strip()) for row in rows for cell in row]
    marks = {match[1] or match[2] for match in matches if match}
    if not marks and delimiter == ",":
        return "."
    return marks.pop() if len(marks) == 1 else None


def _build_csv_source_sql(dialect: str, column_count: int, is_strict: bool) -> str:
    """Unless `is_strict`, accept short rows and mixed line endings, as in files edited by hand."""
    types = ", ".join(f"c{index}: 'VARCHAR'" for index in range(column_count))
    if is_strict:
        return f"read_csv({dialect}, columns={{{types}}})"
    # DuckDB would drop surplus cells, and so misread "0,1,5" under the header "time,skips".
    return (
        f"(FROM read_csv({dialect}, strict_mode=false, null_padding=true, "
        f"columns={{{types}, surplus: 'VARCHAR'}}) "
        "WHERE if(trim(surplus) <> '', error('a row has more cells than the header'), true))"
    )


def _index_columns(path: Path, columns: list[tuple[str, TableColumn]]) -> dict[str, TableColumn]:
    columns_by_name = {}
    for name, column in columns:
        if normalize_column_name(name) in columns_by_name:
            raise MsafSkipError(f"{path}: two columns are named {name.strip()!r}")
        if name.strip():
            columns_by_name[normalize_column_name(name)] = column
    return columns_by_name


def _list_tables(path: Path, suffixes: tuple[str, ...]) -> list[Path]:
    return [
        file
        for file in list_files(path)
        if file == path
        or (
            file.name.lower().removesuffix(".gz").endswith(suffixes)
            and not any(part.startswith("_") for part in file.relative_to(path).parts)
        )
    ]
