"""`msaf_skip.cut`, and its batch version for the command line."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msaf_skip.annotations.reader import SECTION_SUFFIXES, read_sections, validate_audio_duration
from msaf_skip.audio.decode import AUDIO_SUFFIXES, AudioBuffer, AudioContent, open_bytes
from msaf_skip.audio.encode import AUDIO_FORMATS, Clip, write_clips
from msaf_skip.datasets.discovery import require_single_song, resolve_tracks
from msaf_skip.datasets.layout import build_track
from msaf_skip.datasets.names import assign_output_stems, find_outputs_among, find_recorded_stems
from msaf_skip.detectors.batch import parse_file_stem
from msaf_skip.detectors.options import DetectorOptions
from msaf_skip.detectors.registry import DEFAULT_ALGORITHM
from msaf_skip.detectors.run import detect
from msaf_skip.detectors.song import Song
from msaf_skip.display.preview import validate_preview_seconds
from msaf_skip.errors import MsafSkipError, format_truncated_list, make_invalid_choice_error
from msaf_skip.segmentation import Segmentation, map_label_to_function
from msaf_skip.skips.histogram import SkipProfile
from msaf_skip.util.files import PathLike, is_directory, is_file, translate_os_errors
from msaf_skip.util.overwrite_guard import OverwriteGuard
from msaf_skip.util.parallel import iterate_batch
from msaf_skip.util.text import normalize_name

_MAX_LABEL_LENGTH = 30
_DEFAULT_NAME = "audio"


@dataclass(frozen=True)
class CutOptions:
    """The parameters of `cut` that apply to every song of a batch."""

    output_directory: Path
    labels: Sequence[str]
    preview: float | None
    sections: Segmentation | PathLike | None
    skip_profile: PathLike | SkipProfile | None
    format: str
    overwrite: bool

    def __post_init__(self) -> None:
        if self.format.lower() not in AUDIO_FORMATS:
            raise make_invalid_choice_error("audio format", self.format, AUDIO_FORMATS)
        if self.preview is not None:
            validate_preview_seconds(self.preview)
        elif self.skip_profile is not None:
            raise MsafSkipError("skip_profile= only selects a preview, so it requires preview=")


@dataclass(frozen=True)
class _CutTask:
    """One song to cut.

    Attributes
    ----------
    stem : str
        The prefix of its clips' names.
    sections_stem : str
        The stem of its file in a directory of sections.
    protected_files : sequence of Path
        Inputs of the run that its clips could replace.
    """

    audio: Path | AudioBuffer
    stem: str
    sections_stem: str
    protected_files: Sequence[Path] = ()


def cut(
    audio: PathLike | AudioContent,
    out_dir: PathLike,
    *,
    name: str | None = None,
    label: str | Sequence[str] | None = None,
    preview: float | None = None,
    sections: Segmentation | PathLike | None = None,
    skip_profile: PathLike | SkipProfile | None = None,
    format: str = "wav",
    overwrite: bool = False,
) -> list[Path]:
    """Write a song's sections, those with given labels, or its preview as audio files.

    Each clip has the song's sample rate and channels, is sample-accurate, and fades in and out
    over 5 ms. Unedited clips that an earlier call wrote for the same song, labels and format are
    removed, so that corrected sections leave no stale clips.

    Parameters
    ----------
    audio : path, bytes or binary file
        An audio or video file, which is never modified. An open file is read whole, and left open.
    out_dir : path
        The directory for ``<name>_<number>_<label>.wav`` and ``<name>_preview.wav``.
    name : str, optional
        The prefix of the clips' file names, without a directory. By default the stem of the audio
        file or, if it has no name, "audio".
    label : str or sequence of str, optional
        Write only the sections with this label. "chorus" also takes a "Chorus 2" or a "refrain".
    preview : float, optional
        Write a preview of this many seconds, and no sections but those of `label`.
    sections : Segmentation or path, optional
        A result, a file that `load` reads, or a directory with a file such as ``<name>.json``.
        By default, the song is segmented.
    skip_profile : path or SkipProfile, optional
        For the preview. By default ``<stem>.skips.csv`` beside the audio, or the data set's.
    format : str
        "wav", "flac" or "mp3".
    overwrite : bool
        Also replace edited files, other programs' files and another song's clips.

    Returns
    -------
    list of Path
        The files, in the song's order, with the preview last.

    Examples
    --------
    >>> cut("song.mp3", "clips", label="chorus")  # doctest: +SKIP
    >>> cut("song.mp3", "clips", preview=30, format="mp3")  # doctest: +SKIP
    """
    labels = [label] if isinstance(label, str) else label or ()
    options = CutOptions(Path(out_dir), labels, preview, sections, skip_profile, format, overwrite)
    if isinstance(audio, str | os.PathLike):
        if name is None:
            (task,) = _plan_tasks([Path(audio)], options)
        else:
            task = _CutTask(Path(audio), _validate_name(name), _validate_name(name))
    elif isinstance(audio, bytes | bytearray | memoryview) or hasattr(audio, "read"):
        path = (
            Path(file_name) if isinstance(file_name := getattr(audio, "name", None), str) else None
        )
        default_stem = path.stem if path and is_file(path) else _DEFAULT_NAME
        stem = default_stem if name is None else _validate_name(name)
        task = _CutTask(AudioBuffer.from_content(audio), stem, stem, [path] if path else [])
    else:
        raise MsafSkipError(
            f"audio must be a path, bytes or a binary file, got {type(audio).__name__}"
        )
    return _cut_song(options, task)


def cut_files(
    inputs: Sequence[PathLike], options: CutOptions, n_jobs: int = -1
) -> Iterator[list[Path] | MsafSkipError]:
    """Cut the songs in files, directories and globs, and yield each one's clips or its error."""
    find_clips = partial(find_outputs_among, parse_stems=_parse_clip_stems)
    tracks, failures = resolve_tracks(inputs, find_sidecars=False, find_outputs=find_clips)
    yield from failures
    # A file that is no audio fails as one song, when it is decoded.
    sources = [Path(str(track.audio or track.skip_profile or track.analysis)) for track in tracks]
    for file in (options.sections, options.skip_profile):
        if isinstance(file, Path) and not is_directory(file):
            require_single_song(file, len(sources))
    tasks = _plan_tasks(sources, options)
    yield from iterate_batch(partial(_cut_song, options), tasks, title="Cutting", n_jobs=n_jobs)


def _validate_name(name: str) -> str:
    """Return `name` without an audio suffix, or raise if it is not a plain file name."""
    if (
        not isinstance(name, str)
        or not re.fullmatch(r"[^./\\\0][^/\\\0]*", name)
        or Path(name).drive
    ):
        raise MsafSkipError(
            f"name={name!r} must be a file name, without a directory or leading dot"
        )
    return Path(name).stem if Path(name).suffix.lower() in AUDIO_SUFFIXES else name


def _parse_clip_stems(file: Path) -> list[str]:
    """Return each prefix of the file's name that is followed by a section number or "preview"."""
    matches = re.finditer(r"_(?=\d{2,}_|preview$)", file.stem)
    return [file.stem[: match.start()] for match in matches]


def _plan_tasks(sources: Sequence[Path], options: CutOptions) -> list[_CutTask]:
    recorded_stems = find_recorded_stems(sources, options.output_directory, _parse_clip_stems)
    stems = assign_output_stems(sources, recorded_stems)
    sections_stems = assign_output_stems(sources)
    if isinstance(options.sections, str | os.PathLike):
        recorded_stems = find_recorded_stems(sources, Path(options.sections), parse_file_stem)
        sections_stems = assign_output_stems(sources, recorded_stems)
    sources_named_as_clips = defaultdict(list)
    for source in sources:
        for stem in _parse_clip_stems(source):
            sources_named_as_clips[normalize_name(stem)].append(source)
    return [
        _CutTask(source, stem, sections_stem, sources_named_as_clips[normalize_name(stem)])
        for source, stem, sections_stem in zip(sources, stems, sections_stems, strict=True)
    ]


def _cut_song(options: CutOptions, task: _CutTask) -> list[Path]:
    result = _load_sections(task, options.sections)

    def make_clip(start: float, end: float, title: str) -> Clip:
        file_name = f"{task.stem}_{title}.{options.format.lower()}"
        return Clip(start, end, options.output_directory / file_name)

    section_clips, preview_clips = [], []
    if options.labels or options.preview is None:
        times = result.times.tolist()
        section_clips = [
            make_clip(times[index], times[index + 1], _format_clip_title(result, index))
            for index in _select_sections(result, options.labels, task.audio)
        ]
    if options.preview is not None:
        profile = options.skip_profile
        if profile is None and isinstance(task.audio, Path):
            sidecar = build_track(task.audio).skip_profile
            profile = str(sidecar) if sidecar else None
        preview_clips = [
            make_clip(*result.preview(options.preview, skip_profile=profile), "preview")
        ]
    paths = [clip.path for clip in (*section_clips, *preview_clips)]
    guard = _make_guard(task, options.overwrite)
    guard.check_writable(*paths)
    # The preview overlaps the sections, so it needs its own pass over the audio.
    for clips in filter(None, (section_clips, preview_clips)):
        write_clips(task.audio, clips, guard)
    if section_clips:
        for path in set(_list_selected_clips(options, task.stem)) - set(paths):
            if not any(map(path.samefile, paths)):  # The file system may ignore case
                guard.remove_own_output(path)
    return paths


def _make_guard(task: _CutTask, overwrite: bool) -> OverwriteGuard:
    source: Path | bytes
    if isinstance(task.audio, AudioBuffer):
        with open_bytes(task.audio) as stream:
            source = stream.read()
    else:
        source = task.audio
    return OverwriteGuard([source], overwrite=overwrite, also_read=task.protected_files)


def _list_selected_clips(options: CutOptions, stem: str) -> Iterator[Path]:
    """Yield the existing files that are named as section clips of this selection and format."""
    pattern = re.compile(rf"{re.escape(stem)}_\d{{2,}}_(.*)\.{options.format.lower()}")
    labels = list(map(_sanitize_label, options.labels))
    with translate_os_errors(options.output_directory, "read"):
        entries = list(os.scandir(options.output_directory))
    for entry in entries:
        match = pattern.fullmatch(entry.name)
        if match and _is_label_selected(match[1], labels) and entry.is_file():
            yield options.output_directory / entry.name


def _load_sections(task: _CutTask, sections: Segmentation | PathLike | None) -> Segmentation:
    song = Song(task.audio)
    if sections is None:
        return detect(song, DEFAULT_ALGORITHM, DetectorOptions())
    audio = task.audio if isinstance(task.audio, Path) else song.duration
    if isinstance(sections, Segmentation):
        validate_audio_duration(sections, audio, "sections")
        return sections
    if is_directory(sections):
        stem = task.sections_stem
        files = [
            file for suffix in SECTION_SUFFIXES if is_file(file := Path(sections, stem + suffix))
        ]
        if not files:
            raise MsafSkipError(f"{task.audio}: {sections} has no sections named {stem}")
        if len(files) > 1:
            raise MsafSkipError(f"{files[0]}: {files[1].name} is of the same song; remove one")
        sections = files[0]
    return read_sections(sections, audio=audio)


def _is_label_selected(label: str, requested_labels: Iterable[str]) -> bool:
    """Return whether `label` or its function is requested. No requested labels selects all."""
    requested = {name.strip().casefold() for name in requested_labels}
    return not requested or not requested.isdisjoint(
        {label.casefold(), map_label_to_function(label)}
    )


def _select_sections(result: Segmentation, labels: Sequence[str], audio: object) -> list[int]:
    """Return the indices of the sections that `labels` selects."""
    indices = [
        index for index, label in enumerate(result.labels) if _is_label_selected(label, labels)
    ]
    if not indices:
        raise MsafSkipError(
            f"{audio}: no section matches label={' or '.join(map(repr, labels))}; "
            f"it has {format_truncated_list(dict.fromkeys(result.labels), 8)}"
        )
    return indices


def _format_clip_title(result: Segmentation, index: int) -> str:
    """Return a section's number, zero-padded so that the files sort, and its label."""
    digit_count = max(2, len(str(len(result.labels))))
    return f"{index + 1:0{digit_count}}_{_sanitize_label(result.labels[index])}"


def _sanitize_label(label: str) -> str:
    """Shorten a label, and replace the characters that a file system may reject."""
    return re.sub(r"[\x00-\x20\"*./:<>?\\|]+", "-", label)[:_MAX_LABEL_LENGTH].strip("-")
