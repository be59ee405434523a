"""MSAF's `estimations/<stem>.jams`, which all algorithms and concurrent processes share."""

import hashlib
import json
import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from msaf_skip.annotations.jams_files import NO_LABEL
from msaf_skip.annotations.reader import measure_duration, read_header_duration
from msaf_skip.annotations.text_exports import (
    Json,
    build_flat_annotation,
    build_jams_document,
    build_multi_annotation,
)
from msaf_skip.datasets.layout import Track
from msaf_skip.errors import MsafSkipError
from msaf_skip.plugin.host import get_msaf_version, load_msaf
from msaf_skip.plugin.run_config import RunConfig, to_json_value
from msaf_skip.segmentation import Segmentation
from msaf_skip.skips.profile import hash_profile_source
from msaf_skip.util.files import get_status, lock_file, translate_os_errors, write_text

logger = logging.getLogger("msaf_skip")

FORMAT_VERSION = 1

# The keys that MSAF stores in a sandbox besides the settings.
_METADATA_KEYS = ("boundaries_id", "labels_id", "timestamp")
_DURATION_TOLERANCE_SECONDS = 1  # Decoders differ by less


def save_estimation(
    track: Track, run: RunConfig, levels: Sequence[Segmentation], file: Path | None = None
) -> None:
    """Add an estimation. It replaces an unedited one of the same run on the same audio file."""
    file = file or get_estimations_path(track)
    new_annotation = _build_annotation(track, run, levels)
    with lock_file(file, ".lock"):  # One lock file per directory, since it is never deleted
        document = _read_document(file)
        retained = [
            annotation
            for annotation in document["annotations"]
            if not _matches_run(annotation, run, track) or _is_edited(annotation)
        ]
        document["annotations"] = [*retained, new_annotation]
        durations = [annotation.get("duration") or 0 for annotation in document["annotations"]]
        if not all(map(_get_record, retained)):
            durations.append(document["file_metadata"].get("duration") or 0)
        document["file_metadata"]["duration"] = max(durations)
        write_text(file, json.dumps(document, indent=2))


def load_estimation(track: Track, run: RunConfig, file: Path | None = None) -> list[Segmentation]:
    """Return the levels of a saved estimation, coarsest first. Raise if its inputs changed."""
    file = file or get_estimations_path(track)
    annotation = _select_annotation(_read_document(file)["annotations"], run, track, file)
    try:
        levels = _parse_levels(annotation)
    except (LookupError, TypeError, ValueError, MsafSkipError) as error:
        raise MsafSkipError(f"{file}: the estimation of {run} is corrupt: {error}") from error
    if changed_file := _find_changed_input(annotation, levels[0].duration, track, run):
        raise MsafSkipError(
            f"{file}: {changed_file} has changed since {run} ran on it; run msaf.process again"
        )
    return levels


def find_estimation(jam: Any, boundaries_id: str, labels_id: str | None, params: Json) -> Any:
    """Replace MSAF's function, which matches ids and settings as regular expressions."""
    run = RunConfig.from_ids(boundaries_id, labels_id, params)
    for annotation in reversed(jam.annotations):
        if _matches_run({"sandbox": vars(annotation.sandbox)}, run):
            return annotation
    return None


def get_estimations_path(track: Track) -> Path:
    return track.root / load_msaf().config.dataset.estimations_dir / f"{track.id}.jams"


def _select_annotation(annotations: list[Json], run: RunConfig, track: Track, file: Path) -> Json:
    if matches := [candidate for candidate in annotations if _matches_run(candidate, run, track)]:
        return matches[-1]
    matches = [
        candidate for candidate in annotations if _matches_other_release(candidate, run, track)
    ]
    if len(matches) != 1:
        raise MsafSkipError(
            f"{file}: no estimation of {run} with these weights and options; "
            "run msaf.process with them first"
        )
    logger.warning(
        "%s: the estimation of %s is from MSAF %s, whose settings and results differ from %s",
        file,
        run,
        matches[0]["annotation_metadata"]["version"],
        get_msaf_version(),
    )
    return matches[0]


def _matches_run(annotation: Json, run: RunConfig, track: Track | None = None) -> bool:
    return _matches_audio(annotation, track) and _get_identity(annotation, run) == run.identity


def _matches_other_release(annotation: Json, run: RunConfig, track: Track) -> bool:
    """Match MSAF's own ids by the caller's explicit settings, since releases change the others."""
    saved_version = (annotation.get("annotation_metadata") or {}).get("version")
    if run.our_ids or saved_version in (None, "", get_msaf_version()):
        return False
    sandbox, settings = annotation.get("sandbox") or {}, run.identity["settings"]
    expected = {key: run.identity[key] for key in ("boundaries_id", "labels_id", "hier")}
    expected |= {key: settings[key] for key in run.explicit_keys & settings.keys()}
    return _matches_audio(annotation, track) and all(
        sandbox.get(key) == value for key, value in expected.items()
    )


def _matches_audio(annotation: Json, track: Track | None) -> bool:
    audio_name = _get_audio_name(track) if track else None
    return audio_name is None or _get_record(annotation).get("audio") in (audio_name, None)


def _get_audio_name(track: Track) -> str | None:
    """Distinguish `a.wav` from `a.mp3`, or two albums' `01.mp3`, which share a JAMS file."""
    return track.audio.relative_to(track.root).as_posix() if track.audio else None


def _get_record(annotation: Json) -> Json:
    return (annotation.get("sandbox") or {}).get("msaf_skip", {})


def _get_identity(annotation: Json, run: RunConfig) -> Json | None:
    """Return the stored `RunConfig.identity`, or rebuild it for an unpatched MSAF's annotation."""
    sandbox = annotation.get("sandbox") or {}
    ids = sandbox.get("boundaries_id"), sandbox.get("labels_id")
    if _get_record(annotation) or run.our_ids or ids != (run.boundaries_id, run.labels_id):
        return _get_record(annotation).get("run")
    # Not merged over the defaults, which would give it the settings of a later release.
    settings = {key: value for key, value in sandbox.items() if key not in _METADATA_KEYS}
    return replace(run, config={"hier": False} | settings).identity


def _is_edited(annotation: Json) -> bool:
    saved_hash = _get_record(annotation).get("sections_sha256")
    return saved_hash is not None and saved_hash != _hash_sections(annotation)


def _hash_sections(annotation: Json) -> str | None:
    """Hash the fields that a user would edit, in a form that a round trip through jams keeps."""
    with suppress(LookupError, TypeError, ValueError):
        rows = [
            json.dumps([float(row["time"]), float(row["duration"]), row["value"]], sort_keys=True)
            for row in annotation["data"]
        ]
        return hashlib.sha256("".join(sorted(rows)).encode()).hexdigest()
    return None


def _get_input_files(track: Track, run: RunConfig) -> dict[str, Any]:
    """Return the files that an estimation depends on, by kind."""
    kinds = {"audio", *run.required_inputs}
    if run.boundaries_id == "gt" or run.config["annot_beats"]:
        kinds.add("reference")
    files = {kind: run.config.get(kind) or getattr(track, kind) for kind in sorted(kinds)}
    return {kind: file for kind, file in files.items() if file}


def _hash_input_files(track: Track, run: RunConfig) -> dict[str, str]:
    hashes = {}
    for kind, file in _get_input_files(track, run).items():
        with suppress(MsafSkipError, OSError):  # Such as empty audio beside published features
            hashes[kind] = hash_profile_source(file)
    return hashes


def _find_changed_input(annotation: Json, duration: float, track: Track, run: RunConfig) -> Any:
    """Return an input file that has changed. Without stored hashes, compare the duration."""
    if (saved_hashes := _get_record(annotation).get("inputs")) is not None:
        for kind, digest in _hash_input_files(track, run).items():
            if saved_hashes.get(kind, digest) != digest:
                return _get_input_files(track, run)[kind]
    elif track.audio and run.boundaries_id != "gt":
        durations = (read(track.audio) for read in (read_header_duration, measure_duration))
        with suppress(MsafSkipError):
            if all(abs(actual - duration) > _DURATION_TOLERANCE_SECONDS for actual in durations):
                return track.audio
    return None


def _build_annotation(track: Track, run: RunConfig, levels: Sequence[Segmentation]) -> Json:
    sandbox = {
        "boundaries_id": run.boundaries_id,
        "labels_id": run.labels_id,
        "timestamp": datetime.now().strftime("%Y/%m/%d %H:%M:%S"),
        # MSAF's own reader looks for every key of its caller's config.
        **to_json_value({key: run.config[key] for key in run.list_stored_keys()}),
        **run.provenance,
        "msaf_skip": {
            "format_version": FORMAT_VERSION,
            "audio": _get_audio_name(track),
            "run": run.identity,
            "inputs": _hash_input_files(track, run),
        },
    }
    if run.uses_features:  # Both versions affect the results
        sandbox |= {"msaf_version": get_msaf_version(), "librosa_version": version("librosa")}
    levels = [
        level if level.letters else replace(level, labels=[NO_LABEL] * len(level.labels))
        for level in levels
    ]
    annotation = (
        build_multi_annotation(levels, sandbox)
        if run.hier
        else build_flat_annotation(levels[0], sandbox)
    )
    if not run.our_ids:
        annotation["annotation_metadata"] = {"data_source": "MSAF", "version": get_msaf_version()}
    annotation["sandbox"]["msaf_skip"]["sections_sha256"] = _hash_sections(annotation)
    return annotation


def _parse_levels(annotation: Json) -> list[Segmentation]:
    rows = sorted(annotation["data"], key=lambda row: row["time"])
    if annotation["namespace"] != "multi_segment":
        level, letters = _parse_level(rows), annotation["sandbox"].get("letters")
        has_valid_letters = letters and not _is_edited(annotation)
        return [replace(level, letters=letters if has_valid_letters else level.labels)]
    rows_by_level = defaultdict(list)
    for row in rows:
        rows_by_level[row["value"]["level"]].append(row | {"value": row["value"]["label"]})
    return [_parse_level(rows_by_level[level]) for level in sorted(rows_by_level)]


def _parse_level(rows: list[Json]) -> Segmentation:
    times = [*(row["time"] for row in rows), rows[-1]["time"] + rows[-1]["duration"]]
    return Segmentation(np.array(times), [row["value"] for row in rows])


def _read_document(file: Path) -> Json:
    if get_status(file) is None:
        return build_jams_document([], 0)
    with translate_os_errors(file, "read"):
        content = file.read_bytes()
    try:
        document = json.loads(content)
        if not all(isinstance(annotation, dict) for annotation in document["annotations"]):
            raise ValueError("an annotation is not an object")
        return {"file_metadata": {}, **document}
    except (KeyError, TypeError, ValueError) as error:
        raise MsafSkipError(f"{file}: not valid JAMS ({error}); repair or remove it") from error
