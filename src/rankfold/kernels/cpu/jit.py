"""How kernels are compiled: free of the GIL, cached on disk, and announced the first time."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import numba.extending
from numba.core import event

from rankfold.kernels.cpu.cache import KernelCache

# Not `fastmath=True`, under which isnan(nan) is false.
FAST_MATH = ("reassoc", "contract", "nsz", "arcp")
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": set(FAST_MATH),
    "no_cfunc_wrapper": True,
    # A callee that is not inlined is compiled twice, with its sums in two orders, and a process that compiles runs
    # another copy than one that reads the cache.
    "forceinline": True,
}
_HELPER_OPTIONS: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True}
intrinsic: Any = numba.extending.intrinsic  # untyped, since callers do not pass the typing context


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile an entry point."""
    compiled: Any = numba.njit(**_OPTIONS)(function)
    with suppress(RuntimeError):  # Numba caches nothing whose source file is missing
        compiled._cache = KernelCache(function)
    return compiled


def helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that only kernels call."""
    return numba.njit(**_HELPER_OPTIONS)(function)


class _Announcer(event.Listener):
    announced = False

    def on_start(self, started: Any) -> None:
        if not self.announced and started.data["dispatcher"].py_func.__module__.startswith("rankfold."):
            self.announced = True
            logging.getLogger("rankfold").warning("Compiling for this machine: a few seconds, on first use only.")

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _Announcer())
