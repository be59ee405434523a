"""Read and write skip profiles: a table of one track, or an entry of a catalogue."""

import hashlib
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from msaf_skip.errors import MsafSkipError
from msaf_skip.skips.catalogue import is_catalogue, open_catalogue
from msaf_skip.skips.histogram import BIN_RATE, MAX_SECONDS, SkipProfile
from msaf_skip.tables.reader import Table, describe_file, open_table
from msaf_skip.util.files import (
    PathLike,
    hash_file,
    is_file,
    is_parquet,
    write_text,
)
from msaf_skip.util.types import Array

PROFILE_COLUMNS = ("time", "skips")

# With fewer rows, a common factor of their bin indices may be a coincidence.
_MIN_ROWS_TO_DETECT_STEP = 20


@dataclass(frozen=True)
class CatalogueEntry:
    """A track in a catalogue, which users name as ``all.parquet/007.csv``.

    It is not a file, so it cannot be linked, copied or hashed as one.
    """

    catalogue: Path
    stem: str

    def __str__(self) -> str:
        return str(self.catalogue / f"{self.stem}.csv")

    def exists(self) -> bool:
        if not is_catalogue(self.catalogue):
            return False
        catalogue = open_catalogue(self.catalogue)
        return catalogue.track_of(self.stem) in catalogue.streams

    def read(self) -> SkipProfile:
        catalogue = open_catalogue(self.catalogue)
        return catalogue.profile(catalogue.track_of(self.stem))


ProfileSource = Path | CatalogueEntry


def resolve_profile_source(source: PathLike | CatalogueEntry) -> ProfileSource:
    """Return the catalogue entry that a path names, or else the path."""
    if isinstance(source, CatalogueEntry):
        return source
    path = Path(source)
    if is_parquet(path.parent) and is_file(path.parent):
        return CatalogueEntry(path.parent, path.name.removesuffix(".csv"))
    return path


def get_profile_file(source: ProfileSource) -> Path:
    """Return the file that holds a profile."""
    return source.catalogue if isinstance(source, CatalogueEntry) else source


def list_catalogue_entries(catalogue: Path) -> dict[str, ProfileSource]:
    """Return each profile of a catalogue, by its stem."""
    return {stem: CatalogueEntry(catalogue, stem) for stem in open_catalogue(catalogue).ids}


def hash_profile_source(path: PathLike | CatalogueEntry) -> str:
    """Return the hash of a file, or of the counts of a catalogue entry."""
    source = resolve_profile_source(path)
    if isinstance(source, CatalogueEntry):
        return hashlib.sha256(source.read().skips.tobytes()).hexdigest()
    return hash_file(source)


def is_profile_file(file: Path) -> bool:
    """Return whether `file` is a table with the columns of a skip profile."""
    try:
        return describe_file(file, [PROFILE_COLUMNS]).has_columns(PROFILE_COLUMNS)
    except MsafSkipError:
        return False


def read_profile(path: PathLike | CatalogueEntry) -> SkipProfile:
    """Read a skip profile from a table or a catalogue.

    Parameters
    ----------
    path : path
        A table of `time`, `skips` and optionally `listeners`, whose rows may be in any order and
        omit bins without skips. Or a track of a catalogue, as ``all.parquet/007.csv``.

    Returns
    -------
    SkipProfile

    Examples
    --------
    >>> read_profile("song.skips.csv").skips.sum()  # doctest: +SKIP
    """
    source = resolve_profile_source(path)
    if isinstance(source, CatalogueEntry):
        return source.read()
    if is_catalogue(source):
        raise MsafSkipError(
            f"{source}: a catalogue of many tracks; name one, as in {source}/<id>.csv"
        )
    table = open_table(source, PROFILE_COLUMNS)
    columns = _read_columns(table)
    bins = _convert_to_bins(columns["time"], table)
    skips = np.zeros(bins.max() + 1)
    skips[bins] = columns["skips"]
    if "listeners" not in columns:
        return SkipProfile(skips)
    # Nobody skipped in an omitted bin, so it had the listeners of the next row.
    order = np.argsort(bins)
    listeners = columns["listeners"][order[np.searchsorted(bins[order], np.arange(len(skips)))]]
    return SkipProfile(skips, listeners, has_known_duration=not 0 < listeners[-1] <= skips[-1])


def write_profile(path: PathLike, profile: SkipProfile) -> None:
    """Write a profile as CSV.

    Parameters
    ----------
    path : path
        A new file, or a profile to replace. Any other file, such as a log, is never replaced.
    profile : SkipProfile

    Examples
    --------
    >>> write_profile("007.csv", read_profile("all.parquet/007.csv"))  # doctest: +SKIP
    """
    file = Path(path)
    if is_file(file) and file.stat().st_size and not is_profile_file(file):
        raise MsafSkipError(f"{file}: exists and is not a skip profile; choose another path")
    write_text(file, format_profile(profile))


def format_profile(profile: SkipProfile) -> str:
    """Return the CSV text of a profile."""
    columns = {"skips": profile.skips}
    if profile.listeners is not None:
        columns["listeners"] = profile.listeners
    counts = np.column_stack(list(columns.values())).ravel()
    # One format string for the whole file is ten times as fast as formatting each cell.
    is_integral = (counts % 1 == 0).all()
    row_format = (",%d" if is_integral else ",%.15g") * len(columns) + "\n"
    times = _format_bin_times(1 << len(profile.skips).bit_length())[: len(profile.skips)]
    values = tuple((counts.astype(int) if is_integral else counts).tolist())
    return f"time,{','.join(columns)}\n{row_format.join([*times, '']) % values}"


@lru_cache(maxsize=8)
def _format_bin_times(length: int) -> list[str]:
    return [f"{index / BIN_RATE:.1f}" for index in range(length)]


def _read_columns(table: Table) -> dict[str, Array]:
    names = [name for name in (*PROFILE_COLUMNS, "listeners") if name in table]
    # A clean file is read much faster without a search for blank rows and grouped thousands.
    columns = table.fetch(_build_select_sql(table, names, quick=True))
    if not all(_is_count(values).all() for values in columns.values()):
        columns = _read_validated_columns(table, names)
    if not len(columns["time"]):
        raise MsafSkipError(f"{table.path}: the skip profile has no rows")
    return columns


def _read_validated_columns(table: Table, names: list[str]) -> dict[str, Array]:
    """Drop blank rows and a blank `listeners` column, and reject any other invalid cell."""
    condition = f"WHERE NOT ({table.blank_row_sql})"
    columns = table.fetch(_build_select_sql(table, names, quick=False), condition)
    select = ", ".join(f"coalesce({table.build_text_sql(name)}, '') AS {name}" for name in names)
    cells = table.fetch(select, condition)
    if "listeners" in columns and not any(cells["listeners"]):
        del columns["listeners"]
    for name, values in columns.items():
        if len(invalid_rows := np.flatnonzero(~_is_count(values))):
            raise MsafSkipError(
                f"{table.path}: {name} is {cells[name][invalid_rows[0]][:40]!r} in data row "
                f"{invalid_rows[0] + 1}; expected a plain number, 0 or more"
            )
    return columns


def _build_select_sql(table: Table, names: list[str], quick: bool) -> str:
    return ", ".join(
        f"coalesce({table.build_number_sql(name, quick=quick)}, 'nan') AS {name}" for name in names
    )


def _is_count(values: Array) -> Array:
    return np.isfinite(values) & (values >= 0)


def _convert_to_bins(times: Array, table: Table) -> Array:
    expected = "time must be the start of each 0.1 s bin, in seconds"
    if times.max() > MAX_SECONDS:
        raise MsafSkipError(f"{table.path}: time {times.max():g} is past 24 hours; {expected}")
    bins = np.rint(times * BIN_RATE).astype(int)
    is_off_grid = np.abs(times * BIN_RATE - bins) > 0.05
    if is_off_grid.any():
        raise MsafSkipError(f"{table.path}: found time {times[is_off_grid][0]:g}, but {expected}")
    row_counts = np.bincount(bins)
    if row_counts.max() > 1:
        raise MsafSkipError(
            f"{table.path}: time {row_counts.argmax() / BIN_RATE:g} is in several rows; "
            "a profile has one song and one row for each bin"
        )
    step = np.gcd.reduce(bins - bins.min())
    if step > 1 and len(bins) >= _MIN_ROWS_TO_DETECT_STEP:
        raise MsafSkipError(f"{table.path}: time rises by {step / BIN_RATE:g}, but {expected}")
    return bins
