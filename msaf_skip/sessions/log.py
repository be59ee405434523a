"""Read session logs of any size and row order.

DuckDB validates and sorts the rows, and returns them in chunks of complete sessions. For training,
`open_session_log` writes the chunks to a temporary file of batches, which is cheap to re-read.
"""

import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd

from msaf_skip.errors import MsafSkipError, make_invalid_choice_error
from msaf_skip.sessions.batches import MISSING_CODE, NO_TRACK_KEY, InputSchema, SessionBatch
from msaf_skip.sessions.columns import (
    COLUMNS,
    LENGTH_COLUMN,
    POSITION,
    POSITION_COLUMN,
    REQUIRED_HEADERS,
    SESSION,
    TRACK_HEADERS,
    build_codes_sql,
    build_id_sql,
    build_track_key_sql,
)
from msaf_skip.sessions.inputs import TableSource, partition_logs
from msaf_skip.sessions.spotify_history import GAP_MINUTES, SKIP_SECONDS, read_export
from msaf_skip.tables.reader import Table, normalize_column_name, open_frame
from msaf_skip.tables.sql import open_database, translate_duckdb_errors
from msaf_skip.util.files import translate_os_errors
from msaf_skip.util.types import Array

MAX_SESSION_LENGTH = 100_000

_MEMORY_GB = 1.5
_VECTORS_PER_CHUNK = 128  # A DuckDB vector has 2,048 rows
_TRACK = "track"


@dataclass(frozen=True)
class TrainingOptions:
    """The options that `train` and `evaluate` share. `train` documents them."""

    ignore: Collection[str] = ()
    date_format: str | None = None
    gap_minutes: float = GAP_MINUTES
    skip_seconds: float = SKIP_SECONDS
    scheduler: str | None = None
    seed: int = 0
    n_jobs: int = -1

    @property
    def thread_count(self) -> int:
        """`n_jobs` as DuckDB and XGBoost take it: 0 uses every core."""
        return max(self.n_jobs, 0)


@dataclass(frozen=True)
class PlayChunk:
    """Rows of a `PlayTable`, grouped by session and sorted by position."""

    rows: pd.DataFrame

    def __getitem__(self, column: str) -> Array:
        return self.rows[column].to_numpy()

    @cached_property
    def is_session_start(self) -> Array:
        return np.r_[True, self["session"][1:] != self["session"][:-1]]

    @cached_property
    def session_starts(self) -> Array:
        return np.flatnonzero(self.is_session_start)

    @cached_property
    def session_lengths(self) -> Array:
        return np.diff(self.session_starts, append=len(self.rows))

    @cached_property
    def position_deltas(self) -> Array:
        """Each row's position minus that of the previous row, or 1 at the start of a session."""
        return np.where(self.is_session_start, 1, np.diff(self["position"], prepend=0))

    @cached_property
    def has_length_mismatch(self) -> Array:
        """Whether each row's `session_length` differs from its session's row count."""
        row_counts = self.broadcast_to_rows(self.session_lengths)
        return (self["length"] != MISSING_CODE) & (self["length"] != row_counts)

    def sum_by_session(self, row_values: Array) -> Array:
        return np.add.reduceat(row_values, self.session_starts, dtype=np.int64)

    def broadcast_to_rows(self, session_values: Array) -> Array:
        return session_values.repeat(self.session_lengths)

    def group_by_shape(self, history_lengths: Array) -> Iterator[tuple[Array, Array, int]]:
        """Group the sessions by their length and history length.

        Yield each group's session indices, row indices (sessions x plays) and history length.
        """
        shapes = pd.DataFrame({"length": self.session_lengths, "history": history_lengths})
        groups = shapes.groupby(["length", "history"]).indices
        for (length, history_length), session_indices in groups.items():
            row_indices = self.session_starts[session_indices, None] + np.arange(length)
            yield session_indices, row_indices, int(history_length)


@dataclass(frozen=True)
class PlayTable:
    """A DuckDB table of plays that spills to disk. Session and track ids are 64-bit hashes."""

    database: duckdb.DuckDBPyConnection
    schema: InputSchema
    date_format: str | None
    sources: list[Table] = field(default_factory=list)

    def insert_rows(
        self, table: Table, *, keep_ids: bool = False, read_outcomes: bool = True
    ) -> None:
        """Validate and insert the rows of `table`.

        `keep_ids` also stores the text of each session id, and preserves the row order. Without
        `read_outcomes`, only the session, position, length and track are read.
        """
        session_id, columns = build_id_sql(table, SESSION), self.schema.columns
        expressions = [
            f"hash({session_id})",
            session_id if keep_ids else "NULL",
            POSITION_COLUMN.build_sql(table),
            LENGTH_COLUMN.build_sql(table),
            build_track_key_sql(table) if self.schema.track_ids else "NULL",
        ]
        if read_outcomes:
            expressions += build_codes_sql(table, columns, self.date_format)
        else:
            expressions += [str(MISSING_CODE)] * len(columns)
        skip_blank_row = f"if({table.blank_row_sql}, false, error('a row has no {SESSION}'))"
        self.sources.append(table)
        with translate_duckdb_errors(table.path):
            table.attach(self.database)
            self.database.execute(
                f"SET preserve_insertion_order={keep_ids}; "
                f"INSERT INTO plays SELECT {', '.join(expressions)} FROM {table.source} "
                f"WHERE if({session_id} IS NULL, {skip_blank_row}, true)"
            )

    def iterate_in_hash_order(self) -> Iterator[PlayChunk]:
        """Yield the sessions in a pseudo-random order that depends only on their ids."""
        return self._fetch_chunks(
            f"SELECT * EXCLUDE {SESSION} FROM plays ORDER BY session, position"
        )

    def iterate_in_input_order(self) -> Iterator[PlayChunk]:
        """Yield the sessions in the order of their first row that was inserted with `keep_ids`."""
        return self._fetch_chunks(f"""
            SELECT plays.* FROM plays LEFT JOIN (
                SELECT session, min(rowid) AS first_row FROM plays
                WHERE {SESSION} IS NOT NULL GROUP BY ALL
            ) USING (session) ORDER BY first_row NULLS FIRST, session, position""")

    def reject_rows(self, chunk: PlayChunk, is_invalid: Array, cause: str) -> None:
        """Raise for the first invalid row, if any, and name its files and session.

        `cause` may contain the fields ``{position}`` and ``{length}``.
        """
        if not is_invalid.any():
            return
        row = {name: chunk[name][is_invalid.argmax()] for name in ("session", "position", "length")}
        matches = []
        for table in self.sources:
            id_sql = build_id_sql(table, SESSION)
            rows = table.fetch(
                f"{id_sql} AS matched_id", f"WHERE hash({id_sql}) = {row['session']} LIMIT 1"
            )
            matches += [(str(table.path), session_id) for session_id in rows["matched_id"]]
        paths = " and ".join(dict.fromkeys(path for path, _ in matches[:2]))
        raise MsafSkipError(f"{paths}: session {matches[0][1]} {cause.format(**row)}")

    def _fetch_chunks(self, query: str) -> Iterator[PlayChunk]:
        with translate_duckdb_errors(self.sources[0].path):
            result = self.database.execute(f"SET preserve_insertion_order=true; {query}")
            rows = result.fetch_df_chunk(_VECTORS_PER_CHUNK)
            while len(rows):
                chunk = PlayChunk(rows)
                is_too_long = chunk.broadcast_to_rows(chunk.session_lengths > MAX_SESSION_LENGTH)
                self.reject_rows(chunk, is_too_long, f"has over {MAX_SESSION_LENGTH:,} plays")
                self.reject_rows(chunk, chunk.position_deltas == 0, "has position {position} twice")
                next_rows = result.fetch_df_chunk(_VECTORS_PER_CHUNK)
                # The last session may continue in `next_rows`.
                end = chunk.session_starts[-1] if len(next_rows) else len(rows)
                if end:
                    yield PlayChunk(rows[:end])
                rows = pd.concat([rows[end:], next_rows]) if len(next_rows) else next_rows


@dataclass
class SessionLog:
    """A re-iterable file of batches. Each session's history is the first half of its plays.

    Attributes
    ----------
    path : Path
        The first input, which error messages name.
    header_schema : InputSchema
        The columns that the inputs have, including empty ones.
    """

    path: Path
    batch_file: Path
    header_schema: InputSchema
    session_count: int = 0
    batch_count: int = 0
    single_play_count: int = 0
    incomplete_count: int = 0
    nonempty_columns: set[str] = field(default_factory=set)

    @property
    def schema(self) -> InputSchema:
        """The columns that have at least one value."""
        columns = [name for name in self.header_schema.columns if name in self.nonempty_columns]
        return InputSchema(columns, _TRACK in self.nonempty_columns)

    @property
    def notes(self) -> list[str]:
        counts = {
            "Sessions of one play (excluded)": self.single_play_count,
            "Sessions with missing rows (included)": self.incomplete_count,
        }
        return [f"{label}: {count:,}." for label, count in counts.items() if count]

    def __iter__(self) -> Iterator[SessionBatch]:
        schema = self.schema
        with self.batch_file.open("rb") as stream:
            for _ in range(self.batch_count):
                session_indices, stacked_codes = np.load(stream), np.load(stream)
                track_keys = np.load(stream) if self.header_schema.track_ids else None
                codes = dict(zip(self.header_schema.columns, stacked_codes, strict=True))
                yield SessionBatch(
                    session_indices,
                    {name: codes[name] for name in schema.columns},
                    track_keys if schema.track_ids else None,
                    stacked_codes.shape[2] // 2,
                )

    def append_chunk(self, chunk: PlayChunk) -> None:
        """Write the sessions of `chunk` that have at least two plays."""
        columns, has_tracks = self.header_schema.columns, self.header_schema.track_ids
        is_usable = chunk.session_lengths > 1
        session_indices = self.session_count + is_usable.cumsum() - 1
        self.session_count += int(is_usable.sum())
        self.single_play_count += int((~is_usable).sum())
        gap_counts = chunk.sum_by_session(chunk.has_length_mismatch | (chunk.position_deltas > 1))
        self.incomplete_count += int((gap_counts[is_usable] > 0).sum())
        codes = np.stack([chunk[name] for name in columns])
        self.nonempty_columns |= {name for name in columns if (chunk[name] != MISSING_CODE).any()}
        if has_tracks and (chunk[_TRACK] != NO_TRACK_KEY).any():
            self.nonempty_columns.add(_TRACK)
        with translate_os_errors(self.batch_file, "written"), self.batch_file.open("ab") as stream:
            for group, rows, history_length in chunk.group_by_shape(chunk.session_lengths // 2):
                if history_length:
                    np.save(stream, session_indices[group])
                    np.save(stream, codes.take(rows, axis=1))
                    if has_tracks:
                        np.save(stream, chunk[_TRACK][rows])
                    self.batch_count += 1


@contextmanager
def open_play_table(
    schema: InputSchema, date_format: str | None, thread_count: int = 0
) -> Iterator[PlayTable]:
    """Yield an empty `PlayTable` in a temporary database."""
    with open_database(_MEMORY_GB, thread_count) as database:
        code_columns = ", ".join(f"{name} TINYINT" for name in schema.columns)
        database.execute(
            f"CREATE TABLE plays (session UBIGINT, {SESSION} VARCHAR, position INTEGER, "
            f"length INTEGER, {_TRACK} UBIGINT, {code_columns})"
        )
        yield PlayTable(database, schema, date_format)


@contextmanager
def open_session_log(
    logs: TableSource, options: TrainingOptions | None = None
) -> Iterator[SessionLog]:
    """Yield the sessions of `logs`. They can be read only within the block."""
    options = options or TrainingOptions()
    tables, export_files = partition_logs(logs)
    if export_files:
        export = read_export(
            export_files, gap_minutes=options.gap_minutes, skip_seconds=options.skip_seconds
        )
        tables.append(open_derived_frame(export, export_files[0]))
    schema = _infer_schema(tables, options.ignore)
    with tempfile.TemporaryDirectory(prefix="msaf_skip_") as directory:
        log = SessionLog(tables[0].path, Path(directory, "batches"), schema)
        with open_play_table(schema, options.date_format, options.thread_count) as plays:
            for table in tables:
                plays.insert_rows(table)
            for chunk in plays.iterate_in_hash_order():
                log.append_chunk(chunk)
        if not log.session_count:
            raise MsafSkipError(f"{log.path}: no session has two plays or more")
        yield log


def open_derived_frame(frame: pd.DataFrame, path: Path) -> Table:
    """Open a DataFrame of plays that was derived from `path`, so that errors name that file."""
    return replace(open_frame(frame, (SESSION, POSITION)), path=path)


def _infer_schema(tables: list[Table], ignore: Collection[str]) -> InputSchema:
    """Return the columns that any of `tables` has, except those that `ignore` names."""
    all_headers = chain(TRACK_HEADERS, *(column.headers for column in COLUMNS.values()))
    optional_headers = [name for name in dict.fromkeys(all_headers) if name not in REQUIRED_HEADERS]
    ignored = set(map(normalize_column_name, [ignore] if isinstance(ignore, str) else ignore))
    if unknown := ignored.difference(optional_headers):
        error = make_invalid_choice_error("optional column", min(unknown), optional_headers)
        raise MsafSkipError(f"ignore={min(unknown)} is invalid: {error}")

    def is_available(headers: tuple[str, ...]) -> bool:
        return ignored.isdisjoint(headers) and any(table.find_column(*headers) for table in tables)

    columns = [name for name, column in COLUMNS.items() if is_available(column.headers)]
    return InputSchema(columns, is_available(TRACK_HEADERS))
