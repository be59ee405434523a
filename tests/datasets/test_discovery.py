"""Finding songs and their files."""

import errno
from pathlib import Path

from msaf_skip.datasets.discovery import find_sources, resolve_tracks
from msaf_skip.datasets.importing import is_link_or_copy, link_audio
from msaf_skip.datasets.layout import list_tracks


def test_resolve_tracks_dataset_audio_equals_list_tracks(shared_dataset):
    tracks = list_tracks(shared_dataset)
    assert resolve_tracks([shared_dataset / "audio"]) == (tracks, [])


def test_resolve_tracks_single_song_finds_sidecars(song_file):
    (track,), _ = resolve_tracks(song_file)
    assert track.reference is None
    assert (track.skip_profile.name, track.analysis.name) == (
        "song.skips.csv",
        "song.analysis.json",
    )
    assert resolve_tracks(track.skip_profile)[0][0].audio is None


def test_find_sources_unreadable_directory_is_a_failure(song_file, monkeypatch):
    (unreadable := song_file.parent / "unreadable").mkdir()
    iterdir = Path.iterdir

    def raise_error(directory):  # permissions would not stop an administrator
        if directory == unreadable:
            raise PermissionError(errno.EACCES, "Permission denied")
        return iterdir(directory)

    monkeypatch.setattr(Path, "iterdir", raise_error)
    sources, (failure,) = find_sources([song_file.parent])
    assert sources == [song_file]
    assert str(failure) == f"{unreadable}: cannot be read: Permission denied"


def test_link_audio_failed_links_copy_the_file(song_file, tmp_path, monkeypatch):
    def raise_error(*_):
        raise OSError(errno.EXDEV, "another drive")

    monkeypatch.setattr(Path, "symlink_to", raise_error)
    monkeypatch.setattr(Path, "hardlink_to", raise_error)
    link_audio(song_file, copy := tmp_path / "dataset/audio/song.wav")
    assert copy.read_bytes() == song_file.read_bytes()
    assert is_link_or_copy(song_file, copy)
    assert not is_link_or_copy(song_file.with_name("song.skips.csv"), copy)
