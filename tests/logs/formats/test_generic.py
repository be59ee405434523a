import duckdb
import pandas as pd
import pytest
from log_data import count_events, count_lines, get_skips_by_bin, save_text, summarize_profile

from msaf_skip import MsafSkipError, make_profiles, write_profiles

CLEAN = """track_id,ms_played,reason_end,duration_ms
007,99.5,fwdbtn,500
007,100,backbtn,500
007,250,logout,500
007,500,trackdone,500
7,0,endplay,200
"""
COUNTS = {"007": ([1, 1, 0, 0, 0], [4, 3, 2, 1, 1]), "7": ([1, 0], [1, 0])}


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.upper().replace(",", ";").replace(".", ",").replace("\n", "\r\n"),
        "Plays in May\n\n" + CLEAN.replace("\n", "\n,,,\n\n"),
        CLEAN.replace(",", " \t ").replace("_", " "),
    ],
    ids=["clean", "excel", "blank rows", "padded"],
)
def test_make_profiles_any_dialect_gives_same_counts(tmp_path, text):
    assert count_events(save_text(tmp_path, text)) == COUNTS
    assert not make_profiles(save_text(tmp_path, text)).tally.dropped


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl.gz", "a.tsv.gz", None])
def test_make_profiles_any_file_type_gives_same_counts(tmp_path, name):
    frame = pd.read_csv(save_text(tmp_path, CLEAN), dtype={"track_id": str})
    if name:
        duckdb.from_df(frame).query("plays", f"COPY plays TO '{tmp_path / name}'")
    assert count_events(tmp_path / name if name else frame) == COUNTS


def test_make_profiles_without_reasons_compares_with_duration():
    plays = pd.DataFrame({"track_id": [7.0, 7.0, 7.0, None], "ms_played": [50, 280, 300, 1]})
    assert count_events(plays) == {"7": ([1, 0, 1, 1], [3, 2, 2, 1])}
    timed = plays.assign(duration_ms=300)
    assert count_events(timed) == {"7": ([1, 0, 1], [3, 2, 2])}
    assert count_events(timed, finish_within=0.05) == {"7": ([1, 0, 0], [3, 2, 2])}


def test_make_profiles_named_columns_in_seconds_are_converted(tmp_path):
    path = save_text(
        tmp_path, "song,at,how,length\na,4.1,next,4.3\na,0.3,Next,4.3\na,4.3,end,4.3\n"
    )
    named = {"track_column": "song", "position_column": "at", "duration_column": "length"}
    with pytest.raises(MsafSkipError, match=r"plays\.csv: the unit of column 'at' is unknown"):
        count_events(path, **named)
    named |= {"unit": "s", "reason_column": "how"}
    with pytest.raises(MsafSkipError, match="no end reason is a known skip"):
        count_events(path, **named)
    profile = make_profiles(path, **named, skip_values="next")["a"]
    assert (get_skips_by_bin(profile), len(profile.skips), profile.listeners[-1]) == (
        {3: 1, 41: 1},
        43,
        1,
    )


def test_make_profiles_resolution_spreads_counts_over_bins():
    plays = pd.DataFrame(
        {"track_id": "a", "seconds": [1] * 20 + [2], "skipped": [True] * 20 + [False]}
    )
    options = {"position_column": "seconds", "reason_column": "skipped", "resolution": 1}
    assert make_profiles(plays, **options)["a"].skips.tolist() == [0] * 10 + [2] * 10 + [0] * 10


def test_make_profiles_invalid_rows_are_tallied_by_reason(tmp_path):
    bad = ",5,fwdbtn,500\n7,,fwdbtn,200\n7,soon,fwdbtn,200\n"
    bad += "7,-1,fwdbtn,200\n7,9e7,fwdbtn,\n7,201,fwdbtn,200\n"
    profiles = make_profiles(save_text(tmp_path, CLEAN + bad + "007,5,sneeze,500\n"))
    assert profiles.tally.dropped == {
        "no track id": 1,
        "no readable position": 2,
        "a position below 0 or past 24 hours": 2,
        "a skip past the track's end": 1,
    }
    assert (profiles.tally.unknown_reasons, profiles.tally.streams) == (1, 6)
    assert profiles["7"].listeners.tolist() == [1, 0]


@pytest.mark.parametrize("total", ["Total,949.5,,2200", "Grand total:,949.5,,"])
def test_make_profiles_total_row_is_dropped(tmp_path, total):
    assert count_events(save_text(tmp_path, CLEAN + total)) == COUNTS
    assert make_profiles(save_text(tmp_path, CLEAN + total)).tally.dropped == {
        "a total, not a play": 1
    }


@pytest.mark.parametrize("plays", ["Total,50,fwdbtn,\n", "Total,50,fwdbtn,\nTotal,900,fwdbtn,\n"])
def test_make_profiles_track_named_total_is_counted(tmp_path, plays):
    assert make_profiles(save_text(tmp_path, CLEAN + plays))["Total"].skips.sum() == plays.count(
        "Total"
    )


def test_make_profiles_ambiguous_number_requires_decimal_mark(tmp_path):
    path = save_text(tmp_path, "track_id;ms_played\na;1.234\na;5\n")
    with pytest.raises(MsafSkipError, match=r"1 rows have a number such as 1\.234"):
        count_events(path)
    assert get_skips_by_bin(make_profiles(path, decimal_mark=",")["a"]) == {0: 1, 12: 1}


@pytest.mark.parametrize(
    "date",
    [
        "2018-05-13",
        "2018/5/13 23:59",
        "2018-05-14T01:00:00+02:00",
        "20180513",
        "1526200000",
        "1526200000000",
        "43233",
        "13.05.2018",
        "5/13/18 9:00 PM",
        "13-05-2018",
        "13-May-18",
        '"May 13, 2018"',
        "13 May 2018",
    ],
)
def test_make_profiles_any_date_spelling_gives_same_day(tmp_path, date):
    path = save_text(tmp_path, f"track_id,ms_played,date\na,0,{date}\na,0,never\n")
    assert count_events(path, by="day") == {("a", "2018-05-13"): ([1], [1])}


def test_make_profiles_pandas_dtypes_are_read(tmp_path):
    plays = pd.DataFrame({"track_id": ["a"], "ms_played": pd.array([5], "Int64"), "tags": [["x"]]})
    for date in (pd.Categorical(["2024-01-01"]), pd.to_datetime(["2024-01-02 00:30+02:00"])):
        assert list(count_events(plays.assign(date=date), by="day")) == [("a", "2024-01-01")]
    assert [write_profiles(plays, tmp_path / "a.parquet").streams for _ in range(2)] == [1, 1]
    with pytest.raises(MsafSkipError, match="paths, globs or pandas DataFrames"):
        count_events(plays.to_numpy())


def test_make_profiles_ambiguous_date_requires_date_format(tmp_path):
    path = save_text(tmp_path, "track_id,ms_played,date\na,0,01/02/2024\n")
    assert count_events(path) == {"a": ([1], [1])}
    with pytest.raises(MsafSkipError, match=r"ambiguous date '01/02/2024'.*date_format="):
        count_events(path, by="day")
    assert list(count_events(path, by="day", date_format="%d/%m/%Y")) == [("a", "2024-02-01")]


def test_make_profiles_hive_directories_give_date(tmp_path):
    for day in ("01", "02"):
        save_text(
            tmp_path,
            "track_id,ms_played,region\na,0,na\na,0,\n",
            f"logs/date=2024-01-{day}/part.csv",
        )
    save_text(tmp_path, "", "logs/_SUCCESS.txt")
    assert list(count_events(tmp_path / "logs", by=["region", "day"])) == [
        ("a", f"2024-01-{day}", region) for day in ("01", "02") for region in ("NA", "UNKNOWN")
    ]


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("track_id,ms_played\n", {}, "there are no rows"),
        ("track_id,ms_played\na,soon\n", {}, "no readable position"),
        ("me@example.com,203.0.113.9,50\n", {}, "the track id [^@]* among the columns ''$"),
        ("track_id,ms_played,duration_ms\na,5,3 min\n", {}, "no readable duration"),
        (CLEAN, {"by": "region"}, r"the region \(set region_column=\)"),
        (CLEAN, {"reason_column": "why"}, "reason_column='why'"),
    ],
)
def test_make_profiles_uncountable_log_raises_one_line(tmp_path, text, options, cause):
    with pytest.raises(MsafSkipError, match=rf"^\S+plays\.csv: .*{cause}"):
        count_events(save_text(tmp_path, text), **options)


def test_make_profiles_plays_column_weights_rows(tmp_path):
    rows = ("a,5000,fwdbtn,40", "a,6000,fwdbtn,0", "a,7000,fwdbtn,few", "a,9000,trackdone,60")
    profiles = count_lines(
        tmp_path, "track_id,ms_played,reason_end,plays", *rows, "Total,27000,,101"
    )
    assert list(profiles) == ["a"] and summarize_profile(profiles["a"]) == (100, {5: 40})
    assert profiles.tally.dropped["no readable number of plays"] == 1
    lines = ("track_id,ms_played,reason_end,streams", rows[0])
    with pytest.raises(MsafSkipError, match="plays_column=streams or ignore_columns=streams"):
        count_lines(tmp_path, *lines)
    assert summarize_profile(count_lines(tmp_path, *lines, plays_column="streams")["a"]) == (
        40,
        {5: 40},
    )
    assert summarize_profile(count_lines(tmp_path, *lines, ignore_columns="streams")["a"]) == (
        1,
        {5: 1},
    )


@pytest.mark.parametrize(
    ("column", "resumed", "fresh"),
    [("start_ms", "150000", "0"), ("start_ms", "150000", "1e12"), ("reason_start", "appload", "")],
)
def test_make_profiles_resumed_play_is_dropped(tmp_path, column, resumed, fresh):
    rows = (f"a,2000,fwdbtn,{resumed}", f"a,5000,fwdbtn,{fresh}")
    profiles = count_lines(tmp_path, f"track_id,ms_played,reason_end,{column}", *rows)
    assert summarize_profile(profiles["a"]) == (1, {5: 1})
    assert profiles.tally.dropped == {"the play did not begin at 0": 1}


def test_make_profiles_clock_times_need_no_unit(tmp_path):
    profile = count_lines(
        tmp_path, "track_id,at", "a,1:23", "a,0:05.5", "a,1:00:01", position_column="at"
    )["a"]
    assert summarize_profile(profile) == (3, {5.5: 1, 83: 1, 3601: 1})
    plays = pd.DataFrame({"track_id": ["a"], "at": pd.to_timedelta([83], unit="s")})
    assert summarize_profile(make_profiles(plays, position_column="at")["a"]) == (1, {83: 1})


def test_make_profiles_id_in_either_unicode_form_is_one_track(tmp_path):
    profiles = count_lines(tmp_path, "track_id,ms_played", "\u00e9,0", "e\u0301,0")
    assert list(profiles) == ["\u00e9"] and profiles.tally.streams == 2


def test_make_profiles_point_in_milliseconds_requires_decimal_mark(tmp_path):
    lines = ("track_id,ms_played", "a,1.500", "a,45.250", "a,900")
    with pytest.raises(MsafSkipError, match=r"such as 1\.500.* decimal_mark="):
        count_lines(tmp_path, *lines)
    assert summarize_profile(count_lines(tmp_path, *lines, decimal_mark=",")["a"]) == (
        3,
        {0.9: 1, 1.5: 1, 45.2: 1},
    )
