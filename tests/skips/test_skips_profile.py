import numpy as np
import pytest
from log_data import make_plays, save_table

from msaf_skip import MsafSkipError, SkipProfile, write_profiles
from msaf_skip.skips.profile import read_profile, write_profile


def read_csv_text(tmp_path, text):
    (tmp_path / "song.csv").write_text(text)
    return read_profile(tmp_path / "song.csv")


def test_write_profile_round_trips(tmp_path):
    path = tmp_path / "song.csv"
    write_profile(path, SkipProfile(np.array([5, 0, 2.5]), np.array([81_000_000_000, 7, 7])))
    assert path.read_text() == "time,skips,listeners\n0.0,5,81000000000\n0.1,0,7\n0.2,2.5,7\n"
    assert read_profile(path).skips.tolist() == [5, 0, 2.5]
    assert read_profile(path).listeners.tolist() == [81_000_000_000, 7, 7]


def test_read_profile_unsorted_sparse_rows_fill_all_bins(tmp_path):
    profile = read_csv_text(tmp_path, "time,skips,listeners\n0.4,1,7\n0.1,3,10\n")
    assert profile.skips.tolist() == [0, 3, 0, 0, 1]
    assert profile.listeners.tolist() == [10, 10, 7, 7, 7]


def test_read_profile_spreadsheet_dialect_is_parsed(tmp_path):
    profile = read_csv_text(tmp_path, "My song;;\nTime;Skips;Listeners\n0;1.200;\n;;\n0,1;7;\n")
    assert profile.skips.tolist() == [1200, 7]
    assert profile.listeners is None
    assert read_csv_text(tmp_path, 'time,skips\n0,"1,200"\n0.1,7\n').skips.tolist() == [1200, 7]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("", "no rows"),
        ("0,1\n0.1,many\n", "skips is 'many' in data row 2"),
        ("0,1\n0.1,\n", "skips is '' in data row 2"),
        ("0,-1\n", "skips is '-1'"),
        ("inf,1\n", "time is 'inf'"),
        ("0,1\n0.05,1\n", "found time 0.05"),
        ("0.1,1\n0.1,2\n", "time 0.1 is in several rows"),
        ("1e15,1\n", "past 24 hours"),
        ("".join(f"{ms},1\n" for ms in range(0, 3000, 100)), "time rises by 100"),
    ],
    ids=lambda value: value[:20],
)
def test_read_profile_invalid_rows_name_file_and_cause(tmp_path, rows, cause):
    with pytest.raises(MsafSkipError, match=rf"song\.csv: .*{cause}"):
        read_csv_text(tmp_path, "time,skips\n" + rows)


@pytest.mark.parametrize("name", ["plays.csv", "all.parquet"])
def test_write_profile_existing_log_or_catalogue_is_not_replaced(tmp_path, name):
    write_profiles(save_table(make_plays(0), tmp_path / "plays.csv"), tmp_path / "all.parquet")
    original = (tmp_path / name).read_bytes()
    with pytest.raises(MsafSkipError, match="is not a skip profile"):
        write_profile(tmp_path / name, SkipProfile([1, 2]))
    assert (tmp_path / name).read_bytes() == original


def test_write_profile_existing_profile_is_replaced(tmp_path):
    for skips in ([1, 2], [3]):
        write_profile(tmp_path / "song.csv", SkipProfile(skips))
    assert read_profile(tmp_path / "song.csv").skips.tolist() == [3]


def test_read_profile_last_listener_skips_has_unknown_duration(tmp_path):
    assert not read_csv_text(tmp_path, "time,skips,listeners\n0,1,2\n0.1,1,1\n").has_known_duration
    assert read_csv_text(tmp_path, "time,skips,listeners\n0,1,3\n0.1,1,2\n").has_known_duration
