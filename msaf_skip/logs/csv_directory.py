"""Export a catalogue as a directory with one CSV file for each profile."""

from collections.abc import Collection, Sequence
from pathlib import Path

from msaf_skip.errors import MsafSkipError
from msaf_skip.logs.inputs import is_log
from msaf_skip.skips.catalogue import Catalogue, ProfileKey, assign_file_stems
from msaf_skip.skips.profile import format_profile, is_profile_file, read_profile
from msaf_skip.util.files import is_file
from msaf_skip.util.overwrite_guard import OverwriteGuard
from msaf_skip.util.parallel import show_progress

# The guard records every input beside every profile, so more logs are recorded as one.
_MAX_RECORDED_LOGS = 50


def write_profile_directory(
    catalogue: Catalogue, directory: Path, inputs: Sequence[Path], overwrite: bool
) -> list[Path]:
    """Write ``directory/[<group value>/...]<track_id>.csv``, or nothing if counts would be lost.

    Return the files of an earlier run that were deleted for being under the minimum.
    """
    paths = _assign_paths(catalogue.list_keys(), directory)
    # Logs are identified by content, not by path: another day's log may have had the same path.
    logs = sorted(content_hash.encode() for content_hash in catalogue.header.sources)
    logs = logs if len(logs) <= _MAX_RECORDED_LOGS else [b"".join(logs)]
    guard = OverwriteGuard(logs, overwrite=overwrite, also_read=inputs)
    suppressed_files = _find_suppressed_files(catalogue, directory, set(paths.values()), guard)
    try:
        guard.check_writable(*paths.values(), *suppressed_files)
    except MsafSkipError as error:
        raise MsafSkipError(f"{error}. Only a .parquet catalogue can be added to") from error
    for path in paths.values() if overwrite else ():
        if is_file(path) and not guard.is_own_output(path) and is_log(path):
            raise MsafSkipError(f"{path}: is a listening log; choose another output")
    for file in suppressed_files:
        guard.remove_own_output(file)
        file.unlink(missing_ok=True)  # Another run's profile, which `overwrite` gave up
    with show_progress("Writing profiles", len(paths)) as advance:
        for key, profile in catalogue.profiles(by=catalogue.by):
            guard.write_text(paths[key], format_profile(profile))
            advance(1)
    return suppressed_files


def _assign_paths(keys: Sequence[ProfileKey], directory: Path) -> dict[ProfileKey, Path]:
    if not keys:
        return {}
    existing_stems = (file.stem for file in directory.glob("*/" * (len(keys[0]) - 1) + "*.csv"))
    stems = assign_file_stems({key[0] for key in keys}, existing_stems)
    subdirectories = assign_file_stems({value for key in keys for value in key[1:]})
    return {
        key: directory.joinpath(*map(subdirectories.__getitem__, key[1:]), f"{stems[key[0]]}.csv")
        for key in keys
    }


def _find_suppressed_files(
    catalogue: Catalogue, directory: Path, written: Collection[Path], guard: OverwriteGuard
) -> list[Path]:
    """Return the existing profiles that the minimum forbids.

    Those are the files of this run's suppressed keys, and the small profiles of the same logs from
    a run with other groups.
    """
    minimum = catalogue.header.min_streams
    if minimum <= 1:
        return []
    suppressed = set(_assign_paths(catalogue.list_keys(suppressed=True), directory).values())

    def is_suppressed(file: Path) -> bool:
        if file in suppressed:
            return is_profile_file(file)
        listeners = (
            read_profile(file).listeners
            if guard.is_own_output(file) and is_profile_file(file)
            else None
        )
        return listeners is not None and listeners[0] < minimum

    files = sorted(file for file in directory.rglob("*.csv") if file not in written)
    return list(filter(is_suppressed, files))
