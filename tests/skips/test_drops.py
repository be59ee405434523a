import numpy as np
import pandas as pd
import pytest
from scipy.stats import false_discovery_control

from msaf_skip import Segmentation
from msaf_skip.skips.drops import find_worst_section, rank_drops
from msaf_skip.skips.histogram import count_bins
from msaf_skip.skips.losses import Trend, section_losses
from msaf_skip.skips.simulate import sample_plays, song_hazard

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def make_sections(duration):
    return Segmentation.from_boundaries(np.arange(20.0, duration - 5, 20), duration)


def make_hazard(sections, level=1.0):
    times = np.arange(count_bins(sections.duration)) / 10
    return level * (0.007 * np.exp(-times / 3) + 0.00011)


def multiply_hazard(hazard, sections, index, factor):
    hazard[slice(*map(count_bins, sections.intervals[index]))] *= factor


def analyse_catalogue(songs, streams, rng):
    profiles = [sample_plays(hazard, streams, rng) for _, hazard in songs]
    trend = Trend.of(profiles)
    return [
        section_losses(profile, sections, trend).assign(track_id=track_id)
        for track_id, (profile, (sections, _)) in enumerate(zip(profiles, songs, strict=True))
    ]


def test_find_worst_section_disliked_song_names_drop_and_not_intro():
    sections, levels = make_sections(200.0), [*np.linspace(0.5, 1.5, 20), 1.5]
    songs = [(sections, make_hazard(sections, level)) for level in levels]
    multiply_hazard(songs[-1][1], sections, 6, 2)
    *ordinary, disliked = analyse_catalogue(songs, 30_000, np.random.default_rng(0))
    assert list(map(find_worst_section, ordinary)) == [None] * 20
    assert disliked["excess_low"].idxmax() == 0
    assert find_worst_section(disliked) == 6
    assert disliked.loc[6, ["level", "hazard_ratio"]].tolist() == pytest.approx([1.5, 2], rel=0.1)


def test_section_losses_level_does_not_depend_on_duration():
    songs = [(form, make_hazard(form)) for form in map(make_sections, np.linspace(130, 260, 14))]
    tables = analyse_catalogue(songs, 10**6, np.random.default_rng(0))
    assert [table["level"][0] for table in tables] == pytest.approx([1] * 14, abs=0.02)
    assert rank_drops(pd.concat(tables)).empty


@pytest.mark.parametrize("streams", [200, 100_000])
def test_find_worst_section_simulated_songs_rarely_get_false_finding(streams):
    rng = np.random.default_rng(streams)
    forms = map(make_sections, rng.uniform(150, 260, 200))
    songs = [(form, song_hazard({"structural": form}, rng)) for form in forms]
    findings = list(map(find_worst_section, analyse_catalogue(songs, streams, rng)))
    assert findings.count(None) >= 190


def test_rank_drops_forty_simulated_songs_lists_two_planted_drops():
    rng = np.random.default_rng(0)
    forms = map(make_sections, rng.uniform(150, 260, 40))
    songs = [(form, song_hazard({"structural": form}, rng)) for form in forms]
    for track_id, index in ((7, 3), (23, 5)):
        multiply_hazard(songs[track_id][1], songs[track_id][0], index, 4)
    drops = rank_drops(pd.concat(analyse_catalogue(songs, 30_000, rng)))
    assert sorted(drops[["track_id", "start"]].to_numpy().tolist()) == [[7, 60], [23, 100]]
    assert drops["adjusted_excess"].is_monotonic_decreasing


def test_rank_drops_q_values_equal_scipy_benjamini_hochberg():
    p_values = np.array([1e-4, 0.0012, 0.0013, 0.04, *[0.9] * 36])
    table = pd.DataFrame({"track_id": range(40), "p_value": p_values, "reached": 100})
    table = table.assign(adjusted_excess=0.1, adjusted_excess_low=0.05 - p_values)
    expected = false_discovery_control(p_values)[:3]
    assert rank_drops(table)["q_value"].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("hazard", [0, 1e-5, 0.006])
def test_section_losses_extreme_counts_give_consistent_intervals(hazard):
    sections, rng = make_sections(60.0), np.random.default_rng(0)
    songs = [(sections, np.full(600, value)) for value in (hazard, 2e-4, 3e-4, 1e-5)]
    table = pd.concat(analyse_catalogue(songs, 500, rng)).dropna(subset="p_value")
    is_significant = (table["adjusted_excess_low"] > 0) | (table["adjusted_excess_high"] < 0)
    assert is_significant.tolist() == (table["p_value"] < 0.05).tolist()
    assert np.isfinite(table.select_dtypes("number")).all(axis=None)
