"""DuckDB connections, SQL quoting, and translation of DuckDB's errors.

DuckDB is imported by the first connection, so importing this module is cheap.
"""

import glob
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from msaf_skip.errors import MsafSkipError
from msaf_skip.util.files import PathLike

if TYPE_CHECKING:
    import duckdb

type Connection = duckdb.DuckDBPyConnection

DEFAULT_MEMORY_GB = 2.5
_GB_PER_THREAD = 0.25
_MAX_MEMORY_GB = 1e6
_CSV_ERROR_CAUSES = {
    "state machine": "its line endings may be mixed",
    "unterminated quote": "a quote is not closed",
    "Expected Number of Columns": "the row has more or fewer cells than the header",
    "Invalid unicode": "not UTF-8 text",
}


def quote_sql_string(text: str) -> str:
    """Return `text` as an SQL literal."""
    return "'" + text.replace("'", "''") + "'"


def quote_sql_list(values: Iterable[str]) -> str:
    return f"[{', '.join(map(quote_sql_string, values))}]"


def quote_sql_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def quote_sql_path(file: Path) -> str:
    """Return a literal that DuckDB's readers do not expand as a glob."""
    return quote_sql_string(glob.escape(str(file.absolute())))


def format_reader_arguments(file: Path) -> str:
    """Return the arguments for a DuckDB reader to read `file`, without Hive partition columns."""
    return f"{quote_sql_path(file)}, hive_partitioning=false"


@contextmanager
def open_cursor(path: PathLike) -> Iterator[Connection]:
    """Yield a cursor for small queries. Its errors become one line that names `path`."""
    with translate_duckdb_errors(path), _get_shared_database(os.getpid()).cursor() as cursor:
        yield cursor


@contextmanager
def open_database(
    memory_gb: float = DEFAULT_MEMORY_GB, threads: int | None = None
) -> Iterator[Connection]:
    """Yield a database for large queries. Past `memory_gb`, it spills to a temporary directory."""
    if not _GB_PER_THREAD <= memory_gb < _MAX_MEMORY_GB:
        raise MsafSkipError(
            f"memory_gb={memory_gb:g} must be from {_GB_PER_THREAD} to {_MAX_MEMORY_GB:,.0f}"
        )
    with tempfile.TemporaryDirectory(prefix="msaf_skip_") as directory:
        settings = {"temp_directory": directory, "memory_limit": f"{memory_gb:f}GB"}
        with (
            _connect_database(preserve_insertion_order="false", **settings) as database,
            database.cursor() as cursor,
        ):
            ((core_count,),) = cursor.execute("SELECT current_setting('threads')").fetchall()
            thread_count = min(threads or core_count, int(memory_gb / _GB_PER_THREAD))
            cursor.execute(f"SET threads={thread_count}")
            yield cursor


@contextmanager
def translate_duckdb_errors(path: PathLike) -> Iterator[None]:
    """Raise a DuckDB error of the block as a one-line `MsafSkipError` that names `path`."""
    import duckdb

    try:
        yield
    except RuntimeError as error:
        if str(error) == "Query interrupted":  # DuckDB's report of Ctrl-C
            raise KeyboardInterrupt from error
        raise
    except duckdb.OutOfMemoryException as error:
        raise MsafSkipError(
            f"{path}: out of memory, or of space in the temporary directory"
        ) from error
    except duckdb.Error as error:
        message = str(error)
        if write_failure := re.search(r'Could not (?:write|fsync)[^"]*"(.*)"', message):
            # The full disk may be the output's or the temporary directory's, whatever `path` is.
            directory, cause = Path(write_failure[1]).parent, message.rpartition(": ")[2]
            raise MsafSkipError(
                f"{path}: a file in {directory} cannot be written: {cause}"
            ) from error
        if isinstance(error, duckdb.ParserException | duckdb.BinderException):
            raise  # A bug in the query, not a problem of the file
        # Omit the offending row, which may hold personal data, and advice on DuckDB's options.
        first_line = message.splitlines()[0].partition("{")[0].rstrip(". ")
        causes = [cause for marker, cause in _CSV_ERROR_CAUSES.items() if marker in message]
        cause = ": ".join([first_line.removeprefix("Invalid Input Error: "), *causes[:1]])
        raise MsafSkipError(f"{path}: not a readable table: {cause}") from error


@cache
def _get_shared_database(_process_id: int) -> Connection:
    """Connect once per process: that takes several times as long as reading a profile."""
    return _connect_database()


def _connect_database(**settings: str) -> Connection:
    """Return a connection to query through `cursor()`.

    A cursor prints no progress bar. The connection's own bar cannot be disabled: in Jupyter
    without ipywidgets, DuckDB rejects any change to that setting.
    """
    import duckdb

    database = duckdb.connect(config={"autoinstall_known_extensions": False, **settings})
    database.execute("SET GLOBAL TimeZone='UTC'")
    return database
