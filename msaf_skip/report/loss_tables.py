"""One song's rows in each table of `find_losses`. These functions run in worker processes."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from msaf_skip.detectors.registry import DEFAULT_ALGORITHM
from msaf_skip.errors import MsafSkipError, format_truncated_list
from msaf_skip.report.loss_inputs import (
    NO_AUDIO,
    PROFILE_ALGORITHM,
    REFERENCE,
    LossSong,
    SectionFinder,
    SongSkipped,
)
from msaf_skip.segmentation import validate_duration
from msaf_skip.skips.comparisons import (
    Group,
    GroupComparison,
    MissingGroupError,
    compare_sections,
    summarize_opening,
)
from msaf_skip.skips.histogram import SkipProfile
from msaf_skip.skips.losses import (
    Columns,
    SectionCounts,
    Trend,
    compute_loss_columns,
    count_sections,
)

# Two profiles of one recording differ in duration by at most this. Two mixes rarely do.
_SAME_RECORDING_SECONDS = 2


def compute_section_rows(finder: SectionFinder, trend: Trend, song: LossSong) -> Columns:
    """Compare a song's sections with the catalogue."""
    profile = song.read_profile()
    sections = finder.find_sections(song, profile)
    columns = compute_loss_columns(profile, sections, trend, song.profile_name)
    return _prepend_constants(columns, track_id=song.id, sections=finder.select_source(song))


def compute_opening_row(finder: SectionFinder, song: LossSong) -> Columns:
    """Summarize a song's intro and first chorus."""
    profile, source = song.read_profile(), finder.select_source(song)
    sections = None if source == PROFILE_ALGORITHM else finder.find_sections(song, profile)
    if sections is None or not sections.has_labels:
        raise SongSkipped(
            f"{song.name}: {source} does not label sections; finding the intro and the chorus "
            f"requires the audio and {DEFAULT_ALGORITHM}, or a file of labelled sections",
            "no section labels" if sections or song.track.audio else NO_AUDIO,
        )
    columns = summarize_opening(count_sections(profile, sections, song.profile_name))
    return _prepend_constants(columns, track_id=song.id, sections=source)


def compute_group_rows(
    finder: SectionFinder, comparison: GroupComparison, song: LossSong
) -> Columns:
    """Compare groups of a song's plays, over the same sections."""
    profile, profiles = song.read_profile(), song.read_group_profiles(comparison.column)
    try:
        pairs = comparison.pair_groups(profiles, song.name)
    except MissingGroupError as error:
        raise SongSkipped(str(error), "no plays on one side of the comparison") from error
    sections = finder.find_sections(song, profile)
    count_sections(profile, sections, song.profile_name)  # Validates the duration

    def count_group(group: Group) -> SectionCounts:
        members = [(profiles[value].skips, profiles[value].listeners) for value in group.values]
        total = SkipProfile(*np.array(members).sum(axis=0))
        return count_sections(total, sections, song.profile_name, is_subset=True)

    tables = [
        _prepend_constants(
            compare_sections(count_group(group), count_group(other), len(pairs)),
            track_id=song.id,
            sections=finder.select_source(song),
            group=group.name,
            against=other.name,
        )
        for group, other in pairs
    ]
    return _concatenate_columns(tables)


def compute_mix_rows(
    finder: SectionFinder, other: LossSong, other_finder: SectionFinder, song: LossSong
) -> Columns:
    """Compare a song with another mix, or with other plays of the same recording."""
    profile, other_profile = song.read_profile(), other.read_profile()
    sections, source = finder.find_sections(song, profile), other_finder.select_source(other)
    has_reference = other.sections is not None or other.track.reference is not None
    has_sections = has_reference if source == REFERENCE else source != PROFILE_ALGORITHM
    other_sections = other_finder.find_sections(other, other_profile) if has_sections else None
    if other_sections is None or not other_sections.has_labels:
        subject = (
            f"{song.name} and {other.name}, which has no labelled sections (against_sections=)"
        )
        validate_duration(
            profile.duration, other_profile.duration, _SAME_RECORDING_SECONDS, subject
        )
        other_sections = sections
    columns = compare_sections(
        count_sections(profile, sections, song.profile_name),
        count_sections(other_profile, other_sections, other.profile_name),
    )
    if np.isnan(columns["start"] + columns["other_start"]).all():
        labels, other_labels = (
            format_truncated_list(dict.fromkeys(side.labels)) for side in (sections, other_sections)
        )
        raise MsafSkipError(
            f"{song.name}: none of its section labels ({labels}) is one of the other mix's "
            f"({other_labels})"
        )
    group, against = (song.name, other.name) if song.id == other.id else (song.id, other.id)
    return _prepend_constants(
        columns, track_id=song.id, sections=finder.select_source(song), group=group, against=against
    )


def build_table(songs: Sequence[Columns]) -> pd.DataFrame:
    """Concatenate the songs' rows. Counts that may be missing become nullable integers."""
    table = pd.DataFrame(_concatenate_columns(songs))
    if "other_reached" not in table:
        return table
    return table.astype(dict.fromkeys(("reached", "left", "other_reached", "other_left"), "Int64"))


def _concatenate_columns(tables: Sequence[Columns]) -> Columns:
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def _prepend_constants(columns: Columns, **constants: str) -> Columns:
    row_count = len(next(iter(columns.values())))
    return {name: [value] * row_count for name, value in constants.items()} | columns
