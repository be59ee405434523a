"""The listeners that each section of a song loses, and the catalogue's trend to compare them with.

A section's `share` is the skips in it divided by the plays that reached its start. Its `expected`
share is the mean over the corresponding times of the peers: the catalogue's other songs that are
closest in duration. `skips.drops` separates the song's overall level from its sections.
"""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from msaf_skip.errors import MsafSkipError
from msaf_skip.segmentation import Segmentation, validate_duration
from msaf_skip.skips.drops import estimate_drops
from msaf_skip.skips.histogram import BIN_RATE, MAX_OVERRUN_SECONDS, SkipProfile, count_bins
from msaf_skip.skips.profile import CatalogueEntry, read_profile
from msaf_skip.skips.proportions import (
    Estimate,
    compute_column_means,
    compute_exact_proportion,
    compute_wilson_proportion,
    divide_or_nan,
    subtract_proportions,
)
from msaf_skip.util.files import PathLike
from msaf_skip.util.types import Array

type Columns = dict[str, Any]
"""Rows of a table as equally long sequences by name, which cost far less than a DataFrame."""

MIN_STREAMS = 100
MAX_PEERS = 200

_MAX_DURATION_RATIO = 2
# In these two intervals, the hazard depends on the time since the start or until the end.
_OPENING_SECONDS = 30
_CLOSING_SECONDS = 20
_KNOT_COUNT = 256
# Audio may end in a silence that the service does not play. An edit differs by more than this.
_MAX_SILENCE_SECONDS = 10
# A song continues for this many mean gaps between skips after its last skip once in 20,000 times.
_MAX_GAPS = 10


class SectionCounts(NamedTuple):
    """Each section's times and label, the plays that reached its start, and the skips in it."""

    start: Array
    end: Array
    label: list[str]
    reached: Array
    left: Array


@dataclass(frozen=True, eq=False)
class DownsampledProfile:
    """The part of a profile that a `Trend` stores. `curves` has the shape (2, knots)."""

    fingerprint: int
    duration: float
    curves: Array


@dataclass(frozen=True, eq=False)
class Trend:
    """The listener and cumulative skip curves of a catalogue, in 2 kB per song.

    Build it with `of`. The songs are sorted by duration.
    """

    fingerprints: Array
    durations: Array
    curves: Array

    @classmethod
    def of(
        cls, profiles: Iterable[SkipProfile | PathLike] | Mapping[str, SkipProfile | PathLike]
    ) -> Trend:
        """Build a trend from profiles or their files, except those that cannot be peers."""
        sources = profiles.values() if isinstance(profiles, Mapping) else profiles
        return cls.from_downsampled(map(downsample_profile, sources))

    @classmethod
    def from_downsampled(cls, profiles: Iterable[DownsampledProfile | None]) -> Trend:
        """Build a trend from results of `downsample_profile`, which may run in other processes."""
        unique_profiles = {profile.fingerprint: profile for profile in profiles if profile}
        songs = sorted(unique_profiles.values(), key=lambda song: song.duration)
        return cls(
            np.array([song.fingerprint for song in songs]),
            np.array([song.duration for song in songs]),
            np.reshape([song.curves for song in songs], (-1, 2, _KNOT_COUNT)),
        )

    def sample_peers(self, times: Array, excluded: SkipProfile) -> tuple[Array, Array]:
        """Sample the peers' curves at the times that correspond to `times`.

        `times` ends at the song's duration. Each peer's opening and closing are aligned with the
        song's, and its middle is warped linearly. `excluded` is the song's own profile.

        Returns
        -------
        samples : array of shape (2, peers, times)
            The listeners and the cumulative skips.
        hazard_scales : array of shape (peers, times - 1)
            The factor on each interval's hazard that compensates for the warp: a longer peer
            has more seconds in which to lose listeners.
        """
        duration = times[-1]
        centre = np.searchsorted(self.durations, duration)
        peers = np.arange(
            max(centre - MAX_PEERS - 1, 0), min(centre + MAX_PEERS + 1, len(self.durations))
        )
        distances = np.abs(np.log(self.durations[peers] / duration))
        distances[self.fingerprints[peers] == _compute_fingerprint(excluded)] = np.inf
        nearest = np.argsort(distances, kind="stable")[:MAX_PEERS]
        peers = peers[nearest[distances[nearest] <= np.log(_MAX_DURATION_RATIO)]]
        peer_durations = self.durations[peers, None]
        shorter = np.minimum(peer_durations, duration)
        opening = np.minimum(_OPENING_SECONDS, shorter / 2)
        closing = np.minimum(_CLOSING_SECONDS, shorter / 4)
        warp = 1 + (peer_durations - duration) / (duration - opening - closing)
        middle_times = np.clip(times, opening, duration - closing)
        shifts = (middle_times - opening) * (warp - 1)
        samples, middle_samples = (
            _interpolate_knots(self.curves, peers, (song_times + shifts) / peer_durations)
            for song_times in (times, middle_times)
        )
        middle_fractions = divide_or_nan(np.diff(middle_samples[1]), np.diff(samples[1]))
        return samples, 1 + np.nan_to_num(middle_fractions).clip(0, 1) * (1 / warp - 1)


def downsample_profile(
    source: SkipProfile | PathLike | CatalogueEntry,
) -> DownsampledProfile | None:
    """Return None for a profile without `listeners`, or with fewer than `MIN_STREAMS` streams."""
    profile = source if isinstance(source, SkipProfile) else read_profile(source)
    if profile.listeners is None or profile.listeners[0] < MIN_STREAMS:
        return None
    curves = _compute_curves(profile)
    duration = (curves.shape[1] - 1) / BIN_RATE
    return DownsampledProfile(_compute_fingerprint(profile), duration, _sample_knots(curves))


def section_losses(
    profile: SkipProfile | PathLike | CatalogueEntry,
    sections: Segmentation,
    trend: Trend | None = None,
    *,
    name: str = "the skip profile",
) -> pd.DataFrame:
    """Return a row for each section: the plays that reached it, its skips, and their excess.

    Parameters
    ----------
    profile : SkipProfile or path
        The song's skips, with `listeners`.
    sections : Segmentation
        A detector's result, or a reference.
    trend : Trend, optional
        The catalogue. It may contain this song, which is never its own peer.
    name : str
        The name in error messages of a profile that is not a file.

    Returns
    -------
    DataFrame
        `start`, `end`, `label`, `reached`, `left` and `share`; the `expected` share of `n_peers`
        songs, and the `excess` over it; the song's `level`, which is its hazard relative to those
        songs; the `adjusted_expected` share at that level, and the `adjusted_excess` over it, with
        its `hazard_ratio` and `p_value`. Columns that end in ``_low`` and ``_high`` are 95%
        intervals, which for the excesses and the ratio hold for all sections simultaneously.
        A value is NaN if no play reached the section, or if it requires two peers and lacks them.

    Examples
    --------
    >>> profile = SkipProfile([20, 0, 8, 0], [100, 80, 80, 72])
    >>> sections = Segmentation(np.array([0, 0.2, 0.4]), ["intro", "verse"])
    >>> section_losses(profile, sections)["share"].tolist()
    [0.2, 0.1]
    """
    if not isinstance(profile, SkipProfile):
        profile, name = read_profile(profile), str(profile)
    return pd.DataFrame(compute_loss_columns(profile, sections, trend or Trend.of([]), name))


def compute_loss_columns(
    profile: SkipProfile, sections: Segmentation, trend: Trend, name: str
) -> Columns:
    """Return the columns of `section_losses`."""
    curves, edges = _align_sections(profile, sections, name)
    reached, left = _count_intervals(curves[:, edges])
    peer_samples, hazard_scales = trend.sample_peers(edges / BIN_RATE, profile)
    peer_reached, peer_left = _count_intervals(peer_samples)
    peer_shares = divide_or_nan(peer_left, peer_reached)
    share = compute_exact_proportion(left, reached, len(left))
    expected = compute_column_means(peer_shares, len(left))
    # Downsampling blurs a sharp surge across a boundary. The song's own error estimates the peers'.
    (resampled_reached,), (resampled_left,) = _count_intervals(
        _interpolate_knots(_sample_knots(curves)[None], np.array([0]), edges[None] / edges[-1])
    )
    error = np.abs(divide_or_nan(resampled_left, resampled_reached) - share.value)
    widened = Estimate(expected.value, expected.low - error, expected.high + error)
    return {
        **_make_section_counts(sections, reached, left)._asdict(),
        **compute_wilson_proportion(left, reached).to_columns("share"),
        "expected": expected.value,
        "n_peers": np.isfinite(peer_shares).sum(axis=0),
        **subtract_proportions(share, widened).to_columns("excess"),
        **estimate_drops(
            np.vstack([reached, peer_reached]),
            np.vstack([left, peer_left]),
            hazard_scales,
            resampled_left,
        ),
    }


def count_sections(
    profile: SkipProfile, sections: Segmentation, name: str, *, is_subset: bool = False
) -> SectionCounts:
    """Count each section's plays. With `is_subset`, they may all end long before the song does."""
    curves, edges = _align_sections(profile, sections, name, is_subset)
    return _make_section_counts(sections, *_count_intervals(curves[:, edges]))


def compute_retention(
    profile: SkipProfile, sections: Segmentation, trend: Trend, name: str
) -> pd.DataFrame:
    """Return the fraction of the streams that reach each 0.1 s bin, and the peers' mean."""
    (listeners, _), _ = _align_sections(profile, sections, name)
    times = np.arange(len(listeners)) / BIN_RATE
    (peer_listeners, _), _ = trend.sample_peers(times, profile)
    return pd.DataFrame(
        {
            "time": times,
            "retention": divide_or_nan(listeners, listeners[:1]),
            "expected": compute_column_means(peer_listeners / peer_listeners[:, :1], 1).value,
        }
    )


def _align_sections(
    profile: SkipProfile, sections: Segmentation, name: str, is_subset: bool = False
) -> tuple[Array, Array]:
    """Validate the profile, and return its curves and the index in them of each boundary."""
    if profile.listeners is None:
        raise MsafSkipError(
            f"{name}: no listeners column, so the number of plays that reached a section is "
            "unknown; `msaf-skip profiles` writes one"
        )
    curves = _compute_curves(profile)
    if curves[0, -1] == 0 and (is_subset or curves[0, 0] < MIN_STREAMS):
        # None of a few plays finished, so the last one's end is not the song's.
        padding = max(count_bins(sections.duration) + 1 - curves.shape[1], 0)
        curves = np.pad(curves, ((0, 0), (0, padding)), mode="edge")
    if not is_subset:
        _validate_profile_duration(curves[1], sections.duration, name)
    # The last section ends with the profile, as the peers' do, whatever the audio's duration.
    last_edge = curves.shape[1] - 1
    edges = np.minimum([*map(count_bins, sections.times[:-1]), last_edge], last_edge)
    reached, left = _count_intervals(curves[:, edges])
    for index in np.flatnonzero(left > reached * (1 + 1e-9)):
        raise MsafSkipError(
            f"{name}: {left[index]:g} skips in the section at {sections.times[index]:.1f} s, "
            f"which only {reached[index]:g} listeners reached"
        )
    return curves, edges


def _validate_profile_duration(cumulative_skips: Array, duration: float, name: str) -> None:
    """Reject the sections of another version of the song, or with times in another unit."""
    last_edge = len(cumulative_skips) - 1
    profile_duration = last_edge / BIN_RATE
    tolerance: float = MAX_OVERRUN_SECONDS
    if duration > profile_duration:
        tolerance = _MAX_SILENCE_SECONDS
        if cumulative_skips[-1] > cumulative_skips[-2]:
            # The profile may stop at its last skip, which is far from the end if skips are rare.
            late_skips = cumulative_skips[-1] - cumulative_skips[last_edge // 2]
            mean_gap = profile_duration / 2 / max(late_skips, 1)
            tolerance = max(tolerance, round(_MAX_GAPS * mean_gap, 1))
    validate_duration(profile_duration, duration, tolerance, f"{name} and its sections")


def _make_section_counts(sections: Segmentation, reached: Array, left: Array) -> SectionCounts:
    counts = np.rint([reached, left]).astype(np.int64)
    return SectionCounts(sections.times[:-1], sections.times[1:], sections.labels, *counts)


def _count_intervals(samples: Array) -> tuple[Array, Array]:
    """Return `reached` and `left`, from listeners and cumulative skips at the boundaries."""
    listeners, cumulative_skips = samples
    return listeners[..., :-1], np.maximum(np.diff(cumulative_skips), 0)


def _compute_curves(profile: SkipProfile) -> Array:
    """Return the listeners and the cumulative skips at the bin edges, shape (2, bins + 1)."""
    assert profile.listeners is not None
    # Zero padding does not mean that the listeners left.
    nonzero_bins = np.flatnonzero(profile.listeners + profile.skips)
    length = nonzero_bins[-1] + 1 if len(nonzero_bins) else 1
    listeners, skips = profile.listeners[:length], profile.skips[:length]
    finished = max(listeners[-1] - skips[-1], 0)
    return np.array([np.append(listeners, finished), np.append(0, np.cumsum(skips))], float)


def _sample_knots(curves: Array) -> Array:
    """Sample curves at Chebyshev nodes, which are densest at the ends, where curvature is high."""
    edges = np.arange(curves.shape[1])
    knots = edges[-1] * (1 - np.cos(np.linspace(0, np.pi, _KNOT_COUNT))) / 2
    return np.array([np.interp(knots, edges, curve) for curve in curves], np.float32)


def _interpolate_knots(curves: Array, songs: Array, positions: Array) -> Array:
    """Evaluate `curves[songs]` at fractions of each song's duration, shape (2, songs, times)."""
    knots = np.arccos(np.clip(1 - 2 * positions, -1, 1)) / np.pi * (_KNOT_COUNT - 1)
    previous = np.minimum(knots.astype(int), _KNOT_COUNT - 2)
    curve_indices = np.arange(2)[:, None, None]
    low, high = (curves[songs[:, None], curve_indices, knot] for knot in (previous, previous + 1))
    return low + (knots - previous) * (high - low)


def _compute_fingerprint(profile: SkipProfile) -> int:
    return zlib.crc32(np.trim_zeros(np.asarray(profile.skips, float), "b").tobytes())
