"""The text formats of a result: JSON, CSV, label and beat files, JAMS, and chapter lists.

JAMS is built as plain JSON, because importing the jams library takes longer than segmenting a song.
"""

import csv
import io
import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from html import escape
from pathlib import Path
from typing import Any

from msaf_skip.errors import MsafSkipError
from msaf_skip.segmentation import LEVELS, Segmentation
from msaf_skip.util.files import is_file
from msaf_skip.util.text import escape_formula
from msaf_skip.version import __version__

FORMAT_VERSION = 1
"""Incremented when a key of the JSON format changes its meaning. New keys are optional.

`result.schema.json`, beside this module, describes the format.
"""

Json = dict[str, Any]

_CSV_COLUMNS = ("start", "end", "label", "letter", "confidence")
# A CUE sheet describes a CD, and has its limits.
_CD_FRAME_RATE, _MAX_CD_TRACKS, _MAX_CD_TITLE_LENGTH = 75, 99, 80
# Players accept WAVE for any other audio.
_CUE_FILE_TYPES = {".mp3": "MP3", ".aif": "AIFF", ".aiff": "AIFF"}


def to_dict(result: Segmentation) -> Json:
    """Return the content of the JSON format."""
    return {
        "format_version": FORMAT_VERSION,
        **_describe_origin(result),
        "duration": result.duration,
        "bpm": result.bpm,
        "beats_per_bar": result.beats_per_bar,
        "sections": _list_sections_with_bpm(result, result),
        "extended": result.extended and _list_sections_with_bpm(result.extended, result),
        "beats": result.beats.tolist(),
        "downbeats": result.downbeats.tolist(),
        "beat_positions": result.beat_positions.tolist(),
    }


def format_json(result: Segmentation) -> str:
    return json.dumps(to_dict(result), indent=2) + "\n"


def format_json_line(result: Segmentation) -> str:
    """Return the JSON format on one line, as a record of a JSON Lines stream."""
    return json.dumps(to_dict(result), separators=(",", ":")) + "\n"


def _list_sections(level: Segmentation) -> list[Json]:
    """Return a row for each section. Its confidence is that of the boundary at its start."""
    nulls = [None] * len(level.labels)
    confidences, label_confidences = level.confidences, level.label_confidences
    columns = {
        "start": level.times[:-1].tolist(),
        "end": level.times[1:].tolist(),
        "label": level.labels,
        "letter": level.letters or nulls,
        "confidence": nulls if confidences is None else [None, *confidences.tolist()],
        "label_confidence": nulls if label_confidences is None else label_confidences.tolist(),
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _list_sections_with_bpm(level: Segmentation, result: Segmentation) -> list[Json]:
    """Return the rows of `level`. The format stores only `result`'s beats, so they set the bpm."""
    bpms = replace(level, beats=result.beats, beat_positions=result.beat_positions).section_bpms
    return [row | {"bpm": bpm} for row, bpm in zip(_list_sections(level), bpms, strict=True)]


def _get_levels_by_name(result: Segmentation) -> dict[str, Segmentation]:
    return dict(zip(LEVELS, result.levels, strict=False))


def _describe_origin(result: Segmentation) -> Json:
    """Return the algorithm, the source file's name and the provenance, which may override it."""
    # The name alone, so that a shared file does not reveal its owner's directories.
    source = result.source and Path(result.source).name
    return {"algorithm": result.algorithm, "source": source, **result.provenance}


def format_sections_csv(result: Segmentation) -> str:
    stream = io.StringIO()
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow((*_CSV_COLUMNS, "level"))
    for name, level in _get_levels_by_name(result).items():
        for row in _list_sections(level):
            cells = (escape_spreadsheet_cell(row[column]) for column in _CSV_COLUMNS)
            writer.writerow([*cells, name])
    return stream.getvalue()


def escape_spreadsheet_cell(value: str | float | None) -> str | float | None:
    """Return a CSV cell: a number rounded to six decimals, or text that cannot run as a formula."""
    return escape_formula(value) if isinstance(value, str) else value and round(value, 6)


def format_lab(result: Segmentation) -> str:
    return "".join(
        f"{start:.6f}\t{end:.6f}\t{collapse_whitespace(label)}\n"
        for (start, end), label in zip(result.intervals, result.labels, strict=True)
    )


def format_beats(result: Segmentation) -> str:
    """Return a line for each beat: its time and, if known, a tab and its position in the bar."""
    return "".join(
        f"{time:.6f}\t{position}\n" if position else f"{time:.6f}\n"
        for time, position in zip(result.beats, result.beat_positions, strict=True)
    )


def collapse_whitespace(text: str) -> str:
    """Replace each run of tabs, line breaks and other control characters with one space."""
    return " ".join(text.translate(dict.fromkeys(range(ord(" ")), " ")).split())


def format_jams(result: Segmentation) -> str:
    origin, annotations = _describe_origin(result), []
    for name, level in _get_levels_by_name(result).items():
        sandbox = {"level": name, **origin}
        if level.label_confidences is not None:
            sandbox["label_confidences"] = level.label_confidences.tolist()
        annotations.append(build_flat_annotation(level, sandbox))
    if result.extended:
        annotations.append(build_multi_annotation(result.levels, origin))
    annotations += _build_rhythm_annotations(result, origin)
    return json.dumps(build_jams_document(annotations, result.duration), indent=2) + "\n"


def build_jams_document(annotations: list[Json], duration: float) -> Json:
    metadata = {"duration": duration, "jams_version": "0.3.4"}
    return {"file_metadata": metadata, "annotations": annotations, "sandbox": {}}


def build_flat_annotation(result: Segmentation, sandbox: Json) -> Json:
    """Return one level as a `segment_open` annotation, with its letters in the sandbox."""
    data = [_build_section_observation(row, row["label"]) for row in _list_sections(result)]
    return _build_annotation("segment_open", data, result, {**sandbox, "letters": result.letters})


def build_multi_annotation(levels: Sequence[Segmentation], sandbox: Json) -> Json:
    """Return levels, coarsest first, as a `multi_segment` annotation."""
    data = [
        _build_section_observation(
            row, {"label": row["label"], "letter": row["letter"], "level": depth}
        )
        for depth, level in enumerate(levels)
        for row in _list_sections(level)
    ]
    return _build_annotation("multi_segment", data, levels[0], sandbox)


def _build_rhythm_annotations(result: Segmentation, sandbox: Json) -> list[Json]:
    """Return a `beat` annotation, whose values are positions in the bar, and a `tempo` one."""
    beats = zip(result.beats.tolist(), result.beat_positions.tolist(), strict=True)
    observations = {
        "beat": [_build_observation(time, 0, position, None) for time, position in beats],
        # A tempo's confidence is its weight among the tempos, and there is only one.
        "tempo": [_build_observation(0, result.duration, bpm, 1.0)] if (bpm := result.bpm) else [],
    }
    return [
        _build_annotation(namespace, data, result, sandbox)
        for namespace, data in observations.items()
        if data
    ]


def _build_annotation(
    namespace: str, data: list[Json], result: Segmentation, sandbox: Json
) -> Json:
    return {
        "namespace": namespace,
        "annotation_metadata": {"data_source": "msaf_skip", "version": __version__},
        "sandbox": sandbox,
        "time": 0,
        "duration": result.duration,
        "data": data,
    }


def _build_section_observation(row: Json, value: str | Json) -> Json:
    return _build_observation(row["start"], row["end"] - row["start"], value, row["confidence"])


def _build_observation(
    time: float, duration: float, value: object, confidence: float | None
) -> Json:
    return {"time": time, "duration": duration, "value": value, "confidence": confidence}


def has_audio_suffix(path: Path) -> bool:
    # Imported here, because commands that write only tables do not load FFmpeg.
    from msaf_skip.audio.decode import AUDIO_SUFFIXES

    return path.suffix.lower() in AUDIO_SUFFIXES


def require_audio_path(result: Segmentation, required_by: str) -> Path:
    """Return the audio file that was segmented. A loaded result has its name but no directory."""
    path = Path(result.source or "")
    if not has_audio_suffix(path):
        raise MsafSkipError(
            f"the result's source ({result.source}) is not an audio file, "
            f"which {required_by} requires; pass audio="
        )
    return path


def format_ffmetadata(result: Segmentation) -> str:
    """Return the sections as chapters in FFmpeg's metadata format."""
    return ";FFMETADATA1\n" + "".join(
        f"\n[CHAPTER]\nTIMEBASE=1/1000\nSTART={start}\nEND={end}\n"
        f"title={_escape_ffmetadata(label)}\n"
        for start, end, label in _list_millisecond_intervals(result)
    )


def format_webvtt(result: Segmentation) -> str:
    return "WEBVTT\n" + "".join(
        f"\n{number}\n{_format_vtt_time(start)} --> {_format_vtt_time(end)}\n"
        f"{escape(collapse_whitespace(label), quote=False)}\n"
        for number, (start, end, label) in enumerate(_list_millisecond_intervals(result), 1)
    )


def format_cue_sheet(result: Segmentation, directory: Path | None = None) -> str:
    """Return a CUE sheet to be saved in `directory`, or by default beside the audio."""
    audio = require_audio_path(result, "a CUE sheet")
    if len(result.labels) > _MAX_CD_TRACKS:
        raise MsafSkipError(
            f"{audio}: a CUE sheet holds at most {_MAX_CD_TRACKS} tracks, got "
            f"{len(result.labels)} sections; use the chapters or vtt format"
        )
    path = _get_relative_path(audio, directory) if directory and is_file(audio) else audio.name
    if re.search(r'["\r\n]', path):
        raise MsafSkipError(f"{audio}: a CUE sheet cannot name a file with a quote or a line break")
    lines = [
        f"TITLE {_quote_cue_title(audio.stem)}",
        f'FILE "{path}" {_CUE_FILE_TYPES.get(audio.suffix.lower(), "WAVE")}',
    ]
    for number, (start, label) in enumerate(zip(result.times[:-1], result.labels, strict=True), 1):
        seconds, frames = divmod(round(start * _CD_FRAME_RATE), _CD_FRAME_RATE)
        lines += [
            f"  TRACK {number:02} AUDIO",
            f"    TITLE {_quote_cue_title(label)}",
            f"    INDEX 01 {seconds // 60:02}:{seconds % 60:02}:{frames:02}",
        ]
    sheet = "\n".join(lines) + "\n"
    # Without a byte order mark, Windows programs read the sheet in the system's code page. That
    # is the right reading of a file name that is not UTF-8, whose bytes are surrogates here.
    needs_mark = not sheet.isascii() and not re.search("[\udc80-\udcff]", path)
    return "\N{BYTE ORDER MARK}" * needs_mark + sheet


def _list_millisecond_intervals(result: Segmentation) -> list[tuple[int, int, str]]:
    times = [round(time * 1000) for time in result.times.tolist()]
    return list(zip(times[:-1], times[1:], result.labels, strict=True))


def _escape_ffmetadata(text: str) -> str:
    return _pad_trailing_backslash(re.sub(r"[=;#\\\r\n]", r"\\\g<0>", text.replace("\0", " ")))


def _pad_trailing_backslash(text: str) -> str:
    """Add a space after a final backslash, which parsers would take to escape the delimiter."""
    return f"{text} " if text.endswith("\\") else text


def _format_vtt_time(milliseconds: int) -> str:
    minutes, remainder = divmod(milliseconds, 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{remainder / 1000:06.3f}"


def _quote_cue_title(text: str) -> str:
    # The format cannot escape a double quote.
    title = collapse_whitespace(text).replace('"', "'")[: _MAX_CD_TITLE_LENGTH - 1]
    return f'"{_pad_trailing_backslash(title)}"'


def _get_relative_path(audio: Path, directory: Path) -> str:
    target = audio.parent.resolve() / audio.name
    with suppress(ValueError):  # There is no relative path to another drive
        return os.path.relpath(target, directory.resolve())
    return str(target)
