import pytest
from log_data import count_events, get_skips_by_bin, save_text

from msaf_skip import MsafSkipError, make_profiles, open_catalogue, write_profiles


def save_curve(path, *points):
    path.parent.mkdir(exist_ok=True)
    rows = "".join(f"{position},{retention}\n" for position, retention in points)
    path.write_text(f"Video position (%),Absolute audience retention (%)\n{rows}")
    return path


@pytest.mark.parametrize("row", ["{},{}\n", "{}%;{}%\n"])
def test_retention_curve_falls_are_skips(tmp_path, row):
    retention = [110, 90, 95, *[80] * 97]
    header = row.replace("%", "").format("Video position (%)", "Absolute audience retention (%)")
    path = save_text(
        tmp_path,
        header + "".join(row.format(*point) for point in enumerate(retention)),
        "My.Song.csv",
    )
    with pytest.raises(MsafSkipError, match="needs video_duration="):
        count_events(path)
    profile = make_profiles(path, video_duration=20, views=200)["My.Song"]
    assert get_skips_by_bin(profile) == {0: 20, 1: 20, 4: 15, 5: 15}
    assert profile.listeners[[0, 2, 4, -1]].tolist() == [200, 180, 190, 160]
    assert profile.duration == 20


def test_retention_curve_rise_raises_listeners(tmp_path):
    path = save_curve(tmp_path / "v.csv", (0, 100), (25, 40), (50, 60), (75, 70), (99, 30))
    tally = write_profiles(path, tmp_path / "all.parquet", video_duration=200, views=1000)
    profile = open_catalogue(tmp_path / "all.parquet").profile("v")
    assert tally.streams == 1000
    assert profile.listeners[[0, 500, 1000, 1500]] == pytest.approx([1000, 400, 600, 700])


def test_retention_curve_same_file_name_requires_video_id(tmp_path):
    first = save_curve(tmp_path / "one" / "All.csv", (0, 100), (50, 80), (99, 70))
    second = save_curve(tmp_path / "two" / "All.csv", (0, 100), (50, 30), (99, 10))
    out, options = tmp_path / "all.parquet", {"video_duration": 200, "views": 1000}
    write_profiles(first, out, **options)
    with pytest.raises(MsafSkipError, match="video_id="):
        write_profiles(second, out, **options)
    write_profiles(second, out, video_id="two", **options)
    assert open_catalogue(out).streams == {"All": 1000, "two": 1000}
