"""From listening logs to skip profiles, and on to section boundaries, with no audio.

    python examples/logs_to_boundaries.py [LOG...]

Without logs, it simulates the listeners of three songs. It writes to example_output/logs/.
"""

import sys
from pathlib import Path

import numpy as np

import msaf_skip
from msaf_skip.skips.simulate import STRONG_HEIGHT, Settings
from msaf_skip.skips.simulate_log import song_plays, write_log

OUTPUT_DIRECTORY = Path("example_output/logs")


def simulate_log():
    rng, songs = np.random.default_rng(0), []
    settings = Settings(streams=(3e5, 3e5), height=STRONG_HEIGHT)
    for name in ("first", "second", "third"):
        boundaries = np.cumsum(rng.uniform(12, 24, 8)).round(1)
        print(f"{name} was made with", *boundaries)
        sections = msaf_skip.Segmentation.from_boundaries(boundaries, boundaries[-1] + 20)
        songs.append(song_plays(name, {"structural": sections}, rng, settings))
    write_log(OUTPUT_DIRECTORY / "simulated_plays.parquet", songs)
    return OUTPUT_DIRECTORY / "simulated_plays.parquet"


def main(*logs):
    # The catalogue grows with each new log, and skips the logs that it has already counted.
    path = OUTPUT_DIRECTORY / ("profiles.parquet" if logs else "simulated_profiles.parquet")
    tally = msaf_skip.write_profiles(logs or simulate_log(), path, min_streams=10_000)
    print(f"{tally.profiles} profiles of {tally.streams:,} streams are in {path}")
    for note in tally.notes:
        print(note)

    for (track_id,), profile in msaf_skip.open_catalogue(path).profiles():
        result = msaf_skip.segment(skip_profile=profile, algorithm="skipprofile-nn")
        print(f"{track_id} has boundaries at", *result.times[1:-1].round(1))


if __name__ == "__main__":
    main(*sys.argv[1:])
