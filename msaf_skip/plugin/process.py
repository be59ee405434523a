"""Replacements for `msaf.process` and the functions that it calls. The parameters are MSAF's."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import librosa
import numpy as np

from msaf_skip.annotations.text_exports import Json
from msaf_skip.audio.decode import SAMPLE_RATE, load_samples
from msaf_skip.datasets.layout import Track
from msaf_skip.errors import MsafSkipError
from msaf_skip.plugin import estimations
from msaf_skip.plugin.host import SIDECAR_KEYS, load_msaf, seed_global_generators
from msaf_skip.plugin.run_config import RunConfig
from msaf_skip.plugin.runner import MsafRunner, format_label_number, label_level, snap_to_frames
from msaf_skip.plugin.tracks import (
    create_output_guard,
    get_reference_path,
    iterate_tracks,
    list_dataset_tracks,
    qualify_audio_path,
    resolve_audio_file,
    resolve_file_struct,
)
from msaf_skip.segmentation import Segmentation
from msaf_skip.util.files import PathLike, is_directory, is_file, require_file
from msaf_skip.util.overwrite_guard import OverwriteGuard
from msaf_skip.util.types import Array

logger = logging.getLogger("msaf_skip")

_DEFAULT_OUT_BOUNDS = "out_bounds.wav"  # MSAF's own ids replace this file on every call

type MsafEstimate = tuple[Array, Array] | tuple[list[Array], list[Array]]
"""Times and label numbers; with ``hier=True``, a list of each."""


def process(
    in_path: PathLike | Array,
    sonify_bounds: bool,
    plot: bool,
    n_jobs: int,
    out_bounds: PathLike,
    out_sr: int,
    sr: float | None = None,
    cache_dir: PathLike | None = None,  # Unused: its entries are matched by name and size only
    **arguments: Any,
) -> MsafEstimate | list[MsafEstimate]:
    run = RunConfig.from_ids(**arguments)
    if isinstance(in_path, np.ndarray):
        runner = _create_array_runner(in_path, sr, run)
    elif sr is not None:
        raise MsafSkipError(f"sr={sr} applies to an array, but in_path={in_path} is a path")
    elif is_directory(in_path):
        return _process_dataset(Path(in_path), run, n_jobs)
    else:
        runner = MsafRunner(resolve_audio_file(require_file(in_path)))
    track = runner.track
    if sonify_bounds:
        OverwriteGuard([track.audio] if track.audio else []).check_not_input(out_bounds)
        guard = create_output_guard("out_bounds", out_bounds, out_bounds == _DEFAULT_OUT_BOUNDS)
    levels = _compute_levels(runner, run)
    if track.audio:
        _save_or_warn(track, run, levels)
    if sonify_bounds:
        with guard.stage_output(out_bounds) as temporary:
            _write_sonification(runner, levels[-1].times, temporary, out_sr)
    if plot:
        _plot_level(track, run, levels[-1])
    return _to_msaf_estimate(run, levels)


def call_upstream_process(
    upstream: Callable[..., Any], in_path: PathLike | Array, **arguments: Any
) -> Any:
    """Call MSAF's own `process`, which rejects a `Path` and leaves NumPy's generator reseeded."""
    if not isinstance(in_path, np.ndarray):
        in_path = str(qualify_audio_path(in_path) if is_file(in_path) else in_path)
    with seed_global_generators():
        return upstream(in_path, **arguments)


def process_track(file_struct: Any, **arguments: Any) -> MsafEstimate:
    run, track = RunConfig.from_ids(**arguments), resolve_audio_file(file_struct.audio_file)
    levels = _segment_track(run, track)
    _save_or_warn(track, run, levels)
    return _to_msaf_estimate(run, levels)


def run_algorithms(file_struct: Any, config: Json, **arguments: Any) -> MsafEstimate:
    run = RunConfig.from_ids(config=config, **arguments)
    runner = _create_runner(file_struct)
    try:
        levels = _compute_levels(runner, run)
    except MsafSkipError as error:
        sidecar_kinds = run.required_inputs & set(SIDECAR_KEYS)
        if all(run.config[kind] or getattr(runner.track, kind) for kind in sidecar_kinds):
            raise
        # MSAF 1.0's `precompute` runs every registered id, and skips those that raise this.
        bases = MsafSkipError, load_msaf().exceptions.FeatureTypeNotFound
        raise type("MissingInputError", bases, {})(*error.args) from error
    # `msaf ui` reads the duration from the features, which we have not computed.
    if (features := config.get("features")) is not None and features.dur is None:
        features.dur = levels[0].duration
    return _to_msaf_estimate(run, levels)


def save_estimations(
    file_struct: Any, times: Any, labels: Any, boundaries_id: str, labels_id: str, params: Json
) -> None:
    if not len(times):  # The result of `gt` without a reference
        return
    run = RunConfig.from_ids(boundaries_id, labels_id, params)
    # Even with hier=True, MSAF returns a single level for a very short song.
    pairs = zip(times, labels, strict=True) if np.ndim(times[0]) else [(times, labels)]
    levels = []
    for level_times, numbers in pairs:
        letters = [format_label_number(number) for number in numbers]
        if len(letters) != len(level_times) - 1:
            raise MsafSkipError(
                f"{len(level_times)} times need {len(level_times) - 1} labels, got {len(letters)}"
            )
        levels.append(Segmentation(np.asarray(level_times, float), letters, letters))
    track = resolve_file_struct(file_struct)
    estimations.save_estimation(track, run, levels, Path(file_struct.est_file))


def get_configuration(boundaries_id: str, labels_id: str | None, **arguments: Any) -> Json:
    """Unlike MSAF's, this lets two algorithms share settings."""
    config = RunConfig.from_ids(boundaries_id, labels_id, None, **arguments).config
    return {key: value for key, value in config.items() if key != "hier"}


def segment_frames(segmenter: Any, algorithm: str, hier: bool) -> tuple[list[Array], list[Array]]:
    """Return each level's frame indices and label numbers, for the `Segmenter` classes."""
    config = {key: value for key, value in segmenter.config.items() if key != "in_labels"}
    run = RunConfig.from_ids(algorithm, None, config | {"hier": hier})
    runner, features = _create_runner(segmenter.file_struct), segmenter.features
    if segmenter.in_bound_idxs is not None:
        frames = np.asarray(segmenter.in_bound_idxs)
        level = Segmentation.from_boundaries(features.frame_times[frames[1:-1]], features.dur)
        return [frames], [
            _number_labels(label_level(level, runner.build_song(run), algorithm, run))
        ]
    level_frames, level_numbers = [], []
    for level in _compute_levels(runner, run):
        frames, section_indices = snap_to_frames(level, features, offset=0)
        level_frames.append(frames)
        first_sections = np.searchsorted(section_indices, np.arange(len(frames) - 1))
        level_numbers.append(_number_labels(level)[first_sections])
    return level_frames, level_numbers


def _create_runner(file_struct: Any) -> MsafRunner:
    if file_struct.audio_file:
        return MsafRunner(resolve_audio_file(file_struct.audio_file), file_struct)
    return MsafRunner(_make_array_track(), file_struct, (file_struct.audio, file_struct.sr))


def _create_array_runner(audio: Array, sr: float | None, run: RunConfig) -> MsafRunner:
    msaf = load_msaf()
    if not hasattr(msaf.io, "AudioStruct"):
        raise MsafSkipError(
            f"in_path must be a path in MSAF {msaf.__version__}; pass an array to msaf_skip.segment"
        )
    if sr is None:
        raise MsafSkipError("in_path is an array, so sr= is required")
    if run.boundaries_id == "gt":
        raise MsafSkipError("boundaries_id='gt' requires a file, but in_path is an array")
    return MsafRunner(_make_array_track(), msaf.io.AudioStruct(audio, sr), (audio, sr))


def _make_array_track() -> Track:
    return Track("in_path", Path(), None)


def _compute_levels(runner: MsafRunner, run: RunConfig) -> list[Segmentation]:
    with runner:
        return runner.compute_levels(run)


def _segment_track(run: RunConfig, track: Track) -> list[Segmentation]:
    return _compute_levels(MsafRunner(track), run)


def _process_dataset(dataset: Path, run: RunConfig, n_jobs: int) -> list[MsafEstimate]:
    for key in SIDECAR_KEYS:
        if run.config[key]:
            raise MsafSkipError(f"{dataset}: config[{key!r}] is for one song, not for a data set")
    kinds = sorted(run.required_inputs or {"audio"})
    tracks = [
        track
        for track in list_dataset_tracks(dataset)
        if track.audio or all(getattr(track, kind) for kind in kinds)
    ]
    if not tracks:
        raise MsafSkipError(f"{dataset}: no track has the {' and '.join(kinds)} to segment")
    title = f"{run} on {len(tracks)} tracks"
    results: list[MsafEstimate] = []
    for track, levels in iterate_tracks(partial(_segment_track, run), tracks, title, n_jobs):
        if levels:
            _save_or_warn(track, run, levels)
        results.append(_to_msaf_estimate(run, levels) if levels else (np.empty(0), np.empty(0)))
    return results


def _save_or_warn(track: Track, run: RunConfig, levels: Sequence[Segmentation]) -> None:
    try:
        estimations.save_estimation(track, run, levels)
    except MsafSkipError as error:
        logger.warning("the result is returned but not saved: %s", error)


def _to_msaf_estimate(run: RunConfig, levels: Sequence[Segmentation]) -> MsafEstimate:
    if run.hier:
        return [level.times for level in levels], [_number_labels(level) for level in levels]
    return levels[0].times, _number_labels(levels[0])


def _number_labels(level: Segmentation) -> Array:
    """Number the letters in order of first appearance. Without letters, MSAF expects -1."""
    if level.letters is None:
        return np.full(len(level.labels), -1)
    distinct_letters = list(dict.fromkeys(level.letters))
    return np.array([distinct_letters.index(letter) for letter in level.letters])


def _write_sonification(runner: MsafRunner, times: Array, path: PathLike, sr: int) -> None:
    if audio_file := runner.track.audio:
        samples = librosa.resample(load_samples(audio_file), orig_sr=SAMPLE_RATE, target_sr=sr)
    else:
        samples = runner.file_struct.load_audio(sr)
    load_msaf().utils.sonify_clicks(samples, times, path, sr)


def _plot_level(track: Track, run: RunConfig, level: Segmentation) -> None:
    file_struct = SimpleNamespace(
        audio_file=str(track.audio or ""),
        ref_file=str(get_reference_path(track)) if track.audio else "",
    )
    numbers = _number_labels(level)
    # With a labels_id, MSAF colours by label and divides by the highest number.
    ids = (run.boundaries_id, run.labels_id) if numbers.max() > 0 else (str(run), None)
    load_msaf().plotting.plot_one_track(file_struct, level.times, numbers.tolist(), *ids)
