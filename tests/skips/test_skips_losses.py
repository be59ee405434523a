from dataclasses import replace

import numpy as np
import pytest

from msaf_skip import MsafSkipError, Segmentation
from msaf_skip.skips.drops import find_worst_section
from msaf_skip.skips.histogram import SkipProfile
from msaf_skip.skips.losses import Trend, compute_retention, section_losses
from msaf_skip.skips.profile import write_profile
from msaf_skip.skips.simulate import sample_plays, song_hazard

SONG = Segmentation.from_boundaries(np.array([12.0, 45, 70, 100, 130, 165]), 190.0)
EDGES = np.rint(SONG.times * 10).astype(int)
THIRDS = Segmentation(np.array([0, 1.0, 2.0, 3.0]), ["intro", "verse", "outro"])


def make_profile(skips, streams):
    skips = np.array(skips, float)
    return SkipProfile(skips, streams - np.cumsum(skips) + skips)


def make_thirds_profile():
    """1000 plays, of which 200, 80 and 0 end in the first, second and third second."""
    return make_profile([20] * 10 + [8] * 10 + [0] * 10, 1000)


def draw_hazard(rng, duration):
    boundaries = np.sort(rng.uniform(5, duration - 5, 7))
    return song_hazard({"structural": Segmentation.from_boundaries(boundaries, duration)}, rng)


def compute_true_shares(hazard):
    return 1 - np.multiply.reduceat(1 - hazard, EDGES[:-1])


@pytest.fixture(scope="module")
def catalogue():
    """Songs from 2 to 5 minutes long, with 10^3 to 10^6 streams."""
    rng = np.random.default_rng(0)
    return [
        sample_plays(draw_hazard(rng, rng.uniform(120, 300)), int(10 ** rng.uniform(3, 6)), rng)
        for _ in range(1200)
    ]


@pytest.fixture(scope="module")
def mean_hazard():
    """The mean hazard of simulated songs as long as `SONG`."""
    rng = np.random.default_rng(1)
    return np.mean([draw_hazard(rng, SONG.duration) for _ in range(2000)], axis=0)


def test_section_losses_share_is_fraction_of_reached():
    losses = section_losses(make_thirds_profile(), THIRDS)
    assert losses["reached"].tolist() == [1000, 800, 720]
    assert losses["left"].tolist() == [200, 80, 0]
    assert losses["share"].tolist() == pytest.approx([0.2, 0.1, 0])
    # Wilson's interval for 80 of 800, as scipy.stats.binomtest gives it.
    assert losses.loc[1, ["share_low", "share_high"]].tolist() == pytest.approx(
        [0.0811, 0.1227], abs=1e-4
    )
    assert losses["excess"].isna().all()
    assert find_worst_section(losses) is None


def test_section_losses_planted_loss_equals_excess(catalogue, mean_hazard):
    hazard = mean_hazard.copy()
    verse = slice(EDGES[3], EDGES[4])
    survival = 1 - 0.03 / (1 - compute_true_shares(hazard)[3])
    hazard[verse] = 1 - (1 - hazard[verse]) * survival ** (1 / (EDGES[4] - EDGES[3]))
    profile = sample_plays(hazard, 10**6, np.random.default_rng(2))
    losses = section_losses(profile, SONG, Trend.of(catalogue))
    assert losses["share"].idxmax() == 0  # Every song loses most in its opening
    assert losses["excess_low"].idxmax() == 3
    assert losses["excess"][3] == pytest.approx(0.03, abs=0.002)
    assert losses["excess_low"][3] < 0.03 < losses["excess_high"][3]
    assert losses["excess"][[2, 4, 5]].abs().max() < 0.002


@pytest.mark.parametrize("streams", [300, 10**6])
@pytest.mark.parametrize("n_songs", [4, 20])
def test_section_losses_intervals_have_nominal_coverage(catalogue, mean_hazard, streams, n_songs):
    rng = np.random.default_rng([streams, n_songs])
    covered = {"share": [], "excess": []}
    for _ in range(150):
        hazard = draw_hazard(rng, SONG.duration)
        trend = Trend.of(
            catalogue[index] for index in rng.choice(len(catalogue), n_songs, replace=False)
        )
        losses = section_losses(sample_plays(hazard, streams, rng), SONG, trend)
        share = compute_true_shares(hazard)
        for name, truth in (("share", share), ("excess", share - compute_true_shares(mean_hazard))):
            covered[name].append(
                (losses[f"{name}_low"] <= truth) & (truth <= losses[f"{name}_high"])
            )
    assert 0.925 < np.mean(covered["share"]) < 0.975
    assert np.all(covered["excess"], axis=1).mean() > 0.9  # Simultaneous coverage


def test_find_worst_section_one_curve_finds_only_planted_half_point(mean_hazard):
    rng = np.random.default_rng(0)
    twelve = Segmentation.from_boundaries(np.arange(16.0, 177, 16), SONG.duration)
    songs = [sample_plays(mean_hazard, 100_000, rng) for _ in range(240)]
    trend = Trend.of(songs[:40])
    has_finding = [
        find_worst_section(section_losses(song, twelve, trend)) is not None for song in songs
    ]
    assert np.mean(has_finding) <= 0.05
    raised = mean_hazard.copy()
    raised[800:960] += 0.005 / 160  # Half a point, in the sixth section
    tables = [section_losses(sample_plays(raised, 100_000, rng), twelve, trend) for _ in range(20)]
    assert [find_worst_section(losses) for losses in tables] == [5] * 20


def make_spiked_profile(extra):
    """200 s, in which everyone who skips does so at the start of one of four sections."""
    skips = np.zeros(2000)
    skips[[0, 600, 1200, 1600]] = 20_000, 5000 + extra, 5000, 5000
    return make_profile(skips, 100_000)


@pytest.mark.parametrize("end", [196.0, 200.0, 209.0])
def test_section_losses_sharp_surges_and_silent_ending_give_no_finding(end):
    sections = Segmentation.from_boundaries(np.array([60.0, 120, 160, 185]), end)
    losses = section_losses(
        make_spiked_profile(0), sections, Trend.of(map(make_spiked_profile, (-2, -1, 1, 2)))
    )
    assert (losses["excess_low"] <= 0).all() and (losses["excess_high"] >= 0).all()
    assert find_worst_section(losses) is None


@pytest.mark.parametrize("end", [215.0, 330.0, 12_000.0])
def test_section_losses_sections_longer_than_profile_raise(end):
    for profile in (
        make_spiked_profile(0),
        make_spiked_profile(0).fitted_to(end, ""),
        make_profile([5] * 2000, 10_000),
    ):
        with pytest.raises(MsafSkipError, match=f"durations of 200.0 s and {end} s differ"):
            section_losses(profile, Segmentation.from_boundaries(np.array([40.0]), end))


def test_section_losses_sparse_profile_may_end_at_last_skip():
    skips = np.zeros(1500)
    skips[[10, 20, 900, 1499]] = 1
    assert section_losses(make_profile(skips, 9), SONG)["reached"].tolist() == [9, 7, 7, 7, 6, 6, 5]


def test_trend_excludes_own_profile_and_ineligible_songs():
    song = make_thirds_profile()
    others = [make_profile([count] * 30, 1000) for count in (10, 20)]
    ineligible = [
        make_profile([1] * 70, 1000),
        make_profile([3] * 30, 99),
        SkipProfile(np.ones(30)),
    ]
    losses = section_losses(song, THIRDS, Trend.of([song, *others, *others, *ineligible]))
    assert losses["n_peers"].tolist() == [2, 2, 2]
    assert losses["expected"][0] == pytest.approx(0.15, abs=1e-4)
    for peers in ([], [song, others[0]]):
        assert section_losses(song, THIRDS, Trend.of(peers))["excess"].isna().all()


def test_section_losses_short_profile_counts_finished_plays_as_reached():
    short = make_profile([20] * 10 + [8] * 5, 1000)
    for profile in (short, short.fitted_to(3.0, "")):
        assert section_losses(profile, THIRDS)["reached"].tolist() == [1000, 800, 760]


def test_section_losses_unreached_section_has_nan_share():
    losses = section_losses(make_profile([10] * 10 + [0] * 20, 100), THIRDS)
    assert losses["share"][0] == 1
    assert losses.loc[1:, ["share", "share_low", "share_high"]].isna().all(axis=None)


@pytest.mark.parametrize(
    ("profile", "cause"),
    [
        (replace(make_thirds_profile(), listeners=None), "no listeners column"),
        (
            replace(make_thirds_profile(), listeners=np.full(30, 100)),
            "200 skips .* only 100 listeners",
        ),
        (make_profile([1] * 100, 1000), "different recordings"),
    ],
)
def test_section_losses_invalid_profile_raises_with_file_name(tmp_path, profile, cause):
    write_profile(tmp_path / "song.csv", profile)
    with pytest.raises(MsafSkipError, match=f"song.csv.*{cause}"):
        section_losses(tmp_path / "song.csv", THIRDS)


def test_section_losses_few_plays_that_all_end_early_are_accepted():
    losses = section_losses(make_profile([2, 1], 3), SONG)
    assert losses["left"].tolist() == [3, 0, 0, 0, 0, 0, 0]


def test_trend_large_catalogue_selects_peers_closest_in_duration():
    lengths = range(400, 1000)
    trend = Trend.of(make_profile([1] * length, 1000) for length in reversed(lengths))
    sections = Segmentation.from_boundaries([], 90.0)
    (row,) = section_losses(make_profile([2] * 900, 9000), sections, trend).to_dict("records")
    # Each peer loses one play per bin, so its share is its length / 1000.
    nearest = sorted(lengths, key=lambda length: abs(np.log(length / 900)))[:200]
    assert (row["n_peers"], row["expected"]) == (200, pytest.approx(np.mean(nearest) / 1000))


def test_compute_retention_returns_song_and_mean_peer_curves():
    trend = Trend.of({count: make_profile([count] * 30, 1000) for count in (10, 20)})
    curve = compute_retention(make_thirds_profile(), THIRDS, trend, "song")[::10]
    assert curve["time"].tolist() == [0, 1, 2, 3]
    assert curve["retention"].tolist() == pytest.approx([1, 0.8, 0.72, 0.72])
    assert curve["expected"].tolist() == pytest.approx([1, 0.85, 0.7, 0.55], abs=1e-4)
