"""Function labels for sections, and letters for the sections that repeat each other."""

from dataclasses import replace

import numpy as np
from scipy import ndimage
from scipy.special import expit, logit, softmax

from msaf_skip.audio.spectra import CHROMA_RATE, Spectra
from msaf_skip.detectors.structure.frame_features import FIRST_FUNCTION, STRUCTURAL, VOICE
from msaf_skip.detectors.structure.inference import (
    BarSimilarity,
    NetworkOutputs,
    detect_audible_frames,
)
from msaf_skip.segmentation import FUNCTIONS, LABELS, SUNG, Segmentation, format_letter
from msaf_skip.util.types import Array

IS_SUNG = np.isin(FUNCTIONS, list(SUNG))

_INTRO, _INSTRUMENTAL, _OUTRO, _SILENCE, _SPEECH = map(
    LABELS.index, ("intro", "instrumental", "outro", "silence", "speech")
)
_MIN_SILENT_FRACTION = 0.6
# A silent section may open with the decay of a note, and close with the attack of the next.
_DECAY_FRAMES, _ATTACK_FRAMES = round(1.5 * CHROMA_RATE), round(0.4 * CHROMA_RATE)
_MAX_SILENT_LEVEL = 0.4  # 30 dB under the mean band of a loud frame
_MAX_CLUSTERED_SECTIONS = 60
# These were chosen on validation songs.
_LINKAGE_THRESHOLD = 0.4
_NEUTRAL_VOICED_FRACTION, _VOICE_EVIDENCE_WEIGHT = 0.35, 2.0
_POSITION_WEIGHT = 0.5
# A recording counts fully as a clip up to the first duration, and as a whole song from the second.
_CLIP_SECONDS = (45, 90)
_CLIP_PRIORS = {"intro": 0.15, "outro": 0.15, "pre-chorus": 0.5, "bridge": 0.5}
_CLIP_EXPONENT = 0.55  # Calibrates the confidences in a clip
# A song is sung if this fraction of its frames has at least this voice probability.
_MIN_SUNG_FRACTION, _MIN_VOICE_PROBABILITY = 0.08, 0.8
_SPEECH_FILTER_FRAMES = round(12 * CHROMA_RATE) | 1
_BEAT_RADIUS_FRAMES = round(1.5 * CHROMA_RATE)
_METERED_SPEECH_ODDS, _UNMETERED_SPEECH_ODDS = 0.15, 4.0
_SPEECH_EDGE_LOGIT, _SPEECH_INTERIOR_LOGIT = 3.0, -30.0


def resolve_speech(
    outputs: NetworkOutputs, song: Segmentation
) -> tuple[NetworkOutputs, Segmentation]:
    """Decide where there is speech, make each such passage one section, and remove its beats.

    A tracked beat is evidence against speech. A median filter bridges the pauses.
    """
    frame_count = len(outputs.logits)
    beat_frames = np.rint(song.beats * CHROMA_RATE).astype(int).clip(max=frame_count - 1)
    is_beat = np.isin(np.arange(frame_count), beat_frames)
    is_metered = ndimage.maximum_filter1d(is_beat, 2 * _BEAT_RADIUS_FRAMES + 1)
    odds = np.where(is_metered, _METERED_SPEECH_ODDS, _UNMETERED_SPEECH_ODDS)
    speech = outputs.speech_probabilities
    speech = ndimage.median_filter(odds * speech / (1 + (odds - 1) * speech), _SPEECH_FILTER_FRAMES)
    is_speech = speech > 0.5
    edges = np.flatnonzero(np.diff(is_speech)) + 1
    is_inner = np.minimum(edges, frame_count - edges) > _SPEECH_FILTER_FRAMES // 2
    logits = outputs.logits.copy()
    logits[is_speech, :FIRST_FUNCTION] = _SPEECH_INTERIOR_LOGIT
    logits[edges[is_inner], STRUCTURAL] = _SPEECH_EDGE_LOGIT
    is_kept = ~is_speech[beat_frames]
    return (
        replace(outputs, logits=logits, speech_probabilities=speech),
        replace(song, beats=song.beats[is_kept], beat_positions=song.beat_positions[is_kept]),
    )


def assign_labels(sections: Segmentation, outputs: NetworkOutputs) -> Segmentation:
    """Return `sections` with labels, label confidences and letters."""
    spans = _to_frame_spans(sections.times, len(outputs.logits))
    probabilities = _compute_label_probabilities(outputs, spans)
    label_indices = probabilities.argmax(axis=1)
    clusters: list[int] = []
    for chunk in np.array_split(np.arange(len(spans)), -(-len(spans) // _MAX_CLUSTERED_SECTIONS)):
        similarity = _compute_section_similarity(outputs.bars, spans[chunk])
        clusters += (len(clusters) + _cluster_sections(*similarity, label_indices[chunk])).tolist()
    order = {cluster: index for index, cluster in enumerate(dict.fromkeys(clusters))}
    return replace(
        sections,
        labels=[LABELS[index] for index in label_indices],
        label_confidences=probabilities.max(axis=1).astype(float),
        letters=[format_letter(order[cluster]) for cluster in clusters],
    )


def _to_frame_spans(times: Array, frame_count: int) -> Array:
    """Return each section's first frame and the one past its last. No span is empty."""
    edges = np.rint(times * CHROMA_RATE).astype(int)
    starts = edges[:-1].clip(0, frame_count - 1)
    return np.column_stack((starts, edges[1:].clip(starts + 1, frame_count)))


def _average_spans(values: Array, spans: Array) -> Array:
    return np.array([values[start:end].mean(axis=0) for start, end in spans])


def _compute_label_probabilities(outputs: NetworkOutputs, spans: Array) -> Array:
    """Return each section's probability of each of `LABELS`.

    Silence is measured, not predicted, and a piece without a singer gets no sung label.
    """
    probabilities = np.zeros((len(spans), len(LABELS)))
    functions = probabilities[:, : len(FUNCTIONS)]
    functions[:] = _average_spans(softmax(outputs.logits[:, FIRST_FUNCTION:VOICE], axis=1), spans)
    spectra = outputs.spectra
    if spectra.mel is None:
        return probabilities
    voice = expit(np.quantile(outputs.logits[:, VOICE], 1 - _MIN_SUNG_FRACTION))
    if voice < _MIN_VOICE_PROBABILITY or not spectra.is_nonstationary:
        is_excluded = IS_SUNG | (not spectra.is_nonstationary)
        excluded_probability = functions @ is_excluded
        functions[:, is_excluded] = 0
        functions[:, _INSTRUMENTAL] += excluded_probability
    functions[:, _SILENCE] = 0
    if outputs.voice_probabilities is not None:
        voiced_fractions = _average_spans(outputs.voice_probabilities, spans)
        functions[:] = _apply_label_priors(functions, voiced_fractions, spectra.duration)
    speech = _average_spans(outputs.speech_probabilities, spans)
    functions *= ((1 - speech) / (functions.sum(axis=1) + 1e-12))[:, None]
    probabilities[:, _SPEECH] = speech
    probabilities[_detect_silent_spans(spectra, spans)] = np.eye(len(LABELS))[_SILENCE]
    return probabilities


def _apply_label_priors(functions: Array, voiced_fractions: Array, duration: float) -> Array:
    """Reweight the functions by each section's voice activity and position, and for a clip."""
    log_odds = logit(voiced_fractions.clip(0.02, 0.98)) - logit(_NEUTRAL_VOICED_FRACTION)
    functions = functions * np.exp(_VOICE_EVIDENCE_WEIGHT * np.outer(log_odds, IS_SUNG))
    functions /= functions.sum(axis=1, keepdims=True) + 1e-12
    clip_weight = np.interp(duration, _CLIP_SECONDS, (1, 0))
    is_sung = functions @ IS_SUNG > 0.5
    if is_sung.any():
        # An unsung section before the first sung one is likely an intro, after the last an outro.
        first, last = np.flatnonzero(is_sung)[[0, -1]]
        indices = np.arange(len(functions))
        by_position = np.select([indices < first, indices > last], [_INTRO, _OUTRO], _INSTRUMENTAL)
        moved = functions * ~IS_SUNG * (_POSITION_WEIGHT * (1 - clip_weight))
        functions -= moved
        functions[indices, by_position] += moved.sum(axis=1)
    priors = np.array([_CLIP_PRIORS.get(function, 1.0) for function in FUNCTIONS])
    return (functions * priors**clip_weight) ** (_CLIP_EXPONENT**clip_weight)


def _detect_silent_spans(spectra: Spectra, spans: Array) -> Array:
    """Return which spans are mostly silent and hold no sound, however short, such as a click."""
    assert spectra.mel is not None
    levels = spectra.mel.max(axis=1)
    peaks = [
        levels[2 * (start + _DECAY_FRAMES * (start > 0)) : 2 * max(end - _ATTACK_FRAMES, 0)].max(
            initial=0
        )
        for start, end in spans
    ]
    is_mostly_silent = _average_spans(~detect_audible_frames(spectra), spans) > _MIN_SILENT_FRACTION
    return is_mostly_silent & (np.array(peaks) < _MAX_SILENT_LEVEL)


def _compute_section_similarity(windows: list[BarSimilarity], spans: Array) -> tuple[Array, Array]:
    """Return for each pair of sections its bars' summed same-letter probability, and their weight.

    The weight is 0 for two sections of a long piece that share no window.
    """
    sums, weights = np.zeros((2, len(spans), len(spans)))
    for bars in windows:
        overlaps = np.diff(bars.edges.clip(spans[:, :1], spans[:, 1:])) / np.diff(spans)
        sums += overlaps @ bars.probabilities @ overlaps.T
        weights += np.outer(overlaps.sum(axis=1), overlaps.sum(axis=1))
    return sums, weights


def _cluster_sections(sums: Array, weights: Array, label_indices: Array) -> Array:
    """Cluster by average linkage, with a cannot-link constraint between different sung labels."""
    is_sung = np.isin(LABELS, list(SUNG))[label_indices]
    cannot_link = np.outer(is_sung, is_sung) & (label_indices[:, None] != label_indices)
    np.fill_diagonal(cannot_link, True)
    pooled = np.stack((np.where(cannot_link, -np.inf, sums), weights))
    clusters = np.arange(len(label_indices))
    while (similarity := pooled[0] / (pooled[1] + 1e-6)).max() >= _LINKAGE_THRESHOLD:
        kept, merged = np.unravel_index(similarity.argmax(), similarity.shape)
        pooled[:, kept] = pooled[:, :, kept] = pooled[:, kept] + pooled[:, merged]
        pooled[0, merged] = pooled[0, :, merged] = -np.inf
        clusters[clusters == merged] = kept
    return clusters
