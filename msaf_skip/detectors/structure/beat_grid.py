"""From a beat activation curve to a grid of half beats.

1. A Viterbi search over an autocorrelation tempogram gives the local beat period.
2. Dynamic programming (Ellis 2007) selects the beat frames that follow that period.
3. Wherever one constant tempo explains the activations, its exact grid replaces those frames.
   Elsewhere, local linear regression removes their jitter.

The grid holds beats and off-beats alike, because a passage may stress the off-beats for many bars.
`beat_tracking` decides which are which. Positions and periods are in frames at `RHYTHM_RATE`.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage
from scipy.fft import next_fast_len

from msaf_skip.detectors.structure.frame_features import RHYTHM_RATE
from msaf_skip.util.types import Array

MIN_BPM, MAX_BPM = 50, 220
"""The tempo range that is searched when no `bpm` is given."""
_FRAMES_PER_MINUTE = 60 * RHYTHM_RATE
_TEMPO_STEP = 1.01
_TEMPOGRAM_WINDOW, _TEMPOGRAM_HOP = 384, 64  # 9 s, every 1.5 s
# Pulses between the beats count against a tempo, in favour of two or three times that tempo.
_SUBDIVISION_WEIGHT = 0.25
# Tempo costs are in units of one window's autocorrelation for a clear pulse.
_TEMPO_CHANGE_COST = 12.0  # Per unit of log tempo
_MAX_TEMPO_CHANGE_COST = 10.0
# A given `bpm` limits the search to one octave around it, and is exact up to the tolerance.
_HINT_RATIO, _HINT_TOLERANCE, _HINT_COST = 1.41, 0.08, 1.5
_TEMPO_JUMP = 0.04  # A larger change in log tempo is located to the beat

# The cost of an interval that is off by a whole period, in units of one confident beat.
_INTERVAL_ERROR_COST = 6.0
_INTERVAL_RANGE = (0.6, 1.5)  # In periods

_SMOOTHING_WIDTHS = (4, 12, 40)  # In half beats
_SMOOTHING_TOLERANCE = 0.3

# A constant grid is kept where it collects this fraction of the tracked beats' squared activation.
_GRID_MATCH_RATIO = 0.6
_GRID_SWITCH_COST, _MAX_GAP_LOSS = 5.0, 18.0  # In units of one confident beat
_GRID_SEARCH_RANGE = 0.03
# The mean distance of the smoothed peaks from a constant grid, for spans of these seconds. A free
# tempo drifts ever further, so a longer span that stays this close was played to a click.
_MAX_GRID_DRIFT = ((60, 180), (0.2, 0.7))
_MIN_GRID_FRAMES = 30 * RHYTHM_RATE  # Unless the grid covers most of its span
_MIN_GRID_HALF_BEATS = 6
_GRID_INTERSECTION_TOLERANCE = 0.4
_SOFT_ATTACK_DELAY = 2.4
_BPM_STEPS = (10, 1, 0.5)
_BPM_ROUNDING_TOLERANCE = 0.35  # How far rounding the tempo may move the grid's ends


class HalfBeatGrid(NamedTuple):
    """Fractional frame positions, and each one's constant-tempo region: an id from 1, or else 0."""

    frames: Array
    region_ids: Array


def track_half_beats(activation: Array, bpm: float | None) -> HalfBeatGrid:
    """Return the beats and off-beats, given beat probabilities and, optionally, a rough tempo."""
    periods, frames = _estimate_beat_periods(activation, bpm), np.arange(len(activation))
    before, after = (_sample_curve(activation, frames + sign * periods / 2) for sign in (-1, 1))
    beats = _track_beat_phase(activation + (before + after) / 2, periods)
    half_beats = np.interp(np.arange(2 * len(beats) - 1) / 2, np.arange(len(beats)), beats)
    half_beats = np.concatenate(
        (half_beats[:1] - periods[0] / 2, half_beats, half_beats[-1:] + periods[-1] / 2)
    )
    regions = _split_by_constant_tempo(activation, _locate_peaks(activation, half_beats)[0])
    regions = _join_constant_regions(activation, regions)
    half_beats = np.concatenate([region for region, _ in regions])
    region_ids = np.concatenate(
        [
            np.full(len(region), number * is_constant)
            for number, (region, is_constant) in enumerate(regions, 1)
        ]
    )
    is_distinct = np.diff(np.maximum.accumulate(half_beats), prepend=-np.inf) > 1
    return HalfBeatGrid(half_beats[is_distinct], region_ids[is_distinct])


def decode_viterbi(
    log_likelihoods: Array, costs: Array, cost_indices: Array | None = None
) -> Array:
    """Return the state sequence with the highest total log likelihood minus transition costs.

    `log_likelihoods` has the shape (steps, states), and `costs` (to, from). If `cost_indices` is
    given, `costs` is a stack of such matrices, and each step is entered through the indexed one.
    """
    states = np.arange(log_likelihoods.shape[1])
    matrices = (
        [costs] * len(log_likelihoods) if cost_indices is None else [costs[i] for i in cost_indices]
    )
    backpointers = np.zeros(log_likelihoods.shape, int)
    scores = log_likelihoods[0]
    for pointers, row, matrix in zip(
        backpointers[1:], log_likelihoods[1:], matrices[1:], strict=True
    ):
        candidates = scores - matrix
        candidates.argmax(axis=1, out=pointers)
        scores = candidates[states, pointers] + row
    path = [int(scores.argmax())]
    for pointers in backpointers[:0:-1]:
        path.append(pointers[path[-1]])
    return np.array(path[::-1])


def select_runs(gains: Array, switch_cost: float) -> Array:
    """Return the mask with the highest sum of `gains` minus `switch_cost` for each change.

    This is the two-state Viterbi search, which needs only the difference of the two scores.
    """
    differences, difference = [], 0.0
    for gain in gains.tolist():
        difference = min(max(difference, -switch_cost), switch_cost) + gain
        differences.append(difference)
    mask = [difference > 0]
    for difference in differences[-2::-1]:
        mask.append(difference > (-switch_cost if mask[-1] else switch_cost))
    return np.array(mask[::-1])


def _estimate_beat_periods(activation: Array, bpm: float | None) -> Array:
    """Return the beat period at each frame, along the most likely tempo path."""
    min_bpm, max_bpm = (bpm / _HINT_RATIO, bpm * _HINT_RATIO) if bpm else (MIN_BPM, MAX_BPM)
    log_bpms = np.arange(np.log(min_bpm), np.log(max_bpm * _TEMPO_STEP), np.log(_TEMPO_STEP))
    candidates = _FRAMES_PER_MINUTE / np.exp(log_bpms)
    tempogram = _compute_tempogram(activation)

    def sample_lags(multiples: Array) -> Array:
        lags = np.outer(multiples, candidates).clip(max=_TEMPOGRAM_WINDOW)
        whole, fraction = lags.astype(int), lags % 1
        samples: Array = tempogram[:, whole] * (1 - fraction) + tempogram[:, whole + 1] * fraction
        return samples.mean(axis=1)

    multiples = np.arange(1, 5)
    scores = sample_lags(multiples)
    if bpm:
        scores -= _HINT_COST * (np.abs(log_bpms - np.log(bpm)) - _HINT_TOLERANCE).clip(0)
    else:
        thirds = (sample_lags(multiples - 1 / 3) + sample_lags(multiples - 2 / 3)) / 2
        scores -= _SUBDIVISION_WEIGHT * np.maximum(sample_lags(multiples - 0.5), thirds)
    costs = _TEMPO_CHANGE_COST * np.abs(np.subtract.outer(log_bpms, log_bpms))
    path = candidates[decode_viterbi(scores, costs.clip(max=_MAX_TEMPO_CHANGE_COST))]
    windows = np.rint(np.arange(len(activation)) / _TEMPOGRAM_HOP).astype(int)
    return _align_tempo_jumps(activation, path[windows.clip(0, len(path) - 1)])


def _compute_tempogram(activation: Array) -> Array:
    """Return the normalized autocorrelation of each window, (windows, lags)."""
    padded = np.pad(activation, _TEMPOGRAM_WINDOW // 2)
    windows = sliding_window_view(padded, _TEMPOGRAM_WINDOW)[::_TEMPOGRAM_HOP]
    windows = (windows - windows.mean(axis=1, keepdims=True)) * np.hanning(_TEMPOGRAM_WINDOW) ** 0.5
    power = (
        np.abs(np.fft.rfft(windows.astype(np.float32), 2 * _TEMPOGRAM_WINDOW, norm="ortho")) ** 2
    )
    tempogram: Array = np.fft.irfft(power, norm="ortho")
    # The mean energy in the divisor keeps a faint passage from counting as much as a clear one.
    return tempogram / (tempogram[:, :1] + 0.3 * tempogram[:, 0].mean() + 1e-9)


def _align_tempo_jumps(activation: Array, periods: Array) -> Array:
    """Move each sudden change of period to the beat at which the pulse changes.

    The tempogram locates it only to within seconds, and tracking those seconds at the wrong
    period would insert or drop a beat.
    """
    if len(periods) < _TEMPOGRAM_WINDOW:  # Too short to hold two tempos
        return np.full(len(periods), np.quantile(periods, 0.5, method="lower"))
    peaks, frames = ndimage.maximum_filter1d(activation, 2), np.arange(len(activation))
    jumps = np.flatnonzero(np.abs(np.diff(np.log(periods))) > _TEMPO_JUMP) + 1
    aligned, radius = periods.copy(), _TEMPOGRAM_WINDOW // 2
    for group in np.split(jumps, np.flatnonzero(np.diff(jumps) > radius) + 1) if len(jumps) else ():
        if len(group) > 2:  # A gradual change
            continue
        span = frames[max(group[0] - radius, 0) : group[-1] + radius]
        old, new = periods[group[0] - 1], periods[group[-1]]
        # Each frame's evidence that it ends an interval of the old period, or starts a new one.
        ends_old, starts_new = (
            activation[span] * np.interp(span + lag, frames - 0.5, peaks, 0, 0) * abs(lag)
            for lag in (-old, new)
        )
        margin = round(min(old, new) / 4)
        totals = np.cumsum(ends_old)[2 * margin :] - np.cumsum(starts_new)[: -2 * margin]
        pivot = span[0] + margin + totals.argmax()
        aligned[span] = np.where(span <= pivot + new / 2, old, new)
    return aligned


def _track_beat_phase(activation: Array, periods: Array) -> Array:
    """Return the frames, each about a period after the last, with the highest total activation."""
    margin = int(_INTERVAL_RANGE[1] * periods.max()) + 1
    scores, backpointers = np.zeros(margin + len(activation)), np.zeros(len(activation), int)
    edges = [0, *(np.flatnonzero(np.diff(periods)) + 1), len(activation)]
    for first, last in pairwise(edges):
        period = periods[first]
        lags = np.arange(int(_INTERVAL_RANGE[0] * period), int(_INTERVAL_RANGE[1] * period) + 1)
        # An error of half a frame is free, since lags are integers.
        costs = _INTERVAL_ERROR_COST * np.maximum(np.abs(lags - period) - 0.5, 0) / period
        # A block that is shorter than every lag depends only on earlier blocks.
        predecessors = np.arange(lags[0])[:, None] - lags + margin
        for start in range(first, last, lags[0]):
            end = min(start + lags[0], last)
            candidates = scores[start:][predecessors[: end - start]] - costs
            backpointers[start:end] = lags[candidates.argmax(axis=1)]
            scores[margin + start : margin + end] = candidates.max(axis=1) + activation[start:end]
    tail = min(round(periods[-1]), len(activation))
    beats = [len(activation) - tail + int(scores[-tail:].argmax())]
    while (previous := beats[-1] - backpointers[beats[-1]]) >= 0:
        beats.append(previous)
    return np.array(beats[::-1])


def _locate_peaks(activation: Array, frames: Array) -> tuple[Array, Array]:
    """Return the centroid and the height of the activation within two frames of each position."""
    neighbours = np.rint(frames).astype(int)[:, None] + np.arange(-2, 3)
    values = activation.take(neighbours, mode="clip").astype(float)
    # A peak that an end of the recording cuts off has no usable centroid.
    values *= (neighbours[:, :1] >= 0) & (neighbours[:, -1:] < len(activation))
    weights, prior = values**2, 0.02
    centroids = ((neighbours * weights).sum(axis=1) + prior * frames) / (
        weights.sum(axis=1) + prior
    )
    return centroids, values.max(axis=1)


def _split_by_constant_tempo(activation: Array, frames: Array) -> list[tuple[Array, bool]]:
    """Return consecutive regions of half beats, and whether each lies on a constant-tempo grid."""
    regions, pending = [], [frames]
    while pending:
        frames = pending.pop()
        if (fit := _fit_constant_tempo(activation, frames)) is None:
            regions.append((_smooth_half_beats(activation, frames), False))
            continue
        start, stop, grid = fit
        regions.append((grid, True))
        pending += [rest for rest in (frames[:start], frames[stop:]) if len(rest)]
    return sorted(regions, key=lambda region: region[0][0])


def _join_constant_regions(
    activation: Array, regions: list[tuple[Array, bool]]
) -> list[tuple[Array, bool]]:
    """Make neighbouring constant grids meet on a beat that they share, if there is one.

    The network blurs a sudden tempo change over seconds, but the two exact grids locate it.
    """
    joined: list[tuple[Array, bool]] = []
    for frames, is_constant in regions:
        previous = next((i for i in range(len(joined))[:-3:-1] if joined[i][1]), None)
        if (
            is_constant
            and previous is not None
            and (grids := _intersect_grids(activation, joined[previous][0], frames))
        ):
            joined[previous:] = [(grids[0], True)]
            frames = grids[1]
        joined.append((frames, is_constant))
    return joined


def _intersect_grids(activation: Array, left: Array, right: Array) -> tuple[Array, Array] | None:
    """Return both grids, extended or cut to the common point that fits the activation best."""
    window = np.array([right[0] - _TEMPOGRAM_WINDOW / 2, left[-1] + _TEMPOGRAM_WINDOW / 2])
    window = window.clip(left[2], right[-3])
    if window[0] >= window[1]:
        return None
    old, new = (_make_grid(window, grid[1] - grid[0], grid[0]) for grid in (left, right))
    old_heights, new_heights = (_sample_curve(activation, grid) for grid in (old, new))
    # The common point counts extra, since a tempo changes on a beat.
    scores = np.add.outer(np.cumsum(old_heights), np.cumsum(new_heights[::-1])[::-1])
    scores += 2 * old_heights[:, None]
    scores[np.abs(np.subtract.outer(old, new)) > _GRID_INTERSECTION_TOLERANCE] = -1
    old_index, new_index = np.unravel_index(scores.argmax(), scores.shape)
    if scores[old_index, new_index] < 0:
        return None
    # The second grid moves onto the common point, or the interval before it would have a tempo
    # of its own.
    return (
        _make_grid(np.array([left[0], old[old_index]]), left[1] - left[0], left[0])[:-1],
        _make_grid(
            np.array([new[new_index], right[-1]]), right[1] - right[0], old[old_index].item()
        ),
    )


def _sample_curve(activation: Array, frames: Array) -> Array:
    """Interpolate the activation at fractional frames. It is 0 outside the recording."""
    return np.interp(frames, np.arange(len(activation)), activation, 0, 0)


def _fit_constant_tempo(activation: Array, frames: Array) -> tuple[int, int, Array] | None:
    """Return the largest slice of `frames` that has one constant tempo, and its exact grid."""
    if len(frames) < _MIN_GRID_HALF_BEATS:
        return None
    period, origin = _find_dominant_pulse(activation, frames)
    period, origin, _ = _fit_grid_to_peaks(activation, frames, period, origin)
    nearest = origin + period * np.rint((frames - origin) / period)
    tracked, on_grid = (_sample_curve(activation, points) ** 2 for points in (frames, nearest))
    gains = np.minimum(on_grid, tracked) - _GRID_MATCH_RATIO * tracked
    start, stop = _select_grid_slice(gains, (frames - origin) / period)
    # Where tracked beats continue, the grid ends on one of them, so that no count is lost.
    matches = start + np.flatnonzero(np.abs(nearest - frames)[start:stop] < 0.5)
    if len(matches) < _MIN_GRID_HALF_BEATS // 2:
        return None
    start = start if frames[start] < period else matches[0]
    last_frame = len(activation) - 2 * period
    stop = stop if frames[stop - 1] > last_frame else matches[-1] + 1
    span = frames[start:stop]
    if span[-1] - span[0] < _MIN_GRID_FRAMES and tracked[start:stop].sum() < 0.4 * tracked.sum():
        return None
    period, origin, drift = _fit_grid_to_peaks(activation, span, period, origin)
    if drift > np.interp((span[-1] - span[0]) / RHYTHM_RATE, *_MAX_GRID_DRIFT):
        return None
    period = _round_tempo(period, span, drift)
    # An intro or outro of soft attacks is tracked late, but it is still on the grid.
    misses = tracked * (np.abs(nearest - frames) > _SOFT_ATTACK_DELAY)
    if frames[0] < period and misses[:start].sum() < 0.1 * tracked[:start].sum():
        start = 0
    if frames[-1] > last_frame and misses[stop:].sum() < 0.1 * tracked[stop:].sum():
        stop = len(frames)
    return start, stop, _make_grid(frames[start:stop], period, origin)


def _round_tempo(period: float, frames: Array, drift: float) -> float:
    """Return the half-beat period of a round tempo, as producers choose, if the fit allows one.

    The grid's ends may move further if the peaks drift or are few, since the fit is less certain.
    """
    bpm = _FRAMES_PER_MINUTE / (2 * period)
    tolerance = _BPM_ROUNDING_TOLERANCE + 2 * drift + 3 / len(frames)
    for step in _BPM_STEPS:
        rounded = round(bpm / step) * step
        if abs(rounded / bpm - 1) * np.ptp(frames) / 2 < tolerance:
            return period * bpm / rounded
    return period


def _select_grid_slice(gains: Array, grid_indices: Array) -> tuple[int, int]:
    """Return the start and stop of the tracked half beats that the grid should replace.

    Both sides of a gap would rarely fit one grid by chance, so most gaps are tracking errors.
    """
    mask = select_runs(gains, _GRID_SWITCH_COST)
    runs: list[tuple[int, int]] = []
    for start, stop in np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2):
        if runs:
            gap = slice(runs[-1][1] - 1, start + 1)
            has_same_tempo = np.ptp(grid_indices[gap] - np.arange(len(gains))[gap]) < 1.5
            if -gains[gap].sum() < _MAX_GAP_LOSS * (1 + has_same_tempo):
                start = runs.pop()[0]
        runs.append((start, stop))
    return max(runs, key=lambda run: gains[slice(*run)].clip(0).sum(), default=(0, 0))


def _find_dominant_pulse(activation: Array, frames: Array) -> tuple[float, float]:
    """Return the period and an origin of the strongest sinusoid near the commonest interval."""
    log_intervals = np.sort(np.log(((frames[4:] - frames[:-4]) / 4).clip(1)))
    density = np.searchsorted(log_intervals, log_intervals + _GRID_SEARCH_RANGE / 2)
    density -= np.searchsorted(log_intervals, log_intervals - _GRID_SEARCH_RANGE / 2)
    interval = np.exp(log_intervals[density.argmax()])
    offset = max(int(frames[0]), 0)
    excerpt = activation[offset : int(frames[-1]) + 1]
    size = next_fast_len(8 * len(excerpt) + 4096, real=True)
    low, high = (int(size / interval * (1 + sign * _GRID_SEARCH_RANGE)) for sign in (-1, 1))
    spectrum = np.fft.rfft(excerpt, size, norm="ortho")
    peak = low + np.abs(spectrum[low : high + 1]).argmax()
    period = size / peak
    return period, offset - np.angle(spectrum[peak]) / (2 * np.pi) * period


def _make_grid(frames: Array, period: float, origin: float) -> Array:
    """Return the grid points from the one nearest `frames[0]` to the one nearest `frames[-1]`."""
    first, last = np.rint((frames[[0, -1]] - origin) / period)
    return origin + period * np.arange(first, last + 1)


def _fit_grid_to_peaks(
    activation: Array, frames: Array, period: float, origin: float
) -> tuple[float, float, float]:
    """Fit a grid over the span of `frames` to the peaks near it, by reweighted least squares.

    Returns the period, the grid point nearest the peaks' centre, and the mean drift in frames.
    """
    for _ in range(3):
        grid = _make_grid(frames, period, origin)
        peaks, heights = _locate_peaks(activation, grid)
        errors, weights = peaks - grid, heights**4 + 1e-6
        robust_weights = weights / (1 + errors**2)
        indices = np.arange(len(grid))
        centre = np.average(indices, weights=robust_weights)
        indices = indices - centre
        slope = (robust_weights * indices) @ errors / ((robust_weights * indices) @ indices + 1e-9)
        period += slope
        origin = grid[round(centre)] + np.average(errors, weights=robust_weights)
    drift = np.average(np.abs(_compute_local_mean(errors, weights, 6)), weights=weights)
    return period, origin, float(drift)


def _smooth_half_beats(activation: Array, frames: Array) -> Array:
    """Move each half beat onto the widest local regression line that the confident ones follow."""
    if len(frames) < _MIN_GRID_HALF_BEATS:
        return frames
    weights = _locate_peaks(activation, frames)[1] ** 4 + 1e-6
    smoothed = frames
    for width in _SMOOTHING_WIDTHS:
        line = _fit_local_lines(frames, weights, width)
        line = _fit_local_lines(frames, weights / (1 + (frames - line) ** 2), width)
        # A residual that lasts for several beats is expressive timing; any other is noise.
        drift = np.abs(_compute_local_mean(frames - line, weights, 3))
        is_close = _compute_local_mean(drift, weights, min(width, 16)) < _SMOOTHING_TOLERANCE
        smoothed = np.where(is_close, line, smoothed)
    return smoothed


def _fit_local_lines(values: Array, weights: Array, width: float) -> Array:
    """Return the weighted local linear regression of `values` on their indices."""
    indices = np.arange(len(values), dtype=float)
    mean_index, mean_value, mean_square, mean_product = (
        _compute_local_mean(term, weights, width)
        for term in (indices, values, indices**2, indices * values)
    )
    slope = (mean_product - mean_index * mean_value) / (mean_square - mean_index**2 + 1e-6)
    return mean_value + slope * (indices - mean_index)


def _compute_local_mean(values: Array, weights: Array, width: float) -> Array:
    """Return the weighted mean under a Gaussian window whose standard deviation is `width`."""
    radius = min(int(4 * width), len(values))
    window = np.exp(-0.5 * (np.arange(-radius, radius + 1) / width) ** 2)
    weighted_sums, weight_sums = (
        np.convolve(term, window)[radius:-radius] for term in (values * weights, weights)
    )
    return weighted_sums / weight_sums
