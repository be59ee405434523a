"""One interface to a browser tab, for tests that run in both Chromium and Firefox.

Playwright drives only its own build of Firefox, so the system's is driven by Marionette.
"""

import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

TIMEOUT_SECONDS = 30
DESKTOP_SIZE = (1280, 900)
# JavaScript expressions
CURRENT_TIME = "document.querySelector('audio').currentTime"
PAUSED = "document.querySelector('audio').paused"
TITLE = "document.querySelector('#song h2')?.textContent"


def require_program(*names):
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"no {names[0]}")


def wait_until_equal(get_value, expected, description):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while (actual := get_value()) != expected:
        assert time.monotonic() < deadline, f"timeout: {description} is {actual}, not {expected}"
        time.sleep(0.05)


class Tab:
    def wait_until(self, condition):
        wait_until_equal(lambda: self.evaluate(f"Boolean({condition})"), True, condition)

    def open_report(self, url):
        self.load_url(url)
        self.wait_until(TITLE)

    def reload_report(self):
        self.reload_page()
        self.wait_until(TITLE)

    def press_keys(self, *keys):
        for key in keys:
            self.press_key(key)

    def map_elements(self, selector, expression):
        """Evaluate `expression` for each `element` that matches `selector`."""
        elements = f"[...document.querySelectorAll({selector!r})]"
        return self.evaluate(f"{elements}.map(element => {expression})")

    def get_texts(self, selector):
        return self.map_elements(selector, "element.textContent.trim()")

    def call_method(self, selector, call):
        self.evaluate(f"void document.querySelector({selector!r}).{call}")

    def is_in_viewport(self, selector):
        """Return whether every match is whole in the viewport, with nothing over its centre."""
        results = self.map_elements(
            selector,
            """(box => box.top >= 0 && box.left >= 0 && box.width > 0
                && box.bottom <= innerHeight && box.right <= innerWidth
                && element.contains(
                    document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2))
            )(element.getBoundingClientRect())""",
        )
        return set(results) == {True}


class ChromiumTab(Tab):
    def __init__(self, page):
        self.page = page
        self.load_url, self.reload_page, self.go_back = page.goto, page.reload, page.go_back
        self.evaluate, self.press_key = page.evaluate, page.keyboard.press

    def open_tab(self):
        return ChromiumTab(self.page.context.new_page())

    def set_size(self, width, height):
        self.page.set_viewport_size({"width": width, "height": height})

    def click_element(self, selector):
        self.page.locator(selector).first.click()

    def drag_element(self, selector, pixels):
        self.page.locator(selector).hover()
        box = self.page.locator(selector).bounding_box()
        self.page.mouse.down()
        self.page.mouse.move(box["x"] + box["width"] / 2 + pixels, box["y"])
        self.page.mouse.up()

    def touch_element(self, selector, pixels=0):
        """Touch the element's centre, and move `pixels` to the right before the release."""
        box = self.page.locator(selector).bounding_box()
        x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        session = self.page.context.new_cdp_session(self.page)
        for phase, offsets in (("Start", [0]), ("Move", [pixels]), ("End", [])):
            points = [{"x": x + offset, "y": y} for offset in offsets]
            session.send(
                "Input.dispatchTouchEvent", {"type": f"touch{phase}", "touchPoints": points}
            )


class FirefoxTab(Tab):
    def __init__(self, marionette):
        self._marionette = marionette
        self._handle = marionette.open(type="tab")["handle"]

    @property
    def marionette(self):
        """The driver, switched to this tab."""
        if self._marionette.window != self._handle:
            self._marionette.switch_to_window(self._handle)
        return self._marionette

    def open_tab(self):
        return FirefoxTab(self._marionette)

    def set_size(self, width, height):
        self.marionette.set_window_rect(width=width, height=height)

    def load_url(self, url):
        self.marionette.navigate(url)

    def reload_page(self):
        self.marionette.refresh()

    def go_back(self):
        self.marionette.go_back()

    def evaluate(self, expression):
        return self.marionette.execute_script(f"return {expression}", sandbox=None)

    def press_key(self, key):
        from marionette_driver.keys import Keys

        code = key if len(key) == 1 else getattr(Keys, key.replace("Arrow", "Arrow_").upper())
        self.marionette.actions.sequence("key", "keys").send_keys(code).perform()

    def click_element(self, selector):
        self.marionette.find_element("css selector", selector).click()

    def drag_element(self, selector, pixels, pointer_type="mouse"):
        element = self.marionette.find_element("css selector", selector)
        pointer = self.marionette.actions.sequence(
            "pointer", pointer_type, {"pointerType": pointer_type}
        )
        pointer.pointer_move(0, 0, origin=element).pointer_down()
        pointer.pointer_move(pixels, 0, origin="pointer").pointer_up().perform()

    def touch_element(self, selector, pixels=0):
        self.drag_element(selector, pixels, "touch")


@contextmanager
def launch_chromium():
    playwright = pytest.importorskip("playwright.sync_api")
    path = require_program("chromium", "chromium-browser")
    offline_flags = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
    ]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=["--disable-gpu", *offline_flags])


@contextmanager
def launch_firefox():
    marionette = pytest.importorskip("marionette_driver.marionette")
    path = require_program("firefox-esr", "firefox")
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    # Marionette's default preferences turn off updates and telemetry.
    offline_prefs = {"network.dns.disabled": True, "network.captive-portal-service.enabled": False}
    with TemporaryDirectory() as directory, _start_null_audio_sink(Path(directory)):
        browser = marionette.Marionette(
            bin=path,
            app="fxdesktop",
            port=port,
            headless=True,
            prefs=offline_prefs,
            gecko_log=f"{directory}/gecko.log",
        )
        try:
            browser.start_session()
            yield browser
        finally:
            profile = browser.instance.profile
            browser.cleanup()
            profile.restore = False  # Otherwise it cleans up again at exit, and prints errors


@contextmanager
def open_firefox_tab(marionette):
    """Yield a new tab. Afterwards, clear its page's storage and close every tab opened since."""
    initial_handle = marionette.current_window_handle
    tab = FirefoxTab(marionette)
    tab.set_size(*DESKTOP_SIZE)
    yield tab
    tab.evaluate("location.protocol == 'file:' && localStorage.clear()")
    for handle in set(marionette.window_handles) - {initial_handle}:
        marionette.switch_to_window(handle)
        marionette.close()
    marionette.switch_to_window(initial_handle)


@contextmanager
def _start_null_audio_sink(directory):
    """Firefox plays nothing without an audio device, so start one that discards its input."""
    socket_path = directory / "pulse.socket"
    command = [require_program("pulseaudio"), "-n", "--exit-idle-time=-1", "--use-pid-file=no"]
    command += ["-L", "module-null-sink norewinds=1"]
    command += ["-L", f"module-native-protocol-unix auth-cookie-enabled=0 socket={socket_path}"]
    environment = {"HOME": str(directory), "XDG_RUNTIME_DIR": str(directory)}
    with (
        subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        try:
            patch.setenv("PULSE_SERVER", f"unix:{socket_path}")
            wait_until_equal(socket_path.exists, True, "the existence of PulseAudio's socket")
            yield
        finally:
            server.terminate()
