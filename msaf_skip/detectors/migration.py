"""Loading `structure-nn` weights that are of an earlier format, or that lack a stage."""

from collections.abc import Callable

import numpy as np

from msaf_skip.util.types import Array

SUNG_LOGIT = 3.0
"""The voice logit of an ensemble member that has had no voice labels."""
VOICE_BAND_GROUPS = 7
"""The frequency positions that are left after the voice stage's convolutions."""

_NO_SPEECH_LOGIT = -30.0

type Tensors = dict[str, Array]


def get_stage_name(tensor_name: str) -> str:
    return tensor_name.partition(".")[0]


def migrate_tensors(tensors: Tensors, version: int, load_shipped: Callable[[], Tensors]) -> Tensors:
    """Return a file's tensors in the current architecture, with the same boundaries and labels.

    A missing stage is taken from the shipped weights. Format 1 has only the ensemble, and weights
    that were trained without beats have no rhythm stage.
    """
    stages = set(map(get_stage_name, tensors))
    if "members" not in stages or (version >= 3 and {"rhythm", "voice", "form"} <= stages):
        return tensors
    migrated = dict(tensors)
    for name, shipped in load_shipped().items():
        if "voice_output" in name:
            migrated.setdefault(name, np.full_like(shipped, SUNG_LOGIT * name.endswith("bias")))
        elif get_stage_name(name) not in stages:
            migrated[name] = shipped
        elif get_stage_name(name) == "voice" and version < 3:
            migrated[name] = _widen_voice_tensor(name, tensors.get(name), shipped)
    return migrated


def _widen_voice_tensor(name: str, narrow: Array | None, template: Array) -> Array:
    """Zero-pad a tensor of format 2, whose voice stage had fewer maps, layers and outputs."""
    wide = np.full_like(template, _NO_SPEECH_LOGIT * (name == "voice.output.bias"))
    if narrow is not None:
        view = wide
        if name == "voice.merge.weight":  # Its columns are flattened (band groups, maps)
            view, narrow = (x.reshape(len(x), VOICE_BAND_GROUPS, -1) for x in (wide, narrow))
        view[tuple(map(slice, narrow.shape))] = narrow
    return wide
