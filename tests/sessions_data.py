"""Simulated session logs, for the tests of msaf_skip.sessions."""

from functools import cache

import numpy as np
import pandas as pd

from msaf_skip import sessions
from msaf_skip.sessions.log import open_session_log
from msaf_skip.sessions.track_features import TRACK_COLUMNS

KEY_COLUMNS = ["session_id", "session_position", "session_length"]
UPCOMING_COLUMNS = ["session_id", "track_id_clean", "session_position", "session_length"]


def simulate_log(session_count=200, lengths=(6, 9), seed=0, track_count=40):
    """Return a log with all 21 columns. Skips are autocorrelated, and likelier on odd tracks."""
    rng = np.random.default_rng(seed)
    session_lengths = np.resize(lengths, session_count)
    position = np.concatenate([np.arange(1, size + 1) for size in session_lengths])
    track = rng.integers(track_count, size=len(position))
    skip = np.zeros(len(position), bool)
    for index, noise in enumerate(rng.logistic(size=len(position))):
        skip[index] = 3 * (track[index] % 2) + 1.5 * skip[index - 1] - 2.25 > noise

    def draw_booleans():
        return rng.random(len(skip)) < 0.5

    reason = np.where(skip, "fwdbtn", "trackdone")
    return pd.DataFrame(
        {
            "session_id": np.repeat(
                [f"s{seed}_{index}" for index in range(session_count)], session_lengths
            ),
            "session_position": position,
            "session_length": session_lengths.repeat(session_lengths),
            "track_id_clean": [f"t{index}" for index in track],
            "skip_1": skip & draw_booleans(),
            "skip_2": skip,
            "skip_3": skip,
            "not_skipped": ~skip,
            "context_switch": draw_booleans().astype(int),
            "no_pause_before_play": draw_booleans().astype(int),
            "short_pause_before_play": draw_booleans().astype(int),
            "long_pause_before_play": draw_booleans().astype(int),
            "hist_user_behavior_n_seekfwd": rng.integers(3, size=len(skip)),
            "hist_user_behavior_n_seekback": rng.integers(3, size=len(skip)),
            "hist_user_behavior_is_shuffle": draw_booleans(),
            "hour_of_day": rng.integers(24, size=len(skip)),
            "date": rng.choice(["2018-07-15", "2018-08-23"], len(skip)),
            "premium": draw_booleans(),
            "context_type": rng.choice(["radio", "catalog"], len(skip)),
            "hist_user_behavior_reason_start": np.roll(reason, 1),
            "hist_user_behavior_reason_end": reason,
        }
    )


def make_track_features(track_count=40):
    """Return features of which only `energy` separates odd tracks from even ones."""
    values = np.random.default_rng(0).random((track_count, len(TRACK_COLUMNS)))
    return pd.DataFrame(values, columns=TRACK_COLUMNS).assign(
        track_id=[f"t{index}" for index in range(track_count)], energy=np.arange(track_count) % 2
    )


def split_halves(log):
    """Return the history, the upcoming plays with the challenge's columns, and their labels."""
    is_history = log["session_position"] <= log["session_length"] // 2
    return (
        log[is_history],
        log[~is_history].filter(UPCOMING_COLUMNS),
        log[~is_history]["skip_2"].to_numpy(),
    )


@cache
def train_shared_model():
    """Return a default model, trained once per process."""
    return sessions.train(simulate_log(400), n_jobs=1)


def replace_cell(frame, column, value):
    """Return a copy of `frame` with `value` in row 7 of `column`."""
    copy = frame.astype({column: object})
    copy.loc[copy.index[7], column] = value
    return copy


def read_sessions(source):
    """Return each session's codes and track keys as lists, by session index."""
    with open_session_log(source) as log:
        return {
            session_index: (
                {name: codes[row].tolist() for name, codes in batch.codes.items()},
                batch.track_keys[row].tolist(),
            )
            for batch in log
            for row, session_index in enumerate(batch.session_indices)
        }
