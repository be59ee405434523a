from itertools import product

import numpy as np
import pytest

from msaf_skip.detectors.structure.beat_grid import decode_viterbi, select_runs, track_half_beats


@pytest.mark.parametrize("seed", range(5))
def test_decode_viterbi_matches_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    log_likelihoods, costs = rng.normal(size=(6, 3)), rng.uniform(0, 2, (2, 3, 3))
    indices = rng.integers(2, size=6)

    def score_path(path):
        return log_likelihoods[range(6), path].sum() - costs[indices[1:], path[1:], path[:-1]].sum()

    expected = max(product(range(3), repeat=6), key=score_path)
    assert tuple(decode_viterbi(log_likelihoods, costs, indices)) == expected


@pytest.mark.parametrize("seed", range(5))
def test_select_runs_matches_two_state_viterbi(seed):
    gains = np.random.default_rng(seed).normal(size=200)
    expected = decode_viterbi(np.column_stack((0 * gains, gains)), 2 * (1 - np.eye(2)))
    np.testing.assert_array_equal(select_runs(gains, 2), expected)


@pytest.mark.parametrize("bpm", [None, 30, 300])
@pytest.mark.parametrize("frame_count", [4, 40, 400, 4000])
def test_track_half_beats_random_activation_returns_increasing_frames(frame_count, bpm):
    activation = np.random.default_rng(frame_count).random(frame_count) ** 8
    frames, region_ids = track_half_beats(activation, bpm)
    assert len(frames) == len(region_ids) >= 2
    assert (np.diff(frames) > 0).all()
