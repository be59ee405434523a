"""The training of the `listeners` stage of `structure-skip-nn`. The audio stages are frozen."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from msaf_skip.datasets.layout import Track
from msaf_skip.detectors.structure.structure_skip_nn import STRIDE, compute_skip_features
from msaf_skip.networks.structure import FusionModel
from msaf_skip.skips.histogram import BIN_RATE
from msaf_skip.training.examples import Example, make_gaussian_targets
from msaf_skip.training.methods import Schedule
from msaf_skip.training.stages.skipprofile import read_annotated_profile
from msaf_skip.util.types import Array

_EXCERPT_BINS = 600 * STRIDE
_TARGET_SIGMA_SECONDS = 0.4
_MIN_THINNED_SKIPS = 200


def build_example(track: Track, level: str) -> Example:
    profile, sections = read_annotated_profile(track, level)
    n_outputs = -(-len(profile.skips) // STRIDE)
    target = make_gaussian_targets(
        sections.times[1:-1], n_outputs, BIN_RATE / STRIDE, _TARGET_SIGMA_SECONDS
    )
    return {"skips": np.rint(profile.skips).astype(np.int64), "target": target}


def compute_batch_loss(
    network: FusionModel, examples: Sequence[Example], schedule: Schedule, rng: np.random.Generator
) -> torch.Tensor:
    indices = rng.integers(len(examples), size=schedule.batch_size)
    excerpts = [_draw_excerpt(examples[index], rng) for index in indices]
    device = network.listeners.output.weight.device
    features, target, mask = (
        torch.from_numpy(np.stack(arrays)).to(device) for arrays in zip(*excerpts, strict=True)
    )
    # With the prior log odds added, the network's own output is the log likelihood ratio.
    prior = ((target * mask).sum() / mask.sum().clamp(min=1)).logit(eps=1e-3)
    return functional.binary_cross_entropy_with_logits(
        network.listeners(features) + prior, target, mask
    )


def _draw_excerpt(song: Example, rng: np.random.Generator) -> tuple[Array, Array, Array]:
    """Return three minutes of features, targets and mask. Half are thinned to fewer streams."""
    skips = song["skips"]
    if rng.random() < 0.5 and skips.sum() > _MIN_THINNED_SKIPS:
        skips = rng.binomial(skips, (_MIN_THINNED_SKIPS / skips.sum()) ** rng.random())
    features = compute_skip_features(skips)
    start = int(rng.integers(max(features.shape[1] - _EXCERPT_BINS, 0) // STRIDE + 1))
    outputs = start + np.arange(_EXCERPT_BINS // STRIDE)
    padded = np.pad(features[:, start * STRIDE :], ((0, 0), (0, _EXCERPT_BINS)))[:, :_EXCERPT_BINS]
    mask = (outputs * STRIDE < features.shape[1]).astype(np.float32)
    return padded, song["target"].take(outputs, mode="clip"), mask
