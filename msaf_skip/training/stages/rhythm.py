"""Training the rhythm stage of `structure-nn`, on excerpts of the songs whose beats are known."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from msaf_skip.datasets.layout import Track
from msaf_skip.detectors.structure.frame_features import (
    RHYTHM_RATE,
    RHYTHM_STEPS_PER_FRAME,
    build_rhythm_indices,
    compute_rhythm_features,
)
from msaf_skip.networks.structure import StructureModel
from msaf_skip.training.examples import (
    UNKNOWN,
    Example,
    load_cached_spectra,
    load_frame_features,
    make_gaussian_targets,
    read_annotated_beats,
)
from msaf_skip.training.loop import to_device_tensors
from msaf_skip.training.methods import Schedule
from msaf_skip.util.types import Array

_EXCERPT_STEPS = 1280  # 30 s
_SIGMA_SECONDS = 0.025
_WRONG_BAR_PROBABILITY = 0.12
_POSITIVE_WEIGHTS = (2.0, 3.0)


def build_example(track: Track, level: str) -> Example:
    known = read_annotated_beats(track)
    if track.audio is None or known.beats is None:
        return {}
    features = compute_rhythm_features(load_cached_spectra(track.audio))
    targets = [
        np.full(len(features), UNKNOWN)
        if times is None
        else make_gaussian_targets(times, len(features), RHYTHM_RATE, _SIGMA_SECONDS)
        for times in (known.beats, known.downbeats)
    ]
    return {
        "features": features.astype(np.float16),
        "bar": load_frame_features(track)["bar"].repeat(RHYTHM_STEPS_PER_FRAME)[: len(features)],
        "targets": np.column_stack(targets).astype(np.float16),
    }


def compute_batch_loss(
    network: StructureModel,
    examples: Sequence[Example],
    schedule: Schedule,
    rng: np.random.Generator,
) -> torch.Tensor:
    drawn = rng.integers(len(examples), size=schedule.batch_size)
    excerpts = [_draw_excerpt(examples[index], rng) for index in drawn]
    features, targets, indices = to_device_tensors(
        network.rhythm,
        np.concatenate([excerpt["features"] for excerpt in excerpts]),
        np.concatenate([excerpt["targets"] for excerpt in excerpts]),
        build_rhythm_indices([excerpt["bar"] for excerpt in excerpts]),
    )
    lengths = [len(excerpt["bar"]) for excerpt in excerpts]
    logits = network.rhythm(_augment_features(features.float(), lengths, rng), indices).float()
    losses = functional.binary_cross_entropy_with_logits(
        logits, targets.float(), reduction="none", pos_weight=logits.new_tensor(_POSITIVE_WEIGHTS)
    )
    return (losses * (targets >= 0)).mean()


def _draw_excerpt(song: Example, rng: np.random.Generator) -> Example:
    excess_steps = max(len(song["bar"]) - _EXCERPT_STEPS, 0)
    start = np.clip(
        rng.integers(-_EXCERPT_STEPS // 4, excess_steps + _EXCERPT_STEPS // 4), 0, excess_steps
    )
    excerpt = {name: values[start : start + _EXCERPT_STEPS] for name, values in song.items()}
    if rng.random() < _WRONG_BAR_PROBABILITY:  # As after a tempo change, which the estimate lags
        excerpt["bar"] = excerpt["bar"] * np.float32(2 ** rng.uniform(-0.5, 0.5))
    return excerpt


def _augment_features(
    features: torch.Tensor, lengths: list[int], rng: np.random.Generator
) -> torch.Tensor:
    """Apply random gains to each excerpt, and add another excerpt as interference."""
    feature_count = features.shape[1]

    def expand_to_steps(values: Array) -> torch.Tensor:
        return features.new_tensor(values).repeat_interleave(
            torch.tensor(lengths, device=features.device), dim=0
        )

    knots = rng.normal(0, 0.25, (len(lengths), feature_count // 5 + 1)).repeat(5, axis=1)
    gains = np.exp(knots[:, :feature_count]) * (knots[:, :feature_count] > -0.4)
    # Time-reversed, so that the interference has no plausible beat of its own.
    interference = expand_to_steps(
        rng.uniform(-0.4, 0.6, (len(lengths), 1)).clip(0)
    ) * features.flip(0)
    return features * expand_to_steps(gains) + interference
