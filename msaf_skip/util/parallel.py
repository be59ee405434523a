"""Batch execution in worker processes, threads or on a cluster, and the BLAS thread limit."""

import gc
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

from threadpoolctl import ThreadpoolController

from msaf_skip import cluster
from msaf_skip.errors import MsafSkipError

_MAX_THREADS = 4  # More would mostly wait for the GIL

_is_worker = False
# The BLAS limit is process-wide, so it is reference-counted across threads.
_blas_lock, _blas_limit, _blas_reference_count = threading.Lock(), ExitStack(), 0


@dataclass(frozen=True)
class BatchResult[Item, Result]:
    """The results and errors of a batch, in the order of its items."""

    done: list[tuple[Item, Result]]
    failed: list[tuple[Item, MsafSkipError]]

    @property
    def results(self) -> list[Result]:
        return [result for _, result in self.done]

    @property
    def failures(self) -> list[MsafSkipError]:
        return [error for _, error in self.failed]


@contextmanager
def show_progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a progress bar. Only the main process's terminal shows it."""
    if total < 2 or _is_worker or not (sys.stderr and sys.stderr.isatty()):
        yield lambda steps: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    # Rich redirects output to standard error, which must not happen to output for a file or pipe.
    bar = Progress(
        console=Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty()
    )
    with bar as progress:
        task = progress.add_task(escape(title), total=total)
        yield lambda steps: progress.advance(task, steps)


def iterate_batch[Item, Result](
    function: Callable[[Item], Result],
    items: Sequence[Item],
    *,
    title: str,
    n_jobs: int = -1,
    ordered: bool = True,
) -> Iterator[Result | MsafSkipError]:
    """Yield each item's result, or the error that the item caused.

    With ``ordered=False``, local workers yield in order of completion.
    """
    calls = [partial(_capture_error, function, item) for item in items]
    outcomes = (
        cluster.run_calls(calls) if cluster.is_connected() else _run_locally(calls, n_jobs, ordered)
    )
    with show_progress(title, len(items)) as advance:
        for outcome in outcomes:
            advance(1)
            yield outcome


def run_batch[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], *, title: str, n_jobs: int = -1
) -> BatchResult[Item, Result]:
    """Run every item, and separate the results from the errors."""
    batch: BatchResult[Item, Result] = BatchResult([], [])
    outcomes = iterate_batch(function, items, title=title, n_jobs=n_jobs)
    for item, outcome in zip(items, outcomes, strict=True):
        if isinstance(outcome, MsafSkipError):
            batch.failed.append((item, outcome))
        else:
            batch.done.append((item, outcome))
    return batch


def map_batch[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], *, title: str, n_jobs: int = -1
) -> list[Result]:
    """Return every item's result, or raise the first error once all items have been tried."""
    batch = run_batch(function, items, title=title, n_jobs=n_jobs)
    raise_failures(batch.failures)
    return batch.results


def raise_failures(failures: Sequence[MsafSkipError]) -> None:
    """Raise the first failure, if there is any, with a count of the others."""
    if failures:
        suffix = f" (and {len(failures) - 1} more inputs failed)" if len(failures) > 1 else ""
        raise MsafSkipError(f"{failures[0]}{suffix}") from failures[0]


def _run_locally[Result](
    calls: Sequence[Callable[[], Result]], n_jobs: int, ordered: bool
) -> Iterator[Result]:
    if n_jobs == 1 or len(calls) < 2:  # Without importing joblib
        return (call() for call in calls)
    return _run_in_workers(calls, n_jobs, ordered)


def _capture_error[Item, Result](
    function: Callable[[Item], Result], item: Item
) -> Result | MsafSkipError:
    try:
        return function(item)
    except MsafSkipError as error:
        return error
    except OSError as error:
        return MsafSkipError(f"{error.filename}: {error.strerror}" if error.filename else error)


def _run_in_workers[Result](
    calls: Sequence[Callable[[], Result]], n_jobs: int, ordered: bool
) -> Iterator[Result]:
    """Yield each call's result. The workers are reused, and exit with their parent."""
    from joblib import Parallel, delayed, effective_n_jobs, parallel_config

    with parallel_config("loky"):
        worker_count = 1 if _is_worker else min(effective_n_jobs(n_jobs), len(calls))
    if worker_count <= 1:
        yield from (call() for call in calls)
        return
    # joblib replaces a worker that grows by 300 MB, as one may on a long recording. No job is lost.
    warnings.filterwarnings("ignore", "A worker stopped while some jobs were given")
    # A caller may stop iterating early.
    warnings.filterwarnings("ignore", r"\d+ tasks (have been successfully|which were still being)")
    pool = Parallel(
        worker_count,
        backend="loky",
        return_as="generator" if ordered else "generator_unordered",
        initializer=_initialize_worker,
        initargs=_get_parent_pipe()[:1],
    )
    directory = Path.cwd()  # A reused worker has the directory of an earlier call
    try:
        yield from pool(delayed(_run_in_directory)(call, directory) for call in calls)
    except BrokenExecutor as error:
        raise MsafSkipError(
            f"a worker process was killed, possibly out of memory; reduce n_jobs={n_jobs}"
        ) from error


@cache
def _get_parent_pipe() -> tuple[Connection, Connection]:
    """Return a pipe that is never written to. It closes when this process ends, even by a kill."""
    return Pipe(duplex=False)


def _initialize_worker(parent_pipe: Connection) -> None:
    global _is_worker
    _is_worker = True

    def exit_with_parent() -> None:
        with suppress(EOFError, OSError):
            parent_pipe.recv_bytes()
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def _run_in_directory[Result](call: Callable[[], Result], directory: Path) -> Result:
    if not _is_worker:  # joblib fell back on the caller's process
        return call()
    os.chdir(directory)
    result = call()
    _freeze_gc()
    return result


@cache
def _freeze_gc() -> None:
    """Exclude the imported libraries from the garbage collection that joblib runs each second."""
    gc.collect()
    gc.freeze()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread within the block.

    Our matrices are too small to gain from more, and idle BLAS threads spin, which makes two
    programs on two cores each more than twice as slow.
    """
    global _blas_reference_count
    with _blas_lock:
        if not _blas_reference_count:
            _blas_limit.enter_context(_get_threadpool_controller().limit(limits=1, user_api="blas"))
        _blas_reference_count += 1
    try:
        yield
    finally:
        with _blas_lock:
            _blas_reference_count -= 1
            if not _blas_reference_count:
                _blas_limit.close()


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    return ThreadpoolController()


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int = 0
) -> Iterator[Result]:
    """Yield each item's result in order, with bounded read-ahead. `threads=0` uses all cores."""
    from joblib import cpu_count

    threads = min(threads or cpu_count(), _MAX_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        # Items differ in cost, so a short buffer would leave threads idle.
        yield from pool.map(function, items, buffersize=6 * threads)
