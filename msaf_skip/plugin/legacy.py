"""Everything that only MSAF 0.1.80 needs. To drop that release, delete this module and its uses.

It does not import or run on current SciPy and librosa. It separates harmonic from percussive sound
up to three times per song. It passes features through a JSON file that it matches to the audio by
base name only; here that file also records a hash of its source, and MSAF accesses only copies.
"""

import hashlib
import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy, deepcopy
from functools import wraps
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

import librosa
import numpy as np
import scipy

from msaf_skip.errors import MsafSkipError
from msaf_skip.plugin import features as features_module
from msaf_skip.plugin.host import ModuleProxy, load_msaf
from msaf_skip.util.files import hash_file, write_atomically
from msaf_skip.util.types import Array

_VERSION = "0.1.80"
_SOURCE_KEY = "made_from"
_HEADER_BYTES = 100  # The source hash is a file's first key, so checking it needs no parsing


def is_legacy(msaf: ModuleType) -> bool:
    return msaf.__version__ == _VERSION


def prepare_import(msaf: ModuleType) -> None:
    """Restore `scipy.inf`. `msaf` has no `__version__` yet, so this reads its source."""
    with suppress(OSError):
        if _VERSION in Path(str(msaf.__file__)).with_name("version.py").read_text("utf-8"):
            vars(scipy).setdefault("inf", math.inf)


def apply_patches(msaf: ModuleType) -> None:
    """Patch `msaf` if it is 0.1.80."""
    if is_legacy(msaf):
        _patch_library_calls(msaf)
        _patch_features(msaf)


class LegacyFeatureStore(features_module.FeatureStore):
    """One track's features, which algorithms read from a private temporary file."""

    min_frame_count = 24  # scluster and cnmf fail on fewer
    beat_offset = 1  # A beat-synchronous frame ends at its time

    def __init__(self, file_struct: Any) -> None:
        super().__init__(file_struct)
        self._directory = TemporaryDirectory(prefix="msaf_skip-")
        self._file = Path(self._directory.name, "features.json")
        self.file_struct.features_file = str(self._file)
        self._snapshots: dict[tuple[Any, ...], tuple[Any, bytes]] = {}

    def select_features(self, config: Mapping[str, Any]) -> Any:
        """Restore the features and their file as first computed, since algorithms modify both."""
        key = feature, annot_beats, framesync = (
            config["feature"],
            config["annot_beats"],
            config["framesync"],
        )
        if key not in self._snapshots:
            self._file.unlink(missing_ok=True)
            features = load_msaf().base.Features.select_features(
                feature, self.file_struct, annot_beats, framesync
            )
            _ = features.features  # Computes them, and writes the file
            features._audio = features._audio_harmonic = features._audio_percussive = None
            self._snapshots[key] = features, self._file.read_bytes()
        features, content = self._snapshots[key]
        self._file.write_bytes(content)
        return deepcopy(features)

    def close(self) -> None:
        self._directory.cleanup()


def _patch_library_calls(msaf: ModuleType) -> None:
    """Give sf and foote the SciPy and librosa interfaces that they were written for."""
    from scipy.signal import windows

    def recurrence_matrix(data: Any, k: float, **options: Any) -> Any:
        return librosa.segment.recurrence_matrix(data, k=int(k), **options)

    sf, foote = msaf.algorithms.sf.segmenter, msaf.algorithms.foote.segmenter
    sf.signal = foote.signal = windows
    segment = ModuleProxy(librosa.segment, recurrence_matrix=recurrence_matrix)
    sf.librosa = ModuleProxy(librosa, segment=segment)


def _patch_features(msaf: ModuleType) -> None:
    # MSAF indents the JSON, which disables the C encoder.
    msaf.base.json = ModuleProxy(json, dump=lambda value, file, **_: file.write(json.dumps(value)))
    wrappers: dict[str, Callable[..., Any]] = {
        "compute_HPSS": _compute_hpss_once,
        "estimate_beats": _estimate_beats,
        "read_features": _read_features,
        "write_features": _write_features,
    }
    for name, wrapper in wrappers.items():
        setattr(msaf.base.Features, name, _wrap_method(getattr(msaf.base.Features, name), wrapper))


def _wrap_method(upstream: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    return wraps(upstream)(lambda *args, **kwargs: wrapper(upstream, *args, **kwargs))


def _compute_hpss_once(_upstream: Callable[..., Any], features: Any) -> tuple[Array, Array]:
    if features._audio_percussive is None:
        components = features_module.compute_hpss(features._audio)
        features._audio_harmonic, features._audio_percussive = components
    return features._audio_harmonic, features._audio_percussive


def _estimate_beats(upstream: Callable[..., Any], features: Any) -> tuple[Array, Array]:
    """Reuse the beats that were stored with the song's other features, to skip a separation."""
    with suppress(KeyError, ValueError):
        stored = json.loads(_read_if_current(features))
        rate, hop_length = (stored["globals"][name] for name in ("sample_rate", "hop_length"))
        if (rate, hop_length) == (features.sr, features.hop_length):
            times = np.array(stored["est_beats"])
            return times, np.rint(times * rate / hop_length).astype(int)
    return upstream(features)


def _read_features(upstream: Callable[..., None], features: Any, *args: Any, **kwargs: Any) -> None:
    with _redirect_to_copy(features):
        upstream(features, *args, **kwargs)


def _write_features(upstream: Callable[..., None], features: Any) -> None:
    with _redirect_to_copy(features) as copy_path:
        upstream(features)
        content = copy_path.read_bytes()
    if not _is_current(content, features):
        header = f'{{"{_SOURCE_KEY}": "{_hash_sources(features)}", '
        content = header.encode() + content.removeprefix(b"{")
    # An unwritable cache must not fail the run.
    with suppress(MsafSkipError), write_atomically(features.file_struct.features_file) as temporary:
        temporary.write_bytes(content)


@contextmanager
def _redirect_to_copy(features: Any) -> Iterator[Path]:
    """Point MSAF at a copy of the feature file. The copy is absent if the file is stale."""
    file_struct, content = features.file_struct, _read_if_current(features)
    with TemporaryDirectory(prefix="msaf_skip-") as directory:
        copy_path = Path(directory, Path(file_struct.features_file).name)
        if content:
            copy_path.write_bytes(content)
        features.file_struct = copy(file_struct)
        features.file_struct.features_file = str(copy_path)
        try:
            yield copy_path
        except json.JSONDecodeError as error:
            from msaf.exceptions import WrongFeaturesFormatError

            raise WrongFeaturesFormatError(f"{file_struct.features_file} is corrupt") from error
        finally:
            features.file_struct = file_struct


def _read_if_current(features: Any) -> bytes:
    with suppress(OSError):
        if _is_current(content := Path(features.file_struct.features_file).read_bytes(), features):
            return content
    return b""


def _is_current(content: bytes, features: Any) -> bool:
    header = content[:_HEADER_BYTES]
    if source_hash := _hash_sources(features):
        return source_hash.encode() in header
    # MSAF can run on features alone: with no audio, or with an empty file beside published ones.
    return _SOURCE_KEY.encode() not in header or not Path(features.file_struct.audio_file).exists()


def _hash_sources(features: Any) -> str:
    """Hash the audio and the reference, which may hold beats. Without audio, return ""."""
    if "_source_hash" not in vars(features):
        paths = features.file_struct.audio_file, features.file_struct.ref_file
        audio, reference = map(_hash_optional_file, paths)
        features._source_hash = audio and hashlib.sha256((audio + reference).encode()).hexdigest()
    return features._source_hash


def _hash_optional_file(path: str) -> str:
    with suppress(MsafSkipError):
        return hash_file(path)
    return ""
