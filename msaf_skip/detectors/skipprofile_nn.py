"""`skipprofile-nn`: the paper's feed-forward network on 30 s of a skip profile.

The network gives the probability of a boundary within 1 s of each bin. The peaks of that curve are
ranked by the probability of a boundary within 3 s, and kept while they raise the expected F.
"""

import numpy as np
from scipy.ndimage import gaussian_filter1d, uniform_filter1d
from scipy.special import expit

from msaf_skip.detectors.options import DetectorOptions
from msaf_skip.detectors.peaks import (
    PAPER_GAP_SECONDS,
    find_best_threshold,
    pick_as_paper,
    rank_peaks,
    threshold_peaks,
)
from msaf_skip.detectors.song import Song
from msaf_skip.detectors.weights import Weights
from msaf_skip.errors import MsafSkipError
from msaf_skip.segmentation import Curve, Segmentation
from msaf_skip.skips.detrend import is_featureless, is_overdispersed, surge_scores
from msaf_skip.skips.histogram import BIN_RATE, MIN_SKIPS, SkipProfile
from msaf_skip.util.types import Array

NETWORK = "msaf_skip.networks.paper:FeedForward"
WINDOW_BINS = 300
TARGET_BINS = 21
"""The bins within 1 s of a boundary, all of which are positives in training."""
MIN_SECONDS = 10.0

_SMOOTHING_BINS = 8
_HIT_WINDOW_BINS = 61
_MIN_CONFIDENCE = 0.25
_MAX_CONFIDENCE = 0.99
_FIRST_CALIBRATED_FORMAT = 3
_UNCALIBRATED_PEAK_FLOOR = 0.45


def detect(song: Song, options: DetectorOptions, weights: Weights) -> Segmentation:
    require_enough_skips(song.profile, song.name)
    curve = _compute_curve(weights, song.profile, options.device)
    if not is_calibrated(weights):
        return pick_as_paper(curve, song.duration, options, _UNCALIBRATED_PEAK_FLOOR)
    confidence = _compute_hit_probability(curve)
    peaks = rank_peaks(curve, song.duration, options, PAPER_GAP_SECONDS)
    peaks = peaks[np.argsort(-confidence.values[peaks], kind="stable")]
    threshold = find_best_threshold(confidence.values[peaks], _MIN_CONFIDENCE)
    frames = np.sort(threshold_peaks(confidence, peaks, threshold, options))
    return Segmentation.from_boundaries(
        frames / BIN_RATE, song.duration, confidences=confidence.values[frames], curve=curve
    )


def is_calibrated(weights: Weights) -> bool:
    """Return whether the network takes shrunk scores and gives calibrated probabilities.

    Weights of formats 1 and 2 do neither, and keep the peak picking that they were made for.
    """
    return weights.format_version >= _FIRST_CALIBRATED_FORMAT


def require_enough_skips(profile: SkipProfile, name: str) -> None:
    """Reject a profile that is mostly noise. An empty or very short one gives one section."""
    count = profile.skips.sum()
    if 0 < count < MIN_SKIPS and profile.duration >= MIN_SECONDS:
        raise MsafSkipError(
            f"{name}: too few skips to find boundaries: the profile has {count:g}, "
            f"and needs at least {MIN_SKIPS}"
        )


def trim_padding(skips: Array) -> Array:
    """Return the counts up to the last skip, since the step down to padding is not a boundary."""
    return np.trim_zeros(np.asarray(skips, float), "b")


def build_network_input(profile: SkipProfile, calibrated: bool = True) -> Array:
    """Return the surge scores, padded so that window k is ``[k : k + WINDOW_BINS]``.

    A very short or featureless profile gives one window of zeros.
    """
    skips = trim_padding(profile.skips)
    if len(skips) < MIN_SECONDS * BIN_RATE or (
        is_featureless(skips) and not (calibrated and is_overdispersed(skips))
    ):
        return np.zeros(WINDOW_BINS, np.float32)
    scores = surge_scores(skips, shrink=calibrated)
    return np.pad(scores, (WINDOW_BINS // 2, WINDOW_BINS // 2 - 1)).astype(np.float32)


def _compute_curve(weights: Weights, profile: SkipProfile, device: str) -> Curve:
    """Return the probability of a boundary within 1 s of the start of each bin."""
    values = np.zeros(len(profile.skips), np.float32)
    signal = build_network_input(profile, is_calibrated(weights))
    if signal.any():
        (logits,) = weights.run("scan_profile", device, signal)
        # The output around a boundary is a plateau. Smoothing moves the peak to its centre.
        values[: len(logits)] = gaussian_filter1d(expit(logits), _SMOOTHING_BINS)
    return Curve(values, BIN_RATE)


def _compute_hit_probability(curve: Curve) -> Curve:
    """Integrate the boundary density over 3 s to either side of each bin."""
    density = curve.values.astype(float) / TARGET_BINS
    expected_count = _HIT_WINDOW_BINS * uniform_filter1d(density, _HIT_WINDOW_BINS, mode="constant")
    return Curve(expected_count.clip(0, _MAX_CONFIDENCE), curve.rate)
