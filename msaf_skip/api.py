"""`msaf_skip.segment` and `msaf_skip.segment_files`."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from numbers import Integral
from pathlib import Path
from typing import Any

from msaf_skip.audio.decode import AudioBuffer, AudioContent
from msaf_skip.datasets.discovery import InputError
from msaf_skip.detectors.options import DetectorOptions
from msaf_skip.detectors.registry import (
    DEFAULT_ALGORITHM,
    INPUT_KINDS,
    list_unused_inputs,
    select_algorithm,
)
from msaf_skip.detectors.run import detect, label_boundaries
from msaf_skip.detectors.song import Song
from msaf_skip.errors import MsafSkipError
from msaf_skip.segmentation import Segmentation
from msaf_skip.skips.histogram import SkipProfile
from msaf_skip.util.files import PathLike, to_path_list
from msaf_skip.util.types import Array

logger = logging.getLogger(__name__)


def segment(
    audio: PathLike | AudioContent | Array | None = None,
    sr: float | None = None,
    *,
    algorithm: str | None = None,
    skip_profile: PathLike | SkipProfile | None = None,
    analysis: PathLike | None = None,
    boundaries: Sequence[float] | Array | None = None,
    n_segments: int | None = None,
    min_duration: float | None = None,
    sensitivity: float = DetectorOptions.sensitivity,
    hier: bool = False,
    bpm: float | None = None,
    beats_per_bar: int | None = None,
    weights: PathLike | None = None,
    spacing: float = DetectorOptions.spacing,
    device: str = DetectorOptions.device,
    include_activations: bool = False,
    include_embeddings: bool = False,
) -> Segmentation:
    """Find and label a song's sections, and track its beats. No output file is written.

    Parameters
    ----------
    audio : path, bytes, binary file or ndarray, optional
        An audio or video file, or float or integer samples with the channels on either axis.
        An open file is read whole, and left open.
    sr : float, optional
        The sample rate of an array, in Hz.
    algorithm : str, optional
        A detector's id. By default, the one that fits the inputs: `structure-nn` for audio,
        `structure-skip-nn` for audio and `skip_profile`, `skipprofile-nn` for `skip_profile`
        alone, and `ten` for `analysis`.
    skip_profile : path or SkipProfile, optional
        If `algorithm` needs one, the default is ``<stem>.skips.csv`` beside the audio, or the
        data set's profile.
    analysis : path, optional
        For `ten`. By default ``<stem>.analysis.json`` beside the audio, or the data set's.
    boundaries : sequence of float, optional
        Label the sections between these times, in seconds, instead of finding boundaries.
        The start and the end of the song may be omitted.
    n_segments : int, optional
        Return this many sections, or as many as fit in the song.
    min_duration : float, optional
        The shortest section, in seconds. By default, the detector's own.
    sensitivity : float
        From 0 (few boundaries) to 1 (many). By default, 0.5.
    hier : bool
        Also find the finer level of phrases, as ``result.extended``.
    bpm : float, optional
        The approximate tempo, from 30 to 300, which resolves half and double time.
    beats_per_bar : int, optional
        The metre, from 2 to 7. By default, it is estimated.
    weights : path, optional
        A file from `train`, or a directory that contains ``<algorithm>.safetensors``.
        By default, the shipped weights.
    spacing : float
        Seconds between the boundaries of `baseline`. By default, 12.
    device : str
        Where the network runs: "cpu", the default, or a torch device such as "cuda".
    include_activations : bool
        Keep the network's output probabilities for every frame, as ``result.activations``.
    include_embeddings : bool
        Keep the network's last layer for every frame, as ``result.embeddings``.

    Returns
    -------
    Segmentation
        The sections, with times as a player shows them.

    Raises
    ------
    MsafSkipError
        If an input cannot be read or an option is out of range. The message names the cause.

    Examples
    --------
    >>> result = segment("song.mp3")  # doctest: +SKIP
    >>> list(zip(result.times, result.labels))  # doctest: +SKIP
    >>> segment(samples, sr=44100, boundaries=[27.0, 51.0]).labels  # doctest: +SKIP
    ['intro', 'verse', 'chorus']
    """
    if audio is None and skip_profile is None and analysis is None:
        raise MsafSkipError("one of audio=, skip_profile= or analysis= is required")
    options = DetectorOptions.from_arguments(locals())
    song = Song(_convert_audio(audio), sr, _convert_path(skip_profile), _convert_path(analysis))
    given_kinds = [kind for kind in INPUT_KINDS if getattr(song, kind) is not None]
    if algorithm is None:
        algorithm = select_algorithm(given_kinds) if boundaries is None else DEFAULT_ALGORITHM
    for kind in list_unused_inputs(algorithm, given_kinds):
        logger.warning("%s: %s= is ignored, since %s does not read it", song.name, kind, algorithm)
    if boundaries is None:
        return detect(song, algorithm, options)
    return label_boundaries(song, boundaries, algorithm, options)


def segment_files(
    inputs: PathLike | Iterable[PathLike],
    *,
    algorithm: str | None = None,
    skip_profile: PathLike | None = None,
    analysis: PathLike | None = None,
    n_segments: int | None = None,
    min_duration: float | None = None,
    sensitivity: float = DetectorOptions.sensitivity,
    hier: bool = False,
    bpm: float | None = None,
    beats_per_bar: int | None = None,
    weights: PathLike | None = None,
    spacing: float = DetectorOptions.spacing,
    device: str = DetectorOptions.device,
    include_activations: bool = False,
    include_embeddings: bool = False,
    n_jobs: int = -1,
) -> Iterator[tuple[Path, Segmentation | MsafSkipError]]:
    """Segment many songs in parallel, as ``msaf-skip segment`` does. No output file is written.

    Parameters
    ----------
    inputs : path or iterable of path
        Audio files, skip profiles, catalogues or saved analyses; directories, which are searched
        at any depth; and globs.
    algorithm : str, optional
        A detector's id. By default, each file gets the one that fits its kind.
    skip_profile : path, optional
        A catalogue with the profiles of all songs, or the profile of a single song.
    analysis : path, optional
        The saved analysis of a single song.
    n_segments, min_duration, sensitivity, hier, bpm, beats_per_bar
        As for `segment`. They apply to every song.
    weights, spacing, device, include_activations, include_embeddings
        As for `segment`.
    n_jobs : int
        The number of worker processes. -1, the default, uses every core.

    Returns
    -------
    iterator of (Path, Segmentation or MsafSkipError)
        Each song's file and its result, in order of completion. A song that fails, or an input
        that contains no song, gives its error in place of a result, and the batch continues.

    Raises
    ------
    MsafSkipError
        If an option is invalid, or a worker process is killed.

    Examples
    --------
    >>> for path, result in segment_files(["no such album"]):
    ...     print(result if isinstance(result, MsafSkipError) else result.labels)
    no such album: no such file
    """
    from msaf_skip.detectors.batch import TaskResult, plan_tasks, run_tasks

    options = DetectorOptions.from_arguments(locals())
    if not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise MsafSkipError(f"n_jobs={n_jobs!r} must be a positive integer, or -1 for every core")
    tasks, failures = plan_tasks(
        to_path_list(inputs),
        options,
        algorithm=algorithm,
        skip_profile=skip_profile,
        analysis=analysis,
    )

    def pair_with_path(
        outcome: TaskResult | MsafSkipError,
    ) -> tuple[Path, Segmentation | MsafSkipError]:
        if isinstance(outcome, InputError):
            return outcome.path, outcome
        if isinstance(outcome, MsafSkipError):  # A failure of the batch, and not of one song
            raise outcome
        assert outcome.result is not None
        return outcome.source, outcome.result

    outcomes = chain(failures, run_tasks(tasks, n_jobs=n_jobs, ordered=False))
    return (pair_with_path(outcome) for outcome in outcomes)


def _convert_audio(audio: Any) -> Any:
    is_content = isinstance(audio, bytes | bytearray | memoryview) or hasattr(audio, "read")
    return AudioBuffer.from_content(audio) if is_content else _convert_path(audio)


def _convert_path(value: Any) -> Any:
    return Path(value) if isinstance(value, str | os.PathLike) else value
