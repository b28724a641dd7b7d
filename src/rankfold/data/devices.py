"""Choosing between the CPU and a GPU. PyTorch and Triton are imported only once a GPU is asked for."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.util import find_spec
from typing import Any

from rankfold.base.arrays import is_gpu_array, on_host
from rankfold.errors import InputError

_on_gpu: ContextVar[bool] = ContextVar("on_gpu", default=False)


def on_gpu() -> bool:
    """Whether the innermost `using_device` chose a GPU."""
    return _on_gpu.get()


def fetched(data: Any) -> Any:
    """Any library's dense array on a GPU, as a NumPy array. Anything else is left as it is."""
    if not is_gpu_array(data):
        return data
    with using_device(None, data):
        from rankfold.kernels.gpu.runtime import as_tensor, download

        return download(as_tensor(data))


def answer_for(question: Any, answer: Any) -> Any:
    """A tensor on the GPU in use if the question is on a GPU, and otherwise a NumPy array."""
    if not is_gpu_array(question):
        return on_host(answer)
    from rankfold.kernels.gpu.array import unwrapped

    return unwrapped(answer)


@contextmanager
def using_device(device: Any = None, *data: Any) -> Iterator[None]:
    """Run on "cpu", "cuda" or "cuda:N". None follows the `data`, or else keeps the choice already made."""
    resident = next(filter(is_gpu_array, data), None)
    if device is None and resident is None:
        yield
        return
    if not (named := re.fullmatch(r"cpu|cuda(?::(\d+))?", "cuda" if device is None else str(device))):
        raise InputError(f"device must be 'cpu', 'cuda', or 'cuda:1' and so on for one of several; got {device!r}.")
    wanted = named[0] != "cpu"
    if resident is not None and not wanted:
        raise InputError("The data are on a GPU, but device is 'cpu'. Leave device out, or copy them to the host.")
    if wanted and (lacking := [name for name in ("torch", "triton") if find_spec(name) is None]):
        raise InputError(
            f"A GPU is used through PyTorch and Triton, and this Python lacks {' and '.join(lacking)}. "
            "Install them with pip install 'rankfold[gpu]', or use the device 'cpu'."
        )
    token = _on_gpu.set(wanted)
    try:
        if wanted:
            from rankfold.kernels.gpu.runtime import using_gpu

            with using_gpu(int(named[1]) if named[1] else None, resident):
                yield
        else:
            yield
    finally:
        _on_gpu.reset(token)
