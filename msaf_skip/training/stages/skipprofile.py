"""The training examples and the loss of `skipprofile-nn`: windows sampled as in the paper."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from msaf_skip.annotations.jams_files import read_references
from msaf_skip.datasets.layout import Track
from msaf_skip.detectors.skipprofile_nn import TARGET_BINS, WINDOW_BINS, build_network_input
from msaf_skip.errors import MsafSkipError
from msaf_skip.networks.paper import FeedForward
from msaf_skip.segmentation import Segmentation
from msaf_skip.skips.histogram import BIN_RATE, SkipProfile
from msaf_skip.skips.profile import read_profile
from msaf_skip.training.examples import Example
from msaf_skip.training.methods import Schedule

NEGATIVES_PER_SONG = 1000
_POSITIVE_OFFSETS = np.arange(TARGET_BINS) - TARGET_BINS // 2
# The paper trained on 100 songs. With more, that much dropout only underfits.
_PAPER_DROPOUT, _PAPER_SONG_COUNT = 0.5, 100
_WINDOWS_PER_DRAW = 4


def build_example(track: Track, level: str) -> Example:
    return build_profile_example(*read_annotated_profile(track, level))


def read_annotated_profile(track: Track, level: str) -> tuple[SkipProfile, Segmentation]:
    """Return a track's profile, as long as its reference, and the reference's sections."""
    if track.skip_profile is None or track.reference is None:
        raise MsafSkipError(f"{track.root}: {track.id} needs both a skip profile and a reference")
    levels = read_references(track.reference)
    if level not in levels:
        raise MsafSkipError(f"{track.reference}: no {level} level, only {', '.join(levels)}")
    profile, name = read_profile(track.skip_profile), str(track.skip_profile)
    return profile.fitted_to(levels[level].duration, name), levels[level]


def build_profile_example(profile: SkipProfile, sections: Segmentation) -> Example:
    """Select the 21 windows within 1 s of each boundary, and 1000 others at random.

    `logit_offset` is the log of the factor by which that raises the odds of a positive. A profile
    that the network would not be run on gives an empty example.
    """
    signal = build_network_input(profile)
    if not signal.any():
        return {}
    bins = np.arange(len(signal) - WINDOW_BINS + 1)
    boundaries = np.rint(sections.times[1:-1] * BIN_RATE).astype(int)
    is_positive = np.isin(bins, boundaries[:, None] + _POSITIVE_OFFSETS)
    # Seeded by the song alone, so that a cached example serves every training seed.
    negatives = np.random.default_rng(len(bins)).permutation(bins[~is_positive])
    starts = np.concatenate((bins[is_positive], negatives[:NEGATIVES_PER_SONG]))
    return {
        "signal": signal,
        "starts": starts,
        "targets": is_positive[starts].astype(np.float32),
        "logit_offset": np.log([max(len(negatives) / NEGATIVES_PER_SONG, 1)], dtype=np.float32),
    }


def compute_batch_loss(
    network: FeedForward, examples: Sequence[Example], schedule: Schedule, rng: np.random.Generator
) -> torch.Tensor:
    """Return the cross-entropy on random windows, corrected for the undersampling of negatives."""
    n_windows = 1 if schedule.plain else _WINDOWS_PER_DRAW
    draws = []
    for index in rng.integers(len(examples), size=-(-schedule.batch_size // n_windows)):
        song = examples[index]
        rows = rng.integers(len(song["starts"]), size=n_windows)
        windows = sliding_window_view(song["signal"], WINDOW_BINS)[song["starts"][rows]]
        draws.append((windows, song["targets"][rows], song["logit_offset"].repeat(n_windows)))
    inputs, targets, offsets = (
        torch.from_numpy(np.concatenate(arrays)).to(network.first.weight.device)
        for arrays in zip(*draws, strict=True)
    )
    dropout = _PAPER_DROPOUT * (1 if schedule.plain else min(1, _PAPER_SONG_COUNT / len(examples)))
    for layer in network.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = dropout
    return torch.nn.functional.binary_cross_entropy_with_logits(network(inputs) + offsets, targets)
