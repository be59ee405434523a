"""The normalized row that every log format is mapped to: where and how a play ended."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

from msaf_skip.skips.catalogue import UNKNOWN_GROUP, quote_group
from msaf_skip.skips.histogram import BIN_MS, MAX_SECONDS, PlayOutcome
from msaf_skip.tables.reader import Table
from msaf_skip.tables.sql import Connection
from msaf_skip.util.files import is_parquet

MAX_MS = MAX_SECONDS * 1000
UNKNOWN_OUTCOME = max(PlayOutcome) + 1
"""The code of a play with an unknown end reason. Codes up to this one are streams."""


class DropReason(IntEnum):
    """Why a row is not counted. These codes share the `outcome` column with `PlayOutcome`."""

    BLANK = UNKNOWN_OUTCOME + 1
    AMBIGUOUS_NUMBER = 6
    NO_TRACK = 7
    NO_POSITION = 8
    NO_DURATION = 9
    NO_PLAY_COUNT = 10
    OUT_OF_RANGE = 11
    PAST_THE_END = 12
    NO_DATE = 13
    DUPLICATE = 14
    RESUMED = 15
    NOT_AN_END = 16
    TOTAL = 17


DROP_DESCRIPTIONS = {
    DropReason.NO_TRACK: "no track id",
    DropReason.NO_POSITION: "no readable position",
    DropReason.NO_DURATION: "no readable duration",
    DropReason.NO_PLAY_COUNT: "no readable number of plays",
    DropReason.OUT_OF_RANGE: "a position below 0 or past 24 hours",
    DropReason.PAST_THE_END: "a skip past the track's end",
    DropReason.NO_DATE: "no readable date",
    DropReason.DUPLICATE: "a repeat of another row",
    DropReason.RESUMED: "the play did not begin at 0",
    DropReason.NOT_AN_END: "not the end of a listen",
    DropReason.TOTAL: "a total, not a play",
}
"""The keys of `Tally.dropped`."""
INVALID_ROW_REASONS = (
    DropReason.NO_POSITION,
    DropReason.NO_DURATION,
    DropReason.NO_PLAY_COUNT,
    DropReason.OUT_OF_RANGE,
    DropReason.PAST_THE_END,
    DropReason.NO_DATE,
)
"""The reasons that are rare in a valid log that is read correctly."""


@dataclass(frozen=True)
class PlayIdentity:
    """SQL for what tells one play from another, besides its track and position.

    `epoch` is Unix time in seconds. `id_kind` says what `id` is: "id" is unique to a play,
    "row_id" may be only a row number, and "user" and "session" are shared by several plays.
    """

    epoch: str | None = None
    id: str | None = None
    id_kind: str | None = None


@dataclass(frozen=True)
class PlayQuery:
    """A query over `tables` for `track_id`, the group columns and the `COUNT_COLUMNS`.

    Track ids and group values are not yet trimmed, and positions not yet checked:
    `build_validated_sql` does that once the rows are summed, when there are far fewer.
    """

    tables: Sequence[Table]
    sql: str
    is_unweighted: bool = False
    """Whether each row is one play in one bin. Such rows are summed a third faster."""
    partition: int | None = None
    """The catalogue partition of the rows. If None, their column `part` has it."""
    mapping: ColumnMapping | None = None
    """What `sql` was built from, if its rows are single plays."""

    @property
    def path(self) -> Path:
        return self.tables[0].path

    @property
    def is_parquet(self) -> bool:
        return all(is_parquet(table.path) for table in self.tables)

    def attach(self, cursor: Connection) -> None:
        for table in self.tables:
            table.attach(cursor)


@dataclass(frozen=True)
class ColumnMapping:
    """A format's columns as SQL over `source`, by default its only table. Times are in ms.

    `outcome` and `span` may refer to `_position` and `_duration`. With a `span`, positions are
    multiples of it. With an `identity`, the query also has the columns `position_ms`, `epoch` and
    `identifier`.
    """

    tables: Sequence[Table]
    track: str
    position: str
    outcome: str
    groups: Mapping[str, str]
    source: str | None = None
    duration: str | None = None
    span: str | None = None
    play_count: str | None = None
    identity: PlayIdentity | None = None

    def build_query(self, clauses: str = "") -> PlayQuery:
        """Return the query. It runs on every play, so it does as little as possible.

        `clauses` follow the innermost FROM, to which DuckDB would not push a caller's filter down.
        """
        duration, outcome = "NULL::DOUBLE", "_outcome"
        if self.duration:
            duration = f"if({self.duration} BETWEEN 1 AND {MAX_MS}, {self.duration}, NULL)"
            outcome = f"""if(_position >= _duration AND _outcome <= {UNKNOWN_OUTCOME},
                if(_outcome = {PlayOutcome.SKIP}, {DropReason.PAST_THE_END}, {PlayOutcome.FINISH}),
                _outcome)"""
        if "date" in self.groups:
            outcome = f"if(date IS NULL, {DropReason.NO_DATE}, {outcome})"
        start = "_position" if self.span else f"floor(_position / {BIN_MS}) * {BIN_MS}"
        columns = {
            "track_id": self.track,
            **{quote_group(name): sql for name, sql in self.groups.items()},
            "start_ms": f"try_cast({start} AS INTEGER)",
            "span_ms": f"{self.span or BIN_MS}::INTEGER",
            "duration_ms": "_duration::INTEGER",
            "plays": self.play_count or "1",
        }
        if self.identity:
            columns["position_ms"] = "try_cast(_position AS INTEGER)"
            columns["epoch"] = f"({self.identity.epoch or 'NULL'})::BIGINT"
            columns["identifier"] = self.identity.id or "NULL"
        sql = f"""
            SELECT {", ".join(columns)}, ({outcome})::TINYINT AS outcome FROM (
                SELECT {", ".join(f"{sql} AS {name}" for name, sql in columns.items())},
                    ({self.outcome})::TINYINT AS _outcome, _position, _duration
                FROM (
                    SELECT {self.position} AS _position, {duration} AS _duration, *
                    FROM {self.source or self.tables[0].source} {clauses}))"""
        is_unweighted = not (self.span or self.play_count)
        return PlayQuery(self.tables, sql, is_unweighted, mapping=self)


def build_clean_text_sql(value: str) -> str:
    """Return SQL for an id as trimmed NFC text. A blank is NULL."""
    return f"nullif(nfc_normalize(trim({value}::VARCHAR)), '')"


def build_clean_group_sql(name: str) -> str:
    """Return SQL for a group column's final value. NULL, which marks a pooled group, stays."""
    column = quote_group(name)
    if name == "date":
        return column
    text = build_clean_text_sql(f"upper({column})" if name == "region" else column)
    return f"if({column} IS NULL, NULL, coalesce({text}, '{UNKNOWN_GROUP}'))"


def build_validated_sql(source: str, by: Sequence[str]) -> str:
    """Return a query for summed rows, with clean groups and a `DropReason` in invalid rows."""
    groups = "".join(f", {build_clean_group_sql(name)} AS {quote_group(name)}" for name in by)
    return f"""
        SELECT * REPLACE (coalesce(start_ms, duration_ms) AS start_ms{groups}, CASE
            WHEN track_id IS NULL
                THEN if(start_ms IS NULL, {DropReason.BLANK}, {DropReason.NO_TRACK})
            WHEN outcome > {UNKNOWN_OUTCOME} AND outcome <> {DropReason.PAST_THE_END} THEN outcome
            WHEN start_ms < 0 OR start_ms >= {MAX_MS} THEN {DropReason.OUT_OF_RANGE}
            WHEN start_ms IS NOT NULL THEN outcome
            WHEN outcome = {PlayOutcome.FINISH} AND duration_ms IS NOT NULL THEN outcome
            ELSE {DropReason.NO_POSITION} END::TINYINT AS outcome
        ) FROM {source}"""
