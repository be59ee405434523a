"""Training the paper's CNN. Its three ids share all of this, so that only their data differ."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from msaf_skip.annotations.jams_files import read_references
from msaf_skip.audio.spectra import MEL_RATE, N_MELS
from msaf_skip.datasets.layout import Track
from msaf_skip.detectors.audio_nn import STRIDE, WINDOW, pad_with_noise
from msaf_skip.networks.paper import Cnn
from msaf_skip.training.examples import (
    Example,
    compute_distances,
    load_cached_spectra,
    make_gaussian_targets,
)
from msaf_skip.training.loop import to_device_tensors
from msaf_skip.training.methods import Schedule
from msaf_skip.training.weak_labels import get_weak_label_path, read_weak_labels
from msaf_skip.util.types import Array

_EXCERPTS = 8
_SIGMA_SECONDS = 0.35
_POSITIVE_WEIGHT = 3
_DROPOUT = 0.1


def build_example(track: Track, level: str) -> Example:
    """Return an annotated song, every frame of which counts."""
    assert track.reference
    mel = _load_mel(track)
    return _assemble_example(
        mel, read_references(track.reference)[level].times[1:-1], np.ones(len(mel))
    )


def build_weak_example(track: Track, level: str) -> Example:
    """Return a song in which only the frames with confident weak labels count."""
    mel, labels = _load_mel(track), read_weak_labels(get_weak_label_path(track))
    known = compute_distances(labels.boundaries, len(mel), MEL_RATE) < 3 * _SIGMA_SECONDS
    for start, end in labels.negatives:
        known[round(start * MEL_RATE) : round(end * MEL_RATE)] = True
    return _assemble_example(mel, labels.boundaries, known)


def compute_batch_loss(
    network: Cnn, examples: Sequence[Example], schedule: Schedule, rng: np.random.Generator
) -> torch.Tensor:
    n_excerpts = min(schedule.batch_size, _EXCERPTS)
    songs = [examples[index] for index in rng.integers(len(examples), size=n_excerpts)]
    n_windows = schedule.batch_size // n_excerpts
    excerpts = [_draw_excerpt(song, n_windows, rng, plain=schedule.plain) for song in songs]
    mel, target, weight = to_device_tensors(network, *map(np.stack, zip(*excerpts, strict=True)))
    logits = network(mel, 0 if schedule.plain else _DROPOUT).float()
    negative, positive = functional.log_softmax(logits, dim=2).unbind(dim=2)
    losses = -(1 - target) * negative - _POSITIVE_WEIGHT * target * positive
    return (losses * weight).sum() / weight.sum().clamp(min=1)


def _load_mel(track: Track) -> Array:
    assert track.audio
    return np.asarray(load_cached_spectra(track.audio).mel, np.float16)


def _assemble_example(mel: Array, boundaries: Array, known: Array) -> Example:
    target = make_gaussian_targets(boundaries, len(mel), MEL_RATE, _SIGMA_SECONDS)
    return {"mel": pad_with_noise(mel), "target": target, "weight": known.astype(np.float32)}


def _draw_excerpt(
    song: Example, n_windows: int, rng: np.random.Generator, *, plain: bool
) -> tuple[Array, Array, Array]:
    """Return adjacent windows and their targets: unless `plain`, time-stretched and equalized."""
    n_frames = len(song["target"])
    # Half of the excerpts contain a boundary, or single windows would rarely be positive.
    probabilities = (
        song["weight"] * (song["target"] if not plain and rng.random() < 0.5 else 1) + 1e-9
    )
    anchor = np.searchsorted(np.cumsum(probabilities), rng.random() * probabilities.sum())
    steps = (
        np.arange(WINDOW + STRIDE * (n_windows - 1))
        - WINDOW // 2
        - STRIDE * rng.integers(n_windows)
    )
    frames = np.rint(anchor + steps * (1 if plain else rng.uniform(0.85, 1.15))).astype(int)
    centers = frames[WINDOW // 2 :: STRIDE][:n_windows]
    mel = song["mel"].take(frames + WINDOW // 2, axis=0, mode="clip").astype(np.float32)
    if not plain:
        tone = np.interp(np.arange(N_MELS), np.linspace(0, N_MELS, 6), rng.normal(0, 0.05, 6))
        mel = np.maximum(mel + (tone + rng.normal(0, 0.04)).astype(np.float32), 0)
    inside = (centers >= 0) & (centers < n_frames)
    return (
        mel,
        song["target"].take(centers, mode="clip"),
        song["weight"].take(centers, mode="clip") * inside,
    )
