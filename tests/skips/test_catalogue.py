import duckdb
import pandas as pd
import pytest

from msaf_skip import MsafSkipError, make_profiles, open_catalogue, write_profiles
from msaf_skip.skips.profile import CatalogueEntry, read_profile, resolve_profile_source

BY = ("date", "region")
STREAMS = {
    ("hit", "2024-05-02", "IS"): 1,
    ("hit", "2024-05-01", "US"): 6,
    ("hit", "2024-05-01", "SE"): 5,
    ("rare", "2024-05-02", "IS"): 1,
    ("spread", "2024-05-02", "IS"): 3,
    ("spread", "2024-05-01", "US"): 3,
}
PLAYS = pd.DataFrame(
    [(*group, 100 * play) for group, streams in STREAMS.items() for play in range(streams)],
    columns=["track_id", *BY, "ms_played"],
)


@pytest.fixture
def catalogue_path(tmp_path):
    path = tmp_path / "all.parquet"
    assert write_profiles([PLAYS[:3], PLAYS[3:]], path, by=BY, min_streams=5).holds_hidden
    return path


def count_streams(profiles):
    return {key: profile.listeners[0] for key, profile in dict(profiles).items()}


@pytest.mark.parametrize("is_copy", [False, True])
def test_profiles_no_difference_reveals_suppressed_group(catalogue_path, tmp_path, is_copy):
    write_profiles(catalogue_path, tmp_path / "share.parquet", by=BY)
    catalogue = open_catalogue(tmp_path / "share.parquet" if is_copy else catalogue_path)
    assert catalogue.streams == {"hit": 11, "spread": 6}
    assert count_streams(catalogue.profiles()) == {("hit",): 11, ("spread",): 6}
    assert count_streams(catalogue.profiles(by=["date"])) == {("hit", "2024-05-01"): 11}
    assert count_streams(catalogue.profiles(by=["region"])) == {("hit", "SE"): 5, ("hit", "US"): 6}
    assert count_streams(make_profiles(catalogue.path, min_streams=0)) == {"hit": 11, "spread": 6}


def test_write_catalogue_copy_has_no_suppressed_row(catalogue_path, tmp_path):
    copy = tmp_path / "share.parquet"
    assert not write_profiles(catalogue_path, copy, by=BY).holds_hidden
    query = f"SELECT track_id, region, part, sum(plays) FROM '{copy}' GROUP BY ALL ORDER BY ALL"
    rows = [(track, region, plays) for track, region, _, plays in duckdb.sql(query).fetchall()]
    assert rows == [("hit", "SE", 5), ("hit", "US", 6), ("spread", None, 6)]
    header = open_catalogue(copy).header
    assert header.min_streams == 5 and b"2024-05-02" not in copy.read_bytes()
    write_profiles(catalogue_path, tmp_path / "stricter.parquet", min_streams=7)
    query = f"SELECT DISTINCT track_id FROM '{tmp_path / 'stricter.parquet'}'"
    assert duckdb.sql(query).fetchall() == [("hit",)]


def test_write_profiles_csv_export_keeps_minimum(catalogue_path, tmp_path):
    tally = write_profiles(catalogue_path, tmp_path / "csv", by=BY)
    names = {path.relative_to(tmp_path / "csv").parts for path in tmp_path.rglob("*.csv")}
    assert names == {("2024-05-01", region, "hit.csv") for region in ("SE", "US")}
    assert (tally.profiles, tally.too_few_streams) == (2, 4)


def test_write_profiles_copy_is_replaced_but_never_added_to(catalogue_path, tmp_path):
    copy, later = tmp_path / "share.parquet", PLAYS.iloc[[12] * 4]
    write_profiles(catalogue_path, copy)
    with pytest.raises(MsafSkipError, match="is a copy for sharing"):
        write_profiles(later, copy)
    write_profiles(later, catalogue_path, as_new=True)
    write_profiles(catalogue_path, copy)
    assert open_catalogue(copy).streams == {"hit": 11, "rare": 5, "spread": 6}


def test_resolve_profile_source_path_in_catalogue_is_entry(catalogue_path):
    assert resolve_profile_source(catalogue_path / "hit.csv") == CatalogueEntry(
        catalogue_path, "hit"
    )
    assert read_profile(f"{catalogue_path}/hit.csv").listeners[0] == 11
    assert (
        CatalogueEntry(catalogue_path, "hit").exists()
        and not CatalogueEntry(catalogue_path, "rare").exists()
    )
    with pytest.raises(MsafSkipError, match="no profile of track 'rare'"):
        read_profile(catalogue_path / "rare.csv")


def test_profiles_other_column_is_suppressed_like_a_region(tmp_path):
    plays = PLAYS.drop(columns="date").rename(columns={"region": "device"})
    write_profiles(plays, tmp_path / "all.parquet", by="device", min_streams=5)
    write_profiles(tmp_path / "all.parquet", tmp_path / "copy.parquet", by="device")
    for name in ("all.parquet", "copy.parquet"):
        profiles = open_catalogue(tmp_path / name).profiles(by="device")
        assert count_streams(profiles) == {("hit", "SE"): 5, ("hit", "US"): 6}
    stored = duckdb.sql(f"SELECT DISTINCT by_device FROM '{tmp_path / 'copy.parquet'}'")
    assert set(stored.fetchall()) == {("SE",), ("US",), (None,)}


def test_profiles_by_uncounted_column_is_rejected(catalogue_path):
    with pytest.raises(MsafSkipError, match="not counted by device, only by track and date and"):
        next(open_catalogue(catalogue_path).profiles(by="device"))
