"""Importing MSAF, querying its version and registry, and isolating its process-wide state."""

import random
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from msaf_skip.errors import MsafSkipError
from msaf_skip.util.files import lock_file

SIDECAR_KEYS = ("skip_profile", "analysis")
"""The config keys that name a song's other input files."""

_SUPPORTED_VERSIONS = re.compile(r"0\.1\.80|0\.3\..+|1\.0\..+")
_SEED = 123  # The seed that msaf.process sets


class ModuleProxy:
    """A library with some attributes replaced, to patch its use in one module of MSAF only."""

    def __init__(self, library: Any, **attributes: Any) -> None:
        vars(self).update(attributes, _library=library)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._library, name)


def load_msaf() -> ModuleType:
    """Import MSAF with our patches and detectors, and return the module."""
    import msaf

    validate_version(msaf)
    return msaf


def get_msaf_version() -> str:
    """Return the version of the imported MSAF, which may be a checkout without metadata."""
    return load_msaf().__version__


def validate_version(msaf: ModuleType) -> None:
    version = getattr(msaf, "__version__", "of an unknown version")
    if not _SUPPORTED_VERSIONS.fullmatch(version):
        raise MsafSkipError(
            f"{msaf.__file__}: msaf_skip cannot add its algorithms to MSAF {version}; "
            "install MSAF 0.1.80, 0.3 or 1.0"
        )


def find_segmenter_class(msaf: ModuleType, algorithm: str | None) -> Any:
    """Return the class that implements an id, or None if the id is not registered."""
    if has_class_registry(msaf):
        return msaf.algorithms.algorithms_registry.get(algorithm)
    return getattr(getattr(msaf.algorithms, algorithm or "", None), "Segmenter", None)


def has_class_registry(msaf: ModuleType) -> bool:
    return hasattr(msaf.algorithms, "algorithms_registry")


@contextmanager
def seed_global_generators() -> Iterator[None]:
    """Seed `random` and `numpy.random`, which scluster and cnmf use, and restore them on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    random.seed(_SEED)
    np.random.seed(_SEED)  # noqa: NPY002
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


@cache
def install_numba_cache_lock() -> None:
    """Extend numba's compiler lock to all processes that share librosa's compilation cache.

    numba looks up, compiles and saves a function under a lock that excludes only other threads.
    Two processes that fill an empty cache can each save a part of one function, after which
    every process that loads it crashes.
    """
    import librosa
    from numba.core import event
    from numba.core.caching import FunctionCache

    cache_directory = Path(FunctionCache(librosa.show_versions).cache_path)

    class ThreadState(threading.local):
        def __init__(self) -> None:
            self.depth, self.locks = 0, ExitStack()  # The compiler lock is reentrant

    state = ThreadState()

    class CompilerLockListener(event.Listener):
        def on_start(self, _: event.Event) -> None:
            if not state.depth:
                state.locks.enter_context(lock_file(cache_directory / "index", "numba.lock"))
            state.depth += 1

        def on_end(self, _: event.Event) -> None:
            state.depth = max(state.depth - 1, 0)
            if not state.depth:
                state.locks.close()

    event.register("numba:compiler_lock", CompilerLockListener())
