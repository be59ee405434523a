"""The report's Jinja templates, and the graphics that the browser scales to a song's time axis."""

from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader
from PIL import Image

from msaf_skip.display.plot import assign_section_colours, format_time
from msaf_skip.segmentation import Curve, Segmentation
from msaf_skip.skips.histogram import BIN_RATE
from msaf_skip.util.files import write_atomically
from msaf_skip.util.types import Array

_PIXELS_PER_SECOND = 8
_IMAGE_WIDTH_RANGE = (1200, 16000)
_POINTS_PER_SECOND = 4
_MAX_POINTS = 8000
_SKIP_BINS_PER_POINT = 5
# The skip rate of the first seconds would flatten the rest of the plot, so the scale ignores it.
_INITIAL_PEAK_SECONDS = 15


@dataclass(frozen=True)
class SkipPlot:
    """An SVG polygon of skips per second. It is clipped at `y_max`, which `peak` may exceed."""

    points: str
    y_max: float
    peak: float
    peak_time: float


def render_template(template_name: str, **context: Any) -> str:
    """Render a template. Every value is escaped, so a song's name or a label stays text."""
    html = _get_environment().get_template(template_name).render(**context)
    # A file name may contain lone surrogates.
    return html.encode(errors="replace").decode()


def read_asset(name: str) -> str:
    """Return the text of a script or style sheet in the templates directory."""
    return (files(__package__) / "templates" / name).read_text(encoding="utf-8")


def write_spectrogram(mel: Array, duration: float, path: Path) -> None:
    """Save log-mel frames as a greyscale JPEG, with the low frequencies at the bottom."""
    low, high = np.percentile(mel, [3, 99.3])
    intensities = ((mel.T[::-1] - low) / max(high - low, 0.1)).clip(0, 1)
    image = Image.fromarray((35 + 220 * intensities).astype(np.uint8))
    width = min(int(np.clip(duration * _PIXELS_PER_SECOND, *_IMAGE_WIDTH_RANGE)), image.width)
    image = image.resize((width, image.height), Image.Resampling.BOX)
    with write_atomically(path) as temporary:
        image.save(temporary, "JPEG", quality=80)


def format_curve_polygon(curve: Curve) -> str:
    """Return a curve as SVG polygon points, downsampled by max pooling to keep every peak."""
    step = max(int(curve.rate / _POINTS_PER_SECOND), len(curve.values) // _MAX_POINTS, 1)
    blocks = np.pad(curve.values, (0, -len(curve.values) % step)).reshape(-1, step)
    frames = np.arange(len(blocks)) * step + blocks.argmax(axis=1)
    return _format_polygon(frames / curve.rate, curve.values[frames])


def build_skip_plot(skips: Array) -> SkipPlot:
    """Downsample a skip histogram to rates per second, and choose the plot's scale."""
    step = max(_SKIP_BINS_PER_POINT, len(skips) // _MAX_POINTS)
    starts = np.arange(0, len(skips), step)
    lengths = np.diff(starts, append=len(skips))
    rates = np.add.reduceat(skips, starts) / lengths * BIN_RATE
    times = (starts + lengths / 2) / BIN_RATE
    later_rates = rates[times >= min(_INITIAL_PEAK_SECONDS, times[-1] / 4)]
    y_max = float(f"{1.1 * later_rates.max() or rates.max() or 1:.2g}")
    points = _format_polygon(times, np.minimum(rates / y_max, 1))
    return SkipPlot(points, y_max, rates.max(), times[rates.argmax()])


def format_section_gradient(result: Segmentation) -> str:
    """Return a CSS gradient with a band for each section, as a thumbnail of the song."""
    ends = result.times[1:] / result.duration
    bands = zip(assign_section_colours(result), ends, strict=True)
    return f"linear-gradient(90deg,{','.join(f'{colour} 0 {end:.1%}' for colour, end in bands)})"


def _format_polygon(times: Array, heights: Array) -> str:
    """Return points with x in seconds, and y from 100 at height 0 to 0 at height 1."""
    points = zip(times.tolist(), (100 - 100 * heights).tolist(), strict=True)
    outline = " ".join(f"{x:.2f},{y:.0f}" for x, y in points)
    return f"{times[0]:.2f},100 {outline} {times[-1]:.2f},100"


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "format_time": format_time,
        "format_duration": lambda seconds: format_time(round(seconds))[:-2],
        "format_rate": lambda rate: f"{float(f'{rate:.3g}'):,.10g}",
    }
    return environment
