"""The inputs of `find_losses`: songs from files or from memory, their sections, and titles."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from msaf_skip.annotations.intervals import LabeledInterval, build_segmentation
from msaf_skip.annotations.reader import read_sections
from msaf_skip.audio.decode import AUDIO_SUFFIXES
from msaf_skip.datasets.discovery import require_single_song
from msaf_skip.datasets.layout import Track
from msaf_skip.detectors.options import DetectorOptions
from msaf_skip.detectors.registry import DEFAULT_ALGORITHM, find_detector
from msaf_skip.detectors.run import build_provenance, detect
from msaf_skip.detectors.skipprofile_nn import require_enough_skips
from msaf_skip.detectors.song import Song
from msaf_skip.errors import MsafSkipError
from msaf_skip.report.inputs import find_tracks
from msaf_skip.segmentation import Segmentation
from msaf_skip.skips.catalogue import (
    UNKNOWN_GROUP,
    Catalogue,
    assign_file_stems,
    is_catalogue,
    open_catalogue,
    select_groups,
)
from msaf_skip.skips.histogram import SkipProfile
from msaf_skip.skips.profile import CatalogueEntry, is_profile_file, read_profile
from msaf_skip.tables.reader import open_frame, open_table
from msaf_skip.util.files import PathLike, is_directory, is_file, walk_files
from msaf_skip.util.parallel import raise_failures

type InMemoryProfiles = pd.DataFrame | Mapping[Any, SkipProfile] | SkipProfile
type Sections = PathLike | Segmentation | Mapping[str, PathLike | Segmentation] | pd.DataFrame
type Titles = PathLike | pd.DataFrame | pd.Series | Mapping[Any, str]

REFERENCE = "reference"
PROFILE_ALGORITHM = "skipprofile-nn"
NO_AUDIO = "no audio"

_UNNAMED_ID = "the song"  # The track id of a `SkipProfile` that is passed without one
_TITLE_HEADERS = [
    (id_name, title_name)
    for id_name in ("track_id", "id", "isrc", "track_uri")
    for title_name in ("title", "track_name", "name")
]
# Each check opens a file, and a glob may match thousands of profiles.
_MAX_LOG_CHECKS = 10


class SongSkipped(MsafSkipError):
    """A song lacks the data for an analysis, which is normal in a large catalogue."""

    def __init__(self, message: str, reason: str) -> None:
        super().__init__(message, reason)
        self.reason = reason

    def __str__(self) -> str:
        return str(self.args[0])


@dataclass(frozen=True, eq=False)
class LossSong:
    """A track's files, and the data in memory that replaces them.

    `id` is the log's track id, whereas `track.id` is a file stem.
    """

    id: str
    track: Track
    profile: SkipProfile | None = None
    group_profiles: Mapping[str, SkipProfile] | None = None
    sections: PathLike | Segmentation | None = None

    @property
    def name(self) -> str:
        """The song's name in error messages."""
        return str(self.track.audio or self.track.skip_profile or self.id)

    @property
    def profile_name(self) -> str:
        return str(self.track.skip_profile or self.id)

    def read_profile(self) -> SkipProfile:
        if self.profile is not None:
            return self.profile
        if self.track.skip_profile is not None:
            return read_profile(self.track.skip_profile)
        raise SongSkipped(
            f"{self.name}: no skip profile for the track id {self.id!r}; pass skip_profile= with "
            "its profile, or with a catalogue that has this id",
            "no skip profile",
        )

    def read_group_profiles(self, column: str) -> dict[str, SkipProfile]:
        """Return a profile for each known value of the group column `column`."""
        profiles = self.group_profiles or {}
        if isinstance(entry := self.track.skip_profile, CatalogueEntry):
            catalogue = open_catalogue(entry.catalogue)
            items = catalogue.profiles([catalogue.track_of(entry.stem)], [column])
            profiles = {value: profile for (_, value), profile in items}
        return {value: profile for value, profile in profiles.items() if value != UNKNOWN_GROUP}


@dataclass(frozen=True)
class ProfileSet:
    """Profiles in memory by track id, and by track id and group value, with the log's notes."""

    profiles: Mapping[str, SkipProfile]
    group_profiles: Mapping[str, Mapping[str, SkipProfile]] = field(default_factory=dict)
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class SectionFinder:
    """Gets a song's sections from `algorithm` or, for None, from the song's best source.

    With `needs_labels`, a reference is preferred to `skipprofile-nn`, which gives no labels.
    """

    algorithm: str | None
    options: DetectorOptions
    needs_labels: bool = False

    def __post_init__(self) -> None:
        if self.algorithm not in (None, REFERENCE):  # One error, not one for each song
            build_provenance(self.algorithm, self.options)

    def select_source(self, song: LossSong) -> str:
        if song.sections is not None:
            return REFERENCE
        prefers_reference = self.needs_labels and song.track.reference
        without_audio = REFERENCE if prefers_reference else PROFILE_ALGORITHM
        return self.algorithm or (DEFAULT_ALGORITHM if song.track.audio else without_audio)

    def find_sections(self, song: LossSong, profile: SkipProfile) -> Segmentation:
        source, track = self.select_source(song), song.track
        # The file is passed for a detector's error messages, and is not read again.
        inputs = Song(track.audio, None, song.profile or track.skip_profile, track.analysis)
        if not track.audio:
            inputs.profile = profile
        if source == REFERENCE:
            reference = track.reference if song.sections is None else song.sections
            if reference is None:
                raise SongSkipped(f"{song.name}: has no reference; pass sections=", "no sections")
            if isinstance(reference, Segmentation):
                return reference
            # A label file may omit its last section's end. JAMS never does.
            is_jams = Path(reference).suffix.lower() == ".jams"
            return read_sections(reference, audio=None if is_jams else inputs.duration)
        if not track.audio and "audio" in find_detector(source).needs:
            raise SongSkipped(f"{song.name}: {source} requires the song's audio", NO_AUDIO)
        if source == PROFILE_ALGORITHM:
            try:
                require_enough_skips(profile, song.name)
            except MsafSkipError as error:
                reason = "too few skips" if track.audio else "no audio and too few skips"
                raise SongSkipped(str(error), f"{reason} to find sections") from error
        return detect(inputs, source, self.options)


def is_in_memory(value: object) -> bool:
    """Return whether `value` is one of `InMemoryProfiles`, as opposed to paths."""
    return isinstance(value, pd.DataFrame | Mapping | SkipProfile)


def load_profiles(data: Any, column: str | None, n_jobs: int) -> ProfileSet:
    """Normalize `InMemoryProfiles`. A DataFrame is a log, and is counted by `column`."""
    from msaf_skip.logs.profiles import Profiles, make_profiles

    notes = []
    if isinstance(data, SkipProfile):
        data = {_UNNAMED_ID: data}
    if isinstance(data, pd.DataFrame):
        data = make_profiles(data, by=[column] if column else (), n_jobs=n_jobs)
        notes = data.tally.notes
    if not isinstance(data, Profiles):
        for key, value in data.items():
            if isinstance(key, tuple) or not isinstance(value, SkipProfile):
                raise MsafSkipError(
                    "expected the result of make_profiles, or a SkipProfile for each track id; "
                    f"got a {type(value).__name__} for {key!r}"
                )
        select_groups([column] if column else (), (), "the profiles")
        return ProfileSet({str(track_id): profile for track_id, profile in data.items()})
    group_profiles: dict[str, dict[str, SkipProfile]] = defaultdict(dict)
    for (track_id, value), profile in data.profiles(by=[column]) if column else ():
        group_profiles[track_id][value] = profile
    return ProfileSet({key[0]: profile for key, profile in data.profiles()}, group_profiles, notes)


def resolve_songs(
    paths: Sequence[PathLike] | None, skip_profile: PathLike | ProfileSet | None
) -> tuple[list[LossSong], list[MsafSkipError]]:
    """Return the songs of `paths` or, for None, of `skip_profile`, and each bad input's error."""
    if not isinstance(skip_profile, ProfileSet):
        tracks, failures = find_tracks(paths or [], skip_profile)
        return [LossSong(_get_log_id(track), track) for track in tracks], failures
    profiles = skip_profile.profiles

    def make_song(song_id: str, track: Track, track_id: str) -> LossSong:
        groups = skip_profile.group_profiles.get(track_id)
        return LossSong(song_id, replace(track, skip_profile=None), profiles.get(track_id), groups)

    if paths is None:
        return [make_song(key, Track(key, Path()), key) for key in profiles], []
    tracks, failures = find_tracks(paths)
    if len(tracks) == 1 and list(profiles) == [_UNNAMED_ID]:
        return [make_song(tracks[0].id, tracks[0], _UNNAMED_ID)], failures
    track_ids = _index_by_alias({track_id: track_id for track_id in profiles})
    songs = []
    for track in tracks:
        stem = track.audio.stem if track.audio else track.id
        track_id = track_ids.get(_normalize_id(stem), stem)
        # Two files with one stem keep their distinct `track.id`.
        songs.append(make_song(track_id if stem == track.id else track.id, track, track_id))
    return songs, failures


def resolve_other_mix(
    path: PathLike, skip_profile: PathLike | ProfileSet | None, sections: PathLike | None
) -> LossSong:
    """Return the other mix, whose profile may be in the same catalogue as the first mix's."""
    has_many = isinstance(skip_profile, ProfileSet) or (skip_profile and is_catalogue(skip_profile))
    is_shared = has_many and Path(path).suffix.lower() in AUDIO_SUFFIXES
    songs, failures = resolve_songs([path], skip_profile if is_shared else None)
    raise_failures(failures)
    if len(songs) != 1:
        raise MsafSkipError(f"against={path} must be one song, but has {len(songs)}")
    return replace(songs[0], sections=sections)


def assign_sections(songs: Sequence[LossSong], sections: Sections | None) -> list[LossSong]:
    """Give the songs their `sections`: a single song's, or those of many by track id."""
    if isinstance(sections, pd.DataFrame):
        sections = _parse_section_table(sections)
    if isinstance(sections, Mapping):
        by_id = _index_by_alias(sections)
        return [replace(song, sections=by_id.get(_normalize_id(song.id))) for song in songs]
    if sections is not None:
        require_single_song(
            "sections=" if isinstance(sections, Segmentation) else sections, len(songs)
        )
    return [replace(song, sections=sections) for song in songs]


def list_tracks_without_audio(
    paths: Sequence[PathLike], skip_profile: PathLike | ProfileSet | None, songs: Sequence[LossSong]
) -> list[str]:
    """Return the tracks of `skip_profile` that an input directory has no file for."""
    if skip_profile is None or not any(map(is_directory, paths)):
        return []
    track_ids: Iterable[str] = ()
    if isinstance(skip_profile, ProfileSet):
        track_ids = skip_profile.profiles
    elif is_catalogue(skip_profile):
        track_ids = open_catalogue(skip_profile).streams
    song_ids = {song.id for song in songs}
    return [track_id for track_id in track_ids if track_id not in song_ids]


def require_group_column(songs: Sequence[LossSong], column: str) -> None:
    """Raise, before any work, if a song's profile file was not counted by `column`."""
    catalogues: dict[Path, Catalogue] = {}
    for source in filter(None, (song.track.skip_profile for song in songs)):
        if not isinstance(source, CatalogueEntry):
            raise MsafSkipError(
                f"{source}: a single profile has no groups; count the logs into a .parquet "
                f"catalogue with by={column}"
            )
        if source.catalogue not in catalogues:
            catalogues[source.catalogue] = catalogue = open_catalogue(source.catalogue)
            select_groups([column], catalogue.by, catalogue.path)


def read_titles(titles: Titles, track_ids: Iterable[str]) -> dict[str, str]:
    """Return the title of each of `track_ids` that has one."""
    if isinstance(titles, Mapping | pd.Series):
        pairs = list(titles.items())
    else:
        required, *alternatives = _TITLE_HEADERS
        if isinstance(titles, pd.DataFrame):
            table = open_frame(titles, required, alternatives)
        else:
            table = open_table(titles, required, alternatives)
        header = next(filter(table.has_columns, _TITLE_HEADERS))
        select = ", ".join(
            f"coalesce({table.build_text_sql(name)}, '') AS {name}" for name in header
        )
        pairs = list(zip(*table.fetch(select).values(), strict=True))
    by_id = _index_by_alias(
        {key: str(title).strip() for key, title in pairs if pd.notna(title) and str(title).strip()}
    )
    return {key: by_id[_normalize_id(key)] for key in track_ids if _normalize_id(key) in by_id}


def reject_logs(entries: Iterable[object], *, search_directories: bool = False) -> None:
    """Raise if a path among `entries` is a raw log, and name the command that counts it."""
    candidates = _iterate_log_candidates(entries, search_directories)
    for entry, file in islice(candidates, _MAX_LOG_CHECKS):
        from msaf_skip.logs.inputs import is_log

        if not is_profile_file(file) and is_log(file):
            raise MsafSkipError(
                f"{file}: is a log of plays, not a skip profile; count it first with "
                f"`msaf-skip profiles {entry} -o all.parquet`, and pass all.parquet"
            )


def _iterate_log_candidates(
    entries: Iterable[object], search_directories: bool
) -> Iterator[tuple[PathLike, Path]]:
    for entry in entries:
        if not isinstance(entry, str | os.PathLike):
            continue
        for file in walk_files(entry) if search_directories else [Path(entry)]:
            if (
                isinstance(file, Path)
                and file.suffix.lower() not in AUDIO_SUFFIXES
                and is_file(file)
            ):
                yield entry, file


def _parse_section_table(frame: pd.DataFrame) -> Segmentation | dict[str, Segmentation]:
    """Parse the columns `start`, `end`, `label` and, for several songs, `track_id`."""
    if missing := [name for name in ("start", "end", "label") if name not in frame]:
        raise MsafSkipError(f"sections= lacks the columns {', '.join(missing)}")
    times = frame[["start", "end"]].apply(pd.to_numeric, errors="coerce")
    if times.isna().any(axis=None):
        raise MsafSkipError("sections= must have seconds in every cell of start and end")
    track_ids = frame["track_id"].astype(str) if "track_id" in frame else [""] * len(frame)
    intervals = defaultdict(list)
    labels = frame["label"].astype("string").fillna("")
    for track_id, (start, end), label in zip(track_ids, times.to_numpy(float), labels, strict=True):
        intervals[track_id].append(LabeledInterval(start, end, label))
    songs = {
        track_id: build_segmentation(rows, f"sections={track_id}", lambda: None)
        for track_id, rows in intervals.items()
    }
    return songs.get("", songs)


def _get_log_id(track: Track) -> str:
    """Return the id that a catalogue entry's stem escapes, or else `track.id`."""
    entry = track.skip_profile
    if isinstance(entry, CatalogueEntry) and entry.stem == track.id and entry.exists():
        return open_catalogue(entry.catalogue).track_of(entry.stem)
    return track.id


def _normalize_id(track_id: object) -> str:
    return unicodedata.normalize("NFC", str(track_id))


def _index_by_alias[Value](values: Mapping[Any, Value]) -> dict[str, Value]:
    """Key each value by its normalized track id, and also by that id's file stem."""
    by_id = {_normalize_id(track_id): value for track_id, value in values.items()}
    return {stem: by_id[track_id] for track_id, stem in assign_file_stems(by_id).items()} | by_id
