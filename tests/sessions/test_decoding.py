from itertools import product

import numpy as np
import pytest

from msaf_skip import sessions
from msaf_skip.sessions.decoding import decode_skips


def test_average_accuracy_matches_challenge_examples():
    scores = sessions.average_accuracy(np.ones((5, 5)), 1 - np.eye(5))
    assert scores == pytest.approx([0.543, 0.643, 0.710, 0.760, 0.800], abs=5e-4)


def test_decode_skips_known_distribution_maximizes_expected_aa():
    # A Markov chain: P(skip) is 0.62 at first, then 0.8 after a skip and 0.1 otherwise.
    outcomes = np.array(list(product([0, 1], repeat=5)))
    joint = np.where(outcomes[:, 0], 0.62, 0.38)
    for index in range(1, 5):
        conditional = np.where(outcomes[:, index - 1], 0.8, 0.1)
        joint = joint * np.where(outcomes[:, index], conditional, 1 - conditional)
    marginals = joint @ outcomes
    expected = sessions.average_accuracy(outcomes[:, None], outcomes) @ joint
    decoded = decode_skips(marginals[None], 0.7 ** np.arange(1, 10))[0]
    assert decoded.tolist() == outcomes[expected.argmax()].tolist()
    assert decoded.tolist() != (marginals > 0.5).tolist()


def test_decode_skips_confident_probabilities_past_ten_plays_are_thresholded():
    expected = np.random.default_rng(0).random((3, 25)) > 0.5
    assert (decode_skips(np.where(expected, 0.97, 0.03), np.full(9, 0.1)) == expected).all()
