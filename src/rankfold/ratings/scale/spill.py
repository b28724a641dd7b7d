"""Arrays kept in a file that has no name, so that the system reclaims it however the process ends."""

import mmap
import tempfile
import threading
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rankfold.base.arrays import Array
from rankfold.kernels.cpu.lanes import LINE_BYTES


class Extent(NamedTuple):
    offset: int
    dtype: np.dtype[Any]
    length: int


class Spill:
    """Write everything, then read. The file lasts as long as this object or any array that was read from it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._file = tempfile.TemporaryFile(dir=folder, prefix=".rankfold-", buffering=0)  # noqa: SIM115
        self._map: mmap.mmap | None = None
        weakref.finalize(self, self._file.close)

    def write(self, arrays: Iterable[Array]) -> list[Extent]:
        """By system calls and not through the map, so that a full disk is an error and not a crash."""
        extents = []
        with self._lock:
            for array in arrays:
                extents.append(Extent(self._file.seek(-self._file.tell() % LINE_BYTES, 1), array.dtype, len(array)))
                rest = np.ascontiguousarray(array).view(np.uint8)
                try:
                    while len(rest):
                        rest = rest[self._file.write(rest.data) :]
                except OSError as error:
                    error.filename = f"Scratch space in {self._folder}"
                    raise
        return extents

    def read(self, extents: Iterable[Extent]) -> list[Array]:
        """Views, which take memory only for the pages that are touched."""
        with self._lock:
            if self._map is None:
                self._map = mmap.mmap(self._file.fileno(), 0)
        return [np.frombuffer(self._map, dtype, length, offset * (length > 0)) for offset, dtype, length in extents]

    def release(self) -> None:
        """Give back the pages touched so far. Views stay valid, and the system caches the pages if it has room."""
        if self._map is not None and hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED)
