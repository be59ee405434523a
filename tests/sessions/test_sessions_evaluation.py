import numpy as np
import pytest
from sessions_data import KEY_COLUMNS, simulate_log

from msaf_skip import sessions


def test_evaluate_random_labels_gives_first_accuracy_near_half():
    # Each half of a session has its own track and one label, so any leak would raise the score.
    log = simulate_log(300, [6])
    rng = np.random.default_rng(0)
    log["skip_2"] = (rng.random(600) < 0.5).repeat(3)
    log["track_id_clean"] = log["session_id"] + (log["session_position"] > 3).astype(str)
    log = log[[*KEY_COLUMNS, "track_id_clean", "skip_2"]]
    table = sessions.evaluate(log, folds=2, paper=None, n_jobs=1).table
    assert table["first_accuracy"].between(0.4, 0.6).all()


def test_evaluate_returns_all_solutions_and_exact_baselines():
    log = simulate_log(150)
    result = sessions.evaluate(log, folds=2, paper=sessions.Paper(rounds=2), n_jobs=1)
    table = result.table
    assert {f"Solution {number}" for number in range(1, 13)} < set(table.index)
    scores = []
    for _, skips in log.groupby("session_id")["skip_2"]:
        history_length = len(skips) // 2
        predictions = np.array([[skips.iloc[history_length - 1]], [True]])
        scores.append(sessions.average_accuracy(skips[history_length:], predictions))
    rows = table.loc[["Last action", "All skip"]]
    assert rows["maa"].tolist() == pytest.approx(np.mean(scores, axis=0))
    assert rows["maa_se"].tolist() == pytest.approx(np.std(scores, axis=0, ddof=1) / 150**0.5)
    assert table.loc["Solution 2", "gain"] == 0
    assert table.loc[["Default", "Track skip rate"], "gain"].min() > 0.1
    assert "0.554 / 0.735" in str(result) and "nan" not in str(result)
    assert "use 7 of 63 features" in str(result)
