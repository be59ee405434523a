import shutil

import numpy as np
import pandas as pd
import pytest
from log_data import count_events, make_plays, save_table, save_text

from msaf_skip import MsafSkipError, write_profiles
from msaf_skip.skips.catalogue import assign_file_stems
from msaf_skip.skips.profile import read_profile


def test_write_profile_directory_other_log_requires_overwrite(tmp_path):
    directory, log = tmp_path / "profiles", save_table(make_plays(0), tmp_path / "today.csv")
    write_profiles(log, directory)
    first, before = shutil.copy(log, tmp_path / "first.csv"), (directory / "a.csv").read_bytes()
    with pytest.raises(MsafSkipError, match="result of another input"):
        write_profiles(save_table(make_plays(1), log), directory)
    assert (directory / "a.csv").read_bytes() == before
    write_profiles([first, log], directory)
    assert (
        read_profile(directory / "a.csv").skips.tolist()
        == count_events([make_plays(0), make_plays(1)])["a"][0]
    )
    write_profiles(log, directory, overwrite=True)
    assert read_profile(directory / "a.csv").skips.tolist() == count_events(make_plays(1))["a"][0]


def test_write_profile_directory_logs_in_output_are_counted(tmp_path):
    for seed, name in enumerate(("plays.csv", "out/plays.csv")):
        save_table(make_plays(seed), tmp_path / name)
    for _ in range(2):
        assert write_profiles(tmp_path, tmp_path / "out").streams == 1200


def test_write_profile_directory_unsafe_ids_get_distinct_files(tmp_path):
    ids = ["../up", "/etc/x", "a/b", "a_b", "a%2Fb", "A", "a", ".", "..", "NUL", "é"]
    ids += ["x" * 300, "x" * 301, "a\nb", "it's 100%"]
    plays = pd.DataFrame({"track_id": ids, "ms_played": 100 * np.arange(len(ids)), "region": ".."})
    write_profiles(plays, tmp_path / "out" / "deep", by="region")
    files = [path for path in tmp_path.rglob("*.csv") if path.is_file()]
    assert {path.parent.parent for path in files} == {tmp_path / "out" / "deep"}
    assert len({path.name.casefold() for path in files if path.name[0] != "."}) == len(ids)
    stems = assign_file_stems(ids)
    assert (stems["it's 100%"], stems["a/b"]) == ("it's 100%", "a%2Fb")
    for index, name in enumerate(ids):
        assert read_profile(files[0].parent / f"{stems[name]}.csv").skips.argmax() == index
    assert assign_file_stems(["a"], existing=["A"]) == {"a": stems["a"]}


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_write_profiles_foreign_file_is_never_replaced(tmp_path, name):
    plays = pd.DataFrame({"track_id": ["a"], "ms_played": [1]})
    other = save_table(plays, tmp_path / name)
    before = other.read_bytes()
    with pytest.raises(MsafSkipError, match=r"no record that|not a catalogue"):
        write_profiles(plays, other if name == "a.parquet" else tmp_path)
    assert other.read_bytes() == before
    with pytest.raises(MsafSkipError, match=r"is a listening log|not a catalogue"):
        write_profiles(plays, other if name == "a.parquet" else tmp_path, overwrite=True)
    assert other.read_bytes() == before


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_write_profiles_own_input_is_never_replaced(tmp_path, name):
    log = save_table(make_plays(0), tmp_path / name)
    before = log.read_bytes()
    with pytest.raises(MsafSkipError, match=r"is an input|is the output"):
        write_profiles(log, log if name == "a.parquet" else tmp_path, overwrite=True)
    assert log.read_bytes() == before


def list_stems(directory):
    return {file.stem for file in directory.rglob("*.csv")}


@pytest.mark.parametrize("first_by", [(), "region"])
def test_write_profile_directory_new_minimum_deletes_small_profiles(tmp_path, first_by):
    plays = pd.DataFrame({"track_id": ["hit"] * 5 + ["rare"], "ms_played": 100, "region": "IS"})
    write_profiles(plays, tmp_path, by=first_by)
    save_text(tmp_path, "song,note\n", "notes.csv")
    tally = write_profiles(plays, tmp_path, min_streams=5)
    assert list_stems(tmp_path) == {"hit", "notes"}
    assert [file.name for file in tally.deleted] == ["rare.csv"]


def test_write_profile_directory_other_logs_small_profile_requires_overwrite(tmp_path):
    write_profiles(pd.DataFrame({"track_id": ["rare", "other"], "ms_played": 100}), tmp_path)
    plays = pd.DataFrame({"track_id": ["hit"] * 5 + ["rare"], "ms_played": 100})
    with pytest.raises(MsafSkipError, match=r"rare\.csv: .*overwrite=True"):
        write_profiles(plays, tmp_path, min_streams=5)
    write_profiles(plays, tmp_path, min_streams=5, overwrite=True)
    assert list_stems(tmp_path) == {"hit", "other"}
