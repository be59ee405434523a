import threading
from contextlib import ExitStack
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import soundfile
from conftest import write_analysis, write_reference

from msaf_skip import SkipProfile, table1, write_report
from msaf_skip.skips.profile import write_profile

from .tabs import ChromiumTab, launch_chromium, launch_firefox, open_firefox_tab

SPECIAL_NAME = "a <img src=x onerror=alert(1)> & #?%20 {{7}} é"
SPECIAL_LABEL = "</script><b id=injected>\"'"
LONG_NAMES = [f"the same very long beginning of a title, recorded live, take {n}" for n in "123"]
NAMES = [SPECIAL_NAME, *(f"song {number:02}" for number in range(1, 9)), *LONG_NAMES]


@pytest.fixture(scope="package")
def report(tmp_path_factory, song_samples):
    """`ten` is exact, except for song 07 and the long names, where it misses boundaries.

    Song 01 loses its third section's listeners, and song 02 most of its listeners in a short intro.
    """
    root = tmp_path_factory.mktemp("browser")
    for directory in ("audio", "references", "analyses"):
        (root / directory).mkdir()
    for number, name in enumerate(NAMES):
        times = [0, 0.3, 5, 12, 16] if number == 2 else [0, 4, 5, 12, 16]
        estimate = [0, 16] if number == 7 else [0, 4, 5, 16] if name in LONG_NAMES else times
        soundfile.write(root / "audio" / f"{name}.wav", song_samples[: 16 * 8000], 8000)
        write_reference(root / "references" / f"{name}.jams", times, [SPECIAL_LABEL, *"BCD"])
        write_analysis(root / "analyses" / f"{name}.json", estimate)
        skips = np.full(160, 10 + number / 100)
        skips[50:120] *= 5 if number == 1 else 1
        skips[:3] *= 100 if number == 2 else 1
        profile = SkipProfile(skips, 10_000 - np.cumsum(skips) + skips)
        write_profile(root / "skip_profiles" / f"{name}.csv", profile)
    table1(root, root / "out", algorithms=["ten", "baseline"], n_jobs=1)
    result = write_report([root / "out"], root / "out", n_jobs=1)
    assert not result.failures
    return (root / "out").rename(root / "moved #1") / "index.html"


@pytest.fixture(scope="package")
def chromium():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture(scope="package")
def firefox():
    with launch_firefox() as browser:
        yield browser


@pytest.fixture
def blank_page(chromium):
    """A page whose context must have no script error, native dialog or external request."""
    context, violations = chromium.new_context(has_touch=True), []
    allowed_prefixes = ("file:", "data:", "blob:", "http://127.0.0.1:")
    context.on("weberror", lambda event: violations.append(event.error))
    context.on("dialog", lambda dialog: violations.append(dialog.message))
    context.on(
        "console", lambda line: "Security Policy" in line.text and violations.append(line.text)
    )
    context.on(
        "request",
        lambda request: request.url.startswith(allowed_prefixes) or violations.append(request.url),
    )
    yield context.new_page()
    context.close()
    assert not violations


@pytest.fixture
def page(blank_page, report):
    blank_page.goto(report.as_uri())
    blank_page.wait_for_selector(".timeline")
    return blank_page


@pytest.fixture(params=["chromium", "firefox"])
def tab(request):
    if request.param == "chromium":
        yield ChromiumTab(request.getfixturevalue("blank_page"))
    else:
        with open_firefox_tab(request.getfixturevalue("firefox")) as tab:
            yield tab


@pytest.fixture
def serve_page():
    """A function that serves a page's directory, without range requests, and returns its URL."""
    with ExitStack() as stack:

        def start_server(page, handler_class=SimpleHTTPRequestHandler):
            handler = partial(handler_class, directory=page.parent)
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), handler))
            threading.Thread(target=server.serve_forever, args=[0.05]).start()
            stack.callback(server.shutdown)
            return f"http://127.0.0.1:{server.server_port}/{page.name}"

        yield start_server
