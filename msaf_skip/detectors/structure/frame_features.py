"""The frame-level inputs and outputs of `structure-nn`'s ensemble and rhythm stages.

Their layers are 3-tap dilated convolutions whose offsets depend on the song: a number of steps, a
multiple of the bar length, or the lag of a repetition. Gather indices give the offsets.
"""

from collections.abc import Sequence
from itertools import chain

import numpy as np
from scipy import ndimage

from msaf_skip.audio.spectra import CHROMA_RATE, FINE_RATE, N_FINE_BANDS, N_MELS, Spectra
from msaf_skip.detectors.structure import self_similarity
from msaf_skip.detectors.structure.self_similarity import (
    BLOCK_FRAMES,
    REPETITION_FEATURE_COUNT,
    normalize_features,
)
from msaf_skip.segmentation import FUNCTIONS
from msaf_skip.util.types import Array

_NOVELTY_BARS = (0.25, 0.5, 1, 2, 4, 8)
_LAG_BARS = (1, 2, 4, 8)
NOVELTY_FEATURE_COUNT = len(_NOVELTY_BARS)
"""The leading columns of the harmony and the timbre group, which are novelty curves."""
_LOCAL_FEATURE_COUNT = NOVELTY_FEATURE_COUNT + 2 * len(_LAG_BARS) + 2

FEATURE_WIDTHS = {
    "position": 9,
    "chroma": 26,
    "harmony": _LOCAL_FEATURE_COUNT + REPETITION_FEATURE_COUNT,
    "timbre": 2 * _LOCAL_FEATURE_COUNT + REPETITION_FEATURE_COUNT + 1,
    "mel": 2 * N_MELS,
}
"""The feature groups. The last two are zero when only chroma is known."""


def compute_frame_features(mel: Array | None, chroma: Array) -> dict[str, Array]:
    """Return the groups of `FEATURE_WIDTHS`, the bar length `bar` and the `repeats` lags."""
    n_frames = len(chroma)
    padding = ((0, -n_frames % BLOCK_FRAMES), (0, 0))
    chroma = np.pad(chroma, padding, mode="edge")
    harmony = compute_harmony_features(chroma)
    groups = {
        name: np.zeros((len(chroma), width), np.float32) for name, width in FEATURE_WIDTHS.items()
    }
    if mel is None:
        onsets = normalize_features(np.maximum(np.diff(chroma, axis=0, prepend=chroma[:1]), 0))
    else:
        mel = np.pad(mel, ((0, 2 * len(chroma) - len(mel)), (0, 0)), mode="edge")
        timbre, onsets = compute_timbre_features(mel), compute_onset_features(mel)
    bar, clarity = self_similarity.estimate_bar_lengths(np.hstack((harmony, onsets)))
    repetition, lags = self_similarity.compute_repetition_features(
        self_similarity.compute_block_similarity(harmony)
    )
    groups["harmony"] = np.hstack(
        (_compute_local_features(harmony, bar), _upsample_blocks(repetition))
    )
    if mel is not None:
        repetition, _ = self_similarity.compute_repetition_features(
            self_similarity.compute_block_similarity(timbre)
        )
        has_audio = np.ones((len(bar), 1))
        groups["timbre"] = np.hstack(
            (
                _compute_local_features(timbre, bar),
                _compute_local_features(onsets, bar),
                _upsample_blocks(repetition),
                has_audio,
            )
        )
        groups["mel"] = 4 * (mel - np.median(mel[::8], axis=0)).reshape(len(chroma), -1)
    groups["chroma"] = np.hstack(
        (_rotate_to_tonic(normalize_chroma(chroma)), _compute_chroma_energy(chroma))
    )
    groups["position"] = _encode_position(n_frames, bar, clarity)
    groups |= {"bar": bar, "repeats": lags.repeat(BLOCK_FRAMES, axis=0)}
    return {name: values[:n_frames].astype(np.float32) for name, values in groups.items()}


def compute_harmony_features(chroma: Array) -> Array:
    return normalize_features(_smooth_frames(normalize_chroma(chroma)))


def _smooth_frames(frames: Array) -> Array:
    return ndimage.convolve1d(frames, [0.25, 0.5, 0.25], axis=0)


def normalize_chroma(chroma: Array) -> Array:
    """Scale bass and treble chroma to about unit length each, so that their scale is irrelevant."""
    halves = chroma.reshape(-1, 2, 12)
    lengths = np.linalg.norm(halves, axis=2, keepdims=True)
    # A fraction of the mean length prevents amplifying near silence.
    return (halves / (lengths + 0.2 * lengths.mean(axis=0) + 1e-6)).reshape(-1, 24)


def _compute_chroma_energy(chroma: Array) -> Array:
    totals = chroma.reshape(-1, 2, 12).sum(axis=2)
    return np.tanh(2 * (totals / (totals.mean(axis=0) + 1e-6) - 1))


def _rotate_to_tonic(normalized: Array) -> Array:
    """Rotate chroma to start at the estimated tonic, and subtract the typical value, 0.18."""
    halves = normalized.reshape(-1, 2, 12)
    bass, treble = halves.mean(axis=0)
    # The tonic and, slightly less, its fifth are the most frequent pitch classes.
    tonic = np.argmax(bass + treble + 0.7 * np.roll(treble, -7))
    return 2 * (np.roll(halves, -tonic, axis=2).reshape(-1, 24) - 0.18)


def compute_cepstrum(log_spectra: Array) -> Array:
    """Return the orthonormal DCT-II of each row. `scipy.fft.dct` would leave threads behind."""
    bands = np.arange(log_spectra.shape[1])
    basis = np.cos(np.pi * np.outer(bands + 0.5, bands) / len(bands))
    return log_spectra @ (basis / np.linalg.norm(basis, axis=0)).astype(np.float32)


def compute_timbre_features(mel: Array) -> Array:
    cepstrum = _smooth_frames(compute_cepstrum(mel)[:, :32])[::2]
    # Whitened only in part, so that loudness and brightness still count the most.
    return normalize_features(cepstrum / (cepstrum.std(axis=0) + 1e-3) ** 0.7)


def compute_onset_features(mel: Array) -> Array:
    flux = np.maximum(np.diff(mel, axis=0, prepend=mel[:1]), 0)
    return normalize_features(_smooth_frames(flux.reshape(len(mel), 8, -1).sum(axis=2))[::2])


def _compute_local_features(features: Array, bar: Array) -> Array:
    """Return the novelty curves, and the similarity of each frame to those `_LAG_BARS` away."""
    frames = np.arange(len(features))
    widths = [np.rint(bar * bars).astype(int) for bars in _NOVELTY_BARS]
    lags = [sign * np.rint(bar * bars).astype(int) for bars in _LAG_BARS for sign in (-1, 1)]
    lag_similarities = [
        np.einsum("ij,ij->i", features, features.take(frames + lag, 0, mode="clip"))
        for lag in (-1, -2, *lags)
    ]
    return np.column_stack(
        [2 * curve for curve in self_similarity.compute_novelty(features, widths)]
        + lag_similarities
    )


def _upsample_blocks(by_block: Array) -> Array:
    following = np.vstack((by_block[1:], by_block[-1:]))
    normalized = np.arange(BLOCK_FRAMES, dtype=np.float32)[:, None] / BLOCK_FRAMES
    return 2 * (by_block[:, None] + (following - by_block)[:, None] * normalized).reshape(
        -1, by_block.shape[1]
    )


def _encode_position(n_frames: int, bar: Array, clarity: Array) -> Array:
    elapsed = np.arange(len(bar)) / CHROMA_RATE
    remaining = np.maximum(n_frames / CHROMA_RATE - elapsed, 0)
    proximity = [
        np.exp(-seconds / scale) for seconds in (elapsed, remaining) for scale in (3, 15, 60)
    ]
    # A typical bar lasts 21 frames, or 2 s.
    return np.column_stack(
        (*proximity, np.linspace(-1, 1, len(bar)), 2 * np.log2(bar / 21), np.tanh(clarity / 2))
    )


Dilation = tuple[str, float]
"""A unit ("steps", "bars" or "repeats") and an amount: for repeats, the first of two columns."""


def build_gather_indices(
    dilations: Sequence[Dilation], lags: Array, lengths: Sequence[int]
) -> Array:
    """Return for each dilation the index of every step and its two taps: (dilations, 3 * steps).

    The steps are those of concatenated songs of these `lengths`. A tap outside its song points to
    the zero padding after the last step. `lags` has each step's bar length and then its
    repetition lags, in steps.
    """
    ends = np.cumsum(lengths).repeat(lengths)
    starts = ends - np.repeat(lengths, lengths)
    steps = np.arange(len(lags))
    indices = np.empty((len(dilations), len(lags), 3), np.int64)
    indices[:, :, 0] = steps
    for row, (unit, amount) in zip(indices, dilations, strict=True):
        for side, sign in ((1, -1), (2, 1)):
            lag = sign * amount * (lags[:, 0].astype(float) if unit == "bars" else np.ones(1))
            if unit == "repeats":
                lag = lags[:, side + int(amount)]
            neighbors = steps + np.rint(lag).astype(int)
            row[:, side] = np.where(
                (neighbors >= starts) & (neighbors < ends), neighbors, len(steps)
            )
    return indices.reshape(len(dilations), -1)


STRUCTURAL, EXTENDED, DOWNBEAT, FIRST_FUNCTION = range(4)
"""The columns of the ensemble's output."""
VOICE = FIRST_FUNCTION + len(FUNCTIONS)

STEP_FRAMES = 2
TOKEN_STEPS = 16
DILATION_GROUPS: tuple[tuple[Dilation, ...], ...] = (
    (("steps", 1), ("steps", 1), ("bars", 0.25), ("bars", 0.5), ("bars", 1)),
    (("bars", 2), ("bars", 4), ("repeats", 0), ("steps", 2)),
    (("bars", 1), ("bars", 8), ("repeats", 2), ("bars", 3)),
    (("bars", 4), ("steps", 5), ("steps", 1)),
)
"""Each layer's dilation. Global attention runs between the groups."""
DILATIONS = tuple(dict.fromkeys(chain(*DILATION_GROUPS)))


def pack_sequences(songs: Sequence[dict[str, Array]]) -> tuple[list[Array], Array]:
    """Concatenate songs' `compute_frame_features` into the ensemble's inputs.

    Each song is padded to a whole number of tokens. Also return the indices of the real frames.
    """
    lengths = np.array([len(song["bar"]) for song in songs])
    n_tokens = -(-lengths // (STEP_FRAMES * TOKEN_STEPS))
    sizes = n_tokens * TOKEN_STEPS * STEP_FRAMES
    starts = np.cumsum(sizes) - sizes

    def concatenate_features(*names: str) -> Array:
        rows = [np.column_stack([song[name] for name in names]) for song in songs]
        frames = np.zeros((sizes.sum(), rows[0].shape[1]), rows[0].dtype)
        for start, values in zip(starts, rows, strict=True):
            frames[start : start + len(values)] = values
        return frames

    lags = concatenate_features("bar", "repeats")[::STEP_FRAMES] / STEP_FRAMES
    song_indices = np.repeat(np.arange(len(songs)), n_tokens)
    inputs = [
        concatenate_features(*FEATURE_WIDTHS).reshape(len(lags), -1),
        build_gather_indices(DILATIONS, lags, (n_tokens * TOKEN_STEPS).tolist()),
        song_indices[:, None] == song_indices,
    ]
    return inputs, np.concatenate(
        [offset + np.arange(n) for offset, n in zip(starts, lengths, strict=True)]
    )


RHYTHM_RATE = FINE_RATE / 2
RHYTHM_STEPS_PER_FRAME = round(RHYTHM_RATE / CHROMA_RATE)
RHYTHM_DILATIONS: tuple[Dilation, ...] = (
    ("steps", 1), ("steps", 2), ("steps", 5), ("bars", 0.25), ("bars", 1), ("steps", 11),
    ("bars", 0.5), ("bars", 2), ("steps", 23), ("bars", 0.125), ("bars", 0.75), ("bars", 4),
    ("bars", 1), ("steps", 1),
)  # fmt: skip

_TONAL_BANDS = 16
_CHORD_FRAMES = (1, 2, 4, 8)
RHYTHM_FEATURE_COUNT = 2 * N_FINE_BANDS + N_FINE_BANDS // 2 + _TONAL_BANDS + 2 * len(_CHORD_FRAMES)


def compute_rhythm_features(spectra: Spectra) -> Array:
    """Return onset and chord-change features at `RHYTHM_RATE`, standardized within the song."""
    fine, mel = spectra.fine, spectra.mel
    assert fine is not None and mel is not None
    onsets = _standardize_features(np.diff(fine, axis=0, prepend=fine[:1])).reshape(
        2 * len(mel), -1
    )
    levels = fine[::2, ::2] + fine[1::2, 1::2]
    flux = np.maximum(np.diff(mel, axis=0, append=mel[-1:]), 0)
    notes = _standardize_features(np.einsum("ijk->ij", flux.reshape(len(mel), _TONAL_BANDS, -1)))
    normalized = normalize_chroma(spectra.chroma)
    chords = [
        curve
        for half in (normalized[:, :12], normalized[:, 12:])
        for curve in self_similarity.compute_novelty(
            half, [np.array(width) for width in _CHORD_FRAMES]
        )
    ]
    # A change between two frames belongs half a frame before the later one.
    frames = np.arange(len(onsets)) / RHYTHM_STEPS_PER_FRAME + 0.5
    differences = [
        np.interp(frames, np.arange(len(curve)), curve - curve.mean()) for curve in chords
    ]
    return np.hstack(
        (
            onsets,
            2 * (levels - np.median(levels[::16], axis=0)),
            notes.repeat(2, axis=0),
            _standardize_features(np.column_stack(differences)),
        ),
        dtype=np.float32,
    )


def build_rhythm_indices(bars: Sequence[Array]) -> Array:
    """Return the gather indices of concatenated songs, given each step's bar length in frames."""
    lags = np.concatenate(bars)[:, None] * RHYTHM_STEPS_PER_FRAME
    return build_gather_indices(RHYTHM_DILATIONS, lags, [len(values) for values in bars])


def _standardize_features(differences: Array) -> Array:
    deviation = np.sqrt(np.einsum("ij,ij->j", differences, differences) / len(differences))
    return differences / (deviation + 0.3 * deviation.mean() + 2e-3)
