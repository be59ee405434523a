"""Running the batches of `msaf_skip.util.parallel` on a Dask cluster whose workers share our disk.

joblib's Dask backend is not used: it moves large arguments to one worker, whose death loses them.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import chdir, contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msaf_skip.errors import MsafSkipError
from msaf_skip.version import __version__

if TYPE_CHECKING:
    from distributed import Client, Future


_CONNECT_TIMEOUT_SECONDS = 10.0
NO_WORKER_SECONDS = 120.0  # The time that a dead worker has to restart

_client: ContextVar[Client | None] = ContextVar("client", default=None)
# A process has one working directory, and MSAF's algorithms share global state.
_task_lock = threading.Lock()


@contextmanager
def connect(address: str | None) -> Iterator[Client | None]:
    """Within the block, run every batch on the scheduler at `address`, or locally if it is None.

    Parameters
    ----------
    address : str or None
        A Dask scheduler, as ``tcp://HOST:PORT``. Its workers must see our files at the same paths.

    Returns
    -------
    context manager
        It gives the `distributed.Client`, or None, and closes it afterwards.

    Examples
    --------
    >>> with connect("tcp://scheduler:8786"):  # doctest: +SKIP
    ...     table1("dataset", "results")
    """
    client = None if address is None else _open_client(address)
    token = _client.set(client)
    try:
        yield client
    finally:
        _client.reset(token)
        if client:
            client.close()


def get_worker_threads() -> list[int]:
    """Return the thread count of each worker, or an empty list if no cluster is connected."""
    client = _client.get()
    return (list(client.nthreads().values()) or [1]) if client else []


def is_connected() -> bool:
    return _client.get() is not None


def run_calls[Result](calls: Sequence[Callable[[], Result]]) -> Iterator[Result | MsafSkipError]:
    """Yield each call's result in order. A call whose worker dies runs again on another."""
    client = _client.get()
    assert client is not None
    # As partials, the calls are opaque to Dask, which would search lists and tuples for tasks.
    tasks = [partial(call) for call in calls]
    futures = deque(
        client.map(_run_task, tasks, directory=Path.cwd(), version=__version__, pure=False)
    )
    while futures:
        yield _wait_for_result(futures.popleft(), client)


def _open_client(address: str) -> Client:
    try:
        from distributed import Client
    except ImportError as error:
        raise MsafSkipError("a cluster needs Dask: pip install 'msaf_skip[cluster]'") from error
    if not address.strip():
        raise MsafSkipError("the scheduler's address is empty; expected tcp://HOST:PORT")
    try:
        return Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise MsafSkipError(f"{address}: cannot reach a Dask scheduler: {error}") from error


def _wait_for_result[Result](future: Future[Result], client: Client) -> Result | MsafSkipError:
    from distributed import KilledWorker

    address = client.scheduler.address if client.scheduler else "the scheduler"
    last_worker_time = time.monotonic()
    while time.monotonic() - last_worker_time < NO_WORKER_SECONDS:
        try:
            return future.result(timeout=min(NO_WORKER_SECONDS, 5))
        except TimeoutError:
            if client.nthreads():
                last_worker_time = time.monotonic()
        except KilledWorker:
            return MsafSkipError(f"{address}: one input killed every worker that it ran on")
        except CancelledError as error:
            raise MsafSkipError(f"{address}: the scheduler was lost") from error
    raise MsafSkipError(f"{address}: the scheduler has had no worker for {NO_WORKER_SECONDS:g} s")


def _run_task[Result](call: Callable[[], Result], directory: Path, version: str) -> Result:
    if version != __version__:
        raise MsafSkipError(f"a worker has msaf_skip {__version__}, but this is {version}")
    if not directory.is_dir():  # Missing or unreadable
        raise MsafSkipError(f"{directory}: not visible to a worker; run from a shared directory")
    with _task_lock, chdir(directory):
        return call()
