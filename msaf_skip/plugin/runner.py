"""Running any registered boundary algorithm and labeller on one track."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from msaf_skip.annotations.reader import read_levels
from msaf_skip.annotations.text_exports import Json
from msaf_skip.datasets.layout import Track
from msaf_skip.detectors.external import describe_exception
from msaf_skip.detectors.registry import DETECTORS
from msaf_skip.detectors.run import detect, label_sections
from msaf_skip.detectors.song import Song
from msaf_skip.errors import MsafSkipError, make_invalid_choice_error
from msaf_skip.plugin import legacy
from msaf_skip.plugin.features import FeatureStore
from msaf_skip.plugin.host import (
    find_segmenter_class,
    get_msaf_version,
    load_msaf,
    seed_global_generators,
)
from msaf_skip.plugin.run_config import (
    RunConfig,
    get_default_config,
    list_sync_options,
    to_json_value,
    validate_ids,
)
from msaf_skip.plugin.tracks import get_reference_path
from msaf_skip.segmentation import Segmentation
from msaf_skip.util.cache import hash_package
from msaf_skip.util.types import Array


class MsafRunner:
    """Runs algorithms on one track. MSAF's give upstream's results, and share their features.

    Use it as a context manager. `file_struct` is the caller's, whose features in memory are reused.
    `samples` is ``(audio, sr)`` for a track without a file, and needs an `AudioStruct`.
    `song` is the track's, if the caller has already decoded it.
    """

    def __init__(
        self,
        track: Track,
        file_struct: Any = None,
        samples: tuple[Array, float] | None = None,
        song: Song | None = None,
    ) -> None:
        self.track = track
        self.file_struct = file_struct
        self.samples = samples
        self._song = song
        self._resources = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    def detect(
        self, algorithm: str, labeller: str | None = None, settings: Mapping[str, Any] | None = None
    ) -> Segmentation:
        """Return the result of ``msaf.process`` with `settings` as its config, and save nothing.

        The default features are `pcp` on every release.
        """
        validate_run(algorithm, labeller, settings)
        run = RunConfig.from_ids(algorithm, labeller, settings)
        with _suppress_warnings():
            coarsest, *finer = self.compute_levels(run)
        versions = {"msaf_version": get_msaf_version()} if run.uses_features else {}
        return replace(
            coarsest,
            extended=finer[0] if finer else None,
            algorithm=algorithm,
            provenance=run.provenance | versions,
            source=str(self.track.audio) if self.track.audio else None,
        )

    def compute_levels(self, run: RunConfig) -> list[Segmentation]:
        """Return the levels, coarsest first. Without ``hier=True`` there is one."""
        labeller = run.labels_id
        if not run.our_ids:
            return self._run_msaf_algorithms(run, labeller)
        song = self.build_song(run)
        levels = self._find_boundaries(run, song)
        if labeller in (None, run.boundaries_id):
            return levels
        if labeller in DETECTORS:
            return [label_level(level, song, labeller, run) for level in levels]
        pairs = ((level, self._run_msaf_labeller(run, level)) for level in levels)
        return [
            replace(level, labels=letters, letters=letters, label_confidences=None)
            for level, letters in pairs
        ]

    def build_song(self, run: RunConfig) -> Song:
        audio, sr = self.samples or (self.track.audio, None)
        profile = run.config["skip_profile"] or self.track.skip_profile
        if audio is None and "skip_profile" not in run.required_inputs:
            profile = None  # It would otherwise set the duration
        return Song(audio, sr, profile, run.config["analysis"] or self.track.analysis)

    def _find_boundaries(self, run: RunConfig, song: Song) -> list[Segmentation]:
        algorithm = run.boundaries_id
        if algorithm in DETECTORS:
            return detect(song, algorithm, run.get_options(algorithm)).levels
        if algorithm != "gt":
            return self._run_msaf_algorithms(run, None)
        reference, duration = get_reference_path(self.track), song.recording.duration
        levels = read_levels(reference, annotator=run.annotator_id, audio=duration)
        return list(levels.values())[: None if run.hier else 1]

    def _run_msaf_algorithms(self, run: RunConfig, labeller: str | None) -> list[Segmentation]:
        algorithm = run.boundaries_id
        name = f"{algorithm} + {labeller}" if labeller else algorithm
        with self._prepare_config(run, name) as config:
            features = config["features"]
            if run.our_ids and len(features.features) < self._store.min_frame_count:
                return [Segmentation.from_boundaries(np.array([]), features.dur)]
            times, numbers = load_msaf().run.run_algorithms(
                self._store.file_struct, algorithm, labeller, config
            )
            pairs = zip(times, numbers, strict=True) if np.ndim(times[0]) else [(times, numbers)]
            return [_build_level(*pair) for pair in pairs]

    def _run_msaf_labeller(self, run: RunConfig, level: Segmentation) -> list[str]:
        """Return a letter for each section. The labeller gets boundaries snapped to its frames."""
        uniform_letters = [format_label_number(0)] * len(level.labels)
        if len(uniform_letters) == 1:
            return uniform_letters
        with self._prepare_config(run, str(run.labels_id)) as config:
            if len(config["features"].features) < self._store.min_frame_count:
                return uniform_letters
            offset = 0 if config["framesync"] else self._store.beat_offset
            frames, section_indices = snap_to_frames(level, config["features"], offset)
            segmenter_class = find_segmenter_class(load_msaf(), run.labels_id)
            segmenter = segmenter_class(self._store.file_struct, frames, **config | {"hier": False})
            _, numbers = segmenter.processFlat()
            return [format_label_number(numbers[index]) for index in section_indices]

    @contextmanager
    def _prepare_config(self, run: RunConfig, name: str) -> Iterator[dict[str, Any]]:
        """Yield the config with its features, and translate a failure to an `MsafSkipError`."""
        track = self.track
        if track.audio is None and self.samples is None:
            path = track.root / "audio" / track.id
            raise MsafSkipError(f"{path}: audio file not found; required by {run}")
        try:
            # MSAF validates any reference that it finds, though it needs one only for its beats.
            reference = get_reference_path(track) if run.config["annot_beats"] else ""
            self._store.file_struct.ref_file = str(reference)
            with seed_global_generators():
                yield run.config | {"features": self._store.select_features(run.config)}
        except MsafSkipError:
            raise
        except Exception as error:  # MSAF's exceptions have no common base class
            raise MsafSkipError(
                f"{track.audio or track.id}: MSAF's {name} failed: {describe_exception(error)}"
            ) from error

    @cached_property
    def _store(self) -> FeatureStore:
        msaf = load_msaf()
        if self.samples is None:
            # Decoding rejects the same files as our detectors do, with the same messages.
            _ = (self._song or Song.from_track(self.track)).duration
        store_class = legacy.LegacyFeatureStore if legacy.is_legacy(msaf) else FeatureStore
        store = store_class(self.file_struct or msaf.io.FileStruct(str(self.track.audio)))
        self._resources.callback(store.close)
        return store


def validate_run(
    algorithm: str, labeller: str | None = None, settings: Mapping[str, Any] | None = None
) -> None:
    """Reject unregistered ids, and settings that neither algorithm has."""
    validate_ids(algorithm, labeller)
    valid_names = [*(get_default_config(algorithm, labeller) | dict.fromkeys(list_sync_options()))]
    if algorithm in DETECTORS:  # None of the up to ten levels of MSAF's own is the structural one
        valid_names.append("hier")
    features = load_msaf().features_registry
    for name, value in (settings or {}).items():
        if name not in valid_names:
            raise make_invalid_choice_error(f"setting of {algorithm}", name, valid_names)
        if name == "feature" and value not in features:
            raise make_invalid_choice_error("feature", value, features)


def get_run_version(algorithm: str, labeller: str | None = None) -> Json:
    """Return a cache key for MSAF's version and code, and both algorithms' default settings."""
    code = {"msaf": hash_package(Path(str(load_msaf().__file__)).parent)}
    code |= {name: DETECTORS[name].code_hash for name in DETECTORS.keys() & {algorithm, labeller}}
    defaults = to_json_value(get_default_config(algorithm, labeller))
    return {"msaf_version": get_msaf_version(), "code": code, "defaults": defaults}


def label_level(level: Segmentation, song: Song, algorithm: str, run: RunConfig) -> Segmentation:
    """Label a level with one of our detectors, without changing its times."""
    # A reference, or another decoder, may end slightly after our decoded audio.
    duration = song.recording.duration
    times = np.append(level.times[:-1][level.times[:-1] < duration], duration)
    options = replace(run.get_options(algorithm), hier=False)
    result = label_sections(song, times, algorithm, options)
    indices = np.searchsorted(result.times[1:-1], level.intervals.mean(axis=1), side="right")
    confidences = result.label_confidences
    return replace(
        level,
        labels=[result.labels[index] for index in indices],
        letters=[(result.letters or result.labels)[index] for index in indices],
        label_confidences=confidences if confidences is None else confidences[indices],
    )


def snap_to_frames(level: Segmentation, features: Any, offset: int) -> tuple[Array, Array]:
    """Return a level's boundaries as frame indices, and each section's index among those.

    A boundary moves to the nearest frame plus `offset`. A section within one frame is merged.
    """
    frame_times, last_frame = features.frame_times, len(features.features) - 1
    nearest = np.searchsorted((frame_times[:-1] + frame_times[1:]) / 2, level.times[1:-1])
    starts = np.minimum(nearest + offset, last_frame)
    frames = np.unique([0, *starts, last_frame])
    return frames, np.minimum(np.searchsorted(frames, [0, *starts]), len(frames) - 2)


def format_label_number(number: float) -> str:
    """Return the character that MSAF stores for a label: "A" for 0, and "@" for -1."""
    return chr(ord("A") + int(number))


def _build_level(times: Array, numbers: Array) -> Segmentation:
    level = Segmentation.from_boundaries(np.asarray(times[1:-1], float), float(times[-1]))
    letters = [format_label_number(number) for number in numbers]
    return level if min(numbers) < 0 else replace(level, labels=letters, letters=letters)


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """Hide the libraries' warnings about short or empty input, which name no track."""
    disabled_level = logging.root.manager.disable
    logging.disable(max(disabled_level, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled_level)
