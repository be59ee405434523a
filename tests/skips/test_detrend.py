import numpy as np
import pytest

from msaf_skip.skips.detrend import detrend, is_featureless, surge_scores, trend

TIMES = np.arange(2400) / 10
DECAY = 1 + 50 / (1 + TIMES) ** 1.2


def make_gaussian(centre, width):
    return np.exp(-0.5 * ((TIMES - centre) / width) ** 2)


def test_trend_has_no_lag_and_cutoff_of_paper():
    assert trend(make_gaussian(100, 10)).argmax() == pytest.approx(1000, abs=1)
    slow, fast = (trend(np.sin(2 * np.pi * hertz * TIMES))[500:-500] for hertz in (0.05, 0.3))
    assert slow.max() > 0.95 and fast.max() < 0.03


def test_detrend_keeps_surge_and_is_rectified():
    residual = detrend(1000 - 2 * TIMES + 100 * make_gaussian(60, 0.5))
    assert residual.argmax() == 600 and residual.max() > 50
    assert residual.min() == 0 and residual[1000:2000].max() < 0.01


def test_surge_scores_large_stream_count_has_no_effect():
    shape = DECAY * (1 + 0.5 * make_gaussian(90, 1.5))
    assert surge_scores(1e5 * shape) == pytest.approx(surge_scores(1e7 * shape), abs=0.01)
    assert 100 + surge_scores(1e5 * shape)[100:].argmax() == pytest.approx(900, abs=1)


@pytest.mark.parametrize("rate", [10, 1e3, 1e5])
def test_is_featureless_true_for_noise_and_false_for_surges(rate):
    rng = np.random.default_rng(0)
    surges = sum(make_gaussian(centre, 1.5) for centre in range(20, 230, 20))
    assert is_featureless(rng.poisson(rate / 100, len(TIMES)))
    assert is_featureless(rng.poisson(rate * DECAY))
    assert not is_featureless(rng.poisson(rate * DECAY * (1 + 0.6 * surges)))
