"""The figures, numbered as in the paper."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from msaf_skip.behavior.analyses import (
    FRAGMENT_TIMES,
    Aggregate,
    Specificity,
    normalize_fragments,
    rank_songs_by_drift,
)
from msaf_skip.behavior.boundaries import (
    ALGORITHM,
    TEST_WINDOW,
    BoundaryResponse,
    Delay,
    ExampleTrack,
)
from msaf_skip.display.plot import escape_plot_text

_PANEL_INCHES = (9, 2.7)
_COHORTS_SHOWN = 4
_PAIRS_SHOWN = 10
_MIN_PLOTTED_SKIPS = 20  # A rarer section's interval would take up the whole axis


def plot_aggregate(aggregate: Aggregate) -> Figure:
    figure, (relative, opening, survival) = _create_panels(3)
    percent, first = (
        100 * aggregate.relative.position,
        aggregate.absolute[aggregate.absolute.time < 30],
    )
    relative.plot(percent, 100 * aggregate.relative.skipped)
    _label_axes(relative, "All songs' skips", "position (% of the song)", "% of streams, each 0.5%")
    opening.plot(first.time, 100 * first.skipped)
    _label_axes(opening, "The first 30 s", "time (s)", "% of streams, each 0.1 s")
    survival.plot(percent, 100 * aggregate.relative.survival)
    _label_axes(survival, "Survival", "position (% of the song)", "% still playing")
    return figure


def plot_specificity(specificity: Specificity, by: str) -> Figure:
    figure, (*songs, distances) = _create_panels(3)
    cohorts = specificity.cohorts
    streams = pd.Series(cohorts.streams).groupby(cohorts.tracks).sum()
    for axes, track in zip(songs, streams.nlargest(2).index, strict=True):
        shown = cohorts[np.flatnonzero(cohorts.tracks == track)[:_COHORTS_SHOWN]]
        for group, vector in zip(shown.groups, normalize_fragments(shown.counts), strict=True):
            axes.plot(FRAGMENT_TIMES, vector, linewidth=1, label=escape_plot_text(group))
        _label_axes(axes, f"{escape_plot_text(track)}, by {by}", "time (s)", "fraction of skips")
    for name in ("same_song", "different_song"):
        table = specificity.distances
        distances.fill_between(table.distance, table[name], alpha=0.6, label=name.replace("_", " "))
    title = (
        f"MAP {specificity.map:.3f} (random {specificity.random_map:.3f}; "
        f"from stream counts alone {specificity.streams_only_map:.3f})"
    )
    _label_axes(distances, title, "distance between fragments", "fraction of pairs")
    return figure


def plot_regions(table: pd.DataFrame) -> Figure:
    figure, (axes,) = _create_panels(1)
    shown = table[:_PAIRS_SHOWN]
    pairs = zip(shown.region, shown.other_region, strict=True)
    names = [" and ".join(escape_plot_text(name, 20) for name in pair) for pair in pairs]
    colours = list(np.where(shown.is_clear, "C3", "0.7"))
    axes.barh(range(len(shown)), shown.distance, color=colours, tick_label=names)
    axes.invert_yaxis()
    axes.set(title="The regions that differ most (red if significant)", xlabel="distance")
    return figure


def plot_drift(table: pd.DataFrame) -> Figure:
    figure, (*songs, overall) = _create_panels(3)
    ranked = rank_songs_by_drift(table)
    for axes, kind, track in zip(
        songs, ("Least drift", "Most drift"), (ranked[0], ranked[-1]), strict=True
    ):
        song = table[table.track_id == track]
        streams = axes.twinx()
        streams.bar(song.day, song.streams, color="0.5", alpha=0.2)
        streams.set_ylabel("streams (bars)")
        _plot_distances(axes, song.set_index("day"))
        _label_axes(axes, f"{kind}: {escape_plot_text(track)}", "days since release", "distance")
    days = table.drop(columns=["track_id", "date"]).groupby("day")
    low, high = (days.from_release.quantile(level) for level in (0.25, 0.75))
    overall.fill_between(low.index, low, high, alpha=0.2)
    _plot_distances(overall, days.median())
    _label_axes(overall, "All songs: median and quartiles", "days since release", "distance")
    return figure


def _plot_distances(axes: Axes, days: pd.DataFrame) -> None:
    axes.plot(days.from_release, color="C0", label="from release")
    axes.plot(days.from_release_by_chance, ":", color="C0", label="the same, by chance")
    axes.plot(days.from_previous_day, color="C1", label="from the day before")


def plot_example(song: ExampleTrack) -> Figure:
    figure, panels = _create_panels(3)
    profile, residual, likelihood = panels
    curves = song.curves
    profile.plot(curves.time, curves.skips, linewidth=0.6, label="skips")
    profile.plot(curves.time, curves.trend, label="trend")
    residual.plot(curves.time, curves.residual, linewidth=0.6)
    likelihood.plot(curves.time, curves.likelihood)
    peaks = np.interp(song.estimated, curves.time, curves.likelihood)
    likelihood.plot(song.estimated, peaks, "o", fillstyle="none", label="estimated")
    for axes in panels if len(song.reference) else ():
        transform = axes.get_xaxis_transform()
        axes.vlines(song.reference, 0, 1, "0.6", ":", label="reference", transform=transform)
    _label_axes(profile, escape_plot_text(song.track_id), "time (s)", "skips")
    _label_axes(residual, "Above the trend", "time (s)", "skips")
    _label_axes(likelihood, f"Likelihood of a boundary ({ALGORITHM})", "time (s)", "likelihood")
    # The y range ignores the first seconds, whose counts are far above every surge.
    later = curves[curves.time >= min(10, curves.time.max())]
    profile.set_ylim(0, 1.2 * later.skips.max() + 1)
    residual.set_ylim(0, 1.2 * later.residual.max() + 1)
    return figure


def plot_delay(delay: Delay) -> Figure:
    figure, (axes,) = _create_panels(1)
    for name, scores in delay.scores.set_index("delay").items():
        axes.plot(scores, label=name)
    best = "none beats chance" if delay.seconds is None else f"{delay.seconds:g} s"
    _label_axes(axes, f"Reaction delay on {delay.n_songs} songs: {best}", "delay (s)", "inner F")
    return figure


def plot_boundary_response(response: BoundaryResponse) -> Figure:
    figure, (lags, sections) = _create_panels(2)
    table = response.by_lag
    centres = table.lag + 0.5
    lags.axvspan(*TEST_WINDOW, color="C1", alpha=0.15, linewidth=0, label="tested window")
    lags.fill_between(centres, table.ratio_low, table.ratio_high, alpha=0.25, label="95% interval")
    lags.plot(centres, table.ratio, "o-", markersize=4)
    lags.axhline(1, color="0.4", linewidth=0.8)
    lags.axvline(0, color="0.4", linewidth=0.8)
    lags.legend(loc="upper left", fontsize="small")
    lags.set(
        title=f"Skips around a boundary: ratio {response.ratio:.2f} in the tested window, "
        f"p = {response.p_value:.3f} (songs: {response.n_songs:,})",
        xlabel="time since the boundary (s)",
        ylabel="observed / expected skips",
    )
    table = response.by_section
    table = table[table.expected >= min(_MIN_PLOTTED_SKIPS, table.expected.max())]
    rows = np.arange(len(table))
    sections.plot(table.ratio, rows, "o")
    sections.hlines(rows, table.ratio_low, table.ratio_high)
    sections.axvline(1, color="0.4", linewidth=0.8)
    sections.set_yticks(rows, table.section)
    sections.set(
        title="The tested window, by the section that ends",
        xlabel="observed / expected skips, with 95% interval",
        ylim=(len(table) - 0.5, -0.5),
    )
    return figure


def _create_panels(count: int) -> tuple[Figure, list[Axes]]:
    width, height = _PANEL_INCHES
    figure = Figure((width, height * count), layout="constrained")
    return figure, list(figure.subplots(count, squeeze=False)[:, 0])


def _label_axes(axes: Axes, title: str, xlabel: str, ylabel: str) -> None:
    axes.set(title=title, xlabel=xlabel, ylabel=ylabel)
    axes.set_ylim(bottom=0)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="upper right", fontsize="small")
