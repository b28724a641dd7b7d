"""Squared distances between points, as measurements of their Gram matrix."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import coo_array
from scipy.sparse.linalg import LinearOperator

from rankfold.arrays import Array
from rankfold.errors import InputError, check_count
from rankfold.problems.implicit import implicit_matrix
from rankfold.problems.operators.base import Operator, as_positions, check_paired


class Distances(Operator):
    """y[i] = ‖X[first[i]] − X[second[i]]‖², for M = X Xᵀ. Costs O(m k).

    The fit's `left` holds the points, centred on the origin, up to a rotation or reflection.
    """

    psd = real_only = True

    def __init__(self, n_points: int, first: ArrayLike, second: ArrayLike) -> None:
        check_count("n_points", n_points, 2)
        ends = as_positions(first, "first", n_points), as_positions(second, "second", n_points)
        check_paired(*ends, "first and second")
        if (same := np.flatnonzero(ends[0] == ends[1])).size:
            raise InputError(f"Pair {same[0]} joins point {ends[0][same[0]]} to itself. Leave it out.")
        count = len(ends[0])
        where = np.tile(np.arange(count), 2), np.concatenate(ends)
        self.differences = coo_array((np.repeat([1.0, -1.0], count), where), shape=(count, n_points)).tocsr()
        self.sums = self.differences.T.tocsr()
        super().__init__((n_points, n_points), count)

    def measure(self, left: Array, right: Array) -> Array:
        return np.einsum("ik,ik->i", self.differences @ left, self.differences @ right.conj())

    def back_project(self, values: Array) -> LinearOperator:
        return implicit_matrix(
            self.matrix_shape,
            np.result_type(values, float),
            lambda block: self.sums @ (values[:, None] * (self.differences @ block)),
            lambda block: self.sums @ (values.conj()[:, None] * (self.differences @ block)),
        )

    def degrees_of_freedom(self, rank: int, *, psd: bool = True) -> int:
        return super().degrees_of_freedom(rank, psd=True) - rank

    def canonical(self, factor: Array) -> Array:
        return factor - factor.mean(0)
