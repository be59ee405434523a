"""Time the report: writing it for real songs, and using it in Chromium with 1,000 songs.

    python benchmarks/report_speed.py SONG.mp3... [--songs 1000]

Writing is compared with reading and with segmenting the same files, warm and in one process. The
large page is of one short clip under many names, with random sections and simulated listeners.
"""

import argparse
import json
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import soundfile
from playwright.sync_api import sync_playwright

from msaf_skip import Segmentation, segment, write_report
from msaf_skip.annotations.jams_files import write_reference
from msaf_skip.audio.decode import SAMPLE_RATE, load_samples
from msaf_skip.datasets.simulated import simulate_dataset

CLIP_SECONDS = 30
CHROMIUM_FLAGS = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
# Each is timed inside the page, until the frame after its effect.
ACTIONS = {
    "next song": """await new Promise(resolve => {
        new MutationObserver(resolve).observe(query('#song'), {childList: true});
        songs.openAdjacent(1) })""",
    "search": "query('#search').value = n % 2 ? '' : '07'; songs.applySearch()",
    "sort the songs": "query('#order').selectedIndex = (n + 1) % 2; songs.applyOrder()",
    "sort Table 1": "queryAll('.scores th button')[2].click()",
    "compare two rows": "renderComparison()",
    "move a boundary": """editor.setOpen(true); editor.selectIndex(1);
        editor.nudgeBoundary(n % 2 ? 1 : -1)""",
}


def measure_cpu_seconds(workload: Callable[[], object]) -> float:
    start = time.process_time()
    workload()
    return time.process_time() - start


def time_writing(songs: list[Path], root: Path) -> None:
    workloads = {
        "soundfile.read": lambda: [len(soundfile.read(song)[0]) for song in songs],
        "segment": lambda: [segment(song, hier=True) for song in songs],
        # A new directory each time, since a report caches its estimates.
        "report": lambda: write_report(songs, tempfile.mkdtemp(dir=root), n_jobs=1),
    }
    timings = [
        {name: measure_cpu_seconds(workload) for name, workload in workloads.items()}
        for _ in range(7)
    ]
    for name in workloads:
        print(f"{name}: {min(timing[name] for timing in timings) / len(songs):.2f} CPU s a song")


def make_dataset(root: Path, song: Path, n_songs: int) -> None:
    rng = np.random.default_rng(0)
    for directory in ("audio", "analyses"):
        (root / directory).mkdir(parents=True)
    soundfile.write(
        root / "clip.flac", load_samples(song)[: CLIP_SECONDS * SAMPLE_RATE], SAMPLE_RATE
    )
    for number in range(n_songs):
        name = f"song-{number:04}"
        (root / "audio" / f"{name}.flac").hardlink_to(root / "clip.flac")
        reference, estimate = (
            Segmentation.from_boundaries(np.sort(rng.uniform(1, CLIP_SECONDS - 1, 9)), CLIP_SECONDS)
            for _ in range(2)
        )
        write_reference(root / "references" / f"{name}.jams", {"structural": reference})
        sections = [{"start": start, "duration": end - start} for start, end in estimate.intervals]
        (root / "analyses" / f"{name}.json").write_text(json.dumps({"sections": sections}))
    simulate_dataset(root, n_jobs=1)


def time_page(index: Path) -> None:
    print(f"index.html: {index.stat().st_size / 1000:.0f} kB")
    with sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS
        )
        page = browser.new_page()
        load_times = []
        for _ in range(5):
            page.goto(index.as_uri())
            page.wait_for_selector(".featured")
            load_times.append(page.evaluate("performance.now()"))
        print(f"open: {statistics.median(load_times):.0f} ms")
        for name, action in ACTIONS.items():
            script = f"""async n => {{
                const start = performance.now(); {action};
                await new Promise(resolve => requestAnimationFrame(() => setTimeout(resolve)));
                return performance.now() - start }}"""
            times = [page.evaluate(script, n) for n in range(10)]
            print(f"{name}: {statistics.median(times):.0f} ms, maximum {max(times):.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--songs", type=int, default=1000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        time_writing(arguments.files, root)
        make_dataset(root / "dataset", arguments.files[0], arguments.songs)
        start = time.process_time()
        report = write_report(
            [root / "dataset"], root / "many", algorithms=["ten", "baseline"], n_jobs=1
        )
        print(f"{report.n_songs} clips scored and drawn in {time.process_time() - start:.0f} CPU s")
        time_page(report.page)


if __name__ == "__main__":
    main()
