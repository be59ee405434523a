"""The audio networks' inner F on data sets, and how steady `structure-nn` is under re-encoding.

    python benchmarks/accuracy.py RECORDINGS RECORDINGS:'[ju]*' RENDERED_TEST [--steady]

A data set may be followed by a colon and a pattern that picks tracks by id.
"""

import argparse
import subprocess
import tempfile
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import numpy as np

from msaf_skip import segment
from msaf_skip.annotations.jams_files import read_references
from msaf_skip.datasets.layout import Track, list_tracks
from msaf_skip.detectors.options import DetectorOptions
from msaf_skip.detectors.registry import DETECTORS
from msaf_skip.detectors.run import detect
from msaf_skip.detectors.song import Song
from msaf_skip.metrics import WINDOWS, compute_inner_f
from msaf_skip.util.parallel import map_batch

ALGORITHMS = [name for name, detector in DETECTORS.items() if detector.needs == ("audio",)]
# Each copy's file name, and what ffmpeg does to make it.
COPIES = {
    "30 dB quieter.flac": "-af volume=-30dB",
    "mono at 16 kHz.wav": "-ac 1 -ar 16000",
    "mono at 8 kHz.wav": "-ac 1 -ar 8000",
    "MP3 at 64 kbit.mp3": "-b:a 64k",
}


def score_track(options: DetectorOptions, track: Track) -> list[list[float]]:
    song, reference = Song(track.audio), read_references(track.reference)["structural"].times
    estimates = [detect(song, algorithm, options).times for algorithm in ALGORITHMS]
    return [
        [compute_inner_f(reference, times, window) for window in WINDOWS] for times in estimates
    ]


def compute_agreement(weights: Path | None, track: Track) -> list[float]:
    """Return the inner F at 0.5 s of each copy's boundaries against the original's."""
    original, scores = segment(track.audio, weights=weights).times, []
    with tempfile.TemporaryDirectory() as directory:
        for name, settings in COPIES.items():
            copy = Path(directory, name)
            source = ["-v", "error", "-i", track.audio.absolute(), "-vn"]
            subprocess.run(["ffmpeg", *source, *settings.split(), copy], check=True)
            scores.append(compute_inner_f(original, segment(copy, weights=weights).times, 0.5))
    return scores


def select_tracks(argument: str) -> list[Track]:
    directory, _, pattern = argument.partition(":")
    tracks = [track for track in list_tracks(directory) if track.reference]
    return [track for track in tracks if fnmatch(track.id, pattern or "*")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("datasets", nargs="+")
    parser.add_argument("--weights", type=Path, help="a directory, instead of the shipped weights")
    parser.add_argument("--steady", action="store_true", help="re-encode the first data set")
    arguments = parser.parse_args()
    run = partial(score_track, DetectorOptions(weights=arguments.weights))
    for dataset in arguments.datasets:
        scores = np.array(map_batch(run, select_tracks(dataset), title="Scoring"))
        errors = scores.std(axis=0, ddof=1) / np.sqrt(len(scores))
        print(f"{dataset}: inner F at 0.5 s / 3 s on {len(scores)} tracks (standard errors)")
        for name, mean, error in zip(ALGORITHMS, scores.mean(axis=0), errors, strict=True):
            print("  {:24} {:.3f} / {:.3f}  ({:.3f} / {:.3f})".format(name, *mean, *error))
    if arguments.steady:
        compare, tracks = (
            partial(compute_agreement, arguments.weights),
            select_tracks(arguments.datasets[0]),
        )
        print("Agreement of structure-nn with itself, at 0.5 s")
        for name, scores in zip(
            COPIES, np.transpose(map_batch(compare, tracks, title="Copies")), strict=True
        ):
            print(f"  {Path(name).stem:24} {scores.mean():.3f}")


if __name__ == "__main__":
    main()
