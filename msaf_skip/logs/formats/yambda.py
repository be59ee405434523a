"""Yandex Music's Yambda data set, which has each play as a whole percent of its track."""

from collections.abc import Sequence
from dataclasses import replace

from msaf_skip.logs.formats.columns import ColumnRequest, build_raw_value_sql
from msaf_skip.logs.options import LogOptions
from msaf_skip.logs.schema import ColumnMapping, PlayIdentity, PlayQuery
from msaf_skip.skips.histogram import PlayOutcome
from msaf_skip.tables.reader import Table, TableColumn

COLUMNS = ("item_id", "played_ratio_pct", "track_length_seconds")


def build_query(tables: Sequence[Table], options: LogOptions, request: ColumnRequest) -> PlayQuery:
    (table,) = tables
    if table.get_column("item_id").is_list:
        table = _unnest_lists(table)
    percent, seconds = map(table.build_number_sql, COLUMNS[1:])
    groups, identity = request.build_group_sql(table), None
    if "timestamp" in table:
        epoch = table.build_number_sql("timestamp")  # Seconds since the log began
        if "date" in groups:
            groups["date"] = f"DATE '1970-01-01' + floor({epoch} / 86400)::INTEGER"
        if request.with_identity:
            user = [build_raw_value_sql(table, "uid"), "user"] if "uid" in table else []
            identity = PlayIdentity(epoch, *user)
    return ColumnMapping(
        [table],
        build_raw_value_sql(table, "item_id"),
        f"floor({percent}) * nullif({seconds}, 0) * 10",
        f"if({percent} >= 100, {PlayOutcome.FINISH}, {PlayOutcome.SKIP})",
        groups,
        duration=f"{seconds} * 1000",
        span="greatest(_duration / 100, 1)",
        identity=identity,
    ).build_query()


def _unnest_lists(table: Table) -> Table:
    """Convert the sequential layout, which has a row of lists for each user, to the flat one."""
    select = ", ".join(
        f"unnest({column.sql}) AS {column.sql}" if column.is_list else column.sql
        for column in table.columns.values()
    )
    columns = {
        name: TableColumn(column.sql, column.type.removesuffix("[]"))
        for name, column in table.columns.items()
    }
    return replace(table, source=f"(SELECT {select} FROM {table.source})", columns=columns)
