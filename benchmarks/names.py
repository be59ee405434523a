"""The label accuracy of `structure-nn`, and the calibration of its label confidences.

    python benchmarks/names.py RECORDINGS:'[ju]*' CORPUS/chroma-valid
    python benchmarks/names.py SONGS --excerpts

Data sets are given as for accuracy.py. Every figure is a fraction of the annotated time.
`--excerpts` segments four evenly spaced 30 s excerpts of each song, each on its own.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from accuracy import select_tracks

from msaf_skip import Segmentation, segment
from msaf_skip.annotations.jams_files import read_references
from msaf_skip.audio.decode import SAMPLE_RATE, load_samples
from msaf_skip.datasets.layout import Track
from msaf_skip.detectors.options import DetectorOptions
from msaf_skip.detectors.run import detect
from msaf_skip.detectors.song import Song
from msaf_skip.segmentation import FUNCTIONS, map_label_to_function
from msaf_skip.training.examples import load_track_spectra
from msaf_skip.util.parallel import map_batch
from msaf_skip.util.types import Array

THREE_CLASSES = {"chorus": 1, "verse": 2, "pre-chorus": 2}
EXCERPT_SECONDS = 30
EXCERPT_COUNT = 4


class FrameLabels(NamedTuple):
    reference: Array
    estimate: Array
    confidence: Array


def sample_labels(reference: Segmentation, estimate: Segmentation, start: float = 0) -> FrameLabels:
    """Sample every 0.1 s that has a reference function. `estimate` begins at `start` seconds."""
    times = np.arange(0, min(estimate.duration, reference.duration - start), 0.1)
    functions = np.array([map_label_to_function(label) or "" for label in reference.labels])
    expected = functions[np.searchsorted(reference.times[1:-1], times + start)]
    indices = np.searchsorted(estimate.times[1:-1], times)[expected != ""]
    labels = np.array(estimate.labels)[indices]
    return FrameLabels(expected[expected != ""], labels, estimate.label_confidences[indices])


def label_track(weights: Path | None, track: Track) -> list[FrameLabels]:
    song = Song(track.audio) if track.audio else Song.from_spectra(load_track_spectra(track))
    estimate = detect(song, "structure-nn", DetectorOptions(weights=weights))
    return [sample_labels(read_references(track.reference)["structural"], estimate)]


def label_excerpts(weights: Path | None, track: Track) -> list[FrameLabels]:
    samples, reference = load_samples(track.audio), read_references(track.reference)["structural"]
    last_start = len(samples) / SAMPLE_RATE - EXCERPT_SECONDS
    results = []
    for start in np.linspace(0, last_start, EXCERPT_COUNT + 2)[1:-1]:
        excerpt = samples[int(start * SAMPLE_RATE) :][: EXCERPT_SECONDS * SAMPLE_RATE]
        estimate = segment(excerpt, SAMPLE_RATE, weights=weights)
        results.append(sample_labels(reference, estimate, start))
    return results


def print_accuracy(recordings: list[FrameLabels]) -> None:
    recordings = [frames for frames in recordings if len(frames.reference)]
    to_class = np.vectorize(lambda label: THREE_CLASSES.get(label, 0))
    rows = [
        (
            np.mean(reference == estimate),
            np.mean(to_class(reference) == to_class(estimate)),
            confidence.mean(),
        )
        for reference, estimate, confidence in recordings
    ]
    summary = "all labels {:.3f}, three classes {:.3f}, mean confidence {:.3f}"
    print(f"  {len(recordings)} recordings:", summary.format(*np.mean(rows, axis=0)))
    reference, estimate, confidence = map(np.concatenate, zip(*recordings, strict=True))
    is_correct = reference == estimate
    recalls = (
        f"{label} {is_correct[reference == label].mean():.2f}"
        for label in FUNCTIONS
        if label in reference
    )
    print("  Recall:", ", ".join(recalls))
    bins = np.digitize(confidence, [0.5, 0.7, 0.9])
    for in_bin in (bins == index for index in np.unique(bins)):
        print(
            f"  Confidence {confidence[in_bin].mean():.2f} ({in_bin.mean():.0%} of the time): "
            f"accuracy {is_correct[in_bin].mean():.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("datasets", nargs="+")
    parser.add_argument("--weights", type=Path)
    parser.add_argument("--excerpts", action="store_true")
    arguments = parser.parse_args()
    label = partial(label_excerpts if arguments.excerpts else label_track, arguments.weights)
    for dataset in arguments.datasets:
        print(dataset)
        results = map_batch(label, select_tracks(dataset), title="Labeling")
        print_accuracy([frames for result in results for frames in result])


if __name__ == "__main__":
    main()
