"""Stand-ins for CuPy's arrays, and for the kernels of robust regression."""

import numpy as np

from rankfold.kernels.gpu.runtime import download, upload
from rankfold.kernels.gpu.tukey import Sums

EDGES = 2.0 ** np.arange(-26, 5)


class Foreign:
    """As much of a CuPy array as is used. It cannot be read from the host."""

    __cuda_array_interface__ = None

    def __init__(self, tensor):
        self.tensor, self.strides = tensor, tensor.stride()
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    def __len__(self):
        return len(self.tensor)

    def __getitem__(self, part):
        return Foreign(self.tensor[part])


class ForeignCsr:
    __module__ = "cupyx.scipy.sparse"
    format, tocoo = "csr", None

    def __init__(self, matrix):
        self.shape, self.nnz = matrix.shape, matrix.nnz
        self.indptr, self.indices, self.data = (
            Foreign(upload(x)) for x in (matrix.indptr, matrix.indices, matrix.data)
        )


def plain_sums(matrix, task, factor, direction=None):
    """The specification of those kernels."""
    dtype = f"f{task.dtype.itemsize}"
    line_gain, place_gain = map(download, task[:2])
    basis, factor = (download(part).astype(dtype) for part in (task.basis, factor))
    with np.errstate(over="ignore"):
        cells = matrix.astype(line_gain.dtype) * line_gain[:, None] * place_gain
    present, own = np.abs(cells) < 1e18, basis[: len(factor)]
    r = np.where(present, cells, 1e18).astype(dtype) - factor.T @ own
    w = np.maximum(1 - r**2, 0) ** 2
    scores = w * (r if direction is None else download(direction).T @ own)
    bins = np.searchsorted(EDGES, r**2, "right") * len(r) + np.arange(len(r))[:, None]
    below = np.bincount(bins[present], minlength=32 * len(r)).reshape(32, -1).cumsum(0)
    totals = [w.sum(1), (w * r * r).sum(1), np.square(w * r).sum(1)]
    gram = (own[:, None] * own) @ w.T
    return Sums(upload(totals, float), upload(basis @ scores.T, float), upload(below, np.int32), upload(gram, float))


def as_matrix(entries, n_places):
    index, values, chunks, slots = map(download, entries[:4])
    matrix = np.full((len(slots) - 1, n_places), np.nan)
    _, lengths, rows, _ = chunks[np.argsort(chunks[:, 0])].T
    matrix[rows.repeat(lengths), index] = values
    return matrix


STAND_INS = {
    "narrow_sums": lambda matrix, task, factor, _: plain_sums(download(matrix), task, factor),
    "dense_sums": lambda matrix, *rest: plain_sums(download(matrix), *rest)._replace(gram=None),
    "sparse_sums": lambda entries, task, *rest: plain_sums(
        as_matrix(entries, len(task.place_gain)), task, *rest
    )._replace(gram=None),
}
