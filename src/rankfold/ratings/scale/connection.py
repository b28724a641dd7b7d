"""Reaching a Dask cluster, or starting one, and waiting on it in a way that cannot hang."""

import logging
import signal
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from rankfold.errors import InputError
from rankfold.kernels.threads import thread_count

try:
    import dask
    import distributed
    from distributed import Client, Future
    from distributed.utils import silence_logging_cmgr
except ImportError as error:
    raise InputError("A cluster is used through Dask. Install it with pip install 'rankfold[cluster]'.") from error

POLL_SECONDS = 1.0
CONNECT_SECONDS = 5
WORKER_WAIT_SECONDS = 60  # long enough for a nanny or an autoscaler to bring one back
_LOOPBACK = "127.0.0.1"
_NO_WEB_PAGES: dict[str, list[str]] = {f"distributed.{role}.http.routes": [] for role in ("scheduler", "worker")}


class _IgnoreInterrupts(distributed.WorkerPlugin):
    """A terminal sends Ctrl-C to the workers too, and they are needed to end the sweep and save it."""

    def setup(self, worker: Any) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)


@contextmanager
def connected(address: str) -> Iterator[Client]:
    """Sweeps go straight to the workers, unless Dask's `direct-to-workers` setting says that they cannot."""
    direct = dask.config.get("distributed.client.direct-to-workers", None) is not False
    try:
        client = Client(address, timeout=CONNECT_SECONDS, direct_to_workers=direct)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address} ({error.__cause__ or error}). "
            "Give the address that `dask scheduler` prints, such as tcp://HOST:8786."
        ) from None
    with silence_logging_cmgr(logging.CRITICAL), client:  # what goes wrong is raised, without Dask's tracebacks
        yield client


@contextmanager
def local_cluster(n_workers: int, *, private: bool = True) -> Iterator[Client]:
    """Worker processes that share this process's threads, listen on loopback only and serve no dashboard.

    If `private`, they accept only a key made for this run: anyone else on the machine could reach loopback too.
    """
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="rankfold-", ignore_cleanup_errors=True))
        stack.enter_context(dask.config.set({"temporary-directory": folder, **_NO_WEB_PAGES}))
        cluster = distributed.LocalCluster(
            n_workers=n_workers,
            threads_per_worker=max(thread_count() // n_workers, 1),
            host=_LOOPBACK,
            security=private or None,
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": f"{_LOOPBACK}:0"},  # its empty web server would take port 8787
            silence_logs=logging.CRITICAL,
            plugins=[_IgnoreInterrupts()],
        )
        yield stack.enter_context(Client(stack.enter_context(cluster), direct_to_workers=True))


@contextmanager
def kept_awake(client: Client) -> Iterator[Client]:
    """Sweeps are no tasks, so without a few empty ones a scheduler with an `idle_timeout` would close mid-fit."""

    def idle_timeout(dask_scheduler: Any) -> float | None:
        return dask_scheduler.idle_timeout

    def stir(interval: float) -> None:
        with suppress(Exception):  # the fit itself reports a cluster that is gone
            while not done.wait(interval):
                distributed.fire_and_forget(client.submit(int, pure=False))

    check_open(client)
    done = threading.Event()
    if timeout := client.run_on_scheduler(idle_timeout):
        threading.Thread(target=stir, args=(timeout / 4,), daemon=True).start()
    try:
        yield client
    finally:
        done.set()


def current_client() -> Client:
    try:
        return distributed.get_client()
    except ValueError:
        raise InputError(
            "A Dask DataFrame is fitted on a cluster, and there is no client. Create a dask.distributed.Client first, "
            "or pass X.compute() if it fits in memory."
        ) from None


def workers_of(client: Client) -> dict[str, int]:
    """The threads of each worker, by address. With no worker, waits a while for one."""
    deadline, demand = time.monotonic() + WORKER_WAIT_SECONDS, None
    while True:
        check_open(client)
        if workers := client.nthreads():
            return dict(sorted(workers.items()))
        demand = demand or client.submit(int, pure=False)  # an adaptive cluster grows only for a task that waits
        if time.monotonic() > deadline:
            raise InputError(
                f"The scheduler at {client.scheduler.address} has had no worker for {WORKER_WAIT_SECONDS} s. "
                "Start some with `dask worker ADDRESS`."
            )
        time.sleep(POLL_SECONDS / 10)


def worker_threads() -> int:
    """Of the worker that this runs on."""
    return distributed.get_worker().state.nthreads


def check_open(client: Client) -> None:
    if client.status != "running":
        raise InputError(
            "The cluster that held the ratings is gone: its scheduler stopped, or the client was closed. "
            "Start it and fit again; with a checkpoint, the fit goes on from where it was."
        )


def check_installed(client: Client) -> None:
    """Otherwise the first task would fail with a traceback about pickles."""

    def installed() -> str:  # local, so that it is sent by value
        try:
            return version("rankfold")
        except PackageNotFoundError:
            return "none"

    workers_of(client)
    for address, found in {
        "the scheduler": client.run_on_scheduler(installed),
        **client.run(installed, on_error="ignore"),
    }.items():
        if found != installed():
            raise InputError(
                f"This is rankfold {installed()}, and {address} has {found}. "
                "Install the same rankfold[cluster] on the scheduler and on every worker."
            )


def finish(client: Client, futures: Sequence[Future]) -> None:
    """Wait for tasks, and raise what the first to fail raised. Dask itself repeats those that a lost worker had."""
    while not all(future.done() for future in futures):
        try:
            distributed.wait(futures, timeout=POLL_SECONDS)
        except TimeoutError:
            workers_of(client)
        _raise_any(futures)
    check_open(client)
    _raise_any(futures)


def gathered(client: Client, futures: Sequence[Future]) -> list[Any]:
    finish(client, futures)
    return list(client.gather(list(futures)))


def _raise_any(futures: Sequence[Future]) -> None:
    if (error := next((future.exception() for future in futures if future.status == "error"), None)) is None:
        return
    if isinstance(error, distributed.KilledWorker):
        raise InputError(
            "Several workers in turn died on the same task, most likely for want of memory. Add workers, or memory."
        ) from error
    raise error
