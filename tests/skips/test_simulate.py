from dataclasses import replace

import numpy as np
import pytest

from msaf_skip import MsafSkipError
from msaf_skip.cli import main
from msaf_skip.datasets.simulated import simulate_dataset
from msaf_skip.segmentation import Segmentation
from msaf_skip.skips.profile import read_profile
from msaf_skip.skips.simulate import (
    MEASURED_HEIGHT,
    Settings,
    sample_plays,
    simulate_profile,
    song_hazard,
)
from msaf_skip.skips.simulate_log import song_plays, write_log

BOUNDARIES = np.arange(20.0, 220, 20)
SONG = {"structural": Segmentation.from_boundaries(BOUNDARIES, 230.0)}
NOISELESS = Settings(
    missed=(0, 0),
    stray_per_minute=(0, 0),
    section_spread=(0, 0),
    slow_noise=(0, 0),
    fast_noise=(0, 0),
)


def draw_hazards(levels, settings, count=100):
    rng = np.random.default_rng(0)
    return np.array([song_hazard(levels, rng, settings) for _ in range(count)])


def compute_rise(hazard, seconds):
    bins = (np.asarray(seconds) * 10).astype(int)
    return hazard[..., bins + 35] / hazard[..., bins] - 1


def test_simulate_profile_defaults_match_real_listeners():
    rng = np.random.default_rng(0)
    profiles = [simulate_profile(SONG, rng) for _ in range(300)]
    survival = np.mean([profile.listeners / profile.listeners[0] for profile in profiles], axis=0)
    # Real plays: stopped by 1, 5 and 30 s, and by 1 s before the end.
    assert 1 - survival[[10, 50, 300, -10]] == pytest.approx([0.087, 0.224, 0.304, 0.457], abs=0.02)
    hazards = [
        np.log(survival[a] / survival[b]) * 10 / (b - a) for a, b in [(600, 1200), (-150, -100)]
    ]
    assert hazards == pytest.approx([0.00123, 0.00178], rel=0.15)
    exponents = np.log10([profile.listeners[0] for profile in profiles])
    assert np.quantile(exponents, [0, 0.5, 1]) == pytest.approx([3, 5, 7], abs=0.3)


def test_song_hazard_total_is_independent_of_height():
    weak, strong = (
        draw_hazards(SONG, Settings(height=height))[:, 600:].mean()
        for height in (MEASURED_HEIGHT, (2, 3))
    )
    assert strong == pytest.approx(weak, rel=0.05)


def test_song_hazard_defaults_peak_after_boundaries_and_rise_at_end():
    mean = draw_hazards(SONG, Settings()).mean(axis=0)
    after = mean[600:2200].reshape(-1, 200).mean(axis=0)
    assert (after.argmax() + 0.5) / 10 == pytest.approx(3.8, abs=0.3)
    assert mean[-20:].mean() > 3 * mean[1000:2000].mean()


def test_song_hazard_fixed_delay_peaks_at_that_delay():
    hazard = draw_hazards(SONG, replace(NOISELESS, delay=(6, 6), delay_jitter=(0, 0)), 1)[0]
    assert hazard[1600:1800].argmax() == pytest.approx(60, abs=1)


def test_song_hazard_missed_and_stray_surges_occur_at_their_rates():
    rises = compute_rise(
        draw_hazards(SONG, replace(NOISELESS, missed=Settings().missed)), BOUNDARIES[3:8]
    )
    assert np.mean(rises < 0.01) == pytest.approx(0.2, abs=0.06)
    one_section = {"structural": Segmentation.from_boundaries([], 230.0)}
    strays = replace(NOISELESS, stray_per_minute=Settings().stray_per_minute)
    seconds = np.arange(60, 150)
    assert compute_rise(draw_hazards(one_section, NOISELESS), seconds).max() <= 0
    assert np.mean(compute_rise(draw_hazards(one_section, strays), seconds).max(axis=1) > 0.1) > 0.6


def test_song_hazard_extended_boundaries_have_lower_surges():
    coarse = {"structural": Segmentation.from_boundaries(BOUNDARIES[::2], 230.0)}
    mean = draw_hazards({**coarse, "extended": SONG["structural"]}, NOISELESS).mean(axis=0)
    structural, extended = (compute_rise(mean, BOUNDARIES[first::2]).mean() for first in (4, 5))
    assert extended / structural == pytest.approx(0.45, abs=0.1)


def test_sample_plays_many_streams_follow_hazard():
    profile = sample_plays(np.array([0.5, 0.0, 0.1]), 10**6, np.random.default_rng(0))
    assert profile.listeners[0] == 10**6
    assert profile.skips / profile.listeners == pytest.approx([0.5, 0, 0.1], abs=0.003)
    assert np.array_equal(-np.diff(profile.listeners), profile.skips[:-1])


def test_settings_descending_range_raises():
    with pytest.raises(MsafSkipError, match="streams must be an ascending range"):
        Settings(streams=(1e6, 1e5))


def test_simulate_dataset_existing_profile_is_kept_without_overwrite(dataset):
    one, two = (dataset / "skip_profiles" / f"{stem}.csv" for stem in ("one", "two"))
    user_bytes = one.read_bytes()
    two.unlink()
    assert simulate_dataset(dataset, seed=1, n_jobs=1) == [two]
    assert one.read_bytes() == user_bytes
    first_bytes = two.read_bytes()
    simulate_dataset(dataset, seed=1, overwrite=True, n_jobs=1)
    assert two.read_bytes() == first_bytes and one.read_bytes() not in (user_bytes, first_bytes)
    simulate_dataset(dataset, seed=2, overwrite=True, n_jobs=1)
    assert two.read_bytes() != first_bytes


def test_simulate_dataset_several_settings_draws_one_for_each_song(dataset):
    mixture = [Settings(streams=(count, count)) for count in (500, 700)]
    counts = {
        read_profile(path).listeners[0]
        for seed in range(4)
        for path in simulate_dataset(dataset, seed, settings=mixture, overwrite=True, n_jobs=1)
    }
    assert counts == {500, 700}


def test_simulate_command_stream_flags_set_play_count(dataset, capsys):
    path = dataset / "skip_profiles" / "two.csv"
    path.unlink()
    with pytest.raises(SystemExit) as exit_info:
        main(["simulate", str(dataset), "--min-streams", "5000", "--max-streams", "5000"])
    assert exit_info.value.code == 0 and "Kept 1" in capsys.readouterr().out
    assert read_profile(path).listeners[0] == 5000 and read_profile(path).duration == 40


def test_write_log_other_plays_do_not_replace_log(tmp_path):
    first, second = (
        [song_plays("a", SONG, np.random.default_rng(seed), Settings(streams=(50, 50)))]
        for seed in (0, 1)
    )
    path = tmp_path / "plays.csv"
    assert write_log(path, first) == write_log(path, iter(first)) == 50
    with pytest.raises(MsafSkipError, match="overwrite=True"):
        write_log(path, second)
    assert write_log(path, second, overwrite=True) == 50
