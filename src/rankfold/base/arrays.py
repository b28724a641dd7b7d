"""The array types of our signatures, and the guard on allocations whose size the input decides."""

from functools import cache
from typing import Any

from numpy.typing import NDArray

from rankfold.errors import InputError

Array = NDArray[Any]
"""A NumPy array on the host."""
DeviceArray = NDArray[Any]
"""An array on the device in use: a NumPy array, or a `GpuArray`, which answers to NumPy's functions."""


@cache
def machine_memory() -> float:
    """Bytes of physical memory."""
    import psutil

    return psutil.virtual_memory().total


def check_memory(n_bytes: float, what: str, way_out: str) -> None:
    """Refuse at once what could only end with the process being killed."""
    if n_bytes > machine_memory():
        raise InputError(
            f"{what} would take {n_bytes / 1e9:,.1f} GB, and this machine has {machine_memory() / 1e9:,.1f}. {way_out}"
        )


def is_gpu_array(data: Any) -> bool:
    """A CUDA tensor, a CuPy array or sparse matrix, or another array on a GPU that DLPack can share."""
    kind = type(data)
    if hasattr(kind, "is_cuda"):
        return bool(data.is_cuda)
    is_shareable = hasattr(data, "__dlpack__") and hasattr(data, "__cuda_array_interface__")
    return is_shareable or kind.__module__.startswith("cupyx.")


def on_host(array: Any) -> Array:
    """A NumPy array as it is; a tensor, copied from its device."""
    return array.cpu().numpy() if hasattr(array, "cpu") else array
