"""How much of the reference's chorus each song's preview holds.

    python benchmarks/preview.py DATASET [--seconds 30] [--weights DIRECTORY]

Songs whose reference has no chorus are excluded. For comparison, it also scores the excerpt that
starts at 0:30 and the one in the middle of the song, which need no analysis.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np

from msaf_skip import Segmentation, load, segment
from msaf_skip.datasets.layout import Track, list_tracks
from msaf_skip.segmentation import map_label_to_function
from msaf_skip.util.parallel import map_batch

MIN_CHORUS_SECONDS = 10
METHODS = ("preview", "from 0:30", "the middle")


def get_chorus_intervals(reference: Segmentation) -> np.ndarray:
    return reference.intervals[
        [map_label_to_function(label) == "chorus" for label in reference.labels]
    ]


def measure_chorus_seconds(seconds: float, weights: Path | None, track: Track) -> list[float]:
    """Return the seconds of chorus in each of `METHODS`."""
    assert track.reference is not None
    result, choruses = (
        segment(track.audio, weights=weights),
        get_chorus_intervals(load(track.reference)),
    )
    starts = (result.preview(seconds)[0], 30, (result.duration - seconds) / 2)
    return [np.diff(choruses.clip(start, start + seconds)).sum() for start in starts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset")
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--weights", type=Path, help="a directory, instead of the shipped weights")
    parser.add_argument("--jobs", "-j", type=int, default=-1)
    arguments = parser.parse_args()
    tracks = [
        track
        for track in list_tracks(arguments.dataset)
        if track.audio and track.reference and len(get_chorus_intervals(load(track.reference)))
    ]
    score = partial(measure_chorus_seconds, arguments.seconds, arguments.weights)
    chorus_seconds = np.array(map_batch(score, tracks, title="Previews", n_jobs=arguments.jobs))
    print(f"{'seconds of chorus':50}", *(f"{name:>11}" for name in METHODS))
    for track, row in zip(tracks, chorus_seconds, strict=True):
        print(f"{track.id:50}", *(f"{seconds:11.1f}" for seconds in row))
    title = f"songs with {MIN_CHORUS_SECONDS} s or more, of {len(tracks)}"
    print(
        f"{title:50}",
        *(f"{count:11}" for count in (chorus_seconds >= MIN_CHORUS_SECONDS).sum(axis=0)),
    )


if __name__ == "__main__":
    main()
