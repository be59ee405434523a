"""The tables of `find_losses` as text and HTML, and the sentences that state their findings."""

from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from msaf_skip.display.plot import format_time
from msaf_skip.errors import format_truncated_list
from msaf_skip.skips.comparisons import find_clearest_difference
from msaf_skip.skips.drops import count_tested_songs, find_worst_section
from msaf_skip.skips.losses import MIN_STREAMS

_INTERVAL = "95% interval"
_SIGNED = "{:+z.1f}"
_SAME_TIME_SECONDS = 2
_MAX_HTML_ROWS = 60
_NO_COMPARISON = (
    "No comparison: that requires at least 2 other songs of a similar length, each with a "
    f"listeners column and {MIN_STREAMS} streams."
)


class TableBlock(NamedTuple):
    """A heading, columns of formatted cells with their headers, and sentences below them."""

    heading: str
    columns: Sequence[tuple[str, list[str]]]
    sentences: Sequence[str] = ()

    def to_text(self) -> str:
        frame = self._build_frame()
        lines = [] if frame.empty else frame.to_string(index=False).splitlines()
        return "\n".join(filter(None, [self.heading, *map(str.rstrip, lines), *self.sentences]))

    def to_html(self) -> str:
        frame = self._build_frame()
        heading = f"<p><strong>{escape(self.heading)}</strong></p>" if self.heading else ""
        table = "" if frame.empty else frame.to_html(index=False, max_rows=_MAX_HTML_ROWS)
        return heading + table + "".join(f"<p>{escape(text)}</p>" for text in self.sentences)

    def _build_frame(self) -> pd.DataFrame:
        cells = np.array([cells for _, cells in self.columns], object).T
        return pd.DataFrame(cells, columns=[header for header, _ in self.columns], dtype=object)


def format_loss_cells(losses: pd.DataFrame) -> list[dict[str, str]]:
    """Format each row of `section_losses`. An undefined value is an empty string."""
    cells = _format_loss_columns(losses)
    return [dict(zip(cells, row, strict=True)) for row in zip(*cells.values(), strict=True)]


def summarize_losses(losses: pd.DataFrame) -> list[str]:
    """Return a sentence about the song's overall level, and one about its worst drop."""
    if losses["adjusted_excess"].isna().all():
        return [_NO_COMPARISON]
    row = losses.iloc[0]
    level = (
        f"Overall, its listeners skip at {row['level']:.2f} times the rate of {row['n_peers']} "
        f"similar songs ({_INTERVAL} {row['level_low']:.2f} to {row['level_high']:.2f})."
    )
    if (worst := find_worst_section(losses)) is None:
        return [level, "No section clearly loses more listeners than that level predicts."]
    row = losses.iloc[worst]
    drop = (
        f"The clearest drop is in “{_collapse_whitespace(row['label'])}” at "
        f"{format_time(row['start'])}: {row['share']:.1%} of those who reach it leave, against "
        f"{row['adjusted_expected']:.1%} at this song's level."
    )
    return [level, drop]


def format_song_name(row: Any) -> str:
    """Return "title (track id)", or the id of a song without a title."""
    track_id, title = row["track_id"], row.get("title", row["track_id"])
    return _collapse_whitespace(track_id if title == track_id else f"{title} ({track_id})")


def format_comparison_name(row: Any) -> str:
    pair = _collapse_whitespace(f"{row['group']} against {row['against']}")
    return pair if row["group"] == row["track_id"] else f"{format_song_name(row)}: {pair}"


def format_sections(table: pd.DataFrame) -> list[TableBlock]:
    """Return a block for each song, which compares its sections with the catalogue."""
    blocks = []
    for _, losses in table.groupby("track_id", sort=False):
        cells, first_row = _format_loss_columns(losses), losses.iloc[0]
        columns = [
            ("start", _format_times(losses["start"])),
            ("section", list(map(_collapse_whitespace, losses["label"]))),
            ("reached", cells["reached"]),
            ("left", cells["share"]),
            (_INTERVAL, cells["share_range"]),
        ]
        if any(cells["expected"]):
            columns += [
                ("catalogue", cells["expected"]),
                ("at its level", cells["adjusted_expected"]),
                ("adjusted excess", cells["adjusted_excess"]),
                (_INTERVAL, cells["adjusted_excess_range"]),
            ]
        heading = f"{format_song_name(first_row)} (sections: {first_row['sections']})"
        blocks.append(TableBlock(heading, columns, summarize_losses(losses)))
    return blocks


def format_drops(drops: pd.DataFrame, table: pd.DataFrame) -> TableBlock:
    """Format the result of `rank_drops` for `table`."""
    if not (song_count := count_tested_songs(table)):
        return TableBlock("The worst drops", [], [_NO_COMPARISON])
    columns = [
        ("song", _format_song_names(drops)),
        ("start", _format_times(drops["start"])),
        ("section", list(map(_collapse_whitespace, drops["label"]))),
        ("reached", _format_counts(drops["reached"])),
        ("left", _format_percentages(drops["share"])),
        ("at its level", _format_percentages(drops["adjusted_expected"])),
        ("adjusted excess", _format_percentages(drops["adjusted_excess"], _SIGNED)),
        ("extra skips", _format_counts(drops["extra_skips"])),
        (
            "q-value",
            [f"{q:.3f}" if q >= 1e-3 else "<0.001" for q in drops["q_value"]],
        ),
    ]
    heading = f"The worst drops, corrected for {song_count:,} song{'s' * (song_count > 1)}"
    sentences = ["No drop is significant after this correction."] if drops.empty else []
    findings = table[
        (table["adjusted_excess_low"] > 0) & ~table["track_id"].isin(drops["track_id"])
    ]
    if len(findings):
        names = _format_song_names(findings.sort_values("p_value").drop_duplicates("track_id"))
        sentences.append(
            f"Significant only before the correction: {format_truncated_list(names, 5)}."
        )
    return TableBlock(heading, columns, sentences)


def format_levels(table: pd.DataFrame) -> TableBlock:
    """Return a line for each song, with its overall level."""
    level, low, high = (
        _format_numbers(table[name], "{:.2f}") for name in ("level", "level_low", "level_high")
    )
    columns = [
        ("song", _format_song_names(table)),
        ("streams", _format_counts(table["streams"])),
        ("level", level),
        (_INTERVAL, _join_bounds(low, high)),
    ]
    sentence = "The level is a song's skip rate divided by that of songs of a similar length."
    return TableBlock(
        "", columns, [sentence if any(level) else _NO_COMPARISON, *_list_ranking_notes(table)]
    )


def format_openings(table: pd.DataFrame) -> TableBlock:
    """Return a line for each song, with its intro and its first chorus."""
    columns = [
        ("song", _format_song_names(table)),
        ("streams", _format_counts(table["streams"])),
        ("intro ends", _format_times(table["intro_end"])),
        ("left in it", _format_percentages(table["left_in_intro"])),
        (_INTERVAL, _format_intervals(table, "left_in_intro")),
        ("first chorus", _format_times(table["chorus_start"])),
        ("reached it", _format_percentages(table["reached_chorus"])),
        (_INTERVAL, _format_intervals(table, "reached_chorus")),
    ]
    return TableBlock("", columns, _list_ranking_notes(table))


def format_differences(table: pd.DataFrame) -> list[TableBlock]:
    """Return a block for each comparison of two groups or two mixes."""
    blocks = []
    for (_, group, against), rows in table.groupby(["track_id", "group", "against"], sort=False):
        has_same_times = rows["start"].equals(rows["other_start"])
        columns = [("start", _format_times(rows["start"]))] if has_same_times else []
        columns.append(("section", list(map(_collapse_whitespace, rows["label"]))))
        for prefix, name in (("", group), ("other_", against)):
            start, end = rows[f"{prefix}start"], rows[f"{prefix}end"]
            if not has_same_times:
                columns += [("start", _format_times(start)), ("length", _format_times(end - start))]
            columns.append(("reached", _format_counts(rows[f"{prefix}reached"])))
            columns.append((f"left: {name}", _format_percentages(rows[f"{prefix}share"])))
        columns += _format_difference_columns(rows, "difference")
        first_row = rows.iloc[0]
        heading = f"{format_comparison_name(first_row)} (sections: {first_row['sections']})"
        blocks.append(TableBlock(heading, columns, list(_summarize_differences(rows))))
    return blocks


def format_totals(totals: pd.DataFrame) -> TableBlock:
    """Format the result of `GroupComparison.sum_over_songs`."""
    columns = [("songs", _format_counts(totals["n_songs"]))]
    for prefix, side in (("", "group"), ("other_", "against")):
        columns += [
            (side, list(map(_collapse_whitespace, totals[side]))),
            ("streams", _format_counts(totals[f"{prefix}streams"])),
            ("left", _format_percentages(totals[f"{prefix}share"])),
        ]
    columns += _format_difference_columns(totals, "difference within songs")
    return TableBlock("Total across songs", columns)


def _summarize_differences(rows: pd.DataFrame) -> Iterator[str]:
    if (clearest := find_clearest_difference(rows)) is None:
        yield "No section clearly differs."
        return
    row = rows.iloc[clearest]
    yield (
        f"The clearest difference is in “{row['label']}” at {format_time(row['start'])}: "
        f"{row['share']:.1%} of those who reach it leave in {row['group']}, and "
        f"{row['other_share']:.1%} in {row['against']}."
    )
    times, other_times = (
        np.array([row[f"{prefix}start"], row[f"{prefix}end"]]) for prefix in ("", "other_")
    )
    if np.abs(times - other_times).max() >= _SAME_TIME_SECONDS:
        yield (
            f"It runs from {' to '.join(_format_times(times))} in one and from "
            f"{' to '.join(_format_times(other_times))} in the other; an earlier or longer section "
            "loses more."
        )


def _list_ranking_notes(table: pd.DataFrame) -> list[str]:
    note = f"Songs with fewer than {MIN_STREAMS} streams are ranked after the others."
    return [note] if (table["streams"] < MIN_STREAMS).any() else []


def _format_loss_columns(losses: pd.DataFrame) -> dict[str, list[str]]:
    return {
        "reached": _format_counts(losses["reached"]),
        "share": _format_percentages(losses["share"]),
        "share_range": _format_intervals(losses, "share"),
        "expected": _format_percentages(losses["expected"]),
        "adjusted_expected": _format_percentages(losses["adjusted_expected"]),
        "adjusted_excess": _format_percentages(losses["adjusted_excess"], _SIGNED),
        "adjusted_excess_range": _format_intervals(losses, "adjusted_excess", _SIGNED),
    }


def _format_difference_columns(table: pd.DataFrame, header: str) -> list[tuple[str, list[str]]]:
    return [
        (header, _format_percentages(table["difference"], _SIGNED)),
        (_INTERVAL, _format_intervals(table, "difference", _SIGNED)),
    ]


def _format_song_names(table: pd.DataFrame) -> list[str]:
    return list(map(format_song_name, table.filter(["track_id", "title"]).to_dict("records")))


def _format_numbers(values: Iterable[Any], pattern: str) -> list[str]:
    return ["" if pd.isna(value) else pattern.format(value) for value in values]


def _format_percentages(fractions: pd.Series, pattern: str = "{:.1f}%") -> list[str]:
    return _format_numbers(100 * fractions.to_numpy(), pattern)


def _format_counts(counts: pd.Series) -> list[str]:
    return _format_numbers(counts, "{:,}")


def _format_intervals(table: pd.DataFrame, name: str, pattern: str = "{:.1f}") -> list[str]:
    low, high = (_format_percentages(table[f"{name}_{side}"], pattern) for side in ("low", "high"))
    return _join_bounds(low, high)


def _join_bounds(lows: Sequence[str], highs: Sequence[str]) -> list[str]:
    return [low and f"{low} to {high}" for low, high in zip(lows, highs, strict=True)]


def _format_times(times: Iterable[float]) -> list[str]:
    return ["" if pd.isna(time) else format_time(time) for time in times]


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())
