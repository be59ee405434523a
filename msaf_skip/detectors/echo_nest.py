"""`ten`: the sections of a saved Echo Nest or Spotify audio analysis."""

import json

import numpy as np

from msaf_skip.detectors.options import DetectorOptions
from msaf_skip.detectors.song import Song
from msaf_skip.errors import MsafSkipError
from msaf_skip.segmentation import Segmentation, validate_duration
from msaf_skip.skips.histogram import MAX_OVERRUN_SECONDS
from msaf_skip.util.files import require_file


def detect(song: Song, options: DetectorOptions, weights: None) -> Segmentation:
    path = require_file(song.analysis_path)
    if options.n_segments or options.min_duration:
        raise MsafSkipError(
            f"{path}: ten reads saved sections, so n_segments= and min_duration= cannot apply"
        )
    try:
        sections = json.loads(path.read_bytes())["sections"]
        starts = np.unique([float(section["start"]) for section in sections])
        end = max(float(section["start"]) + float(section["duration"]) for section in sections)
    except (KeyError, TypeError, ValueError) as error:
        raise MsafSkipError(
            f"{path}: not an audio analysis: expected JSON whose 'sections' have a start and "
            "a duration"
        ) from error
    duration = end if song.audio is None else song.duration
    if not end > 0:
        raise MsafSkipError(f"{path}: the analysis ends at {end:.1f} s; expected a positive time")
    # An analysis may end before its audio, but not after it.
    validate_duration(end, min(end, duration), MAX_OVERRUN_SECONDS, f"{path} and {song.name}")
    return Segmentation.from_boundaries(starts[(starts > 0) & (starts < duration)], duration)
