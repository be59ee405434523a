import sys

import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from sessions_data import KEY_COLUMNS, simulate_log, split_halves, train_shared_model

from msaf_skip import MsafSkipError, sessions


@pytest.fixture
def model():
    return train_shared_model()


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX permissions")
@pytest.mark.parametrize(
    ("old_mode", "expected_mode"), [(None, 0o600), (0o644, 0o600), (0o640, 0o640)]
)
def test_save_model_removes_only_world_readable_permissions(
    model, tmp_path, old_mode, expected_mode
):
    if old_mode:
        sessions.save_model(model, tmp_path / "model")
        (tmp_path / "model").chmod(old_mode)
    sessions.save_model(model, tmp_path / "model")
    assert (tmp_path / "model").stat().st_mode & 0o777 == expected_mode


def test_save_model_existing_model_is_replaced(model, tmp_path):
    path = tmp_path / "model"
    sessions.train(simulate_log(12)[[*KEY_COLUMNS, "skip_2"]], out=path, n_jobs=1)
    sessions.save_model(model, path)
    assert sessions.load_model(path).inputs == model.inputs


def test_save_model_existing_log_requires_overwrite(model, tmp_path):
    path = tmp_path / "log.csv"
    simulate_log(2).to_csv(path)
    path.chmod(0o644)
    original = path.read_bytes(), path.stat().st_mode
    with pytest.raises(MsafSkipError, match=r"log.csv: .*overwrite=True"):
        sessions.save_model(model, path)
    assert (path.read_bytes(), path.stat().st_mode) == original
    sessions.save_model(model, path, overwrite=True)
    assert sessions.load_model(path).inputs == model.inputs


def test_load_model_returns_same_predictions(model, tmp_path):
    path = tmp_path / "model"
    sessions.save_model(model, path)
    history, upcoming, _ = split_halves(simulate_log(20, seed=1))
    loaded = sessions.predict(sessions.load_model(path), history, upcoming)
    assert loaded.equals(sessions.predict(model, history, upcoming))


def test_load_model_invalid_file_error_names_cause(model, tmp_path):
    path = tmp_path / "model"
    sessions.save_model(model, path)
    original = path.read_bytes()
    with safe_open(path, "numpy") as stored:
        metadata = stored.metadata()
    save_file(load_file(path), tmp_path / "newer", metadata | {"format_version": "99"})
    save_file(load_file(path), tmp_path / "other")
    invalid_files = {
        "truncated": original[:-9],
        "corrupt": original[:-50] + bytes(50),
        "not a session model": b"session_id,skip_2\n",
        "format 99 needs a newer": (tmp_path / "newer").read_bytes(),
        "not a model from": (tmp_path / "other").read_bytes(),
    }
    for cause, data in invalid_files.items():
        path.write_bytes(data)
        with pytest.raises(MsafSkipError, match=cause):
            sessions.load_model(path)
