import gzip
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from log_data import (
    list_counts,
    make_plays,
    save_table,
    save_text,
)

from msaf_skip import MsafSkipError, make_profiles, open_catalogue, write_profiles
from msaf_skip.logs.inputs import is_log
from msaf_skip.skips.profile import (
    read_profile,
)


def make_random_plays(seed, size=2000):
    rng = np.random.default_rng(seed)
    columns = {
        "track_id": rng.choice(["007", "7", "a b", "é"], size),
        "ms_played": rng.integers(0, 3000, size),
        "reason_end": rng.choice(["fwdbtn", "endplay", "trackdone", "logout"], size),
        "date": rng.choice([f"2024-{seed + 1:02}-01", f"2024-{seed + 1:02}-02"], size),
        "region": rng.choice(["SE", "NA"], size),
    }
    return pd.DataFrame(columns)


def read_counts(path, by=()):
    return list_counts(open_catalogue(path).profiles(by=by))


@pytest.mark.parametrize("seed", range(3))
def test_write_profiles_any_split_gives_same_counts(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("msaf_skip.logs.aggregate._MAX_FILES_PER_QUERY", 2)
    plays, rng, by = make_random_plays(seed), np.random.default_rng(seed), ("date", "region")
    write_profiles(plays, tmp_path / "whole.parquet", by=by)
    files = [
        save_table(shard, tmp_path / "logs" / f"{index}.{rng.choice(['csv', 'parquet', 'jsonl'])}")
        for index, shard in plays.groupby(rng.integers(5, size=len(plays)))
    ]
    write_profiles(tmp_path / "logs", tmp_path / "at_once.parquet", by=by)
    for subset in (files[3:], files[:1], files):
        write_profiles(subset, tmp_path / "added.parquet", by=by, as_new=True)
    whole = read_counts(tmp_path / "whole.parquet", by)
    assert read_counts(tmp_path / "at_once.parquet", by) == whole
    assert read_counts(tmp_path / "added.parquet", by) == whole
    for key, group in plays.groupby(["track_id", *by]):
        skipped = group.ms_played[group.reason_end.isin(["fwdbtn", "endplay"])]
        skips, listeners = whole[key]
        assert skips == np.bincount(skipped // 100, minlength=len(skips)).tolist()
        assert listeners[0] == len(group)


def test_write_profiles_same_content_under_any_name_counts_once(tmp_path):
    log, out = save_table(make_random_plays(0), tmp_path / "day.csv"), tmp_path / "all.parquet"
    rotated = tmp_path / "day.1.csv.gz"
    rotated.write_bytes(gzip.compress(log.read_bytes()))
    assert write_profiles([log, shutil.copy(log, tmp_path / "day (1).csv")], out).streams == 2000
    tally = write_profiles(tmp_path, out)
    assert tally.streams == 2000 and rotated in tally.repeated
    with pytest.raises(MsafSkipError, match="already counted, with other options"):
        write_profiles(log, out, unit="s")
    with log.open("a") as stream:
        stream.write("7,1,fwdbtn,2024-01-02,SE\n")
    with pytest.raises(MsafSkipError, match="has changed"):
        write_profiles(log, out)
    assert write_profiles(save_table(make_random_plays(1), log), out, as_new=True).streams == 4000


def test_write_profiles_track_reaches_minimum_over_several_runs(tmp_path):
    out = tmp_path / "all.parquet"
    assert write_profiles(make_random_plays(0), out, min_streams=700).profiles == 0
    assert read_counts(out) == {}
    assert write_profiles(make_random_plays(1), out).streams == 4000
    assert len(read_counts(out)) == 4


def test_write_profiles_catalogues_are_merged(tmp_path):
    first, second, both = (tmp_path / f"{name}.parquet" for name in ("first", "second", "both"))
    write_profiles(make_random_plays(0), first, by="day")
    write_profiles(make_random_plays(1), second)
    write_profiles([first, second], both)
    write_profiles([make_random_plays(0), make_random_plays(1)], tmp_path / "direct.parquet")
    assert read_counts(both) == read_counts(tmp_path / "direct.parquet")
    with pytest.raises(MsafSkipError, match="some of its logs are already counted"):
        write_profiles(both, second)
    with pytest.raises(MsafSkipError, match="is counted by track and date"):
        write_profiles(make_random_plays(2), first, by="region")


def test_write_profiles_concurrent_runs_all_count(tmp_path):
    out = tmp_path / "all.parquet"
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda seed: write_profiles(make_random_plays(seed), out), range(3)))
    assert sum(open_catalogue(out).streams.values()) == 6000


GROUPED_PLAYS = pd.DataFrame(
    {
        "track_id": "a",
        "ms_played": [0, 100, 200, 300],
        "duration_ms": 300,
        "Device Type": ["phone", " phone ", "TV", None],
        'plays "x"': [1, 2, 1, 1],
        "country": "se",
    }
)


@pytest.mark.parametrize("name", ["plays.csv", "plays.parquet"])
def test_write_profiles_any_column_is_stored_as_group(tmp_path, name):
    out, by = tmp_path / "all.parquet", ["Device Type", 'plays "x"', "region"]
    write_profiles(save_table(GROUPED_PLAYS, tmp_path / name), out, by=by)
    assert open_catalogue(out).by == ["region", "device_type", 'plays_"x"']
    write_profiles(GROUPED_PLAYS[2:3], out)
    assert read_counts(out, "device type") == {
        ("a", "TV"): ([0, 0, 2], [2, 2, 2]),
        ("a", "UNKNOWN"): ([0, 0, 0], [1, 1, 1]),
        ("a", "phone"): ([1, 1, 0], [2, 1, 0]),
    }
    assert read_counts(out) == {("a",): ([1, 1, 2], [5, 4, 3])}
    write_profiles(out, tmp_path / "csv", by="device_type")
    assert read_profile(tmp_path / "csv/phone/a.csv").skips.tolist() == [1, 1, 0]


def test_profiles_in_memory_are_read_like_a_catalogue(tmp_path):
    by = ["device_type", "region"]
    profiles = make_profiles(GROUPED_PLAYS, by=by)
    write_profiles(GROUPED_PLAYS, tmp_path / "all.parquet", by=by)
    assert profiles.streams == {"a": 4} and ("a", "SE", "TV") in profiles
    for groups in ((), "region", "device_type", by):
        assert list_counts(profiles.profiles(by=groups)) == read_counts(
            tmp_path / "all.parquet", groups
        )


def test_profiles_display_as_table_with_escaped_text():
    profiles = make_profiles(pd.DataFrame({"track_id": ["<b>", None], "ms_played": 100}))
    assert profiles.to_frame().to_numpy().tolist() == [["<b>", 1, 1, 0.2]]
    html = profiles._repr_html_()
    assert "<td>&lt;b&gt;</td>" in html and "<li>Dropped 1 rows: no track id</li>" in html


def test_is_log_true_only_for_logs_and_exports(tmp_path):
    log = save_table(make_plays(0), tmp_path / "plays.parquet")
    with zipfile.ZipFile(tmp_path / "export.zip", "w") as archive:
        archive.writestr("endsong_0.json", "[]")
    for out in ("all.parquet", "csv"):
        write_profiles(log, tmp_path / out)
    save_text(tmp_path, b"RIFF\xff\xfe", "song.wav")
    names = ["plays.parquet", "export.zip", "all.parquet", "csv/a.csv", "csv", "song.wav", "none"]
    assert [name for name in names if is_log(tmp_path / name)] == names[:2]
