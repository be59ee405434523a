"""Weights files: safetensors, with a format version and a model card in the metadata."""

import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save

from msaf_skip.detectors.migration import Tensors, get_stage_name, migrate_tensors
from msaf_skip.detectors.registry import Detector, find_detector
from msaf_skip.detectors.runtime import get_tensor_shapes, run_graph, run_in_torch
from msaf_skip.errors import MsafSkipError, require_known_version
from msaf_skip.util.files import (
    PathLike,
    get_stat_signature,
    hash_file,
    is_directory,
    require_file,
    write_atomically,
)
from msaf_skip.util.types import Array

if TYPE_CHECKING:
    from torch import nn


FORMAT_VERSION = 3
SHIPPED = Path(__file__).parents[1] / "weights"


@dataclass(frozen=True)
class ModelCard:
    """How weights were made.

    `song_ids` has every song that influenced them, also through starting weights or weak labels.
    `audio_fingerprints` covers the training audio, and that of the starting weights.
    """

    algorithm: str
    trained_on: str
    licence: str
    song_ids: list[str]
    training: dict[str, Any] = field(default_factory=dict)
    audio_fingerprints: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Weights:
    """A weights file whose card has been read. Its tensors are loaded on first use.

    `stages` are the top-level modules of the network that the file itself holds.
    """

    path: Path
    sha256: str
    card: ModelCard = field(compare=False)
    stages: frozenset[str]
    format_version: int

    @property
    def provenance(self) -> dict[str, str]:
        card = self.card
        return {
            "weights_sha256": self.sha256,
            "trained_on": card.trained_on,
            "licence": card.licence,
        }

    def run(self, part: str, device: str, *inputs: Array) -> list[Array]:
        """Return the outputs of one of the network's stages or methods."""
        if device != "cpu":
            return run_in_torch(part, self.network(device), *inputs)
        return run_graph(part, _load_validated_tensors(self, part), *inputs)

    def network(self, device: str = "cpu") -> Any:
        """Return the torch network in evaluation mode. It is shared, so train only a copy."""
        return _load_network(self, device)


def open_weights(detector: Detector, path: PathLike | None = None) -> Weights:
    """Open a detector's weights from a file, a directory or, for `path=None`, the package."""
    file = SHIPPED if path is None else Path(path)
    file = require_file(file / f"{detector.id}.safetensors" if is_directory(file) else file)
    weights = _open_file(file)
    if find_detector(weights.card.algorithm).module_name != detector.module_name:
        raise MsafSkipError(
            f"{file}: these weights are for {weights.card.algorithm}, not {detector.id}"
        )
    return weights


def is_weights_file(path: Path) -> bool:
    with suppress(MsafSkipError):
        return bool(_open_file(path))
    return False


def create_network(detector: Detector) -> Any:
    """Return a detector's untrained torch network."""
    return resolve_name(detector.module.NETWORK)()


def save_weights(
    path: PathLike, network: nn.Module, card: ModelCard, excluded_stages: Collection[str] = ()
) -> None:
    """Store the tensors as float16, which halves the size and changes no score."""
    state = {
        name: tensor
        for name, tensor in network.state_dict().items()
        if get_stage_name(name) not in excluded_stages
    }
    tensors = {name: value.cpu().half().contiguous().numpy() for name, value in state.items()}
    # One key, since safetensors writes several in a random order, which would change the hash.
    metadata = {"msaf_skip": json.dumps({"format_version": FORMAT_VERSION, **asdict(card)})}
    with write_atomically(path) as temporary:
        temporary.write_bytes(save(tensors, metadata))


def _open_file(file: Path) -> Weights:
    """Read the header of `file`, or reuse it if the file is unchanged."""
    return _read_header(file.absolute(), (file.stat().st_ino, *get_stat_signature(file)))


@lru_cache(maxsize=32)
def _read_header(file: Path, _file_version: tuple[int, ...]) -> Weights:
    try:
        with safe_open(file, "numpy") as stored:
            fields = json.loads(stored.metadata()["msaf_skip"])
            stages = frozenset(map(get_stage_name, stored.keys()))
        version = fields.pop("format_version")
        require_known_version(file, "weights", version, FORMAT_VERSION)
        return Weights(file, hash_file(file), ModelCard(**fields), stages, version)
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise MsafSkipError(f"{file}: not a weights file from msaf-skip train") from error


@lru_cache(maxsize=16)
def _load_tensors(weights: Weights) -> Tensors:
    tensors = {name: tensor.astype(np.float32) for name, tensor in load_file(weights.path).items()}
    if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
        raise MsafSkipError(f"{weights.path}: the weights hold NaN or infinite values")
    return migrate_tensors(
        tensors,
        weights.format_version,
        lambda: _load_tensors(open_weights(find_detector("structure-nn"))),
    )


@lru_cache(maxsize=64)
def _load_validated_tensors(weights: Weights, part: str) -> Tensors:
    tensors = _load_tensors(weights)
    if not get_tensor_shapes(part).items() <= {
        (name, tensor.shape) for name, tensor in tensors.items()
    }:
        raise _make_shape_mismatch_error(weights)
    return tensors


@lru_cache(maxsize=16)
def _load_network(weights: Weights, device: str) -> Any:
    # In this order, since the first says what to install if torch is missing.
    import torch

    from msaf_skip.networks.devices import find_device

    with torch.device("meta"):  # Or it would draw its first weights from the caller's generator
        network = create_network(find_detector(weights.card.algorithm))
    tensors = {name: torch.tensor(values) for name, values in _load_tensors(weights).items()}
    try:
        network.load_state_dict(tensors, assign=True)
    except RuntimeError as error:
        raise _make_shape_mismatch_error(weights) from error
    return network.to(find_device(device)).eval()


def _make_shape_mismatch_error(weights: Weights) -> MsafSkipError:
    return MsafSkipError(f"{weights.path}: the tensors do not fit {weights.card.algorithm}")
