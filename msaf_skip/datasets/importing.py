"""`import_dataset`: build a data set in MSAF's layout from annotations and their audio."""

import filecmp
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from pathlib import Path

from msaf_skip.annotations.beat_files import read_beats
from msaf_skip.annotations.jams_files import format_reference
from msaf_skip.annotations.reader import (
    measure_duration,
    read_header_duration,
    validate_audio_duration,
)
from msaf_skip.annotations.word_files import read_word_intervals
from msaf_skip.audio.decode import AUDIO_SUFFIXES
from msaf_skip.datasets.layout import (
    BEAT_DIRECTORIES,
    WORD_SUFFIXES,
    Track,
    list_analysis_candidates,
    list_skip_profile_candidates,
    parse_beat_file_id,
)
from msaf_skip.datasets.names import find_distinguishing_directories
from msaf_skip.datasets.parsers import (
    PARSERS,
    AnnotationSource,
    CorpusParser,
    SongAnnotations,
    read_section_file,
)
from msaf_skip.errors import MsafSkipError, make_invalid_choice_error
from msaf_skip.segmentation import validate_duration
from msaf_skip.skips.profile import get_profile_file
from msaf_skip.util.files import (
    PathLike,
    get_status,
    is_directory,
    is_file,
    list_directory,
    translate_os_errors,
    walk_files,
    write_atomically,
)
from msaf_skip.util.overwrite_guard import OverwriteGuard
from msaf_skip.util.parallel import run_batch
from msaf_skip.util.text import normalize_name

_LOSSLESS_SUFFIXES = (".wav", ".flac", ".aiff", ".aif")
_BEAT_SOURCE_DIRECTORIES = (*BEAT_DIRECTORIES, "beats_and_downbeats")
_NON_SECTION_DIRECTORIES = (
    *_BEAT_SOURCE_DIRECTORIES,
    "words",
    "estimations",
    "skip_profiles",
    "analyses",
)
# Names that identify a beat file in any directory.
_BEAT_FILE_NAME = re.compile(r".+\.(beats|beats?\.txt)", re.IGNORECASE)
_DURATION_WARNING_SECONDS = 10


@dataclass
class Imported:
    """The result of `import_dataset`.

    Attributes
    ----------
    tracks : list of str
        The ids of the songs that now have a reference.
    without_audio : list of str
        The ids in `tracks` that have no audio in the data set.
    unmatched_audio : list of Path
        Recordings that belong to no imported song.
    failures : list of MsafSkipError
        Each file that could not be imported or linked, with the cause.
    warnings : list of str
        Problems with audio that was linked, and beats or words that were not imported.
    """

    tracks: list[str] = field(default_factory=list)
    without_audio: list[str] = field(default_factory=list)
    unmatched_audio: list[Path] = field(default_factory=list)
    failures: list[MsafSkipError] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class _FileIndex:
    """Files of one kind, such as recordings, by the normalized id of their song."""

    def __init__(self, song_ids: Mapping[Path, str], normalize_id: Callable[[str], str]) -> None:
        self.paths = list(song_ids)
        self._normalize_id = normalize_id
        self._paths_by_key: dict[str, list[Path]] = defaultdict(list)
        for path, song_id in song_ids.items():
            self._paths_by_key[normalize_id(song_id)].append(path)

    def match_song(
        self, source: AnnotationSource, duplicates: Sequence[AnnotationSource]
    ) -> list[Path]:
        """Return the files of a song. `duplicates` are the other songs that have its id."""
        song_id = source.path.parent.name if source.id.lower() == "audio" else source.id
        scores = {
            path: score
            for path in self._paths_by_key.get(self._normalize_id(song_id), [])
            for score in [_count_common_directories(source.path, path)]
            if all(score > _count_common_directories(other.path, path) for other in duplicates)
        }
        return [path for path, score in scores.items() if score == max(scores.values())]


@dataclass(frozen=True)
class _ImportTask:
    """One song, the files that matched it, and any audio that the data set has under its id."""

    track_id: str
    source: AnnotationSource
    audio_files: list[Path]
    beat_files: list[Path]
    word_files: list[Path]
    existing_audio: Path | None


def import_dataset(
    kind: str,
    source: PathLike,
    out: PathLike,
    *,
    audio: PathLike | None = None,
    prefix: str = "",
    overwrite: bool = False,
) -> Imported:
    """Write each song's reference, beats and words, and link its audio.

    An invalid file does not raise: it is listed in the result's `failures`.

    Parameters
    ----------
    kind : str
        "salami", "harmonix", "rwc", "billboard" or "lab". Each also accepts JAMS files.
    source : path
        A directory, searched recursively, or one file.
    out : path
        The data set's directory, which may exist.
    audio : path, optional
        The directory to search for recordings. By default `source`.
    prefix : str
        Prepended to every id, to distinguish data sets that use the same ids.
    overwrite : bool
        Also replace annotations that were edited or came from another file, and links to other
        audio. Audio files are never replaced.

    Returns
    -------
    Imported
        The songs that now have a reference, and the files that could not be used.

    Examples
    --------
    >>> result = import_dataset("salami", "annotations", "salami", audio="mp3")  # doctest: +SKIP
    >>> len(result.tracks), result.failures  # doctest: +SKIP
    (1359, [])
    """
    if kind.lower() not in PARSERS:
        raise make_invalid_choice_error("kind of data", kind, PARSERS)
    if not re.fullmatch(r"(\w[\w.-]*)?", prefix):
        raise MsafSkipError(
            f"prefix={prefix!r} must start with a letter or digit, and contain no other "
            "characters than those, '.', '-' and '_'"
        )
    parser, source, dataset = PARSERS[kind.lower()], Path(source), Path(out)
    result = Imported()
    output_directories = [
        dataset / name
        for name in ("references", "audio", *_NON_SECTION_DIRECTORIES)
        if not _contains_path(dataset / name, source)
    ]
    files = _list_input_files(source, output_directories, result.failures)
    sources = _find_sources(parser, files, source)
    audio_files = _list_input_files(Path(audio), [], result.failures) if audio else files
    recordings = _index_recordings(audio_files, parser)
    if audio and not recordings.paths:
        raise MsafSkipError(f"audio={audio} contains no audio files")
    section_paths = {annotation.path for annotation in sources}
    other_files = [path for path in files if path not in section_paths]
    indexes = recordings, _index_beat_files(other_files, parser), _index_words(other_files, parser)
    tasks = _remove_duplicate_ids(_plan_tasks(sources, indexes, dataset, prefix), result.failures)
    with translate_os_errors(dataset, "written"):
        for name in ("references", "audio"):
            (dataset / name).mkdir(parents=True, exist_ok=True)

    import_song = partial(_import_song, dataset, parser.credit, overwrite)
    # A song takes a few milliseconds, which is less than the start-up cost of a worker.
    batch = run_batch(import_song, tasks, title="Importing", n_jobs=1)
    result.failures += batch.failures
    matched_audio = set()
    for task, warnings in batch.done:
        result.tracks.append(task.track_id)
        result.warnings += warnings
        matched_audio.update(task.audio_files)
        if not (task.audio_files or task.existing_audio):
            result.without_audio.append(task.track_id)
    result.unmatched_audio = [path for path in recordings.paths if path not in matched_audio]
    return result


def link_audio(source: Path, target: Path) -> None:
    """Make `target` a symbolic link to `source`, or else a hard link, or else a copy."""
    with write_atomically(target) as temporary:
        temporary.unlink(missing_ok=True)
        try:
            temporary.symlink_to(source.resolve())
        except OSError:  # Windows requires a privilege for symbolic links
            try:
                temporary.hardlink_to(source.resolve())
            except OSError:  # A hard link cannot cross drives
                shutil.copy2(source, temporary)


def is_link_or_copy(source: Path, target: Path) -> bool:
    """Return whether `target` is what `link_audio` makes of `source`."""
    return target.samefile(source) or filecmp.cmp(source, target)


def _list_input_files(
    path: Path, ignored: Iterable[Path], failures: list[MsafSkipError]
) -> list[Path]:
    if get_status(path) is None:
        raise MsafSkipError(f"{path}: no such file or directory")
    # Not `resolve`: a symbolic link's own name identifies the song.
    entries = list(walk_files(os.path.abspath(path), ignored))  # noqa: PTH100
    failures += [entry for entry in entries if isinstance(entry, MsafSkipError)]
    return [entry for entry in entries if isinstance(entry, Path)]


def _contains_path(directory: Path, path: Path) -> bool:
    return path.resolve().is_relative_to(directory.resolve())


def _count_common_directories(path: Path, other_path: Path) -> int:
    """Count the equal directory names of two paths, from the files upwards."""
    pairs = zip(reversed(path.parent.parts), reversed(other_path.parent.parts), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _find_sources(
    parser: CorpusParser, files: Sequence[Path], source: Path
) -> list[AnnotationSource]:
    """Return the parser's songs, and the JAMS files of the songs that it has no files for."""
    files = [
        path
        for path in files
        if path.parent.name not in _NON_SECTION_DIRECTORIES or _contains_path(path.parent, source)
        if not _BEAT_FILE_NAME.fullmatch(path.name)
    ]
    sources = list(parser.find_sources(files))
    annotated_keys = {parser.normalize_id(annotation.id) for annotation in sources}
    sources += [
        AnnotationSource(path.stem, path, partial(read_section_file, path))
        for path in files
        if path.suffix.lower() == ".jams" and parser.normalize_id(path.stem) not in annotated_keys
    ]
    if not sources:
        advice = "; if it is an archive, unpack it first" if is_file(source) else ""
        raise MsafSkipError(f"{source}: found no {parser.expected_files}, nor JAMS files{advice}")
    return sources


def _index_recordings(files: Sequence[Path], parser: CorpusParser) -> _FileIndex:
    """Index audio files by their stem, or by their directory as in 12/audio.mp3."""
    song_ids = {
        path: path.parent.name if path.stem.lower() == "audio" else path.stem
        for path in files
        if path.suffix.lower() in AUDIO_SUFFIXES and _may_be_file(path)
    }
    return _FileIndex(song_ids, parser.normalize_id)


def _may_be_file(path: Path) -> bool:
    try:
        return is_file(path)
    except MsafSkipError:
        return True  # The song that it matches reports why it is inaccessible


def _index_beat_files(files: Sequence[Path], parser: CorpusParser) -> _FileIndex:
    song_ids = {
        path: song_id
        for path in files
        if path.parent.name in _BEAT_SOURCE_DIRECTORIES or _BEAT_FILE_NAME.fullmatch(path.name)
        if (song_id := parse_beat_file_id(path))
    }
    return _FileIndex(song_ids, parser.normalize_id)


def _index_words(files: Sequence[Path], parser: CorpusParser) -> _FileIndex:
    song_ids = {
        path: path.stem
        for path in files
        if path.parent.name == "words" and path.suffix.lower() in WORD_SUFFIXES
    }
    return _FileIndex(song_ids, parser.normalize_id)


def _plan_tasks(
    sources: Sequence[AnnotationSource], indexes: Sequence[_FileIndex], dataset: Path, prefix: str
) -> list[_ImportTask]:
    """Match each song with its files. Duplicate ids get their directories as a prefix."""
    sources_by_id = defaultdict(list)
    for source in sources:
        sources_by_id[normalize_name(source.id)].append(source)
    existing_files = list_directory(dataset / "audio") if is_directory(dataset / "audio") else []
    existing_audio = {
        path.stem: path for path in existing_files if path.suffix.lower() in AUDIO_SUFFIXES
    }
    tasks = []
    for group in sources_by_id.values():
        directories = find_distinguishing_directories([source.path.parent for source in group])
        for source, directory_names in zip(group, directories, strict=True):
            track_id = prefix + "_".join([*directory_names, source.id])
            duplicates = [other for other in group if other is not source]
            audio, beats, words = (index.match_song(source, duplicates) for index in indexes)
            audio.sort(key=lambda path: path.suffix.lower() not in _LOSSLESS_SUFFIXES)
            existing = existing_audio.get(track_id)
            tasks.append(_ImportTask(track_id, source, audio, beats, words, existing))
    return tasks


def _remove_duplicate_ids(
    tasks: Sequence[_ImportTask], failures: list[MsafSkipError]
) -> list[_ImportTask]:
    groups = defaultdict(list)
    for task in tasks:
        groups[normalize_name(task.track_id)].append(task)
    failures += [
        MsafSkipError(
            f"{task.source.path}: duplicate track id {task.track_id}, which is also that of "
            f"{group[index - 1].source.path}; remove or rename one"
        )
        for group in groups.values()
        if len(group) > 1
        for index, task in enumerate(group)
    ]
    return [group[0] for group in groups.values() if len(group) == 1]


def _import_song(dataset: Path, credit: str, overwrite: bool, task: _ImportTask) -> list[str]:
    """Import one song and return its warnings. A song that fails leaves no reference."""
    guard = OverwriteGuard([task.source.path], overwrite=overwrite)
    reference = dataset / "references" / f"{task.track_id}.jams"
    with translate_os_errors(task.source.path, "read"):
        audio = _select_recording(task)
        annotations, warnings = _read_annotations(task.source, audio or task.existing_audio)
        if is_file(reference) and reference.samefile(task.source.path):
            raise MsafSkipError(f"{reference}: already in the data set, so it needs no import")
    text = format_reference(
        *annotations.annotators,
        corpus=credit,
        title=annotations.title,
        artist=annotations.artist,
        lettered=annotations.lettered,
    )
    guard.check_writable(reference)
    if audio:
        with translate_os_errors(dataset / "audio" / task.track_id, "written"):
            _link_recording(audio, dataset, task, overwrite)
    guard.write_text(reference, text)
    track = Track(task.track_id, dataset)
    try:
        _import_beats(task.beat_files, annotations, track, guard)
    except MsafSkipError as error:
        warnings.append(f"the beats of {track.id} were not imported: {error}")
    try:
        _import_words(task.word_files, track, guard)
    except MsafSkipError as error:
        warnings.append(f"the words of {track.id} were not imported: {error}")
    return warnings


def _read_annotations(
    source: AnnotationSource, audio: Path | None
) -> tuple[SongAnnotations, list[str]]:
    """Return a song's annotations and warnings. Raise if they cannot be those of `audio`."""
    if audio is None or get_status(audio) is None:
        return source.read(None), []
    try:
        audio_duration = read_header_duration(audio) or measure_duration(audio)
    except MsafSkipError as error:
        return source.read(None), [str(error)]
    annotations = source.read(audio)
    sections = annotations.annotators[0]["structural"]
    validate_audio_duration(sections, audio, source.path)
    try:
        subject = f"{source.path} and {audio}"
        validate_duration(sections.duration, audio_duration, _DURATION_WARNING_SECONDS, subject)
    except MsafSkipError as error:
        return annotations, [str(error)]
    return annotations, []


def _import_beats(
    files: Sequence[Path], annotations: SongAnnotations, track: Track, guard: OverwriteGuard
) -> None:
    """Write the song's beat file or, if it has none, the beats in its annotations."""
    files = [path for path in files if path.parent.name != "downbeats"] or files
    beats = read_beats(_get_only_file(files)) if files else annotations.read_beats()
    if beats and (text := beats.to_text()):
        target = track.root / beats.directory_name / f"{track.id}.txt"
        _check_no_other_format(target, track.beats)
        guard.write_text(target, text)


def _import_words(files: Sequence[Path], track: Track, guard: OverwriteGuard) -> None:
    if files:
        path = _get_only_file(files)
        read_word_intervals(path)  # Raises for an invalid file
        target = track.root / "words" / f"{track.id}{path.suffix.lower()}"
        _check_no_other_format(target, track.words)
        with translate_os_errors(path, "read"):
            guard.write_bytes(target, path.read_bytes())


def _get_only_file(files: Sequence[Path]) -> Path:
    if len(files) > 1:
        raise MsafSkipError(f"both {files[0]} and {files[1]} match the song; remove one")
    return files[0]


def _check_no_other_format(target: Path, existing: Path | None) -> None:
    if existing and existing != target and existing.parent == target.parent:
        raise MsafSkipError(f"{existing} exists; remove it to import {target.name}")


def _select_recording(task: _ImportTask) -> Path | None:
    """Return the best format of one recording. Raise if different recordings match the song."""
    if not task.audio_files:
        return None
    best, *others = task.audio_files
    for other in others:
        if other.with_suffix("") != best.with_suffix("") and not other.samefile(best):
            raise MsafSkipError(f"{task.source.path}: both {best} and {other} could be its audio")
    return best


def _link_recording(audio: Path, dataset: Path, task: _ImportTask, overwrite: bool) -> None:
    """Link a recording, and any skip profile and Echo Nest analysis that are beside it."""
    existing = task.existing_audio
    if existing and not is_file(existing):  # A link to audio that has moved
        existing.unlink()
        existing = None
    if existing and not any(is_link_or_copy(path, existing) for path in task.audio_files):
        if not (overwrite and existing.is_symlink()):
            advice = "overwrite=True replaces the link" if existing.is_symlink() else "remove one"
            raise MsafSkipError(f"{existing}: exists and is not {audio}; {advice}")
        existing.unlink()
        existing = None
    # MSAF's own algorithms ignore a file with an upper-case suffix.
    link = dataset / "audio" / f"{task.track_id}{audio.suffix.lower()}"
    if existing is None:
        link_audio(audio, link)
    for list_candidates in (list_skip_profile_candidates, list_analysis_candidates):
        paths = [
            path for path in list_candidates(audio) if isinstance(path, Path) and is_file(path)
        ]
        target = get_profile_file(list_candidates(link)[0])
        if paths and get_status(target) is None:
            link_audio(paths[0], target)
