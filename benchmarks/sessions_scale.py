"""Measure the time and memory of computing all features of a simulated log, against reading it.

    python benchmarks/sessions_scale.py 100000 1000000

The log has all 21 columns, and ids as long as the challenge's. Its skips are random, so it
does not measure accuracy. A million sessions take 3 GB in the temporary directory.
"""

import argparse
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import duckdb

from msaf_skip.sessions.columns import COLUMNS, CONTEXTS, REASONS
from msaf_skip.sessions.default_model import generate_examples
from msaf_skip.sessions.features import compute_skip_statistics
from msaf_skip.sessions.log import open_session_log
from msaf_skip.sessions.track_features import TRACK_COLUMNS, read_track_table


def write_simulated_log(directory: Path, session_count: int) -> None:
    track_count = session_count // 2
    track_index = f"floor({track_count} * pow(hash(s * 20 + p) / 2 ** 64, 3))::INTEGER"
    cells = {
        column.headers[0]: f"hash(s, p, '{name}') % 2 = 0" for name, column in COLUMNS.items()
    } | {
        "hist_user_behavior_n_seekfwd": "hash(p, s) % 2",
        "hist_user_behavior_n_seekback": "hash(s, p) % 2",
        "hour_of_day": "s % 24",
        "date": "DATE '2018-07-15' + (s % 60)::INTEGER",
        "context_type": f"{CONTEXTS}[1 + s % 6]",
        "hist_user_behavior_reason_start": f"{REASONS}[1 + (s + p) % 9]",
        "hist_user_behavior_reason_end": f"{REASONS}[1 + (s + p + 1) % 9]",
    }
    duckdb.execute(f"""
        SET enable_progress_bar=false;
        COPY (
            SELECT '0_' || md5(s::VARCHAR) || 'abcd' AS session_id, p AS session_position,
                least(20, 10 + s % 20) AS session_length,
                't_' || md5({track_index}::VARCHAR) || 'abcd' AS track_id_clean,
                {", ".join(f"{cell} AS {name}" for name, cell in cells.items())}
            FROM range({session_count}) AS a(s), range(1, 21) AS b(p) WHERE p <= session_length
        ) TO '{directory}/log.csv' (PRESERVE_ORDER false);
        COPY (
            SELECT 't_' || md5(t::VARCHAR) || 'abcd' AS track_id,
                {", ".join(f"random() AS {name}" for name in TRACK_COLUMNS)}
            FROM range({track_count}) AS a(t)
        ) TO '{directory}/tracks.csv'""")
    os.sync()  # Otherwise the write-back would overlap the timed steps


def time_duckdb_read(directory: Path) -> tuple[float, str]:
    duckdb.execute("SET enable_progress_bar=false")
    start = time.perf_counter()
    duckdb.sql(f"SELECT max(COLUMNS(*)) FROM '{directory}/log.csv'").fetchall()
    seconds = time.perf_counter() - start
    return seconds, f"DuckDB's read {seconds:.1f} s"


def time_features(directory: Path) -> tuple[float, str]:
    start, cpu_start = time.perf_counter(), time.process_time()
    track_table = read_track_table(directory / "tracks.csv")
    with open_session_log(directory / "log.csv") as log:
        read_end = time.perf_counter()
        statistics = compute_skip_statistics(log)
        count_end = time.perf_counter()
        shapes = [
            matrix.features.shape for matrix in generate_examples(log, statistics, track_table)
        ]
    end = time.perf_counter()
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    row_count, feature_count = sum(shape[0] for shape in shapes), shapes[0][1]
    return end - start, (
        f"{row_count:,} x {feature_count} features in {end - start:.1f} s "
        f"(read and sort {read_end - start:.1f}, count {count_end - read_end:.1f}, "
        f"compute {end - count_end:.1f}), "
        f"CPU {time.process_time() - cpu_start:.1f} s, peak {peak_gb:.2f} GB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sessions", type=int, nargs="+")
    previous: list[float] = []
    for session_count in parser.parse_args().sessions:
        with (
            tempfile.TemporaryDirectory() as directory,
            # A new process for each step, so that peak memory is measured separately.
            ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
        ):
            pool.submit(write_simulated_log, Path(directory), session_count).result()
            results = [
                pool.submit(step, Path(directory)).result()
                for step in (time_features, time_duckdb_read)
            ]
        print(f"{session_count:,} sessions: {'; '.join(text for _, text in results)}", flush=True)
        current = [session_count, *(seconds for seconds, _ in results)]
        if previous:
            size_ratio, time_ratio, duckdb_ratio = (
                new / old for new, old in zip(current, previous, strict=True)
            )
            print(
                f"{size_ratio:g} times the sessions: {time_ratio:.1f} times as long "
                f"(DuckDB {duckdb_ratio:.1f})"
            )
        previous = current


if __name__ == "__main__":
    main()
