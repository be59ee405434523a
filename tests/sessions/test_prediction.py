import numpy as np
import pandas as pd
import pytest
from sessions_data import (
    KEY_COLUMNS,
    make_track_features,
    simulate_log,
    split_halves,
    train_shared_model,
)

from msaf_skip import MsafSkipError, sessions

LOG = simulate_log(12)
HISTORY, UPCOMING, _ = split_halves(LOG)
EXPORT_OPTIONS = {"gap_minutes": 60, "skip_seconds": 50}


@pytest.fixture
def model():
    return train_shared_model()


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """Return a model, its export (`LOG` with 30 minutes between plays), and the parsed export."""
    hours = LOG.groupby("session_id", sort=False).ngroup() * 24 + LOG["session_position"] / 2
    plays = {
        "ts": pd.Timestamp("2023-03-01", tz="UTC") + pd.to_timedelta(hours, unit="h"),
        "ms_played": np.where(LOG["skip_2"], 45_000, 180_000),
        "spotify_track_uri": "spotify:track:" + LOG["track_id_clean"],
        "reason_end": LOG["hist_user_behavior_reason_end"],
    }
    directory = tmp_path_factory.mktemp("export")
    file = directory / "endsong_0.json"
    pd.DataFrame(plays).to_json(file, orient="records", date_format="iso")
    sessions.train(file, **EXPORT_OPTIONS, out=directory / "mine.model", n_jobs=1)
    return directory / "mine.model", file, sessions.read_export(file, **EXPORT_OPTIONS)


def test_predict_ignores_labels_in_upcoming(model):
    log = simulate_log(30, seed=1)
    history, upcoming, _ = split_halves(log)
    with_labels = sessions.predict(model, history, log.loc[upcoming.index])
    assert with_labels.equals(sessions.predict(model, history, upcoming))


@pytest.mark.parametrize(
    ("history", "upcoming", "message"),
    [
        (HISTORY[3:], UPCOMING, "session s0_0 has upcoming plays but no history"),
        (HISTORY, UPCOMING[3:], "session s0_0 has a history but no upcoming plays"),
        (HISTORY, UPCOMING[1:], "session s0_0 lacks the play before position 5"),
        (HISTORY, UPCOMING[:-1], "session s0_11 has a session_length of 9"),
        (LOG[:4], UPCOMING[:3], "session s0_0 has position 4 twice"),
        (LOG[3:6], LOG[:3], "session s0_0 has position 4 in its history"),
        (HISTORY.drop(columns="premium"), UPCOMING, r"no column premium.*ignore=\['premium"),
        (HISTORY, UPCOMING.drop(columns="track_id_clean"), "no column track_id_clean"),
        (HISTORY[:0], UPCOMING[:0], "no plays to predict"),
    ],
)
def test_write_submission_mismatched_inputs_keep_existing_file(
    model, history, upcoming, message, tmp_path
):
    inputs = [tmp_path / "history.csv", tmp_path / "upcoming.csv"]
    history.to_csv(inputs[0])
    upcoming.to_csv(inputs[1])
    (tmp_path / "out").write_text("old")
    with pytest.raises(MsafSkipError, match=message):
        sessions.write_submission(model, *inputs, out=tmp_path / "out", overwrite=True)
    assert (tmp_path / "out").read_text() == "old" and len(list(tmp_path.iterdir())) == 3


def test_write_submission_other_dataframes_require_overwrite(model, tmp_path):
    sessions.write_submission(model, HISTORY, UPCOMING, out=tmp_path / "out")
    with pytest.raises(MsafSkipError, match="another input"):
        sessions.write_submission(model, simulate_log(3, seed=1), out=tmp_path / "out")
    assert len((tmp_path / "out").read_text().split()) == 12


def test_write_submission_out_is_model_file_raises_despite_overwrite(export):
    model_path, file, _ = export
    with pytest.raises(MsafSkipError, match="is an input"):
        sessions.write_submission(model_path, file, out=model_path, overwrite=True)


def test_write_submission_same_path_for_both_outputs_raises(model, tmp_path):
    with pytest.raises(MsafSkipError, match="must be different files"):
        sessions.write_submission(model, LOG, out=tmp_path / "a", probabilities=tmp_path / "a")


def test_predict_export_uses_stored_thresholds_for_second_halves(export, tmp_path):
    model, file, log = export
    expected = sessions.predict(model, *split_halves(log)[:2])
    assert len(expected) == len(UPCOMING) and expected["probability"].nunique() > 5
    with_single_play = pd.concat([log, log[:1].assign(session_id="single")])
    for sources in ([file], [file, file], [with_single_play]):
        assert sessions.predict(model, *sources).equals(expected)
    sessions.write_submission(model, file, out=tmp_path / "out.txt")
    assert "".join((tmp_path / "out.txt").read_text().split()) == "".join(
        map(str, expected["skip"])
    )


def test_predict_queue_of_uris_continues_latest_session(export, tmp_path):
    _, file, log = export
    tracks, paper = make_track_features(), sessions.Paper(solution=1, rounds=3)
    model = sessions.train(
        simulate_log(100)[[*KEY_COLUMNS, "track_id_clean", "skip_2"]],
        tracks,
        paper=paper,
        **EXPORT_OPTIONS,
        n_jobs=1,
    )
    latest_session = log[-9:].drop(columns="session_length")
    queue = latest_session[:3].assign(session_position=[10, 11, 12])[UPCOMING.columns[:3]]

    def predict_tracks(*track_ids):
        return sessions.predict(
            model, latest_session, queue.assign(track_id_clean=track_ids), tracks
        )

    expected, with_unknown_tracks = predict_tracks("t0", "t2", "t4"), predict_tracks("x", "y", "z")
    assert (expected["probability"] != with_unknown_tracks["probability"]).all()
    uris = "spotify:track:t0\nhttps://open.spotify.com/track/t2?si=1\nt4\n"
    (tmp_path / "queue.csv").write_text(f"Track URI\n{uris}")
    assert sessions.predict(model, file, tmp_path / "queue.csv", tracks).equals(expected)


def test_predict_queue_with_session_ids_continues_those_sessions(export):
    model, file, log = export
    history, upcoming, _ = split_halves(log[:15])
    expected = sessions.predict(model, history, upcoming)
    assert sessions.predict(model, file, upcoming).equals(expected)
    with pytest.raises(MsafSkipError, match="session other has upcoming plays but no history"):
        sessions.predict(model, file, upcoming[:3].assign(session_id="other"))


def test_predict_queue_with_positions_and_no_session_ids_continues_latest_session(export):
    model, file, log = export
    queue = pd.DataFrame({"track_id": ["t1", "t2"], "session_position": [10, 11]})
    expected = sessions.predict(model, file, queue.assign(session_id=log["session_id"].iloc[-1]))
    assert sessions.predict(model, file, queue).equals(expected)
