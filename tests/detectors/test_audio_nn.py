import numpy as np
import pytest
import torch

from msaf_skip.audio.spectra import MEL_RATE, N_MELS
from msaf_skip.detectors.audio_nn import STRIDE, WINDOW
from msaf_skip.detectors.options import DetectorOptions
from msaf_skip.detectors.peaks import pick_as_paper
from msaf_skip.detectors.run import detect
from msaf_skip.detectors.song import Song
from msaf_skip.metrics import compute_inner_f
from msaf_skip.networks.paper import Cnn
from msaf_skip.segmentation import Curve

CNNS = ["audio-nn-salami", "audio-nn-skip-profiles", "audio-nn-finetune"]


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    return Cnn().eval().requires_grad_(False)


def make_curve(peaks, seconds=100):
    values = np.zeros(seconds * 10)
    for time, height in peaks.items():
        values[time * 10] = height
    return Curve(values, 10)


def test_window_matches_papers_32_seconds():
    assert (WINDOW, N_MELS) == (689, 64)
    assert pytest.approx(32, abs=0.01) == WINDOW / MEL_RATE


@pytest.mark.parametrize("n_windows", [1, 40, 1100])
def test_scan_mel_equals_sliding_window(network, n_windows):
    mel = torch.rand(WINDOW - 1 + n_windows, N_MELS)
    whole = network.scan_mel(mel)
    assert whole.shape == (n_windows, 2)
    starts = sorted({*range(0, n_windows, 13), *range(n_windows)[-12:]})
    one_by_one = network(torch.stack([mel[start : start + WINDOW] for start in starts]))[:, 0]
    assert n_windows == 1 or whole[starts].std(dim=0).max() > 1e-3
    torch.testing.assert_close(whole[starts], one_by_one, atol=1e-5, rtol=0)


def test_forward_returns_every_ninth_window(network):
    mel = torch.rand(WINDOW + 3 * STRIDE, N_MELS)
    torch.testing.assert_close(network(mel[None])[0], network.scan_mel(mel)[::STRIDE])


def test_pick_as_paper_applies_relative_threshold_and_gap():
    curve = make_curve({10: 0.9, 14: 0.85, 30: 0.8, 50: 0.6, 70: 0.31, 90: 0.29})
    assert pick_as_paper(curve, 100, DetectorOptions(), 0.1).times.tolist() == [
        0,
        10,
        30,
        50,
        70,
        100,
    ]


def test_pick_as_paper_ignores_peaks_below_floor():
    curve = make_curve({10: 0.02, 30: 0.01, 50: 0.01})
    assert pick_as_paper(curve, 100, DetectorOptions(), 0.1).times.tolist() == [0, 100]


@pytest.mark.parametrize(
    ("options", "inner"),
    [
        ({"n_segments": 2}, [30]),
        ({"n_segments": 1}, []),
        ({"n_segments": 50}, [10, 30, 50, 70]),
        ({"min_duration": 25}, [30, 70]),
        ({"sensitivity": 0}, [30]),
        ({"sensitivity": 1}, [10, 30, 50, 70]),
    ],
)
def test_pick_as_paper_follows_options(options, inner):
    curve = make_curve({10: 0.7, 30: 0.9, 50: 0.6, 70: 0.25})
    curve.values[700] = 0.65 if "min_duration" in options else 0.25
    assert pick_as_paper(curve, 100, DetectorOptions(**options), 0.1).times[1:-1].tolist() == inner


@pytest.mark.parametrize("algorithm", CNNS)
def test_shipped_cnn_beats_baseline(algorithm, songs):
    gains = []
    for _, spectra, levels in songs:
        estimate, baseline = (
            detect(Song.from_spectra(spectra), name, DetectorOptions())
            for name in (algorithm, "baseline")
        )
        reference = levels["structural"].times
        gains.append(
            compute_inner_f(reference, estimate.times, 1)
            - compute_inner_f(reference, baseline.times, 1)
        )
    assert np.mean(gains) > 0.25
    assert "Not the authors' weights" in estimate.provenance["trained_on"]
