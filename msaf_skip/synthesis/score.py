"""Symbolic songs: the chart that is arranged, the score that is rendered, and its ground truth."""

import json
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from msaf_skip.segmentation import Segmentation
from msaf_skip.util.files import write_text
from msaf_skip.util.types import Array

Chord = tuple[int, ...]
"""Pitch classes, root first."""

Form = list[tuple[str, int]]
"""Each section's function and its number of bars."""

START, LENGTH, PITCH, VELOCITY, SYLLABLE = range(5)
Note = tuple[float, float, float, float, float]
BREATH_SECONDS = 0.4
"""A shorter gap between two notes or words counts as voiced."""
_SPEECH_PAUSE_SECONDS = 2.5


@dataclass(frozen=True)
class Part:
    """The notes of one instrument or singer.

    `role` is "drums", "voice", "rap", "talk", "click" or "pitched". `program` is the General MIDI
    program, or None for a synthesizer. `notes` has the columns `START` to `SYLLABLE`, in seconds.
    """

    role: str
    program: int | None
    notes: Array
    gain_db: float = 0.0
    overdrive: float = 0.0

    @property
    def is_vocal(self) -> bool:
        return self.role in ("voice", "rap", "talk")

    @property
    def is_speech(self) -> bool:
        return self.role == "talk"

    @property
    def intervals(self) -> Array:
        """Each note's start and end, shape (notes, 2)."""
        return np.cumsum(self.notes[:, [START, LENGTH]], axis=1)


@dataclass(frozen=True)
class ChartSection:
    """A section of a chart. `bars` has the beat index of each bar, and then of the end."""

    letter: str
    function: str
    bars: list[int]
    phrase_starts: list[int] = field(default_factory=list)
    """The indices into `bars`, other than 0, at which a phrase begins."""

    @property
    def n_bars(self) -> int:
        return len(self.bars) - 1


@dataclass(frozen=True)
class Chart:
    """A form, a chord for every beat, and the beat times. `parts` need no arranging."""

    sections: list[ChartSection]
    chords: list[Chord]
    beat_times: Array
    steps_per_beat: int = 4
    parts: list[Part] = field(default_factory=list)

    def to_seconds(self, beats: Array | list[int]) -> Array:
        return np.interp(beats, np.arange(len(self.beat_times)), self.beat_times)

    def get_chord(self, beat: float) -> Chord:
        return self.chords[min(max(int(beat), 0), len(self.chords) - 1)]

    @property
    def beats(self) -> Array:
        """Each beat's time and its position in the bar, shape (beats, 2)."""
        bars = [bar for section in self.sections for bar in pairwise(section.bars)]
        positions = [position + 1 for start, end in bars for position in range(end - start)]
        return np.column_stack((self.beat_times[: len(positions)], positions))

    def build_levels(self, duration: float) -> dict[str, Segmentation]:
        """Return the sections and the phrases, the last of each running on to `duration`."""
        sections = [(section.bars[0], section) for section in self.sections]
        phrases = [
            (section.bars[bar], section)
            for section in self.sections
            for bar in (0, *section.phrase_starts)
        ]
        return {
            level: Segmentation(
                np.array([0, *self.to_seconds([beat for beat, _ in starts[1:]]), duration]),
                [section.function for _, section in starts],
                [section.letter for _, section in starts],
            )
            for level, starts in (("structural", sections), ("extended", phrases))
        }


@dataclass(frozen=True)
class Score:
    """The parts to render, and their ground truth. `beats` is as `Chart.beats`, or None."""

    parts: list[Part]
    levels: dict[str, Segmentation]
    beats: Array | None = None

    @property
    def duration(self) -> float:
        return self.levels["structural"].duration

    @property
    def sung(self) -> list[list[float]]:
        """The intervals with a voice, in seconds."""
        intervals = [part.intervals for part in self.parts if part.is_vocal]
        return merge_intervals(np.vstack([np.zeros((0, 2)), *intervals]), BREATH_SECONDS)

    @property
    def spoken(self) -> list[list[float]]:
        """The intervals of speech with no other sound, in seconds."""
        speech, others = (
            np.vstack([np.zeros((0, 2)), *(p.intervals for p in self.parts if p.is_speech == flag)])
            for flag in (True, False)
        )
        overlaps = (speech[:, :1] < others[:, 1]) & (speech[:, 1:] > others[:, 0])
        return merge_intervals(speech[~overlaps.any(axis=1)], _SPEECH_PAUSE_SECONDS)

    def crop(self, start: float, end: float) -> Score:
        """Return the excerpt from `start` to `end` seconds. Sections under 1 s are absorbed."""
        parts = []
        for part in self.parts:
            intervals = part.intervals.clip(start, end) - start
            notes = part.notes.copy()
            notes[:, START], notes[:, LENGTH] = intervals[:, 0], np.diff(intervals)[:, 0]
            parts.append(replace(part, notes=notes[notes[:, LENGTH] > 0]))
        levels = {}
        for name, level in self.levels.items():
            first, last = np.searchsorted(level.times[1:-1], [start + 1, max(end - 1, start + 1)])
            times = np.array([start, *level.times[first + 1 : last + 1], end]) - start
            letters = level.letters and level.letters[first : last + 1]
            levels[name] = Segmentation(times, level.labels[first : last + 1], letters)
        beats = self.beats
        if beats is not None:
            beats = beats[(beats[:, 0] >= start) & (beats[:, 0] < end)] - [start, 0]
        return Score(parts, levels, beats)


def merge_intervals(intervals: Array, max_gap: float) -> list[list[float]]:
    """Join intervals that overlap or are at most `max_gap` seconds apart."""
    merged: list[list[float]] = []
    for start, end in sorted(intervals.tolist()):
        if not merged or start > merged[-1][1] + max_gap:
            merged.append([start, end])
        merged[-1][1] = max(merged[-1][1], end)
    return merged


@dataclass(frozen=True)
class Performance:
    """Ground truth that a reference does not hold.

    `sung` has the intervals with any voice, and `spoken` those of speech alone, in seconds.
    """

    sung: list[list[float]]
    is_unmetred: bool = False
    spoken: list[list[float]] = field(default_factory=list)


def get_performance_path(dataset: Path, track_id: str) -> Path:
    return dataset / "performances" / f"{track_id}.json"


def write_performance(dataset: Path, track_id: str, performance: Performance) -> None:
    write_text(get_performance_path(dataset, track_id), json.dumps(asdict(performance)))


def read_performance(dataset: Path, track_id: str) -> Performance | None:
    path = get_performance_path(dataset, track_id)
    return Performance(**json.loads(path.read_bytes())) if path.exists() else None
