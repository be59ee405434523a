"""Checks that parsed times can be seconds of music, and not another unit or a row number.

Each check raises `ValueError`. The reader that calls it adds the file's name.
"""

from collections.abc import Sequence

import numpy as np

from msaf_skip.audio.limits import MAX_HOURS
from msaf_skip.util.types import Array

# The range of the median interval in seconds. Frames, hundredths and milliseconds exceed each
# maximum, and minutes fall below each minimum.
_BEAT_INTERVAL_RANGE = (0.12, 8.0)
_BAR_DURATION_RANGE = (0.25, 30.0)
_WORD_DURATION_RANGE = (0.02, 10.0)
_MAX_UNITLESS_SECTION_SECONDS = 600
# Start times in minutes all fall in the first 1/60 of the audio.
_MIN_LAST_START_FRACTION = 1 / 40
_MIN_ROW_COUNT = 3
_UNIT_ADVICE = "times must be in seconds"


def validate_total_duration(duration: float) -> None:
    if np.isnan(duration):
        raise ValueError("the duration is NaN")
    if duration > MAX_HOURS * 3600:
        raise ValueError(
            f"duration {duration:g} s exceeds the limit of {MAX_HOURS} hours; {_UNIT_ADVICE}"
        )


def validate_beat_times(times: Array, *, are_downbeats: bool = False) -> None:
    """Check sorted beat times."""
    if len(times) >= _MIN_ROW_COUNT:
        limits = _BAR_DURATION_RANGE if are_downbeats else _BEAT_INTERVAL_RANGE
        name = "bar duration" if are_downbeats else "beat interval"
        _validate_median(name, np.diff(times), limits)
    validate_total_duration(times.max(initial=0))


def validate_word_intervals(intervals: Array) -> None:
    if len(intervals):
        _validate_median("word duration", np.diff(intervals), _WORD_DURATION_RANGE)
        validate_total_duration(intervals.max())


def validate_open_ended_starts(starts: Sequence[float], duration: float) -> None:
    """Check the section starts of an annotation whose end is taken from the audio's `duration`."""
    if len(starts) >= _MIN_ROW_COUNT and starts[-1] < duration * _MIN_LAST_START_FRACTION:
        raise ValueError(
            f"all {len(starts)} sections start in the first {starts[-1]:g} s of {duration:.0f} s "
            f"of audio; {_UNIT_ADVICE} or m:ss"
        )


def validate_not_row_numbers(cells: Sequence[str], min_row_count: int = _MIN_ROW_COUNT) -> None:
    """Check a column of times for which the file states no unit."""
    is_counter = len(cells) >= min_row_count and any(
        all(cell == str(number) for number, cell in enumerate(cells, first)) for first in (0, 1)
    )
    if is_counter:
        raise ValueError(
            f"the times {', '.join(cells[:3])}... count the rows; "
            "name the column of times in a header, such as time_s"
        )


def validate_unitless_sections(start_cells: Sequence[str], intervals: Array) -> None:
    """Check sections, shape (n, 2), for which the file states no unit."""
    if len(intervals) < _MIN_ROW_COUNT or not all(map(str.isdecimal, start_cells)):
        return
    starts, ends = intervals.T
    advice = "or have a header that states the unit, such as start_s,end_s or start_ms,end_ms"
    if (median := np.median(np.diff(np.sort(starts)))) > _MAX_UNITLESS_SECTION_SECONDS:
        raise ValueError(f"the median section would last {median:g} s; {_UNIT_ADVICE}, {advice}")
    if starts[0] == 1 and (starts[1:] - ends[:-1] == 1).all():
        raise ValueError(
            f"the ranges 1-{ends[0]:g}, {starts[1]:g}-{ends[1]:g}... look like bar numbers; "
            f"{_UNIT_ADVICE}, {advice}"
        )


def _validate_median(name: str, durations: Array, limits: tuple[float, float]) -> None:
    median = float(np.median(durations))
    if not limits[0] <= median <= limits[1]:
        raise ValueError(
            f"the median {name} is {median:g} s, outside {limits[0]:g} to {limits[1]:g} s; "
            f"{_UNIT_ADVICE}"
        )
