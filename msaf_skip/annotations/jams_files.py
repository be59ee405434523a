"""Reading and writing reference annotations in JAMS files, version 0.2 and later.

An annotation's level is the one that its sandbox names, `extended` for SALAMI's lower namespace,
and otherwise `structural`. Annotator n is the n-th annotation of each level, unless the sandbox has
an `annotator_index`. The files are read as plain JSON, which is much faster than the jams library.
"""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import compress, count, product
from string import ascii_lowercase
from typing import Any, NamedTuple

import numpy as np

from msaf_skip.annotations.intervals import (
    UNANNOTATED,
    LabeledInterval,
    Levels,
    apply_function_labels,
    fill_gaps,
    normalize_interval,
    normalize_label,
    parse_confidence,
    parse_number,
)
from msaf_skip.annotations.json_files import open_json, parse_provenance
from msaf_skip.annotations.plausibility import validate_beat_times
from msaf_skip.annotations.text_exports import build_flat_annotation, build_jams_document
from msaf_skip.errors import MsafSkipError, format_truncated_list
from msaf_skip.segmentation import LEVELS, Segmentation, make_default_labels
from msaf_skip.util.files import PathLike, write_text
from msaf_skip.util.types import Array

NO_LABEL = "@"
"""MSAF's spelling of the label -1. Its evaluation then omits the label metrics."""

_FUNCTION_NAMESPACE = "segment_salami_function"
_LOWER_NAMESPACE = "segment_salami_lower"
_LEVEL_BY_NAMESPACE = {"segment_salami_upper": "structural", _LOWER_NAMESPACE: "extended"}
_LOWER_LETTER = re.compile(r"[a-z][a-z]?'*|[Ss]ilence")

type _JamsObject = dict[str, Any]


class ParsedReference(NamedTuple):
    """One annotator's sections. Each attribute is a mapping by level, `structural` first.

    Attributes
    ----------
    levels : dict of Segmentation
        Each covers 0 to the file's duration. Empty sections are dropped, an overlap ends where
        the next section starts, and a gap is a section labelled `UNANNOTATED`. SALAMI's letters
        are `letters`, and its functions, if the file has them, are the structural `labels`.
    intervals : dict of ndarray, shape (n, 2)
        The non-empty sections as they are stored, which is how MSAF scores them.
    values : dict of list of str
        The JAMS value of each of `intervals`, which MSAF's label metrics compare.
    """

    levels: Levels
    intervals: dict[str, Array]
    values: dict[str, list[str]]


def read_reference_annotators(
    path: PathLike, annotators: Sequence[int] = (0, 1)
) -> dict[int, ParsedReference]:
    """Return several annotators' sections from one parse of a file.

    The first of `annotators` is required. Any other is omitted if it is missing or invalid.
    """
    with open_json(path) as document:
        references = {annotators[0]: parse_reference(document, annotators[0], path)}
        for annotator in annotators[1:]:
            with suppress(MsafSkipError, LookupError, TypeError, ValueError):
                references[annotator] = parse_reference(document, annotator, path)
        return references


def read_references(path: PathLike, annotator: int = 0) -> Levels:
    """Return one annotator's levels. `reader.read_levels` accepts other formats too."""
    return read_reference_annotators(path, [annotator])[annotator].levels


def read_raw_sections(path: PathLike, annotator: int = 0) -> dict[str, tuple[Array, list[str]]]:
    """Return `ParsedReference.intervals` and `ParsedReference.values` in pairs, by level."""
    _, intervals, values = read_reference_annotators(path, [annotator])[annotator]
    return {level: (intervals[level], values[level]) for level in intervals}


def parse_reference(document: _JamsObject, annotator: int, path: PathLike) -> ParsedReference:
    """Return one annotator's sections from a document that `open_json` yields."""
    annotations = _select_annotations(document, annotator, path)
    sections, values = {}, {}
    for role, annotation in annotations.items():
        sections[role], values[role] = _parse_sections(annotation)
    stated_duration = float((document.get("file_metadata") or {}).get("duration") or 0)
    duration = max(stated_duration, *(row.end for rows in sections.values() for row in rows))
    levels = {role: fill_gaps(rows, duration, str(path)) for role, rows in sections.items()}
    if functions := levels.pop(_FUNCTION_NAMESPACE, None):
        levels["structural"] = apply_function_labels(levels["structural"], functions)
    beat_fields = _parse_beat_fields(document)
    return ParsedReference(
        {
            name: replace(level, **parse_provenance(_get_sandbox(annotations[name])), **beat_fields)
            for name, level in levels.items()
        },
        {name: np.array([row[:2] for row in sections[name]]) for name in levels},
        {name: values[name] for name in levels},
    )


def list_annotators(document: _JamsObject, path: PathLike) -> list[int]:
    annotations = enumerate(_group_by_role(document, path)["structural"])
    return sorted({_get_annotator(annotation, index) for index, annotation in annotations})


def make_annotator_error(path: PathLike, annotator: int, annotator_count: int) -> MsafSkipError:
    return MsafSkipError(
        f"{path}: no annotator {annotator}; the file has {annotator_count}, counted from 0"
    )


def write_reference(
    path: PathLike, *annotators: Mapping[str, Segmentation], **options: Any
) -> None:
    """Write `format_reference` to a file."""
    write_text(path, format_reference(*annotators, **options))


def format_reference(
    levels: Mapping[str, Segmentation],
    *other_annotators: Mapping[str, Segmentation],
    data_source: str = "",
    corpus: str = "",
    title: str = "",
    artist: str = "",
    lettered: bool = False,
) -> str:
    """Return valid JAMS, with one annotation for each level of each annotator.

    An `UNANNOTATED` section is written as a gap, or MSAF would score boundaries that nobody
    marked. With `lettered`, the values, which MSAF's label metrics compare, are the letters, and
    the labels are the sandbox's `functions`.

    MSAF finds an annotator by counting annotations, and a level by its namespace. Therefore all
    the structural levels come first, and the extended ones use SALAMI's lower namespace.
    """
    annotators = (levels, *other_annotators)
    metadata = {"annotation_metadata": {"data_source": data_source, "corpus": corpus}}
    annotations = [
        _build_annotation(annotator[level], {"level": level, "annotator_index": index}, lettered)
        | metadata
        for level in LEVELS
        for index, annotator in enumerate(annotators)
        if level in annotator
    ]
    duration = max(level.duration for annotator in annotators for level in annotator.values())
    document = build_jams_document(annotations, duration)
    document["file_metadata"] |= {"title": title, "artist": artist}
    # One line for each section. `indent` would disable the C encoder.
    return json.dumps(document).replace('{"time": ', '\n{"time": ') + "\n"


def _build_annotation(level: Segmentation, sandbox: _JamsObject, lettered: bool) -> _JamsObject:
    values = level.letters if lettered and level.letters else level.labels
    is_lower = sandbox["level"] == "extended"
    if is_lower:
        values = _convert_to_lower_letters(values)
    if values != level.labels:
        sandbox = sandbox | {"functions": level.labels}
    annotation = build_flat_annotation(replace(level, labels=values, confidences=None), sandbox)
    if is_lower:
        annotation["namespace"] = _LOWER_NAMESPACE
    is_annotated = [label != UNANNOTATED for label in level.labels]
    annotation["data"] = list(compress(annotation["data"], is_annotated))
    for key in ("letters", "functions"):
        if column := annotation["sandbox"].get(key):
            annotation["sandbox"][key] = list(compress(column, is_annotated))
    return annotation


def _convert_to_lower_letters(labels: list[str]) -> list[str]:
    """Map each distinct label to a letter, unless the lower namespace allows them all."""
    if all(label == UNANNOTATED or _LOWER_LETTER.fullmatch(label) for label in labels):
        return labels
    letters = (
        first + second + "'" * prime_count
        for prime_count in count()
        for first, second in product(["", *ascii_lowercase], ascii_lowercase)
    )
    letter_by_label = dict(zip(dict.fromkeys(labels), letters, strict=False))
    return [letter_by_label[label] for label in labels]


def _group_by_role(document: _JamsObject, path: PathLike) -> dict[str, list[_JamsObject]]:
    """Group the section annotations by level, with SALAMI's functions under their namespace."""
    annotations = [annotation for annotation in document["annotations"] if annotation.get("data")]
    msaf_runs = [
        sandbox for sandbox in map(_get_sandbox, annotations) if "boundaries_id" in sandbox
    ]
    if len(msaf_runs) > 1:
        ids = format_truncated_list(run["boundaries_id"] for run in msaf_runs)
        raise MsafSkipError(
            f"{path}: contains the estimations of {len(msaf_runs)} runs of MSAF ({ids}); "
            "save each run to a separate file"
        )
    flat = [item for item in annotations if str(item["namespace"]).startswith("segment_")]
    nested = (item for item in annotations if item["namespace"] == "multi_segment")
    by_role = defaultdict(list)
    for annotation in flat or [level for item in nested for level in _flatten_hierarchy(item)]:
        by_role[_get_role(annotation)].append(annotation)
    if not by_role:
        raise MsafSkipError(f"{path}: the file has no section annotation")
    if "structural" not in by_role:
        role = _FUNCTION_NAMESPACE if _FUNCTION_NAMESPACE in by_role else "extended"
        by_role["structural"] = by_role.pop(role)
    return by_role


def _select_annotations(
    document: _JamsObject, annotator: int, path: PathLike
) -> dict[str, _JamsObject]:
    """Return an annotator's annotations by level, followed by their SALAMI functions if any."""
    by_role = _group_by_role(document, path)
    annotations = {
        role: annotation
        for role in (*LEVELS, _FUNCTION_NAMESPACE)
        for index, annotation in enumerate(by_role[role])
        if _get_annotator(annotation, index) == annotator
    }
    if "structural" not in annotations:
        raise make_annotator_error(path, annotator, len(by_role["structural"]))
    return annotations


def _get_sandbox(annotation: _JamsObject) -> _JamsObject:
    return annotation.get("sandbox") or {}


def _get_annotator(annotation: _JamsObject, default: int) -> int:
    return int(_get_sandbox(annotation).get("annotator_index", default))


def _get_role(annotation: _JamsObject) -> str:
    level = str(_get_sandbox(annotation).get("level")).strip().lower()
    if level in LEVELS:
        return level
    if (namespace := annotation["namespace"]) == _FUNCTION_NAMESPACE:
        return _FUNCTION_NAMESPACE
    return _LEVEL_BY_NAMESPACE.get(namespace, "structural")


def _list_observations(annotation: _JamsObject) -> list[_JamsObject]:
    data = annotation["data"]
    if isinstance(data, dict):  # The dense form has a list for each field
        return [dict(zip(data, row, strict=True)) for row in zip(*data.values(), strict=True)]
    return data


def _flatten_hierarchy(annotation: _JamsObject) -> list[_JamsObject]:
    """Return the coarsest and the finest level of a `multi_segment` annotation, as flat ones."""
    observations = _list_observations(annotation)
    depths = [row["value"]["level"] for row in observations]
    levels = []
    for name, depth in zip(LEVELS, sorted({min(depths), max(depths)}), strict=False):
        rows = [row for row in observations if row["value"]["level"] == depth]
        sandbox = {"level": name, "letters": [row["value"].get("letter") for row in rows]}
        data = [row | {"value": row["value"]["label"]} for row in rows]
        levels.append(annotation | {"data": data, "sandbox": _get_sandbox(annotation) | sandbox})
    return levels


def _parse_sections(annotation: _JamsObject) -> tuple[list[LabeledInterval], list[str]]:
    """Return the non-empty sections in order, and the JAMS value of each."""
    rows, sandbox = _list_observations(annotation), _get_sandbox(annotation)
    labels = values = [str(row["value"]) for row in rows]
    if "boundaries_id" in sandbox and NO_LABEL in values:
        labels, sandbox = make_default_labels(len(rows)), {}
    are_letters = annotation["namespace"] in _LEVEL_BY_NAMESPACE and "letters" not in sandbox
    missing = [None] * len(rows)

    def get_column(key: str, default: list[Any]) -> list[Any]:
        column = sandbox.get(key)
        return column if isinstance(column, list) and len(column) == len(rows) else default

    columns = zip(
        rows,
        values,
        map(str, get_column("functions", labels)),
        get_column("letters", labels if are_letters else missing),
        map(parse_confidence, get_column("label_confidences", missing)),
        strict=True,
    )
    pairs = []
    for row, value, label, letter, label_confidence in columns:
        start, confidence = float(row["time"]), parse_confidence(row.get("confidence"))
        end = start + float(row["duration"])
        section = LabeledInterval(start, end, label, letter, confidence, label_confidence)
        if (normalized := normalize_interval(section)) and normalized.end > normalized.start:
            pairs.append((normalized, normalize_label(value)))
    if not pairs:
        raise ValueError("every section has a duration of 0")
    pairs.sort(key=lambda pair: pair[0][:2])
    return [section for section, _ in pairs], [value for _, value in pairs]


def _parse_beat_fields(document: _JamsObject) -> dict[str, Any]:
    """Return the `Segmentation` fields of the first beat annotation."""
    for annotation in document["annotations"]:
        if annotation.get("namespace") in ("beat", "beat_position") and annotation.get("data"):
            position_by_time = {
                float(row["time"]): _parse_bar_position(row.get("value"))
                for row in _list_observations(annotation)
            }
            beats = sorted(position_by_time)
            validate_beat_times(np.array(beats))
            positions = np.array([position_by_time[beat] for beat in beats], int)
            return {"beats": np.array(beats), "beat_positions": positions}
    return {}


def _parse_bar_position(value: Any) -> int:
    position = parse_number(value.get("position") if isinstance(value, dict) else value)
    return int(position) if position and position >= 1 else 0
