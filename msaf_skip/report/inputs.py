"""The tracks of `report` and `losses`, and the catalogue that their losses are compared with."""

from collections.abc import Sequence
from pathlib import Path

from msaf_skip.datasets.discovery import is_dataset, resolve_tracks
from msaf_skip.datasets.layout import Track, list_profiles, list_tracks
from msaf_skip.errors import MsafSkipError
from msaf_skip.skips.losses import Trend, downsample_profile
from msaf_skip.skips.profile import CatalogueEntry, ProfileSource
from msaf_skip.util.files import PathLike
from msaf_skip.util.parallel import run_batch

FILES_DIRECTORY = "report_files"


def find_tracks(
    inputs: Sequence[PathLike],
    skip_profile: PathLike | None = None,
    reference: PathLike | None = None,
) -> tuple[list[Track], list[MsafSkipError]]:
    """Return the tracks of files, directories, globs or one data set, as `resolve_tracks` does.

    The audio copies of a report inside an input directory are excluded.
    """
    return resolve_tracks(
        inputs,
        fallback_kinds=("skip_profile",),
        skip_profile=skip_profile,
        reference=reference,
        accept_dataset=True,
        find_outputs=lambda files: [file for file in files if file.parent.name == FILES_DIRECTORY],
    )


def read_trend(
    tracks: Sequence[Track], catalogue: PathLike | None, n_jobs: int
) -> tuple[Trend, list[MsafSkipError]]:
    """Return the trend of `list_trend_sources`, and an error for each unreadable profile."""
    sources = list_trend_sources(tracks, catalogue)
    batch = run_batch(downsample_profile, sources, title="Reading the catalogue", n_jobs=n_jobs)
    return Trend.from_downsampled(batch.results), batch.failures


def list_trend_sources(tracks: Sequence[Track], catalogue: PathLike | None) -> list[ProfileSource]:
    """List the profiles of `catalogue` or, for None, of `tracks` and those stored with them."""
    if catalogue is None:
        sources = [track.skip_profile for track in tracks if track.skip_profile]
        containers = sorted(set(filter(None, map(_get_container, sources))))
        sources = [source for path in containers for source in _list_sources(path)] + sources
    else:
        sources = _list_sources(Path(catalogue))
        if not sources:
            raise MsafSkipError(f"catalogue={catalogue} contains no skip profiles")
    return list({Path(str(source)).absolute(): source for source in sources}.values())


def deduplicate_errors(errors: Sequence[MsafSkipError]) -> list[MsafSkipError]:
    """Drop repeated messages: a bad profile fails both in the catalogue and as a song."""
    return list({str(error): error for error in errors}.values())


def _get_container(source: ProfileSource) -> Path | None:
    """Return the catalogue, or the data set's profile directory, that contains `source`."""
    if isinstance(source, CatalogueEntry):
        return source.catalogue
    return source.parent if source.parent.name == "skip_profiles" else None


def _list_sources(path: Path) -> list[ProfileSource]:
    """List the profiles of a data set, a catalogue or a directory."""
    if is_dataset(path):
        return [track.skip_profile for track in list_tracks(path) if track.skip_profile]
    sources = list(list_profiles(path).values())
    # A directory of audio with sidecar profiles may contain other CSV files.
    return [source for source in sources if source.stem.endswith(".skips")] or sources
