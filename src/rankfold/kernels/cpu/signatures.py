"""The argument types for which each kernel is compiled ahead of use. `make signatures` records them from the tests."""

import json
from importlib import import_module
from pathlib import Path
from typing import Any

from numba.core.sigutils import normalize_signature

from rankfold.errors import InputError

FILE = Path(__file__).with_suffix(".json")


def listed() -> list[tuple[Any, tuple[Any, ...]]]:
    """Each kernel with each of its signatures."""
    pairs = []
    for name, signatures in json.loads(FILE.read_bytes()).items():
        module, function = name.split(".")
        kernel = getattr(import_module(f"{__package__}.{module}"), function)
        # A call is looked up in the cache by a tuple of types, and would not find what was compiled from their text.
        pairs += [(kernel, normalize_signature(signature)[0]) for signature in signatures]
    return pairs


def precompile(kernel: Any, signature: tuple[Any, ...]) -> None:
    kernel.compile(signature)
    if not kernel._cache.holds(signature, kernel.targetctx):
        raise InputError(
            f"Compiled kernels cannot be saved in {kernel.stats.cache_path}. Set NUMBA_CACHE_DIR to another folder."
        )
