import errno
from pathlib import Path

import pytest

from msaf_skip import MsafSkipError
from msaf_skip.datasets.layout import list_tracks


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).touch()


@pytest.mark.parametrize(
    "name",
    [
        "beats/a.1.txt",
        "beats/a.1.beats",
        "beats/a.1.beats.txt",
        "beats/a.1.BEAT.TXT",
        "beats/a.1_annotations.txt",
        "beats/a.1.csv",
        "downbeats/a.1.txt",
    ],
)
def test_list_tracks_beats_only_lists_the_track(tmp_path, name):
    create_files(tmp_path, name)
    (track,) = list_tracks(tmp_path)
    assert (track.id, track.beats, track.words) == ("a.1", tmp_path / name, None)


def test_track_words_finds_the_file(tmp_path):
    create_files(tmp_path, "audio/a.wav", "words/a.lab")
    assert list_tracks(tmp_path)[0].words == tmp_path / "words/a.lab"


def test_track_beats_two_files_raises(tmp_path):
    create_files(tmp_path, "beats/a.txt", "beats/a.beats")
    (track,) = list_tracks(tmp_path)
    with pytest.raises(MsafSkipError, match="has the same track id"):
        _ = track.beats


def test_track_beats_unreadable_directory_raises(tmp_path, monkeypatch):
    create_files(tmp_path, "beats/a.txt")
    (track,) = list_tracks(tmp_path)
    stat = Path.stat

    # Permission bits do not stop the root user, who runs the tests in CI.
    def raise_for_beat_files(path, **options):
        if path.parent.name == "beats":
            raise PermissionError(errno.EACCES, "Permission denied")
        return stat(path, **options)

    monkeypatch.setattr(Path, "stat", raise_for_beat_files)
    with pytest.raises(MsafSkipError, match=r"beats.*cannot be read: Permission denied"):
        _ = track.beats
