"""`Segmentation`, the result of every detector and reader, and the label vocabulary."""

# `inspect.signature` would otherwise evaluate names that are imported for type checking only.
from __future__ import annotations

import os
import re
from dataclasses import dataclass, field, replace
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from msaf_skip.errors import MsafSkipError
from msaf_skip.util.files import PathLike
from msaf_skip.util.types import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from numpy.typing import ArrayLike

    from msaf_skip.skips.histogram import SkipProfile


LEVELS = ("structural", "extended")
# The weight of recall in the boundary F-measure (Nieto et al. 2014).
BETA = 0.58

FUNCTIONS = ("intro", "verse", "pre-chorus", "chorus", "bridge", "instrumental", "outro", "silence")
"""The section functions, in the order of the network's outputs."""
LABELS = (*FUNCTIONS, "speech")
"""Every label that `structure-nn` emits. `speech` is talk with no music under it."""
SUNG = frozenset({"verse", "pre-chorus", "chorus", "bridge"})

# The first match wins, so "pre-chorus" comes before "chorus".
_FUNCTION_PATTERNS = (
    (r"silence", "silence"),
    (r"pre.?chorus|build", "pre-chorus"),
    (r"inst|solo|interlude|break|trans|pre.?verse|theme|riff", "instrumental"),
    (r"intro|fade.?in|opening", "intro"),
    (r"outro|coda|fade.?out|ending|conclusion", "outro"),
    (r"chorus|refrain|hook", "chorus"),
    (r"verse|rap", "verse"),
    (r"bridge", "bridge"),
)

MAX_BEAT_SECONDS = 2.0
"""A longer inter-beat interval (under 30 bpm) is a pause, unless it is typical of the song."""
_TEMPO_WINDOW_BEATS = 16
# Relative radii of the kernel that estimates the density of local beat periods.
_TEMPO_KERNEL_RADII = (0.001, 0.0025, 0.005, 0.01)
_TEMPO_TOLERANCE = 0.005


@dataclass(frozen=True, eq=False)
class Curve:
    """Values by frame. Row k belongs to the time ``k / rate`` seconds."""

    values: Array
    rate: float

    @property
    def times(self) -> Array:
        return np.arange(len(self.values)) / self.rate


@dataclass(frozen=True, eq=False)
class Segmentation:
    """A recording divided into n sections.

    Attributes
    ----------
    times : ndarray, shape (n + 1,)
        The boundaries in seconds, in increasing order, from 0 to the duration.
    labels : list of n str
        One of `LABELS` each, or "section 1", "section 2"... if the detector only finds boundaries.
    letters : list of n str, or None
        The same letter for sections that repeat each other. None if the detector cannot tell.
    confidences : ndarray, shape (n - 1,), or None
        From 0 to 1, for each of ``times[1:-1]``.
    curve : Curve or None
        The likelihood that the boundaries were picked from.
    extended : Segmentation or None
        The finer level, which keeps every boundary of this one. Set by ``hier=True``.
    algorithm : str
        The detector's id.
    provenance : dict
        The package version and, for a network, `weights_sha256`, `trained_on` and `licence`.
    source : str or None
        The audio file, or else the profile or analysis, that was segmented.
    label_confidences : ndarray, shape (n,), or None
        The probability that each section's label is correct.
    beats : ndarray
        Beat times in seconds, in increasing order. Empty if the music has no beat, or the
        detector tracks none.
    beat_positions : ndarray of int
        Each beat's position in its bar, from 1, or 0 if it is unknown.
    activations : dict of Curve, or None
        The network's probabilities by frame. Set by ``include_activations=True``.
    embeddings : Curve or None
        The network's last layer, (frames, channels). Set by ``include_embeddings=True``.

    Raises
    ------
    MsafSkipError
        If times are not finite or decrease, or if the lengths of the attributes disagree.

    Examples
    --------
    >>> Segmentation(np.array([0.0, 12.0, 40.0]), ["intro", "verse"]).duration
    40.0
    """

    times: Array
    labels: list[str]
    letters: list[str] | None = None
    confidences: Array | None = None
    curve: Curve | None = field(default=None, repr=False)
    extended: Segmentation | None = field(default=None, repr=False)
    algorithm: str = ""
    provenance: dict[str, str] = field(default_factory=dict, repr=False)
    source: str | None = None
    label_confidences: Array | None = field(default=None, repr=False)
    beats: Array = field(default_factory=lambda: np.zeros(0), repr=False)
    beat_positions: Array = field(default_factory=lambda: np.zeros(0, int), repr=False)
    activations: dict[str, Curve] | None = field(default=None, repr=False)
    embeddings: Curve | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name in ("times", "confidences", "label_confidences", "beats", "beat_positions"):
            if (values := getattr(self, name)) is not None:
                dtype = int if name == "beat_positions" else float
                object.__setattr__(self, name, _convert_to_vector(name, values, dtype))
        for name in ("labels", "letters"):
            if (values := getattr(self, name)) is not None:
                object.__setattr__(self, name, list(values))
        if not len(self.beat_positions):
            object.__setattr__(self, "beat_positions", np.zeros(len(self.beats), int))
        _validate_order("times", self.times)
        _validate_order("beats", self.beats)
        if len(self.times) < 2:
            raise MsafSkipError(f"times must hold a start and an end, got {self.times.tolist()}")
        section_count = len(self.times) - 1
        for name, expected in (
            ("labels", section_count),
            ("letters", section_count),
            ("confidences", section_count - 1),
            ("label_confidences", section_count),
            ("beat_positions", len(self.beats)),
        ):
            if (values := getattr(self, name)) is not None and len(values) != expected:
                raise MsafSkipError(f"{name} must have length {expected}, got {len(values)}")

    @classmethod
    def from_boundaries(cls, boundaries: ArrayLike, duration: float, **fields: Any) -> Segmentation:
        """Build numbered sections from boundaries.

        Parameters
        ----------
        boundaries : array
            Seconds, in increasing order, strictly inside the recording.
        duration : float
            The recording's length in seconds.
        **fields
            Any further attributes of the class, such as `confidences`.

        Returns
        -------
        Segmentation

        Examples
        --------
        >>> Segmentation.from_boundaries([12.0], 40.0).labels
        ['section 1', 'section 2']
        """
        times = np.concatenate(([0.0], boundaries, [duration]))
        return cls(times, make_default_labels(len(times) - 1), **fields)

    @property
    def duration(self) -> float:
        return float(self.times[-1])

    @property
    def has_labels(self) -> bool:
        """False if the labels are the defaults, "section 1", "section 2"..."""
        return self.labels != make_default_labels(len(self.labels))

    @property
    def intervals(self) -> Array:
        """Each section's start and end, shape (n, 2), as mir_eval takes them."""
        return np.column_stack((self.times[:-1], self.times[1:]))

    @property
    def downbeats(self) -> Array:
        """The beats that start a bar, in seconds."""
        return self.beats[self.beat_positions == 1]

    @property
    def bpm(self) -> float | None:
        """The predominant tempo in beats per minute, or None where there is no beat."""
        return _estimate_bpm(self._list_beat_periods()[1])

    @property
    def section_bpms(self) -> list[float | None]:
        """Each section's predominant tempo, or None for a section with no beat."""
        midpoints, periods = self._list_beat_periods()
        by_section = np.split(periods, np.searchsorted(midpoints, self.times[1:-1]))
        # A single interval is the overhang of a neighbouring section.
        return [_estimate_bpm(group) if len(group) > 1 else None for group in by_section]

    @property
    def beats_per_bar(self) -> int | None:
        """The most common bar length in beats, or None where no bar is known."""
        positions = self.beat_positions
        bar_lengths = positions[:-1][(positions[1:] == 1) & (positions[:-1] > 0)]
        if len(bar_lengths):
            return int(np.bincount(bar_lengths).argmax())
        return int(positions.max(initial=0)) or None

    @property
    def levels(self) -> list[Segmentation]:
        """This level and, if there is one, the extended one."""
        return [self, self.extended] if self.extended else [self]

    def preview(
        self, seconds: float = 30, *, skip_profile: PathLike | SkipProfile | None = None
    ) -> tuple[float, float]:
        """Select the excerpt that best represents the song.

        It starts at the most confident chorus or, if there is none, at the most repeated section.
        If beats are known, the start moves to the downbeat at or just before that boundary.

        Parameters
        ----------
        seconds : float
            The excerpt's duration. A shorter song is returned whole.
        skip_profile : path or SkipProfile, optional
            If given, an excerpt in which fewer listeners skip is preferred.

        Returns
        -------
        start, end : float
            Seconds.

        Examples
        --------
        >>> Segmentation(np.array([0, 40, 60, 100.0]), ["verse", "chorus", "outro"]).preview(30)
        (40.0, 70.0)
        """
        from msaf_skip.display.preview import select_preview

        return select_preview(self, seconds, skip_profile)

    def to_dict(self) -> dict[str, Any]:
        """Return what the JSON format holds: all but `curve`, `activations` and `embeddings`.

        Returns
        -------
        dict
            Plain lists, numbers and text, which `parse_result_dict` turns back into a result.

        Examples
        --------
        >>> Segmentation(np.array([0, 9.5, 20]), ["intro", "verse"]).to_dict()["sections"][1]["end"]
        20.0
        """
        from msaf_skip.annotations.text_exports import to_dict

        return to_dict(self)

    @staticmethod
    def from_dict(document: dict[str, Any]) -> Segmentation:
        """Rebuild a result from plain data.

        Parameters
        ----------
        document : dict
            From `to_dict`, or the parsed content of a file in the JSON format.

        Returns
        -------
        Segmentation

        Examples
        --------
        >>> Segmentation.from_dict({"sections": [{"start": 0, "end": 9, "label": "intro"}]}).labels
        ['intro']
        """
        from msaf_skip.annotations.reader import parse_result_dict

        return parse_result_dict(document)

    def to_text(self, format: str, *, audio: PathLike | None = None) -> str:
        """Return what `save` would write, in any format but "midi".

        Parameters
        ----------
        format, audio
            As for `save`.

        Returns
        -------
        str

        Examples
        --------
        >>> Segmentation(np.array([0, 9.5]), ["intro"]).to_text("lab").split()
        ['0.000000', '9.500000', 'intro']
        """
        from msaf_skip.annotations.writer import to_text

        return to_text(self._with_source(audio), format)

    def save(
        self, path: PathLike | IO[Any], format: str | None = None, *, audio: PathLike | None = None
    ) -> None:
        """Write the result to a file, atomically, or to a stream.

        Parameters
        ----------
        path : path or stream
            A stream may take text or bytes, and stays open.
        format : str, optional
            "jams", "lab", "csv", "json", "jsonl", "beats", "audacity", "chapters", "cue", "vtt",
            "midi" or "rekordbox". By default, the one that the path's suffix names.
        audio : path, optional
            The song's file, which "cue" and "rekordbox" point to. By default, `source`.

        Returns
        -------
        None

        Examples
        --------
        >>> result.save("song.vtt")  # doctest: +SKIP
        >>> import sys
        >>> Segmentation(np.array([0, 9.5]), ["intro"]).save(sys.stdout, "csv")
        start,end,label,letter,confidence,level
        0.0,9.5,intro,,,structural
        """
        from msaf_skip.annotations.writer import save

        save(self._with_source(audio), path, format)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the sections, the boundary likelihood and the beats.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Any plot whose x is in seconds, such as a spectrogram. By default, a new one.

        Returns
        -------
        matplotlib.axes.Axes

        Examples
        --------
        >>> result.plot().figure.savefig("song.png")  # doctest: +SKIP
        """
        from msaf_skip.display.plot import plot_segmentation

        return plot_segmentation(self, ax)

    def sonify(
        self,
        audio: PathLike | Array | None = None,
        sr: float | None = None,
        *,
        path: PathLike | None = None,
        beats: bool = True,
        overwrite: bool = False,
    ) -> tuple[Array, int]:
        """Mix the song with a click on each boundary, and a soft tick on each beat.

        Extended boundaries click an octave lower, and downbeats tick higher than other beats.

        Parameters
        ----------
        audio : path or ndarray, optional
            By default, the file that was segmented.
        sr : float, optional
            The sample rate of an array, in Hz.
        path : path, optional
            A .wav, .flac or .mp3 file to save the mix to.
        beats : bool
            False omits the ticks.
        overwrite : bool
            Replace a file at `path` even if it is not an earlier mix of this song.

        Returns
        -------
        samples : ndarray
            Mono.
        sr : int

        Examples
        --------
        >>> result.sonify(path="clicks.wav")  # doctest: +SKIP
        """
        from msaf_skip.display.sonification import sonify_result

        return sonify_result(self, audio, sr, path, beats, overwrite)

    def _list_beat_periods(self) -> tuple[Array, Array]:
        """Return the midpoint and length of each inter-beat interval that is not a pause."""
        beats = np.unique(self.beats)
        periods = np.diff(beats)
        median = np.quantile(periods, 0.5, method="lower") if len(periods) else 0
        is_beat = periods <= max(MAX_BEAT_SECONDS, 1.5 * median)
        return (beats[:-1] + periods / 2)[is_beat], periods[is_beat]

    def _with_source(self, audio: PathLike | None) -> Segmentation:
        return self if audio is None else replace(self, source=os.fspath(audio))

    def _repr_html_(self) -> str:
        from msaf_skip.display.plot import format_html

        return format_html(self)


def validate_duration(actual: float, expected: float, tolerance: float, subject: str) -> None:
    """Raise if two durations in seconds differ by more than `tolerance`.

    `subject` names the two sources, as in "song.lab and song.mp3".
    """
    if abs(actual - expected) > tolerance:
        raise MsafSkipError(
            f"{subject}: durations of {actual:.1f} s and {expected:.1f} s differ by more than "
            f"{tolerance:g} s; they may be of different recordings"
        )


def make_default_labels(section_count: int) -> list[str]:
    """Return the labels of a detector that only finds boundaries."""
    return [f"section {number}" for number in range(1, section_count + 1)]


def format_letter(index: int) -> str:
    """Return the letter of the section group `index`: A to Z, then AA, AB..."""
    prefix = format_letter(index // 26 - 1) if index >= 26 else ""
    return prefix + chr(ord("A") + index % 26)


def map_label_to_function(label: str) -> str | None:
    """Return the function that an annotator's label names, or None, as for a bare letter."""
    matches = (name for pattern, name in _FUNCTION_PATTERNS if re.search(pattern, label.lower()))
    return next(matches, None)


def _estimate_bpm(periods: Array) -> float | None:
    """Return the mode of the local tempo, given inter-beat intervals in seconds.

    A mean or a median could lie between two tempos of a mix, at a tempo that is never played.
    """
    if not len(periods):
        return None
    window = min(_TEMPO_WINDOW_BEATS, max(len(periods) // 4, 1))
    local_periods = np.sort(np.convolve(periods, np.full(window, 1 / window), "valid"))
    density = sum(
        np.searchsorted(local_periods, local_periods * (1 + radius))
        - np.searchsorted(local_periods, local_periods * (1 - radius))
        for radius in _TEMPO_KERNEL_RADII
    )
    mode = local_periods[np.argmax(density)]
    if np.isclose(np.median(local_periods), mode, rtol=1e-6):  # An exact grid needs no averaging
        return round(float(60 / mode), 2)
    # A short window averages out less timing jitter, so it needs a wider tolerance.
    tolerance = _TEMPO_TOLERANCE * _TEMPO_WINDOW_BEATS / window
    return round(float(60 / local_periods[np.abs(local_periods / mode - 1) < tolerance].mean()), 2)


def _convert_to_vector(name: str, values: ArrayLike, dtype: type = float) -> Array:
    """Return `values` as a one-dimensional array of finite numbers."""
    try:
        vector: Array = np.asarray(values, dtype)
    except (TypeError, ValueError) as error:
        raise MsafSkipError(f"{name} must be a sequence of numbers: {error}") from None
    if vector.ndim != 1:
        raise MsafSkipError(f"{name} must be one-dimensional, got shape {vector.shape}")
    if not np.isfinite(vector).all():
        raise MsafSkipError(f"{name} must be finite, got {vector[~np.isfinite(vector)][0]}")
    return vector


def _validate_order(name: str, times: Array) -> None:
    if len(indices := np.flatnonzero(np.diff(times) < 0)):
        previous, following = times[indices[0] : indices[0] + 2]
        raise MsafSkipError(
            f"{name} must be in increasing order, got {following:g} after {previous:g}"
        )
