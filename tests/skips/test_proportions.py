import numpy as np
import pytest
from scipy.stats import binomtest

from msaf_skip.skips.proportions import compute_exact_proportion, compute_stratified_difference


def test_compute_exact_proportion_equals_scipy():
    actual = compute_exact_proportion(np.array([0, 7, 30]), np.full(3, 30), comparison_count=5)
    expected = [binomtest(count, 30).proportion_ci(0.99) for count in (0, 7, 30)]
    assert np.transpose([actual.low, actual.high]) == pytest.approx(np.array(expected))


@pytest.mark.parametrize("max_trials", [4, 3000])
def test_compute_stratified_difference_has_nominal_coverage(max_trials):
    rng = np.random.default_rng(0)
    trials = rng.integers(1, max_trials, (2, 100))
    probabilities = rng.uniform(0.1, 0.7, 100) + np.array([[0.1], [0]])
    estimates = [
        compute_stratified_difference(rng.binomial(trials, probabilities), trials, 1)
        for _ in range(1000)
    ]
    assert 0.93 < np.mean([low < 0.1 < high for _, low, high in estimates]) < 0.97
