"""Conversion of annotated intervals, with gaps, overlaps and duplicates, to a `Segmentation`."""

import math
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from msaf_skip.annotations.plausibility import validate_open_ended_starts, validate_total_duration
from msaf_skip.annotations.text_tables import is_time, parse_time, translate_parse_errors
from msaf_skip.errors import MsafSkipError
from msaf_skip.segmentation import LEVELS, Segmentation, make_default_labels
from msaf_skip.util.types import Array

UNANNOTATED = "unannotated"
"""The label of an interval that no section covers."""

SAME_TIME_SECONDS = 0.1
"""Times this close are one boundary, written twice with rounding or by a double click."""

type DurationGetter = Callable[[], float | None]
"""Returns the song's duration, if it is known. Called only if the annotation has no end."""

type Levels = dict[str, Segmentation]
"""One annotator's sections by level name, `structural` first."""


class LabeledInterval(NamedTuple):
    """One row of an annotation: a region, or a point if `end` equals `start`.

    `confidence` is that of the boundary at `start`. `has_end` is False for a point whose row
    states no end, as opposed to a duration of 0.
    """

    start: float
    end: float
    label: str
    letter: str | None = None
    confidence: float | None = None
    label_confidence: float | None = None
    has_end: bool = True


def normalize_interval(interval: LabeledInterval) -> LabeledInterval | None:
    """Clip an interval at 0 and normalize its label. Raise `ValueError` for invalid times.

    Return None if it ends just before it starts. Annotation tools write such a row if the last
    boundary was marked just past the end of the audio.
    """
    start, end = interval.start, interval.end
    if start < -SAME_TIME_SECONDS or not math.isfinite(start + end):
        raise ValueError(f"times must be finite and not negative, got start {start:g}, end {end:g}")
    if end < start - SAME_TIME_SECONDS:
        raise ValueError(f"end {end:g} is before start {start:g}")
    if end < start:
        return None
    label = normalize_label(interval.label)
    return LabeledInterval(max(start, 0.0), max(end, 0.0), label, *interval[3:])


def normalize_label(label: str) -> str:
    """Return a label in NFC, so that two Unicode forms of it do not count as two labels."""
    return unicodedata.normalize("NFC", label).strip()


def parse_confidence(value: object) -> float | None:
    """Return `value` if it is a number from 0 to 1. Other tools store arbitrary values there."""
    number = parse_number(value)
    return number if number is not None and 0 <= number <= 1 else None


def parse_number(value: object) -> float | None:
    """Return a JSON value or a cell as a number, or None if it is not one."""
    if isinstance(value, str):
        return parse_time(value) if is_time(value) else None
    return float(value) if isinstance(value, int | float) else None


def build_levels(
    intervals: Mapping[str, Sequence[LabeledInterval]], source: str, get_duration: DurationGetter
) -> Levels:
    """Build each level's segmentation. A single level is `structural`, whatever its name."""
    levels = [
        build_segmentation(intervals[level], source, get_duration)
        for level in LEVELS
        if level in intervals
    ]
    return dict(zip(LEVELS, levels, strict=False))


def build_segmentation(
    intervals: Sequence[LabeledInterval], source: str, get_duration: DurationGetter
) -> Segmentation:
    """Merge regions and points. A point outside all regions starts a section, except "end"."""
    if not (rows := _remove_covered_intervals(intervals, source)):
        raise MsafSkipError(f"{source}: every section ends before it starts")
    last = rows[-1]
    if last.start == last.end and not _has_explicit_end(rows):
        duration = get_duration()
        if duration is None and last.label:
            raise MsafSkipError(
                f"{source}: the last section, {last.label!r} at {last.start:g} s, has no end; "
                'add a last line labelled "end", or pass the audio'
            )
        if duration and duration - last.start > SAME_TIME_SECONDS:
            with translate_parse_errors(source):
                validate_open_ended_starts([row.start for row in rows], duration)
            rows[-1] = last._replace(end=duration)
    next_starts = [*(row.start for row in rows[1:]), rows[-1].end]
    sections = [
        row if row.end > row.start else row._replace(end=next_start)
        for row, next_start in zip(rows, next_starts, strict=True)
        if row.end > row.start or (next_start > row.start and not _is_end_marker(row))
    ]
    if not sections:
        raise MsafSkipError(f"{source}: every section has a duration of 0")
    sections = [
        section if section.label else section._replace(label=default_label)
        for section, default_label in zip(sections, make_default_labels(len(sections)), strict=True)
    ]
    return fill_gaps(sections, rows[-1].end, source)


def fill_gaps(sections: Sequence[LabeledInterval], duration: float, source: str) -> Segmentation:
    """Partition 0 to `duration` by sorted sections. Each gap becomes an `UNANNOTATED` section."""
    with translate_parse_errors(source):
        validate_total_duration(duration)
    partition: list[LabeledInterval] = []
    covered_until = 0.0
    for section in [*sections, LabeledInterval(duration, duration, UNANNOTATED)]:
        if section.start - covered_until > SAME_TIME_SECONDS:
            partition.append(
                LabeledInterval(covered_until, section.start, UNANNOTATED, UNANNOTATED)
            )
        if section.end > section.start:
            if partition and section.start - partition[-1].start < 1e-6:
                partition.pop()
            partition.append(section)
        covered_until = max(covered_until, section.end)
    has_letters = any(section.letter for section in sections)
    return Segmentation(
        np.array([0.0, *(section.start for section in partition[1:]), duration]),
        [section.label for section in partition],
        [section.letter or section.label for section in partition] if has_letters else None,
        _to_array_if_complete([section.confidence for section in partition[1:]]),
        source=source,
        label_confidences=_to_array_if_complete(
            [section.label_confidence for section in partition]
        ),
    )


def apply_function_labels(level: Segmentation, functions: Segmentation) -> Segmentation:
    """Label each section of `level` with the function at its midpoint."""
    indices = np.searchsorted(functions.times[1:-1], level.intervals.mean(axis=1))
    return replace(level, labels=[functions.labels[index] for index in indices])


def _to_array_if_complete(values: list[float | None]) -> Array | None:
    return np.array(values) if values and None not in values else None


def _remove_covered_intervals(
    intervals: Sequence[LabeledInterval], source: str
) -> list[LabeledInterval]:
    """Sort intervals, and drop duplicates and points inside a region. Reject large overlaps."""
    rows: list[LabeledInterval] = []
    for row in sorted(dict.fromkeys(intervals), key=lambda row: (row.start, row.start == row.end)):
        if not rows or row.start >= rows[-1].end:
            rows.append(row)
        elif row.end > row.start:
            previous = rows[-1]
            shorter_duration = min(previous.end - previous.start, row.end - row.start)
            overlap = min(previous.end, row.end) - row.start
            if overlap > max(shorter_duration / 2, SAME_TIME_SECONDS):
                raise MsafSkipError(
                    f"{source}: {previous.label!r} at {previous.start:g} s and {row.label!r} at "
                    f"{row.start:g} s overlap; a file must contain one level of one song"
                )
            if row.end > previous.end:
                rows.append(row)
    return rows


def _is_end_marker(row: LabeledInterval) -> bool:
    return row.label.casefold() == "end"


def _has_explicit_end(rows: Sequence[LabeledInterval]) -> bool:
    """Return whether the last point only marks the end: with "end", or at the end of a region."""
    return any(
        rows[-1].start - row.end <= SAME_TIME_SECONDS
        and (_is_end_marker(row) or (row.end > row.start and rows[-1].has_end))
        for row in rows
    )
