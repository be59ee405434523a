"""Beats, downbeats and metre, decoded from the networks' activations.

`beat_grid` gives a grid of half beats. A bar-pointer hidden Markov model then labels each as an
off-beat or as a position in a bar of 2 to 7 beats, and passages with no periodic pulse are removed.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.special import expit

from msaf_skip.audio.spectra import CHROMA_RATE, FINE_RATE, Spectra
from msaf_skip.detectors.options import DetectorOptions
from msaf_skip.detectors.structure.beat_grid import (
    MAX_BPM,
    HalfBeatGrid,
    decode_viterbi,
    select_runs,
    track_half_beats,
)
from msaf_skip.detectors.structure.frame_features import DOWNBEAT, RHYTHM_RATE, STRUCTURAL
from msaf_skip.detectors.structure.inference import NetworkOutputs, detect_audible_frames
from msaf_skip.util.types import Array

# Evidence is in log odds. These weigh its sources against the rhythm stage's downbeat output.
_ENSEMBLE_WEIGHT = 2.0  # The ensemble follows the chords, so a stressed off-beat misleads it less
_BOUNDARY_WEIGHT = 12.0
_BEAT_WEIGHT = 0.5
_ACCENT_WEIGHT, _KICK_WEIGHT = 5.0, 3.0
_FIRST_BEAT_BONUS = 5.0
_PROBABILITY_FLOOR = 0.02

# Accents count only in unaccompanied percussion, and only if the networks find no downbeat.
# Each pair of tuples is a ramp for `np.interp`. A decay of 1 is 50 dB.
_PERCUSSION_BY_DECAY = ((0.2, 0.35), (0, 1))
_PERCUSSION_BY_CONFIDENCE = ((0.6, 0.85), (1, 0))
_CHORD_WEIGHT_BY_DECAY = ((0.5, 0.7), (7, 0))
_MIN_METRONOME_DECAY = 0.7
_MIN_KICK_FRACTION = 0.2  # Of the beats, whose loudest band is the lowest one
_LEVEL_BASE = 1e5  # The power ratio between the levels 1 and 0 of `Spectra.fine`
_MID_BANDS = slice(2, 10)

# Each metre's weight on the downbeat evidence. A bar of 2 collects twice the downbeats of a bar
# of 4, so it wins only if both halves of that bar are about equally strong.
_METRE_WEIGHTS = {4: 1.0, 3: 0.9, 2: 0.57, 5: 0.9, 6: 0.85, 7: 0.9}
_DUPLE_WEIGHT = 0.76  # Replaces that of 2 in 6/8 and for a metronome
_MAX_COMPOUND_BPM, _MIN_COMPOUND_RATIO = 100, 1.5
_RARE_METRE_COST, _INITIAL_METRE_COST = 0.03, 3.0  # For each half beat not in 4, and once
_HALF_BAR_COST = 20.0
_ODD_BAR_COST = 28.0
_METRE_CHANGE_COST = 40.0
_HALF_BEAT_COST = 300.0  # Off-beat passages are common, and bars with half a beat are not
_RESET_COST = 45.0  # For any transition where the tempo jumps, since the count may have slipped
_IRREGULAR_INTERVAL = 0.04

# A pulse is periodic where this fraction of the activation's variance recurs at these half beats.
_MIN_AUTOCORRELATION, _MIN_GRID_AUTOCORRELATION = 0.36, 0.15
_AUTOCORRELATION_LAGS = (2, 4, 6, 8, 12, 16)
# For each half beat in silence, and each start or stop. A confident half beat gains about 0.3.
_SILENCE_COST, _SWITCH_COST = 0.3, 2.0
_MAX_LOOP_SECONDS, _MIN_LOOP_CORRELATION = 6.0, 0.5
_MIN_ONSET_RISE = 0.07  # 3.5 dB from one frame to the next, which stationary noise stays under


class _BarEvidence(NamedTuple):
    """Log odds for each half beat, and whether the sound makes bars of 2 more likely."""

    downbeats: Array
    section_starts: Array
    kicks: Array
    suggests_duple: bool


def track_beats(outputs: NetworkOutputs, options: DetectorOptions) -> tuple[Array, Array]:
    """Return the beat times in seconds, and each beat's position in its bar, from 1."""
    spectra = outputs.spectra
    if not _has_onsets(spectra):
        return np.zeros(0), np.zeros(0, int)
    activation = expit(outputs.rhythm_logits[:, 0])
    grid = track_half_beats(activation, options.bpm)
    positions = _decode_bar_positions(outputs, activation, grid, options.beats_per_bar)
    if not (options.bpm or options.beats_per_bar) and (
        bpm := _detect_double_tempo(activation, grid, positions)
    ):
        grid = track_half_beats(activation, bpm)
        positions = _decode_bar_positions(outputs, activation, grid, None)
    times = grid.frames / RHYTHM_RATE
    is_silent = (
        _sample_peaks(detect_audible_frames(spectra).astype(float), CHROMA_RATE, times) < 0.5
    )
    # A beat within a frame of the start belongs to the piece, and one that near the end does not.
    is_kept = (positions > 0) & (grid.frames > -1) & (times < spectra.duration - 1 / RHYTHM_RATE)
    if not _is_short_loop(spectra, grid):
        is_kept &= _detect_periodic_regions(activation, grid, is_silent)
    return times[is_kept].clip(0), positions[is_kept]


def _has_onsets(spectra: Spectra) -> bool:
    """False for chroma alone, and for stationary noise, in which the network finds false beats."""
    if spectra.fine is None:
        return False
    rises = np.diff(spectra.fine[::2].mean(axis=1))
    return bool(np.sum(rises > _MIN_ONSET_RISE) >= 3 or spectra.is_nonstationary)


def _sample_peaks(values: Array, rate: float, times: Array) -> Array:
    """Return the maximum of a curve within one frame of each time."""
    return np.interp(times * rate, np.arange(len(values)), ndimage.maximum_filter1d(values, 3))


def _detect_double_tempo(activation: Array, grid: HalfBeatGrid, positions: Array) -> float | None:
    """Return twice the tempo if the pulse falls between the beats that the downbeats imply.

    Then both are beats: the network has followed the snare alone, as it may in drum and bass.
    """
    bpm = 60 * RHYTHM_RATE / float(np.median(np.gradient(grid.frames)))
    strengths = _sample_peaks(activation, 1, grid.frames)
    is_off_beat = strengths @ (positions == 0) > 2 * strengths @ (positions > 0)
    return bpm if is_off_beat and bpm <= MAX_BPM else None


def _decode_bar_positions(
    outputs: NetworkOutputs, activation: Array, grid: HalfBeatGrid, beats_per_bar: int | None
) -> Array:
    """Return each half beat's position in its bar, from 1, or 0 for an off-beat."""
    times = grid.frames / RHYTHM_RATE
    strengths = _sample_peaks(activation, RHYTHM_RATE, times)
    evidence = _collect_bar_evidence(outputs, times, strengths)
    metres, half_beats, costs = _build_bar_model(beats_per_bar)
    positions = np.where(half_beats % 2, 0, half_beats // 2 + 1)
    metre_weights = _METRE_WEIGHTS | ({2: _DUPLE_WEIGHT} if evidence.suggests_duple else {})
    is_downbeat = positions == 1
    is_kick_beat = is_downbeat | ((positions % 2 == 1) & (metres > 3))
    log_likelihoods = (
        np.outer(_BEAT_WEIGHT * (strengths - strengths.mean()), positions > 0)
        + np.outer(evidence.downbeats, is_downbeat * [metre_weights[metre] for metre in metres])
        + np.outer(evidence.section_starts, is_downbeat)
        + np.outer(evidence.kicks, is_kick_beat)
        - _RARE_METRE_COST * (metres != 4)
    )
    log_likelihoods[0] -= _INITIAL_METRE_COST * (metres != 4)
    log_likelihoods[0, half_beats >= 2 * metres] = -np.inf
    log_intervals = np.log(np.gradient(times))
    is_irregular = np.abs(np.gradient(log_intervals)) > _IRREGULAR_INTERVAL
    return positions[decode_viterbi(log_likelihoods, costs, is_irregular.astype(int))]


def _collect_bar_evidence(outputs: NetworkOutputs, times: Array, strengths: Array) -> _BarEvidence:
    """Combine the networks' downbeat and boundary outputs with chord changes and accents."""
    spectra, logits = outputs.spectra, outputs.logits
    ensemble = expit(np.interp(times * CHROMA_RATE, np.arange(len(logits)), logits[:, DOWNBEAT]))
    rhythm = _sample_peaks(expit(outputs.rhythm_logits[:, 1]), RHYTHM_RATE, times)
    weights = strengths**2 + 1e-6
    onset_levels, decay = _measure_onsets(spectra, times, weights)
    percussion = np.interp(decay, *_PERCUSSION_BY_DECAY)
    percussion *= np.interp(
        np.quantile(np.maximum(ensemble, rhythm), 0.95), *_PERCUSSION_BY_CONFIDENCE
    )
    has_kick = np.average(onset_levels.argmax(axis=1) == 0, weights=weights) > _MIN_KICK_FRACTION
    accents, kicks = percussion * _score_accents(onset_levels, weights, has_kick)
    downbeats = (
        np.log(rhythm + _PROBABILITY_FLOOR)
        + _ENSEMBLE_WEIGHT * np.log(ensemble + _PROBABILITY_FLOOR)
        + np.interp(decay, *_CHORD_WEIGHT_BY_DECAY) * _measure_chord_changes(spectra, times)
        + _ACCENT_WEIGHT * accents
    )
    # The baseline is the local mean over beats, which are the higher of two adjacent half beats.
    downbeats -= ndimage.uniform_filter1d(ndimage.maximum_filter1d(downbeats, 2), 64)
    starts = _BOUNDARY_WEIGHT * _sample_peaks(expit(logits[:, STRUCTURAL]), CHROMA_RATE, times)
    # A loop, a metronome and most songs start on a downbeat.
    starts[np.abs(times).argmin()] += _FIRST_BEAT_BONUS * (1 + percussion)
    is_metronome = decay > _MIN_METRONOME_DECAY and not has_kick
    suggests_duple = is_metronome or _is_compound_metre(spectra, times)
    return _BarEvidence(downbeats, starts - starts.mean(), _KICK_WEIGHT * kicks, suggests_duple)


def _is_compound_metre(spectra: Spectra, times: Array) -> bool:
    """True for a slow beat with more spectral flux at thirds than at quarters, as in 6/8."""
    assert spectra.fine is not None
    intervals = np.diff(times)
    if 30 / np.median(intervals) > _MAX_COMPOUND_BPM:
        return False
    flux = np.diff(spectra.fine, axis=0).clip(0).mean(axis=1)
    thirds, quarters = (
        _sample_peaks(flux, FINE_RATE, times[:-1] + np.outer(fractions, intervals)).mean()
        for fractions in ((1 / 3, 2 / 3), (1 / 2,))
    )
    return bool(thirds > _MIN_COMPOUND_RATIO * quarters)


def _measure_chord_changes(spectra: Spectra, times: Array) -> Array:
    """Return the cosine distance between the chroma of the two beats before and after each time."""
    sums = np.cumsum(np.pad(spectra.chroma, ((1, 0), (0, 0))), axis=0, dtype=float)
    frames = np.rint(times * CHROMA_RATE + 0.5).astype(int).clip(0, len(sums) - 1)
    padded = sums[np.pad(frames, 4, "edge")]
    windows = (padded[4:] - padded[:-4]).reshape(-1, 2, 12)
    windows /= np.linalg.norm(windows, axis=2, keepdims=True) + 1e-9
    distances: Array = ((windows[4:] - windows[:-4]) ** 2).sum(axis=(1, 2)) / 4
    distances[:2] = distances[-2:] = np.median(distances)
    return distances


def _measure_onsets(spectra: Spectra, times: Array, weights: Array) -> tuple[Array, float]:
    """Return the band levels at each time, and how far the mid bands decay before a typical beat.

    Sustained notes keep the decay small, so a large one means percussion alone.
    """
    assert spectra.fine is not None
    frames = np.rint(times * FINE_RATE).astype(int)[:, None] + np.arange(-2, 5)
    powers = _LEVEL_BASE ** spectra.fine.take(frames, axis=0, mode="clip")
    levels = np.log(powers.mean(axis=1)) / np.log(_LEVEL_BASE)
    rises = levels - spectra.fine.take(frames[:, 0] - 2, axis=0, mode="clip")
    return levels, float(np.average(rises[:, _MID_BANDS].mean(axis=1), weights=weights))


def _score_accents(levels: Array, weights: Array, has_kick: bool) -> Array:
    """Return standard scores of each onset's accent and of its kick drum, (2, half beats).

    An accent is an onset with an atypical spectrum or, if there is no kick drum, a louder one.
    """

    def standardize_values(values: Array, min_deviation: float = 0.02) -> Array:
        centred = values - np.average(values, weights=weights)
        deviation = np.sqrt(np.average(centred**2, weights=weights))
        return (centred / (deviation + min_deviation)).clip(-3, 3) * (weights > 0.01)

    distances = np.abs(levels - np.average(levels, axis=0, weights=weights)).mean(axis=1)
    if has_kick:
        bass = levels[:, 0] - levels.mean(axis=1)
        return np.array([standardize_values(distances, 0.05), standardize_values(bass)])
    accents = standardize_values(distances) + standardize_values(levels.max(axis=1))
    return np.array([accents, np.zeros(len(levels))])


@cache
def _build_bar_model(beats_per_bar: int | None) -> tuple[Array, Array, Array]:
    """Return each state's metre and half beats since the downbeat, and two transition matrices.

    A bar may run one beat over. The second matrix applies where the half beats are irregular.
    """
    metres = [beats_per_bar] if beats_per_bar else list(_METRE_WEIGHTS)
    overrun = 0 if beats_per_bar else 2
    states = [(metre, half_beat) for metre in metres for half_beat in range(2 * metre + overrun)]
    costs = np.array(
        [[_get_transition_cost(*source, *target) for source in states] for target in states]
    )
    metre_of_state, half_beats = np.array(states).T
    resets = np.where(half_beats == 0, costs.T.clip(max=_RESET_COST), costs.T).T
    return metre_of_state, half_beats, np.stack((costs, resets))


def _get_transition_cost(metre: int, half_beat: int, next_metre: int, next_half_beat: int) -> float:
    if (next_metre, next_half_beat) == (metre, half_beat + 1):
        # An extra beat is charged as it starts, or it would be free in the last bar.
        return _ODD_BAR_COST if next_half_beat == 2 * metre else 0
    beat_count, has_half_beat = divmod(half_beat + 1, 2)
    if next_half_beat or beat_count < 2:
        return np.inf
    if has_half_beat:
        return _HALF_BEAT_COST
    cost = _METRE_CHANGE_COST * (next_metre != metre)
    if beat_count < metre:
        cost += _HALF_BAR_COST if 2 * beat_count == metre else _ODD_BAR_COST
    return cost


def _is_short_loop(spectra: Spectra, grid: HalfBeatGrid) -> bool:
    """True for a clip of a few beats whose spectral flux repeats after one to four beats.

    The activations of so few beats cannot tell a drum loop from some evenly spoken words.
    """
    assert spectra.fine is not None
    if spectra.duration > _MAX_LOOP_SECONDS or not grid.region_ids.all():
        return False
    flux = (spectra.fine[3:] - spectra.fine[:-3]).clip(0)
    period = 2 * (grid.frames[1] - grid.frames[0]) * FINE_RATE / RHYTHM_RATE
    lags = [lag for beats in range(1, 5) if (lag := round(beats * period)) < 0.6 * len(flux)]
    flux -= flux.mean(axis=0)
    correlations = [
        np.vdot(flux[lag:], flux[:-lag])
        / (np.linalg.norm(flux[lag:]) * np.linalg.norm(flux[:-lag]) + 1e-9)
        for lag in lags
    ]
    return bool(max(correlations, default=0) > _MIN_LOOP_CORRELATION)


def _detect_periodic_regions(activation: Array, grid: HalfBeatGrid, is_silent: Array) -> Array:
    """Return a mask of the half beats in passages with a periodic pulse, and in their short rests.

    Speech has strong accents too, but they do not recur at a fixed lag.
    """
    frames, count = np.arange(len(activation)), len(grid.frames)
    centred = activation - ndimage.uniform_filter1d(activation, round(1.5 * RHYTHM_RATE))
    intervals = np.interp(frames, grid.frames, np.gradient(grid.frames))
    lagged = [
        np.interp(frames + sign * lag * intervals, frames, centred, np.nan, np.nan)
        for lag in _AUTOCORRELATION_LAGS
        for sign in (-1, 1)
    ]
    mean_lagged = np.nansum(lagged, axis=0) / np.isfinite(lagged).sum(axis=0).clip(1)
    nearest = np.rint(np.interp(frames, grid.frames, np.arange(count))).astype(int)
    covariance, variance = (
        np.bincount(nearest, centred * term, count) for term in (mean_lagged, centred)
    )
    gains = covariance - _MIN_AUTOCORRELATION * variance

    def select_periodic(gains: Array) -> Array:
        gains = gains - _SILENCE_COST * is_silent
        # A piece starts and ends with no beat, so excluding its ends costs nothing extra.
        gains[[0, -1]] -= _SWITCH_COST
        return select_runs(gains, _SWITCH_COST)

    # Once a constant tempo is established, a faint pulse on its grid counts, and a passage with
    # none is bridged, because the grid is confirmed on both sides.
    is_periodic = select_periodic(gains)
    for region_id in np.setdiff1d(grid.region_ids[is_periodic], 0):
        in_region = grid.region_ids == region_id
        gains[in_region] = (covariance - _MIN_GRID_AUTOCORRELATION * variance)[in_region]
        first, last = np.flatnonzero(in_region & is_periodic)[[0, -1]]
        gains[first:last] = gains[first:last].clip(0)
    return select_periodic(gains)
