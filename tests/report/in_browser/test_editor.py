"""The section editor, its storage, and fine-tuning on the saved corrections."""

import hashlib
import io
import json
import shutil
import subprocess
import zipfile
from dataclasses import replace

import jams
import numpy as np
import pytest
import soundfile
from conftest import SAMPLE_RATE, synthesize_song
from PIL import Image
from safetensors.numpy import load_file

import msaf_skip
from msaf_skip.datasets.layout import list_tracks
from msaf_skip.detectors.weights import SHIPPED

from .conftest import SPECIAL_LABEL, SPECIAL_NAME
from .tabs import CURRENT_TIME, ChromiumTab, require_program, wait_until_equal

expect = pytest.importorskip("playwright.sync_api").expect

DRAFT = msaf_skip.Segmentation(
    np.array([0, 8.0, 20, 30, 40]),
    ["intro", "chorus", "verse", "chorus"],
    label_confidences=np.array([0.41, 0.9, 0.75, 0.99]),
    beats=np.arange(0, 36, 0.5),
    beat_positions=np.arange(72) % 4 + 1,
)
DRAFT_SECTIONS = [(0, "intro"), (8, "chorus"), (20, "verse"), (30, "chorus")]


@pytest.fixture(scope="module")
def album(tmp_path_factory):
    """In the page's order: a song with special characters, and two songs with one name."""
    directory = tmp_path_factory.mktemp("correcting") / "album"
    (directory / "live").mkdir(parents=True)
    for seed, name in enumerate((SPECIAL_NAME, "live/song", "song")):
        soundfile.write(directory / f"{name}.wav", synthesize_song(seed=seed), SAMPLE_RATE)
    return directory


def write_draft_report(inputs, out, draft=DRAFT):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("msaf_skip.evaluation.systems.detect", lambda *_: draft)
        return msaf_skip.write_report(inputs, out, algorithms=["structure-nn"], n_jobs=1).page


@pytest.fixture(scope="module")
def draft_report(album):
    return write_draft_report([album], album.parent / "report")


@pytest.fixture
def page(blank_page, draft_report):
    blank_page.goto(draft_report.as_uri())
    click_button(blank_page, "Correct the sections")
    return blank_page


def click_button(page, name):
    page.get_by_role("button", name=name).first.click()


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def get_sections(page):
    return read_sections(ChromiumTab(page))


def read_sections(tab):
    expression = "[Number(element.dataset.start), element.textContent]"
    return list(map(tuple, tab.map_elements(".editable button", expression)))


def wait_for_sections(tab, expected):
    wait_until_equal(lambda: read_sections(tab), expected, "the editable lane")


def get_point(page, seconds, on_handle=False):
    page.locator(".editable").scroll_into_view_if_needed()
    box = page.locator(".editable").bounding_box()
    return {
        "x": box["x"] + box["width"] * seconds / 40,
        "y": box["y"] + box["height"] - 15 if on_handle else box["y"] + 15,
    }


def drag_boundary(page, start, end):
    page.mouse.move(**get_point(page, start, on_handle=True))
    page.mouse.down()
    page.mouse.move(**get_point(page, end), steps=3)
    page.mouse.up()


def test_drag_boundary_snaps_to_beats_and_stops_at_neighbour(page):
    drag_boundary(page, 8, 10.1)
    drag_boundary(page, 20, 3)
    drag_boundary(page, 30, 38.3)  # there are no beats after 35.5 s
    starts = [start for start, _ in get_sections(page)]
    assert starts == [0, 10, 10.5, pytest.approx(38.3, abs=0.1)]
    page.get_by_label("Snap to beats").uncheck()
    drag_boundary(page, 10, 6.25)
    assert get_sections(page)[1][0] == pytest.approx(6.25, abs=0.1)
    assert page.locator(".featured button").nth(1).get_attribute("data-start") == "8.000"


def test_editor_by_mouse_adds_renames_removes_and_undoes(page):
    page.mouse.dblclick(**get_point(page, 14.1))
    page.locator("#label").fill("bridge")
    page.mouse.click(**get_point(page, 35))  # the name goes to the section that it was typed for
    click_button(page, "Join to previous")
    edited = [(0, "intro"), (8, "chorus"), (14, "bridge"), (20, "verse")]
    assert get_sections(page) == edited
    for _ in range(3):
        click_button(page, "Undo")
    assert get_sections(page) == DRAFT_SECTIONS
    expect(page.locator("#editor [data-action=save]")).to_be_disabled()
    for _ in range(3):
        click_button(page, "Redo")
    click_button(page, "Discard")
    page.click("#confirm")
    assert get_sections(page) == DRAFT_SECTIONS
    click_button(page, "Undo")
    assert get_sections(page) == edited


def test_editor_by_keyboard_makes_every_edit(page):
    press_keys(page, "ArrowRight", ".", ".", ".", ",", "r", *"break", "Enter")
    press_keys(page, "ArrowRight", "r", *"no", "Escape", "ArrowRight", "Delete")
    assert get_sections(page) == [(0, "intro"), (9, "break"), (20, "verse")]
    press_keys(page, "b", "k", "a")
    assert get_sections(page) == [(0, "intro"), (6, "intro"), (9, "break"), (20, "verse")]
    press_keys(page, "a")
    expect(page.locator("#editor-status")).to_contain_text("a boundary here already")
    press_keys(page, "Control+z", "z", "Z")
    assert get_sections(page) == [(0, "intro"), (9, "break"), (20, "verse")]


def test_corrections_after_navigation_are_kept(tab, draft_report):
    tab.open_report(draft_report.as_uri())
    tab.press_key("e")
    two_seconds = round(tab.evaluate("document.querySelector('.editable').clientWidth") / 20)
    tab.drag_element(".editable :nth-child(2) > .handle", two_seconds)
    for key in ("r", *"solo", "Enter"):
        tab.press_key(key)
    second = "document.querySelectorAll('.editable button')[1].title"
    tab.wait_until(f"{second} == 'solo, 0:10.0 to 0:20.0'")
    # Browsers write localStorage asynchronously. It is written once another tab can read it.
    other_tab = tab.open_tab()
    other_tab.open_report(draft_report.as_uri())
    wait_for_sections(other_tab, [(0, "intro"), (10, "solo"), *DRAFT_SECTIONS[2:]])
    tab.load_url("about:blank")
    tab.open_report(draft_report.as_uri())
    assert tab.evaluate(second) == "solo, 0:10.0 to 0:20.0"


def test_drag_boundary_by_touch_when_zoomed_moves_it(page):
    page.set_viewport_size({"width": 360, "height": 740})
    page.get_by_role("button", name="Zoom in").tap()
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.locator(".editable").bounding_box()["width"] > 640
    session = page.context.new_cdp_session(page)
    for phase, seconds in (("Start", [8]), ("Move", [10]), ("Move", [12.1]), ("End", [])):
        touches = [get_point(page, time, on_handle=True) for time in seconds]
        session.send("Input.dispatchTouchEvent", {"type": f"touch{phase}", "touchPoints": touches})
    page.get_by_role("button", name="Start later").tap()
    assert get_sections(page)[1] == (12.5, "chorus")
    page.touchscreen.tap(**get_point(page, 12.5, on_handle=True))
    page.wait_for_function(f"() => {CURRENT_TIME} > 9.5")  # a tap on a handle plays its boundary


def test_editor_without_beats_or_labels_moves_freely(blank_page, album, tmp_path):
    unlabelled = msaf_skip.Segmentation.from_boundaries(np.array([8.0, 20]), 40)
    blank_page.goto(write_draft_report([album / "song.wav"], tmp_path, unlabelled).as_uri())
    click_button(blank_page, "Correct the sections")
    press_keys(blank_page, "ArrowRight", "Delete", "ArrowRight", ".")
    assert get_sections(blank_page) == [(0, "1"), (20.1, "2")]
    assert blank_page.locator("#snap, .beats").count() == 0


def test_restart_from_reference_copies_its_get_sections(blank_page, report):
    blank_page.goto(report.as_uri())
    click_button(blank_page, "Correct the sections")
    blank_page.select_option("#draft", "reference")
    click_button(blank_page, "Start again")
    assert get_sections(blank_page) == [(0, SPECIAL_LABEL), (4, "B"), (5, "C"), (12, "D")]


def test_corrections_in_new_report_apply_only_to_same_audio(page, album, tmp_path):
    press_keys(page, "ArrowRight", "Delete")
    song = shutil.copy(album / f"{SPECIAL_NAME}.wav", tmp_path)
    page.goto(
        write_draft_report([song], tmp_path / "again", replace(DRAFT, labels=[*"ABCD"])).as_uri()
    )
    expect(page.locator(".editable button")).to_have_text(["intro", "verse", "chorus"])
    shutil.copy(album / "song.wav", song)
    page.goto(write_draft_report([song], tmp_path / "other").as_uri())
    expect(page.locator(".featured")).to_be_visible()
    expect(page.locator(".editable")).to_be_hidden()


def test_save_without_storage_warns_and_downloads(page):
    page.evaluate("() => { Storage.prototype.setItem = () => { throw new Error('full') } }")
    press_keys(page, "ArrowRight", "Delete")
    expect(page.locator("#storage-warning")).to_be_visible()
    unload_without_prompt = "dispatchEvent(new Event('beforeunload', {cancelable: true}))"
    assert not page.evaluate(unload_without_prompt)
    with page.expect_download() as download:
        click_button(page, "Save")
    assert zipfile.ZipFile(download.value.path()).namelist() == [f"corrections/{SPECIAL_NAME}.jams"]
    assert page.evaluate(unload_without_prompt)


def test_saved_corrections_import_and_fine_tune(page, album, cli, tmp_path, monkeypatch):
    pytest.importorskip("torch")
    drag_boundary(page, 8, 10)
    press_keys(page, "Home", "r", *"verse", "Enter", "End", "r")
    page.keyboard.insert_text(SPECIAL_LABEL)
    press_keys(page, "Enter", "n")
    expect(page.locator("#song h2")).to_have_text("live_song")
    click_button(page, "Accept as it is")
    press_keys(page, "n")
    expect(page.locator("#song h2")).to_have_text("song")
    expect(page.locator("header [data-action=save]")).to_have_text("Save 2 corrected songs")
    drag_boundary(page, 30, 32)

    page.reload()
    expect(page.locator(".editable button").last).to_have_attribute("data-start", "32")
    with page.expect_download() as download:
        click_button(page, "Save 3 corrected songs")
    zipfile.ZipFile(download.value.path()).extractall(tmp_path)
    for file in tmp_path.rglob("*.jams"):
        assert jams.load(str(file), validate=True).annotations

    # Run the commands that the page shows.
    monkeypatch.chdir(tmp_path)
    commands = page.locator("#import-instructions pre").inner_text().replace("AUDIO", str(album))
    import_arguments, train_arguments = (line.split()[1:] for line in commands.splitlines())
    with pytest.raises(SystemExit, match="0"):
        msaf_skip.cli.main(import_arguments)
    for name, audio, times, labels in (
        (
            SPECIAL_NAME,
            SPECIAL_NAME,
            [0, 10, 20, 30, 40],
            ["verse", "chorus", "verse", SPECIAL_LABEL],
        ),
        ("live_song", "live/song", [0, 8, 20, 30, 40], DRAFT.labels),
        ("song", "song", [0, 8, 20, 32, 40], DRAFT.labels),
    ):
        imported = msaf_skip.load(f"corrected/references/{name}.jams")
        assert (imported.times.tolist(), imported.labels) == (times, labels)
        assert (album / f"{audio}.wav").samefile(f"corrected/audio/{name}.wav")
    status, _, errors = cli(*train_arguments, "--steps", 2)
    assert status == 0, errors
    tuned, shipped = (
        load_file(f"{directory}/structure-nn.safetensors") for directory in ("weights", SHIPPED)
    )
    changes = [np.abs(np.float32(tuned[name]) - shipped[name]).max() for name in shipped]
    assert 0 < np.median(changes) < 0.01


def test_song_with_beats_shows_bars_tempo_and_confidences(page):
    expect(page.locator("#song h2 + p")).to_contain_text("120 BPM, 4 beats per bar")
    expect(page.locator(".featured button").first).to_have_text("intro 41%")
    cells = page.locator(".sections tbody tr").nth(1).locator("td")
    expect(cells).to_have_text(["chorus", "0:08.0", "6", "90%"])
    bars = page.locator(".beats .downbeats").bounding_box()
    assert bars["x"] + bars["width"] == pytest.approx(get_point(page, 34)["x"], abs=3)
    press_keys(page, "ArrowRight")
    expect(page.locator("#editor-status")).to_have_text("Selected: “chorus”, from 0:08.0, bar 5.")


INTRO, CHORUS, VERSE, LAST_CHORUS = DRAFT_SECTIONS


def select_section(tab, number, lane=".editable"):
    tab.click_element(
        f"{lane} > {'div' if lane == '.editable' else 'button'}:nth-of-type({number}) span"
    )
    tab.press_key("k")  # The click started playback


def rename_section(tab, number, label):
    select_section(tab, number)
    tab.press_keys("r", *label, "Enter")


@pytest.fixture
def editor_tab(tab, draft_report):
    tab.open_report(draft_report.as_uri())
    tab.press_key("e")
    return tab


@pytest.fixture
def tab_pair(editor_tab, draft_report):
    second = editor_tab.open_tab()
    second.open_report(draft_report.as_uri())
    second.press_key("e")
    return editor_tab, second


def test_undo_and_redo_with_second_tab_revert_only_own_edit(tab_pair):
    first, second = tab_pair
    rename_section(first, 2, "solo")
    wait_for_sections(second, [INTRO, (8, "solo"), VERSE, LAST_CHORUS])
    second.press_keys("ArrowRight", ".", "End", "Delete")  # This moves the renamed section too
    rename_section(second, 1, "speech")
    wait_for_sections(first, [(0, "speech"), (8.5, "solo"), VERSE])
    for key, label in (("z", "chorus"), ("Z", "solo"), ("z", "chorus")):
        first.press_key(key)
        for tab in tab_pair:
            wait_for_sections(tab, [(0, "speech"), (8.5, label), VERSE])
    second.press_keys(*"zzz")
    wait_for_sections(first, DRAFT_SECTIONS)
    assert not first.get_texts("#songs .corrected")


@pytest.mark.parametrize(
    ("first_keys", "second_keys", "expected"),
    [
        (["r", "x", "Enter"], ["r", "y", "Enter"], [(0, "y"), CHORUS]),
        (["b", "k", "a"], ["ArrowRight", "r", "y", "Enter"], [INTRO, (5, "y"), CHORUS]),
        (["ArrowRight", "."], ["b", "k", "Home", "ArrowRight", "Delete"], [INTRO]),
    ],
    ids=["both rename", "added section renamed", "moved boundary removed"],
)
def test_undo_of_conflicting_edit_keeps_other_tab_work(
    page, draft_report, first_keys, second_keys, expected
):
    first = ChromiumTab(page)
    second = first.open_tab()
    first.press_keys(*first_keys)
    second.open_report(draft_report.as_uri())
    wait_for_sections(second, read_sections(first))
    second.press_keys("e", *second_keys)
    wait_for_sections(first, [*expected, VERSE, LAST_CHORUS])
    first.press_key("z")
    assert read_sections(first) == [*expected, VERSE, LAST_CHORUS]
    expect(page.locator("#editor-status")).to_contain_text("Cannot undo that edit")


def test_rename_after_second_tab_adds_boundary_targets_selected_section(tab_pair):
    first, second = tab_pair
    select_section(first, 3)
    second.press_keys("b", "k", "a")
    wait_until_equal(lambda: len(read_sections(first)), 5, "the section count")
    first.press_keys("r", *"solo", "Enter")
    assert read_sections(first)[2:] == [CHORUS, (20, "solo"), LAST_CHORUS]


def test_nudge_after_playing_boundary_moves_that_boundary(editor_tab):
    editor_tab.press_keys("ArrowRight", "b", "b", ".")
    assert read_sections(editor_tab) == [INTRO, CHORUS, (20.5, "verse"), LAST_CHORUS]
    editor_tab.press_keys("b", ",")
    assert read_sections(editor_tab)[-1] == (29.5, "chorus")


def test_rename_after_click_in_featured_lane_targets_clicked_section(editor_tab):
    select_section(editor_tab, 3, ".featured")
    editor_tab.press_keys("r", *"speech", "Enter")
    assert read_sections(editor_tab) == [INTRO, CHORUS, (20, "speech"), LAST_CHORUS]
    colour = "element.style.getPropertyValue('--colour')"
    assert editor_tab.get_texts(".colour-key li:last-child") == ["speech"]
    assert editor_tab.map_elements(".selected button", colour) == editor_tab.map_elements(
        ".colour-key li:last-child", colour
    )


def test_restart_and_discard_without_confirmation_keep_edits(editor_tab):
    editor_tab.press_keys("ArrowRight", "Delete")
    edited = [INTRO, VERSE, LAST_CHORUS]
    for action in ("restart", "discard"):
        editor_tab.click_element(f"[data-action={action}]")
        editor_tab.press_keys("z", "Enter")  # Shortcuts are off, and Cancel has the focus
        assert read_sections(editor_tab) == edited
        editor_tab.click_element(f"[data-action={action}]")
        editor_tab.click_element("#confirm")
        assert read_sections(editor_tab) == DRAFT_SECTIONS
        editor_tab.press_key("z")


def test_restart_menu_on_arrow_key_changes_no_section(tab, report):
    tab.open_report(report.as_uri())
    tab.press_keys("e", "ArrowRight", "Delete")
    edited = read_sections(tab)
    tab.call_method("#draft", "focus()")
    tab.press_key("ArrowDown")
    assert tab.map_elements("#draft", "element.value") == ["reference"]
    assert read_sections(tab) == edited


def test_unconfirmed_label_after_reload_is_kept(editor_tab):
    editor_tab.press_keys("r", *"my solo")
    editor_tab.reload_report()
    wait_for_sections(editor_tab, [(0, "my solo"), CHORUS, VERSE, LAST_CHORUS])


def test_correction_stored_by_release_0_2_is_loaded_and_editable(editor_tab, album):
    audio_hash = hashlib.sha256((album / f"{SPECIAL_NAME}.wav").read_bytes()).hexdigest()
    song_key = hashlib.sha256(f"{audio_hash}{SPECIAL_NAME}".encode()).hexdigest()[:16]
    stored = json.dumps({"times": [0, 9.5, 25, 40], "labels": ["a", "", "é"], "draft": "olda"})
    editor_tab.evaluate(f"localStorage.setItem('msaf_skip corrections 1 {song_key}', {stored!r})")
    editor_tab.reload_report()
    wait_for_sections(editor_tab, [(0, "a"), (9.5, "2"), (25, "é")])
    editor_tab.press_keys("e", "End", ".")
    assert read_sections(editor_tab) == [(0, "a"), (9.5, "2"), (25.5, "é")]


def test_saved_archive_with_accented_name_unzips_and_imports(blank_page, album, tmp_path):
    (tmp_path / "album").mkdir()
    song = shutil.copy(album / "song.wav", tmp_path / "album" / "Café mix 夜.wav")
    blank_page.goto(write_draft_report([song], tmp_path / "report").as_uri())
    click_button(blank_page, "Correct the sections")
    for keys, expected in (([], "intro"), (["r", *"solo", "Enter"], "solo")):
        press_keys(blank_page, "ArrowRight", ".", "Home", *keys)
        with blank_page.expect_download() as download:
            click_button(blank_page, "Save")
        command = [require_program("unzip"), "-qo", download.value.path(), "-d", tmp_path]
        subprocess.run(command, check=True, env={"LC_ALL": "C.UTF-8"})
        (file,) = (tmp_path / "corrections").iterdir()
        assert (file.name, file.stat().st_mode & 0o600) == (f"{song.stem}.jams", 0o600)
        # The second import replaces the first one's reference, without overwrite=True.
        msaf_skip.import_dataset("lab", file.parent, tmp_path / "data", audio=song.parent)
        (track,) = list_tracks(tmp_path / "data")
        assert track.audio.samefile(song)
        assert msaf_skip.load(track.reference).labels[0] == expected


def test_editor_at_phone_width_is_visible_and_ignores_touch_jitter(tab, tmp_path):
    song = tmp_path / "long.wav"
    soundfile.write(song, np.sin(np.arange(200 * 8000) / 9) / 4, 8000)
    draft = msaf_skip.Segmentation(np.array([0, 80.0, 89, 200]), ["verse", "bridge", "chorus"])
    tab.set_size(390, 740)
    tab.open_report(write_draft_report([song], tmp_path / "report", draft).as_uri())
    tab.click_element("[data-action=edit]")
    assert tab.is_in_viewport(".editable, #label, #editor [data-action=add]")
    tab.touch_element(".editable > :nth-child(2) > button")
    wait_until_equal(lambda: tab.get_texts(".selected"), ["bridge"], "the selection")
    handle = ".editable > :nth-child(3) > .handle"
    tab.touch_element(handle, 4)
    wait_until_equal(lambda: tab.get_texts(".selected"), ["chorus"], "the selection")
    assert not tab.get_texts("#songs .corrected")
    tab.touch_element(handle, 60)
    tab.wait_until("document.querySelector('#songs .corrected')")
    assert read_sections(tab)[2][0] > 110
    assert tab.is_in_viewport(".editable > :not(:first-child) > .handle")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_selection_in_either_colour_scheme_contrasts_with_page(page, scheme):
    page.emulate_media(color_scheme=scheme)
    page.locator("#label").focus()  # The focus ring must not stand in for the outline
    pixels = np.array(
        Image.open(io.BytesIO(page.locator(".selected button").screenshot())).convert("L")
    )
    outline = pixels[:3, 30].astype(int)
    background = 255 if scheme == "light" else 20
    assert np.abs(outline - background).max() > 200
