import numpy as np
import pandas as pd
import pytest
from log_data import count_lines, get_skips_by_bin

from msaf_skip import MsafSkipError, SkipProfile, make_profiles


def test_fitted_to_pads_trims_or_rejects():
    profile = SkipProfile(np.ones(100), np.full(100, 500))
    assert profile.fitted_to(12.34, "a").skips.tolist() == [1] * 100 + [0] * 24
    assert profile.fitted_to(8.3, "a").listeners.tolist() == [500] * 83
    with pytest.raises(MsafSkipError, match=r"a\.csv: .* 10\.0 s .* 4\.0 s"):
        profile.fitted_to(4, "a.csv")


def test_skip_profile_lists_become_arrays():
    profile = SkipProfile([4, 1], [10, 6])
    assert (profile.skips + profile.listeners).tolist() == [14, 7]


@pytest.mark.parametrize(
    ("skips", "listeners", "message"),
    [
        ([], None, "skips must be a non-empty 1-D array"),
        ([[1, 2]], None, r"got shape \(1, 2\)"),
        ([[1], [1, 2]], None, "ragged"),
        (["1"], None, "dtype"),
        ([1, -2], None, r"skips\[1\] must be finite and at least 0, got -2"),
        ([1], [np.nan], r"listeners\[0\]"),
        ([1, 2], [5], "listeners has 1 bins, but skips has 2"),
    ],
)
def test_skip_profile_invalid_counts_are_rejected(skips, listeners, message):
    with pytest.raises(MsafSkipError, match=message):
        SkipProfile(skips, listeners)


def test_estimate_length_without_durations_uses_finishes():
    reasons = ["trackdone"] * 7 + ["fwdbtn"] * 2
    positions = [3000] * 5 + [900, 70_000, 100, 60_000]
    plays = pd.DataFrame({"track_id": "a", "ms_played": positions, "reason_end": reasons})
    profile = make_profiles(plays)["a"]
    assert (profile.duration, get_skips_by_bin(profile), profile.listeners[-1]) == (3, {1: 1}, 8)


@pytest.mark.parametrize("outlier", ["a,100,fwdbtn,2000000", "a,200000,trackdone,2000000"])
def test_estimate_length_one_wrong_duration_is_ignored(tmp_path, outlier):
    rows = ["a,200000,trackdone,200000"] * 5 + ["a,100,fwdbtn,201000", outlier]
    profiles = count_lines(tmp_path, "track_id,ms_played,reason_end,duration_ms", *rows)
    assert (profiles["a"].duration, profiles.tally.odd_durations) == (201, 1)


@pytest.mark.parametrize("logout_count", [0, 400])
@pytest.mark.parametrize("looped_flag", ["false", "true"])
def test_estimate_length_skipped_flag_ignores_looped_play(tmp_path, looped_flag, logout_count):
    rows = [f"a,{second}000,true" for second in range(1, 151)] + ["a,200000,false"] * 300
    rows += [f"a,{400 * index},false" for index in range(logout_count)]
    profiles = count_lines(
        tmp_path, "track_id,ms_played,skipped", *rows, f"a,3600000,{looped_flag}"
    )
    profile = profiles["a"]
    assert (profile.duration, profile.skips.sum(), profile.listeners[-1]) == (200, 150, 301)
    assert profile.has_known_duration


def test_estimate_length_cluster_of_stops_before_many_skips_is_no_end(tmp_path):
    rows = ["a,40000,false"] * 9 + ["a,100000,true", "a,150000,true"]
    assert count_lines(tmp_path, "track_id,ms_played,skipped", *rows)["a"].skips.sum() == 2


def test_estimate_length_nobody_finished_is_marked_unknown(tmp_path):
    rows = ("a,2000,fwdbtn", "b,5000,fwdbtn", "b,200000,trackdone")
    profiles = count_lines(tmp_path, "track_id,ms_played,reason_end", *rows)
    assert (profiles["a"].has_known_duration, profiles["b"].has_known_duration) == (False, True)
    assert "1 tracks have no duration and no finished play" in profiles.tally.notes[0]
