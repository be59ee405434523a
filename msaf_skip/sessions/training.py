"""Train a session model from logs."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from msaf_skip import cluster
from msaf_skip.errors import MsafSkipError
from msaf_skip.sessions.batches import InputSchema
from msaf_skip.sessions.boosting import BoosterTrainer
from msaf_skip.sessions.columns import COLUMNS, TRACK_HEADERS
from msaf_skip.sessions.default_model import fit_default_model
from msaf_skip.sessions.inputs import (
    TableSource,
    make_output_guard,
    normalize_optional_source,
    normalize_source,
)
from msaf_skip.sessions.log import SessionLog, TrainingOptions, open_session_log
from msaf_skip.sessions.paper_model import Paper, fit_paper_model
from msaf_skip.sessions.spotify_history import GAP_MINUTES, SKIP_SECONDS
from msaf_skip.sessions.storage import Model, write_model
from msaf_skip.sessions.track_features import TrackTable, read_track_table
from msaf_skip.util.files import PathLike


@dataclass(frozen=True)
class TrainingData:
    """The opened inputs of `train` or `evaluate`."""

    log: SessionLog
    schema: InputSchema
    track_table: TrackTable | None
    trainer: BoosterTrainer

    def format_notes(self) -> list[str]:
        """Return sentences on the sessions, the columns and the track features' coverage."""
        headers = dict.fromkeys(COLUMNS[name].headers[0] for name in self.schema.columns)
        columns = ", ".join([*TRACK_HEADERS[: self.schema.track_ids], *headers])
        notes = [f"Sessions: {self.log.session_count:,}. Columns: {columns}.", *self.log.notes]
        if self.track_table:
            coverage = self.track_table.compute_coverage(
                batch.track_keys for batch in self.log if batch.track_keys is not None
            )
            notes.append(f"The track features cover {coverage:.1%} of the plays.")
        return notes


def train(
    logs: TableSource,
    tracks: TableSource | None = None,
    *,
    paper: Paper | None = None,
    ignore: Collection[str] = (),
    date_format: str | None = None,
    gap_minutes: float = GAP_MINUTES,
    skip_seconds: float = SKIP_SECONDS,
    out: PathLike | None = None,
    overwrite: bool = False,
    scheduler: str | None = None,
    seed: int = 0,
    n_jobs: int = -1,
) -> Model:
    """Train a model that predicts which of a session's upcoming tracks will be skipped.

    Parameters
    ----------
    logs : paths or DataFrame
        Session logs or a Spotify extended streaming history, as files, directories or globs.
    tracks : paths or DataFrame, optional
        Track features.
    paper : Paper, optional
        Train the paper's models with these settings, instead of the default model.
    ignore : list of str
        Log columns to exclude, such as those that will be unavailable at prediction time.
    date_format : str, optional
        A strptime format, for dates in which the order of day and month is ambiguous.
    gap_minutes, skip_seconds : float
        The arguments of `read_export` for a Spotify export. The model stores both.
    out : path, optional
        A file for the model, which only its owner can read.
    overwrite : bool
        Also replace an edited file, another program's file or another input's result.
    scheduler : str, optional
        The address of a Dask scheduler, whose workers train the trees.
    seed : int
        XGBoost's random seed.
    n_jobs : int
        The number of local threads; -1 uses every core.

    Returns
    -------
    Model
        Its `notes` describe the training data.

    Examples
    --------
    >>> model = train("log.csv", ignore=["date"], out="skips.model")  # doctest: +SKIP
    """
    options = TrainingOptions(
        ignore, date_format, gap_minutes, skip_seconds, scheduler, seed, n_jobs
    )
    logs, tracks = normalize_source(logs, "logs"), normalize_optional_source(tracks, "tracks")
    guard = make_output_guard([out], [logs], [tracks], overwrite)
    with open_training_data(logs, tracks, options) as data:
        arguments = (data.log, data.schema, data.track_table, data.trainer)
        model = fit_paper_model(*arguments, paper) if paper else fit_default_model(*arguments)
        model = replace(model, notes=[*data.format_notes(), *model.notes])
    if out is not None:
        write_model(model, out, guard)
    return model


@contextmanager
def open_training_data(
    logs: TableSource, tracks: TableSource | None, options: TrainingOptions
) -> Iterator[TrainingData]:
    """Connect to the cluster, if any, and read the inputs. They are valid only within the block."""
    with cluster.connect(options.scheduler) as client:
        track_table = None if tracks is None else read_track_table(tracks)
        with open_session_log(logs, options) as log:
            if track_table and not log.schema.track_ids:
                raise MsafSkipError(
                    f"{log.path}: no values in column {TRACK_HEADERS[0]}, which tracks= requires"
                )
            schema = replace(
                log.schema,
                track_columns=list(track_table.columns) if track_table else [],
                gap_minutes=options.gap_minutes,
                skip_seconds=options.skip_seconds,
            )
            trainer = BoosterTrainer(options.thread_count, options.seed % 2**31, client)
            yield TrainingData(log, schema, track_table, trainer)
