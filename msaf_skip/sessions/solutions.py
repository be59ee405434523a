"""The paper's twelve rules ("solutions") for combining its ten position models (section 4.2).

As in the paper, i is a target's position and j is a model's, both counted from 1.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from msaf_skip.util.types import Array

POSITION_MODEL_COUNT = 10
BEST_SOLUTION = 9
EXPONENTIAL_BASE = 2.0

type WeightFunction = Callable[[Array, Array], Array]


@dataclass(frozen=True)
class PositionScores:
    """The inputs of a solution, and the operations that the solutions are built from.

    Attributes
    ----------
    probabilities : array, shape (sessions, targets, 10)
        The paper's M_j(t_i).
    last_action : array, shape (sessions, 1)
        The paper's S(t_0).
    """

    probabilities: Array
    last_action: Array
    exponential_base: float = EXPONENTIAL_BASE

    @property
    def target_count(self) -> int:
        return self.probabilities.shape[1]

    @property
    def positions(self) -> Array:
        """Each target's i as a column vector, clipped to 10."""
        return np.arange(1, self.target_count + 1).clip(max=POSITION_MODEL_COUNT)[:, None]

    @property
    def smoothed_last_action(self) -> Array:
        return 0.4 + 0.2 * self.last_action

    def average_models(
        self, compute_weights: WeightFunction, last_action_weight: float = 0
    ) -> Array:
        """Average the models, weighted by `compute_weights(i, j)`, and the last action."""
        weights = compute_weights(self.positions, np.arange(1, POSITION_MODEL_COUNT + 1))
        weights = weights * np.ones((self.target_count, 1))
        model_sum = np.einsum("sij,ij->si", self.probabilities, weights)
        total = model_sum + last_action_weight * self.last_action
        return total / (weights.sum(axis=1) + last_action_weight)

    def compute_linear_weights(self, i: Array, j: Array) -> Array:
        n = self.target_count
        return (j <= n) * (2 * n - 1 - 2 * abs(i - j))

    def compute_exponential_weights(self, i: Array, j: Array) -> Array:
        n = self.target_count
        return (j <= n) * (2 * n - 1) * float(self.exponential_base) ** -abs(i - j)

    def blend_halves(
        self, early_weights: tuple[float, ...], late_weights: tuple[float, ...]
    ) -> Array:
        """Return a weighted sum of S(t_0), Q (the mean of models 1 to 5) and W (models 6 to 10).

        `early_weights` apply to the first five targets, and `late_weights` to the rest.
        """
        s_weight, q_weight, w_weight = np.where(self.positions <= 5, early_weights, late_weights).T
        q, w = self.average_models(lambda _, j: j <= 5), self.average_models(lambda _, j: j > 5)
        return s_weight * self.last_action + q_weight * q + w_weight * w

    def smooth_exponentially(self, weight: float) -> Array:
        """Blend the mean of the first `target_count` models with the previous target's score."""
        scores = self.average_models(lambda _, j: j <= self.target_count)
        previous = self.last_action[:, 0]
        for target in range(self.target_count):
            previous = scores[:, target] = (1 - weight) * scores[:, target] + weight * previous
        return scores


SOLUTIONS: dict[int, Callable[[PositionScores], Array]] = {
    1: lambda s: s.average_models(np.equal),
    2: lambda s: 0.5 * s.average_models(np.equal) + 0.5 * s.last_action,
    3: lambda s: 0.5 * s.average_models(np.equal) + 0.5 * s.smoothed_last_action,
    4: lambda s: 0.5 * s.average_models(np.greater_equal) + 0.5 * s.last_action,
    5: lambda s: 0.5 * s.average_models(np.greater_equal) + 0.5 * s.smoothed_last_action,
    6: lambda s: s.blend_halves((0.4, 0.4, 0.2), (0.2, 0.5, 0.3)),
    7: lambda s: s.blend_halves((0.4, 0.4, 0.2), (0.4, 0.3, 0.3)),
    8: lambda s: s.smooth_exponentially(0.5),
    9: lambda s: s.average_models(s.compute_linear_weights, 2 * s.target_count),
    10: lambda s: 0.8 * s.average_models(s.compute_linear_weights) + 0.2 * s.last_action,
    11: lambda s: s.smooth_exponentially(0.4),
    12: lambda s: s.average_models(s.compute_exponential_weights, 2 * s.target_count),
}
"""Each returns scores of shape (sessions, targets). A score above 0.5 predicts a skip."""
