"""`baseline`: a boundary at fixed intervals."""

import numpy as np

from msaf_skip.detectors.options import DetectorOptions
from msaf_skip.detectors.song import Song
from msaf_skip.segmentation import Segmentation


def detect(song: Song, options: DetectorOptions, weights: None) -> Segmentation:
    spacing = song.duration / options.n_segments if options.n_segments else options.spacing
    spacing = max(spacing, options.min_duration or 0)
    # The margin keeps rounding from adding a near-empty section at the end.
    last = song.duration - (options.min_duration or 0) + (1e-6 if options.min_duration else -1e-6)
    return Segmentation.from_boundaries(np.arange(spacing, last, spacing), song.duration)
