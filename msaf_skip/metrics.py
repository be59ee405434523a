"""The scores of one estimate against one reference, computed with mir_eval.

Conventions:

- A section's end and the next start that differ only by rounding are one boundary. MSAF's columns
  are the exception: they use the reference's intervals as written.
- For the label scores, the estimate is trimmed or padded to the reference's duration, as in
  `mir_eval.segment.evaluate`.
- Inner F is the hit-rate F-measure with beta 0.58 (Nieto et al. 2014), without the reference and
  estimated boundaries that lie within 2 s of either end of the track.
"""

import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import compress
from typing import NamedTuple

import mir_eval
import numpy as np

from msaf_skip.annotations.beat_files import AnnotatedBeats
from msaf_skip.annotations.intervals import UNANNOTATED
from msaf_skip.annotations.jams_files import read_reference_annotators
from msaf_skip.segmentation import BETA, Segmentation, make_default_labels, map_label_to_function
from msaf_skip.util.files import PathLike
from msaf_skip.util.types import Array

EDGE_SECONDS = 2.0
WINDOWS = (0.5, 3.0)

_FRAME_SECONDS = 0.1  # mir_eval's default
# mir_eval's memory is quadratic in the frame count, so long tracks get longer frames.
_MAX_FRAME_COUNT = 18_000
_MAX_L_MEASURE_FRAME_COUNT = 6_000
_INFORMATION_GAIN_BINS = 251  # MSAF's value
# Many data sets and systems have no pre-chorus label, and should not be penalized for that.
_MERGED_FUNCTIONS = {"pre-chorus": "verse"}


@dataclass(frozen=True, eq=False)
class Reference:
    """One annotator's levels, each level's intervals as written, and the annotated beats.

    A track that has only beats has no levels.
    """

    levels: Mapping[str, Segmentation]
    intervals: Mapping[str, Array]
    beats: AnnotatedBeats | None = None

    @classmethod
    def read(cls, path: PathLike, annotator: int = 0) -> Reference:
        parsed = read_reference_annotators(path, [annotator])[annotator]
        return cls(parsed.levels, parsed.intervals)

    @property
    def duration(self) -> float:
        """The end of the last section or, without sections, the time of the last beat."""
        if self.beats and not self.levels:
            return float(get_beat_times(self.beats)[-1])
        return self.levels["structural"].duration


class _LabeledIntervals(NamedTuple):
    intervals: Array
    labels: list[str]


def get_beat_times(annotation: AnnotatedBeats) -> Array:
    """Return the beats or, if only downbeats are annotated, the downbeats."""
    times = annotation.downbeats if annotation.beats is None else annotation.beats
    assert times is not None
    return times


def get_output_types(estimate: Segmentation) -> set[str]:
    """Return which of boundaries, groups, functions, levels, beats and downbeats an estimate has.

    A beat tracker's output is one section, `UNANNOTATED` or unlabelled, and has no boundaries.
    """
    has_only_beats = estimate.labels == make_default_labels(1) and len(estimate.beats) > 0
    has_sections = not has_only_beats and estimate.labels != [UNANNOTATED]
    labels = _select_annotated(estimate).labels
    has_labels = has_sections and labels != make_default_labels(len(labels))
    is_present = {
        "boundaries": has_sections,
        "groups": bool(estimate.letters) or has_labels,
        "functions": bool(set(map(_get_function, estimate.labels)) - {None, "silence"}),
        "levels": estimate.extended is not None,
        "beats": len(estimate.beats) > len(estimate.downbeats),
        "downbeats": len(estimate.downbeats) > 0,
    }
    return set(compress(is_present, is_present.values()))


def score_estimate(
    reference: Reference, estimate: Segmentation, level: str, output_types: Collection[str]
) -> dict[str, float]:
    """Return every flat score at `level` that `reference` and `output_types` allow.

    `output_types` is the union of `get_output_types` over all of an algorithm's estimates, so an
    algorithm that finds no beat in one track scores 0 there. Label accuracy and the beat scores
    belong to the structural level.
    """
    scores: dict[str, float] = {}
    # mir_eval warns about empty or short input without naming the track, and still scores it.
    with warnings.catch_warnings(action="ignore"):
        if level in reference.levels and "boundaries" in output_types:
            scores |= _compute_section_scores(reference, estimate, level, output_types)
        if level == "structural" and reference.beats:
            scores |= _compute_beat_scores(reference.beats, estimate, output_types)
    return {name: float(value) for name, value in scores.items()}


def compute_inner_f(reference_times: Array, estimated_times: Array, window: float) -> float:
    """Return one track's inner F. Both arrays increase from 0 to the duration, in seconds.

    The duration is the estimate's, which comes from the audio. As in mir_eval, the score is 0 if
    either side has no boundary.
    """
    duration = float(estimated_times[-1])
    reference = _select_inner_times(reference_times, duration)
    estimate = _select_inner_times(estimated_times, duration)
    if not (len(reference) and len(estimate)):
        return 0.0
    hit_count = len(mir_eval.util.match_events(reference, estimate, window))
    precision, recall = hit_count / len(estimate), hit_count / len(reference)
    return float(mir_eval.util.f_measure(precision, recall, beta=BETA))


def compute_l_measure(reference: Reference, estimate: Segmentation) -> float:
    """Return the L-measure over all levels. It takes about 50 times as long as the flat scores."""
    end = max(intervals.max() for intervals in reference.intervals.values())
    arguments = [
        argument
        for levels in (reference.levels.values(), estimate.levels)
        for argument in zip(*(_adjust_groups(level, end) for level in levels), strict=True)
    ]
    frame_size = max(_FRAME_SECONDS, end / _MAX_L_MEASURE_FRAME_COUNT)
    with warnings.catch_warnings(action="ignore"):  # About levels whose boundaries do not nest
        return float(mir_eval.hierarchy.lmeasure(*arguments, frame_size=frame_size)[2])


def _compute_section_scores(
    reference: Reference, estimate: Segmentation, level: str, output_types: Collection[str]
) -> dict[str, float]:
    reference_level = reference.levels[level]
    if level == "extended":
        estimate = estimate.extended or estimate
    common_types = get_output_types(reference_level).intersection(output_types)
    estimated_intervals = _select_annotated(estimate).intervals
    scores = _compute_hit_rates(_select_annotated(reference_level).intervals, estimated_intervals)
    scores |= _compute_msaf_scores(reference.intervals[level], estimated_intervals)
    for window in WINDOWS:
        inner_f = compute_inner_f(reference_level.times, estimate.times, window)
        scores[f"inner_{window:g}F"] = inner_f
    if "groups" in common_types:
        end = reference.intervals[level].max()
        scores |= _compute_clustering_scores(reference_level, estimate, end)
    if level == "structural" and "functions" in common_types:
        scores["label_accuracy"] = _compute_label_accuracy(reference_level, estimate)
    return scores


def _compute_hit_rates(reference: Array, estimate: Array) -> dict[str, float]:
    return {
        name + suffix: mir_eval.segment.detection(reference, estimate, window, trim=trim)[2]
        for window, name in zip(WINDOWS, ("HR.5F", "HR3F"), strict=True)
        for trim, suffix in ((True, ""), (False, "_untrimmed"))
    }


def _compute_msaf_scores(reference: Array, estimate: Array) -> dict[str, float]:
    """Return the boundary columns of `msaf.eval.process`, without the slow import of MSAF."""
    scores: dict[str, float] = {}
    for trim, tag in ((False, ""), (True, "t")):
        for window in WINDOWS:
            precision, recall, f_measure = mir_eval.segment.detection(
                reference, estimate, window, trim=trim
            )
            scores |= {
                f"HitRate_{tag}{window:g}P": precision,
                f"HitRate_{tag}{window:g}R": recall,
                f"HitRate_{tag}{window:g}F": f_measure,
                f"HitRate_w{tag}{window:g}F": mir_eval.util.f_measure(precision, recall, BETA),
            }
        deviations = mir_eval.segment.deviation(reference, estimate, trim=trim)
        scores[f"Dev{tag}R2E"], scores[f"Dev{tag}E2R"] = deviations
    times = (np.append(intervals[:, 0], intervals[-1, 1]) for intervals in (reference, estimate))
    scores["D"] = mir_eval.beat.information_gain(*times, bins=_INFORMATION_GAIN_BINS)
    return scores


def _compute_clustering_scores(
    reference: Segmentation, estimate: Segmentation, end: float
) -> dict[str, float]:
    arguments = (*_adjust_groups(reference, end), *_adjust_groups(estimate, end))
    frame_size = max(_FRAME_SECONDS, end / _MAX_FRAME_COUNT)
    metrics = {
        "pairwise_F": mir_eval.segment.pairwise,
        "V_measure": mir_eval.segment.vmeasure,
        "NCE_F": mir_eval.segment.nce,
    }
    return {name: metric(*arguments, frame_size=frame_size)[2] for name, metric in metrics.items()}


def _compute_label_accuracy(reference: Segmentation, estimate: Segmentation) -> float:
    """Return the fraction of time with the correct function, where the reference has a function."""
    adjusted = mir_eval.util.adjust_intervals(
        estimate.intervals, list(estimate.labels), 0.0, reference.duration
    )
    intervals, reference_labels, estimated_labels = mir_eval.util.merge_labeled_intervals(
        reference.intervals, reference.labels, *adjusted
    )
    functions = list(map(_get_function, reference_labels))
    weights = np.diff(intervals).ravel() * [function is not None for function in functions]
    is_correct = [
        function == _get_function(label)
        for function, label in zip(functions, estimated_labels, strict=True)
    ]
    return np.average(is_correct, weights=weights)


def _compute_beat_scores(
    reference: AnnotatedBeats, estimate: Segmentation, output_types: Collection[str]
) -> dict[str, float]:
    return {
        name: mir_eval.beat.f_measure(
            mir_eval.beat.trim_beats(np.sort(getattr(reference, output_type))),
            mir_eval.beat.trim_beats(np.sort(getattr(estimate, output_type))),
        )
        for name, output_type in (("beat_F", "beats"), ("downbeat_F", "downbeats"))
        if output_type in output_types and getattr(reference, output_type) is not None
    }


@lru_cache(maxsize=4096)
def _get_function(label: str) -> str | None:
    function = map_label_to_function(label)
    return _MERGED_FUNCTIONS.get(function or "", function)


def _select_inner_times(times: Array, duration: float) -> Array:
    times = np.asarray(times, dtype=float)
    return times[(times > EDGE_SECONDS) & (times < duration - EDGE_SECONDS)]


def _select_annotated(level: Segmentation, labels: list[str] | None = None) -> _LabeledIntervals:
    """Return the sections without the gaps that the reader filled with `UNANNOTATED`."""
    mask = np.array(level.labels) != UNANNOTATED
    mask |= not mask.any()
    return _LabeledIntervals(level.intervals[mask], list(compress(labels or level.labels, mask)))


def _adjust_groups(level: Segmentation, end: float) -> _LabeledIntervals:
    """Return the letters, or else the labels, trimmed or padded to span 0 to `end`."""
    annotated = _select_annotated(level, level.letters)
    intervals, labels = mir_eval.util.adjust_intervals(*annotated, 0.0, end)
    mask = intervals[:, 1] > intervals[:, 0]  # A section that started at `end` is now empty
    return _LabeledIntervals(intervals[mask], list(compress(labels, mask)))
