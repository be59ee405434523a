"""Computing the systems' estimates for one track, caching them, and serializing them."""

import base64
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from msaf_skip.datasets.layout import Track
from msaf_skip.detectors.song import Song
from msaf_skip.segmentation import Curve, Segmentation
from msaf_skip.skips.profile import hash_profile_source
from msaf_skip.util.cache import get_cache_path, hash_code, load_or_compute_json

if TYPE_CHECKING:
    from msaf_skip.evaluation.systems import System
    from msaf_skip.plugin.runner import MsafRunner

MSAF_LIBRARIES = ("msaf", "librosa", "numpy", "scipy", "scikit-learn", "soundfile", "soxr", "av")
DETECTOR_LIBRARIES = ("onnxruntime", "numpy", "scipy", "av")

# Every subpackage that can run between a track's files and its estimate.
_SUBPACKAGES = "annotations audio datasets detectors evaluation networks plugin skips tables util"
_ARRAY_FIELDS = ("times", "confidences", "label_confidences", "beats", "beat_positions")


class TrackInputs(ExitStack):
    """One track's inputs, which are hashed, decoded and analysed once for all systems.

    `reference_duration` stands in for the audio's duration if the track has no audio.
    """

    def __init__(self, track: Track, reference_duration: float, song: Song | None = None) -> None:
        super().__init__()
        self.track = track
        self.reference_duration = reference_duration
        if track.audio:
            self.song = song or Song.from_track(track)
        else:
            self.song = Song.from_track(track, known_duration=reference_duration)
        self._digests: dict[str, str] = {}

    @cached_property
    def msaf_runner(self) -> MsafRunner:
        from msaf_skip.plugin.runner import MsafRunner

        return self.enter_context(MsafRunner(self.track, song=self.song))

    def hash_input(self, attribute: str) -> str | None:
        """Return the hash of the file in a `Track` attribute, or None if the track has none."""
        if attribute not in self._digests and (source := getattr(self.track, attribute)):
            self._digests[attribute] = hash_profile_source(source)
        return self._digests.get(attribute)


def compute_track_estimates(
    systems: Sequence[System],
    track: Track,
    reference_duration: float,
    cache_directory: Path,
    song: Song | None = None,
) -> dict[str, Segmentation]:
    """Return each system's estimate by name, and cache each as soon as it is computed.

    Pass the track's `song` to reuse its decoded audio.
    """
    # Saved files go first, since they fail fastest. Systems that require audio go next, so that
    # the rest get its duration without a second decoding.
    ordered = sorted(
        systems, key=lambda system: (system.opens_audio, "audio" not in system.required_inputs)
    )
    with TrackInputs(track, reference_duration, song) as inputs:
        estimates = {
            system.name: _load_or_estimate(system, inputs, cache_directory) for system in ordered
        }
    return {system.name: estimates[system.name] for system in systems}


@cache
def get_library_versions(libraries: tuple[str, ...]) -> dict[str, str]:
    return {name: version(name) for name in libraries}


def serialize_estimate(estimate: Segmentation, *, include_curve: bool = False) -> dict[str, Any]:
    """Return an estimate's sections and beats as JSON data, in the format of `table1.json`."""
    arrays = {name: getattr(estimate, name) for name in _ARRAY_FIELDS}
    document = {
        "algorithm": estimate.algorithm,
        **{name: values.tolist() for name, values in arrays.items() if values is not None},
        "labels": estimate.labels,
        "letters": estimate.letters,
        "provenance": estimate.provenance,
        "extended": estimate.extended and serialize_estimate(estimate.extended),
    }
    if include_curve and estimate.curve:
        content = np.asarray(estimate.curve.values, "<f4").tobytes()
        document["curve"] = [base64.b64encode(content).decode(), float(estimate.curve.rate)]
    return document


def deserialize_estimate(document: dict[str, Any]) -> Segmentation:
    """Invert `serialize_estimate`."""
    fields = dict(document)
    if document["extended"]:
        fields["extended"] = deserialize_estimate(document["extended"])
    if "curve" in document:
        content, rate = document["curve"]
        fields["curve"] = Curve(np.frombuffer(base64.b64decode(content), "<f4").copy(), rate)
    return Segmentation(**fields)


def _load_or_estimate(system: System, inputs: TrackInputs, cache_directory: Path) -> Segmentation:
    def compute_document() -> dict[str, Any]:
        return serialize_estimate(system.estimate(inputs), include_curve=True)

    path = None
    if (system_key := system.get_cache_key(inputs)) is not None:
        cache_key = {
            "system": system_key,
            # The audio sets the duration even for a system that does not require it.
            "inputs": {
                name: inputs.hash_input(name) for name in ("audio", *system.required_inputs)
            },
            "duration": None if inputs.track.audio else inputs.reference_duration,
            "code": hash_code(*_SUBPACKAGES.split()),
        }
        path = get_cache_path(cache_directory, cache_key, ".json")
    return deserialize_estimate(load_or_compute_json(path, compute_document))
