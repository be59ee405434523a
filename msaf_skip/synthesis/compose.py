"""Random charts and melodies in the forms of pop, rock, hip-hop, dance and strophic songs."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from msaf_skip.annotations.jams_files import read_references
from msaf_skip.datasets.layout import list_tracks
from msaf_skip.datasets.parsers import BillboardSong
from msaf_skip.errors import MsafSkipError
from msaf_skip.segmentation import map_label_to_function
from msaf_skip.synthesis.score import Chart, ChartSection, Chord, Form, Note
from msaf_skip.util.types import Array

_MAJOR = (0, 2, 4, 5, 7, 9, 11)
_DEGREE_WEIGHTS = np.array([5, 2, 1.5, 4, 4, 4, 0.2])
_FAST_TEMPO_PROBABILITY = 0.14  # With fewer fast songs, the network halves their tempo
_POP_METRES = {4: 0.88, 3: 0.11, 2: 0.01}
_BAR_COUNTS = {
    "intro": (1, 2, 2, 4, 4, 4, 4, 8, 8, 8, 16),
    "verse": (8, 8, 8, 8, 8, 12, 16, 16, 16, 10, 6),
    "pre-chorus": (4, 4, 4, 8, 8, 8, 6),
    "chorus": (8, 8, 8, 8, 8, 8, 16, 16, 12, 4, 10),
    "bridge": (4, 8, 8, 8, 12, 16),
    "instrumental": (2, 4, 4, 4, 8, 8, 8, 16),
    "outro": (2, 4, 4, 8, 8, 16),
    "post-chorus": (4, 4, 8, 8),
}


def compose_chart(
    rng: np.random.Generator,
    max_seconds: float = 250,
    form: Form | None = None,
    metres: Mapping[int, float] = _POP_METRES,
) -> Chart:
    """Draw chords and a tempo for `form`, and a form too if none is given.

    `metres` maps each number of beats per bar to its probability.
    """
    beats_per_bar = int(rng.choice(list(metres), p=list(metres.values())))
    bpm = (
        rng.uniform(160, 215)
        if rng.random() < _FAST_TEMPO_PROBABILITY
        else rng.lognormal(np.log(116), 0.23)
    )
    beat_seconds = 60 / float(np.clip(bpm, 62, 215))
    form = form or _draw_form(rng, has_short_bars=beat_seconds * beats_per_bar < 1.4)
    harmony, letters = _draw_harmony(rng, beats_per_bar)
    sections: list[ChartSection] = []
    chords: list[Chord] = []
    modulation_index = len(form) - 3 if rng.random() < 0.06 else len(form)
    for index, (function, n_bars) in enumerate(form):
        phrase = 8 if n_bars > 16 or (n_bars == 16 and beat_seconds < 0.5) else 4
        phrase_starts = list(range(phrase, n_bars - 1, phrase))
        bars = [harmony[function][bar % len(harmony[function])] for bar in range(n_bars)]
        if index >= modulation_index:  # The last sections, a key higher
            bars = [[tuple((note + 2) % 12 for note in chord) for chord in bar] for bar in bars]
        if rng.random() < 0.08:  # A held bar or two, or half of one, before the next section
            bars += [bars[-1][-1:] * int(rng.choice([2, beats_per_bar]))] * int(
                rng.choice([1, 1, 2])
            )
        starts = len(chords) + np.cumsum([0, *map(len, bars)])
        if len(sections) > 2 and starts[-1] * beat_seconds > max_seconds:
            break
        name = function.removeprefix("post-")
        sections.append(ChartSection(letters[function], name, starts.tolist(), phrase_starts))
        chords += [chord for bar in bars for chord in bar]
    lengths = np.full(len(chords), beat_seconds)
    if rng.random() < 0.05:  # A new tempo, at once or by degrees
        since = np.arange(len(chords)) - sections[rng.integers(len(sections))].bars[0]
        lengths *= rng.uniform(0.75, 1.3) ** ((since + 1) / rng.choice([1, 1, 32])).clip(0, 1)
    beat_times = rng.uniform(0.02, 1.2) + np.cumsum([0, *lengths])
    return Chart(sections, chords, beat_times, 3 if rng.random() < 0.1 else 4)


def compose_art_song(rng: np.random.Generator) -> Chart:
    """Draw a short strophic song, whose prelude may return between the stanzas."""
    prelude, stanza, middle = (
        int(rng.choice(bars)) for bars in ([2, 3, 4, 6], [4, 6, 7, 8, 10, 12], [4, 6, 8])
    )
    form: Form = [("intro", prelude)]
    interludes = rng.random()
    for function in rng.permutation(["verse", "bridge", "chorus"])[: rng.integers(1, 3)].tolist():
        for name in ("verse", function):
            form.append((name, stanza if name == "verse" else middle))
            form += [("instrumental", prelude)] * (rng.random() < interludes)
    form += [("verse", stanza)] * (rng.random() < 0.6)
    return compose_chart(rng, 200, [*form, ("outro", prelude)], metres={4: 0.45, 3: 0.3, 2: 0.25})


def apply_rubato(chart: Chart, rng: np.random.Generator, rubato: float) -> Chart:
    """Vary the tempo by about the fraction `rubato`, and slow down at some phrase ends."""
    lengths = np.diff(chart.beat_times)
    knots = rng.normal(0, rubato, len(lengths) // 6 + 2)
    lengths = lengths * np.exp(np.interp(np.arange(len(lengths)) / 6, np.arange(len(knots)), knots))
    for section in chart.sections:
        lengths[section.bars[-1] - 1] *= 1 + rng.exponential(6 * rubato)
        for bar in section.phrase_starts:
            lengths[section.bars[bar] - 1] *= 1 + rng.exponential(2 * rubato)
    return replace(chart, beat_times=chart.beat_times[0] + np.cumsum([0, *lengths]))


def _draw_form(rng: np.random.Generator, *, has_short_bars: bool) -> Form:
    default_bars = {function: int(rng.choice(counts)) for function, counts in _BAR_COUNTS.items()}
    form = []
    for function in _draw_functions(rng):
        n_bars = default_bars[function] * (
            2 if has_short_bars and default_bars[function] <= 8 else 1
        )
        if rng.random() < 0.2:
            n_bars = int(rng.choice([max(n_bars // 2, 2), min(n_bars * 2, 24), n_bars + 4]))
        form.append((function, n_bars))
    return form


def _draw_functions(rng: np.random.Generator) -> list[str]:
    def include_randomly(probability: float, *functions: str) -> list[str]:
        return list(functions) if rng.random() < probability else []

    form = include_randomly(0.93, "intro")
    if rng.random() < 0.12:
        for _ in range(rng.integers(2, 5)):
            form += [
                "verse",
                *include_randomly(0.4, "bridge"),
                *include_randomly(0.6, "instrumental"),
            ]
        return [*form, "verse", *include_randomly(0.8, "outro")]
    pre_chorus, interlude_probability = (
        include_randomly(0.42, "pre-chorus"),
        float(rng.choice([0.1, 0.5, 0.9])),
    )
    form += include_randomly(0.2, "chorus")
    for _ in range(rng.choice([2, 2, 2, 3])):
        form += [
            "verse",
            *include_randomly(0.15, "verse"),
            *pre_chorus,
            "chorus",
            *include_randomly(interlude_probability, "instrumental"),
        ]
    form += (
        include_randomly(0.55, "bridge")
        + include_randomly(0.2, "instrumental")
        + include_randomly(0.2, "verse")
    )
    return (
        form
        + include_randomly(0.3, *pre_chorus)
        + include_randomly(0.85, "chorus")
        + include_randomly(0.3, "chorus")
        + include_randomly(0.7, "outro")
    )


def _draw_harmony(
    rng: np.random.Generator, beats_per_bar: int
) -> tuple[dict[str, list[list[Chord]]], dict[str, str]]:
    """Return each function's loop of bars, and its letter."""
    key, chord_size = int(rng.integers(12)), int(rng.choice([3, 3, 4]))

    def draw_chord() -> Chord:
        degree = rng.choice(7, p=_DEGREE_WEIGHTS / _DEGREE_WEIGHTS.sum())
        shift = int(rng.choice([0, -2, 2, 3], p=[0.92, 0.04, 0.02, 0.02]))
        return tuple((key + shift + _MAJOR[(degree + 2 * k) % 7]) % 12 for k in range(chord_size))

    def draw_loop() -> list[list[Chord]]:
        hold, n_bars = int(rng.choice([1, 1, 1, 2])), int(rng.choice([2, 4, 4, 4, 4, 8, 8]))
        bars = []
        for _ in range(n_bars // hold):
            first = draw_chord()
            second = draw_chord() if rng.random() < 0.25 else first
            bars += [[first if beat < 2 else second for beat in range(beats_per_bar)]] * hold
        if rng.random() < 0.25:  # The second time through ends another way
            bars = bars + bars[:-1] + [[draw_chord()] * beats_per_bar]
        return bars

    main, reuse_probability = draw_loop(), float(rng.choice([1.0, 0.5, 0.0], p=[0.3, 0.3, 0.4]))
    loops = {
        name: main if rng.random() < reuse_probability else draw_loop() for name in _BAR_COUNTS
    }
    for name in ("intro", "instrumental", "outro"):
        loops[name] = loops[str(rng.choice(["verse", "chorus", "intro", name]))]
    if rng.random() < 0.7:
        loops["post-chorus"] = loops["chorus"]
    letters = dict(zip(_BAR_COUNTS, "IABCDEOP", strict=True))
    for name in ("instrumental", "outro"):
        if loops[name] is loops["intro"]:
            letters[name] = "I"
    return loops, letters


_BAR_SECONDS = np.geomspace(1.3, 3.6, 400)
_MIN_SECTIONS = 4


def read_forms(dataset: Path) -> list[Form]:
    """Return the form of each song of a data set whose references name all their sections."""
    forms = []
    for track in list_tracks(dataset):
        if track.reference is None:
            continue
        sections = read_references(track.reference)["structural"]
        sections_with_roles = [
            (_map_label_to_role(label), seconds)
            for label, seconds in zip(sections.labels, np.diff(sections.times), strict=True)
            if seconds > 2 and label.lower() not in ("silence", "end", "unannotated")
        ]
        if len(sections_with_roles) >= _MIN_SECTIONS and all(
            role for role, _ in sections_with_roles
        ):
            lengths = np.array([seconds for _, seconds in sections_with_roles])
            bars = np.rint(lengths / _estimate_bar_seconds(lengths)).clip(1, 32).astype(int)
            forms.append(
                list(
                    zip((str(role) for role, _ in sections_with_roles), bars.tolist(), strict=True)
                )
            )
    if not forms:
        raise MsafSkipError(f"{dataset}: no references with labels such as verse and chorus")
    return forms


def _map_label_to_role(label: str) -> str | None:
    return "post-chorus" if label.lower().startswith("post") else map_label_to_function(label)


def _estimate_bar_seconds(lengths: Array) -> float:
    """Return the bar length that best divides `lengths` into whole bars and groups of four."""
    bars = lengths[:, None] / _BAR_SECONDS
    scores = np.cos(2 * np.pi * bars) + np.cos(np.pi * bars / 2)
    return float(_BAR_SECONDS[scores.sum(axis=0).argmax()])


_REGISTER = {"chorus": 4, "pre-chorus": 2, "bridge": 3}


def compose_melody(
    chart: Chart,
    section: ChartSection,
    seed: list[int],
    rng: np.random.Generator,
    *,
    center_pitch: float,
    rap: bool,
) -> list[Note]:
    """Return a section's notes, in beats.

    `seed` fixes the melody, which sections of one letter share. `rng` draws the variations.
    """
    melody_rng = np.random.default_rng(seed)
    line_bars = int(melody_rng.choice([1, 2, 2, 2, 4]))
    step = 1 / chart.steps_per_beat
    if not rap and chart.steps_per_beat == 4 and melody_rng.random() < 0.7:
        step = 0.5
    density = melody_rng.uniform(0.65, 0.95) if rap else melody_rng.uniform(0.35, 0.9)
    pickup = float(
        melody_rng.choice(
            [0, -0.5, -1, -1.5, -2, 0.5, 1], p=[0.3, 0.2, 0.14, 0.05, 0.04, 0.19, 0.08]
        )
    )
    sung_fraction = melody_rng.uniform(0.8, 0.98) if rap else melody_rng.uniform(0.55, 0.95)
    center_pitch += _REGISTER.get(section.function, 0) * melody_rng.uniform(
        0, 1.6
    ) + melody_rng.normal(0, 1.5)
    motifs = [(0, 0, 0, 1), (0, 1, 0, 1), (0, 1, 0, 2), (0, 0, 1, 2), (0, 1, 2, 3)][
        melody_rng.integers(5)
    ]
    same_words = section.function in ("chorus", "pre-chorus")
    variation = 0.02 if same_words else 0.5 if rap else 0.12
    velocity = melody_rng.uniform(0.65, 1.0) + 0.15 * (section.function == "chorus")
    scale = [pitch for pitch, _ in Counter(sum(chart.chords, ())).most_common(7)]
    notes: list[Note] = []
    for line, bar in enumerate(range(0, section.n_bars - line_bars // 2, line_bars)):
        motif = np.random.default_rng([*seed, motifs[line % 4], line // 8])
        words = np.random.default_rng([*seed, 99, line % 4]) if same_words else rng
        syllable = int(words.integers(10_000))  # Consecutive syllables form a real phrase
        span: float = section.bars[min(bar + line_bars, section.n_bars)] - section.bars[bar]
        if bar + line_bars >= section.n_bars and melody_rng.random() < 0.4:
            span *= 0.7
        slots = np.arange(0, span * sung_fraction * motif.uniform(0.85, 1.03), step)
        contour = center_pitch + np.cumsum(motif.normal(0, 1.6, 512)).clip(-7, 7)
        sounded = (motif.random(512)[: len(slots)] < density) ^ (
            rng.random(len(slots)) < variation * 0.4
        )
        sounded[0] = True
        starts = section.bars[bar] + pickup + slots[sounded]
        lengths = np.diff(
            starts, append=starts[-1] + step + (not rap) * motif.uniform(0, 0.2 * span)
        )
        for start, length, target_pitch in zip(
            starts, lengths, contour[np.flatnonzero(sounded)], strict=True
        ):
            if rap:
                pitch, length = center_pitch - 9 + rng.normal(0, 1.5), min(length, 0.5)
            else:
                allowed = chart.get_chord(start + 0.5) if length >= 1 or start % 2 == 0 else scale
                pitch = _find_nearest_pitch(
                    target_pitch + (rng.random() < variation) * rng.normal(0, 2), tuple(allowed)
                )
            notes.append((start, length, pitch, velocity, syllable := syllable + 1))
    return notes


def _find_nearest_pitch(target_pitch: float, pitch_classes: tuple[int, ...]) -> int:
    pitches = (pitch + 12 * round((target_pitch - pitch) / 12) for pitch in pitch_classes)
    return min(pitches, key=lambda pitch: abs(pitch - target_pitch))


_SYMBOL = re.compile(r"([A-G])([b#]?):(\w*)")
_QUALITIES = (
    ("min7", (0, 3, 7, 10)), ("min9", (0, 3, 7, 10)), ("min", (0, 3, 7)), ("maj7", (0, 4, 7, 11)),
    ("maj6", (0, 4, 7, 9)), ("maj", (0, 4, 7)), ("sus4", (0, 5, 7)), ("sus2", (0, 2, 7)),
    ("dim", (0, 3, 6)), ("hdim", (0, 3, 6, 10)), ("aug", (0, 4, 8)), ("5", (0, 7)),
    ("11", (0, 5, 7, 10)), ("13", (0, 4, 9, 10)), ("1", (0,)), ("", (0, 4, 7, 10)),
)  # fmt: skip


def convert_billboard_chart(song: BillboardSong, rng: np.random.Generator) -> Chart:
    """Keep the song's form, chords and phrase lengths, in another key and tempo."""
    count, unit = map(int, song.header.get("metre", "4/4").split("/"))
    compound = unit == 8 and count % 3 == 0
    beats_per_bar = count // 3 if compound else count
    transposition = int(rng.integers(12))
    sections: list[ChartSection] = []
    chords: list[Chord] = []
    beat_seconds: list[float] = []
    chord: Chord = (transposition,)
    for phrase in (phrase for phrase in song.phrases if phrase.bars):
        bars = [len(chords)]
        for symbols in phrase.bars:
            metre = re.fullmatch(r"\((\d+)/(\d+)\)", symbols[0]) if symbols else None
            n_beats = (
                max(int(metre[1]) // (3 if compound else int(metre[2]) // 4 or 1), 1)
                if metre
                else beats_per_bar
            )
            symbols = symbols[bool(metre) :] or ["."]
            for beat in range(n_beats):
                chord = (
                    _parse_chord(symbols[beat * len(symbols) // n_beats], transposition) or chord
                )
                chords.append(chord)
            bars.append(len(chords))
        beat_seconds += [(phrase.end - phrase.start) / (bars[-1] - bars[0])] * (bars[-1] - bars[0])
        if phrase.starts_section or not sections:
            function = map_label_to_function(phrase.function) or "instrumental"
            sections.append(ChartSection(phrase.letter.rstrip("'"), function, bars))
        else:
            last = sections[-1]
            sections[-1] = replace(
                last, bars=last.bars + bars[1:], phrase_starts=[*last.phrase_starts, last.n_bars]
            )
    beat_times = rng.uniform(0.02, 1) + np.cumsum([0, *beat_seconds]) * rng.uniform(0.85, 1.1)
    return Chart(sections, chords, beat_times, 3 if compound else 4)


def _parse_chord(symbol: str, transposition: int) -> Chord | None:
    if not (match := _SYMBOL.match(symbol)):
        return None
    root = "C D EF G A B".index(match[1]) + {"b": -1, "#": 1, "": 0}[match[2]] + transposition
    intervals = next(intervals for name, intervals in _QUALITIES if match[3].startswith(name))
    return tuple((root + interval) % 12 for interval in intervals)
