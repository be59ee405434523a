"""Weights of earlier releases give the outputs that those stored in `network_outputs.json`."""

import json

import numpy as np
import pytest
from fixed_weights import FILES, SHAPES, write_fixed_weights

import msaf_skip

EXPECTED = json.loads((FILES / "network_outputs.json").read_text())


@pytest.mark.parametrize("algorithm", SHAPES)
def test_segment_format_1_weights_gives_stored_output(algorithm, song_file, tmp_path):
    weights = write_fixed_weights(algorithm, tmp_path / "fixed.safetensors")
    result = msaf_skip.segment(song_file, algorithm=algorithm, weights=weights, n_segments=4)
    expected = EXPECTED[algorithm]
    assert result.curve.values[::10] == pytest.approx(expected["curve"], abs=2e-4)
    # Where there are beats, each boundary has moved to the nearest downbeat.
    inner = np.array(expected["times"][1:-1])
    if len(result.beats):
        nearest = result.downbeats[np.abs(inner[:, None] - result.downbeats).argmin(axis=1)]
        inner = np.where(np.abs(nearest - inner) <= 1.5, nearest, inner)
    assert result.times[1:-1] == pytest.approx(inner, abs=1e-3)
    assert result.labels == expected["labels"]
    assert result.provenance["licence"] == "CC0"


def test_segment_format_2_weights_gives_stored_output(shared_dataset):
    directory, algorithm = FILES / "0.2.0", "skipprofile-nn"
    result = msaf_skip.segment(
        skip_profile=shared_dataset / "skip_profiles" / "one.csv",
        algorithm=algorithm,
        weights=directory / f"{algorithm}.safetensors",
        n_segments=4,
    )
    expected = json.loads((directory / "network_outputs.json").read_text())[algorithm]
    assert result.curve.values[::10] == pytest.approx(expected["curve"], abs=2e-4)
    assert result.times == pytest.approx(expected["times"], abs=1e-3)
