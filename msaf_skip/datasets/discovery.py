"""Resolution of the files, directories and globs that a user passes into tracks."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from msaf_skip.datasets.layout import (
    CATALOGUE_NAME,
    SOURCE_SUFFIXES,
    Track,
    build_track,
    classify_source,
    list_profiles,
    list_tracks,
)
from msaf_skip.datasets.names import assign_output_stems
from msaf_skip.errors import MsafSkipError
from msaf_skip.skips.catalogue import is_catalogue
from msaf_skip.skips.profile import CatalogueEntry, resolve_profile_source
from msaf_skip.util.files import PathLike, to_path_list, translate_os_errors, walk_files


class InputError(MsafSkipError):
    """The failure of one input of a batch, which does not stop the others."""

    def __init__(self, message: str, path: Path) -> None:
        super().__init__(message, path)
        self.path = path

    def __str__(self) -> str:
        return str(self.args[0])


def resolve_tracks(
    inputs: PathLike | Iterable[PathLike],
    *,
    fallback_kinds: Sequence[str] = (),
    skip_profile: PathLike | None = None,
    analysis: PathLike | None = None,
    reference: PathLike | None = None,
    accept_dataset: bool = False,
    find_sidecars: bool = True,
    find_outputs: Callable[[list[Path]], Iterable[Path]] | None = None,
) -> tuple[list[Track], list[MsafSkipError]]:
    """Return a track for each song in `inputs`, and an error for each input that has none.

    Parameters
    ----------
    inputs : path or iterable of path
        Files, directories, globs and catalogues.
    fallback_kinds : sequence of str
        Keys of `SOURCE_SUFFIXES`: the files to take from a directory that has no audio.
    skip_profile, analysis, reference : path, optional
        The files of a single song. `skip_profile` may also be a catalogue, for any number of songs.
    accept_dataset : bool
        Read a data set's directory with `list_tracks`. It must then be the only input.
    find_sidecars : bool
        Also fill in each recording's other files, from beside it or from its data set.
    find_outputs : callable, optional
        Given all source files, returns those that an earlier run wrote. They are excluded.

    Returns
    -------
    tracks : list of Track
        Their ids are distinct, and valid as file stems.
    failures : list of MsafSkipError
        Each is an `InputError`.
    """
    entries = to_path_list(inputs)
    failures: list[MsafSkipError] = []
    if accept_dataset and (datasets := list(filter(is_dataset, entries))):
        if len(entries) > 1:
            raise MsafSkipError(f"{datasets[0]}: a data set must be the only input")
        tracks = list_tracks(datasets[0])
    else:
        sources, failures = find_sources(entries, fallback_kinds)
        outputs = set(find_outputs(sources)) if find_outputs else set()
        sources = [source for source in sources if source not in outputs]
        make_track = build_track if find_sidecars else _make_bare_track
        tracks = [
            replace(make_track(source), id=stem)
            for source, stem in zip(sources, assign_output_stems(sources), strict=True)
        ]
    if skip_profile is not None and is_catalogue(skip_profile):
        tracks = _assign_catalogue_entries(tracks, Path(skip_profile), find_sidecars)
        skip_profile = None
    files = {"skip_profile": skip_profile, "analysis": analysis, "reference": reference}
    for name, path in files.items():
        if path is not None:
            require_single_song(path, len(tracks))
            file: Any = resolve_profile_source(path) if name == "skip_profile" else Path(path)
            tracks = [replace(track, **{name: file}) for track in tracks]
    return tracks, failures


def require_single_song(path: PathLike, song_count: int) -> None:
    """Raise if `path`, which describes one song, was given for several."""
    if song_count > 1:
        raise MsafSkipError(f"{path}: belongs to one song, but there are {song_count} inputs")


def is_dataset(entry: PathLike) -> bool:
    """Return whether `entry` is a directory with references or skip profiles in our layout."""
    names = ("references", "skip_profiles", CATALOGUE_NAME)
    return any(os.path.lexists(Path(entry, name)) for name in names)


def _make_bare_track(source: Path) -> Track:
    """Return a track that has `source` and no other file."""
    if classify_source(source) == "audio":
        return Track(source.stem, source.parent, source)
    return build_track(source)


def _assign_catalogue_entries(
    tracks: Sequence[Track], catalogue: Path, is_optional: bool
) -> list[Track]:
    """Give each track its entry. A missing one is None if `is_optional`, or fails when read."""
    known_stems = list_profiles(catalogue) if is_optional else None
    assigned = []
    for track in tracks:
        stem = track.audio.stem if track.audio else track.id
        is_missing = known_stems is not None and stem not in known_stems
        entry = None if is_missing else CatalogueEntry(catalogue, stem)
        assigned.append(replace(track, skip_profile=entry))
    return assigned


def find_sources(
    inputs: Sequence[PathLike], fallback_kinds: Sequence[str] = ()
) -> tuple[list[Path], list[MsafSkipError]]:
    """Return each song's file once, and an error for each empty input or unreadable directory.

    A directory gives its audio files at any depth or, if it has none, its files of
    `fallback_kinds`. A catalogue gives its profiles.
    """
    sources: dict[Path, Path] = {}
    failures: list[MsafSkipError] = []
    for entry in inputs:
        files, errors = _expand_input(entry, fallback_kinds)
        failures += [InputError(str(error), Path(entry)) for error in errors]
        for file in chain.from_iterable(map(_expand_catalogue, files)):
            sources.setdefault(Path(os.path.realpath(file.parent), file.name), file)
    return list(sources.values()), failures


def _expand_input(
    entry: PathLike, fallback_kinds: Sequence[str]
) -> tuple[list[Path], list[MsafSkipError]]:
    if Path(entry).is_dir():
        kinds, problem = fallback_kinds, "the directory has no audio files"
    elif os.path.lexists(entry) or isinstance(resolve_profile_source(entry), CatalogueEntry):
        return [Path(entry)], []
    else:  # A glob, or a path in an unreadable directory, which `walk_files` reports
        kinds = [*fallback_kinds, *SOURCE_SUFFIXES]
        problem = "matches no audio file" if "*" in str(entry) else "no such file"
    files, errors = [], []
    for result in walk_files(entry):
        if isinstance(result, MsafSkipError):
            errors.append(result)
        elif error := _detect_inaccessible_directory(result):
            errors.append(error)
        else:
            files.append(result)
    files = _select_first_kind(files, ["audio", *kinds])
    return files, errors if files or errors else [MsafSkipError(f"{entry}: {problem}")]


def _detect_inaccessible_directory(path: Path) -> MsafSkipError | None:
    """Return an error for what may be a directory of songs, such as a link to an unmounted disk."""
    if not path.suffix[1:].isalnum():
        try:
            with translate_os_errors(path, "read"):
                path.stat()
        except MsafSkipError as error:
            return error
    return None


def _select_first_kind(files: Sequence[Path], kinds: Iterable[str]) -> list[Path]:
    """Return the files of the first of `kinds` that has any."""
    for kind in kinds:
        if matches := [file for file in files if file.suffix.lower() in SOURCE_SUFFIXES[kind]]:
            return matches
    return []


def _expand_catalogue(file: Path) -> Iterable[Path]:
    """Return a catalogue's entries as the paths that a user writes, or else `file` itself."""
    with suppress(MsafSkipError, OSError):  # A corrupt file fails later, as one song
        if is_catalogue(file) and (entries := list_profiles(file)):
            return [Path(str(entry)) for entry in entries.values()]
    return [file]
