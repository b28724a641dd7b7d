"""`Fit.predict` on a GPU. A fit holds NumPy arrays wherever it was made; its factors are copied over on first use."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from rankfold.data.entries.gpu.least_squares import padded_factor
from rankfold.errors import InputError, check_within
from rankfold.kernels.gpu.array import GpuArray, unwrapped, wrapped
from rankfold.kernels.gpu.products import paired_dots
from rankfold.kernels.gpu.runtime import as_tensor, download, gpu, is_tensor_like

_copies: WeakKeyDictionary[Any, list[Tensor]] = WeakKeyDictionary()


def predict(fit: Any, rows: Any, cols: Any) -> Any:
    """A tensor on the GPU if either of the positions is a tensor or on the GPU, and otherwise a NumPy array."""
    if isinstance(rows, GpuArray):
        return wrapped(predict(fit, *unwrapped((rows, cols))))
    i, j = _positions("rows", rows, fit.shape[0]), _positions("cols", cols, fit.shape[1])
    try:
        i, j = torch.broadcast_tensors(i, j)
    except RuntimeError:
        raise InputError(f"rows and cols must pair up; got shapes {tuple(i.shape)} and {tuple(j.shape)}.") from None
    right, *lefts = _factors(fit)
    pairs = i.contiguous().view(-1), j.contiguous().view(-1)
    parts = [paired_dots(left, right, *pairs).view(i.shape) for left in lefts]
    entries = torch.complex(*parts) if len(parts) == 2 else parts[0]
    if fit.likelihood:
        entries = unwrapped(fit.likelihood.mean(GpuArray(entries.view(-1)))).view(i.shape)
    return entries if is_tensor_like(rows) or is_tensor_like(cols) else download(entries)


def _positions(name: str, given: Any, length: int) -> Tensor:
    given = as_tensor(given) if is_tensor_like(given) else np.asarray(given)
    if 0 in given.shape:
        return torch.empty(given.shape, dtype=torch.int64, device=gpu())
    if "int" not in str(given.dtype):
        raise InputError(f"{name} must be integer positions, not {given.dtype}. Recommender takes raw ids.")
    positions = as_tensor(given)
    positions = positions if positions.dtype == torch.int32 else positions.long()
    low, high = torch.stack(positions.aminmax()).tolist()
    check_within(name, low, high, length)
    return positions


def _factors(fit: Any) -> list[Tensor]:
    """The right factor, then the left one; if they are complex, a left one for each part of the product."""
    if fit not in _copies or _copies[fit][0].device != gpu():
        left, right = fit.left, fit.right
        factors = [right, left]
        if np.iscomplexobj(left) or np.iscomplexobj(right):
            factors = [np.hstack([factor.real, factor.imag]) for factor in (right, left, -1j * left)]
        _copies[fit] = [padded_factor(factor) for factor in factors]
    return _copies[fit]
