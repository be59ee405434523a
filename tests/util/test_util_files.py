import os

import pytest

from msaf_skip import MsafSkipError
from msaf_skip.util.files import get_status, is_directory, is_file, list_files


def test_list_files_follows_links_once_and_skips_hidden_names(tmp_path):
    for name in ("music/a.wav", "music/.trash/b.wav", "elsewhere/c.wav"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "music/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "music/loop").symlink_to(tmp_path / "music")
    assert [file.name for file in list_files(tmp_path / "music")] == ["a.wav", "c.wav"]
    assert [file.name for file in list_files(tmp_path / "e*")] == ["c.wav"]


@pytest.mark.parametrize("function", [get_status, is_file, is_directory])
def test_get_status_unreadable_directory_raises_but_missing_path_does_not(
    function, tmp_path, monkeypatch
):
    def deny_access(path, **_):
        raise PermissionError(13, "Permission denied", path)

    assert not function(tmp_path / "missing" / "song.wav")
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", deny_access)  # Permission bits do not apply to root
        with pytest.raises(MsafSkipError, match=r"song\.wav: cannot be read: Permission denied"):
            function(tmp_path / "song.wav")
