"""Sum normalized rows in DuckDB, out of core, in this process or on a cluster's workers."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import batched
from pathlib import Path

from msaf_skip import cluster
from msaf_skip.errors import MsafSkipError, format_truncated_list
from msaf_skip.logs.schema import (
    UNKNOWN_OUTCOME,
    DropReason,
    PlayQuery,
    build_clean_text_sql,
    build_validated_sql,
)
from msaf_skip.skips.catalogue import COUNT_COLUMNS, quote_group
from msaf_skip.skips.histogram import BIN_MS, PlayOutcome
from msaf_skip.tables.reader import Table
from msaf_skip.tables.sql import (
    Connection,
    format_reader_arguments,
    open_database,
    quote_sql_string,
    translate_duckdb_errors,
)
from msaf_skip.util.parallel import map_batch

STREAM_ROWS_SQL = f"""
    SELECT * REPLACE (if(outcome = {UNKNOWN_OUTCOME}, {PlayOutcome.STOP}, outcome) AS outcome)
    FROM counts WHERE outcome <= {UNKNOWN_OUTCOME} AND plays <> 0"""
"""The rows of `open_counts` that a catalogue stores."""

_MAX_FILES_PER_QUERY = 32
_TOTAL_LABEL_PATTERN = r"(?i)\s*(grand )?(totals?|sum|summe|gesamt):?\s*"


@dataclass(frozen=True)
class Resources:
    """The limits of one database, and a directory that every worker can write to."""

    scratch_directory: Path
    memory_gb: float
    n_jobs: int

    def open_database(self) -> AbstractContextManager[Connection]:
        return open_database(self.memory_gb, self.n_jobs if self.n_jobs > 0 else None)


def reduce_queries(
    queries: Sequence[PlayQuery], by: Sequence[str], resources: Resources
) -> Sequence[PlayQuery]:
    """Sum batches of logs into files, until few enough are left for one query.

    A cluster does all of the reading, in about two batches per worker.
    """
    worker_count = len(cluster.get_worker_threads())
    batch_size = _MAX_FILES_PER_QUERY
    if worker_count:
        batch_size = min(-(-len(queries) // (2 * worker_count)), batch_size)
    is_first_pass = True
    while len(queries) > _MAX_FILES_PER_QUERY or (worker_count and queries and is_first_pass):
        count_batch = partial(_count_batch, by=by, resources=resources)
        batches = list(batched(queries, batch_size, strict=False))
        partial_sums = map_batch(count_batch, batches, title="Counting plays", n_jobs=1)
        if not is_first_pass:  # The inputs of a later pass are our own temporary files
            for query in queries:
                query.path.unlink()
        queries, batch_size, is_first_pass = partial_sums, _MAX_FILES_PER_QUERY, False
    return queries


@contextmanager
def open_counts(
    queries: Sequence[PlayQuery], by: Sequence[str], resources: Resources
) -> Iterator[Connection]:
    """Yield a database whose view `sums` adds up the rows, and whose view `counts` validates them.

    Track ids become an ENUM first: grouping and sorting integers takes half the time that text
    does, which more than pays for reading the ids twice.
    """
    with resources.open_database() as database:
        sources = [
            _prepare_source(database, query, by, index) for index, query in enumerate(queries)
        ]
        for index, (query, source) in enumerate(zip(queries, sources, strict=True)):
            with translate_duckdb_errors(query.path):
                database.execute(
                    f"CREATE TABLE ids{index} AS SELECT raw, {build_clean_text_sql('raw')} AS id "
                    f"FROM (SELECT DISTINCT track_id AS raw FROM ({source}))"
                )
        ids = " UNION ALL ".join(f"SELECT id FROM ids{index}" for index in range(len(queries)))
        columns = ", ".join([*map(quote_group, by), *COUNT_COLUMNS])
        encoded_rows = " UNION ALL ".join(
            f"SELECT id AS track_id, {columns}, {_build_partition_sql(query.partition)} "
            f"FROM ({source}) "
            f"LEFT JOIN (SELECT raw, id::track AS id FROM ids{index}) ON track_id = raw"
            for index, (query, source) in enumerate(zip(queries, sources, strict=True))
        )
        is_unweighted = all(query.is_unweighted and query.is_parquet for query in queries)
        partitions = {query.partition for query in queries}
        only_partition = partitions.pop() if len(partitions) == 1 else None
        with translate_duckdb_errors(format_truncated_list([query.path for query in queries], 1)):
            database.execute(
                f"CREATE TYPE track AS ENUM (SELECT DISTINCT id FROM ({ids} UNION ALL SELECT '') "
                "WHERE id IS NOT NULL ORDER BY id)"
            )
            _create_sum_view(database, "sums", encoded_rows, by, is_unweighted, only_partition)
            database.execute(f"CREATE VIEW counts AS {build_validated_sql('sums', by)}")
        yield database


def _count_batch(batch: Sequence[PlayQuery], by: Sequence[str], resources: Resources) -> PlayQuery:
    # A new name for each attempt, since a worker may have died during the last one.
    file = resources.scratch_directory / f"{uuid.uuid4().hex}.parquet"
    with open_counts(batch, by, resources) as database, translate_duckdb_errors(file.parent):
        database.execute(
            "COPY (SELECT * REPLACE (track_id::VARCHAR AS track_id) FROM sums) "
            f"TO {quote_sql_string(str(file))}"
        )
    source = f"read_parquet({format_reader_arguments(file)})"
    return PlayQuery([Table(file, source, {})], f"FROM {source}")


def _prepare_source(database: Connection, query: PlayQuery, by: Sequence[str], index: int) -> str:
    """Return SQL that is cheap to run twice. Text is parsed once, and summed as it is read."""
    if query.is_parquet:
        return query.sql
    view = f"log{index}"
    with translate_duckdb_errors(query.path):
        query.attach(database)
        _create_sum_view(database, view, query.sql, by, query.is_unweighted, query.partition)
        _mark_total_row(database, f"{view}_stored")
    ((ambiguous_count,),) = database.execute(
        f"SELECT sum(plays) FROM {view} WHERE outcome = {DropReason.AMBIGUOUS_NUMBER}"
    ).fetchall()
    if ambiguous_count:
        raise MsafSkipError(
            f"{query.path}: {ambiguous_count:,} rows have a number such as 1.234, whose mark may "
            "group thousands; set decimal_mark="
        )
    return f"FROM {view}"


def _mark_total_row(database: Connection, table: str) -> None:
    """Tell a spreadsheet's sum from a track named Total: it is one row, and the longest play."""
    database.execute(
        f"""UPDATE {table} SET outcome = {DropReason.TOTAL} WHERE track_id IN (
            SELECT track_id FROM {table} GROUP BY ALL
            HAVING count(*) = 1 AND sum(plays) IN (1, (SELECT sum(plays) / 2 FROM {table}))
                AND max(start_ms) = (SELECT max(start_ms) FROM {table})
                AND regexp_full_match(track_id::VARCHAR, {quote_sql_string(_TOTAL_LABEL_PATTERN)})
            )"""
    )


def _create_sum_view(
    database: Connection,
    view: str,
    rows: str,
    by: Sequence[str],
    is_unweighted: bool,
    only_partition: int | None,
) -> None:
    """Constant columns are neither hashed nor stored. The view adds them back."""
    keys = ", ".join(["track_id", *map(quote_group, by), "outcome", "start_ms", "duration_ms"])
    varying = ("" if is_unweighted else ", span_ms") + (", part" if only_partition is None else "")
    span, plays = (BIN_MS, "count(*)") if is_unweighted else ("span_ms", "sum(plays)::BIGINT")
    database.execute(
        f"""CREATE TABLE {view}_stored AS
            SELECT {keys}{varying}, {plays} AS plays FROM ({rows}) GROUP BY ALL;
        CREATE VIEW {view} AS
            SELECT {keys}, {span} AS span_ms, plays, {_build_partition_sql(only_partition)}
            FROM {view}_stored"""
    )


def _build_partition_sql(partition: int | None) -> str:
    return "part" if partition is None else f"{partition}::BIGINT AS part"
