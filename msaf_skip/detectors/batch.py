"""Segmenting many files: a task for each song, with its algorithm and its output file."""

import io
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from msaf_skip.annotations.writer import get_file_suffix, to_bytes
from msaf_skip.audio.decode import AudioBuffer
from msaf_skip.datasets.discovery import InputError, resolve_tracks
from msaf_skip.datasets.layout import Track, list_analysis_candidates, list_skip_profile_candidates
from msaf_skip.datasets.names import (
    assign_output_stems,
    assign_source_names,
    find_outputs_among,
    find_recorded_stems,
)
from msaf_skip.detectors.options import DetectorOptions
from msaf_skip.detectors.registry import (
    DEFAULT_ALGORITHM,
    INPUT_KINDS,
    find_detector,
    list_unused_inputs,
    select_algorithm,
)
from msaf_skip.detectors.run import build_provenance, detect, validate_options
from msaf_skip.detectors.song import Song
from msaf_skip.errors import MsafSkipError
from msaf_skip.segmentation import Segmentation
from msaf_skip.skips.profile import get_profile_file, resolve_profile_source
from msaf_skip.util.files import PathLike, translate_os_errors
from msaf_skip.util.overwrite_guard import OverwriteGuard
from msaf_skip.util.parallel import iterate_batch

_STDIN_PATH = Path("stdin")


@dataclass(frozen=True)
class OutputFile:
    """The file that a result is saved to."""

    path: Path
    format: str
    guard: OverwriteGuard


@dataclass(frozen=True)
class SegmentTask:
    """The work for one song.

    Attributes
    ----------
    track : Track
        The files that were given for the song.
    source : Path
        The one of them that the inputs named or contained.
    source_name : str
        How the saved or printed result identifies `source`.
    content : bytes or None
        The audio of a song that has no file.
    """

    track: Track
    source: Path
    source_name: str
    algorithm: str
    options: DetectorOptions
    content: bytes | None = None
    output: OutputFile | None = None


@dataclass(frozen=True)
class TaskResult:
    """A finished task. `result` is None if the task was skipped because `output` is up to date."""

    source: Path
    source_name: str
    output: Path | None
    result: Segmentation | None


def plan_tasks(
    inputs: Sequence[PathLike] | bytes,
    options: DetectorOptions,
    *,
    algorithm: str | None = None,
    skip_profile: PathLike | None = None,
    analysis: PathLike | None = None,
    format: str | None = None,
) -> tuple[list[SegmentTask], list[MsafSkipError]]:
    """Return a task for each song in files, directories and globs, or for one file's bytes.

    Without `algorithm`, each song gets the one that fits its files. Our earlier results in
    `format` are not taken for songs. An input without a song is returned as a failure, and an
    option that no song could run with raises.
    """
    failures: list[MsafSkipError] = []
    if isinstance(inputs, bytes):
        profile = resolve_profile_source(skip_profile) if skip_profile else None
        analysis_path = Path(analysis) if analysis else None
        tracks = [Track("stdin", Path(), _STDIN_PATH, None, profile, analysis_path)]
        content, inputs = inputs, []
    else:
        content = None
        parse_stems = partial(_parse_result_stems, get_file_suffix(format) if format else None)
        tracks, failures = resolve_tracks(
            inputs,
            fallback_kinds=find_detector(algorithm or DEFAULT_ALGORITHM).needs,
            skip_profile=skip_profile,
            analysis=analysis,
            find_sidecars=False,
            find_outputs=partial(find_outputs_among, parse_stems=parse_stems),
        )
    given_files = {"skip_profile": skip_profile, "analysis": analysis}
    given_files = {kind: path for kind, path in given_files.items() if path}
    sources = [_get_source(track, given_files) for track in tracks]
    tasks = []
    for track, source, name in zip(
        tracks, sources, assign_source_names(sources, inputs), strict=True
    ):
        kinds = {kind for kind in INPUT_KINDS if getattr(track, kind)}
        tasks.append(
            SegmentTask(track, source, name, algorithm or select_algorithm(kinds), options, content)
        )
    # Invalid options and weights are one error, and not one for each song.
    for selected in {task.algorithm for task in tasks}:
        for kind in list_unused_inputs(selected, given_files):
            raise MsafSkipError(
                f"{given_files[kind]}: {selected} reads no {kind.replace('_', ' ')}"
            )
        validate_options(selected, options)
        build_provenance(selected, options)
    return tasks, failures


def plan_outputs(
    tasks: Sequence[SegmentTask], directory: Path, format: str, overwrite: bool = False
) -> tuple[list[SegmentTask], list[MsafSkipError]]:
    """Give each task a file in `directory`. A task fails if that file is an input of the batch."""
    sources, suffix = [task.source for task in tasks], get_file_suffix(format)
    stems = assign_output_stems(sources, find_recorded_stems(sources, directory, parse_file_stem))
    # Passing the songs' data sets protects their references.
    datasets = {
        source.absolute().parent.parent for source in sources if source.parent.name == "audio"
    }
    protected = [*list_input_files(tasks), *(datasets if directory.name != "audio" else ())]
    batch_guard = OverwriteGuard([], also_read=protected)
    planned, failures = [], []
    for task, stem in zip(tasks, stems, strict=True):
        path = directory / f"{stem}{suffix}"
        try:
            batch_guard.check_not_input(path)
            _check_not_sidecar(task.source, path)
        except MsafSkipError as error:
            failures.append(error)
        else:
            guard = OverwriteGuard([task.content or task.source], overwrite=overwrite)
            planned.append(replace(task, output=OutputFile(path, format, guard)))
    return planned, failures


def parse_file_stem(file: Path) -> list[str]:
    """Return the output stem of a saved result, as a `StemParser`."""
    return [file.stem]


def list_input_files(tasks: Sequence[SegmentTask]) -> set[PathLike | None]:
    """Return the files that `tasks` read."""
    files: set[PathLike | None] = set()
    for task in tasks:
        profile = get_profile_file(task.track.skip_profile) if task.track.skip_profile else None
        files.update((task.source, profile, task.track.analysis, task.options.weights))
    return files


def run_tasks(
    tasks: Sequence[SegmentTask],
    *,
    skip_existing: bool = False,
    n_jobs: int = -1,
    ordered: bool = True,
) -> Iterator[TaskResult | MsafSkipError]:
    """Segment each song, save it if it has an output, and yield its result or its error.

    A song's error is an `InputError`. Without `ordered`, the songs come in order of completion.
    """
    pending = []
    for task in tasks:
        if skip_existing and task.output and task.output.guard.is_up_to_date(task.output.path):
            yield TaskResult(task.source, task.source_name, task.output.path, None)
        else:
            pending.append(task)
    yield from iterate_batch(_run_task, pending, title="Segmenting", n_jobs=n_jobs, ordered=ordered)


def _run_task(task: SegmentTask) -> TaskResult:
    song, output = Song.from_track(task.track), task.output
    if task.content is not None:
        song = replace(song, audio=AudioBuffer(io.BytesIO(task.content), str(task.source)))
    try:
        with translate_os_errors(task.source, "read"):
            if output:
                output.guard.check_writable(output.path)
            result = detect(song, task.algorithm, task.options)
        if output:
            content = to_bytes(
                result, output.format, output.path.parent, source_name=task.source_name
            )
            output.guard.write_bytes(output.path, content)
    except MsafSkipError as error:
        raise InputError(str(error), task.source) from error
    return TaskResult(task.source, task.source_name, output.path if output else None, result)


def _get_source(track: Track, given_files: dict[str, PathLike | None]) -> Path:
    """Return the file of `track` that was an input, as opposed to the value of an option."""
    files = [getattr(track, kind) for kind in INPUT_KINDS if kind not in given_files]
    return Path(str(next(filter(None, [*files, track.skip_profile, track.analysis]))))


def _parse_result_stems(suffix: str | None, file: Path) -> list[str]:
    """A result in CSV or JSON has the suffix of a skip profile or an analysis."""
    return parse_file_stem(file) if file.suffix.lower() == suffix else []


def _check_not_sidecar(source: Path, output: Path) -> None:
    """Raise if `output` would replace the song's profile or analysis, or later be read as one."""
    candidates = [*list_skip_profile_candidates(source), *list_analysis_candidates(source)]
    for path in map(get_profile_file, candidates):
        if path.name == output.name and os.path.realpath(path) == os.path.realpath(output):
            raise MsafSkipError(
                f"{output}: is the path of {source.name}'s skip profile or analysis; "
                "choose another output"
            )
