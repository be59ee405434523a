"""95% confidence intervals of binomial proportions, of their means and of their differences.

A function that takes `comparison_count` applies the Bonferroni correction, so that this many
intervals hold simultaneously.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv, ndtri, stdtrit

from msaf_skip.util.types import Array

ERROR_RATE = 0.05
"""The probability that an interval, or any of a simultaneous set, misses the true value."""


class Estimate(NamedTuple):
    """Point estimates with their intervals. An undefined value is NaN."""

    value: Array
    low: Array
    high: Array

    def to_columns(self, name: str) -> dict[str, Array]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


def divide_or_nan(numerator: Array | float, denominator: Array) -> Array:
    """Divide, with NaN where `denominator` is not positive."""
    return numerator / np.where(denominator > 0, denominator, np.nan)


def compute_tail_probability(comparison_count: int = 1) -> float:
    """Return the error rate of one side of one interval."""
    return ERROR_RATE / 2 / max(comparison_count, 1)


def compute_wilson_proportion(successes: Array, trials: Array) -> Estimate:
    """Return proportions with pointwise Wilson score intervals."""
    proportion = np.minimum(divide_or_nan(successes, trials), 1)
    weight = divide_or_nan(ndtri(compute_tail_probability()) ** 2, trials)
    centre = proportion + weight / 2
    margin = np.sqrt(weight * proportion * (1 - proportion) + weight**2 / 4)
    low, high = (np.clip((centre + sign * margin) / (1 + weight), 0, 1) for sign in (-1, 1))
    return Estimate(proportion, low, high)


def compute_exact_proportion(successes: Array, trials: Array, comparison_count: int) -> Estimate:
    """Return proportions with Clopper-Pearson intervals.

    In the far tails that the correction requires, Wilson's are too narrow for small counts.
    """
    tail = compute_tail_probability(comparison_count)
    trials = np.where(trials > 0, trials, np.nan)
    successes = np.minimum(successes, trials)
    failures = trials - successes
    low = np.where(successes == 0, 0, betaincinv(successes, failures + 1, tail))
    high = np.where(failures == 0, 1, betaincinv(successes + 1, failures, 1 - tail))
    return Estimate(successes / trials, low, high)


def compute_column_means(samples: Array, comparison_count: int) -> Estimate:
    """Return each column's mean and t interval, ignoring NaN. Fewer than two values give NaN."""
    counts = np.isfinite(samples).sum(axis=0)
    counts = np.where(counts > 1, counts, np.nan)
    mean = np.nansum(samples, axis=0) / counts
    variance = np.nansum((samples - mean) ** 2, axis=0) / (counts - 1)
    quantile = stdtrit(counts - 1, 1 - compute_tail_probability(comparison_count))
    margin = quantile * np.sqrt(variance / counts)
    return Estimate(mean, mean - margin, mean + margin)


def subtract_proportions(first: Estimate, second: Estimate) -> Estimate:
    """Subtract independent proportions, and combine their intervals by Newcombe's method."""
    value = first.value - second.value
    below = np.hypot(first.value - first.low, second.high - second.value)
    above = np.hypot(first.high - first.value, second.value - second.low)
    return Estimate(value, np.maximum(value - below, -1), np.minimum(value + above, 1))


def compute_stratified_difference(
    successes: Array, trials: Array, comparison_count: int
) -> Estimate:
    """Return the Mantel-Haenszel risk difference, with an interval from Sato's variance.

    `successes` and `trials` have the shape (2, strata). The second row is subtracted.
    """
    (x1, x2), (n1, n2) = successes.astype(float), trials.astype(float)
    total = n1 + n2
    weight = (n1 * n2 / total).sum()
    value = ((x1 * n2 - x2 * n1) / total).sum() / weight
    p = ((n1**2 * x2 - n2**2 * x1 + n1 * n2 * (n2 - n1) / 2) / total**2).sum()
    q = ((x1 * (n2 - x2) + x2 * (n1 - x1)) / (2 * total)).sum()
    # The variance is 0 if every outcome of a group is the same, as it may be in a few trials.
    variance = max(value * p + q, 1 / 4) / weight**2
    margin = -ndtri(compute_tail_probability(comparison_count)) * np.sqrt(variance)
    return Estimate(value, np.maximum(value - margin, -1), np.minimum(value + margin, 1))
