"""Find, unzip, hash and open the inputs of a run: logs, exports, DataFrames and catalogues.

A catalogue stores hashes of a log's content and path. It never stores the path, which may name a
person. Stored catalogues depend on how these hashes are computed.
"""

import gzip
import hashlib
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msaf_skip.errors import MsafSkipError
from msaf_skip.logs.formats import (
    GENERIC,
    LogFormat,
    apple,
    has_log_columns,
    open_log,
    spotify,
    youtube,
)
from msaf_skip.logs.formats.columns import parse_directory_values
from msaf_skip.logs.options import LogOptions
from msaf_skip.skips.catalogue import STANDARD_GROUPS, Catalogue, is_catalogue, open_catalogue
from msaf_skip.tables.reader import TABLE_SUFFIXES, Table, find_tables
from msaf_skip.tables.sql import open_cursor
from msaf_skip.util.files import PathLike, is_file, is_parquet, require_file, to_path_list
from msaf_skip.util.parallel import map_batch

if TYPE_CHECKING:
    import pandas as pd

type Events = PathLike | pd.DataFrame | Iterable[PathLike | pd.DataFrame]

# Spotify splits a history into files of about 12 MB.
_MAX_UNZIPPED_GB = 4
_HASHED_PARQUET_BYTES = 16 << 20


@dataclass(frozen=True)
class LogFile:
    """One opened file or DataFrame.

    Attributes
    ----------
    size : int
        Its approximate size in bytes.
    tables : list of Table
        Several for a zip, and none for a history without plays.
    """

    path: Path
    content_hash: str
    path_hashes: Sequence[str]
    size: int
    format: LogFormat = GENERIC
    tables: Sequence[Table] = ()

    @property
    def is_in_memory(self) -> bool:
        return any(table.frame is not None for table in self.tables)


@dataclass(frozen=True)
class OpenedLogs:
    files: list[Path]
    logs: list[LogFile]
    catalogues: list[Catalogue]
    options: LogOptions

    def list_shared_groups(self) -> list[str]:
        """Return which of "date" and "region" every input has."""
        available = [catalogue.by for catalogue in self.catalogues]
        available += [
            log.format.list_standard_groups(table, self.options)
            for log in self.logs
            for table in log.tables
        ]
        return [group for group in STANDARD_GROUPS if all(group in names for names in available)]


@contextmanager
def open_inputs(events: Events, options: LogOptions, out: Path | None) -> Iterator[OpenedLogs]:
    """Open every input except the run's own output. Logs can be read only within the block."""
    entries, frames = split_events(events)
    named_files = set(map(Path, entries))
    files = [
        file
        for file in find_logs(entries)
        if file in named_files or not (out and _is_output(file, out, options))
    ]
    if out and entries and (files or not frames) and {*map(Path.resolve, files)} <= {out.resolve()}:
        raise MsafSkipError(f"{out}: is the output, and there is no other input")
    catalogues = {file: open_catalogue(file) for file in files if is_catalogue(file)}
    logs = map_batch(
        partial(_open_file, options=options, out=out),
        [file for file in files if file not in catalogues],
        title="Opening logs",
        n_jobs=1,
    )
    for frame in frames:
        log_format, table = open_log(frame, options)
        is_only_input = len(frames) == 1 and not (files or out)  # Then the slow hash has no use
        content_hash = "" if is_only_input else hash_frame(frame)
        logs.append(LogFile(table.path, content_hash, [], 8 * frame.size, log_format, [table]))
    with ExitStack() as stack:
        logs = [_open_zip(log, options, stack) if _is_zip(log.path) else log for log in logs]
        yield OpenedLogs(files, logs, list(catalogues.values()), options)


def split_events(events: Events) -> tuple[list[PathLike], list[pd.DataFrame]]:
    """Return the paths and the DataFrames."""
    is_list = isinstance(events, Iterable) and not (isinstance(events, str) or _is_frame(events))
    sources: list[Any] = list(events) if is_list else [events]  # type: ignore[arg-type]
    for source in sources:
        if not (_is_frame(source) or isinstance(source, str | os.PathLike)):
            raise MsafSkipError(
                f"events must be paths, globs or pandas DataFrames, got {type(source).__name__}"
            )
    entries = [source for source in sources if not _is_frame(source)]
    return entries, list(filter(_is_frame, sources))


def find_logs(inputs: PathLike | Iterable[PathLike]) -> list[Path]:
    """Return the tables and zips that files, directories and globs name.

    Of a service's export, only the listening history is returned.
    """
    entries = to_path_list(inputs)
    files = find_tables(entries, (*TABLE_SUFFIXES, ".zip"))
    unrelated = spotify.find_unrelated_files(files) | apple.find_unrelated_files(files)
    unrelated -= set(map(Path, entries))
    return [file for file in files if file not in unrelated]


def is_log(path: PathLike) -> bool:
    """Return whether `path` is a raw log or a service's export, which `profiles` would count."""
    file = Path(path)
    if not is_file(file) or is_catalogue(file):
        return False
    if not _is_zip(file):
        return has_log_columns(file, LogOptions())
    with suppress(zipfile.BadZipFile, OSError), zipfile.ZipFile(file) as archive:
        return bool(_select_members(archive, is_outer=True))
    return False


def read_spotify_history(inputs: PathLike | Iterable[PathLike]) -> pd.DataFrame:
    """Return the music plays of an extended streaming history, once each and in order of time.

    The columns are `ts` (the end of the play, in UTC), `track_id` (without "spotify:track:"),
    `ms_played`, `reason_start`, `reason_end`, `shuffle` and `region`.
    """
    files = find_logs(inputs)
    with ExitStack() as stack:
        tables = [
            open_log(member, LogOptions(), name)[1]
            for file in files
            for member, name in (
                _extract_zip(file, stack) if _is_zip(file) else {file: file}
            ).items()
            if not spotify.is_empty_list(member)
        ]
        if not tables:
            raise MsafSkipError(f"{files[0]}: the history has no plays")
        for table in tables:
            if not table.has_columns(spotify.COLUMNS):
                raise MsafSkipError(
                    f"{table.path}: not Spotify's extended streaming history, which has "
                    f"{' and '.join(spotify.COLUMNS)}; request it at spotify.com/account/privacy"
                )
        with open_cursor(files[0].parent if len(files) > 1 else files[0]) as cursor:
            return cursor.execute(
                f"""SELECT * EXCLUDE is_duplicate
                FROM ({spotify.build_extended_history_sql(tables)})
                WHERE track_id IS NOT NULL AND NOT is_duplicate ORDER BY ALL"""
            ).df()


def hash_log_file(file: Path) -> str:
    """Hash a log's decompressed bytes and its Hive partition values.

    Of a large Parquet file only the end is read: the last rows, and the footer, which has the size
    and value range of every row group.
    """
    digest = hashlib.sha256(repr(parse_directory_values(file)).encode(errors="replace"))
    opener = gzip.open if file.suffix.lower() == ".gz" else open
    try:
        with opener(require_file(file), "rb") as stream:
            if is_parquet(file):
                stream.seek(max(file.stat().st_size - _HASHED_PARQUET_BYTES, 0))
            return hashlib.file_digest(stream, lambda: digest).hexdigest()
    except (OSError, EOFError, zlib.error) as error:
        raise MsafSkipError(f"{file}: cannot be read: {error}") from error


def hash_frame(frame: pd.DataFrame) -> str:
    from pandas.util import hash_pandas_object

    # An object column may hold unhashable values, such as lists.
    as_text = {name: str for name, dtype in frame.dtypes.items() if dtype == "object"}
    rows = hash_pandas_object(frame.astype(as_text), index=any(frame.index.names))
    return hashlib.sha256(rows.to_numpy().tobytes()).hexdigest()


def hash_log_path(file: Path, out: Path | None) -> list[str]:
    """Hash a path without its format's suffix: absolute, and relative to the catalogue `out`.

    The relative one still matches after the log and the catalogue are moved together.
    """
    name = Path(file.name.removesuffix(".gz"))
    is_numbered = any(map(str.isdigit, name.suffix))  # "plays.1" and "plays.2" are two paths
    path = file.parent.resolve() / (name if is_numbered else name.stem)
    paths = [str(path)]
    if out:
        with suppress(ValueError):  # No relative path leads from one drive to another
            paths.append("./" + os.path.relpath(path, out.parent.resolve()))
    return list(map(_hash_text, paths))


def hash_file_name(file: Path) -> str:
    """Hash a file's name, which is all that a catalogue of format 1 has of its path."""
    return _hash_text(file.name.removesuffix(".gz"))


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def _is_frame(source: object) -> bool:
    return hasattr(source, "iloc") and hasattr(source, "columns")  # Without importing pandas


def _is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip"


def _is_output(file: Path, out: Path, options: LogOptions) -> bool:
    """Tell an earlier run's output from the logs, which may be in the output directory too."""
    if file.suffix == ".csv" and file.resolve().is_relative_to(out.resolve()):
        return not has_log_columns(file, options)
    return file.resolve() == out.resolve()


def _open_file(file: Path, options: LogOptions, out: Path | None) -> LogFile:
    log = LogFile(file, hash_log_file(file), hash_log_path(file, out), file.stat().st_size)
    if _is_zip(file) or spotify.is_empty_list(file):
        return log
    log_format, table = open_log(file, options)
    if log_format.is_curve:  # A video's later curve replaces its earlier one, whatever its path
        log = replace(log, path_hashes=[_hash_text(f"video {youtube.get_video_id(file, options)}")])
    return replace(log, format=log_format, tables=[table])


def _open_zip(log: LogFile, options: LogOptions, stack: ExitStack) -> LogFile:
    members = [
        open_log(file, options, name)
        for file, name in _extract_zip(log.path, stack).items()
        if not spotify.is_empty_list(file)
    ]
    if not members:
        return log
    log_format = members[0][0]
    if not log_format.history_builder or any(other is not log_format for other, _ in members):
        raise MsafSkipError(f"{log.path}: is not read as one service's history; unzip it first")
    return replace(log, format=log_format, tables=[table for _, table in members])


def _extract_zip(path: Path, stack: ExitStack) -> dict[Path, Path]:
    """Return the name in messages of each extracted history file. `stack` deletes the files."""
    directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="msaf_skip_")))
    names = _extract_members(require_file(path), path, directory, is_outer=True)
    if not names:
        raise MsafSkipError(
            f"{path}: holds neither a Spotify streaming history nor Apple Music Play Activity.csv; "
            "unzip any other log first"
        )
    return names


def _extract_members(file: Path, name: Path, directory: Path, is_outer: bool) -> dict[Path, Path]:
    names: dict[Path, Path] = {}
    try:
        with zipfile.ZipFile(file) as archive:
            for member in _select_members(archive, is_outer):
                sizes = [extracted.stat().st_size for extracted in directory.iterdir()]
                if sum(sizes) + member.file_size > _MAX_UNZIPPED_GB << 30:
                    raise MsafSkipError(f"{name}: holds over {_MAX_UNZIPPED_GB} GB; unzip it first")
                member_name = Path(f"{name}/{member.filename}")
                if not member.file_size:
                    raise MsafSkipError(f"{member_name}: the file is empty")
                copy = directory / f"{len(sizes)}{''.join(member_name.suffixes[-2:])}"
                with archive.open(member) as source, copy.open("wb") as target:
                    shutil.copyfileobj(source, target)
                if _is_zip(copy):  # Apple nests one zip in another
                    names |= _extract_members(copy, member_name, directory, is_outer=False)
                else:
                    names[copy] = member_name
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise MsafSkipError(f"{name}: not a readable zip: {error}") from error
    return names


def _select_members(archive: zipfile.ZipFile, is_outer: bool) -> list[zipfile.ZipInfo]:
    members = {Path(member.filename): member for member in archive.infolist()}
    spotify_paths = spotify.select_history_files(list(members))
    return [
        member
        for path, member in members.items()
        if path in spotify_paths
        or apple.HISTORY_FILE_NAME.fullmatch(path.name)
        or (is_outer and apple.INNER_ZIP_NAME.fullmatch(path.name))
    ]
