"""YouTube Studio's audience retention: one curve for one video, without individual plays."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from msaf_skip.errors import MsafSkipError
from msaf_skip.logs.formats.columns import ColumnRequest
from msaf_skip.logs.options import LogOptions
from msaf_skip.logs.schema import PlayQuery
from msaf_skip.skips.catalogue import COUNT_COLUMNS
from msaf_skip.skips.histogram import PlayOutcome
from msaf_skip.tables.reader import Table, TableColumn
from msaf_skip.tables.sql import quote_sql_string
from msaf_skip.util.types import Array

COLUMNS = ("Video position (%)", "Absolute audience retention (%)")

_DEFAULT_VIEW_COUNT = 10_000
_MAX_POINT_COUNT = 10_000


def build_query(tables: Sequence[Table], options: LogOptions, request: ColumnRequest) -> PlayQuery:
    """Count the curve's falls as skips, its rises as joins, and the last viewers as finishes.

    The curve starts at the view count, so that is the stream count.
    """
    (table,) = tables
    if request.by:
        raise MsafSkipError(f"{table.path}: a retention curve cannot be counted by={request.by[0]}")
    if options.video_duration is None:
        raise MsafSkipError(f"{table.path}: a retention curve needs video_duration= in seconds")
    duration_ms = round(options.video_duration * 1000)
    view_count = options.views or _DEFAULT_VIEW_COUNT
    positions, retention = _read_curve(table)
    starts = np.rint(np.append(0, positions) / 100 * duration_ms).astype(int)
    viewers = np.rint(np.append(100, retention) / 100 * view_count).astype(int)
    steps = zip(starts[:-1], np.diff(starts).clip(1), -np.diff(viewers), strict=True)
    rows = [
        (PlayOutcome.SKIP if decrease > 0 else PlayOutcome.JOIN, start, span, decrease)
        for start, span, decrease in steps
    ]
    rows.append((PlayOutcome.FINISH, duration_ms, 1, viewers[-1]))
    video_id = quote_sql_string(get_video_id(table.path, options))
    values = ", ".join(
        f"({video_id}, {outcome}, {start}, {span}, {duration_ms}, {plays})"
        for outcome, start, span, plays in rows
        if plays
    )
    columns = ", ".join(["track_id", *COUNT_COLUMNS])
    return PlayQuery(tables, f"FROM (VALUES {values}) AS curve({columns})")


def get_video_id(path: Path, options: LogOptions) -> str:
    return options.video_id or path.name.removesuffix(".gz").rpartition(".")[0] or path.name


def _read_curve(table: Table) -> tuple[Array, Array]:
    """Return the positions and the retention at each, both in percent."""
    without_percent_signs = {
        name: TableColumn(f"replace({column.sql}::VARCHAR, '%', '')", "VARCHAR")
        for name, column in table.columns.items()
    }
    numbers = replace(table, columns=without_percent_signs)
    select = ", ".join(
        f"coalesce({numbers.build_number_sql(name)}, 'nan') AS value{index}"
        for index, name in enumerate(COLUMNS)
    )
    clauses = f"WHERE NOT ({table.blank_row_sql}) ORDER BY 1 LIMIT {_MAX_POINT_COUNT + 1}"
    positions, retention = numbers.fetch(select, clauses).values()
    is_curve = (
        2 <= len(positions) <= _MAX_POINT_COUNT
        and 0 <= positions[0] <= 1
        and 98 <= positions[-1] <= 100
        and (np.diff(positions) > 0).all()
        and ((retention >= 0) & (retention < 1e4)).all()
    )
    if not is_curve:
        raise MsafSkipError(
            f"{table.path}: expected one video's curve, with one retention at each position "
            "from 0 to 100%"
        )
    return positions, retention
