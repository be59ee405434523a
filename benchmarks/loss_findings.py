"""Measure the false-positive rate and the power of `losses` on simulated listeners.

    python benchmarks/loss_findings.py [--trials 200] [--only catalogue|groups]

In a null catalogue, no song has a planted drop, so every finding is false. Its songs are either
independent draws from the simulator, with their own forms and section hazards, or one hazard curve
at levels from 0.6 to 1.6. A planted drop multiplies the hazard of one inner section.
"""

import argparse
from collections.abc import Iterator

import numpy as np
import pandas as pd

from msaf_skip.segmentation import Segmentation
from msaf_skip.skips.comparisons import compare_sections, find_clearest_difference
from msaf_skip.skips.drops import find_worst_section, rank_drops
from msaf_skip.skips.histogram import count_bins
from msaf_skip.skips.losses import Trend, count_sections, section_losses
from msaf_skip.skips.simulate import sample_plays, song_hazard

FACTORS = (1.5, 2, 3, 4)
CATALOGUES = [  # Whether the songs have one curve, their number, and the streams of each
    (False, 40, 1000),
    (False, 40, 30_000),
    (False, 40, 1_000_000),
    (False, 10, 30_000),
    (True, 40, 1000),
    (True, 40, 30_000),
]
PLANTED_SONG_COUNT = 2


def draw_song(rng: np.random.Generator) -> tuple[Segmentation, np.ndarray]:
    """Return a form of 7 to 12 sections of 4 to 16 bars, and its hazard."""
    bar_counts = rng.choice([4, 8, 8, 8, 12, 16, 16], rng.integers(7, 13))
    ends = np.cumsum(bar_counts) * rng.uniform(1.6, 2.4)
    sections = Segmentation.from_boundaries(ends[:-1], ends[-1])
    return sections, song_hazard({"structural": sections}, rng)


def plant_drop(hazard: np.ndarray, sections: Segmentation, index: int, factor: float) -> np.ndarray:
    factors = np.ones(len(hazard))
    factors[slice(*map(count_bins, sections.intervals[index]))] = factor
    return 1 - (1 - hazard) ** factors


def run_catalogue_trial(
    has_one_curve: bool, song_count: int, streams: int, rng: np.random.Generator
) -> Iterator[tuple[str, float]]:
    """Yield the name and the outcome of each measurement on one catalogue."""
    songs = [draw_song(rng) for _ in range(1 if has_one_curve else song_count)]
    if has_one_curve:
        ((sections, hazard),) = songs
        songs = [(sections, 1 - (1 - hazard) ** q) for q in np.geomspace(0.6, 1.6, song_count)]
        songs = [songs[index] for index in rng.permutation(song_count)]
    profiles = [sample_plays(hazard, streams, rng) for _, hazard in songs]
    trend = Trend.of(profiles)
    tables = [
        section_losses(profile, sections, trend).assign(track_id=track_id)
        for track_id, (profile, (sections, _)) in enumerate(zip(profiles, songs, strict=True))
    ]
    for table in tables:
        yield "songs with a false finding", find_worst_section(table) is not None
    yield "catalogues with a false drop", not rank_drops(pd.concat(tables)).empty
    for factor in FACTORS:
        planted = []
        for track_id, (sections, hazard) in enumerate(songs[:PLANTED_SONG_COUNT]):
            index = rng.integers(1, len(sections.labels) - 1)
            profiles[track_id] = sample_plays(
                plant_drop(hazard, sections, index, factor), streams, rng
            )
            planted.append((track_id, index, sections))
        trend = Trend.of(profiles)
        for track_id, index, sections in planted:
            table = section_losses(profiles[track_id], sections, trend).assign(track_id=track_id)
            tables[track_id] = table
            yield f"x{factor:g} named", find_worst_section(table) == index
        drops = set(rank_drops(pd.concat(tables))[["track_id", "start"]].itertuples(index=False))
        for track_id, index, sections in planted:
            yield f"x{factor:g} listed", (track_id, sections.times[index]) in drops


def run_group_trial(streams: int, rng: np.random.Generator) -> Iterator[tuple[str, float]]:
    """Yield the outcomes for two groups of one song, each with `streams` plays."""
    sections, hazard = draw_song(rng)
    index = rng.integers(1, len(sections.labels) - 1)
    for factor in (1, *FACTORS):
        counts = (
            count_sections(sample_plays(curve, streams, rng), sections, "a group")
            for curve in (plant_drop(hazard, sections, index, factor), hazard)
        )
        finding = find_clearest_difference(pd.DataFrame(compare_sections(*counts)))
        if factor == 1:
            yield "songs with a false finding", finding is not None
        else:
            yield f"x{factor:g} named", finding == index


def print_rates(name: str, outcomes: list[tuple[str, float]]) -> None:
    rates = pd.DataFrame(outcomes).groupby(0, sort=False)[1].mean()
    print(f"{name}: {', '.join(f'{key} {rate:.1%}' for key, rate in rates.items())}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200, help="catalogues for each row")
    parser.add_argument("--only", choices=["catalogue", "groups"])
    arguments = parser.parse_args()
    rng, trials = np.random.default_rng(2), range(arguments.trials)
    for case in CATALOGUES if arguments.only != "groups" else ():
        has_one_curve, song_count, streams = case
        name = f"{song_count} songs {'of one curve' if has_one_curve else 'that differ'}"
        outcomes = [outcome for _ in trials for outcome in run_catalogue_trial(*case, rng)]
        print_rates(f"{name}, {streams:,} streams", outcomes)
    for streams in (1000, 30_000) if arguments.only != "catalogue" else ():
        group_trials = range(5 * arguments.trials)
        outcomes = [outcome for _ in group_trials for outcome in run_group_trial(streams, rng)]
        print_rates(f"Two groups, {streams:,} streams", outcomes)


if __name__ == "__main__":
    main()
