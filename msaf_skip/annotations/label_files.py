"""Label files: .lab, CSV, Audacity's and Sonic Visualiser's exports, and typed lists of times."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from msaf_skip.annotations.intervals import (
    SAME_TIME_SECONDS,
    LabeledInterval,
    normalize_interval,
    parse_confidence,
)
from msaf_skip.annotations.plausibility import validate_not_row_numbers, validate_unitless_sections
from msaf_skip.annotations.text_tables import (
    Columns,
    ColumnSpec,
    HeaderSchema,
    Rows,
    TextTable,
    get_cell,
    is_time,
    parse_table,
    parse_time,
    read_lines,
    translate_parse_errors,
)
from msaf_skip.segmentation import LEVELS
from msaf_skip.util.types import Array

INTERVAL_ROLES = {
    "start": ("start", "begin", "onset", "from", "time", "timestamp", "position", "boundary"),
    "end": ("end", "stop", "offset", "to", "finish"),
    "duration": ("duration", "length", "dur"),
}
RWC_CHORUS_NAME = re.compile(r"(.+)\.chorus\.txt", re.IGNORECASE)
"""The name of an RWC section file, whose times are hundredths of a second."""

_LABEL_NAMES = "label function section segment name part text annotation description title value"
_SCHEMA = HeaderSchema(
    {
        **INTERVAL_ROLES,
        "label_confidence": ("label_confidence",),
        "label": _LABEL_NAMES.split(),
        "letter": ("letter",),
        "level": ("level",),
        "confidence": ("confidence",),
    },
    subjects=("section", "segment"),
    example="start,end,label or start,duration,label",
)
_HEADER_ADVICE = f"name the columns in a header, such as {_SCHEMA.example}"

# `escape_formula` puts an apostrophe before text that a spreadsheet would evaluate.
_FORMULA_ESCAPE = re.compile(r"^'(?=\s*[=+@-])")
_RWC_KEY_CHANGE = re.compile(r"\W*\([-+]?\d+\)$")
_LEADING_DIGIT = re.compile(r"\W*\d")
_CLOCK_TIME = re.compile(r"\s*\d+:\d")
_DASH = r"[-\u2010-\u2015\u2212]"
_RANGE_MARK = rf"(?:{_DASH}{{1,2}}>?|\u2192|~|to)"
# "0:00 - 0:15 Intro", "0:00 - Intro" or "[0:00] Intro". After m:ss, an end must be m:ss too.
_TYPED_LINE = re.compile(
    rf"""\s*(?P<bracket>[\[(])?
    (?P<start>(?P<clock>(?:\d+:){{1,2}})?\d+(?:[.,]\d+)?)s?
    (?:(?(clock)\s*{_RANGE_MARK}\s*|(?:\s+{_RANGE_MARK}\s+|{_RANGE_MARK}))
       (?P<end>(?(clock)\d+:)(?:\d+:)*\d+(?:[.,]\d+)?)s?)?
    [\])]?(?:$|(?P<dash>\s+{_DASH}\s|:\s)|\s|(?(end)[,;|]|(?!)))(?P<label>.*)""",
    re.VERBOSE,
)


def read_labeled_intervals(path: Path) -> dict[str, list[LabeledInterval]]:
    """Return a file's rows by level. A row that has no end is a point: it ends at its start."""
    lines = read_lines(path)
    with translate_parse_errors(path):
        typed_lines = _convert_typed_lines(lines)
        table = parse_table(typed_lines or lines, _SCHEMA, "\t" if typed_lines else "")
        if RWC_CHORUS_NAME.fullmatch(path.name) and not table.header:
            columns, rows = _assign_roles(table, ["start", "end"])
            columns |= {"start": ColumnSpec(0, "cs"), "end": ColumnSpec(1, "cs")}
            rows = {n: [*row[:-1], _RWC_KEY_CHANGE.sub("", row[-1])] for n, row in rows.items()}
        elif typed_lines:
            columns = {"start": ColumnSpec(0), "end": ColumnSpec(1), "label": ColumnSpec(2)}
            rows = {n: [*row[:2], " ".join(row[2:])] for n, row in table.rows.items()}
        elif table.header:
            columns, rows = _apply_header(table)
        else:
            columns, rows = _assign_roles(table, _infer_number_roles(table.rows))
        levels = _parse_levels(rows, columns)
        if columns["start"].unit is None and len(levels) == 1:
            start_cells = [get_cell(row, columns["start"].position) for row in rows.values()]
            ((level, intervals),) = levels.items()
            if all(interval.start == interval.end for interval in intervals):
                validate_not_row_numbers(start_cells)
            validate_unitless_sections(start_cells, np.array([row[:2] for row in intervals]))
            if typed_lines and all(":" in cell for cell in start_cells):
                levels[level] = _close_inclusive_ranges(intervals)
        return levels


def _convert_typed_lines(lines: list[str]) -> list[str] | None:
    """Rewrite a list such as "0:00 - 0:15 Intro" with tabs. Return None for any other file."""
    line_matches = list(map(_TYPED_LINE.fullmatch, lines))
    matches = [match for match in line_matches if match]
    marked_count = sum(any(match.group("bracket", "end", "dash")) for match in matches)
    has_clock_range = any(match["clock"] and match["end"] for match in matches)
    if not marked_count or not (
        has_clock_range or 2 * marked_count >= sum(map(bool, map(_LEADING_DIGIT.match, lines)))
    ):
        return None
    converted: list[str] = []
    for number, (line, match) in enumerate(zip(lines, line_matches, strict=True), 1):
        if match and match["dash"] and _CLOCK_TIME.match(match["label"]):
            raise ValueError(
                f"line {number}: {line.strip()[:40]!r} does not start with a valid range"
            )
        if match:
            converted.append(f"{match['start']}\t{match['end'] or ''}\t{match['label']}")
        else:
            # m:ss states its own unit, so any text above it is a title.
            is_title = matches[0]["clock"] and not any(converted) and not _CLOCK_TIME.search(line)
            converted.append("" if is_title else line)
    return converted


def _close_inclusive_ranges(intervals: list[LabeledInterval]) -> list[LabeledInterval]:
    """Make "0:00 - 0:14" end at 0:15, if every range starts 1 s after the previous one ends."""
    next_starts = [interval.start for interval in intervals[1:]]
    pairs = list(zip(intervals, next_starts, strict=False))
    if all(next_start - interval.end == 1 for interval, next_start in pairs):
        return [*(interval._replace(end=start) for interval, start in pairs), intervals[-1]]
    return intervals


def _apply_header(table: TextTable) -> tuple[Columns, Rows]:
    """Return the header's columns, and rows that have one cell for each of its names."""
    last_index, columns, rows = len(table.header) - 1, dict(table.columns), {}
    for line_number, row in table.rows.items():
        if table.delimiter != " " and any(row[last_index + 1 :]):
            raise ValueError(f"line {line_number}: the row has more cells than the header")
        rows[line_number] = [*row[:last_index], _strip_quotes(" ".join(row[last_index:]).strip())]
    # If no column is named as the label, it is the first other column that contains letters.
    named_indices = {column.position for column in columns.values()}
    for index in sorted(set(range(len(table.header))) - named_indices):
        if any(re.search(r"[^\W\d]", get_cell(row, index)) for row in rows.values()):
            columns.setdefault("label", ColumnSpec(index))
    return columns, rows


def _assign_roles(table: TextTable, number_roles: Sequence[str]) -> tuple[Columns, Rows]:
    """Give the leading cells of each row these roles, and join its other cells as the label."""
    count, separator = len(number_roles), ", " if table.delimiter == "," else " "
    rows = {}
    for line_number, row in table.rows.items():
        cells = [cell for cell in row if cell]
        rows[line_number] = [*cells[:count], _strip_quotes(separator.join(cells[count:]))]
    return {role: ColumnSpec(index) for index, role in enumerate([*number_roles, "label"])}, rows


def _infer_number_roles(table_rows: Rows) -> list[str]:
    """Return the roles of the numbers that start the rows of a file with no header.

    The evidence is whether sections end where the next one starts. Raise if it is ambiguous.
    """
    rows = [cells for row in table_rows.values() if is_time((cells := [*filter(None, row)])[0])]
    pairs = [row for row in rows if is_time(get_cell(row, 1))]
    if 2 * len(pairs) <= len(rows):
        return ["start"]
    starts, second = np.array([[parse_time(row[0]), parse_time(row[1])] for row in pairs]).T
    if not _compare_times(second[:-1], starts[1:]).all():
        validate_not_row_numbers([row[0] for row in rows], min_row_count=2)
    has_three = len(pairs) == len(rows) and all(is_time(get_cell(row, 2)) for row in rows)
    if has_three and (roles := _infer_three_number_roles(rows, starts, second)):
        return roles
    return ["start", _infer_second_role(starts, second)]


def _infer_second_role(starts: Array, second: Array) -> str:
    """Return whether the second number is an "end" or a "duration"."""
    order = np.argsort(starts, kind="stable")
    starts, second = starts[order], second[order]
    is_region = second != starts
    adjacent_as_ends = _compare_times(second[:-1], starts[1:])
    adjacent_as_durations = _compare_times((starts + second)[:-1], starts[1:])
    if adjacent_as_ends.all() or not is_region.any():
        return "end"
    if adjacent_as_durations.all() and (second < starts - SAME_TIME_SECONDS).any():
        return "duration"
    duration_count = (adjacent_as_durations & is_region[:-1]).sum()
    if adjacent_as_durations.all() or duration_count > adjacent_as_ends.sum():
        raise ValueError(
            f"the rows are adjacent only if the second column is a duration; {_HEADER_ADVICE}"
        )
    return "end"


def _infer_three_number_roles(
    rows: list[list[str]], starts: Array, second: Array
) -> list[str] | None:
    """Return None if the third number is the label. Sonic Visualiser's is the duration."""
    third = np.array([parse_time(row[2]) for row in rows])
    is_second_integer, is_third_integer = (
        all(row[index].isdecimal() for row in rows) for index in (1, 2)
    )
    if len(rows) > 1 or not is_third_integer:
        if _compare_times(starts + third, second).all():
            return ["start", "end", "duration"]
        if _compare_times(starts + second, third).all():
            return ["start", "duration", "end"]
    second_count = max(
        _compare_times(ends[:-1], starts[1:]).sum() for ends in (second, starts + second)
    )
    third_count = _compare_times((starts + third)[:-1], starts[1:]).sum()
    is_undecided = third_count == second_count and not is_third_integer
    if third_count > second_count or (is_undecided and is_second_integer):
        return ["start", "value", "duration"]
    if is_undecided:
        raise ValueError(f"the rows start with three numbers of unclear meaning; {_HEADER_ADVICE}")
    return None


def _compare_times(times: Array, other_times: Array) -> Array:
    """Return a mask of the pairs that are the same boundary."""
    return np.abs(times - other_times) <= SAME_TIME_SECONDS


def _parse_levels(rows: Rows, columns: Columns) -> dict[str, list[LabeledInterval]]:
    levels: dict[str, list[LabeledInterval]] = defaultdict(list)
    for line_number, row in rows.items():
        cells = {role: get_cell(row, column.position) for role, column in columns.items()}
        try:
            level = cells.get("level", "").lower() or LEVELS[0]
            if level not in LEVELS:
                raise ValueError(f"level {level!r} is neither {' nor '.join(LEVELS)}")
            if (interval := _parse_interval(cells, columns)) is None:
                continue
            if not interval.has_end and levels[level] and interval.start < levels[level][-1].start:
                previous = levels[level][-1].start
                raise ValueError(f"the time decreases from {previous:g} to {interval.start:g}")
        except ValueError as error:
            raise ValueError(f"line {line_number}: {error}") from error
        levels[level].append(interval)
    if not levels:
        raise ValueError("the file has no data rows")
    return levels


def _parse_interval(cells: dict[str, str], columns: Columns) -> LabeledInterval | None:
    start = end = parse_time(cells["start"], columns["start"].unit)
    if cells.get("end"):
        end = parse_time(cells["end"], columns["end"].unit)
    elif cells.get("duration"):
        end = round(start + parse_time(cells["duration"], columns["duration"].unit), 9)
    if end < start - SAME_TIME_SECONDS:
        raise ValueError(f"end {end:g} is before start {start:g}; {_HEADER_ADVICE}")
    label = _FORMULA_ESCAPE.sub("", cells.get("label", ""))
    confidences = (
        parse_confidence(cells.get("confidence")),
        parse_confidence(cells.get("label_confidence")),
    )
    letter, has_end = cells.get("letter") or None, bool(cells.get("end") or cells.get("duration"))
    return normalize_interval(LabeledInterval(start, end, label, letter, *confidences, has_end))


def _strip_quotes(label: str) -> str:
    return label.strip('" ') if label.startswith('"') else label
