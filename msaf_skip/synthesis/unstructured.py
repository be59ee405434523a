"""Scores without sections, which teach voice activity, speech and beats."""

from dataclasses import replace

import numpy as np

from msaf_skip.annotations.intervals import UNANNOTATED
from msaf_skip.audio.decode import SAMPLE_RATE
from msaf_skip.segmentation import Segmentation
from msaf_skip.synthesis.arrange import arrange_chart, generate_unmetered_parts
from msaf_skip.synthesis.compose import compose_chart
from msaf_skip.synthesis.score import Part, Score
from msaf_skip.synthesis.vocals import change_speed
from msaf_skip.util.types import Array

_BACKING_SECONDS = 100
_LOOP_METRES = {4: 0.6, 3: 0.16, 2: 0.02, 5: 0.09, 6: 0.04, 7: 0.09}


def make_unannotated_levels(duration: float) -> dict[str, Segmentation]:
    return {"structural": Segmentation(np.array([0, duration]), [UNANNOTATED])}


def generate_unmetered_audio(rng: np.random.Generator) -> Score:
    """Return about a minute of speech, drones or random notes, with no beat."""
    duration = rng.uniform(40, 70)
    parts = generate_unmetered_parts(duration, rng)
    return Score(parts, make_unannotated_levels(duration), np.zeros((0, 2)))


def generate_speech(rng: np.random.Generator) -> Score:
    """Return about a minute of speech alone."""
    duration = rng.uniform(40, 70)
    parts = generate_unmetered_parts(duration, rng, kinds=["talk"])
    return Score(parts, make_unannotated_levels(duration), np.zeros((0, 2)))


def generate_a_cappella(rng: np.random.Generator) -> Score:
    """Return unaccompanied singing, the nearest negative example of speech."""
    score = arrange_chart(compose_chart(rng, 80), rng, "band")
    singers = [part for part in score.parts if part.role == "voice"]
    return Score(singers, make_unannotated_levels(score.duration))


def generate_drum_track(rng: np.random.Generator) -> Score:
    """Return a song's drums alone, from their first bar. Half are cut to a short loop."""
    while True:
        chart = compose_chart(rng, 100, metres=_LOOP_METRES)
        score = arrange_chart(chart, rng, str(rng.choice(["band", "heavy", "electronic"])))
        drums = [part for part in score.parts if part.role == "drums" and len(part.notes)]
        onsets = np.sort(np.concatenate([[], *(part.intervals[:, 0] for part in drums)]))
        # The longest passage without a rest, since a rest has no audible beat.
        passage = max(np.split(onsets, np.flatnonzero(np.diff(onsets) > 2.5) + 1), key=len)
        if len(passage) > 1 and passage[-1] - passage[0] > 20:
            break
    assert score.beats is not None
    downbeats = score.beats[score.beats[:, 1] == 1, 0]
    start = downbeats[np.searchsorted(downbeats, passage[0] - 0.1)]
    start = max(start - float(rng.choice([0, rng.uniform(0, 1)])), 0)
    end = min(passage[-1], start + float(rng.choice([rng.uniform(6, 20), 70])))
    return Score(drums, make_unannotated_levels(score.duration), score.beats).crop(start, end)


def generate_click_track(rng: np.random.Generator) -> Score:
    """Return a metronome whose downbeat is louder, higher or both. Some change their tempo."""
    beats_per_bar = int(rng.choice(range(2, 8), p=[0.1, 0.22, 0.3, 0.14, 0.1, 0.14]))
    bar_count = int(rng.integers(40, 110)) // beats_per_bar
    periods = np.full(bar_count, 60 / rng.uniform(60, 190))
    if rng.random() < 0.2:
        periods[bar_count // 2 :] *= rng.uniform(0.75, 1.3)
    first_beat = float(rng.choice([0, rng.uniform(0, 1)]))
    times = first_beat + np.cumsum([0, *periods.repeat(beats_per_bar)])
    positions = (np.arange(len(times) - 1) + rng.choice([0, 0, 1, 2])) % beats_per_bar + 1
    is_louder, is_higher = [(True, False), (False, True), (True, True)][rng.integers(3)]
    notes = np.column_stack(
        (
            times[:-1],
            np.full(len(positions), 0.1),
            rng.integers(70, 98) + (positions == 1) * is_higher * rng.integers(4, 13),
            np.where(is_louder & (positions > 1), rng.uniform(0.35, 0.7), 1),
            np.zeros(len(positions)),
        )
    )
    beats = np.column_stack((times[:-1], positions))
    return Score([Part("click", None, notes)], make_unannotated_levels(times[-1]), beats)


def add_singers(recording: Array, rng: np.random.Generator, *, sung: bool) -> tuple[Score, Array]:
    """Return a score of singers, if `sung`, and an excerpt of `recording` at unit power."""
    sample_count = _BACKING_SECONDS * SAMPLE_RATE
    start = rng.integers(max(len(recording) - sample_count, 0) + 1)
    backing = change_speed(recording[start:], rng.uniform(0.85, 1.18), sample_count)
    duration = len(backing) / SAMPLE_RATE
    score = Score([], make_unannotated_levels(duration))
    if sung:
        parts = arrange_chart(compose_chart(rng, duration + 30), rng).parts
        singers = [part for part in parts if part.role in ("voice", "rap")]
        score = replace(score, parts=singers).crop(0, duration)
    return score, backing / (backing.std() + 1e-6)
