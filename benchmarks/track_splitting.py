"""How well songs keep their sections with silence around them and within an album.

    python benchmarks/track_splitting.py DIRECTORY [-a ALGORITHM]

DIRECTORY holds recordings of one song each. Agreement is with the result for the bare song: inner F
at 0.5 s, and the fraction of the time with the same label.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import msaf_skip
from msaf_skip.audio.decode import AUDIO_SUFFIXES, SAMPLE_RATE, load_samples
from msaf_skip.audio.track_splitting import split_recording
from msaf_skip.metrics import compute_inner_f
from msaf_skip.util.files import list_files

TOLERANCE_SECONDS = 1.0
Edit = Callable[[np.ndarray, np.random.Generator], np.ndarray]


def count_samples(seconds: float) -> int:
    return round(seconds * SAMPLE_RATE)


def make_gap(rng: np.random.Generator, low: float, high: float, db: float = -np.inf) -> np.ndarray:
    """Return some seconds of silence, or of hiss at `db` from full scale."""
    sample_count = count_samples(rng.uniform(low, high))
    return rng.standard_normal(sample_count, np.float32) * np.float32(10 ** (db / 20))


def crop_song(song: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Start and stop within the music."""
    start, end = rng.uniform(0.05, 0.15), rng.uniform(0.8, 0.9)
    return song[round(start * len(song)) : round(end * len(song))]


def apply_fades(song: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    part = crop_song(song, rng).copy()
    rise, fall = count_samples(rng.uniform(0.1, 3)), count_samples(rng.uniform(2, 8))
    part[:rise] *= np.linspace(0, 1, rise, dtype=np.float32)
    part[-fall:] *= np.linspace(1, 0, fall, dtype=np.float32)
    return part


def crossfade_parts(parts: list[np.ndarray], seconds: float = 8) -> tuple[np.ndarray, np.ndarray]:
    """Return a mix in which the parts overlap, and when each starts."""
    overlap = count_samples(seconds)
    starts = np.cumsum([0, *(len(part) - overlap for part in parts)])
    mix = np.zeros(starts[-1] + overlap, np.float32)
    for part, start in zip(parts, starts, strict=False):
        from_end = np.minimum(np.arange(len(part)), np.arange(len(part))[::-1])
        mix[start : start + len(part)] += part * np.sqrt((from_end / overlap).clip(0, 1))
    return mix, starts[:-1] / SAMPLE_RATE


def insert_break(song: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return np.insert(song, round(rng.uniform(0.3, 0.7) * len(song)), make_gap(rng, 1, 12))


def attenuate_passage(song: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    start, song = round(rng.uniform(0.3, 0.6) * len(song)), song.copy()
    song[start : start + count_samples(rng.uniform(8, 30))] *= 10 ** (rng.uniform(-40, -20) / 20)
    return song


# How each song of an album is edited, and the range of the silence after it.
ALBUMS: dict[str, tuple[Edit, tuple[float, float]]] = {
    "album, with silences": (lambda song, _: song, (1, 4)),
    "album, end to end": (lambda song, _: song, (0, 0)),
    "album, fades": (apply_fades, (0, 0)),
    "album, hard cuts": (crop_song, (0, 0)),
}


def compute_agreement(
    alone: msaf_skip.Segmentation, whole: msaf_skip.Segmentation, start: float
) -> list:
    times = whole.times - start
    inner = times[(times > 0) & (times < alone.duration)]
    near_ends = (alone.times <= 2) | (alone.times >= alone.duration - 2)
    if near_ends.all() and not ((inner > 2) & (inner < alone.duration - 2)).any():
        boundaries = 1.0  # Neither has a boundary, for which F is not defined
    else:
        boundaries = compute_inner_f(alone.times, np.r_[0, inner, alone.duration], 0.5)
    if alone.letters is None:
        return [boundaries, np.nan]
    sample_times = np.arange(0.05, alone.duration, 0.1)
    album_labels = np.array(whole.labels)[np.searchsorted(times[1:-1], sample_times)]
    expected_labels = np.array(alone.labels)[np.searchsorted(alone.times[1:-1], sample_times)]
    return [boundaries, np.mean(album_labels == expected_labels)]


def print_scores(case: str, scores: list, comment: str = "") -> None:
    boundaries, labels = np.mean(scores, axis=0)
    print(f"{case:24} boundaries {boundaries:.3f}  labels {labels:.3f}  {comment}", flush=True)


def run_benchmark(songs: list[np.ndarray], algorithm: str) -> None:
    rng = np.random.default_rng(0)

    def segment_parts(*parts: np.ndarray) -> msaf_skip.Segmentation:
        return msaf_skip.segment(np.concatenate(parts), SAMPLE_RATE, algorithm=algorithm)

    bare = [segment_parts(song) for song in songs]
    for case, db in (("silence", -np.inf), ("hiss at -60 dBFS", -60), ("hiss at -50 dBFS", -50)):
        scores = []
        for index, (song, alone) in enumerate(zip(songs, bare, strict=True)):
            # In turn: before the song, after it, and both.
            before, after = (
                make_gap(rng, 5, 240, db)[: 0 if index % 3 == n else None] for n in (1, 0)
            )
            scores.append(
                compute_agreement(
                    alone, segment_parts(before, song, after), len(before) / SAMPLE_RATE
                )
            )
        print_scores(case, scores)
    for case, (edit, seconds) in ALBUMS.items():
        parts = [edit(songs[index], rng) for index in rng.permutation(len(songs))]
        tracks = [np.concatenate((part, make_gap(rng, *seconds))) for part in parts]
        starts = np.cumsum([0, *map(len, tracks)]) / SAMPLE_RATE
        start_time = time.process_time()
        whole = segment_parts(*tracks)
        album_end_time = time.process_time()
        alone = [segment_parts(part) for part in parts]
        cost = (album_end_time - start_time) / (time.process_time() - album_end_time)
        pieces = split_recording(tracks).pieces
        # A song may open with silence, so its transition is where its own first piece starts.
        offsets = [split_recording([part]).pieces[0].start for part in parts]
        errors = np.abs((starts[:-1] + offsets)[1:, None] - [piece.start for piece in pieces])
        print_scores(
            case,
            [
                compute_agreement(result, whole, start)
                for result, start in zip(alone, starts, strict=False)
            ],
            f"{(errors.min(axis=1) < TOLERANCE_SECONDS).sum()} of {len(parts) - 1} transitions, "
            f"{len(pieces)} pieces, {cost:.1f} times the CPU time of the songs alone",
        )
    parts = [crop_song(song, rng) for song in songs]
    mix, starts = crossfade_parts(parts)
    whole = segment_parts(mix)
    pairs = zip(parts, starts, strict=True)
    print_scores(
        "mix, with crossfades",
        [compute_agreement(segment_parts(part), whole, start) for part, start in pairs],
    )
    for case, edit in (
        ("as it is", lambda song, _: song),
        ("with a break", insert_break),
        ("with a quiet passage", attenuate_passage),
    ):
        edited = (edit(song, rng) for song in songs)
        split_count = sum(len(split_recording([song]).pieces) > 1 for song in edited)
        print(f"a song {case}: {split_count} of {len(songs)} are split")


def load_songs(directory: Path) -> list[np.ndarray]:
    return [
        load_samples(file)
        for file in list_files(directory)
        if file.suffix.lower() in AUDIO_SUFFIXES
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("-a", "--algorithm", default="structure-nn")
    arguments = parser.parse_args()
    run_benchmark(load_songs(arguments.directory), arguments.algorithm)


if __name__ == "__main__":
    main()
