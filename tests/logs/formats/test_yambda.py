import duckdb
import pytest
from log_data import get_skips_by_bin

from msaf_skip import MsafSkipError, make_profiles, write_profiles


@pytest.mark.parametrize("layout", ["{}", "list({})"])
def test_yambda_either_layout_spreads_percent_over_bins(tmp_path, layout):
    names = ("item_id", "played_ratio_pct", "track_length_seconds", "timestamp")
    select = ", ".join(f"{layout.format(name)} AS {name}" for name in names)
    rows = "(5, 1, 25, 0), (5, 99, 25, 5), (5, 100, 25, 5), (5, 140, 25, 86400)"
    path = tmp_path / "listens.parquet"
    duckdb.sql(f"COPY (SELECT {select} FROM (VALUES {rows}) t({', '.join(names)})) TO '{path}'")
    profile = make_profiles(path)["5"]
    assert get_skips_by_bin(profile) == {2: 0.2, 3: 0.4, 4: 0.4, 247: 0.2, 248: 0.4, 249: 0.4}
    assert (profile.duration, profile.listeners[0], profile.listeners[-1]) == (25, 4, 2.4)
    assert len(make_profiles(path, by="day")) == 2
    write_profiles(path, tmp_path / "all.parquet")
    duckdb.sql(f"COPY (FROM '{path}') TO '{tmp_path / 'copy.parquet'}' (COMPRESSION zstd)")
    with pytest.raises(MsafSkipError, match="has rows of a log that is already counted"):
        write_profiles(tmp_path / "copy.parquet", tmp_path / "all.parquet")
