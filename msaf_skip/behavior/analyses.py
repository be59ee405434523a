"""The analyses of skips alone: the aggregate, and comparisons between days and between regions.

Figure numbers are those of Montecchio, Roy and Pachet (2020). A fragment is their summary of a
profile: its normalized counts from 5 s to 2 minutes, as 1150 values.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.ndimage import median_filter
from scipy.special import chdtrc

from msaf_skip.skips.catalogue import ProfileKey
from msaf_skip.skips.histogram import BIN_RATE, SkipProfile, count_bins
from msaf_skip.skips.proportions import ERROR_RATE
from msaf_skip.util.types import Array

FIRST_BIN = round(5 * BIN_RATE)
END_BIN = round(120 * BIN_RATE)
FRAGMENT_TIMES = np.arange(FIRST_BIN, END_BIN) / BIN_RATE

_RELATIVE_EDGES = np.linspace(0, 1, 201)
_ABSOLUTE_SECONDS = 600
_MEDIAN_BINS = 15
# The intervals in which regions are compared. Later ones are longer, so that each has some skips.
_INTERVAL_START_SECONDS = (0, 5, 15, 30, 60, 90)
_QUERIES_PER_BLOCK = 512
_HISTOGRAM_BINS = 100


@dataclass(frozen=True, eq=False)
class Aggregate:
    """The skips of all songs together, as fractions of all streams (Figures 2 to 4).

    Attributes
    ----------
    relative : DataFrame
        `position` (the start of each step, as a fraction of the song), `skipped` in that step, and
        `survival`: still playing at its start.
    absolute : DataFrame
        The same by `time`, for each 0.1 s bin of the first ten minutes.
    n_unknown_durations : int
        The tracks whose duration is unknown. `relative` gives them the others' median duration.
    """

    relative: pd.DataFrame
    absolute: pd.DataFrame
    n_unknown_durations: int = 0

    def skipped_by(self, seconds: float) -> float:
        return float(self.absolute.skipped[self.absolute.time < seconds].sum())


def aggregate_profiles(profiles: Iterable[SkipProfile]) -> Aggregate:
    """Sum profiles that have `listeners`."""
    relative = np.zeros((2, len(_RELATIVE_EDGES) - 1))
    absolute = np.zeros((2, round(_ABSOLUTE_SECONDS * BIN_RATE)))
    known_lengths, truncated = [], []
    for profile in profiles:
        assert profile.listeners is not None
        counts = np.stack((profile.skips, profile.listeners))
        absolute[:, : counts.shape[1]] += counts[:, : absolute.shape[1]]
        if profile.has_known_duration:
            relative += _resample_to_relative(counts)
            known_lengths.append(counts.shape[1])
        else:
            truncated.append(counts)
    median_length = round(np.median(known_lengths)) if known_lengths else 0
    for counts in truncated:
        padding = max(median_length - counts.shape[1], 0)
        relative += _resample_to_relative(np.pad(counts, ((0, 0), (0, padding))))
    streams = absolute[1, 0]

    def make_table(name: str, starts: Array, sums: Array) -> pd.DataFrame:
        skipped, survival = sums[:, : len(starts)] / streams
        return pd.DataFrame({name: starts, "skipped": skipped, "survival": survival})

    max_length = max(known_lengths + [counts.shape[1] for counts in truncated])
    times = np.arange(min(max_length, absolute.shape[1])) / BIN_RATE
    return Aggregate(
        make_table("position", _RELATIVE_EDGES[:-1], relative),
        make_table("time", times, absolute),
        len(truncated),
    )


def _resample_to_relative(counts: Array) -> Array:
    """Return the skips in each relative step and the listeners at its start, from those by bin."""
    skips, listeners = counts
    bins, edges = np.arange(len(skips) + 1), _RELATIVE_EDGES * len(skips)
    cumulative = np.interp(edges, bins, np.append(0, np.cumsum(skips)))
    return np.stack((np.diff(cumulative), np.interp(edges[:-1], bins[:-1], listeners)))


@dataclass(frozen=True, eq=False)
class Cohorts:
    """Skip counts with a row for each song and group, where a group is a day or a region.

    `counts` has the first two minutes, and zeros past the end of a shorter song.
    """

    tracks: Array
    groups: Array
    streams: Array
    counts: Array

    @classmethod
    def from_profiles(cls, profiles: Iterable[tuple[ProfileKey, SkipProfile]]) -> Cohorts:
        keys, streams, counts = [], [], []
        for key, profile in profiles:
            assert profile.listeners is not None
            keys.append(key)
            streams.append(round(profile.listeners[0]))
            counts.append(np.pad(profile.skips, (0, END_BIN))[:END_BIN].astype(np.float32))
        tracks, groups = np.array(keys, object).reshape(-1, 2).T
        return cls(tracks, groups, np.array(streams), np.reshape(counts, (-1, END_BIN)))

    def __len__(self) -> int:
        return len(self.tracks)

    def __getitem__(self, rows: Array) -> Cohorts:
        return Cohorts(self.tracks[rows], self.groups[rows], self.streams[rows], self.counts[rows])


def normalize_fragments(counts: Array) -> Array:
    """Scale each row's two minutes to sum to 1, drop the first 5 s, and take a 1.5 s median."""
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1e-9)
    # Row by row, since SciPy's median is many times as fast in one dimension.
    rows = [median_filter(row[FIRST_BIN:], _MEDIAN_BINS, mode="nearest") for row in fractions]
    return np.reshape(rows, (-1, len(FRAGMENT_TIMES)))


def resample_pooled(counts: Array, rng: np.random.Generator) -> Array:
    """Return rows with as many skips as these, all drawn from their common profile.

    They differ only by sampling noise, which is larger where streams are fewer.
    """
    pooled = counts.sum(axis=0, dtype=float) + 1e-9
    totals = np.rint(counts.sum(axis=1)).astype(int)
    return rng.multinomial(totals, pooled / pooled.sum()).astype(np.float32)


def compute_drift(days: Cohorts, rng: np.random.Generator) -> pd.DataFrame:
    """Return a row for each song and day (Figures 7 to 9). The first day counts as the release.

    Returns
    -------
    DataFrame
        `track_id`, `date`, `day` (from 0), `streams`, and the distance of that day's fragment
        `from_previous_day` and `from_release`. The two columns that end in `_by_chance` are what
        Poisson noise alone would give: it grows as streams fall.
    """
    tables = []
    for track, rows in pd.Series(days.tracks).groupby(days.tracks).indices.items():
        song = days[rows[np.argsort(days.groups[rows])]]
        dates = song.groups.astype("datetime64[D]")
        table = {
            "track_id": track,
            "date": song.groups,
            "day": (dates - dates[0]).astype(int),
            "streams": song.streams,
        }
        is_consecutive = np.diff(table["day"], prepend=-2) == 1
        for suffix, counts in {
            "": song.counts,
            "_by_chance": resample_pooled(song.counts, rng),
        }.items():
            vectors = normalize_fragments(counts)
            steps = np.linalg.norm(vectors - np.roll(vectors, 1, axis=0), axis=1)
            table[f"from_previous_day{suffix}"] = np.where(is_consecutive, steps, np.nan)
            table[f"from_release{suffix}"] = np.linalg.norm(vectors - vectors[0], axis=1)
        tables.append(pd.DataFrame(table))
    return pd.concat(tables, ignore_index=True)


def rank_songs_by_drift(table: pd.DataFrame) -> list[str]:
    """Return the more streamed half of the songs, in ascending order of drift."""
    later = table[table.day > 0]
    excess = (later.from_release - later.from_release_by_chance).groupby(later.track_id).mean()
    streams = later.groupby("track_id").streams.sum()
    return list(excess[streams >= streams.quantile(0.5, "lower")].sort_values().index)


def compare_regions(regions: Cohorts) -> pd.DataFrame:
    """Return a row for each pair of regions with a common song, significant and largest first.

    A play is skipped in one of six intervals of the first two minutes, or in none. Each common
    song adds Pearson's chi-square for those counts, so which songs a region plays has no effect.

    Returns
    -------
    DataFrame
        `region`, `other_region`, and the number of `songs` that both have. `skipped` and
        `other_skipped` are the mean fractions skipped within two minutes. `distance` is the
        chi-square distance, without the part that sampling noise adds. `p_value` is corrected for
        the number of pairs, and `is_clear` says that it is under 0.05.
    """
    names, codes = np.unique(regions.groups, return_inverse=True)
    intervals = np.add.reduceat(
        regions.counts, list(map(count_bins, _INTERVAL_START_SECONDS)), axis=1, dtype=float
    )
    counts = np.column_stack([intervals, (regions.streams - intervals.sum(axis=1)).clip(0)])
    sums = np.zeros((5, len(names), len(names)))
    for rows in pd.Series(regions.tracks).groupby(regions.tracks).indices.values():
        sums[:, codes[rows, None], codes[rows]] += _compute_pair_terms(counts[rows])
    first, second = np.nonzero(np.triu(sums[0], 1))
    songs, chi_square, dof, weight, skipped = sums[:, first, second]
    p_values = np.minimum(chdtrc(dof.clip(1), chi_square) * len(first), 1)
    table = pd.DataFrame(
        {
            "region": names[first],
            "other_region": names[second],
            "songs": songs.astype(int),
            "skipped": skipped / songs,
            "other_skipped": sums[-1, second, first] / songs,
            "distance": np.sqrt((chi_square - dof).clip(0) / weight),
            "p_value": p_values,
            "is_clear": p_values < ERROR_RATE,
        }
    )
    return table.sort_values(["is_clear", "distance"], ascending=False, ignore_index=True)


def summarize_region_differences(table: pd.DataFrame) -> str:
    """Return a sentence that names the regions that differ most."""
    top = table.iloc[0]
    if not top["is_clear"]:
        return "No two regions clearly differ in how they skip the same songs."
    songs = "1 song" if top["songs"] == 1 else f"{top['songs']} songs"
    return (
        f"The regions that differ most are {top['region']} and {top['other_region']}: over "
        f"{songs}, they skip {top['skipped']:.1%} and {top['other_skipped']:.1%} of "
        "their plays within two minutes."
    )


def _compute_pair_terms(counts: Array) -> Array:
    """Return what one song adds to the five sums, from its regions x outcomes, for each pair."""
    plays = counts.sum(axis=1)
    fractions = counts / plays[:, None]
    pair_plays = plays[:, None] + plays
    pooled = (counts[:, None] + counts) / pair_plays[..., None]
    squared_distance = ((fractions[:, None] - fractions) ** 2 / np.where(pooled, pooled, 1)).sum(
        axis=2
    )
    weight = plays[:, None] * plays / pair_plays
    dof = (pooled > 0).sum(axis=2) - 1
    skipped = 1 - fractions[:, -1:]
    return np.array(np.broadcast_arrays(1, weight * squared_distance, dof, weight, skipped))


@dataclass(frozen=True, eq=False)
class Specificity:
    """How well each fragment retrieves the same song's other fragments (Figures 5 and 6).

    Attributes
    ----------
    map, random_map : float
        The mean average precision, and that of a random ranking.
    streams_only_map : float
        The same for profiles with these numbers of skips but one common shape. Songs differ in
        popularity, and so in noise; only what `map` has over this comes from their shapes.
    distances : DataFrame
        A histogram: the `distance` at each bin's centre, and the fraction of the `same_song` and of
        the `different_song` pairs in it.
    """

    map: float
    random_map: float
    streams_only_map: float
    distances: pd.DataFrame
    cohorts: Cohorts


def compute_specificity(cohorts: Cohorts, rng: np.random.Generator) -> Specificity:
    vectors, songs = normalize_fragments(cohorts.counts), cohorts.tracks
    return Specificity(
        compute_mean_average_precision(vectors, songs),
        compute_random_map(songs),
        compute_mean_average_precision(
            normalize_fragments(resample_pooled(cohorts.counts, rng)), songs
        ),
        _compute_distance_histogram(vectors, songs),
        cohorts,
    )


def compute_mean_average_precision(vectors: Array, songs: Array) -> float:
    """Rank all other vectors by Euclidean distance from each one; its song's are the relevant ones.

    A song's only vector is not a query. Equal distances share the last of their ranks.
    """
    precisions = []
    for distances, is_same in _iterate_distance_blocks(vectors, songs):
        for ranked, row, same in zip(np.sort(distances), distances, is_same, strict=True):
            if len(relevant := np.sort(row[same])):
                n_relevant = np.searchsorted(relevant, relevant, "right")
                precisions.append(np.mean(n_relevant / np.searchsorted(ranked, relevant, "right")))
    return float(np.mean(precisions))


def compute_random_map(songs: Array) -> float:
    """Return the exact expectation of the MAP of rankings that are shuffled."""
    _, inverse, sizes = np.unique(songs, return_inverse=True, return_counts=True)
    relevant, ranked = sizes[inverse][sizes[inverse] > 1] - 1, len(songs) - 1
    harmonic = np.sum(1 / np.arange(1, ranked + 1))
    others_above = (relevant - 1) / max(ranked - 1, 1) * (ranked - harmonic)
    return float(np.mean(harmonic + others_above) / ranked)


def _compute_distance_histogram(vectors: Array, songs: Array) -> pd.DataFrame:
    # No two vectors are further apart than twice the furthest from their mean.
    max_distance = 2 * np.linalg.norm(vectors - vectors.mean(axis=0), axis=1).max() * 1.001 or 1
    same, total = np.zeros((2, _HISTOGRAM_BINS))
    for distances, is_same in _iterate_distance_blocks(vectors, songs):
        same += np.histogram(distances[is_same], _HISTOGRAM_BINS, (0, max_distance))[0]
        total += np.histogram(distances, _HISTOGRAM_BINS, (0, max_distance))[0]
    centres = (np.arange(_HISTOGRAM_BINS) + 0.5) * max_distance / _HISTOGRAM_BINS
    fractions = {
        "same_song": same / same.sum(),
        "different_song": (total - same) / (total - same).sum(),
    }
    return pd.DataFrame({"distance": centres, **fractions})[: np.flatnonzero(total)[-1] + 1]


def _iterate_distance_blocks(vectors: Array, songs: Array) -> Iterator[tuple[Array, Array]]:
    """Yield some rows' distances to all rows, and which are of the same song. Their own is inf."""
    _, codes = np.unique(songs, return_inverse=True)
    # Centred, so that single precision is not spent on what all profiles share.
    centred = (vectors - vectors.mean(axis=0)).astype(np.float32)
    squares = np.einsum("ij,ij->i", centred, centred)
    for start in range(0, len(vectors), _QUERIES_PER_BLOCK):
        rows = np.arange(start, min(start + _QUERIES_PER_BLOCK, len(vectors)))
        distances = np.sqrt((squares[rows, None] + squares - 2 * centred[rows] @ centred.T).clip(0))
        is_same = codes[rows, None] == codes
        distances[rows - start, rows], is_same[rows - start, rows] = np.inf, False
        yield distances, is_same
