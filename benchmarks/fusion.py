"""`structure-skip-nn` against its two sources, from 10^3 to 10^7 simulated streams.

python benchmarks/fusion.py DATASET [--plot docs/images/fusion.png] [--weights DIRECTORY]
"""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from msaf_skip.annotations.jams_files import read_references
from msaf_skip.datasets.layout import Track, list_tracks
from msaf_skip.datasets.simulated import create_song_rng
from msaf_skip.detectors.options import DetectorOptions
from msaf_skip.detectors.registry import find_detector
from msaf_skip.detectors.run import detect
from msaf_skip.detectors.song import Song
from msaf_skip.detectors.structure.inference import run_inference
from msaf_skip.detectors.structure.structure_nn import decode_sections
from msaf_skip.detectors.structure.structure_skip_nn import fuse_skips
from msaf_skip.detectors.weights import open_weights
from msaf_skip.metrics import WINDOWS, compute_inner_f
from msaf_skip.segmentation import Segmentation
from msaf_skip.skips.simulate import MEASURED_HEIGHT, STRONG_HEIGHT, Settings, simulate_profile
from msaf_skip.util.parallel import map_batch
from msaf_skip.util.types import Array

ALGORITHMS = ("structure-nn", "skipprofile-nn", "structure-skip-nn")
EXPONENTS = range(3, 8)
MEASURED = Settings(height=MEASURED_HEIGHT)
LISTENERS = {
    "measured height": MEASURED,
    "strong": Settings(height=STRONG_HEIGHT),
    "unseen: early and very strong": Settings(delay=(2.0, 2.9), height=(1.3, 3)),
    "unseen: late and broad": replace(MEASURED, delay=(4.7, 5.5), sharpness=(1.5, 1.9)),
    "unseen: noisy and misleading": replace(
        MEASURED, slow_noise=(0.13, 0.2), missed=(0.36, 0.5), stray_per_minute=(2.1, 3)
    ),
}


def score_track(options: DetectorOptions, audiences: int, track: Track) -> Array:
    """Return inner F as (listeners, streams, algorithm, window), averaged over the audiences."""
    levels = read_references(track.reference)
    weights = open_weights(find_detector(ALGORITHMS[2]), options.weights)
    # The audio network runs once, since its stages are the same with and without skips.
    outputs = run_inference(Song(track.audio).spectra, weights, options.device)

    def score_result(result: Segmentation) -> list[float]:
        reference = levels["structural"].times
        return [compute_inner_f(reference, result.times, window) for window in WINDOWS]

    scores = np.zeros((audiences, len(LISTENERS), len(EXPONENTS), len(ALGORITHMS), len(WINDOWS)))
    scores[..., 0, :] = score_result(decode_sections(outputs, options))
    for audience, kind, size in np.ndindex(scores.shape[:3]):
        settings = replace(list(LISTENERS.values())[kind], streams=(10 ** EXPONENTS[size],) * 2)
        profile = simulate_profile(levels, create_song_rng(audience + 1, track.id), settings)
        fused = fuse_skips(outputs, profile.skips, weights, options.device)
        scores[audience, kind, size, 1:] = (
            score_result(detect(Song(skip_profile=profile), ALGORITHMS[1], options)),
            score_result(decode_sections(fused, options)),
        )
    return scores.mean(axis=0)


def print_margins(scores: Array) -> None:
    gains = scores[:, :, :, 2] - scores[:, :, :, 0]
    print(f"Fused minus audio alone, at 0.5 s / 3 s, on {len(scores)} songs.\n")
    print("| Simulated listeners |", " | ".join(f"10^{exponent}" for exponent in EXPONENTS), "|")
    print("|---" * (len(EXPONENTS) + 1) + "|")
    for name, row in zip(LISTENERS, gains.mean(axis=0), strict=True):
        print(f"| {name} |", " | ".join("{:+.3f} / {:+.3f}".format(*cell) for cell in row), "|")
    print("\nAudio alone: {:.3f} / {:.3f}.".format(*scores[:, 0, 0, 0].mean(axis=0)))
    print(f"The median standard error is {np.median(gains.std(axis=0)) / len(scores) ** 0.5:.3f}.")


def plot_scores(means: Array, path: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    streams = [10**exponent for exponent in EXPONENTS]
    for index, axis in enumerate(figure.subplots(1, 2, sharey=True)):
        for column, name in enumerate(ALGORITHMS):
            curves, colour = means[:, :, column, index], f"C{column}"
            axis.semilogx(streams, curves[0], "o-", color=colour, label=name)
            axis.semilogx(streams, curves[1:].T, ":", color=colour, linewidth=1)
        axis.set(title=f"Inner F at {WINDOWS[index]:g} s", xlabel="Streams", ylim=(0, 1))
    axis.legend(loc="lower right")
    figure.suptitle("Simulated listeners (solid: measured height; dotted: other settings)")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", type=Path, help="a data set with audio and references")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--weights", type=Path, help="a directory, instead of the shipped weights")
    parser.add_argument("--audiences", type=int, default=5, help="profiles of each song and kind")
    parser.add_argument("--jobs", type=int, default=-1)
    arguments = parser.parse_args()
    tracks = [track for track in list_tracks(arguments.dataset) if track.audio and track.reference]
    run = partial(score_track, DetectorOptions(weights=arguments.weights), arguments.audiences)
    scores = np.array(map_batch(run, tracks, title="Scoring", n_jobs=arguments.jobs))
    print_margins(scores)
    if arguments.plot:
        plot_scores(scores.mean(axis=0), arguments.plot)


if __name__ == "__main__":
    main()
