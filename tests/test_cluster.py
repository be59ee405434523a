import os
import shutil
from pathlib import Path

import pytest

from msaf_skip import MsafSkipError, cluster
from msaf_skip.logs import aggregate
from msaf_skip.skips.catalogue import open_catalogue
from msaf_skip.util.parallel import iterate_batch


def test_iterate_batch_runs_on_workers_in_working_directory(scheduler, tmp_path, monkeypatch):
    def read_file(name):
        if not Path(name).exists():
            raise MsafSkipError(f"{name}: absent")
        return os.getpid(), Path(name).read_text()

    monkeypatch.chdir(tmp_path)
    Path("a").write_text("first")
    with cluster.connect(scheduler):
        (process, text), failure = iterate_batch(read_file, ["a", "b"], title="")
    assert process != os.getpid() and text == "first" and str(failure) == "b: absent"


def test_profiles_worker_death_gives_same_result(cli, scheduler, tmp_path, monkeypatch):
    count_batch, marker = aggregate._count_batch, tmp_path / "died"

    def count_then_die(*arguments, **options):
        partition = count_batch(*arguments, **options)
        try:
            marker.touch(exist_ok=False)
        except FileExistsError:
            return partition
        os._exit(1)

    monkeypatch.chdir(tmp_path)
    for day in range(6):
        rows = "".join(f"{n % 3},{n * (day + 1)}\n" for n in range(500))
        Path(f"{day}.csv").write_text(f"track_id,ms_played\n{rows}")
    assert cli("profiles", "*.csv", "-o", "local")[0] == 0
    monkeypatch.setattr(aggregate, "_count_batch", count_then_die)
    monkeypatch.setattr(count_batch, "__qualname__", "count_batch")
    assert cli("profiles", "*.csv", "-o", "remote.parquet", "--scheduler", scheduler)[0] == 0
    assert marker.exists() and open_catalogue("remote.parquet").streams["0"] == 6 * 167
    assert cli("profiles", "remote.parquet", "-o", "remote")[0] == 0
    assert read_files(Path("remote")) == read_files(Path("local"))
    assert not list(tmp_path.glob(".msaf_skip*"))


@pytest.mark.parametrize(
    ("command", "directory"),
    [
        ("segment dataset -a skipprofile-nn -f json -o out --n-segments 3", "out"),
        ("weak-label dataset", "dataset/weak_labels"),
        ("table1 dataset -a baseline -a skipprofile-nn -o out", "out"),
    ],
)
def test_command_with_scheduler_writes_same_files(
    cli, scheduler, dataset, untrained_weights, monkeypatch, command, directory
):
    monkeypatch.chdir(dataset.parent)
    arguments = [*command.split(), "--weights", untrained_weights]
    assert cli(*arguments)[0] == 0
    expected = read_files(Path(directory))
    shutil.rmtree(directory)
    monkeypatch.delattr("msaf_skip.util.parallel._run_locally")
    assert cli(*arguments, "--scheduler", scheduler)[0] == 0
    assert expected and read_files(Path(directory)) == expected


def test_connect_empty_address_raises(cli, dataset):
    pytest.importorskip("distributed")
    status, _, errors = cli("weak-label", dataset, "--scheduler", "")
    assert status == 1 and "expected tcp://HOST:PORT" in errors


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("[!.]*.*")}
