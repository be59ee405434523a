"""`skipprofile-nn` against a matched filter, with its calibration and its speed.

    python benchmarks/skipprofile.py DATASET [--weights FILE] [--audiences 5] [--unseen]

DATASET has references that the weights did not train on. All listeners are simulated.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter1d

import msaf_skip
from msaf_skip.annotations.jams_files import read_references
from msaf_skip.datasets.layout import list_tracks
from msaf_skip.datasets.simulated import create_song_rng
from msaf_skip.detectors.peaks import pick_peaks
from msaf_skip.detectors.registry import find_detector
from msaf_skip.detectors.weights import open_weights
from msaf_skip.metrics import WINDOWS, compute_inner_f
from msaf_skip.segmentation import Curve, Segmentation
from msaf_skip.skips.histogram import BIN_RATE, SkipProfile
from msaf_skip.skips.profile import read_profile, write_profile
from msaf_skip.skips.simulate import MEASURED_HEIGHT, STRONG_HEIGHT, Settings, simulate_profile
from msaf_skip.util.types import Array

ALGORITHM = "skipprofile-nn"
CONDITIONS = {
    f"{name}, 10^{exponent}": Settings((10**exponent, 10**exponent), height=height)
    for name, height in (("measured", MEASURED_HEIGHT), ("strong", STRONG_HEIGHT))
    for exponent in range(3, 8)
}
POPULAR = Settings((1e5, 1e7), height=MEASURED_HEIGHT)
# Each is outside the range of training.
UNSEEN_CONDITIONS = {
    "early: delay 2 to 2.9 s": replace(POPULAR, delay=(2.0, 2.9)),
    "late: delay 4.7 to 5.5 s": replace(POPULAR, delay=(4.7, 5.5)),
    "broad: sharpness 1.5 to 1.9": replace(POPULAR, sharpness=(1.5, 1.9)),
    "narrow: sharpness 8 to 14": replace(POPULAR, sharpness=(8, 14)),
    "very strong: height 1.3 to 3": replace(POPULAR, height=(1.3, 3)),
    "noisy: slow .13 to .2, fast .1 to .2": replace(
        POPULAR, slow_noise=(0.13, 0.2), fast_noise=(0.1, 0.2)
    ),
    "misleading: missed .36 to .5, 2.1 to 3 strays": replace(
        POPULAR, missed=(0.36, 0.5), stray_per_minute=(2.1, 3)
    ),
    "no steps between sections": replace(POPULAR, section_spread=(0, 0)),
}

type Songs = dict[str, dict[str, Segmentation]]
type Segmenter = Callable[[SkipProfile | Path], Segmentation]


def run_matched_filter(profile: SkipProfile) -> Array:
    """Return section times from the highest peaks of a difference of Gaussians, 3.5 s earlier."""
    smoothed = np.log1p(gaussian_filter1d(profile.skips.astype(float), 1.1 * BIN_RATE))
    residual = smoothed - gaussian_filter1d(smoothed, 5 * BIN_RATE)
    start = round(12 * BIN_RATE)
    inner = residual[start : -round(8 * BIN_RATE)]
    peaks = pick_peaks(Curve(inner, BIN_RATE), len(inner) / BIN_RATE, 8, 0)
    times = (np.sort(peaks[: round(profile.duration / 24)]) + start) / BIN_RATE - 3.5
    return np.concatenate(([0], times, [profile.duration]))


def print_scores(
    segment: Segmenter, songs: Songs, conditions: dict[str, Settings], n_audiences: int
) -> None:
    print(f"Inner F at 0.5 s / 3 s; {len(songs)} songs, {n_audiences} simulated audiences each.")
    print("± is a standard error over songs. Hits are the boundaries within 3 s of a true one.\n")
    print(f"| Listeners | {ALGORITHM} | Filter | Margin at 3 s | Every 12 s | Confidence | Hits |")
    print("|---" * 7 + "|")
    for name, settings in conditions.items():
        scores = np.zeros((len(songs), 3, len(WINDOWS)))
        confidences, hits = [], []
        for seed in range(1, n_audiences + 1):
            for index, (song_id, levels) in enumerate(songs.items()):
                reference = levels["structural"].times
                profile = simulate_profile(levels, create_song_rng(seed, song_id), settings)
                result = segment(profile)
                grid = np.append(np.arange(0, profile.duration, 12), profile.duration)
                scores[index] += [
                    [compute_inner_f(reference, times, window) / n_audiences for window in WINDOWS]
                    for times in (result.times, run_matched_filter(profile), grid)
                ]
                distances = np.abs(result.times[1:-1, None] - reference[1:-1])
                hits.extend((distances <= 3).any(axis=1))
                confidences.extend(result.confidences)
        network, matched, regular = ("{:.3f} / {:.3f}".format(*row) for row in scores.mean(axis=0))
        margins = scores[:, 0, 1] - scores[:, 1, 1]
        margin = f"{margins.mean():+.3f} ± {margins.std() / np.sqrt(len(margins)):.3f}"
        calibration = f"{np.mean(confidences):.2f} | {np.mean(hits):.2f}"
        print(
            f"| {name} | {network} | {matched} | {margin} | {regular} | {calibration} |", flush=True
        )


def print_throughput(segment: Segmenter, n_profiles: int = 200) -> None:
    song = {"structural": Segmentation.from_boundaries(np.arange(16.0, 240, 16), 240.0)}
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, f"{seed}.csv") for seed in range(n_profiles)]
        for seed, path in enumerate(paths):
            write_profile(path, simulate_profile(song, np.random.default_rng(seed), POPULAR))
        segment(paths[0])
        rates = []
        for function in (segment, read_profile):
            start = time.process_time()
            for path in paths:
                function(path)
            rates.append(n_profiles / (time.process_time() - start))
    print(
        f"\n{rates[0]:.0f} four-minute profiles a second of CPU, from CSV files: "
        f"{rates[1] / rates[0]:.1f} times as long as reading them."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", type=Path, help="a data set with references")
    parser.add_argument("--weights", type=Path, help="instead of the shipped weights")
    parser.add_argument("--audiences", type=int, default=5, help="profiles of each song")
    parser.add_argument("--unseen", action="store_true", help="listeners unlike those of training")
    arguments = parser.parse_args()

    def segment(profile: SkipProfile | Path) -> Segmentation:
        return msaf_skip.segment(
            skip_profile=profile, algorithm=ALGORITHM, weights=arguments.weights
        )

    tracks = list_tracks(arguments.dataset)
    songs = {track.id: read_references(track.reference) for track in tracks if track.reference}
    card = open_weights(find_detector(ALGORITHM), arguments.weights).card
    if overlap := set(card.song_ids).intersection(songs):
        print(f"These weights trained on {len(overlap)} of the songs, which inflates their scores.")
    conditions = UNSEEN_CONDITIONS if arguments.unseen else CONDITIONS
    print_scores(segment, songs, conditions, arguments.audiences)
    print_throughput(segment)


if __name__ == "__main__":
    try:
        main()
    except msaf_skip.MsafSkipError as error:
        raise SystemExit(f"error: {error}") from None
