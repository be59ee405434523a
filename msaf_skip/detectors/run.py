"""Running a detector on a song. The API, the commands and the MSAF plugin all call this module."""

from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np

from msaf_skip.audio.track_splitting import PIECE_THREADS
from msaf_skip.detectors.merging import TimeSpan, allocate_time_spans, merge_labels, merge_results
from msaf_skip.detectors.options import MAX_SECTION_SECONDS, DetectorOptions
from msaf_skip.detectors.registry import Detector, find_detector
from msaf_skip.detectors.song import Song
from msaf_skip.detectors.weights import Weights, open_weights
from msaf_skip.errors import MsafSkipError
from msaf_skip.segmentation import Segmentation
from msaf_skip.util.parallel import limit_blas_threads
from msaf_skip.util.types import Array
from msaf_skip.version import __version__

_END_TOLERANCE_SECONDS = 0.1  # Decoders and rounding disagree by this much on a file's duration


def detect(song: Song, algorithm: str, options: DetectorOptions) -> Segmentation:
    """Find a song's sections. A built-in audio detector gets each piece as a separate song."""
    validate_options(algorithm, options)
    detector = find_detector(algorithm)
    weights = _load_weights(detector, options)
    if "audio" in detector.needs and not detector.added:
        result = _detect_by_piece(song, detector, options, weights)
    else:
        result = detector.module.detect(song, options, weights)
    return _add_provenance(result, song, algorithm, options)


@limit_blas_threads()
def label_sections(
    song: Song, times: Array, algorithm: str, options: DetectorOptions
) -> Segmentation:
    """Label the sections between `times`, which increase from 0 to the song's duration."""
    detector = find_detector(algorithm)
    if not detector.labels:
        raise MsafSkipError(f"{algorithm} cannot label sections")
    weights = _load_weights(detector, options)
    results = []
    for piece in song.recording.pieces:
        inner_times = times[(times > max(piece.start, 0)) & (times < min(piece.end, times[-1]))]
        piece_times = np.concatenate(([0.0], inner_times - piece.start, [piece.spectra.duration]))
        piece_song = song.select_piece(piece, detector.needs)
        results.append(detector.module.label(piece_song, piece_times, options, weights))
    return _add_provenance(merge_labels(song.recording, times, results), song, algorithm, options)


def label_boundaries(
    song: Song, boundaries: Sequence[float] | Array, algorithm: str, options: DetectorOptions
) -> Segmentation:
    """Label the sections between a caller's boundaries, with or without the song's two ends."""
    for name in ("n_segments", "min_duration", "hier"):
        if value := getattr(options, name):
            raise MsafSkipError(f"boundaries= fixes the sections, so {name}={value} cannot apply")
    try:
        times = np.unique(np.asarray(boundaries, float))
    except (TypeError, ValueError) as error:
        raise MsafSkipError(f"boundaries must be times in seconds: {error}") from error
    duration = song.recording.duration
    is_inside = (times >= 0) & (times <= duration + _END_TOLERANCE_SECONDS)
    if not is_inside.all():
        raise MsafSkipError(
            f"{song.name}: the boundary {times[~is_inside][0]:g} is not within its "
            f"{duration:.1f} s; boundaries must be in seconds"
        )
    inner_times = times[(times > 0) & (times < duration - _END_TOLERANCE_SECONDS)]
    return label_sections(
        song, np.concatenate(([0.0], inner_times, [duration])), algorithm, options
    )


def validate_options(algorithm: str, options: DetectorOptions) -> None:
    """Raise if the detector does not support one of `options`."""
    detector = find_detector(algorithm)
    if options.hier and not detector.hierarchical:
        raise MsafSkipError(f"{algorithm} finds one level only, so it cannot run with hier=True")
    for name, value in (("bpm", options.bpm), ("beats_per_bar", options.beats_per_bar)):
        if value is not None and not detector.tracks_beats:
            raise MsafSkipError(f"{algorithm} tracks no beats, so it cannot use {name}={value:g}")


def build_provenance(algorithm: str, options: DetectorOptions) -> dict[str, str]:
    """Return what a result of this run records about the code and the weights."""
    weights = _load_weights(find_detector(algorithm), options)
    return {"msaf_skip_version": __version__, **(weights.provenance if weights else {})}


@limit_blas_threads()
def _detect_by_piece(
    song: Song, detector: Detector, options: DetectorOptions, weights: Weights | None
) -> Segmentation:
    pieces, spans = song.recording.pieces, allocate_time_spans(song.recording, options)
    spans_by_piece = {span.piece_index: span for span in spans}
    piece_songs = [song.select_piece(piece, detector.needs) for piece in pieces]
    module = detector.module

    @cache
    def run_network(index: int) -> object:
        return module.run_network(piece_songs[index], options, weights)

    def detect_piece(index: int, n_segments: int | None = None) -> Segmentation:
        piece, piece_options = pieces[index], replace(options, n_segments=n_segments)
        if options.min_duration and (span := spans_by_piece.get(index)):
            # A piece's frames may extend past its span, which shortens its outer sections.
            overhang = max(span.start - piece.start, piece.end - span.end, 0)
            min_duration = min(options.min_duration + overhang, MAX_SECTION_SECONDS)
            piece_options = replace(piece_options, min_duration=min_duration)
        if n_segments and hasattr(module, "run_network"):  # The piece may be decoded twice
            return module.decode_sections(run_network(index), piece_options)
        return module.detect(piece_songs[index], piece_options, weights)

    counts = {}
    if options.n_segments:
        counts = _distribute_sections(options.n_segments, spans, detect_piece)
    results = _map_pieces(lambda index: detect_piece(index, counts.get(index)), range(len(pieces)))
    return merge_results(song.recording, spans, results)


def _distribute_sections(
    n_segments: int, spans: list[TimeSpan], detect_piece: Callable[[int, int], Segmentation]
) -> dict[int, int]:
    """Return each piece's number of sections, such that the most confident boundaries are kept."""
    indices = [span.piece_index for span in spans if span.piece_index is not None]
    boundary_count = n_segments - len(spans)
    if len(indices) == 1 or not boundary_count:
        return dict.fromkeys(indices, boundary_count + 1)
    results = _map_pieces(lambda index: detect_piece(index, boundary_count + 1), indices)
    candidates = [
        (confidence, index)
        for index, result in zip(indices, results, strict=True)
        for confidence in (
            np.ones(len(result.labels) - 1) if result.confidences is None else result.confidences
        )
    ]
    kept = Counter(index for _, index in sorted(candidates, reverse=True)[:boundary_count])
    return {index: kept[index] + 1 for index in indices}


def _map_pieces(
    function: Callable[[int], Segmentation], indices: Sequence[int]
) -> list[Segmentation]:
    if len(indices) == 1:
        return [function(indices[0])]
    with ThreadPoolExecutor(PIECE_THREADS) as pool:
        return list(pool.map(function, indices))


def _load_weights(detector: Detector, options: DetectorOptions) -> Weights | None:
    if detector.trained:
        return open_weights(detector, options.weights)
    if options.weights is not None:
        raise MsafSkipError(f"{options.weights}: {detector.id} takes no weights")
    return None


def _add_provenance(
    result: Segmentation, song: Song, algorithm: str, options: DetectorOptions
) -> Segmentation:
    return replace(
        result,
        algorithm=algorithm,
        provenance=build_provenance(algorithm, options),
        source=str(song.path) if song.path else None,
        extended=result.extended and _add_provenance(result.extended, song, algorithm, options),
    )
