"""Singing synthesis, since General MIDI has no lyrics.

`render_syllables` resynthesizes recorded speech at the notes' pitches, by pitch-synchronous
overlap-add (PSOLA). `synthesize_vocals` is a formant synthesizer, which needs no recordings.
"""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, ndimage, signal

from msaf_skip.audio.decode import AUDIO_SUFFIXES, SAMPLE_RATE, load_samples
from msaf_skip.errors import MsafSkipError
from msaf_skip.synthesis.score import Part
from msaf_skip.util.files import list_files, write_atomically
from msaf_skip.util.types import Array

_SUFFIXES = AUDIO_SUFFIXES | {".g722"}  # The latter is that of telephone prompts
_SECONDS_PER_SPEAKER = 420
_HOP, _FRAME = 128, 1024
_PITCH_RANGE_HZ = (70, 420)
_VOICING_THRESHOLD = 0.6  # Normalized autocorrelation at the pitch period
_SHORTEST_VOWEL_FRAMES = 9
_LONGEST_CONSONANT_FRAMES = 18


@dataclass(frozen=True, eq=False)
class Speaker:
    """One person's speech.

    `pulses` has the sample of each glottal pulse. A row of `syllables` has the samples at which
    a syllable starts, its vowel starts, its vowel ends and it ends.
    """

    samples: Array
    pulses: Array
    syllables: Array


def record_speaker(recordings: Path, directory: Path) -> Path:
    """Segment a directory of one person's speech into a file in `directory`, unless it exists."""
    bank = directory / f"{recordings.name}.npz"
    if bank.exists():
        return bank
    clips: list[Array] = []
    for file in list_files(recordings):
        needs_samples = sum(map(len, clips)) < _SECONDS_PER_SPEAKER * SAMPLE_RATE
        if needs_samples and file.suffix.lower() in _SUFFIXES:
            clips.append(load_samples(file))
    samples = np.pad(np.concatenate([np.zeros(0, np.float32), *clips]), SAMPLE_RATE)
    periods, power = _estimate_periods_and_power(samples)
    syllables = _segment_syllables(periods, power) * _HOP
    if not len(syllables):
        raise MsafSkipError(f"{recordings}: no recordings of speech")
    with write_atomically(bank) as temporary, temporary.open("wb") as stream:
        np.savez(
            stream,
            samples=samples,
            pulses=_find_glottal_pulses(samples, periods),
            syllables=syllables,
        )
    return bank


@cache
def open_speaker(bank: Path) -> Speaker:
    with np.load(bank) as arrays:
        return Speaker(**arrays)


def _estimate_periods_and_power(samples: Array) -> tuple[Array, Array]:
    """Return each frame's period in samples, 0 if it is unvoiced, and its power."""
    frames = sliding_window_view(np.pad(samples, _FRAME // 2), _FRAME)[::_HOP]
    window = np.hanning(_FRAME).astype(np.float32)
    shortest, longest = (SAMPLE_RATE // frequency for frequency in reversed(_PITCH_RANGE_HZ))

    def compute_autocorrelation(rows: Array) -> Array:
        return fft.irfft(np.abs(fft.rfft(rows, 2 * _FRAME)) ** 2)[..., :longest]

    by_lag = np.vstack(
        [compute_autocorrelation(rows * window) for rows in np.array_split(frames, 64)]
    )
    by_lag /= compute_autocorrelation(window)
    periodicity = by_lag[:, shortest:] / (by_lag[:, :1] + 1e-9)
    # A slight slope prefers a period to its double.
    best = (periodicity * np.linspace(1, 0.85, periodicity.shape[1])).argmax(axis=1)
    power = ndimage.uniform_filter1d(np.square(frames[:, _FRAME // 2 :][:, :_HOP]).mean(axis=1), 5)
    voiced = (periodicity.max(axis=1) > _VOICING_THRESHOLD) & (power > 0.03 * power.mean())
    return ndimage.median_filter(np.where(voiced, best + shortest, 0), 5), power


def _find_glottal_pulses(samples: Array, periods: Array) -> Array:
    smooth = signal.sosfiltfilt(signal.butter(2, 900, fs=SAMPLE_RATE, output="sos"), samples)
    pulses = [0]
    while (offset := pulses[-1]) < len(samples) - _FRAME:
        period = int(periods[offset // _HOP])
        earliest = offset + period * 85 // 100
        step = earliest + smooth[earliest : offset + period * 115 // 100].argmax() if period else 0
        pulses.append(int(step) or offset + _HOP)
    return np.array(pulses)


def _segment_syllables(periods: Array, power: Array) -> Array:
    level = np.log10(np.maximum(power, 1e-9)) - 2 * (periods == 0)
    peaks, _ = signal.find_peaks(level, prominence=0.4, distance=2 * _SHORTEST_VOWEL_FRAMES)
    rows = []
    for before, peak, after in zip(peaks, peaks[1:], peaks[2:], strict=False):
        start = before + power[before:peak].argmin()
        end = peak + power[peak:after].argmin()
        vowel = start + np.flatnonzero(level[start:end] > level[peak] - 0.5)
        if periods[peak] and len(vowel) >= _SHORTEST_VOWEL_FRAMES:
            radius = _LONGEST_CONSONANT_FRAMES
            rows.append(
                (max(start, vowel[0] - radius), vowel[0], vowel[-1], min(end, vowel[-1] + radius))
            )
    return np.array(rows, int).reshape(-1, 4)


_STEP = 32  # Samples for each value of a pitch curve
_CROSSFADE_SAMPLES = 256
_LONGEST_NOTE_SECONDS = 5
_WINDOW = np.hanning(2049)[1024:].astype(np.float32)


def render_syllables(part: Part, track: Array, speaker: Speaker, rng: np.random.Generator) -> None:
    """Add a sung or rapped part to `track`."""
    rap = part.role == "rap"
    formant_scale = float(np.exp(rng.uniform(-0.2, 0.1)))  # Simulates another vocal tract length
    vibrato_hz, vibrato = rng.uniform(4.5, 6.8), rng.uniform(0, 0.8) ** 2
    pitch_deviation, glide = rng.uniform(0.03, 0.3), rng.uniform(0.02, 0.09)
    times = np.arange(_LONGEST_NOTE_SECONDS * SAMPLE_RATE // _STEP) * _STEP / SAMPLE_RATE
    vibrato_curve = (
        np.minimum(times * 2.5, 1) ** 2 * np.sin(2 * np.pi * vibrato_hz * times) * vibrato
    )
    previous, legato = 0.0, rng.uniform(0.75, 1)
    for start, length, pitch, velocity, word in part.notes.tolist():
        first, onset, offset, last = speaker.syllables[int(word) % len(speaker.syllables)]
        lead, tail = min(onset - first, int(0.35 * length * SAMPLE_RATE)), (last - offset) // 2
        n_steps = int(length * rng.uniform(legato, 1.02) * SAMPLE_RATE - lead / 2) // _STEP
        n_steps = min(max(n_steps, 30), len(times))
        first_sample = int((start + rng.normal(0, 0.015)) * SAMPLE_RATE) - lead
        if (
            first_sample < 0
            or first_sample + lead + n_steps * _STEP + tail + _CROSSFADE_SAMPLES >= len(track)
        ):
            continue
        slope = rng.normal(-1, 2.5) if rap else rng.normal(0, 2 * pitch_deviation)
        pitches = (
            pitch
            + rng.normal(0, pitch_deviation)
            + (np.clip(previous - pitch, -3, 4) - rng.exponential(0.7))
            * np.exp(-times[:n_steps] / glide)
            + vibrato_curve[:n_steps] * (not rap)
            + np.linspace(-0.5, 0.5, n_steps) * slope
            - rng.exponential(0.7) * np.exp(-times[:n_steps][::-1] / glide)  # It falls off
        )
        vowel = _resynthesize_vowel(
            speaker, onset, offset, 440 * np.exp2((pitches - 69) / 12), formant_scale
        )
        vowel /= vowel.std() + 1e-9
        # Consonants keep their speed. The three parts overlap, so that no join clicks.
        spoken = speaker.samples[onset:offset].std()
        sound = np.zeros(lead + len(vowel) + tail + _CROSSFADE_SAMPLES, np.float32)
        sound[lead : lead + len(vowel)] = _apply_fades(vowel)
        sound[: lead + _CROSSFADE_SAMPLES] += (
            _apply_fades(speaker.samples[onset - lead : onset + _CROSSFADE_SAMPLES]) / spoken
        )
        sound[-tail - 2 * _CROSSFADE_SAMPLES :] += (
            _apply_fades(
                speaker.samples[offset - _CROSSFADE_SAMPLES :][: tail + 2 * _CROSSFADE_SAMPLES]
            )
            / spoken
        )
        level = 10 ** (part.gain_db / 20) * velocity * rng.lognormal(0, 0.15)
        track[first_sample : first_sample + len(sound)] += sound * np.float32(0.9 * level)
        previous = pitch


def render_speech(part: Part, track: Array, speaker: Speaker, rng: np.random.Generator) -> None:
    """Add a passage of recorded speech for each note of `part`, at a random playback speed."""
    level = 10 ** (part.gain_db / 20) / speaker.samples[::16].std()
    speed = float(np.exp(rng.uniform(-0.45, 0.15)))  # Mostly lower, as most speakers are women
    for start, length, _, _, word in part.notes.tolist():
        first = speaker.syllables[int(word) % len(speaker.syllables), 0]
        destination = track[int(start * SAMPLE_RATE) :][: int(length * SAMPLE_RATE)]
        source = change_speed(speaker.samples[first:], speed, len(destination))
        destination[: len(source)] += level * source


def change_speed(samples: Array, speed: float, n_samples: int) -> Array:
    """Resample by linear interpolation, which changes pitch and tempo. Keep at most `n_samples`."""
    positions = np.arange(min(n_samples, int((len(samples) - 2) / speed))) * speed
    index = positions.astype(np.intp)
    before = samples[index]
    return before + (samples[index + 1] - before) * (positions - index).astype(np.float32)


def _resynthesize_vowel(
    speaker: Speaker, onset: int, offset: int, frequency: Array, formant_scale: float
) -> Array:
    """Stretch a vowel over a pitch curve by PSOLA: each pulse plays the nearest recorded one."""
    cycles = np.cumsum(frequency) * (_STEP / SAMPLE_RATE)
    positions = np.interp(np.arange(max(int(cycles[-1]), 2) + 1), cycles, np.arange(len(frequency)))
    pulses = (positions * _STEP).astype(np.int32)
    chosen = np.searchsorted(speaker.pulses, onset + (offset - onset) * positions / len(frequency))
    sources, gaps = speaker.pulses[chosen], np.diff(pulses)
    # A grain may not reach past one recorded period, or the spoken pitch would be heard.
    radius = np.minimum((speaker.pulses[chosen + 1] - sources)[:-1] / formant_scale, gaps + 1)
    scale = ((len(_WINDOW) - 1) / radius).astype(np.float32).repeat(gaps)
    since = np.arange(pulses[-1] - pulses[0], dtype=np.float32)
    since -= (pulses[:-1] - pulses[0]).astype(np.float32).repeat(gaps)
    until = since - gaps.astype(np.float32).repeat(gaps)

    def read_grains(centres: Array, distance: Array) -> Array:
        read = speaker.samples[centres.repeat(gaps) + (distance * formant_scale).astype(np.int32)]
        return read * _WINDOW.take((np.abs(distance) * scale).astype(np.int32), mode="clip")

    return read_grains(sources[:-1], since) + read_grains(sources[1:], until)


def _apply_fades(samples: Array) -> Array:
    ramp = np.minimum(np.arange(len(samples), dtype=np.float32) / _CROSSFADE_SAMPLES, 1)
    return samples * ramp * ramp[::-1]


_VOWELS_HZ = np.array(
    [
        [730, 1100, 2450, 3400], [530, 1850, 2500, 3500], [290, 2250, 3000, 3600],
        [480, 850, 2450, 3350], [320, 850, 2250, 3300], [660, 1700, 2400, 3450],
        [500, 1400, 2400, 3400], [400, 2000, 2550, 3500], [260, 1100, 2300, 3200],
    ]
)  # fmt: skip
_CONSONANTS_HZ = ((4500, 9500), (2200, 6000), (1200, 8000), (500, 2500), (3000, 8000))
_TABLE = 512


def synthesize_vocals(part: Part, track: Array, rng: np.random.Generator) -> None:
    """Add a vocal part to `track`."""
    rap = part.role == "rap"
    formants = _VOWELS_HZ * rng.uniform(0.9, 1.25)
    tilt, breath = rng.uniform(0.3, 1.0), rng.uniform(0.005, 0.06)
    vibrato_hz, vibrato = rng.uniform(4.8, 6.5), rng.uniform(0, 0.7) * (not rap)
    pitch_deviation, sibilance = rng.uniform(0.03, 0.3), rng.uniform(0.1, 0.6)
    noise = rng.standard_normal(SAMPLE_RATE * 6, np.float32)
    consonants = [
        signal.sosfilt(signal.butter(2, band, "band", fs=SAMPLE_RATE, output="sos"), noise[:8192])
        for band in _CONSONANTS_HZ
    ]
    times = np.arange(len(noise), dtype=np.float32) / SAMPLE_RATE
    vibrato_curve = np.minimum(times * 2, 1) ** 2 * np.sin(2 * np.pi * vibrato_hz * times) * vibrato
    glide = np.exp(-times / np.float32(rng.uniform(0.015, 0.06)))
    previous = 0.0
    for start, length, pitch, velocity, syllable in part.notes.tolist():
        offset = int((start + rng.normal(0, 0.015)) * SAMPLE_RATE)
        n = min(int(length * rng.uniform(0.8, 1.05) * SAMPLE_RATE), len(noise), len(track) - offset)
        if offset < 4096 or n < 400:
            continue
        ramp = times[:n] / times[n - 1]
        bend = rng.normal(-1, 2) if rap else rng.normal(0, pitch_deviation * 2)
        approach = max(min(previous - pitch, 4), -3)
        pitches = (
            pitch
            + rng.normal(0, pitch_deviation)
            + approach * glide[:n]
            + vibrato_curve[:n]
            + bend * (ramp - 0.5)
        )
        frequency = 440 * np.exp2((pitches - 69) / 12)
        phase = (np.cumsum(frequency) * (_TABLE / SAMPLE_RATE)).astype(np.int32) & (_TABLE - 1)
        word = int(syllable)
        opening, closing = (
            _synthesize_vowel(
                formants[vowel % 9] * rng.uniform(0.94, 1.06, 4), float(frequency[n // 2]), tilt
            )[phase]
            for vowel in (word, word // 9)
        )
        sound = opening + (closing - opening) * ramp**2 + breath * noise[:n]
        swell = np.minimum(times[:n] * 40, 1) * np.minimum(times[:n][::-1] * 18, 1)
        level = 10 ** (part.gain_db / 20) * velocity * rng.lognormal(0, 0.18)
        track[offset : offset + n] += sound * swell * (1 - rng.uniform(-0.1, 0.6) * ramp) * level
        if (consonant := word // 81 % 9) < len(consonants):
            hiss = consonants[consonant][: int(rng.uniform(0.03, 0.11) * SAMPLE_RATE)]
            track[offset - len(hiss) + 300 : offset + 300] += (
                hiss * np.hanning(len(hiss)) * (2 * sibilance * level)
            )
        previous = pitch


def _synthesize_vowel(formants: Array, pitch_hz: float, tilt: float) -> Array:
    """Return one period of a vowel, at unit power."""
    harmonics = np.arange(1, min(max(int(9500 / pitch_hz), 3), _TABLE // 2))
    distance = (harmonics[:, None] * pitch_hz - formants) / (70 + 0.04 * formants)
    levels = (0.015 + (1 / (1 + distance**2)) @ [1, 0.7, 0.45, 0.35]) / harmonics**tilt
    levels[0] += 0.15
    period = np.fft.irfft(np.concatenate(([0], levels * np.exp(0.3j * harmonics**2))), _TABLE)
    return (period / period.std()).astype(np.float32)
