"""The default model: one gradient-boosted classifier for all positions, decoded for expected AA."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

from msaf_skip.sessions.batches import (
    FoldSubset,
    InputSchema,
    Observation,
    SessionBatch,
    stack_features,
)
from msaf_skip.sessions.boosting import (
    Booster,
    BoosterTrainer,
    TrainingMatrix,
    deserialize_booster,
    predict_probabilities,
    serialize_booster,
)
from msaf_skip.sessions.decoding import decode_skips, estimate_residual_correlations
from msaf_skip.sessions.features import (
    FOLD_COUNT,
    SkipCounts,
    SkipStatistics,
    compute_action_features,
    compute_base_margins,
    compute_rate_features,
    compute_repeat_features,
    compute_skip_statistics,
)
from msaf_skip.sessions.track_features import (
    GROUP_MEAN_FEATURES,
    TrackTable,
    compute_track_features,
)
from msaf_skip.util.parallel import map_in_threads
from msaf_skip.util.types import Array

_UNUSED_COLUMNS = ("day", "month")  # They would overfit the weeks of the training log
_MIN_EARLY_STOPPING_SESSIONS = 50
_LARGE_LOG_SESSIONS = 50_000
# Early stopping on 80 sessions varies by a factor of three with the fold, and too few rounds leave
# the probabilities underconfident. So a small log is validated on several folds.
_MIN_VALIDATION_SESSIONS = 400
_PILOT_LEARNING_RATE = 0.25
_MAX_PILOT_ROUNDS = 300
_LEARNING_RATE_DIVISOR = 3
# Augmentation of a small log, with more examples of the first targets, which weigh most in AA.
# It maps each shift of the history length to the number of targets that become examples.
_TARGET_COUNTS_BY_SHIFT = {-3: 5, -2: 3, -1: 2, 1: 2, 2: 3, 3: 5}
# The stored prefixes of the track counts and the transition counts.
_TENSOR_PREFIXES = ("tracks", "steps")


@dataclass(frozen=True, eq=False)
class DefaultModel:
    """A booster, the skip statistics that its features use, and its residuals' autocorrelation."""

    inputs: InputSchema
    booster: Booster
    rates: SkipStatistics | None
    correlations: Array
    notes: Sequence[str] = ()

    def predict(
        self, observation: Observation, track_table: TrackTable | None
    ) -> tuple[Array, Array]:
        """Return the skip probability and the predicted skip of each target."""
        probabilities = _predict_targets(self.booster, observation, self.rates, track_table)
        return probabilities, decode_skips(probabilities, self.correlations)

    def to_state(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """Return the settings and tensors to store."""
        tensors = {"trees": serialize_booster(self.booster), "correlations": self.correlations}
        if self.rates:
            all_counts = (self.rates.tracks, self.rates.transitions)
            for prefix, counts in zip(_TENSOR_PREFIXES, all_counts, strict=True):
                tensors |= {f"{prefix}.keys": counts.keys, f"{prefix}.sums": counts.sums}
        return {}, tensors

    @classmethod
    def from_state(
        cls, schema: InputSchema, _settings: dict[str, Any], tensors: dict[str, Array]
    ) -> DefaultModel:
        all_counts = (
            SkipCounts(tensors[f"{prefix}.keys"], tensors[f"{prefix}.sums"])
            for prefix in _TENSOR_PREFIXES
        )
        statistics = SkipStatistics(*all_counts) if schema.track_ids else None
        booster = deserialize_booster(tensors["trees"])
        return cls(schema, booster, statistics, tensors["correlations"])


def compute_default_features(
    observation: Observation,
    statistics: SkipStatistics | None,
    track_table: TrackTable | None,
    session_indices: Array | None = None,
) -> dict[str, Array]:
    """Return all features. Sessions that `statistics` includes must pass `session_indices`."""
    features = compute_action_features(observation)
    for name, values in compute_track_features(observation, track_table).items():
        if name not in GROUP_MEAN_FEATURES:
            features[name] = values
    if statistics:
        features |= compute_repeat_features(observation)
        features |= compute_rate_features(observation, statistics, session_indices)
    return features


def fit_default_model(
    batches: Iterable[SessionBatch],
    schema: InputSchema,
    track_table: TrackTable | None,
    trainer: BoosterTrainer,
) -> DefaultModel:
    """Choose the number of trees by early stopping in pilot runs, then train on all sessions."""
    session_count = sum(len(batch.session_indices) for batch in batches)
    is_large_log = session_count >= _LARGE_LOG_SESSIONS
    statistics = None
    if schema.track_ids:
        statistics = compute_skip_statistics(batches, trainer.thread_count)
    generate = partial(
        generate_examples,
        statistics=statistics,
        track_table=track_table,
        augment=not is_large_log,
        thread_count=trainer.thread_count,
    )
    parameters = {
        "max_depth": 4 + 2 * schema.track_ids + 2 * is_large_log,
        "min_child_weight": 50,
        "reg_lambda": 50,
        "colsample_bytree": 0.4,
        "max_bin": 64,
    }
    pilot_count = 0
    if session_count >= _MIN_EARLY_STOPPING_SESSIONS:
        required_folds = math.ceil(_MIN_VALIDATION_SESSIONS * FOLD_COUNT / session_count)
        pilot_count = min(FOLD_COUNT, required_folds)
    pilots = [
        trainer.train_booster(
            partial(generate, FoldSubset(batches, FOLD_COUNT, fold, complement=True)),
            parameters | {"eta": _PILOT_LEARNING_RATE},
            _MAX_PILOT_ROUNDS,
            partial(generate, FoldSubset(batches, FOLD_COUNT, fold)),
        )
        for fold in range(pilot_count)
    ]
    pilot_rounds = fmean(pilot.num_boosted_rounds() for pilot in pilots) if pilots else 5
    correlations = estimate_residual_correlations(
        (
            batch.labels,
            _predict_targets(
                pilot, batch.observation, statistics, track_table, batch.session_indices
            ),
        )
        for fold, pilot in enumerate(pilots)
        for batch in FoldSubset(batches, FOLD_COUNT, fold)
    )
    booster = trainer.train_booster(
        partial(generate, batches),
        parameters | {"eta": _PILOT_LEARNING_RATE / _LEARNING_RATE_DIVISOR},
        # A lower learning rate needs more trees, and 25% more examples support more.
        round(pilot_rounds * _LEARNING_RATE_DIVISOR * 1.25),
    )
    columns = [name for name in schema.columns if name not in _UNUSED_COLUMNS]
    if statistics:
        statistics = SkipStatistics(
            statistics.tracks.merge_folds(), statistics.transitions.merge_folds()
        )
    return DefaultModel(replace(schema, columns=columns), booster, statistics, correlations)


def generate_examples(
    batches: Iterable[SessionBatch],
    statistics: SkipStatistics | None,
    track_table: TrackTable | None,
    augment: bool = False,
    thread_count: int = 0,
) -> Iterator[TrainingMatrix]:
    """Yield the examples of each batch. `augment` adds those of other history lengths."""

    def build_matrix(task: tuple[SessionBatch, int]) -> TrainingMatrix:
        batch, target_count = task
        observation, labels = batch.observation, batch.labels[:, :target_count]
        features = compute_default_features(
            observation, statistics, track_table, batch.session_indices
        )
        base_margins = compute_base_margins(observation)[:, :target_count]
        return TrainingMatrix(
            stack_features(features, labels.shape), labels.ravel(), base_margins.ravel()
        )

    augmentations = _TARGET_COUNTS_BY_SHIFT if augment else {}
    tasks = (
        (replace(batch, history_length=batch.history_length + shift), target_count)
        for batch in batches
        for shift, target_count in ({0: batch.session_length} | augmentations).items()
        if 0 < batch.history_length + shift < batch.session_length
    )
    return map_in_threads(build_matrix, tasks, thread_count)


def _predict_targets(
    booster: Booster,
    observation: Observation,
    statistics: SkipStatistics | None,
    track_table: TrackTable | None,
    session_indices: Array | None = None,
) -> Array:
    features = compute_default_features(observation, statistics, track_table, session_indices)
    matrix = stack_features(features, observation.target_shape)
    base_margins = compute_base_margins(observation).ravel()
    return predict_probabilities(booster, matrix, base_margins).reshape(observation.target_shape)
