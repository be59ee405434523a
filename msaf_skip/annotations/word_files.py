"""Word timings: the start and end of each sung word, which label when the voice is active."""

from pathlib import Path

import numpy as np

from msaf_skip.annotations.label_files import INTERVAL_ROLES
from msaf_skip.annotations.plausibility import validate_not_row_numbers, validate_word_intervals
from msaf_skip.annotations.text_tables import (
    ColumnSpec,
    HeaderSchema,
    parse_table,
    parse_time_column,
    read_lines,
    translate_parse_errors,
)
from msaf_skip.util.files import PathLike
from msaf_skip.util.types import Array

_SCHEMA = HeaderSchema(
    INTERVAL_ROLES | {"label": ("word", "text", "label")},
    subjects=("word",),
    example="start,end,word",
)


def read_word_intervals(path: PathLike) -> Array:
    """Return each word's start and end in seconds, shape (n, 2), sorted by start.

    Columns other than the times are ignored. A file with only a header has no words.
    """
    lines = read_lines(Path(path))
    with translate_parse_errors(path):
        table = parse_table(lines, _SCHEMA)
        columns = table.columns or {"start": ColumnSpec(0), "end": ColumnSpec(1)}
        if not table.header:
            validate_not_row_numbers([row[0] for row in table.rows.values()])
        starts = np.array(parse_time_column(table.rows, columns["start"]))
        if "end" in columns:
            ends = np.array(parse_time_column(table.rows, columns["end"]))
        elif "duration" in columns:
            ends = starts + parse_time_column(table.rows, columns["duration"])
        else:
            raise ValueError(f"the header names no end or duration; use {_SCHEMA.example}")
        for line_number, start, end in zip(table.rows, starts, ends, strict=True):
            if not 0 <= start <= end:
                raise ValueError(
                    f"line {line_number}: expected 0 <= start <= end, got {start:g} and {end:g}"
                )
        intervals = np.column_stack((starts, ends))[np.argsort(starts, kind="stable")]
        validate_word_intervals(intervals)
        return intervals
