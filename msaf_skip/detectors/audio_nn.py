"""The paper's CNN, behind `audio-nn-salami`, `audio-nn-skip-profiles` and `audio-nn-finetune`."""

import numpy as np
from scipy.special import expit

from msaf_skip.audio.spectra import MEL_RATE, N_MELS
from msaf_skip.detectors.options import DetectorOptions
from msaf_skip.detectors.peaks import pick_as_paper
from msaf_skip.detectors.song import Song
from msaf_skip.detectors.weights import Weights
from msaf_skip.segmentation import Curve, Segmentation
from msaf_skip.util.types import Array

WINDOW = 689
STRIDE = 9
"""Frames between the outputs of the network as the paper has it: its two poolings of 3."""

NETWORK = "msaf_skip.networks.paper:Cnn"

_CHUNK_WINDOWS = 8192  # Bounds the memory that a long recording takes
_MIN_THRESHOLD = 0.15


def pad_with_noise(mel: Array) -> Array:
    """Add half a window of quiet noise at each end, so that window k is centered on frame k."""
    noise = np.random.default_rng(0).uniform(0.05, 0.15, (WINDOW // 2, N_MELS)).astype(mel.dtype)
    return np.concatenate((noise, mel, noise))


def run_network(song: Song, options: DetectorOptions, weights: Weights) -> tuple[Curve, float]:
    """Return the boundary probability of every frame, and the duration."""
    spectra = song.spectra
    assert spectra.mel is not None
    mel = pad_with_noise(spectra.mel)
    chunks = (
        mel[start : start + _CHUNK_WINDOWS + WINDOW - 1]
        for start in range(0, len(spectra.mel), _CHUNK_WINDOWS)
    )
    logits = np.concatenate([weights.run("scan_mel", options.device, chunk)[0] for chunk in chunks])
    probabilities = expit(logits[:, 1] - logits[:, 0]) * spectra.is_nonstationary
    return Curve(probabilities, MEL_RATE), spectra.duration


def decode_sections(outputs: tuple[Curve, float], options: DetectorOptions) -> Segmentation:
    return pick_as_paper(*outputs, options, _MIN_THRESHOLD)


def detect(song: Song, options: DetectorOptions, weights: Weights) -> Segmentation:
    return decode_sections(run_network(song, options, weights), options)
