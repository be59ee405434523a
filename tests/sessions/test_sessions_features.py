import numpy as np
from safetensors.numpy import load_file
from sessions_data import KEY_COLUMNS, make_track_features, simulate_log

from msaf_skip import sessions
from msaf_skip.sessions.batches import Observation, stack_features
from msaf_skip.sessions.default_model import compute_default_features
from msaf_skip.sessions.features import (
    MIN_SESSION_COUNT,
    compute_repeat_features,
    compute_skip_statistics,
    count_track_skips,
    hash_transitions,
)
from msaf_skip.sessions.log import open_session_log
from msaf_skip.sessions.track_features import compute_paper_features, read_track_table


def compute_training_features(log):
    """Return every feature of the one session with 7 plays, as computed in training."""
    track_table = read_track_table(make_track_features())
    with open_session_log(log) as batches:
        (batch,) = (batch for batch in batches if batch.session_length == 7)
        features = compute_default_features(
            batch.observation, compute_skip_statistics(batches), track_table, batch.session_indices
        )
    return stack_features(
        features | compute_paper_features(batch.observation, track_table),
        batch.observation.target_shape,
    )


def test_features_depend_on_no_target_column_except_track_id():
    lengths = [7] + [8] * 59
    log, other_log = simulate_log(60, lengths), simulate_log(60, lengths, seed=1)
    other_log["skip_2"] = ~log["skip_2"]
    outcome_columns = [name for name in log if name not in [*KEY_COLUMNS, "track_id_clean"]]

    def affects_features(rows, columns):
        copy = log.copy()
        copy.loc[rows, columns] = other_log.loc[rows, columns]
        return not np.allclose(compute_training_features(copy), original, atol=1e-5, equal_nan=True)

    original = compute_training_features(log)
    assert not affects_features([3, 4, 5, 6], outcome_columns)
    assert affects_features([3, 4, 5, 6], ["track_id_clean"])
    assert affects_features([2], ["skip_2"])
    assert affects_features(log.index[7:], ["skip_2"])  # Through the track statistics


def test_compute_repeat_features_returns_expected_values():
    skips = np.array([[1, 0, 0, 1]], np.float32)
    track_keys = np.array([[5, 6, 5, 0, 6, 5, 7, 0]], np.uint64)
    features = compute_repeat_features(Observation({"skip_2": skips}, track_keys, 8))
    expected = {
        "previous_play_distance+0": [3, 3, 0, 0],
        "next_play_distance-1": [0, 0, 0, 0],
        "previous_play_count": [1, 2, 0, 0],
        "previous_skip_rate": [0, 0.5, np.nan, np.nan],
        "previous_level+0": [0, 0, np.nan, np.nan],
        "rank_delta+0": [-1, 3, 1, np.nan],
    }
    for name, values in expected.items():
        np.testing.assert_array_equal(features[name][0], values, err_msg=name)


def test_count_track_skips_over_limit_keeps_most_frequent_tracks(monkeypatch):
    monkeypatch.setattr("msaf_skip.sessions.features.MAX_KEY_COUNT", 2)
    log = simulate_log(2, [4]).assign(
        track_id_clean=list("aabcabbd"), skip_2=[1, 1, 0, 1, 0, 0, 0, 1]
    )
    with open_session_log(log) as batches:
        (batch,) = batches
    counts = count_track_skips([batch], min_session_count=1)
    assert sorted(counts.sums.sum(axis=1)[:-1, :2].tolist()) == [[3, 0], [3, 2]]


def test_train_rare_tracks_and_transitions_are_not_stored(tmp_path):
    plays = [["a", "b", "a", "c"]] * (MIN_SESSION_COUNT - 1)
    plays += [["a", "b", "b", "a"], ["loop"] * 4 * MIN_SESSION_COUNT]
    log = simulate_log(len(plays), list(map(len, plays))).assign(
        track_id_clean=np.concatenate(plays)
    )
    sessions.train(log, out=tmp_path / "model", n_jobs=1)
    stored = load_file(tmp_path / "model")
    a, b = read_track_table(make_track_features(2).assign(track_id=["a", "b"])).keys.to_numpy()
    assert sorted(stored["tracks.keys"]) == sorted([a, b])
    assert sorted(stored["steps.keys"]) == sorted(hash_transitions(np.r_[a, b], np.r_[b, a]))
