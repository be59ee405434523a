"""The overwrite policy of every command and function that writes files.

An existing file is replaced only if it is our own unedited output for the same inputs, or with
``overwrite=True``. A file that the run reads is never replaced.

Each output has a small JSON record in a hidden directory beside it, so the records move with the
outputs and work for any format. A record contains only hashes, and no names.
"""

import hashlib
import json
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from msaf_skip.errors import MsafSkipError
from msaf_skip.util.files import (
    PathLike,
    get_stat_signature,
    lock_file,
    stage_file,
    translate_os_errors,
    write_text,
)

if TYPE_CHECKING:
    import pandas as pd

    from msaf_skip.util.types import Array

RECORDS_DIRECTORY = ".msaf_skip"

# The subdirectories of a data set that hold its recordings and annotations.
_SOURCE_DIRECTORIES = frozenset({"audio", "references", "beats", "downbeats"})
# A log may have many gigabytes, so a large one is identified by its size and evenly spaced blocks.
# Every other file is hashed whole: two mixes of a song may differ in one second.
_LOG_SUFFIXES = frozenset(".csv .tsv .txt .json .jsonl .parquet .pq .gz .zst .zip".split())
_MAX_UNSAMPLED_BYTES = 64 * 2**20
_SAMPLED_BLOCK_COUNT = 64
_BLOCK_BYTES = 2**16
_DIGEST_LENGTH = 32

type GuardInput = PathLike | bytes | Array | pd.DataFrame


class _InputFingerprint(TypedDict):
    """Hashes of an input's paths, content and stat signature. The keys are a stored format."""

    places: list[str]
    content: str | None
    stamp: str | None


# Maps the hash of each version of an output to the inputs that it was made from.
type _Record = dict[str, list[_InputFingerprint]]


class OverwriteGuard:
    """Writes the outputs of some inputs, and raises `MsafSkipError` rather than lose a file.

    An input is the same as a recorded one if it has the same path (it was exported again) or the
    same bytes (it was moved). A run may add inputs to those of an earlier run. Options are ignored.

    Parameters
    ----------
    inputs : iterable of path, bytes, ndarray or DataFrame
        What the outputs are made from: a song, a data set's directory, logs, or data in memory.
        The recordings and annotations of a data set count as files that the run reads.
    overwrite : bool
        Also replace edited files, other programs' files and other inputs' outputs.
    also_read : iterable of path or None
        Other files that the run reads, such as weights or the files of an input directory.

    Notes
    -----
    In a batch, give each song its own guard, which can be pickled for a worker. To keep one song's
    output off another's input, first pass it to ``OverwriteGuard(all_inputs).check_not_input``.

    Examples
    --------
    >>> from tempfile import TemporaryDirectory
    >>> with TemporaryDirectory() as directory:
    ...     output = Path(directory, "song.lab")
    ...     OverwriteGuard([b"one song"]).write_text(output, "0 9 intro")
    ...     OverwriteGuard([b"another song"]).is_own_output(output)
    False
    """

    def __init__(
        self,
        inputs: Iterable[GuardInput],
        *,
        overwrite: bool = False,
        also_read: Iterable[PathLike | None] = (),
    ) -> None:
        # Data in memory is kept as its hash, so that a guard is cheap to pickle.
        self._inputs: list[Path | str] = [
            Path(source) if isinstance(source, str | os.PathLike) else _hash_data(source)
            for source in inputs
        ]
        self._overwrite = overwrite
        self._also_read = [Path(path) for path in also_read if path]

    def check_writable(self, *paths: PathLike) -> None:
        """Raise if one of `paths` may not be written. Call it before slow work."""
        for path in map(Path, paths):
            self.check_not_input(path)
            if not self._overwrite and _has_content(path):
                with _lock_records(path, create=False):
                    self._check_replaceable(path, _hash_output(path))

    def check_not_input(self, path: PathLike) -> None:
        """Raise if the run reads the file at `path`, under any name."""
        if self._is_input(Path(path)):
            raise MsafSkipError(f"{path}: is an input of this run; choose another output")

    @contextmanager
    def stage_output(self, path: PathLike, *, private: bool = False) -> Iterator[Path]:
        """Yield a temporary path that replaces `path` if the block finishes.

        An existing file with identical bytes is no conflict, whoever wrote it.
        """
        target = Path(path)
        self.check_not_input(target)
        with stage_file(target, private=private) as (temporary, commit_file):
            yield temporary
            new_version, fingerprints = _hash_output(temporary), self._fingerprint_inputs(target)
            with _lock_records(target, create=True):
                old_version = _hash_output(target) if _has_content(target) else None
                if old_version and not self._overwrite:
                    if old_version == new_version and not self.is_own_output(target):
                        return
                    self._check_replaceable(target, old_version)
                # Both versions are recorded first, so a kill at any point leaves a recorded one.
                record = {
                    version: inputs
                    for version, inputs in _read_record(target).items()
                    if version == old_version
                }
                record[new_version] = fingerprints
                _write_record(target, record)
                commit_file()

    def write_text(self, path: PathLike, text: str) -> None:
        """Write UTF-8 text."""
        self.write_bytes(path, text.encode(errors="backslashreplace"))

    def write_bytes(self, path: PathLike, data: bytes) -> None:
        with self.stage_output(path) as temporary:
            temporary.write_bytes(data)

    def is_own_output(self, path: PathLike) -> bool:
        """Return whether `path` is our unedited output for these inputs."""
        file = Path(path)
        return _has_content(file) and self._get_conflict_reason(file, _hash_output(file)) is None

    def is_recorded_for_input_paths(self, path: PathLike) -> bool:
        """Return whether we last wrote `path` for inputs at these paths. It may have been edited.

        This reads only the record, so it is cheap enough to call for each song of a library.
        """
        file = Path(path)
        fingerprints = next(reversed(_read_record(file).values()), [])
        return bool(fingerprints) and not self._list_moved_inputs(fingerprints, file)

    def is_up_to_date(self, path: PathLike) -> bool:
        """Return whether `path` exists, and is not known to be made from other or older inputs."""
        file = Path(path)
        if not _has_content(file):
            return False
        if not (record := _read_record(file)):
            return True
        try:
            fingerprints = record.get(_hash_output(file))
        except MsafSkipError:  # `check_writable` reports the cause
            return False
        if fingerprints is None:  # The user has edited the output
            return any(self._includes_inputs(inputs, file) for inputs in record.values())
        stat_hashes = [recorded["stamp"] for recorded in fingerprints]
        content_hashes = [recorded["content"] for recorded in fingerprints]
        is_unchanged = stat_hashes == self._stat_hashes or content_hashes == self._content_hashes
        return is_unchanged and self._includes_inputs(fingerprints, file)

    def remove_own_output(self, path: PathLike) -> None:
        """Delete `path` if it is our unedited output. Other files stay, even with `overwrite`."""
        file = Path(path)
        with _lock_records(file, create=False):
            if self.is_own_output(file) and not self._is_input(file):
                file.unlink()
                _get_record_path(file).unlink()

    def _is_input(self, path: Path) -> bool:
        if _get_file_id(path, follow_symlinks=False) in self._input_file_ids:
            return True
        directory = Path(os.path.realpath(path.parent))
        return (
            directory.name in _SOURCE_DIRECTORIES
            and _get_file_id(directory.parent, follow_symlinks=True) in self._input_file_ids
            and _has_content(path)
            and not _read_record(path)
        )

    def _check_replaceable(self, path: Path, version: str) -> None:
        if reason := self._get_conflict_reason(path, version):
            raise MsafSkipError(
                f"{path}: {reason}; choose another output, or replace it with overwrite=True"
            )

    def _get_conflict_reason(self, path: Path, version: str) -> str | None:
        record = _read_record(path)
        if not record:
            return "is there already, with no record that msaf_skip wrote it"
        if version not in record:
            return "was changed after msaf_skip wrote it"
        if not self._includes_inputs(record[version], path):
            return "is the result of another input"
        return None

    def _includes_inputs(self, fingerprints: list[_InputFingerprint], output: Path) -> bool:
        """Return whether each recorded input is one of this run's, by path or by content."""
        if not fingerprints:  # Of unknown data, which only a run without inputs may replace
            return not self._inputs
        return all(map(self._has_input_content, self._list_moved_inputs(fingerprints, output)))

    def _list_moved_inputs(
        self, fingerprints: list[_InputFingerprint], output: Path
    ) -> list[_InputFingerprint]:
        """Return the recorded inputs that are at none of this run's input paths."""
        path_hashes = {digest for source in self._inputs for digest in _hash_paths(source, output)}
        return [recorded for recorded in fingerprints if path_hashes.isdisjoint(recorded["places"])]

    def _has_input_content(self, recorded: _InputFingerprint) -> bool:
        if recorded["content"] is None:
            return False
        # Earlier releases also sampled large audio files. Two mixes may share such a hash, so the
        # stat signature, which a move preserves, must match too.
        return recorded["content"] in self._content_hashes or any(
            stat_hash == recorded["stamp"]
            and _hash_content(source, may_sample=True) == recorded["content"]
            for source, stat_hash in zip(self._inputs, self._stat_hashes, strict=True)
        )

    def _fingerprint_inputs(self, output: Path) -> list[_InputFingerprint]:
        hashes = zip(self._inputs, self._content_hashes, self._stat_hashes, strict=True)
        return [
            {"places": _hash_paths(source, output), "content": content_hash, "stamp": stat_hash}
            for source, content_hash, stat_hash in hashes
        ]

    @cached_property
    def _stat_hashes(self) -> list[str | None]:
        return list(map(_hash_stat_signature, self._inputs))

    @cached_property
    def _content_hashes(self) -> list[str | None]:
        return [
            _hash_content(source, may_sample=Path(source).suffix.lower() in _LOG_SUFFIXES)
            for source in self._inputs
        ]

    @cached_property
    def _input_file_ids(self) -> set[tuple[int, int]]:
        paths = [path for path in (*self._inputs, *self._also_read) if isinstance(path, Path)]
        file_ids = (
            _get_file_id(path, follow_symlinks=follow) for path in paths for follow in (True, False)
        )
        return set(filter(None, file_ids))


def _hash_data(data: Any) -> str:
    """Hash bytes, an array or a DataFrame."""
    if isinstance(data, bytes):
        return _hash_bytes(data)
    if hasattr(data, "columns"):
        from pandas.util import hash_pandas_object

        data = hash_pandas_object(data, index=False).to_numpy()
    return _hash_bytes(data.tobytes())


def _hash_paths(source: Path | str, output: Path) -> list[str]:
    """Hash the absolute path, and the path from `output`, which survives a move of both."""
    if isinstance(source, str):
        return []
    paths = [os.path.realpath(source)]
    with suppress(ValueError):  # There is no relative path between two drives
        paths.append(os.path.relpath(paths[0], os.path.realpath(output.parent)))
    return [_hash_bytes(os.fsencode(path)) for path in paths]


def _hash_content(source: Path | str, *, may_sample: bool) -> str | None:
    """Hash an input's size and bytes. Return None for a directory or an unreadable file."""
    if isinstance(source, str):
        return source
    with suppress(OSError):
        if source.is_file():
            size = source.stat().st_size
            digest = hashlib.sha256(b"%d" % size)
            is_sampled = may_sample and size > _MAX_UNSAMPLED_BYTES
            stride = size // _SAMPLED_BLOCK_COUNT if is_sampled else _BLOCK_BYTES
            with source.open("rb") as stream:
                for offset in range(0, size, stride):
                    stream.seek(offset)
                    digest.update(stream.read(_BLOCK_BYTES))
            return digest.hexdigest()[:_DIGEST_LENGTH]
    return None


def _hash_stat_signature(source: Path | str) -> str | None:
    if isinstance(source, str):
        return source
    with suppress(OSError):
        return _hash_bytes(b"%d %d" % get_stat_signature(source))
    return None


def _hash_output(path: Path) -> str:
    """Hash a file's bytes, which may be none, or a symbolic link's target."""
    with translate_os_errors(path, "read"):
        if path.is_symlink():
            return _hash_bytes(b"link to " + os.fsencode(path.readlink()))
        if not path.is_file():
            raise MsafSkipError(f"{path}: cannot be written: it is not a file")
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()[:_DIGEST_LENGTH]


def _hash_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:_DIGEST_LENGTH]


def _has_content(path: Path) -> bool:
    """Return whether `path` exists and is not an empty file, such as `mktemp` creates."""
    with suppress(OSError):
        status = path.lstat()
        return status.st_size > 0 or not stat.S_ISREG(status.st_mode)
    return False


def _get_file_id(path: Path, *, follow_symlinks: bool) -> tuple[int, int] | None:
    with suppress(OSError):
        status = path.stat(follow_symlinks=follow_symlinks)
        return status.st_dev, status.st_ino
    return None


def _get_record_path(output: Path) -> Path:
    return output.parent / RECORDS_DIRECTORY / _hash_bytes(os.fsencode(output.name))


def _read_record(output: Path) -> _Record:
    """Return the record of `output`, oldest version first. A missing or corrupt one is empty."""
    with suppress(OSError, ValueError, AttributeError, KeyError, TypeError):
        return {
            version: [
                _InputFingerprint(
                    places=list(stored["places"]), content=stored["content"], stamp=stored["stamp"]
                )
                for stored in inputs
            ]
            for version, inputs in json.loads(_get_record_path(output).read_bytes()).items()
        }
    return {}


def _write_record(output: Path, record: _Record) -> None:
    """Write the record of `output`. An error, such as a full disk, names `output`."""
    record_path = _get_record_path(output)
    try:
        write_text(record_path, json.dumps(record))
    except MsafSkipError as error:
        raise MsafSkipError(str(error).replace(str(record_path), str(output))) from error


@contextmanager
def _lock_records(output: Path, *, create: bool) -> Iterator[None]:
    """Block other runs from changing a directory's outputs and records during a comparison."""
    records_directory = output.parent / RECORDS_DIRECTORY
    if create and not records_directory.is_dir():
        records_directory.mkdir(exist_ok=True)
        with suppress(OSError):  # Users who share the directory must share its records
            shutil.copymode(output.parent, records_directory)
    if create or os.access(records_directory, os.W_OK):
        with lock_file(_get_record_path(output), "lock"):
            yield
    else:
        yield
