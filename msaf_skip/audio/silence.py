"""Activity detection: which frames contain more than silence, a noise floor or an isolated click.

Levels are in dB relative to the recording's loudest three seconds.
"""

import numpy as np

from msaf_skip.audio.frames import compute_moving_mean, find_runs, get_centered_windows, group_rows
from msaf_skip.audio.spectra import MEL_RATE, PowerSpectrograms
from msaf_skip.util.types import Array

_SILENCE_DB = -70
# A stationary sound is the noise floor only below these levels: hiss if it is broadband, and hum if
# it is tonal. A louder one is part of the music, such as rain or a sustained chord.
_MAX_HISS_DB, _MAX_HUM_DB = -30, -50
_TONAL_PEAK_DB = 8  # Of a semitone band over its neighbors
_NOISE_MARGIN_DB = 2
_GROUP_FRAMES = 10  # Averaged, to even out noise
_STATIONARY_RADIUS_GROUPS = 3  # So the noise floor must last for 3 s
_STATIONARY_RANGE_DB = 1.5
_NOISE_RADIUS_GROUPS = 20  # A noise floor applies to the frames within 9 s of it
_MAX_CLICK_SECONDS = 0.5
_MIN_CLICK_GAP_SECONDS = 5


def compute_frame_levels(mel_power: Array) -> Array:
    """Return the level of each frame, in dB relative to the loudest three seconds."""
    power = mel_power.mean(axis=1, dtype=float)
    reference_power = compute_moving_mean(power, 0, round(3 * MEL_RATE)).max()
    return 10 * np.log10(power / (reference_power or 1) + 1e-12)


def detect_active_frames(powers: PowerSpectrograms) -> Array:
    """Return a mask of the mel frames that are above the noise floor and no isolated click."""
    levels = compute_frame_levels(powers.mel)
    noise_floor = _estimate_noise_floor(powers, levels)
    is_active = levels > np.maximum(noise_floor + _NOISE_MARGIN_DB, _SILENCE_DB)
    runs = find_runs(is_active)
    gaps = np.r_[np.inf, runs[1:, 0] - runs[:-1, 1], np.inf] / MEL_RATE
    for (start, end), gap_before, gap_after in zip(runs, gaps, gaps[1:], strict=False):
        is_isolated = min(gap_before, gap_after) > _MIN_CLICK_GAP_SECONDS
        if is_isolated and end - start < _MAX_CLICK_SECONDS * MEL_RATE:
            is_active[start:end] = False
    return is_active


def _estimate_noise_floor(powers: PowerSpectrograms, levels: Array) -> Array:
    """Return for each frame the level of nearby quiet, stationary sound, or -inf."""
    radius = _STATIONARY_RADIUS_GROUPS
    if len(levels) < _GROUP_FRAMES * (2 * radius + 1):
        return np.full(len(levels), -np.inf)
    bands_db = _convert_to_db(group_rows(powers.mel, _GROUP_FRAMES).mean(axis=1, dtype=float))
    wide_bands_db = bands_db.reshape(len(bands_db), 4, -1).mean(axis=2)
    ranges_db = np.max(
        [np.ptp(get_centered_windows(band, radius), axis=1) for band in wide_bands_db.T], axis=0
    )
    peaks = get_centered_windows(group_rows(levels, _GROUP_FRAMES).max(axis=1), radius).max(axis=1)
    max_levels = np.where(_detect_tonal_groups(powers)[: len(peaks)], _MAX_HUM_DB, _MAX_HISS_DB)
    is_noise = (ranges_db < _STATIONARY_RANGE_DB) & (peaks < max_levels)
    floor = get_centered_windows(np.where(is_noise, peaks, -np.inf), _NOISE_RADIUS_GROUPS)
    return floor.max(axis=1).take(np.arange(len(levels)) // _GROUP_FRAMES, mode="clip")


def _detect_tonal_groups(powers: PowerSpectrograms) -> Array:
    """Return a mask of the frame groups in which a semitone band is a sustained spectral peak."""
    radius = _STATIONARY_RADIUS_GROUPS
    groups = group_rows(powers.pitches, _GROUP_FRAMES // 2).mean(axis=1, dtype=float)
    bands_db = _convert_to_db(compute_moving_mean(groups, -radius, radius + 1))
    # The lowest octave is skipped: its bands are narrower than the FFT's bins, and hum lies there.
    bands_db = bands_db[:, 12:]
    return (bands_db - compute_moving_mean(bands_db.T, -3, 4).T).max(axis=1) > _TONAL_PEAK_DB


def _convert_to_db(power: Array) -> Array:
    return 10 * np.log10(power.clip(0) + 1e-30)
