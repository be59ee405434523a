"""`write_profiles` and `make_profiles` count each play once, or reject the log that repeats it."""

import hashlib

import pandas as pd
import pytest
from log_data import (
    count_events,
    make_days,
    make_plays,
    save_table,
    save_text,
)

from msaf_skip import MsafSkipError, make_profiles, open_catalogue, write_profiles


@pytest.fixture
def out(tmp_path):
    return tmp_path / "all.parquet"


KEYS = [("ts",), ("ts", "user_id"), ("ts", "event_id"), ("event_id",), ("date", "event_id")]


def write_days(path, *days, **options):
    return save_table(make_days(*days, **options), path)


@pytest.mark.parametrize(
    ("name", "changed"),
    [
        ("day.csv", make_plays(0)[1:]),
        ("day.csv", make_plays(9)),
        ("day.parquet", pd.concat([make_plays(0), make_plays(5, 6000)])),
    ],
    ids=["corrected", "unrelated", "grown"],
)
def test_changed_log_at_counted_path_requires_overwrite(tmp_path, out, name, changed):
    write_profiles([save_table(make_plays(0), tmp_path / "day.csv"), make_plays(1)], out)
    before, log = out.read_bytes(), save_table(changed, tmp_path / name)
    with pytest.raises(MsafSkipError, match=r"has changed.*overwrite=True.* as_new=True"):
        write_profiles(log, out)
    assert out.read_bytes() == before
    assert write_profiles(log, out, overwrite=True).taken_out == 1
    assert count_events(out) == count_events([changed, make_plays(1)])


def test_as_new_path_then_identifies_only_newest_log(tmp_path, out):
    for day in (1, 2, 3):
        write_profiles(write_days(tmp_path / "today.csv", day), out, as_new=True)
    corrected = write_days(tmp_path / "today.csv", 3, size=500)
    assert write_profiles(corrected, out, overwrite=True).streams == 1700


def test_same_path_in_two_formats_is_rejected(tmp_path):
    for name in ("day.csv", "day.parquet"):
        save_table(make_plays(0), tmp_path / name)
    with pytest.raises(MsafSkipError, match="in another format"):
        make_profiles(tmp_path)


def test_undated_logs_at_other_paths_are_added(tmp_path, out):
    for index in (1, 2):
        log = save_text(tmp_path, make_plays(index).to_csv(index=False), f"plays.{index}")
        tally = write_profiles(log, out)
    assert tally.streams == 1200


@pytest.mark.parametrize("by", [(), "day"])
def test_later_run_for_counted_day_and_region_requires_as_new(tmp_path, out, by):
    monday = make_days(1)
    write_profiles(monday[monday.region == "SE"], out, by=by)
    assert write_profiles([monday[monday.region == "US"], make_days(2)], out).streams == 1200
    for late in (make_days(1, shard=1), make_days(1, shard=1, columns=["date"])):
        with pytest.raises(MsafSkipError, match=r"has plays of 2024-05-01.* as_new=True"):
            write_profiles(late, out)
    assert write_profiles(late, out, as_new=True).streams == 1800


@pytest.mark.parametrize("columns", [("date",), ("ts",)])
def test_overwrite_replaces_day_by_week_but_not_week_by_day(out, columns):
    write_profiles(make_days(1, columns=columns), out)
    assert write_profiles(make_days(1, 2, 3, columns=columns), out, overwrite=True).streams == 1800
    for days in ([2], [2, 3, 4]):
        with pytest.raises(MsafSkipError, match="remove="):
            write_profiles(make_days(*days, columns=columns), out, overwrite=True)


def test_overwrite_corrected_shard_keeps_other_shards_of_day(tmp_path, out):
    shards = [write_days(tmp_path / f"{shard}.csv", 1, shard=shard) for shard in range(3)]
    assert write_profiles(shards, out).streams == 1800
    assert write_profiles(write_days(shards[0], 1, size=500), out, overwrite=True).streams == 1700


@pytest.mark.parametrize("max_separate_logs", [32, 1])
@pytest.mark.parametrize("merged_shards", [[0], [0, 2], [0, 1, 2]])
def test_one_run_merged_file_beside_shards_is_rejected(
    monkeypatch, merged_shards, max_separate_logs
):
    monkeypatch.setattr("msaf_skip.logs.update_plan._MAX_SEPARATE_LOGS", max_separate_logs)
    shards = [make_days(1, shard=shard) for shard in range(3)]
    merged = pd.concat([make_days(2), *(shards[index] for index in merged_shards)])
    with pytest.raises(MsafSkipError, match="its counts for 2024-05-01 equal those of"):
        make_profiles([*shards, merged.sample(frac=1, random_state=0)])


def test_one_run_merged_file_beside_many_shards_is_rejected():
    shards = [make_days(1, shard=shard, size=30) for shard in range(14)]
    with pytest.raises(MsafSkipError, match="and 11 more"):
        make_profiles([pd.concat(shards), *shards])


def test_one_run_equal_counts_of_other_days_or_regions_are_added():
    groups = [("2024-05-01", "SE"), ("2024-05-02", "SE"), ("2024-05-01", "US")]
    logs = [make_plays(0).assign(date=date, region=region) for date, region in groups]
    assert make_profiles(logs).tally.streams == 1800


def test_one_run_dated_copy_of_timestamped_log_is_rejected():
    with pytest.raises(MsafSkipError, match="its counts for 2024-05-01 equal"):
        make_profiles([make_days(1, columns=["ts"]), make_days(1, columns=["date"])])


@pytest.mark.parametrize("columns", KEYS, ids="+".join)
def test_keyed_shards_are_added_and_overlap_is_rejected(tmp_path, out, columns):
    first, second = (make_days(1, columns=columns, size=5000, shard=shard) for shard in (0, 1))
    write_profiles(save_table(first, tmp_path / "first.parquet"), out)
    assert write_profiles(second, out).streams == 10_000
    overlapping = pd.concat([first[-50:], make_days(2, columns=columns, size=5000)])
    export = save_table(overlapping, tmp_path / "export.csv")
    with pytest.raises(MsafSkipError, match="has rows of a log that is already counted"):
        write_profiles(export, out)
    with pytest.raises(MsafSkipError, match=r"export\.csv: has rows of .*first\.parquet"):
        make_profiles([tmp_path / "first.parquet", export])


@pytest.mark.parametrize("resolution_ms", [1, 1000])
def test_timestamped_day_inside_large_log_is_rejected(out, resolution_ms):
    month = make_days(*range(1, 31), columns=["ts"], size=4000)
    month["ms_played"] -= month.ms_played % resolution_ms
    write_profiles(month, out)
    with pytest.raises(MsafSkipError, match="has rows of"):
        write_profiles(month[40_000:44_000], out)
    (record,) = open_catalogue(out).header.sources.values()
    assert len(record.signatures[0].sample.hashes) == 2048


def test_as_new_does_not_add_grown_timestamped_log(tmp_path, out):
    write_profiles(write_days(tmp_path / "plays.csv", 1, 2, columns=["ts"]), out)
    grown = write_days(tmp_path / "plays.csv", 1, 2, 3, columns=["ts"])
    with pytest.raises(MsafSkipError, match="has rows of"):
        write_profiles(grown, out, as_new=True)
    assert write_profiles(grown, out, overwrite=True).streams == 1800


def test_simultaneous_finishes_of_shards_are_not_overlap():
    shards = [make_days(1, columns=["ts"], shard=shard) for shard in (0, 1)]
    finishes = shards[0].query("ms_played == duration_ms")
    assert make_profiles([shards[0], pd.concat([shards[1], finishes])]).tally.streams > 1200


def test_renumbered_ids_do_not_hide_overlap(out):
    plays = make_days(1, columns=["ts", "event_id"])
    write_profiles(plays, out)
    with pytest.raises(MsafSkipError, match="has rows of"):
        write_profiles(plays.assign(event_id=range(len(plays))), out)


@pytest.mark.parametrize("column", ["ts", "id"])
def test_midnight_timestamps_and_row_numbers_follow_date_rule(out, column):
    first, second = (make_days(1, columns=["date"], shard=shard) for shard in (0, 1))
    values = {column: pd.Timestamp("2024-05-01") if column == "ts" else range(len(first))}
    write_profiles(first.assign(**values), out)
    with pytest.raises(MsafSkipError, match="has plays of 2024-05-01"):
        write_profiles(second.assign(**values), out)


@pytest.mark.parametrize("min_streams", [0, 5])
def test_copy_has_no_row_hashes(tmp_path, out, min_streams):
    write_profiles(make_days(1, columns=["ts"]), out, min_streams=min_streams)
    write_profiles(out, tmp_path / "copy.parquet")
    assert b'"hashes"' in out.read_bytes()
    assert b'"hashes"' not in (tmp_path / "copy.parquet").read_bytes()
    with pytest.raises(MsafSkipError, match=r"has plays of 2024-05-01|is a copy for sharing"):
        write_profiles(make_days(1, 2, columns=["ts"]), tmp_path / "copy.parquet")


def test_merging_catalogues_with_shared_rows_is_rejected(tmp_path, out):
    write_profiles(make_days(1, 2, columns=["ts"]), out)
    write_profiles(make_days(2, 3, columns=["ts"]), tmp_path / "other.parquet")
    with pytest.raises(MsafSkipError, match="has rows of"):
        write_profiles(tmp_path / "other.parquet", out)


def test_row_hash_is_same_in_every_release(out):
    row = {"track_id": ["a"], "ms_played": 5000, "ts": "2024-05-01 10:00:07", "user_id": 7}
    write_profiles(pd.DataFrame(row), out)
    (record,) = open_catalogue(out).header.sources.values()
    row_digest, user_digest = (
        int.from_bytes(hashlib.md5(text).digest()[8:], "little")
        for text in (b"1714557607|a|5000", b"7")
    )
    bucket = (5000 * 2654435761 + 1013904223) >> 20 & 4095
    expected = bucket << 50 | row_digest >> 30 << 16 | user_digest >> 48
    assert record.signatures[0].sample.hashes.tolist() == [expected]


def test_coarse_timestamps_that_coincide_are_added_with_as_new():
    shards = [make_days(1, columns=["ts"], shard=shard) for shard in (0, 1)]
    shards = [
        shard.assign(ts=shard.ts.dt.floor("h"), ms_played=shard.ms_played // 1000 * 1000)
        for shard in shards
    ]
    with pytest.raises(MsafSkipError, match="if they only coincide, set as_new=True"):
        make_profiles(shards)
    assert make_profiles(shards, as_new=True).tally.streams == 1200
