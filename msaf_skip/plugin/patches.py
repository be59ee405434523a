"""The changes made to every supported release of MSAF. docs/msaf.md gives the reason for each.

This runs inside `import msaf`, so our pipeline is imported only when a call needs it.
"""

import inspect
import warnings
from collections.abc import Callable
from functools import update_wrapper
from importlib import import_module
from operator import attrgetter
from types import ModuleType
from typing import Any

import librosa

from msaf_skip.detectors.registry import DETECTORS
from msaf_skip.errors import MsafSkipError
from msaf_skip.plugin import legacy
from msaf_skip.plugin.features import load_audio
from msaf_skip.plugin.host import ModuleProxy, install_numba_cache_lock, validate_version
from msaf_skip.plugin.registration import register_detectors

# For each replaced function of MSAF, our module that has the function of that name.
_ROUTES_FOR_OUR_IDS = {
    "run.process": "process",
    "run.process_track": "process",
    "run.run_algorithms": "process",
    "input_output.get_configuration": "process",
    "input_output.find_estimation": "estimations",
}
_ROUTES_FOR_ALL_IDS = {
    "eval.process": "evaluate",
    "eval.process_track": "evaluate",
    "input_output.read_references": "evaluate",
    "input_output.save_estimations": "process",
    "input_output.get_dataset_files": "tracks",
}
_ROUTES = _ROUTES_FOR_OUR_IDS | _ROUTES_FOR_ALL_IDS


def prepare_import(msaf: ModuleType) -> None:
    """Run before the body of the `msaf` module, which may already compile librosa's functions."""
    install_numba_cache_lock()
    legacy.prepare_import(msaf)


def apply_patches(msaf: ModuleType) -> None:
    """Patch MSAF, once. An unsupported version is left unchanged, with a warning."""
    if isinstance(getattr(msaf, "process", None), _Router):
        return
    try:
        validate_version(msaf)
    except MsafSkipError as error:
        warnings.warn(str(error), stacklevel=2)
        return
    install_numba_cache_lock()
    # librosa 1 decodes only the formats of libsndfile.
    for module in (msaf.base, msaf.run, msaf.input_output):
        if hasattr(module, "librosa"):
            module.librosa = ModuleProxy(librosa, load=load_audio)
    legacy.apply_patches(msaf)
    register_detectors(msaf)
    for path in _ROUTES:
        module_name, name = path.split(".")
        setattr(getattr(msaf, module_name), name, _Router(path, attrgetter(path)(msaf)))
    vars(msaf)["process"] = msaf.run.process


class _Router:
    """Dispatches a call to our function of the same name or to MSAF's, by its algorithm ids."""

    def __init__(self, path: str, upstream: Callable[..., Any]) -> None:
        update_wrapper(self, upstream)
        self.path = path
        self.upstream = upstream

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(self.upstream).bind(*args, **kwargs)
        call.apply_defaults()
        arguments = call.arguments
        ids = {arguments.get("boundaries_id"), arguments.get("labels_id")}
        if self.path in _ROUTES_FOR_ALL_IDS or ids & DETECTORS.keys():
            module = import_module(f"msaf_skip.plugin.{_ROUTES[self.path]}")
            return getattr(module, self.upstream.__name__)(**arguments)
        if self.path == "run.process":
            from msaf_skip.plugin.process import call_upstream_process

            return call_upstream_process(self.upstream, **arguments)
        return self.upstream(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker that unpickles this imports msaf_skip before MSAF, so it needs no .pth file.
        return _resolve_router, (self.path,)


def _resolve_router(path: str) -> Any:
    return attrgetter(path)(import_module("msaf"))
