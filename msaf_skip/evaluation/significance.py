"""Confidence intervals, paired significance tests and the choice of the best system.

Resampling is by song, since the takes of one song are not independent. An array of `values` has a
row for each track, and its columns, if any, share the same resamples.
"""

from collections.abc import Iterable, Iterator
from itertools import combinations

import numpy as np
import pandas as pd

from msaf_skip.datasets.layout import parse_song_id
from msaf_skip.evaluation.columns import SCORES
from msaf_skip.util.types import Array

HUMAN = "human"
"""The name of the other annotator's row."""
MIN_SONGS = 10
"""With fewer songs, a percentile interval is too narrow to support a conclusion."""
DECIMALS = 3

_ALPHA = 0.05
_BOOTSTRAP_COUNT = 2000
# The smallest p-value is about 1 / _PERMUTATION_COUNT, and must survive Holm's correction.
_PERMUTATION_COUNT = 20_000
_PERMUTATION_BATCH_SIZE = 2000
_ROUNDING_TOLERANCE = 1e-9
_KEY_COLUMNS = ["level", "score", "first", "second"]
_STATISTIC_COLUMNS = ["n_tracks", "n_songs", "mean_difference", "low", "high", "p_raw"]


def compute_bootstrap_interval(values: Array, track_ids: Iterable[str], seed: int = 0) -> Array:
    """Return the lower and upper bounds of the mean's 95% percentile bootstrap interval."""
    sums, counts = _aggregate_by_song(values, track_ids)
    resamples = np.random.default_rng(seed).integers(len(sums), size=(_BOOTSTRAP_COUNT, len(sums)))
    weights = np.array([np.bincount(indices, minlength=len(sums)) for indices in resamples], float)
    means = (weights @ sums).T / (weights @ counts)
    return np.percentile(means, [2.5, 97.5], axis=-1)


def compute_sign_flip_p_value(differences: Array, track_ids: Iterable[str], seed: int = 0) -> Array:
    """Return the two-sided p-value of a paired permutation test that the mean difference is 0."""
    sums, _ = _aggregate_by_song(differences, track_ids)
    observed = np.abs(sums.sum(axis=0)) - _ROUNDING_TOLERANCE
    rng = np.random.default_rng(seed)
    extreme_count = np.zeros(np.shape(observed), int)
    for _ in range(_PERMUTATION_COUNT // _PERMUTATION_BATCH_SIZE):
        flips = rng.choice([-1.0, 1.0], (_PERMUTATION_BATCH_SIZE, len(sums)))
        extreme_count += (np.abs(flips @ sums) >= observed).sum(axis=0)
    return np.asarray((1 + extreme_count) / (1 + _PERMUTATION_COUNT))


def apply_holm_correction(p_values: Array) -> Array:
    """Correct p-values for multiple comparisons by the Holm-Bonferroni method."""
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)[np.argsort(order)]


def iterate_complete_blocks(by_track: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Group the columns by their pattern of missing values, and yield each without those rows."""
    masks = by_track.notna().to_numpy().T
    indices_by_mask: dict[bytes, list[int]] = {}
    for index in np.flatnonzero(masks.any(axis=1)):
        indices_by_mask.setdefault(masks[index].tobytes(), []).append(int(index))
    for indices in indices_by_mask.values():
        yield by_track.iloc[masks[indices[0]], indices]


def select_eligible_rows(summary: pd.DataFrame) -> pd.DataFrame:
    """Return the rows that can be best: those of algorithms that trained on none of the tracks."""
    return summary[(summary["n_in_training"] == 0) & (summary["algorithm"] != HUMAN)]


def find_best_scores(summary: pd.DataFrame) -> list[list[str]]:
    """Return, for each row, the scores whose printed mean is its level's best eligible one."""
    eligible = select_eligible_rows(summary)
    means = eligible[[name for name in SCORES if name in eligible]].astype(float)
    rounded = means.map(lambda mean: float(f"{mean:.{DECIMALS}f}"))
    is_best = rounded == rounded.groupby(eligible["level"]).transform("max")
    masks = is_best.reindex(summary.index, fill_value=False).to_numpy(bool)
    return [list(means.columns[mask]) for mask in masks]


def compute_paired_differences(per_track: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each track, and a column for each level, score and pair of systems."""
    scores = [name for name in SCORES if name in per_track]
    by_track = per_track.pivot(index="track_id", columns=["level", "algorithm"], values=scores)
    values = dict(zip(by_track.columns, by_track.to_numpy(float).T, strict=True))
    differences = {
        (level, score, first, second): values[score, level, first] - values[score, level, second]
        for level, rows in per_track.groupby("level", sort=False)
        for score in scores
        for first, second in combinations(rows["algorithm"].unique(), 2)
    }
    # Rounded, so that equal scores are exact ties.
    return pd.DataFrame(differences, index=by_track.index).round(9).dropna(axis=1, how="all")


def compare_systems(per_track: pd.DataFrame, seed: int = 0) -> pd.DataFrame:
    """Return `comparisons.csv`, which `Table1.comparisons` describes."""
    differences, statistics = compute_paired_differences(per_track), {}
    for block in iterate_complete_blocks(differences):
        values, song_count = block.to_numpy(), len(set(map(parse_song_id, block.index)))
        columns = (
            values.mean(axis=0),
            *compute_bootstrap_interval(values, block.index, seed),
            compute_sign_flip_p_value(values, block.index, seed),
        )
        for key, *cells in zip(block.columns, *columns, strict=True):
            statistics[key] = (len(block), song_count, *cells)
    frame = pd.DataFrame(
        [(*key, *statistics[key]) for key in differences], columns=_KEY_COLUMNS + _STATISTIC_COLUMNS
    )
    families = frame.groupby(["level", "score"])
    frame["p_corrected"] = families["p_raw"].transform(apply_holm_correction)
    is_significant = (frame["p_corrected"] < _ALPHA) & (frame["n_songs"] >= MIN_SONGS)
    winners = np.where(frame["mean_difference"] > 0, frame["first"], frame["second"])
    return frame.assign(better=np.where(is_significant, winners, ""))


def _aggregate_by_song(values: Array, track_ids: Iterable[str]) -> tuple[Array, Array]:
    """Return each song's sum of `values` and its track count."""
    _, song_indices = np.unique(list(map(parse_song_id, track_ids)), return_inverse=True)
    counts = np.bincount(song_indices)
    sums = np.zeros((len(counts), *np.shape(values)[1:]))
    np.add.at(sums, song_indices, values)
    return sums, counts
