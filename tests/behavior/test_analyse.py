import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from conftest import write_reference
from scipy.stats import chi2_contingency
from sklearn.metrics import average_precision_score

from msaf_skip import MsafSkipError, analyse_behavior
from msaf_skip.annotations.reader import read_sections
from msaf_skip.behavior.analyses import (
    Cohorts,
    aggregate_profiles,
    compare_regions,
    compute_mean_average_precision,
    compute_random_map,
    normalize_fragments,
)
from msaf_skip.behavior.boundaries import search_delay
from msaf_skip.behavior.findings import OUTPUT_NAMES
from msaf_skip.segmentation import Segmentation
from msaf_skip.skips.histogram import SkipProfile
from msaf_skip.skips.simulate import STRONG_HEIGHT, Settings, sample_plays, simulate_profile
from msaf_skip.skips.simulate_log import Audience, song_plays

DELAY = 5.0
SETTINGS = Settings(streams=(1e5, 2e5), delay=(DELAY, DELAY), height=STRONG_HEIGHT)


def make_levels(seed):
    boundaries = np.cumsum(np.random.default_rng(seed).uniform(10, 20, 6))
    return {"structural": Segmentation.from_boundaries(boundaries, 130.0)}


def simulate_plays(seeds, settings=SETTINGS, **audience):
    songs = [
        song_plays(
            f"={seed}$_$",
            make_levels(seed),
            np.random.default_rng(seed),
            settings,
            Audience(**audience),
        )
        for seed in seeds
    ]
    return pd.concat(songs).astype({"track_id": "category"})


@pytest.fixture(scope="module")
def plays():
    return simulate_plays(range(8), days=3, regions=["SE", "NA"])


@pytest.fixture(scope="module")
def analyse(tmp_path_factory, untrained_weights):
    dataset = tmp_path_factory.mktemp("dataset")
    (dataset / "references").mkdir()
    for seed in range(8):
        times = make_levels(seed)["structural"].times.tolist()
        write_reference(dataset / "references" / f"={seed}$_$.jams", times, ["verse"] * 7)
    return lambda *inputs: analyse_behavior(*inputs, dataset=dataset, weights=untrained_weights)


def test_analyse_behavior_simulated_log_recovers_parameters(analyse, plays, tmp_path):
    result = analyse(plays, tmp_path)
    skipped = plays.ms_played[plays.reason_end == "fwdbtn"]
    summary = pd.read_csv(tmp_path / "summary.csv").iloc[0]
    assert summary.skipped_by_5s == pytest.approx((skipped < 5000).sum() / len(plays))
    mid_survival = result.aggregate.relative.set_index("position").survival[0.5]
    assert mid_survival == pytest.approx((plays.ms_played >= 65_000).mean())
    assert result.aggregate.relative.skipped.sum() == pytest.approx(len(skipped) / len(plays))
    for specificity in result.specificity.values():
        assert specificity.map > 0.95 > 0.5 > specificity.streams_only_map
        means = (
            specificity.distances[["same_song", "different_song"]].T
            @ specificity.distances.distance
        )
        assert means.same_song < 0.6 * means.different_song
    assert list(result.specificity) == ["day", "region"]
    assert summary.delay_seconds == pytest.approx(DELAY, abs=0.3)
    assert len(result.example.curves) == 1300 and len(result.example.reference) == 6
    assert pd.read_csv(tmp_path / "drift.csv").track_id[0] == "'=0$_$"
    assert {path.name for path in tmp_path.glob("[!.]*")} == set(OUTPUT_NAMES) and not result.notes
    assert not result.regions.is_clear.any()
    assert summary.boundary_ratio > 1.1 and summary.boundary_p_value < 0.05
    response = pd.read_csv(tmp_path / "boundary_response.csv")
    assert list(response) == ["lag", "observed", "expected", "ratio", "ratio_low", "ratio_high"]
    assert response.lag.tolist() == list(range(-10, 15))
    assert response.lag[response.ratio.idxmax()] in (DELAY - 1, DELAY)


def test_analyse_behavior_shuffled_plays_finds_nothing(analyse, plays):
    result = analyse(plays.assign(track_id=plays.track_id.sample(frac=1, random_state=0).array))
    for specificity in result.specificity.values():
        assert specificity.map < specificity.random_map + 0.15
    assert result.delay.seconds is None and "chance" in result.notes[0]


@pytest.mark.parametrize(("novelty", "low", "high"), [(0, 0.75, 1.25), (0.5, 2, 100)])
def test_analyse_behavior_novelty_exceeds_sampling_noise_in_drift(analyse, novelty, low, high):
    plays = simulate_plays(
        range(2), replace(SETTINGS, streams=(4e5, 4e5)), days=10, novelty=novelty
    )
    drift = analyse(plays).drift
    assert drift.streams.tolist() == plays.groupby(["track_id", "date"]).size().tolist()
    late = drift[drift.day > 5].mean(numeric_only=True)
    assert low < late.from_release / late.from_release_by_chance < high
    assert late.from_previous_day / late.from_previous_day_by_chance < 1.25


@pytest.mark.parametrize("delay", [2.0, 3.5])
def test_search_delay_simulated_delay_is_recovered(delay):
    settings, rng = replace(SETTINGS, delay=(delay, delay)), np.random.default_rng(0)
    songs = [make_levels(seed) for seed in range(12)]
    pairs = [(simulate_profile(song, rng, settings), song["structural"].times) for song in songs]
    assert search_delay(pairs).seconds == pytest.approx(delay, abs=0.3)


def simulate_regions(hazards, streams, rng):
    """Draw songs from their hazards by region. A region with no hazard for a song lacks it."""
    return Cohorts.from_profiles(
        ((song, region), sample_plays(np.full(1300, hazard), streams[region], rng))
        for song, regions in hazards.items()
        for region, hazard in regions.items()
    )


def test_compare_regions_unequal_sizes_ranks_largest_difference_first():
    streams = {"DE": 50_000, "MX": 5000, "SE": 5000, "VA": 500}
    hazards = {
        "popular": {"DE": 3e-4, "MX": 4e-4, "SE": 2e-4, "VA": 3e-4},
        "skipped in VA, and everywhere": {"DE": 2e-3, "VA": 2e-3},
    }
    table = compare_regions(simulate_regions(hazards, streams, np.random.default_rng(0)))
    top = table.iloc[0]
    assert (top.region, top.other_region, top.songs, top.is_clear) == ("MX", "SE", 1, True)
    assert [top.skipped, top.other_skipped] == pytest.approx([0.381, 0.213], abs=0.02)
    assert not table.set_index(["region", "other_region"]).is_clear["DE", "VA"]


def test_compare_regions_equal_hazards_are_rarely_significant():
    rng, streams = np.random.default_rng(0), {"A": 500, "B": 500, "C": 5000, "D": 100_000}
    hazards = {song: dict.fromkeys(streams, hazard) for song, hazard in enumerate((2e-4, 1e-3))}
    tables = [compare_regions(simulate_regions(hazards, streams, rng)) for _ in range(300)]
    assert np.mean([table.is_clear.any() for table in tables]) < 0.07


def test_compare_regions_one_song_equals_pearson_test():
    song = simulate_regions(
        {"a": {"A": 3e-4, "B": 3.3e-4}}, {"A": 900, "B": 4000}, np.random.default_rng(0)
    )
    intervals = np.add.reduceat(song.counts, [0, 50, 150, 300, 600, 900], axis=1)
    expected = chi2_contingency(np.c_[intervals, song.streams - intervals.sum(axis=1)])
    assert compare_regions(song).p_value[0] == pytest.approx(expected.pvalue)


def test_behavior_command_rerun_keeps_edits_and_removes_stale_outputs(cli, tmp_path):
    rows = [f"a,{ms},40000,{region}" for region, ms in (("=A", 100), ("B", 40_000))] * 50
    (tmp_path / "log.csv").write_text("\n".join(["track_id,ms_played,duration_ms,region", *rows]))
    run = ["behavior", tmp_path / "log.csv", "-o", tmp_path / "out", "-j", 1]
    out = cli(*run, "--min-streams", 50)[1]
    assert "differ most are =A and B: over 1 song, they skip 100.0% and 0.0%" in out
    assert pd.read_csv(tmp_path / "out" / "regions.csv").region[0] == "'=A"
    (tmp_path / "out" / "summary.csv").write_text("mine")
    assert "summary.csv: was changed" in cli(*run)[2]
    assert cli(*run, "--overwrite")[0] == 0 and not (tmp_path / "out" / "regions.csv").exists()


def test_normalize_fragments_applies_papers_median_filter():
    counts = np.ones((1, 1200))
    counts[0, :50], counts[0, 100:107], counts[0, 200:208] = 10, 2, 3
    (fragment,) = normalize_fragments(counts) * counts.sum()
    assert len(fragment) == 1150
    assert np.flatnonzero(fragment > 1.01).tolist() == list(range(150, 158))


def test_compute_mean_average_precision_matches_scikit_learn_and_shuffling():
    rng = np.random.default_rng(0)
    songs = rng.integers(5, size=30)
    vectors = rng.normal(size=(30, 4)) + songs[:, None]
    distances = np.linalg.norm(vectors[:, None] - vectors, axis=2)
    precisions = [
        average_precision_score(
            np.delete(songs == song, index), -np.delete(distances[index], index)
        )
        for index, song in enumerate(songs)
    ]
    assert compute_mean_average_precision(vectors, songs) == pytest.approx(np.mean(precisions))
    shuffled = [compute_mean_average_precision(vectors, rng.permutation(songs)) for _ in range(200)]
    assert compute_random_map(songs) == pytest.approx(np.mean(shuffled), abs=0.01)
    assert compute_mean_average_precision(np.zeros((30, 4)), songs) < compute_random_map(songs)


def test_behavior_command_small_log_names_missing_analyses(cli, tmp_path, untrained_weights):
    log = tmp_path / "summary.csv"
    log.write_text("track_id,ms_played,date\na,100,2024-01-01\na,40000,2024-01-02\n")
    status, text, _ = cli("behavior", log, "-o", tmp_path / "out", "--weights", untrained_weights)
    assert status == 0 and "0.500" in text
    for missing in (
        "MAP by day",
        "comparison of regions",
        "example: 'a' has 2 skips",
        "delay",
        "boundary response",
    ):
        assert f"No {missing}" in text
    with pytest.raises(MsafSkipError, match="is an input"):
        analyse_behavior(log, tmp_path, weights=untrained_weights)


def make_small_log(region="SE"):
    rows = [("a", ms, 40_000, name) for name, ms in ((region, 100), ("NO", 40_000))] * 50
    return pd.DataFrame(rows, columns=["track_id", "ms_played", "duration_ms", "region"])


def test_analyse_behavior_other_data_frame_does_not_replace_results(tmp_path):
    analyse_behavior(make_small_log(), tmp_path)
    analyse_behavior(make_small_log(), tmp_path, seed=1)
    summary = (tmp_path / "summary.csv").read_text()
    with pytest.raises(MsafSkipError, match="overwrite=True"):
        analyse_behavior(make_small_log()[1:], tmp_path)
    with pytest.raises(MsafSkipError, match="overwrite=True"):
        analyse_behavior(make_small_log()[1:]).save(tmp_path)
    assert (tmp_path / "summary.csv").read_text() == summary


def test_behavior_html_has_tables_and_escapes_log_text():
    html = analyse_behavior(make_small_log("<B>"), min_streams=50)._repr_html_()
    assert html.count("<table") == 2 and "skipped_by_5s" in html
    assert "&lt;B&gt;" in html and "<B>" not in html


def test_analyse_behavior_misspelled_log_option_is_suggested():
    with pytest.raises(TypeError, match="Did you mean 'track_column'"):
        analyse_behavior(make_small_log(), track_colum="id")


def test_analyse_behavior_no_references_takes_sections_from_audio(dataset):
    levels = {"structural": read_sections(dataset / "references" / "one.jams")}
    shutil.rmtree(dataset / "references")
    (dataset / "audio" / "two.wav").write_text("not audio")
    rng = np.random.default_rng(0)
    settings = Settings(streams=(2e4, 2e4), height=(3, 3), missed=(0, 0))
    logs = [song_plays(track_id, levels, rng, settings) for track_id in ("one", "two")]
    result = analyse_behavior(logs, dataset=dataset, days=1, n_jobs=1)
    assert result.boundary_response.n_songs == 1 and result.boundary_response.ratio > 1.2
    notes = "\n".join(result.notes)
    assert "estimated from the audio: 1" in notes and "two.wav" in notes


def test_analyse_behavior_reference_of_shorter_edit_is_excluded(tmp_path):
    (tmp_path / "references").mkdir()
    for seed, duration in ((0, 130), (1, 60)):
        path = tmp_path / "references" / f"={seed}$_$.jams"
        write_reference(path, [0, 30, duration], ["verse", "chorus"])
    plays = simulate_plays(range(2), Settings(streams=(3000, 3000)), days=1)
    result = analyse_behavior(plays, dataset=tmp_path)
    assert result.boundary_response.n_songs == 1
    assert any("Excluded 1" in note and "=1$_$" in note for note in result.notes)


def test_aggregate_profiles_unknown_duration_is_scaled_by_median_duration():
    finished = SkipProfile(np.zeros(1000), np.ones(1000))
    abandoned = SkipProfile(np.eye(100)[99], np.ones(100), has_known_duration=False)
    relative = aggregate_profiles([finished, abandoned]).relative
    assert relative.position[relative.skipped.idxmax()] == pytest.approx(0.095)
    relative = aggregate_profiles([abandoned]).relative
    assert relative.position[relative.skipped.idxmax()] >= 0.99


def test_analyse_behavior_log_of_mid_song_stops_gives_response_without_skip_rates(analyse, plays):
    stops = plays.loc[plays.ms_played.between(10_000, 120_000), ["track_id", "ms_played"]]
    summary = analyse(stops[::5]).summary
    assert summary["boundary_ratio"] > 1.1 and "skipped_by_5s" not in summary
