"""`load`, and the readers of sections in any format: label files, JAMS, JSON and mirdata's objects.

The readers take `audio`: the song's file, or its duration in seconds. With it, a last row that has
no end runs to the end of the song, and an annotation of a very different duration is rejected.
"""

import os
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from msaf_skip.annotations.beat_files import read_beats
from msaf_skip.annotations.intervals import DurationGetter, Levels, build_levels
from msaf_skip.annotations.jams_files import list_annotators, make_annotator_error, parse_reference
from msaf_skip.annotations.json_files import (
    is_json,
    open_json,
    parse_json_levels,
    translate_document_errors,
)
from msaf_skip.annotations.label_files import read_labeled_intervals
from msaf_skip.annotations.mirdata_objects import (
    BeatData,
    SectionData,
    convert_beat_data,
    convert_section_data,
)
from msaf_skip.annotations.text_exports import Json
from msaf_skip.annotations.text_tables import translate_parse_errors
from msaf_skip.errors import MsafSkipError
from msaf_skip.segmentation import Segmentation, validate_duration
from msaf_skip.util.files import PathLike
from msaf_skip.util.types import Array

SECTION_SUFFIXES = (".jams", ".json", ".csv", ".lab", ".tsv", ".txt", ".audacity")
"""The suffixes of section files, from the format that stores the most."""

type AudioOrDuration = PathLike | float | None

# Sections may stop well before the end of a recording, but cannot continue long after it.
_MAX_EXCESS_FRACTION, _MAX_SHORTFALL_FRACTION = 0.5, 0.6
_MIN_TOLERANCE_SECONDS = 10
_MICROSECONDS_PER_SECOND = 1e6


def load(
    path: PathLike | SectionData | BeatData,
    *,
    audio: PathLike | None = None,
    annotator: int = 0,
    beats: PathLike | BeatData | None = None,
) -> Segmentation:
    """Read a saved result, or any other annotation of sections.

    Parameters
    ----------
    path : path, or mirdata's SectionData or BeatData
        Our JSON, JAMS or CSV, All-In-One's JSON, or a label file such as Audacity's. A `.beats`
        file or a `BeatData` gives one section that spans its beats.
    audio : path, optional
        The song's file, which becomes the result's `source`. With it, a last section that has no
        end runs to the end of the song, and an annotation of a very different duration is rejected.
    annotator : int
        The annotator to read from a JAMS file that has several, counted from 0.
    beats : path, or mirdata's BeatData, optional
        Beats that replace any in `path`.

    Returns
    -------
    Segmentation
        With the letters, confidences, beats and extended level that the annotation has.

    Examples
    --------
    >>> load("song.json").preview(30)  # doctest: +SKIP
    >>> load("corrected.txt", audio="song.mp3").save("song.cue")  # doctest: +SKIP
    >>> load(mirdata_track.sections, beats=mirdata_track.beats).bpm  # doctest: +SKIP
    """
    if isinstance(path, str | os.PathLike):
        if os.fspath(path).lower().endswith((".beats", ".beats.txt")):
            result = _load_beats_only(path, audio)
        else:
            result = read_sections(path, annotator=annotator, audio=audio)
    elif isinstance(path, SectionData):
        result = _load_section_data(path, audio)
    elif isinstance(path, BeatData):
        result = _load_beats_only(path, audio)
    else:
        raise MsafSkipError(
            f"path must be a file, or mirdata's SectionData or BeatData, got {type(path).__name__}"
        )
    if beats is not None:
        result = _replace_in_levels(result, **_load_beat_fields(beats))
    return result if audio is None else _replace_in_levels(result, source=os.fspath(audio))


def is_mirdata_annotation(value: object) -> bool:
    """Return whether `value` is one of the mirdata objects that `load` accepts."""
    return isinstance(value, SectionData | BeatData)


def parse_result_dict(document: Json) -> Segmentation:
    with translate_document_errors("the dictionary", "result"):
        levels = parse_json_levels(document, "the dictionary", make_duration_getter(None))
        return _replace_in_levels(_merge_levels(levels), source=document.get("source"))


def read_sections(
    path: PathLike, *, annotator: int = 0, audio: AudioOrDuration = None
) -> Segmentation:
    """Return a file's structural level, with its finer level, if any, as `extended`."""
    return _merge_levels(read_levels(path, annotator=annotator, audio=audio))


def read_levels(path: PathLike, *, annotator: int = 0, audio: AudioOrDuration = None) -> Levels:
    """Return one annotator's levels by name, `structural` first."""
    return _read_annotators(Path(path), annotator, audio)[0]


def read_annotators(path: PathLike, *, audio: AudioOrDuration = None) -> list[Levels]:
    """Return every annotator's levels from one parse of the file. Only JAMS has several."""
    return _read_annotators(Path(path), None, audio)


def validate_audio_duration(sections: Segmentation, audio: AudioOrDuration, path: PathLike) -> None:
    """Raise if the sections of the file at `path` are too long or too short for `audio`.

    An audio file is decoded only to confirm a mismatch, since its header can be wrong.
    """
    if audio is None:
        return
    subject = f"{path} and {'the audio' if isinstance(audio, Real) else audio}"
    with suppress(MsafSkipError):
        if header_duration := read_header_duration(audio):
            _validate_annotated_duration(sections.duration, header_duration, subject)
            return
    _validate_annotated_duration(sections.duration, measure_duration(audio), subject)


def read_header_duration(audio: PathLike | float) -> float:
    """Return the duration in seconds that an audio file's header states, or 0."""
    if isinstance(audio, Real | float):
        return float(audio)
    from msaf_skip.audio.decode import open_container

    with suppress(MsafSkipError), open_container(audio) as container:
        return (container.duration or 0) / _MICROSECONDS_PER_SECOND
    return 0


def measure_duration(audio: PathLike | float) -> float:
    """Return the duration in seconds of an audio file's decoded samples."""
    if isinstance(audio, Real | float):
        return float(audio)
    from msaf_skip.audio.decode import decode_mono_blocks, sum_block_durations

    return sum_block_durations(decode_mono_blocks(audio))


def make_duration_getter(audio: AudioOrDuration) -> DurationGetter:
    """Return a function that measures `audio` on its first call."""
    return (lambda: None) if audio is None else cache(partial(measure_duration, audio))


def _validate_annotated_duration(duration: float, audio_duration: float, subject: str) -> None:
    fraction = _MAX_EXCESS_FRACTION if duration > audio_duration else _MAX_SHORTFALL_FRACTION
    tolerance = max(_MIN_TOLERANCE_SECONDS, round(fraction * audio_duration, 1))
    try:
        validate_duration(duration, audio_duration, tolerance, subject)
    except MsafSkipError as error:
        raise MsafSkipError(f"{error}, or the annotation's times are not in seconds") from None


def _read_annotators(path: Path, annotator: int | None, audio: AudioOrDuration) -> list[Levels]:
    """Return the levels of `annotator`, or of every annotator if that is None."""
    annotators = _parse_annotators(path, annotator, make_duration_getter(audio))
    validate_audio_duration(annotators[0]["structural"], audio, path)
    return annotators


def _parse_annotators(
    path: Path, annotator: int | None, get_duration: DurationGetter
) -> list[Levels]:
    if is_json(path):
        with open_json(path) as document:
            if "annotations" in document:
                numbers = list_annotators(document, path) if annotator is None else [annotator]
                return [parse_reference(document, number, path).levels for number in numbers]
            levels = parse_json_levels(document, str(path), get_duration)
    else:
        levels = build_levels(read_labeled_intervals(path), str(path), get_duration)
    if annotator:
        raise make_annotator_error(path, annotator, 1)
    return [levels]


def _load_section_data(sections: SectionData, audio: PathLike | None) -> Segmentation:
    with translate_parse_errors("SectionData"):
        intervals = {"structural": convert_section_data(sections)}
    result = build_levels(intervals, "SectionData", make_duration_getter(audio))["structural"]
    validate_audio_duration(result, audio, "SectionData")
    return replace(result, source=None)


def _load_beats_only(source: PathLike | BeatData, audio: PathLike | None) -> Segmentation:
    """Return one section that ends with the audio or, without it, at the last beat."""
    fields = _load_beat_fields(source)
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "BeatData"
    last_beat = float(fields["beats"].max(initial=0))
    duration = last_beat if audio is None else measure_duration(audio)
    if not duration:
        raise MsafSkipError(f"{name}: there are no beats to take the duration from; pass audio=")
    if last_beat > duration:
        _validate_annotated_duration(last_beat, duration, f"{name} and {audio}")
    return Segmentation.from_boundaries(np.zeros(0), duration, **fields)


def _load_beat_fields(source: PathLike | BeatData) -> dict[str, Array]:
    if isinstance(source, str | os.PathLike):
        annotation = read_beats(source)
        if annotation.beats is None:
            raise MsafSkipError(f"{source}: contains only downbeats; a result requires every beat")
        times, positions = annotation.beats, annotation.positions
    elif isinstance(source, BeatData):
        with translate_parse_errors("BeatData"):
            times, positions = convert_beat_data(source)
    else:
        raise MsafSkipError(
            f"beats must be a file or mirdata's BeatData, got {type(source).__name__}"
        )
    return {
        "beats": times,
        "beat_positions": np.zeros(len(times), int) if positions is None else positions,
    }


def _merge_levels(levels: Levels) -> Segmentation:
    return replace(levels["structural"], extended=levels.get("extended"))


def _replace_in_levels(result: Segmentation, **fields: Any) -> Segmentation:
    return replace(
        result, extended=result.extended and replace(result.extended, **fields), **fields
    )
