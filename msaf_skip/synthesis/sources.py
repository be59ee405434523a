"""The songs that a training corpus is made from, and the split of each."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from msaf_skip.audio.decode import AUDIO_SUFFIXES
from msaf_skip.datasets.layout import Track, list_tracks
from msaf_skip.errors import MsafSkipError, format_truncated_list
from msaf_skip.synthesis.score import Form
from msaf_skip.tables.reader import open_table
from msaf_skip.util.files import list_files

SPLITS = ("train", "valid", "test")
_ANNOTATED_PERCENT = 55  # About as many songs as SALAMI has. The CNN overfits fewer.
# One source of each kind is generated for this many composed songs.
_COMPOSED_SONGS_PER_SOURCE = {
    "stanzas": 5,
    "unmetred": 15,
    "speech": 8,
    "acapella": 15,
    "drums": 8,
    "clicks": 12,
}
_UNSTRUCTURED_KINDS = ("recording", "unmetred", "speech", "acapella", "drums", "clicks")


@dataclass(frozen=True)
class Source:
    """One song of the corpus.

    `kind` is "midi", "chart" or "recording" for the file at `path`, "song" for the real `track`,
    or a generated kind: "composed" or a key of `_COMPOSED_SONGS_PER_SOURCE`.
    """

    id: str
    kind: str
    split: str
    path: Path | None = None
    form: Form | None = None
    track: Track | None = None

    @property
    def role(self) -> str:
        """The data set that holds this song's whole takes, so that no song is in two."""
        if self.kind in _UNSTRUCTURED_KINDS:
            return "unstructured" if self.split == "train" else "unstructured-valid"
        if self.split != "train":
            return self.split
        if self.kind == "song":
            return "songs"
        is_annotated = _hash_to_percentile("role", self.id) < _ANNOTATED_PERCENT
        return "annotated" if is_annotated else "listened"


def list_midi_sources(directory: Path, held_out: Sequence[str] = ()) -> list[Source]:
    """Return every MIDI file under `directory` that has a .lab file beside it.

    A song whose id matches one of the patterns `held_out` is never for training.
    """
    files = [
        path
        for path in list_files(directory)
        if path.suffix.lower() in (".mid", ".midi") and path.with_suffix(".lab").exists()
    ]
    if not files:
        raise MsafSkipError(f"{directory}: no MIDI file with a .lab file beside it")
    splits = read_splits(directory)
    sources = []
    for path in files:
        name = _derive_id(path, directory)
        split = splits.get((path.parent.name, path.stem)) or splits.get(("", path.stem))
        if split != "test" and any(fnmatch(name, pattern) for pattern in held_out):
            split = "valid"
        sources.append(Source(name, "midi", split or _assign_split(name), path))
    return sources


def list_chart_sources(directory: Path) -> list[Source]:
    """Return Billboard's songs, other than its test split, which is never trained on."""
    files = sorted((directory / "salami_chords").glob("*.txt"))
    if not files:
        raise MsafSkipError(f"{directory}: no salami_chords/<id>.txt files")
    splits = read_splits(directory)
    sources = [
        Source(
            f"billboard-{path.stem}",
            "chart",
            splits.get(("", path.stem)) or _assign_split(path.stem),
            path,
        )
        for path in files
    ]
    return [source for source in sources if source.split != "test"]


def list_recording_sources(directory: Path) -> list[Source]:
    """Return the real instrumental tracks under a directory."""
    files = [path for path in list_files(directory) if path.suffix.lower() in AUDIO_SUFFIXES]
    if not files:
        raise MsafSkipError(f"{directory}: no audio files")
    return [
        Source(f"recording-{_derive_id(path, directory)}", "recording", "train", path)
        for path in files
    ]


def list_song_sources(dataset: Path) -> list[Source]:
    """Return the real songs of a data set. Each needs audio and word timings."""
    tracks = list_tracks(dataset)
    if incomplete := [track.id for track in tracks if not (track.audio and track.words)]:
        raise MsafSkipError(
            f"{dataset}: no audio or no words/<id>.csv for {format_truncated_list(incomplete)}"
        )
    return [Source(track.id, "song", "train", track=track) for track in tracks]


def list_composed_sources(count: int, forms: Sequence[Form] = ()) -> list[Source]:
    """Return `count` songs to compose, three in four in `forms`, and the other generated kinds."""
    unused = list(forms)
    songs = [
        Source(
            f"composed-{number:04}",
            "composed",
            "train" if number % 25 else "valid",
            form=unused.pop() if unused and number % 4 else None,
        )
        for number in range(1, count + 1)
    ]
    return songs + [
        Source(f"{kind}-{number:04}", kind, "train" if number % 10 else "valid")
        for kind, ratio in _COMPOSED_SONGS_PER_SOURCE.items()
        for number in range(1, count // ratio + 1)
    ]


def read_splits(directory: Path) -> dict[tuple[str, str], str]:
    """Return the split of each (source subdirectory, id) in the optional splits.csv."""
    path = directory / "splits.csv"
    if not path.exists():
        return {}
    table = open_table(path, ("id", "split"))
    source = table.build_text_sql("source") if "source" in table else "NULL"
    rows = table.fetch(
        f"coalesce({source}, '') AS source, {table.build_text_sql('id')} AS id, "
        f"coalesce(lower({table.build_text_sql('split')}), '') AS split",
        f"WHERE {table.build_text_sql('id')} IS NOT NULL",
    )
    splits = dict(zip(zip(rows["source"], rows["id"], strict=True), rows["split"], strict=True))
    if unknown := set(splits.values()) - set(SPLITS):
        raise MsafSkipError(f"{path}: the split {min(unknown)!r} is none of {', '.join(SPLITS)}")
    return splits


def _derive_id(path: Path, directory: Path) -> str:
    return "-".join(path.relative_to(directory).with_suffix("").parts)


def _assign_split(name: str) -> str:
    return "valid" if _hash_to_percentile("split", name) < 10 else "train"


def _hash_to_percentile(purpose: str, name: str) -> int:
    return zlib.crc32(f"{purpose} {name}".encode()) % 100
