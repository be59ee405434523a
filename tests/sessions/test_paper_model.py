from itertools import product

import pytest
import xgboost
from sessions_data import make_track_features, simulate_log, split_halves

from msaf_skip import MsafSkipError, sessions
from msaf_skip.sessions import paper_model


def test_train_paper_generalizes_to_unseen_tracks_from_features(tmp_path):
    tracks = make_track_features(4000)
    log = simulate_log(150, [22], track_count=2000)
    model = sessions.train(log, tracks, paper=sessions.Paper(solution=1, rounds=3), n_jobs=1)
    assert len(model.boosters) == 10 and model.boosters[0].num_features() == 63
    assert "use all 63 features" in model.notes[-1]
    sessions.save_model(model, tmp_path / "model")
    history, upcoming, labels = split_halves(simulate_log(40, [26], seed=1, track_count=4000))
    predicted = sessions.predict(tmp_path / "model", history, upcoming, tracks)
    assert predicted.equals(sessions.predict(model, history, upcoming, tracks))
    assert (predicted["skip"] == labels).mean() > 0.68
    with pytest.raises(MsafSkipError, match="tracks="):
        sessions.predict(model, history, upcoming)
    with pytest.raises(MsafSkipError, match="no column tempo"):
        sessions.predict(model, history, upcoming, tracks.drop(columns="tempo"))


def test_train_grid_search_selects_best_auc_on_five_percent_sample(monkeypatch):
    assert len(list(product(*paper_model.PARAMETER_GRID.values()))) == 54
    grid = {"eta": (0.0, 0.3, 1e-12), "max_depth": (1,)}
    monkeypatch.setattr(paper_model, "PARAMETER_GRID", grid)
    row_counts, train_booster = [], xgboost.train

    def record_row_count(parameters, matrix, **options):
        row_counts.append(matrix.num_row())
        return train_booster(parameters, matrix, **options)

    monkeypatch.setattr(xgboost, "train", record_row_count)
    method = sessions.Paper(grid_search=True, rounds=2)
    model = sessions.train(simulate_log(2000, [4]), make_track_features(), paper=method, n_jobs=1)
    assert row_counts == [80] * 6 + [2000] * 2  # Two positions for each of three candidates
    assert "chose eta 0.3, max_depth 1" in model.notes[-1]


def test_train_grid_search_small_log_raises():
    with pytest.raises(MsafSkipError, match="too small for grid_search=True"):
        sessions.train(simulate_log(10), paper=sessions.Paper(grid_search=True))


@pytest.mark.parametrize(
    ("name", "value"), [("solution", 13), ("exponential_base", 0.5), ("rounds", 0)]
)
def test_paper_invalid_setting_error_names_parameter(name, value):
    with pytest.raises(MsafSkipError, match=f"{name}={value} must be"):
        sessions.Paper(**{name: value})
