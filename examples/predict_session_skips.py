"""Train on listening sessions, then predict the second half of held-out sessions.

    python examples/predict_session_skips.py [LOG.csv]

Without a log it simulates one, so the scores do not indicate real accuracy.
"""

import sys

import numpy as np
import pandas as pd

from msaf_skip import sessions


def simulate_log(session_count: int = 600, length: int = 12) -> pd.DataFrame:
    """Return sessions whose skips depend on the track and on the previous action."""
    rng = np.random.default_rng(0)
    tracks = rng.integers(100, size=(session_count, length))
    track_logits = rng.normal(0, 1.5, 100)[tracks]
    skips = np.zeros((session_count, length), bool)
    for index in range(length):
        skips[:, index] = track_logits[:, index] + 2 * skips[:, index - 1] - 1 > rng.logistic(
            size=session_count
        )
    return pd.DataFrame(
        {
            "session_id": np.arange(session_count).repeat(length),
            "session_position": np.tile(np.arange(1, length + 1), session_count),
            "track_id_clean": tracks.ravel(),
            "skip_2": skips.ravel(),
        }
    )


def main() -> None:
    log = pd.read_csv(sys.argv[1]) if len(sys.argv) > 1 else simulate_log()
    log = log.sort_values(["session_id", "session_position"])
    plays = log.groupby("session_id")
    lengths = plays["skip_2"].transform("size")
    is_held_out = (plays.ngroup() % 5 == 0) & (lengths > 1)
    is_history = plays.cumcount() < lengths // 2
    history, second_half = log[is_held_out & is_history], log[is_held_out & ~is_history]

    model = sessions.train(log[~is_held_out])
    upcoming = second_half.filter(["session_id", "session_position", "track_id_clean"])
    predicted = sessions.predict(model, history, upcoming)
    print(predicted.head(6).to_string(index=False))

    last_action = history.groupby("session_id")["skip_2"].last()
    predictions = {
        "Last action": second_half["session_id"].map(last_action),
        "Model": predicted["skip"],
    }
    for name, prediction in predictions.items():
        by_session = second_half.assign(prediction=prediction.to_numpy()).groupby("session_id")
        scores = [
            sessions.average_accuracy(rows["skip_2"], rows["prediction"]) for _, rows in by_session
        ]
        print(f"{name}: MAA {np.mean(scores):.3f}")


if __name__ == "__main__":
    main()
