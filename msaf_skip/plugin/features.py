"""MSAF's features for the runner: decoding, harmonic-percussive separation and reuse per track."""

from collections.abc import Mapping
from copy import copy
from pathlib import Path
from typing import Any

import librosa
import numpy as np
import soundfile
from scipy.ndimage import median_filter

from msaf_skip.audio.decode import decode_source_blocks
from msaf_skip.plugin.host import load_msaf
from msaf_skip.util.types import Array

_KERNEL_SIZE = 31  # librosa's default
_BLOCK_FRAMES = 64  # Fits in the CPU cache, which makes the masks much faster


class FeatureStore:
    """One track's features, which all algorithms share in memory. No cache file is used."""

    min_frame_count = 11
    """MSAF runs no algorithm on fewer frames."""
    beat_offset = 0
    """The index of the beat-synchronous frame that starts at `frame_times[i]`, minus `i`."""

    def __init__(self, file_struct: Any) -> None:
        self.file_struct = copy(file_struct)  # The copy shares the original's memory
        self.file_struct.features_file = None

    def select_features(self, config: Mapping[str, Any]) -> Any:
        """Return the `Features` that `config` specifies."""
        features = load_msaf().base.Features.select_features(
            config["feature"],
            self.file_struct,
            config["annot_beats"],
            config["framesync"],
            multibeat=config.get("multibeat", False),
            barwise=config.get("barwise", False),
        )
        # MSAF looks for the separation under this key before it calls librosa's slower one.
        key = "hpss", self.file_struct.audio_file, features.sr
        self.file_struct.remember(key, lambda: compute_hpss(features._load_audio()))
        return features

    def close(self) -> None:
        """Release the store's resources, of which this class has none."""


def load_audio(path: str, *, sr: int) -> tuple[Array, int]:
    """Replace `librosa.load`. libsndfile is tried first, since MSAF's results depend on it."""
    Path(path).stat()  # MSAF expects an OSError for a missing file
    try:
        with soundfile.SoundFile(path) as sound_file:
            return librosa.load(sound_file, sr=sr)[0], sr
    except soundfile.SoundFileError, UnicodeError:
        blocks = [(samples.mean(axis=0), rate) for samples, rate in decode_source_blocks(path)]
    samples = np.concatenate([samples for samples, _ in blocks])
    return librosa.resample(samples, orig_sr=blocks[0][1], target_sr=sr), sr


def compute_hpss(samples: Array) -> tuple[Array, Array]:
    """Return exactly the harmonic and percussive signals of `librosa.effects.hpss`, faster."""
    frames = librosa.stft(samples).T
    time_medians = _median_filter_rows(np.abs(frames).T).T
    components = np.empty((2, *frames.shape), frames.dtype)
    for start in range(0, len(frames), _BLOCK_FRAMES):
        block = slice(start, start + _BLOCK_FRAMES)
        magnitude, phase = librosa.magphase(frames[block])
        mask = librosa.util.softmask(
            np.ascontiguousarray(time_medians[block]),
            _median_filter_rows(magnitude),
            power=2.0,
            split_zeros=True,
        )
        components[0, block] = (magnitude * mask) * phase
        components[1, block] = (magnitude * (1.0 - mask)) * phase
    harmonic, percussive = (
        librosa.istft(stft.T, dtype=samples.dtype, length=len(samples)) for stft in components
    )
    return harmonic, percussive


def _median_filter_rows(matrix: Array) -> Array:
    # SciPy's running median is ten times faster but one-dimensional, so concatenate the rows.
    radius = _KERNEL_SIZE // 2
    padded = np.pad(matrix, ((0, 0), (radius, radius)), mode="symmetric")
    return median_filter(padded.ravel(), _KERNEL_SIZE).reshape(padded.shape)[:, radius:-radius]
