import pandas as pd
import pytest
from sessions_data import KEY_COLUMNS, simulate_log, split_halves, train_shared_model

from msaf_skip import sessions


@pytest.fixture
def model():
    return train_shared_model()


def test_predict_default_model_is_calibrated_and_beats_last_action(model):
    history, upcoming, labels = split_halves(simulate_log(1500, seed=1))
    predicted = sessions.predict(model, history, upcoming).assign(labels=labels)
    bins = predicted.groupby(pd.qcut(predicted["probability"], 4))
    assert (bins["probability"].mean() - bins["labels"].mean()).abs().max() < 0.05
    last_action = upcoming["session_id"].map(history.groupby("session_id")["skip_2"].last())
    assert (predicted["skip"] == labels).mean() > (last_action == labels).mean() + 0.15


@pytest.mark.parametrize(
    "columns",
    [[], ["skip_3", "date"], ["track_id_clean"], ["hist_user_behavior_reason_end", "premium"]],
)
def test_train_any_columns_and_lengths_gives_valid_probabilities(columns):
    lengths = [2, 3, 4, 45]
    model = sessions.train(simulate_log(8, lengths)[[*KEY_COLUMNS, "skip_2", *columns]], n_jobs=1)
    history, upcoming, _ = split_halves(simulate_log(5, [*lengths, 120], seed=1, track_count=1000))
    predicted = sessions.predict(model, history, upcoming)
    assert predicted["session_position"].tolist() == upcoming["session_position"].tolist()
    assert predicted["probability"].between(0.01, 0.99).all()
