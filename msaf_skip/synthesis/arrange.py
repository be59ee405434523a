"""Arranging a chart as a score: the patterns of each instrument, and the transitions.

Every boundary cue (a fill, a crash, a break, a new instrument) is sometimes omitted, and sometimes
occurs inside a section, so that a network cannot rely on any one of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from msaf_skip.segmentation import SUNG
from msaf_skip.synthesis.compose import apply_rubato, compose_melody
from msaf_skip.synthesis.mixing import DRUM_KITS
from msaf_skip.synthesis.score import LENGTH, START, Chart, ChartSection, Note, Part, Score

KICK, SNARE, CLOSED_HAT, OPEN_HAT, CRASH = 36, 38, 42, 46, 49
TOMS = (50, 48, 47, 45, 43, 41)

# The onsets of each stock pattern, in sixteenths of a bar.
_GRIDS = {
    "kick": ("x.......x.......", "x.......x.x.....", "x.....x.x.......", "x...x...x...x...",
             "x...x...x...x...", "x.....x...x.....", "x..x....x.x.....", "x.........x.....",
             "x......x..x.....", "x..x..x...x.....", "x..............."),
    "snare": ("....x.......x...", "....x.......x...", "....x.......x...", "........x.......",
              "...x..x....x..x.", "....x..x....x...", "............x...", "....x...x...x..."),
    "hats": ("x.x.x.x.x.x.x.x.", "x.x.x.x.x.x.x.x.", "xxxxxxxxxxxxxxxx", "x...x...x...x...",
             "..x...x...x...x.", "x.xxx.xxx.xxx.xx"),
    "percussion": ("xxxxxxxxxxxxxxxx", "....x.......x...", "x..x..x...x.x...", "x.x.x.x.x.x.x.x."),
    "bass": ("x...............", "x.......x.......", "x.....x.x.......", "x.x.x.x.x.x.x.x.",
             "x...x...x...x...", "..x...x...x...x.", "x..x..x.x..x..x.", "x.....x...x....."),
    "chords": ("x...............", "x.......x.......", "x...x...x...x...", "x.x.x.x.x.x.x.x.",
               "x...x.x...x.x.x.", "..x...x...x...x.", "x..x..x.x..x..x.", "....x.......x...",
               "x.....x.........", "x.xxx.xx.xxxx.xx", "....x...x...x...", "..xx..xx..xx..xx"),
    "guitar": ("x.x.x.x.x.x.x.x.", "xxxxxxxxxxxxxxxx", "x.xxx.xxx.xxx.xx", "x.....x.x.......",
               "x...............", "x..x..x...x.x.x.", "xx.xx.xx.x.xx.x."),
    "pad": ("x...............",),
    "arpeggio": ("x.x.x.x.x.x.x.x.", "xxxxxxxxxxxxxxxx", "x..x..x.x..x..x.", "x.x.x.x.x......."),
    "riff": ("x..x..x...x.x...", "........x.x.x.x.", "x.x...x.........", "..x.x.x...x....."),
}  # fmt: skip
# Kick, snare and hats that belong together, and the tempos at which they are played.
_GROOVES = (
    ((112, 215), "x...x...x...x...", "....x.......x...", "..x...x...x...x."),  # house, hardcore
    ((112, 215), "x...x...x...x...", "....x.......x...", "xxxxxxxxxxxxxxxx"),  # techno
    ((84, 125), "x...x...x...x...", "...x..x....x..x.", "x.x.x.x.x.x.x.x."),  # dembow
    ((155, 190), "x.........x.....", "....x.......x...", "x.x.x.x.x.x.x.x."),  # drum and bass
    ((100, 175), "x.x.......xx....", "....x..x.x..x..x", "x.x.x.x.x.x.x.x."),  # a breakbeat
    ((125, 165), "x.....x.......x.", "........x.......", "x.x.x.xxx.x.xxxx"),  # trap
    ((70, 105), "x......x..x.....", "....x.......x...", "x.x.x.x.x.x.x.x."),  # boom bap
    ((125, 140), "x......x..x.....", "....x.......x...", "..xx..x...xx..x."),  # two-step
    ((100, 215), "xxxxxxxxxxxxxxxx", "....x.......x...", "x...x...x...x..."),  # double kick
    ((120, 215), "x.xxx.xxx.xxx.xx", "....x.......x...", "x...x...x...x..."),  # a gallop
    ((112, 205), "x...x...x...x...", "..x...x...x...x.", "x...x...x...x..."),  # thrash, polka
    ((165, 215), "x.......x.......", "....x.......x...", "x...x...x...x..."),  # the same, slower
    ((150, 215), "x.....x...x.....", "....x.......x...", "x...x...x...x..."),  # a d-beat
    ((130, 215), "x.......x.x.....", "....x.......x...", "x.x.x.x.x.x.x.x."),  # punk
    ((62, 180), "x.....x.x.......", "....x.......x...", "x.x.x.x.x.x.x.x."),  # rock
    ((85, 120), "x..x..x...x..x..", "....x..x.x..x...", "xxxxxxxxxxxxxxxx"),  # funk
    ((120, 170), "........x.......", "........x.......", "x.xxx.xxx.xxx.xx"),  # one drop
    ((100, 180), "x.....x.x.....x.", "x..x..x...x..x..", "x.x.x.x.x.x.x.x."),  # bossa nova
)
# The probability that a random rhythm has an onset on each sixteenth.
_ONSET_PROBABILITIES = np.array([9, 1, 4, 3, 6, 1, 6, 2, 7, 1, 5, 3, 6, 1, 5, 2]) / 9
_DRUM_KEYS = {
    "kick": (KICK, KICK, 35),
    "snare": (SNARE, SNARE, 40, 39, 37),
    "hats": (CLOSED_HAT, CLOSED_HAT, CLOSED_HAT, OPEN_HAT, 51, 44),
    "percussion": (54, 70, 69, 63, 64, 56, 39, 45, 75),
}
DRUM_KINDS = frozenset(_DRUM_KEYS)


@dataclass(frozen=True)
class Pattern:
    """`hits` and `tones` cover each step of two bars. `low` is a drum key or a register."""

    kind: str
    hits: list[float]
    tones: list[int]
    low: int
    legato: float


def draw_groove(bpm: float, rng: np.random.Generator) -> dict[str, str]:
    """Return the grids of a drum kit in some style that suits a tempo."""
    candidates = [grids for (low, high), *grids in _GROOVES if low <= bpm <= high]
    grids = candidates[rng.integers(len(candidates))] if candidates else []
    return dict(zip(("kick", "snare", "hats"), grids, strict=False))


def draw_pattern(
    kind: str, steps_per_beat: int, rng: np.random.Generator, marks: str | None = None
) -> Pattern:
    """Vary the grid `marks`, or else a stock or random grid for this `kind` of instrument."""
    grid = np.array([mark == "x" for mark in (marks or rng.choice(_GRIDS[kind])) * 2])
    if not marks and kind not in ("pad", "snare") and rng.random() < 0.3:
        probabilities = np.tile(_ONSET_PROBABILITIES, 2) ** rng.uniform(0.4, 1.5) * rng.uniform(
            0.35, 0.9
        )
        grid = np.resize(rng.random(rng.choice([16, 32])), 32) < probabilities
    if kind != "pad":
        grid ^= rng.random(32) < rng.choice([0, 0.04, 0.1]) * (0.4 if kind == "snare" else 1)
    accents = np.tile([1, 0.65, 0.8, 0.65], 8) ** rng.choice([0, 0.5, 1, 1, -0.4])
    hits = grid * accents * rng.uniform(0.75, 1, 32) * rng.uniform(0.7, 1)
    if steps_per_beat == 3:
        hits = hits.reshape(8, 4)[:, :3].ravel()
    if kind in ("bass", "guitar"):
        tones = rng.choice([0, 0, 0, 0, 0, 1, 2, 3], 32) * (np.arange(32) % 8 > 0)
    else:
        tones = np.resize(rng.integers(0, 6, rng.choice([6, 8, 16, 32])), 32)
    registers = {"bass": (28, 37), "guitar": (36, 44), "riff": (57, 74)}.get(kind, (45, 64))
    low = rng.choice(_DRUM_KEYS[kind]) if kind in DRUM_KINDS else rng.integers(*registers)
    legato = {"pad": 1.0, "arpeggio": rng.uniform(0.6, 3)}.get(kind, min(rng.uniform(0.4, 1.6), 1))
    return Pattern(kind, hits.tolist(), tones.tolist(), int(low), legato)


def generate_bar_notes(
    pattern: Pattern, chart: Chart, start: int, end: int, parity: int, push: float
) -> list[Note]:
    """Return the notes, in beats, of the pattern's first or second bar.

    Chords change `push` beats early.
    """
    per_beat = chart.steps_per_beat
    onsets = []
    for step in range((end - start) * per_beat):
        # A pattern has four beats. Longer bars repeat its second half, so the downbeat is unique.
        pattern_step = step if step < 4 * per_beat else 2 * per_beat + step % (2 * per_beat)
        slot = parity * 4 * per_beat + pattern_step
        beat = start + step / per_beat
        velocity = pattern.hits[slot]
        follows_chords = pattern.kind in ("bass", "pad") and step % per_beat == 0
        if follows_chords and chart.get_chord(beat) != chart.get_chord(beat - 1):
            velocity = velocity or 0.8
        if velocity:
            onsets.append((beat, velocity, pattern.tones[slot]))
    notes: list[Note] = []
    for index, (beat, velocity, tone) in enumerate(onsets):
        following = onsets[index + 1][0] if index + 1 < len(onsets) else end
        for voice, pitch in enumerate(_get_pitches(pattern, chart, beat + push, tone)):
            notes.append(
                (beat + 0.012 * voice, (following - beat) * pattern.legato, pitch, velocity, 0)
            )
    return notes


def generate_drum_fill(end: int, steps_per_beat: int, rng: np.random.Generator) -> list[Note]:
    """Return toms or a snare roll that lead up to the beat `end`."""
    beats = np.arange(end - rng.choice([1, 1, 2, 2, 4]), end - 0.01, 1 / steps_per_beat)
    keys = np.sort(rng.choice([SNARE, *TOMS], len(beats)))[::-1]
    if rng.random() < 0.5:
        keys[:] = SNARE
    return [
        (beat, 0.25, key, rng.uniform(0.6, 1), 0)
        for beat, key in zip(beats, keys, strict=True)
        if rng.random() < 0.75
    ]


def _get_pitches(pattern: Pattern, chart: Chart, beat: float, tone: int) -> list[int]:
    if pattern.kind in DRUM_KINDS:
        return [pattern.low]
    chord = [pattern.low + (pitch - pattern.low) % 12 for pitch in chart.get_chord(beat)]
    if pattern.kind in ("chords", "pad"):
        return sorted(chord)
    if pattern.kind == "guitar":  # A power chord
        return [chord[tone % len(chord)] + interval for interval in (0, 7)]
    if pattern.kind != "bass":
        chord.sort()
    return [chord[tone % len(chord)] + 12 * min(tone // len(chord), 1)]


_PROGRAMS = {
    "bass": (32, 33, 33, 34, 35, 36, 38, 39),
    "chords": (0, 0, 1, 4, 5, 7, 16, 17, 18, 21, 24, 25, 25, 26, 27, 27, 28, 29, 30, 30, 61, 62, 81,
               90),
    "pad": (16, 18, 19, 21, 48, 49, 50, 52, 53, 88, 89, 91, 94, 95),
    "arpeggio": (0, 4, 8, 10, 11, 12, 24, 25, 26, 27, 28, 45, 46, 80, 81, 105, 108),
    "guitar": (27, 28, 29, 30, 30),
    "riff": (0, 9, 11, 22, 26, 27, 29, 30, 40, 48, 54, 56, 61, 65, 73, 80, 81, 84, 104),
}  # fmt: skip
_GAIN_DB = {"bass": 0, "chords": -8, "pad": -12, "arpeggio": -7, "guitar": -3, "riff": -6}
_ENERGY = {"intro": 0.4, "verse": 0.55, "pre-chorus": 0.65, "chorus": 0.9, "outro": 0.55}


@dataclass
class _Player:
    kind: str
    program: int | None
    entry: float
    """The energy threshold above which this instrument plays."""
    patterns: dict[str, Pattern]
    notes: list[Note] = field(default_factory=list)


def arrange_chart(chart: Chart, rng: np.random.Generator, style: str | None = None) -> Score:
    """Arrange a chart in a `style`: "band", "heavy", "electronic" or "solo". By default, any."""
    style = style or str(
        rng.choice(["band", "heavy", "electronic", "solo"], p=[0.36, 0.14, 0.39, 0.11])
    )
    prelude = []
    if not chart.parts and chart.sections[0].function == "intro" and rng.random() < 0.12:
        seconds = rng.uniform(2, 12)
        prelude = generate_unmetered_parts(seconds, rng)
        chart = replace(chart, beat_times=chart.beat_times + seconds)
    if style != "electronic" and not chart.parts:
        rubato = rng.uniform(0.005, 0.09) if style == "solo" else rng.choice([0, 0.003, 0.008])
        chart = apply_rubato(chart, rng, float(rubato))
    players = _draw_players(chart, style, rng)
    _add_accompaniment(chart, players, rng)
    if style != "solo":
        _add_transition_cues(chart, players, rng)
    # The second half of each beat, or of each half beat, may come late.
    swung = rng.choice([0.5, 1], p=[0.7, 0.3])
    swing = rng.uniform(0, 0.18) * (rng.random() < 0.25 and chart.steps_per_beat == 4)
    jitter = rng.uniform(0, 0.002) if style == "electronic" else rng.uniform(0.003, 0.014)

    def convert_to_seconds(notes: list[Note]) -> np.ndarray:
        table = np.array(notes, float).reshape(-1, 5)
        late = np.interp(table[:, START] / swung % 1, [0, 0.5, 1], [0, swing * swung, 0])
        starts = chart.to_seconds(table[:, START] + late)
        table[:, LENGTH] = chart.to_seconds(table[:, START] + table[:, LENGTH]) - starts
        table[:, START] = starts + rng.normal(0, jitter, len(table))
        return table

    parts = [
        Part("drums", player.program, convert_to_seconds(player.notes), rng.normal(1, 2.5))
        if player.kind in DRUM_KINDS
        else Part(
            "pitched",
            player.program,
            convert_to_seconds(player.notes),
            rng.normal(_GAIN_DB[player.kind], 3),
            overdrive=rng.uniform(2, 12) if player.kind == "guitar" else 0,
        )
        for player in players
    ]
    if not chart.parts:
        for role, program, notes, gain_db in _generate_melodies(chart, style, rng):
            parts.append(Part(role, program, convert_to_seconds(notes), gain_db))
    duration = chart.beat_times[-1] + rng.uniform(0.3, 1.9)
    return Score(parts + chart.parts + prelude, chart.build_levels(duration), chart.beats)


def generate_unmetered_parts(
    seconds: float, rng: np.random.Generator, kinds: Sequence[str] = ()
) -> list[Part]:
    """Return parts with no beat: by default one or two of talk, pad, arpeggio and noises."""
    parts = []
    for kind in kinds or rng.choice(
        ["talk", "pad", "arpeggio", "noises"], rng.integers(1, 3), False
    ):
        gap = {"talk": 3.0, "pad": 2.5}.get(kind, rng.uniform(0.4, 1.5))
        times = np.cumsum(np.append(0.1, 0.08 + rng.exponential(gap, 400)))
        notes = np.column_stack(
            (
                times[:-1],
                np.diff(times) * (0.85 if kind == "talk" else 2),
                rng.integers(45, 56) + rng.choice([0, 2, 4, 7, 9, 12, 16, 19], 400),
                rng.uniform(0.4, 1, 400),
                rng.integers(10_000, size=400),
            )
        )[times[:-1] < seconds - 0.3]
        notes[:, LENGTH] = np.minimum(notes[:, LENGTH], seconds - notes[:, START])
        program = int(rng.choice(_PROGRAMS.get(kind, range(120, 128))))
        parts.append(Part("talk" if kind == "talk" else "pitched", program, notes, -3))
    return parts


def _draw_players(chart: Chart, style: str, rng: np.random.Generator) -> list[_Player]:
    if style == "solo":
        kinds = ["bass", str(rng.choice(["chords", "arpeggio"])), "arpeggio", "riff"]
    else:
        extras = rng.choice(
            ["chords", "chords", "pad", "arpeggio", "riff", "percussion"], rng.integers(1, 6)
        )
        kinds = ["bass", "chords", "kick", "snare", "hats", *map(str, extras)]
        if style == "heavy":
            kinds[1] = "guitar"
    contrast = rng.uniform(0, 0.5 if style == "electronic" else 0.9)
    accompanist, kit = int(rng.choice([0, 0, 1, 24, 25])), int(rng.choice((0, *DRUM_KITS)))
    drums_entry = rng.uniform(0, 0.6)
    bpm = 60 / float(np.median(np.diff(chart.beat_times)))
    groove = draw_groove(bpm, rng) if rng.random() < 0.6 else {}
    players = []
    for index, kind in enumerate(kinds):
        program: int | None = kit if kind in DRUM_KINDS else int(rng.choice(_PROGRAMS[kind]))
        if style == "solo":
            program = accompanist
        elif rng.random() < (0.45 if style == "electronic" else 0.04):
            program = None
        entry = rng.uniform(0.2, 0.95)
        if kind in ("kick", "snare", "hats", "bass"):
            entry = drums_entry + rng.normal(0, 0.08) - (style == "solo")
        default_pattern = draw_pattern(kind, chart.steps_per_beat, rng, groove.get(kind))
        patterns = {
            letter: draw_pattern(kind, chart.steps_per_beat, rng)
            if rng.random() < contrast
            else default_pattern
            for letter in sorted({section.letter for section in chart.sections})
        }
        players.append(_Player(kind, program, -1 if index == 1 else entry, patterns))
    return players


def _add_accompaniment(chart: Chart, players: list[_Player], rng: np.random.Generator) -> None:
    spread, variation_probability = rng.uniform(0.15, 1.2), rng.uniform(0, 0.6)
    energy_offsets = {
        letter: rng.normal(0, 0.17 * spread, len(players)) for letter in players[0].patterns
    }
    entries = np.array([player.entry for player in players])
    drop_probability = rng.choice([0, 0.03, 0.1])
    push = rng.choice([0, 0.5], p=[0.8, 0.2])
    for index, section in enumerate(chart.sections):
        energy = 0.65 + spread * (_ENERGY.get(section.function, 0.65) - 0.65)
        energy += 0.15 * (index / len(chart.sections) - 0.5) + rng.normal(0, 0.05)
        energy -= 0.5 * (rng.random() < 0.08)
        for first, last in pairwise([0, *section.phrase_starts, section.n_bars]):
            if first and rng.random() < variation_probability:
                energy += rng.uniform(-0.08, 0.3)
            playing = energy + energy_offsets[section.letter] > entries
            for player in (player for player, plays in zip(players, playing, strict=True) if plays):
                pattern = player.patterns[section.letter]
                for bar in range(first, last):
                    notes = generate_bar_notes(
                        pattern,
                        chart,
                        section.bars[bar],
                        section.bars[bar + 1],
                        bar % 2,
                        float(push),
                    )
                    player.notes += [
                        (start, length, pitch, velocity * (0.75 + 0.35 * energy), 0)
                        for start, length, pitch, velocity, _ in notes
                        if rng.random() >= drop_probability
                    ]


def _add_transition_cues(chart: Chart, players: list[_Player], rng: np.random.Generator) -> None:
    drummer = next(player for player in players if player.kind == "snare")
    fills, crashes, breaks = rng.uniform(0, 1), rng.uniform(0, 1.2), rng.uniform(0, 0.75) ** 2

    def insert_rest(start: float, end: float) -> None:
        affects_all = rng.random() < 0.45
        for player in players:
            if affects_all or player.kind in DRUM_KINDS or player.kind == "bass":
                player.notes = [
                    (note[0], min(note[1], start - note[0]), *note[2:]) if note[0] < start else note
                    for note in player.notes
                    if not start - 0.01 <= note[0] < end - 0.01
                ]

    for section in chart.sections:
        for bar in range(0 if section.bars[0] else 2, section.n_bars, 2):
            beat = section.bars[bar]
            weight = 1 if bar == 0 else 0.35 if bar in section.phrase_starts else 0.04
            if rng.random() < breaks * weight:
                insert_rest(beat - float(rng.choice([1, 2, 2, 3, 3.5, 4, 4, 8])), beat)
            if rng.random() < 0.15 * breaks * weight:
                insert_rest(beat, beat + float(rng.choice([1, 2, 4, 8])))
            if not any(abs(note[0] - beat) < 4 for note in drummer.notes):
                continue
            if rng.random() < fills * weight:
                drummer.notes += generate_drum_fill(beat, chart.steps_per_beat, rng)
            if rng.random() < crashes * weight:
                drummer.notes.append((beat, 4, CRASH, rng.uniform(0.6, 1.1), 0))


def _generate_melodies(
    chart: Chart, style: str, rng: np.random.Generator
) -> list[tuple[str, int | None, list[Note], float]]:
    """Return the role, program, notes and gain of the singers and the soloist."""
    seed, center_pitch, gain_db = int(rng.integers(2**31)), rng.uniform(50, 68), rng.normal(1.5, 3)
    raps = rng.random() < {"electronic": 0.45, "band": 0.08, "heavy": 0.1, "solo": 0.02}[style]
    doubled: dict[str, float] = {"chorus": float(rng.choice([0, 0.9, 1])), "verse": 0.08}
    harmony, soloing = float(rng.choice([0.1, 0.1, 12, -12, 7, -5])), rng.uniform(0.2, 1)

    def compose_section(section: ChartSection, center_pitch: float, rap: bool) -> list[Note]:
        letter_seed = [seed, *section.letter.encode()]
        return compose_melody(chart, section, letter_seed, rng, center_pitch=center_pitch, rap=rap)

    lead: list[Note] = []
    backing: list[Note] = []
    rapped: list[Note] = []
    solo: list[Note] = []
    for section in chart.sections:
        if section.function not in SUNG:
            if rng.random() < soloing:
                sings = section.function != "instrumental" and rng.random() < 0.15
                borrowed = replace(section, letter=chart.sections[len(chart.sections) // 2].letter)
                notes = compose_section(
                    borrowed if rng.random() < 0.4 else section, center_pitch + 7, False
                )
                (backing if sings else solo).extend(notes)
        elif raps and (section.function == "verse" or seed % 4 == 0):
            rapped += compose_section(section, center_pitch, True)
        else:
            notes = compose_section(section, center_pitch, False)
            lead += notes
            if rng.random() < doubled.get(section.function, 0.3):
                backing += [
                    (note[0] + 0.03, note[1], note[2] + harmony, *note[3:]) for note in notes
                ]
    soloist, substitute_program = map(int, rng.choice(_PROGRAMS["riff"], 2))
    solo_gain_db = rng.normal(0, 3)  # As loud as a singer, whose melody it may play
    role, program = ("pitched", substitute_program) if rng.random() < 0.07 else ("voice", None)
    return [
        (role, program, lead, gain_db),
        (role, program, backing, gain_db - rng.uniform(3, 9)),
        ("rap", None, rapped, gain_db + 1),
        ("pitched", 0 if style == "solo" else soloist, solo, solo_gain_db),
    ]
