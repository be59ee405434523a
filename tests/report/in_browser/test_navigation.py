"""The page's content, its song list and Table 1."""

import numpy as np
import pytest
from conftest import SECTION_TIMES, write_reference

from msaf_skip import Segmentation, read_table1, table1, write_report
from msaf_skip.annotations import jams_files

from .conftest import LONG_NAMES, SPECIAL_LABEL, SPECIAL_NAME
from .tabs import CURRENT_TIME, PAUSED, TITLE

expect = pytest.importorskip("playwright.sync_api").expect


def wait_until(page, condition):
    page.wait_for_function(f"() => {condition}")


def test_page_with_markup_in_names_shows_text(page):
    expect(page.locator("#song h2")).to_have_text(SPECIAL_NAME)
    expect(page.locator("#songs span").first).to_have_text(SPECIAL_NAME)
    expect(page.locator("[aria-label=reference] button").first).to_have_text(SPECIAL_LABEL)
    assert page.locator("#injected, img[src=x]").count() == 0
    wait_until(page, "document.querySelector('.spectrogram img').naturalWidth > 100")


def test_lanes_of_all_algorithms_share_time_axis(page):
    page.keyboard.press("o")
    axis = page.locator(".plot.skips").bounding_box()
    for lane, nth in (("ten", 3), ("reference", 3), ("baseline", 1)):
        box = page.locator(f"[aria-label={lane}] button").nth(nth).bounding_box()
        assert (box["x"] - axis["x"]) / axis["width"] * 16 == pytest.approx(12, abs=0.05)


def test_other_algorithms_by_default_are_collapsed_and_in_legend(page):
    lanes = page.locator(".lane:visible")
    expect(lanes).to_have_count(2)
    expect(page.locator(".legend dt")).to_have_text(
        [
            "ten",
            "1, 2, 3…",
            "skips",
            "listeners lost",
            "Catalogue",
            "At its level",
            "Adjusted excess",
            "reference",
            "baseline",
            "F",
        ]
    )
    expect(page.locator(".colour-key")).to_have_count(0)
    expect(page.locator("#purpose")).to_be_in_viewport()
    expect(page.get_by_text("Click a section to hear it")).to_be_in_viewport()
    page.get_by_role("button", name="Show 1 other algorithm").click()
    page.keyboard.press("n")
    expect(page.locator("#song h2")).to_have_text("song 01")
    expect(lanes).to_have_count(3)


def test_navigation_by_keyboard_plays_section(page):
    for key in ("/", "0", "7", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#song h2")).to_have_text("song 07")
    expect(page.locator("#songs a:visible")).to_have_count(1)
    for _ in range(15):
        if not page.locator(".featured :focus").count():
            page.keyboard.press("Tab")
    for key in ("ArrowDown", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(":focus")).to_have_attribute("aria-label", "D, 0:12.0 to 0:16.0")
    wait_until(page, f"{CURRENT_TIME} > 12")
    page.keyboard.press("k")
    assert page.evaluate(PAUSED)


def test_verdict_with_excess_names_section(page):
    page.keyboard.press("n")
    expect(page.locator(".verdict")).to_contain_text("“section 3” at 0:05.0: 36.9%")
    expect(page.locator(".losses .above").first).to_have_text("36.9%")


def test_verdict_with_narrow_intro_names_it_and_marks_peak(page):
    expect(page.locator(".clipped-peak")).to_have_count(0)
    page.get_by_role("link", name="song 02").first.click()
    expect(page.locator(".verdict")).to_contain_text(
        "leaves in “section 1”, 0:00.0 to 0:00.3: 30.1% (95% interval 29.2 to 31.0)"
    )
    assert page.locator(".losses div").first.bounding_box()["width"] < 20
    expect(page.locator(".losses span").first).to_be_visible()
    # 1,002 skips in each of three bins and 10 in two make 6,050 per second. Later there are 100.
    expect(page.locator(".clipped-peak")).to_have_text("▲ clipped: the peak is 6,050")


def test_long_names_with_common_prefix_are_not_truncated(page):
    is_untruncated = (
        "element => element.scrollWidth <= Math.ceil(element.getBoundingClientRect().width)"
    )
    for selector, names in (("#songs span", LONG_NAMES), (".worst-tracks a", LONG_NAMES[:2])):
        for name in names:
            element = page.locator(selector, has_text=name).first
            element.scroll_into_view_if_needed()
            assert element.evaluate(is_untruncated)


def test_sort_table_by_score_reorders_rows_and_links_worst_tracks(page):
    for order in (["ten", "baseline"], ["baseline", "ten"]):
        page.get_by_role("button", name="Inner F 3 s").click()
        expect(page.locator(".scores tbody th")).to_have_text(order)
    page.locator(".scores tbody tr").last.locator("a").first.click()
    expect(page.locator("#song h2")).to_have_text("song 07")
    expect(page.locator("#song h2")).to_be_in_viewport()
    page.select_option("#order", "worst")
    expect(page.locator("#songs span").first).to_have_text("song 07")


def test_comparison_in_either_order_matches_table(page, report):
    comparisons = read_table1(report.parent).comparisons
    (pair,) = comparisons[comparisons["score"] == "inner_3F"].itertuples()
    assert (pair.first, pair.better) == ("ten", "ten")
    for first, second, sign in (("ten", "baseline", 1), ("baseline", "ten", -1)):
        page.select_option("[name=first]", first)
        page.select_option("[name=second]", second)
        low, high = sorted((sign * pair.low, sign * pair.high))
        ahead, behind = (11, 1)[::sign]
        summary = page.locator("#comparison p").first
        expect(summary).to_contain_text(
            f"ten is better. {first} minus {second} is {sign * pair.mean_difference:+.3f} "
            f"(95% interval {low:+.3f} to {high:+.3f}, corrected p = {pair.p_corrected:#.2g}). "
            f"Tracks: {ahead} ahead, 0 tied, {behind} behind."
        )
        expect(page.locator("#comparison")).to_contain_text("baseline leads most on: song 07")


def test_page_without_audio_shows_saved_predictions(blank_page, tmp_path):
    (tmp_path / "data" / "references").mkdir(parents=True)
    rival = 'rival, "v2" & <b>/more'
    texts = {"good": "0 10 verse\n10 40 chorus\n", "rough": "0 25\n25 40\n", "flat": "0 40 verse\n"}
    for directory, text in texts.items():
        (tmp_path / directory).mkdir()
        for name in ("one", "two"):
            write_reference(tmp_path / "data" / "references" / f"{name}.jams")
            (tmp_path / directory / f"{name}.lab").write_text(text)
    estimates = {rival: tmp_path / "rough", "mine": tmp_path / "good", "flat": tmp_path / "flat"}
    table1(tmp_path / "data", tmp_path, estimates=estimates, n_jobs=1)
    page = blank_page
    page.goto(write_report(tmp_path, tmp_path, n_jobs=1).page.as_uri())
    expect(page.locator(".featured button")).to_have_text(["verse", "chorus"])
    page.locator(".featured button").first.click()
    for key in "kbe+":
        page.keyboard.press(key)
    expect(page.get_by_role("button", name="V-measure")).to_be_hidden()
    page.get_by_label("Show every score").check()
    expect(page.get_by_role("button", name="V-measure")).to_be_visible()
    page.select_option("[name=second]", rival)
    page.select_option("[name=score]", "label_accuracy")
    expect(page.locator("#comparison")).to_contain_text("lacks this score")
    page.locator(".scores tr", has_text=rival).get_by_role("link", name="two").click()
    expect(page.locator(".highlighted .name")).to_contain_text(rival)
    expect(page.locator(".highlighted button").last).to_have_attribute("data-start", "25.000")


def test_page_at_phone_width_has_no_overflow(page):
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.locator(".featured").bounding_box()["width"] > 320
    sizes = "all => all.map(element => parseFloat(getComputedStyle(element).fontSize))"
    assert min(page.locator("body :visible").evaluate_all(sizes)) >= 12


@pytest.fixture(scope="module")
def two_level_report(tmp_path_factory):
    """Three tracks without audio, of which "third" has no function labels.

    The row `nested` has the right sections and one of the two further phrase boundaries. The row
    `reference` is flat, has no labels, and has the right sections too.
    """
    root = tmp_path_factory.mktemp("two_levels")
    times = np.array([0, 20.0, 40])
    phrases = Segmentation(np.array(SECTION_TIMES), [*"aabb"])
    estimated_phrases = Segmentation.from_boundaries([10, 20], 40)
    for name in ("te_amo", "Café-del-mar", "third"):
        labels = ["A", "B"] if name == "third" else ["verse", "chorus"]
        levels = {"structural": Segmentation(times, labels), "extended": phrases}
        jams_files.write_reference(root / "data" / "references" / f"{name}.jams", levels)
        nested = Segmentation(times, ["verse", "chorus"], extended=estimated_phrases)
        nested.save(root / "nested" / f"{name}.json")
        Segmentation.from_boundaries([20], 40).save(root / "flat" / f"{name}.json")
    estimates = {"nested": root / "nested", "reference": root / "flat"}
    return write_report(root / "data", root / "out", estimates=estimates, n_jobs=1).page


@pytest.fixture
def table_tab(tab, two_level_report):
    tab.open_report(two_level_report.as_uri())
    return tab


STRUCTURAL_TABLE, EXTENDED_TABLE = (f"#table1 .scroller:nth-of-type({n})" for n in (1, 2))
VISIBLE_SONGS = "#songs a:not([hidden]) span"


def test_worst_track_link_at_extended_level_highlights_scored_lane(table_tab):
    # Precision is 1, and recall is 2/3 or 1/3. F has beta 0.58.
    for algorithm, score, expected in (
        ("nested", "0.888", "nested (phrases) extended F 0.89 / 0.89"),
        ("reference", "0.665", "reference (algorithm) F 1.00 / 1.00 extended F 0.67 / 0.67"),
    ):
        row = f"{EXTENDED_TABLE} [data-value={algorithm}]"
        assert any(text.startswith(score) for text in table_tab.get_texts(f"{row} ~ .number"))
        table_tab.click_element(f"{row} ~ .worst-tracks a")
        assert table_tab.get_texts(".highlighted .name") == [expected]
    assert table_tab.get_texts("[data-name=reference] .name") == ["reference"]


def test_table_with_partial_coverage_explains_every_figure(table_tab):
    cells = table_tab.get_texts(f"{STRUCTURAL_TABLE} td")
    assert [cell for cell in cells if "tracks" in cell] == ["1.000 [1.00, 1.00] 2 of 3 tracks"]
    assert "Bold marks the highest mean" in table_tab.get_texts("#table1")[0]
    assert "the score of nested (inner F at 3" in table_tab.get_texts("#score-caption")[0]


def test_sort_table_in_either_order_puts_blank_scores_last(table_tab):
    for order in ("descending", "ascending"):
        table_tab.click_element("[data-column='structural label_accuracy'] button")
        assert table_tab.map_elements("[aria-sort]", "element.ariaSort") == [order]
        assert table_tab.get_texts(f"{STRUCTURAL_TABLE} tbody th") == ["nested", "reference"]


def test_format_difference_near_zero_has_no_sign(page):
    texts = page.evaluate("[-0.0004, -0, 0.0004, -0.0006, 0.25].map(formatDifference)")
    assert texts == ["0.000", "0.000", "0.000", "-0.001", "+0.250"]


def test_search_ignores_separators_accents_and_word_order(table_tab):
    for text, expected in (("te amo", "te_amo"), ("mar cafe", "Café-del-mar")):
        table_tab.press_keys("/", *text, "Escape")
        assert table_tab.get_texts(VISIBLE_SONGS) == [expected]


def test_next_song_after_search_cycles_matches_or_clears_single_match(tab, report):
    tab.open_report(report.as_uri())
    tab.press_keys("/", *"take", "Enter")
    for key, expected in (("p", LONG_NAMES[2]), ("n", LONG_NAMES[0]), ("n", LONG_NAMES[1])):
        tab.press_key(key)
        tab.wait_until(f"{TITLE} == {expected!r}")
    tab.press_keys("/", *"03", "Enter", "n")
    tab.wait_until(f"{TITLE} == 'song 04'")
    assert len(tab.get_texts(VISIBLE_SONGS)) == 12


def test_reload_keeps_sort_comparison_and_search(tab, report):
    tab.open_report(report.as_uri())
    tab.click_element("[data-column='structural algorithm'] button")
    for selector, key in (("[name=first]", "b"), ("[name=second]", "t"), ("#order", "w")):
        tab.call_method(selector, "focus()")
        tab.press_keys(key, "Escape")
    tab.press_keys("/", *"song", "Escape")
    tab.reload_report()
    assert tab.get_texts(".scores tbody th") == ["baseline", "ten"]
    assert "baseline minus ten is -0." in tab.get_texts("#comparison")[0]
    names = tab.get_texts(VISIBLE_SONGS)
    assert (names[0], len(names)) == ("song 07", 8)


def test_link_to_unknown_song_shows_error(tab, report):
    tab.open_report(f"{report.as_uri()}#0123456789abcdef")
    assert tab.evaluate(TITLE) == "Unknown song"
    tab.press_keys(*"kbe+n")
    tab.wait_until(f"{TITLE} == {SPECIAL_NAME!r}")


def test_zoom_refines_ticks_and_keeps_section_label_visible(table_tab):
    assert table_tab.get_texts(".axis span")[:2] == ["0:00", "0:05"]
    table_tab.press_keys(*"+++")
    assert table_tab.get_texts(".axis span")[:2] == ["0:00", "0:01"]
    table_tab.call_method(".scroller", "scrollBy(1500, 0)")
    assert table_tab.is_in_viewport(".featured button:first-of-type span")


def test_tables_at_phone_width_show_excess_and_worst_tracks(tab, report):
    tab.set_size(390, 740)
    tab.open_report(report.as_uri())
    for table, cells in ((".sections", "td:last-child > *"), (".scores", ".worst-tracks a")):
        tab.call_method(table, "scrollIntoView()")
        assert tab.is_in_viewport(f"{table} {cells}")
