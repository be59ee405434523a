"""A song with clicks on its boundaries and ticks on its beats."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from msaf_skip.annotations.text_exports import require_audio_path
from msaf_skip.audio.decode import SAMPLE_RATE, convert_array_blocks, load_samples
from msaf_skip.audio.encode import open_audio_writer
from msaf_skip.segmentation import Segmentation, validate_duration
from msaf_skip.util.files import PathLike
from msaf_skip.util.overwrite_guard import OverwriteGuard
from msaf_skip.util.types import Array


class _Click(NamedTuple):
    frequency: float
    peak: float
    seconds: float


# The music and the loudest click add up to full scale.
_MUSIC_PEAK = 0.55
_STRUCTURAL, _EXTENDED = _Click(1760, 0.45, 0.12), _Click(880, 0.45, 0.12)
_DOWNBEAT, _BEAT = _Click(3520, 0.3, 0.025), _Click(2640, 0.18, 0.025)
# A click decays to this fraction of its peak.
_FINAL_LEVEL = 0.015
_DURATION_TOLERANCE_SECONDS = 5


def sonify_result(
    result: Segmentation,
    audio: PathLike | Array | None,
    sr: float | None,
    path: PathLike | None,
    beats: bool,
    overwrite: bool,
) -> tuple[Array, int]:
    source = require_audio_path(result, "sonify") if audio is None else audio
    if isinstance(source, str | os.PathLike):
        name, music = str(source), load_samples(source)
    else:
        name, music = "audio", np.concatenate(list(convert_array_blocks(source, sr)))
    # The recording may continue after the sections, but it must not end before them.
    duration = min(len(music) / SAMPLE_RATE, result.duration)
    validate_duration(
        duration, result.duration, _DURATION_TOLERANCE_SECONDS, f"{name} and the sections"
    )
    mix = music * np.float32(_MUSIC_PEAK / max(np.abs(music).max(), 1e-6))
    mix += _synthesize_clicks(result, len(mix), beats)
    if path is not None:
        guard = OverwriteGuard([source], overwrite=overwrite)
        with open_audio_writer(Path(path), guard, SAMPLE_RATE, 1, len(mix)) as file:
            file.write(mix)
    return mix, SAMPLE_RATE


def _synthesize_clicks(result: Segmentation, sample_count: int, beats: bool) -> Array:
    """Return the click track. Where clicks coincide, the higher level of structure wins."""
    ticks = [(_BEAT, result.beats), (_DOWNBEAT, result.downbeats)] if beats else []
    boundaries = [(_EXTENDED, result.levels[-1].times[1:-1]), (_STRUCTURAL, result.times[1:-1])]
    track = np.zeros(sample_count, np.float32)
    for (frequency, peak, length), times in ticks + boundaries:
        seconds = np.arange(round(length * SAMPLE_RATE)) / SAMPLE_RATE
        click = peak * np.sin(2 * np.pi * frequency * seconds) * _FINAL_LEVEL ** (seconds / length)
        for time in times[times >= 0]:
            window = track[round(time * SAMPLE_RATE) :][: len(click)]
            window[:] = click[: len(window)]
    return track
