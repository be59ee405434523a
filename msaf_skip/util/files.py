"""File system operations: atomic writes, locks, hashes and directory traversal."""

import glob
import hashlib
import json
import os
import stat
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from errno import ENAMETOOLONG, ENOENT, ENOTDIR
from pathlib import Path
from typing import Literal

from msaf_skip.errors import MsafSkipError

PathLike = str | os.PathLike[str]

_OWNER_ONLY_MODE = 0o600


@contextmanager
def translate_os_errors(path: object, action: Literal["read", "written"]) -> Iterator[None]:
    """Raise an `OSError` of the block as "<path>: cannot be <action>: <cause>"."""
    try:
        yield
    except OSError as error:
        raise MsafSkipError(f"{path}: cannot be {action}: {error.strerror or error}") from error


@contextmanager
def write_atomically(path: PathLike, *, private: bool = False) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only if the block finishes.

    A replaced file keeps its permissions. With `private`, only the owner can read a new file.
    """
    with stage_file(Path(path), private=private) as (temporary, commit_file):
        yield temporary
        commit_file()


@contextmanager
def stage_file(target: Path, *, private: bool) -> Iterator[tuple[Path, Callable[[], None]]]:
    """Yield a temporary path, and a function that moves it to `target`. Otherwise it is deleted."""
    # Hidden and without the target's suffix, so that no reader lists it after a killed run.
    temporary = target.parent / f".{uuid.uuid4().hex}.part"

    def commit_file() -> None:
        # A link shares its permissions with the user's file, which must not change.
        if (status := temporary.lstat()).st_nlink == 1 and stat.S_ISREG(status.st_mode):
            _set_permissions(temporary, previous_status, private)
        temporary.replace(target)

    try:
        with translate_os_errors(target, "written"):
            target.parent.mkdir(parents=True, exist_ok=True)
            previous_status = target.stat() if target.exists() else None
            if previous_status and not stat.S_ISREG(previous_status.st_mode):
                raise MsafSkipError(f"{target}: cannot be written: it is not a file")
            if private or (previous_status and not previous_status.st_mode & stat.S_IROTH):
                temporary.touch(_OWNER_ONLY_MODE)  # Unreadable to others during the write
            yield temporary, commit_file
    except MsafSkipError as error:  # The writer's message names the temporary path
        error.args = (str(error).replace(str(temporary), str(target)),)
        raise
    finally:
        with suppress(OSError):
            temporary.unlink()


def _set_permissions(file: Path, previous_status: os.stat_result | None, private: bool) -> None:
    if previous_status and previous_status.st_gid != file.stat().st_gid:
        with suppress(OSError):  # The user may not be a member of that group
            os.chown(file, -1, previous_status.st_gid)
    if previous_status or private:
        mode = stat.S_IMODE(previous_status.st_mode) if previous_status else _OWNER_ONLY_MODE
        with suppress(OSError):  # Some file systems have no permissions
            file.chmod(mode)


@contextmanager
def lock_file(path: Path, lock_name: str) -> Iterator[None]:
    """Block other writers of `path`, by a lock file named `lock_name` in its directory."""
    from filelock import FileLock

    with translate_os_errors(path, "written"):
        path.parent.mkdir(parents=True, exist_ok=True)
        # Every user who can write to the directory must be able to acquire the lock.
        lock = FileLock(path.with_name(lock_name), mode=path.parent.stat().st_mode & 0o666)
        lock.acquire(poll_interval=0.005)
    try:
        yield
    finally:
        lock.release()


def write_text(path: PathLike, text: str) -> None:
    """Write UTF-8 text atomically. Undecodable bytes of a file name become backslash escapes."""
    with write_atomically(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def get_status(path: PathLike) -> os.stat_result | None:
    """Return `os.stat` of `path`, or None if it does not exist.

    Unlike `Path.exists`, this raises if `path` is in an unreadable directory. Use it, or
    `is_file` and `is_directory`, to look for an optional input.
    """
    with translate_os_errors(path, "read"):
        try:
            return Path(path).stat()
        except OSError as error:
            if error.errno in (ENOENT, ENOTDIR, ENAMETOOLONG):
                return None
            raise


def is_file(path: PathLike) -> bool:
    return (status := get_status(path)) is not None and stat.S_ISREG(status.st_mode)


def is_directory(path: PathLike) -> bool:
    return (status := get_status(path)) is not None and stat.S_ISDIR(status.st_mode)


def require_file(path: PathLike) -> Path:
    """Return `path` if it is a regular, non-empty file, and raise otherwise."""
    file = Path(path)
    if (status := get_status(file)) is None:
        cause = "broken symbolic link" if file.is_symlink() else "no such file"
        raise MsafSkipError(f"{file}: {cause}")
    if not stat.S_ISREG(status.st_mode):
        raise MsafSkipError(f"{file}: not a file")
    if status.st_size == 0:
        raise MsafSkipError(f"{file}: the file is empty")
    return file


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def to_path_list(paths: PathLike | Iterable[PathLike]) -> list[PathLike]:
    """Normalize a parameter that takes one path or several."""
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def hash_file(path: PathLike) -> str:
    """Return the SHA-256 of a file's bytes, in hex."""
    with translate_os_errors(path, "read"), require_file(path).open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def hash_json(value: object) -> str:
    """Return the SHA-256 of a JSON value, in hex. The order of a mapping's keys is ignored."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def get_stat_signature(path: PathLike) -> tuple[int, int]:
    """Return a file's size and modification time, to detect a change without reading it."""
    status = Path(path).stat()
    return status.st_size, status.st_mtime_ns


def walk_files(entry: PathLike, ignored: Iterable[Path] = ()) -> Iterator[Path | MsafSkipError]:
    """Yield a file, or the files of a directory or a glob at any depth, sorted by name.

    Linked directories are followed once. Hidden names and `ignored` directories are skipped.
    An unreadable directory yields its error, and a glob without a match yields nothing.
    """
    visited = {os.path.realpath(directory) for directory in ignored}
    try:
        matches = expand_glob(entry)
    except MsafSkipError as error:
        yield error
        return
    for match in matches:
        yield from _walk_path(match, visited)


def expand_glob(entry: PathLike) -> list[Path]:
    """Return `entry` itself if that path exists, or else its matches as a glob."""
    if os.path.lexists(entry) or get_status(entry):
        return [Path(entry)]
    return [Path(match) for match in sorted(glob.glob(str(entry), recursive=True))]  # noqa: PTH207


def list_files(entry: PathLike, ignored: Iterable[Path] = ()) -> list[Path]:
    """Return the files of `walk_files`, or raise its first error."""
    files = []
    for result in walk_files(entry, ignored):
        if isinstance(result, MsafSkipError):
            raise result
        files.append(result)
    return files


def list_directory(directory: Path) -> list[Path]:
    """Return the entries of `directory` that are not hidden, sorted by name."""
    with translate_os_errors(directory, "read"):
        return sorted(child for child in directory.iterdir() if not child.name.startswith("."))


def _walk_path(path: Path, visited: set[str]) -> Iterator[Path | MsafSkipError]:
    if not path.is_dir():  # If `path` is inaccessible, its reader reports that
        yield path
    elif (real_path := os.path.realpath(path)) not in visited:
        visited.add(real_path)
        try:
            children = list_directory(path)
        except MsafSkipError as error:
            yield error
            return
        for child in children:
            yield from _walk_path(child, visited)
