"""The paper's ten position models, and its grid search for their hyperparameters (section 3)."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from scipy.stats import rankdata

from msaf_skip.errors import MsafSkipError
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
from msaf_skip.sessions.solutions import (
    BEST_SOLUTION,
    EXPONENTIAL_BASE,
    POSITION_MODEL_COUNT,
    SOLUTIONS,
    PositionScores,
)
from msaf_skip.sessions.track_features import (
    CONTEXT_COLUMNS,
    RATIO_COLUMNS,
    TrackTable,
    compute_paper_features,
    format_feature_note,
)
from msaf_skip.util.types import Array

PUBLISHED_PARAMETERS = {"eta": 0.3, "max_depth": 15, "subsample": 1.0, "colsample_bytree": 1.0}
PARAMETER_GRID: dict[str, tuple[float, ...]] = {
    "eta": (0.1, 0.2, 0.3),
    "max_depth": (6, 10, 15),
    "subsample": (0.8, 0.9, 1.0),
    "colsample_bytree": (0.8, 1.0),
}
# The grid search samples one fold of 20, and validates on one fold of 5 in that sample.
_SAMPLE_FOLD_COUNT = 20
_VALIDATION_FOLD_COUNT = 5


@dataclass(frozen=True)
class Paper:  # The field names are a stored format
    """Settings of the method of Ferraro, Bogdanov and Serra (2019).

    Parameters
    ----------
    solution : int
        The rule that combines the position models, from 1 to 12.
    grid_search : bool
        Search the paper's grid of XGBoost hyperparameters on 5% of the sessions.
    exponential_base : float
        The base of Solution 12's weights, which the paper does not state.
    rounds : int
        The number of trees in each position model.

    Examples
    --------
    >>> train("log.csv", paper=Paper(solution=9))  # doctest: +SKIP
    """

    solution: int = BEST_SOLUTION
    grid_search: bool = False
    exponential_base: float = EXPONENTIAL_BASE
    rounds: int = 200

    def __post_init__(self) -> None:
        if self.solution not in SOLUTIONS:
            raise MsafSkipError(f"solution={self.solution!r} must be from 1 to {len(SOLUTIONS)}")
        if not 1 <= self.exponential_base < np.inf:
            raise MsafSkipError(
                f"exponential_base={self.exponential_base} must be finite and at least 1"
            )
        if self.rounds < 1:
            raise MsafSkipError(f"rounds={self.rounds} must be at least 1")


@dataclass(frozen=True, eq=False)
class PaperModel:
    """A booster for each position in the training log. The last also serves later positions."""

    inputs: InputSchema
    boosters: list[Booster]
    method: Paper
    notes: Sequence[str] = ()

    def compute_position_scores(
        self, observation: Observation, track_table: TrackTable | None
    ) -> PositionScores:
        """Run every position model on every target."""
        shape = observation.target_shape
        matrix = stack_features(compute_paper_features(observation, track_table), shape)
        base_margins = np.zeros(len(matrix), np.float32)
        outputs = [
            predict_probabilities(booster, matrix, base_margins) for booster in self.boosters
        ]
        outputs += outputs[-1:] * (POSITION_MODEL_COUNT - len(outputs))
        probabilities = np.stack(outputs, axis=1, dtype=float).reshape(*shape, POSITION_MODEL_COUNT)
        last_action = observation.history["skip_2"][:, -1:].astype(float)
        return PositionScores(probabilities, last_action, self.method.exponential_base)

    def predict(
        self, observation: Observation, track_table: TrackTable | None
    ) -> tuple[Array, Array]:
        """Return the solution's scores, which are not calibrated, and the predicted skips."""
        position_scores = self.compute_position_scores(observation, track_table)
        scores = SOLUTIONS[self.method.solution](position_scores)
        return scores, scores > 0.5

    def to_state(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """Return the settings and tensors to store."""
        return asdict(self.method), {
            f"trees.{index}": serialize_booster(booster)
            for index, booster in enumerate(self.boosters)
        }

    @classmethod
    def from_state(
        cls, schema: InputSchema, settings: dict[str, Any], tensors: dict[str, Array]
    ) -> PaperModel:
        boosters = [deserialize_booster(tensors[f"trees.{index}"]) for index in range(len(tensors))]
        return cls(schema, boosters, Paper(**settings))


def fit_paper_model(
    batches: Iterable[SessionBatch],
    schema: InputSchema,
    track_table: TrackTable | None,
    trainer: BoosterTrainer,
    method: Paper,
) -> PaperModel:
    features = compute_paper_features(next(iter(batches)).observation, track_table)
    notes = [format_feature_note(list(features))]
    parameters = PUBLISHED_PARAMETERS
    if method.grid_search:
        parameters, auc = _search_grid(batches, track_table, trainer, method.rounds)
        description = ", ".join(f"{name} {value}" for name, value in parameters.items())
        notes.append(f"The grid search chose {description}, at an AUC of {auc:.3f}.")
    columns = [name for name in schema.columns if name in (*CONTEXT_COLUMNS, *RATIO_COLUMNS)]
    required_schema = replace(schema, columns=columns, track_ids=track_table is not None)
    boosters = _fit_position_models(batches, track_table, trainer, parameters, method.rounds)
    return PaperModel(required_schema, boosters, method, notes)


def _search_grid(
    batches: Iterable[SessionBatch],
    track_table: TrackTable | None,
    trainer: BoosterTrainer,
    round_count: int,
) -> tuple[dict[str, float], float]:
    """Return the hyperparameters with the best validation AUC on a 5% sample, and that AUC."""
    sample = list(FoldSubset(batches, _SAMPLE_FOLD_COUNT, reindex=True))
    training = list(FoldSubset(sample, _VALIDATION_FOLD_COUNT, complement=True))
    validation = FoldSubset(sample, _VALIDATION_FOLD_COUNT)
    validation_matrices = [
        (index, matrix)
        for index in range(POSITION_MODEL_COUNT)
        for matrix in _generate_position_examples(validation, track_table, index)
    ]
    is_skip = np.concatenate([matrix.labels for _, matrix in validation_matrices]) == 1
    if not training or is_skip.all() or not is_skip.any():
        raise MsafSkipError("the log is too small for grid_search=True, which samples 5% of it")

    def compute_auc(parameters: dict[str, float]) -> float:
        """The Mann-Whitney U statistic, divided by the number of pairs."""
        boosters = _fit_position_models(training, track_table, trainer, parameters, round_count)
        scores = [
            predict_probabilities(boosters[min(index, len(boosters) - 1)], features, base_margins)
            for index, (features, _, base_margins) in validation_matrices
        ]
        mean_rank = rankdata(np.concatenate(scores))[is_skip].mean()
        return (mean_rank - (is_skip.sum() + 1) / 2) / (~is_skip).sum()

    candidates = [
        dict(zip(PARAMETER_GRID, values, strict=True))
        for values in product(*PARAMETER_GRID.values())
    ]
    results = [(parameters, compute_auc(parameters)) for parameters in candidates]
    return max(results, key=lambda result: result[1])


def _fit_position_models(
    batches: Iterable[SessionBatch],
    track_table: TrackTable | None,
    trainer: BoosterTrainer,
    parameters: dict[str, float],
    round_count: int,
) -> list[Booster]:
    max_target_count = max(batch.session_length - batch.history_length for batch in batches)
    generate = partial(_generate_position_examples, batches, track_table)
    return [
        trainer.train_booster(partial(generate, index), parameters, round_count)
        for index in range(min(POSITION_MODEL_COUNT, max_target_count))
    ]


def _generate_position_examples(
    batches: Iterable[SessionBatch], track_table: TrackTable | None, model_index: int
) -> Iterator[TrainingMatrix]:
    """Yield the examples of one position model. The tenth also gets all later targets."""
    is_last_model = model_index == POSITION_MODEL_COUNT - 1
    targets = slice(model_index, None if is_last_model else model_index + 1)
    for batch in batches:
        labels = batch.labels[:, targets]
        if labels.size:
            observation = batch.observation.select_targets(targets)
            matrix = stack_features(compute_paper_features(observation, track_table), labels.shape)
            yield TrainingMatrix(matrix, labels.ravel(), np.zeros(labels.size, np.float32))
