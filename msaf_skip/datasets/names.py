"""Distinct names for the outputs of a batch, derived from the names of its inputs."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path, PurePath

from msaf_skip.datasets.layout import Track
from msaf_skip.util.files import PathLike
from msaf_skip.util.overwrite_guard import OverwriteGuard
from msaf_skip.util.text import normalize_name

type StemParser = Callable[[Path], Iterable[str]]
"""Returns the output stems that a file may have been named after."""


def get_song_stem(source: Path) -> str:
    """Return the song's name: ``song`` for both ``song.mp3`` and ``song.skips.csv``."""
    return source.stem.removesuffix(".skips").removesuffix(".analysis")


def assign_output_stems(
    sources: Sequence[Path], fixed_stems: Mapping[Path, str] | None = None
) -> list[str]:
    """Return a distinct file stem for each source, or its entry in `fixed_stems`.

    Duplicates get their directories as a prefix (``live_01``), then their suffix (``a.wav``), and
    then a number.
    """
    fixed_stems = fixed_stems or {}
    stems = list(map(get_song_stem, sources))
    for group in _group_duplicates(stems):
        directories = [sources[index].parent.resolve() for index in group]
        for index, names in zip(group, find_distinguishing_directories(directories), strict=True):
            stems[index] = "_".join([*names, stems[index]])
    stems = [fixed_stems.get(source, stem) for source, stem in zip(sources, stems, strict=True)]

    def list_renamable_groups() -> list[list[int]]:
        groups = _group_duplicates(stems)
        return [[index for index in group if sources[index] not in fixed_stems] for group in groups]

    for group in list_renamable_groups():
        for index in group:
            stems[index] += sources[index].suffix
    while any(groups := list_renamable_groups()):
        for group in groups:
            for number, index in enumerate(group, start=1):
                stems[index] += f"_{number}"
    return stems


def find_recorded_stems(
    sources: Sequence[Path], directory: Path, parse_stems: StemParser
) -> dict[Path, str]:
    """Return the stem of each source that already has an output in `directory`.

    A song's first-run stem depends on the other songs of its batch. Passing this result to
    `assign_output_stems` keeps the stem when songs are added to the library or removed from it.
    """
    files: list[Path] = []
    with suppress(OSError), os.scandir(directory) as entries:  # Writing reports a bad directory
        files = sorted(directory / entry.name for entry in entries if entry.is_file())
    index = _index_by_stem(files, parse_stems)
    stems: dict[Path, str] = {}
    used_names = set()
    # A match by path has priority. A match by content, for a moved song, has to read the song.
    for is_match in (OverwriteGuard.is_recorded_for_input_paths, OverwriteGuard.is_own_output):
        for source in (source for source in sources if source not in stems):
            guard = OverwriteGuard([source])
            for stem, file in _list_possible_outputs(source, index):
                if normalize_name(stem) not in used_names and is_match(guard, file):
                    stems[source] = stem
                    used_names.add(normalize_name(stem))
                    break
    return stems


def find_outputs_among(sources: Sequence[Path], parse_stems: StemParser) -> Iterator[Path]:
    """Yield the sources that are our unedited outputs for other sources, and so are no songs."""
    index = _index_by_stem(sources, parse_stems)
    for source in sources:
        guard = OverwriteGuard([source])
        for _, file in _list_possible_outputs(source, index):
            if guard.is_own_output(file):
                yield file


def assign_source_names(sources: Sequence[Path], inputs: Sequence[PathLike]) -> list[str]:
    """Return the name by which each source's result identifies it, such as ``album/01.flac``.

    It is the path below the input directory or glob. Other directories are named only to
    distinguish duplicates, since a result may be shared.
    """
    roots = {
        Path(*takewhile(lambda part: not re.search(r"[*?[]", part), Path(entry).parts))
        if not os.path.lexists(entry)
        else Path(entry)
        for entry in inputs
    }
    names = []
    for source in sources:
        root = next((parent for parent in source.parents if parent in roots), source.parent)
        names.append(source.relative_to(root).as_posix())
    for group in _group_duplicates(names):
        directories = [sources[index].parent.resolve() for index in group]
        for index, parts in zip(group, find_distinguishing_directories(directories), strict=True):
            names[index] = "/".join([*parts, sources[index].name])
    return names


def assign_saved_names(tracks: Sequence[Track]) -> dict[str, str]:
    """Return, by track id, the stem under which the report saves a corrected annotation.

    It is the audio's stem. Duplicates get their directories as a prefix, by which `import` matches
    them to their audio. No other directory is named, since a report may be shared.
    """
    # `abspath` does not resolve a symbolic link, so the link's name is kept.
    paths = {track.id: Path(os.path.abspath(track.audio)) for track in tracks if track.audio}  # noqa: PTH100
    ids, names = list(paths), {track_id: path.stem for track_id, path in paths.items()}
    for group in _group_duplicates(list(names.values())):
        group_ids = [ids[index] for index in group]
        directories = [paths[track_id].parent for track_id in group_ids]
        prefixes = find_distinguishing_directories(directories)
        if not all(prefixes):  # Without any directory, a name would match all of the duplicates
            common_name = directories[prefixes.index([])].name
            prefixes = [[common_name, *prefix] for prefix in prefixes]
        prefixed_names = [
            "/".join([*prefix, names[track_id]])
            for track_id, prefix in zip(group_ids, prefixes, strict=True)
        ]
        for track_id, name in zip(group_ids, prefixed_names, strict=True):
            # Two formats of a song in one directory would be saved as one file.
            names[track_id] = name if prefixed_names.count(name) == 1 else track_id
    return names


def find_distinguishing_directories(directories: Sequence[PurePath]) -> list[list[str]]:
    """Return the components of each absolute path after their common prefix, including a drive."""
    paths = list(map(_list_components, directories))
    common_levels = takewhile(lambda level: len(set(level)) == 1, zip(*paths, strict=False))
    common_count = len(list(common_levels))
    return [components[common_count:] for components in paths]


def _list_components(directory: PurePath) -> list[str]:
    return [re.sub(r"\W", "", directory.anchor), *directory.parts[1:]]


def _group_duplicates(names: Sequence[str]) -> list[list[int]]:
    """Return the indices of each group of names that a file system may treat as equal."""
    groups = defaultdict(list)
    for index, name in enumerate(names):
        groups[normalize_name(name)].append(index)
    return [group for group in groups.values() if len(group) > 1]


def _index_by_stem(
    files: Iterable[Path], parse_stems: StemParser
) -> dict[str, list[tuple[str, Path]]]:
    """Map each stem, without the number that a duplicate may have, to its (stem, file) pairs."""
    index = defaultdict(list)
    for file in files:
        for stem in parse_stems(file):
            index[normalize_name(re.sub(r"(\.\w+?)(_\d+)+$", r"\1", stem))].append((stem, file))
    return index


def _list_possible_outputs(
    source: Path, index: Mapping[str, list[tuple[str, Path]]]
) -> Iterator[tuple[str, Path]]:
    """Yield the entries of `index` for each stem that `source` can get, the longest first."""
    components = (
        [*_list_components(source.parent.resolve()), get_song_stem(source)] if index else []
    )
    for start in range(len(components)):
        stem = "_".join(components[start:])
        for key in (stem + source.suffix, stem):
            yield from (entry for entry in index.get(normalize_name(key), ()) if entry[1] != source)
