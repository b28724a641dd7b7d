"""Squared distances between points, as measurements of their Gram matrix."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import coo_array
from scipy.sparse.csgraph import dijkstra
from scipy.sparse.linalg import LinearOperator

from rankfold.arrays import Array
from rankfold.errors import InputError, check_count
from rankfold.problems.implicit import implicit_matrix
from rankfold.problems.operators.base import Operator, as_positions, check_paired

_LANDMARKS = 100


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
        self._ends = np.sort(ends, 0)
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

    def first_guess(self, values: Array) -> tuple[Array, Array] | None:
        """Classical scaling of the shortest paths to some landmarks. Without it, local distances give a folded map."""
        n_points = self.matrix_shape[0]
        once = np.unique(self._ends[0] * n_points + self._ends[1], return_index=True)[1]
        graph = coo_array((np.sqrt(np.abs(values[once])), tuple(self._ends[:, once])), shape=self.matrix_shape)
        landmarks = np.random.default_rng(0).permutation(n_points)[:_LANDMARKS]
        products = dijkstra(graph.tocsr(), directed=False, indices=landmarks) ** 2 / -2
        if not np.isfinite(products).all():
            return None
        products -= products.mean(0)
        products -= products[:, landmarks].mean(1, keepdims=True)
        spreads, axes = np.linalg.eigh(products[:, landmarks])
        # Paths are not straight. The negative eigenvalues show how much of a dimension that alone can make.
        kept = spreads > max(-2 * spreads[0], 1e-10 * spreads[-1])
        if not kept.any():
            return None
        points = self.canonical(products.T @ axes[:, kept] / np.sqrt(spreads[kept]))
        points *= np.sqrt(np.abs(values).sum() / self.measure(points, points).sum())
        return points, points
