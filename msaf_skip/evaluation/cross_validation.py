"""Systems that are fitted to the scored tracks: k-fold training, and the baseline's grid search."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from msaf_skip import cluster
from msaf_skip.datasets.layout import Track, parse_song_id
from msaf_skip.datasets.leakage import group_tracks_by_song
from msaf_skip.detectors.options import DetectorOptions
from msaf_skip.detectors.registry import DETECTORS
from msaf_skip.detectors.run import detect
from msaf_skip.detectors.song import Song
from msaf_skip.detectors.weights import open_weights
from msaf_skip.errors import MsafSkipError
from msaf_skip.evaluation.columns import CROSS_VALIDATION_NOTICE, FOLD_COUNT, GRID_SEARCH_NOTICE
from msaf_skip.evaluation.estimates import DETECTOR_LIBRARIES, get_library_versions
from msaf_skip.evaluation.systems import DetectorSystem, System
from msaf_skip.metrics import WINDOWS, compute_inner_f
from msaf_skip.segmentation import Segmentation
from msaf_skip.skips.profile import hash_profile_source
from msaf_skip.training.methods import find_method
from msaf_skip.util.cache import get_cache_path, hash_code
from msaf_skip.util.files import PathLike, is_file

PAPER_CROSS_VALIDATED_ID = "skipprofile-nn"
"""The only network that the paper cross-validates."""

_BASELINE_SPACINGS = range(2, 61)


@dataclass(frozen=True)
class CrossValidatedSystem(DetectorSystem):
    """A network with weights for each fold. `folds` gives the fold's index by track id."""

    fold_systems: Sequence[System] = ()
    folds: Mapping[str, int] = field(default_factory=dict)

    def restrict_to_track(self, track: Track) -> System:
        return self.fold_systems[self.folds[track.id]].restrict_to_track(track)

    def find_training_tracks(
        self, tracks: Sequence[Track], fingerprints: Mapping[str, str | None]
    ) -> set[str]:
        track_ids: set[str] = set()
        for fold, system in enumerate(self.fold_systems):
            test_tracks = [track for track in tracks if self.folds[track.id] == fold]
            track_ids |= system.find_training_tracks(test_tracks, fingerprints)
        return track_ids


def assign_folds(tracks: Sequence[Track], seed: int) -> dict[str, int]:
    """Return each track's fold by its id. The takes of one song are in the same fold.

    So are copies of one recording, unless that leaves fewer groups than folds.
    """
    for groups in (group_tracks_by_song(tracks), [parse_song_id(track.id) for track in tracks]):
        if len(songs := sorted(set(groups))) >= FOLD_COUNT:
            order = np.random.default_rng(seed).permutation(len(songs))
            folds = dict(zip(songs, (order % FOLD_COUNT).tolist(), strict=True))
            return {track.id: folds[group] for track, group in zip(tracks, groups, strict=True)}
    raise MsafSkipError(
        f"{tracks[0].root}: {FOLD_COUNT}-fold cross-validation needs {FOLD_COUNT} songs with a "
        f"reference and the network's inputs, got {len(songs)}"
    )


def train_folds(
    system: System,
    tracks: Sequence[Track],
    cache_directory: Path,
    *,
    start: PathLike | None,
    n_jobs: int,
    seed: int,
    device: str,
    **schedule: Any,
) -> CrossValidatedSystem:
    """Train the system's network once for each fold, on the other folds. Weights are cached."""
    from msaf_skip.training.train import train

    algorithm, folds = system.algorithm, assign_folds(tracks, seed)
    groups = dict(zip(folds, group_tracks_by_song(tracks), strict=True))
    method = find_method(algorithm)
    parent = None
    if start or method.starts_from:
        parent = open_weights(DETECTORS[method.starts_from or algorithm], start)
    digests = {track.id: _hash_training_files(track, system) for track in tracks}
    settings = {"seed": seed, "level": "structural", "device": device, **schedule}
    common_key = {
        "algorithm": algorithm,
        "parent": parent and parent.sha256,
        "settings": settings,
        # The shipped weights supply the stages that the parent lacks or training does not fit.
        "code": [method.code_hash, hash_code("datasets", "tables", "util", "weights")],
        "libraries": get_library_versions(("torch", *DETECTOR_LIBRARIES)),
    }

    def load_or_train(training_tracks: list[Track]) -> System:
        cache_key = [common_key, {track.id: digests[track.id] for track in training_tracks}]
        path = get_cache_path(cache_directory, cache_key, ".safetensors")
        with suppress(MsafSkipError):  # The file is missing or corrupt
            return replace(system, weights=path).load_weights(device=device)
        # Training reads its examples from this machine's cache, which workers may not share.
        with cluster.connect(None):
            train(training_tracks, algorithm, path, start=start, n_jobs=n_jobs, **settings)
        return replace(system, weights=path).load_weights(device=device)

    fold_systems = []
    for fold in range(FOLD_COUNT):
        training_tracks = [track for track in tracks if folds[track.id] != fold]
        fold_system = load_or_train(training_tracks)
        training_groups = {groups[track.id] for track in training_tracks}
        duplicates = [parse_song_id(name) for name in folds if groups[name] in training_groups]
        fold_systems.append(replace(fold_system, song_ids=[*fold_system.song_ids, *duplicates]))
    return CrossValidatedSystem(
        system.name,
        algorithm,
        CROSS_VALIDATION_NOTICE + (f", after: {parent.card.trained_on}" if parent else ""),
        audio_fingerprints=[value for fold in fold_systems for value in fold.audio_fingerprints],
        fold_systems=fold_systems,
        folds=folds,
    )


def search_baseline_spacing(
    references: Mapping[str, Segmentation], durations: Mapping[str, float]
) -> tuple[System, dict[str, Segmentation]]:
    """Return the baseline with the best inner F over both windows, and its estimates by track."""
    songs = {track_id: Song(known_duration=duration) for track_id, duration in durations.items()}

    def estimate_tracks(spacing: float) -> dict[str, Segmentation]:
        options = DetectorOptions(spacing=spacing)
        return {track_id: detect(song, "baseline", options) for track_id, song in songs.items()}

    def sum_inner_f(spacing: float) -> float:
        return sum(
            compute_inner_f(references[track_id].times, estimate.times, window)
            for track_id, estimate in estimate_tracks(spacing).items()
            for window in WINDOWS
        )

    spacing = max(_BASELINE_SPACINGS, key=sum_inner_f)
    trained_on = f"{GRID_SEARCH_NOTICE} chose a spacing of {spacing} s"
    options = DetectorOptions(spacing=spacing)
    system = DetectorSystem("baseline", "baseline", trained_on, options=options)
    return system, estimate_tracks(spacing)


def _hash_training_files(track: Track, system: System) -> list[str]:
    """Hash every file of a track that training may read."""
    from msaf_skip.training.weak_labels import get_weak_label_path

    sources = [getattr(track, name) for name in (*system.required_inputs, "beats", "words")]
    if is_file(weak_labels := get_weak_label_path(track)):
        sources.append(weak_labels)
    return [hash_profile_source(source) for source in (track.reference, *sources) if source]
