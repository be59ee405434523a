"""The inputs of the form stage: bar-synchronous features and self-similarity matrices."""

import numpy as np
from scipy import ndimage
from scipy.special import expit

from msaf_skip.audio.spectra import CHROMA_RATE, Spectra
from msaf_skip.detectors.peaks import pick_peaks
from msaf_skip.detectors.structure.frame_features import (
    DOWNBEAT,
    FEATURE_WIDTHS,
    NOVELTY_FEATURE_COUNT,
    STRUCTURAL,
    VOICE,
    compute_cepstrum,
    compute_harmony_features,
    compute_onset_features,
    compute_timbre_features,
    normalize_chroma,
)
from msaf_skip.detectors.structure.self_similarity import normalize_features
from msaf_skip.segmentation import Curve
from msaf_skip.util.types import Array

_BAND_GROUP_COUNT = 8  # Groups of mel bands
_VOICE_POSITIONS = np.array([0.1, 0.35, 0.6, 0.85])  # Fractions of a bar, which reveal a pickup
BAR_WIDTHS = {
    "position": FEATURE_WIDTHS["position"] + 2,
    "chroma": FEATURE_WIDTHS["chroma"],
    "harmony": NOVELTY_FEATURE_COUNT,
    "timbre": NOVELTY_FEATURE_COUNT + 1,
    "mel": 2 * _BAND_GROUP_COUNT,
    "voice": len(_VOICE_POSITIONS),
}
PAIR_WIDTHS = {"position": 1, "harmony": 5, "timbre": 5}
"""The feature groups. Those after "harmony" are zero when only chroma is known."""

_MIN_BAR_RATIO = 0.7  # Of the median bar length
_VOICE_BANDS = slice(8, 50)  # 300 Hz to 4 kHz
_FORMANT_COEFFICIENTS = 10  # Cepstral coefficients, above which only the partials are left
_PHONETIC_COEFFICIENTS = 16
_CHORD_FRAMES = 9  # Faster changes are melody and lyrics
_BUCKET_BARS = 16  # Training batches songs of one padded size.


def compute_form_inputs(
    spectra: Spectra, inputs: dict[str, Array], logits: Array
) -> tuple[Array, Array, Array]:
    """Return the bar edges in frames, and the features of each bar and of each pair of bars.

    `inputs` are from `compute_frame_features`. The features are zero-padded to a multiple of
    `_BUCKET_BARS` bars.
    """
    median_bar_frames = float(np.median(inputs["bar"]))
    # Unmetered music gets bars too, at the local maxima of the downbeat activation.
    starts = Curve(expit(logits[:, [DOWNBEAT, STRUCTURAL]]).sum(axis=1), CHROMA_RATE)
    gap = _MIN_BAR_RATIO * median_bar_frames / CHROMA_RATE
    peaks = pick_peaks(starts, len(logits) / CHROMA_RATE, gap, edge=0.5)
    edges = np.concatenate(([0], np.sort(peaks), [len(logits)]))
    n_bars = len(edges) - 1
    size = -(-n_bars // _BUCKET_BARS) * _BUCKET_BARS
    bars = np.zeros((size, sum(BAR_WIDTHS.values())), np.float32)
    pairs = np.zeros((size, size, sum(PAIR_WIDTHS.values())), np.float32)
    bar_features = np.column_stack(
        _compute_bar_features(spectra, inputs, logits, edges, median_bar_frames)
    )
    pair_features = np.dstack(_compute_pair_features(spectra, edges, round(median_bar_frames)))
    bars[:n_bars, : bar_features.shape[1]] = bar_features
    pairs[:n_bars, :n_bars, : pair_features.shape[2]] = pair_features
    return edges, bars, pairs


def average_per_bar(values: Array, edges: Array) -> Array:
    return np.add.reduceat(values, edges[:-1], dtype=np.float32) / np.diff(edges)[:, None]


def _compute_bar_features(
    spectra: Spectra,
    inputs: dict[str, Array],
    logits: Array,
    edges: Array,
    median_bar_frames: float,
) -> list[Array]:
    starts, lengths = edges[:-1], np.diff(edges)
    present = np.ones(len(starts))
    features = [
        *(inputs["position"][starts], 2 * np.log(lengths / median_bar_frames), present),
        average_per_bar(inputs["chroma"], edges),
        inputs["harmony"][starts, :NOVELTY_FEATURE_COUNT],
    ]
    if spectra.mel is None:
        return features
    mel = spectra.mel[::2]
    flux = np.abs(spectra.mel[1::2] - mel[: len(spectra.mel) // 2])
    features += [inputs["timbre"][starts, :NOVELTY_FEATURE_COUNT], present]
    for scale, frames in ((8, mel), (50, np.resize(flux, mel.shape))):
        levels = (
            average_per_bar(frames, edges).reshape(len(starts), _BAND_GROUP_COUNT, -1).mean(axis=2)
        )
        features.append((scale * (levels - np.median(levels, axis=0))).clip(-3, 3))
    positions = starts[:, None] + np.outer(lengths, _VOICE_POSITIONS).astype(int)
    return [*features, 2 * expit(logits[positions, VOICE]) - 1]


def _compute_pair_features(spectra: Spectra, edges: Array, n_frames: int) -> list[Array]:
    def stack_bar_frames(sequence: Array, shift: int = 0) -> Array:
        frames = edges[:-1, None] + shift + np.arange(n_frames)
        return sequence.take(frames, axis=0, mode="clip").reshape(len(frames), -1)

    def match_best_version(first: Array, versions: list[Array]) -> Array:
        best = np.max([first @ version.T for version in versions], axis=0)
        return np.maximum(best, best.T) * (3 / n_frames)

    def compare_aligned(sequence: Array) -> Array:
        return match_best_version(
            stack_bar_frames(sequence), [stack_bar_frames(sequence, shift) for shift in (-1, 0, 1)]
        )

    def compare_means(sequence: Array) -> Array:
        means = average_per_bar(sequence, edges)
        means /= np.linalg.norm(means, axis=1, keepdims=True) + 0.05
        return 3 * means @ means.T

    harmony = compute_harmony_features(spectra.chroma)
    transposed = [np.roll(harmony.reshape(-1, 2, 12), steps, axis=2) for steps in (1, 2, 3)]
    features = [
        np.ones((len(edges) - 1,) * 2),
        compare_aligned(harmony),
        compare_means(harmony),
        match_best_version(
            stack_bar_frames(harmony), list(map(stack_bar_frames, transposed))
        ),  # For a modulated chorus
        compare_aligned(normalize_features(harmony[:, :12])),
        2 * compare_aligned(_highpass_features(normalize_chroma(spectra.chroma)[:, 12:])),
    ]
    if spectra.mel is None:
        return features
    timbre = compute_timbre_features(spectra.mel)
    cepstrum = compute_cepstrum(spectra.mel[::2, _VOICE_BANDS])
    cepstrum[:, 0] *= np.sqrt(2)  # Its relative scale in the unnormalized DCT, as in training
    melody, phonetics = (
        normalize_features(cepstrum[:, _FORMANT_COEFFICIENTS:]),
        _highpass_features(cepstrum[:, :_PHONETIC_COEFFICIENTS]),
    )
    sequences = timbre, compute_onset_features(spectra.mel), melody, phonetics
    return [*features, compare_means(timbre), *map(compare_aligned, sequences)]


def _highpass_features(frames: Array) -> Array:
    return normalize_features(frames - ndimage.uniform_filter1d(frames, _CHORD_FRAMES, axis=0))
