"""An array on the GPU that answers to NumPy's own functions, so that code written for NumPy runs on either device.

It knows the functions that this package uses on it, and any other raises a TypeError. Arrays on the host may be mixed
in, and are uploaded. A result with no axes is a NumPy scalar. Nothing else comes back except through `on_host`.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike
from torch import Tensor

from rankfold.base.arrays import Array
from rankfold.kernels.gpu.runtime import download, gpu, numpy_dtype, tensor_dtype, upload


class GpuArray(NDArrayOperatorsMixin):
    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape, self.size = tensor, tuple(tensor.shape), tensor.numel()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, out: Any = None) -> Any:
        if method != "__call__" or ufunc not in _UFUNCS or (out and not isinstance(out[0], GpuArray)):
            return NotImplemented
        result = _UFUNCS[ufunc](*_promoted(unwrapped(operands), ufunc in (np.divide, np.sqrt, np.log)))
        return wrapped(result if out is None else out[0].tensor.copy_(result))

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: dict[str, Any]) -> Any:
        if function not in _FUNCTIONS:
            return NotImplemented
        return wrapped(_FUNCTIONS[function](*unwrapped(arguments), **options))

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError("This array is on the GPU. Copy it with on_host.")

    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __len__(self) -> int:
        return len(self.tensor)

    def __getitem__(self, where: Any) -> Any:
        return wrapped(self.tensor[unwrapped(where)])

    def __setitem__(self, where: Any, values: Any) -> None:
        values = unwrapped(values)
        self.tensor[unwrapped(where)] = values.to(self.tensor.dtype) if isinstance(values, Tensor) else values

    @property
    def T(self) -> Any:
        return GpuArray(self.tensor.t())

    @property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self.tensor.dtype)

    def cpu(self) -> Tensor:
        return self.tensor.cpu()

    def conj(self) -> Any:
        return GpuArray(self.tensor.conj())

    def copy(self) -> Any:
        return GpuArray(self.tensor.clone())

    def clip(self, min: float | None = None, max: float | None = None) -> Any:
        return GpuArray(self.tensor.clamp(*unwrapped((min, max))))

    def take(self, positions: Any, axis: int) -> Any:
        return GpuArray(self.tensor.index_select(axis, upload(positions)))

    def astype(self, dtype: DTypeLike, copy: bool = True) -> Any:
        return GpuArray(self.tensor.to(tensor_dtype(dtype), copy=copy))

    def max(self, axis: int | None = None) -> Any:
        return wrapped(self.tensor.amax(axis))

    def any(self) -> Any:
        return wrapped(self.tensor.any())

    def sum(self, axis: int | None = None) -> Any:
        return wrapped(self.tensor.sum(axis))

    def mean(self) -> Any:
        return wrapped(self.tensor.mean(dtype=torch.float64))


def wrapped(result: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(map(wrapped, result))
    if not isinstance(result, Tensor):
        return result
    return GpuArray(result) if result.ndim else download(result)[()]


def unwrapped(value: Any) -> Any:
    """With a tensor for each array, on whichever device, and a Python number for each NumPy scalar."""
    if isinstance(value, tuple | list):
        return tuple(map(unwrapped, value))
    if isinstance(value, np.ndarray | np.generic):
        return upload(value) if value.ndim else value.item()
    return value.tensor if isinstance(value, GpuArray) else value


def _promoted(operands: tuple[Any, ...], to_floats: bool = False) -> tuple[Any, ...]:
    """Where NumPy makes float64 of integers, PyTorch would make float32."""
    if not (to_floats or any(isinstance(operand, float) for operand in operands)):
        return operands
    return tuple(x.double() if isinstance(x, Tensor) and not x.is_floating_point() else x for x in operands)


def _either_way(clamp: Callable[[Tensor, Any], Tensor]) -> Callable[[Any, Any], Tensor]:
    """`torch.maximum` takes no numbers."""
    return lambda a, b: clamp(a, b) if isinstance(a, Tensor) else clamp(b, a)


def _full(shape: Any, value: float, **_: Any) -> Tensor:
    return torch.full(np.atleast_1d(shape).tolist(), value, dtype=torch.float64, device=gpu())


def _thin_svd(tall: Tensor, full_matrices: bool) -> tuple[Tensor, Array, Array]:
    """The small parts are found, and left, on the host."""
    basis, core = torch.linalg.qr(tall)
    turn, sizes, mix = np.linalg.svd(download(core), full_matrices=False)
    return basis @ upload(turn), sizes, mix


_UFUNCS: dict[np.ufunc, Callable[..., Tensor]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.remainder: operator.mod,
    np.power: operator.pow,
    np.matmul: operator.matmul,
    np.less: operator.lt,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
    np.equal: operator.eq,
    np.not_equal: operator.ne,
    np.bitwise_and: operator.and_,
    np.bitwise_or: operator.or_,
    np.invert: operator.invert,
    np.negative: operator.neg,
    np.absolute: torch.abs,
    np.square: torch.square,
    np.sqrt: torch.sqrt,
    np.log: torch.log,
    np.exp: torch.exp,
    np.maximum: _either_way(torch.clamp_min),
    np.minimum: _either_way(torch.clamp_max),
}
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.asarray: lambda array: array,
    np.zeros: lambda shape: _full(shape, 0),
    np.full: _full,
    np.where: lambda condition, *choices: torch.where(condition, *_promoted(choices)),
    np.flatnonzero: lambda array: array.flatten().nonzero()[:, 0],
    np.concatenate: torch.cat,
    np.hstack: torch.hstack,
    np.column_stack: torch.column_stack,
    np.vstack: torch.vstack,
    np.tile: torch.tile,
    np.vdot: lambda x, y: torch.vdot(x.flatten(), y.flatten()),
    np.sum: torch.sum,
    np.mean: lambda array: array.mean(dtype=torch.float64),
    np.min: torch.amin,
    np.sort: lambda array: array.sort().values,
    np.partition: lambda array, _, axis: array.sort(axis).values,
    np.linalg.norm: lambda array, axis=None: torch.linalg.vector_norm(array, dim=axis),
    np.linalg.qr: lambda tall, mode="reduced": torch.linalg.qr(tall, mode)[1 if mode == "r" else slice(None)],
    np.linalg.svd: _thin_svd,
}
