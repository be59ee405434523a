"""Check that summed counts are plausible, before a catalogue records their logs as counted."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from msaf_skip.errors import MsafSkipError
from msaf_skip.logs.formats import GENERIC
from msaf_skip.logs.options import LogOptions
from msaf_skip.logs.schema import (
    DROP_DESCRIPTIONS,
    INVALID_ROW_REASONS,
    UNKNOWN_OUTCOME,
    DropReason,
)
from msaf_skip.logs.update_plan import UpdatePlan, format_log_names
from msaf_skip.skips.catalogue import quote_group
from msaf_skip.skips.histogram import MAX_OVERRUN_MS, PlayOutcome
from msaf_skip.tables.sql import Connection

type PlayStatistics = Counter[int | str]
"""Play counts by outcome code, and by the name of a condition."""

_ANOMALY_CONDITIONS = {
    # A duration in seconds is a thousandth of the truth. Rewinding seldom doubles a play's length.
    "far_past_end": "start_ms > 2 * duration_ms",
    "at_start": "start_ms < coalesce(duration_ms // 500, 1000)",
    # Players crossfade for up to 12 s.
    "near_end": "start_ms >= duration_ms - least(12000, duration_ms // 10)",
}
# Fewer plays may look anomalous by coincidence.
_MIN_PLAY_COUNT = 20
# Real logs have a few invalid rows and rare reasons. A larger fraction means a misread column.
_MAX_INVALID_FRACTION = 0.1
# In real logs, a few percent of the plays are skipped in the fade-out or state another duration.
_MAX_ANOMALOUS_FRACTION = 0.25
# Many real skips are in the first seconds. A log is cut off if none is before some time in ms,
# though it has skips at so many distinct positions. Royalty reports start at 30 s, and are
# rejected. An earlier cutoff gets a note.
_REJECTED_CUTOFF_MS = 29_000
_CUTOFF_THRESHOLDS = {_REJECTED_CUTOFF_MS: 20, 9_000: 100}


def create_summary(database: Connection, by: Sequence[str]) -> None:
    """Create the table `summary`: `counts` without its bins, and the plays with each anomaly."""
    anomalies = "".join(
        f", sum(if({condition}, plays, 0))::BIGINT AS {name}"
        for name, condition in _ANOMALY_CONDITIONS.items()
    )
    keys = ", ".join(["part", "track_id", *map(quote_group, by), "outcome", "duration_ms"])
    database.execute(
        f"""CREATE TABLE summary AS SELECT {keys}, sum(plays)::BIGINT AS plays,
            count(*) AS row_count, min(start_ms) AS earliest_ms {anomalies}
        FROM counts GROUP BY ALL"""
    )


def compute_statistics(database: Connection, plan: UpdatePlan) -> dict[int, PlayStatistics]:
    """Return the statistics of each new partition, from `summary`."""
    rows = database.execute(
        f"""WITH medians AS (
            SELECT track_id, min(duration_ms) FILTER (2 * running > total) AS median_ms FROM (
                SELECT track_id, duration_ms, sum(sum(plays)) OVER (PARTITION BY track_id) AS total,
                    sum(sum(plays)) OVER (PARTITION BY track_id ORDER BY duration_ms) AS running
                FROM summary WHERE duration_ms IS NOT NULL AND outcome <= {UNKNOWN_OUTCOME}
                GROUP BY track_id, duration_ms
            ) GROUP BY track_id
        )
        SELECT part, outcome, sum(plays), sum(if(duration_ms IS NULL, 0, plays)),
            sum(if(abs(duration_ms - median_ms) > {MAX_OVERRUN_MS}, plays, 0)),
            sum(far_past_end), sum(at_start), sum(near_end), sum(row_count), min(earliest_ms)
        FROM summary LEFT JOIN medians USING (track_id) GROUP BY part, outcome"""
    ).fetchall()
    partitions: dict[int, PlayStatistics] = defaultdict(Counter)
    for partition, outcome, plays, with_duration, *anomalies, row_count, earliest_ms in rows:
        other_duration, far_past_end, at_start, near_end = anomalies
        statistics = partitions[partition]
        statistics[outcome] = plays
        if outcome <= UNKNOWN_OUTCOME or outcome == DropReason.PAST_THE_END:
            statistics.update(
                with_position=plays,
                with_duration=with_duration,
                far_past_end=far_past_end,
                at_start=at_start,
            )
        if outcome <= UNKNOWN_OUTCOME:
            statistics.update(streams=plays, other_duration=other_duration)
        if outcome == PlayOutcome.SKIP:
            statistics.update(late_skips=near_end, skip_rows=row_count)
            statistics.update({f"skips_before_{ms}": earliest_ms < ms for ms in _CUTOFF_THRESHOLDS})
    return {partition: partitions[partition] for partition in plan.new_partitions}


def validate_statistics(plan: UpdatePlan, partitions: dict[int, PlayStatistics]) -> None:
    """Reject logs that were evidently misread, or that have no plays."""
    options, total = plan.inputs.options, sum(partitions.values(), Counter())
    logs = [log for members in plan.new_partitions.values() for log in members]
    # Each partition is also checked alone, so that one bad log cannot hide among good ones.
    subjects = [
        (plan.new_partitions[partition], statistics)
        for partition, statistics in partitions.items()
        if statistics["with_position"] + _count_invalid_rows(statistics) >= _MIN_PLAY_COUNT
    ]
    for members, statistics in [] if options.as_is else [*subjects, (logs, total)]:
        if not any(log.format.is_curve for log in members):
            has_own_reasons = all(log.format is GENERIC for log in members)
            if problem := _diagnose_problem(statistics, options, has_own_reasons):
                raise MsafSkipError(
                    f"{format_log_names(members)}: {problem}; or set as_is=True to count it anyway"
                )
    has_earlier_logs = len(plan.header.sources) > len(logs)
    if logs and not total["streams"] and (count_dropped_rows(total) or not has_earlier_logs):
        causes = _format_causes(count_dropped_rows(total)) or "there are no rows"
        raise MsafSkipError(f"{format_log_names(logs)}: no plays to count: {causes}")


def count_dropped_rows(statistics: PlayStatistics) -> dict[str, int]:
    """Return the number of rows that were not counted, by reason."""
    return {
        description: statistics[reason]
        for reason, description in DROP_DESCRIPTIONS.items()
        if statistics[reason]
    }


def find_cutoff_seconds(statistics: PlayStatistics) -> int | None:
    """Return a time before which the log evidently omits plays."""
    for cutoff_ms, min_row_count in _CUTOFF_THRESHOLDS.items():
        if statistics["skip_rows"] >= min_row_count and not statistics[f"skips_before_{cutoff_ms}"]:
            return cutoff_ms // 1000
    return None


def _diagnose_problem(
    statistics: PlayStatistics, options: LogOptions, has_own_reasons: bool
) -> str | None:
    """Return the most likely misreading, with the option that corrects it."""
    stream_count, finish_count = statistics["streams"], statistics[PlayOutcome.FINISH]
    unknown_count = statistics[UNKNOWN_OUTCOME] if has_own_reasons else 0
    invalid_count = _count_invalid_rows(statistics)
    if 2 * statistics["far_past_end"] > statistics["with_duration"]:
        return (
            "most plays end far past their track's duration; if that is in another unit than the "
            "position, set duration_unit= or unit="
        )
    evidence = (statistics["with_duration"] > 0, finish_count > 0, stream_count >= _MIN_PLAY_COUNT)
    if statistics["at_start"] == statistics["with_position"] and sum(evidence) >= 2:
        return "every play ends at its start; if the positions are in seconds, set unit=s"
    if stream_count and (
        invalid_count > stream_count
        or _exceeds_fraction(invalid_count, stream_count + invalid_count, _MAX_INVALID_FRACTION)
    ):
        invalid_rows: PlayStatistics = Counter(
            {reason: statistics[reason] for reason in INVALID_ROW_REASONS}
        )
        causes = _format_causes(count_dropped_rows(invalid_rows))
        return f"too many rows cannot be counted: {causes}; check the columns and their units"
    if unknown_count and not statistics[PlayOutcome.SKIP]:
        return "no end reason is a known skip, such as fwdbtn or true; set skip_values="
    if (
        statistics["with_duration"]
        and not statistics[PlayOutcome.SKIP]
        and _exceeds_fraction(statistics[PlayOutcome.STOP], stream_count, _MAX_ANOMALOUS_FRACTION)
    ):
        return (
            f"{statistics[PlayOutcome.STOP]:,} plays end early, but none is marked as a skip; "
            "if the end reasons are blank, exclude their column with ignore_columns="
        )
    if not options.skip_values and _exceeds_fraction(
        unknown_count, stream_count, _MAX_INVALID_FRACTION
    ):
        return f"{unknown_count:,} plays have an unknown end reason; set skip_values="
    if _exceeds_fraction(statistics["other_duration"], stream_count, _MAX_ANOMALOUS_FRACTION):
        return (
            f"{statistics['other_duration']:,} plays state another duration than their track's "
            "median; set duration_column= to the track's duration, and give each mix its own id"
        )
    late_count = statistics["late_skips"]
    if (
        options.finish_within is None
        and late_count > finish_count
        and _exceeds_fraction(late_count, stream_count, _MAX_ANOMALOUS_FRACTION)
    ):
        return (
            f"{late_count:,} skips are in a track's last seconds, and look like finishes; set "
            "finish_within= to a tolerance, or skip_values= to the reasons that are skips"
        )
    if (cutoff_seconds := find_cutoff_seconds(statistics)) == _REJECTED_CUTOFF_MS // 1000:
        return (
            f"none of its {statistics[PlayOutcome.SKIP]:,} skips is in the first {cutoff_seconds} "
            "s, so it seems to omit short plays, as a royalty report does, and the opening of "
            "each profile would be missing; export all plays"
        )
    return None


def _count_invalid_rows(statistics: PlayStatistics) -> int:
    return sum(statistics[reason] for reason in INVALID_ROW_REASONS)


def _exceeds_fraction(count: int, total: int, fraction: float) -> bool:
    return total >= _MIN_PLAY_COUNT and count > max(fraction * total, _MIN_PLAY_COUNT / 4)


def _format_causes(dropped: dict[str, int]) -> str:
    return "; ".join(f"{reason} ({row_count:,} rows)" for reason, row_count in dropped.items())
