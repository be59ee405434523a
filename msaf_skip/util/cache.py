"""Cached values, keyed by their inputs and by the code that computed them."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from msaf_skip.util.files import hash_file, hash_json, list_files, write_text

_PACKAGE_DIRECTORY = Path(__file__).parents[1]


def get_cache_directory() -> Path:
    """Return `$MSAF_SKIP_CACHE`, by default ``~/.cache/msaf_skip``. It is safe to delete."""
    return Path(os.environ.get("MSAF_SKIP_CACHE") or Path.home() / ".cache" / "msaf_skip")


def get_cache_path(directory: Path, cache_key: object, suffix: str) -> Path:
    """Return the file for `cache_key`, a JSON value that holds every input of the result."""
    return directory / f"{hash_json(cache_key)[:32]}{suffix}"


@cache
def hash_code(*subpackages: str) -> str:
    """Hash the package's root modules and every file of `subpackages`, such as ONNX graphs.

    An edit in a checkout thus invalidates cached results, as a new release does.
    """
    modules = [hash_file(path) for path in sorted(_PACKAGE_DIRECTORY.glob("*.py"))]
    return hash_json([modules, [hash_package(_PACKAGE_DIRECTORY / name) for name in subpackages]])


@cache
def hash_package(directory: Path) -> str:
    """Hash the source and data files under a Python package's `directory`, once per process."""
    digest = hashlib.sha256()
    for path in list_files(directory):
        if "__pycache__" not in path.relative_to(directory).parts:
            digest.update(path.read_bytes())
    return digest.hexdigest()


def load_or_compute[Value](
    path: Path | None,
    compute: Callable[[], Value],
    load: Callable[[Path], Value],
    save: Callable[[Path, Value], None],
) -> Value:
    """Return the value cached at `path`, or compute and save it. With no `path`, only compute it.

    `load` signals a missing or corrupt file by `OSError`, `KeyError`, `TypeError` or `ValueError`.
    """
    if path is None:
        return compute()
    with suppress(OSError, KeyError, TypeError, ValueError):
        return load(path)
    value = compute()
    save(path, value)
    return value


def load_or_compute_json[Value](path: Path | None, compute: Callable[[], Value]) -> Value:
    """Apply `load_or_compute` to a JSON value, which is stored with a checksum."""
    return load_or_compute(path, compute, _load_json, _save_json)


def _load_json(path: Path) -> Any:
    stored = json.loads(path.read_bytes())
    if stored["checksum"] != hash_json(stored["value"]):
        raise ValueError(f"{path}: checksum mismatch")
    return stored["value"]


def _save_json(path: Path, value: object) -> None:
    write_text(path, json.dumps({"value": value, "checksum": hash_json(value)}))
