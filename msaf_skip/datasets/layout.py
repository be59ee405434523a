"""The paths of a track's files, in a data set's directories or beside a single recording."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from msaf_skip.audio.decode import AUDIO_SUFFIXES
from msaf_skip.errors import MsafSkipError
from msaf_skip.skips.profile import (
    CatalogueEntry,
    ProfileSource,
    list_catalogue_entries,
    resolve_profile_source,
)
from msaf_skip.util.files import (
    PathLike,
    get_status,
    is_directory,
    is_file,
    is_parquet,
    list_directory,
)

CATALOGUE_NAME = "skip_profiles.parquet"

SOURCE_SUFFIXES = {
    "audio": AUDIO_SUFFIXES,
    "skip_profile": frozenset({".csv", ".tsv", ".parquet"}),
    "analysis": frozenset({".json"}),
}
"""The file types that a song can be given as, by the `Track` attribute that they set."""

BEAT_DIRECTORIES = ("beats", "downbeats")
WORD_SUFFIXES = (".csv", ".tsv", ".txt", ".lab")

# What follows the track id in a beat file's name. The first three are madmom's, RWC's and ASAP's.
_BEAT_ENDINGS = (".beats.txt", ".BEAT.TXT", "_annotations.txt", ".beats", *WORD_SUFFIXES)
_SECTION_TAG = re.compile(r"(?<=.)\.(segments|sections|CHORUS)$")


@dataclass(frozen=True)
class Track:
    """One song of a data set. A file that the data set lacks is None."""

    id: str
    root: Path
    audio: Path | None = None
    reference: Path | None = None
    skip_profile: ProfileSource | None = None
    analysis: Path | None = None

    @property
    def beats(self) -> Path | None:
        """The track's file in `beats/`, or else its file in `downbeats/`."""
        return find_beat_file(self.root, self.id)

    @property
    def words(self) -> Path | None:
        """The track's file of word timings, in `words/`."""
        return _find_track_file(self.root / "words", self.id, WORD_SUFFIXES)


def list_tracks(dataset: PathLike, profiles: PathLike | None = None) -> list[Track]:
    """Return every track that has a file in a data set, sorted by id.

    `profiles` is a catalogue or a directory that replaces the data set's own skip profiles. If
    `dataset` is a catalogue, its directory is the data set and its entries are the profiles.
    """
    root = Path(dataset)
    if is_parquet(root) and is_file(root):
        root, profiles = root.parent, profiles or root
    if not is_directory(root):
        raise MsafSkipError(f"{root}: no such data set directory")
    skip_profiles: dict[str, ProfileSource] = {**_index_by_stem(root / "skip_profiles", {".csv"})}
    if profiles is not None:
        skip_profiles = list_profiles(Path(profiles))
    elif is_file(root / CATALOGUE_NAME):
        skip_profiles = list_profiles(root / CATALOGUE_NAME) | skip_profiles
    audio = _index_by_stem(root / "audio", AUDIO_SUFFIXES)
    references = _index_by_stem(root / "references", {".jams"})
    analyses = _index_by_stem(root / "analyses", {".json"})
    track_ids = {*audio, *references, *skip_profiles, *analyses}
    track_ids |= list_beat_track_ids(root, track_ids)
    if not track_ids:
        raise MsafSkipError(
            f"{root}: no tracks in any of audio/, references/, beats/, skip_profiles/, analyses/"
        )
    return [
        Track(
            track_id,
            root,
            audio.get(track_id),
            references.get(track_id),
            skip_profiles.get(track_id),
            analyses.get(track_id),
        )
        for track_id in sorted(track_ids)
    ]


def find_beat_file(root: Path, track_id: str) -> Path | None:
    """Return a track's file in `root`/beats, or else in `root`/downbeats."""
    paths = (_find_track_file(root / name, track_id, _BEAT_ENDINGS) for name in BEAT_DIRECTORIES)
    return next(filter(None, paths), None)


def list_beat_track_ids(root: Path, known_ids: Collection[str] = ()) -> set[str]:
    """Return the ids for which `find_beat_file` finds a file under `root`.

    `a.beats.txt` is the file of `a.beats` if that is in `known_ids`, and otherwise of `a`.
    """
    track_ids = set()
    for directory_name in BEAT_DIRECTORIES:
        for path in _list_optional_directory(root / directory_name):
            if track_id := parse_beat_file_id(path):
                track_ids.add(path.stem if path.stem in known_ids else track_id)
    return track_ids


def parse_beat_file_id(path: Path) -> str | None:
    """Return the track id of a beat file, or None if `path` is not named like one."""
    endings = (ending for ending in _BEAT_ENDINGS if path.name.endswith(ending))
    return next((path.name.removesuffix(ending) for ending in endings), None)


def parse_section_file_id(path: Path) -> str:
    """Return the track id of a section file: `a` for `a.lab` and for `a.segments.txt`."""
    return _SECTION_TAG.sub("", path.stem)


def build_track(source: Path, root: Path | None = None) -> Track:
    """Return the track of one file, with the other files of that song that exist.

    A recording's other files are in its data set, or else beside it. The data set is `root`, which
    defaults to the parent of the recording's directory if that is named ``audio``.
    """
    stem = source.stem
    if classify_source(source) == "skip_profile":
        return Track(stem, source.parent, skip_profile=resolve_profile_source(source))
    if classify_source(source) == "analysis":
        return Track(stem, source.parent, analysis=source)
    dataset = root or _get_dataset_root(source)
    references = [dataset / "references" / f"{stem}.jams"] if dataset else []
    return Track(
        stem,
        dataset or source.parent,
        source,
        find_first_existing(references),
        find_first_existing(list_skip_profile_candidates(source)),
        find_first_existing(list_analysis_candidates(source)),
    )


def find_first_existing[Source: ProfileSource](candidates: Sequence[Source]) -> Source | None:
    """Return the first candidate that exists. Raise for one in an unreadable directory."""
    for candidate in candidates:
        if get_status(candidate) if isinstance(candidate, Path) else candidate.exists():
            return candidate
    return None


def classify_source(source: Path) -> str:
    """Return the key of `SOURCE_SUFFIXES` for a file. Any unknown suffix is tried as audio."""
    suffix = source.suffix.lower()
    return next((kind for kind, suffixes in SOURCE_SUFFIXES.items() if suffix in suffixes), "audio")


def list_profiles(source: Path) -> dict[str, ProfileSource]:
    """Return the profiles of a directory or a catalogue, by stem."""
    if is_directory(source):
        return {**_index_by_stem(source, {".csv"})}
    return list_catalogue_entries(source)


def parse_song_id(track_id: str) -> str:
    """Return the song that a track is a take of: tracks may be named ``<song id>@<take>``."""
    return track_id.rpartition("@")[0] or track_id


def list_skip_profile_candidates(audio: Path) -> list[ProfileSource]:
    """Return the possible sources of a recording's skip profile, in order of preference."""
    paths = _list_sidecar_paths(audio, ".skips.csv", "skip_profiles")
    if (dataset := _get_dataset_root(audio)) and is_file(dataset / CATALOGUE_NAME):
        return [*paths, CatalogueEntry(dataset / CATALOGUE_NAME, audio.stem)]
    return [*paths]


def list_analysis_candidates(audio: Path) -> list[Path]:
    """Return the possible paths of a recording's Echo Nest analysis, in order of preference."""
    return _list_sidecar_paths(audio, ".analysis.json", "analyses")


def _list_sidecar_paths(audio: Path, ending: str, directory_name: str) -> list[Path]:
    sidecar = audio.with_name(audio.stem + ending)
    if dataset := _get_dataset_root(audio):
        return [dataset / directory_name / (audio.stem + sidecar.suffix), sidecar]
    return [sidecar]


def _get_dataset_root(audio: Path) -> Path | None:
    directory = audio.absolute().parent
    return directory.parent if directory.name == "audio" else None


def _list_optional_directory(directory: Path) -> list[Path]:
    return list_directory(directory) if is_directory(directory) else []


def _index_by_stem(directory: Path, suffixes: Collection[str]) -> dict[str, Path]:
    index: dict[str, Path] = {}
    for path in _list_optional_directory(directory):
        if path.suffix.lower() in suffixes and index.setdefault(path.stem, path) != path:
            raise _make_duplicate_id_error(index[path.stem], path)
    return index


def _find_track_file(directory: Path, track_id: str, endings: Iterable[str]) -> Path | None:
    if not is_directory(directory):
        return None
    paths = [path for ending in endings if get_status(path := directory / f"{track_id}{ending}")]
    if len(paths) > 1:
        raise _make_duplicate_id_error(paths[0], paths[1])
    return paths[0] if paths else None


def _make_duplicate_id_error(path: Path, duplicate: Path) -> MsafSkipError:
    return MsafSkipError(f"{path}: {duplicate.name} has the same track id; rename one")
