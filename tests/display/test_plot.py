from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
from matplotlib.figure import Figure

from msaf_skip import Segmentation
from msaf_skip.display.plot import assign_section_colours
from msaf_skip.segmentation import LABELS, Curve

RESULT = Segmentation(
    np.array([0, 1.0, 2.5, 4.0]),
    ["verse", "<b>$\\frac$</b>", "Verse 2"],
    ["A", "B", "A"],
    np.array([0.9, 0.6]),
    Curve(np.linspace(0, 1, 40), 10),
    Segmentation(np.array([0, 1.0, 1.7, 2.5, 4.0]), list("abcd")),
)


RHYTHMIC = replace(
    RESULT,
    extended=None,
    label_confidences=np.array([0.9, 0.55, 0.3]),
    beats=np.arange(1, 8) / 2,
    beat_positions=np.array([3, 1, 2, 3, 1, 2, 3]),
)


def test_plot_shows_beats_tempo_and_label_confidences():
    ax = RHYTHMIC.plot(Figure().subplots())
    times, heights = np.array(ax.collections[0].get_segments())[:, 1].T
    np.testing.assert_array_equal(times, RHYTHMIC.beats)
    np.testing.assert_array_equal(times[heights > heights.min()], [1, 2.5])
    assert (ax.get_title("right"), ax.texts[0].get_text()) == ("120 bpm", "verse 90%")


def test_repr_html_shows_tempo_bars_and_label_confidences():
    view = ElementTree.fromstring(RHYTHMIC._repr_html_())
    assert view.find(".//b").text.endswith("3 sections, 120 bpm")
    assert [[cell.text for cell in row[-2:]] for row in view.findall(".//tr")] == [
        ["label confidence", "bars"],
        ["0.90", "0"],
        ["0.55", "1"],
        ["0.30", "1"],
    ]


def test_plot_draws_sections_with_literal_labels():
    figure = Figure()
    ax = RESULT.plot(figure.subplots())
    figure.draw_without_rendering()
    assert [(patch.get_x(), patch.get_width()) for patch in ax.patches] == [
        (0, 1),
        (1, 1.5),
        (2.5, 1.5),
    ]
    first, second, third = (patch.get_facecolor() for patch in ax.patches)
    assert first == third != second
    assert [text.get_text() for text in ax.texts] == RESULT.labels
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), RESULT.curve.values)


def test_plot_on_existing_axes_keeps_limits():
    ax = Figure().subplots()
    ax.imshow(np.ones((2, 2)), extent=(1, 3, 0, 8000), aspect="auto")
    RESULT.plot(ax)
    assert (ax.get_xlim(), ax.get_ylim()) == ((1, 3), (0, 8000))


def test_repr_html_escapes_labels():
    rows = ElementTree.fromstring(RESULT._repr_html_()).findall(".//tr")
    assert [cell.text for cell in rows[2]] == ["0:01.0", "0:02.5", RESULT.labels[1], "B", "0.90"]


def test_assign_section_colours_each_label_has_own_fixed_colour():
    colours = assign_section_colours(Segmentation(np.arange(len(LABELS) + 1), LABELS))
    assert len(set(colours)) == len(LABELS)
    assert assign_section_colours(Segmentation([0, 1, 2], ["x", "speech"]))[1] == colours[-1]
