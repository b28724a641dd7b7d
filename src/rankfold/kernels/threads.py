"""Running blocks of work on all cores.

Kernels release the GIL and run on a plain pool, since Numba's own threading layers are unsafe either after a fork or
when two threads enter. Callers cut work into blocks by the data alone and add the results in block order, so the
number of threads never changes an answer.
"""

import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from importlib import import_module
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

from rankfold.errors import check_count

Block = TypeVar("Block")
Result = TypeVar("Result")

_n_threads: ContextVar[int | None] = ContextVar("n_threads", default=None)


class _Shared:
    """The process's pool, and its hold on BLAS, which lasts from the first caller in to the last one out."""

    def __init__(self) -> None:
        self.blas_limit = ExitStack()
        self.reset()

    def reset(self) -> None:
        self.pool = ThreadPoolExecutor(max_workers=1024, thread_name_prefix="rankfold")  # started only as needed
        self.lock = threading.Lock()
        self.callers = 0


_shared = _Shared()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_shared.reset)


@functools.cache
def _blas(numpy_only: bool) -> ThreadpoolController:
    import_module("numpy" if numpy_only else "scipy.linalg")  # each brings a BLAS, which must be loaded to be found
    return ThreadpoolController().select(user_api="blas")


def thread_count() -> int:
    """The threads that the innermost `using_threads` asked for, or else every core this process may use."""
    return _n_threads.get() or (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )


@contextmanager
def using_threads(n_threads: int | None = None, *, numpy_only: bool = False) -> Iterator[None]:
    """Set the threads of `map_blocks`, and hold BLAS to one: its idle threads spin, and its sums vary with them.

    A process that will not call SciPy's BLAS is spared its slow import by `numpy_only`.
    """
    check_count("n_threads", n_threads)
    token = _n_threads.set(n_threads or _n_threads.get())
    with _shared.lock:
        if not _shared.callers:
            _shared.blas_limit.enter_context(_blas(numpy_only).limit(limits=1))
        _shared.callers += 1
    try:
        yield
    finally:
        with _shared.lock:
            _shared.callers -= 1
            if not _shared.callers:
                _shared.blas_limit.close()
        _n_threads.reset(token)


def map_blocks(work: Callable[[Block], Result], blocks: Sequence[Block]) -> list[Result]:
    """`work` of each block, in order. Threads take the next block as they finish; `work` should release the GIL."""
    if len(blocks) == 1:
        return [work(blocks[0])]
    results: list[Any] = [None] * len(blocks)
    waiting = list(range(len(blocks)))[::-1]

    def drain() -> None:
        try:
            while True:
                try:
                    index = waiting.pop()
                except IndexError:
                    return
                results[index] = work(blocks[index])
        finally:
            waiting.clear()  # after a failure, the other threads stop too

    others = [_shared.pool.submit(drain) for _ in range(min(thread_count(), len(blocks)) - 1)]
    try:
        drain()
    finally:
        started = [other for other in others if not other.cancel()]  # waking a thread can outlast the work
        failures = [other.exception() for other in started]
    for failure in filter(None, failures):
        raise failure
    return results


def slices(length: int, most: int) -> list[slice]:
    """Cut `range(length)` into nearly equal blocks of at most `most`."""
    count = max(1, -(-length // most))
    return [slice(length * block // count, length * (block + 1) // count) for block in range(count)]
