import numpy as np
import pytest

from msaf_skip.behavior.boundaries import compute_boundary_response
from msaf_skip.segmentation import Segmentation
from msaf_skip.skips.simulate import MEASURED_HEIGHT, Settings, sample_plays, simulate_profile


def draw_sections(rng):
    duration = rng.integers(120, 240)
    times = np.cumsum(rng.uniform(12, 30, 20)).round(1)
    times = np.r_[0, times[times < duration - 5], duration]
    return Segmentation(times, [("Verse 1", "chorus")[i % 2] for i in range(len(times) - 1)])


def simulate_songs(count, settings, rng):
    for _ in range(count):
        sections = draw_sections(rng)
        yield simulate_profile({"structural": sections}, rng, settings), sections


def test_compute_boundary_response_surge_after_chorus_is_attributed_to_chorus():
    rng, songs = np.random.default_rng(0), []
    for _ in range(40):
        sections = draw_sections(rng)
        times = np.arange(round(sections.duration * 10)) / 10 + 0.05
        hazard = rng.uniform(1e-4, 4e-4) * (1 + 30 / (times + 5))
        for end in sections.times[2:-1:2]:
            hazard[(times > end + 1.5) & (times < end + 5.5)] *= 1.5
        songs.append((sample_plays(hazard, 20_000, rng), sections))
    response = compute_boundary_response(songs, rng)
    chorus, verse = response.by_section.set_index("section").loc[["chorus", "verse"]].itertuples()
    assert chorus.ratio / verse.ratio == pytest.approx(1.5, abs=0.05)
    assert chorus.p_value < 0.01 and verse.ratio < 1
    assert response.by_lag.lag[response.by_lag.ratio > 1.1].tolist() == [2, 3, 4]
    observed = sum(
        profile.skips[max(start, 100) : min(start + 10, len(profile.skips) - 100)].sum()
        for profile, sections in songs
        for start in np.rint(sections.times[1:-1] * 10 + 30).astype(int)
    )
    assert response.by_lag.set_index("lag").observed[3] == pytest.approx(observed)


def test_compute_boundary_response_measured_height_gives_measured_ratio():
    rng = np.random.default_rng(0)
    songs = simulate_songs(300, Settings((1000, 1000), height=MEASURED_HEIGHT), rng)
    response = compute_boundary_response(songs, rng)
    assert response.has_effect and 1 < response.ratio_low < response.ratio < response.ratio_high
    assert response.ratio == pytest.approx(1.07, abs=0.03)
    assert response.format_finding().startswith("Skips rise")


def test_compute_boundary_response_no_surges_rarely_finds_effect():
    rng, settings = np.random.default_rng(0), Settings((1e2, 1e6), height=(0, 0))
    results = [compute_boundary_response(simulate_songs(8, settings, rng), rng) for _ in range(150)]
    assert np.mean([result.has_effect for result in results]) <= 0.05
    assert np.mean([result.ratio_low < 1 < result.ratio_high for result in results]) >= 0.9


def test_compute_boundary_response_one_song_has_no_interval():
    rng = np.random.default_rng(0)
    response = compute_boundary_response(simulate_songs(1, Settings((1e5, 1e5)), rng), rng)
    assert np.isnan(response.ratio_low) and "interval" not in response.format_finding()


@pytest.mark.parametrize(
    ("boundaries", "duration", "streams"),
    [([], 100, 1e5), ([8], 18, 1e5), ([1], 100, 1e5), ([50], 100, 20)],
    ids=["one section", "clip", "boundary in margin", "few skips"],
)
def test_compute_boundary_response_nothing_to_test_returns_none(boundaries, duration, streams):
    rng, sections = np.random.default_rng(0), Segmentation.from_boundaries(boundaries, duration)
    profile = simulate_profile({"structural": sections}, rng, Settings((streams, streams)))
    assert compute_boundary_response([(profile, sections)], rng) is None
