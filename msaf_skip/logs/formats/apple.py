"""Apple Music's Play Activity, in which songs have no ids and one listen spans several rows."""

import re
from collections.abc import Sequence
from pathlib import Path

from msaf_skip.logs.formats.columns import (
    ColumnRequest,
    build_ambiguity_check_sql,
    build_optional_number_sql,
    build_optional_text_sql,
    build_optional_timestamp_sql,
    make_missing_columns_error,
)
from msaf_skip.logs.options import LogOptions
from msaf_skip.logs.schema import MAX_MS, UNKNOWN_OUTCOME, ColumnMapping, DropReason, PlayQuery
from msaf_skip.skips.histogram import MAX_OVERRUN_MS, PlayOutcome
from msaf_skip.tables.reader import Table
from msaf_skip.tables.sql import quote_sql_list

COLUMNS = _END_POSITION, _END_REASON = "End Position In Milliseconds", "End Reason Type"
DATE_COLUMNS = ("Event End Timestamp", "Event Start Timestamp")
REGION_COLUMNS = ("Store Front Name", "Store Country Name")
SKIP_REASONS = (
    "track_skipped_forwards",
    "track_skipped_backwards",
    "manually_selected_playback_of_a_diff_item",
)
FINISH_REASON = "natural_end_of_track"
HISTORY_FILE_NAME = re.compile(r"apple.music.play.activity.*\.csv(\.gz)?", re.IGNORECASE)
INNER_ZIP_NAME = re.compile(r"apple.media.services.*\.zip", re.IGNORECASE)

_EXPORT_DIRECTORY_NAME = re.compile(r"apple.(media.services|music.activity).*", re.IGNORECASE)
_NOT_STARTED_REASONS = ("not_applicable", "failed_to_load")
# A player resumes a paused song slightly before or after the position where it stopped.
_RESUME_TOLERANCE_MS = 2000


def find_unrelated_files(files: Sequence[Path]) -> set[Path]:
    """Return the files of an export that are not its history: likes, receipts and so on."""
    histories = [file for file in files if HISTORY_FILE_NAME.fullmatch(file.name)]
    histories = histories or [file for file in files if INNER_ZIP_NAME.fullmatch(file.name)]
    roots = {
        parent
        for file in histories
        for parent in file.parents
        if _EXPORT_DIRECTORY_NAME.fullmatch(parent.name)
    }
    directories = {file.parent for file in histories}
    return {
        file
        for file in files
        if roots.intersection(file.parents)
        or (file.parent in directories and file.name.lower().startswith(("apple", "music - ")))
    }.difference(histories)


def build_query(tables: Sequence[Table], options: LogOptions, request: ColumnRequest) -> PlayQuery:
    events = " UNION ALL ".join(
        _build_events_sql(table, index, options, request) for index, table in enumerate(tables)
    )
    source = f"({_add_listen_outcome_sql(_add_track_id_sql(events))})"
    return ColumnMapping(
        tables, "track", "end_ms", "listen_outcome", request.group_aliases, source, "duration"
    ).build_query()


def build_history_sql(tables: Sequence[Table]) -> str:
    return " UNION ALL ".join(
        f"SELECT {build_optional_timestamp_sql(table, *DATE_COLUMNS)} AS ts, "
        f"{_build_song_name_sql(table)} AS track_id, "
        f"{table.build_number_sql(_END_POSITION)} AS ms_played FROM {table.source}"
        for table in tables
    )


def _build_events_sql(
    table: Table, file_index: int, options: LogOptions, request: ColumnRequest
) -> str:
    """Return a query for one file's rows, each with the outcome that it has in isolation."""
    reason = f"lower({table.build_text_sql(_END_REASON)})"
    duration = build_optional_number_sql(table, "Media Duration In Milliseconds")
    is_end = "true"
    if "Event Type" in table:  # Older rows leave it blank
        event_type = f"upper({table.build_text_sql('Event Type')})"
        is_end = f"coalesce({event_type} = 'PLAY_END', {reason} IS NOT NULL)"
    skip_reasons = quote_sql_list(options.skip_values or SKIP_REASONS)
    outcome = f"""CASE
        WHEN NOT {is_end} THEN {DropReason.NOT_AN_END}
        WHEN {reason} IN {skip_reasons} THEN {PlayOutcome.SKIP}
        WHEN {reason} = '{FINISH_REASON}' THEN {PlayOutcome.FINISH}
        WHEN {reason} IN {quote_sql_list(_NOT_STARTED_REASONS)} THEN {DropReason.NOT_AN_END}
        ELSE {PlayOutcome.STOP} END"""
    return f"""
        SELECT {build_ambiguity_check_sql(table, [_END_POSITION], outcome)} AS row_outcome,
            {reason} AS reason, {_build_song_name_sql(table)} AS song,
            {build_optional_text_sql(table, "Artist Name")} AS artist,
            if(row_outcome = {DropReason.NOT_AN_END}, NULL,
                {build_optional_text_sql(table, "Container Artist Name")}) AS album_artist,
            if(row_outcome <> {DropReason.NOT_AN_END} AND {duration} BETWEEN 1 AND {MAX_MS},
                {duration}, NULL) AS duration,
            {build_optional_number_sql(table, "Start Position In Milliseconds")} AS begin_ms,
            {table.build_number_sql(_END_POSITION)} AS end_ms,
            {build_optional_timestamp_sql(table, *DATE_COLUMNS)} AS ts,
            {build_optional_timestamp_sql(table, DATE_COLUMNS[1])} AS start_ts,
            {file_index} AS file_index, row_number() OVER () AS row_index
            {request.build_group_select_sql(table)}
        FROM {table.source}"""


def _add_track_id_sql(events: str) -> str:
    """Add `track`: "Artist - Song", with a duration where recordings share that title.

    Newer exports name only the artist of the album that was played, and none for a playlist.
    """
    return f"""
        WITH titled AS (
            SELECT *, concat(coalesce(artist, CASE
                WHEN min(album_artist) OVER same_name = max(album_artist) OVER same_name THEN NULL
                WHEN min(album_artist) OVER recording = max(album_artist) OVER recording
                    THEN min(album_artist) OVER recording
                ELSE album_artist END) || ' - ', '') || song AS title
            FROM ({events})
            WINDOW same_name AS (PARTITION BY song), recording AS (PARTITION BY song, duration)
        ), gaps AS (
            SELECT *, duration - lag(duration) OVER (PARTITION BY title ORDER BY duration) AS gap
            FROM titled
        ), mixes AS (
            SELECT *, count(*) FILTER (WHERE gap > {MAX_OVERRUN_MS})
                OVER (PARTITION BY title ORDER BY duration) AS mix
            FROM gaps
        )
        SELECT *, title || if(
            max(mix) OVER (PARTITION BY title) > 0 AND duration IS NOT NULL,
            concat(' [', (min(duration) OVER (PARTITION BY title, mix) / 1000)::INTEGER, ' s]'),
            '') AS track
        FROM mixes"""


def _add_listen_outcome_sql(events: str) -> str:
    """Add `listen_outcome`, by which a listen counts once, at its last row, if it began at 0."""
    window = f"""timeline AS (PARTITION BY track, listen_outcome > {UNKNOWN_OUTCOME}
        ORDER BY ts, start_ts, file_index, row_index)"""
    return f"""
        WITH deduplicated AS (
            SELECT *, if(
                ts IS NOT NULL
                    AND file_index > min(file_index) OVER (PARTITION BY track, ts, end_ms, reason),
                {DropReason.DUPLICATE}, row_outcome) AS listen_outcome
            FROM ({events})
        ), linked AS (
            SELECT *, coalesce(lag(row_outcome) OVER timeline = {PlayOutcome.STOP} AND CASE
                WHEN abs(begin_ms - lag(end_ms) OVER timeline) <= {_RESUME_TOLERANCE_MS} THEN true
                WHEN starts_with(lag(reason) OVER timeline, 'scrub_')
                    THEN coalesce(ts - lag(ts) OVER timeline < INTERVAL 1 HOUR, true)
                ELSE begin_ms IS NULL
                    AND regexp_matches(lag(reason) OVER timeline, 'pause|suspended')
                END, false) AS is_continuation
            FROM deduplicated WINDOW {window}
        )
        SELECT * REPLACE (CASE
            WHEN listen_outcome > {UNKNOWN_OUTCOME} THEN listen_outcome
            WHEN lead(is_continuation) OVER timeline THEN {DropReason.NOT_AN_END}
            WHEN last_value(if(is_continuation, NULL, coalesce(begin_ms, 0)) IGNORE NULLS)
                OVER timeline > {_RESUME_TOLERANCE_MS} THEN {DropReason.RESUMED}
            ELSE listen_outcome END AS listen_outcome)
        FROM linked WINDOW {window}"""


def _build_song_name_sql(table: Table) -> str:
    names = [table.build_text_sql(name) for name in ("Song Name", "Content Name") if name in table]
    if not names:
        raise make_missing_columns_error(table, ["the song (Song Name or Content Name)"])
    return f"nfc_normalize(coalesce({', '.join(names)}))"
