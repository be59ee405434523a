"""The challenge's metric, average accuracy (AA), and the decoder that maximizes its expectation."""

from collections.abc import Iterable

import numpy as np

from msaf_skip.util.types import Array

_EXHAUSTIVE_LENGTH = 10
_SESSIONS_PER_SEARCH = 2048


def average_accuracy(truth: Array, predicted: Array) -> Array:
    """Return each session's AA: the mean over plays of correctness times cumulative accuracy.

    Parameters
    ----------
    truth, predicted : array, shape (..., plays)
        1 for a skip, and 0 otherwise.

    Returns
    -------
    ndarray, shape (...)

    Examples
    --------
    >>> average_accuracy([[1, 1, 1, 1, 1]], [[1, 1, 0, 1, 1]]).round(3)
    array([0.71])
    """
    is_correct = np.asarray(truth) == np.asarray(predicted)
    cumulative_accuracy = is_correct.cumsum(axis=-1) / np.arange(1, is_correct.shape[-1] + 1)
    return (is_correct * cumulative_accuracy).mean(axis=-1)


def estimate_residual_correlations(predictions: Iterable[tuple[Array, Array]]) -> Array:
    """Return the residuals' autocorrelation at lags 1 to 9, from (labels, probabilities) pairs."""
    products, scales = np.zeros((2, _EXHAUSTIVE_LENGTH - 1))
    for labels, probabilities in predictions:
        residuals, deviations = labels - probabilities, _compute_deviations(probabilities)
        for lag in range(1, _EXHAUSTIVE_LENGTH):
            products[lag - 1] += (residuals[:, lag:] * residuals[:, :-lag]).sum()
            scales[lag - 1] += (deviations[:, lag:] * deviations[:, :-lag]).sum()
    # The constant shrinks an estimate from few sessions towards 0.
    return np.clip(products / (scales + 5), 0, 1)


def decode_skips(probabilities: Array, correlations: Array) -> Array:
    """Return the predictions with the highest expected AA, as booleans of shape (sessions, plays).

    This is minimum Bayes risk decoding. AA is a sum over pairs of correct predictions, so its
    expectation depends only on each play's probability and each pair's covariance. The first ten
    plays are searched exhaustively, and later plays greedily.
    """
    head = slice(_EXHAUSTIVE_LENGTH)
    signs = np.empty(probabilities.shape, np.float32)
    for start in range(0, len(signs), _SESSIONS_PER_SEARCH):
        rows = slice(start, start + _SESSIONS_PER_SEARCH)
        signs[rows, head] = _search_exhaustively(probabilities[rows, head], correlations)
    centered, deviations = probabilities - 0.5, _compute_deviations(probabilities)
    expected_correct = (0.5 + signs[:, head] * centered[:, head]).sum(axis=1)
    signed_deviation_sum = (signs[:, head] * deviations[:, head]).sum(axis=1)
    for index in range(_EXHAUSTIVE_LENGTH, probabilities.shape[1]):
        covariance = correlations[-1] * deviations[:, index] * signed_deviation_sum
        gain = centered[:, index] * (1 + expected_correct) + covariance
        signs[:, index] = np.where(gain > 0, 1, -1)
        expected_correct += 0.5 + signs[:, index] * centered[:, index]
        signed_deviation_sum += signs[:, index] * deviations[:, index]
    return signs > 0


def _search_exhaustively(probabilities: Array, correlations: Array) -> Array:
    """Return the best signs s, where 1 is a skip and -1 is none.

    Expected AA is linear in every s_i and s_i s_j, so one matrix product scores all sequences.
    """
    length = probabilities.shape[1]
    centered, deviations = probabilities - 0.5, _compute_deviations(probabilities)
    weights = 1 / np.arange(1, length + 1)
    later, earlier = np.tril_indices(length, -1)
    unary = centered * (1 + weights[::-1].cumsum()[::-1]) / 2
    covariance = correlations[later - earlier - 1] * deviations[:, later] * deviations[:, earlier]
    pairwise = (centered[:, later] * centered[:, earlier] + covariance) * weights[later]
    signs = (np.arange(2**length)[:, None] >> np.arange(length) & 1) * 2 - 1
    terms = np.hstack([signs, signs[:, later] * signs[:, earlier]], dtype=np.float32)
    return signs[(np.hstack([unary, pairwise], dtype=np.float32) @ terms.T).argmax(axis=1)]


def _compute_deviations(probabilities: Array) -> Array:
    """Return the standard deviations of Bernoulli variables."""
    return np.sqrt(probabilities * (1 - probabilities))
