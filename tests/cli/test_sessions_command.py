from dataclasses import asdict
from inspect import signature

import numpy as np
import pandas as pd
import pytest
from sessions_data import make_track_features, simulate_log, split_halves

from msaf_skip import sessions
from msaf_skip.cli import main
from msaf_skip.cli.sessions import evaluate_methods, train_model
from msaf_skip.sessions.log import TrainingOptions

LOG = simulate_log(12)


def run_command(*arguments):
    with pytest.raises(SystemExit) as exit_info:
        main(["sessions", *map(str, arguments)])
    return exit_info.value.code


@pytest.mark.parametrize("command", [train_model, evaluate_methods])
def test_command_defaults_equal_api_defaults(command):
    defaults, parameters = (
        asdict(TrainingOptions()) | asdict(sessions.Paper()),
        signature(command).parameters,
    )
    for name in ("gap_minutes", "skip_seconds", "exponential_base", "seed", "n_jobs"):
        assert parameters[name].default == defaults[name]


def test_train_command_forwards_options_to_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    LOG.to_csv("log.csv")
    make_track_features().to_csv("tracks.csv")
    options = ["--tracks", "tracks.csv", "--ignore", "premium", "--solution", 3, "--gap-minutes", 0]
    assert run_command("train", "log.csv", "-o", "model", "-j", 1, *options) == 0
    model = sessions.load_model("model")
    assert model.method.solution == 3 and model.inputs.gap_minutes == 0
    assert "energy" in model.inputs.track_columns and "premium" not in model.inputs.columns


def test_commands_write_submission_in_input_order_and_protect_files(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("msaf_skip.sessions.log._VECTORS_PER_CHUNK", 1)
    history, upcoming, _ = split_halves(simulate_log(400, seed=1).replace({"s1_5": "=1+1"}))
    upcoming = upcoming.sample(frac=1, random_state=0)
    LOG.to_csv("log.csv")
    history.to_csv("log_prehistory_1.csv.gz")
    upcoming[:100].to_csv("log_input_1.csv")
    upcoming[100:].to_csv("log_input_2.csv")
    assert run_command("train", "log.csv", "-o", "model", "-j", 1) == 0
    files = ["--history", "log_prehistory_*", "--upcoming", "log_input_*"]
    assert run_command("predict", "model", *files, "-o", "out.txt", "--probabilities", "p.csv") == 0

    rows = sessions.predict("model", history, upcoming)
    by_session = rows.sort_values("session_position").groupby("session_id")["skip"]
    lines = [by_session.get_group(name) for name in upcoming["session_id"].unique()]
    expected = "".join("".join(map(str, line)) + "\n" for line in lines)
    assert (tmp_path / "out.txt").read_text() == expected and {"0", "1"} < set(expected)
    saved = pd.read_csv("p.csv")
    assert np.allclose(saved["probability"], rows["probability"], atol=1e-5)
    assert saved["session_id"].tolist() == rows["session_id"].replace("=1+1", "'=1+1").tolist()

    assert (
        run_command("evaluate", "log.csv", "--folds", 2, "--method", "default", "-o", "t.csv") == 0
    )
    assert "Last action" in capsys.readouterr().out and len(pd.read_csv("t.csv")) == 5
    assert run_command("train", "log.csv", "-o", "log.csv") == 1
    assert "is an input" in capsys.readouterr().err and len(pd.read_csv("log.csv")) == len(LOG)
    history.drop(columns="premium").to_csv("no_premium.csv")
    assert (
        run_command("predict", "model", "--history", "no_premium.csv", "-o", "no_premium.txt") == 1
    )
    assert "train with --ignore premium" in capsys.readouterr().err
    assert run_command("train", "log.csv", "-o", "log_input_1.csv") == 1
    assert "--overwrite" in capsys.readouterr().err and len(pd.read_csv("log_input_1.csv")) == 100
