"""Predict the upcoming plays of sessions, from logs or from a Spotify export."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd

from msaf_skip.errors import MsafSkipError
from msaf_skip.logs.inputs import find_logs
from msaf_skip.sessions.batches import InputSchema, Observation, decode_column
from msaf_skip.sessions.columns import (
    COLUMNS,
    LENGTH,
    POSITION,
    POSITION_COLUMN,
    SESSION,
    TRACK_HEADERS,
)
from msaf_skip.sessions.inputs import (
    NormalizedSource,
    TableSource,
    make_output_guard,
    normalize_optional_source,
    normalize_source,
    open_tables,
    partition_logs,
    require_model_columns,
)
from msaf_skip.sessions.log import PlayChunk, PlayTable, open_derived_frame, open_play_table
from msaf_skip.sessions.spotify_history import read_export
from msaf_skip.sessions.storage import Model, load_model
from msaf_skip.sessions.track_features import TrackTable, read_track_table
from msaf_skip.tables.reader import Table
from msaf_skip.util.files import PathLike
from msaf_skip.util.text import format_csv
from msaf_skip.util.types import Array

_QUEUE_HEADERS = (*TRACK_HEADERS, "spotify_track_uri", "track_uri")
# The prefix and the query string around the id in a track's URI or URL.
_TRACK_URI_AFFIX_PATTERN = r"^spotify:track:|^https://open\.spotify\.com/.*track/|\?.*"


def predict(
    model: Model | PathLike,
    history: TableSource,
    upcoming: TableSource | None = None,
    tracks: TableSource | None = None,
    *,
    date_format: str | None = None,
) -> pd.DataFrame:
    """Predict which of the upcoming plays will be skipped.

    Parameters
    ----------
    model : Model or path
        The result of `train`, or its file.
    history : paths or DataFrame
        The observed plays: session logs or a Spotify extended streaming history, as files,
        directories or globs.
    upcoming : paths or DataFrame, optional
        The `session_id`, `session_position` and track id of the plays to predict. If `history` is
        an export, a list of track ids continues its latest session. By default, the second half of
        each session in `history` is predicted from its first half.
    tracks : paths or DataFrame, optional
        Track features. They are required if the model was trained with them.
    date_format : str, optional
        As for `train`.

    Returns
    -------
    DataFrame
        `session_id`, `session_position`, `probability` and `skip` for each play, with the sessions
        in the order of `upcoming`. The default model's `skip` maximizes the expected average
        accuracy, so it may differ from ``probability > 0.5``. For the paper's model,
        `probability` is the solution's score.

    Examples
    --------
    >>> predict("skips.model", "history.csv", "upcoming.csv")  # doctest: +SKIP
    >>> predict("mine.model", "my_spotify_data.zip", "queue.csv")  # doctest: +SKIP
    """
    sources = _normalize_sources(history, upcoming, tracks)
    return pd.concat(_iterate_predictions(model, *sources, date_format), ignore_index=True)


def write_submission(
    model: Model | PathLike,
    history: TableSource,
    upcoming: TableSource | None = None,
    tracks: TableSource | None = None,
    *,
    out: PathLike,
    probabilities: PathLike | None = None,
    date_format: str | None = None,
    overwrite: bool = False,
) -> int:
    """Write the result of `predict` in the challenge's submission format, in constant memory.

    Parameters
    ----------
    model, history, upcoming, tracks, date_format
        As for `predict`.
    out : path
        The submission file, with a line of 0s and 1s for each session.
    probabilities : path, optional
        A CSV file for the rows that `predict` returns.
    overwrite : bool
        Also replace edited files, other programs' files and other inputs' results.

    Returns
    -------
    int
        The number of sessions.

    Examples
    --------
    >>> write_submission(model, "history.csv", "upcoming.csv", out="skips.txt")  # doctest: +SKIP
    """
    if probabilities is not None and Path(probabilities).resolve() == Path(out).resolve():
        raise MsafSkipError(f"out={out} and probabilities={probabilities} must be different files")
    history, upcoming, tracks = _normalize_sources(history, upcoming, tracks)
    model_files = None if isinstance(model, Model) else [model]
    guard = make_output_guard(
        [out, probabilities], [history, upcoming], [model_files, tracks], overwrite
    )
    session_count = 0
    with ExitStack() as stack:

        def open_output(path: PathLike) -> IO[bytes]:
            return stack.enter_context(stack.enter_context(guard.stage_output(path)).open("wb"))

        submission_stream = open_output(out)
        csv_stream = None if probabilities is None else open_output(probabilities)
        for rows in _iterate_predictions(model, history, upcoming, tracks, date_format):
            session_ends = np.flatnonzero(rows[SESSION] != rows[SESSION].shift(-1)) + 1
            digits = rows["skip"].to_numpy(np.uint8) + ord("0")
            submission_stream.write(np.insert(digits, session_ends, ord("\n")).tobytes())
            if csv_stream:
                csv_stream.write(format_csv(rows.round(5), header=not session_count).encode())
            session_count += len(session_ends)
        # A full disk must raise before either file is replaced.
        submission_stream.flush()
    return session_count


def _normalize_sources(
    history: TableSource, upcoming: TableSource | None, tracks: TableSource | None
) -> tuple[NormalizedSource, NormalizedSource | None, NormalizedSource | None]:
    return (
        normalize_source(history, "history"),
        normalize_optional_source(upcoming, "upcoming"),
        normalize_optional_source(tracks, "tracks"),
    )


def _iterate_predictions(
    model: Model | PathLike,
    history: NormalizedSource,
    upcoming: NormalizedSource | None,
    tracks: NormalizedSource | None,
    date_format: str | None,
) -> Iterator[pd.DataFrame]:
    """Yield the rows of `predict`, in chunks of complete sessions."""
    if not isinstance(model, Model):
        model = load_model(model)
    schema, track_table = model.inputs, None
    history_tables, upcoming_tables = _open_prediction_tables(history, upcoming, schema)
    # The option belongs to another command, so the command line cannot translate its spelling.
    advice = "add it, or train with --ignore {column} (in Python, ignore=['{column}'])"
    columns = [COLUMNS[name].headers for name in schema.columns]
    require_model_columns(history_tables, columns, advice)
    if schema.track_ids:
        require_model_columns(history_tables + upcoming_tables, [TRACK_HEADERS], advice)
    if schema.track_columns:
        if tracks is None:
            raise MsafSkipError("the model was trained with track features, so tracks= is required")
        track_table = read_track_table(tracks, schema.track_columns)
    with open_play_table(schema, date_format) as plays:
        for table in history_tables:
            plays.insert_rows(table, keep_ids=not upcoming_tables)
        for table in upcoming_tables:
            plays.insert_rows(table, keep_ids=True, read_outcomes=False)
        has_targets = False
        for chunk in plays.iterate_in_input_order():
            if upcoming_tables:
                is_target = chunk.rows[SESSION].notna().to_numpy()
                _validate_sessions(plays, chunk, is_target)
            else:
                is_target = _mask_second_halves(chunk)
            if is_target.any():
                has_targets = True
                yield _predict_chunk(model, track_table, chunk, is_target)
        if not has_targets:
            path = (upcoming_tables or history_tables)[0].path
            raise MsafSkipError(f"{path}: there are no plays to predict")


def _open_prediction_tables(
    history: NormalizedSource, upcoming: NormalizedSource | None, schema: InputSchema
) -> tuple[list[Table], list[Table]]:
    """Return the tables of the histories, and those of the upcoming plays, if any."""
    tables, export_files = partition_logs(history)
    if not export_files:
        return tables, [] if upcoming is None else open_tables(upcoming, (SESSION, POSITION))
    if tables:
        raise MsafSkipError(
            f"{tables[0].path}: history= cannot mix session logs and a Spotify export"
        )
    log = read_export(
        export_files, gap_minutes=schema.gap_minutes, skip_seconds=schema.skip_seconds
    )
    if upcoming is None or (isinstance(upcoming, list) and find_logs(upcoming) == export_files):
        return [open_derived_frame(log, export_files[0])], []
    queue_tables = open_tables(upcoming, _QUEUE_HEADERS[1:2], [[name] for name in _QUEUE_HEADERS])
    queue = pd.concat(map(_read_queue, queue_tables), ignore_index=True)
    if SESSION not in queue:  # The tracks continue the latest session
        queue[SESSION] = log[SESSION].iloc[-1]
    if POSITION not in queue:  # They follow their session's last play
        lengths = queue[SESSION].map(log.groupby(SESSION).size()).fillna(0)
        queue[POSITION] = lengths + queue.groupby(SESSION, dropna=False).cumcount() + 1
    # The history is each queued session's plays before its first target.
    first_targets = log[SESSION].map(queue.groupby(SESSION)[POSITION].min())
    observed_plays = log[log[POSITION] < first_targets].drop(columns=LENGTH)
    return (
        [open_derived_frame(observed_plays, export_files[0])],
        [open_derived_frame(queue, queue_tables[0].path)],
    )


def _read_queue(table: Table) -> pd.DataFrame:
    """Read the track ids that follow an export, with their sessions and positions if present."""
    if "ms_played" in table and SESSION not in table:
        raise MsafSkipError(
            f"upcoming={table.path} is a Spotify export; to predict the second halves of its "
            "sessions, pass it as history= and omit upcoming="
        )
    uri = table.build_text_sql(table.find_column(*_QUEUE_HEADERS) or "")
    select = [f"regexp_replace({uri}, '{_TRACK_URI_AFFIX_PATTERN}', '', 'g') AS {TRACK_HEADERS[0]}"]
    if SESSION in table:
        select.append(f"{table.build_text_sql(SESSION)} AS {SESSION}")
    if POSITION in table:
        select.append(f"{POSITION_COLUMN.build_sql(table)} AS {POSITION}")
    return pd.DataFrame(table.fetch(", ".join(select), f"WHERE NOT ({table.blank_row_sql})"))


def _mask_second_halves(chunk: PlayChunk) -> Array:
    """Return whether each row would be a target in training. A session of one play has none."""
    first_targets = chunk.session_starts + np.maximum(chunk.session_lengths // 2, 1)
    return np.arange(len(chunk.rows)) >= chunk.broadcast_to_rows(first_targets)


def _validate_sessions(plays: PlayTable, chunk: PlayChunk, is_target: Array) -> None:
    """Raise unless every session is a history followed by targets, at consecutive positions."""
    target_counts = chunk.sum_by_session(is_target)
    has_no_targets = chunk.broadcast_to_rows(target_counts == 0)
    has_no_history = chunk.broadcast_to_rows(target_counts == chunk.session_lengths)
    follows_target = ~is_target & np.roll(is_target, 1) & ~chunk.is_session_start
    for is_invalid, cause in (
        (has_no_targets, "has a history but no upcoming plays"),
        (has_no_history, "has upcoming plays but no history"),
        (follows_target, "has position {position} in its history, after an upcoming play"),
        (chunk.position_deltas > 1, "lacks the play before position {position}"),
        (
            chunk.has_length_mismatch,
            "has a session_length of {length}, which is not its number of history and upcoming "
            "plays",
        ),
    ):
        plays.reject_rows(chunk, is_invalid, cause)


def _predict_chunk(
    model: Model, track_table: TrackTable | None, chunk: PlayChunk, is_target: Array
) -> pd.DataFrame:
    probabilities, skips = np.zeros(len(is_target)), np.zeros(len(is_target), np.int8)
    for _, rows, history_length in chunk.group_by_shape(chunk.sum_by_session(~is_target)):
        history_rows, target_rows = rows[:, :history_length], rows[:, history_length:]
        if not target_rows.size:
            continue
        history = {name: decode_column(chunk[name][history_rows]) for name in model.inputs.columns}
        track_keys = chunk["track"][rows] if model.inputs.track_ids else None
        observation = Observation(history, track_keys, rows.shape[1])
        probabilities[target_rows], skips[target_rows] = model.predict(observation, track_table)
    ids = {SESSION: chunk.rows[SESSION], POSITION: chunk["position"]}
    return pd.DataFrame(ids | {"probability": probabilities, "skip": skips})[is_target]
