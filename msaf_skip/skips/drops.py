"""Drops: sections that lose more listeners than the song's own overall level predicts.

The model is proportional hazards. A section's cumulative hazard, ``-log(1 - share)``, is the
catalogue's over the same times, multiplied by the song's level and by the section's hazard ratio.
The level is a weighted median over the sections, so that a drop does not raise it.

Ordinary songs deviate from their level too, and with enough streams any deviation is significant.
A section is therefore tested against a prediction interval, which includes the variance of the
same log hazard ratio between the peers (the catalogue's songs of a similar length).
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtr, stdtrit

from msaf_skip.skips.proportions import (
    ERROR_RATE,
    Estimate,
    compute_column_means,
    compute_tail_probability,
    divide_or_nan,
)
from msaf_skip.util.types import Array

_PSEUDOCOUNT = 0.5
# A typical variance of the log hazard between sections. It only caps their weights in the level.
_SECTION_VARIANCE = 0.2**2
_MEDIAN_VARIANCE_FACTOR = np.pi / 2
# A peer's squared z-score is capped at this, so that its own drop does not mask the song's.
_MAX_SQUARED_SCORE = 3.0**2
_VARIANCE_ITERATIONS = 5
# Songs differ in how much their sections vary, so the tails are heavy with any number of peers.
# This cap was calibrated on simulated catalogues, with other seeds than the benchmark's.
_MAX_DEGREES_OF_FREEDOM = 13
_MAX_LOG_MARGIN = 100  # With two peers, the margin could overflow `exp`


class _LevelFit(NamedTuple):
    """Arrays of shape (songs, 1) for the level, and (songs, sections) for the sections."""

    log_level: Array
    level_variance: Array
    expected_skips: Array
    log_ratio: Array
    sampling_variance: Array


def estimate_drops(
    reached: Array, left: Array, hazard_scales: Array, resampled_left: Array
) -> dict[str, Array]:
    """Return the columns of `section_losses` from `level` to `p_value`.

    Parameters
    ----------
    reached, left : array of shape (1 + peers, sections)
        The counts of the song, and then those of each peer over the corresponding times.
    hazard_scales : array of shape (peers, sections)
        The factors that convert the peers' hazards to the durations of the song's sections.
    resampled_left : array of shape (sections,)
        The song's skips when it is downsampled as the peers are. The error widens the interval.
    """
    exposure = _compute_exposure(reached, left)
    exposure[1:] /= hazard_scales
    peer_counts = (reached[1:] > 0).sum(axis=0)
    is_testable = (reached[0] > 0) & (peer_counts > 1)
    peer_counts = np.where(is_testable, peer_counts, np.nan)
    # The pseudocount is shared by the peers, and keeps the hazard positive if none has a skip.
    peer_hazards = divide_or_nan(left[1:] + _PSEUDOCOUNT / peer_counts, exposure[1:])
    hazard = np.nansum(peer_hazards, axis=0) / peer_counts
    hazard_variance = np.nansum(peer_hazards / exposure[1:], axis=0) / (peer_counts * hazard) ** 2

    fits = _fit_levels(left, exposure * hazard)
    song, peers = (_LevelFit(*(values[rows] for values in fits)) for rows in (0, slice(1, None)))
    between_variance = _estimate_between_song_variance(
        peers.log_ratio, peers.sampling_variance + peers.level_variance
    )
    resampling_error = np.log((resampled_left + _PSEUDOCOUNT) / (left[0] + _PSEUDOCOUNT))
    standard_error = np.sqrt(
        song.sampling_variance
        + song.level_variance
        + hazard_variance
        + resampling_error**2
        + between_variance * (1 + 1 / peer_counts)
    )
    degrees_of_freedom = np.minimum(peer_counts - 1, _MAX_DEGREES_OF_FREEDOM)
    test_count = is_testable.sum()
    margin = -stdtrit(degrees_of_freedom, compute_tail_probability(test_count)) * standard_error
    margin = np.minimum(margin, _MAX_LOG_MARGIN)
    p_value = 2 * test_count * stdtr(degrees_of_freedom, -np.abs(song.log_ratio) / standard_error)

    def predict_share(log_factor: Array | float) -> Array:
        skips = (song.expected_skips + _PSEUDOCOUNT) * np.exp(log_factor) - _PSEUDOCOUNT
        return -np.expm1(-np.maximum(skips, 0) / exposure[0])

    share, expected = divide_or_nan(left[0], reached[0]), predict_share(0)
    excess = Estimate(
        share - expected, share - predict_share(margin), share - predict_share(-margin)
    )
    peer_level = compute_column_means(peers.log_level, 1)
    level_margin = np.hypot(
        peer_level.high - peer_level.value,
        stdtrit(np.inf, compute_tail_probability()) * np.sqrt(song.level_variance),
    )
    return {
        **_exponentiate(song.log_level.repeat(len(share)), level_margin).to_columns("level"),
        "adjusted_expected": expected,
        **excess.to_columns("adjusted_excess"),
        **_exponentiate(song.log_ratio, margin).to_columns("hazard_ratio"),
        "p_value": np.minimum(p_value, 1),
    }


def find_worst_section(losses: pd.DataFrame) -> int | None:
    """Return the index of the drop with the highest lower bound, or None if there is no drop."""
    lower_bounds = losses["adjusted_excess_low"].to_numpy()
    return int(np.nanargmax(lower_bounds)) if (lower_bounds > 0).any() else None


def rank_drops(table: pd.DataFrame) -> pd.DataFrame:
    """Return the drops that remain significant over all songs of `table`, the largest first.

    `table` has `track_id` and the columns of `section_losses`. The result adds `extra_skips`, and
    `q_value`: the p-value, adjusted for the number of songs by Benjamini-Hochberg.
    """
    drops = table[table["adjusted_excess_low"] > 0].sort_values("p_value", kind="stable")
    ranks = np.arange(1, len(drops) + 1)
    scaled_p_values = drops["p_value"].to_numpy() * count_tested_songs(table) / ranks
    drops = drops.assign(
        extra_skips=(drops["adjusted_excess"] * drops["reached"]).round().astype(np.int64),
        q_value=np.minimum.accumulate(scaled_p_values[::-1])[::-1],
    )
    drops = drops[drops["q_value"] < ERROR_RATE]
    return drops.sort_values("adjusted_excess", ascending=False, kind="stable", ignore_index=True)


def count_tested_songs(table: pd.DataFrame) -> int:
    """Return how many songs of `table` have enough peers to be tested."""
    return int(table.loc[table["p_value"].notna(), "track_id"].nunique())


def _exponentiate(logarithm: Array, margin: Array) -> Estimate:
    return Estimate(*(np.exp(logarithm + sign * margin) for sign in (0, -1, 1)))


def _compute_exposure(reached: Array, left: Array) -> Array:
    """Return the mean number of plays at risk, which is the skips over the cumulative hazard."""
    share = np.clip(divide_or_nan(left, reached), 1e-12, reached / (reached + _PSEUDOCOUNT))
    return reached * share / -np.log1p(-share)


def _fit_levels(skips: Array, catalogue_skips: Array) -> _LevelFit:
    """Fit each row's level, given the skips that it would have at the catalogue's hazard."""
    log_ratios, variances = _compute_log_ratio(skips, catalogue_skips)
    weights = np.nan_to_num(1 / (variances + _SECTION_VARIANCE))
    weights = divide_or_nan(weights, weights.sum(axis=1, keepdims=True))
    log_level = _compute_weighted_median(log_ratios, weights)
    mean_variance = np.nansum(weights**2 * variances, axis=1, keepdims=True)
    expected_skips = np.exp(log_level) * catalogue_skips
    return _LevelFit(
        log_level,
        _MEDIAN_VARIANCE_FACTOR * mean_variance,
        expected_skips,
        *_compute_log_ratio(skips, expected_skips),
    )


def _compute_log_ratio(observed: Array, expected: Array) -> tuple[Array, Array]:
    """Return the log ratio of Poisson counts, and its variance.

    With this variance the z-score approximates the signed root deviance, even for small counts.
    """
    observed, expected = observed + _PSEUDOCOUNT, expected + _PSEUDOCOUNT
    return np.log(observed / expected), 1 / np.cbrt(observed**2 * expected)


def _compute_weighted_median(values: Array, weights: Array) -> Array:
    """Return each row's interpolated median. A row's weights sum to 1, and are 0 for NaN."""
    order = np.argsort(values, axis=1)
    rows = np.arange(len(values))[:, None]
    values, weights = values[rows, order], weights[rows, order]
    quantiles = weights.cumsum(axis=1) - weights / 2
    below_count = (quantiles < 0.5 - 1e-9).sum(axis=1, keepdims=True)
    lower, upper = np.maximum(below_count - 1, 0), np.minimum(below_count, values.shape[1] - 1)
    step = quantiles[rows, upper] - quantiles[rows, lower]
    fraction = np.nan_to_num(divide_or_nan(0.5 - quantiles[rows, lower], step))
    return values[rows, lower] + fraction * (values[rows, upper] - values[rows, lower])


def _estimate_between_song_variance(log_ratios: Array, sampling_variances: Array) -> Array:
    """Return each column's variance beyond sampling error, plus the estimate's standard error.

    This is the maximum-likelihood iteration of a random-effects model, with winsorized residuals.
    The standard error keeps peers with few streams from implying that songs do not differ.
    """
    squares = log_ratios**2
    variance = np.full(log_ratios.shape[1], _SECTION_VARIANCE)
    for _ in range(_VARIANCE_ITERATIONS):
        total_variances = sampling_variances + variance
        weights = total_variances**-2
        residuals = np.minimum(squares, _MAX_SQUARED_SCORE * total_variances) - sampling_variances
        weight_sum = np.nansum(weights, axis=0)
        variance = np.maximum(divide_or_nan(np.nansum(weights * residuals, axis=0), weight_sum), 0)
    variance += np.sqrt(divide_or_nan(2, weight_sum))
    # The inner sections vary alike, so shrinking them halfway to their mean reduces the noise.
    inner = variance[1:-1]
    variance[1:-1] = (inner + np.nansum(inner) / max(np.isfinite(inner).sum(), 1)) / 2
    return variance
