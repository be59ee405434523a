"""Open the inputs of a call (files, directories, globs or a DataFrame), and guard its outputs."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import pandas as pd

from msaf_skip.errors import MsafSkipError
from msaf_skip.logs.formats import spotify
from msaf_skip.logs.inputs import find_logs, hash_frame
from msaf_skip.sessions.columns import REQUIRED_HEADERS
from msaf_skip.tables.reader import Table, find_tables, open_frame, open_table
from msaf_skip.util.files import PathLike, to_path_list
from msaf_skip.util.overwrite_guard import OverwriteGuard

type TableSource = PathLike | Iterable[PathLike] | pd.DataFrame
type NormalizedSource = list[PathLike] | pd.DataFrame


def normalize_source(source: TableSource, parameter: str) -> NormalizedSource:
    """Return a DataFrame or a non-empty list of paths. Unlike an iterator, it can be reused."""
    if isinstance(source, pd.DataFrame):
        return source
    paths = to_path_list(source)
    if not paths:
        raise MsafSkipError(f"{parameter}=[] names no file")
    if any(isinstance(path, pd.DataFrame) for path in paths):
        raise MsafSkipError(f"{parameter} must be paths or one DataFrame; join several with concat")
    return paths


def normalize_optional_source(
    source: TableSource | None, parameter: str
) -> NormalizedSource | None:
    return None if source is None else normalize_source(source, parameter)


def open_tables(
    source: TableSource, required: Collection[str], alternatives: Sequence[Collection[str]] = ()
) -> list[Table]:
    """Open tables that have the `required` columns, or those of one of the `alternatives`."""
    if isinstance(source, pd.DataFrame):
        return [open_frame(source, required, alternatives)]
    return [open_table(file, required, alternatives) for file in find_tables(source)]


def partition_logs(source: TableSource) -> tuple[list[Table], list[Path]]:
    """Return the opened session logs of `source`, and the files of its Spotify exports."""
    if isinstance(source, pd.DataFrame):
        return open_tables(source, REQUIRED_HEADERS), []
    export_headers = [spotify.COLUMNS, spotify.ACCOUNT_COLUMNS]
    tables, export_files = [], []
    for file in find_logs(source):
        is_export = file.suffix.lower() == ".zip" or spotify.is_empty_list(file)
        table = None if is_export else open_table(file, REQUIRED_HEADERS, export_headers)
        if table and table.has_columns(REQUIRED_HEADERS):
            tables.append(table)
        else:
            export_files.append(file)
    return tables, export_files


def require_model_columns(
    tables: list[Table], columns: Iterable[Sequence[str]], advice: str
) -> None:
    """Raise unless every table has each of `columns`, under one of that column's headers.

    `advice` ends the message, and may contain a ``{column}`` field.
    """
    for headers in columns:
        for table in tables:
            if not table.find_column(*headers):
                raise MsafSkipError(
                    f"{table.path}: no column {headers[0]}, which the model was trained with; "
                    + advice.format(column=headers[0])
                )


def make_output_guard(
    outputs: Iterable[PathLike | None],
    inputs: Sequence[NormalizedSource | None],
    also_read: Sequence[NormalizedSource | None],
    overwrite: bool,
) -> OverwriteGuard:
    """Return the guard of a call's outputs. Raise now if one of them may not be written."""
    output_paths = [output for output in outputs if output is not None]
    if not output_paths:
        return OverwriteGuard([])
    # Unlike the guard's own hash, `hash_frame` covers a named index and cells that are lists.
    frame_hashes = [
        hash_frame(source).encode() for source in inputs if isinstance(source, pd.DataFrame)
    ]
    guard = OverwriteGuard(
        [*_list_paths(inputs), *frame_hashes],
        overwrite=overwrite,
        also_read=find_logs(_list_paths([*inputs, *also_read])),
    )
    guard.check_writable(*output_paths)
    return guard


def _list_paths(sources: Iterable[NormalizedSource | None]) -> list[PathLike]:
    return [path for source in sources if isinstance(source, list) for path in source]
