"""`structure-nn`: boundaries at two levels, function labels, letters, beats and bars."""

from dataclasses import replace

import numpy as np
from scipy.special import expit, softmax

from msaf_skip.audio.spectra import CHROMA_RATE
from msaf_skip.detectors.options import DetectorOptions
from msaf_skip.detectors.peaks import EDGE_SECONDS, find_best_threshold, rank_peaks, threshold_peaks
from msaf_skip.detectors.song import Song
from msaf_skip.detectors.structure.beat_tracking import track_beats
from msaf_skip.detectors.structure.frame_features import (
    EXTENDED,
    FIRST_FUNCTION,
    RHYTHM_RATE,
    STRUCTURAL,
    VOICE,
)
from msaf_skip.detectors.structure.inference import NetworkOutputs, run_inference
from msaf_skip.detectors.structure.labeling import assign_labels, resolve_speech
from msaf_skip.detectors.weights import Weights
from msaf_skip.segmentation import Curve, Segmentation, make_default_labels
from msaf_skip.util.types import Array

NETWORK = "msaf_skip.networks.structure:StructureModel"

_MIN_THRESHOLD = 0.15
_GAP_SECONDS = 4.0
_PHRASE_THRESHOLD = 0.65
_PHRASE_GAP_SECONDS = 3.0
_SNAP_SECONDS = 1.5  # Half of a slow bar; with no downbeat this near, the music is unmetered


def run_network(song: Song, options: DetectorOptions, weights: Weights) -> NetworkOutputs:
    return run_inference(song.spectra, weights, options.device)


def detect(song: Song, options: DetectorOptions, weights: Weights) -> Segmentation:
    return decode_sections(run_network(song, options, weights), options)


def label(song: Song, times: Array, options: DetectorOptions, weights: Weights) -> Segmentation:
    outputs = run_network(song, options, weights)
    sections = replace(
        _track_beats(outputs, options), times=times, labels=make_default_labels(len(times) - 1)
    )
    outputs, sections = resolve_speech(outputs, sections)
    return _attach_frame_outputs(assign_labels(sections, outputs), outputs, options)


def decode_sections(outputs: NetworkOutputs, options: DetectorOptions) -> Segmentation:
    """Track the beats, pick boundaries on their downbeats, and label the sections."""
    outputs, unsegmented = resolve_speech(outputs, _track_beats(outputs, options))
    curve = Curve(expit(outputs.logits[:, STRUCTURAL]), CHROMA_RATE)
    ranked, times = _rank_candidates(curve, unsegmented, options, _GAP_SECONDS, np.zeros(0))
    count = len(
        threshold_peaks(
            curve, ranked, find_best_threshold(curve.values[ranked], _MIN_THRESHOLD), options
        )
    )
    sections = _build_segmentation(unsegmented, curve, times[:count], curve.values[ranked[:count]])
    sections = _attach_frame_outputs(assign_labels(sections, outputs), outputs, options)
    if not options.hier:
        return sections
    phrases = _decode_phrases(
        Curve(expit(outputs.logits[:, EXTENDED]), CHROMA_RATE), sections, options
    )
    parents = np.searchsorted(sections.times, phrases.times[:-1], side="right") - 1
    letters = assign_labels(phrases, outputs).letters or []
    extended = replace(
        phrases,
        labels=[sections.labels[parent] for parent in parents],
        letters=[letter.lower() for letter in letters],
    )
    return replace(sections, extended=extended)


def _track_beats(outputs: NetworkOutputs, options: DetectorOptions) -> Segmentation:
    """Return the song as one section, with its beats."""
    beats, positions = track_beats(outputs, options)
    duration = outputs.spectra.duration
    return Segmentation.from_boundaries(
        np.zeros(0), duration, beats=beats, beat_positions=positions
    )


def _rank_candidates(
    curve: Curve, song: Segmentation, options: DetectorOptions, gap: float, existing_times: Array
) -> tuple[Array, Array]:
    """Return the frames of the peaks, highest first, and their times snapped to downbeats.

    A peak is dropped if it is then too near an end, a higher peak or one of `existing_times`.
    """
    ranked = rank_peaks(curve, song.duration, options, gap)
    times = ranked / curve.rate
    if len(downbeats := song.downbeats):
        nearest = downbeats[np.searchsorted((downbeats[:-1] + downbeats[1:]) / 2, times)]
        times = np.where(np.abs(nearest - times) <= _SNAP_SECONDS, nearest, times)
    edge = max(options.min_duration or 0, EDGE_SECONDS)
    min_gap = gap / 2 if options.min_duration is None else max(options.min_duration, 1e-3)
    kept = (times >= edge) & (times <= song.duration - edge)
    kept &= (np.abs(times[:, None] - existing_times) >= max(gap, min_gap)).all(axis=1)
    for index, time in enumerate(times):
        kept[index + 1 :] &= ~kept[index] | (np.abs(times[index + 1 :] - time) >= min_gap)
    return ranked[kept], times[kept]


def _build_segmentation(
    song: Segmentation, curve: Curve, times: Array, confidences: Array
) -> Segmentation:
    order = np.argsort(times)
    return Segmentation.from_boundaries(
        times[order],
        song.duration,
        confidences=confidences[order].astype(float),
        curve=curve,
        beats=song.beats,
        beat_positions=song.beat_positions,
    )


def _decode_phrases(curve: Curve, sections: Segmentation, options: DetectorOptions) -> Segmentation:
    """Add to the structural boundaries the phrase starts that are not too near one."""
    structural = sections.times[1:-1]
    ranked, times = _rank_candidates(curve, sections, options, _PHRASE_GAP_SECONDS, structural)
    count = len(
        threshold_peaks(curve, ranked, _PHRASE_THRESHOLD, replace(options, n_segments=None))
    )
    confidences = np.interp(structural, curve.times, curve.values), curve.values[ranked[:count]]
    return _build_segmentation(
        sections, curve, np.append(structural, times[:count]), np.concatenate(confidences)
    )


def _attach_frame_outputs(
    sections: Segmentation, outputs: NetworkOutputs, options: DetectorOptions
) -> Segmentation:
    """Add the activations and embeddings that `options` requests."""
    if options.include_embeddings:
        sections = replace(sections, embeddings=Curve(outputs.embeddings, CHROMA_RATE))
    if not options.include_activations:
        return sections
    probabilities, rhythm = expit(outputs.logits), expit(outputs.rhythm_logits)
    activations = {
        "beat": Curve(rhythm[:, 0], RHYTHM_RATE),
        "downbeat": Curve(rhythm[:, 1], RHYTHM_RATE),
        "segment": Curve(probabilities[:, STRUCTURAL], CHROMA_RATE),
        "phrase": Curve(probabilities[:, EXTENDED], CHROMA_RATE),
        "voice": Curve(probabilities[:, VOICE], CHROMA_RATE),
        "label": Curve(softmax(outputs.logits[:, FIRST_FUNCTION:VOICE], axis=1), CHROMA_RATE),
    }
    return replace(sections, activations=activations)
