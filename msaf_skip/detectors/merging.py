"""Merging of the results for a recording's pieces into one result, with silences between them."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from msaf_skip.audio.frames import assemble_timeline
from msaf_skip.audio.track_splitting import Recording
from msaf_skip.detectors.options import DetectorOptions
from msaf_skip.segmentation import Curve, Segmentation, format_letter
from msaf_skip.util.types import Array

SILENCE = "silence"

_MIN_SILENCE_SECONDS = 3.0  # Most songs start or end with a shorter silence, which is no section
_MIN_FADE_IN_SECONDS = 1.0
_MIN_ACTIVE_FRACTION = 0.4  # A given section with less sound is labeled as silence


@dataclass(frozen=True)
class TimeSpan:
    """An interval of the result: the sections of one piece, or a silence if the index is None."""

    start: float
    end: float
    piece_index: int | None

    @property
    def duration(self) -> float:
        return self.end - self.start


class _SectionOrigin(NamedTuple):
    piece_index: int
    section_index: int


def allocate_time_spans(recording: Recording, options: DetectorOptions) -> list[TimeSpan]:
    """Partition the recording into pieces and silences, within `n_segments` and `min_duration`."""
    starts: list[tuple[float, int | None]] = []
    previous_end = 0.0
    for index, piece in enumerate(recording.pieces):
        active_start, active_end = piece.active_interval
        if active_start - previous_end >= _MIN_SILENCE_SECONDS:
            starts.append((previous_end, None))
        # A fade-in that was trimmed for the analysis still belongs to the piece.
        start = active_start if piece.start - active_start > _MIN_FADE_IN_SECONDS else piece.start
        starts.append((start if starts else 0.0, index))
        previous_end = active_end
    if recording.duration - previous_end >= _MIN_SILENCE_SECONDS:
        starts.append((previous_end, None))
    ends = [*(start for start, _ in starts[1:]), recording.duration]
    spans = [TimeSpan(start, end, index) for (start, index), end in zip(starts, ends, strict=True)]
    while len(spans) > 1:
        too_short = [span for span in spans if span.duration < (options.min_duration or 0)]
        if not too_short and len(spans) <= (options.n_segments or len(spans)):
            break
        # Silences are removed before pieces.
        removed = min(
            too_short or spans, key=lambda span: (span.piece_index is not None, span.duration)
        )
        spans = _remove_span(spans, removed)
    return spans


def merge_results(
    recording: Recording, spans: list[TimeSpan], results: list[Segmentation]
) -> Segmentation:
    """Put each piece's sections in its span. A boundary between two spans has confidence 1."""
    times, confidences = [], []
    origins: list[_SectionOrigin | None] = []
    for span in spans:
        times.append(span.start)
        confidences.append(1.0)
        if span.piece_index is None:
            origins.append(None)
            continue
        result = results[span.piece_index]
        times += list(result.times[1:-1] + recording.pieces[span.piece_index].start)
        confidences += [] if result.confidences is None else list(result.confidences)
        origins += [_SectionOrigin(span.piece_index, index) for index in range(len(result.labels))]
    extended_results = [result.extended for result in results if result.extended]
    return replace(
        _build_result(recording, results, np.array([*times, recording.duration]), origins),
        confidences=None if results[0].confidences is None else np.array(confidences[1:]),
        extended=merge_results(recording, spans, extended_results) if extended_results else None,
    )


def merge_labels(recording: Recording, times: Array, results: list[Segmentation]) -> Segmentation:
    """Label each interval of `times` as the section of `results` that overlaps it most."""
    sections = [
        _SectionOrigin(piece_index, section_index)
        for piece_index, result in enumerate(results)
        for section_index in range(len(result.labels))
    ]
    pairs = zip(results, recording.pieces, strict=True)
    starts, ends = np.vstack([result.intervals + piece.start for result, piece in pairs]).T
    origins = []
    for start, end in pairwise(times):
        overlaps = (np.minimum(ends, end) - np.maximum(starts, start)).clip(0)
        is_active = overlaps.sum() >= _MIN_ACTIVE_FRACTION * (end - start)
        origins.append(sections[int(overlaps.argmax())] if is_active else None)
    return _build_result(recording, results, times, origins)


def _remove_span(spans: list[TimeSpan], span: TimeSpan) -> list[TimeSpan]:
    """Merge `span` into the previous span or, if it is the first, into the next."""
    index = max(spans.index(span), 1)
    before, after = spans[index - 1 : index + 1]
    neighbor = after if span is before else before
    piece_index = span.piece_index if neighbor.piece_index is None else neighbor.piece_index
    merged = TimeSpan(before.start, after.end, piece_index)
    return [*spans[: index - 1], merged, *spans[index + 1 :]]


def _build_result(
    recording: Recording,
    results: list[Segmentation],
    times: Array,
    origins: list[_SectionOrigin | None],
) -> Segmentation:
    """Build the result whose sections come from `origins`, where None is a silence."""
    first = results[0]
    offsets = [piece.start for piece in recording.pieces]

    def gather_values(attribute: str, silence_value: object) -> list[Any]:
        return [
            getattr(results[origin.piece_index], attribute)[origin.section_index]
            if origin
            else silence_value
            for origin in origins
        ]

    def merge_curves(curves: list[Curve | None]) -> Curve | None:
        if curves[0] is None:
            return None
        rate = curves[0].rate
        parts = [
            (offset, curve.values) for offset, curve in zip(offsets, curves, strict=True) if curve
        ]
        return Curve(assemble_timeline(parts, rate, recording.duration), rate)

    activations = {
        name: merge_curves([(result.activations or {})[name] for result in results])
        for name in first.activations or ()
    }
    beats = np.concatenate(
        [result.beats + offset for result, offset in zip(results, offsets, strict=True)]
    )
    # Adjacent pieces may overlap by a frame, and the beats must stay in increasing order.
    is_kept = beats > np.maximum.accumulate(np.append(-np.inf, beats))[:-1]
    is_kept &= (beats >= 0) & (beats <= recording.duration)
    merged = Segmentation.from_boundaries(
        times[1:-1],
        times[-1],
        curve=merge_curves([result.curve for result in results]),
        embeddings=merge_curves([result.embeddings for result in results]),
        activations=activations or None,
        beats=beats[is_kept],
        beat_positions=np.concatenate([result.beat_positions for result in results])[is_kept],
    )
    if first.label_confidences is not None:
        merged = replace(
            merged, label_confidences=np.array(gather_values("label_confidences", 1.0))
        )
    if first.letters is not None:
        merged = replace(merged, letters=_reassign_letters(gather_values("letters", ""), origins))
    if first.has_labels:
        merged = replace(merged, labels=gather_values("labels", SILENCE))
    return merged


def _reassign_letters(letters: list[str], origins: list[_SectionOrigin | None]) -> list[str]:
    """Give each piece its own letters, in order of appearance. Silence gets the last one."""
    groups = [
        (origin and origin.piece_index, letter)
        for origin, letter in zip(origins, letters, strict=True)
    ]
    ordered_groups = sorted(dict.fromkeys(groups), key=lambda group: group[0] is None)
    new_letters = {group: format_letter(index) for index, group in enumerate(ordered_groups)}
    is_lowercase = "".join(letters).islower()
    return [new_letters[group].lower() if is_lowercase else new_letters[group] for group in groups]
