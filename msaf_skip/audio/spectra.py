"""Log-mel and chroma frames, computed while the audio is still being decoded."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain
from zipfile import BadZipFile

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import sparse

from msaf_skip.audio.decode import SAMPLE_RATE
from msaf_skip.errors import MsafSkipError
from msaf_skip.util.files import PathLike, require_file
from msaf_skip.util.types import Array

HOP = 1024
MEL_RATE = SAMPLE_RATE / HOP
CHROMA_RATE = MEL_RATE / 2
FINE_STEPS = 4
FINE_RATE = MEL_RATE * FINE_STEPS
N_MELS = 64
N_FINE_BANDS = 20
MEL_RANGE_HZ = (40.0, 8000.0)

_MEL_FFT = 2048
_CHROMA_FFT = 4096
_FINE_FFT = 512
_FINE_RANGE_HZ = (0.0, 10_500.0)
_PITCHES = np.arange(33, 93)  # Five octaves from A1, since chroma starts at A
_BASS_WEIGHTS = ([48, 60], [1, 0])  # Each register's weight, at these pitches
_TREBLE_WEIGHTS = ([45, 57, 80, 96], [0, 1, 1, 0.3])
_POWER_FLOOR = 1e-5  # 50 dB under the mean band of a loud frame
_SILENT_POWER = 1e-12
_MIN_DURATION_SECONDS = 8
_STATIONARY_RANGE = 0.2  # 10 dB; a second of white noise varies by up to 6


@dataclass(frozen=True, eq=False)
class Spectra:
    """The input features of the audio detectors. No array depends on the recording's gain.

    Attributes
    ----------
    mel : ndarray, shape (frames, 64), or None
        Log-mel at `MEL_RATE`: 0 is silence and about 1 is loud. None when only chroma is known.
    chroma : ndarray, shape (ceil(frames / 2), 24)
        At `CHROMA_RATE`: twelve bass bins, then twelve treble bins, each from A.
    duration : float
        Seconds.
    fine : ndarray, shape (frames * 4, 20), or None
        Like `mel`, but in broad bands at `FINE_RATE`, for the timing of onsets.
    """

    mel: Array | None
    chroma: Array
    duration: float
    fine: Array | None = None

    @classmethod
    def from_chroma(cls, chroma: Array) -> Spectra:
        """Wrap bass and treble chroma at `MEL_RATE`, as McGill Billboard publishes it."""
        chroma = np.asarray(chroma, np.float32)
        padded = np.pad(chroma, ((1, 1), (0, 0)), mode="edge")
        smooth = (padded[:-2] + 2 * chroma + padded[2:]) / 4
        return cls(None, smooth[::2], len(chroma) / MEL_RATE)

    @property
    def is_nonstationary(self) -> bool:
        """False for silence, a steady tone or noise, and a clip too short to have sections."""
        frames = self.chroma if self.mel is None else self.mel
        second_count = int(self.duration) - 2  # Excludes the onset and the offset
        if self.duration < _MIN_DURATION_SECONDS:
            return False
        rate = int(len(frames) / self.duration)
        seconds = (
            frames[rate : rate * (second_count + 1)].reshape(second_count, rate, -1).mean(axis=1)
        )
        return bool(np.ptp(seconds, axis=0).max() > _STATIONARY_RANGE)


def read_chroma(path: PathLike) -> Spectra:
    """Read an .npz file whose array `chroma` is what `Spectra.from_chroma` takes."""
    try:
        with np.load(require_file(path)) as arrays:
            chroma = np.asarray(arrays["chroma"], np.float32)
    except (KeyError, TypeError, ValueError, BadZipFile) as error:
        raise MsafSkipError(f"{path}: not an .npz file with an array called chroma") from error
    if chroma.shape[1:] != (24,) or not len(chroma) or not np.isfinite(chroma).all():
        raise MsafSkipError(f"{path}: the chroma must be rows of 24 finite numbers")
    return Spectra.from_chroma(chroma)


@dataclass(frozen=True, eq=False)
class PowerSpectrograms:
    """The bands of `Spectra` as linear power, which can be sliced before normalization.

    `pitches` has a column for each semitone, at `CHROMA_RATE`.
    """

    mel: Array
    pitches: Array
    fine: Array
    sample_count: int

    def slice_frames(self, start: int, end: int) -> PowerSpectrograms:
        """Return the mel frames from `start`, which must be even, to `end`."""
        return PowerSpectrograms(
            self.mel[start:end],
            self.pitches[start // 2 : (end + 1) // 2],
            self.fine[start * FINE_STEPS : end * FINE_STEPS],
            min(self.sample_count, end * HOP - 1) - start * HOP,
        )

    def to_spectra(self) -> Spectra:
        """Normalize by the 95th percentile of the frames' power, and compress."""
        reference_power = np.float32(max(np.percentile(self.mel.mean(axis=1), 95), _SILENT_POWER))
        return Spectra(
            _compress_powers(self.mel, reference_power),
            _compute_chroma(self.pitches / reference_power),
            self.sample_count / SAMPLE_RATE,
            _compress_powers(self.fine, reference_power),
        )


def compute_spectra(blocks: Iterable[Array]) -> Spectra:
    """Analyze mono blocks at `SAMPLE_RATE`. Frame k is centered on sample ``k * HOP``."""
    return compute_powers(blocks).to_spectra()


def compute_powers(blocks: Iterable[Array]) -> PowerSpectrograms:
    sample_count = 0

    def count_samples() -> Iterator[Array]:
        nonlocal sample_count
        for block in blocks:
            sample_count += len(block)
            yield block

    parts = map(_compute_block_powers, _overlap_blocks(count_samples()))
    mel, pitches, fine = map(np.concatenate, zip(*parts, strict=True))
    return PowerSpectrograms(mel, pitches, fine, sample_count).slice_frames(
        0, sample_count // HOP + 1
    )


def mix_log_spectra(first: Array, second: Array) -> Array:
    """Approximate the log-mel frames of the sum of two signals."""
    nepers = np.float32(-np.log(_POWER_FLOOR))
    return np.log(np.exp(nepers * first) + np.exp(nepers * second)) / nepers


def _compress_powers(powers: Array, reference_power: np.float32) -> Array:
    return np.log1p(powers / (reference_power * _POWER_FLOOR)) / np.float32(-np.log(_POWER_FLOOR))


def _overlap_blocks(blocks: Iterable[Array]) -> Iterator[Array]:
    """Yield overlapping blocks that each contain a whole number of chroma frames."""
    buffer = np.zeros(_CHROMA_FFT // 2, np.float32)
    for block in chain(blocks, [np.zeros(_CHROMA_FFT // 2 + HOP, np.float32)]):
        buffer = np.concatenate((buffer, block))
        window_count = (len(buffer) - _CHROMA_FFT) // (2 * HOP) + 1
        if window_count > 0:
            yield buffer[: (window_count - 1) * 2 * HOP + _CHROMA_FFT]
            buffer = buffer[window_count * 2 * HOP :]


def _compute_block_powers(samples: Array) -> tuple[Array, Array, Array]:
    mel_bank, pitch_bank, fine_bank = _get_filter_banks()
    mel = _compute_band_powers(samples[(_CHROMA_FFT - _MEL_FFT) // 2 :], _MEL_FFT, HOP, mel_bank)
    fine = _compute_band_powers(
        samples[(_CHROMA_FFT - _FINE_FFT) // 2 :], _FINE_FFT, HOP // FINE_STEPS, fine_bank
    )
    return mel, _compute_band_powers(samples, _CHROMA_FFT, 2 * HOP, pitch_bank), fine


def _compute_band_powers(samples: Array, n_fft: int, hop: int, bank: sparse.csr_array) -> Array:
    frames = sliding_window_view(samples, n_fft)[::hop] * _get_window(n_fft)
    # SciPy's FFT starts a thread pool that never ends. NumPy's is nearly as fast with an explicit
    # norm; with the default norm, it takes several times as long on float32.
    power = np.abs(np.fft.rfft(frames, norm="forward")[:, : bank.shape[1]]) ** 2
    return np.ascontiguousarray((bank @ power.T).T)


def _compute_chroma(pitches: Array) -> Array:
    level = np.log1p(pitches * np.float32(100))
    # Subtracting the local mean over pitch keeps the notes, and removes drums and timbre.
    padded = np.pad(level, ((0, 0), (3, 3)), mode="edge")
    local_mean = sum(padded[:, shift : shift + len(_PITCHES)] for shift in range(7)) / 7
    notes = np.maximum(level - local_mean, 0)
    registers = (
        notes * np.interp(_PITCHES, *weights).astype(np.float32)
        for weights in (_BASS_WEIGHTS, _TREBLE_WEIGHTS)
    )
    return np.hstack([register.reshape(len(notes), -1, 12).sum(axis=1) for register in registers])


@cache
def _get_window(n_fft: int) -> Array:
    return np.hanning(n_fft + 1)[:-1].astype(np.float32)


@cache
def _get_filter_banks() -> tuple[sparse.csr_array, ...]:
    """Return mel, semitone and broad filters. librosa's would cost a second of imports."""
    pitch_edges = 440 * 2 ** ((np.arange(_PITCHES[0] - 1, _PITCHES[-1] + 2) - 69) / 12)
    return (
        _build_triangular_filters(_compute_mel_edges(MEL_RANGE_HZ, N_MELS), _MEL_FFT),
        _build_triangular_filters(pitch_edges, _CHROMA_FFT),
        _build_triangular_filters(_compute_mel_edges(_FINE_RANGE_HZ, N_FINE_BANDS), _FINE_FFT),
    )


def _compute_mel_edges(range_hz: tuple[float, float], n_bands: int) -> Array:
    low, high = np.log1p(np.array(range_hz) / 700)
    return 700 * np.expm1(np.linspace(low, high, n_bands + 2))


def _build_triangular_filters(edges_hz: Array, n_fft: int) -> sparse.csr_array:
    frequencies = np.fft.rfftfreq(n_fft, 1 / SAMPLE_RATE)
    frequencies = frequencies[frequencies < edges_hz[-1]]
    rows = [
        np.interp(frequencies, corners, [0, 1, 0]) for corners in sliding_window_view(edges_hz, 3)
    ]
    return sparse.csr_array(np.array(rows, np.float32))
