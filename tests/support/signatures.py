"""Run as a script, writes what Numba's cache holds as the list of signatures that `rankfold compile` builds."""

import inspect
import json
import pkgutil
from importlib import import_module

from numba import types

from rankfold.kernels import cpu
from rankfold.kernels.cpu.cache import KernelCache
from rankfold.kernels.cpu.gather import _MOST_UNROLLED
from rankfold.kernels.cpu.signatures import FILE


def kernels():
    modules = [import_module(f"{cpu.__name__}.{module.name}") for module in pkgutil.iter_modules(cpu.__path__)]
    found = [each for module in modules for each in vars(module).values()]
    found = {each for each in found if isinstance(getattr(each, "_cache", None), KernelCache)}
    return dict(sorted((f"{each.__module__.rpartition('.')[2]}.{each.__name__}", each) for each in found))


def spelled(kind):
    """A type in Numba's notation for signatures."""
    if isinstance(kind, types.Array) and kind.layout == "C" and kind.mutable and isinstance(kind.dtype, types.Number):
        return f"{kind.dtype}[{':, ' * (kind.ndim - 1)}::1]"
    return repr(kind)


def at_every_width(kernel, signature):
    """The tests need not meet each width that a kernel is specialised for."""
    names = list(inspect.signature(kernel.py_func).parameters)
    for vectors in range(_MOST_UNROLLED + 1):
        tag = types.Tuple([types.int64] * vectors)
        yield [tag if name == "tag" else kind for name, kind in zip(names, signature, strict=True)]


def cached_signatures(kernel):
    met = [key[0] for key in kernel._cache._cache_file._load_index()]
    return sorted({f"({', '.join(map(spelled, each))},)" for one in met for each in at_every_width(kernel, one)})


if __name__ == "__main__":
    FILE.write_text(
        json.dumps({name: cached_signatures(kernel) for name, kernel in kernels().items()}, indent=1) + "\n"
    )
