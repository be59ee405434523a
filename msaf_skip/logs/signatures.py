"""Compute what logs are compared by: their days and regions, and a sample of their row hashes.

A sample is a bottom-k sketch: the k smallest row hashes of a log. Two logs therefore sample the
same rows from whatever they share. A hash has four fields, from the most significant:

- 1 bit, set for a play that another listener could easily match in the same second: a finish, or
  a skip within the first second. Such rows are sampled only from a small log.
- 12 bits of a multiplicative hash of the position. Being cheap, it excludes nearly all rows of a
  large log before any MD5 is computed.
- 34 bits of the MD5 of the timestamp or id, the track and the position.
- 16 bits of the MD5 of the discriminator: a play, user or session id.

Catalogues store these hashes, so they use none of DuckDB's own, which change between releases.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from msaf_skip.logs.aggregate import Resources
from msaf_skip.logs.inputs import LogFile
from msaf_skip.logs.options import LogOptions
from msaf_skip.logs.schema import (
    ColumnMapping,
    PlayQuery,
    build_clean_group_sql,
    build_clean_text_sql,
)
from msaf_skip.skips.catalogue import quote_group
from msaf_skip.skips.catalogue_header import LogSignature, RegionsByDay, RowSample
from msaf_skip.skips.histogram import PlayOutcome
from msaf_skip.tables.sql import Connection, open_cursor, translate_duckdb_errors

SAMPLE_SIZE = 2048
DISCRIMINATOR_BITS = 16
LOW_ENTROPY_FLAG = 1 << 62

_BUCKET_COUNT, _BUCKET_SHIFT = 4096, 50
_NO_LIMIT = (1 << 63) - 1
_TARGET_CANDIDATE_COUNT = 4 * SAMPLE_SIZE
# On the high side, since too low a row count costs less than a second scan.
_TEXT_BYTES_PER_ROW = 200
_SMALL_LOG_BYTES = 1 << 20
# A log may repeat a few rows. A column with more duplicates does not identify plays.
_MIN_UNIQUE_ID_FRACTION = 0.9


class DayChecksum(NamedTuple):
    """A digest of one day's counts. The digests of a day's shards add up to that of the day."""

    play_count: int
    checksum: int


@dataclass(frozen=True)
class LogScan:
    """A log's signature and, if its days were read in full, each day's checksum."""

    signature: LogSignature = field(default_factory=LogSignature)
    checksums: dict[str, DayChecksum] | None = None


def scan_log(
    log: LogFile,
    options: LogOptions,
    resources: Resources,
    checksum_groups: Sequence[str] | None,
    with_sample: bool = True,
) -> LogScan:
    """Sample a log's rows or, if they have no timestamp and no id, read all of its days.

    With `checksum_groups`, also compute each day's checksum over those group columns.
    """
    if log.format.history_builder or log.format.is_curve or not log.tables:
        return LogScan()
    groups = log.format.list_standard_groups(log.tables[0], options)
    by = list(dict.fromkeys([*groups, *(checksum_groups or ())]))
    query = log.format.build_query(log.tables, options, by, with_identity=with_sample)
    mapping = query.mapping
    assert mapping
    if not (mapping.identity or "date" in groups):
        return LogScan()
    # Opening a database with memory and thread limits takes longer than scanning a small log.
    connection = open_cursor(log.path) if log.size < _SMALL_LOG_BYTES else resources.open_database()
    with connection as database, translate_duckdb_errors(log.path):
        query.attach(database)
        if mapping.identity and (sample := _sample_rows(database, log, mapping, groups)):
            days, _ = _read_days(database, "candidates", groups, "0")
            return LogScan(LogSignature(days, sample))
        checksum = "0" if checksum_groups is None else _build_checksum_sql(query, checksum_groups)
        days, checksums = _read_days(database, f"({query.sql})", groups, checksum)
        return LogScan(LogSignature(days), None if checksum_groups is None else checksums)


def merge_signatures(signatures: Iterable[LogSignature]) -> list[LogSignature]:
    """Return the signatures of the union of some logs: one for each kind of sample among them."""
    by_kind: dict[object, list[LogSignature]] = defaultdict(list)
    for signature in signatures:
        if (sample := signature.sample) or signature.days:
            by_kind[sample and (sample.key, sample.discriminator)].append(signature)
    return [
        LogSignature(
            merge_days(signature.days for signature in members),
            _merge_samples([signature.sample for signature in members if signature.sample]),
        )
        for members in by_kind.values()
    ]


def merge_days(day_maps: Iterable[RegionsByDay]) -> RegionsByDay:
    merged: RegionsByDay = {}
    for days in day_maps:
        for day, regions in days.items():
            earlier = merged.get(day, regions)
            merged[day] = sorted({*earlier, *regions}) if earlier and regions else []
    return merged


def hash_history_plays(logs: Sequence[LogFile]) -> list[int]:
    """Return the sorted hashes of all plays of a personal export."""
    tables = [table for log in logs for table in log.tables]
    assert logs[0].format.history_builder
    with open_cursor(logs[0].path) as cursor:
        for table in tables:
            table.attach(cursor)
        rows = cursor.execute(
            "SELECT DISTINCT md5_number_lower(concat(ts, track_id, ms_played)) >> 12 "
            f"FROM ({logs[0].format.history_builder(tables)}) WHERE ts IS NOT NULL ORDER BY 1"
        ).fetchall()
    return [play_hash for (play_hash,) in rows]


def _sample_rows(
    database: Connection, log: LogFile, mapping: ColumnMapping, groups: Sequence[str]
) -> RowSample | None:
    """Return None if the timestamps turn out to be dates, and no id is unique."""
    assert mapping.identity
    bucket_limit = _select_candidates(database, log, mapping, groups)
    ((has_times, has_unique_ids),) = database.execute(
        f"""SELECT
            bool_or(epoch % 3600 <> 0) OR count(DISTINCT epoch) > count(DISTINCT epoch // 86400),
            count(DISTINCT identifier) > {_MIN_UNIQUE_ID_FRACTION} * count(identifier)
        FROM candidates"""
    ).fetchall()
    id_kind = mapping.identity.id_kind
    if id_kind == "id" and not has_unique_ids:
        id_kind = "session"
    if has_times:
        key, key_column = "timestamp", "epoch"
    elif has_unique_ids and id_kind in ("id", "row_id"):
        key, key_column = id_kind, "identifier"
    else:
        return None
    discriminator = None if id_kind == "row_id" else id_kind  # An export may renumber its rows
    fields = [
        "0" if key == "id" else f"if(is_low_entropy, {LOW_ENTROPY_FLAG}, 0)",
        f"(bucket << {_BUCKET_SHIFT})",
        f"""((md5_number_lower(concat_ws('|', {key_column}, track_id, position_ms))
            >> {64 - _BUCKET_SHIFT + DISCRIMINATOR_BITS})::BIGINT << {DISCRIMINATOR_BITS})""",
    ]
    if discriminator:
        fields.append(
            f"(md5_number_lower(coalesce(identifier, '')) >> {64 - DISCRIMINATOR_BITS})::BIGINT"
        )
    limit = _NO_LIMIT if bucket_limit == _BUCKET_COUNT else bucket_limit << _BUCKET_SHIFT
    hashes, times = (
        database.execute(
            f"""SELECT row_hash, coalesce(min(epoch), 0) AS epoch FROM (
                SELECT {" + ".join(fields)} AS row_hash, epoch
                FROM candidates WHERE {key_column} IS NOT NULL
            ) WHERE row_hash < {limit} GROUP BY 1 ORDER BY 1 LIMIT {SAMPLE_SIZE + 1}"""
        )
        .fetchnumpy()
        .values()
    )
    sample = RowSample(key, discriminator, limit, hashes, times=times if has_times else None)
    return _truncate_sample(sample)


def _select_candidates(
    database: Connection, log: LogFile, mapping: ColumnMapping, groups: Sequence[str]
) -> int:
    """Copy the rows of the lowest buckets to the table `candidates`. Return the bucket count."""
    query = mapping.build_query()
    row_count = log.size // _TEXT_BYTES_PER_ROW
    if query.is_parquet or log.is_in_memory:
        ((row_count,),) = database.execute(f"SELECT count(*) FROM ({query.sql})").fetchall()
    bucket_limit = -(-_BUCKET_COUNT * _TARGET_CANDIDATE_COUNT // max(row_count, 1))
    while True:
        bucket_limit = min(bucket_limit, _BUCKET_COUNT)
        # The sort packs the few selected rows into full vectors, which nearly halves the time.
        query = mapping.build_query(
            f"WHERE {_build_bucket_sql(mapping.position)} < {bucket_limit} ORDER BY _position"
        )
        ((high_entropy_count, candidate_count),) = database.execute(
            f"""CREATE OR REPLACE TEMP TABLE candidates AS SELECT
                {build_clean_text_sql("track_id")} AS track_id, position_ms, epoch, plays,
                {build_clean_text_sql("identifier")} AS identifier,
                {_build_bucket_sql("position_ms")} AS bucket,
                outcome = {PlayOutcome.FINISH} OR position_ms < 1000 AS is_low_entropy
                {"".join(f", {group}" for group in groups)}
            FROM ({query.sql});
            SELECT count(*) FILTER (NOT is_low_entropy), count(*) FROM candidates"""
        ).fetchall()
        # If positions are whole seconds, the lowest buckets may hold none of them.
        is_enough = high_entropy_count >= SAMPLE_SIZE // 2 or candidate_count > 256 * SAMPLE_SIZE
        if is_enough or bucket_limit == _BUCKET_COUNT:
            return bucket_limit
        bucket_limit *= 16


def _build_bucket_sql(position_ms: str) -> str:
    position = f"try_cast({position_ms} AS INTEGER)::BIGINT"
    return f"((({position} * 2654435761 + 1013904223) >> 20) & {_BUCKET_COUNT - 1})"


def _merge_samples(samples: Sequence[RowSample]) -> RowSample | None:
    if not samples:
        return None
    limit = min(sample.limit for sample in samples)
    hashes, indices = np.unique(
        np.concatenate([sample.hashes for sample in samples]), return_index=True
    )
    times = [sample.times for sample in samples if sample.times is not None]
    is_kept = hashes < limit
    kept_times = np.concatenate(times)[indices][is_kept] if times else None
    return _truncate_sample(
        replace(samples[0], limit=limit, hashes=hashes[is_kept], times=kept_times)
    )


def _truncate_sample(sample: RowSample) -> RowSample:
    """Keep at most `SAMPLE_SIZE` hashes, and set the period of those."""
    limit = sample.limit
    if len(sample.hashes) > SAMPLE_SIZE:
        limit = int(sample.hashes[SAMPLE_SIZE]) >> DISCRIMINATOR_BITS << DISCRIMINATOR_BITS
    is_kept = sample.hashes < limit
    times = None if sample.times is None else sample.times[is_kept]
    period = (int(times.min()), int(times.max())) if times is not None and times.size else None
    return replace(sample, limit=limit, hashes=sample.hashes[is_kept], period=period, times=times)


def _build_checksum_sql(query: PlayQuery, groups: Sequence[str]) -> str:
    """Return a row's term of a checksum. It is never stored, so DuckDB's own hash will do."""
    keys = ["trim(track_id::VARCHAR)", "start_ms", "outcome"]
    keys += [f"upper({quote_group(name)})" for name in groups if name != "date"]
    term = f"(hash(hash({', '.join(keys)})) >> 16)::BIGINT"
    return term if query.is_unweighted else f"{term} * plays::HUGEINT"


def _read_days(
    database: Connection, source: str, groups: Sequence[str], checksum: str
) -> tuple[RegionsByDay, dict[str, DayChecksum]]:
    if "date" not in groups:
        return {}, {}
    regions = "[]"
    if "region" in groups:
        regions = f"list_sort(list(DISTINCT {build_clean_group_sql('region')}))"
    rows = database.execute(
        f"""SELECT date::VARCHAR, {regions}, sum(plays), sum(checksum) FROM (
            SELECT {", ".join(groups)}, sum(plays) AS plays, sum({checksum}) AS checksum
            FROM {source} WHERE date IS NOT NULL GROUP BY ALL
        ) GROUP BY date HAVING sum(plays) > 0 ORDER BY date"""
    ).fetchall()
    return (
        {day: day_regions for day, day_regions, _, _ in rows},
        {day: DayChecksum(play_count, total) for day, _, play_count, total in rows},
    )
