"""Numba's disk cache, made safe against upgrades and damaged files.

Numba stamps a compiled kernel with its own file alone, though the helpers inlined into it live in others. It also lets
any error in reading or writing the cache escape, on every run.
"""

import hashlib
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile


class KernelCache(FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stamp = _digest(Path(function.__code__.co_filename))
        self._cache_file = _CheckedFiles(self._cache_path, self._impl.filename_base, stamp)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # unpickling a damaged file can raise anything
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):
            super().save_overload(sig, data)


class _CheckedFiles(IndexDataCacheFile):
    """Numba writes the index before the code and reuses file names, so an index can point at older or other code."""

    def save(self, key: Any, data: Any) -> None:
        super().save(key, (self._source_stamp, key, data))

    def load(self, key: Any) -> Any:
        found = super().load(key)
        return found[2] if found and found[:2] == (self._source_stamp, key) else None


@cache
def _digest(path: Path) -> bytes:
    """Of a kernel's file and of the kernel files that it imports."""
    source = path.read_bytes()
    imported = re.findall(rb"^from rankfold\.kernels\.cpu\.(\w+) ", source, re.MULTILINE)
    others = (_digest(Path(__file__).with_name(f"{name.decode()}.py")) for name in imported)
    return hashlib.sha256(source + b"".join(others)).digest()
