"""Training an ensemble member of `structure-nn`: boundaries, labels and voice activity."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import ndimage
from torch.nn import functional

from msaf_skip.annotations.intervals import UNANNOTATED
from msaf_skip.annotations.jams_files import read_references
from msaf_skip.audio.spectra import CHROMA_RATE, N_MELS
from msaf_skip.datasets.layout import Track
from msaf_skip.detectors.structure.frame_features import (
    DOWNBEAT,
    EXTENDED,
    FIRST_FUNCTION,
    STRUCTURAL,
    VOICE,
    pack_sequences,
)
from msaf_skip.detectors.structure.labeling import IS_SUNG
from msaf_skip.networks.structure import EnsembleMember, StructureModel
from msaf_skip.segmentation import FUNCTIONS, Segmentation, map_label_to_function
from msaf_skip.training.examples import (
    UNKNOWN,
    Example,
    expand_to_frames,
    load_frame_features,
    make_gaussian_targets,
    make_interval_targets,
    read_annotated_beats,
    read_voice_labels,
)
from msaf_skip.training.loop import to_device_tensors
from msaf_skip.training.methods import Schedule
from msaf_skip.util.types import Array

LABEL_WEIGHTS = tuple(1.5 if name in ("pre-chorus", "bridge") else 1.0 for name in FUNCTIONS)
"""Rare labels have a higher loss weight, or they would never be predicted."""

_SIGMA_SECONDS = 0.2
_DOWNBEAT_SIGMA_SECONDS = 0.1
# Each binary column's weight in the loss, and the weight of its positive frames.
_COLUMNS = {STRUCTURAL: (1.0, 3.0), EXTENDED: (0.4, 3.0), DOWNBEAT: (0.15, 1.0), VOICE: (0.12, 1.0)}
_FUNCTION_WEIGHT = 0.12
_MAX_REST_FRAMES = round(6 * CHROMA_RATE)  # Within a sung section
_MAX_BAND_SHIFT = 3
_FEATURE_DROPOUT = {"mel": 0.2, "chroma": 0.3, "timbre": 0.08}


def build_example(track: Track, level: str) -> Example:
    inputs = load_frame_features(track)
    n_frames = len(inputs["bar"])
    unknown: Array = np.full(n_frames, UNKNOWN, np.int8)
    structural = extended = bars = voice = singing = functions = unknown
    if track.reference:
        levels = read_references(track.reference)
        structural = _make_boundary_targets(levels[level], n_frames)
        functions = get_frame_functions(track, levels[level], n_frames)
        # Without phrase annotations, only the section boundaries are known phrase boundaries.
        extended = np.where(structural > 0.1, structural, UNKNOWN)
        if "extended" in levels:
            extended = _make_boundary_targets(levels["extended"], n_frames)
    if (downbeats := read_annotated_beats(track).downbeats) is not None:
        bars = make_gaussian_targets(downbeats, n_frames, CHROMA_RATE, _DOWNBEAT_SIGMA_SECONDS)
    if performance := read_voice_labels(track):
        voice = make_interval_targets(performance.sung, n_frames, CHROMA_RATE)
        singing = ndimage.grey_closing(voice, _MAX_REST_FRAMES)
    return inputs | {
        "targets": np.column_stack((structural, extended, bars, voice)).astype(np.float16),
        "functions": functions,
        "singing": np.where(functions == UNKNOWN, singing, UNKNOWN).astype(np.int8),
    }


def get_frame_functions(track: Track, sections: Segmentation, n_frames: int) -> Array:
    """Return each frame's index into `FUNCTIONS`, or `UNKNOWN`."""
    functions = [map_label_to_function(label) for label in sections.labels]
    classes = np.array([FUNCTIONS.index(name) if name else UNKNOWN for name in functions], np.int8)
    performance = read_voice_labels(track)
    if performance and not performance.sung:  # An instrumental melody is not a verse
        classes[IS_SUNG[classes]] = UNKNOWN
    return expand_to_frames(classes, sections.times, n_frames, CHROMA_RATE)


def _make_boundary_targets(sections: Segmentation, n_frames: int) -> Array:
    targets = make_gaussian_targets(sections.times[1:-1], n_frames, CHROMA_RATE, _SIGMA_SECONDS)
    is_gap = np.array(sections.labels) == UNANNOTATED
    return np.where(
        expand_to_frames(is_gap, sections.times, n_frames, CHROMA_RATE), UNKNOWN, targets
    )


def compute_batch_loss(
    network: StructureModel,
    examples: Sequence[Example],
    schedule: Schedule,
    rng: np.random.Generator,
) -> torch.Tensor:
    """Return the loss of the one member that is being trained."""
    (member,) = (member for member in network.members if next(member.parameters()).requires_grad)
    assert isinstance(member, EnsembleMember)
    indices = rng.integers(len(examples), size=schedule.batch_size)
    return _compute_member_loss(
        member, [_augment_example(examples[index], rng) for index in indices]
    )


def _compute_member_loss(member: EnsembleMember, songs: Sequence[Example]) -> torch.Tensor:
    inputs, real_frames = pack_sequences(songs)
    target_arrays = (
        np.concatenate([song[name] for song in songs])
        for name in ("targets", "functions", "singing")
    )
    features, indices, same_song, valid_frames, targets, functions, singing = to_device_tensors(
        member, *inputs, real_frames, *target_arrays
    )
    logits = member(features.float(), indices, same_song)[0].float().index_select(0, valid_frames)
    weights, positive_weights = logits.new_tensor(list(_COLUMNS.values())).T
    losses = functional.binary_cross_entropy_with_logits(
        logits[:, list(_COLUMNS)], targets.float(), reduction="none", pos_weight=positive_weights
    )
    binary_loss = ((losses * (targets >= 0)).mean(dim=0) * weights).sum()
    return binary_loss + _FUNCTION_WEIGHT * _compute_label_loss(
        logits[:, FIRST_FUNCTION:VOICE], functions, singing
    )


def _compute_label_loss(
    logits: torch.Tensor, functions: torch.Tensor, singing: torch.Tensor
) -> torch.Tensor:
    """Cross-entropy. Where only voice activity is known, every label of that kind is correct."""
    probabilities = logits.softmax(dim=1) + 1e-7
    known = functional.nll_loss(
        probabilities.log(),
        functions.long(),
        logits.new_tensor(LABEL_WEIGHTS),
        ignore_index=UNKNOWN,
        reduction="none",
    )
    matches_kind = torch.from_numpy(IS_SUNG).to(logits.device) == singing[:, None]
    kind_likelihood = ((probabilities * matches_kind).sum(dim=1) + (singing == UNKNOWN)).log()
    return (known - kind_likelihood).mean()


def draw_shifted_bands(rng: np.random.Generator) -> Array:
    """Return mel band indices that shift the spectrum up or down by a few bands."""
    shift = rng.integers(-_MAX_BAND_SHIFT, _MAX_BAND_SHIFT + 1)
    return (np.arange(N_MELS) + shift).clip(0, N_MELS - 1)


def _augment_example(song: Example, rng: np.random.Generator) -> Example:
    columns = np.add.outer([0, N_MELS], draw_shifted_bands(rng)).ravel()
    return _drop_feature_groups(song | {"mel": song["mel"].take(columns, axis=1)}, rng)


def _drop_feature_groups(song: Example, rng: np.random.Generator) -> Example:
    """Zero whole feature groups, so that none is relied on."""
    dropped = {name for name, probability in _FEATURE_DROPOUT.items() if rng.random() < probability}
    if "timbre" in dropped:  # Chroma alone does not tell whether anyone sings
        dropped.add("mel")
        song = song | {"singing": np.full_like(song["singing"], UNKNOWN)}
    return song | {name: np.zeros_like(song[name]) for name in dropped}
