"""Rendering a training corpus as data sets. A take is named ``<song id>@<number>``."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import soundfile

from msaf_skip.annotations.beat_files import write_beats
from msaf_skip.annotations.intervals import UNANNOTATED
from msaf_skip.annotations.jams_files import write_reference
from msaf_skip.annotations.reader import read_levels, read_sections
from msaf_skip.annotations.word_files import read_word_intervals
from msaf_skip.audio.decode import SAMPLE_RATE, load_samples
from msaf_skip.datasets.layout import Track
from msaf_skip.datasets.parsers import BillboardSong, read_billboard
from msaf_skip.segmentation import Segmentation
from msaf_skip.synthesis import unstructured
from msaf_skip.synthesis.arrange import arrange_chart
from msaf_skip.synthesis.compose import compose_art_song, compose_chart, convert_billboard_chart
from msaf_skip.synthesis.midi import randomize_performance, read_midi
from msaf_skip.synthesis.mixing import record_bank, render_score, synthesize_midi
from msaf_skip.synthesis.score import Part, Performance, Score, write_performance
from msaf_skip.synthesis.sources import Source
from msaf_skip.synthesis.vocals import change_speed, open_speaker, record_speaker
from msaf_skip.util.files import write_atomically, write_text
from msaf_skip.util.parallel import map_batch
from msaf_skip.util.types import Array

# Human band arrangements and real singers are the scarcest material, so they get more takes.
_BAND_TAKES = 5
_RECORDING_TAKES = 6
_SONG_TAKES = 12
_LATE_START_PROBABILITY = 0.08
_RENDERED_CLIP_PROBABILITY = 0.6
_CLIPS_PER_REAL_TAKE = 2
_PREVIEW_SECONDS = 30
_MIN_WORD_SECONDS = 0.05
_CORPUS_METRES = {4: 0.8, 3: 0.105, 2: 0.01, 5: 0.04, 6: 0.01, 7: 0.035}
_GENERATORS: dict[str, Callable[[np.random.Generator], Score]] = {
    "stanzas": lambda rng: arrange_chart(compose_art_song(rng), rng, "solo"),
    "unmetred": unstructured.generate_unmetered_audio,
    "speech": unstructured.generate_speech,
    "acapella": unstructured.generate_a_cappella,
    "drums": unstructured.generate_drum_track,
    "clicks": unstructured.generate_click_track,
}
# These are often recorded dry, or have their own reverberation.
_DRY_KINDS = ("song", "speech", "acapella", "drums", "clicks")


@dataclass(frozen=True)
class _RenderSettings:
    out: Path
    soundfonts: Sequence[Path]
    banks: Sequence[Path]
    speakers: Sequence[Path]
    seed: int


def build_corpus(
    sources: Sequence[Source],
    out: Path,
    soundfonts: Sequence[Path],
    voices: Sequence[Path] = (),
    *,
    seed: int = 0,
    n_jobs: int = -1,
) -> None:
    """Write a data set under `out` for each `Source.role`, and `clips` with excerpts of the takes.

    Finished songs are not rendered again. Each of `voices` is a directory of one person's speech.
    Test songs are played as written, with the first soundfont. Billboard songs that have chroma
    are also copied, unrendered, to `chroma-train` and `chroma-valid`.
    """
    map_sources = partial(map_batch, title="Rendering", n_jobs=n_jobs)
    banks = map_sources(partial(record_bank, directory=out / "banks"), soundfonts)
    speakers = map_sources(partial(record_speaker, directory=out / "banks"), voices)
    # Real songs take longest, so they start first. The rest is shuffled, to be a fair sample
    # if the run is stopped early.
    ordered = sorted(sources, key=lambda source: (not source.track, zlib.crc32(source.id.encode())))
    settings = _RenderSettings(out, soundfonts, banks, speakers, seed)
    map_sources(partial(_render_source, settings), ordered)


def write_take(
    dataset: Path, name: str, samples: Array, score: Score, *, is_real: bool = False
) -> None:
    """Add a take to a data set. The audio is written last, and marks the take as complete."""
    is_structured = score.levels["structural"].labels != [UNANNOTATED]
    if is_structured:
        data_source = "augmented recording" if is_real else "rendered"
        reference = dataset / "references" / f"{name}.jams"
        write_reference(reference, score.levels, data_source=data_source)
    if score.beats is not None and len(score.beats):
        times, positions = score.beats.T
        write_beats(dataset / "beats" / f"{name}.txt", times, positions.astype(int))
    if is_real and (words := format_word_timings(score.sung)):
        write_text(dataset / "words" / f"{name}.csv", words)
    elif score.parts or not is_structured:
        is_unmetred = score.beats is not None and not len(score.beats)
        write_performance(dataset, name, Performance(score.sung, is_unmetred, score.spoken))
    with write_atomically(dataset / "audio" / f"{name}.flac") as temporary:
        soundfile.write(
            temporary, samples.clip(-1, 1), SAMPLE_RATE, format="FLAC", compression_level=0
        )


def format_word_timings(voiced_intervals: Sequence[Sequence[float]]) -> str:
    """Return a words file that divides the intervals into word lengths, or "" if there are none."""
    rows = [
        f"{word_start:.3f},{word_end:.3f}\n"
        for start, end in voiced_intervals
        if end - start >= _MIN_WORD_SECONDS
        for word_start, word_end in pairwise(np.linspace(start, end, int(end - start) + 2))
    ]
    return "word_start,word_end\n" + "".join(rows) if rows else ""


def _render_source(settings: _RenderSettings, source: Source) -> None:
    dataset = settings.out / source.role
    if (dataset / "audio" / f"{source.id}@0.flac").exists():
        return
    if source.split == "test":
        assert source.path
        sections = read_sections(source.path.with_suffix(".lab"))
        samples = synthesize_midi(source.path, settings.soundfonts[0])
        samples = samples[: round(sections.duration * SAMPLE_RATE)]
        write_take(dataset, f"{source.id}@0", samples, Score([], {"structural": sections}))
        return
    seeds = [settings.seed, zlib.crc32(source.id.encode())]
    takes = list(_generate_takes(source, np.random.default_rng(seeds), settings.out))
    banks = [np.asarray(np.load(bank, mmap_mode="r")) for bank in settings.banks]
    speakers = [open_speaker(bank) for bank in settings.speakers]
    is_real, is_rendered_song = source.kind == "song", source.role in ("annotated", "listened")
    # In reverse, since take 0 marks the song as complete.
    for index, (score, backing) in reversed(list(enumerate(takes))):
        rng = np.random.default_rng([*seeds, index + 1])
        if is_rendered_song and rng.random() < _LATE_START_PROBABILITY:
            score = score.crop(_draw_late_start(score, rng), score.duration)
        reverb = float(rng.choice([0, 0, 0.3, 0.8])) if source.kind in _DRY_KINDS else 1.0
        # A real song's voice is in `backing`. Its part only holds the word timings.
        played = (
            Score([], unstructured.make_unannotated_levels(score.duration)) if is_real else score
        )
        samples = render_score(played, banks, rng, speakers, backing, reverb=reverb)
        has_clip = is_rendered_song and rng.random() < _RENDERED_CLIP_PROBABILITY
        for clip_index in range(_CLIPS_PER_REAL_TAKE if is_real else int(has_clip)):
            start, end = _draw_clip_interval(score.duration, rng)
            clip = samples[round(start * SAMPLE_RATE) : round(end * SAMPLE_RATE)]
            name = f"{source.id}@{index}-clip{clip_index}"
            write_take(settings.out / "clips", name, clip, score.crop(start, end), is_real=is_real)
        write_take(dataset, f"{source.id}@{index}", samples, score, is_real=is_real)


def _generate_takes(
    source: Source, rng: np.random.Generator, out: Path
) -> Iterator[tuple[Score, Array | None]]:
    """Yield the score of each take of `source`, and the recording to mix under it, if any."""
    if source.track:
        yield from _augment_song(source.track, rng)
    elif source.kind == "composed":
        yield arrange_chart(compose_chart(rng, form=source.form, metres=_CORPUS_METRES), rng), None
    elif source.path is None:
        yield _GENERATORS[source.kind](rng), None
    elif source.kind == "recording":
        recording = load_samples(source.path)
        for index in range(_RECORDING_TAKES):
            yield unstructured.add_singers(recording, rng, sung=index % 3 > 0)
    elif source.kind == "chart":
        transcription = read_billboard(source.path)
        _write_chroma(source, transcription, out)
        yield arrange_chart(convert_billboard_chart(transcription, rng), rng), None
    else:
        song, sections = read_midi(source.path), read_sections(source.path.with_suffix(".lab"))
        is_band = song.has_drums and len(song.melody) and source.split == "train"
        for _ in range(_BAND_TAKES if is_band else 1):
            yield randomize_performance(song, sections, rng), None


def _augment_song(track: Track, rng: np.random.Generator) -> Iterator[tuple[Score, Array]]:
    """Yield a real song at several speeds, at unit power, with its annotations scaled to match."""
    assert track.audio and track.words
    recording, words = load_samples(track.audio), read_word_intervals(track.words)
    levels = unstructured.make_unannotated_levels(len(recording) / SAMPLE_RATE)
    if track.reference:
        levels = read_levels(track.reference, audio=track.audio)
    recording = np.pad(recording / (recording.std() + 1e-6), (0, SAMPLE_RATE))
    notes = np.column_stack((words[:, 0], words[:, 1] - words[:, 0], np.zeros((len(words), 3))))
    for speed in (1.0, *np.geomspace(0.8, 1.25, _SONG_TAKES - 1) * rng.uniform(0.98, 1.02)):
        scaled = {
            name: Segmentation(level.times / speed, level.labels, level.letters)
            for name, level in levels.items()
        }
        score = Score([Part("voice", None, notes / speed)], scaled)
        sample_count = int(score.duration * SAMPLE_RATE)
        samples = change_speed(recording, speed, sample_count)
        yield score, np.pad(samples, (0, sample_count - len(samples)))


def _draw_late_start(score: Score, rng: np.random.Generator) -> float:
    """Return a start near an early boundary or in the first half: not every song has an intro."""
    boundary = rng.choice(score.levels["structural"].times[:-1][:5]) - rng.uniform(0.05, 0.6)
    return max(float(boundary if rng.random() < 0.6 else rng.uniform(0, score.duration / 2)), 0)


def _draw_clip_interval(duration: float, rng: np.random.Generator) -> tuple[float, float]:
    """Return an excerpt's start and end. Most are as long as a store's preview."""
    length = min(_PREVIEW_SECONDS if rng.random() < 0.6 else rng.uniform(12, 90), duration)
    start = rng.uniform(0, duration - length) * (rng.random() > 0.08)
    return start, start + length


def _write_chroma(source: Source, song: BillboardSong, out: Path) -> None:
    """Copy a real song's chroma and, for training, add a slower and a faster take."""
    assert source.path
    file = source.path.parents[1] / "chroma" / f"{source.path.stem}.npz"
    if not file.exists():
        return
    dataset = out / f"chroma-{source.split}"
    rng = np.random.default_rng(zlib.crc32(source.id.encode()))
    time_scales = [1.0, *rng.uniform(1.08, 1.25, 2) ** [-1, 1]]
    with np.load(file) as arrays:
        chroma = arrays["chroma"].astype(np.float32)
    for take, time_scale in enumerate(time_scales if source.split == "train" else time_scales[:1]):
        name = f"{source.id}@{take}"
        frames = np.rint(np.arange(0, len(chroma) - 0.5, 1 / time_scale)).astype(int)
        with (
            write_atomically(dataset / "chroma" / f"{name}.npz") as temporary,
            temporary.open("wb") as stream,
        ):
            np.savez(stream, chroma=chroma[frames])
        levels = {
            level: replace(sections, times=sections.times * time_scale)
            for level, sections in song.levels.items()
        }
        bars = "".join(f"{time:.3f}\n" for time in song.downbeats * time_scale)
        write_text(dataset / "downbeats" / f"{name}.txt", bars)
        write_reference(
            dataset / "references" / f"{name}.jams", levels, data_source="McGill Billboard"
        )
