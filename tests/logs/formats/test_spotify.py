import json
import shutil
import zipfile

import duckdb
import pytest
from log_data import count_events, save_text, summarize_profile

from msaf_skip import MsafSkipError, make_profiles, open_catalogue, write_profiles
from msaf_skip.logs.inputs import read_spotify_history


def make_play(second, ms, end, start="clickrow", uri="spotify:track:abc"):
    return {
        "ts": f"2023-01-01T00:00:{second:02}Z",
        "username": "secret",
        "ip_addr": "203.0.113.9",
        "conn_country": "SE",
        "spotify_track_uri": uri,
        "ms_played": ms,
        "reason_start": start,
        "reason_end": end,
        "skipped": False,
    }


HISTORY = [
    make_play(0, 0, "fwdbtn"),
    make_play(1, 150, "clickrow"),
    make_play(1, 150, "clickrow"),
    make_play(2, 400, "trackdone"),
    make_play(3, 250, "logout"),
    make_play(4, 100, "fwdbtn", start="appload"),
    make_play(5, 100, "fwdbtn", uri=None),
]


@pytest.mark.parametrize("zipped", [False, True])
def test_extended_history_is_counted_without_personal_data(tmp_path, zipped):
    save_text(tmp_path, json.dumps(HISTORY[:2]), "export/Streaming_History_Audio_2023_0.json")
    save_text(tmp_path, json.dumps(HISTORY[2:]), "export/endsong_1.json")
    save_text(tmp_path, "[]", "export/endsong_2.json")
    save_text(tmp_path, '{"playlists": []}', "export/Playlist1.json")
    source = tmp_path / "export"
    if zipped:
        with zipfile.ZipFile(tmp_path / "my_data.zip", "w") as archive:
            for file in source.iterdir():
                archive.write(file, f"Spotify/{file.name}")
        source = tmp_path / "my_data.zip"
    key = ("abc", "2023-01-01", "SE")
    assert count_events(source, by="day,region") == {key: ([1, 1, 0, 0], [4, 3, 2, 1])}
    tally = write_profiles(source, tmp_path / "all.parquet", by="day,region")
    assert tally.dropped == dict.fromkeys(
        ("no track id", "a repeat of another row", "the play did not begin at 0"), 1
    )
    assert "the most in any profile is 2," in tally.notes[-1]
    stored = str(duckdb.sql(f"FROM '{tmp_path / 'all.parquet'}'").fetchall()).encode()
    stored += (tmp_path / "all.parquet").read_bytes()
    assert b"abc" in stored and b"secret" not in stored and b"203.0" not in stored


def test_extended_history_later_export_is_rejected(tmp_path):
    out = tmp_path / "all.parquet"
    write_profiles(save_text(tmp_path, json.dumps(HISTORY[:2]), "2023/endsong_0.json"), out)
    with pytest.raises(MsafSkipError, match="repeats plays"):
        write_profiles(save_text(tmp_path, json.dumps(HISTORY), "2024/endsong_0.json"), out)
    assert (
        write_profiles(
            save_text(tmp_path, json.dumps(HISTORY[3:]), "next/endsong_0.json"), out
        ).streams
        == 4
    )


def test_extended_history_offline_plays_with_one_ts_are_distinct(tmp_path):
    play = make_play(0, 400, "trackdone") | {"offline": True}
    plays = [play | {"offline_timestamp": 1704100000 + 200 * index} for index in range(3)]
    duplicate = play | {"offline_timestamp": 1704100000 * 1000}
    path = save_text(tmp_path, json.dumps([*plays, duplicate]), "endsong_0.json")
    tally = make_profiles(path).tally
    assert (tally.streams, tally.dropped) == (3, {"a repeat of another row": 1})
    assert len(read_spotify_history(path)) == 3


def test_extended_history_by_personal_column_is_rejected(tmp_path):
    path = save_text(tmp_path, json.dumps(HISTORY), "endsong_0.json")
    assert list(make_profiles(path, by="reason_start")) == [("abc", "clickrow")]
    for column in ("ip_addr", "username"):
        with pytest.raises(MsafSkipError, match="personal data"):
            make_profiles(path, by=column)


def test_extended_history_copied_catalogue_requires_as_new(tmp_path):
    first, copy = tmp_path / "all.parquet", tmp_path / "copy.parquet"
    write_profiles(save_text(tmp_path, json.dumps(HISTORY[:2]), "a/endsong_0.json"), first)
    write_profiles(first, copy)
    assert not any(log.history_hashes for log in open_catalogue(copy).header.sources.values())
    with pytest.raises(MsafSkipError, match="cannot be compared"):
        write_profiles(save_text(tmp_path, json.dumps(HISTORY), "b/endsong_0.json"), copy)


def make_account_play(minute, track, ms, artist="Band"):
    time = f"2024-05-01 10:{minute:02}"
    return {"endTime": time, "artistName": artist, "trackName": track, "msPlayed": ms}


ACCOUNT_HISTORY = [
    *(make_account_play(0, "Hit", 2000) for _ in range(2)),
    *(make_account_play(1, "Hit", ms) for ms in (60_000, 199_950, 200_000, 390_000)),
    make_account_play(2, "Rare", 3000),
    make_account_play(3, "Rare", 90_000),
    make_account_play(4, "Unknown Track", 1000, "Unknown Artist"),
]


@pytest.mark.parametrize("suffix", [".json", ".json.json"])
def test_account_history_infers_durations_and_skips(tmp_path, suffix):
    directory = tmp_path / "Spotify Account Data"
    save_text(directory, "{}", f"Identity{suffix}")
    save_text(directory, '[{"podcastName": "Talk"}]', f"StreamingHistory_podcast_0{suffix}")
    file = save_text(directory, json.dumps(ACCOUNT_HISTORY), f"StreamingHistory_music_0{suffix}")
    for source in (file, directory, shutil.make_archive(directory, "zip", directory)):
        profiles = make_profiles(source, by="day")
        hit, rare = (profiles[f"Band - {name}", "2024-05-01"] for name in ("Hit", "Rare"))
        assert (hit.duration, summarize_profile(hit)) == (200, (6, {2: 2, 60: 1}))
        assert (rare.has_known_duration, summarize_profile(rare)) == (False, (2, {3: 1}))
        assert (profiles.tally.unknown_reasons, profiles.tally.dropped) == (1, {"no track id": 1})


def test_account_history_overlapping_exports_count_once(tmp_path):
    earlier = save_text(tmp_path, json.dumps(ACCOUNT_HISTORY[:4]), "a/StreamingHistory0.json")
    later = save_text(tmp_path, json.dumps(ACCOUNT_HISTORY), "b/StreamingHistory0.json")
    assert make_profiles([earlier, later]).tally.streams == 8
    write_profiles(earlier, tmp_path / "all.parquet")
    with pytest.raises(MsafSkipError, match="repeats plays"):
        write_profiles(later, tmp_path / "all.parquet")


def test_account_history_beside_extended_history_is_skipped(tmp_path):
    account = save_text(tmp_path, json.dumps(ACCOUNT_HISTORY), "StreamingHistory0.json")
    save_text(tmp_path, json.dumps(HISTORY), "endsong_0.json")
    assert list(make_profiles(tmp_path)) == ["abc"]
    with pytest.raises(MsafSkipError, match="not Spotify's extended streaming history"):
        read_spotify_history(account)


def test_open_zip_invalid_member_is_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "export.zip", "w") as archive:
        archive.writestr("Spotify/endsong_0.json", '[{"ms_played": ')
    with pytest.raises(MsafSkipError, match=r"export\.zip/Spotify/endsong_0\.json: not a readable"):
        make_profiles(tmp_path / "export.zip")
