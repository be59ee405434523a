import shutil
import subprocess
import sys

import numpy as np
import pytest
from log_data import make_days, make_plays, save_table

import msaf_skip
from msaf_skip import MsafSkipError, make_profiles, write_profiles
from msaf_skip.datasets.layout import list_tracks
from msaf_skip.skips.profile import (
    read_profile,
)


def test_profiles_writes_file_for_each_track(cli, tmp_path):
    plays = make_days(1, 2)
    log = save_table(plays, tmp_path / "logs" / "plays.csv")
    stream_counts = plays.track_id.value_counts()
    for _ in range(2):  # The second run must not take the first one's output for logs
        out = log.parent / "out"
        status, text, _ = cli(
            "profiles", log.parent, "-o", out, "--min-streams", stream_counts.min() + 1
        )
        assert status == 0 and "Left out 1 profiles" in text
    assert {path.stem for path in out.glob("[!.]*")} == set(stream_counts.index[:4])
    path = out / f"{stream_counts.index[0]}.csv"
    assert path.read_text().startswith("time,skips,listeners\n0.0,")
    assert np.array_equal(read_profile(path).skips, make_profiles(plays)[path.stem].skips)
    assert cli("profiles", log, "-o", tmp_path / "by", "--by", "region", "--by", "day")[0] == 0
    day = plays.query("track_id == 'a' and date == '2024-05-02' and region == 'SE'")
    assert read_profile(tmp_path / "by/2024-05-02/SE/a.csv").listeners[0] == len(day)


def test_profiles_error_names_flags(cli, tmp_path):
    (tmp_path / "a.csv").write_text("track_id,ms_played,how\na,5,left\n")
    status, _, errors = cli("profiles", tmp_path / "a.csv", "-o", tmp_path / "out")
    assert status == 1 and "--reason-column or --duration-column; if all are, set --all-" in errors
    assert cli("profiles", tmp_path / "a.csv", "-o", tmp_path / "out", "--all-skips")[0] == 0


@pytest.mark.parametrize(
    ("failure_code", "expected_error"),
    [
        ("import os, pathlib; pathlib.Path.replace = lambda *_: os.kill(os.getpid(), 9)", ""),
        ("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999))", "written"),
    ],
    ids=["killed", "disk full"],
)
def test_profiles_interrupted_run_loses_nothing(
    tmp_path, monkeypatch, failure_code, expected_error
):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    logs = [save_table(make_plays(seed), tmp_path / f"{seed}.csv") for seed in range(2)]
    out = tmp_path / "all.parquet"
    write_profiles(logs[0], out)
    before = out.read_bytes()
    program = f"from msaf_skip.cli import main; {failure_code}; main()"
    command = [sys.executable, "-B", "-c", program, "profiles", logs[1], "-o", out]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (
        process.returncode
        and expected_error in process.stderr
        and len(process.stderr.splitlines()) < 2
    )
    assert out.read_bytes() == before
    assert write_profiles(tmp_path, out).streams == 1200


def test_profiles_one_invalid_log_writes_nothing(cli, tmp_path):
    save_table(make_plays(0), tmp_path / "good.csv")
    (tmp_path / "cut.parquet").write_bytes(b"PAR1 and no more")
    status, _, errors = cli("profiles", tmp_path, "-o", tmp_path / "out")
    assert status == 1 and "cut.parquet: not a readable table" in errors
    assert not (tmp_path / "out").exists()


def test_catalogue_gives_same_results_as_directory(cli, dataset, tmp_path):
    directory, log = dataset / "skip_profiles", tmp_path / "plays.parquet"
    shutil.rmtree(directory)
    assert cli("simulate", dataset, "--events", log, "--max-streams", 20_000, "--days", 2)[0] == 0
    catalogue = tmp_path / "all.parquet"
    write_profiles(log, catalogue, by="day")
    write_profiles(log, directory)

    def run_pipeline(name, source, *option):
        out = tmp_path / name
        train = ["-a", "skipprofile-nn", "-o", out, "--steps", 2, *option]
        assert cli("train", dataset, *train)[0] == 0
        assert cli("weak-label", dataset, "--weights", out, *option)[0] == 0
        assert (
            cli("segment", source, "--weights", out, "-o", out, "-f", "csv", "--n-segments", 3)[0]
            == 0
        )
        files = [*out.glob("[!.]*"), *(dataset / "weak_labels").glob("[!.]*")]
        return {path.name: path.read_bytes() for path in files}

    from_files = run_pipeline("files", tmp_path / "dataset" / "skip_profiles" / "*.csv")
    expected = read_profile(directory / "two.csv").skips
    shutil.rmtree(directory)
    assert run_pipeline("catalogue", catalogue, "--profiles", catalogue) == from_files
    assert len(from_files) == 5

    options = {"algorithm": "skipprofile-nn", "weights": tmp_path / "files"}
    curve = msaf_skip.segment(dataset / "audio/two.wav", skip_profile=catalogue, **options).curve
    with pytest.raises(MsafSkipError, match="a catalogue of many tracks"):
        msaf_skip.segment(skip_profile=catalogue, **options)
    catalogue.rename(dataset / "skip_profiles.parquet")
    assert np.array_equal(read_profile(list_tracks(dataset)[1].skip_profile).skips, expected)
    result = msaf_skip.segment(dataset / "audio/two.wav", **options)
    assert np.array_equal(result.curve.values, curve.values)
