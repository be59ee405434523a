"""The default model's features.

There are three groups: the listener's actions in the history, the repeats of a track within its
session, and the out-of-fold skip statistics of tracks and track transitions (target encoding).
Stored trees refer to features by index, so the order of each dictionary is a stored format.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from msaf_skip.sessions.batches import NO_TRACK_KEY, Observation, SessionBatch, average_rows
from msaf_skip.sessions.columns import REASONS
from msaf_skip.util.parallel import map_in_threads
from msaf_skip.util.types import Array

FOLD_COUNT = 5
MAX_KEY_COUNT = 4_000_000
MIN_SESSION_COUNT = 10
"""For privacy, a key that occurs in fewer sessions is not stored in a model."""

# The skip level is the signed sum of these flags. It is higher for an earlier skip.
_SKIP_LEVEL_SIGNS = {"skip_1": 1, "skip_2": 1, "skip_3": 1, "not_skipped": -1}
_LAST_VALUE_COLUMNS = ("premium", "hour", "weekday", "context")
_LAST_VALUE_AND_MEAN_COLUMNS = (
    "shuffle context_switch no_pause_before_play short_pause_before_play long_pause_before_play "
    "seeks_forward seeks_back"
).split()


@dataclass(frozen=True)
class SkipCounts:
    """Sums over the plays of each key (a track or a transition), for each fold of sessions.

    Attributes
    ----------
    sums : array, shape (keys + 1, folds, 3)
        The play count, skip count and sum of skip residuals. The last row is zero, for unknown
        keys. A residual is `skip_2` minus its estimate from the session's other plays.
    """

    keys: Array
    sums: Array

    @cached_property
    def _index(self) -> pd.Index:
        return pd.Index(self.keys)

    @cached_property
    def _totals(self) -> Array:
        return self.sums.sum(axis=1)

    @cached_property
    def skip_rate(self) -> float:
        play_count, skip_count, _ = self._totals.sum(axis=0, dtype=float)
        return skip_count / max(play_count, 1)

    def find_rows(self, keys: Array) -> Array:
        """Return the row of each key in `sums`, or -1 for an unknown key."""
        return self._index.get_indexer(keys.ravel()).reshape(keys.shape)

    def get_sums(self, keys: Array, session_indices: Array | None = None) -> Array:
        """Return the play counts, skip counts and residual sums, each shaped like `keys`.

        Training sessions pass their `session_indices`, and get out-of-fold sums. New sessions get
        the sums of all folds, scaled to the same expected size.
        """
        rows = self.find_rows(keys)
        sums = self._totals.take(rows, axis=0)
        if session_indices is not None:
            fold_rows = rows * FOLD_COUNT + session_indices[:, None] % FOLD_COUNT
            sums = sums - self.sums.reshape(-1, 3).take(fold_rows, axis=0)
        else:
            sums = sums * np.float32(1 - 1 / FOLD_COUNT)
        return np.moveaxis(sums, -1, 0)

    def merge_folds(self) -> SkipCounts:
        """Return the counts as one fold. Only training needs them by fold."""
        return SkipCounts(self.keys, self._totals[:, None])


@dataclass(frozen=True)
class SkipStatistics:
    """Counts by track and by transition. A transition has the label of its first track."""

    tracks: SkipCounts
    transitions: SkipCounts


class RepeatIndex:
    """Links the plays of each track within a session. A play without a track id is no repeat.

    Arguments and results have the shape (sessions, plays), in chronological order. Internally each
    session is sorted by track, so that the plays of one track form a run.
    """

    def __init__(self, track_keys: Array) -> None:
        session_count, length = track_keys.shape
        self._columns = np.arange(length)
        self._order = track_keys.argsort(axis=1, kind="stable")
        self._flat_order = (self._order + np.arange(session_count)[:, None] * length).ravel()
        keys = self._sort_by_track(track_keys)
        self._is_repeat = np.zeros(track_keys.shape, bool)
        self._is_repeat[:, 1:] = (keys[:, 1:] == keys[:, :-1]) & (keys[:, 1:] != NO_TRACK_KEY)
        self._run_starts = np.maximum.accumulate(~self._is_repeat * self._columns, axis=1)

    def compute_distances(self) -> tuple[Array, Array]:
        """Return the distances to the track's previous and next play, or 0 if there is none."""
        distances = self._is_repeat * np.diff(self._order, prepend=0)
        return self._sort_by_time(distances), self._sort_by_time(np.roll(distances, -1, axis=1))

    def gather_first(self, values: Array) -> Array:
        """Return the value at the track's first play."""
        return self._gather_columns(values, self._run_starts)

    def gather_latest(self, values: Array, history_length: int) -> Array:
        """Return the value at the track's latest play in the history, or else at its first play."""
        is_candidate = (self._order < history_length) | ~self._is_repeat
        latest_columns = np.maximum.accumulate(is_candidate * self._columns, axis=1)
        return self._gather_columns(values, latest_columns)

    def accumulate_by_track(self, values: Array) -> Array:
        """Return the sum over this play and the track's earlier plays."""
        sorted_values = self._sort_by_track(values)
        totals = sorted_values.cumsum(axis=1)
        offsets = np.take_along_axis(totals - sorted_values, self._run_starts, axis=1)
        return self._sort_by_time(totals - offsets)

    def _gather_columns(self, values: Array, columns: Array) -> Array:
        return self._sort_by_time(np.take_along_axis(self._sort_by_track(values), columns, axis=1))

    def _sort_by_track(self, values: Array) -> Array:
        return values.ravel()[self._flat_order].reshape(values.shape)

    def _sort_by_time(self, values: Array) -> Array:
        result = np.empty(values.size, np.float32)
        result[self._flat_order] = values.ravel()
        return result.reshape(values.shape)


def compute_base_margins(observation: Observation) -> Array:
    """Return the prior log odds that the trees correct, so that a tiny log gives a usable model.

    The prior decays from the last action to the session's skip rate.
    """
    skips = observation.history["skip_2"]
    # 12 pseudo-counts shrink the session's rate towards 0.5.
    skip_rate = (skips.sum(axis=1, keepdims=True) + 6) / (observation.history_length + 12)
    weights = 0.4 * 0.65 ** np.arange(observation.target_shape[1], dtype=np.float32)
    prior = weights * skips[:, -1:] + (1 - weights) * skip_rate
    return np.log(prior / (1 - prior))


def compute_action_features(observation: Observation) -> dict[str, Array]:
    """Return the features of each target's position, and of the history's actions and context."""
    history, skips = observation.history, observation.history["skip_2"]
    target_indices = np.arange(observation.target_shape[1])
    follows_skip = skips[:, :-1] == 1
    features = {
        "target_index": target_indices,
        "remaining_play_count": target_indices[::-1],
        "session_length": np.array(observation.session_length),
        "history_length": np.array(observation.history_length),
        "base_margin": compute_base_margins(observation),
        "skip_rate_after_skip": average_rows(skips[:, 1:], follows_skip),
        "skip_rate_after_no_skip": average_rows(skips[:, 1:], ~follows_skip),
        "alternation_rate": average_rows(np.abs(np.diff(skips))),
        "signed_run_length": _compute_last_run_length(skips) * (2 * skips[:, -1:] - 1),
        **_compute_lags_and_means("skip_2", skips, lag_count=3),
    }
    if any(name in history for name in _SKIP_LEVEL_SIGNS if name != "skip_2"):
        levels = _compute_skip_levels(observation)
        features |= _compute_lags_and_means("level", levels, lag_count=3)
        features["level_run_length"] = _compute_last_run_length(levels)
    for name in ("skip_1", "skip_3", "not_skipped"):
        if name in history:
            features |= _compute_lags_and_means(name, history[name], lag_count=0)
    for name in _LAST_VALUE_COLUMNS:
        if name in history:
            features[name] = history[name][:, -1:]
    for name in _LAST_VALUE_AND_MEAN_COLUMNS:
        if name in history:
            features |= {name: history[name][:, -1:], f"{name}_mean": average_rows(history[name])}
    for name in ("reason_start", "reason_end"):
        if name in history:
            codes = history[name]
            features |= {name: codes[:, -1:], f"{name}_lag_2": _get_lagged_value(codes, 2)}
            for reason in ("trackdone", "fwdbtn", "backbtn"):
                features[f"{name}_{reason}"] = average_rows(codes == REASONS.index(reason) + 1)
    return features


def compute_repeat_features(observation: Observation) -> dict[str, Array]:
    """Return the features of each track's other plays in the same session."""
    assert observation.track_keys is not None
    split, skips = observation.history_length, observation.history["skip_2"]
    repeats = RepeatIndex(observation.track_keys)
    previous_distances, next_distances = repeats.compute_distances()
    is_repeat = previous_distances > 0

    # Ranking the tracks by first occurrence reveals moves back and forth through a playlist.
    ranks = repeats.gather_first((~is_repeat).cumsum(axis=1))
    rank_deltas = np.diff(ranks, append=np.float32(np.nan))
    ranks_below_max = np.maximum.accumulate(ranks, axis=1) - ranks

    def pad_history(values: Array, fill_value: float) -> Array:
        padding = ((0, 0), (0, observation.target_shape[1]))
        return np.pad(values, padding, constant_values=fill_value)

    levels = repeats.gather_latest(pad_history(_compute_skip_levels(observation), np.nan), split)
    play_counts = repeats.accumulate_by_track(pad_history(np.ones_like(skips), 0))
    skip_counts = repeats.accumulate_by_track(pad_history(skips, 0))
    skip_rates = skip_counts / np.where(play_counts, play_counts, np.nan)
    return {
        **_shift_feature("previous_play_distance", previous_distances, observation, (-1, 0, 1, 2)),
        **_shift_feature("next_play_distance", next_distances, observation, (-1, 0, 1)),
        **_shift_feature("rank_delta", rank_deltas, observation, (-2, -1, 0, 1)),
        **_shift_feature("previous_level", levels, observation, (0, 1)),
        "rank_below_max": ranks_below_max[:, split:],
        "previous_play_count": repeats.accumulate_by_track(is_repeat.astype(np.float32))[:, split:],
        "previous_skip_rate": skip_rates[:, split:],
        "history_repeat_rate": average_rows(is_repeat[:, :split]),
        "upcoming_repeat_rate": average_rows(is_repeat[:, split:]),
        "cumulative_repeat_count": is_repeat[:, split:].cumsum(axis=1),
        "repeat_skip_rate": average_rows(skips, is_repeat[:, :split]),
    }


def compute_rate_features(
    observation: Observation, statistics: SkipStatistics, session_indices: Array | None
) -> dict[str, Array]:
    """Return the features of these tracks in other sessions. See `SkipCounts.get_sums`."""
    assert observation.track_keys is not None
    keys, split = observation.track_keys, observation.history_length
    play_counts, skip_counts, residual_sums = statistics.tracks.get_sums(keys, session_indices)
    # The constants are pseudo-counts, which shrink the estimates of rare keys.
    skip_rates = (skip_counts + 5) / (play_counts + 10)
    residuals = residual_sums / (play_counts + 20)
    forward_counts, _, transition_residual_sums = statistics.transitions.get_sums(
        hash_transitions(keys[:, :-1], keys[:, 1:]), session_indices
    )
    reverse_counts, _, _ = statistics.transitions.get_sums(
        hash_transitions(keys[:, 1:], keys[:, :-1]), session_indices
    )
    # A frequent transition follows an album or a playlist. A rare one is a shuffle or a selection.
    frequencies = forward_counts / (np.minimum(play_counts[:, :-1], play_counts[:, 1:]) + 2)
    directions = (forward_counts - reverse_counts) / (forward_counts + reverse_counts + 2)
    transition_residuals = transition_residual_sums / (forward_counts + 20)
    popularity = np.log1p(play_counts)
    return {
        **_shift_feature("popularity", popularity, observation, (-1, 0, 1)),
        **_shift_feature("track_residual", residuals, observation, (-1, 0, 1)),
        **_shift_feature("transition_frequency", frequencies, observation, (-2, -1, 0, 1)),
        **_shift_feature("transition_direction", directions, observation, (-1, 0)),
        **_shift_feature("transition_residual", transition_residuals, observation, (-1, 0)),
        "track_skip_rate": skip_rates[:, split:],
        "history_residual": average_rows(residuals[:, :split]),
        "upcoming_residual": average_rows(residuals[:, split:]),
        "excess_skip_rate": average_rows(observation.history["skip_2"] - skip_rates[:, :split]),
        "popularity_change": popularity[:, split:] - average_rows(popularity[:, :split]),
        "history_transition_frequency": average_rows(frequencies[:, : split - 1]),
        "upcoming_transition_frequency": average_rows(frequencies[:, split - 1 :]),
    }


def compute_skip_statistics(
    batches: Iterable[SessionBatch], thread_count: int = 0
) -> SkipStatistics:
    counters = (count_track_skips, _count_transition_skips)
    return SkipStatistics(*map_in_threads(lambda count: count(batches), counters, thread_count))


def count_track_skips(
    batches: Iterable[SessionBatch], min_session_count: int = MIN_SESSION_COUNT
) -> SkipCounts:
    return _count_skips(batches, lambda track_keys: track_keys, min_session_count)


def hash_transitions(from_keys: Array, to_keys: Array) -> Array:
    """Return the key of each ordered pair of tracks. Stored models depend on this hash function."""
    keys = from_keys * np.uint64(0x9E3779B97F4A7C15) + to_keys
    return np.where((from_keys == NO_TRACK_KEY) | (to_keys == NO_TRACK_KEY), NO_TRACK_KEY, keys)


def _count_transition_skips(batches: Iterable[SessionBatch]) -> SkipCounts:
    return _count_skips(
        batches, lambda keys: hash_transitions(keys[:, :-1], keys[:, 1:]), MIN_SESSION_COUNT
    )


def _count_skips(
    batches: Iterable[SessionBatch], compute_keys: Callable[[Array], Array], min_session_count: int
) -> SkipCounts:
    """Select the frequent keys in a first pass over `batches`, and sum their plays in a second."""
    keys, session_counts = _count_frequent_keys(
        _deduplicate_within_sessions(compute_keys(batch.track_keys))
        for batch in batches
        if batch.track_keys is not None
    )
    keys = keys[session_counts >= min_session_count]
    counts = SkipCounts(keys, np.zeros((len(keys) + 1, FOLD_COUNT, 3), np.float32))
    for batch in batches:
        if batch.track_keys is None:
            continue
        rows = counts.find_rows(compute_keys(batch.track_keys))
        indices = (rows * FOLD_COUNT + batch.session_indices[:, None] % FOLD_COUNT).ravel() * 3
        skips = batch.codes["skip_2"].astype(np.float32)
        terms = (np.ones_like(skips), skips, _compute_skip_residuals(skips))
        for offset, values in enumerate(terms):
            np.add.at(counts.sums.ravel(), indices + offset, values[:, : rows.shape[1]].ravel())
    counts.sums[-1] = 0
    return counts


def _compute_skip_residuals(skips: Array) -> Array:
    """Subtract the mean of the previous action and the session's leave-one-out skip rate."""
    leave_one_out_rates = (skips.sum(axis=1, keepdims=True) - skips) / (skips.shape[1] - 1)
    previous_skips = np.hstack([leave_one_out_rates[:, :1], skips[:, :-1]])
    return skips - (leave_one_out_rates + previous_skips) / 2


def _deduplicate_within_sessions(keys: Array) -> Array:
    sorted_keys = np.sort(keys, axis=1)
    # `NO_TRACK_KEY` is the lowest key, so it is dropped with the duplicates.
    return sorted_keys[np.diff(sorted_keys, prepend=np.uint64(NO_TRACK_KEY)) != 0]


def _count_frequent_keys(chunks: Iterable[Array]) -> tuple[Array, Array]:
    """Return the distinct keys and their counts, by lossy counting.

    Above `MAX_KEY_COUNT`, the rarest keys are evicted, so a count is a lower bound.
    """
    keys, counts = np.empty(0, np.uint64), np.empty(0, np.int64)
    pending_chunks: list[Array] = []
    for chunk in chunks:
        pending_chunks.append(chunk)
        if sum(map(len, pending_chunks)) > MAX_KEY_COUNT:
            keys, counts = _merge_key_counts(keys, counts, pending_chunks)
            pending_chunks = []
    return _merge_key_counts(keys, counts, pending_chunks)


def _merge_key_counts(keys: Array, counts: Array, chunks: list[Array]) -> tuple[Array, Array]:
    """Add the keys of `chunks` to the sorted `keys` and their `counts`."""
    new_keys, new_counts = np.unique(np.concatenate([keys[:0], *chunks]), return_counts=True)
    keys, counts = np.concatenate([keys, new_keys]), np.concatenate([counts, new_counts])
    order = keys.argsort(kind="stable")  # Linear time, since both halves are sorted
    keys = keys[order]
    starts = np.flatnonzero(np.diff(keys, prepend=np.uint64(NO_TRACK_KEY)))
    keys, counts = keys[starts], np.add.reduceat(counts[order], starts)
    if len(keys) <= MAX_KEY_COUNT:
        return keys, counts
    # Ties at the threshold are evicted too. Most keys occur once, so the next merge is far smaller.
    threshold = np.partition(counts, -MAX_KEY_COUNT - 1)[-MAX_KEY_COUNT - 1]
    return keys[counts > threshold], counts[counts > threshold]


def _compute_skip_levels(observation: Observation) -> Array:
    history = observation.history
    flags = [sign * history[name] for name, sign in _SKIP_LEVEL_SIGNS.items() if name in history]
    return np.sum(flags, axis=0)


def _compute_lags_and_means(name: str, values: Array, lag_count: int) -> dict[str, Array]:
    """Return the last `lag_count` values, two exponential moving averages and the mean."""
    features = {
        f"{name}_lag_{lag}": _get_lagged_value(values, lag) for lag in range(1, lag_count + 1)
    }
    for decay in (0.5, 0.8):
        weights = decay ** np.arange(values.shape[1], dtype=np.float32)[::-1]
        features[f"{name}_decay_{decay}"] = average_rows(values * weights) / weights.mean()
    return features | {f"{name}_mean": average_rows(values)}


def _get_lagged_value(values: Array, lag: int) -> Array:
    return values[:, [-lag]] if lag <= values.shape[1] else np.array(np.nan)


def _compute_last_run_length(values: Array) -> Array:
    return (values == values[:, -1:])[:, ::-1].cumprod(axis=1).sum(axis=1, keepdims=True)


def _shift_feature(
    name: str, values: Array, observation: Observation, offsets: tuple[int, ...]
) -> dict[str, Array]:
    """Return `values` at each offset (-2 to 2) from each target, or NaN outside the session."""
    padded = np.full((len(values), observation.session_length + 4), np.nan, np.float32)
    padded[:, 2 : 2 + values.shape[1]] = values
    start, stop = observation.history_length + 2, observation.session_length + 2
    return {f"{name}{offset:+}": padded[:, start + offset : stop + offset] for offset in offsets}
