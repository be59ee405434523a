"""The listener simulator: a song's skip hazard, and plays that are sampled from it.

The baseline hazard is a least-squares fit to the pooled stops of 6.3 million real plays, and
`benchmarks/simulator_fit.py` prints the comparison. The surges after boundaries span the height
that was measured on those plays and a much greater one, since the measurement is probably an
underestimate. The surges' shape and the noise are assumptions, and are drawn anew for each song.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace

import numpy as np
from scipy.ndimage import gaussian_filter1d

from msaf_skip.errors import MsafSkipError
from msaf_skip.segmentation import Segmentation
from msaf_skip.skips.histogram import BIN_RATE, SkipProfile, count_bins
from msaf_skip.util.types import Array

Range = tuple[float, float]

MAX_STREAMS = 1e12
MEASURED_HEIGHT: Range = (0.1, 0.3)
"""The `height` that reproduces the pooled response of real listeners."""
STRONG_HEIGHT: Range = (0.3, 1.2)
"""A `height` at which single surges are visible, as in the figures of Montecchio et al. (2020)."""

# The opening is two log-normal terms: (cumulative hazard, median in seconds, sigma).
_IMMEDIATE_SKIPS = (0.149, 1.05, 0.53)
_EARLY_SKIPS = (0.193, 4.75, 1.27)
_STEADY_HAZARD_PER_SECOND = 0.00118
# In a longer track, the steady hazard is scaled down, so that some plays still finish.
_MAX_STEADY_SECONDS = 600.0
# Near the end, the hazard per second is this constant over the seconds that remain.
_END_HAZARD_SCALE = 0.0077
# Factors between songs. Their ranges cover the differences between subsets of the real plays.
_MEDIAN_FACTOR: Range = (0.8, 1.2)
_STEADY_FACTOR: Range = (0.6, 1.4)
_END_FACTOR: Range = (0.15, 1.85)
_SURGE_HEIGHT_SIGMA = 0.5


@dataclass(frozen=True)
class Settings:
    """The ranges from which each song draws its parameters.

    Attributes
    ----------
    streams
        The number of plays. It is drawn log-uniformly; the others are drawn uniformly.
    skippiness
        A factor on the whole hazard.
    delay
        Seconds from a boundary to the peak of its surge.
    delay_jitter
        The standard deviation of the delay between one song's boundaries, in seconds.
    onset
        The fraction of the delay that passes before the surge starts.
    sharpness
        The shape parameter of the surge's gamma curve: 2 has a long tail, 7 is a narrow bell.
    height
        The fraction by which the median surge raises the hazard. The default spans
        `MEASURED_HEIGHT` and `STRONG_HEIGHT`.
    missed
        The fraction of boundaries with no surge.
    extended_height
        The height of surges at extended boundaries, relative to structural ones.
    stray_per_minute
        The rate of surges with no boundary.
    stray_height
        Their height, relative to those at structural boundaries.
    section_spread
        The standard deviation of the log hazard between sections.
    slow_noise, fast_noise
        The standard deviation of noise in the log hazard: correlated over seconds, and white.
    fade_seconds
        How long before the end the hazard starts to rise again.

    Examples
    --------
    >>> Settings(height=MEASURED_HEIGHT).with_streams(1e5, None).streams
    (100000.0, 10000000.0)
    """

    streams: Range = (1e3, 1e7)
    skippiness: Range = (0.65, 1.35)
    delay: Range = (3.0, 4.6)
    delay_jitter: Range = (0.1, 0.5)
    onset: Range = (0.1, 0.45)
    sharpness: Range = (2.0, 7.0)
    height: Range = (MEASURED_HEIGHT[0], STRONG_HEIGHT[1])
    missed: Range = (0.05, 0.35)
    extended_height: Range = (0.3, 0.6)
    stray_per_minute: Range = (0.4, 2.0)
    stray_height: Range = (0.4, 0.9)
    section_spread: Range = (0.05, 0.25)
    slow_noise: Range = (0.03, 0.12)
    fast_noise: Range = (0.01, 0.08)
    fade_seconds: Range = (45.0, 75.0)

    def __post_init__(self) -> None:
        limits = {
            "streams": (1, MAX_STREAMS),
            "delay": (0.5, 30),
            "onset": (0, 0.9),
            "sharpness": (1.1, 100),
            "missed": (0, 1),
            "fade_seconds": (0.1, 100),
        }
        for field in fields(self):
            low, high = getattr(self, field.name)
            minimum, maximum = limits.get(field.name, (0, 10))
            if not minimum <= low <= high <= maximum:
                raise MsafSkipError(
                    f"{field.name} must be an ascending range within {minimum:g} to {maximum:g}, "
                    f"got {low:g} to {high:g}"
                )

    def draw_streams(self, rng: np.random.Generator) -> int:
        return round(np.exp(rng.uniform(*np.log(self.streams))))

    def with_streams(self, minimum: float | None, maximum: float | None) -> Settings:
        """Replace the bounds of `streams`. An omitted bound moves if the other one passes it."""
        low, high = self.streams
        low = minimum if minimum is not None else min(low, maximum or low)
        return replace(self, streams=(low, maximum if maximum is not None else max(high, low)))


DEFAULT_SETTINGS = Settings()


def simulate_profile(
    levels: Mapping[str, Segmentation],
    rng: np.random.Generator,
    settings: Settings = DEFAULT_SETTINGS,
) -> SkipProfile:
    """Return the profile of a song with a `structural` and optionally an `extended` level."""
    hazard = song_hazard(levels, rng, settings)
    return sample_plays(hazard, settings.draw_streams(rng), rng)


def song_hazard(
    levels: Mapping[str, Segmentation],
    rng: np.random.Generator,
    settings: Settings = DEFAULT_SETTINGS,
) -> Array:
    """Return, for each 0.1 s bin, the probability that a play which reached it ends in it."""
    duration = levels["structural"].duration
    times = (np.arange(count_bins(duration)) + 0.5) / BIN_RATE
    time_scale = rng.uniform(*_MEDIAN_FACTOR)
    immediate, early = (
        total * _compute_log_normal_density(times, median * time_scale, sigma)
        for total, median, sigma in (_IMMEDIATE_SKIPS, _EARLY_SKIPS)
    )
    steady = _STEADY_HAZARD_PER_SECOND * min(1, _MAX_STEADY_SECONDS / duration)
    steady *= rng.uniform(*_STEADY_FACTOR)
    end_shape = 1 / np.maximum(duration - times, 1) - 1 / rng.uniform(*settings.fade_seconds)
    end = _END_HAZARD_SCALE * rng.uniform(*_END_FACTOR) * np.maximum(end_shape, 0)
    modulation = _draw_response(times, levels, rng, settings)
    modulation *= _draw_noise(len(times), rng, settings)
    # With a mean of 1, the modulation leaves the fitted baseline the same at every `height`.
    per_second = immediate + (early + steady + end) * modulation / modulation.mean()
    return -np.expm1(-rng.uniform(*settings.skippiness) * per_second / BIN_RATE)


def sample_plays(hazard: Array, streams: int, rng: np.random.Generator) -> SkipProfile:
    """Sample `streams` plays. Those that finish count as listeners but not as skips."""
    survival = np.concatenate(([1.0], np.cumprod(1 - hazard)))
    skips = rng.multinomial(streams, np.append(survival[:-1] * hazard, survival[-1]))[:-1]
    return SkipProfile(skips, streams - (np.cumsum(skips) - skips))


def _draw_response(
    times: Array, levels: Mapping[str, Segmentation], rng: np.random.Generator, settings: Settings
) -> Array:
    """Return the factor by which the song's sections and surges change the hazard."""
    boundaries = levels["structural"].times[1:-1]
    starts, heights = _draw_surges(levels, rng, settings)
    delay = rng.uniform(*settings.delay)
    delays = rng.normal(delay, rng.uniform(*settings.delay_jitter), len(starts)).clip(delay / 2)
    onset, sharpness = rng.uniform(*settings.onset), rng.uniform(*settings.sharpness)
    factor = np.ones(len(times))
    for start, height, surge_delay in zip(starts, heights, delays, strict=True):
        # The phase is 0 at the surge's onset and 1 at its peak.
        phase = np.maximum(((times - start) / surge_delay - onset) / (1 - onset), 0)
        factor += height * (phase * np.exp(1 - phase)) ** (sharpness - 1)
    log_levels = rng.normal(0, rng.uniform(*settings.section_spread), len(boundaries) + 1)
    steps = log_levels[np.searchsorted(boundaries + delay, times)]
    return factor * np.exp(gaussian_filter1d(steps, delay / 3 * BIN_RATE))


def _draw_surges(
    levels: Mapping[str, Segmentation], rng: np.random.Generator, settings: Settings
) -> tuple[Array, Array]:
    """Return the time of the event that causes each surge, and the surge's height."""
    duration = levels["structural"].duration
    structural = levels["structural"].times[1:-1]
    finer = levels.get("extended", levels["structural"]).times[1:-1]
    extended = finer[(np.abs(finer[:, None] - structural) > 1).all(axis=1)]
    stray_count = rng.poisson(rng.uniform(*settings.stray_per_minute) * duration / 60)
    missed = rng.uniform(*settings.missed)
    starts = np.concatenate((structural, extended, rng.uniform(0, duration, stray_count)))
    weights: Array = np.concatenate(
        (
            rng.random(len(structural)) >= missed,
            (rng.random(len(extended)) >= missed) * rng.uniform(*settings.extended_height),
            np.full(stray_count, rng.uniform(*settings.stray_height)),
        )
    )
    heights = rng.uniform(*settings.height) * rng.lognormal(0, _SURGE_HEIGHT_SIGMA, len(starts))
    return starts, weights * heights


def _draw_noise(n_bins: int, rng: np.random.Generator, settings: Settings) -> Array:
    sigma = rng.uniform(0.5, 3) * BIN_RATE
    # Gaussian smoothing divides the variance of white noise by 2 sqrt(pi) sigma.
    slow = gaussian_filter1d(rng.normal(size=n_bins), sigma) * np.sqrt(2 * np.sqrt(np.pi) * sigma)
    fast = rng.normal(size=n_bins)
    return np.exp(
        rng.uniform(*settings.slow_noise) * slow + rng.uniform(*settings.fast_noise) * fast
    )


def _compute_log_normal_density(times: Array, median: float, sigma: float) -> Array:
    kernel = np.exp(-(np.log(times / median) ** 2) / (2 * sigma**2))
    return kernel / (times * sigma * np.sqrt(2 * np.pi))
