"""Selection of the excerpt that best represents a song."""

import math
from collections import Counter
from numbers import Real

import numpy as np

from msaf_skip.annotations.intervals import UNANNOTATED
from msaf_skip.errors import MsafSkipError
from msaf_skip.segmentation import Segmentation, map_label_to_function
from msaf_skip.skips.histogram import BIN_RATE, SkipProfile, count_bins
from msaf_skip.skips.profile import read_profile
from msaf_skip.util.files import PathLike
from msaf_skip.util.types import Array

# A listener needs about this long to recognize a chorus, so a shorter one scores less.
_MIN_CHORUS_SECONDS = 10
# A chorus that follows a chorus may be its second half, so it needs a higher confidence.
_CONSECUTIVE_CHORUS_WEIGHT = 0.8
# A bar of 4/4 at 50 bpm. An earlier downbeat is from before a pause.
_MAX_BAR_SECONDS = 4.8
# A downbeat this soon after a boundary coincides with it, up to timing error.
_DOWNBEAT_TOLERANCE_SECONDS = 0.05
# Additive smoothing of each excerpt's skip rate, so that a few listeners cannot decide.
_PSEUDOCOUNT = 10


def select_preview(
    result: Segmentation, seconds: float, skip_profile: PathLike | SkipProfile | None
) -> tuple[float, float]:
    validate_preview_seconds(seconds)
    if seconds >= result.duration:
        return 0.0, result.duration
    functions = np.array([map_label_to_function(label) or label for label in result.labels])
    is_music = functions != "silence"
    music_end = max(result.times[1:][is_music], default=result.duration)
    max_start = max(music_end - seconds, 0)
    starts = np.array(
        [_snap_to_downbeat(result, time, max_start, seconds) for time in result.times[:-1]]
    )

    scores = _score_sections(result, functions)
    scores *= _compute_coverage(result, scores > 0, min(seconds, _MIN_CHORUS_SECONDS))
    scores[1:][(functions[1:] == "chorus") & (functions[:-1] == "chorus")] *= (
        _CONSECUTIVE_CHORUS_WEIGHT
    )
    # A section near the end would come late in its preview.
    scores *= np.clip((music_end - result.times[:-1]) / seconds, 0, 1)
    if skip_profile is not None:
        # Four times the skip rate costs as much as half the confidence.
        scores /= np.sqrt(_compute_skip_rates(skip_profile, starts, seconds, result.duration))
    # A tie goes to the start nearest the middle, away from a sparse opening and a fade-out.
    best_starts = starts[np.isclose(scores, scores.max())]
    start = float(best_starts[np.abs(best_starts + seconds / 2 - music_end / 2).argmin()])
    return start, start + seconds


def validate_preview_seconds(seconds: object) -> None:
    if not (isinstance(seconds, Real) and 0 < float(seconds) < math.inf):
        raise MsafSkipError(
            f"a preview's duration must be a positive number of seconds, got {seconds!r}"
        )


def _score_sections(result: Segmentation, functions: Array) -> Array:
    """Score the choruses or, with none, every section of music. Other sections score 0."""
    groups = result.letters or functions.tolist()
    is_chorus = functions == "chorus"
    if is_chorus.any() and result.label_confidences is not None:
        return is_chorus * np.maximum(result.label_confidences, 0.01, dtype=float)
    if is_chorus.any():
        # A chorus that sounds like other choruses is less likely a mistake.
        chorus_counts = Counter(
            group for group, is_candidate in zip(groups, is_chorus, strict=True) if is_candidate
        )
        return is_chorus * np.array([chorus_counts[group] for group in groups], float)
    # A group's fraction of the duration is under 1, so it only breaks ties between counts.
    repetition_scores: dict[str, float] = dict.fromkeys(groups, 0.0)
    for group, length in zip(groups, np.diff(result.times), strict=True):
        repetition_scores[group] += 1 + length / result.duration
    is_music = ~np.isin(functions, ("silence", "speech", UNANNOTATED))
    if not is_music.any():
        is_music = functions == "speech"
    return is_music * np.array([*map(repetition_scores.get, groups)])


def _compute_coverage(result: Segmentation, is_candidate: Array, seconds: float) -> Array:
    """Return the fraction of the `seconds` after each section's start that candidates cover."""
    covered_seconds = np.cumsum([0, *np.diff(result.times) * is_candidate])
    return (
        np.interp(result.times[:-1] + seconds, result.times, covered_seconds) - covered_seconds[:-1]
    ) / seconds


def _snap_to_downbeat(result: Segmentation, time: float, max_start: float, seconds: float) -> float:
    min_start = min(time, max_start) - min(_MAX_BAR_SECONDS, seconds / 2)
    downbeats, last = result.downbeats, min(time + _DOWNBEAT_TOLERANCE_SECONDS, max_start)
    candidates = downbeats[(downbeats >= max(min_start, 0)) & (downbeats <= last)]
    return float(candidates[-1] if len(candidates) else min(time, max_start))


def _compute_skip_rates(
    source: PathLike | SkipProfile, starts: Array, seconds: float, duration: float
) -> Array:
    """Return the fraction of the listeners at each start who skip within `seconds`."""
    if isinstance(source, SkipProfile):
        profile = source.fitted_to(duration, "skip_profile")
    else:
        profile = read_profile(source).fitted_to(duration, str(source))
    cumulative_skips = np.cumsum([0, *profile.skips])
    first = (starts * BIN_RATE).astype(int)
    last = np.minimum(first + count_bins(seconds), len(profile.skips))
    # Where plays were not counted, about half of all are skipped (Montecchio et al. 2020).
    listeners = (
        2 * cumulative_skips[-1] - cumulative_skips
        if profile.listeners is None
        else profile.listeners
    )
    return (cumulative_skips[last] - cumulative_skips[first] + _PSEUDOCOUNT) / (
        listeners[first] + _PSEUDOCOUNT
    )
