"""Plan a catalogue's next state: which logs are new, and which stored counts stay.

A catalogue stores the counts of each run, or of each of a few small logs, as a partition. A log is
taken out by dropping its partition and counting that partition's other logs again.
"""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from msaf_skip.errors import MsafSkipError, format_truncated_list
from msaf_skip.logs import duplicates
from msaf_skip.logs.aggregate import Resources
from msaf_skip.logs.duplicates import Conflict
from msaf_skip.logs.formats import SERVICE_FORMATS
from msaf_skip.logs.inputs import (
    Events,
    LogFile,
    OpenedLogs,
    find_logs,
    hash_file_name,
    hash_frame,
    hash_log_file,
    hash_log_path,
    split_events,
)
from msaf_skip.logs.options import LogOptions
from msaf_skip.logs.schema import PlayQuery
from msaf_skip.logs.signatures import LogScan, hash_history_plays, merge_signatures, scan_log
from msaf_skip.skips.catalogue import (
    STANDARD_GROUPS,
    Catalogue,
    is_catalogue,
    open_catalogue,
    select_groups,
)
from msaf_skip.skips.catalogue_header import (
    CatalogueHeader,
    CountedLog,
    LogSignature,
    get_partition_id,
)
from msaf_skip.tables.reader import Table
from msaf_skip.util.files import is_file
from msaf_skip.util.parallel import map_batch

# Past these limits, a partition for each log would multiply the catalogue's size and update time.
_MAX_SEPARATE_LOGS, _MAX_SEPARATE_BYTES = 32, 64 << 20
_MAX_SEPARATE_ROWS = 20_000_000
_STORED_HISTORY_HASH_COUNT = 64

type _Sources = dict[str, CountedLog]


@dataclass(frozen=True)
class UpdateRequest:
    """What to sum.

    Attributes
    ----------
    header : CatalogueHeader
        Gives the groups and the minimum of the result.
    earlier : Catalogue or None
        The catalogue to add to.
    removed : set of str
        The content hashes of the logs to take out of it.
    is_temporary : bool
        Whether the result is discarded after this run, and so needs no signatures.
    """

    inputs: OpenedLogs
    header: CatalogueHeader
    resources: Resources
    earlier: Catalogue | None = None
    removed: frozenset[str] = frozenset()
    overwrite: bool = False
    is_temporary: bool = False


@dataclass(frozen=True)
class UpdatePlan:
    """The queries to sum, and the header of their sum.

    Attributes
    ----------
    file_queries, local_queries : list of PlayQuery
        Those that a cluster's workers can run, and those that only this process can.
    new_partitions : dict
        The logs of each new partition.
    repeated : list of path
        The inputs that were already counted.
    removed_count : int
        How many counted logs were removed or replaced.
    """

    inputs: OpenedLogs
    header: CatalogueHeader
    file_queries: list[PlayQuery]
    local_queries: list[PlayQuery]
    new_partitions: dict[int, list[LogFile]]
    repeated: list[Path]
    removed_count: int


@dataclass(frozen=True)
class _Selection:
    """The inputs that remain to be counted, given the stored logs that are `kept`."""

    kept: _Sources
    catalogues: list[tuple[Catalogue, _Sources]]
    partitions: dict[int, list[LogFile]]
    repeated: list[Path]

    @property
    def logs(self) -> list[LogFile]:
        return [log for logs in self.partitions.values() for log in logs]

    @property
    def counted(self) -> _Sources:
        """Every log that some catalogue has counted already."""
        return self.kept | {
            content_hash: record
            for _, sources in self.catalogues
            for content_hash, record in sources.items()
        }


def plan_update(request: UpdateRequest) -> UpdatePlan:
    """Return the plan, or raise the first conflict that `overwrite` does not resolve."""
    stored = _read_sources(request.earlier) if request.earlier else {}
    replaced: set[str] = set()
    scans: dict[str, LogScan] = {}
    while True:
        selection = _select_inputs(request, stored, replaced)
        # These need no rows, so a replaced version is known before anything is scanned.
        conflicts = list(_find_record_conflicts(request, selection, stored, replaced))
        if not conflicts:
            _require_whole_partitions(request, selection, stored, replaced)
            queries = _build_log_queries(request, selection)
            scans |= _scan_logs(request, selection, scans.keys())
            conflicts = list(_find_row_conflicts(request, selection, stored, scans))
        if not conflicts:
            removed_count = len(request.removed | replaced)
            return _build_plan(request, selection, stored, scans, queries, removed_count)
        for conflict in conflicts:
            is_stored = conflict.replaceable <= stored.keys() - replaced
            if not (request.overwrite and conflict.replaceable and is_stored):
                raise MsafSkipError(conflict.message)
        replaced.update(*(conflict.replaceable for conflict in conflicts))


def find_logs_to_remove(remove: Events, catalogue: Path, header: CatalogueHeader) -> frozenset[str]:
    """Return their content hashes. A log that was changed or deleted is found by its path."""
    entries, frames = split_events(remove)
    content_hashes = set(map(hash_frame, frames))
    if not content_hashes <= header.sources.keys():
        raise MsafSkipError(f"the DataFrame: is not counted in {catalogue}")
    for entry in entries:
        is_deleted = not os.path.lexists(entry) and "*" not in str(entry)
        for file in [Path(entry)] if is_deleted else find_logs(entry):
            content_hashes |= _find_counted_hashes(file, catalogue, header.sources)
    return frozenset(content_hashes)


def format_log_names(logs: Sequence[LogFile]) -> str:
    return format_truncated_list([log.path for log in logs], 1)


def _read_sources(catalogue: Catalogue) -> _Sources:
    """Return a catalogue's logs. Where its header has no record of their days, its rows may."""
    sources = dict(catalogue.header.sources)
    if "date" in catalogue.by and (catalogue.format_version < 3 or catalogue.header.is_copy):
        days_by_partition = catalogue.read_partition_days()
        for content_hash, record in sources.items():
            days = days_by_partition.pop(record.partition, None)
            signatures = [LogSignature(days)] if days and not record.history_hashes else []
            sources[content_hash] = replace(record, signatures=signatures)
    return sources


def _select_inputs(
    request: UpdateRequest, stored: _Sources, replaced: Collection[str]
) -> _Selection:
    """A log that is `replaced`, unlike a removed one, is counted again if it is an input."""
    dropped = {stored[content_hash].partition for content_hash in (*request.removed, *replaced)}
    kept = {key: record for key, record in stored.items() if record.partition not in dropped}
    seen, catalogues, repeated = set(kept), [], []
    for catalogue in request.inputs.catalogues:
        content_hashes = catalogue.header.sources.keys()
        if content_hashes & request.removed:
            continue
        if content_hashes <= seen:
            repeated.append(catalogue.path)
            continue
        if content_hashes & seen:
            raise MsafSkipError(
                f"{catalogue.path}: some of its logs are already counted, but not all"
            )
        select_groups(request.header.by, catalogue.by, catalogue.path)
        catalogues.append((catalogue, _read_sources(catalogue)))
        seen.update(content_hashes)
    logs = []
    for log in request.inputs.logs:
        if log.content_hash in seen:
            repeated.append(log.path)
        elif log.content_hash not in request.removed:
            seen.add(log.content_hash)
            logs.append(log)
    return _Selection(kept, catalogues, _assign_partitions(logs), repeated)


def _assign_partitions(logs: list[LogFile]) -> dict[int, list[LogFile]]:
    if len(curves := [log for log in logs if log.format.is_curve]) > 1:
        raise MsafSkipError(f"{curves[1].path}: give one video at a time, with its own duration")
    groups = [
        [log for log in logs if log.format is log_format]
        for log_format in SERVICE_FORMATS
        if log_format.history_builder
    ]
    others = [log for log in logs if not log.format.history_builder]
    total_size = sum(log.size for log in others)
    is_small = len(others) <= _MAX_SEPARATE_LOGS and total_size <= _MAX_SEPARATE_BYTES
    groups += [[log] for log in others] if is_small else [others]
    return {get_partition_id(log.content_hash for log in group): group for group in groups if group}


def _find_record_conflicts(
    request: UpdateRequest, selection: _Selection, stored: _Sources, replaced: Collection[str]
) -> Iterator[Conflict]:
    inputs = request.inputs
    records = {
        content_hash: record
        for content_hash, record in (stored | selection.counted).items()
        if content_hash not in replaced and content_hash not in request.removed
    }
    yield from duplicates.find_option_conflicts(inputs.logs, records, inputs.options)
    yield from duplicates.find_path_conflicts(
        [log for log in selection.logs if log.content_hash not in stored],
        records,
        {log.content_hash for log in inputs.logs},
        inputs.options.as_new,
    )


def _require_whole_partitions(
    request: UpdateRequest, selection: _Selection, stored: _Sources, replaced: Collection[str]
) -> None:
    recounted = [log.content_hash for log in selection.logs]
    lost = stored.keys() - {*selection.counted, *recounted, *request.removed, *replaced}
    if request.earlier and lost:
        raise MsafSkipError(
            f"{request.earlier.path}: the log to take out was counted together with {len(lost)} "
            "other logs; give those as inputs too, so that they are counted again"
        )


def _build_log_queries(
    request: UpdateRequest, selection: _Selection
) -> tuple[list[PlayQuery], list[PlayQuery]]:
    """Return the queries that a cluster's workers can run, and the others."""
    options, by = request.inputs.options, request.header.by
    partitions = {
        log.content_hash: partition
        for partition, logs in selection.partitions.items()
        for log in logs
    }
    logs = [log for log in selection.logs if log.tables and not log.format.history_builder]
    file_queries: list[PlayQuery] = []
    local_queries: list[PlayQuery] = []
    build_query = partial(_build_log_query, options=options, by=by)
    for log, query in zip(logs, _map_logs(build_query, logs, "Opening logs"), strict=True):
        queries = local_queries if log.is_in_memory else file_queries
        queries.append(replace(query, partition=partitions[log.content_hash]))
    for partition, logs in selection.partitions.items():
        if logs[0].format.history_builder:
            tables = [table for log in logs for table in log.tables]
            query = logs[0].format.build_query(tables, options, by)
            local_queries.append(replace(query, partition=partition))
    return file_queries, local_queries


def _build_log_query(log: LogFile, options: LogOptions, by: Sequence[str]) -> PlayQuery:
    return log.format.build_query(log.tables, options, by)


def _scan_logs(
    request: UpdateRequest, selection: _Selection, scanned: Collection[str]
) -> dict[str, LogScan]:
    """Scan the logs that are not yet `scanned`, unless there will be nothing to compare with."""
    logs, options = selection.logs, request.inputs.options
    pending = [log for log in logs if log.content_hash not in scanned]
    if request.is_temporary and len(logs) + len(selection.catalogues) < 2:
        return {log.content_hash: LogScan() for log in pending}
    groups = None
    if len(request.inputs.logs) > 1 and pending and not options.as_new:
        # From all inputs, so that the checksums of successive selections are comparable.
        groups = [name for name in request.header.by if name not in STANDARD_GROUPS]
        groups += request.inputs.list_shared_groups()
    scan = partial(scan_log, options=options, resources=request.resources, checksum_groups=groups)
    results = _map_logs(scan, pending, "Comparing logs")
    scans = {log.content_hash: result for log, result in zip(pending, results, strict=True)}
    dated = [log for log in pending if scans[log.content_hash].signature.days]
    signatures = [scans[log.content_hash].signature for log in dated]
    if groups is not None and len(logs) > 1 and not duplicates.is_decided_by_rows(*signatures):
        # Logs of mixed kinds are compared by their days, so the sampled ones need checksums too.
        sampled = [log for log in dated if scans[log.content_hash].checksums is None]
        results = _map_logs(partial(scan, with_sample=False), sampled, "Comparing days")
        for log, result in zip(sampled, results, strict=True):
            scans[log.content_hash] = replace(scans[log.content_hash], checksums=result.checksums)
    return scans


def _map_logs[Result](
    function: Callable[[LogFile], Result], logs: Sequence[LogFile], title: str
) -> list[Result]:
    """Apply `function` to files on a cluster's workers, if any, and to DataFrames here."""
    files = [log for log in logs if not log.is_in_memory]
    file_results = iter(map_batch(function, files, title=title, n_jobs=1))
    return [function(log) if log.is_in_memory else next(file_results) for log in logs]


def _find_row_conflicts(
    request: UpdateRequest, selection: _Selection, stored: _Sources, scans: Mapping[str, LogScan]
) -> Iterator[Conflict]:
    as_new, counted = request.inputs.options.as_new, dict(selection.kept)
    for catalogue, sources in selection.catalogues:
        name = str(catalogue.path)
        for record in sources.values():
            yield from duplicates.find_history_conflicts(name, record.history_hashes, counted)
            for signature in record.signatures:
                yield from duplicates.find_earlier_run_conflicts(name, signature, counted, as_new)
        counted |= sources

    vacated_days = {
        day
        for content_hash in stored.keys() - selection.kept.keys()
        for signature in stored[content_hash].signatures
        for day in signature.days
    }
    for members in selection.partitions.values():
        if not (logs := [log for log in members if log.content_hash not in stored]):
            continue
        name, is_history = format_log_names(logs), bool(logs[0].format.history_builder)
        signatures = merge_signatures(scans[log.content_hash].signature for log in logs)
        if is_history and counted:
            yield from duplicates.find_history_conflicts(name, hash_history_plays(logs), counted)
        if not as_new and (is_history or any(signature.sample for signature in signatures)):
            yield from duplicates.find_unverifiable_conflicts(name, counted)
        for signature in signatures:
            yield from duplicates.find_earlier_run_conflicts(
                name, signature, counted, as_new, vacated_days
            )

    logs = selection.logs
    signatures = [scans[log.content_hash].signature for log in logs]
    yield from duplicates.find_same_run_conflicts(logs, signatures, stored, as_new)
    checksums = [scans[log.content_hash].checksums or {} for log in logs]
    yield from duplicates.find_equal_day_conflicts(logs, checksums, stored)


def _build_plan(
    request: UpdateRequest,
    selection: _Selection,
    stored: _Sources,
    scans: Mapping[str, LogScan],
    log_queries: tuple[list[PlayQuery], list[PlayQuery]],
    removed_count: int,
) -> UpdatePlan:
    inputs, sources = request.inputs, dict(selection.kept)
    file_queries, local_queries = map(list, log_queries)
    if request.earlier:
        sources, query = _select_stored_rows(request.earlier, sources)
        local_queries.append(query)
    for catalogue, records in selection.catalogues:
        # One log's counts may be under the minimum, so the partitions are merged.
        partition = get_partition_id(records) if catalogue.header.min_streams > 1 else None
        for content_hash, record in records.items():
            merged = record if partition is None else replace(record, partition=partition)
            sources[content_hash] = merged.omit_row_hashes()
        table = Table(catalogue.path, "", {})
        file_queries.append(PlayQuery([table], catalogue.shown_sql, partition=partition))
    if not (file_queries or local_queries):
        if not (inputs.logs or inputs.catalogues):
            raise MsafSkipError("events must be paths, globs or pandas DataFrames, got none")
        name = format_truncated_list(inputs.files, 1)
        raise MsafSkipError(f"{name}: no plays to count: there are no rows")

    # After `as_new`, a path identifies only the newest log that had it.
    added = [log for log in selection.logs if log.content_hash not in stored]
    input_hashes = {log.content_hash for log in inputs.logs}
    for _, versions in list(duplicates.find_earlier_versions(added, sources, input_hashes)):
        sources |= {version: replace(sources[version], path_hashes=[]) for version in versions}
    for partition, logs in selection.partitions.items():
        sources |= _record_logs(request, partition, logs, scans)
    minimums = [catalogue.header.min_streams for catalogue in inputs.catalogues]
    header = replace(
        request.header, sources=sources, min_streams=max([request.header.min_streams, *minimums])
    )
    return UpdatePlan(
        inputs,
        header,
        file_queries,
        local_queries,
        selection.partitions,
        selection.repeated,
        removed_count,
    )


def _select_stored_rows(earlier: Catalogue, kept: _Sources) -> tuple[_Sources, PlayQuery]:
    """Return the query for the `kept` logs' rows. A large catalogue merges its older partitions."""
    partitions = [record.partition for record in kept.values()]
    dropped = {record.partition for record in earlier.header.sources.values()} - set(partitions)
    rows = f"FROM ({earlier.rows_sql}) WHERE part NOT IN {[-1, *dropped]}"
    # Days share no rows, so merging them would save nothing.
    if kept and "date" not in earlier.by and earlier.count_rows() > _MAX_SEPARATE_ROWS:
        separate = {record.partition for record in kept.values() if record.history_hashes}
        separate.add(partitions[-1])
        oldest = next((key for key in partitions if key not in separate), partitions[-1])
        rows = f"SELECT * REPLACE (if(part IN {[*separate]}, part, {oldest}) AS part) {rows}"
        kept = {
            key: record if record.partition in separate else replace(record, partition=oldest)
            for key, record in kept.items()
        }
    return kept, PlayQuery([Table(earlier.path, "", {})], rows)


def _record_logs(
    request: UpdateRequest, partition: int, logs: list[LogFile], scans: Mapping[str, LogScan]
) -> _Sources:
    options = request.inputs.options.to_dict()
    records = {
        log.content_hash: CountedLog(partition, list(log.path_hashes), options) for log in logs
    }
    if not request.is_temporary:
        history_hashes = hash_history_plays(logs) if logs[0].format.history_builder else []
        records[logs[0].content_hash] = replace(
            records[logs[0].content_hash],
            signatures=merge_signatures(scans[log.content_hash].signature for log in logs),
            history_hashes=history_hashes[:_STORED_HISTORY_HASH_COUNT],
        )
    return records


def _find_counted_hashes(file: Path, catalogue: Path, sources: _Sources) -> set[str]:
    if is_catalogue(file):
        matches = open_catalogue(file).header.sources.keys() & sources.keys()
    elif is_file(file) and file.stat().st_size and (content_hash := hash_log_file(file)) in sources:
        matches = {content_hash}
    else:
        path_hashes = {*hash_log_path(file, catalogue), hash_file_name(file)}
        matches = {key for key, record in sources.items() if path_hashes & {*record.path_hashes}}
        if len(matches) > 1:
            raise MsafSkipError(f"{file}: {len(matches)} counted logs had this name; give the file")
    if not matches:
        raise MsafSkipError(f"{file}: is not counted in {catalogue}")
    return matches
