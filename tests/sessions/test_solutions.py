import numpy as np
import pytest

from msaf_skip.sessions.solutions import SOLUTIONS, PositionScores

# Three targets after a skip, where model j outputs j / 10 for every track. Q is 0.3 and W is 0.8.
EXPECTED_SCORES = {
    1: [0.1, 0.2, 0.3],
    2: [0.55, 0.6, 0.65],
    3: [0.35, 0.4, 0.45],
    4: [0.55, 0.575, 0.6],
    5: [0.35, 0.375, 0.4],
    6: [0.68] * 3,
    7: [0.68] * 3,
    8: [0.6, 0.4, 0.3],
    9: [(1.4 + 6) / 15, (2.2 + 6) / 17, (2.2 + 6) / 15],
    10: [0.8 * 1.4 / 9 + 0.2, 0.8 * 2.2 / 11 + 0.2, 0.8 * 2.2 / 9 + 0.2],
    11: [0.52, 0.328, 0.2512],
    12: [(1.375 + 6) / 14.75, (2 + 6) / 16, (2.125 + 6) / 14.75],
}


def make_position_scores(target_count, last_action):
    probabilities = np.tile(np.arange(1, 11) / 10, (1, target_count, 1))
    return PositionScores(probabilities, np.array([[last_action]]))


@pytest.mark.parametrize("number", range(1, 13))
def test_solution_three_targets_returns_expected_scores(number):
    assert SOLUTIONS[number](make_position_scores(3, 1.0))[0] == pytest.approx(
        EXPECTED_SCORES[number]
    )


def test_solutions_past_fifth_and_tenth_target_return_expected_scores():
    scores = {
        number: solution(make_position_scores(12, 0.0))[0] for number, solution in SOLUTIONS.items()
    }
    assert scores[6][4:6] == pytest.approx([0.28, 0.39])
    assert scores[7][4:6] == pytest.approx([0.28, 0.33])
    assert scores[3][0] == pytest.approx(0.25)
    assert scores[1][9:] == pytest.approx([1, 1, 1])
    weights = 23 - 2 * np.arange(9, -1, -1)
    assert scores[9][9:] == pytest.approx([weights @ np.arange(1, 11) / 10 / (140 + 24)] * 3)
