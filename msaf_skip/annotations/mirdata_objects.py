"""mirdata's `SectionData` and `BeatData`, recognized by their attributes, without mirdata."""

from typing import Any, Protocol, runtime_checkable

import numpy as np

from msaf_skip.annotations.intervals import LabeledInterval, normalize_interval
from msaf_skip.annotations.plausibility import validate_beat_times
from msaf_skip.util.types import Array

_UNITS_PER_SECOND = {"s": 1, "ms": 1000}


@runtime_checkable
class SectionData(Protocol):
    intervals: Any
    interval_unit: Any
    labels: Any


@runtime_checkable
class BeatData(Protocol):
    times: Any
    time_unit: Any
    positions: Any
    position_unit: Any


def convert_section_data(sections: SectionData) -> list[LabeledInterval]:
    times = _convert_to_seconds(sections.intervals, "interval_unit", sections.interval_unit)
    labels = [""] * len(times) if sections.labels is None else sections.labels
    intervals = (
        normalize_interval(LabeledInterval(start, end, str(label)))
        for (start, end), label in zip(times.tolist(), labels, strict=True)
    )
    return [interval for interval in intervals if interval]


def convert_beat_data(beats: BeatData) -> tuple[Array, Array]:
    """Return times in seconds, and positions in bars that count from 1 and are 0 if unknown."""
    times = _convert_to_seconds(beats.times, "time_unit", beats.time_unit)
    if not np.isfinite(times).all():
        raise ValueError("times must be finite")
    validate_beat_times(times)
    if beats.positions is None or beats.position_unit == "global_index":
        return times, np.zeros(len(times), int)
    if beats.position_unit == "bar_index":
        return times, np.asarray(beats.positions).astype(int)
    # mirdata leaves open whether a fraction of 0 is a downbeat or a beat outside any bar.
    raise ValueError(
        f"position_unit={beats.position_unit!r} is not supported; use 'bar_index' or 'global_index'"
    )


def _convert_to_seconds(times: Array, attribute: str, unit: str) -> Array:
    if unit not in _UNITS_PER_SECOND:
        raise ValueError(f"{attribute}={unit!r} is not supported; use 's' or 'ms'")
    return np.asarray(times, float) / _UNITS_PER_SECOND[unit]
