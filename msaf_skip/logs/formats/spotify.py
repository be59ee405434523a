"""Spotify's personal exports: the extended streaming history, and the shorter account data."""

import re
from collections.abc import Sequence
from pathlib import Path

from msaf_skip.logs.formats.columns import (
    ColumnRequest,
    build_finish_test_sql,
    build_optional_number_sql,
    build_optional_text_sql,
    build_optional_timestamp_sql,
)
from msaf_skip.logs.options import LogOptions
from msaf_skip.logs.schema import (
    UNKNOWN_OUTCOME,
    ColumnMapping,
    DropReason,
    PlayQuery,
)
from msaf_skip.skips.histogram import PlayOutcome
from msaf_skip.tables.reader import Table
from msaf_skip.tables.sql import quote_sql_list
from msaf_skip.util.files import require_file

COLUMNS = ("spotify_track_uri", "ms_played")
ACCOUNT_COLUMNS = ("endTime", "artistName", "trackName", "msPlayed")
EXTENDED_FILE_NAME = re.compile(r"(streaming_history_audio|endsong).*\.json(\.gz)?", re.IGNORECASE)
ACCOUNT_FILE_NAME = re.compile(
    r"streaminghistory(_music_)?\d+( ?\(\d+\))?(\.json)+(\.gz)?", re.IGNORECASE
)

SKIP_REASONS = ("fwdbtn", "backbtn", "endplay", "clickrow")
FINISH_REASON = "trackdone"
STOP_REASONS = (
    *("logout", "remote", "trackerror", "unknown"),
    *("unexpected-exit", "unexpected-exit-while-paused"),
)
RESUMED_START_REASONS = ("appload", "remote")
"""After these, `ms_played` is not the position, since the play did not begin at 0."""

_MIN_INFERRED_DURATION_MS = 45_000
_DURATION_TOLERANCE_MS = 100


def select_history_files(files: Sequence[Path]) -> list[Path]:
    """Return an export's extended history or, without one, its account history.

    The two hold the same plays.
    """
    extended = [file for file in files if EXTENDED_FILE_NAME.fullmatch(file.name)]
    return extended or [file for file in files if ACCOUNT_FILE_NAME.fullmatch(file.name)]


def find_unrelated_files(files: Sequence[Path]) -> set[Path]:
    """Return the files of an export that are not its music history: videos, playlists and so on."""
    directories = {
        file.parent
        for file in files
        if EXTENDED_FILE_NAME.fullmatch(file.name) or ACCOUNT_FILE_NAME.fullmatch(file.name)
    }
    siblings = {
        file for file in files if file.parent in directories and file.suffix.lower() == ".json"
    }
    return siblings.difference(select_history_files(files))


def is_empty_list(file: Path) -> bool:
    return require_file(file).stat().st_size < 10 and b"".join(file.read_bytes().split()) == b"[]"


def build_extended_query(
    tables: Sequence[Table], options: LogOptions, request: ColumnRequest
) -> PlayQuery:
    skip_reasons = quote_sql_list(options.skip_values or SKIP_REASONS)
    outcome = f"""CASE
        WHEN is_duplicate THEN {DropReason.DUPLICATE}
        WHEN reason_start IN {quote_sql_list(RESUMED_START_REASONS)} THEN {DropReason.RESUMED}
        WHEN reason_end IN {skip_reasons} THEN {PlayOutcome.SKIP}
        WHEN reason_end = '{FINISH_REASON}' THEN {PlayOutcome.FINISH}
        ELSE {PlayOutcome.STOP} END"""
    source = f"({build_extended_history_sql(tables, request)})"
    return ColumnMapping(
        tables, "track_id", "ms_played", outcome, request.group_aliases, source
    ).build_query()


def build_extended_history_sql(
    tables: Sequence[Table], request: ColumnRequest | None = None
) -> str:
    """Return a query for the rows of an extended history, without their personal fields.

    `is_duplicate` marks each copy of a play after the first, within a file or across files.
    """
    rows = " UNION ALL ".join(_build_extended_rows_sql(table, request) for table in tables)
    return f"""
        SELECT * EXCLUDE offline_time, ts IS NOT NULL AND row_number() OVER (
            PARTITION BY ts, offline_time, track_id, ms_played, reason_end
            ORDER BY reason_start, region, shuffle
        ) > 1 AS is_duplicate FROM ({rows})"""


def build_account_query(
    tables: Sequence[Table], options: LogOptions, request: ColumnRequest
) -> PlayQuery:
    """The account history has no end reasons and no durations, so infer each track's duration.

    It is the length over 45 s that most plays share within 0.1 s, if at least two do. Without one,
    a shorter play is a skip, and a longer play has an unknown outcome.
    """
    source = f"""(
        WITH plays AS ({build_account_history_sql(tables, request)}), clusters AS (
            SELECT track_id, ms_played, count(*) OVER (
                PARTITION BY track_id ORDER BY ms_played
                RANGE BETWEEN {_DURATION_TOLERANCE_MS} PRECEDING AND CURRENT ROW) AS play_count
            FROM plays WHERE ms_played > {_MIN_INFERRED_DURATION_MS} AND NOT is_duplicate
        )
        FROM plays LEFT JOIN (
            SELECT track_id, arg_max(ms_played, (play_count, ms_played)) AS inferred_ms
            FROM clusters WHERE play_count > 1 GROUP BY track_id
        ) USING (track_id))"""
    outcome = f"""CASE
        WHEN is_duplicate THEN {DropReason.DUPLICATE}
        WHEN {build_finish_test_sql(options)} THEN {PlayOutcome.FINISH}
        WHEN _duration IS NULL AND _position > {_MIN_INFERRED_DURATION_MS} THEN {UNKNOWN_OUTCOME}
        ELSE {PlayOutcome.SKIP} END"""
    return ColumnMapping(
        tables, "track_id", "ms_played", outcome, request.group_aliases, source, "inferred_ms"
    ).build_query()


def build_account_history_sql(tables: Sequence[Table], request: ColumnRequest | None = None) -> str:
    """Return a query for the rows of an account history, whose track ids are "Artist - Track".

    Times are to the minute, so equal rows of one file may be different plays. `is_duplicate` marks
    only those that an earlier file has too.
    """
    rows = " UNION ALL ".join(
        f"""SELECT {build_optional_timestamp_sql(table, "endTime")} AS ts,
            nullif({table.build_text_sql("artistName")} || ' - '
                || {table.build_text_sql("trackName")},
                'Unknown Artist - Unknown Track').nfc_normalize() AS track_id,
            {table.build_number_sql("msPlayed")} AS ms_played, {index} AS file_index
            {request.build_group_select_sql(table) if request else ""}
        FROM {table.source} WHERE NOT ({table.blank_row_sql})"""
        for index, table in enumerate(tables)
    )
    return f"""
        SELECT *, ts IS NOT NULL AND file_index > min(file_index) OVER (
            PARTITION BY ts, track_id, ms_played) AS is_duplicate FROM ({rows})"""


def _build_extended_rows_sql(table: Table, request: ColumnRequest | None) -> str:
    # Offline plays have the `ts` of their upload. Their own time is in s or ms, by export.
    offline_time = build_optional_number_sql(table, "offline_timestamp")
    offline_seconds = f"floor({offline_time} / if({offline_time} > 1e11, 1000, 1))"
    is_offline = f"try_cast({build_optional_text_sql(table, 'offline')} AS BOOLEAN)"
    return f"""
        SELECT {build_optional_timestamp_sql(table, "ts")} AS ts,
            replace({table.build_text_sql(COLUMNS[0])}, 'spotify:track:', '') AS track_id,
            {table.build_number_sql("ms_played")} AS ms_played,
            lower({build_optional_text_sql(table, "reason_start")}) AS reason_start,
            lower({build_optional_text_sql(table, "reason_end")}) AS reason_end,
            try_cast({build_optional_text_sql(table, "shuffle")} AS BOOLEAN) AS shuffle,
            upper({build_optional_text_sql(table, "conn_country")}) AS region,
            if({is_offline}, {offline_seconds}, NULL) AS offline_time
            {request.build_group_select_sql(table) if request else ""}
        FROM {table.source} WHERE NOT ({table.blank_row_sql})"""
