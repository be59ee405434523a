"""Beat files: on each line, a time in seconds and optionally the beat's position in its bar."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

import numpy as np

from msaf_skip.annotations.plausibility import validate_beat_times, validate_not_row_numbers
from msaf_skip.annotations.text_tables import (
    ColumnSpec,
    HeaderSchema,
    Rows,
    TextTable,
    get_cell,
    is_time,
    parse_table,
    parse_time,
    parse_time_column,
    read_lines,
    translate_parse_errors,
)
from msaf_skip.util.column_names import split_column_name
from msaf_skip.util.files import PathLike, get_status, write_text
from msaf_skip.util.types import Array

# Some files give these names to the times, and others to the positions.
_AMBIGUOUS_NAMES = ("beat", "beats", "downbeat", "downbeats", "position")
_SCHEMA = HeaderSchema(
    {
        "start": ("time", "times", "timestamp", "t", "onset", "start", *_AMBIGUOUS_NAMES),
        "end": ("end", "duration"),
        "label": ("label", "value", "count", "metre", "meter"),
    },
    subjects=("beat", "downbeat"),
    example="time,position",
)
_NOT_POSITION_NAME = re.compile(
    r"|(bar|measure)s?( (number|index))?|index|end.*|duration.*|confidence|strength|tempo|bpm"
)

_MAX_BEATS_PER_BAR = 32
# A longer count that never restarts numbers the beats of the whole song.
_MAX_SINGLE_BAR_BEATS = 7
_MIN_COUNTING_FRACTION = 0.7
_INTEGER = re.compile(r"(-?\d{1,9})(?:[.,]0*)?")
# Sonic Visualiser writes "12.3" for the third beat of bar 12.
_BAR_AND_BEAT = re.compile(r"(\d{1,6})[.,:|](\d{1,2})")
# ASAP's labels are "db", "b" and "bR", followed by any time and key signature: "db,4/4,0".
_DOWNBEAT_FLAGS = {"db": True, "downbeat": True, "true": True}
_DOWNBEAT_FLAGS |= {"b": False, "br": False, "beat": False, "false": False, "": False}
# The third column of RWC's BEAT.TXT. Other beats have their offset in the bar, in ticks.
_RWC_DOWNBEAT, _RWC_NOT_A_BEAT = "384", "-1"


@dataclass(frozen=True, eq=False)
class AnnotatedBeats:
    """Increasing times in seconds, and each beat's position in its bar. None means unknown."""

    beats: Array | None
    downbeats: Array | None
    positions: Array | None = None

    @classmethod
    def from_positions(cls, beats: Array, positions: Array | None) -> AnnotatedBeats:
        """Derive the downbeats from `positions`, which count from 1 and are 0 where unknown."""
        if positions is None or 1 not in positions:
            return cls(beats, None)
        return cls(beats, beats[positions == 1], positions)

    @property
    def directory_name(self) -> str:
        """The directory of a data set that stores this annotation."""
        return "downbeats" if self.beats is None else "beats"

    def to_text(self) -> str:
        times = self.downbeats if self.beats is None else self.beats
        assert times is not None
        if self.positions is None:
            return "".join(f"{time:.4f}\n" for time in times)
        rows = zip(times.tolist(), self.positions.tolist(), strict=True)
        return "".join(f"{time:.4f}\t{position}\n" for time, position in rows)


def read_beats(path: PathLike) -> AnnotatedBeats:
    """Read a beat file. In a directory named `downbeats`, times without positions are downbeats.

    An empty `.beats` file is a tracker's output for a song with no beat.
    """
    path = Path(path)
    if path.suffix.lower() == ".beats" and (status := get_status(path)) and not status.st_size:
        return AnnotatedBeats(np.zeros(0), np.zeros(0), np.zeros(0, int))
    lines = read_lines(path)
    with translate_parse_errors(path):
        table = parse_table(lines, _SCHEMA)
        times, positions = _parse_rwc(table) if _is_rwc(table) else _parse_beats(table)
        are_downbeats = (path.parent.name == "downbeats" or _has_only_downbeats(table.header)) and (
            positions is None or bool((positions == 1).all())
        )
        validate_beat_times(times, are_downbeats=are_downbeats)
    if are_downbeats:
        return AnnotatedBeats(None, times)
    return AnnotatedBeats.from_positions(times, positions)


def write_beats(path: PathLike, times: Array, positions: Array) -> None:
    write_text(path, AnnotatedBeats(times, times[positions == 1], positions).to_text())


def compute_bar_positions(beats: Array, downbeats: Array) -> Array:
    """Count beats from the one nearest to each downbeat. Without downbeats, every position is 0."""
    if not (len(beats) and len(downbeats)):
        return np.zeros(len(beats), int)
    bar_starts = np.unique(np.searchsorted((beats[:-1] + beats[1:]) / 2, downbeats))
    # Beats before the first downbeat end a bar that is as long as the next one.
    pickup_bar_length = max(np.diff(bar_starts[:2]).sum(), bar_starts[0] + 1)
    bar_starts = np.append(bar_starts[0] - pickup_bar_length, bar_starts)
    indices = np.arange(len(beats))
    return indices - bar_starts[np.searchsorted(bar_starts, indices, side="right") - 1] + 1


def _count_from_flags(is_downbeat: Sequence[bool] | Array) -> Array:
    return compute_bar_positions(np.arange(len(is_downbeat)), np.flatnonzero(is_downbeat))


def _has_only_downbeats(header: list[str]) -> bool:
    """Return whether a header is one name, such as `downbeat_time`, besides any row index."""
    names = [name.lower() for name in header if name]
    return len(names) == 1 and "downbeat" in names[0]


def _is_rwc(table: TextTable) -> bool:
    rows = table.rows.values()
    return (
        not table.header
        and all(len(row) == 3 and row[0].isdecimal() and row[1].isdecimal() for row in rows)
        and max(int(row[2]) if row[2].isdecimal() else 0 for row in rows) == int(_RWC_DOWNBEAT)
    )


def _parse_rwc(table: TextTable) -> tuple[Array, Array]:
    """Parse rows of a start and an end in hundredths of a second, and a position code."""
    codes = {int(row[0]): row[2] for row in table.rows.values() if row[2] != _RWC_NOT_A_BEAT}
    starts = sorted(codes)
    is_downbeat = [codes[start] == _RWC_DOWNBEAT for start in starts]
    return np.array(starts) / 100, _count_from_flags(is_downbeat)


def _parse_beats(table: TextTable) -> tuple[Array, Array | None]:
    rows = _join_decimal_commas(table)
    if not rows:
        raise ValueError("the file has no data rows")
    time_column = _select_time_column(table, rows) if table.header else _check_first_column(rows)
    file_times = parse_time_column(rows, time_column)
    row_by_time: dict[float, list[str]] = {}
    for (line_number, row), time in zip(rows.items(), file_times, strict=True):
        if row_by_time.setdefault(time, row) != row:
            raise ValueError(f"line {line_number}: an earlier row has the same time, {time:g} s")
    # Some annotations extend the grid to before the start of the audio.
    if not (times := sorted(time for time in row_by_time if time >= 0)):
        raise ValueError("every time is negative")
    columns = zip_longest(*(row_by_time[time] for time in times), fillvalue="")
    positions = _find_positions(
        [
            (" ".join(split_column_name(get_cell(table.header, index))), cells)
            for index, cells in enumerate(columns)
            if index != time_column.position
        ],
        has_header=bool(table.header),
    )
    # Positions confirm that sorted rows are one sequence. Bare times could be of several songs.
    if positions is None and list(row_by_time) != sorted(row_by_time):
        raise ValueError("the times are not in increasing order")
    return np.array(times), positions


def _join_decimal_commas(table: TextTable) -> Rows:
    """Return the rows, as one column if they are single numbers that were split at a comma."""
    rows = table.rows.values()
    is_split = (
        table.delimiter == ","
        and len(table.header) < 2
        and all(len(row) <= 2 and all(map(str.isdecimal, row)) for row in rows)
    )
    # Two columns of whole numbers, such as "3,4" and "4,1", have the same form.
    if is_split and not table.header and len({row[0] for row in rows}) == len(rows) > 2:
        validate_not_row_numbers([row[0] for row in rows])
        counts = np.array([int(get_cell(row, 1)[:9] or 0) for row in rows])
        if _compute_counting_fraction(counts) >= _MIN_COUNTING_FRACTION:
            raise ValueError(
                "the comma may be a decimal mark or separate two columns; "
                f"add a header, such as time or {_SCHEMA.example}"
            )
    return (
        {number: [",".join(row)] for number, row in table.rows.items()} if is_split else table.rows
    )


def _select_time_column(table: TextTable, rows: Rows) -> ColumnSpec:
    """Return the column named as times, or the only ambiguously named one that contains times."""
    names = ["_".join(split_column_name(cell)).removeprefix("beat_") for cell in table.header]
    other_names = [
        "" if name in _AMBIGUOUS_NAMES else cell
        for name, cell in zip(names, table.header, strict=True)
    ]
    if column := _SCHEMA.match_columns(other_names).get("start"):
        return column
    indices = [
        index
        for index, name in enumerate(names)
        if name in _AMBIGUOUS_NAMES and _has_fractional_times(rows, index)
    ]
    if len(indices) != 1:
        raise _SCHEMA.make_header_error(table.header_line_number, table.header)
    return ColumnSpec(indices[0])


def _check_first_column(rows: Rows) -> ColumnSpec:
    """Return the first column of a file with no header, unless it may be a counter."""
    first_cells = [row[0] for row in rows.values()]
    validate_not_row_numbers(first_cells)
    if all(map(_INTEGER.fullmatch, first_cells)):
        for index in range(1, max(map(len, rows.values()))):
            if _has_fractional_times(rows, index):
                raise ValueError(
                    f"column 1 has whole numbers and column {index + 1} has times; "
                    f"name the columns in a header, such as {_SCHEMA.example}"
                )
    return ColumnSpec(0)


def _has_fractional_times(rows: Rows, index: int) -> bool:
    """Return whether a column has increasing times, of which some are not whole seconds."""
    cells = [get_cell(row, index) for row in rows.values()]
    times = np.array([parse_time(cell) for cell in cells if is_time(cell)])
    is_increasing = 2 * len(times) > len(cells) and (np.diff(times) >= 0).all()
    return bool(is_increasing and (times % 1).any())


def _find_positions(columns: list[tuple[str, Sequence[str]]], *, has_header: bool) -> Array | None:
    """Return the bar positions in one of the named columns, or None if none has them."""
    candidates, errors = [], []
    for name, cells in columns:
        if has_header and _NOT_POSITION_NAME.fullmatch(name):
            continue
        try:
            if (positions := _parse_positions(cells, name)) is not None:
                candidates.append(positions)
        except ValueError as error:
            errors.append(error)
    if errors and not candidates:
        raise errors[0]
    # In a short file, a column of bar numbers or confidences can be all ones.
    return max(candidates, key=lambda positions: positions.max() > 1, default=None)


def _parse_positions(cells: Sequence[str], name: str) -> Array | None:
    """Convert a column to positions that count from 1. Return None if it holds something else."""
    distinct_cells = set(cells)
    flags = {cell: _DOWNBEAT_FLAGS.get(cell.partition(",")[0].lower()) for cell in distinct_cells}
    if None not in flags.values():
        return (
            _count_from_flags([bool(flags[cell]) for cell in cells])
            if any(flags.values())
            else None
        )
    integers = {cell: _INTEGER.fullmatch(cell) for cell in distinct_cells}
    if any(is_time(cell) and not match for cell, match in integers.items()):
        return _parse_bar_and_beat(cells)
    # Text such as Sonic Visualiser's "New Point" is an unknown position.
    values = {cell: int(match[1]) if match else -1 for cell, match in integers.items()}
    return _normalize_counts(np.array([values[cell] for cell in cells]).clip(-1), name)


def _parse_bar_and_beat(cells: Sequence[str]) -> Array | None:
    if not all(matches := list(map(_BAR_AND_BEAT.fullmatch, cells))):
        return None
    bars, positions = np.array([match.groups() for match in matches if match], int).T
    is_consistent = np.array_equal(np.diff(bars) > 0, positions[1:] == 1)
    is_counting = _compute_counting_fraction(positions) >= _MIN_COUNTING_FRACTION
    return positions if is_consistent and is_counting else None


def _normalize_counts(counts: Array, name: str) -> Array | None:
    """Convert integers, in which -1 is unknown, to positions that count from 1."""
    known = counts[counts >= 0]
    if not len(known) or known.min() > 1 or not 1 <= known.max() <= _MAX_BEATS_PER_BAR:
        return None
    if known.max() == 1:
        return _parse_binary_flags(counts, name)
    steps = np.diff(known)
    if (steps >= 0).all() and (
        len(known) > _MAX_SINGLE_BAR_BEATS or (steps[known[1:] > 0] == 0).any()
    ):
        return None  # The numbers of the bars, or of the song's beats
    # A 0 is either an unknown position or, if the column counts from 0, the downbeat.
    positions = max(counts.clip(0), counts + 1, key=_compute_counting_fraction)
    if _compute_counting_fraction(positions) >= _MIN_COUNTING_FRACTION:
        return positions
    # Annotations in cut time count half notes as 1, 3, 1, 3.
    if (known % 2).all() and _compute_counting_fraction(
        (counts + 1) // 2
    ) >= _MIN_COUNTING_FRACTION:
        return (counts + 1) // 2
    sample = " ".join(map(str, known[:8]))
    raise ValueError(f"the numbers {sample}... are not positions in bars, such as 1 2 3 4 1 2")


def _parse_binary_flags(counts: Array, name: str) -> Array:
    is_downbeat = counts == 1
    if 0 in counts and "downbeat" not in name and 2 * is_downbeat.sum() + 1 >= len(counts):
        raise ValueError(
            "the column of 0 and 1 may count beats from 0 or flag downbeats; "
            "count from 1, or name the column is_downbeat in a header"
        )
    return _count_from_flags(is_downbeat)


def _compute_counting_fraction(positions: Array) -> float:
    """Return the fraction of beats that follow their predecessor's position or start a bar."""
    previous, current = positions[:-1], positions[1:]
    is_counted = (current == previous + 1) | ((current == 1) & (previous != 1))
    # A beat after one of unknown position (0) is no evidence.
    return float(is_counted[previous > 0].mean()) if (previous > 0).any() else 1.0
