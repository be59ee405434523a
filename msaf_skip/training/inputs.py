"""The files that a track needs for training, and the cached examples that are built from them."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from msaf_skip.annotations.reader import read_levels
from msaf_skip.datasets.layout import Track
from msaf_skip.errors import MsafSkipError
from msaf_skip.skips.profile import hash_profile_source
from msaf_skip.synthesis.score import get_performance_path
from msaf_skip.training.examples import count_arrays, get_cached_file, get_sound_path, store_arrays
from msaf_skip.training.methods import Stage, find_method, hash_training_code
from msaf_skip.training.weak_labels import get_weak_label_path
from msaf_skip.util.files import hash_file

# The kinds of input that are not attributes of `Track`.
_DERIVED_INPUTS = {
    "weak_labels": get_weak_label_path,
    "audio_or_chroma": get_sound_path,
    "performance": lambda track: get_performance_path(track.root, track.id),
    "reference_or_beats_or_words": lambda track: (
        track.reference or track.beats or track.words or _find_input(track, "performance")
    ),
}


def list_missing_inputs(track: Track, algorithm: str) -> list[str]:
    """Return the kinds of file that `track` lacks for training `algorithm`, as words."""
    missing = (kind for kind in find_method(algorithm).inputs if not _find_input(track, kind))
    return [kind.replace("_", " ") for kind in missing]


def hash_inputs(algorithm: str, level: str, track: Track) -> dict[str, str]:
    """Return the hash of each training input of `track`, or raise if it cannot be trained on."""
    method = find_method(algorithm)
    kinds = (*method.inputs, *method.optional_inputs)
    if missing := list_missing_inputs(track, algorithm):
        raise MsafSkipError(f"{track.root / track.id}: {algorithm} needs its {missing[0]}")
    reference = track.reference if "reference" in kinds else None
    if reference and level not in read_levels(reference, audio=track.audio):
        raise MsafSkipError(f"{reference}: has no annotation for level={level}")
    files = {kind: _find_input(track, kind) for kind in kinds}
    return {kind: hash_profile_source(file) for kind, file in files.items() if file}


def prepare_examples(
    stages: Sequence[Stage],
    level: str,
    earlier_weights: Path | None,
    hashed_track: tuple[Track, dict[str, str]],
) -> list[Path | None]:
    """Return a track's cached example for each stage, or None where it lacks the stage's labels."""
    track, hashes = hashed_track
    arguments = (track, level, earlier_weights) if earlier_weights else (track, level)
    input_key = level, hashes, earlier_weights and hash_file(earlier_weights)
    paths = []
    for stage in stages:
        cache_key = stage.module_name, stage.example, input_key
        path = get_cached_file("examples", hash_training_code(), cache_key)
        store_arrays(path, partial(getattr(stage.module, stage.example), *arguments))
        paths.append(path if count_arrays(path) else None)
    return paths


def _find_input(track: Track, kind: str) -> Path | None:
    path = _DERIVED_INPUTS[kind](track) if kind in _DERIVED_INPUTS else getattr(track, kind)
    return path if path and path.exists() else None
