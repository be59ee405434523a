"""Training the voice stage of `structure-nn`, on excerpts with known voice activity."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from msaf_skip.audio.spectra import CHROMA_RATE, N_MELS, mix_log_spectra
from msaf_skip.datasets.layout import Track
from msaf_skip.networks.structure import StructureModel
from msaf_skip.training.examples import (
    Example,
    load_cached_spectra,
    make_interval_targets,
    read_voice_labels,
)
from msaf_skip.training.loop import to_device_tensors
from msaf_skip.training.methods import Schedule
from msaf_skip.training.stages.ensemble import draw_shifted_bands
from msaf_skip.util.types import Array

_EXCERPT_FRAMES = 208  # 19 s
_MAX_TIME_STRETCH = 1.2
_MIX_PROBABILITY = 0.4
_MAX_MASKED_BANDS = 10
# The loss weights of the voice and the speech output, and of their positive frames.
_OUTPUT_WEIGHTS, _POSITIVE_WEIGHTS = (1.0, 0.5), (1.0, 3.0)


def build_example(track: Track, level: str) -> Example:
    labels = read_voice_labels(track)
    if labels is None or track.audio is None:
        return {}
    mel = np.asarray(load_cached_spectra(track.audio).mel, np.float16)
    if len(mel) <= 2 * _EXCERPT_FRAMES * _MAX_TIME_STRETCH + 4:
        return {}
    targets = [
        make_interval_targets(intervals, len(mel) // 2, CHROMA_RATE)
        for intervals in (labels.sung, labels.spoken)
    ]
    return {"mel": mel, "targets": np.column_stack(targets).astype(np.int8)}


def compute_batch_loss(
    network: StructureModel,
    examples: Sequence[Example],
    schedule: Schedule,
    rng: np.random.Generator,
) -> torch.Tensor:
    excerpts = [_draw_excerpt(examples, rng) for _ in range(schedule.batch_size)]
    instrumentals = [mel for mel, targets in excerpts if not targets.any()]
    augmented = [_augment_excerpt(*excerpt, instrumentals, rng) for excerpt in excerpts]
    arrays = (np.array(column, np.float32) for column in zip(*augmented, strict=True))
    mel, targets = to_device_tensors(network.voice, *arrays)
    return functional.binary_cross_entropy_with_logits(
        network.voice(mel).float(),
        targets,
        mel.new_tensor(_OUTPUT_WEIGHTS),
        pos_weight=mel.new_tensor(_POSITIVE_WEIGHTS),
    )


def _draw_excerpt(examples: Sequence[Example], rng: np.random.Generator) -> tuple[Array, Array]:
    """Return the log-mel and the targets of an excerpt, time-stretched and shifted in frequency."""
    song = examples[int(rng.integers(len(examples)))]
    offsets = np.arange(2 * _EXCERPT_FRAMES + 1) * _MAX_TIME_STRETCH ** rng.uniform(-1, 1)
    start = rng.integers(2 * len(song["targets"]) - 1 - int(offsets[-1]))
    frames = start + np.rint(offsets).astype(int)
    mel = song["mel"][frames].take(draw_shifted_bands(rng), axis=1).astype(np.float32)
    return mel, song["targets"][frames[1::2] // 2]


def _augment_excerpt(
    mel: Array, targets: Array, instrumentals: Sequence[Array], rng: np.random.Generator
) -> tuple[Array, Array]:
    """Mix in another excerpt's instruments, scale the dynamics, and mask some bands."""
    if instrumentals and rng.random() < _MIX_PROBABILITY:
        interference = instrumentals[int(rng.integers(len(instrumentals)))] + rng.uniform(
            -0.2, 0.04
        )
        mel = mix_log_spectra(mel, interference)
        targets = targets * [1, 0]  # Talk over music is not `speech`
    mel = mel * np.float32(rng.uniform(0.8, 1.15))
    first_band = rng.integers(N_MELS)
    mel[:, first_band : first_band + rng.integers(_MAX_MASKED_BANDS)] = 0
    return mel, targets
