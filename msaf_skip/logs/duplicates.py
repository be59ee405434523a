"""The rules by which each play is counted once. Each function returns the conflicts it finds.

1. A changed log at a counted path conflicts with its earlier version.
2. Logs whose rows have a timestamp or an id conflict if their row samples overlap.
3. Otherwise, a log conflicts with an earlier run's log that has one of its days and regions.
4. Within one run, such logs are shards, unless one's counts for a day equal those of others.

Undated logs are subject to the first rule only.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from msaf_skip.errors import format_truncated_list
from msaf_skip.logs.inputs import LogFile, hash_file_name
from msaf_skip.logs.options import LogOptions
from msaf_skip.logs.signatures import (
    DISCRIMINATOR_BITS,
    LOW_ENTROPY_FLAG,
    DayChecksum,
    merge_days,
)
from msaf_skip.skips.catalogue_header import CountedLog, LogSignature, RegionsByDay, RowSample
from msaf_skip.util.types import Array

# Different listeners can end the same track at the same position in the same second.
_COINCIDENT_FRACTION = 0.01
_CERTAIN_FRACTION = 0.9
_MIN_ROWS_TO_IGNORE_IDS = 20
_MAX_SUBSET_SUM_COUNT = 4096
_AS_NEW_ADVICE = "if it holds other plays, set as_new=True"


@dataclass(frozen=True)
class Conflict:
    """Plays that would be counted twice.

    `replaceable` has the content hashes of the counted logs whose removal resolves the conflict.
    It is empty if `overwrite=True` must not resolve it.
    """

    message: str
    replaceable: frozenset[str] = frozenset()


def find_option_conflicts(
    logs: Sequence[LogFile], counted: Mapping[str, CountedLog], options: LogOptions
) -> Iterator[Conflict]:
    for log in logs:
        if (record := counted.get(log.content_hash)) and record.options != options.to_dict():
            yield Conflict(
                f"{log.path}: is already counted, with other options "
                f"({record.options or 'the defaults'}); to count it again, set overwrite=True",
                frozenset([log.content_hash]),
            )


def find_earlier_versions(
    logs: Sequence[LogFile], counted: Mapping[str, CountedLog], input_hashes: Collection[str]
) -> Iterator[tuple[LogFile, frozenset[str]]]:
    """Yield each log that has the path of counted logs, with the content hashes of those."""
    by_path: dict[str, set[str]] = defaultdict(set)
    for content_hash, record in counted.items():
        for path_hash in record.path_hashes:
            by_path[path_hash].add(content_hash)
    for log in logs:
        # Format 1 has only file names. A log that is still among the inputs is another file.
        versions = by_path[hash_file_name(log.path)].difference(input_hashes)
        versions = versions.union(*(by_path[path_hash] for path_hash in log.path_hashes))
        if versions:
            yield log, frozenset(versions)


def find_path_conflicts(
    logs: Sequence[LogFile],
    counted: Mapping[str, CountedLog],
    input_hashes: Collection[str],
    as_new: bool,
) -> Iterator[Conflict]:
    for log, versions in find_earlier_versions(logs, counted, input_hashes):
        if log.format.is_curve:
            yield Conflict(
                f"{log.path}: a video of this name is already counted; set video_id= to name "
                "another, or overwrite=True to replace its curve",
                versions,
            )
        elif as_new:
            continue
        elif len(versions) > 1:
            yield Conflict(
                f"{log.path}: has the name of {len(versions)} counted logs; if it is a new version "
                f"of one, count them all into a new catalogue; {_AS_NEW_ADVICE}"
            )
        else:
            yield Conflict(
                f"{log.path}: has changed since it was counted; to replace the earlier counts, "
                f"set overwrite=True; {_AS_NEW_ADVICE}",
                versions,
            )


def find_history_conflicts(
    name: str, play_hashes: Collection[int], counted: Mapping[str, CountedLog]
) -> Iterator[Conflict]:
    """Compare the plays of a personal export with the stored hashes of each counted export."""
    hash_set = set(play_hashes)
    for record in counted.values():
        if hash_set.intersection(record.history_hashes):
            yield Conflict(
                f"{name}: repeats plays of a history that is already counted; to replace that "
                "history, set overwrite=True",
                _list_partition_members(record, counted),
            )


def find_unverifiable_conflicts(name: str, counted: Mapping[str, CountedLog]) -> Iterator[Conflict]:
    """For a log with row hashes: report logs that lost theirs in a copy, and have no days."""
    if any(record.is_unverifiable for record in counted.values()):
        yield Conflict(
            f"{name}: cannot be compared with the logs that were copied from another catalogue; "
            f"add it to that catalogue or, {_AS_NEW_ADVICE}"
        )


def find_earlier_run_conflicts(
    name: str,
    signature: LogSignature,
    counted: Mapping[str, CountedLog],
    as_new: bool,
    vacated_days: Collection[str] = (),
) -> Iterator[Conflict]:
    """Compare new logs with those of earlier runs.

    `vacated_days` are the days of the logs that this run takes out. Their replacements may have
    those days although other shards of them are counted.
    """
    for record in counted.values():
        for earlier in record.signatures:
            shared_day = _find_shared_day(signature.days, earlier.days, vacated_days)
            is_superset = _has_all_days(signature.days, earlier.days)
            if has_shared_rows(signature, earlier, as_new):
                assert signature.sample and earlier.sample
                is_superset &= _compute_containment(earlier.sample, signature.sample) > 0.5
                cause = "has rows of a log that is already counted"
                advice = _format_overlap_advice(has_shared_rows(signature, earlier, as_new=True))
            elif shared_day and not (as_new or is_decided_by_rows(signature, earlier)):
                cause, advice = f"has plays of {shared_day}, already counted", _AS_NEW_ADVICE
            else:
                continue
            members = _list_partition_members(record, counted)
            if is_superset and len(members) == 1:
                replacement = "to replace the earlier log, set overwrite=True"
                yield Conflict(f"{name}: {cause}; {replacement}; {advice}", members)
            else:
                replacement = "to replace earlier logs, name them with remove="
                yield Conflict(f"{name}: {cause}; {replacement}; {advice}")


def _find_same_path_pairs(logs: Sequence[LogFile]) -> Iterator[tuple[LogFile, LogFile]]:
    """Yield the logs of one run whose paths differ only in their suffix."""
    first_by_path: dict[str, LogFile] = {}
    for log in logs:
        if log.path_hashes and not log.format.history_builder:
            first = first_by_path.setdefault(log.path_hashes[0], log)
            if first is not log:
                yield log, first


def find_same_run_conflicts(
    logs: Sequence[LogFile],
    signatures: Sequence[LogSignature],
    accepted: Collection[str],
    as_new: bool,
) -> Iterator[Conflict]:
    """Compare one run's logs by path and by rows. Those in `accepted` were compared before."""

    def is_new_pair(*pair: LogFile) -> bool:
        return any(log.content_hash not in accepted for log in pair)

    for log, other in [] if as_new else _find_same_path_pairs(logs):
        if is_new_pair(log, other):
            yield Conflict(
                f"{log.path}: may be {other.path} in another format; give one or, {_AS_NEW_ADVICE}"
            )
    for first, second in _find_candidate_pairs(signatures):
        log, other = logs[second], logs[first]
        if is_new_pair(log, other) and has_shared_rows(
            signatures[second], signatures[first], as_new
        ):
            is_certain = has_shared_rows(signatures[second], signatures[first], as_new=True)
            advice = _format_overlap_advice(is_certain)
            yield Conflict(f"{log.path}: has rows of {other.path}; {advice}")


def find_equal_day_conflicts(
    logs: Sequence[LogFile],
    checksums: Sequence[Mapping[str, DayChecksum]],
    accepted: Collection[str],
) -> Iterator[Conflict]:
    """Find a log whose counts for a day equal another's, or the sum of several others'."""
    entries_by_day: dict[str, list[tuple[DayChecksum, int]]] = defaultdict(list)
    for index, log_checksums in enumerate(checksums):
        for day, checksum in log_checksums.items():
            entries_by_day[day].append((checksum, index))
    for day, entries in sorted(entries_by_day.items()):
        for index, others in _find_subset_sums(entries):
            if any(logs[member].content_hash not in accepted for member in (index, *others)):
                names = format_truncated_list(logs[other].path for other in others)
                yield Conflict(
                    f"{logs[index].path}: its counts for {day} equal those of {names}; give each "
                    f"play once or, {_AS_NEW_ADVICE}"
                )


def is_decided_by_rows(*signatures: LogSignature) -> bool:
    """Return whether logs that share no sampled row are known to hold different plays."""
    keys = {signature.sample and signature.sample.key for signature in signatures}
    return keys in ({"timestamp"}, {"id"})


def has_shared_rows(new: LogSignature, earlier: LogSignature, as_new: bool) -> bool:
    """Return whether two logs' samples share more rows than a coincidence explains.

    One shared play id is enough. Without play ids, over 1% of the rows in the period that both
    logs cover must match or, with `as_new`, over 90%.
    """
    if not (new.sample and earlier.sample and new.sample.key == earlier.sample.key):
        return False
    if new.days and earlier.days and not _find_shared_day(new.days, earlier.days):
        return False
    limit = min(new.sample.limit, earlier.sample.limit)
    is_comparable = new.sample.hashes < limit
    if new.sample.times is not None and (period := earlier.sample.period):
        is_comparable &= (period[0] <= new.sample.times) & (new.sample.times <= period[1])
    hashes = new.sample.hashes[is_comparable]
    earlier_hashes = earlier.sample.hashes[earlier.sample.hashes < limit]
    has_same_ids = new.sample.discriminator == earlier.sample.discriminator
    if has_same_ids and new.sample.discriminator == "id" and np.isin(hashes, earlier_hashes).any():
        return True
    ignored_bits = 0 if has_same_ids else DISCRIMINATOR_BITS
    if _count_matches(hashes, earlier_hashes, ignored_bits).fraction == 1:
        return True
    hashes, earlier_hashes = (rows[rows < LOW_ENTROPY_FLAG] for rows in (hashes, earlier_hashes))
    threshold = _CERTAIN_FRACTION if as_new else _COINCIDENT_FRACTION
    if _count_matches(hashes, earlier_hashes, ignored_bits).fraction > threshold:
        return True
    # An export may renumber or pseudonymize its ids.
    matches = _count_matches(hashes, earlier_hashes, DISCRIMINATOR_BITS)
    is_certain = matches.count >= _MIN_ROWS_TO_IGNORE_IDS and matches.fraction > _CERTAIN_FRACTION
    return is_certain and not as_new


@dataclass(frozen=True)
class _Matches:
    count: int
    fraction: float


def _format_overlap_advice(is_certain: bool) -> str:
    advice = "to count both, delete the shared rows"
    return advice if is_certain else f"{advice} or, if they only coincide, set as_new=True"


def _count_matches(hashes: Array, other_hashes: Array, ignored_bits: int) -> _Matches:
    """Count the shared hashes, also as a fraction of the smaller sample."""
    first, second = np.unique(hashes >> ignored_bits), np.unique(other_hashes >> ignored_bits)
    count = len(np.intersect1d(first, second, assume_unique=True))
    return _Matches(count, count / max(min(len(first), len(second)), 1))


def _compute_containment(part: RowSample, whole: RowSample) -> float:
    """Estimate the fraction of the rows of `part` that are in `whole`."""
    hashes = part.hashes[part.hashes < whole.limit] >> DISCRIMINATOR_BITS
    return float(np.isin(hashes, whole.hashes >> DISCRIMINATOR_BITS).mean())


def _find_candidate_pairs(signatures: Sequence[LogSignature]) -> list[tuple[int, int]]:
    """Return the index pairs of samples that share a hash, without comparing every pair."""
    samples = {
        index: signature.sample.hashes >> DISCRIMINATOR_BITS
        for index, signature in enumerate(signatures)
        if signature.sample
    }
    if len(samples) < 2:
        return []
    hashes = np.concatenate(list(samples.values()))
    order = np.argsort(hashes, kind="stable")
    owners = np.repeat(list(samples), [len(sample) for sample in samples.values()])[order]
    is_match = (np.diff(hashes[order]) == 0) & (np.diff(owners) != 0)
    return sorted(
        set(zip(owners[:-1][is_match].tolist(), owners[1:][is_match].tolist(), strict=True))
    )


def _find_subset_sums(
    entries: list[tuple[DayChecksum, int]],
) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Yield the index of each checksum that is the sum of smaller ones, with their indices.

    Among the 12 smallest, every subset is tried. Beyond those, single checksums and the total are.
    """
    subsets: dict[int, tuple[int, ...]] = {0: ()}
    indices: list[int] = []
    total = 0
    for (_, checksum), index in sorted(entries):
        if checksum == total or checksum in subsets:
            yield index, subsets.get(checksum) or tuple(indices)
        if len(subsets) < _MAX_SUBSET_SUM_COUNT:
            subsets |= {value + checksum: (*subset, index) for value, subset in subsets.items()}
        subsets[checksum] = (index,)
        total += checksum
        indices.append(index)


def _find_shared_day(
    days: RegionsByDay, other_days: RegionsByDay, ignored_days: Collection[str] = ()
) -> str | None:
    """Return the first day and region that both have. A log without regions has them all."""
    for day in sorted((days.keys() & other_days.keys()).difference(ignored_days)):
        if not (days[day] and other_days[day]):
            return day
        if regions := set(days[day]).intersection(other_days[day]):
            return f"{day} in {min(regions)!r}"
    return None


def _has_all_days(days: RegionsByDay, other_days: RegionsByDay) -> bool:
    return merge_days([days, other_days]) == days


def _list_partition_members(
    record: CountedLog, counted: Mapping[str, CountedLog]
) -> frozenset[str]:
    return frozenset(
        content_hash
        for content_hash, other in counted.items()
        if other.partition == record.partition
    )
