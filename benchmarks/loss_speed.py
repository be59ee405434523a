"""Measure how the CPU time of `find_losses` grows with the number of songs.

    python benchmarks/loss_speed.py [--songs 100 10000]

The catalogue is simulated, with 1,000 plays per song in two sources. The sections are given, so
no detector runs. Each figure is milliseconds per song, which is constant if the growth is linear.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from loss_findings import draw_song

from msaf_skip import Segmentation, find_losses, open_catalogue, write_profiles

STREAMS = 1000
FORM_COUNT = 100


def write_catalogue(path: Path, song_count: int) -> dict[str, Segmentation]:
    """Write a simulated catalogue, and return its songs' sections."""
    rng = np.random.default_rng(0)
    forms = [draw_song(rng) for _ in range(FORM_COUNT)]
    sections, positions, durations = {}, [], []
    for number in range(song_count):
        form, hazard = forms[number % FORM_COUNT]
        sections[str(number)] = form
        bins = np.searchsorted(np.cumsum(-np.log1p(-hazard)), rng.exponential(size=STREAMS))
        durations.append(round(form.duration * 1000))
        positions.append(np.minimum(bins * 100, durations[-1]).astype(np.int32))
    plays = {
        "track_id": pd.Categorical(list(sections)).repeat(STREAMS),
        "ms_played": np.concatenate(positions),
        "duration_ms": np.repeat(np.int32(durations), STREAMS),
        "source": pd.Categorical.from_codes(
            np.arange(song_count * STREAMS) % 2, ["album", "radio"]
        ),
    }
    write_profiles(pd.DataFrame(plays), path, by="source", n_jobs=1)
    return sections


def measure_catalogue(path: Path, song_count: int) -> dict[str, float]:
    sections, milliseconds = write_catalogue(path, song_count), {}

    def measure_call[Result](name: str, function: Callable[[], Result]) -> Result:
        start = time.process_time()
        result = function()
        milliseconds[name] = 1000 * (time.process_time() - start) / song_count
        return result

    measure_call("reading the profiles", lambda: sum(1 for _ in open_catalogue(path).profiles()))
    losses = measure_call("sections", lambda: find_losses(path, sections=sections, n_jobs=1))
    measure_call("drops and levels", lambda: (losses.drops, losses.levels))
    measure_call("text of every song", lambda: str(losses))
    measure_call("by source", lambda: find_losses(path, sections=sections, by="source", n_jobs=1))
    return milliseconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--songs", type=int, nargs="+", default=[100, 10_000])
    song_counts = parser.parse_args().songs
    with tempfile.TemporaryDirectory() as directory:
        measure_catalogue(Path(directory, "warm-up.parquet"), 5)
        results = {
            f"{count:,} songs": measure_catalogue(Path(directory, f"{count}.parquet"), count)
            for count in song_counts
        }
    print(pd.DataFrame(results).round(3).to_string())


if __name__ == "__main__":
    main()
