"""The figures of `find_losses`. Each `draw_` function fills a matplotlib figure and returns it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from msaf_skip.display.plot import escape_plot_text, format_time
from msaf_skip.report.loss_formatting import format_comparison_name
from msaf_skip.skips.comparisons import OPENING_COLUMNS, compute_distances_from_zero
from msaf_skip.skips.drops import rank_drops
from msaf_skip.skips.losses import MIN_STREAMS

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

type RetentionCurve = tuple[pd.DataFrame, pd.DataFrame]
"""A song's rows of `section_losses`, and its result of `compute_retention`."""

_MAX_PANELS = 4
_MAX_RANKED_SONGS = 15
_WIDTH_INCHES, _ROW_INCHES, _MARGIN_INCHES, _MAX_PANEL_INCHES = 11, 0.28, 1.2, 12
_RETENTION_INCHES = 4
_INTERVAL_NOTE = "95% intervals, coloured if clear"
_SONG_COLOUR, _OTHER_COLOUR = "#2b3a55", "#b6bcc6"
_ABOVE_COLOUR, _BELOW_COLOUR, _NEUTRAL_COLOUR = "#c8372d", "#2171b5", "#6b7280"
# A section that is shorter than this fraction of the song has no room for a label.
_MIN_LABELLED_FRACTION = 0.015


def select_clearest(table: pd.DataFrame, limit: int = _MAX_PANELS) -> tuple[pd.DataFrame, str]:
    """Return the rows of at most `limit` songs or comparisons, and a caption if some are omitted.

    The songs in `rank_drops` come first, in its order, and then the others by their p-values.
    """
    if "difference" in table:
        keys, noun, scores = (
            ["track_id", "group"],
            "comparisons",
            compute_distances_from_zero(table),
        )
    else:
        keys, noun = ["track_id"], "songs"
        worst_drops = rank_drops(table).groupby("track_id")["adjusted_excess"].max()
        p_values = table["p_value"].where(table["adjusted_excess"] > 0).fillna(1)
        scores = table["track_id"].map(worst_drops).fillna(-p_values).to_numpy(float)
    panels = table.groupby(keys, sort=False).ngroup().to_numpy()
    if (panel_count := panels.max() + 1) <= limit:
        return table, ""
    selected = pd.Series(scores).groupby(panels).max().nlargest(limit).index
    rows = pd.concat([table[panels == panel] for panel in selected])
    return rows, f"The {limit} clearest of {panel_count:,} {noun}"


def draw_sections(figure: Figure, table: pd.DataFrame) -> Figure:
    """Draw each section's share beside its prediction from the song's level, and their ratio."""
    series = {"this song": "share", "expected at its level": "adjusted_expected"}
    for rows, share_axes, ratio_axes in _create_panels(figure, table, ["track_id"]):
        _draw_shares(share_axes, rows, series)
        _set_song_titles(share_axes, ratio_axes, rows)
        ratios = rows["hazard_ratio"]
        ratio_axes.set_xscale("log", base=2)
        ratio_axes.set_xlim(min(1 / 4, ratios.min() / 1.5), max(4, ratios.max() * 2.5))
        ratio_axes.xaxis.set_major_formatter("{x:.3g}")
        _draw_test_intervals(ratio_axes, rows, "hazard_ratio", null_value=1, scale=1)
        ratio_axes.set_xlabel(f"actual / expected skip rate ({_INTERVAL_NOTE})")
    return figure


def draw_differences(figure: Figure, table: pd.DataFrame) -> Figure:
    """Draw each section's share on both sides, and the difference."""
    for rows, share_axes, difference_axes in _create_panels(figure, table, ["track_id", "group"]):
        row = rows.iloc[0]
        _draw_shares(share_axes, rows, {row["group"]: "share", row["against"]: "other_share"})
        share_axes.set_title(escape_plot_text(format_comparison_name(row), 100), loc="left")
        _draw_test_intervals(difference_axes, rows, "difference", null_value=0, scale=100)
        difference_axes.set_xlabel(f"difference in points ({_INTERVAL_NOTE})")
    return figure


def draw_retention(figure: Figure, curves: Sequence[RetentionCurve]) -> Figure:
    """Draw each song's retention and the catalogue's over the song's sections."""
    figure.set_size_inches(_WIDTH_INCHES, _RETENTION_INCHES * len(curves))
    panels = figure.subplots(len(curves), squeeze=False)[:, 0]
    for axes, (rows, curve) in zip(panels, curves, strict=True):
        first_row = rows.iloc[0]
        label = f"this song ({first_row['reached']:,} streams)"
        axes.plot(curve["time"], 100 * curve["retention"], color=_SONG_COLOUR, label=label)
        if curve["expected"].notna().any():
            label = f"the catalogue ({first_row['n_peers']} songs of a similar length)"
            expected = 100 * curve["expected"]
            axes.plot(curve["time"], expected, "--", color=_NEUTRAL_COLOUR, label=label)
        _draw_section_spans(axes, rows, curve)
        axes.set(xlim=(0, curve["time"].iloc[-1]), ylim=(0, 100))
        axes.set(xlabel="time", ylabel="still listening (% of streams)")
        axes.set_xticks(np.arange(0, curve["time"].iloc[-1], _choose_tick_step(curve)))
        axes.xaxis.set_major_formatter(lambda time, _: format_time(time).removesuffix(".0"))
        axes.legend(loc="upper right", fontsize="small")
        _set_song_titles(axes, axes, rows)
    return figure


def draw_levels(figure: Figure, table: pd.DataFrame) -> Figure:
    """Draw the songs with the highest levels, and every song's level against its streams."""
    songs = _select_rankable(table, "level")
    ranking, scatter = _draw_ranking(figure, songs, "level", "streams", scale=1)
    label = "level (skip rate over the catalogue's)"
    ranking.axvline(1, color="black", linewidth=0.8)
    ranking.set(xlabel=f"{label}, with 95% intervals", title="Highest overall skip rates")
    scatter.set(xlabel="streams", xscale="log" if len(songs) else "linear", ylabel=label)
    return figure


def draw_openings(figure: Figure, table: pd.DataFrame, rank: str) -> Figure:
    """Draw the songs that lose the most, and every song's share against the time it covers."""
    time_column, time_label, label = {
        "intro": ("intro_end", "length of the intro (s)", "left in the intro (% of streams)"),
        "chorus": ("chorus_start", "time to the first chorus (s)", "reached it (% of streams)"),
    }[rank]
    songs = _select_rankable(table, OPENING_COLUMNS[rank])
    suffixes = [f"  {format_time(time)}" for time in songs[time_column][:_MAX_RANKED_SONGS]]
    ranking, scatter = _draw_ranking(figure, songs, OPENING_COLUMNS[rank], time_column, suffixes)
    title = f"Losing most {'in the intro' if rank == 'intro' else 'before the chorus'}"
    ranking.set(xlabel=f"{label}, with 95% intervals", title=title)
    scatter.set(xlabel=time_label, ylabel=label)
    return figure


def _select_rankable(table: pd.DataFrame, column: str) -> pd.DataFrame:
    songs = table.dropna(subset=column)
    has_enough_streams = songs["streams"] >= MIN_STREAMS
    return songs[has_enough_streams] if has_enough_streams.any() else songs


def _draw_ranking(
    figure: Figure,
    songs: pd.DataFrame,
    column: str,
    x_column: str,
    suffixes: Sequence[str] = (),
    scale: float = 100,
) -> tuple[Axes, Axes]:
    """Draw the first songs' intervals of `column`, and a scatter plot of all songs."""
    top = songs[:_MAX_RANKED_SONGS]
    figure.set_size_inches(_WIDTH_INCHES, _MARGIN_INCHES + _ROW_INCHES * _MAX_RANKED_SONGS)
    ranking, scatter = figure.subplots(1, 2)
    _draw_intervals(ranking, top, column, [_ABOVE_COLOUR] * len(top), scale)
    names = zip(top.get("title", top["track_id"]), suffixes or [""] * len(top), strict=True)
    ranking.set_yticks(range(len(top)), [escape_plot_text(name, 30) + end for name, end in names])
    ranking.set_ylim(max(len(top), 1) - 0.5, -0.5)
    for rows, colour in ((songs[len(top) :], _OTHER_COLOUR), (top, _ABOVE_COLOUR)):
        scatter.scatter(rows[x_column], scale * rows[column], s=18, color=colour)
    scatter.set_title(f"{len(songs):,} songs")
    return ranking, scatter


def _create_panels(
    figure: Figure, table: pd.DataFrame, keys: list[str]
) -> Iterator[tuple[pd.DataFrame, Axes, Axes]]:
    """Yield the rows of each song or comparison that is shown, with two axes that share y."""
    selected_rows, caption = select_clearest(table)
    if caption:
        figure.suptitle(caption)
    panels = [rows for _, rows in selected_rows.groupby(keys, sort=False)]
    heights = [min(_MARGIN_INCHES + _ROW_INCHES * len(rows), _MAX_PANEL_INCHES) for rows in panels]
    figure.set_size_inches(_WIDTH_INCHES, sum(heights))
    grid = figure.subplots(len(panels), 2, sharey="row", squeeze=False, height_ratios=heights)
    for rows, (left_axes, right_axes) in zip(panels, grid, strict=True):
        yield rows, left_axes, right_axes


def _set_song_titles(name_axes: Axes, level_axes: Axes, rows: pd.DataFrame) -> None:
    row = rows.iloc[0]
    name_axes.set_title(escape_plot_text(row.get("title", row["track_id"]), 50), loc="left")
    if np.isfinite(row["level"]):
        level = f"overall skip rate: {row['level']:.2f} times the catalogue's"
        level_axes.set_title(level, loc="right", fontsize="medium", color=_NEUTRAL_COLOUR)


def _draw_section_spans(axes: Axes, rows: pd.DataFrame, curve: pd.DataFrame) -> None:
    """Shade and label the sections, and annotate each drop."""
    duration = curve["time"].iloc[-1]
    for index, section in enumerate(rows.to_dict("records")):
        start, end = section["start"], min(section["end"], duration)
        centre, is_drop = (start + end) / 2, section["adjusted_excess_low"] > 0
        shade = "#f7dcd9" if is_drop else ("white", "0.95")[index % 2]
        axes.axvspan(start, end, color=shade, linewidth=0, zorder=0)
        colour = _ABOVE_COLOUR if is_drop else _NEUTRAL_COLOUR
        if end - start >= _MIN_LABELLED_FRACTION * duration:
            label = escape_plot_text(section["label"], 16)
            axes.text(centre, 2, label, rotation=90, ha="center", fontsize="small", color=colour)
        if is_drop:
            retention = 100 * np.interp(centre, curve["time"], curve["retention"])
            is_below = retention > 50  # Clear of both the legend and the section labels
            axes.annotate(
                f"{section['share']:.1%} leave\n{section['adjusted_expected']:.1%} expected",
                (centre, retention),
                (0, -32 if is_below else 14),
                textcoords="offset points",
                ha="center",
                fontsize="small",
                color=colour,
            )


def _choose_tick_step(curve: pd.DataFrame) -> float:
    """Return 15 s times the smallest power of two that gives at most 12 ticks."""
    return float(15 * 2 ** max(np.ceil(np.log2(curve["time"].iloc[-1] / 12 / 15)), 0))


def _draw_shares(axes: Axes, rows: pd.DataFrame, columns: Mapping[str, str]) -> None:
    """Draw a pair of bars for each section. `columns` maps legend labels to column names."""
    positions = np.arange(len(rows))
    series = zip(columns.values(), (-0.2, 0.2), (_SONG_COLOUR, _OTHER_COLOUR), strict=True)
    bars = [
        axes.barh(positions + offset, 100 * rows[column], 0.4, color=colour)
        for column, offset, colour in series
    ]
    labels = [
        escape_plot_text(label, 24) + ("" if np.isnan(start) else f"  {format_time(start)}")
        for label, start in zip(rows["label"], rows["start"], strict=True)
    ]
    axes.set_yticks(positions, labels)
    axes.set(xlabel="left (% of those who reached the section)", ylim=(len(rows) - 0.5, -0.5))
    axes.legend(bars, [escape_plot_text(name, 30) for name in columns], fontsize="small")


def _draw_test_intervals(
    axes: Axes, rows: pd.DataFrame, column: str, null_value: float, scale: float
) -> None:
    """Draw the intervals of `column`, coloured if they exclude `null_value`."""
    conditions = [rows[f"{column}_low"] > null_value, rows[f"{column}_high"] < null_value]
    colours = np.select(conditions, [_ABOVE_COLOUR, _BELOW_COLOUR], _NEUTRAL_COLOUR)
    axes.axvline(null_value, color="black", linewidth=0.8)
    _draw_intervals(axes, rows, column, list(colours), scale)
    if rows[column].isna().all():
        axes.text(0.75, 0.5, "nothing to compare with", ha="center", transform=axes.transAxes)


def _draw_intervals(
    axes: Axes, rows: pd.DataFrame, column: str, colours: list[str], scale: float
) -> None:
    positions = np.arange(len(rows))
    axes.hlines(positions, scale * rows[f"{column}_low"], scale * rows[f"{column}_high"], colours)
    axes.scatter(scale * rows[column], positions, s=22, color=colours, zorder=3)
    axes.grid(axis="y", color="0.93")
    axes.set_axisbelow(True)
