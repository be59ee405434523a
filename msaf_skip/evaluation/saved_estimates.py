"""Another program's saved estimates as a system: matching its files to tracks, and reading them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar

import numpy as np

from msaf_skip.annotations.beat_files import read_beats
from msaf_skip.annotations.intervals import SAME_TIME_SECONDS, UNANNOTATED
from msaf_skip.annotations.reader import SECTION_SUFFIXES, read_sections
from msaf_skip.datasets.layout import (
    BEAT_DIRECTORIES,
    SOURCE_SUFFIXES,
    Track,
    find_beat_file,
    list_beat_track_ids,
    parse_section_file_id,
)
from msaf_skip.errors import MsafSkipError
from msaf_skip.evaluation.estimates import TrackInputs
from msaf_skip.evaluation.systems import System
from msaf_skip.metrics import get_beat_times
from msaf_skip.segmentation import Segmentation
from msaf_skip.util.files import PathLike, is_directory, list_files
from msaf_skip.util.text import normalize_name

_BEAT_ENDINGS = (".beats", ".beats.txt")


@dataclass(frozen=True)
class SavedSystem(System):
    """Estimates in files. `section_files` and `beat_files` are by track id.

    `unmatched_files` are the relative paths that match no track, for messages.
    """

    section_files: Mapping[str, list[Path]] = field(default_factory=dict)
    beat_files: Mapping[str, list[Path]] = field(default_factory=dict)
    unmatched_files: Sequence[Path] = ()

    opens_audio: ClassVar[bool] = False

    @classmethod
    def from_directory(cls, name: str, directory: PathLike, tracks: Sequence[Track]) -> SavedSystem:
        """Find the files that are named after a track or its audio file, at any depth."""
        root = Path(directory).expanduser().absolute()  # Workers may have another working directory
        if not is_directory(root):
            raise MsafSkipError(f"estimates[{name!r}]: directory not found: {directory}")
        paths = list_files(root)
        beat_root = root.parent if root.name in BEAT_DIRECTORIES else root
        beat_stems = {
            path: stem
            for stem in sorted(list_beat_track_ids(beat_root, {track.id for track in tracks}))
            if (path := find_beat_file(beat_root, stem)) and path.is_relative_to(root)
        }
        section_stems = {}
        for path in paths:
            if path.name.endswith(_BEAT_ENDINGS):
                beat_stems.setdefault(path, path.name.rpartition(".beats")[0])
            elif (
                path.suffix.lower() in SECTION_SUFFIXES
                and path.relative_to(beat_root).parts[0] not in BEAT_DIRECTORIES
            ):
                section_stems[path] = parse_section_file_id(path)
        section_files = _match_files(section_stems, tracks)
        beat_files = _match_files(beat_stems, tracks)
        matched = set().union(*section_files.values(), *beat_files.values())
        return cls(
            name,
            section_files=section_files,
            beat_files=beat_files,
            unmatched_files=[path.relative_to(beat_root) for path in paths if path not in matched],
        )

    def estimate(self, inputs: TrackInputs) -> Segmentation:
        """Read a track's files. Of several that agree, the format that holds the most is used."""
        track_id, duration = inputs.track.id, inputs.reference_duration
        sections = None
        if track_id in self.section_files:
            sections = _read_section_files(self.section_files[track_id], duration)
        if track_id not in self.beat_files:
            assert sections
            return sections
        path, *duplicates = self.beat_files[track_id]
        if duplicates:
            raise MsafSkipError(f"{path}: {duplicates[0]} has the same track id; remove one")
        annotation = read_beats(path)
        times = get_beat_times(annotation)
        is_downbeat = np.isin(times, [] if annotation.downbeats is None else annotation.downbeats)
        return replace(
            sections or Segmentation(np.array([0, times.max(initial=duration)]), [UNANNOTATED]),
            beats=times,
            beat_positions=is_downbeat if annotation.positions is None else annotation.positions,
        )

    @property
    def may_track_beats(self) -> bool:
        return True

    def list_missing_inputs(self, track: Track) -> list[str]:
        requires_sections = self.section_files and track.reference
        if track.id in self.section_files or (
            track.id in self.beat_files and not requires_sections
        ):
            return []
        return [f"file in the estimates of {self.name}"]

    def explain_missing_inputs(self, tracks: Sequence[Track]) -> str:
        examples = sorted(self.unmatched_files, key=lambda path: not _is_estimate_file(path))
        return (
            f"no file matches a track; expected a name such as {tracks[0].id}.lab or "
            f"{tracks[0].id}.beats, found {examples[0].name if examples else 'none'}"
        )

    def list_warnings(self, tracks: Sequence[Track]) -> list[str]:
        examples = [path for path in self.unmatched_files if _is_beat_file(path)]
        if self.beat_files or not examples:
            return []
        return [
            f"No beat file of {self.name} matches a track: expected a name such as "
            f"{tracks[0].id}.beats, found {examples[0].name}."
        ]

    def restrict_to_track(self, track: Track) -> System:
        section_files, beat_files = (
            {track.id: files[track.id]} if track.id in files else {}
            for files in (self.section_files, self.beat_files)
        )
        return SavedSystem(self.name, section_files=section_files, beat_files=beat_files)


def _is_beat_file(relative_path: Path) -> bool:
    return relative_path.parts[0] in BEAT_DIRECTORIES or relative_path.name.endswith(_BEAT_ENDINGS)


def _is_estimate_file(relative_path: Path) -> bool:
    return relative_path.suffix.lower() in SECTION_SUFFIXES or _is_beat_file(relative_path)


def _match_files(stems: Mapping[Path, str], tracks: Iterable[Track]) -> dict[str, list[Path]]:
    """Return each track's files. An exact stem outranks one in another case or with `.mp3`."""
    paths_by_key = defaultdict(list)
    for path, stem in stems.items():
        has_audio_suffix = Path(stem).suffix.lower() in SOURCE_SUFFIXES["audio"]
        paths_by_key[normalize_name(Path(stem).stem if has_audio_suffix else stem)].append(path)
    return {
        track.id: [path for path in paths if stems[path] == track.id] or paths
        for track in tracks
        if (paths := paths_by_key.get(normalize_name(track.id)))
    }


def _read_section_files(paths: Sequence[Path], duration: float) -> Segmentation:
    first, *others = sorted(paths, key=lambda path: SECTION_SUFFIXES.index(path.suffix.lower()))
    sections = read_sections(first, audio=duration)
    for path in others:
        duplicate = read_sections(path, audio=duration)
        if sections.labels != duplicate.labels or not np.allclose(
            sections.times, duplicate.times, rtol=0, atol=SAME_TIME_SECONDS
        ):
            raise MsafSkipError(f"{first}: {path.name} has other sections; remove one of them")
    return sections
