"""Users' functions as detectors: importing them, calling them and validating their results.

A function maps an audio file's path to times, to times and labels, to a `Segmentation`, or to
a mirdata annotation. It is given to `table1`, or is registered by another package's entry point.
"""

import importlib
import inspect
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce
from importlib.metadata import EntryPoint
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

import numpy as np

from msaf_skip.annotations.intervals import LabeledInterval, fill_gaps
from msaf_skip.annotations.reader import is_mirdata_annotation, load, validate_audio_duration
from msaf_skip.audio.decode import SAMPLE_RATE, AudioBuffer, convert_array_blocks, open_bytes
from msaf_skip.detectors.options import DetectorOptions
from msaf_skip.detectors.song import Song
from msaf_skip.errors import MsafSkipError
from msaf_skip.segmentation import Segmentation, make_default_labels
from msaf_skip.util.files import hash_json, is_directory, is_file, require_file
from msaf_skip.util.types import Array

UserFunction = Callable[[str], Any]

# The last time of a frame-based algorithm is slightly before the end of the audio.
_END_TOLERANCE_SECONDS = 0.5
_FORWARDED_OPTIONS = ("n_segments", "min_duration", "sensitivity")
_LIBRARY_DIRECTORIES = frozenset({"site-packages", "dist-packages"})

_imported_user_modules: set[str] = set()
"""The user's modules that the last `import_function` loaded, and that the next one unloads."""


@dataclass(frozen=True)
class AddedDetector:
    """Adapts the function of an entry point to the interface of a detector module."""

    entry_point: EntryPoint

    def detect(self, song: Song, options: DetectorOptions, weights: None) -> Segmentation:
        function, name = self._load_function(), self.entry_point.name
        keywords = {
            option: getattr(options, option)
            for option in _FORWARDED_OPTIONS
            if getattr(options, option) != getattr(DetectorOptions, option)
        }
        try:
            inspect.signature(function).bind("song.wav", **keywords)
        except TypeError as error:
            settings = ", ".join(f"{option}={value}" for option, value in keywords.items())
            raise MsafSkipError(
                f"{name} cannot run with {settings or 'a path as its only argument'}: {error}"
            ) from error
        duration = song.duration
        with _provide_audio_file(song) as audio:
            result = call_function(partial(function, **keywords), name, audio, duration)
        # MSAF groups sections by their letters alone.
        if result.letters is None and result.has_labels:
            return replace(result, letters=result.labels)
        return result

    @property
    def code_hash(self) -> str:
        """A hash of the function's import path and of its package's version."""
        entry_point = self.entry_point
        return hash_json([entry_point.value, entry_point.dist and entry_point.dist.version])

    def _load_function(self) -> Any:
        subject = f"{self.entry_point.name}: {self.entry_point.value}"
        try:
            function = self.entry_point.load()
        except Exception as error:  # Importing runs the other package's code
            raise MsafSkipError(
                f"{subject} cannot be imported: {describe_exception(error)}"
            ) from error
        if not callable(function):
            raise MsafSkipError(f"{subject} is not callable")
        return function


def describe_exception(error: Exception) -> str:
    """Describe an exception from external code in one line."""
    return f"{type(error).__name__}: {error}".splitlines()[0]


def call_function(function: UserFunction, name: str, audio: Path, duration: float) -> Segmentation:
    """Call `function` on `audio`, and validate its result against the audio's `duration`."""
    try:
        result = function(str(audio))
    except Exception as error:
        raise MsafSkipError(f"{audio}: {name} raised {describe_exception(error)}") from error
    subject = f"{audio}: the result of {name}"
    try:
        if is_mirdata_annotation(result):
            result = load(result, audio=audio)
        elif not isinstance(result, Segmentation):
            result = _convert_result(result, duration, subject)
    except (TypeError, ValueError) as error:
        raise MsafSkipError(
            f"{audio}: {name} must return times in seconds, or times and labels: {error}"
        ) from error
    for level in result.levels:
        validate_audio_duration(level, duration, subject)
    return result


def import_function(spec: str) -> UserFunction:
    """Import ``package.module:function`` or ``file.py:function``.

    The user's modules are executed again on each call, so that edits to their source and to files
    that they load take effect. Modules that the caller imported are reused.
    """
    module_name, _, attribute = spec.rpartition(":")
    path, directory = None, Path.cwd()
    if module_name.endswith(".py"):
        path = require_file(Path(module_name).expanduser()).absolute()
        module_name, directory = path.stem, path.parent
    try:
        module = _import_user_module(module_name, directory)
        if path and not path.samefile(str(module.__file__)):
            raise ImportError(f"{module.__file__} has the same name; rename {path.name}")
        function: Any = reduce(getattr, attribute.split("."), module)
    except Exception as error:  # Importing runs the user's code
        raise MsafSkipError(f"{spec}: cannot be imported: {describe_exception(error)}") from error
    if not callable(function):
        raise MsafSkipError(f"{spec}: is not callable")
    return function


def _convert_result(result: Any, duration: float, source: str) -> Segmentation:
    is_pair = isinstance(result, tuple | list) and len(result) == 2 and np.ndim(result[0]) > 0
    # [[start, end], [start, end]] is two intervals, not two times and their labels.
    is_pair = is_pair and not (isinstance(result, list) and _are_adjacent_intervals(*result))
    times, labels = result if is_pair else (result, None)
    times = np.asarray(times, float)
    if not (times.ndim == 1 or times.shape[1:] == (2,)):
        raise ValueError(f"got {result!r:.60}")
    if not (np.isfinite(times).all() and (times >= 0).all() and (np.diff(times.T) >= 0).all()):
        raise ValueError("times must be finite, non-negative and increasing")
    label_count = None if labels is None else len(labels)
    intervals = times if times.ndim == 2 else _convert_to_intervals(times, label_count, duration)
    if label_count not in (None, len(intervals)):
        raise ValueError(f"got {label_count} labels for {len(times)} times")
    indices = np.flatnonzero(intervals[:, 1] > intervals[:, 0])
    if not len(indices):
        raise ValueError("every section is empty")
    if labels is None or all(label == -1 for label in labels):  # MSAF's value for no label
        labels = make_default_labels(len(indices))
    else:
        labels = [str(labels[index]) for index in indices]
    sections = [
        LabeledInterval(start, end, label)
        for (start, end), label in zip(intervals[indices], labels, strict=True)
    ]
    return fill_gaps(sections, max(duration, sections[-1].end), source)


def _are_adjacent_intervals(first: Any, second: Any) -> bool:
    return np.shape(first) == np.shape(second) == (2,) and first[1] == second[0]


def _convert_to_intervals(times: Array, label_count: int | None, duration: float) -> Array:
    """Add 0 and `duration` where `times` omits them, which `label_count` disambiguates."""
    includes_end = len(times) > 0 and times[-1] >= duration - _END_TOLERANCE_SECONDS
    if label_count is None:
        edges = np.concatenate(([0.0], times, [] if includes_end else [duration]))
    elif label_count == len(times):  # Start times, unless they omit 0 and include the end
        are_end_times = includes_end and times[0] > 0
        edges = np.append(0.0, times) if are_end_times else np.append(times, duration)
    else:
        edges = np.concatenate(([0.0], times, [duration])) if label_count > len(times) else times
    return np.column_stack((edges[:-1], edges[1:]))


@contextmanager
def _provide_audio_file(song: Song) -> Iterator[Path]:
    """Yield the song's audio file, or a temporary file for audio in memory."""
    if isinstance(song.audio, Path):
        yield song.audio
        return
    with TemporaryDirectory(prefix="msaf_skip-") as directory:
        if isinstance(song.audio, AudioBuffer):
            path = Path(directory, f"song{Path(song.audio.name).suffix}")
            with open_bytes(song.audio) as stream, path.open("wb") as copy:
                shutil.copyfileobj(stream, copy)
        elif isinstance(song.audio, np.ndarray):
            import soundfile

            path = Path(directory, "song.wav")
            samples = np.concatenate(list(convert_array_blocks(song.audio, song.sr)))
            soundfile.write(path, samples, SAMPLE_RATE, subtype="FLOAT")
        else:
            raise MsafSkipError(f"{song.name}: this algorithm requires audio")
        yield path


def _import_user_module(name: str, directory: Path) -> ModuleType:
    while _imported_user_modules:
        sys.modules.pop(_imported_user_modules.pop(), None)
    package = directory / name.partition(".")[0]
    is_local = is_directory(package) or is_file(package.with_suffix(".py"))
    if is_local and sys.path[:1] != [str(directory)]:
        sys.path.insert(0, str(directory))  # Not undone: the function may import more when called
    loaded_before = set(sys.modules)
    importlib.invalidate_caches()
    # Bytecode is validated by the source's size and mtime in seconds, so it can mask a quick edit.
    previous_setting, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        return importlib.import_module(name)
    finally:
        sys.dont_write_bytecode = previous_setting
        _imported_user_modules.update(
            module_name
            for module_name in sys.modules.keys() - loaded_before
            if module_name.partition(".")[0] not in loaded_before
            and _is_user_module(module_name, name, directory)
        )


def _is_user_module(name: str, imported_name: str, directory: Path) -> bool:
    """Return whether a module is Python source in `directory` or in the imported package."""
    path = Path(getattr(sys.modules[name], "__file__", None) or "")
    package = name.partition(".")[0]
    if package in sys.stdlib_module_names or not _LIBRARY_DIRECTORIES.isdisjoint(path.parts):
        return False
    is_in_scope = path.is_relative_to(directory) or package == imported_name.partition(".")[0]
    return path.suffix == ".py" and is_in_scope
