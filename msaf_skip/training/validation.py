"""Scoring weights on songs that they did not train on, by the pipeline that users run."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from msaf_skip.annotations.beat_files import read_beats
from msaf_skip.annotations.reader import validate_audio_duration
from msaf_skip.datasets.layout import Track
from msaf_skip.datasets.leakage import (
    check_roles_disjoint,
    find_training_overlap,
    group_tracks_by_song,
)
from msaf_skip.detectors.options import DetectorOptions
from msaf_skip.detectors.registry import find_detector
from msaf_skip.detectors.run import detect
from msaf_skip.detectors.song import Song
from msaf_skip.detectors.weights import Weights
from msaf_skip.errors import MsafSkipError, format_truncated_list
from msaf_skip.metrics import Reference, get_output_types, score_estimate
from msaf_skip.segmentation import Segmentation
from msaf_skip.training.examples import load_cached_spectra
from msaf_skip.training.train import collect_fingerprints
from msaf_skip.util.files import PathLike
from msaf_skip.util.parallel import map_batch


def hold_out(
    tracks: Sequence[Track], share: float, *, seen: Iterable[str] = (), algorithm: str | None = None
) -> tuple[list[Track], list[Track]]:
    """Split tracks by song into a training set and about the fraction `share` of the annotated.

    A song's takes and the copies of its audio stay together. Songs whose ids are in `seen`, and
    those that lack the inputs of `algorithm`, are never held out.
    """
    groups = dict(zip(tracks, group_tracks_by_song(tracks), strict=True))
    annotated = {groups[track] for track in select_scorable(tracks, algorithm)}
    unseen = annotated - {groups[track] for track in find_training_overlap(seen, tracks)}
    shuffled = sorted(unseen, key=lambda name: zlib.crc32(name.encode(errors="replace")))
    held_out = set(shuffled[: min(round(share * len(annotated)), len(set(groups.values())) - 1)])
    return (
        [track for track in tracks if groups[track] not in held_out],
        [track for track in tracks if groups[track] in held_out],
    )


def select_scorable(tracks: Sequence[Track], algorithm: str | None) -> list[Track]:
    """Return the tracks that have a reference and the inputs of `algorithm`."""
    kinds = ("reference", *(find_detector(algorithm).needs if algorithm else ()))
    return [track for track in tracks if all(getattr(track, kind) for kind in kinds)]


def find_seen_tracks(weights: Weights | None, tracks: Sequence[Track]) -> list[Track]:
    """Return the tracks that `weights` trained on, under any name."""
    if weights is None:
        return []
    return find_training_overlap(weights.card.song_ids, tracks, weights.card.audio_fingerprints)


def find_copies(held_out: Sequence[Track], training: Sequence[Track], n_jobs: int) -> list[Track]:
    """Return the tracks of `held_out` that are retagged or re-encoded training tracks."""
    return find_training_overlap((), held_out, collect_fingerprints(training, None, n_jobs))


def check_validation_set(
    dataset: Path,
    held_out: Sequence[Track],
    training: Sequence[Track],
    parent: Weights | None,
    n_jobs: int,
) -> None:
    """Raise if `held_out` is empty, or shares a song with `training` or the starting weights."""
    if not held_out:
        raise MsafSkipError(f"{dataset}: no track has a reference and the network's inputs")
    check_roles_disjoint({"training": training, "validation": held_out})
    if copies := find_copies(held_out, training, n_jobs):
        raise MsafSkipError(
            f"{dataset}: the training data has the same audio as "
            f"{format_truncated_list(track.id for track in copies)}; validate on other songs"
        )
    if parent and (seen := find_seen_tracks(parent, held_out)):
        raise MsafSkipError(
            f"{dataset}: the starting weights, {parent.path.name}, trained on "
            f"{format_truncated_list(track.id for track in seen)}; validate on other songs"
        )


def validate(
    tracks: Sequence[Track],
    algorithm: str,
    weights: PathLike,
    *,
    level: str = "structural",
    n_jobs: int = -1,
) -> tuple[float, float, int]:
    """Return the mean inner F at 0.5 s and at 3 s, and the track count. With no track, NaN."""
    scores = score_weights(tracks, algorithm, weights, level=level, n_jobs=n_jobs)
    narrow, wide = (np.mean(scores.get(name, np.nan)) for name in ("inner_0.5F", "inner_3F"))
    return float(narrow), float(wide), len(scores)


def score_weights(
    tracks: Sequence[Track],
    algorithm: str,
    weights: PathLike | None = None,
    *,
    level: str = "structural",
    n_jobs: int = -1,
) -> pd.DataFrame:
    """Return the scores that `table1` gives at `level`, with a row for each scorable track.

    `weights=None` uses the shipped ones. A track without `level` is scored at its only level.
    """
    scorable = select_scorable(tracks, algorithm)
    options = DetectorOptions(weights=None if weights is None else Path(weights).absolute())
    estimate_track = partial(_estimate_track, algorithm=algorithm, options=options)
    pairs = map_batch(estimate_track, scorable, title="Validating", n_jobs=n_jobs)
    types = set().union(*(get_output_types(estimate) for _, estimate in pairs))
    scores = [
        score_estimate(
            reference, estimate, level if level in reference.levels else "structural", types
        )
        for reference, estimate in pairs
    ]
    return pd.DataFrame(scores, index=[track.id for track in scorable])


def check_song(track: Track, algorithm: str) -> None:
    """Raise now for a file that would otherwise stop the training or the scoring after it."""
    assert track.reference
    needs = find_detector(algorithm).needs
    reference = _read_reference(track, algorithm)
    audio = (
        load_cached_spectra(track.audio).duration
        if track.audio and "audio" in needs
        else track.audio
    )
    validate_audio_duration(reference.levels["structural"], audio, track.reference)
    if "skip_profile" in needs:
        Song(None, skip_profile=track.skip_profile).profile.fitted_to(
            reference.duration, str(track.skip_profile)
        )


def _read_reference(track: Track, algorithm: str) -> Reference:
    assert track.reference
    has_beats = track.beats and "audio" in find_detector(algorithm).needs
    beats = read_beats(track.beats) if track.beats and has_beats else None
    return replace(Reference.read(track.reference), beats=beats)


def _estimate_track(
    track: Track, algorithm: str, options: DetectorOptions
) -> tuple[Reference, Segmentation]:
    estimate = detect(Song.from_track(track), algorithm, options)
    return _read_reference(track, algorithm), replace(estimate, curve=None)
