"""Playing, seeking and going back, in Chromium and in Firefox."""

import re
import shutil
import threading
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
from conftest import SAMPLE_RATE, write_analysis

from msaf_skip import write_report
from msaf_skip.audio.decode import load_samples

from .tabs import CURRENT_TIME, PAUSED, TIMEOUT_SECONDS, TITLE

SECOND_SECTION = ".featured button:nth-of-type(2)"  # 4 to 5 s
PLAY_BUTTON = "[data-action=toggle]"
FIRST_PLAYED_TIME = "document.querySelector('audio').played.start(0)"
FORMAT_NAMES = "alac chained cut flac joined mp3 nine ogg opus phone".split()
# In every file, section i is a tone at PITCHES[i].
TIMES, PITCHES = [0, 2, 4, 6, 8], [400, 800, 1200, 1600]
RECORD_PITCHES = """(() => {
    const context = new AudioContext();
    const analyser = new AnalyserNode(context, {smoothingTimeConstant: 0});
    const source = context.createMediaElementSource(document.querySelector('audio'));
    source.connect(analyser).connect(context.destination);
    window.pitches = [];
    setInterval(() => {
        const levels = new Float32Array(analyser.frequencyBinCount);
        analyser.getFloatFrequencyData(levels);
        const top = Math.max(...levels);
        if (top > -30) pitches.push(levels.indexOf(top) * context.sampleRate / analyser.fftSize);
    }, 10);
})()"""


def synthesize_tones(rate):
    """Noise in the first half alone makes an MP3's bit rate vary, so an estimated seek misses."""
    time = np.arange(TIMES[-1] * rate) / rate
    noise = np.random.default_rng(0).normal(0, 0.05, len(time)) * (time < 4)
    return 0.5 * np.sin(2 * np.pi * np.repeat(PITCHES, 2 * rate) * time) + noise


def write_concatenated(path, rates, **format):
    parts = []
    for half, rate in enumerate(rates):
        soundfile.write(path, np.split(synthesize_tones(rate), 2)[half], rate, **format)
        parts.append(path.read_bytes())
    path.write_bytes(b"".join(parts))


@pytest.fixture(scope="module")
def format_report(tmp_path_factory):
    directory, samples = tmp_path_factory.mktemp("kinds"), synthesize_tones(SAMPLE_RATE)
    for suffix in ("flac", "ogg"):
        soundfile.write(directory / f"{suffix}.{suffix}", samples, SAMPLE_RATE)
    soundfile.write(directory / "mp3.mp3", synthesize_tones(44100), 44100, bitrate_mode="VARIABLE")
    soundfile.write(directory / "phone.mp3", synthesize_tones(11025), 11025)
    soundfile.write(directory / "opus.opus", synthesize_tones(48000), 48000, "OPUS", format="OGG")
    soundfile.write(directory / "nine.wav", np.tile(samples[:, None], 9), SAMPLE_RATE)
    (directory / "cut.mp3").write_bytes((directory / "mp3.mp3").read_bytes()[:-50])
    write_concatenated(directory / "joined.mp3", (44100, 32000))
    write_concatenated(directory / "chained.ogg", (44100, 44100))
    with av.open(str(directory / "alac.m4a"), "w") as container:
        stream = container.add_stream("alac", SAMPLE_RATE, layout="mono")  # no browser plays it
        frame = av.AudioFrame.from_ndarray(np.float32(samples[None]), format="flt", layout="mono")
        frame.sample_rate = SAMPLE_RATE
        container.mux([*stream.encode(frame), *stream.encode(None)])
    for name in FORMAT_NAMES:
        write_analysis(directory / f"{name}.analysis.json", TIMES)
    result = write_report([directory], directory / "out", algorithms=["ten"], n_jobs=1)
    assert not result.failures
    return result.page


def test_play_section_after_pause_stops_at_section_end(tab, report):
    tab.open_report(report.as_uri())
    tab.click_element(".featured button")
    tab.wait_until(f"{CURRENT_TIME} > 0.1")
    tab.press_key("k")
    assert tab.evaluate(f"{PAUSED} && {CURRENT_TIME} < 3.9")
    tab.evaluate("void (document.querySelector('audio').playbackRate = 4)")
    tab.press_key("k")
    tab.wait_until(f"{PAUSED} && {CURRENT_TIME} > 3.9")
    assert tab.evaluate(CURRENT_TIME) == pytest.approx(4, abs=0.01)


def test_play_boundary_after_section_steps_forward_and_back(tab, report):
    tab.open_report(report.as_uri())
    tab.click_element(SECOND_SECTION)
    tab.wait_until(f"{PAUSED} && {CURRENT_TIME} > 4.9")
    assert tab.evaluate(FIRST_PLAYED_TIME) == pytest.approx(4, abs=0.01)
    tab.evaluate(
        "void (window.starts = [], document.querySelector('audio').onseeking = e =>"
        " starts.push(e.target.currentTime))"
    )
    for count, action in enumerate(["next-boundary"] * 2 + ["previous-boundary"] * 2):
        tab.click_element(f"[data-action={action}]")
        tab.wait_until(f"starts.filter(time => Math.abs(time - 5) > 0.1).length > {count}")
    # Each starts 3 s before its boundary.
    assert tab.evaluate("starts")[-4:] == pytest.approx([2, 9, 2, 1], abs=0.1)


def test_playback_crossing_boundary_beeps(tab, report):
    tab.open_report(report.as_uri())
    tab.evaluate(
        "void (window.beeps = [],"
        f" OscillatorNode.prototype.stop = () => beeps.push({CURRENT_TIME}))"
    )
    tab.press_key("b")
    tab.evaluate("void (document.querySelector('audio').playbackRate = 2)")
    tab.wait_until("beeps.length == 2")
    assert tab.evaluate("beeps") == pytest.approx([4, 5], abs=0.5)


def test_shortcuts_after_player_search_and_menu_work(tab, report):
    tab.open_report(report.as_uri())
    tab.click_element(PLAY_BUTTON)
    tab.wait_until(f"{CURRENT_TIME} > 0")
    tab.press_key("k")
    assert tab.evaluate(PAUSED)
    for key in ("/", "0", "3", "Enter"):
        tab.press_key(key)
    tab.wait_until(f"{TITLE} == 'song 03'")
    tab.press_key("k")
    assert tab.evaluate(f"[{PAUSED}, document.querySelector('#search').value]") == [False, "03"]
    tab.press_key("k")
    tab.evaluate("document.querySelector('[name=first]').focus()")
    tab.press_key("b")  # The menu's type-ahead selects "baseline"
    assert tab.evaluate(f"[{PAUSED}, document.querySelector('[name=first]').value]") == [
        True,
        "baseline",
    ]
    tab.press_keys("Escape", "b")
    assert not tab.evaluate(PAUSED)


def test_volume_on_next_song_is_kept(tab, report):
    tab.open_report(report.as_uri())
    tab.evaluate("document.querySelector('[data-setting=volume]').focus()")
    tab.press_key("ArrowLeft")
    tab.press_key("n")
    tab.wait_until(f"{TITLE} == 'song 01'")
    assert tab.evaluate("document.querySelector('audio').volume") == pytest.approx(0.95)
    assert tab.evaluate("document.querySelector('[data-setting=volume]').value") == "0.95"


@pytest.mark.parametrize("damage", ["missing", "truncated"])
def test_open_song_without_script_shows_error_and_stops_playback(tab, report, tmp_path, damage):
    page = shutil.copytree(report.parent, tmp_path / "copy") / report.name
    tab.open_report(page.as_uri())
    key = tab.evaluate("document.querySelectorAll('#songs a')[1].hash")[1:]
    script = page.parent / "report_files" / f"{key}.js"
    script.unlink() if damage == "missing" else script.write_text("")
    tab.click_element(PLAY_BUTTON)
    tab.wait_until(f"{CURRENT_TIME} > 0")
    tab.evaluate("void (window.previousAudio = document.querySelector('audio'))")
    tab.press_key("n")
    tab.wait_until("document.querySelector('#song').textContent.includes('This song is missing')")
    for key in "kbe+":
        tab.press_key(key)
    assert tab.evaluate("previousAudio.paused")
    tab.press_key("p")
    tab.wait_until("document.querySelector('.timeline')")


def test_open_song_without_audio_shows_error(tab, report, tmp_path):
    copy = shutil.copytree(report.parent, tmp_path / "copy", ignore=shutil.ignore_patterns("*.wav"))
    tab.open_report((copy / report.name).as_uri())
    tab.wait_until("!document.querySelector('.audio-error').hidden")


def test_seek_without_range_requests_is_exact_for_every_format(tab, format_report, serve_page):
    tab.open_report(serve_page(format_report))
    for name in FORMAT_NAMES:
        tab.wait_until(f"{TITLE} == '{name}'")
        tab.click_element("#song h2")  # An AudioContext starts only after a user gesture
        tab.evaluate(RECORD_PITCHES)
        tab.click_element(".featured button:nth-of-type(3)")
        tab.wait_until("pitches.length > 15")
        # Check the audio, since currentTime reports the requested time even after a bad seek.
        assert np.median(tab.evaluate("pitches")[:15]) == pytest.approx(PITCHES[2], abs=50), name
        tab.press_key("n")


def test_play_section_before_download_starts_after_it(tab, report, serve_page):
    clicked = threading.Event()

    class BlockingHandler(SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.path.endswith(".wav"):
                clicked.wait(TIMEOUT_SECONDS)
            super().do_GET()

    tab.open_report(serve_page(report, BlockingHandler))
    tab.click_element(SECOND_SECTION)
    tab.evaluate(
        "void (document.querySelector('audio').onplaying ="
        f" () => window.started ??= {CURRENT_TIME})"
    )
    clicked.set()
    tab.wait_until(f"{PAUSED} && {CURRENT_TIME} > 4.9")
    assert tab.evaluate(f"[started, {CURRENT_TIME}]") == pytest.approx([4, 5], abs=0.5)


def test_load_audio_with_range_requests_skips_full_download(tab, report, serve_page):
    class RangeHandler(SimpleHTTPRequestHandler):
        def do_GET(self):
            if not (
                byte_range := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
            ):
                return super().do_GET()
            content = Path(self.translate_path(self.path)).read_bytes()
            first, last = int(byte_range[1]), int(byte_range[2] or len(content) - 1)
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {first}-{last}/{len(content)}")
            self.send_header("Content-Length", str(last + 1 - first))
            self.end_headers()
            return self.wfile.write(content[first : last + 1])

    tab.open_report(serve_page(report, RangeHandler))
    tab.click_element(SECOND_SECTION)
    tab.wait_until(f"{CURRENT_TIME} > 4.1")
    assert tab.evaluate(FIRST_PLAYED_TIME) == pytest.approx(4, abs=0.01)
    assert tab.evaluate("document.querySelector('audio').src").startswith("http:")


def test_playback_of_irregular_mp3_reaches_end(tab, format_report):
    tab.open_report(format_report.as_uri())
    for name in ("cut", "joined", "mp3"):
        tab.click_element(f"#songs a:nth-child({FORMAT_NAMES.index(name) + 1})")
        tab.wait_until(f"{TITLE} == '{name}'")
        tab.click_element(".featured button:last-of-type")
        tab.evaluate("void (document.querySelector('audio').playbackRate = 8)")
        tab.wait_until(f"{PAUSED} && {CURRENT_TIME} > 7.8")
        assert tab.evaluate("document.querySelector('.audio-error').hidden"), name


def test_audio_copy_of_every_format_is_sample_aligned(format_report):
    copies = [load_samples(file) for file in format_report.parent.glob("*/[!.]*") if is_audio(file)]
    sources = [load_samples(file) for file in format_report.parents[1].iterdir() if is_audio(file)]
    assert len(copies) == len(sources) == len(FORMAT_NAMES)
    for copy in copies:
        # The noise matches only to the sample.
        assert min(np.abs(copy[:80_000] - source[:80_000]).max() for source in sources) < 0.001


def is_audio(file):
    return file.suffix in (".flac", ".m4a", ".mp3", ".ogg", ".opus", ".wav", ".webm")


def test_comparison_after_back_matches_menus(tab, report, tmp_path):
    comparison_text = "document.querySelector('#comparison').textContent"
    tab.open_report(report.as_uri())
    tab.evaluate("document.querySelector('[name=first]').focus()")
    tab.press_key("ArrowDown")
    tab.wait_until(f"{comparison_text}.includes('Choose two different rows')")
    (tmp_path / "elsewhere.html").write_text("<p>elsewhere")
    tab.load_url((tmp_path / "elsewhere.html").as_uri())
    tab.go_back()
    tab.wait_until(f"{comparison_text}.includes('Choose two different rows')")
    assert tab.evaluate("document.querySelector('[name=first]').value") == "baseline"


def test_worst_track_link_highlights_lane_and_back_returns_to_table(tab, report):
    in_view = "(box => box.top >= 0 && box.bottom <= innerHeight)({}.getBoundingClientRect())"
    link = "[data-value=baseline] ~ .worst-tracks a:last-child"
    tab.open_report(report.as_uri())
    name = tab.evaluate(f"document.querySelector('{link}').textContent")
    tab.click_element(link)
    tab.wait_until(f"{TITLE} == {name!r} && document.querySelector('.highlighted:not([hidden])')")
    assert tab.evaluate("document.querySelector('.highlighted').dataset.name") == "baseline"
    assert tab.evaluate(in_view.format("document.querySelector('.highlighted')"))
    assert not tab.evaluate(in_view.format(f"document.querySelector('{link}')"))
    tab.go_back()
    tab.wait_until("!document.querySelector('.highlighted')")
    assert tab.evaluate(in_view.format(f"document.querySelector('{link}')"))
