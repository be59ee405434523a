"""Separating a skip profile into a trend and the surges above it.

`trend` and `detrend` are those of Montecchio et al. (2020). Their trend is fast enough to follow a
surge, and so removes much of it. `surge_scores` uses a slower trend, which preserves surges.
"""

import numpy as np
from scipy.interpolate import make_lsq_spline
from scipy.ndimage import gaussian_filter1d, median_filter
from scipy.signal import butter, sosfiltfilt

from msaf_skip.util.types import Array

_MEDIAN_BINS = 19
_LOW_PASS = butter(5, 0.03, output="sos")  # The cut-off is a fraction of Nyquist: 0.15 Hz
_PAD_BINS = 150

# The slow trend is a linear spline. Its knots are denser at both ends, where every profile curves.
_OPENING_KNOTS = np.array([0, 10, 20, 40, 80, 160, 320])
_CLOSING_KNOTS = np.array([0, 30, 70, 130, 200])
_KNOT_SPACING_BINS = 400
_SMOOTHING_BINS = 3
_PSEUDOCOUNT = 0.3
_MIN_SPREAD = 0.03
# The count in a bin at which Poisson noise and a song's own variation are about equally large.
_UNIT_SNR_COUNT = 2.0

_BLOCK_BINS = 30  # About the width of a surge
_EDGE_BLOCKS = 3
# Below this count in a bin (about 10^5 streams), surges are no larger than Poisson noise.
_MIN_TESTABLE_COUNT = 4


def trend(skips: Array) -> Array:
    """Return the counts after a 1.9 s median filter and a zero-phase Butterworth low-pass."""
    median = median_filter(np.asarray(skips, float), _MEDIAN_BINS, mode="nearest")
    return sosfiltfilt(_LOW_PASS, median, padlen=min(_PAD_BINS, len(median) - 1))


def detrend(skips: Array) -> Array:
    """Return the rectified residual: the counts minus `trend`, or 0 where that is negative."""
    return np.maximum(skips - trend(skips), 0)


def surge_scores(skips: Array, *, shrink: bool = False) -> Array:
    """Return the standardized residual of the log counts from a slow trend.

    The unit combines the song's own spread with Poisson noise, so the scores have a similar range
    for any number of streams and any height of surge.

    Parameters
    ----------
    skips : ndarray, shape (n_bins,)
        At least 10 s of counts.
    shrink : bool
        Shrink the scores towards 0 where counts are low, so that their size reflects how reliable
        they are.

    Examples
    --------
    >>> skips = np.full(1200, 100)
    >>> skips[600:630] = 150
    >>> 600 <= int(surge_scores(skips).argmax()) < 630
    True
    """
    log_counts, log_trend = _fit_slow_trend(skips)
    residual = log_counts - log_trend
    spread = max(1.5 * np.median(np.abs(residual)), _MIN_SPREAD)
    # The variance of a Poisson count's log is 1 / count, which the smoothing divides by 10.
    poisson_variance = np.exp(-log_trend)
    scores = np.arcsinh(residual / np.sqrt(spread**2 + 0.1 * poisson_variance))
    return scores / np.sqrt(1 + _UNIT_SNR_COUNT * poisson_variance) if shrink else scores


def is_featureless(skips: Array) -> bool:
    """Test whether the counts are locally smooth, apart from Poisson noise.

    The statistic is the mean square of the second differences of 3 s blocks. Where counts are low,
    real surges would pass that test too, so only constant counts qualify.
    """
    blocks = _sum_blocks(skips)
    # After the Anscombe transform, a Poisson count has a variance of 1.
    levels = 2 * np.sqrt(blocks + 3 / 8)
    # A trend's own curvature may reach 1%, which exceeds Poisson noise where counts are high.
    curvature = np.diff(levels, 2) / np.sqrt(6 * (1 + 0.01**2 * blocks[1:-1]))
    curvature = curvature[_EDGE_BLOCKS:-_EDGE_BLOCKS]
    is_testable = len(curvature) > 0 and np.median(skips) >= _MIN_TESTABLE_COUNT
    deviations = curvature if is_testable else levels - levels.mean()
    # Three standard errors of the mean square of second differences, which overlap.
    return bool(np.mean(deviations**2) < 1 + 6 / np.sqrt(len(deviations)))


def is_overdispersed(skips: Array) -> bool:
    """Test whether 3 s blocks vary around the slow trend by more than Poisson noise.

    This chi-squared test detects weak surges and steps between sections that `is_featureless`
    misses.
    """
    inner = slice(_EDGE_BLOCKS, -_EDGE_BLOCKS)
    observed = _sum_blocks(skips + _PSEUDOCOUNT)[inner]
    expected = _sum_blocks(np.exp(_fit_slow_trend(skips)[1]))[inner]
    if not len(observed):
        return False
    # The spline itself may be off by `_MIN_SPREAD`.
    squares = (observed - expected) ** 2 / (expected + (_MIN_SPREAD * expected) ** 2)
    return bool(squares.mean() > 1 + 2.5 * np.sqrt(2 / len(squares)))


def _sum_blocks(counts: Array) -> Array:
    return counts[: len(counts) // _BLOCK_BINS * _BLOCK_BINS].reshape(-1, _BLOCK_BINS).sum(axis=1)


def _fit_slow_trend(skips: Array) -> tuple[Array, Array]:
    """Return the log of the smoothed counts, and a least-squares linear spline through it."""
    bins = np.arange(len(skips))
    smoothed = gaussian_filter1d(np.asarray(skips, float), _SMOOTHING_BINS)
    log_counts = np.log(smoothed + _PSEUDOCOUNT)
    return log_counts, make_lsq_spline(bins, log_counts, _make_knots(bins[-1]), k=1)(bins)


def _make_knots(last_bin: int) -> Array:
    opening = _OPENING_KNOTS[last_bin > 2 * _OPENING_KNOTS]
    closing = last_bin - _CLOSING_KNOTS[last_bin > 3 * _CLOSING_KNOTS][::-1]
    n_spans = max(round((closing[0] - opening[-1]) / _KNOT_SPACING_BINS), 1)
    middle = np.linspace(opening[-1], closing[0], n_spans + 1)[1:-1]
    return np.concatenate(([0], opening, middle, closing, [last_bin]))
