"""Detection of the transitions between pieces of music: pauses, fades and hard cuts.

A logistic model on local features proposes candidates, with high recall. A second one scores each
candidate from the whole pieces on its two sides, and the least likely candidate is removed until
all that remain are likely (backward elimination). The rule is the same at any duration.
"""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np

from msaf_skip.audio.frames import get_centered_windows
from msaf_skip.audio.silence import compute_frame_levels
from msaf_skip.audio.spectra import PowerSpectrograms
from msaf_skip.audio.transition_features import (
    MAX_LAG_STEPS,
    STEP_FRAMES,
    STEP_RATE,
    TransitionFeatures,
    compare_pieces,
    compute_novelty,
    compute_squared_distances,
    compute_transition_features,
)
from msaf_skip.util.types import Array

# The log odds of a transition in an album. `benchmarks/fit_transitions.py` prints these weights.
LOCAL_WEIGHTS = {
    "bias": 4.27,
    "pause": 4.64,
    "low_energy": -1.75,
    "low_energy_separation": 0.37,
    "level_dip": 0.82,
    "spectral_novelty": 1.42,
    "pitch_novelty": 4.58,
    "separation": 1.29,
    "relative_separation": 2.81,
    "repetition_turn": 1.16,
    "tempo_similarity": -3.44,
    "pulse_clarity": 0.86,
    "rhythm_distance": 1.25,
}
PIECE_WEIGHTS = {
    "bias": 3.39,
    "local_log_odds": 0.48,
    "low_energy_separation": 1.41,
    "pitch_distance": 3.65,
    "timbre_distance": -4.47,
    "timbre_distance_decile": 5.22,
    "length": 1.17,
    "piece_tempo_similarity": -2.56,
    "min_pulse_clarity": 0.18,
}
_MIN_PROPOSAL_LOG_ODDS = -6.0
# Within an album, a missed transition does more harm than a false one, so the threshold is low.
# Most files are one song, though. A file is split only if the margins over that threshold add up to
# a minimum, counting only tempo changes: a dance track's breakdown has all other features.
_MIN_LOG_ODDS, _MIN_TOTAL_MARGIN = -1.0, 3.0
_SAME_TEMPO_SIMILARITY = 0.5  # Most tracks reach this between their halves; few pairs of tracks do
_MIN_PIECE_STEPS = round(30 * STEP_RATE)

_REFINEMENT_RADIUS_STEPS = round(10 * STEP_RATE)
# Novelty peaks where an intro ends or a last chord starts, but two songs meet where it is quiet.
_QUIET_WEIGHTS = {"pause": 12.0, "level_dip": 1.5}
_PAUSE_DB, _FADE_RANGE_DB = -40, 25
_REFINEMENT_RADIUS_FRAMES, _CUT_NOVELTY_FRAMES = 2 * STEP_FRAMES, 4
_CUT_NOVELTY_WEIGHT = 2.0


def find_transitions(powers: PowerSpectrograms, active_frames: Array) -> list[int]:
    """Return the mel frames at which a new piece starts, given the indices of the active frames."""
    if len(active_frames) <= (2 * _MIN_PIECE_STEPS + 1) * STEP_FRAMES:
        return []
    features = compute_transition_features(powers, active_frames)
    levels = compute_frame_levels(powers.mel)
    return [
        _refine_frame(powers.mel, levels, active_frames, step * STEP_FRAMES)
        for step in _refine_steps(features, _select_piece_edges(features))
    ]


def detect_candidate_steps(features: TransitionFeatures) -> Array:
    """Return a mask of the local maxima of novelty that are not too near an end."""
    local = features.local
    novelty = local["spectral_novelty"] + 0.2 * local["level_dip"] + 3 * local["pause"]
    is_candidate = novelty == get_centered_windows(novelty, 1).max(axis=1)
    is_candidate[:_MIN_PIECE_STEPS] = is_candidate[-_MIN_PIECE_STEPS:] = False
    return is_candidate


def propose_transitions(features: TransitionFeatures) -> list[int]:
    """Return the steps that the local model proposes, after non-maximum suppression."""
    log_odds = _compute_candidate_log_odds(features)
    steps = []
    while log_odds[step := int(log_odds.argmax())] > _MIN_PROPOSAL_LOG_ODDS:
        steps.append(step)
        log_odds[step - _MIN_PIECE_STEPS : step + _MIN_PIECE_STEPS] = -np.inf
    return sorted(steps)


def compute_piece_features(
    features: TransitionFeatures, start: int, transition: int, end: int
) -> dict[str, float]:
    """Return the inputs of `PIECE_WEIGHTS` for a transition between steps `start` and `end`."""
    local = {name: values[transition] for name, values in features.local.items()}
    return {
        **local,
        **compare_pieces(features, start, transition, end),
        "local_log_odds": _compute_log_odds(LOCAL_WEIGHTS, local),
    }


def _compute_log_odds(weights: dict[str, float], inputs: Mapping[str, Any]) -> Any:
    return sum(weight * (1 if name == "bias" else inputs[name]) for name, weight in weights.items())


def _compute_candidate_log_odds(features: TransitionFeatures) -> Array:
    log_odds = _compute_log_odds(LOCAL_WEIGHTS, features.local)
    return np.where(detect_candidate_steps(features), log_odds, -np.inf)


def _select_piece_edges(features: TransitionFeatures) -> list[int]:
    """Return step 0, the proposed transitions that survive elimination, and the step count."""

    @cache
    def score_transition(start: int, transition: int, end: int) -> tuple[float, bool]:
        """Return the margin over `_MIN_LOG_ODDS`, and whether the tempo changes."""
        inputs = compute_piece_features(features, start, transition, end)
        margin = _compute_log_odds(PIECE_WEIGHTS, inputs) - _MIN_LOG_ODDS
        return margin, inputs["piece_tempo_similarity"] < _SAME_TEMPO_SIMILARITY

    edges = [0, *propose_transitions(features), features.step_count]
    while scores := list(map(score_transition, edges, edges[1:], edges[2:], strict=False)):
        margins = [margin for margin, _ in scores]
        if min(margins) > 0:
            break
        del edges[1 + int(np.argmin(margins))]
    total_margin = sum(margin for margin, is_tempo_change in scores if is_tempo_change)
    return edges if total_margin >= _MIN_TOTAL_MARGIN else [0, features.step_count]


def _refine_steps(features: TransitionFeatures, edges: list[int]) -> Iterator[int]:
    """Move each transition to the change point. A nearby section boundary may be sharper."""
    radius = _REFINEMENT_RADIUS_STEPS
    prior = _compute_candidate_log_odds(features) + _compute_log_odds(
        _QUIET_WEIGHTS, features.local
    )
    rows = np.hstack((features.timbre, features.pitch_salience))
    for start, transition, end in zip(edges, edges[1:], edges[2:], strict=False):
        first, last = max(start, transition - MAX_LAG_STEPS), min(end, transition + MAX_LAG_STEPS)
        scores = _score_change_points(rows[first:last], transition - first, radius)
        scores += prior[transition - radius :][: len(scores)]
        yield transition - radius + int(scores.argmax())


def _score_change_points(rows: Array, center: int, radius: int) -> Array:
    """Score each row within `radius` of `center` by how much the rows before it match the past.

    The score is the cumulative log ratio of nearest-neighbor distances to the two pieces.
    """
    before, uncertain, after = np.split(rows, [center - radius, center + radius])
    past_distances, future_distances = (
        compute_squared_distances(uncertain, side).min(axis=1) for side in (before, after)
    )
    log_ratios = np.log(future_distances / past_distances)
    return np.cumsum(log_ratios) - log_ratios


def _refine_frame(mel: Array, levels: Array, active_frames: Array, index: int) -> int:
    """Return the frame of a transition near ``active_frames[index]``.

    It is the quietest frame if the level dips, and otherwise the change point of the spectrum.
    """
    frames = np.arange(
        active_frames[index - STEP_FRAMES], active_frames[index + STEP_FRAMES - 1] + 1
    )
    if np.ptp(levels[frames]) > _FADE_RANGE_DB and levels[frames].min() < _PAUSE_DB:
        return int(frames[levels[frames].argmin()])
    center = (_MIN_PIECE_STEPS - _REFINEMENT_RADIUS_STEPS) * STEP_FRAMES
    context = active_frames[index - center : index + center]
    log_mel = np.log(mel[context] + 1e-5 * mel[context].mean())
    uncertain = slice(center - _REFINEMENT_RADIUS_FRAMES, center + _REFINEMENT_RADIUS_FRAMES)
    scores = _score_change_points(log_mel, center, _REFINEMENT_RADIUS_FRAMES)
    scores += _CUT_NOVELTY_WEIGHT * compute_novelty(log_mel, _CUT_NOVELTY_FRAMES)[uncertain]
    return int(context[uncertain][scores.argmax()])
