"""Weak labels from skip profiles alone: the regions where `skipprofile-nn` is confident."""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from scipy.ndimage import maximum_filter1d

from msaf_skip.datasets.layout import CATALOGUE_NAME, Track, list_tracks
from msaf_skip.detectors.options import DetectorOptions
from msaf_skip.detectors.registry import find_detector
from msaf_skip.detectors.run import detect
from msaf_skip.detectors.skipprofile_nn import is_calibrated
from msaf_skip.detectors.song import Song
from msaf_skip.detectors.weights import open_weights
from msaf_skip.errors import MsafSkipError, require_known_version
from msaf_skip.segmentation import Curve, Segmentation
from msaf_skip.util.files import PathLike, require_file
from msaf_skip.util.overwrite_guard import OverwriteGuard
from msaf_skip.util.parallel import map_batch
from msaf_skip.util.types import Array

FORMAT_VERSION = 1
LABELLER = "skipprofile-nn"
# The curve's minimum at a positive and its maximum at a negative.
_THRESHOLDS = (0.5, 0.07)
_UNCALIBRATED_THRESHOLDS = (0.6, 0.15)
# A negative is this far from any higher value, since the labeller's timing is imprecise.
_MARGIN_SECONDS = 0.5
# The surge of a boundary in the last seconds would come after the song's end.
_UNLABELLED_END_SECONDS = 5.0


@dataclass(frozen=True, eq=False)
class WeakLabels:
    """The confident regions of one song. The rest of it is unlabelled.

    Attributes
    ----------
    boundaries : ndarray, shape (m,)
        Seconds, ascending.
    negatives : ndarray, shape (n, 2)
        The start and end, in seconds, of each interval that has no boundary.
    song_ids : list of str
        The songs that the labeller trained on.
    weights_sha256 : str
        The labeller's hash.
    """

    boundaries: Array
    negatives: Array
    song_ids: list[str]
    weights_sha256: str


def get_weak_label_path(track: Track) -> Path:
    return track.root / "weak_labels" / f"{track.id}.json"


def write_weak_labels(
    dataset: PathLike,
    weights: PathLike | None = None,
    n_jobs: int = -1,
    *,
    profiles: PathLike | None = None,
    device: str = "cpu",
    overwrite: bool = False,
) -> list[Path]:
    """Label every track that has a skip profile, from the profile alone. Return the new files.

    `profiles` is as for `list_tracks`. A bad profile raises its error after all the others have
    been labelled.
    """
    tracks = [track for track in list_tracks(dataset, profiles) if track.skip_profile]
    if not tracks:
        raise MsafSkipError(f"{dataset}: no profiles in skip_profiles/ or {CATALOGUE_NAME}")
    # Opened here so that bad weights fail once. Workers may have another working directory.
    options = DetectorOptions(
        weights=open_weights(find_detector(LABELLER), weights).path, device=device
    )
    label = partial(_label_track, options=options, overwrite=overwrite)
    return map_batch(label, tracks, title="Weak labels", n_jobs=n_jobs)


def select_confident_regions(result: Segmentation, calibrated: bool = True) -> tuple[Array, Array]:
    """Return the confident boundaries and negative intervals of the labeller's result."""
    assert result.curve is not None
    min_positive, max_negative = _THRESHOLDS if calibrated else _UNCALIBRATED_THRESHOLDS
    boundaries = result.times[1:-1]
    peaks = result.curve.values[np.rint(boundaries * result.curve.rate).astype(int)]
    return boundaries[peaks >= min_positive], _find_negatives(result.curve, max_negative)


def _format_json(labels: WeakLabels) -> str:
    document = {
        "format_version": FORMAT_VERSION,
        "boundaries": labels.boundaries.tolist(),
        "negatives": labels.negatives.tolist(),
        "weights_sha256": labels.weights_sha256,
        "song_ids": labels.song_ids,
    }
    return json.dumps(document)


def read_weak_labels(path: PathLike) -> WeakLabels:
    try:
        stored = json.loads(require_file(path).read_bytes())
        require_known_version(path, "weak label", stored["format_version"], FORMAT_VERSION)
        return WeakLabels(
            np.array(stored["boundaries"], float),
            np.array(stored["negatives"], float).reshape(-1, 2),
            list(stored["song_ids"]),
            stored["weights_sha256"],
        )
    except (KeyError, TypeError, ValueError) as error:
        raise MsafSkipError(f"{path}: not a file from msaf-skip weak-label") from error


def _label_track(track: Track, options: DetectorOptions, overwrite: bool) -> Path:
    result = detect(Song(skip_profile=track.skip_profile), LABELLER, options)
    weights = open_weights(find_detector(LABELLER), options.weights)
    regions = select_confident_regions(result, is_calibrated(weights))
    labels = WeakLabels(*regions, weights.card.song_ids, weights.sha256)
    path = get_weak_label_path(track)
    OverwriteGuard([track.root], overwrite=overwrite).write_text(path, _format_json(labels))
    return path


def _find_negatives(curve: Curve, threshold: float) -> Array:
    local_max = maximum_filter1d(curve.values, 2 * round(_MARGIN_SECONDS * curve.rate) + 1)
    # The curve is exactly 0 where the profile has no data, as after its last skip.
    end = len(np.trim_zeros(curve.values, "b")) - round(_UNLABELLED_END_SECONDS * curve.rate)
    is_negative = local_max[: max(end, 0)] <= threshold
    edges = np.flatnonzero(np.diff(is_negative, prepend=False, append=False))
    return edges.reshape(-1, 2) / curve.rate
