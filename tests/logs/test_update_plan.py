import shutil
from pathlib import Path

import duckdb
import pandas as pd
import pytest
from log_data import count_events, list_counts, make_plays, save_table

from msaf_skip import MsafSkipError, open_catalogue, write_profiles
from msaf_skip.logs.inputs import hash_file_name


@pytest.fixture
def out(tmp_path):
    return tmp_path / "all.parquet"


def test_remove_deleted_log_is_found_by_path(cli, tmp_path, out):
    logs = [save_table(make_plays(seed), tmp_path / "logs" / f"{seed}.csv") for seed in range(3)]
    write_profiles(logs, out)
    logs[0].unlink()
    assert cli("profiles", "-o", out, "--remove", logs[0], "--remove", logs[1])[0] == 0
    assert count_events(out) == count_events(make_plays(2))
    with pytest.raises(MsafSkipError, match="is not counted"):
        write_profiles([], out, remove=logs[1])
    assert write_profiles([], out, remove=logs[2]).streams == 0
    assert write_profiles(logs[1], out).streams == 600


def test_remove_shared_partition_requires_other_logs(tmp_path, out, monkeypatch):
    monkeypatch.setattr("msaf_skip.logs.update_plan._MAX_SEPARATE_LOGS", 1)
    logs = [save_table(make_plays(seed), tmp_path / "logs" / f"{seed}.csv") for seed in range(3)]
    write_profiles(logs, out)
    save_table(make_plays(0)[:500], logs[0])
    with pytest.raises(MsafSkipError, match="together with 2 other logs"):
        write_profiles(logs[0], out, overwrite=True)
    assert write_profiles(logs, out, overwrite=True).streams == 1700
    assert write_profiles(logs, out, remove=logs[1]).streams == 1100


def test_plan_update_large_catalogue_merges_older_partitions(out, monkeypatch):
    monkeypatch.setattr("msaf_skip.logs.update_plan._MAX_SEPARATE_ROWS", 10)
    for seed in range(4):
        write_profiles(make_plays(seed), out)
    assert duckdb.sql(f"SELECT count(DISTINCT part) FROM '{out}'").fetchall() == [(3,)]
    write_profiles(make_plays(0), out, remove=make_plays(1))
    assert count_events(out) == count_events([make_plays(0), make_plays(2), make_plays(3)])


def test_plan_update_other_options_require_overwrite(out):
    assert write_profiles(make_plays(0), out).skips < 600
    with pytest.raises(MsafSkipError, match="already counted, with other options"):
        write_profiles(make_plays(0), out, ignore_columns="duration_ms")
    tally = write_profiles(make_plays(0), out, ignore_columns="duration_ms", overwrite=True)
    assert (tally.streams, tally.skips, tally.taken_out) == (600, 600, 1)


RELEASED = Path(__file__).parents[1] / "released" / "files"


def test_plan_update_format_1_log_can_be_corrected(tmp_path, out):
    shutil.copy(RELEASED / "catalogue.parquet", out)
    log = tmp_path / "plays.csv"
    log.write_text((RELEASED / "plays.csv").read_text().replace("b,300", "c,300"))
    with pytest.raises(MsafSkipError, match="has changed"):
        write_profiles(log, out)
    write_profiles(log, out, overwrite=True)
    assert open_catalogue(out).streams == {"007": 3, "c": 1}


def test_plan_update_format_1_ambiguous_name_replaces_nothing(tmp_path, out, monkeypatch):
    logs = [save_table(make_plays(seed), tmp_path / f"{seed}" / "part-0.csv") for seed in range(3)]
    with monkeypatch.context() as patch:  # Format 1 has only file names
        patch.setattr("msaf_skip.logs.inputs.hash_log_path", lambda file, _: [hash_file_name(file)])
        write_profiles(logs[:2], out, as_new=True)
    with pytest.raises(MsafSkipError, match="has the name of 2 counted logs"):
        write_profiles(logs[2], out, overwrite=True)
    assert write_profiles(logs[2], out, as_new=True).streams == 1800


@pytest.mark.parametrize("directory", [RELEASED, RELEASED / "0.2.0"], ids=["format 1", "format 2"])
def test_plan_update_released_catalogue_keeps_counts_and_knows_its_days(out, directory):
    shutil.copy(directory / "catalogue.parquet", out)
    original = list_counts(open_catalogue(out).profiles(by="day,region"))
    play = pd.DataFrame({"track_id": ["new"], "ms_played": 500, "region": "DE"})
    for day in (2, 9, 1):  # The second upgrades the header, which must not forget the others
        if day == 9:
            write_profiles(play.assign(date="2024-05-09"), out)
        else:
            with pytest.raises(MsafSkipError, match=f"has plays of 2024-05-0{day} in 'DE'"):
                write_profiles(play.assign(date=f"2024-05-0{day}"), out)
    updated = list_counts(open_catalogue(out).profiles(by="day,region"))
    assert updated.pop(("new", "2024-05-09", "DE")) and updated == original
