"""Comparisons of section counts: between two mixes, between groups of plays, and between songs."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import pandas as pd

from msaf_skip.annotations.intervals import UNANNOTATED
from msaf_skip.errors import MsafSkipError, format_truncated_list
from msaf_skip.segmentation import map_label_to_function
from msaf_skip.skips.losses import MIN_STREAMS, Columns, SectionCounts
from msaf_skip.skips.proportions import (
    compute_exact_proportion,
    compute_stratified_difference,
    compute_wilson_proportion,
    divide_or_nan,
    subtract_proportions,
)
from msaf_skip.util.text import normalize_name
from msaf_skip.util.types import Array

OTHER_GROUPS = "the rest"
OPENING_COLUMNS = {"intro": "left_in_intro", "chorus": "reached_chorus"}
"""The column that each ranking of the songs' openings sorts by."""

_SIDE_PREFIXES = ("", "other_")


class MissingGroupError(MsafSkipError):
    """A song has no plays on one side of a comparison."""


class Group(NamedTuple):
    """One side of a comparison: its name, and the values of the group column that it sums."""

    name: str
    values: list[str]


@dataclass(frozen=True)
class GroupComparison:
    """Which values of a catalogue's group column are compared with which.

    A group is one value, or several with commas between them. For the column `date`, a value may
    be a range such as ``2024-05-01..2024-05-07``. Without `groups`, each value is a group. Without
    `against`, each group is compared with the other groups or, if it is the only one, with all
    other values.
    """

    column: str
    groups: Sequence[str] = ()
    against: str | None = None

    def __post_init__(self) -> None:
        for group in self._named_groups:  # A mistyped date is one error, not one for each song
            self._select_values(group, ())

    def pair_groups(self, values: Collection[str], name: str) -> list[tuple[Group, Group]]:
        """Return the pairs to compare, given the `values` in which the song `name` has plays."""
        members = {group: self._select_values(group, values) for group in self._named_groups}
        for group in (group for group in members if not members[group]):
            raise MissingGroupError(
                f"{name}: has no plays in {group}, or fewer than the catalogue's minimum; "
                f"it has {format_truncated_list(values, 6) or 'none'}"
            )
        named = Counter(value for group in self._named_groups for value in members[group])
        for value in (value for value, count in named.items() if count > 1):
            raise MsafSkipError(f"{value} is in two groups, which must be disjoint")
        groups = [Group(group, members[group]) for group in self.groups]
        groups = groups or [Group(value, [value]) for value in values if value not in named]
        if self.against is not None:
            pairs = [(group, Group(self.against, members[self.against])) for group in groups]
        elif len(groups) == 2:
            pairs = [(groups[0], groups[1])]
        else:
            pool = named if len(self.groups) > 1 else values
            pairs = [
                (group, Group(OTHER_GROUPS, [value for value in pool if value not in group.values]))
                for group in groups
            ]
        if not pairs or not all(other.values for _, other in pairs):
            raise MissingGroupError(
                f"{name}: has no other {self.column} to compare with; "
                f"it has {format_truncated_list(values) or 'none'}"
            )
        return pairs

    def sum_over_songs(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return a row for each comparison in `table`, over whole songs and across all of them.

        `difference` is stratified by song, so groups that play different songs do not differ for
        that reason alone.
        """
        keys = ["group", "against"]
        aggregations = {
            prefix + name: (prefix + column, function)
            for prefix in _SIDE_PREFIXES
            for name, column, function in (("streams", "reached", "first"), ("left", "left", "sum"))
        }
        songs = table.groupby([*keys, "track_id"], sort=False).agg(**aggregations).reset_index()
        if self.against is None and len(songs[keys].drop_duplicates()) > 1:
            # A song with only two values has one pair, in which each is the rest of the other.
            pairs = songs[songs["against"] != OTHER_GROUPS]
            swapped_names = ["against", "group", "track_id", "other_streams", "other_left"]
            swapped = pairs.set_axis([*swapped_names, "streams", "left"], axis=1)
            songs = pd.concat([songs, swapped]).assign(against=OTHER_GROUPS)
        comparisons = songs.groupby(keys)
        rows = []
        for (group, against), strata in comparisons:
            streams, left = (
                strata[[prefix + name for prefix in _SIDE_PREFIXES]].to_numpy(np.int64).T
                for name in ("streams", "left")
            )
            row = {"group": group, "against": against, "n_songs": len(strata)}
            for prefix, trials, skips in zip(
                _SIDE_PREFIXES, streams.sum(1), left.sum(1), strict=True
            ):
                row |= {f"{prefix}streams": trials, f"{prefix}left": skips}
                row[f"{prefix}share"] = skips / trials
            difference = compute_stratified_difference(left, streams, comparisons.ngroups)
            rows.append(row | difference.to_columns("difference"))
        return pd.DataFrame(rows)

    @property
    def _named_groups(self) -> list[str]:
        return [*self.groups, *([] if self.against is None else [self.against])]

    def _select_values(self, group: str, values: Iterable[str]) -> list[str]:
        parts = [part.strip() for part in group.split(",")]
        if self.column == "date":
            periods = list(map(_parse_period, parts))
            return [day for day in values if any(first <= day <= last for first, last in periods)]
        if group in values:  # A value may contain a comma, or differ from another only in case
            return [group]
        names = set(map(normalize_name, [group, *parts]))
        return [value for value in values if normalize_name(value) in names]


def compare_sections(
    counts: SectionCounts, other_counts: SectionCounts, table_count: int = 1
) -> Columns:
    """Pair the sections of two disjoint sets of plays, and subtract their shares.

    Parameters
    ----------
    counts, other_counts : SectionCounts
        The second verse of one is paired with the second verse of the other.
    table_count : int
        The number of such comparisons whose intervals must hold simultaneously.

    Returns
    -------
    dict
        The columns `label`, `start`, `end`, `reached`, `left` and `share`; all but the first again
        with the prefix ``other_``; and `difference`, with its interval. A section that one side
        lacks has NaN in that side's columns.
    """
    pairs = pair_sections(counts.label, other_counts.label)
    comparison_count = table_count * sum(None not in pair for pair in pairs)
    columns: Columns = {
        "label": [
            other_counts.label[other_index or 0] if index is None else counts.label[index]
            for index, other_index in pairs
        ]
    }
    shares = []
    sides = zip(_SIDE_PREFIXES, (counts, other_counts), zip(*pairs, strict=True), strict=True)
    for prefix, side, indices in sides:
        rows = [-1 if index is None else index for index in indices]
        for name in ("start", "end", "reached", "left"):
            columns[prefix + name] = np.append(getattr(side, name), np.nan)[rows]
        left, reached = columns[f"{prefix}left"], columns[f"{prefix}reached"]
        columns[f"{prefix}share"] = divide_or_nan(left, reached)
        shares.append(compute_exact_proportion(left, reached, comparison_count))
    return columns | subtract_proportions(*shares).to_columns("difference")


def pair_sections(
    labels: Sequence[str], other_labels: Sequence[str]
) -> list[tuple[int | None, int | None]]:
    """Return the index pairs of matching sections, in order. An unmatched one pairs with None."""
    other_keys = _build_section_keys(other_labels, labels)
    unmatched = {key: index for index, key in enumerate(other_keys)}
    pairs: list[tuple[int | None, int | None]] = [
        (index, unmatched.pop(key, None))
        for index, key in enumerate(_build_section_keys(labels, other_labels))
    ]
    # A section that only the other side has is inserted after its predecessor there.
    for index in unmatched.values():
        position = [other_index for _, other_index in pairs].index(index - 1) + 1 if index else 0
        pairs.insert(position, (None, index))
    return pairs


def find_clearest_difference(table: pd.DataFrame) -> int | None:
    """Return the index of the interval that is furthest from 0, or None if all contain 0."""
    distances = compute_distances_from_zero(table)
    return int(distances.argmax()) if distances.any() else None


def compute_distances_from_zero(table: pd.DataFrame) -> Array:
    """Return the distance between 0 and each row's interval of `difference`."""
    low, high = (table[f"difference_{bound}"].to_numpy() for bound in ("low", "high"))
    return np.nan_to_num(np.maximum(low, -high)).clip(0)


def summarize_opening(counts: SectionCounts) -> Columns:
    """Return one row about a song's intro and its first chorus.

    The columns are `streams`; `intro_end` in seconds, and the fraction that `left_in_intro`; and
    `chorus_start`, and the fraction that `reached_chorus`. They are NaN for a song that does not
    start with an intro, or that has no chorus.
    """
    functions = [
        "silence" if label == UNANNOTATED else map_label_to_function(label)
        for label in counts.label
    ]
    leading = takewhile(lambda function: function in ("silence", "intro"), functions)
    intros = [index for index, function in enumerate(leading) if function == "intro"]
    intro_end = left = chorus_start = reached = np.nan
    if intros:
        intro_end, left = counts.end[intros[-1]], counts.left[: intros[-1] + 1].sum()
    if "chorus" in functions:
        chorus = functions.index("chorus")
        chorus_start, reached = counts.start[chorus], counts.reached[chorus]
    streams = counts.reached[:1]
    return {
        "streams": streams,
        "intro_end": [intro_end],
        **compute_wilson_proportion(np.array([left]), streams).to_columns("left_in_intro"),
        "chorus_start": [chorus_start],
        **compute_wilson_proportion(np.array([reached]), streams).to_columns("reached_chorus"),
    }


def rank_songs(songs: pd.DataFrame, column: str) -> pd.DataFrame:
    """Sort songs by `column`, the greatest loss first. Those under `MIN_STREAMS` follow."""
    loss = -songs[column] if column == OPENING_COLUMNS["chorus"] else songs[column]
    order = np.lexsort((-loss, songs["streams"] < MIN_STREAMS, loss.isna()))
    return songs.iloc[order].reset_index(drop=True)


def _build_section_keys(
    labels: Sequence[str], other_labels: Sequence[str]
) -> list[tuple[str, int]]:
    """Return each section's name, and which occurrence of that name it is.

    The 2 of "Verse 2" is part of the name only if `other_labels` also number their verses.
    """
    numbered_names = {name for name, number in map(_split_label, other_labels) if number}
    occurrences: Counter[str] = Counter()
    keys = []
    for name, number in map(_split_label, labels):
        full_name = name + number if name in numbered_names else name
        occurrences[full_name] += 1
        keys.append((full_name, occurrences[full_name]))
    return keys


def _split_label(label: str) -> tuple[str, str]:
    """Return "prechorus" and "2" for "Pre-Chorus 2"."""
    normalized = re.sub(r"[\s_-]", "", label.casefold())
    name = normalized.rstrip("0123456789")
    return name, normalized.removeprefix(name)


def _parse_period(text: str) -> tuple[str, str]:
    """Return the first and the last ISO date of a day, or of a range whose ends may be omitted."""
    if match := re.fullmatch(r"([\d-]*)(?:\s*(\.\.)\s*([\d-]*))?", text):
        first, last = match[1], match[3] if match[2] else match[1]
        with suppress(ValueError):
            start, end = map(date.fromisoformat, (first or "0001-01-01", last or "9999-12-31"))
            if text and start <= end:
                return str(start), str(end)
    raise MsafSkipError(
        f"{text!r} is not a day or a period; expected 2024-05-01 or 2024-05-01..2024-05-07"
    )
