import shutil

import pytest
from log_data import count_events, save_text

from msaf_skip import MsafSkipError, make_profiles, write_profiles

APPLE = (
    "{artist},Song Name,Event Type,End Reason Type,Start Position In Milliseconds,"
    "End Position In Milliseconds,Media Duration In Milliseconds,Event End Timestamp\n"
)
SKIP, END, PAUSE = "TRACK_SKIPPED_FORWARDS", "NATURAL_END_OF_TRACK", "PLAYBACK_MANUALLY_PAUSED"


def format_row(reason, start, end, length=200, artist="Band", event="PLAY_END"):
    return f"{artist},Song,{event},{reason},{start * 1000},{end * 1000},{length * 1000}"


def save_activity(directory, *rows, artist="Artist Name"):
    """Write the rows a minute apart, the latest first."""
    timed = [f"{row},2024-05-01T10:{minute:02}:00Z\n" for minute, row in enumerate(rows)]
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / "Apple Music Play Activity.csv"
    path.write_text(APPLE.format(artist=artist) + "".join(reversed(timed)))
    return path


@pytest.mark.parametrize(
    ("header", "name"), [("Song Name,Artist Name", "Band - Song"), ("Content Name,Genre", "Song")]
)
def test_play_activity_counts_only_ends_of_listens(tmp_path, header, name):
    rows = [
        "PLAY_START,0,",
        "PLAY_END,120,PLAYBACK_MANUALLY_PAUSED",
        "PLAY_END,150,SCRUB_BEGIN",
        "PLAY_END,210,TRACK_SKIPPED_FORWARDS",
        "PLAY_END,30,MANUALLY_SELECTED_PLAYBACK_OF_A_DIFF_ITEM",
        "PLAY_END,,TRACK_SKIPPED_BACKWARDS",
        "PLAY_END,,NATURAL_END_OF_TRACK",
    ]
    path = save_text(
        tmp_path,
        f"{header},Event Type,End Position In Milliseconds,End Reason Type,"
        "Media Duration In Milliseconds\n" + "".join(f"Song,Band,{row},400\n" for row in rows),
    )
    assert count_events(path) == {name: ([1, 0, 1, 0], [3, 2, 2, 1])}
    assert make_profiles(path).tally.dropped == {
        "no readable position": 1,
        "not the end of a listen": 3,
    }


def test_play_activity_blank_event_type_uses_end_reason(tmp_path):
    rows = (
        format_row(SKIP, 0, 5, event=""),
        format_row(END, 0, 200, event=""),
        format_row("", 0, 0, event=""),
    )
    tally = make_profiles(save_activity(tmp_path, *rows, format_row(SKIP, 0, 9))).tally
    assert (tally.streams, tally.skips) == (3, 2)


def test_play_activity_resumed_listen_counts_once(tmp_path):
    resumed = (format_row(PAUSE, 0, 20), format_row(PAUSE, 20, 25), format_row(SKIP, 26, 30))
    scrubbed = (format_row("SCRUB_BEGIN", 0, 10), format_row(SKIP, 60, 70))
    never_resumed, begun_late = (
        format_row(PAUSE, 0, 50),
        (format_row(PAUSE, 150, 160), format_row(END, 160, 200)),
    )
    profiles = make_profiles(
        save_activity(tmp_path, *resumed, *scrubbed, never_resumed, *begun_late)
    )
    profile = profiles["Band - Song"]
    assert profile.skips.nonzero()[0].tolist() == [300, 700]
    assert profile.listeners[[0, 400, 600, 1000]].tolist() == [3, 2, 1, 0]
    assert profiles.tally.dropped["the play did not begin at 0"] == 1


def test_play_activity_same_title_gets_distinct_ids(tmp_path):
    mixes = (
        format_row(END, 0, 180, 180),
        format_row(END, 0, 181, 181),
        format_row(SKIP, 0, 250, 330),
    )
    profiles = make_profiles(save_activity(tmp_path, *mixes))
    assert {name: profile.listeners[0] for name, profile in profiles.items()} == {
        "Band - Song [180 s]": 2,
        "Band - Song [330 s]": 1,
    }
    rows = [
        format_row(SKIP, 0, 5, length, name) for name, length in [("A", 200), ("", 200), ("B", 201)]
    ]
    profiles = make_profiles(save_activity(tmp_path, *rows, artist="Container Artist Name"))
    assert {name: profile.listeners[0] for name, profile in profiles.items()} == {
        "A - Song": 2,
        "B - Song": 1,
    }


def test_find_logs_apple_export_finds_only_history(tmp_path):
    inner = tmp_path / "Apple_Media_Services"
    music = save_activity(inner / "Apple Music Activity", format_row(SKIP, 0, 5)).parent
    (music / "Music - Favorite Stations.csv").write_text("Station\nJazz\n")
    (inner / "Store Transaction History.csv").write_text("Item,Price\nApp,1\n")
    outer = tmp_path / "Apple Media Services information"
    shutil.make_archive(outer / inner.name, "zip", inner)
    (outer / "Apple ID.csv").write_text("Name\nsecret\n")
    download = shutil.make_archive(tmp_path / "download", "zip", outer)
    for source in (music, inner, outer, download):
        assert list(make_profiles(source)) == ["Band - Song"]


def test_find_logs_own_log_beside_apple_export_is_found(tmp_path):
    save_activity(tmp_path, format_row(SKIP, 0, 5))
    (tmp_path / "Apple Music Likes and Dislikes.csv").write_text("Item,Preference\nSong,LOVE\n")
    (tmp_path / "own.csv").write_text("track_id,ms_played\na,5000\n")
    assert set(make_profiles(tmp_path)) == {"Band - Song", "a"}


def test_play_activity_later_export_replaces_earlier(tmp_path):
    rows, out = (
        (format_row(SKIP, 0, 5), format_row(END, 0, 200), format_row(SKIP, 0, 9)),
        tmp_path / "all.parquet",
    )
    earlier, later = (
        save_activity(tmp_path / "2023", *rows[:2]),
        save_activity(tmp_path / "2024", *rows),
    )
    assert make_profiles([earlier, later]).tally.streams == 3
    write_profiles(earlier, out)
    with pytest.raises(MsafSkipError, match="repeats plays"):
        write_profiles(later, out)
    assert write_profiles(later, out, overwrite=True).streams == 3
