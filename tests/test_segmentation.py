import numpy as np
import pytest

from msaf_skip import MsafSkipError, Segmentation


def make_mix(*bpms, beat_count=200):
    """Return a result with one section of `beat_count` beats for each tempo."""
    beats = np.cumsum([0, *np.repeat(60 / np.array(bpms), beat_count)])
    return Segmentation.from_boundaries(beats[beat_count:-1:beat_count], beats[-1], beats=beats)


def test_init_converts_lists_to_arrays():
    result = Segmentation([0, 5, 10], ("a", "b"), confidences=[1], beats=[1, 2])
    assert result.labels == ["a", "b"]
    assert result.to_dict()["sections"][1]["confidence"] == 1
    assert (result.downbeats.tolist(), result.beat_positions.tolist()) == ([], [0, 0])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"times": [0, 30, 10]}, "times must be in increasing order, got 10 after 30"),
        ({"times": [0, np.nan, 10]}, "times must be finite"),
        ({"times": [[0, 5], [5, 10]]}, "times must be one-dimensional"),
        ({"times": [0, "five", 10]}, "times must be a sequence of numbers"),
        ({"times": [0], "labels": []}, "times must hold a start and an end"),
        ({"labels": ["a"]}, "labels must have length 2, got 1"),
        ({"letters": list("ABC")}, "letters must have length 2, got 3"),
        ({"confidences": [1, 1]}, "confidences must have length 1, got 2"),
        ({"beats": [1, 2], "beat_positions": [1]}, "beat_positions must have length 2, got 1"),
        ({"beats": [2, 1]}, "beats must be in increasing order"),
    ],
)
def test_init_invalid_field_raises(fields, message):
    with pytest.raises(MsafSkipError, match=message):
        Segmentation(**{"times": [0, 5, 10], "labels": ["a", "b"]} | fields)


@pytest.mark.parametrize("bpms", [(130, 124, 140, 200), (124, 126), (124, 125, 126, 127)])
def test_bpm_of_mix_is_played_in_it(bpms):
    mix = make_mix(*bpms)
    assert min(abs(mix.bpm - bpm) for bpm in bpms) <= 0.03
    assert mix.section_bpms == list(bpms)


def test_bpm_of_quantized_beats_is_exact():
    beats = np.round(np.arange(400) * 60 / 128, 2)
    assert Segmentation([0, 200], ["a"], beats=beats).bpm == pytest.approx(128, abs=0.02)


def test_section_bpms_section_without_beats_is_none():
    beats = [*np.arange(21) / 2, *(30 + np.arange(20) * 0.6)]
    result = Segmentation.from_boundaries([10, 30], 42, beats=beats)
    assert result.section_bpms == [120, None, 100]


@pytest.mark.parametrize(
    ("positions", "expected"),
    [([], None), ([0, 0], None), ([4, 1, 2, 3, 1, 2, 3, 1, 2], 3), ([1, 2, 3, 4, 5], 5)],
)
def test_beats_per_bar_is_most_common_bar_length(positions, expected):
    beats = np.arange(len(positions))
    result = Segmentation([0, 9], ["a"], beats=beats, beat_positions=positions)
    assert result.beats_per_bar == expected
