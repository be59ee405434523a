"""Regenerate docs/images/report.png: the demo's second song in Chromium, with the shipped weights.

python benchmarks/report_picture.py
"""

import shutil
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright
from report_speed import CHROMIUM_FLAGS

from msaf_skip.demo import run_demo

SCREENSHOT_PATH = Path(__file__).parents[1] / "docs" / "images" / "report.png"


def main() -> None:
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as driver:
        _, report = run_demo(Path(directory), 4)
        browser = driver.chromium.launch(
            executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS
        )
        page = browser.new_page(viewport={"width": 1300, "height": 1400}, offline=True)
        page.goto(report.page.as_uri())
        page.locator("#songs a").nth(1).click()
        page.locator("#song h2", has_text="generated-2").wait_for()
        page.locator(".spectrogram img").evaluate("image => image.decode()")
        legend = page.locator(".legend").bounding_box()
        height = legend["y"] + legend["height"] + 8
        page.screenshot(
            path=SCREENSHOT_PATH, clip={"x": 0, "y": 0, "width": 1300, "height": height}
        )
    with Image.open(SCREENSHOT_PATH) as image:  # 256 colours take a third of the space
        image.quantize(method=Image.Quantize.MAXCOVERAGE, kmeans=1).save(
            SCREENSHOT_PATH, optimize=True
        )


if __name__ == "__main__":
    main()
