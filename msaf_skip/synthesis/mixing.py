"""Rendering a score as audio: instruments, reverberation, equalization, compression and noise.

FluidSynth records each soundfont once, as a bank of single notes. Mixing those is several times
faster than synthesizing each take, and lets every part have its own soundfont and timbre.
"""

import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path

import mido
import numpy as np
from scipy import ndimage, signal

from msaf_skip.audio.decode import SAMPLE_RATE
from msaf_skip.errors import MsafSkipError
from msaf_skip.synthesis.score import LENGTH, PITCH, Part, Score
from msaf_skip.synthesis.vocals import (
    Speaker,
    change_speed,
    render_speech,
    render_syllables,
    synthesize_vocals,
)
from msaf_skip.util.files import require_file, write_atomically
from msaf_skip.util.types import Array

NOTE_SECONDS = 3
BANK_PITCHES = range(24, 100, 4)
DRUM_KEYS = range(35, 82)
DRUM_KITS = (0, 8, 16, 24, 25, 32, 40)
_SLOT_SECONDS = NOTE_SECONDS + 0.2


def synthesize_midi(midi: Path, soundfont: Path, *, effects: bool = True) -> Array:
    """Render a MIDI file as mono samples."""
    if shutil.which("fluidsynth") is None:
        raise MsafSkipError(
            "fluidsynth is not installed; on Debian, run apt-get install fluidsynth"
        )
    with tempfile.TemporaryDirectory() as directory:
        raw = Path(directory, "sound.raw")
        command = [
            "fluidsynth",
            "-niq",
            "-g",
            "0.2",
            "-r",
            str(SAMPLE_RATE),
            "-T",
            "raw",
            "-O",
            "float",
        ]
        command += [] if effects else ["-R", "0", "-C", "0"]
        command += [
            "-F",
            str(raw),
            *(str(require_file(path).absolute()) for path in (soundfont, midi)),
        ]
        run = subprocess.run(command, capture_output=True, text=True, check=False)
        stereo = np.fromfile(raw, np.float32) if run.returncode == 0 else np.zeros(0)
    if not stereo.any():
        raise MsafSkipError(f"{midi}: fluidsynth made no sound from it with {soundfont}")
    return (stereo[::2] + stereo[1::2]) / 2


def record_bank(soundfont: Path, directory: Path) -> Path:
    """Record every program's and drum kit's notes to a file in `directory`, unless it exists."""
    bank = directory / f"{soundfont.stem}.npy"
    if bank.exists():
        return bank
    notes = [(0, program, pitch) for program in range(128) for pitch in BANK_PITCHES]
    notes += [(9, kit, key) for kit in DRUM_KITS for key in DRUM_KEYS]
    track = mido.MidiTrack()
    for channel, program, pitch in notes:  # At the default tempo, a tick is 1 ms
        track.append(mido.Message("program_change", channel=channel, program=program))
        track.append(mido.Message("note_on", channel=channel, note=pitch, velocity=100))
        track.append(
            mido.Message("control_change", channel=channel, control=120, time=NOTE_SECONDS * 1000)
        )
        track.append(mido.Message("note_off", channel=channel, note=pitch, time=200))
    with tempfile.TemporaryDirectory() as temporary_directory:
        midi = Path(temporary_directory, "notes.mid")
        mido.MidiFile(ticks_per_beat=500, tracks=[track]).save(midi)
        sound = synthesize_midi(midi, soundfont, effects=False)
    slot = round(_SLOT_SECONDS * SAMPLE_RATE)
    rows = sound[: slot * len(notes)].reshape(len(notes), slot)[:, : NOTE_SECONDS * SAMPLE_RATE]
    with write_atomically(bank) as temporary, temporary.open("wb") as stream:
        np.save(stream, rows)
    return bank


def get_pitched_row(program: int, pitch: float) -> tuple[int, int]:
    """Return the bank's row that is nearest to a note, and the pitch recorded there."""
    index = int(
        np.clip(round((pitch - BANK_PITCHES.start) / BANK_PITCHES.step), 0, len(BANK_PITCHES) - 1)
    )
    return program * len(BANK_PITCHES) + index, BANK_PITCHES[index]


def get_drum_row(kit: int, key: int) -> int:
    kit_index = DRUM_KITS.index(kit) if kit in DRUM_KITS else 0
    key_index = DRUM_KEYS.index(key if key in DRUM_KEYS else 42)
    return 128 * len(BANK_PITCHES) + kit_index * len(DRUM_KEYS) + key_index


Instrument = Callable[[int, int], Array]
"""From a pitch and a number of samples to a sound."""

_NOTE_TIMES = np.arange(NOTE_SECONDS * SAMPLE_RATE, dtype=np.float32) / SAMPLE_RATE
_SOUND_EFFECTS = range(120, 128)


def render_part(part: Part, track: Array, bank: Array | None, rng: np.random.Generator) -> None:
    """Add a drum or pitched part to `track`."""
    drums = part.role == "drums"
    if part.role == "click":
        instrument = _create_metronome(rng)
    elif bank is None or part.program is None:
        instrument = _create_drum_machine(rng) if drums else _create_synthesizer(rng)
    else:
        instrument = (_create_sampled_kit if drums else _create_sampler)(bank, part.program, rng)
    release = int(rng.uniform(0.04, 0.3) * SAMPLE_RATE)
    fade = np.linspace(1, 0, release, dtype=np.float32) ** 2
    longest = (
        len(_NOTE_TIMES) if drums else int(part.notes[:, LENGTH].max() * SAMPLE_RATE) + release
    )
    # Normalize by a typical note (for drums, the snare), then apply drive and low-pass.
    typical = instrument(38 if drums else int(np.median(part.notes[:, PITCH])), SAMPLE_RATE)
    loudness = max(
        float(np.square(typical[: len(typical) // 2048 * 2048]).reshape(-1, 2048).mean(1).max())
        ** 0.5,
        1e-4,
    )
    gain = 10 ** (part.gain_db / 20) * (0.3 if part.program in _SOUND_EFFECTS else 1)
    lowpass_coefficient, drive = rng.choice([0, 0, 0, 0.5, 0.8]), rng.choice([0, 0, 0, 0.7, 2])

    @cache
    def get_note_samples(pitch: int) -> Array:
        samples = instrument(pitch, min(max(longest, 2 * release), len(_NOTE_TIMES))) / loudness
        if drive:
            samples = np.tanh(samples * drive) / np.tanh(drive)
        if lowpass_coefficient:
            samples = signal.lfilter([1 - lowpass_coefficient], [1, -lowpass_coefficient], samples)
        return samples.astype(np.float32)

    levels = (
        gain * part.notes[:, 3] ** 1.5 * rng.lognormal(0, rng.uniform(0.02, 0.2), len(part.notes))
    )
    amplifier = np.zeros_like(track) if part.overdrive else track
    for (start, length, pitch, _, _), level in zip(
        part.notes.tolist(), levels.tolist(), strict=True
    ):
        offset = max(int(start * SAMPLE_RATE), 0)
        samples = get_note_samples(round(pitch))
        if not drums:
            samples = samples[: max(int(length * SAMPLE_RATE), 200) + release]
        samples = samples[: max(len(track) - offset, 0)] * level
        if not drums and len(samples) >= release:
            samples[-release:] *= fade
        amplifier[offset : offset + len(samples)] += samples
    if part.overdrive:
        track += np.tanh(amplifier * np.float32(part.overdrive / gain)) * np.float32(gain)


def _create_sampler(bank: Array, program: int, rng: np.random.Generator) -> Instrument:
    formant_shift, detune = rng.uniform(-3, 5), rng.normal(0, 0.05)

    def render_note(pitch: int, n_samples: int) -> Array:
        row, recorded = get_pitched_row(program, pitch + formant_shift)
        return change_speed(bank[row], 2 ** ((pitch + detune - recorded) / 12), n_samples)

    return render_note


def _create_sampled_kit(bank: Array, kit: int, rng: np.random.Generator) -> Instrument:
    speed = rng.uniform(0.8, 1.15)

    def render_hit(key: int, n_samples: int) -> Array:
        samples = change_speed(bank[get_drum_row(kit, key)], speed, n_samples)
        audible = np.flatnonzero(np.abs(samples) >= 0.004 * np.abs(samples).max())
        return samples[: max(audible[-1], 2048)]

    return render_hit


def _create_metronome(rng: np.random.Generator) -> Instrument:
    decay_seconds = rng.uniform(0.003, 0.03)
    noise = rng.standard_normal(len(_NOTE_TIMES), np.float32) * float(rng.choice([0, 0, 0.3, 1]))
    envelope = np.exp(-_NOTE_TIMES / decay_seconds)

    def render_click(pitch: int, n_samples: int) -> Array:
        tone = np.sin(2 * np.pi * 440 * 2 ** ((pitch - 69) / 12) * _NOTE_TIMES[:n_samples])
        return (tone + noise[:n_samples]) * envelope[:n_samples]

    return render_click


def _create_synthesizer(rng: np.random.Generator) -> Instrument:
    timbre = rng.uniform(0.3, 1, 64) / np.arange(1, 65) ** rng.uniform(0.8, 2.6)
    timbre[1::2] *= rng.choice([0.1, 1, 1])
    attack, decay, sustain = (
        rng.choice([0.003, 0.003, 0.02, 0.1]),
        rng.uniform(0.08, 1),
        rng.uniform(0, 0.8),
    )
    envelope = np.minimum(_NOTE_TIMES / attack, 1) * (
        sustain + (1 - sustain) * np.exp(-_NOTE_TIMES / decay)
    )
    spread = 1 + rng.choice([0, 0.002, 0.008])

    def render_note(pitch: int, n_samples: int) -> Array:
        frequency = 440 * 2 ** ((pitch - 69) / 12)
        period = (
            np.fft.irfft([0, *timbre[: max(int(10_000 / frequency), 1)]], 2048).astype(np.float32)
            * 1024
        )
        phase = np.arange(n_samples) * (frequency * 2048 / SAMPLE_RATE)
        pair = (
            period[phase.astype(np.intp) & 2047]
            + 0.6 * period[(phase * spread).astype(np.intp) & 2047]
        )
        return pair * envelope[:n_samples]

    return render_note


def _create_drum_machine(rng: np.random.Generator) -> Instrument:
    noise = rng.standard_normal(len(_NOTE_TIMES) + 1, np.float32)
    tuning, ring = rng.uniform(0.8, 1.25), rng.uniform(0.6, 1.8)

    def render_hit(key: int, n_samples: int) -> Array:
        if key in (35, 36):
            frequency, tone, hiss, seconds = 52.0, 2.2, 0.02, 0.11
        elif 37 <= key <= 40:
            frequency, tone, hiss, seconds = 190.0, 0.6, 0.9, 0.06
        elif key in (41, 43, 45, 47, 48, 50, 63, 64):
            frequency, tone, hiss, seconds = 90 * 2 ** ((key - 41) / 12), 1.2, 0.05, 0.1
        else:
            frequency, tone, hiss, seconds = (
                0.0,
                0.0,
                0.25,
                {46: 0.12, 49: 0.6, 51: 0.25}.get(key, 0.025),
            )
        times = _NOTE_TIMES[: min(max(int(6 * seconds * ring * SAMPLE_RATE), 2048), n_samples)]
        body = np.sin(2 * np.pi * frequency * tuning * (times + 0.03 * (1 - np.exp(-times * 50))))
        noise_component = noise[: len(times)] if tone else np.diff(noise[: len(times) + 1])
        return (tone * body + hiss * noise_component) * np.exp(-times / (seconds * ring))

    return render_hit


_BLOCK = 256
_EQUALISER_TAPS = 255
_RECORDED_VOICE_PROBABILITY = 0.8


def render_score(
    score: Score,
    banks: Sequence[Array],
    rng: np.random.Generator,
    speakers: Sequence[Speaker] = (),
    backing: Array | None = None,
    *,
    reverb: float = 1.0,
) -> Array:
    """Return a take as mono samples, over `backing` if that is given.

    Without banks, every instrument is a synthesiser, and without speakers, every voice.
    `reverb` scales the level of the reverberation.
    """
    n_samples = int(score.duration * SAMPLE_RATE)
    band, drums, voices = np.zeros((3, -(-n_samples // _BLOCK) * _BLOCK), np.float32)
    speaker = speakers[int(rng.integers(len(speakers)))] if speakers else None
    has_real_voice = rng.random() < _RECORDED_VOICE_PROBABILITY
    for part in score.parts:
        if len(part.notes) == 0:
            continue
        if not part.is_vocal:
            bank = banks[int(rng.integers(len(banks)))] if banks else None
            render_part(part, drums if part.role == "drums" else band, bank, rng)
        elif speaker and part.role == "talk":
            render_speech(part, voices, speaker, rng)
        elif speaker and has_real_voice:
            render_syllables(part, voices, speaker, rng)
        else:
            synthesize_vocals(part, voices, rng)
    if rng.random() < 0.2:
        _apply_sidechain(band, drums, rng)
    band += drums
    if backing is not None:
        band[:n_samples] += backing[:n_samples] * np.float32(rng.uniform(0.6, 1.6))
    if brightness := rng.choice([0, 0.5, 0.8]):  # Speech is duller than a voice on a record
        voices[1:] += np.float32(2 * brightness) * np.diff(voices)
    if rng.random() < 0.3:
        _add_transition_effects(band, score, rng)
    if rng.random() < 0.4:
        delay = int(rng.uniform(0.1, 0.5) * SAMPLE_RATE)
        voices[delay:] += rng.uniform(0.1, 0.35) * voices[:-delay]
    band += voices
    # The equaliser's delay is taken off, or every beat would be 6 ms late.
    filtered = signal.oaconvolve(band, _draw_impulse_response(rng, reverb))[_EQUALISER_TAPS // 2 :]
    mix = _compress_dynamics(filtered[: len(band)], rng)
    if rng.random() < 0.25:
        fade = min(int(rng.uniform(5, 18) * SAMPLE_RATE), n_samples // 8)
        mix[-fade:] *= np.linspace(1, 0, fade, dtype=np.float32) ** 2
    hiss = rng.standard_normal(1 << 17, np.float32) * 10 ** rng.uniform(-4.5, -2.2)
    return (mix + np.resize(hiss, len(mix)))[:n_samples]


def _apply_sidechain(band: Array, drums: Array, rng: np.random.Generator) -> None:
    """Attenuate the other instruments on each kick, as sidechain compression does."""
    kick_level = np.abs(drums.reshape(-1, 64).mean(axis=1)).reshape(-1, _BLOCK // 64).max(axis=1)
    release = rng.uniform(0.8, 0.95)
    envelope = signal.lfilter([1], [1, -release], kick_level**2)
    gain = 1 / (1 + rng.uniform(1, 6) * envelope / (np.percentile(envelope, 95) + 1e-9))
    band.reshape(-1, _BLOCK)[:] *= (gain / gain.mean()).astype(np.float32)[:, None]


def _add_transition_effects(band: Array, score: Score, rng: np.random.Generator) -> None:
    """Low-pass some sections and add a noise riser before others, as in electronic music."""
    edges = (score.levels["structural"].times * SAMPLE_RATE).astype(int)
    level = band[::64].std()
    for start, end in pairwise(edges):
        if end - start < 4 * SAMPLE_RATE:
            continue
        if rng.random() < 0.22:
            low_pass = signal.butter(2, rng.uniform(300, 2000), fs=SAMPLE_RATE, output="sos")
            muffled = signal.sosfilt(low_pass, band[start:end])
            opening = np.linspace(0, rng.choice([0, 0, 1]), end - start) ** 3
            band[start:end] = muffled + (band[start:end] - muffled) * opening
        if rng.random() < 0.4:
            n = int(rng.uniform(0.7, 4) * SAMPLE_RATE)
            band[end - n : end] += (
                rng.normal(0, level * rng.uniform(0.1, 0.5), n) * np.linspace(0, 1, n) ** 3
            )


def _draw_impulse_response(rng: np.random.Generator, reverb: float) -> Array:
    seconds = rng.uniform(0.3, 2.2)
    times = np.arange(int(seconds * SAMPLE_RATE)) / SAMPLE_RATE
    room = signal.lfilter([1], [1, -rng.uniform(0.2, 0.8)], rng.standard_normal(len(times)))
    room *= np.exp(-6.9 * times / seconds) * (times > rng.uniform(0.005, 0.04))
    room *= reverb * rng.uniform(0.08, 0.6) / np.linalg.norm(room)
    room[0] = 1
    corners_hz = [0, 60, 150, 400, 1000, 2500, 5000, 8000, SAMPLE_RATE / 2]
    gains_db = rng.normal(0, 3, len(corners_hz)) + np.linspace(-1, 1, len(corners_hz)) * rng.normal(
        1, 3
    )
    if rng.random() < 0.08:  # An old disc or a phone
        gains_db -= [30, 20, 6, 0, 0, 3, 15, 35, 40]
    equaliser = signal.firwin2(_EQUALISER_TAPS, corners_hz, 10 ** (gains_db / 20), fs=SAMPLE_RATE)
    return signal.fftconvolve(room, equaliser).astype(np.float32)


def _compress_dynamics(mix: Array, rng: np.random.Generator) -> Array:
    blocks = mix.reshape(-1, _BLOCK)
    power = ndimage.uniform_filter1d(np.square(blocks).mean(axis=1), int(rng.uniform(8, 120)))
    loud = np.percentile(power, 90) + 1e-12
    gain = np.maximum(power / loud, rng.uniform(0.02, 0.4)) ** -rng.uniform(0, 0.38) / np.sqrt(loud)
    return (
        0.9 * np.tanh(blocks * (gain * rng.uniform(0.12, 0.5)).astype(np.float32)[:, None]).ravel()
    )
