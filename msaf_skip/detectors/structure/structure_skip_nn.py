"""`structure-skip-nn`: the odds of a boundary from audio, times the evidence of listeners' skips.

The evidence is a likelihood ratio from a small network whose input includes the skip count, so it
tends to 1 for a song with few streams. Audio determines the exact time.
"""

from dataclasses import replace

import numpy as np
from scipy.special import expit, softmax

from msaf_skip.audio.spectra import CHROMA_RATE
from msaf_skip.detectors.options import DetectorOptions
from msaf_skip.detectors.peaks import EDGE_SECONDS, pick_peaks
from msaf_skip.detectors.skipprofile_nn import MIN_SECONDS, trim_padding
from msaf_skip.detectors.song import Song
from msaf_skip.detectors.structure.frame_features import EXTENDED, STRUCTURAL
from msaf_skip.detectors.structure.inference import NetworkOutputs, run_inference
from msaf_skip.detectors.structure.structure_nn import decode_sections
from msaf_skip.detectors.weights import Weights
from msaf_skip.segmentation import Curve, Segmentation
from msaf_skip.skips.detrend import surge_scores
from msaf_skip.skips.histogram import BIN_RATE
from msaf_skip.util.types import Array

NETWORK = "msaf_skip.networks.structure:FusionModel"
STRIDE = 3
"""Bins of the profile for each output of the `listeners` stage."""

# Real listeners may respond earlier or later than those in training, or not at all.
_EXTRA_DELAYS = np.arange(-3, 5.01, 0.25)
_DELAY_PRIOR = softmax(-np.abs(_EXTRA_DELAYS) / 0.8)
_NO_RESPONSE_PRIOR = 0.2
# Skips also surge after phrase boundaries, which explains a likelihood ratio of up to this.
_MAX_PHRASE_RATIO = 3.0


def detect(song: Song, options: DetectorOptions, weights: Weights) -> Segmentation:
    return decode_sections(run_network(song, options, weights), options)


def run_network(song: Song, options: DetectorOptions, weights: Weights) -> NetworkOutputs:
    """Return the outputs of `structure-nn`, with the skips fused into the structural logits."""
    outputs = run_inference(song.spectra, weights, options.device)
    return fuse_skips(outputs, song.profile.skips, weights, options.device)


def fuse_skips(
    outputs: NetworkOutputs, skips: Array, weights: Weights, device: str
) -> NetworkOutputs:
    """Return a copy of the audio network's `outputs`, updated with the evidence of `skips`."""
    features = compute_skip_features(skips)
    if not (features.any() and outputs.spectra.is_nonstationary):
        return outputs
    (log_ratios,) = weights.run("listeners", device, features[None])
    logits = outputs.logits.copy()
    logits[:, STRUCTURAL] = _fuse_logits(logits, log_ratios[0])
    return replace(outputs, logits=logits)


def compute_skip_features(skips: Array) -> Array:
    """Return the surge scores and the log of the mean count, (2, bins), or zeros if too short."""
    skips = trim_padding(skips)
    if len(skips) < MIN_SECONDS * BIN_RATE:
        return np.zeros((2, 1), np.float32)
    mean_count = np.clip(skips[len(skips) // 4 :].mean(), 0.01, 1000)
    log_count = np.full(len(skips), np.log(mean_count) / 4)
    return np.stack((surge_scores(skips), log_count)).astype(np.float32)


def _fuse_logits(logits: Array, log_ratios: Array) -> Array:
    """Return the structural logits, given audio's logits and the skips' log likelihood ratios."""
    section, phrase = expit(logits[:, [STRUCTURAL, EXTENDED]].T)
    ratio = _marginalize_delay(Curve(section, CHROMA_RATE), log_ratios)
    phrase_given_no_section = ((phrase - section) / (1 - section + 1e-6)).clip(0, 1)
    null_ratio = 1 + phrase_given_no_section * (ratio.clip(1, _MAX_PHRASE_RATIO) - 1)
    return logits[:, STRUCTURAL] + np.log(ratio / null_ratio)


def _marginalize_delay(audio: Curve, log_ratios: Array) -> Array:
    """Return the likelihood ratio, averaged over the delay's posterior given audio's peaks."""
    times, ratio_times = audio.times, np.arange(len(log_ratios)) * STRIDE / BIN_RATE
    ratios = np.exp(
        [np.interp(times + delay, ratio_times, log_ratios, 0, 0) for delay in _EXTRA_DELAYS]
    )
    peaks = pick_peaks(audio, times[-1], 3, EDGE_SECONDS)
    log_likelihoods = np.log1p(audio.values[peaks] * (ratios[:, peaks] - 1)).sum(axis=1)
    prior = np.append((1 - _NO_RESPONSE_PRIOR) * _DELAY_PRIOR, _NO_RESPONSE_PRIOR)
    posterior = softmax(np.append(log_likelihoods, 0) + np.log(prior))
    return posterior[:-1] @ ratios + posterior[-1]
