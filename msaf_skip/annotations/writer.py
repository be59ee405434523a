"""The table of output formats, and writing a `Segmentation` to bytes, a file or a stream."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NamedTuple

from msaf_skip.annotations.daw_exports import encode_midi, format_rekordbox_xml, get_audio_location
from msaf_skip.annotations.text_exports import (
    format_beats,
    format_cue_sheet,
    format_ffmetadata,
    format_jams,
    format_json,
    format_json_line,
    format_lab,
    format_sections_csv,
    format_webvtt,
    has_audio_suffix,
)
from msaf_skip.errors import MsafSkipError, make_invalid_choice_error
from msaf_skip.segmentation import Segmentation
from msaf_skip.util.files import PathLike, write_atomically
from msaf_skip.util.overwrite_guard import OverwriteGuard


class _OutputFormat(NamedTuple):
    suffix: str
    serialize: Callable[[Segmentation], str | bytes]


_FORMATS_BY_NAME = {
    "jams": _OutputFormat(".jams", format_jams),
    "lab": _OutputFormat(".lab", format_lab),
    "csv": _OutputFormat(".csv", format_sections_csv),
    "json": _OutputFormat(".json", format_json),
    "jsonl": _OutputFormat(".jsonl", format_json_line),
    "beats": _OutputFormat(".beats", format_beats),
    # Audacity's label tracks have the layout of a .lab file.
    "audacity": _OutputFormat(".audacity", format_lab),
    "chapters": _OutputFormat(".chapters", format_ffmetadata),
    "cue": _OutputFormat(".cue", format_cue_sheet),
    "vtt": _OutputFormat(".vtt", format_webvtt),
    "midi": _OutputFormat(".mid", encode_midi),
    "rekordbox": _OutputFormat(".xml", lambda result: format_rekordbox_xml([result])),
}
FORMATS = tuple(_FORMATS_BY_NAME)
_FORMAT_NAMES_BY_SUFFIX = {".txt": "audacity", ".mid": "midi"} | {
    f".{name}": name for name in FORMATS
}


def get_file_suffix(format: str) -> str:
    """Return the suffix, with its dot, of a file in this format."""
    return _get_format(format).suffix


def to_bytes(
    result: Segmentation,
    format: str,
    directory: Path | None = None,
    *,
    source_name: str | None = None,
) -> bytes:
    """Return a file's content.

    A CUE sheet refers to its audio relative to `directory`. `source_name` replaces the audio
    file's name as the ``source`` that JSON and JAMS record.
    """
    if source_name is not None:
        result = replace(result, provenance={**result.provenance, "source": source_name})
    return _encode_content(_serialize_result(result, format, directory))


def to_text(result: Segmentation, format: str) -> str:
    content = _serialize_result(result, format, None)
    if isinstance(content, bytes):
        raise MsafSkipError(f"format={format} is binary; save it to a file or a binary stream")
    return content


def save(result: Segmentation, path: PathLike | IO[Any], format: str | None = None) -> None:
    """Write to a stream, or to a file in the format that its suffix names."""
    if not isinstance(path, str | os.PathLike):
        if format is None:
            raise MsafSkipError(f"a stream requires format=, one of {', '.join(FORMATS)}")
        _write_stream(path, _serialize_result(result, format, None))
        return
    suffix = Path(path).suffix.lower()
    try:
        name = format or _FORMAT_NAMES_BY_SUFFIX.get(suffix, suffix.removeprefix("."))
        content = _serialize_result(result, name, Path(path).parent)
    except MsafSkipError as error:
        raise MsafSkipError(f"{path}: {error}") from None
    if has_audio_suffix(Path(path)):
        raise MsafSkipError(f"{path}: has the suffix of an audio file; choose another path")
    with write_atomically(path) as temporary:
        temporary.write_bytes(_encode_content(content))


def write_rekordbox(
    results: Iterable[Segmentation], path: PathLike | IO[Any], *, overwrite: bool = False
) -> None:
    """Write many songs' beat grids and section cues as one file that Rekordbox imports.

    Parameters
    ----------
    results : iterable of Segmentation
        Each from an audio file, whose absolute path is written to the XML.
    path : path or stream
    overwrite : bool
        Replace a file at `path` even if it is not an earlier export of these songs.

    Returns
    -------
    None

    Examples
    --------
    >>> write_rekordbox(map(segment, ["one.mp3", "two.mp3"]), "set.xml")  # doctest: +SKIP
    """
    if not isinstance(path, str | os.PathLike):
        _write_stream(path, format_rekordbox_xml(results))
        return
    songs = list(results)
    OverwriteGuard(map(get_audio_location, songs), overwrite=overwrite).write_text(
        path, format_rekordbox_xml(songs)
    )


def _get_format(format: str) -> _OutputFormat:
    if format.lower() not in _FORMATS_BY_NAME:
        raise make_invalid_choice_error("format", format, FORMATS)
    return _FORMATS_BY_NAME[format.lower()]


def _serialize_result(result: Segmentation, format: str, directory: Path | None) -> str | bytes:
    serialize = _get_format(format).serialize
    return (
        format_cue_sheet(result, directory) if serialize is format_cue_sheet else serialize(result)
    )


def _encode_content(content: str | bytes) -> bytes:
    # A file name that is not UTF-8 keeps its bytes.
    return content if isinstance(content, bytes) else content.encode("utf-8", "surrogateescape")


def _write_stream(stream: IO[Any], content: str | bytes) -> None:
    if not hasattr(stream, "encoding"):
        stream.write(_encode_content(content))
    elif isinstance(content, str):
        stream.write(content)
    else:
        raise MsafSkipError(
            "format=midi is binary; pass a binary stream, such as sys.stdout.buffer"
        )
