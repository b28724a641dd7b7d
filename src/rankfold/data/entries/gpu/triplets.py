"""Observed entries on the GPU, from whatever holds them, with the checks of `data.entries.triplets` made there."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rankfold.base.arrays import is_gpu_array
from rankfold.data.entries.triplets import as_triplets, check_shape, infinity_error, no_entries_error
from rankfold.errors import InputError
from rankfold.kernels.gpu.runtime import as_tensor, check_gpu_memory, empty, gpu, is_tensor_like
from rankfold.kernels.threads import slices

BAND = 1 << 27
"""The most entries that PyTorch is given at once, which bounds its temporaries and keeps its counts within int32."""


class GpuTriplets(NamedTuple):
    """As `Triplets`, in tensors."""

    rows: Tensor
    cols: Tensor
    values: Tensor
    shape: tuple[int, int]


def as_gpu_triplets(X: Any, name: str = "X") -> GpuTriplets:
    """What is on the GPU already does not pass through the host. Compressed indices are expanded on the GPU."""
    if isinstance(X, GpuTriplets):
        return X
    if is_sparse(X) and isinstance(X, Tensor):
        return _from_stored(*_stored_in_tensor(X.detach(), name), tuple(X.shape), name)
    if is_sparse(X) and is_gpu_array(X) and X.format not in _FORMATS:
        raise InputError(f"{name} is in {X.format.upper()} format, which a GPU cannot read. Build it as COO or CSR.")
    if is_sparse(X) and X.format in _FORMATS and (is_gpu_array(X) or X.dtype in (np.float32, np.float64)):
        check_shape(X.shape, name)
        parts = (X.row, X.col, X.data) if X.format == "coo" else (X.indptr, X.indices[: X.nnz], X.data[: X.nnz])
        return _from_stored(X.format, parts, X.shape, name)
    if is_tensor_like(X):
        return _from_dense(as_tensor(X), name)
    *parts_on_host, shape = as_triplets(X, name)
    return _from_stored("coo", tuple(parts_on_host), shape, name)


def is_sparse(X: Any) -> bool:
    """A SciPy or CuPy sparse matrix, or a sparse tensor."""
    return X.layout != torch.strided if isinstance(X, Tensor) else hasattr(type(X), "tocoo")


def as_real(values: Tensor, name: str) -> Tensor:
    """float32 or float64, whichever holds these values."""
    if values.is_complex():
        raise InputError(f"{name} must hold real numbers; got {values.dtype}. Convert it, with NaN in its gaps.")
    return values.float() if values.is_floating_point() and values.itemsize <= 4 else values.double()


_FORMATS = ("coo", "csr", "csc")


def _stored_in_tensor(X: Tensor, name: str) -> tuple[str, tuple[Tensor, ...]]:
    check_shape(tuple(X.shape), name)
    if X.layout == torch.sparse_csr:
        return "csr", (X.crow_indices(), X.col_indices(), X.values())
    if X.layout == torch.sparse_csc:
        return "csc", (X.ccol_indices(), X.row_indices(), X.values())
    if X.layout == torch.sparse_coo and not X.dense_dim():
        return "coo", (*X._indices(), X._values())  # coalescing would add up repeated cells
    raise InputError(f"{name} is stored in dense blocks, which cannot tell a zero from a gap. Build it as COO or CSR.")


def _from_stored(layout: str, parts: tuple[Any, ...], shape: tuple[int, ...], name: str) -> GpuTriplets:
    count = len(parts[2])
    if not count:
        raise no_entries_error(name)
    if not is_gpu_array(parts[2]):
        check_gpu_memory(sum(part.nbytes for part in parts), f"The {count:,} entries of {name}")
    first, second, values = map(as_tensor, parts)
    if layout != "coo":
        first = _expanded(first, count, name)
    positions = (second, first) if layout == "csc" else (first, second)
    for line, length in zip(positions, shape, strict=True):  # kernels index without checks, as sparse tensors do
        low, high = torch.stack(line.aminmax()).tolist()
        if len(line) != count or low < 0 or high >= length:
            raise InputError(f"The indices of {name} do not fit its values, or its shape {shape}. Build it afresh.")
    rows, cols = (line.int() for line in positions)
    return _observed(GpuTriplets(rows, cols, as_real(values, name), (int(shape[0]), int(shape[1]))), name)


def _expanded(starts: Tensor, count: int, name: str) -> Tensor:
    """The line of each entry, from where each line starts."""
    starts, lines = starts.long().contiguous(), empty(count, dtype=torch.int32)
    if bool((starts.diff() < 0).any() | (starts[0] != 0) | (starts[-1] != count)):
        raise InputError(f"The index pointers of {name} do not rise from 0 to {count:,}. Build it afresh.")
    for band in slices(count, BAND):
        places = torch.arange(band.start, band.stop, device=gpu())
        lines[band] = torch.searchsorted(starts[1:], places, right=True, out_int32=True)
    return lines


def _from_dense(matrix: Tensor, name: str) -> GpuTriplets:
    check_shape(tuple(matrix.shape), name)
    parts = []
    for band in slices(len(matrix), max(BAND // matrix.shape[1], 1)):
        block = as_real(matrix[band], name)
        rows, cols = (block == block).nonzero(as_tuple=True)
        parts.append((rows.int() + band.start, cols.int(), block[rows, cols]))
    rows, cols, values = map(torch.cat, zip(*parts, strict=True))
    return _observed(GpuTriplets(rows, cols, values, (len(matrix), matrix.shape[1])), name)


def _observed(triplets: GpuTriplets, name: str) -> GpuTriplets:
    """Without the stored NaNs."""
    if len(triplets.values) and bool(torch.stack(triplets.values.aminmax()).isfinite().all()):
        return triplets
    parts = []
    for band in slices(len(triplets.values), BAND):
        rows, cols, values = (array[band] for array in triplets[:3])
        if len(infinite := values.isinf().nonzero()[:, 0]):
            raise infinity_error(name, int(rows[infinite[0]]), int(cols[infinite[0]]))
        kept = (values == values).nonzero()[:, 0]
        parts.append((rows[kept], cols[kept], values[kept]))
    rows, cols, values = map(torch.cat, zip(*parts, strict=True))
    if not len(values):
        raise no_entries_error(name)
    return GpuTriplets(rows, cols, values, triplets.shape)
