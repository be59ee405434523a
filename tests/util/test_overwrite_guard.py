import json
import os
import shutil
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import numpy as np
import pandas as pd
import pytest

from msaf_skip import MsafSkipError
from msaf_skip.util.files import write_atomically, write_text
from msaf_skip.util.overwrite_guard import RECORDS_DIRECTORY, OverwriteGuard

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions and links")

# What the previous release recorded for the first of `large_mixes`.
RELEASED_RECORD = json.dumps(
    {
        "ae0bec9e9d33c56354bd612c8a601084": [
            {
                "places": ["bd6663277bb1d6a1aabec425c76c5fe7", "0b50047c3d4a090a35cf95fc67d0b93f"],
                "content": "e437031bc4f79d16c4976e27822ee5d1",
                "stamp": "2b22c7d9c51419833235cecd31516356",
            }
        ]
    }
)


@pytest.fixture
def songs(tmp_path):
    for album in ("first album", "second album"):
        (tmp_path / album).mkdir()
        (tmp_path / album / "01.wav").write_text(album)
    return sorted(tmp_path.glob("*/01.wav"))


@pytest.fixture
def output(tmp_path, songs):
    """The first song's result."""
    OverwriteGuard(songs[:1]).write_text(tmp_path / "output/01.lab", "ours")
    return tmp_path / "output/01.lab"


def assert_not_replaced(guard, path, cause):
    before = path.read_bytes()
    with pytest.raises(MsafSkipError, match=cause):
        guard.check_writable(path)
    with pytest.raises(MsafSkipError, match=cause):
        guard.write_text(path, "new")
    guard.remove_own_output(path)
    assert path.read_bytes() == before
    assert not list(path.parent.glob("*.part"))


@pytest.mark.parametrize("change", ["nothing", "exported again", "moved", "added to"])
def test_write_text_same_input_replaces_own_output(songs, output, change):
    inputs = songs if change == "added to" else songs[:1]
    if change == "exported again":
        songs[0].write_text("a new mix")
    if change == "moved":
        inputs = [songs[0].rename(songs[1].with_name("renamed.wav"))]
    OverwriteGuard(inputs).check_writable(output)
    OverwriteGuard(inputs).write_text(output, "again")
    assert output.read_text() == "again"


@pytest.fixture
def large_mixes(songs):
    """Two sparse files of 70 MB that differ in one byte, outside any sampled block."""
    for song, byte in zip(songs, (b"a", b"b"), strict=True):
        with song.open("wb") as stream:
            stream.truncate(70_000_000)
            stream.seek(500_000)
            stream.write(byte)
    os.utime(songs[1], (1, 1))
    return songs


def test_write_text_large_mix_with_one_other_byte_raises(large_mixes, output):
    OverwriteGuard(large_mixes[:1]).write_text(output, "the first mix")
    assert_not_replaced(OverwriteGuard(large_mixes[1:]), output, "another input")
    shutil.copyfile(large_mixes[1], large_mixes[0])
    assert not OverwriteGuard(large_mixes[:1]).is_up_to_date(output)


def test_is_own_output_sampled_hash_of_earlier_release_is_understood(large_mixes, output):
    (record_path,) = (output.parent / RECORDS_DIRECTORY).glob("?" * 32)
    os.utime(large_mixes[0], (2, 2))
    record_path.write_text(RELEASED_RECORD)
    moved = large_mixes[0].rename(large_mixes[0].with_name("moved.wav"))
    assert OverwriteGuard([moved]).is_own_output(output)
    assert OverwriteGuard([moved]).is_up_to_date(output)
    assert not OverwriteGuard(large_mixes[1:]).is_own_output(output)


@pytest.mark.parametrize("wrap", [bytes, np.array, pd.DataFrame])
def test_write_text_other_data_in_memory_raises(songs, tmp_path, wrap):
    path = tmp_path / "result"
    OverwriteGuard([wrap([1, 2])]).write_text(path, "first")
    OverwriteGuard([wrap([1, 2])]).write_text(path, "again")
    for inputs in ([wrap([1, 3])], songs, []):
        assert_not_replaced(OverwriteGuard(inputs), path, "another input")


def test_write_text_output_without_recorded_inputs_raises(songs, tmp_path):
    OverwriteGuard([]).write_text(tmp_path / "result", "first")
    assert_not_replaced(OverwriteGuard(songs), tmp_path / "result", "another input")


@pytest.mark.parametrize("name", ["references/one.jams", "audio/two.wav"])
def test_write_text_file_of_input_dataset_raises_despite_overwrite(dataset, name):
    assert_not_replaced(OverwriteGuard([dataset], overwrite=True), dataset / name, "is an input")


def test_is_up_to_date_changed_input_returns_false(songs, output):
    assert OverwriteGuard(songs[:1]).is_up_to_date(output)
    os.utime(songs[0], (1, 1))
    assert OverwriteGuard(songs[:1]).is_up_to_date(output)
    assert not OverwriteGuard(songs[1:]).is_up_to_date(output)
    songs[0].write_text("a new mix")
    assert not OverwriteGuard(songs[:1]).is_up_to_date(output)
    output.write_text("corrected")
    assert OverwriteGuard(songs[:1]).is_up_to_date(output)


def test_is_own_output_directory_moved_with_outputs_returns_true(tmp_path):
    OverwriteGuard([tmp_path / "a/songs"]).write_text(tmp_path / "a/output/table.csv", "ours")
    (tmp_path / "a").rename(tmp_path / "b")
    assert OverwriteGuard([tmp_path / "b/songs"]).is_own_output(tmp_path / "b/output/table.csv")
    assert not OverwriteGuard([tmp_path / "b/others"]).is_own_output(
        tmp_path / "b/output/table.csv"
    )


@pytest.mark.parametrize("cause", ["no record", "was changed", "another input"])
def test_write_text_foreign_file_requires_overwrite(songs, output, cause):
    inputs = songs[1:] if cause == "another input" else songs[:1]
    if cause == "no record":
        shutil.rmtree(output.parent / RECORDS_DIRECTORY)
    if cause == "was changed":
        output.write_text("mine")
    assert_not_replaced(OverwriteGuard(inputs), output, cause)
    OverwriteGuard(inputs, overwrite=True).write_text(output, "new")
    OverwriteGuard(inputs).write_text(output, "newer")
    assert output.read_text() == "newer"


@pytest.mark.parametrize("content", ["", "[]", '{"a": [1]}', '{"a": [{}]}'])
def test_write_text_corrupt_record_raises(songs, output, content):
    for record in (output.parent / RECORDS_DIRECTORY).iterdir():
        record.write_text(content)
    assert_not_replaced(OverwriteGuard(songs[:1]), output, "no record")


@posix
def test_write_text_input_raises_despite_overwrite(songs, output, tmp_path):
    (tmp_path / "link.wav").symlink_to(songs[0])
    assert_not_replaced(
        OverwriteGuard([tmp_path / "link.wav"], overwrite=True), songs[0], "is an input"
    )
    assert_not_replaced(
        OverwriteGuard(songs[:1], overwrite=True, also_read=[None, output]), output, "is an input"
    )


def test_write_text_empty_or_identical_file_is_no_conflict(songs, tmp_path):
    (tmp_path / "empty").touch()
    OverwriteGuard(songs).write_text(tmp_path / "empty", "ours")
    assert (tmp_path / "empty").read_text() == "ours"
    (tmp_path / "foreign").write_text("same")
    OverwriteGuard(songs).write_text(tmp_path / "foreign", "same")
    assert_not_replaced(OverwriteGuard(songs), tmp_path / "foreign", "no record")


def test_remove_own_output_unedited_output_is_deleted(songs, output):
    OverwriteGuard(songs[:1]).remove_own_output(output)
    assert not output.exists()


def test_write_text_exit_after_record_keeps_ownership(songs, output, monkeypatch):
    replace = Path.replace
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Path, "replace", lambda a, b: sys.exit() if b == output else replace(a, b))
        OverwriteGuard(songs[:1]).write_text(output, "new")
    assert output.read_text() == "ours"
    assert OverwriteGuard(songs[:1]).is_own_output(output)


def test_stage_output_concurrent_inputs_one_raises(songs, tmp_path):
    both_ready = Barrier(2)

    def write_output(song):
        with OverwriteGuard([song]).stage_output(tmp_path / "01.lab") as temporary:
            temporary.write_text(song.read_text())
            both_ready.wait()

    with ThreadPoolExecutor(2) as pool:
        errors = [
            future.exception() for future in [pool.submit(write_output, song) for song in songs]
        ]
    assert errors.count(None) == 1
    assert (tmp_path / "01.lab").read_text() == songs[errors.index(None)].read_text()


def test_write_text_record_contains_no_names(output):
    records = b"".join(file.read_bytes() for file in (output.parent / RECORDS_DIRECTORY).iterdir())
    assert records and b"album" not in records and b".wav" not in records


@posix
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_write_text_existing_file_keeps_permissions(songs, output, mode):
    output.chmod(mode)
    OverwriteGuard(songs[:1]).write_text(output, "guarded")
    write_text(output, "plain")
    assert stat.S_IMODE(output.stat().st_mode) == mode


@posix
def test_write_atomically_private_is_owner_only(tmp_path):
    with write_atomically(tmp_path / "model", private=True) as temporary:
        temporary.write_text("secret")
        assert stat.S_IMODE(temporary.stat().st_mode) == 0o600
    assert stat.S_IMODE((tmp_path / "model").stat().st_mode) == 0o600


@posix
def test_write_text_fifo_raises(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(MsafSkipError, match="not a file"):
        OverwriteGuard([], overwrite=True).write_text(tmp_path / "pipe", "text")
