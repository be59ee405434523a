"""The catalogue: the outcome counts of many tracks in one Parquet file, sorted by track.

A group is one track with one value of each column that the catalogue is counted by, such as one
day and one region. Small groups are suppressed: a group under `min_streams` is in no profile by
those columns. A track's small groups join its overall profile only if together they reach the
minimum, and then without their values. So every visible count is a sum of blocks that each have
the minimum, and so is any difference of two visible counts.
"""

import hashlib
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from msaf_skip.errors import MsafSkipError
from msaf_skip.skips.catalogue_header import (
    CatalogueHeader,
    RegionsByDay,
    get_partition_id,
    parse_header,
)
from msaf_skip.skips.histogram import OutcomeCounts, PlayOutcome, SkipProfile
from msaf_skip.tables.reader import normalize_column_name
from msaf_skip.tables.sql import (
    Connection,
    format_reader_arguments,
    open_cursor,
    quote_sql_identifier,
    quote_sql_path,
    quote_sql_string,
)
from msaf_skip.util.files import PathLike, get_stat_signature, is_file, is_parquet, require_file
from msaf_skip.util.text import normalize_name
from msaf_skip.util.types import Array

type ProfileKey = tuple[str, ...]
"""A track id, followed by a value of each group column."""


STANDARD_GROUPS = {"date": "DATE", "region": "VARCHAR"}
"""The group columns that every catalogue has, with their SQL types. They may be all NULL."""
UNKNOWN_GROUP = "UNKNOWN"
"""The group of the plays whose cell was blank."""
COUNT_COLUMNS = tuple(field.name for field in fields(OutcomeCounts))

# Tracks are mostly read in order, and one query for many costs little more than a query for one.
_PAGE_ROW_COUNT = 120_000
# What some file system forbids or hides, and a "%" that would be read as an escape.
_UNSAFE_IN_FILE_NAME = re.compile(
    r'[\x00-\x1f\x7f<>:"/\\|?*]|^\.|\.$|%(?=[0-9a-f]{2})'
    r"|^(?=(?:con|prn|aux|nul|com\d|lpt\d) *(?:\.|$)).",
    re.IGNORECASE,
)
_MAX_STEM_BYTES = 200


class Catalogue:
    """A catalogue on disk. Get one from `open_catalogue`."""

    def __init__(self, path: Path, document: bytes, file_version: tuple[int, ...]) -> None:
        self.path = path
        self.header, self.format_version = parse_header(document, path)
        self._file_version = file_version
        self._page: tuple[range, dict[str, Array]] = (range(0), {})

    @property
    def by(self) -> list[str]:
        """The columns that it is counted by, such as ``["date", "region", "device"]``."""
        return self.header.by

    @cached_property
    def streams(self) -> dict[str, int]:
        """The stream count of each track that has the minimum, in the order of the file."""
        return {track_id: stream_count for track_id, (_, stream_count) in self._index.items()}

    @cached_property
    def ids(self) -> dict[str, str]:
        """Each track's id, by its file stem."""
        return {stem: track_id for track_id, stem in assign_file_stems(self._index).items()}

    def track_of(self, stem: str) -> str:
        """Return the id that a file stem stands for, in either Unicode form."""
        return self.ids.get(stem) or self.ids.get(unicodedata.normalize("NFC", stem), stem)

    def profile(self, track_id: str) -> SkipProfile:
        """Return a track's profile over all groups."""
        if track_id not in self._index:
            track_id = unicodedata.normalize("NFC", track_id)
        return next(self.profiles([track_id]))[1]

    def profiles(
        self, track_ids: Sequence[str] | None = None, by: str | Sequence[str] = ()
    ) -> Iterator[tuple[ProfileKey, SkipProfile]]:
        """Yield the profiles of `track_ids`, or of all tracks, for each group of the columns `by`.

        A key is the track id and then the values of `by`. Suppressed groups are excluded.
        """
        names = select_groups(by, self.by, self.path)
        for track_id in self._index if track_ids is None else track_ids:
            columns = self._read_track_columns(track_id)
            counts = OutcomeCounts(*(columns[name] for name in COUNT_COLUMNS))
            length = counts.estimate_length()
            group_columns = [columns[f"group{self.by.index(name)}"] for name in names]
            for values, rows in _split_groups(group_columns):
                if all(values):  # Blank for the pooled small groups, which count only overall
                    yield (track_id, *values), counts[rows].compute_profile(length)

    def list_keys(self, *, suppressed: bool = False) -> list[ProfileKey]:
        """Return the keys, by all group columns, of the visible or of the suppressed profiles."""
        keys = ", ".join(["track_id", *(f"{quote_group(name)}::VARCHAR" for name in self.by)])
        condition = f"sum(plays) {'<' if suppressed else '>='} {self.header.min_streams}"
        return list(filter(all, self._fetch_rows(keys, f"GROUP BY {keys} HAVING {condition}")))

    @property
    def n_hidden(self) -> int:
        """How many profiles have too few streams."""
        return len(self.list_keys(suppressed=True)) if self.header.min_streams > 1 else 0

    def count_rows(self) -> int:
        return int(self._fetch_rows("count(*)")[0][0])

    def read_partition_days(self) -> dict[int, RegionsByDay]:
        """Return the days and regions of each partition's rows, if it is counted by date."""
        days: dict[int, RegionsByDay] = {}
        rows = self._fetch_rows("DISTINCT part, date::VARCHAR, region", "WHERE date IS NOT NULL")
        for partition, day, region in rows:
            days.setdefault(partition, {}).setdefault(day, []).extend([region] if region else [])
        return days

    @property
    def rows_sql(self) -> str:
        """A query for all rows, suppressed ones too, with outcomes as `PlayOutcome` values."""
        cases = " ".join(f"WHEN '{code.name.lower()}' THEN {code}" for code in PlayOutcome)
        partition = ""
        if self.format_version == 1:
            partition = f", {get_partition_id(self.header.sources)}::BIGINT AS part"
        return (
            f"SELECT * REPLACE (CASE outcome {cases} END::TINYINT AS outcome){partition} "
            f"FROM read_parquet({format_reader_arguments(self.path)}, file_row_number=true)"
        )

    @property
    def shown_sql(self) -> str:
        """A query for the rows that are not suppressed."""
        return f"FROM ({_build_suppression_sql(self.rows_sql, self.header)}) WHERE plays <> 0"

    @cached_property
    def _index(self) -> dict[str, tuple[range, int]]:
        """The row range and stream count of each visible track."""
        with open_cursor(self.path) as cursor:
            tracks = cursor.execute(
                "SELECT track_id, min(file_row_number), max(file_row_number), count(*), sum(plays) "
                f"FROM ({_build_suppression_sql(self.rows_sql, self.header)}) "
                "GROUP BY 1 HAVING sum(plays) > 0 ORDER BY 2"
            ).fetchall()
        if any(last - first + 1 != row_count for _, first, last, row_count, _ in tracks):
            raise MsafSkipError(f"{self.path}: the catalogue is no longer sorted by track")
        return {track: (range(first, last + 1), plays) for track, first, last, _, plays in tracks}

    def _fetch_rows(self, select: str, clauses: str = "") -> list[tuple[Any, ...]]:
        with open_cursor(self.path) as cursor:
            return cursor.execute(f"SELECT {select} FROM ({self.rows_sql}) {clauses}").fetchall()

    def _read_track_columns(self, track_id: str) -> dict[str, Array]:
        if track_id not in self._index:
            raise MsafSkipError(f"{self.path}: no profile of track {track_id!r}")
        rows, _ = self._index[track_id]
        page_rows, page = self._page
        if rows[0] not in page_rows or rows[-1] not in page_rows:
            page_rows = range(rows.start, max(rows.stop, rows.start + _PAGE_ROW_COUNT))
            page = self._read_page(page_rows)
            self._page = page_rows, page
        track_rows = slice(rows.start - page_rows.start, rows.stop - page_rows.start)
        is_visible = page["plays"][track_rows] != 0
        return {name: values[track_rows][is_visible] for name, values in page.items()}

    def _read_page(self, rows: range) -> dict[str, Array]:
        groups = "".join(
            f", coalesce({quote_group(name)}::VARCHAR, '') AS group{index}"
            for index, name in enumerate(self.by)
        )
        query = f"FROM ({self.rows_sql}) WHERE file_row_number BETWEEN {rows[0]} AND {rows[-1]}"
        order = "ORDER BY file_row_number" if self.header.min_streams > 1 else ""
        with open_cursor(self.path) as cursor:
            page = cursor.execute(
                "SELECT outcome, start_ms, span_ms, coalesce(duration_ms, 0) AS duration_ms, "
                f"plays{groups} FROM ({_build_suppression_sql(query, self.header)}) {order}"
            ).fetchnumpy()
        if _get_file_version(self.path) != self._file_version:
            raise MsafSkipError(f"{self.path}: changed while it was being read; try again")
        return page


def open_catalogue(path: PathLike) -> Catalogue:
    """Open a catalogue of skip profiles.

    Parameters
    ----------
    path : path
        A ``.parquet`` file from `write_profiles`.

    Returns
    -------
    Catalogue
        With `streams` by track, `profile(track_id)`, and `profiles(by=...)` to iterate.

    Examples
    --------
    >>> open_catalogue("all.parquet").profile("007").skips  # doctest: +SKIP
    """
    file = require_file(path)
    catalogue = _load_catalogue(file, _get_file_version(file))
    if catalogue is None:
        raise MsafSkipError(f"{file}: not a catalogue from msaf-skip profiles")
    return catalogue


def is_catalogue(path: PathLike) -> bool:
    """Return whether `path` is a catalogue. DuckDB is loaded only for a Parquet file."""
    file = Path(path)
    if not (is_parquet(file) and is_file(file)):
        return False
    return _load_catalogue(require_file(file), _get_file_version(file)) is not None


def write_catalogue(database: Connection, rows: str, path: Path, header: CatalogueHeader) -> None:
    """Write the result of the query `rows`, which has the columns of `Catalogue.rows_sql`."""
    groups = [quote_group(name) for name in header.by]
    if header.is_copy:  # In one partition, since one log's counts may be under the minimum
        rows = f"""SELECT {", ".join(["track_id", *groups, *COUNT_COLUMNS[:-1]])},
                sum(plays)::BIGINT AS plays, {get_partition_id(header.sources)}::BIGINT AS part
            FROM ({_build_suppression_sql(rows, header)}) WHERE plays <> 0 GROUP BY ALL"""
    columns = [
        name if name in header.by else f"NULL::{sql_type} AS {name}"
        for name, sql_type in STANDARD_GROUPS.items()
    ]
    columns += [group for group in groups if group not in STANDARD_GROUPS]
    enum = f"ENUM {tuple(code.name.lower() for code in PlayOutcome)}"
    cases = " ".join(f"WHEN {code} THEN '{code.name.lower()}'::{enum}" for code in PlayOutcome)
    database.execute(
        f"""COPY (
            SELECT track_id::VARCHAR AS track_id, {", ".join(columns)},
                CASE outcome {cases} END AS outcome, start_ms, span_ms, duration_ms, plays, part
            FROM (FROM ({rows}) ORDER BY track_id)
        ) TO {quote_sql_string(str(path.absolute()))} (
            FORMAT parquet, KV_METADATA {{msaf_skip: {quote_sql_string(header.to_json())}}},
            PRESERVE_ORDER true)"""
    )


def parse_groups(by: str | Iterable[str]) -> list[str]:
    """Return the stored names of group columns, once each and in the given order.

    >>> parse_groups("Day, Device Type")
    ['date', 'device_type']
    """
    names = map(normalize_column_name, by.split(",") if isinstance(by, str) else by)
    return list(dict.fromkeys("date" if name == "day" else name for name in names if name))


def select_groups(by: str | Iterable[str], available: Sequence[str], source: object) -> list[str]:
    """Return `parse_groups(by)`, or raise if `source` was not counted by one of them."""
    names = parse_groups(by)
    if missing := [name for name in names if name not in available]:
        raise MsafSkipError(
            f"{source}: was not counted by {' or '.join(missing)}, only by "
            f"{' and '.join(['track', *available])}; count the logs again with by={missing[0]}"
        )
    return names


def quote_group(name: str) -> str:
    """Return the SQL name of a group column. The prefix avoids a clash with our own columns."""
    return name if name in STANDARD_GROUPS else quote_sql_identifier(f"by_{name}")


def assign_file_stems(ids: Iterable[str], existing: Iterable[str] = ()) -> dict[str, str]:
    """Return a distinct file stem for each id: the id itself, unless that would be unsafe.

    Unsafe characters are percent-escaped. A stem ends in a hash of its id if it is too long, or if
    it differs only in case or Unicode form from another id's or from one of `existing`.

    >>> assign_file_stems(["007", "AC/DC"])
    {'007': '007', 'AC/DC': 'AC%2FDC'}
    """
    used_stems = {normalize_name(stem): stem for stem in existing}
    stems = {}
    for name in sorted(ids):
        stem = _UNSAFE_IN_FILE_NAME.sub(lambda match: f"%{ord(match[0]):02X}", name)
        is_too_long = len(stem.encode()) > _MAX_STEM_BYTES
        if is_too_long or used_stems.setdefault(normalize_name(stem), stem) != stem:
            prefix = stem.encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
            # No id is escaped to "%7E", so this cannot be another id's plain stem.
            stem = f"{prefix}%7E{hashlib.sha256(name.encode()).hexdigest()[:16]}"
        stems[name] = stem
    return stems


def _build_suppression_sql(rows: str, header: CatalogueHeader) -> str:
    """Return the query `rows` with 0 plays in suppressed rows, and NULL groups in pooled ones."""
    if (minimum := header.min_streams) <= 1:
        return rows
    groups = [quote_group(name) for name in header.by]
    keys = ["track_id", *groups]
    is_large = " AND ".join([f"sum(plays) >= {minimum}", *(f"{key} IS NOT NULL" for key in groups)])
    pooled_streams = "sum(if(is_large, 0, streams)) OVER (PARTITION BY track_id)"
    replacements = [
        "if(is_visible, plays, 0) AS plays",
        *(f"if(is_large, stored.{group}, NULL) AS {group}" for group in groups),
    ]
    is_same_group = " AND ".join(f"stored.{key} IS NOT DISTINCT FROM sizes.{key}" for key in keys)
    return f"""
        SELECT stored.* REPLACE ({", ".join(replacements)}) FROM ({rows}) AS stored JOIN (
            SELECT *, is_large OR {pooled_streams} >= {minimum} AS is_visible FROM (
                SELECT {", ".join(keys)}, sum(plays) AS streams, {is_large} AS is_large
                FROM ({rows}) GROUP BY {", ".join(keys)})
        ) AS sizes ON {is_same_group}"""


def _get_file_version(file: Path) -> tuple[int, ...]:
    """The inode is included since an atomic replacement may keep the size and the time."""
    status = file.stat()
    return status.st_dev, status.st_ino, *get_stat_signature(file)


@lru_cache(maxsize=4)
def _load_catalogue(file: Path, file_version: tuple[int, ...]) -> Catalogue | None:
    with open_cursor(file) as cursor:
        metadata = cursor.execute(
            f"SELECT value FROM parquet_kv_metadata({quote_sql_path(file)}) WHERE key = 'msaf_skip'"
        ).fetchone()
    return Catalogue(file, metadata[0], file_version) if metadata else None


def _split_groups(columns: Sequence[Array]) -> Iterator[tuple[ProfileKey, Array | slice]]:
    """Yield each combination of the columns' values, with the indices of its rows."""
    if not columns:
        yield (), slice(None)
        return
    import pandas as pd

    groups = pd.DataFrame(dict(enumerate(columns))).groupby(list(range(len(columns)))).indices
    for values, rows in sorted(groups.items()):
        yield values if isinstance(values, tuple) else (values,), rows
