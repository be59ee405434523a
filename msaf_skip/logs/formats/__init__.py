"""The log formats, and the selection of one by a table's columns."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from msaf_skip.errors import MsafSkipError
from msaf_skip.logs.formats import apple, generic, roles, spotify, yambda, youtube
from msaf_skip.logs.formats.columns import DATE_ALIASES, ColumnRequest
from msaf_skip.logs.options import LogOptions
from msaf_skip.logs.schema import PlayQuery
from msaf_skip.skips.catalogue import STANDARD_GROUPS
from msaf_skip.tables.reader import Table, describe_file, describe_frame, normalize_column_name

if TYPE_CHECKING:
    import pandas as pd

_PERSONAL_COLUMN = re.compile(r"(^|_)ip(_|$)|user|apple_id|identifier")


@dataclass(frozen=True)
class LogFormat:
    """One format of log.

    Attributes
    ----------
    columns : list of str
        The column names that identify it.
    query_builder : callable
        Maps the columns of its tables to the normalized row.
    date_columns, region_columns : list of str
        The names of the columns that may hold these, best first.
    history_builder : callable or None
        For a personal export, whose files are read together and whose later versions repeat the
        earlier ones: returns a query for the `ts`, `track_id` and `ms_played` of its plays.
    is_curve : bool
        Whether a file is all that is known of one track, so that two cannot be summed.
    """

    columns: Sequence[str]
    query_builder: Callable[[Sequence[Table], LogOptions, ColumnRequest], PlayQuery]
    date_columns: Sequence[str] = ()
    region_columns: Sequence[str] = ()
    history_builder: Callable[[Sequence[Table]], str] | None = None
    is_curve: bool = False

    def list_standard_groups(self, table: Table, options: LogOptions) -> list[str]:
        """Return which of "date" and "region" a table has."""
        request = self._make_request(options, ())
        return [group for group in STANDARD_GROUPS if request.find_group_column(table, group)]

    def build_query(
        self,
        tables: Sequence[Table],
        options: LogOptions,
        by: Sequence[str],
        *,
        with_identity: bool = False,
    ) -> PlayQuery:
        """Return the query for one table or, of a personal export, for all of its tables."""
        if self.history_builder and (personal := list(filter(_PERSONAL_COLUMN.search, by))):
            raise MsafSkipError(
                f"{tables[0].path}: by={personal[0]} would copy personal data into the profiles"
            )
        request = replace(self._make_request(options, by), with_identity=with_identity)
        return self.query_builder(tables, options, request)

    def _make_request(self, options: LogOptions, by: Sequence[str]) -> ColumnRequest:
        dates, regions = self.date_columns, self.region_columns
        candidates = {
            "date": [options.date_column] if options.date_column and dates else dates,
            "region": [options.region_column] if options.region_column and regions else regions,
        }
        return ColumnRequest(by, candidates, options.date_format)


GENERIC = LogFormat(
    generic.COLUMNS, generic.build_query, ["date", *DATE_ALIASES], roles.REGION_NAMES
)
SERVICE_FORMATS = (
    LogFormat(
        spotify.COLUMNS,
        spotify.build_extended_query,
        ["ts"],
        ["conn_country"],
        spotify.build_extended_history_sql,
    ),
    LogFormat(
        spotify.ACCOUNT_COLUMNS,
        spotify.build_account_query,
        ["endTime"],
        history_builder=spotify.build_account_history_sql,
    ),
    LogFormat(
        apple.COLUMNS,
        apple.build_query,
        apple.DATE_COLUMNS,
        apple.REGION_COLUMNS,
        apple.build_history_sql,
    ),
    LogFormat(yambda.COLUMNS, yambda.build_query, ["timestamp"]),
    LogFormat(youtube.COLUMNS, youtube.build_query, is_curve=True),
)


def open_log(
    source: Path | pd.DataFrame, options: LogOptions, display_path: Path | None = None
) -> tuple[LogFormat, Table]:
    """Open a table and select its format. It is generic if it matches no service's columns.

    Naming a column other than the date or region also selects the generic format.
    """
    named_columns = roles.list_named_columns(options)
    is_generic = bool(named_columns.keys() - {"date_column", "region_column", "id_column"})
    services = () if is_generic else SERVICE_FORMATS
    if isinstance(source, Path):
        track_names = [options.track_column] if options.track_column else roles.TRACK_NAMES
        position = options.position_column or generic.COLUMNS[1]
        headers: list[Sequence[str]] = [(track, position) for track in track_names]
        headers += [service.columns for service in services]
        table = describe_file(source, headers, display_path)
    else:
        table = describe_frame(source)
    log_format = next(
        (known for known in (GENERIC, *services) if table.has_columns(known.columns)), GENERIC
    )
    ignored = set(map(normalize_column_name, options.ignore_columns or ()))
    ignored -= set(map(normalize_column_name, [*named_columns.values(), *log_format.columns]))
    columns = {name: column for name, column in table.columns.items() if name not in ignored}
    decimal_mark = options.decimal_mark or table.decimal_mark
    return log_format, replace(table, columns=columns, decimal_mark=decimal_mark)


def has_log_columns(file: Path, options: LogOptions) -> bool:
    """Return whether `file` is a table with the required columns of some format."""
    try:
        log_format, table = open_log(file, options)
    except MsafSkipError:
        return False
    return log_format is not GENERIC or all(roles.find_required_columns(table, options))
