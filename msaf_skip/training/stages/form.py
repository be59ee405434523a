"""Training the form stage of `structure-nn`, on the bars that the ensemble finds in each song."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from msaf_skip.annotations.intervals import UNANNOTATED
from msaf_skip.annotations.jams_files import read_references
from msaf_skip.audio.spectra import CHROMA_RATE
from msaf_skip.datasets.layout import Track
from msaf_skip.detectors.registry import find_detector
from msaf_skip.detectors.structure.bar_features import (
    BAR_WIDTHS,
    PAIR_WIDTHS,
    average_per_bar,
    compute_form_inputs,
)
from msaf_skip.detectors.structure.inference import infer_frames, infer_voice
from msaf_skip.detectors.weights import open_weights
from msaf_skip.networks.structure import StructureModel
from msaf_skip.segmentation import FUNCTIONS
from msaf_skip.training.examples import Example, load_frame_features, load_track_spectra
from msaf_skip.training.loop import to_device_tensors
from msaf_skip.training.methods import Schedule
from msaf_skip.training.stages.ensemble import LABEL_WEIGHTS, get_frame_functions
from msaf_skip.util.types import Array

_MAX_BARS = 176  # The cost grows with their square
_POSITIVE_WEIGHT = 1.5
_LABEL_WEIGHT, _PAIR_WEIGHT = 0.3, 0.6
_MAX_DRAWS = 128
_FEATURE_DROPOUT = {"chroma": 0.4, "mel": 0.2, "timbre": 0.15}
_BAR_NOISE, _PAIR_GAIN_DEVIATION = 0.1, 0.2


def build_example(track: Track, level: str, weights: Path) -> Example:
    if track.reference is None:
        return {}
    reference = read_references(track.reference)[level]
    spectra, inputs = load_track_spectra(track), load_frame_features(track)
    inputs = {name: values.astype(np.float32) for name, values in inputs.items()}
    earlier = open_weights(find_detector("structure-nn"), weights)
    logits = infer_frames(spectra, inputs, infer_voice(spectra, earlier, "cpu"), earlier, "cpu")[0]
    edges, bars, pairs = compute_form_inputs(spectra, inputs, logits)
    functions = get_frame_functions(track, reference, len(logits))[:, None] == np.arange(
        len(FUNCTIONS)
    )
    edges, inner = edges[: _MAX_BARS + 1], reference.times[1:-1] * CHROMA_RATE
    sections = np.searchsorted(inner, (edges[:-1] + edges[1:]) / 2)
    letters = [name.rstrip("'") for name in reference.letters or reference.labels]
    bars, pairs = bars[:_MAX_BARS], pairs[:_MAX_BARS, :_MAX_BARS]
    targets = {
        "starts": np.isin(np.arange(len(sections)), np.abs(inner[:, None] - edges).argmin(axis=1)),
        "labels": average_per_bar(functions[: edges[-1]], edges),
        "groups": np.column_stack((np.unique(letters, return_inverse=True)[1][sections], sections)),
        "known": (np.array(reference.labels) != UNANNOTATED)[sections],
    }
    padding = len(bars) - len(sections)
    return {"bars": bars.astype(np.float16), "pairs": pairs.astype(np.float16)} | {
        name: np.concatenate((values, np.zeros((padding, *values.shape[1:]), values.dtype)))
        for name, values in targets.items()
    }


def compute_batch_loss(
    network: StructureModel,
    examples: Sequence[Example],
    schedule: Schedule,
    rng: np.random.Generator,
) -> torch.Tensor:
    songs = [
        _augment_example(song, rng) for song in _draw_bucket(examples, schedule.batch_size, rng)
    ]
    names = ("bars", "pairs", "starts", "labels", "groups", "known")
    tensors = to_device_tensors(
        network.form, *(np.stack([song[name] for song in songs]) for name in names)
    )
    bars, pairs, starts, labels, groups, known = (tensor.float() for tensor in tensors)
    (gains,) = to_device_tensors(network.form, np.stack([song["pair_gains"] for song in songs]))
    outputs = torch.vmap(network.form, randomness="different")(bars, pairs * gains[:, None, None])
    bar_logits, pair_logits = (output.float() for output in outputs)
    boundary_loss = functional.binary_cross_entropy_with_logits(
        bar_logits[:, 1:, 0],
        starts[:, 1:],
        known[:, 1:],
        reduction="sum",
        pos_weight=bars.new_tensor(_POSITIVE_WEIGHT),
    )
    log_probabilities = bar_logits[..., 1:].log_softmax(dim=2)
    label_loss = -(labels * log_probabilities * bars.new_tensor(LABEL_WEIGHTS)).sum()
    known_pairs = (known[:, :, None] * known[:, None])[..., None]
    pair_loss = functional.binary_cross_entropy_with_logits(
        pair_logits, (groups[:, :, None] == groups[:, None]).float(), known_pairs
    )
    return (boundary_loss + _LABEL_WEIGHT * label_loss) / known.numel() + _PAIR_WEIGHT * pair_loss


def _draw_bucket(
    examples: Sequence[Example], batch_size: int, rng: np.random.Generator
) -> list[Example]:
    """Draw up to `batch_size` examples with the same padded bar count, by rejection sampling."""
    candidates = (examples[index] for index in rng.integers(len(examples), size=_MAX_DRAWS))
    first = next(candidates)
    matching = (song for song in candidates if len(song["bars"]) == len(first["bars"]))
    return [first, *islice(matching, batch_size - 1)]


def _augment_example(song: Example, rng: np.random.Generator) -> Example:
    """Add noise to the features and drop whole groups of them, so that none is relied on."""
    dropped = {name for name, rate in _FEATURE_DROPOUT.items() if rng.random() < rate}
    if "timbre" in dropped:  # As with chroma alone
        dropped |= {"mel", "voice"}

    def build_mask(widths: dict[str, int]) -> Array:
        return np.repeat([name not in dropped for name in widths], list(widths.values()))

    bars = song["bars"]
    bars = bars + _BAR_NOISE * rng.standard_normal(bars.shape, np.float32) * (bars != 0)
    gains = rng.lognormal(0, _PAIR_GAIN_DEVIATION, song["pairs"].shape[2]) * build_mask(PAIR_WIDTHS)
    return song | {"bars": bars * build_mask(BAR_WIDTHS), "pair_gains": gains.astype(np.float32)}
