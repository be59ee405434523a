"""The skip profile, a histogram of skip positions, and its computation from outcome counts."""

from dataclasses import dataclass, fields, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from msaf_skip.errors import MsafSkipError
from msaf_skip.util.types import Array

BIN_RATE = 10.0
"""Bins per second, as in Montecchio et al. (2020)."""
BIN_MS = round(1000 / BIN_RATE)
MAX_SECONDS = 86_400
MAX_OVERRUN_SECONDS = 5
"""How much two copies of one recording may differ in duration, through silence and padding."""
MAX_OVERRUN_MS = MAX_OVERRUN_SECONDS * 1000
MIN_SKIPS = 100
"""With fewer skips, a profile is mostly counting noise."""
MIN_AGREEING_STOPS = 5
"""In a log that marks no play as finished, this many stops at one position mark a track's end."""

_MIN_AGREEING_FINISHES = 2
_AGREEMENT_MS = 1000
_MIN_INFERRED_DURATION_MS = 30_000


@dataclass(frozen=True, eq=False)
class SkipProfile:
    """How many listeners left a song in each tenth of a second.

    Parameters
    ----------
    skips : array of shape (bins,)
        The plays that ended in each 0.1 s bin by a skip.
    listeners : array of shape (bins,), optional
        The plays that reached each bin. The first is the stream count.
    has_known_duration : bool
        False if the log gave no duration and no play reached the end. The profile then stops at
        the last skip or stop, and the track may be longer.

    Examples
    --------
    >>> SkipProfile([40, 12, 3], [100, 60, 48]).duration
    0.3
    """

    skips: Array
    listeners: Array | None = None
    has_known_duration: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "skips", _to_count_array("skips", self.skips))
        if self.listeners is not None:
            object.__setattr__(self, "listeners", _to_count_array("listeners", self.listeners))
            if len(self.listeners) != len(self.skips):
                raise MsafSkipError(
                    f"listeners has {len(self.listeners)} bins, but skips has {len(self.skips)}"
                )

    @property
    def duration(self) -> float:
        return len(self.skips) / BIN_RATE

    def fitted_to(self, duration: float, name: str) -> SkipProfile:
        """Pad with zeros, or trim, to the duration of the audio.

        Parameters
        ----------
        duration : float
            The audio's duration in seconds. A profile that is over 5 s longer is rejected.
        name : str
            The profile's name in that error.

        Returns
        -------
        SkipProfile

        Examples
        --------
        >>> SkipProfile([40, 12, 3]).fitted_to(0.5, "song.skips.csv").skips
        array([40, 12,  3,  0,  0])
        """
        if self.duration > duration + MAX_OVERRUN_SECONDS:
            raise MsafSkipError(
                f"{name}: the skip profile runs to {self.duration:.1f} s but the audio ends at "
                f"{duration:.1f} s; they must be of the same recording"
            )
        length = count_bins(duration)

        def resize_counts(counts: Array) -> Array:
            return np.pad(counts[:length], (0, max(length - len(counts), 0)))

        listeners = None if self.listeners is None else resize_counts(self.listeners)
        return SkipProfile(resize_counts(self.skips), listeners)


def count_bins(duration: float) -> int:
    """Return how many bins cover `duration` seconds."""
    return int(np.ceil(round(duration * BIN_RATE, 6)))


class PlayOutcome(IntEnum):
    """How a play ended. A catalogue stores the names in lower case."""

    SKIP = 0
    STOP = 1
    FINISH = 2
    JOIN = 3
    """A rise of a retention curve. Its play count is negative."""


class TrackLength(NamedTuple):
    """A profile's length, and whether that is the track's duration or only a lower bound."""

    bin_count: int
    is_known: bool


@dataclass(frozen=True, eq=False)
class OutcomeCounts:
    """Rows of one track: `plays` ended by `outcome` within `span_ms` after `start_ms`.

    `duration_ms` is 0 where it is unknown.
    """

    outcome: Array
    start_ms: Array
    span_ms: Array
    duration_ms: Array
    plays: Array

    def __getitem__(self, rows: Array | slice) -> OutcomeCounts:
        return OutcomeCounts(*(getattr(self, field.name)[rows] for field in fields(self)))

    def estimate_length(self) -> TrackLength:
        """Return the track's median duration or, without durations, where its plays end."""
        end_ms = self._find_stated_end() or self._find_finish_end() or self._find_stop_end()
        length_ms = end_ms or int((self.start_ms + self.span_ms).max())
        return TrackLength(-(-length_ms // BIN_MS), is_known=bool(end_ms))

    def compute_profile(self, length: TrackLength) -> SkipProfile:
        skips, stops = (
            self[self.outcome == outcome]._compute_histogram(length.bin_count)
            for outcome in (PlayOutcome.SKIP, PlayOutcome.STOP)
        )
        departures = skips + stops
        if (joins := self[self.outcome == PlayOutcome.JOIN]).plays.size:
            departures -= replace(joins, plays=-joins.plays)._compute_histogram(length.bin_count)
        listeners = self.plays.sum() - (np.cumsum(departures) - departures)
        return SkipProfile(skips, listeners.round(6).clip(0), length.is_known)

    def _find_stated_end(self) -> int | None:
        rows = self[(self.duration_ms > 0) & (self.plays > 0)]
        if not rows.plays.size:
            return None
        # The upper median: of two equally common durations, the one that truncates nothing.
        median = -_compute_weighted_median(-rows.duration_ms, rows.plays)
        return int(rows.duration_ms[rows.duration_ms <= median + MAX_OVERRUN_MS].max())

    def _find_finish_end(self) -> int | None:
        finishes = self[self.outcome == PlayOutcome.FINISH]
        if not finishes.plays.size:
            return None
        median = _compute_weighted_median(finishes.start_ms, finishes.plays)
        agreeing_count = finishes.plays[np.abs(finishes.start_ms - median) <= _AGREEMENT_MS].sum()
        skip_ends = (self.start_ms + self.span_ms)[self.outcome == PlayOutcome.SKIP]
        if agreeing_count >= max(finishes.plays.sum() / 2, _MIN_AGREEING_FINISHES):
            # A play that is longer than the track was rewound or looped.
            skip_ends = skip_ends[skip_ends < median + MAX_OVERRUN_MS]
        return int(skip_ends.max(initial=max(median, 1)))

    def _find_stop_end(self) -> int | None:
        """Find the end in a log with a `skipped` flag, where a finished play looks like a stop.

        It is the densest second of stops, unless over a fifth as many plays last longer.
        """
        stops = self[self.outcome == PlayOutcome.STOP]
        stops = stops[np.argsort(stops.start_ms)]
        if not stops.plays.size:
            return None
        totals = np.append(0, np.cumsum(stops.plays))
        window_starts = np.searchsorted(stops.start_ms, stops.start_ms - _AGREEMENT_MS)
        window_counts = totals[1:] - totals[window_starts]
        window_counts[stops.start_ms < _MIN_INFERRED_DURATION_MS] = 0
        peak = window_counts.argmax()
        end_ms = int(stops.start_ms[peak])
        is_longer = self.start_ms >= end_ms + MAX_OVERRUN_MS
        if window_counts[peak] < MIN_AGREEING_STOPS * max(self.plays[is_longer].sum(), 1):
            return None
        is_kept_skip = (self.outcome == PlayOutcome.SKIP) & ~is_longer
        return int((self.start_ms + self.span_ms)[is_kept_skip].max(initial=end_ms))

    def _compute_histogram(self, length: int) -> Array:
        if (self.span_ms == BIN_MS).all():
            return np.bincount(self.start_ms // BIN_MS, self.plays, length)[:length].astype(float)
        # Each row is spread evenly over its span, so the cumulative count is piecewise linear.
        knots, knot_indices = np.unique(
            np.concatenate((self.start_ms, self.start_ms + self.span_ms)), return_inverse=True
        )
        rates = self.plays / self.span_ms
        slopes = np.cumsum(np.bincount(knot_indices, np.concatenate((rates, -rates))))
        totals = np.concatenate(([0], np.cumsum(slopes[:-1] * np.diff(knots))))
        edge_totals = np.interp(np.arange(length + 1) * BIN_MS, knots, totals)
        edge_totals[-1] = self.plays[self.start_ms < length * BIN_MS].sum()
        return np.diff(edge_totals.round(6)).round(6).clip(0)


def _to_count_array(name: str, values: object) -> Array:
    try:
        counts = np.asarray(values)
    except ValueError as error:
        raise MsafSkipError(f"{name} must be a 1-D array of numbers, got ragged rows") from error
    if counts.ndim != 1 or not counts.size or counts.dtype.kind not in "iuf":
        raise MsafSkipError(
            f"{name} must be a non-empty 1-D array of numbers, "
            f"got shape {counts.shape} and dtype {counts.dtype}"
        )
    if (is_invalid := ~(np.isfinite(counts) & (counts >= 0))).any():
        index = is_invalid.argmax()
        raise MsafSkipError(f"{name}[{index}] must be finite and at least 0, got {counts[index]}")
    return counts


def _compute_weighted_median(values: Array, weights: Array) -> int:
    if (values == values[0]).all():  # True of most durations, and far faster than sorting
        return int(values[0])
    return int(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))
