"""`analyse_behavior`: counting logs, and running every analysis that they allow."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from msaf_skip.annotations.reader import read_sections
from msaf_skip.behavior.analyses import (
    Cohorts,
    aggregate_profiles,
    compare_regions,
    compute_drift,
    compute_specificity,
)
from msaf_skip.behavior.boundaries import (
    ALGORITHM,
    MARGIN_SECONDS,
    MIN_RESPONSE_SKIPS,
    compute_boundary_response,
    describe_track,
    search_delay,
)
from msaf_skip.behavior.findings import OUTPUT_NAMES, Behavior
from msaf_skip.datasets.layout import Track, list_tracks
from msaf_skip.detectors.options import DetectorOptions
from msaf_skip.detectors.registry import find_detector
from msaf_skip.detectors.run import detect
from msaf_skip.detectors.song import Song
from msaf_skip.detectors.weights import open_weights
from msaf_skip.errors import MsafSkipError
from msaf_skip.logs.inputs import Events
from msaf_skip.logs.options import LogOptions
from msaf_skip.logs.profiles import open_temporary_catalogue
from msaf_skip.segmentation import Segmentation
from msaf_skip.skips.catalogue import UNKNOWN_GROUP, Catalogue, ProfileKey
from msaf_skip.skips.catalogue_header import CatalogueHeader
from msaf_skip.skips.histogram import MIN_SKIPS, SkipProfile
from msaf_skip.tables.sql import DEFAULT_MEMORY_GB
from msaf_skip.util.files import PathLike
from msaf_skip.util.overwrite_guard import OverwriteGuard
from msaf_skip.util.parallel import iterate_batch

# Cohorts are compared in pairs, so the time is quadratic.
MAX_COHORTS = 30_000
# Sections must not depend on the skips that are tested against them, so this detector reads none.
_AUDIO_ALGORITHM = "structure-nn"

type _GroupProfiles = Iterable[tuple[ProfileKey, SkipProfile]]


def analyse_behavior(
    events: Events,
    out: PathLike | None = None,
    *,
    dataset: PathLike | None = None,
    track: str | None = None,
    songs: int = 100,
    days: int = 30,
    min_streams: int = 500,
    overwrite: bool = False,
    weights: PathLike | None = None,
    seed: int = 0,
    memory_gb: float = DEFAULT_MEMORY_GB,
    n_jobs: int = -1,
    **log_options: Any,
) -> Behavior:
    """Run the analyses of Montecchio, Roy and Pachet (2020) on logs, and test the paper's claim.

    Parameters
    ----------
    events : path, DataFrame, or a list of them
        Logs or catalogues, as files, directories or globs.
    out : path, optional
        A directory for the tables and figures.
    dataset : path, optional
        A data set with references or audio, named after track ids. The boundary response needs
        either, and the delay needs references.
    track : str, optional
        The example's id. By default the most streamed track, of those with a reference if any.
    songs : int
        The comparisons and the delay use this many of the most streamed tracks. The aggregate and
        the boundary response use all.
    days : int
        The number of days to compare, from each song's first.
    min_streams : int
        A song's day or region with fewer streams is excluded from the comparisons.
    overwrite : bool
        Also replace edited files, other programs' files and other logs' results.
    weights : path, optional
        Weights of `skipprofile-nn`, for the example.
    seed : int
        The seed of the permutation test and of the resampled baselines.
    memory_gb, n_jobs, **log_options
        As for `make_profiles`, whose options for reading logs are all accepted.

    Returns
    -------
    Behavior
        With the `summary`, the `tables`, and `notes` on the analyses that the logs do not allow.

    Examples
    --------
    >>> import pandas as pd
    >>> plays = pd.DataFrame({"track_id": "a", "ms_played": [900, 60_000], "duration_ms": 60_000})
    >>> analyse_behavior(plays).summary["skipped_by_5s"]
    0.5
    """
    options = LogOptions(**log_options)
    for name, value in (("songs", songs), ("days", days)):
        if value < 1:
            raise MsafSkipError(f"{name}={value}: must be at least 1")
    dataset_tracks = _index_tracks(dataset) if dataset else {}
    weights = open_weights(find_detector(ALGORITHM), weights).path
    output_directory = None if out is None else Path(out)
    logs = [events] if isinstance(events, str | os.PathLike | pd.DataFrame) else list(events)
    if output_directory:
        OverwriteGuard(logs, overwrite=overwrite).check_writable(
            *(output_directory / name for name in OUTPUT_NAMES)
        )
    with open_temporary_catalogue(
        logs, CatalogueHeader(), options, memory_gb, n_jobs, out=output_directory, any_groups=True
    ) as (catalogue, tally):
        streams = catalogue.streams
        if track is not None and track not in streams:
            raise MsafSkipError(f"track={track!r}: the logs have no plays of that track")
        aggregate = aggregate_profiles(profile for _, profile in catalogue.profiles())
        result = Behavior(logs, tally, len(streams), aggregate)
        if aggregate.n_unknown_durations == len(streams):
            result.notes.append(
                "No track's duration is known, so aggregate_relative ends each at its last stop"
            )
        ranked = sorted(streams, key=lambda track_id: -streams[track_id])
        rng = np.random.default_rng(seed)
        _add_comparisons(result, catalogue, ranked[:songs], days, min_streams, rng)
        tracks = {
            track_id: dataset_tracks[stem]
            for stem, track_id in catalogue.ids.items()
            if stem in dataset_tracks
        }
        sections = _add_boundary_response(result, catalogue, tracks, n_jobs, seed)
        references = {
            track_id: sections[track_id]
            for track_id in ranked
            if track_id in sections and tracks[track_id].reference
        }
        example_id = track or next(iter(references), ranked[0])
        _add_example(result, catalogue, example_id, references.get(example_id), weights)
        _add_delay(result, catalogue, dict(list(references.items())[:songs]))
    if output_directory:
        result.save(output_directory, overwrite=overwrite)
    return result


def _index_tracks(dataset: PathLike) -> dict[str, Track]:
    tracks = {track.id: track for track in list_tracks(dataset) if track.reference or track.audio}
    if not tracks:
        raise MsafSkipError(f"{dataset}: no JAMS files in references/ and no recordings in audio/")
    return tracks


def _add_comparisons(
    result: Behavior,
    catalogue: Catalogue,
    track_ids: Sequence[str],
    days: int,
    min_streams: int,
    rng: np.random.Generator,
) -> None:
    """Add the analyses of days and of regions."""
    for by, column in {"day": "date", "region": "region"}.items():
        if column not in catalogue.header.by:
            result.notes.append(f"No comparison of {by}s: it needs a {column} in every log")
            continue
        profiles = _filter_by_streams(catalogue.profiles(sorted(track_ids), [column]), min_streams)
        if by == "day":
            profiles = _take_first_days(profiles, days)
        cohorts = Cohorts.from_profiles(_enforce_cohort_limit(profiles))
        n_songs = len(set(cohorts.tracks))
        if by == "day" and len(cohorts) > n_songs:
            result.drift = compute_drift(cohorts, rng)
        if by == "region" and len(cohorts) > n_songs:
            result.regions = compare_regions(cohorts)
        if len(cohorts) > n_songs > 1:
            result.specificity[by] = compute_specificity(cohorts, rng)
        else:
            result.notes.append(
                f"No MAP by {by}: it needs two songs, and one with two {by}s, of {min_streams:,} "
                f"streams each; there are {len(cohorts)} such {by}s of {n_songs} songs"
            )


def _filter_by_streams(profiles: _GroupProfiles, min_streams: int) -> _GroupProfiles:
    for key, profile in profiles:
        assert profile.listeners is not None
        if profile.listeners[0] >= min_streams and key[1] != UNKNOWN_GROUP:
            yield key, profile


def _take_first_days(profiles: _GroupProfiles, days: int) -> _GroupProfiles:
    first_days: dict[str, np.datetime64] = {}
    for (track_id, date), profile in profiles:
        day = np.datetime64(date)
        if day - first_days.setdefault(track_id, day) < np.timedelta64(days, "D"):
            yield (track_id, date), profile


def _enforce_cohort_limit(profiles: _GroupProfiles) -> _GroupProfiles:
    for index, item in enumerate(profiles):
        if index == MAX_COHORTS:
            raise MsafSkipError(
                f"over {MAX_COHORTS:,} profiles to compare in pairs; lower songs= or days="
            )
        yield item


def _add_boundary_response(
    result: Behavior, catalogue: Catalogue, tracks: Mapping[str, Track], n_jobs: int, seed: int
) -> dict[str, Segmentation]:
    """Add the pooled response, and return the sections of each track that could be used."""
    sections: dict[str, Segmentation] = {}
    errors: list[MsafSkipError] = []

    def iterate_songs(
        track_ids: list[str], n_jobs: int
    ) -> Iterator[tuple[SkipProfile, Segmentation]]:
        selected = [tracks[track_id] for track_id in track_ids]
        outcomes = iterate_batch(_load_sections, selected, title="Sections", n_jobs=n_jobs)
        for outcome, track_id in zip(outcomes, track_ids, strict=True):
            try:
                if isinstance(outcome, MsafSkipError):
                    raise outcome
                profile = _fit_profile(catalogue, track_id, outcome)
            except MsafSkipError as error:
                errors.append(error)
            else:
                sections[track_id] = outcome
                yield profile, outcome

    annotated = [track_id for track_id, track in tracks.items() if track.reference]
    unannotated = [track_id for track_id, track in tracks.items() if not track.reference]
    # Reading a reference takes less time than sending it to a worker.
    songs = chain(iterate_songs(annotated, 1), iterate_songs(unannotated, n_jobs))
    result.boundary_response = compute_boundary_response(songs, np.random.default_rng(seed))
    if errors:
        result.notes.append(
            f"Excluded {len(errors):,} of the data set's tracks; the first error: {errors[0]}"
        )
    if n_estimated := len(sections.keys() & unannotated):
        result.notes.append(
            f"Tracks with no reference, whose sections {_AUDIO_ALGORITHM} estimated from the "
            f"audio: {n_estimated:,}"
        )
    if not result.boundary_response:
        result.notes.append(
            f"No boundary response: it needs {MIN_RESPONSE_SKIPS} skips over {MARGIN_SECONDS} s "
            "from either end, in tracks that have a reference or audio with boundaries in "
            f"dataset=; {len(sections):,} of the logs' tracks are there"
        )
    return sections


def _load_sections(track: Track) -> Segmentation:
    """Return the times and labels of a track's reference or, without one, of its audio."""
    if track.reference:
        sections = read_sections(track.reference)
    else:
        sections = detect(Song(track.audio), _AUDIO_ALGORITHM, DetectorOptions())
    return Segmentation(sections.times, sections.labels)


def _fit_profile(catalogue: Catalogue, track_id: str, sections: Segmentation) -> SkipProfile:
    return catalogue.profile(track_id).fitted_to(sections.duration, f"track {track_id!r}")


def _add_example(
    result: Behavior,
    catalogue: Catalogue,
    track_id: str,
    reference: Segmentation | None,
    weights: PathLike,
) -> None:
    profile = catalogue.profile(track_id)
    if (count := profile.skips.sum()) >= MIN_SKIPS:
        result.example = describe_track(track_id, profile, reference, weights)
    else:
        result.notes.append(f"No example: {track_id!r} has {count:g} skips, and needs {MIN_SKIPS}")


def _add_delay(
    result: Behavior, catalogue: Catalogue, references: Mapping[str, Segmentation]
) -> None:
    songs = [
        (profile, sections.times)
        for track_id, sections in sorted(references.items())
        if (profile := _fit_profile(catalogue, track_id, sections)).skips.sum() >= MIN_SKIPS
    ]
    if not songs:
        result.notes.append(
            f"No delay: it needs a data set with the reference of a track of {MIN_SKIPS} skips"
        )
        return
    result.delay = search_delay(songs)
    if result.delay.seconds is None:
        result.notes.append(f"No delay: on these {len(songs)} songs, none does better than chance")
