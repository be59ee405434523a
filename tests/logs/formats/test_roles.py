import pytest
from log_data import count_lines, save_text, summarize_profile

from msaf_skip import MsafSkipError, make_profiles


@pytest.mark.parametrize(
    ("column", "skip", "finish", "options"),
    [
        ("skipped", "true", "false", {}),
        ("Is Skipped", "1", "0", {}),
        ("completed", "false", "true", {}),
        ("completed", "0", "1", {"reason_column": "completed"}),
        ("not_skipped", "no", "yes", {}),
        ("play_incomplete", "t", "f", {"reason_column": "play_incomplete"}),
        ("end_reason", "fwdbtn", "trackdone", {}),
        ("duration_ms", "200000", "200000", {}),
        ("track_duration_ms", "200000", "200000", {}),
        ("trackDurationSeconds", "200", "200", {}),
        ("duration_ms", "200000 ms", "200 s", {}),
        ("length", "3:20", "3:20", {}),
        ("duration", "200", "200", {"duration_unit": "s"}),
    ],
)
def test_find_column_roles_known_names_identify_skips(tmp_path, column, skip, finish, options):
    rows = (f"a,5000,{skip}", f"a,199950,{finish}", f"a,200000,{finish}")
    assert summarize_profile(
        count_lines(tmp_path, f"track_id,ms_played,{column}", *rows, **options)["a"]
    ) == (3, {5: 1})


def test_find_column_roles_unknown_column_requires_all_skips(tmp_path):
    assert summarize_profile(
        count_lines(tmp_path, "track_id,ms_played,user_id,date", "a,5000,u,1")["a"]
    ) == (1, {5: 1})
    lines = ("track_id,ms_played,how", "a,5000,left")
    with pytest.raises(MsafSkipError, match=r"if how says, set reason_column=.* all_skips=True"):
        count_lines(tmp_path, *lines)
    assert summarize_profile(count_lines(tmp_path, *lines, all_skips=True)["a"]) == (1, {5: 1})


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("reason", ("fwdbtn", "logout", "trackdone")),
        ("how_it_went", ("fwdbtn", "logout", "trackdone")),
        ("end_type", ("next", "quit", "done")),
        ("status", ("next", "quit", "done")),
        ("user_skipped", ("true", "false", "false")),
    ],
)
def test_find_column_roles_reason_under_other_name_is_not_ignored(tmp_path, column, values):
    rows = (
        f"a,{ms},{value},200000" for ms, value in zip((1000, 2000, 200000), values, strict=True)
    )
    lines = (f"track_id,ms_played,{column},duration_ms", *rows)
    with pytest.raises(MsafSkipError, match=f"reason_column={column} .*ignore_columns={column}"):
        count_lines(tmp_path, *lines)
    assert (
        count_lines(tmp_path, *lines, reason_column=column, skip_values=values[0]).tally.skips == 1
    )
    assert count_lines(tmp_path, *lines, ignore_columns=column).tally.skips == 2


def test_find_column_roles_unrelated_columns_beside_duration_are_ignored(tmp_path):
    lines = ("track_id,ms_played,duration_ms,source,title", "a,1000,200000,radio,Complete")
    assert count_lines(tmp_path, *lines).tally.skips == 1


@pytest.mark.parametrize("delimiter", ",;\t")
def test_find_column_roles_unidentified_columns_are_named_in_one_message(tmp_path, delimiter):
    lines = [line.replace(",", delimiter) for line in ("song,heard,how,when,land", "a,5,b,c,d")]
    expected = (
        "track_column=.*position_column=.*date_column=.*region_column=.*by=device.*reason_column="
        ".*'song, heard, how, when, land'"
    )
    with pytest.raises(MsafSkipError, match=expected):
        count_lines(tmp_path, *lines, by="day,region,device")


def test_find_column_roles_isrc_ts_and_country_are_known(tmp_path):
    lines = ("Report", "ISRC,ms_played,ts,country", "SE1,0,2024-05-01T23:30:00-02:00,se")
    assert list(count_lines(tmp_path, *lines, by="day,region")) == [("SE1", "2024-05-02", "SE")]
    assert list(count_lines(tmp_path, "isrc,track_id,ms_played", "SE1,a,0")) == ["a"]


def test_find_group_column_alias_without_dates_is_not_a_date(tmp_path):
    with pytest.raises(MsafSkipError, match=r"the date \(set date_column="):
        count_lines(tmp_path, "track_id,ms_played,timestamp", "a,0,45000", by="day")


def test_find_group_column_shard_without_rows_is_accepted(tmp_path):
    save_text(tmp_path, "track_id,ms_played,ts\n", "empty.csv")
    save_text(tmp_path, "track_id,ms_played,ts\na,0,2024-05-01 10:00\n")
    assert list(make_profiles(tmp_path, by="day")) == [("a", "2024-05-01")]
