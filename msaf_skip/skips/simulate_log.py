"""Simulated listeners as an event log: each play, with its day and region.

As Montecchio et al. (2020) found, regions skip alike, and a song's profile changes most in the
two weeks after its release. How much it changes, and the streams of each day, are assumptions.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from scipy.ndimage import gaussian_filter1d

from msaf_skip.errors import MsafSkipError
from msaf_skip.segmentation import Segmentation
from msaf_skip.skips.histogram import BIN_MS, BIN_RATE
from msaf_skip.skips.simulate import Settings, sample_plays, song_hazard
from msaf_skip.util.files import PathLike
from msaf_skip.util.overwrite_guard import OverwriteGuard
from msaf_skip.util.types import Array

if TYPE_CHECKING:
    import pandas as pd

MAX_PLAYS_PER_SONG = 1e7
LOG_SETTINGS = Settings(streams=(1e4, 1e6))
RELEASE_DAY = np.datetime64("2018-05-01")

_NOVELTY_DAYS = 5
_NOVELTY_SMOOTHING_SECONDS = 8
_FORMATS = {
    ".parquet": "FORMAT parquet",
    ".csv": "FORMAT csv",
    ".csv.gz": "FORMAT csv, COMPRESSION gzip",
    ".jsonl": "FORMAT json",
}


@dataclass(frozen=True)
class Audience:
    """When and where songs are played.

    Attributes
    ----------
    days : int
        The number of days, from the release.
    regions : list of str
        The nth has 1/n as many plays as the first.
    novelty : float
        The standard deviation, over the song, of the log ratio between the first day's hazard and
        that of later days. It decays over about two weeks.
    """

    days: int = 30
    regions: Sequence[str] = ("US", "GB", "MX", "DE")
    novelty: float = 0.2

    def __post_init__(self) -> None:
        if not 1 <= self.days <= 3660:
            raise MsafSkipError(f"days={self.days}: must be from 1 to 3660")
        if not (self.regions and all(self.regions) and len({*self.regions}) == len(self.regions)):
            raise MsafSkipError(
                f"regions={','.join(self.regions)!r}: must be distinct, non-empty names"
            )


DEFAULT_AUDIENCE = Audience()


def song_plays(
    track_id: str,
    levels: Mapping[str, Segmentation],
    rng: np.random.Generator,
    settings: Settings = LOG_SETTINGS,
    audience: Audience = DEFAULT_AUDIENCE,
) -> pd.DataFrame:
    """Return a song's plays as the plain event table, with all of its optional columns."""
    import pandas as pd

    if settings.streams[1] > MAX_PLAYS_PER_SONG:
        raise MsafSkipError(f"a simulated log has at most {MAX_PLAYS_PER_SONG:,.0f} streams a song")
    hazard = song_hazard(levels, rng, settings)
    streams = settings.draw_streams(rng)
    daily = rng.multinomial(streams, _draw_daily_fractions(audience.days, rng))
    deviation = gaussian_filter1d(
        rng.normal(size=len(hazard)), _NOVELTY_SMOOTHING_SECONDS * BIN_RATE
    )
    deviation = audience.novelty * (deviation - deviation.mean()) / (deviation.std() or 1)
    counts = []
    for day, plays in enumerate(daily):
        factor = np.exp(deviation * np.exp(-day / _NOVELTY_DAYS))
        skips = sample_plays(1 - (1 - hazard) ** factor, plays, rng).skips
        counts.append(np.append(skips, plays - skips.sum()))
    days, bins = np.divmod(np.repeat(np.arange(np.size(counts)), np.ravel(counts)), len(hazard) + 1)
    duration = int(np.ceil(round(levels["structural"].duration * 1000, 3)))
    finished = bins == len(hazard)
    stop_ms = np.minimum(bins * BIN_MS + rng.integers(BIN_MS, size=streams), duration - 1)
    region_weights = 1 / np.arange(1, len(audience.regions) + 1)
    regions = rng.choice(len(region_weights), streams, p=region_weights / region_weights.sum())
    columns = {
        "track_id": pd.Categorical.from_codes(np.zeros(streams, int), [track_id]),
        "ms_played": np.where(finished, duration, stop_ms).astype(np.int32),
        "reason_end": pd.Categorical.from_codes(finished.astype(int), ["fwdbtn", "trackdone"]),
        "duration_ms": np.int32(duration),
        "date": (RELEASE_DAY + days).astype("datetime64[s]"),
        "region": pd.Categorical.from_codes(regions, list(audience.regions)),
    }
    return pd.DataFrame(columns)


def write_log(
    path: PathLike,
    songs: Iterable[pd.DataFrame],
    guard: OverwriteGuard | None = None,
    *,
    overwrite: bool = False,
) -> int:
    """Write tables from `song_plays` as one file, and return its number of plays.

    The default `guard` replaces only a log of the same tables, or any file with `overwrite`.
    """
    from msaf_skip.tables.sql import open_database, quote_sql_string, translate_duckdb_errors

    name = Path(path).name.lower()
    options = next((value for suffix, value in _FORMATS.items() if name.endswith(suffix)), None)
    if options is None:
        raise MsafSkipError(f"{path}: a log's name must end in {', '.join(_FORMATS)}")
    if guard is None:
        songs = list(songs)
        guard = OverwriteGuard(songs, overwrite=overwrite)
    guard.check_writable(path)
    with (
        open_database() as database,
        guard.stage_output(path) as temporary,
        translate_duckdb_errors(path),
    ):
        database.execute(
            "SET preserve_insertion_order=true; CREATE TABLE log (track_id VARCHAR, ms_played "
            "INTEGER, reason_end VARCHAR, duration_ms INTEGER, date DATE, region VARCHAR)"
        )
        for plays in songs:
            database.append("log", plays)
        copy = f"COPY log TO {quote_sql_string(str(temporary.absolute()))} ({options})"
        ((count,),) = database.execute(copy).fetchall()
    return int(count)


def _draw_daily_fractions(n_days: int, rng: np.random.Generator) -> Array:
    """Return a weekly cycle on a trend that falls for most songs and rises for some."""
    days = np.arange(n_days)
    level = np.exp(rng.uniform(-1.5, 0.5) * -np.expm1(-days / 10))
    weights = level * (1 + 0.1 * np.cos(2 * np.pi * (days - 3) / 7))
    return weights / weights.sum()
