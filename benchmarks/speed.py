"""Time every feature through every interface against a baseline, and print Markdown.

    python benchmarks/speed.py [CASE...] [--song FILE] [--scale 0.1] [--clock cpu]
    python benchmarks/speed.py real --recordings DIRECTORY
    python benchmarks/speed.py --quick --released CHECKOUT

DIRECTORY contains at least two real MP3s. --quick runs only the cold starts and the cases on two
cores. CHECKOUT is a checkout of 0.1.0, with which the cold commands are compared.

It needs Linux and two cores. speed_cases.py lists the jobs, and speed_inputs.py writes the inputs.
"""

import argparse
import os
import resource
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import redirect_stdout
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

from speed_cases import (
    RELEASED,
    Case,
    Comparison,
    Target,
    build_cases,
    build_quick_cases,
    build_real_case,
)

HEADER = ("Input", "What", "Seconds", "Peak GB", "Baseline", "Seconds", "Ratio", "Target")
_namespace: dict[str, object] = {}


class Measurement(NamedTuple):
    seconds: float
    peak_gb: float


def time_command(command: str, clock: str) -> Measurement:
    """Run a shell command. Its peak is that of its largest process."""
    with tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(command, shell=True, stdout=subprocess.DEVNULL, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        wall = time.perf_counter() - start
        if status:
            errors.seek(0)
            sys.exit(f"{command} failed:\n{errors.read()}")
    seconds = wall if clock == "wall" else usage.ru_utime + usage.ru_stime
    return Measurement(seconds, usage.ru_maxrss / 1e6)


def time_code(code: str, clock: str) -> Measurement:
    """Run Python in the namespace of earlier code. Its peak includes what is loaded."""
    now = time.perf_counter if clock == "wall" else time.process_time
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    with redirect_stdout(None):
        start = now()
        exec(code, _namespace)
        seconds = now() - start
    return Measurement(seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6)


def start_process() -> Executor:
    return ProcessPoolExecutor(1, get_context("spawn"))


def measure_case(case: Case, clock: str) -> dict[str, Measurement]:
    """Return each job's minimum time and highest peak. The jobs of a case are interleaved."""
    rounds: dict[str, int] = {}
    for row in case.rows:
        for job in (row.job, *row.baseline):
            rounds[job] = max(rounds.get(job, 0), row.rounds)
    measurements: dict[str, list[Measurement]] = {job: [] for job in rounds}
    with start_process() as python:
        python.submit(time_code, case.setup, clock).result()
        for round_index in range(max(rounds.values())):
            for job in (job for job, count in rounds.items() if round_index < count):
                # A new name each time, so that nothing resumes from an earlier round.
                code = job.replace("OUT", f"{tempfile.mkdtemp(dir='.')}/out")
                if job.startswith("$ "):
                    measurements[job].append(time_command(code[2:], clock))
                else:
                    measurements[job].append(python.submit(time_code, code, clock).result())
    return {
        job: Measurement(min(runs).seconds, max(run.peak_gb for run in runs))
        for job, runs in measurements.items()
    }


def format_target_status(target: Target | None, measurement: Measurement, baseline: float) -> str:
    if target is None:
        return ""
    terms = [
        f"{size:.3g} {unit}" for size, unit in ((target.times, "x"), (target.plus, "s")) if size
    ]
    limits = {
        " + ".join(terms): measurement.seconds <= target.times * baseline + target.plus,
        f"{target.gb:g} GB" if target.gb else "": measurement.peak_gb <= target.gb,
    }
    return "; ".join(
        f"{limit}: {'met' if is_met else '**missed**'}" for limit, is_met in limits.items() if limit
    )


def select_printed_rows(case: Case, measurements: dict[str, Measurement]) -> list[Comparison]:
    """Return the case's rows, with its samples replaced by the one of the upper median ratio."""

    def compute_ratio(row: Comparison) -> float:
        return measurements[row.job].seconds / sum(
            measurements[job].seconds for job in row.baseline
        )

    samples = sorted((row for row in case.rows if row.is_sample), key=compute_ratio)
    return [*samples[len(samples) // 2 :][:1], *(row for row in case.rows if not row.is_sample)]


def format_cells(row: Comparison, measurements: dict[str, Measurement]) -> list[str]:
    measurement, baseline = (
        measurements[row.job],
        sum(measurements[job].seconds for job in row.baseline),
    )
    peers = row.baseline_name or " + ".join(f"`{job}`" for job in row.baseline)
    return [
        row.input,
        f"`{row.job}`",
        f"{measurement.seconds:.3g}",
        f"{measurement.peak_gb:.2f}",
        *(
            [peers, f"{baseline:.3g}", f"{measurement.seconds / baseline:.2f}"]
            if row.baseline
            else [""] * 3
        ),
        format_target_status(row.target, measurement, baseline),
    ]


def set_environment(directory: Path, released: Path | None) -> None:
    """Give the jobs this Python's commands, an empty cache, and every library's own threads."""
    os.environ["PATH"] = os.pathsep.join(
        [str(directory), str(Path(sys.executable).parent), os.environ["PATH"]]
    )
    os.environ["MSAF_SKIP_CACHE"] = str(directory / "cache")
    os.environ["PYTHONWARNINGS"] = "ignore::RuntimeWarning"  # MSAF's, on the short clips
    for name in [name for name in os.environ if name.endswith("_NUM_THREADS")]:
        del os.environ[name]
    if released:
        path = shlex.quote(str(released))
        (directory / RELEASED).write_text(f'#!/bin/sh\nPYTHONPATH={path} exec msaf-skip "$@"\n')
        (directory / RELEASED).chmod(0o700)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "cases", nargs="*", help=f"of {', '.join(build_cases(1, False))}, real; by default, all"
    )
    parser.add_argument("--song", type=Path, help="a recording to use in place of a generated one")
    parser.add_argument("--recordings", type=Path, help="a directory of MP3s, for the case real")
    parser.add_argument("--scale", type=float, default=1, help="shrinks or grows the large inputs")
    parser.add_argument("--clock", choices=["wall", "cpu"], default="wall", help="cpu, if busy")
    parser.add_argument("--quick", action="store_true", help="cold starts and two cores alone")
    parser.add_argument("--released", type=Path, help="a checkout of 0.1.0, for the cold commands")
    arguments = parser.parse_args()
    released = arguments.released and arguments.released.absolute()
    if released and not (released / "msaf_skip/cli").is_dir():
        parser.error(f"{released} is no checkout of msaf_skip")
    cases_by_name = (build_quick_cases if arguments.quick else build_cases)(
        arguments.scale, bool(released)
    )
    recordings = []
    if arguments.recordings:
        recordings = sorted(map(str, arguments.recordings.absolute().glob("*.mp3")))
        if len(recordings) < 2:
            parser.error(f"--recordings {arguments.recordings} has fewer than two MP3s")
        cases_by_name["real"] = build_real_case(len(recordings))
    if unknown := set(arguments.cases) - cases_by_name.keys():
        parser.error(f"no case {', '.join(unknown)}; choose from {', '.join(cases_by_name)}")
    song = arguments.song and str(arguments.song.absolute())

    start_time = time.perf_counter()
    with tempfile.TemporaryDirectory() as directory, start_process() as input_process:
        os.chdir(directory)
        set_environment(Path(directory), released)
        # Inputs are made elsewhere, since a child's peak starts at the size of its parent.
        start = f"from speed_inputs import *; Inputs.song, Inputs.recordings = {song, recordings}"
        input_process.submit(time_code, start, "wall").result()
        for name in arguments.cases or cases_by_name:
            case = cases_by_name[name]
            input_process.submit(time_code, case.inputs, "wall").result()
            measurements = measure_case(case, case.clock or arguments.clock)
            print(f"### {case.title} (`{name}`)\n")
            rows = [
                format_cells(row, measurements) for row in select_printed_rows(case, measurements)
            ]
            for line in (HEADER, ["---"] * len(HEADER), *rows):
                print(f"| {' | '.join(line)} |")
            print(flush=True)
    print(f"The run took {time.perf_counter() - start_time:.0f} s.")


if __name__ == "__main__":
    main()
