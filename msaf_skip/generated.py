"""A small data set of generated songs, which needs no download and no system package."""

from functools import partial
from pathlib import Path

import numpy as np

from msaf_skip.datasets.simulated import simulate_dataset
from msaf_skip.skips.simulate import STRONG_HEIGHT, Settings
from msaf_skip.synthesis.arrange import arrange_chart
from msaf_skip.synthesis.compose import compose_chart
from msaf_skip.synthesis.corpus import write_take
from msaf_skip.synthesis.mixing import render_score
from msaf_skip.util.parallel import map_batch

PREFIX = "generated-"
_SONG_SECONDS = 120
# Popular songs with strong surges, so that each surge is visible in a plot.
_LISTENER_SETTINGS = Settings(streams=(1e5, 1e7), height=STRONG_HEIGHT)


def generate_dataset(dataset: Path, n_songs: int, *, seed: int = 0, n_jobs: int = -1) -> Path:
    """Write songs with their references and simulated skip profiles, and return `dataset`."""
    map_batch(
        partial(_generate_song, dataset, seed), range(1, n_songs + 1), title="Songs", n_jobs=n_jobs
    )
    simulate_dataset(dataset, seed, settings=_LISTENER_SETTINGS, n_jobs=1)
    return dataset


def _generate_song(dataset: Path, seed: int, number: int) -> None:
    rng = np.random.default_rng([seed, number])
    # Some arrangements give the melody to an instrument, and their verses could not be labelled.
    while not (score := arrange_chart(compose_chart(rng, _SONG_SECONDS), rng)).sung:
        pass
    write_take(dataset, f"{PREFIX}{number}", render_score(score, [], rng), score)
