"""Features that indicate a transition from one piece of music to another.

A pause alone is weak evidence, since songs have breaks. Stronger evidence is that the music on one
side does not recur on the other, and that the tempo and the rhythm change.

The features are computed on the active frames only, in steps of `STEP_FRAMES` mel frames.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from msaf_skip.audio.frames import (
    compute_mean_difference,
    compute_moving_mean,
    get_centered_windows,
    group_rows,
)
from msaf_skip.audio.spectra import MEL_RATE, PowerSpectrograms
from msaf_skip.util.types import Array

STEP_FRAMES = 8
STEP_RATE = MEL_RATE / STEP_FRAMES
MAX_LAG_STEPS = round(150 * STEP_RATE)
"""The longest distance over which music is compared."""

_MIN_LAG_STEPS = round(10 * STEP_RATE)
_CONTEXT_RADIUS_STEPS = round(30 * STEP_RATE)
_LOW_ENERGY_RATIO = 10 ** (-35 / 10)  # To the mean power of the context
_LOW_ENERGY_RADIUS_STEPS = 2
_EMBEDDING_STEPS = 7  # Of the time-delay embedding in which repetitions are searched
_NEIGHBOR_COUNT = 5
_TEMPOGRAM_FRAMES = 512  # 24 s, which resolves 2.5 beats a minute
_TEMPOGRAM_HOP = 8 * STEP_FRAMES
_PITCH_MATCH_STEPS, _TIMBRE_MATCH_STEPS = 12, 2
_MARGIN_STEPS = 2  # Excluded on each side of a candidate, whose exact position is uncertain


@dataclass(frozen=True, eq=False)
class TransitionFeatures:
    """A recording's features, with one row for each step.

    Attributes
    ----------
    local : dict of ndarray
        The evidence for a transition at the start of each step.
        ``pause``: the silence that was excluded there. ``level_dip``: how far the level falls.
        ``low_energy``: the nearby duration that is silent or quiet.
        ``low_energy_separation``: that, times the highest nearby ``separation``, since intros and
        endings resemble those of other songs.
        ``spectral_novelty``, ``pitch_novelty``: how sharply these change.
        ``separation``: how few repetitions span the step. ``relative_separation``: the same,
        relative to the maximum nearby.
        ``repetition_turn``: how much the music before the step repeats the past, and the music
        after it the future.
        ``tempo_similarity``, ``rhythm_distance``: of the onsets before and after the step.
        ``pulse_clarity``: of the steadier side, without which a tempo change means nothing.
    pitch_salience, timbre : ndarray
    tempogram : ndarray
        The onset envelope's power spectrum, with one row for each `_TEMPOGRAM_HOP` frames.
    """

    local: dict[str, Array]
    pitch_salience: Array
    timbre: Array
    tempogram: Array

    @property
    def step_count(self) -> int:
        return len(self.timbre)


def compute_transition_features(
    powers: PowerSpectrograms, active_frames: Array
) -> TransitionFeatures:
    """Compute the features of the mel frames whose indices are `active_frames`."""
    mel = powers.mel[active_frames]
    power = mel.mean(axis=1)
    step_power = group_rows(power, STEP_FRAMES)
    context_power = (
        get_centered_windows(step_power.mean(axis=1), _CONTEXT_RADIUS_STEPS).mean(axis=1) + 1e-30
    )
    log_mel = np.log(group_rows(mel, STEP_FRAMES).mean(axis=1) / context_power[:, None] + 1e-5)
    pitches = group_rows(powers.pitches[active_frames // 2], STEP_FRAMES).mean(axis=1)
    salience = _compute_pitch_salience(pitches)
    timbre = (log_mel - log_mel.mean(axis=1, keepdims=True)) / np.sqrt(log_mel.shape[1])
    with ThreadPoolExecutor(1) as pool:  # The decoder has finished, so a second core is idle
        spanning_fraction = pool.submit(_count_spanning_links, np.hstack((timbre, salience)))
        future_preference = _compute_future_preference(salience)
        tempogram = _compute_tempogram(mel)
        rhythm_features = _compute_rhythm_features(tempogram, len(log_mel))
    separation = -np.log(spanning_fraction.result() + 0.01)

    excluded_frames = np.diff(active_frames, prepend=active_frames[0] - 1) - 1
    half_step = STEP_FRAMES // 2
    pause = group_rows(np.roll(excluded_frames, half_step), STEP_FRAMES).sum(axis=1) / MEL_RATE
    min_power = group_rows(np.roll(power, half_step), STEP_FRAMES).min(axis=1)
    quiet_seconds = (step_power < _LOW_ENERGY_RATIO * context_power[:, None]).sum(axis=1) / MEL_RATE
    low_energy = np.tanh(
        get_centered_windows(quiet_seconds + pause, _LOW_ENERGY_RADIUS_STEPS).sum(axis=1)
    )

    def compute_max_separation(radius: int) -> Array:
        return get_centered_windows(separation, radius).max(axis=1)

    local = {
        "pause": np.tanh(pause),
        "low_energy": low_energy,
        "low_energy_separation": low_energy * compute_max_separation(_CONTEXT_RADIUS_STEPS // 2),
        "level_dip": -np.log10(np.where(pause > 0.2, 0, min_power / context_power).clip(1e-5, 0.1)),
        "spectral_novelty": compute_novelty(log_mel, 2),
        "pitch_novelty": compute_novelty(salience, 6),
        "separation": separation,
        "relative_separation": separation - compute_max_separation(_CONTEXT_RADIUS_STEPS),
        "repetition_turn": compute_mean_difference(future_preference, _EMBEDDING_STEPS + 1),
        **rhythm_features,
    }
    return TransitionFeatures(
        local, salience.astype(np.float32), timbre.astype(np.float32), tempogram
    )


def compare_pieces(
    features: TransitionFeatures, start: int, transition: int, end: int
) -> dict[str, float]:
    """Compare the piece from step `start` to `transition` with the one from there to `end`.

    Returns
    -------
    dict
        ``pitch_distance``, ``timbre_distance``: the median distance from a phrase to its best match
        in the other piece. ``timbre_distance_decile``: the first decile of the latter.
        ``length``: of the shorter piece. ``piece_tempo_similarity``: from -1 to 1.
        ``min_pulse_clarity``: of the less steady piece.
    """
    start, end = max(start, transition - MAX_LAG_STEPS), min(end, transition + MAX_LAG_STEPS)
    before = slice(start + _MARGIN_STEPS, transition - _MARGIN_STEPS)
    after = slice(transition + _MARGIN_STEPS, end)
    salience, timbre = features.pitch_salience, features.timbre
    _, pitch_median = _compute_match_distances(
        salience[before], salience[after], _PITCH_MATCH_STEPS
    )
    timbre_decile, timbre_median = _compute_match_distances(
        timbre[before], timbre[after], _TIMBRE_MATCH_STEPS
    )
    hop_steps, window_hops = _TEMPOGRAM_HOP // STEP_FRAMES, _TEMPOGRAM_FRAMES // _TEMPOGRAM_HOP
    tempograms = (
        features.tempogram[side.start // hop_steps + window_hops : side.stop // hop_steps + 1]
        for side in (before, after)
    )
    tempo_spectra = np.array([_whiten_tempogram(rows).mean(axis=0) for rows in tempograms])
    return {
        "pitch_distance": pitch_median,
        "timbre_distance": timbre_median,
        "timbre_distance_decile": timbre_decile,
        "length": np.log(min(transition - start, end - transition) / MAX_LAG_STEPS),
        "piece_tempo_similarity": _standardize_rows(tempo_spectra).prod(axis=0).sum(),
        "min_pulse_clarity": _compute_pulse_clarity(tempo_spectra).min(),
    }


def compute_squared_distances(rows: Array, other_rows: Array) -> Array:
    """Return the pairwise squared Euclidean distances, at least 1e-4."""
    norms = (rows**2).sum(axis=1)[:, None] + (other_rows**2).sum(axis=1)
    return (norms - 2 * rows @ other_rows.T).clip(1e-4)


def compute_novelty(rows: Array, width: int) -> Array:
    """Return the log RMS difference between the means of `width` rows before and after each row."""
    return np.log(np.sqrt((compute_mean_difference(rows, width) ** 2).mean(axis=1)) + 0.01)


def _compute_match_distances(before: Array, after: Array, length: int) -> Array:
    """Return the first decile and the median of the log distance to the best-matching phrase.

    A phrase has `length` steps. Each statistic is the lower one of the two directions.
    """
    step_distances = compute_squared_distances(before, after)
    row_count, column_count = np.array(step_distances.shape) - length + 1
    phrase_distances = sum(
        step_distances[offset : offset + row_count, offset : offset + column_count]
        for offset in range(length)
    )
    quantiles = [np.quantile(np.min(phrase_distances, axis=axis), (0.1, 0.5)) for axis in (0, 1)]
    return np.log(np.minimum(*quantiles) / length)


def _standardize_rows(rows: Array) -> Array:
    """Give each row zero mean and unit norm."""
    centered = rows - rows.mean(axis=1, keepdims=True)
    return centered / (np.linalg.norm(centered, axis=1, keepdims=True) + 1e-6)


def _compute_pitch_salience(pitches: Array) -> Array:
    """Return how far each semitone band exceeds its neighbors, independent of the level."""
    levels = np.log1p(30 * pitches / (pitches.mean(axis=1, keepdims=True) + 1e-30))
    return _standardize_rows(levels - compute_moving_mean(levels.T, -3, 4).T)


def _compute_tempogram(mel: Array) -> Array:
    """Return the onset envelope's power spectrum over the window before each `_TEMPOGRAM_HOP`."""
    levels = np.log(mel + 1e-6 * mel.mean())
    onsets = np.diff(levels, axis=0, prepend=levels[:1]).clip(0, 2).mean(axis=1)
    onsets = np.pad(onsets - compute_moving_mean(onsets, -10, 11), _TEMPOGRAM_FRAMES)
    windows = sliding_window_view(onsets, _TEMPOGRAM_FRAMES)[::_TEMPOGRAM_HOP]
    tapered = windows * np.hanning(_TEMPOGRAM_FRAMES) ** 0.5
    return np.abs(np.fft.rfft(tapered, 2 * _TEMPOGRAM_FRAMES)) ** 2


def _whiten_tempogram(tempogram: Array) -> Array:
    """Divide the bins from 1 Hz up by their local mean, which leaves the tempo's harmonics."""
    bins = tempogram[:, round(2 * _TEMPOGRAM_FRAMES / MEL_RATE) :]
    return _standardize_rows(bins / (compute_moving_mean(bins.T, -20, 21).T + 1e-9))


def _compute_pulse_clarity(tempo_spectra: Array) -> Array:
    """Return the log kurtosis of each whitened tempo spectrum."""
    return np.log((np.square(tempo_spectra) ** 2).sum(axis=1) + 1e-4)


def _compute_rhythm_features(tempogram: Array, step_count: int) -> dict[str, Array]:
    """Compare the onsets before and after each step, by tempo and by rhythmic pattern."""
    autocorrelations = _standardize_rows(np.fft.irfft(tempogram)[:, 4 : round(4 * MEL_RATE)])
    tempo_spectra = _whiten_tempogram(tempogram)
    clarity = _compute_pulse_clarity(tempo_spectra)
    window_hops = _TEMPOGRAM_FRAMES // _TEMPOGRAM_HOP
    before, after = slice(-window_hops), slice(window_hops, None)
    pattern_distance = np.linalg.norm(autocorrelations[before] - autocorrelations[after], axis=1)
    features = {
        "tempo_similarity": (tempo_spectra[before] * tempo_spectra[after]).sum(axis=1),
        "pulse_clarity": np.maximum(clarity[before], clarity[after]),
        "rhythm_distance": np.log(pattern_distance + 0.1),
    }
    positions = np.arange(step_count) * STEP_FRAMES / _TEMPOGRAM_HOP
    return {
        name: np.interp(positions, np.arange(len(values)), values)
        for name, values in features.items()
    }


class _DistanceBlock(NamedTuple):
    """Distances from the phrases at `query_steps` to those at `steps`, and the allowed lags."""

    query_steps: Array
    steps: Array
    distances: Array
    is_earlier: Array
    is_later: Array


def _iterate_distance_blocks(features: Array) -> Iterator[_DistanceBlock]:
    """Yield the band of the phrases' self-distance matrix, in blocks of rows."""
    features, step_count = features.astype(np.float32), len(features)
    shifts = np.arange(_EMBEDDING_STEPS) - _EMBEDDING_STEPS // 2
    for start in range(0, step_count, MAX_LAG_STEPS):
        steps = np.arange(max(start - MAX_LAG_STEPS, 0), min(start + 2 * MAX_LAG_STEPS, step_count))
        is_query = (steps >= start) & (steps < start + MAX_LAG_STEPS)
        phrases = features.take(steps[:, None] + shifts, axis=0, mode="clip")
        phrases = phrases.reshape(len(steps), -1)
        distances = compute_squared_distances(phrases[is_query], phrases)
        lags = steps - steps[is_query, None]
        is_earlier, is_later = (
            (lag >= _MIN_LAG_STEPS) & (lag <= MAX_LAG_STEPS) for lag in (-lags, lags)
        )
        yield _DistanceBlock(steps[is_query], steps, distances, is_earlier, is_later)


def _compute_future_preference(features: Array) -> Array:
    """Return the log ratio of each phrase's distances to its nearest earlier and later phrase."""
    log_ratios = []
    for block in _iterate_distance_blocks(features):
        past_distance, future_distance = (
            block.distances.min(axis=1, where=side, initial=block.distances.mean())
            for side in (block.is_earlier, block.is_later)
        )
        log_ratios.append(np.log(past_distance / future_distance))
    return np.concatenate(log_ratios, dtype=float)


def _count_spanning_links(features: Array) -> Array:
    """Link each phrase to its nearest neighbors, as in a recurrence matrix.

    Returns the links that span each step, as a fraction of the number expected at random.
    """
    observed, expected = np.zeros((2, len(features) + 1))
    for query_steps, steps, distances, is_earlier, is_later in _iterate_distance_blocks(features):
        is_allowed = is_earlier | is_later
        distances[~is_allowed] = np.inf
        max_distances = np.partition(distances, _NEIGHBOR_COUNT - 1)[:, _NEIGHBOR_COUNT - 1, None]
        direction = is_later.astype(np.float32) - is_earlier
        for totals, links in ((observed, distances <= max_distances), (expected, is_allowed)):
            # A link adds its weight at its earlier end, and subtracts it at its later end.
            weights: Array = direction * links / links.sum(axis=1, keepdims=True, dtype=np.float32)
            totals[query_steps + 1] += weights.sum(axis=1)
            totals[steps + 1] -= weights.sum(axis=0)
    return (np.cumsum(observed).clip(0) / (np.cumsum(expected) + 1))[:-1]
