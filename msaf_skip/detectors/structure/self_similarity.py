"""Self-similarity features: novelty, repetition and bar length.

They transfer from rendered to real music far better than a spectrogram does. Every function takes
a feature sequence at `CHROMA_RATE`, with one nearly unit-length vector per frame.
"""

import numpy as np
from numpy.lib.stride_tricks import as_strided
from scipy import ndimage

from msaf_skip.util.types import Array

BLOCK_FRAMES = 4
"""The frames in one row of the similarity matrix, which is smaller by that factor."""

_BAR_FRAMES = 15 * 2 ** (np.arange(192) / 192)  # One octave of bar lengths, from 1.4 s
_BAR_MULTIPLES = {0.25: 0.5, 0.5: 0.7, 1: 1.0, 2: 1.0, 4: 1.0, 8: 0.7}
_MAX_BAR_LAG = 242
_CONTEXT_BLOCKS = (8, 16, 32)
_MIN_REPEAT_LAG_FRAMES = 60
_SONG_PART_COUNT = 6
REPETITION_FEATURE_COUNT = 9 * len(_CONTEXT_BLOCKS) + _SONG_PART_COUNT + 2


def normalize_features(features: Array) -> Array:
    """Subtract the mean over time, and scale each frame to nearly unit length."""
    centered = features - features.mean(axis=0)
    lengths = np.linalg.norm(centered, axis=1, keepdims=True)
    return (centered / (lengths + 0.1 * lengths.mean() + 1e-6)).astype(np.float32)


def compute_block_similarity(features: Array) -> Array:
    """Return the similarity of each block to the window at each frame, (blocks, frames).

    The frame count must be a multiple of `BLOCK_FRAMES`.
    """
    padded = np.pad(features, ((0, BLOCK_FRAMES - 1), (0, 0)))
    windows = np.hstack([padded[offset : offset + len(features)] for offset in range(BLOCK_FRAMES)])
    return (windows[::BLOCK_FRAMES] / BLOCK_FRAMES) @ windows.T


def estimate_bar_lengths(features: Array) -> tuple[Array, Array]:
    """Return each frame's bar length in frames, up to a factor of two, and its salience.

    The estimate is the peak of a comb filter over the local autocorrelation.
    """
    n_frames = len(features)
    span = 16 * BLOCK_FRAMES
    padded = np.pad(features, ((0, -n_frames % span + _MAX_BAR_LAG), (0, 0)))
    by_lag = []
    for start in range(0, n_frames, span):
        products = padded[start : start + span] @ padded[start : start + span + _MAX_BAR_LAG].T
        row, column = products.strides
        by_lag.append(
            as_strided(products, (span, _MAX_BAR_LAG), (row + column, column)).mean(axis=0)
        )
    profile = np.array(by_lag)
    profile -= ndimage.uniform_filter1d(profile, 9, axis=1)
    salience = np.zeros((len(profile), len(_BAR_FRAMES)))
    for multiple, weight in _BAR_MULTIPLES.items():
        whole, fraction = np.divmod(_BAR_FRAMES * multiple, 1)
        lags = whole.astype(int)
        salience += weight * (profile[:, lags] * (1 - fraction) + profile[:, lags + 1] * fraction)
    salience = ndimage.gaussian_filter1d(salience, 2.0, axis=0)
    salience += salience.mean(axis=0)
    spans = np.arange(n_frames) // span
    return _BAR_FRAMES[salience.argmax(axis=1)][spans], salience.max(axis=1)[spans]


def compute_novelty(features: Array, widths: list[Array]) -> list[Array]:
    """Return, for each width in frames, the distance between the means before and after a frame."""
    sums = np.cumsum(np.pad(features, ((1, 0), (0, 0))), axis=0)
    frames = np.arange(len(features))
    curves = []
    for width in widths:
        change = sums.take(frames + width, 0, mode="clip") + sums.take(
            frames - width, 0, mode="clip"
        )
        change -= 2 * sums[:-1]
        curves.append(np.sqrt(np.einsum("ij,ij->i", change, change)) / width)
    return curves


def compute_repetition_features(similarity: Array) -> tuple[Array, Array]:
    """Describe where repetitions start and stop, and find each block's best matches.

    Returns
    -------
    features : ndarray, shape (blocks, REPETITION_FEATURE_COUNT)
        For each of `_CONTEXT_BLOCKS`, the nine of `_compute_repeat_edges`. Then the best match in
        each of `_SONG_PART_COUNT` parts of the song, and the best earlier and later match.
    lags : ndarray, shape (blocks, 4)
        The lags in frames of the best match of the following and of the preceding context, and of
        the best earlier and later match of both.
    """
    means = _double_diagonal_window(
        _double_diagonal_window(similarity, 1, BLOCK_FRAMES), 2, BLOCK_FRAMES
    )
    # Max-pooling adjacent lags halves the work and tolerates a drifting tempo.
    means = np.maximum(means[:, ::2], means[:, 1::2])
    step = BLOCK_FRAMES // 2
    rows = np.arange(len(means))
    near_diagonal = (
        rows[:, None] * step
        + np.arange(-_MIN_REPEAT_LAG_FRAMES // 2, _MIN_REPEAT_LAG_FRAMES // 2 + 1)
    ).clip(0, means.shape[1] - 1)
    means[rows[:, None], near_diagonal] = 0
    feature_columns: list[Array] = []
    for width in _CONTEXT_BLOCKS:
        means = _double_diagonal_window(means, width // 2, step)
        edges, best_following, best_preceding = _compute_repeat_edges(means, width, step)
        feature_columns += edges.values()
    surrounding = _shift_diagonals(means, _CONTEXT_BLOCKS[-1] // 2, step)
    # The positions of the matches in the song distinguish verse, chorus and bridge.
    parts = np.linspace(0, means.shape[1], _SONG_PART_COUNT, endpoint=False).astype(int)
    feature_columns += [*np.maximum.reduceat(surrounding, parts, axis=1).T]
    earlier = surrounding * (np.arange(means.shape[1]) < rows[:, None] * step)
    surrounding -= earlier
    feature_columns += [earlier.max(axis=1), surrounding.max(axis=1)]
    repeat_columns = np.column_stack(
        (best_following, best_preceding, earlier.argmax(axis=1), surrounding.argmax(axis=1))
    )
    return np.column_stack(feature_columns), 2 * repeat_columns - BLOCK_FRAMES * rows[:, None]


def _compute_repeat_edges(
    following: Array, width: int, step: int
) -> tuple[dict[str, Array], Array, Array]:
    """Compare the matches of the `width` blocks after each block with those of the blocks before.

    Also return the column of the best match of each side.
    """
    rows, preceding = np.arange(len(following)), _shift_diagonals(following, width, step)
    best_following, best_preceding = following.argmax(axis=1), preceding.argmax(axis=1)
    squared = np.square(np.maximum(following, 0))
    squared_preceding = _shift_diagonals(squared, width, step)
    power, power_preceding = (
        np.einsum("ij,ij->i", values, values) for values in (squared, squared_preceding)
    )
    overlap = np.einsum("ij,ij->i", squared, squared_preceding) / np.sqrt(
        power * power_preceding + 1e-6
    )
    squared -= squared_preceding
    edges = {
        "best following match": following[rows, best_following],
        "preceding similarity at that lag": preceding[rows, best_following],
        "best preceding match": preceding[rows, best_preceding],
        "following similarity at that lag": following[rows, best_preceding],
        "strongest repetition start": squared.max(axis=1),
        "strongest repetition end": -squared.min(axis=1),
        "cosine similarity of both sides": overlap,
        "following repetition energy": np.log1p(power) / 3,
        "preceding repetition energy": np.log1p(power_preceding) / 3,
    }
    return edges, best_following, best_preceding


def _double_diagonal_window(means: Array, width: int, step: int) -> Array:
    """Turn diagonal moving averages over `width` blocks into averages over twice as many."""
    doubled = means.copy()
    doubled[:-width, : -width * step] += means[width:, width * step :]
    doubled *= 0.5
    return doubled


def _shift_diagonals(means: Array, width: int, step: int) -> Array:
    """Shift values by `width` blocks along the diagonals."""
    shifted = np.zeros_like(means)
    shifted[width:, width * step :] = means[:-width, : -width * step]
    return shifted
