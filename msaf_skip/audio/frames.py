"""Operations on arrays of frames: sliding windows, groups, runs and placement on a timeline."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from msaf_skip.util.types import Array


def get_centered_windows(values: Array, radius: int) -> Array:
    """Return the window around each value, (n, 2 * radius + 1), with the edges repeated."""
    return sliding_window_view(np.pad(values, radius, mode="edge"), 2 * radius + 1)


def compute_moving_mean(rows: Array, start: int, end: int) -> Array:
    """Return for each k the mean of ``rows[k + start : k + end]``, clipped to the array."""
    sums = np.concatenate((np.zeros_like(rows[:1]), np.cumsum(rows, axis=0, dtype=float)))
    indices = np.arange(len(rows))
    first = (indices + start).clip(0, len(rows) - 1)
    last = (indices + end).clip(first + 1, len(rows))
    return ((sums[last] - sums[first]).T / (last - first)).T


def compute_mean_difference(rows: Array, width: int) -> Array:
    """Return for each k the mean of `width` rows from k on, minus that of those before k."""
    return compute_moving_mean(rows, 0, width) - compute_moving_mean(rows, -width, 0)


def group_rows(rows: Array, size: int) -> Array:
    """Reshape to (groups, size, ...), dropping the rows of an incomplete last group."""
    return rows[: len(rows) // size * size].reshape(-1, size, *rows.shape[1:])


def find_runs(mask: Array) -> Array:
    """Return the start and end index of each run of true values, (runs, 2)."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def assemble_timeline(parts: list[tuple[float, Array]], rate: float, duration: float) -> Array:
    """Return `duration` seconds of frames at `rate`, from (start time, frames) pairs."""
    template = parts[0][1]
    shape = (int(duration * rate + 1e-6) + 1, *template.shape[1:])
    timeline = np.zeros(shape, template.dtype)
    for start, rows in parts:
        indices = round(start * rate) + np.arange(len(rows))
        is_inside = (indices >= 0) & (indices < len(timeline))
        timeline[indices[is_inside]] = rows[is_inside]
    return timeline
