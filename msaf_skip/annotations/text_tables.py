"""Small text tables of timed rows: the delimiter, the header, and the notation of times.

Label, beat and word files share this reader. Most have no header, which `tables.reader` requires,
and they are too small to gain from DuckDB. Errors in a file's content are raised as `ValueError`,
and `translate_parse_errors` adds the file's name.
"""

import csv
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path
from statistics import median_low
from typing import Literal, NamedTuple

from msaf_skip.annotations.plausibility import validate_not_row_numbers
from msaf_skip.errors import MsafSkipError
from msaf_skip.util.column_names import UNIT_PATTERNS, parse_time_unit, split_column_name
from msaf_skip.util.files import require_file, translate_os_errors

MAX_BYTES = 1_000_000
TIME = re.compile(r"([-+]?)((?:\d+:){0,2})(\d+(?:[.,]\d+|\.)?(?:e[-+]?\d+)?|\.\d+)(?: ?s)?", re.I)

# If two delimiters score equally, the earlier is chosen, since a comma may be a decimal mark.
_DELIMITERS = "\t;| ,"
_SAMPLE_LINE_COUNT = 12
_MAX_HEADER_ROW = 12
_SPREADSHEET_ERROR = re.compile(r"#(\S+[!?]|N/?[A-Z])")
_OPEN_QUOTE = re.compile(r'(^|[\t;|,])"([^"]|"")*$')
_GROUPED_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")

_UNIT_WORD = re.compile("|".join(UNIT_PATTERNS.values()))
_MINUTE_WORDS = frozenset({"m", "mm", "min", "mins", "minutes"})
_CLOCK_WORDS = _MINUTE_WORDS | {"h", "hh", "ss"}
_FILLER_WORDS = frozenset({"time", "times", "in"})
# Column names that are not times in seconds. They show that a line is a header and not a title.
_COUNTER_WORD = re.compile(r"(bar|measure|beat|frame|sample|tick|row|number|hundredth)s?|index|id")

type Rows = dict[int, list[str]]
"""Cells by line number."""

type TimeUnit = Literal["s", "ms", "cs", "clock"]
"""Seconds, milliseconds, hundredths of a second, or [h:]m:s only."""

_UNITS_PER_SECOND = {"ms": 1000, "cs": 100}


class ColumnSpec(NamedTuple):
    """A column's index, and its time unit if the file states one."""

    position: int
    unit: TimeUnit | None = None


type Columns = dict[str, ColumnSpec]
"""Columns by role, such as "start" or "label"."""


@dataclass(frozen=True)
class HeaderSchema:
    """The column names of one kind of file.

    Attributes
    ----------
    roles : mapping
        For each role, its names in order of preference. "start" is required in a header.
    subjects : collection of str
        Words that may qualify a name, as "word" does in `word_start`.
    example : str
        A valid header, for error messages.
    """

    roles: Mapping[str, Collection[str]]
    subjects: Collection[str]
    example: str

    def match_columns(self, header: list[str]) -> Columns:
        """Return the columns of `header` that have a known name, by role."""
        names = [set(split_column_name(cell)) for cell in header]
        keywords = [_remove_unit_words(name) for name in names]
        ignored = {*_FILLER_WORDS, *self.subjects}
        columns: Columns = {}
        unused = dict(enumerate(keywords))
        for role, synonyms in self.roles.items():
            matches = (
                index
                for words in (set(synonym.split("_")) for synonym in synonyms)
                for index, name in unused.items()
                if words <= name <= words | ignored
            )
            if (index := next(matches, None)) is not None:
                columns[role] = ColumnSpec(index, _parse_unit(header[index]))
                del unused[index]
        # A bare unit, such as "seconds", names the start, unless minutes have their own column.
        if "start" not in columns and not any(name and name <= _MINUTE_WORDS for name in names):
            for index, name in unused.items():
                if name <= ignored and (unit := _parse_unit(header[index])):
                    return columns | {"start": ColumnSpec(index, unit)}
        return columns

    def is_header_vocabulary(self, row: list[str]) -> bool:
        """Return whether every word of `row` occurs in column names."""
        words = _remove_unit_words(set(split_column_name(" ".join(row))))
        words -= {*_FILLER_WORDS, *self.subjects}.union(*self.roles.values())
        return any(map(split_column_name, row)) and all(map(_COUNTER_WORD.fullmatch, words))

    def make_header_error(self, line_number: int, header: list[str]) -> ValueError:
        return ValueError(
            f"line {line_number}: the header {', '.join(filter(None, header))[:80]!r} names no "
            f"column of times in seconds; use a header such as {self.example}, or start the line "
            "with # if it is a title"
        )


@dataclass(frozen=True)
class TextTable:
    """A file's data rows. `header` and `columns` are empty if it has no header."""

    rows: Rows
    delimiter: str
    header: list[str]
    header_line_number: int
    columns: Columns


@contextmanager
def translate_parse_errors(source: object) -> Iterator[None]:
    """Raise a `ValueError` of the block as an `MsafSkipError` that names `source`."""
    try:
        yield
    except (ValueError, csv.Error) as error:
        raise MsafSkipError(f"{source}: {error}") from error


def read_lines(path: Path) -> list[str]:
    with translate_os_errors(path, "read"):
        if (size := require_file(path).stat().st_size) > MAX_BYTES:
            raise MsafSkipError(f"{path}: file size {size} exceeds the limit of {MAX_BYTES} bytes")
        try:
            return path.read_text(encoding="utf-8-sig").split("\n")
        except UnicodeDecodeError as error:
            raise MsafSkipError(f"{path}: not UTF-8 text; save it as UTF-8") from error


def parse_table(lines: list[str], schema: HeaderSchema, delimiter: str = "") -> TextTable:
    """Split lines into a header and data rows. Titles, comments and empty rows are dropped.

    `delimiter` is detected by default. A header that `schema` does not match is an error.
    """
    records = _join_quoted_lines(lines)
    delimiter = delimiter or _detect_delimiter(list(records.values()), schema)
    split_rows = ((number, _split_line(line, delimiter)) for number, line in records.items())
    rows = {number: row for number, row in split_rows if any(row)}
    if (line_number := _find_header(rows, delimiter, schema)) is None:
        return TextTable(_select_headerless_rows(rows, delimiter, schema), delimiter, [], 0, {})
    header = _join_units(rows[line_number])
    columns = schema.match_columns(header)
    start_index = columns["start"].position
    data_rows = {
        number: row
        for number, row in rows.items()
        if number > line_number and row != rows[line_number] and not _is_comment(row, start_index)
    }
    if delimiter == " " and data_rows:
        _check_space_separated_header(header, line_number, data_rows, start_index)
    units = {columns[role].unit for role in ("start", "end", "duration") if role in columns}
    if {"ms", None} <= units:
        raise ValueError(f"line {line_number}: state the unit in every column of times, or in none")
    return TextTable(data_rows, delimiter, header, line_number, columns)


def parse_time(cell: str, unit: TimeUnit | None = None) -> float:
    """Convert a cell such as "83.5", "83,5" or "1:23.5" to seconds."""
    if not (match := TIME.fullmatch(cell)):
        raise ValueError(f"{cell[:40]!r} is not a time, such as 83.5 or 1:23.5")
    sign, clock, last_field = match.groups()
    value = float(last_field.replace(",", "."))
    if clock:
        fields = reversed(clock.split(":")[:-1])
        value += sum(int(field) * 60**power for power, field in enumerate(fields, 1))
    elif unit == "clock" and value:
        raise ValueError(f"{cell!r} in a column of minutes is ambiguous; write m:ss, or seconds")
    elif unit == "ms" and _GROUPED_THOUSANDS.fullmatch(cell):
        raise ValueError(f"{cell!r} ms is ambiguous; write it without a thousands separator")
    elif unit:
        value /= _UNITS_PER_SECOND.get(unit, 1)
    return -value if sign == "-" else value


def parse_time_column(rows: Rows, column: ColumnSpec) -> list[float]:
    times = []
    for line_number, row in rows.items():
        try:
            times.append(parse_time(get_cell(row, column.position), column.unit))
        except ValueError as error:
            raise ValueError(f"line {line_number}: {error}") from error
    return times


def get_cell(row: list[str], index: int) -> str:
    return row[index] if index < len(row) else ""


def is_time(cell: str) -> bool:
    return TIME.fullmatch(cell) is not None


def _join_quoted_lines(lines: list[str]) -> dict[int, str]:
    """Drop empty lines, and join the lines of a quoted cell, unless one starts with a time."""
    records: dict[int, str] = {}
    open_record = 0
    for number, line in enumerate(lines, 1):
        # Audacity writes a label's frequency range on a line that starts with a backslash.
        # A table that was copied from Markdown is between code fences.
        if not line.strip() or line.lstrip().startswith(("\\", "```")):
            continue
        if open_record and not TIME.match(line.lstrip('" ')):
            records[open_record] += f" {line}"
            open_record = 0 if line.count('"') % 2 else open_record
        else:
            records[number] = line
            open_record = number if line.count('"') % 2 and _OPEN_QUOTE.search(line) else 0
    return records


def _detect_delimiter(lines: list[str], schema: HeaderSchema) -> str:
    """Return the delimiter of the header, or else the one that best isolates times."""
    sample = lines[-_SAMPLE_LINE_COUNT:]
    text = "".join(sample)
    delimiters = [delimiter for delimiter in _DELIMITERS if delimiter in text]
    for delimiter in delimiters:
        for line in takewhile(lambda line: not TIME.match(line), lines[:_MAX_HEADER_ROW]):
            header = _split_line(line, delimiter)
            start = delimiter != " " and header[1:] and schema.match_columns(header).get("start")
            rows = (_split_line(row, delimiter) for row in sample)
            if start and any(is_time(get_cell(row, start.position)) for row in rows):
                return delimiter

    def score_delimiter(delimiter: str) -> tuple[int, bool, int]:
        """Rank by the rows that start with a time, then with two, then by all cells of times."""
        flags = [
            [is_time(cell) for cell in _split_line(line, delimiter) if cell] for line in sample
        ]
        leading = [row[:2] for row in flags if row[:1] == [True]]
        has_pairs = 2 * leading.count([True, True]) > len(leading)
        return len(leading), has_pairs, 0 if leading else sum(map(sum, flags))

    if len(delimiters) == 1 and delimiters != [" "]:
        return delimiters[0]
    return max(["\t", *delimiters], key=score_delimiter)


def _split_line(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return (re.sub(r"^\s*#\s+", "#", line) if "#" in line else line).split()
    if '"' not in line:
        return [cell.strip() for cell in line.split(delimiter)]
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _join_units(header: list[str]) -> list[str]:
    """Rejoin a name and its unit, as in "start (s)", in a header that was split at spaces."""
    cells: list[str] = []
    for cell in header:
        if cells and cell.startswith(("(", "[")):
            cells[-1] += cell
        else:
            cells.append(cell)
    return cells


def _check_space_separated_header(
    header: list[str], line_number: int, rows: Rows, start_index: int
) -> None:
    """Raise if the names are not aligned with the columns, as with "Beat Time" or an unnamed index.

    A row may have more cells than the header, since its last cell is text that can contain spaces.
    """
    last_index = len(header) - 1
    if median_low(map(len, rows.values())) < len(header) or all(
        len(row) > len(header) and is_time(row[last_index]) for row in rows.values()
    ):
        raise ValueError(
            f"line {line_number}: the header has {len(header)} words but the rows have another "
            "number of columns; separate the columns with tabs or commas"
        )
    validate_not_row_numbers([get_cell(row, start_index) for row in rows.values()])


def _is_comment(row: list[str], start_index: int) -> bool:
    has_marker = row[0].startswith("#") and not _SPREADSHEET_ERROR.fullmatch(row[0])
    return has_marker and not is_time(get_cell(row, start_index))


def _find_header(rows: Rows, delimiter: str, schema: HeaderSchema) -> int | None:
    """Return the line number of the row above the data that names a start and the most roles."""
    has_one_column = all(len(row) == 1 for row in islice(reversed(rows.values()), 2))
    role_counts = {}
    for number, row in islice(rows.items(), _MAX_HEADER_ROW):
        if is_time(row[0]) and (has_one_column or any(row[1:])):
            break
        # A comment or a title that is split at spaces can contain a name such as "from".
        may_be_prose = delimiter == " " or (row[0].startswith("#") and row[0] != "#")
        if any(map(is_time, row)) or (may_be_prose and not schema.is_header_vocabulary(row)):
            continue
        if "start" in (columns := schema.match_columns(_join_units(row))):
            role_counts[number] = len(columns)
    return max(role_counts, key=role_counts.__getitem__, default=None)


def _select_headerless_rows(rows: Rows, delimiter: str, schema: HeaderSchema) -> Rows:
    """Return the rows from the first that starts with a time. The rows above it must be titles."""
    if first_column := min((_count_leading_blanks(row) for row in rows.values()), default=0):
        rows = {number: row[first_column:] for number, row in rows.items()}
    preamble = dict(takewhile(lambda item: not is_time(next(filter(None, item[1]))), rows.items()))
    data_rows = {
        number: row
        for number, row in rows.items()
        if number not in preamble and not _is_comment(row, 0)
    }
    if not data_rows:
        raise ValueError(f"no line starts with a time; use a header such as {schema.example}")
    width = median_low(sum(map(bool, row)) for row in data_rows.values())
    time_count = 0
    for number, row in preamble.items():
        cells = _join_units([cell for cell in row if cell])
        if schema.is_header_vocabulary(cells) and not any(map(is_time, cells)):
            raise schema.make_header_error(number, cells)
        if _is_comment(cells, 0):
            continue
        # Titles contain at most one number. A row with a mistyped start has its end next.
        time_count += sum(map(is_time, cells))
        if time_count > 1 or (is_time(get_cell(cells, 1)) and len(cells) >= width):
            parse_time_column({number: cells}, ColumnSpec(0))  # Raises, since that is no time
        if len(cells) == width or (len(cells) > 1 and delimiter != " "):
            raise schema.make_header_error(number, cells)
    return data_rows


def _count_leading_blanks(row: list[str]) -> int:
    return 0 if row[0] else len(list(takewhile(lambda cell: not cell, row)))


def _remove_unit_words(words: set[str]) -> set[str]:
    has_hours_only = words & {"h", "hh"} and not words & {"s", "ss"}  # As in hh:mm
    clock_words = _CLOCK_WORDS - {"h", "hh"} if has_hours_only else _CLOCK_WORDS
    return {word for word in words - clock_words if not _UNIT_WORD.fullmatch(word)}


def _parse_unit(name: str) -> TimeUnit | None:
    if _MINUTE_WORDS.intersection(split_column_name(name)):
        return "clock"
    unit = parse_time_unit(name)
    return "ms" if unit == "ms" else "s" if unit else None
