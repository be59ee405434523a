"""Sections in plain JSON: our results, All-In-One's, or a list of starts, ends and labels."""

import codecs
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from msaf_skip.annotations.beat_files import compute_bar_positions
from msaf_skip.annotations.intervals import (
    DurationGetter,
    LabeledInterval,
    Levels,
    build_levels,
    normalize_interval,
    parse_confidence,
)
from msaf_skip.annotations.plausibility import validate_beat_times
from msaf_skip.annotations.text_exports import FORMAT_VERSION
from msaf_skip.errors import MsafSkipError, require_known_version
from msaf_skip.segmentation import LEVELS
from msaf_skip.util.files import PathLike, require_file, translate_os_errors


def is_json(path: Path) -> bool:
    """Detect JSON by the suffix or, since a result can have any name, by an opening brace."""
    if path.suffix.lower() in (".jams", ".json"):
        return True
    with translate_os_errors(path, "read"), require_file(path).open("rb") as stream:
        return stream.read(64).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{")


@contextmanager
def translate_document_errors(source: object, kind: str) -> Iterator[None]:
    """Raise the errors that a malformed JSON document causes in the block as `MsafSkipError`."""
    try:
        yield
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise MsafSkipError(f"{source}: not a valid {kind}: {cause}") from error


@contextmanager
def open_json(path: PathLike) -> Iterator[Any]:
    """Yield a file's JSON document. Errors in interpreting it name the file."""
    with translate_os_errors(path, "read"):
        content = require_file(path).read_bytes()
    kind = "JAMS reference" if Path(path).suffix.lower() == ".jams" else "section file"
    with translate_document_errors(path, kind):
        if Path(path).suffix.lower() == ".jsonl" and len(content.strip().splitlines()) > 1:
            raise MsafSkipError(
                f"{path}: contains several results; parse each line with json.loads and pass it "
                "to Segmentation.from_dict"
            )
        document = json.loads(content)
        if _is_jams_before_0_2(document):
            raise MsafSkipError(
                f"{path}: JAMS files from before version 0.2 are not supported; "
                "use the data set's newer files, or export its sections as .lab files"
            )
        yield document


def parse_json_levels(document: Any, source: str, get_duration: DurationGetter) -> Levels:
    """Return the levels of a document that `open_json` yields."""
    if isinstance(document, list):
        document = {"sections": document}
    require_known_version(source, "result", document.get("format_version", 1), FORMAT_VERSION)
    structural = document.get("sections") or document.get("segments")
    if not structural:
        raise ValueError('it has no "annotations", "sections" or "segments"')
    intervals = {
        name: list(filter(None, map(_parse_interval, rows)))
        for name, rows in zip(LEVELS, (structural, document.get("extended")), strict=True)
        if rows
    }
    fields = parse_provenance(document) | _parse_beat_fields(document)
    levels = build_levels(intervals, source, get_duration)
    return {name: replace(level, **fields) for name, level in levels.items()}


def parse_provenance(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `Segmentation` fields that state how a JSON or JAMS result was computed."""
    if not isinstance(record.get("algorithm"), str):
        return {}
    provenance = {key: value for key, value in record.items() if isinstance(value, str)}
    provenance.pop("level", None)
    algorithm, source = provenance.pop("algorithm"), provenance.pop("source", None)
    return {"algorithm": algorithm, "source": source, "provenance": provenance}


def _is_jams_before_0_2(document: Any) -> bool:
    """Before 0.2, each kind of annotation had its own list, such as `sections`."""
    if not isinstance(document, dict) or "annotations" in document:
        return False
    first_items = (value[0] for value in document.values() if isinstance(value, list) and value)
    return any(isinstance(item, dict) and "annotation_metadata" in item for item in first_items)


def _parse_interval(row: Mapping[str, Any]) -> LabeledInterval | None:
    start, end, label, letter = row["start"], row.get("end"), row.get("label"), row.get("letter")
    has_end = end is not None or row.get("duration") is not None
    if end is None:
        end = float(start) + float(row.get("duration") or 0)
    return normalize_interval(
        LabeledInterval(
            float(start),
            float(end),
            "" if label is None else str(label),
            None if letter is None else str(letter),
            parse_confidence(row.get("confidence")),
            parse_confidence(row.get("label_confidence")),
            has_end,
        )
    )


def _parse_beat_fields(document: Mapping[str, Any]) -> dict[str, Any]:
    beats = np.array(document.get("beats") or [], float)
    if beats.ndim != 1 or not np.isfinite(beats).all() or (np.diff(beats) < 0).any():
        raise ValueError('"beats" must be a list of increasing times')
    validate_beat_times(beats)
    if not (positions := document.get("beat_positions")):
        positions = compute_bar_positions(beats, np.array(document.get("downbeats") or [], float))
    if np.shape(positions) != beats.shape:
        raise ValueError(f"it has {len(beats)} beats but {len(positions)} beat_positions")
    return {"beats": beats, "beat_positions": np.array(positions, int)}
