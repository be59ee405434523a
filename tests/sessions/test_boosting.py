import runpy
import sys

import pytest
from sessions_data import simulate_log, split_halves, train_shared_model

from msaf_skip import MsafSkipError, sessions
from msaf_skip.sessions import boosting


@pytest.fixture
def model():
    return train_shared_model()


def assert_similar_predictions(model, other_model):
    history, upcoming, _ = split_halves(simulate_log(200, seed=1))
    expected, actual = (
        sessions.predict(candidate, history, upcoming)["probability"]
        for candidate in (model, other_model)
    )
    assert expected.std() > 0.2 and (expected - actual).abs().mean() < 0.04


def test_import_without_openmp_raises_one_line_error(tmp_path, monkeypatch):
    (tmp_path / "xgboost.py").write_text(
        "class XGBoostError(ValueError): pass\n"
        "raise XGBoostError('\\nXGBoost Library (libxgboost.dylib) could not be loaded.\\n')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "xgboost")
    with pytest.raises(MsafSkipError, match=r"^XGBoost cannot be loaded.*brew install libomp$"):
        runpy.run_path(boosting.__file__)


def test_train_external_memory_matches_in_memory(model, monkeypatch):
    monkeypatch.setattr(boosting, "_BLOCK_ROW_COUNT", 1000)
    monkeypatch.setattr(boosting, "_MAX_BLOCKS_IN_MEMORY", 2)
    assert_similar_predictions(model, sessions.train(simulate_log(400), n_jobs=1))


def test_train_on_cluster_matches_local_training(model, scheduler, monkeypatch):
    monkeypatch.delattr("xgboost.train")  # Local training would call it
    assert_similar_predictions(
        model, sessions.train(simulate_log(400), scheduler=scheduler, n_jobs=1)
    )
    # The third position has one example, so one worker gets no rows.
    small_model = sessions.train(
        simulate_log(2, [4, 6]), paper=sessions.Paper(rounds=2), scheduler=scheduler
    )
    assert [booster.num_boosted_rounds() for booster in small_model.boosters] == [2, 2, 2]
