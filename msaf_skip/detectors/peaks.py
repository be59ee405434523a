"""Peak picking: from a boundary likelihood curve to boundary times."""

import numpy as np

from msaf_skip.detectors.options import DetectorOptions
from msaf_skip.segmentation import BETA, Curve, Segmentation
from msaf_skip.util.types import Array

PAPER_GAP_SECONDS = 6.0
EDGE_SECONDS = 1.0


def pick_peaks(curve: Curve, duration: float, gap: float, edge: float) -> Array:
    """Return the frames of the local maxima, highest first, after non-maximum suppression.

    No peak is within `gap` seconds of a higher one, or within `edge` seconds of either end.
    """
    values = curve.values
    is_peak = (values[1:-1] > values[:-2]) & (values[1:-1] >= values[2:])
    frames = np.flatnonzero(is_peak) + 1
    frames = frames[(frames >= edge * curve.rate) & (frames <= (duration - edge) * curve.rate)]
    radius = max(int(np.ceil(gap * curve.rate)) - 1, 0)
    is_available = np.ones(len(values), bool)
    kept = []
    for frame in frames[np.argsort(-values[frames], kind="stable")].tolist():
        if is_available[frame]:
            kept.append(frame)
            is_available[max(frame - radius, 0) : frame + radius + 1] = False
    return np.array(kept, int)


def rank_peaks(curve: Curve, duration: float, options: DetectorOptions, gap: float) -> Array:
    """Return `pick_peaks` at the caller's `min_duration`, or else at the detector's `gap`."""
    if options.min_duration is None:
        return pick_peaks(curve, duration, gap, EDGE_SECONDS)
    return pick_peaks(
        curve, duration, options.min_duration, max(options.min_duration, EDGE_SECONDS)
    )


def threshold_peaks(
    curve: Curve, ranked: Array, threshold: float, options: DetectorOptions
) -> Array:
    """Keep `n_segments` - 1 peaks, or those over a threshold whose odds the sensitivity shifts."""
    if options.n_segments:
        return ranked[: options.n_segments - 1]
    odds = threshold / (1 - threshold) * 100 ** (0.5 - options.sensitivity)
    return ranked[curve.values[ranked] >= odds / (1 + odds)]


def find_best_threshold(probabilities: Array, floor: float) -> float:
    """Return the threshold, at least `floor`, that maximizes the expected F-measure.

    `probabilities` are in decreasing order. The threshold is lower if all of them are low.
    """
    peak_counts = np.arange(1, len(probabilities) + 1)
    thresholds = np.cumsum(probabilities) / (BETA**2 * probabilities.sum() + peak_counts)
    return float(np.max(thresholds, initial=floor))


def pick_as_paper(
    curve: Curve, duration: float, options: DetectorOptions, floor: float
) -> Segmentation:
    """Keep the peaks that reach half of the third-highest one.

    That rule alone finds boundaries even in silence, so a peak must also reach `floor`.
    """
    ranked = rank_peaks(curve, duration, options, PAPER_GAP_SECONDS)
    third_highest = float(curve.values[ranked[:3]].min()) if len(ranked) else 0.0
    frames = np.sort(threshold_peaks(curve, ranked, max(third_highest / 2, floor), options))
    return Segmentation.from_boundaries(
        frames / curve.rate, duration, confidences=curve.values[frames].astype(float), curve=curve
    )
