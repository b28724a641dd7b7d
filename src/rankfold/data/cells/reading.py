"""From a user's matrix to `Cells` on the device in use."""

from typing import Any

import numpy as np
import scipy.sparse

from rankfold.data.cells.host import DenseCells, SparseCells
from rankfold.data.cells.protocol import Cells
from rankfold.data.devices import on_gpu
from rankfold.data.entries.triplets import as_dense


def as_cells(Y: Any, name: str = "Y") -> Cells:
    """The cells of an array with NaN, a masked array or a sparse matrix, whose stored zeros count."""
    if on_gpu():
        from rankfold.data.cells.gpu import as_gpu_cells

        return as_gpu_cells(Y, name)
    if scipy.sparse.issparse(Y):
        return SparseCells(Y, name)
    if isinstance(Y, np.ndarray) and Y.dtype.kind in "fiub" and Y.ndim == 2 and Y.size and not np.ma.isMaskedArray(Y):
        return DenseCells(np.asarray(Y), name)
    return DenseCells(as_dense(Y, name), name)
