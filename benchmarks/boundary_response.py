"""The pooled boundary response: its false positive rate, its power and its speed.

    python benchmarks/boundary_response.py DATASET [--runs 400] [--songs 100 10000]

DATASET has the references to simulate, such as the Harmonix Set's. All listeners are simulated.
"""

import argparse
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import pandas as pd

from msaf_skip import analyse_behavior
from msaf_skip.annotations.jams_files import read_references
from msaf_skip.behavior.boundaries import compute_boundary_response
from msaf_skip.datasets.layout import list_tracks
from msaf_skip.segmentation import Segmentation
from msaf_skip.skips.histogram import SkipProfile
from msaf_skip.skips.simulate import MEASURED_HEIGHT, Settings, simulate_profile
from msaf_skip.skips.simulate_log import Audience, song_plays

LOG_COLUMNS = ["ms_played", "reason_end", "duration_ms"]
NO_SURGES = (0, 0)
# The number of songs, and their listeners.
CONDITIONS = (
    (3, Settings((1e3, 1e6), height=NO_SURGES)),
    (30, Settings((1e2, 1e3), height=NO_SURGES)),
    (30, Settings((1e2, 1e7), height=NO_SURGES)),
    (30, Settings((1e6, 1e6), height=NO_SURGES)),
    (100, Settings((300, 300), height=MEASURED_HEIGHT)),
    (300, Settings((300, 300), height=MEASURED_HEIGHT)),
)

type Levels = dict[str, Segmentation]


def simulate_songs(
    songs: Sequence[Levels], count: int, settings: Settings, rng: np.random.Generator
) -> Iterator[tuple[SkipProfile, Segmentation]]:
    for index in rng.choice(len(songs), count, replace=count > len(songs)):
        yield simulate_profile(songs[index], rng, settings), songs[index]["structural"]


def print_error_rates(songs: Sequence[Levels], runs: int) -> None:
    print("| Songs | Streams | Height | Runs | Effect found | p < .05 | Interval excludes 1 |")
    print("|---" * 7 + "|")
    rng = np.random.default_rng(0)
    for count, settings in CONDITIONS:
        n_runs = runs if settings.height == NO_SURGES else max(runs // 10, 1)
        results = [
            (
                result.has_effect,
                result.p_value < 0.05,
                result.ratio_low > 1 or result.ratio_high < 1,
            )
            for _ in range(n_runs)
            if (
                result := compute_boundary_response(
                    simulate_songs(songs, count, settings, rng), rng
                )
            )
        ]
        rates = " | ".join(f"{rate:.1%}" for rate in np.mean(results, axis=0))
        streams = "{:g} to {:g}".format(*settings.streams)
        print(f"| {count} | {streams} | {settings.height} | {len(results)} | {rates} |", flush=True)


def print_times(references: Sequence[Path], songs: Sequence[Levels], counts: Sequence[int]) -> None:
    """Time the response alone, and `analyse_behavior` from 300 plays and a reference a song."""
    rng, settings = np.random.default_rng(0), Settings((300, 300))
    pairs = list(simulate_songs(songs, 100, settings, rng))
    plays = [song_plays("", song, rng, settings, Audience(1))[LOG_COLUMNS] for song in songs[:100]]
    for count in counts:
        start = time.process_time()
        compute_boundary_response(islice(cycle(pairs), count), rng)
        response_seconds = time.process_time() - start
        with tempfile.TemporaryDirectory() as dataset:
            Path(dataset, "references").mkdir()
            for index in range(count):
                target = Path(dataset, "references", f"{index}.jams")
                shutil.copy(references[index % len(plays)], target)
            log = pd.concat(
                plays[index % len(plays)].assign(track_id=str(index)) for index in range(count)
            )
            start = time.process_time()
            analyse_behavior(log, dataset=dataset)
            total_seconds = time.process_time() - start
        print(
            f"{count:,} songs: {response_seconds:.2f} s of CPU for the response, "
            f"{total_seconds:.1f} s for all of analyse_behavior",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", type=Path, help="a data set with references")
    parser.add_argument("--runs", type=int, default=400, help="simulations without surges")
    parser.add_argument("--songs", type=int, nargs="*", default=[100, 10_000], help="sizes to time")
    arguments = parser.parse_args()
    tracks = list_tracks(arguments.dataset)
    references = [track.reference for track in tracks if track.reference]
    songs = list(map(read_references, references))
    print_times(references, songs, arguments.songs)
    if arguments.runs:
        print_error_rates(songs, arguments.runs)


if __name__ == "__main__":
    main()
