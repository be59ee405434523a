"""Splitting of a recording into pieces of music, each analyzed as if it were a separate file.

A network's output depends on the silence around a song, and even on the phase of the frame grid.
Each piece is therefore trimmed, and its frames are aligned to its first onset. The pieces are
known only after the whole file is decoded, so the samples are kept for their second analysis.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from tempfile import SpooledTemporaryFile
from threading import Lock
from typing import IO

import numpy as np

from msaf_skip.audio.decode import SAMPLE_RATE
from msaf_skip.audio.frames import assemble_timeline
from msaf_skip.audio.silence import compute_frame_levels, detect_active_frames
from msaf_skip.audio.spectra import HOP, MEL_RATE, PowerSpectrograms, Spectra, compute_powers
from msaf_skip.audio.transitions import find_transitions
from msaf_skip.util.files import translate_os_errors
from msaf_skip.util.types import Array

PIECE_THREADS = 2
"""How many pieces of one recording are processed at a time."""

_MAX_PAUSE_SECONDS = 30  # A longer silence always splits, however similar its two sides are
_CHROMA_HOP = 2 * HOP
_ONSET_SEARCH_SAMPLES = 20 * SAMPLE_RATE
_ONSET_WINDOW_SAMPLES = 128
_ONSET_POWER_RATIO = 10 ** (-25 / 10)  # To the maximum of the searched samples; above any hiss
_NEGLIGIBLE_OFFSET_SAMPLES = 16
_TRIM_DB = -40
_MAX_TRIMMED_FRAMES = round(10 * MEL_RATE)  # A longer quiet passage is part of the music
_MAX_MEMORY_BYTES = 320 * 2**20  # An hour of samples; the rest goes to a temporary file
_READ_SAMPLES = 1 << 17


@dataclass(frozen=True, eq=False)
class Piece:
    """One piece of music.

    Attributes
    ----------
    spectra : Spectra
    start : float
        The time of the first frame of `spectra` in the recording, in seconds.
    active_interval : tuple of float
        The start and end of its sound, including the quiet ends that `spectra` omits.
    """

    spectra: Spectra
    start: float
    active_interval: tuple[float, float]

    @property
    def end(self) -> float:
        return self.start + self.spectra.duration


@dataclass(frozen=True, eq=False)
class Recording:
    """A recording's pieces, at least one and in order, and its duration in seconds."""

    pieces: list[Piece]
    duration: float

    @classmethod
    def from_spectra(cls, spectra: Spectra) -> Recording:
        """Return a recording whose only piece is `spectra`, untrimmed."""
        return cls([Piece(spectra, 0.0, (0.0, spectra.duration))], spectra.duration)

    @property
    def mel_spectrogram(self) -> Array:
        """The pieces' log-mel frames on the recording's timeline, with 0 between them."""
        parts = [(piece.start, np.asarray(piece.spectra.mel)) for piece in self.pieces]
        return assemble_timeline(parts, MEL_RATE, self.duration)


class _SampleStore:
    """Keeps float32 samples in `file`, for reading by several threads."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._lock = file, Lock()

    def append_block(self, block: Array) -> Array:
        """Store `block`, and return it."""
        with translate_os_errors("the temporary copy of the samples", "written"):
            self._file.write(np.ascontiguousarray(block, np.float32).data)
        return block

    def read_blocks(self, start: int, end: int) -> Iterator[Array]:
        for offset in range(start, end, _READ_SAMPLES):
            with self._lock:
                self._file.seek(4 * offset)
                data = self._file.read(4 * min(_READ_SAMPLES, end - offset))
            yield np.frombuffer(data, np.float32)


def split_recording(blocks: Iterable[Array]) -> Recording:
    """Split mono blocks at `SAMPLE_RATE` into pieces, and compute each piece's spectra."""
    with SpooledTemporaryFile(_MAX_MEMORY_BYTES) as file:
        store = _SampleStore(file)
        powers, padding = _compute_aligned_powers(map(store.append_block, blocks))
        sample_count = powers.sample_count - padding
        spans = (_find_piece_frames(powers) * HOP - padding).clip(0, sample_count)
        if len(spans) == 1 and spans[0, 0] < _ONSET_SEARCH_SAMPLES / 4:  # Aligned already
            pieces = [_trim_piece(powers, -padding, spans[0])]
        else:
            spans = spans[spans[:, 0] < spans[:, 1]]
            with ThreadPoolExecutor(PIECE_THREADS) as pool:
                pieces = list(pool.map(partial(_analyze_piece, store), spans))
    return Recording(pieces, sample_count / SAMPLE_RATE)


def _analyze_piece(store: _SampleStore, span: Array) -> Piece:
    powers, padding = _compute_aligned_powers(store.read_blocks(*span))
    return _trim_piece(powers, span[0] - padding, span)


def _compute_aligned_powers(blocks: Iterable[Array]) -> tuple[PowerSpectrograms, int]:
    """Prepend zeros so that a frame is centered on the first onset.

    Returns the spectrograms and the number of zeros.
    """
    remaining, head = iter(blocks), np.zeros(0, np.float32)
    while len(head) < _ONSET_SEARCH_SAMPLES and (block := next(remaining, None)) is not None:
        head = np.concatenate((head, block))
    energy = np.cumsum(head[:_ONSET_SEARCH_SAMPLES] ** 2, dtype=float)
    energy[_ONSET_WINDOW_SAMPLES:] -= energy[:-_ONSET_WINDOW_SAMPLES].copy()
    onset = int(np.argmax(energy >= _ONSET_POWER_RATIO * energy.max()))
    padding = _CHROMA_HOP + (-onset % _CHROMA_HOP if onset > _NEGLIGIBLE_OFFSET_SAMPLES else 0)
    return compute_powers(chain([np.zeros(padding, np.float32), head], remaining)), padding


def _find_piece_frames(powers: PowerSpectrograms) -> Array:
    """Return the first and last active mel frame of each piece, (pieces, 2)."""
    active_frames = np.flatnonzero(detect_active_frames(powers))
    if not len(active_frames):
        return np.array([[0, len(powers.mel)]])
    long_pauses = 1 + np.flatnonzero(np.diff(active_frames) > _MAX_PAUSE_SECONDS * MEL_RATE)
    spans = []
    for run in np.split(active_frames, long_pauses):
        for start, end in pairwise([run[0] - 1, *find_transitions(powers, run), run[-1] + 1]):
            frames = run[(run >= start) & (run < end)]
            spans.append((max(frames[0] - 1, start), min(frames[-1] + 1, end)))
    return np.array(spans)


def _trim_piece(powers: PowerSpectrograms, origin: int, span: Array) -> Piece:
    """Trim the quiet ends of the samples in `span`. Frame 0 of `powers` is at sample `origin`."""
    first, last = (span - origin) // HOP
    is_loud = compute_frame_levels(powers.mel)[first : last + 1] > _TRIM_DB
    start = first + min(int(is_loud.argmax()), _MAX_TRIMMED_FRAMES)
    end = last + 1 - min(int(is_loud[::-1].argmax()), _MAX_TRIMMED_FRAMES)
    start += start % 2
    if start >= end - 1:  # Only a click
        start, end = first - first % 2, last + 1
    spectra = powers.slice_frames(start, end).to_spectra()
    active_start, active_end = (span / SAMPLE_RATE).tolist()
    return Piece(spectra, float(origin + start * HOP) / SAMPLE_RATE, (active_start, active_end))
