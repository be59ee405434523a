"""The corpora that `import_dataset` reads: how to find each one's files, and how to parse them.

- SALAMI: Smith, Burgoyne, Fujinaga, De Roure and Downie, "Design and creation of a large-scale
  database of structural annotations", ISMIR 2011. CC0.
- Harmonix: Nieto, McCallum, Davies, Robertson, Stark and Egozy, "The Harmonix Set: beats,
  downbeats, and functional segment annotations of Western popular music", ISMIR 2019. MIT.
- RWC: Goto, "AIST annotation for the RWC Music Database", ISMIR 2006.
- Billboard: Burgoyne, Wild and Fujinaga, "An expert ground truth set for audio chord recognition
  and music analysis", ISMIR 2011. CC0.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from msaf_skip.annotations.beat_files import AnnotatedBeats, read_beats
from msaf_skip.annotations.intervals import (
    LabeledInterval,
    Levels,
    apply_function_labels,
    build_segmentation,
)
from msaf_skip.annotations.label_files import RWC_CHORUS_NAME, read_labeled_intervals
from msaf_skip.annotations.reader import (
    SECTION_SUFFIXES,
    make_duration_getter,
    read_annotators,
    read_sections,
)
from msaf_skip.annotations.text_tables import read_lines
from msaf_skip.datasets.layout import parse_section_file_id
from msaf_skip.errors import MsafSkipError
from msaf_skip.segmentation import Segmentation
from msaf_skip.util.files import is_file
from msaf_skip.util.text import normalize_name
from msaf_skip.util.types import Array

_SALAMI_FILE_NAME = re.compile(r"(textfile\d+[a-z]?)(?:_(uppercase|lowercase|functions))?\.txt")
_BILLBOARD_LETTER = re.compile(r"[A-Z]'*")
_BILLBOARD_LINE = re.compile(r"(\d+(?:\.\d*)?(?:[eE][-+]?\d+)?)\s+(.*)")
_LABEL_SUFFIXES = set(SECTION_SUFFIXES) - {".jams", ".json"}
_NOT_LABEL_STEM = re.compile(r"readme|licen[cs]e|.*\.(skips|analysis)", re.IGNORECASE)


@dataclass(frozen=True)
class SongAnnotations:
    """A song's annotations.

    Attributes
    ----------
    annotators : sequence of dict
        Each annotator's levels.
    lettered : bool
        Whether the reference's values are the letters and not the labels.
    read_beats : function
        Returns the song's beats, if any. It is separate, so that invalid beats lose no sections.
    """

    annotators: Sequence[Levels]
    title: str = ""
    artist: str = ""
    lettered: bool = False
    read_beats: Callable[[], AnnotatedBeats | None] = lambda: None


@dataclass(frozen=True)
class AnnotationSource:
    """A song's id, the file or directory that annotates it, and a reader that takes its audio."""

    id: str
    path: Path
    read: Callable[[Path | None], SongAnnotations]


class CorpusParser(NamedTuple):
    """How to import one corpus.

    Attributes
    ----------
    credit : str
        The corpus's name in each reference.
    expected_files : str
        A description of its files, for the error when there are none.
    find_sources : function
        Yields each song that is annotated among the given files.
    normalize_id : function
        Returns the same key for every spelling of one song's id.
    """

    credit: str
    expected_files: str
    find_sources: Callable[[Sequence[Path]], Iterator[AnnotationSource]]
    normalize_id: Callable[[str], str]


def read_section_file(path: Path, audio: Path | None) -> SongAnnotations:
    """Read a section file in any format."""
    annotators = read_annotators(path, audio=audio)
    first = annotators[0]["structural"]
    beats = AnnotatedBeats.from_positions(first.beats, first.beat_positions)
    return SongAnnotations(
        annotators,
        lettered=first.letters is not None and path.suffix.lower() == ".jams",
        read_beats=lambda: beats if len(first.beats) else None,
    )


def _normalize_numeric_id(name: str, corpus: str) -> str:
    """Return "12" for "12", "0012" and "<corpus>_12"."""
    digits = normalize_name(name).removeprefix(corpus).lstrip("_- ")
    return digits.lstrip("0") if digits.isdecimal() else normalize_name(name)


# Label files and JSON results, each named after its song


def _find_label_sources(files: Sequence[Path]) -> Iterator[AnnotationSource]:
    """Yield the label files and, for songs that have none, the JSON files that contain sections."""
    ids = {
        path: parse_section_file_id(path)
        for path in files
        if not _NOT_LABEL_STEM.fullmatch(path.stem)
    }
    label_files = [path for path in ids if path.suffix.lower() in _LABEL_SUFFIXES]
    jams_files = [path for path in ids if path.suffix.lower() == ".jams"]
    annotated_keys = {normalize_name(ids[path]) for path in label_files + jams_files}
    json_files = [
        path
        for path in ids
        if normalize_name(ids[path]) not in annotated_keys and _is_json_result(path)
    ]
    for path in label_files + json_files:
        yield AnnotationSource(ids[path], path, partial(read_section_file, path))


def _is_json_result(path: Path) -> bool:
    """Return False for other JSON files beside recordings, such as their metadata."""
    with suppress(OSError, MsafSkipError):
        return path.suffix.lower() == ".json" and is_file(path) and b'"start"' in path.read_bytes()
    return True  # The reader reports why the file cannot be read


# SALAMI: two levels of letters and one of functions, by up to two annotators

type _SalamiLayers = dict[str, Path]
"""One annotator's files by layer. The raw file, from which the others derive, is under ""."""


def _find_salami_sources(files: Sequence[Path]) -> Iterator[AnnotationSource]:
    songs: dict[Path, dict[str, _SalamiLayers]] = defaultdict(lambda: defaultdict(dict))
    for path in files:
        if match := _SALAMI_FILE_NAME.fullmatch(path.name.lower()):
            directory = path.parents[1] if path.parent.name == "parsed" else path.parent
            songs[directory][match[1]][match[2] or ""] = path
    for directory, layers_by_name in songs.items():
        # The rare textfile1b sorts last, so that textfile2 is always annotator 1.
        names = sorted(layers_by_name, key=lambda name: (len(name), name))
        annotators = [layers_by_name[name] for name in names]
        yield AnnotationSource(directory.name, directory, partial(_read_salami_song, annotators))


def _read_salami_song(annotators: list[_SalamiLayers], audio: Path | None) -> SongAnnotations:
    levels = [_read_salami_levels(layers, audio) for layers in annotators]
    return SongAnnotations(levels, lettered=True)


def _read_salami_levels(layers: _SalamiLayers, audio: Path | None) -> Levels:
    if "uppercase" not in layers:
        path = next(iter(layers.values()))
        expected_name = f"parsed/{path.stem.partition('_')[0]}_uppercase.txt"
        raise MsafSkipError(f"{path}: its upper level, {expected_name}, is missing")
    levels = {}
    for level, layer in (("structural", "uppercase"), ("extended", "lowercase")):
        if layer in layers:
            sections = read_sections(layers[layer], audio=audio)
            levels[level] = replace(sections, letters=sections.labels)
    if "functions" in layers:
        functions = read_sections(layers["functions"], audio=audio)
        levels["structural"] = apply_function_labels(levels["structural"], functions)
    return levels


# Harmonix: each section's start and function, and a table of titles and durations


class _HarmonixMetadata(NamedTuple):
    title: str = ""
    artist: str = ""
    duration: float = 0.0


def _normalize_harmonix_id(name: str) -> str:
    """Return the four digits that start an id such as 0001_12step."""
    match = re.fullmatch(r"(?:harmonix[-_])?(\d{4})(?:_.*)?", normalize_name(name))
    return match[1] if match else normalize_name(name)


def _find_harmonix_sources(files: Sequence[Path]) -> Iterator[AnnotationSource]:
    paths = [path for path in files if re.fullmatch(r"\d{4}_.*\.txt", path.name, re.IGNORECASE)]
    paths = [path for path in paths if path.parent.name == "segments"] or paths
    directories = {path.parent for path in paths}
    tables = {directory: _read_harmonix_metadata(directory) for directory in directories}
    for path in paths:
        track_id = parse_section_file_id(path)
        metadata = tables[path.parent].get(track_id, _HarmonixMetadata())
        yield AnnotationSource(track_id, path, partial(_read_harmonix_song, path, metadata))


def _read_harmonix_metadata(segments_directory: Path) -> dict[str, _HarmonixMetadata]:
    from msaf_skip.tables.reader import open_table

    path = segments_directory.parent / "metadata.csv"
    if segments_directory.name != "segments" or not is_file(path):
        return {}
    table = open_table(path, ["file", "title", "artist", "duration"])
    texts = [
        f"coalesce({table.build_text_sql(name)}, '') AS {name}"
        for name in ("file", "title", "artist")
    ]
    columns = table.fetch(
        f"{', '.join(texts)}, coalesce({table.build_number_sql('duration')}, 0) AS seconds"
    )
    rows = zip(*(values.tolist() for values in columns.values()), strict=True)
    return {track_id: _HarmonixMetadata(*fields) for track_id, *fields in rows}


def _read_harmonix_song(
    path: Path, metadata: _HarmonixMetadata, audio: Path | None
) -> SongAnnotations:
    intervals = read_labeled_intervals(path)["structural"]
    if intervals and metadata.duration > intervals[-1].end:
        intervals.append(LabeledInterval(metadata.duration, metadata.duration, "end"))
    sections = build_segmentation(intervals, str(path), make_duration_getter(audio))
    return SongAnnotations(
        [{"structural": sections}],
        metadata.title,
        metadata.artist,
        read_beats=partial(_read_harmonix_beats, path),
    )


def _read_harmonix_beats(segments_file: Path) -> AnnotatedBeats | None:
    """Read the beats beside `segments/`, which may be outside the directory that is imported."""
    root = segments_file.parents[1]
    if is_file(path := root / "beats_and_downbeats" / segments_file.name):
        return read_beats(path)
    path = root / "jams" / f"{segments_file.stem}.jams"
    return read_section_file(path, None).read_beats() if is_file(path) else None


# RWC: AIST's CHORUS files


def _normalize_rwc_id(name: str) -> str:
    """Return one key for AIST's RM-C025_A and RWC 2.0's RWC_C025A."""
    match = re.fullmatch(r"(?:rm|rwc)[-_]([a-z]\d{3})_?([a-z]?)", normalize_name(name))
    return "".join(match.groups()) if match else normalize_name(name)


def _find_rwc_sources(files: Sequence[Path]) -> Iterator[AnnotationSource]:
    for path in files:
        if match := RWC_CHORUS_NAME.fullmatch(path.name):
            yield AnnotationSource(match[1], path, partial(read_section_file, path))


# McGill Billboard: `salami_chords` files of sections, phrases, bars and chords


@dataclass(frozen=True)
class Phrase:
    """One timed line. `bars` has each bar's chord symbols, in which "." repeats the previous."""

    start: float
    end: float
    letter: str
    function: str
    starts_section: bool
    bars: list[list[str]]


@dataclass(frozen=True)
class BillboardSong:
    header: dict[str, str]
    phrases: list[Phrase]

    @property
    def levels(self) -> Levels:
        first_phrases = [phrase for phrase in self.phrases if phrase.starts_section]
        return {
            level: Segmentation(
                np.array([0, *(phrase.start for phrase in phrases[1:]), self.phrases[-1].end]),
                [phrase.function for phrase in phrases],
                [phrase.letter for phrase in phrases],
            )
            for level, phrases in (("structural", first_phrases), ("extended", self.phrases))
        }

    @property
    def downbeats(self) -> Array:
        """The start of each bar, assuming that the bars of a phrase have equal durations."""
        return np.concatenate(
            [
                np.linspace(phrase.start, phrase.end, len(phrase.bars), endpoint=False)
                for phrase in self.phrases
            ]
        )


def read_billboard(path: Path) -> BillboardSong:
    lines = [line.strip() for line in read_lines(path)]
    header = dict(reversed(re.findall(r"^# *(\w+): *(.*)$", "\n".join(lines), re.MULTILINE)))
    phrases: list[Phrase] = []
    letter = function = "silence"
    for (start, content), (end, _) in pairwise(_parse_billboard_lines(lines, path)):
        if end == start:
            continue
        labels_text, *bars = content.split("|")
        labels = [label.strip() for label in labels_text.split(",") if label.strip()]
        starts_section = bool(
            labels and (_BILLBOARD_LETTER.fullmatch(labels[0]) or labels[0] == "silence")
        )
        if starts_section:
            letter = labels[0]
            function = labels[1] if len(labels) > 1 else letter
        repeats = re.match(r"\s*x(\d{1,3})", bars.pop()) if bars else None
        symbols = [bar.split() for bar in bars] * (int(repeats[1]) if repeats else 1)
        phrases.append(Phrase(start, end, letter, function, starts_section or not phrases, symbols))
    if not phrases:
        raise MsafSkipError(f"{path}: not a Billboard chord file: it has no timed phrases")
    return BillboardSong(header, phrases)


def _parse_billboard_lines(lines: list[str], path: Path) -> list[tuple[float, str]]:
    rows: list[tuple[float, str]] = []
    for number, line in enumerate(lines, 1):
        if not line or line.startswith("#"):
            continue
        if not (match := _BILLBOARD_LINE.fullmatch(line)):
            raise MsafSkipError(f"{path}: line {number}: expected a time, then a phrase")
        if rows and float(match[1]) < rows[-1][0]:
            raise MsafSkipError(f"{path}: line {number}: the time decreases to {match[1]}")
        rows.append((float(match[1]), match[2]))
    if rows and rows[-1][1].lower() != "end":
        raise MsafSkipError(f'{path}: the last line is not "end"; the file may be truncated')
    return rows


def _find_billboard_sources(files: Sequence[Path]) -> Iterator[AnnotationSource]:
    for path in files:
        name = path.parent.name if path.stem.lower() == "salami_chords" else path.stem
        is_song = name != path.stem or _normalize_numeric_id(name, "billboard").isdecimal()
        if path.suffix.lower() == ".txt" and is_song:
            yield AnnotationSource(name, path, partial(_read_billboard_song, path))


def _read_billboard_song(path: Path, _audio: Path | None) -> SongAnnotations:
    song = read_billboard(path)
    title, artist = (song.header.get(name, "") for name in ("title", "artist"))
    return SongAnnotations(
        [song.levels], title, artist, read_beats=lambda: AnnotatedBeats(None, song.downbeats)
    )


PARSERS = {
    "salami": CorpusParser(
        "SALAMI (Smith et al. 2011)",
        "<id>/parsed/textfile1_uppercase.txt files",
        _find_salami_sources,
        partial(_normalize_numeric_id, corpus="salami"),
    ),
    "harmonix": CorpusParser(
        "The Harmonix Set (Nieto et al. 2019)",
        "segments/<id>.txt files",
        _find_harmonix_sources,
        _normalize_harmonix_id,
    ),
    "rwc": CorpusParser(
        "RWC Music Database, AIST Annotation (Goto 2006)",
        "<id>.CHORUS.TXT files",
        _find_rwc_sources,
        _normalize_rwc_id,
    ),
    "billboard": CorpusParser(
        "McGill Billboard (Burgoyne, Wild and Fujinaga 2011)",
        "<id>/salami_chords.txt or <id>.txt files",
        _find_billboard_sources,
        partial(_normalize_numeric_id, corpus="billboard"),
    ),
    "lab": CorpusParser(
        "",
        ".lab, .csv, .tsv, .txt, .audacity or .json section files",
        _find_label_sources,
        normalize_name,
    ),
}
