"""Running the stages of `structure-nn` on audio of any length."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import ndimage
from scipy.special import expit

from msaf_skip.audio.spectra import CHROMA_RATE, FINE_STEPS, Spectra
from msaf_skip.detectors.structure.bar_features import compute_form_inputs
from msaf_skip.detectors.structure.frame_features import (
    FIRST_FUNCTION,
    RHYTHM_STEPS_PER_FRAME,
    STEP_FRAMES,
    STRUCTURAL,
    VOICE,
    build_rhythm_indices,
    compute_frame_features,
    compute_rhythm_features,
    pack_sequences,
)
from msaf_skip.detectors.weights import Weights
from msaf_skip.util.types import Array

# The loss weights boundaries up, which inflates their odds.
_BOUNDARY_LOGIT_OFFSET = 0.3
# The blending weights of the other stages, which were chosen on validation songs.
_VOICE_WEIGHT, _FORM_BOUNDARY_WEIGHT = 0.5, 0.7
_FORM_LABEL_WEIGHT, _ENSEMBLE_LABEL_WEIGHT = (
    0.65,
    0.2,
)  # A sum under 1 calibrates them
_MIN_LOGIT = -30.0
_SILENCE_LEVEL = 0.12  # No band is within 45 dB of a loud frame's mean
# Self-similarity is quadratic, so a long piece is analyzed in crossfaded windows.
# A piece just over one window gets two nearly equal ones, so that results do not jump.
_WINDOW_FRAMES = round(480 * CHROMA_RATE)
_OVERLAP_FRAMES = round(90 * CHROMA_RATE)


@dataclass(frozen=True, eq=False)
class BarSimilarity:
    """One window's bar edges in frames, and the probability that two bars share a letter."""

    edges: Array
    probabilities: Array


@dataclass(frozen=True, eq=False)
class NetworkOutputs:
    """What the stages predict for one piece.

    Attributes
    ----------
    logits : ndarray, shape (frames, columns)
        The blended logits of all stages at `CHROMA_RATE`. `frame_features` names the columns.
    embeddings : ndarray, shape (frames, 192)
        The last layer of each ensemble member.
    rhythm_logits : ndarray, shape (steps, 2)
        The logits of a beat and of a downbeat at `RHYTHM_RATE`.
    speech_probabilities : ndarray, shape (frames,)
        The probability of speech without music.
    voice_probabilities : ndarray, shape (frames,), or None
        The voice stage's own output. None without audio, and for weights of formats 1 and 2 or
        without voice labels, whose labels do not depend on it.
    """

    spectra: Spectra
    logits: Array
    embeddings: Array
    rhythm_logits: Array
    bars: list[BarSimilarity]
    speech_probabilities: Array = field(default_factory=lambda: np.zeros(0))
    voice_probabilities: Array | None = None


def run_inference(spectra: Spectra, weights: Weights, device: str) -> NetworkOutputs:
    """Run every stage on overlapping windows, and crossfade their outputs."""
    frame_count = len(spectra.chroma)
    sums, total = None, np.zeros((frame_count, 1), np.float32)
    bars = []
    for start, window in _split_windows(spectra):
        outputs, window_bars = _infer_window(window, weights, device)
        bars.append(replace(window_bars, edges=start + window_bars.edges))
        sums = sums or [np.zeros((frame_count, values.shape[1]), np.float32) for values in outputs]
        ramp = np.arange(1, len(window.chroma) + 1, dtype=np.float32)[:, None]
        fade = np.minimum(ramp, ramp[::-1]).clip(max=_OVERLAP_FRAMES)
        for summed, values in zip([total, *sums], [1, *outputs], strict=True):
            summed[start : start + len(fade)] += fade * values
    assert sums is not None
    logits, embeddings, rhythm_logits, voice_logits = (values / total for values in sums)
    if not spectra.is_nonstationary:
        logits[:, :FIRST_FUNCTION] = _MIN_LOGIT
    speech = expit(voice_logits[:, 1])
    has_voice = (
        spectra.mel is not None and "voice" in weights.stages and weights.format_version >= 3
    )
    voice = expit(voice_logits[:, 0]) if has_voice else None
    return NetworkOutputs(
        spectra, logits, embeddings, rhythm_logits.reshape(-1, 2), bars, speech, voice
    )


def infer_voice(spectra: Spectra, weights: Weights, device: str) -> Array:
    """Return the voice stage's logits of a voice and of speech, shape (frames, 2)."""
    if spectra.mel is None:
        return np.full((len(spectra.chroma), 2), _MIN_LOGIT, np.float32)
    mel = np.pad(spectra.mel, ((1, len(spectra.mel) % 2), (0, 0)), mode="edge")
    return weights.run("voice", device, mel[None])[0][0]


def infer_frames(
    spectra: Spectra, inputs: dict[str, Array], voice_logits: Array, weights: Weights, device: str
) -> tuple[Array, Array]:
    """Return the logits and embeddings of one window, before the form stage is blended in."""
    frame_count = len(spectra.chroma)
    logits, states = weights.run("members", device, *pack_sequences([inputs])[0])
    logits = logits.mean(axis=0)[:frame_count]
    logits[:, STRUCTURAL] -= _BOUNDARY_LOGIT_OFFSET
    if spectra.mel is not None and "voice" in weights.stages:
        logits[:, VOICE] += _VOICE_WEIGHT * (voice_logits[:, 0] - logits[:, VOICE])
    return logits, states.repeat(STEP_FRAMES, axis=0)[:frame_count]


def detect_audible_frames(spectra: Spectra) -> Array:
    """Return for each frame at `CHROMA_RATE` whether it is above the silence level."""
    assert spectra.mel is not None
    return spectra.mel[::2].max(axis=1) >= _SILENCE_LEVEL


def _split_windows(spectra: Spectra) -> Iterator[tuple[int, Spectra]]:
    excess_frames = max(len(spectra.chroma) - _WINDOW_FRAMES, 0)
    count = 1 + -(-excess_frames // (_WINDOW_FRAMES - _OVERLAP_FRAMES))

    def slice_frames(frames: Array | None, start: int, steps: int) -> Array | None:
        return None if frames is None else frames[start * steps :][: _WINDOW_FRAMES * steps]

    for start in np.linspace(0, excess_frames, count).astype(int).tolist():
        chroma = spectra.chroma[start : start + _WINDOW_FRAMES]
        mel, fine = (
            slice_frames(spectra.mel, start, 2),
            slice_frames(spectra.fine, start, 2 * FINE_STEPS),
        )
        yield start, Spectra(mel, chroma, len(chroma) / CHROMA_RATE, fine)


def _infer_window(
    spectra: Spectra, weights: Weights, device: str
) -> tuple[list[Array], BarSimilarity]:
    """Return the arrays of `NetworkOutputs`, each with one row per frame, and the window's bars."""
    # The voice and rhythm stages do not depend on the others, so they run in a second thread.
    with ThreadPoolExecutor(1) as pool:
        voice = pool.submit(infer_voice, spectra, weights, device)
        inputs = compute_frame_features(spectra.mel, spectra.chroma)
        rhythm = pool.submit(_infer_rhythm, spectra, inputs["bar"], weights, device)
        logits, embeddings = infer_frames(spectra, inputs, voice.result(), weights, device)
        edges, *form_features = compute_form_inputs(spectra, inputs, logits)
        bar_logits, pair_logits = weights.run("form", device, *form_features)
    bar_count = len(edges) - 1
    if "form" in weights.stages:
        _blend_form_logits(logits, edges, bar_logits[:bar_count])
    bars = BarSimilarity(edges, expit(pair_logits[:bar_count, :bar_count, 0]))
    return [logits, embeddings, rhythm.result(), voice.result()], bars


def _infer_rhythm(spectra: Spectra, bar: Array, weights: Weights, device: str) -> Array:
    rhythm_logits = np.full((len(bar) * RHYTHM_STEPS_PER_FRAME, 2), _MIN_LOGIT, np.float32)
    if spectra.fine is not None:
        features = compute_rhythm_features(spectra)
        indices = build_rhythm_indices([bar.repeat(RHYTHM_STEPS_PER_FRAME)[: len(features)]])
        (rhythm_logits[: len(features)],) = weights.run("rhythm", device, features, indices)
    return rhythm_logits.reshape(len(bar), -1)


def _blend_form_logits(logits: Array, edges: Array, bar_logits: Array) -> None:
    """Blend in the form stage's labels, and shift the boundary peaks towards its logits."""
    logits[:, FIRST_FUNCTION:VOICE] *= _ENSEMBLE_LABEL_WEIGHT
    logits[:, FIRST_FUNCTION:VOICE] += _FORM_LABEL_WEIGHT * bar_logits[:, 1:].repeat(
        np.diff(edges), axis=0
    )
    if len(starts := edges[1:-1]):
        peaks = ndimage.maximum_filter1d(logits[:, STRUCTURAL], 5)[starts]
        offsets = _FORM_BOUNDARY_WEIGHT * (bar_logits[1:, 0] - peaks)
        logits[:, STRUCTURAL] += np.interp(np.arange(len(logits)), starts, offsets)
