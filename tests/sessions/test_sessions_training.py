import subprocess
import sys
from dataclasses import asdict
from inspect import signature
from pathlib import Path

import pytest
from sessions_data import make_track_features, simulate_log

from msaf_skip import MsafSkipError, sessions
from msaf_skip.sessions.log import TrainingOptions

LOG = simulate_log(12)


def test_train_notes_report_excluded_data():
    log = LOG[:16].drop(index=3).assign(premium=None)
    notes = " ".join(sessions.train(log, make_track_features(0), ignore=["Date"], n_jobs=1).notes)
    assert "Sessions: 2." in notes and "premium" not in notes and "date" not in notes
    assert "one play (excluded): 1" in notes and "missing rows (included): 1" in notes
    assert "cover 0.0%" in notes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"logs": []}, r"logs=\[\] names no file"),
        ({"logs": [LOG, LOG]}, "logs must be paths or one DataFrame"),
        ({"ignore": ["premum"]}, "ignore=premum is invalid.*did you mean 'premium'"),
        ({"ignore": ["skip_2"]}, "ignore=skip_2 is invalid"),
        ({"ignore": ["track_id"], "tracks": make_track_features()}, "which tracks= requires"),
    ],
)
def test_train_invalid_argument_error_names_parameter(arguments, message):
    with pytest.raises(MsafSkipError, match=message):
        sessions.train(**{"logs": LOG} | arguments)


def test_training_options_defaults_equal_those_of_train():
    defaults, parameters = asdict(TrainingOptions()), signature(sessions.train).parameters
    assert defaults == {name: parameters[name].default for name in defaults}


@pytest.mark.parametrize("function", [sessions.train, sessions.evaluate])
def test_out_from_other_dataframe_requires_overwrite(function, tmp_path):
    path, other_log = tmp_path / "output", simulate_log(12, seed=1)
    function(LOG, paper=None, out=path, n_jobs=1)
    function(LOG.copy(), paper=None, out=path, seed=1, n_jobs=1)
    original = path.read_bytes()
    with pytest.raises(MsafSkipError, match=r"another input.*overwrite=True"):
        function(other_log, paper=None, out=path, n_jobs=1)
    assert path.read_bytes() == original
    function(other_log, paper=None, out=path, overwrite=True, n_jobs=1)
    assert path.read_bytes() != original


@pytest.mark.parametrize("name", ["logs/log.csv", "tracks.csv"])
def test_train_out_is_input_raises_despite_overwrite(name, tmp_path):
    (tmp_path / "logs").mkdir()
    LOG.to_csv(tmp_path / "logs/log.csv")
    make_track_features().to_csv(tmp_path / "tracks.csv")
    original = (tmp_path / name).read_bytes()
    logs = tmp_path.glob("log*")  # An iterator, which the guard must not exhaust
    with pytest.raises(MsafSkipError, match="is an input"):
        sessions.train(logs, tmp_path / "tracks.csv", out=tmp_path / name, overwrite=True)
    assert (tmp_path / name).read_bytes() == original


def test_example_runs_without_torch_or_msaf():
    example = Path(__file__).parents[2] / "examples" / "predict_session_skips.py"
    code = (
        f"import runpy, sys; runpy.run_path({str(example)!r}, run_name='__main__'); "
        "assert not {'torch', 'msaf', 'librosa'} & set(sys.modules)"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    baseline_maa, model_maa = (float(line.split()[-1]) for line in process.stdout.splitlines()[-2:])
    assert model_maa > baseline_maa + 0.05
