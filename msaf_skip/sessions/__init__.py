"""Sequential skip prediction in listening sessions (Ferraro, Bogdanov and Serra 2019).

Examples
--------
>>> model = train("log.csv")  # doctest: +SKIP
>>> predict(model, "history.csv", "upcoming.csv")  # doctest: +SKIP
"""

from msaf_skip.sessions.decoding import average_accuracy
from msaf_skip.sessions.evaluation import Evaluation, evaluate
from msaf_skip.sessions.paper_model import Paper
from msaf_skip.sessions.prediction import predict, write_submission
from msaf_skip.sessions.spotify_history import read_export
from msaf_skip.sessions.storage import Model, load_model, save_model
from msaf_skip.sessions.training import train

__all__ = [
    "Evaluation",
    "Model",
    "Paper",
    "average_accuracy",
    "evaluate",
    "load_model",
    "predict",
    "read_export",
    "save_model",
    "train",
    "write_submission",
]
