"""Time `write_profiles` against a bare DuckDB GROUP BY and pandas, and the steps that follow it.

    python benchmarks/logs.py [--events N] [--tracks N] [--rounds N] [--threads N]
                              [--columns NAME...] [STEP...]

The steps are parquet, scaling, csv, add, directory, map and segment; by default, all. Every log is
generated. `--columns` adds columns that `write_profiles` reads to detect overlapping logs, and that
the GROUP BY does not read. pandas is timed only if pyarrow is installed.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import duckdb
import numpy as np

from msaf_skip.logs.profiles import write_profiles

STEPS = ["parquet", "scaling", "csv", "add", "directory", "map", "segment"]
SKIP_REASONS = ("fwdbtn", "backbtn", "endplay", "clickrow")
OPTIONAL_COLUMNS = {
    "date": "DATE '2024-05-01' + (hash(i, 1) % 7)::INTEGER",
    "region": "['SE', 'US', 'DE'][1 + i % 3]",
    "ts": "make_timestamp(1714521600000000 + (hash(i, 1) % 604800000)::BIGINT * 1000)",
    "user_id": "(hash(i, 2) % 10000000)::INTEGER",
    "event_id": "i",
    "uuid": "md5(i::VARCHAR)",
}


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_gb: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s ({self.cpu_seconds:.2f} s of CPU, {self.peak_gb:.2f} GB)"


def generate_log(
    path: Path,
    event_count: int,
    track_count: int,
    threads: int,
    columns: Sequence[str] = (),
    first_event: int = 0,
) -> None:
    """Write plays in no order. Half are skips, most of them early; tracks last 150 to 270 s."""
    duckdb.connect(config={"threads": threads}).cursor().execute(
        f"""CREATE TABLE tracks AS SELECT k, left(md5(k::VARCHAR), 22) AS track_id,
            (150000 + k * 7919 % 120000)::INTEGER AS duration_ms FROM range({track_count}) t(k);
        COPY (
            SELECT track_id, floor(duration_ms * least(u * u * u, 1))::INTEGER AS ms_played,
                if(u < 1, {list(SKIP_REASONS)}[1 + i % 4], 'trackdone') AS reason_end, duration_ms
                {"".join(f", {OPTIONAL_COLUMNS[name]} AS {name}" for name in columns)}
            FROM (
                SELECT i, (hash(i) % {track_count})::BIGINT AS k, (hash(i) >> 32) / 2 ** 31 AS u
                FROM range({first_event}, {first_event + event_count}) t(i)
            ) JOIN tracks USING (k)
        ) TO '{path}'"""
    )


def count_with_duckdb(log: Path, threads: int, where: str = "") -> None:
    """Count into a table in memory: no validation, no durations, no sorting and no file."""
    settings = {"threads": threads, "preserve_insertion_order": False}
    duckdb.connect(config=settings).cursor().execute(
        f"""CREATE TABLE counts AS SELECT track_id, ms_played // 100 AS bin, count(*) AS plays
            {"" if where else f", count(*) FILTER (reason_end IN {SKIP_REASONS}) AS skips"}
        FROM '{log}' {where} GROUP BY ALL"""
    )


def count_with_pandas(log: Path, **read_options: list[str]) -> None:
    import pandas as pd

    plays = pd.read_parquet(log, columns=["track_id", "ms_played", "reason_end"], **read_options)
    keys = [plays.track_id, plays.ms_played // 100]
    plays.reason_end.isin(SKIP_REASONS).groupby(keys, observed=True).agg(["size", "sum"])


def count_with_msaf_skip(log: Path, out: Path, threads: int) -> None:
    if out.suffix:
        out.unlink(missing_ok=True)
    write_profiles(log, out, n_jobs=threads)


def measure_cost(job: Callable[[], object]) -> Cost:
    start, cpu_start = time.perf_counter(), time.process_time()
    job()
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return Cost(time.perf_counter() - start, time.process_time() - cpu_start, peak_gb)


def measure_in_subprocess(job: Callable[[], object]) -> Cost:
    """Run a job in a new process, which has its own peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure_cost, job).result()


def compare_jobs(jobs: dict[str, Callable[[], object]], round_count: int) -> None:
    """Print each job's best of interleaved rounds, and the first job's time divided by it."""
    rounds = [[measure_in_subprocess(job) for job in jobs.values()] for _ in range(round_count)]
    costs = [Cost(*np.min(job_costs, axis=0)) for job_costs in zip(*rounds, strict=True)]
    for name, cost in zip(jobs, costs, strict=True):
        wall, cpu = costs[0].seconds / cost.seconds, costs[0].cpu_seconds / cost.cpu_seconds
        print(f"  {name:<28}{cost}; the first takes {wall:.2f} times this ({cpu:.2f} of CPU)")


def time_map() -> None:
    from msaf_skip.behavior.analyses import (
        END_BIN,
        compute_mean_average_precision,
        normalize_fragments,
    )

    rng, songs = np.random.default_rng(0), np.repeat(np.arange(100), 30)
    counts = rng.poisson(rng.gamma(20, size=(100, END_BIN))[songs]).astype(np.float32)
    cost = measure_cost(lambda: compute_mean_average_precision(normalize_fragments(counts), songs))
    print(f"Fragments and MAP of 3,000 profiles (target 2 s): {cost}")


def time_segment(catalogue: Path, weights: Path | None, count: int = 500) -> None:
    import msaf_skip
    from msaf_skip.datasets.layout import list_profiles
    from msaf_skip.segmentation import Segmentation
    from msaf_skip.skips.simulate import Settings
    from msaf_skip.skips.simulate_log import Audience, song_plays, write_log

    song = {"structural": Segmentation.from_boundaries(np.arange(16.0, 240, 16), 240.0)}
    settings, log = Settings(streams=(2e4, 2e4)), catalogue.with_name("simulated.parquet")
    rng = np.random.default_rng(0)
    write_log(log, (song_plays(str(n), song, rng, settings, Audience(1)) for n in range(count)))
    write_profiles(log, catalogue)
    paths = list(list_profiles(catalogue).values())
    segment = partial(msaf_skip.segment, algorithm="skipprofile-nn", weights=weights)
    segment(skip_profile=paths[-1])
    cost = measure_cost(lambda: [segment(skip_profile=path) for path in paths])
    print(
        f"skipprofile-nn on a catalogue's four-minute profiles (target 100 a second): "
        f"{count / cost.seconds:.0f} a second, {count / cost.cpu_seconds:.0f} a second of CPU"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("steps", nargs="*", choices=STEPS)
    parser.add_argument("--events", type=int, default=100_000_000)
    parser.add_argument("--tracks", type=int, default=1000)
    parser.add_argument("--columns", nargs="+", default=[], choices=OPTIONAL_COLUMNS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=multiprocessing.cpu_count())
    parser.add_argument("--weights", type=Path, help="instead of the shipped weights")
    arguments = parser.parse_args()
    events, tracks, threads = arguments.events, arguments.tracks, arguments.threads
    steps, rounds = set(arguments.steps or STEPS), arguments.rounds
    generate = partial(generate_log, threads=threads, columns=arguments.columns)

    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        log, out = directory / "plays.parquet", directory / "all.parquet"
        count_log = partial(count_with_msaf_skip, log, out, threads)
        if steps & {"parquet", "scaling", "add", "directory"}:
            measure_in_subprocess(partial(generate, log, events, tracks))
            print(f"{events:,} events of {tracks:,} tracks, on {threads} threads")
        if "parquet" in steps:
            print("Parquet to a catalogue (targets: 1.2 times DuckDB, 0.5 times pandas, 4 GB):")
            jobs = {
                "profiles": count_log,
                "DuckDB GROUP BY": partial(count_with_duckdb, log, threads),
                "the same, of skips alone": partial(
                    count_with_duckdb, log, threads, f"WHERE reason_end IN {SKIP_REASONS}"
                ),
            }
            if find_spec("pyarrow"):
                jobs["pandas"] = partial(count_with_pandas, log)
                jobs["pandas, as categories"] = partial(
                    count_with_pandas, log, read_dictionary=["track_id", "reason_end"]
                )
            compare_jobs(jobs, rounds)
        if "scaling" in steps:
            small_log = directory / "tenth.parquet"
            measure_in_subprocess(partial(generate, small_log, events // 10, tracks // 10))
            print("Against a tenth of the events and tracks (target: 12 times):")
            count_small_log = partial(count_with_msaf_skip, small_log, out, threads)
            compare_jobs({"all": count_log, "a tenth": count_small_log}, rounds)
        if "csv" in steps:
            csv_log = directory / "plays.csv"
            measure_in_subprocess(partial(generate, csv_log, events // 10, tracks))
            print(f"CSV of {events // 10:,} events to a catalogue:")
            jobs = {
                "profiles": partial(count_with_msaf_skip, csv_log, out, threads),
                "DuckDB GROUP BY": partial(count_with_duckdb, csv_log, threads),
            }
            compare_jobs(jobs, rounds)
        if "add" in steps:
            later_log = directory / "later.parquet"
            measure_in_subprocess(
                partial(generate, later_log, events // 10, tracks, first_event=events)
            )
            measure_in_subprocess(count_log)
            add_log = partial(write_profiles, later_log, out, n_jobs=threads, as_new=True)
            print(f"Adding a tenth as many events to that: {measure_in_subprocess(add_log)}")
        if "directory" in steps:
            write_files = partial(count_with_msaf_skip, log, directory / "csv", threads)
            print(f"Parquet to CSV files: {measure_in_subprocess(write_files)}")
        if "map" in steps:
            time_map()
        if "segment" in steps:
            time_segment(directory / "songs.parquet", arguments.weights)


if __name__ == "__main__":
    main()
