"""Cached training features, keyed by the content of their source files, and frame targets."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save

from msaf_skip.annotations.beat_files import AnnotatedBeats, read_beats
from msaf_skip.annotations.word_files import read_word_intervals
from msaf_skip.audio.decode import decode_mono_blocks
from msaf_skip.audio.spectra import Spectra, compute_spectra, read_chroma
from msaf_skip.datasets.layout import Track
from msaf_skip.detectors.structure.frame_features import FEATURE_WIDTHS, compute_frame_features
from msaf_skip.synthesis.score import BREATH_SECONDS, Performance, merge_intervals, read_performance
from msaf_skip.util.cache import get_cache_directory, get_cache_path, hash_code
from msaf_skip.util.files import hash_file, write_atomically
from msaf_skip.util.types import Array

Example = dict[str, Array]

_FRAMES = ("mel", "chroma", "fine")
_MEMORY_CACHE_BYTES = 1 << 29


def get_cached_file(kind: str, code_hash: str, cache_key: object) -> Path:
    """Return the cache path of the arrays that the code of `code_hash` computes for `cache_key`."""
    return get_cache_path(get_cache_directory() / kind, [code_hash, cache_key], ".safetensors")


def store_arrays(path: Path, compute: Callable[[], Example]) -> Path:
    """Write the result of `compute` to `path`, unless a valid file is already there."""
    if count_arrays(path) is None:
        arrays = {name: np.ascontiguousarray(values) for name, values in compute().items()}
        with write_atomically(path) as temporary:
            temporary.write_bytes(save(arrays))
    return path


def count_arrays(path: Path) -> int | None:
    """Return the number of arrays in a cached file, or None if it is missing or corrupt."""
    with suppress(OSError, SafetensorError), safe_open(path, "numpy") as arrays:
        return len(arrays.keys())
    return None


def load_cached_spectra(audio: Path) -> Spectra:
    def compute_arrays() -> Example:
        spectra = compute_spectra(decode_mono_blocks(audio))
        frames = {name: np.asarray(getattr(spectra, name), np.float16) for name in _FRAMES}
        return frames | {"duration": np.array([spectra.duration])}

    path = get_cached_file("spectra", hash_code("audio"), hash_file(audio))
    arrays = load_file(store_arrays(path, compute_arrays))
    mel, chroma, fine = (arrays[name].astype(np.float32) for name in _FRAMES)
    return Spectra(mel, chroma, float(arrays["duration"][0]), fine)


def get_sound_path(track: Track) -> Path:
    """Return a track's audio or, without it, the path of its chroma in Billboard's format."""
    return track.audio or track.root / "chroma" / f"{track.id}.npz"


def load_track_spectra(track: Track) -> Spectra:
    return load_cached_spectra(track.audio) if track.audio else read_chroma(get_sound_path(track))


def load_frame_features(track: Track) -> Example:
    """Return a track's `compute_frame_features`, which each stage of `structure-nn` needs."""

    def compute_arrays() -> Example:
        spectra = load_track_spectra(track)
        inputs = compute_frame_features(spectra.mel, spectra.chroma)
        return inputs | {name: inputs[name].astype(np.float16) for name in FEATURE_WIDTHS}

    path = get_cached_file(
        "inputs", hash_code("audio", "detectors"), hash_file(get_sound_path(track))
    )
    return load_file(store_arrays(path, compute_arrays))


def read_annotated_beats(track: Track) -> AnnotatedBeats:
    performance = read_performance(track.root, track.id)
    if performance and performance.is_unmetred:
        return AnnotatedBeats(np.zeros(0), np.zeros(0))
    return read_beats(track.beats) if track.beats else AnnotatedBeats(None, None)


def read_voice_labels(track: Track) -> Performance | None:
    """Return when a track has a voice: from its word timings, or as it was rendered."""
    if track.words:
        return Performance(merge_intervals(read_word_intervals(track.words), BREATH_SECONDS))
    return read_performance(track.root, track.id)


class StoredExamples(Sequence[Example]):
    """Examples that are loaded on access, so that a corpus need not fit in memory."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        self._in_memory: dict[int, Example] = {}
        self._free_bytes = _MEMORY_CACHE_BYTES

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> Example:  # type: ignore[override]
        if index in self._in_memory:
            return self._in_memory[index]
        example = load_file(self._paths[index])
        self._free_bytes -= sum(values.nbytes for values in example.values())
        if self._free_bytes > 0:
            self._in_memory[index] = example
        return example


UNKNOWN = -1
"""The target of a frame that is left out of the loss."""


def expand_to_frames(values: Array, times: Array, n_frames: int, rate: float) -> Array:
    """Return for each frame the value of its section, given the sections' `times`."""
    return values[np.searchsorted(times[1:-1], np.arange(n_frames) / rate)]


def compute_distances(times: Array, n_frames: int, rate: float) -> Array:
    """Return each frame's distance in seconds to the nearest of some times, infinite if none."""
    frames = np.arange(n_frames) / rate
    padded_times = np.concatenate(([-np.inf], np.sort(times), [np.inf]))
    after = np.searchsorted(padded_times, frames)
    return np.minimum(padded_times[after] - frames, frames - padded_times[after - 1])


def make_interval_targets(intervals: list[list[float]], n_frames: int, rate: float) -> Array:
    """Return 1 for each frame inside one of the sorted, disjoint `intervals`, and otherwise 0."""
    return np.searchsorted(np.ravel(intervals), np.arange(n_frames) / rate, side="right") % 2


def make_gaussian_targets(times: Array, n_frames: int, rate: float, sigma: float) -> Array:
    """Return a Gaussian of `sigma` seconds around each time, 1 at its centre."""
    return np.exp(-0.5 * (compute_distances(times, n_frames, rate) / sigma) ** 2).astype(np.float32)
