"""How skips relate to section boundaries: the pooled response, its delay, and one example.

The pooled response is the boundary-aligned hazard: observed over expected skips at each lag from a
boundary, summed over songs. The expected skips come from a proportional-hazards model that does
not see the boundaries, so a ratio of 1 means that boundaries make no difference.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter1d, uniform_filter1d
from scipy.special import pdtrc, stdtrit

from msaf_skip.detectors.options import DetectorOptions
from msaf_skip.detectors.peaks import PAPER_GAP_SECONDS, pick_peaks
from msaf_skip.detectors.run import detect
from msaf_skip.detectors.skipprofile_nn import trim_padding
from msaf_skip.detectors.song import Song
from msaf_skip.metrics import WINDOWS, compute_inner_f
from msaf_skip.segmentation import Curve, Segmentation, map_label_to_function
from msaf_skip.skips.detrend import detrend, surge_scores, trend
from msaf_skip.skips.histogram import BIN_RATE, SkipProfile
from msaf_skip.skips.proportions import ERROR_RATE
from msaf_skip.util.files import PathLike
from msaf_skip.util.types import Array

ALGORITHM = "skipprofile-nn"
TEST_WINDOW = (1.5, 5.5)
"""The seconds after a boundary whose ratio is tested. They are fixed, and not fitted."""
MIN_RESPONSE_SKIPS = 30
MARGIN_SECONDS = 10
"""The pooled response ignores this much of both ends, where the hazard changes fastest."""

_LAG_EDGES = np.arange(-10, 16)
_SHIFTS = np.arange(-15, 15.5, 0.5)
_N_PERMUTATIONS = 1999
_KNOTS_PER_OCTAVE = 1.5
_FIT_ITERATIONS = 30
# The lags at which cumulative counts are sampled: those of the table, then of each shifted window.
_SAMPLED_LAGS = np.concatenate((_LAG_EDGES, _SHIFTS + TEST_WINDOW[0], _SHIFTS + TEST_WINDOW[1]))
_SECOND_BINS = round(BIN_RATE)

_DELAYS = np.arange(101) / BIN_RATE
_SURGE_SMOOTHING_SECONDS = 0.4
_SURGE_EDGE_SECONDS = 8  # Skips rise at both ends of every song, whatever its sections
_SECONDS_PER_SURGE = 20
# For one delay. Over the whole grid, unrelated songs then get a delay about once in a hundred.
_DELAY_SIGNIFICANCE = 0.002


@dataclass(frozen=True, eq=False)
class BoundaryResponse:
    """The boundary-aligned hazard, pooled over songs.

    Attributes
    ----------
    ratio, ratio_low, ratio_high : float
        Observed over expected skips in `TEST_WINDOW`, and its 95% interval over songs.
    p_value : float
        Two-sided, from shifting each song's boundaries by up to 15 s.
    n_songs, n_skips : int
        The songs and the mid-song skips that were pooled.
    by_lag : DataFrame
        `observed`, `expected`, `ratio`, `ratio_low` and `ratio_high` for the second that starts
        at each `lag`.
    by_section : DataFrame
        The same in `TEST_WINDOW` for each kind of `section` that ends, with its number of `songs`
        and a `p_value` that is corrected for the number of kinds.
    """

    ratio: float
    ratio_low: float
    ratio_high: float
    p_value: float
    n_songs: int
    n_skips: int
    by_lag: pd.DataFrame
    by_section: pd.DataFrame

    @property
    def has_effect(self) -> bool:
        """Whether skips are significantly more frequent after a boundary."""
        return self.ratio > 1 and self.p_value < ERROR_RATE

    def format_finding(self) -> str:
        """Return the result of the test as a sentence."""
        verdict = "Skips rise" if self.has_effect else "There is no evidence that skips rise"
        interval = f"95% interval {self.ratio_low:.2f} to {self.ratio_high:.2f}, "
        return (
            f"{verdict} after section boundaries: from {TEST_WINDOW[0]:g} to {TEST_WINDOW[1]:g} s "
            f"after one, they are {self.ratio:.2f} times the expected number "
            f"({interval if np.isfinite(self.ratio_low) else ''}p = {self.p_value:.3f}; "
            f"mid-song skips: {self.n_skips:,}; songs: {self.n_songs:,})."
        )


@dataclass(frozen=True, eq=False)
class _MidSongCounts:
    """One song's counts between the margins, reduced so that many songs fit in memory.

    `skips` and `at_risk` have a value for each second. `boundaries` are in seconds from the first
    of these, and `observed` has the cumulative skips at each sampled lag from each boundary.
    """

    skips: Array
    at_risk: Array
    boundaries: Array
    kinds: Array
    observed: Array


def compute_boundary_response(
    songs: Iterable[tuple[SkipProfile, Segmentation]], rng: np.random.Generator
) -> BoundaryResponse | None:
    """Pool the response of profiles that have `listeners` and are as long as their sections.

    Return None if there are under `MIN_RESPONSE_SKIPS` mid-song skips, or no boundary among them.
    """
    counts = [song for pair in songs if (song := _count_mid_song(*pair))]
    n_skips = round(sum(song.skips.sum() for song in counts))
    if n_skips < MIN_RESPONSE_SKIPS:
        return None
    # A row for each song and kind of section: (observed and expected, sampled lags).
    rows, song_indices, kinds = [], [], []
    for index, (song, expected) in enumerate(zip(counts, _fit_expected_skips(counts), strict=True)):
        both = np.stack((song.observed, _sample_cumulative(expected, 1, song.boundaries)), axis=1)
        for kind in sorted(set(song.kinds)):
            rows.append(both[song.kinds == kind].sum(axis=0))
            song_indices.append(index)
            kinds.append(kind)
    cumulative = np.array(rows)
    by_song = np.add.reduceat(cumulative, np.unique(song_indices, return_index=True)[1])
    if not (overall := _test_window(by_song, rng)):
        return None
    tests = {
        kind: _test_window(cumulative[np.equal(kinds, kind)], rng) for kind in sorted(set(kinds))
    }
    by_section = pd.DataFrame([{"section": kind, **test} for kind, test in tests.items() if test])
    by_section["p_value"] = (by_section.p_value * len(by_section)).clip(upper=1)
    by_lag = _estimate_ratio(np.diff(by_song[..., : len(_LAG_EDGES)]))
    return BoundaryResponse(
        overall["ratio"],
        overall["ratio_low"],
        overall["ratio_high"],
        overall["p_value"],
        len(counts),
        n_skips,
        pd.DataFrame({"lag": _LAG_EDGES[:-1], **by_lag}),
        by_section.sort_values("expected", ascending=False, ignore_index=True),
    )


def _count_mid_song(profile: SkipProfile, sections: Segmentation) -> _MidSongCounts | None:
    """Return a song's counts, or None if it has no boundary or no skip between the margins."""
    assert profile.listeners is not None
    n_seconds = max(int(profile.duration) - 2 * MARGIN_SECONDS, 0)
    bins = slice(MARGIN_SECONDS * _SECOND_BINS, (MARGIN_SECONDS + n_seconds) * _SECOND_BINS)
    if len(sections.times) < 3 or not profile.skips[bins].any():
        return None
    skips, at_risk = (
        values[bins].reshape(-1, _SECOND_BINS).sum(axis=1, dtype=float)
        for values in (profile.skips, profile.listeners)
    )
    # On the grid of bins, so that observed counts are whole.
    boundaries = np.rint(sections.times[1:-1] * BIN_RATE) / BIN_RATE - MARGIN_SECONDS
    kinds = np.array([map_label_to_function(label) or "other" for label in sections.labels[:-1]])
    observed = _sample_cumulative(profile.skips[bins], BIN_RATE, boundaries)
    return _MidSongCounts(skips, at_risk, boundaries, kinds, observed.round(6))


def _sample_cumulative(counts: Array, rate: float, boundaries: Array) -> Array:
    """Return the cumulative sum of `counts` at each sampled lag from each boundary."""
    edges = np.arange(len(counts) + 1) / rate
    return np.interp(boundaries[:, None] + _SAMPLED_LAGS, edges, np.append(0, np.cumsum(counts)))


def _fit_expected_skips(songs: Sequence[_MidSongCounts]) -> list[Array]:
    """Return each song's expected skips in each second, by Poisson maximum likelihood.

    They are the plays at risk, times a level for the song, a spline of log time and a spline of
    log time left. The fit is generalized iterative scaling, one factor at a time.
    """
    lengths = np.array([len(song.skips) for song in songs])
    starts = np.cumsum(lengths) - lengths
    observed = np.concatenate([song.skips for song in songs])
    expected = np.concatenate([song.at_risk for song in songs])
    elapsed = np.arange(len(observed)) - starts.repeat(lengths)
    remaining = lengths.repeat(lengths) - 1 - elapsed
    basis = _make_spline_basis(lengths.max())
    totals = np.add.reduceat(observed, starts)
    factors = [(axis, basis @ np.bincount(axis, observed)) for axis in (elapsed, remaining)]
    for _ in range(_FIT_ITERATIONS):
        expected *= (totals / np.add.reduceat(expected, starts)).repeat(lengths)
        for axis, target in factors:
            # The pseudocount keeps a knot with no skips near it finite.
            update = np.log((target + 0.5) / (basis @ np.bincount(axis, expected) + 0.5))
            expected *= np.exp(update @ basis)[axis]
    expected *= (totals / np.add.reduceat(expected, starts)).repeat(lengths)
    return np.split(expected, starts[1:])


def _make_spline_basis(n_seconds: int) -> Array:
    """Return linear B-splines of log time from the margin on, as (knots, seconds)."""
    octaves = np.log2((np.arange(n_seconds) + MARGIN_SECONDS + 0.5) / MARGIN_SECONDS)
    positions = octaves * _KNOTS_PER_OCTAVE
    knots = np.arange(np.ceil(positions[-1]) + 1)
    return np.maximum(1 - np.abs(positions - knots[:, None]), 0)


def _test_window(cumulative: Array, rng: np.random.Generator) -> dict[str, float]:
    """Return the ratio in `TEST_WINDOW` and its permutation test, from a row for each song."""
    window_starts, window_ends = np.split(cumulative[..., len(_LAG_EDGES) :], 2, axis=-1)
    windows = window_ends - window_starts
    unshifted = windows[..., _SHIFTS == 0]
    if not unshifted[:, 1].any():
        return {}
    estimate = {name: float(value[0]) for name, value in _estimate_ratio(unshifted).items()}
    null = np.zeros((2, _N_PERMUTATIONS))
    for song in windows:
        null += song.take(rng.integers(len(_SHIFTS), size=_N_PERMUTATIONS), axis=1)
    # Shifts change the expected count, so the statistic is the Pearson residual and not the ratio.
    observed, expected = np.column_stack((unshifted.sum(axis=0), null))
    residuals = (observed - expected) / np.sqrt(expected + 1)
    excess = residuals[1:] - residuals[0]
    tail = min(np.sum(excess >= -1e-9), np.sum(excess <= 1e-9))
    p_value = min(2 * (int(tail) + 1) / (_N_PERMUTATIONS + 1), 1)
    return {"songs": int(np.count_nonzero(unshifted[:, 1])), **estimate, "p_value": p_value}


def _estimate_ratio(counts: Array) -> dict[str, Array]:
    """Pool (songs, observed and expected, columns), with a jackknife interval over songs.

    The interval is at least as wide as Poisson noise makes it, and NaN for a single song.
    """
    observed, expected = counts.sum(axis=0)
    n_songs = np.count_nonzero(counts[:, 1], axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = observed / expected
        leave_one_out = (observed - counts[:, 0]) / (expected - counts[:, 1])
        variance = (n_songs - 1) / n_songs * ((leave_one_out - ratio) ** 2).sum(axis=0)
        variance = np.maximum(variance, np.maximum(observed, 1) / expected**2)
        # Kish's effective number of songs, which is low where a few have most of the plays.
        n_effective = expected**2 / (counts[:, 1] ** 2).sum(axis=0)
        margin = stdtrit(np.maximum(n_effective - 1, 1), 1 - ERROR_RATE / 2) * np.sqrt(variance)
    margin[n_songs < 2] = np.nan
    return {
        "observed": observed,
        "expected": expected,
        "ratio": ratio,
        "ratio_low": np.maximum(ratio - margin, 0),
        "ratio_high": ratio + margin,
    }


@dataclass(frozen=True, eq=False)
class Delay:
    """`scores` has each `delay`'s mean inner F. `seconds` is None if chance would do as well."""

    seconds: float | None
    scores: pd.DataFrame
    n_songs: int


def search_delay(songs: Sequence[tuple[SkipProfile, Array]]) -> Delay:
    """Shift each profile's surges earlier by each delay, and score them against its section times.

    No network is used, since it has learnt a delay.
    """
    window = WINDOWS[0]
    scores = np.zeros((len(WINDOWS), len(_DELAYS)))
    hits, expected_hits = np.zeros(len(_DELAYS)), 0.0
    for profile, times in songs:
        surges = _find_surge_times(profile)
        for index, delay in enumerate(_DELAYS):
            shifted = np.concatenate(([0], surges - delay, [profile.duration]))
            scores[:, index] += [compute_inner_f(times, shifted, width) for width in WINDOWS]
        lags = (surges[:, None] - times[1:-1]).ravel()
        hits += (np.abs(lags[:, None] - _DELAYS) <= window).sum(axis=0)
        expected_hits += len(lags) * 2 * window / max(profile.duration - 2 * _SURGE_EDGE_SECONDS, 1)
    # Delays within a window of the true one score alike, so this takes the centre of the plateau.
    best = uniform_filter1d(scores[0], round(2 * window * BIN_RATE) + 1).argmax()
    is_significant = hits[best] and pdtrc(hits[best] - 1, expected_hits) < _DELAY_SIGNIFICANCE
    means = {
        f"inner_{width:g}F": row / len(songs) for width, row in zip(WINDOWS, scores, strict=True)
    }
    seconds = float(_DELAYS[best]) if is_significant else None
    return Delay(seconds, pd.DataFrame({"delay": _DELAYS, **means}), len(songs))


def _find_surge_times(profile: SkipProfile) -> Array:
    """Return the times of the highest surges, one for each 20 s.

    They are measured from the slow trend, since the paper's trend shifts a broad surge's peak.
    """
    skips = trim_padding(profile.skips)
    if len(skips) < 2 * _SURGE_EDGE_SECONDS * BIN_RATE:
        return np.empty(0)
    smoothed = gaussian_filter1d(surge_scores(skips), _SURGE_SMOOTHING_SECONDS * BIN_RATE)
    curve = Curve(smoothed, BIN_RATE)
    peaks = pick_peaks(curve, profile.duration, PAPER_GAP_SECONDS, _SURGE_EDGE_SECONDS)
    return (np.sort(peaks[: int(np.ceil(profile.duration / _SECONDS_PER_SURGE))]) + 0.5) / BIN_RATE


@dataclass(frozen=True, eq=False)
class ExampleTrack:
    """One track's profile beside its boundaries (Figures 10 to 12).

    `curves` has `time`, `skips`, `trend`, `residual` and `likelihood`. `estimated` and `reference`
    are boundary times.
    """

    track_id: str
    curves: pd.DataFrame
    estimated: Array
    reference: Array

    @property
    def boundaries(self) -> pd.DataFrame:
        sources = {ALGORITHM: self.estimated, "reference": self.reference}
        rows = [(source, time) for source, times in sources.items() for time in times]
        return pd.DataFrame(rows, columns=["source", "time"])


def describe_track(
    track_id: str, profile: SkipProfile, reference: Segmentation | None, weights: PathLike | None
) -> ExampleTrack:
    """Return the paper's trend and residual of a profile, and what `skipprofile-nn` finds in it."""
    result = detect(Song(skip_profile=profile), ALGORITHM, DetectorOptions(weights=weights))
    assert result.curve is not None
    curves = {
        "time": np.arange(len(profile.skips)) / BIN_RATE,
        "skips": profile.skips,
        "trend": trend(profile.skips),
        "residual": detrend(profile.skips),
        "likelihood": result.curve.values,
    }
    boundaries = np.empty(0) if reference is None else reference.times[1:-1]
    return ExampleTrack(track_id, pd.DataFrame(curves), result.times[1:-1], boundaries)
