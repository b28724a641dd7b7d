"""The GPU in use, its memory, and the only crossings between it and the host."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
import triton
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from rankfold.base.arrays import Array, is_gpu_array
from rankfold.errors import InputError

INTERPRETED = bool(triton.knobs.runtime.interpret)
"""With TRITON_INTERPRET=1 the kernels run, slowly, on tensors in main memory."""
_WAY_OUT = "Free the GPU of other work, use less data or a lower max_rank, or use the device 'cpu'."


def gpu() -> torch.device:
    """Where every tensor is made. Triton launches on the current CUDA device, whatever device its tensors are on."""
    return torch.device("cpu") if INTERPRETED else torch.device("cuda", torch.cuda.current_device())


@contextmanager
def using_gpu(index: int | None, resident: Any = None) -> Iterator[None]:
    """Make the GPU of this index current; without one, that which holds the array `resident`, if any."""
    with nullcontext() if INTERPRETED else torch.cuda.device(_checked_index(index, resident)):
        try:
            yield
        except torch.OutOfMemoryError:
            raise InputError(f"The GPU ran out of memory. {_WAY_OUT}") from None


def _checked_index(index: int | None, resident: Any) -> int:
    if not torch.backends.cuda.is_built():
        raise InputError(
            f"PyTorch {torch.__version__} was built without CUDA, so it cannot use a GPU. "
            "Install a CUDA build of it, or use the device 'cpu'."
        )
    try:
        current = torch.cuda.current_device()
    except RuntimeError as error:
        raise InputError(
            f"No GPU can be used: {str(error).rstrip('.')}. Check nvidia-smi and CUDA_VISIBLE_DEVICES, "
            "or use the device 'cpu'."
        ) from None
    if index is None and resident is not None:
        holder = resident.data if hasattr(resident, "tocoo") else resident
        index = holder.device.index if isinstance(holder, Tensor) else holder.__dlpack_device__()[1]
    if index is not None and index >= (count := torch.cuda.device_count()):
        raise InputError(f"There is no GPU cuda:{index}; the last one here is cuda:{count - 1}. Choose one of those.")
    return current if index is None else index


def free_memory() -> float:
    """Bytes that tensors can still take, those in PyTorch's cache included."""
    if INTERPRETED:
        return float("inf")
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()


def check_gpu_memory(n_bytes: float, what: str) -> None:
    if n_bytes > (free := free_memory()):
        raise InputError(
            f"{what} would take {n_bytes / 1e9:,.1f} GB, and the GPU has {free / 1e9:,.1f} free. {_WAY_OUT}"
        )


def upload(array: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
    """A contiguous copy on the GPU."""
    array = np.asarray(array, dtype)
    if array.ndim == 2 and array.flags.fnc:  # the GPU transposes far sooner
        return upload(array.T).T.contiguous()
    array = np.asarray(array, order="C")
    # An axis of length 1 may keep a negative stride, which PyTorch refuses.
    return torch.tensor(array.copy() if min(array.strides, default=0) < 0 else array, device=gpu())


def download(tensor: Tensor) -> Array:
    """As a NumPy array. This waits for the GPU."""
    return tensor.resolve_conj().cpu().numpy()


def is_tensor_like(data: Any) -> bool:
    """A tensor on any device, or another library's array on a GPU."""
    return isinstance(data, Tensor) or is_gpu_array(data)


def as_tensor(array: Any) -> Tensor:
    """A dense tensor or CuPy array, shared if it is on the GPU in use; or a copy of a NumPy array."""
    if isinstance(array, np.ndarray):
        return upload(array)
    if not isinstance(array, Tensor):
        # PyTorch cannot take negative strides, and CuPy's copy has none.
        array = torch.from_dlpack(array.copy() if min(getattr(array, "strides", ()), default=0) < 0 else array)
    return array.detach().to(gpu()).resolve_conj().resolve_neg()


def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return np.dtype(str(dtype).removeprefix("torch."))


def tensor_dtype(dtype: DTypeLike) -> torch.dtype:
    return getattr(torch, np.dtype(dtype).name)


def compiled_width(width: int) -> int:
    """What to pad a factor to. Each width is compiled by itself, so there are only a few."""
    return 16 * -(-width // 16) if width > 16 else 1 << max(width - 1, 1).bit_length()


def empty(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=gpu())


def zeros(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device=gpu())


def arange(length: int) -> Tensor:
    return torch.arange(length, device=gpu())
