"""Reading a MIDI file and its .lab file as a score, and as a chart if it needs an arrangement."""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import mido
import numpy as np

from msaf_skip.errors import MsafSkipError
from msaf_skip.segmentation import SUNG, Segmentation, map_label_to_function
from msaf_skip.synthesis.arrange import arrange_chart
from msaf_skip.synthesis.score import (
    LENGTH,
    PITCH,
    START,
    SYLLABLE,
    VELOCITY,
    Chart,
    ChartSection,
    Chord,
    Part,
    Score,
)
from msaf_skip.util.types import Array

_TRIADS = [(root, (root + third) % 12, (root + 7) % 12) for root in range(12) for third in (4, 3)]
_VOLUME, _EXPRESSION, _PEDAL = 7, 11, 64
_DRUM_CHANNEL = 9
_MIN_SUNG_NOTE_RATE = 0.7


@dataclass(frozen=True)
class MidiSong:
    """A MIDI file's parts and the times of its quarter notes. A melody has the role "voice"."""

    parts: list[Part]
    quarter_times: Array

    @property
    def has_drums(self) -> bool:
        return any(part.role == "drums" for part in self.parts)

    @property
    def melody(self) -> Array:
        return np.vstack(
            [np.empty((0, 5)), *(part.notes for part in self.parts if part.role == "voice")]
        )


def read_midi(path: Path) -> MidiSong:
    try:
        file = mido.MidiFile(path, clip=True)
    except (OSError, EOFError, ValueError, KeyError) as error:
        raise MsafSkipError(f"{path}: not a readable MIDI file: {error}") from error
    events = sorted(
        (
            (tick, "melo" in track.name.lower(), message)
            for track in file.tracks
            for tick, message in zip(
                np.cumsum([message.time for message in track]).tolist(), track, strict=True
            )
        ),
        key=lambda event: event[0],
    )
    ticks, times, tempo = [0], [0.0], 500_000
    programs: dict[int, int] = defaultdict(int)
    controls = defaultdict(lambda: {_VOLUME: 100, _EXPRESSION: 127, _PEDAL: 0})  # type: ignore[var-annotated]
    notes = defaultdict(list)
    active_notes: dict[tuple[int, int], list[float]] = {}
    pedalled: dict[int, list[list[float]]] = defaultdict(list)
    for tick, is_melody, message in events:
        now = times[-1] + (tick - ticks[-1]) * tempo / 1e6 / file.ticks_per_beat
        ticks.append(tick)
        times.append(now)
        ended = []
        if message.type == "set_tempo":
            tempo = message.tempo
        elif message.type == "program_change":
            programs[message.channel] = message.program
        elif message.type == "control_change":
            controls[message.channel][message.control] = message.value
            if message.control == _PEDAL and message.value < 64:
                ended = pedalled.pop(message.channel, [])
        elif message.type in ("note_on", "note_off"):
            channel, control = message.channel, controls[message.channel]
            if held := active_notes.pop((channel, message.note), None):
                (pedalled[channel] if control[_PEDAL] >= 64 and not is_melody else ended).append(
                    held
                )
            if message.type == "note_on" and message.velocity:
                velocity = (
                    message.velocity * control[_VOLUME] * control[_EXPRESSION] / (100 * 100 * 127)
                )
                active_notes[channel, message.note] = note = [now, 1.0, message.note, velocity, 0]
                role = "drums" if channel == _DRUM_CHANNEL else "voice" if is_melody else "pitched"
                notes[role, programs[channel], channel].append(note)
        for note in ended:
            note[LENGTH] = now - note[START]
    parts = [
        Part(role, program, np.array(rows, float)) for (role, program, _), rows in notes.items()
    ]
    return MidiSong(
        parts, np.interp(np.arange(0, ticks[-1] + 1, file.ticks_per_beat), ticks, times)
    )


def randomize_performance(
    song: MidiSong, sections: Segmentation, rng: np.random.Generator
) -> Score:
    """Return one take: another key, tempo and balance, mostly with a singer and a band."""
    time_scale, transposition = rng.uniform(0.85, 1.15), rng.integers(-4, 5)
    parts = []
    for part in song.parts:
        notes = part.notes * [time_scale, time_scale, 1, 1, 1]
        notes[:, START] += rng.normal(0, rng.uniform(0, 0.01), len(notes))
        notes[:, PITCH] += transposition * (part.role != "drums")
        if part.role == "voice" and rng.random() < 0.85:
            notes[:, PITCH] -= 12 * round((np.median(notes[:, PITCH]) - rng.uniform(54, 68)) / 12)
            notes[:, VELOCITY] = np.sqrt(
                notes[:, VELOCITY] / np.median(notes[:, VELOCITY]).clip(1e-3)
            )
            notes[:, SYLLABLE] = rng.integers(10_000, size=len(notes))
            parts.append(Part("voice", None, notes, rng.normal(1, 3)))
        elif len(song.parts) < 6 or part.role != "pitched" or rng.random() < 0.85:
            role = "drums" if part.role == "drums" else "pitched"
            parts.append(
                Part(role, part.program, notes, rng.normal(-5 if part.role == "pitched" else 2, 3))
            )
    performed = MidiSong(parts, song.quarter_times * time_scale)
    sections = replace(sections, times=sections.times * time_scale)
    chart = (
        None if song.has_drums or not len(performed.melody) else _infer_chart(performed, sections)
    )
    if chart is None:
        return Score(
            parts, {"structural": _relabel_unsung_sections(sections, song.melody * time_scale)}
        )
    if rng.random() < 0.25:
        return Score(
            parts, chart.build_levels(max(sections.duration, chart.beat_times[-1])), chart.beats
        )
    return arrange_chart(chart, rng)


def _relabel_unsung_sections(sections: Segmentation, melody: Array) -> Segmentation:
    """Rename unsung sections: RWC calls its interludes "bridge", "pre-chorus" or "post-chorus"."""
    if not len(melody):
        return sections
    rates = np.histogram(melody[:, START], sections.times)[0] / np.diff(sections.times)
    labels = [
        "instrumental"
        if map_label_to_function(label) in SUNG and rate < _MIN_SUNG_NOTE_RATE
        else label
        for label, rate in zip(sections.labels, rates, strict=True)
    ]
    return replace(sections, labels=labels)


def _infer_chart(song: MidiSong, phrases: Segmentation) -> Chart | None:
    """Lay bars over the labelled phrases, if most of them last whole bars of 4/4."""
    quarters = np.arange(len(song.quarter_times))
    first = int(phrases.labels[0] == "silence")
    edges = np.interp(phrases.times[first:], song.quarter_times, quarters)
    lengths = np.diff(edges)
    if len(lengths) < 4 or np.mean(np.abs(lengths / 4 - np.round(lengths / 4)) < 0.02) < 0.6:
        return None
    functions = _infer_functions(song.melody, phrases)
    beats = [edges[0]]
    sections: list[ChartSection] = []
    for letter, start, end in zip(phrases.labels[first:], edges[:-1], edges[1:], strict=True):
        n_beats, first_beat = max(round(end - start), 1), len(beats) - 1
        beats += np.linspace(start, end, n_beats + 1)[1:].tolist()
        bars = [*range(first_beat, first_beat + n_beats, 4), first_beat + n_beats]
        phrase_starts = list(range(4, len(bars) - 3, 4))
        if sections and sections[-1].letter == letter and sections[-1].n_bars + len(bars) <= 16:
            before = sections.pop()  # A short phrase and its repeat make one section
            phrase_starts = [
                *before.phrase_starts,
                *(before.n_bars + bar for bar in (0, *phrase_starts)),
            ]
            bars = before.bars[:-1] + bars
        sections.append(ChartSection(letter, functions[letter], bars, phrase_starts))
    beat_times = np.interp(beats, quarters, song.quarter_times)
    return Chart(
        sections, _estimate_chords(song, sections, beat_times), beat_times, parts=song.parts
    )


def _infer_functions(melody: Array, phrases: Segmentation) -> dict[str, str]:
    """Map phrase letters to functions: the highest repeated sung phrase is the chorus."""
    pitches: dict[str, list[float]] = defaultdict(list)
    for letter, (start, end) in zip(phrases.labels, phrases.intervals, strict=True):
        inside = melody[(melody[:, START] >= start) & (melody[:, START] < end), PITCH]
        pitches[letter] += inside.tolist() if len(inside) > (end - start) / 2 else []
    sung = [
        letter for letter, pitch_weights in pitches.items() if pitch_weights and letter.isupper()
    ]
    functions = dict.fromkeys(pitches, "instrumental") | {"i": "intro", "o": "outro"}
    functions |= {
        letter: "pre-chorus" if phrases.labels.count(letter) > 1 and letter != "X" else "bridge"
        for letter in sung
    }
    repeated = [letter for letter in sung[1:] if functions[letter] == "pre-chorus"]
    if repeated:
        functions[max(repeated, key=lambda letter: np.mean(pitches[letter]))] = "chorus"
    return functions | dict.fromkeys(sung[:1], "verse")


def _estimate_chords(
    song: MidiSong, sections: list[ChartSection], beat_times: Array
) -> list[Chord]:
    """Return the triad that best fits each half bar."""
    notes = np.vstack([part.notes for part in song.parts if part.role != "voice"] or [song.melody])
    ends = notes[:, START] + notes[:, LENGTH]
    weights = np.where(notes[:, PITCH] < 52, 2, 1)
    chords: list[Chord] = []
    for section in sections:
        for beat in range(section.bars[0], section.bars[-1], 2):
            last = min(beat + 2, section.bars[-1])
            overlap = np.minimum(ends, beat_times[last]) - np.maximum(
                notes[:, START], beat_times[beat]
            )
            pitch_weights = np.bincount(
                notes[:, PITCH].astype(int) % 12, overlap.clip(0) * weights, 12
            )
            best = max(_TRIADS, key=lambda triad: pitch_weights[list(triad)] @ [1.2, 1, 1])
            chords += [best if pitch_weights.any() or not chords else chords[-1]] * (last - beat)
    return chords
