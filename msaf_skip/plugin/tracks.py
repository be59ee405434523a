"""The files of an MSAF call: resolving its inputs to tracks, and guarding its outputs."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from msaf_skip.audio.decode import AUDIO_SUFFIXES
from msaf_skip.datasets.layout import Track, build_track, list_tracks
from msaf_skip.errors import MsafSkipError
from msaf_skip.plugin.host import load_msaf
from msaf_skip.util.files import PathLike, get_status, is_directory, list_directory
from msaf_skip.util.overwrite_guard import OverwriteGuard
from msaf_skip.util.parallel import iterate_batch, raise_failures

logger = logging.getLogger("msaf_skip")

# The default of `msaf.config.dataset.audio_exts`, before 1.0 and since.
_DEFAULT_SUFFIXES = ([".wav", ".mp3", ".aif"], [".wav", ".mp3", ".aif", ".flac"])


def qualify_audio_path(audio_file: PathLike) -> Path:
    """Return a path whose second parent is the data set, as MSAF assumes."""
    audio = Path(audio_file)
    is_in_dataset = audio.absolute().parent.name == load_msaf().config.dataset.audio_dir
    return audio.absolute() if is_in_dataset else audio


def resolve_audio_file(audio_file: PathLike) -> Track:
    """Return the track of an audio file, with those of its other files that exist."""
    audio = Path(audio_file).absolute()
    root = qualify_audio_path(audio_file).parent.parent.absolute()
    reference = root / load_msaf().config.dataset.references_dir / f"{audio.stem}.jams"
    return replace(build_track(audio, root), reference=reference if get_status(reference) else None)


def resolve_file_struct(file_struct: Any) -> Track:
    """Return the track of a `FileStruct`, whose `ref_file` the caller may have changed."""
    reference = Path(file_struct.ref_file)
    track = resolve_audio_file(file_struct.audio_file)
    return replace(track, reference=reference) if get_status(reference) else track


def get_reference_path(track: Track) -> Path:
    """Return a track's reference or, for an error message, its expected path."""
    return track.reference or track.root / "references" / f"{track.id}.jams"


def list_dataset_tracks(dataset: PathLike) -> list[Track]:
    """Return a data set's tracks sorted by file name, as MSAF does."""
    tracks = list_tracks(Path(dataset).absolute())
    return sorted(tracks, key=lambda track: track.audio.name if track.audio else f"{track.id}.")


def get_dataset_files(in_path: PathLike, **arguments: Any) -> list[Any]:
    """Replace MSAF's function, so that its ids cover the same songs as ours.

    MSAF's matches a few lower-case suffixes, and treats brackets in `in_path` as a glob pattern.
    """
    msaf = load_msaf()
    layout = msaf.config.dataset
    file_structs = msaf.io.get_dataset_files.upstream(str(in_path), **arguments)
    audio_directory = Path(in_path, layout.audio_dir)
    # Any other list of suffixes is the user's choice.
    if list(layout.audio_exts) in _DEFAULT_SUFFIXES and is_directory(audio_directory):
        stems = {Path(file_struct.audio_file).stem for file_struct in file_structs}
        for file in list_directory(audio_directory):
            if file.suffix.lower() in AUDIO_SUFFIXES and file.stem not in stems:
                file_structs.append(msaf.io.FileStruct(str(file), **arguments))
                stems.add(file.stem)
    return sorted(file_structs, key=lambda file_struct: Path(file_struct.audio_file).name)


def create_output_guard(parameter: str, path: PathLike, overwrite: bool = False) -> OverwriteGuard:
    """Return a guard that lets `path` replace only an unedited output of the same `parameter`.

    MSAF's functions have no `overwrite` parameter, so the earlier output may be of another song.
    """
    guard = OverwriteGuard([parameter.encode()], overwrite=overwrite)
    status = get_status(path)
    if status and status.st_size and not overwrite and not guard.is_own_output(path):
        raise MsafSkipError(
            f"{parameter}={path} exists and is not an unedited output of msaf_skip; "
            "delete it or choose another path"
        )
    return guard


def iterate_tracks[Result](
    function: Callable[[Track], Result], tracks: Sequence[Track], title: str, n_jobs: int
) -> Iterator[tuple[Track, Result | None]]:
    """Yield each track with its result, or with None after a warning. Raise if all fail."""
    failures = []
    outcomes = iterate_batch(function, tracks, title=title, n_jobs=n_jobs)
    for track, outcome in zip(tracks, outcomes, strict=True):
        if not isinstance(outcome, MsafSkipError):
            yield track, outcome
            continue
        failures.append(outcome)
        if len(tracks) > 1:
            logger.warning("skipped: %s", outcome)
        yield track, None
    if len(failures) == len(tracks):
        raise_failures(failures)
