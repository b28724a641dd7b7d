"""Numba's disk cache, made safe against upgrades, damaged files and read-only folders.

Numba stamps a compiled kernel with its own file alone, though the helpers inlined into it live in others. It also lets
any error in reading or writing the cache escape, on every run, and does not read a folder that it cannot write, as in
an image that was built by another user.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from numba.core import config
from numba.core.caching import CompileResultCacheImpl, FunctionCache, IndexDataCacheFile

_LOCATORS = CompileResultCacheImpl._locator_classes
_FirstChoice: Any = _LOCATORS[0 if getattr(config, "CACHE_DIR", "") else 1]  # NUMBA_CACHE_DIR, or else `__pycache__`


class _ReadOnly(_FirstChoice):
    @classmethod
    def from_function(cls, function: Callable[..., Any], file: str) -> Any:
        return cls(function, file) if Path(file).exists() else None


class _Locating(CompileResultCacheImpl):
    _locator_classes = [*_LOCATORS, _ReadOnly]  # noqa: RUF012


class KernelCache(FunctionCache):
    _impl_class = _Locating

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stamp = self._impl.filename_base, _sources_digest()
        self._cache_file = _CheckedFiles(self._cache_path, *stamp)
        first_choice = _ReadOnly(function, function.__code__.co_filename).get_cache_path()
        if first_choice != self._cache_path:
            self._cache_file.prebuilt = _CheckedFiles(first_choice, *stamp)

    def holds(self, sig: Any, target_context: Any) -> bool:
        return self._cache_file.load(self._index_key(sig, target_context.codegen())) is not None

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

    prebuilt: "_CheckedFiles | None" = None

    def save(self, key: Any, data: Any) -> None:
        super().save(key, (self._source_stamp, key, data))

    def load(self, key: Any) -> Any:
        found = super().load(key)
        if found and found[:2] == (self._source_stamp, key):
            return found[2]
        return self.prebuilt and self.prebuilt.load(key)


@cache
def _sources_digest() -> bytes:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))).digest()
