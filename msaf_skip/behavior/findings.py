"""The result of `analyse_behavior`, and its tables, figures and files."""

from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from msaf_skip.behavior.analyses import Aggregate, Specificity, summarize_region_differences
from msaf_skip.behavior.boundaries import BoundaryResponse, Delay, ExampleTrack
from msaf_skip.display.plot import render_figure
from msaf_skip.logs.tally import Tally
from msaf_skip.util.files import PathLike
from msaf_skip.util.overwrite_guard import OverwriteGuard
from msaf_skip.util.text import format_csv

if TYPE_CHECKING:
    from matplotlib.figure import Figure

OUTPUT_NAMES = (
    "summary.csv aggregate_relative.csv aggregate_absolute.csv distances_by_day.csv "
    "distances_by_region.csv regions.csv drift.csv example.csv example_boundaries.csv delay.csv "
    "boundary_response.csv boundary_response_by_section.csv boundary_response.png "
    "fig02-04_aggregate.png fig05-06_specificity_by_day.png fig05-06_specificity_by_region.png "
    "regions.png fig07-09_drift.png fig10-12_example.png delay.png"
).split()
"""Every file that `Behavior.save` may write."""

_DISPLAYED_TABLES = ("boundary_response_by_section", "boundary_response", "regions")
_MAX_DISPLAYED_ROWS = 25


@dataclass(eq=False, repr=False)
class Behavior:
    """The analyses that the logs allow. In a notebook, it displays as tables.

    Attributes
    ----------
    sources : list of path or DataFrame
        The logs, as they were given.
    tally : Tally
        What was counted.
    n_tracks : int
        The number of tracks in the logs.
    aggregate : Aggregate
        The skips and the survival of all songs together.
    specificity : dict
        How well a profile identifies its song, by "day" and by "region".
    regions, drift : DataFrame or None
        The differences between pairs of regions, and between a song's days.
    example : ExampleTrack or None
        One track's profile beside its boundaries.
    delay : Delay or None
        The grid search for the time from a boundary to its surge.
    notes : list of str
        Why an analysis or a track is missing.
    boundary_response : BoundaryResponse or None
        Observed over expected skips around section boundaries, pooled over songs.
    """

    sources: list[PathLike | pd.DataFrame]
    tally: Tally
    n_tracks: int
    aggregate: Aggregate
    specificity: dict[str, Specificity] = field(default_factory=dict)
    regions: pd.DataFrame | None = None
    drift: pd.DataFrame | None = None
    example: ExampleTrack | None = None
    delay: Delay | None = None
    notes: list[str] = field(default_factory=list)
    boundary_response: BoundaryResponse | None = None

    def __repr__(self) -> str:
        return "\n".join([self._format_summary().to_string(), *self._list_sentences()])

    def _repr_html_(self) -> str:
        parts = [self._format_summary().to_frame("value").to_html()]
        parts += [f"<p>{escape(sentence)}</p>" for sentence in self._list_sentences()]
        for name, table in self.tables.items():
            if name in _DISPLAYED_TABLES:
                html = table.to_html(
                    index=False, max_rows=_MAX_DISPLAYED_ROWS, float_format="{:,.3f}".format
                )
                parts.append(f"<h4>{name}</h4>{html}")
        return "\n".join(parts)

    def _format_summary(self) -> pd.Series:
        return pd.Series(
            {
                name: f"{value:,}" if isinstance(value, int) else f"{value:.3f}"
                for name, value in self.summary.items()
            }
        )

    def _list_sentences(self) -> list[str]:
        sentences = [self.boundary_response.format_finding()] if self.boundary_response else []
        if self.regions is not None:
            sentences.append(summarize_region_differences(self.regions))
        return [*sentences, *self.tally.notes, *self.notes]

    @property
    def summary(self) -> dict[str, float]:
        """The headline statistics, by name."""
        statistics = {
            "tracks": self.n_tracks,
            "streams": self.tally.streams,
            "skipped_by_5s": self.aggregate.skipped_by(5),
            "skipped_by_30s": self.aggregate.skipped_by(30),
            "skipped": self.tally.skips / self.tally.streams,
        }
        if self.tally.cutoff_seconds:  # The log omits short plays, so these would be too low
            for name in ("skipped_by_5s", "skipped_by_30s", "skipped"):
                del statistics[name]
        for by, specificity in self.specificity.items():
            statistics[f"map_by_{by}"] = specificity.map
            statistics[f"map_by_{by}_random"] = specificity.random_map
            statistics[f"map_by_{by}_streams_only"] = specificity.streams_only_map
        if self.delay and self.delay.seconds is not None:
            statistics["delay_seconds"] = self.delay.seconds
        if response := self.boundary_response:
            for name in ("ratio", "ratio_low", "ratio_high", "p_value"):
                statistics[f"boundary_{name}"] = getattr(response, name)
        return statistics

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """Every table, by the stem of its file."""
        tables = {
            "summary": pd.DataFrame([self.summary]),
            "aggregate_relative": self.aggregate.relative,
            "aggregate_absolute": self.aggregate.absolute,
            **{f"distances_by_{by}": value.distances for by, value in self.specificity.items()},
        }
        if self.regions is not None:
            tables["regions"] = self.regions
        if self.drift is not None:
            tables["drift"] = self.drift
        if self.example:
            tables["example"] = self.example.curves.assign(track_id=self.example.track_id)
            tables["example_boundaries"] = self.example.boundaries
        if self.delay:
            tables["delay"] = self.delay.scores
        if self.boundary_response:
            tables["boundary_response"] = self.boundary_response.by_lag
            tables["boundary_response_by_section"] = self.boundary_response.by_section
        return tables

    def figures(self) -> dict[str, Figure]:
        """Draw every figure, by the stem of its file."""
        from msaf_skip.behavior import figures

        drawn = {"fig02-04_aggregate": figures.plot_aggregate(self.aggregate)}
        for by, specificity in self.specificity.items():
            drawn[f"fig05-06_specificity_by_{by}"] = figures.plot_specificity(specificity, by)
        if self.regions is not None:
            drawn["regions"] = figures.plot_regions(self.regions)
        if self.drift is not None:
            drawn["fig07-09_drift"] = figures.plot_drift(self.drift)
        if self.example:
            drawn["fig10-12_example"] = figures.plot_example(self.example)
        if self.delay:
            drawn["delay"] = figures.plot_delay(self.delay)
        if self.boundary_response:
            drawn["boundary_response"] = figures.plot_boundary_response(self.boundary_response)
        return drawn

    def save(self, folder: PathLike, *, overwrite: bool = False) -> list[Path]:
        """Write each table as CSV and each figure as PNG, and return the files.

        Files that an earlier run on these logs wrote, and this one does not, are removed.
        """
        contents = {
            f"{stem}.csv": format_csv(table, float_format="%.7g").encode()
            for stem, table in self.tables.items()
        }
        for stem, figure in self.figures().items():
            contents[f"{stem}.png"] = render_figure(figure, ".png")
        guard = OverwriteGuard(self.sources, overwrite=overwrite, also_read=self.tally.inputs)
        paths = [Path(folder, name) for name in contents]
        guard.check_writable(*paths)
        for path in paths:
            guard.write_bytes(path, contents[path.name])
        for name in set(OUTPUT_NAMES) - set(contents):
            guard.remove_own_output(Path(folder, name))
        return paths
