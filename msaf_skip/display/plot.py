"""A `Segmentation` as a matplotlib plot or as notebook HTML, and shared plotting utilities.

Sections have the same colours in plots, notebooks and the report.
"""

import io
import warnings
from html import escape
from typing import TYPE_CHECKING

import numpy as np

from msaf_skip.annotations.intervals import UNANNOTATED
from msaf_skip.segmentation import Segmentation, map_label_to_function

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


FIGURE_SUFFIXES = (".png", ".svg", ".pdf")

# All are light enough for dark text.
_GREY = "#c3c8d0"
_LABEL_COLOURS = {
    "intro": "#6fd6bd",
    "verse": "#74b6f7",
    "pre-chorus": "#f7d560",
    "chorus": "#fb9466",
    "bridge": "#c39bf5",
    "instrumental": "#a6d96a",
    "outro": "#f49ac1",
    "silence": _GREY,
    "speech": "#d9c7a3",
}
_FALLBACK_COLOURS = (
    "#8fd3e8",
    "#f2b880",
    "#b4a7f0",
    "#cfdc7a",
    "#eea0a0",
    "#7fcf9b",
    "#dba8dc",
    "#a9c9b4",
)
# Two shades of one colour, since more would suggest that numbered sections repeat.
_DEFAULT_LABEL_COLOURS = ("#8fb4d6", "#c2d8ec")
_TEXT_COLOUR = "#14181f"
# Fractions of the plot's height.
_EXTENDED_HEIGHT, _DOWNBEAT_HEIGHT, _BEAT_HEIGHT = 0.16, 0.07, 0.035


def assign_section_colours(result: Segmentation) -> list[str]:
    """Colour each section by its function or, failing that, by its label."""
    fallback_colours: dict[str, str] = {}
    colours = []
    for index, label in enumerate(result.labels):
        if label == f"section {index + 1}":
            colours.append(_DEFAULT_LABEL_COLOURS[index % 2])
        elif label == UNANNOTATED:
            colours.append(_GREY)
        elif (function := map_label_to_function(label) or label) in _LABEL_COLOURS:
            colours.append(_LABEL_COLOURS[function])
        else:
            colours.append(
                fallback_colours.setdefault(
                    label, _FALLBACK_COLOURS[len(fallback_colours) % len(_FALLBACK_COLOURS)]
                )
            )
    return colours


def format_time(seconds: float) -> str:
    """Return a time as minutes, seconds and tenths, such as 1:04.5."""
    minutes, tenths = divmod(round(seconds * 10), 600)
    return f"{minutes}:{tenths / 10:04.1f}"


def plot_segmentation(result: Segmentation, ax: Axes | None) -> Axes:
    """Draw with x in seconds and y in axes coordinates, so that it can overlay any other plot."""
    if ax is None:
        import matplotlib.pyplot as plt

        _, ax = plt.subplots(figsize=(11, 2.6), layout="constrained")
    if not ax.has_data():
        ax.set(xlim=(0, result.duration), ylim=(0, 1), xlabel="Time (s)")
        ax.set_ylabel("Boundary likelihood")
        ax.yaxis.set_visible(result.curve is not None)
        if result.bpm:
            ax.set_title(_format_tempo(result), loc="right", fontsize="small")
    limits = ax.get_xlim()
    transform = ax.get_xaxis_transform()
    sections = zip(
        result.intervals, _list_captions(result), assign_section_colours(result), strict=True
    )
    for (start, end), label, colour in sections:
        ax.axvspan(start, end, facecolor=colour, edgecolor="white", alpha=0.5)
        ax.text(
            (start + end) / 2,
            0.97,
            label,
            transform=transform,
            ha="center",
            va="top",
            rotation=90 if (end - start) / result.duration < 0.008 * len(label) else 0,
            fontsize="small",
            color=_TEXT_COLOUR,
            bbox={"facecolor": colour, "edgecolor": "none", "pad": 1.5},
            clip_on=True,
            parse_math=False,
        )
    if result.extended:
        ax.vlines(
            result.extended.times[1:-1],
            0,
            _EXTENDED_HEIGHT,
            colors=_TEXT_COLOUR,
            transform=transform,
        )
    if len(result.beats):
        heights = np.where(result.beat_positions == 1, _DOWNBEAT_HEIGHT, _BEAT_HEIGHT)
        ax.vlines(
            result.beats,
            0,
            heights,
            colors=_TEXT_COLOUR,
            lw=0.4,
            transform=transform,
            label="beats",
        )
    if result.curve:
        ax.plot(
            result.curve.times, result.curve.values, color=_TEXT_COLOUR, lw=1, transform=transform
        )
    ax.set_xlim(limits)
    return ax


def format_html(result: Segmentation) -> str:
    """Return a coloured strip for each level and a table, with no script or style sheet."""
    columns = {
        "start": [format_time(time) for time in result.times[:-1]],
        "end": [format_time(time) for time in result.times[1:]],
        "label": result.labels,
    }
    if result.letters:
        columns["letter"] = result.letters
    if result.confidences is not None:
        columns["confidence"] = ["", *(f"{value:.2f}" for value in result.confidences)]
    if result.label_confidences is not None:
        columns["label confidence"] = [f"{value:.2f}" for value in result.label_confidences]
    if len(result.downbeats):
        # A downbeat just before a boundary is that of the next section.
        bars = np.diff(np.searchsorted(result.downbeats, result.times - 0.1))
        columns["bars"] = [str(count) for count in bars]
    header = "".join(f"<th>{name}</th>" for name in columns)
    rows = "".join(
        "<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in row) + "</tr>"
        for row in zip(*columns.values(), strict=True)
    )
    title = f"{result.algorithm or 'Segmentation'}: {len(result.labels)} sections"
    title += f", {_format_tempo(result)}" if result.bpm else ""
    strips = "".join(map(_format_level_html, result.levels))
    # The classes stop Jupyter's MathJax from typesetting a label with dollar signs.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{escape(title)}</b></p>'
        f"{strips}<table><tr>{header}</tr>{rows}</table></div>"
    )


def _format_tempo(result: Segmentation) -> str:
    return f"{result.bpm:.4g} bpm"


def _list_captions(result: Segmentation) -> list[str]:
    if result.label_confidences is None:
        return result.labels
    pairs = zip(result.labels, result.label_confidences, strict=True)
    return [f"{label} {confidence:.0%}" for label, confidence in pairs]


def _format_level_html(level: Segmentation) -> str:
    sections = zip(level.intervals, level.labels, assign_section_colours(level), strict=True)
    blocks = "".join(
        f'<div title="{escape(label)}" style="width:{(end - start) / level.duration:.3%};'
        f"background:{colour};color:{_TEXT_COLOUR};overflow:hidden;white-space:nowrap;text-indent:4px;"
        f'box-shadow:inset -1px 0 white">{escape(label)}</div>'
        for (start, end), label, colour in sections
    )
    return f'<div style="display:flex;font:12px/28px sans-serif;margin-bottom:2px">{blocks}</div>'


def render_figure(figure: Figure, suffix: str) -> bytes:
    """Render a figure in the format of one of `FIGURE_SUFFIXES`."""
    stream = io.BytesIO()
    with warnings.catch_warnings():
        # An id in a script that the font lacks is still legible in the tables.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(stream, format=suffix.lower().removeprefix("."), dpi=110)
    return stream.getvalue()


def escape_plot_text(text: str, max_length: int = 60) -> str:
    """Truncate a user's text to one line of `max_length`, and escape matplotlib's mathtext."""
    line = " ".join(text.split())
    return (line if len(line) <= max_length else f"{line[: max_length - 1]}…").replace("$", r"\$")
