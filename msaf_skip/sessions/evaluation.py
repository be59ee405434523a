"""Reproduce the paper's Table 1, by cross-validation over sessions."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from msaf_skip.errors import MsafSkipError
from msaf_skip.sessions.batches import FoldSubset, Observation, SessionBatch
from msaf_skip.sessions.decoding import average_accuracy
from msaf_skip.sessions.default_model import fit_default_model
from msaf_skip.sessions.features import SkipCounts, count_track_skips
from msaf_skip.sessions.inputs import (
    TableSource,
    make_output_guard,
    normalize_optional_source,
    normalize_source,
)
from msaf_skip.sessions.log import TrainingOptions
from msaf_skip.sessions.paper_model import Paper, fit_paper_model
from msaf_skip.sessions.solutions import SOLUTIONS
from msaf_skip.sessions.training import TrainingData, open_training_data
from msaf_skip.util.files import PathLike
from msaf_skip.util.parallel import show_progress
from msaf_skip.util.text import format_csv
from msaf_skip.util.types import Array

LAST_ACTION = "Last action"
PUBLISHED_SCORES = {
    LAST_ACTION: (0.537, 0.742),
    "Solution 1": (0.529, 0.693),
    "Solution 2": (0.535, 0.739),
    "Solution 3": (0.546, 0.724),
    "Solution 4": (0.550, 0.742),
    "Solution 5": (0.543, 0.724),
    "Solution 6": (0.542, 0.743),
    "Solution 7": (0.539, 0.743),
    "Solution 8": (0.550, 0.742),
    "Solution 9": (0.554, 0.735),
    "Solution 10": (0.551, 0.735),
    "Solution 11": (0.549, 0.742),
    "Solution 12": (0.549, 0.729),
}
"""MAA and first-prediction accuracy, on the challenge's test set."""

_METRICS = ("maa", "first_accuracy", "gain")
_CALIBRATION_BIN_COUNT = 10
_PUBLISHED_SETTINGS = Paper()
# Each printed column's heading, and its template over the columns of `Evaluation.table`.
_CELL_TEMPLATES = {
    "MAA": "{maa:.3f} ({maa_se:.3f})",
    "First accuracy": "{first_accuracy:.3f} ({first_accuracy_se:.3f})",
    "Over last action": "{gain:+.4f} ({gain_se:.4f})",
    "Published": "{published_maa:.3f} / {published_first_accuracy:.3f}",
}


@dataclass(frozen=True, eq=False)
class Evaluation:
    """Scores on held-out sessions. `str` formats them as a table.

    Attributes
    ----------
    table : DataFrame
        Indexed by `method`, in ascending order of MAA. The columns are `maa`, `first_accuracy`,
        `gain` (MAA minus that of the last action), their standard errors (`maa_se` and so on),
        `published_maa` and `published_first_accuracy`.
    calibration_error : float or None
        The default model's expected calibration error, over ten bins of equal width.
    notes : list of str
        Sentences on the data and the features that were used.
    """

    table: pd.DataFrame
    calibration_error: float | None
    notes: list[str]

    def __str__(self) -> str:
        rows = self.table.to_dict("records")
        cells = pd.DataFrame(
            {
                heading: [template.format_map(row) for row in rows]
                for heading, template in _CELL_TEMPLATES.items()
            },
            index=list(self.table.index),
        )
        cells.loc[self.table["published_maa"].isna(), "Published"] = ""
        lines = [line.rstrip() for line in cells.to_string().splitlines()]
        legend = "Standard errors are in parentheses. Published: MAA / first accuracy."
        lines += ["", legend, *self.notes]
        if self.calibration_error is not None:
            lines.append(f"The default model's calibration error is {self.calibration_error:.3f}.")
        return "\n".join(lines)


def evaluate(
    logs: TableSource,
    tracks: TableSource | None = None,
    *,
    folds: int = 5,
    default: bool = True,
    paper: Paper | None = _PUBLISHED_SETTINGS,
    out: PathLike | None = None,
    overwrite: bool = False,
    **training_options: Any,
) -> Evaluation:
    """Cross-validate the baselines, the default model and the paper's twelve solutions.

    Parameters
    ----------
    logs, tracks
        As for `train`.
    folds : int
        The number of folds. Each session is in one fold.
    default : bool
        Score the default model.
    paper : Paper or None
        Score the paper's method with these settings. A grid search runs within each fold.
    out : path, optional
        A CSV file for the table.
    overwrite : bool
        Also replace an edited file, another program's file or another input's result.
    **training_options
        `ignore`, `date_format`, `gap_minutes`, `skip_seconds`, `scheduler`, `seed` and `n_jobs`,
        as for `train`.

    Returns
    -------
    Evaluation
        Its `table` has a row for each method.

    Examples
    --------
    >>> print(evaluate("log.csv", paper=None))  # doctest: +SKIP
    """
    options = TrainingOptions(**training_options)
    logs, tracks = normalize_source(logs, "logs"), normalize_optional_source(tracks, "tracks")
    guard = make_output_guard([out], [logs], [tracks], overwrite)
    with open_training_data(logs, tracks, options) as data:
        log = data.log
        if not 2 <= folds <= log.session_count:
            raise MsafSkipError(
                f"{log.path}: folds={folds} must be at least 2, and at most the number of "
                f"sessions, {log.session_count:,}"
            )
        accumulator, model_notes = _ScoreAccumulator(), []
        with show_progress("Folds", folds) as advance:
            for fold in range(folds):
                training = FoldSubset(log, folds, fold, complement=True, reindex=True)
                test = FoldSubset(log, folds, fold)
                model_notes += _score_fold(accumulator, data, training, test, default, paper)
                advance(1)
        result = Evaluation(
            accumulator.build_table(),
            accumulator.compute_calibration_error() if default else None,
            [*data.format_notes(), *dict.fromkeys(model_notes)],
        )
    if out is not None:
        guard.write_text(out, format_csv(result.table.round(5).reset_index()))
    return result


class _ScoreAccumulator:
    """Keeps running sums, so that memory does not grow with the log."""

    def __init__(self) -> None:
        # For each method and metric: the count, the sum and the sum of squares.
        self._moments: dict[str, Array] = defaultdict(lambda: np.zeros((3, len(_METRICS))))
        self._error_sums = np.zeros(_CALIBRATION_BIN_COUNT)
        self._play_count = 0

    def add_predictions(self, method: str, batch: SessionBatch, skips: Array) -> None:
        scores = average_accuracy(batch.labels, skips)
        gains = scores - average_accuracy(batch.labels, _repeat_last_action(batch.observation))
        metrics = np.stack([scores, batch.labels[:, 0] == skips[:, 0], gains], axis=1)
        self._moments[method] += [(metrics**power).sum(axis=0) for power in range(3)]

    def add_probabilities(self, batch: SessionBatch, probabilities: Array) -> None:
        bin_count = _CALIBRATION_BIN_COUNT
        bins = (probabilities * bin_count).astype(int).clip(max=bin_count - 1).ravel()
        self._error_sums += np.bincount(bins, (probabilities - batch.labels).ravel(), bin_count)
        self._play_count += probabilities.size

    def compute_calibration_error(self) -> float:
        return np.abs(self._error_sums).sum() / self._play_count

    def build_table(self) -> pd.DataFrame:
        rows = {}
        for method, (count, total, squared_total) in self._moments.items():
            means = total / count
            standard_errors = np.sqrt((squared_total / count - means**2).clip(0) / (count - 1))
            published = PUBLISHED_SCORES.get(method, (np.nan, np.nan))
            rows[method] = [*np.ravel([means, standard_errors], order="F"), *published]
        columns = [name + suffix for name in _METRICS for suffix in ("", "_se")]
        columns += ["published_maa", "published_first_accuracy"]
        table = pd.DataFrame.from_dict(rows, "index", columns=columns)
        return table.rename_axis("method").sort_values("maa", kind="stable")


def _score_fold(
    accumulator: _ScoreAccumulator,
    data: TrainingData,
    training: Iterable[SessionBatch],
    test: Iterable[SessionBatch],
    default: bool,
    paper: Paper | None,
) -> list[str]:
    """Fit on `training`, add the scores on `test` to `accumulator`, and return any notes."""
    track_table = data.track_table
    arguments = (training, data.schema, track_table, data.trainer)
    counts = count_track_skips(training, min_session_count=1) if data.schema.track_ids else None
    default_model = fit_default_model(*arguments) if default else None
    paper_model = fit_paper_model(*arguments, paper) if paper else None
    for batch in test:
        observation = batch.observation
        for method, skips in _predict_baselines(observation, counts):
            accumulator.add_predictions(method, batch, skips)
        if paper_model:
            scores = paper_model.compute_position_scores(observation, track_table)
            for number, solution in SOLUTIONS.items():
                accumulator.add_predictions(f"Solution {number}", batch, solution(scores) > 0.5)
        if default_model:
            probabilities, skips = default_model.predict(observation, track_table)
            accumulator.add_predictions("Default, at 0.5", batch, probabilities > 0.5)
            accumulator.add_predictions("Default", batch, skips)
            accumulator.add_probabilities(batch, probabilities)
    return list(paper_model.notes) if paper_model else []


def _predict_baselines(
    observation: Observation, counts: SkipCounts | None
) -> Iterator[tuple[str, Array]]:
    yield LAST_ACTION, _repeat_last_action(observation)
    yield "All skip", np.ones(observation.target_shape, bool)
    if counts and observation.track_keys is not None:
        target_keys = observation.track_keys[:, observation.history_length :]
        play_counts, skip_counts, _ = counts.get_sums(target_keys)
        skips = np.where(play_counts > 0, 2 * skip_counts > play_counts, counts.skip_rate > 0.5)
        yield "Track skip rate", skips


def _repeat_last_action(observation: Observation) -> Array:
    return np.broadcast_to(observation.history["skip_2"][:, -1:], observation.target_shape)
