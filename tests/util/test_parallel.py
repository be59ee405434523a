"""Batches in worker processes, and the BLAS thread limit."""

import itertools
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy  # noqa: F401 (it loads a BLAS)
import pytest
from threadpoolctl import threadpool_limits

from msaf_skip import MsafSkipError
from msaf_skip.util import parallel
from msaf_skip.util.parallel import (
    iterate_batch,
    limit_blas_threads,
    map_batch,
    map_in_threads,
    run_batch,
)


def test_map_batch_worker_replaced_for_memory_growth_does_not_warn(recwarn):
    pytest.importorskip("psutil")  # joblib measures with it

    def exceed_memory_limit(_):
        from joblib.externals.loky import process_executor

        # joblib's defaults are 300 MB of growth, checked once a second.
        process_executor._MAX_MEMORY_LEAK_SIZE = float("-inf")
        process_executor._MEMORY_LEAK_CHECK_DELAY = 0
        return os.getpid()

    assert len(set(map_batch(exceed_memory_limit, range(6), title="Growing", n_jobs=2))) > 2
    assert not recwarn.list


def test_map_batch_killed_worker_raises():
    with pytest.raises(MsafSkipError, match="worker process was killed"):
        map_batch(os._exit, [1, 1], title="Dying", n_jobs=2)


def test_run_batch_separates_results_from_errors():
    def halve_number(number):
        if number % 2:
            raise MsafSkipError(f"{number} is odd")
        return number // 2

    batch = run_batch(halve_number, [2, 3, 4], title="Halving", n_jobs=1)
    assert (batch.done, batch.results) == ([(2, 1), (4, 2)], [1, 2])
    assert [(item, str(error)) for item, error in batch.failed] == [(3, "3 is odd")]


def test_run_batch_os_error_fails_one_item(tmp_path):
    (tmp_path / "present").write_text("text")
    files = [tmp_path / "missing", tmp_path / "present"]
    batch = run_batch(Path.read_text, files, title="Reading", n_jobs=1)
    assert batch.results == ["text"]
    assert str(batch.failures[0]).startswith(f"{files[0]}: ")


def test_map_batch_workers_use_working_directory(tmp_path, monkeypatch):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        paths = map_batch(os.path.abspath, ["a", "b"], title="Looking", n_jobs=2)
        assert paths == [str(tmp_path / name / file) for file in "ab"]


def test_map_batch_killed_parent_ends_workers():
    program = """
import os, threading
from msaf_skip.util.parallel import map_batch
def block_forever(_):
    print(os.getpid(), flush=True)
    threading.Event().wait()
map_batch(block_forever, [1, 2], title="Working", n_jobs=2)"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as parent:
        assert int(parent.stdout.readline()) != parent.pid
        parent.kill()
        parent.communicate(timeout=30)  # The pipe stays open while a worker is alive


def test_map_in_threads_unbounded_input_reads_ahead_by_bounded_count():
    counter = itertools.count()
    results = map_in_threads(str, counter, threads=2)
    assert list(itertools.islice(results, 3)) == ["0", "1", "2"]
    assert next(counter) < 20


def test_limit_blas_threads_overlapping_blocks_restore_after_last():
    def get_thread_counts():
        pools = parallel._get_threadpool_controller().select(user_api="blas").info()
        return {pool["num_threads"] for pool in pools}

    with threadpool_limits(2, "blas"):
        first, second = limit_blas_threads(), limit_blas_threads()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert get_thread_counts() == {1}
        second.__exit__(None, None, None)
        assert 2 in get_thread_counts()


def test_iterate_batch_unordered_yields_first_completed_and_closes_without_warning(recwarn):
    def block_if_first(index):
        if index == 0:
            threading.Event().wait(60)
        return index

    results = iterate_batch(block_if_first, [0, 1], title="Waiting", n_jobs=2, ordered=False)
    assert next(results) == 1
    results.close()
    assert not recwarn.list
