import json
import zipfile

import pytest
from sessions_data import read_sessions

from msaf_skip import MsafSkipError, sessions


def test_read_export_splits_sessions_at_gaps(tmp_path):
    def make_play(end, seconds, reason, track="spotify:track:a"):
        return {
            "ts": f"2023-03-01T{end}Z",
            "ms_played": int(seconds * 1000),
            "spotify_track_uri": track,
            "reason_start": "trackdone",
            "reason_end": reason,
            "shuffle": False,
            "ip_addr": "192.0.2.1",
        }

    rows = [
        make_play("10:03:00", 180, "trackdone"),
        make_play("10:03:20", 20, "fwdbtn", "spotify:track:z"),
        make_play("10:03:20", 0.4, "fwdbtn", "spotify:track:b"),
        make_play("10:33:20", 1800, "trackdone"),  # Long, but without a gap before it
        make_play("10:35:00", 60, "endplay", None),  # A podcast
        make_play("12:00:45", 45, "fwdbtn"),
        make_play("12:00:50", 5, "logout"),
    ]
    with zipfile.ZipFile(tmp_path / "my_data.zip", "w") as archive:
        archive.writestr("x/Streaming_History_Audio_2023.json", json.dumps(rows[::-1] + rows[:1]))
    (tmp_path / "endsong_0.json").write_text(json.dumps(rows))
    log = sessions.read_export(tmp_path / "my_data.zip")
    assert log["session_id"].tolist() == ["2023-03-01T10:00:00Z"] * 4 + ["2023-03-01T12:00:00Z"] * 2
    assert log["track_id_clean"].tolist() == list("azbaaa")
    assert log["skip_2"].tolist() == [False, True, True, False, False, False]
    assert log["skip_3"].tolist() == [False, True, True, False, True, False]
    assert "192.0.2.1" not in log.to_csv()
    assert read_sessions(tmp_path / "my_data.zip") == read_sessions(tmp_path / "endsong_0.json")
    assert read_sessions(tmp_path / "my_data.zip") == read_sessions(log)
    custom_log = sessions.read_export(tmp_path / "endsong_0.json", gap_minutes=120, skip_seconds=60)
    assert custom_log["session_length"].tolist() == [6] * 6 and custom_log["skip_2"].sum() == 3


@pytest.mark.parametrize(("name", "value"), [("gap_minutes", -1), ("skip_seconds", 0)])
def test_read_export_invalid_threshold_error_names_parameter(name, value):
    with pytest.raises(MsafSkipError, match=f"{name}={value} must be"):
        sessions.read_export("my_data.zip", **{name: value})


def test_train_account_export_error_names_extended_history(tmp_path):
    play = {"endTime": "2023-03-01 10:03", "artistName": "a", "trackName": "b", "msPlayed": 900}
    (tmp_path / "StreamingHistory0.json").write_text(json.dumps([play]))
    with pytest.raises(MsafSkipError, match="extended streaming history"):
        sessions.train(tmp_path)
