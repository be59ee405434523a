"""Store models as safetensors files: tensors and JSON, so loading one executes no code."""

import json
import stat
import zlib
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from msaf_skip.errors import MsafSkipError, require_known_version
from msaf_skip.sessions.batches import InputSchema
from msaf_skip.sessions.default_model import DefaultModel
from msaf_skip.sessions.paper_model import PaperModel
from msaf_skip.util.files import PathLike, get_status, is_file, require_file, translate_os_errors
from msaf_skip.util.overwrite_guard import OverwriteGuard
from msaf_skip.util.types import Array

Model = DefaultModel | PaperModel

FORMAT = "msaf_skip.sessions"
FORMAT_VERSION = 2
"""Version 2 adds `gap_minutes` and `skip_seconds`. Trees refer to features by index, so a changed
feature needs a new version, and the old feature must remain for older files."""

_MODEL_CLASSES: dict[str, type[Model]] = {"default": DefaultModel, "paper": PaperModel}


def save_model(model: Model, path: PathLike, *, overwrite: bool = False) -> None:
    """Write a model atomically, to a file that only its owner can read.

    Parameters
    ----------
    model : Model
        The result of `train` or `load_model`.
    path : path
        The output file. An existing session model is replaced.
    overwrite : bool
        Also replace a file that is not a session model, such as a log.

    Examples
    --------
    >>> save_model(train("log.csv"), "skips.model")  # doctest: +SKIP
    """
    write_model(model, path, OverwriteGuard([], overwrite=overwrite or _is_model_file(path)))


def write_model(model: Model, path: PathLike, guard: OverwriteGuard) -> None:
    """Write a model, if `guard` allows it."""
    settings, tensors = model.to_state()
    tensors = {name: np.ascontiguousarray(values) for name, values in tensors.items()}
    kind = next(name for name, cls in _MODEL_CLASSES.items() if isinstance(model, cls))
    config_json = json.dumps({"kind": kind, "inputs": asdict(model.inputs), "settings": settings})
    metadata = {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "model": config_json,
        "checksum": _compute_checksum(config_json, tensors),
    }
    guard.check_writable(path)  # A rejected file must also keep its permissions
    # A replaced file passes on its permissions. World-readable is only the umask's default.
    if (status := get_status(path)) and is_file(path) and status.st_mode & stat.S_IROTH:
        with suppress(OSError):
            Path(path).chmod(0o600)
    with guard.stage_output(path, private=True) as temporary:
        temporary.write_bytes(save(tensors, metadata))


def load_model(path: PathLike) -> Model:
    """Read a saved model. This executes no code from the file.

    Parameters
    ----------
    path : path
        A file from `save_model` or ``msaf-skip sessions train``.

    Returns
    -------
    Model

    Examples
    --------
    >>> predict(load_model("skips.model"), "history.csv", "upcoming.csv")  # doctest: +SKIP
    """
    file = require_file(path)
    try:
        # safetensors reports an unreadable file as a missing one, so open it first.
        with translate_os_errors(file, "read"), file.open("rb"), safe_open(file, "numpy") as stored:
            metadata = stored.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise MsafSkipError(f"{file}: not a model from `msaf-skip sessions train`")
            version_text = metadata.get("format_version", "")
            version = int(version_text) if version_text.isdecimal() else version_text
            require_known_version(file, "session model", version, FORMAT_VERSION)
            tensors = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise MsafSkipError(f"{file}: not a session model, or truncated: {error}") from error
    # XGBoost does not validate trees, and corrupt ones can crash it.
    if metadata.get("checksum") != _compute_checksum(metadata.get("model", ""), tensors):
        raise MsafSkipError(f"{file}: the model is corrupt: its checksum does not match")
    config: dict[str, Any] = json.loads(metadata["model"])
    schema = InputSchema(**config["inputs"])
    return _MODEL_CLASSES[config["kind"]].from_state(schema, config["settings"], tensors)


def _is_model_file(path: PathLike) -> bool:
    if is_file(path):
        with suppress(SafetensorError, OSError), safe_open(path, "numpy") as stored:
            return (stored.metadata() or {}).get("format") == FORMAT
    return False


def _compute_checksum(config_json: str, tensors: dict[str, Array]) -> str:
    checksum = zlib.crc32(config_json.encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].data, checksum)
    return f"{checksum:08x}"
