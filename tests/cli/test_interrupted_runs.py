"""Commands that are killed, are interrupted, find the disk full, or run concurrently."""

import errno
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")

# Writes half of the second output file, and kills the process. Records and caches are in
# subdirectories, and are not counted.
KILL = """
import itertools, os, pathlib
calls = itertools.count(1)
def patch(write):
    def write_half(path, content, **options):
        if path.parent.name != "out" or next(calls) < 2:
            return write(path, content, **options)
        write(path, content[: len(content) // 2], **options)
        os.kill(os.getpid(), 9)
    return write_half
pathlib.Path.write_bytes = patch(pathlib.Path.write_bytes)
pathlib.Path.write_text = patch(pathlib.Path.write_text)
"""
FULL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (99, 99))"
EARLIER = {"segment": ["--spacing", "5"], "table1": ["-a", "ten"]}


def run_subprocess(command, *arguments, fault=""):
    program = f"{fault}\nfrom msaf_skip.cli import main; main()"
    argv = [sys.executable, "-B", "-c", program, command, "-j", "1", *arguments]
    return subprocess.run(argv, capture_output=True, text=True)


def read_outputs(directory):
    return {file.name: file.read_bytes() for file in directory.glob("[!.]*") if file.is_file()}


@pytest.fixture
def job(cli, command, shared_dataset, tmp_path):
    """A command, its output directory with an earlier run's files, and the expected files."""
    argv = [command, shared_dataset, "-a", "baseline", "-o"]
    assert cli(*argv, tmp_path / "clean")[0] == 0
    assert cli(*argv, tmp_path / "out", *EARLIER[command])[0] == 0
    return [*argv, tmp_path / "out"], tmp_path / "out", read_outputs(tmp_path / "clean")


@pytest.mark.parametrize("command", EARLIER)
def test_command_killed_during_write_leaves_whole_files(cli, job):
    argv, out, expected = job
    before = read_outputs(out)
    assert run_subprocess(*argv, fault=KILL).returncode == -signal.SIGKILL
    after = read_outputs(out)
    assert after not in (before, expected), "the kill should fall between the first and last file"
    assert after.keys() == expected.keys()
    assert all(content in (before[name], expected[name]) for name, content in after.items())
    assert [path.stat().st_size > 0 for path in out.glob(".*.part")] == [True]
    assert cli(*argv)[0] == 0
    assert read_outputs(out) == expected


@pytest.mark.parametrize("command", EARLIER)
def test_command_full_disk_keeps_earlier_files(job):
    argv, out, _ = job
    before = read_outputs(out)
    process = run_subprocess(*argv, fault=FULL_DISK)
    assert process.returncode == 1
    assert process.stderr and all(
        "cannot be written" in line for line in process.stderr.splitlines()
    )
    assert read_outputs(out) == before
    assert not list(out.rglob("*.part"))


@pytest.mark.parametrize("command", EARLIER)
def test_command_concurrent_runs_both_succeed(job, tmp_path):
    (*argv, _), _, expected = job
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda _: run_subprocess(*argv, tmp_path / "new"), range(2)))
    assert [(run.returncode, run.stderr) for run in runs] == [(0, "")] * 2
    assert read_outputs(tmp_path / "new") == expected


@pytest.mark.parametrize("format", ["wav", "flac", "mp3"])
def test_cut_full_disk_names_the_cause(shared_dataset, tmp_path, format):
    song, sections = shared_dataset / "audio/one.wav", shared_dataset / "references/one.jams"
    fault = FULL_DISK.replace("99", "9999")
    argv = [song, "-o", tmp_path, "--sections", sections, "-f", format]
    process = run_subprocess("cut", *argv, fault=fault)
    expected = f"{tmp_path}/one_01_verse.{format}: cannot be written: {os.strerror(errno.EFBIG)}"
    assert (process.returncode, process.stderr) == (1, f"error: {expected}\n")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("job_count", ["1", "2"])
def test_segment_ctrl_c_exits_quietly_with_130(song_file, job_count):
    for number in range(200):
        song_file.with_stem(str(number)).symlink_to(song_file)
    argv = [sys.executable, "-m", "msaf_skip", "segment", song_file.parent, "-f", "jsonl"]
    with subprocess.Popen(
        [*argv, "-j", job_count],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        process_group=0,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        for _ in range(12):  # By then, both workers have started
            process.stdout.readline()
        os.killpg(process.pid, signal.SIGINT)  # As a terminal does
        _, errors = process.communicate(timeout=60)
    assert (process.returncode, errors.decode()) == (130, "")
