"""Writing simulated skip profiles and event logs for a data set's references."""

import zlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from msaf_skip.annotations.jams_files import read_references
from msaf_skip.datasets.layout import Track, list_tracks
from msaf_skip.errors import MsafSkipError
from msaf_skip.segmentation import Segmentation
from msaf_skip.skips.profile import CatalogueEntry, write_profile
from msaf_skip.skips.simulate import DEFAULT_SETTINGS, Settings, simulate_profile
from msaf_skip.skips.simulate_log import (
    DEFAULT_AUDIENCE,
    LOG_SETTINGS,
    Audience,
    song_plays,
    write_log,
)
from msaf_skip.util.files import PathLike
from msaf_skip.util.overwrite_guard import OverwriteGuard
from msaf_skip.util.parallel import map_batch


def simulate_dataset(
    dataset: PathLike,
    seed: int = 0,
    *,
    settings: Settings | Sequence[Settings] = DEFAULT_SETTINGS,
    overwrite: bool = False,
    n_jobs: int = -1,
) -> list[Path]:
    """Write a simulated skip profile for each track that has a reference.

    A profile depends on the seed and on its own track's id and reference, not on the other tracks.

    Parameters
    ----------
    dataset : path
        A directory with ``references/``. The profiles go to its ``skip_profiles/``.
    seed : int
        The seed of every random choice.
    settings : Settings or sequence of Settings
        The ranges from which each song draws its parameters. Of several, each song draws one.
    overwrite : bool
        Also replace real and edited profiles. By default, only unedited simulated ones are.
    n_jobs : int
        Processes; -1 uses every core.

    Returns
    -------
    list of Path
        The files that were written.

    Examples
    --------
    >>> simulate_dataset("dataset", seed=1)  # doctest: +SKIP
    """
    tracks = [
        track for track in _list_annotated(dataset) if overwrite or not _has_user_profile(track)
    ]
    mixture = [settings] if isinstance(settings, Settings) else list(settings)
    simulate = partial(_simulate_track, seed=seed, mixture=mixture, overwrite=overwrite)
    return map_batch(simulate, tracks, title="Simulating listeners", n_jobs=n_jobs)


def simulate_dataset_log(
    dataset: PathLike,
    path: PathLike,
    seed: int = 0,
    *,
    settings: Settings = LOG_SETTINGS,
    audience: Audience = DEFAULT_AUDIENCE,
    overwrite: bool = False,
) -> int:
    """Write an event log of the tracks that have a reference.

    Parameters
    ----------
    dataset : path
        A directory with ``references/``.
    path : path
        The log: ``.parquet``, ``.csv`` or ``.jsonl``.
    seed : int
        The seed of every random choice.
    settings : Settings
        The ranges from which each song draws its parameters.
    audience : Audience
        The log's days and regions.
    overwrite : bool
        Also replace a file that is not this data set's unedited simulated log.

    Returns
    -------
    int
        How many plays the log has.

    Examples
    --------
    >>> simulate_dataset_log("dataset", "plays.parquet")  # doctest: +SKIP
    """
    tracks = _list_annotated(dataset)
    guard = OverwriteGuard(
        [dataset], overwrite=overwrite, also_read=[track.reference for track in tracks]
    )
    songs = (
        song_plays(
            track.id, _read_track_levels(track), create_song_rng(seed, track.id), settings, audience
        )
        for track in tracks
    )
    return write_log(path, songs, guard)


def create_song_rng(seed: int, song_id: str) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(song_id.encode(errors="surrogateescape"))])


def _list_annotated(dataset: PathLike) -> list[Track]:
    tracks = [track for track in list_tracks(dataset) if track.reference]
    if not tracks:
        raise MsafSkipError(f"{dataset}: no JAMS files in references/ to simulate listeners from")
    return tracks


def _read_track_levels(track: Track) -> dict[str, Segmentation]:
    assert track.reference is not None
    return read_references(track.reference)


def _create_guard(track: Track, overwrite: bool = False) -> OverwriteGuard:
    assert track.reference is not None
    return OverwriteGuard([track.reference], overwrite=overwrite)


def _has_user_profile(track: Track) -> bool:
    return track.skip_profile is not None and not _create_guard(track).is_own_output(
        _get_profile_path(track)
    )


def _get_profile_path(track: Track) -> Path:
    if track.skip_profile is None or isinstance(track.skip_profile, CatalogueEntry):
        return track.root / "skip_profiles" / f"{track.id}.csv"
    return track.skip_profile


def _simulate_track(track: Track, seed: int, mixture: Sequence[Settings], overwrite: bool) -> Path:
    rng = create_song_rng(seed, track.id)
    settings = mixture[int(rng.integers(len(mixture)))]
    profile = simulate_profile(_read_track_levels(track), rng, settings)
    with _create_guard(track, overwrite).stage_output(_get_profile_path(track)) as temporary:
        write_profile(temporary, profile)
    return _get_profile_path(track)
