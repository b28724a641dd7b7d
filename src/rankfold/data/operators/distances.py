"""Squared distances between points, as measurements of their Gram matrix."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import coo_array
from scipy.sparse.linalg import LinearOperator

from rankfold.base.arrays import Array
from rankfold.data.linear_operator import implicit_matrix
from rankfold.data.operators.base import Operator, as_positions, check_paired
from rankfold.data.operators.rough_maps import landmark_map, stitched_map
from rankfold.errors import InputError, check_count

_LOCAL = 3  # long distances across the map, beyond which its paths may bend
_MOST_STITCHED = 3  # dimensions
_LEAST_GAIN = 0.75  # a third dimension must leave less than this share of the misfit


class Distances(Operator):
    """y[i] = ‖X[first[i]] − X[second[i]]‖², for M = X Xᵀ. Costs O(m k).

    The fit's `left` holds the points, centred on the origin, up to a rotation or reflection.
    """

    psd = real_only = True
    damped = False  # a thin shape would curl up, since bending hardly changes its distances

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

    def guess(self, values: Array, max_rank: int, rng: np.random.Generator) -> tuple[Array, Array] | None:
        """The best of a few rough maps. Without one, local distances give a folded map."""
        n_points = self.matrix_shape[0]
        once = np.unique(self._ends[0] * n_points + self._ends[1], return_index=True)[1]
        ends, lengths = self._ends[:, once], np.sqrt(np.abs(values[once]))
        graph = coo_array((np.tile(lengths, 2), tuple(np.hstack([ends, ends[::-1]]))), shape=self.matrix_shape).tocsr()
        if (points := landmark_map(graph, rng)) is None:
            return None
        points, misfit = self._rescaled(points[:, :max_rank], values)
        is_local = np.ptp(points[:, 0]) > _LOCAL * np.quantile(lengths, 0.9)
        for dimension in range(2, min(max_rank, _MOST_STITCHED) + 1) if is_local else ():
            if (stitched := stitched_map(graph, dimension, rng)) is not None:
                stitched, its_misfit = self._rescaled(stitched, values)
                if its_misfit < misfit * (_LEAST_GAIN if dimension > 2 else 1):
                    points, misfit = stitched, its_misfit
        return points, points

    def _rescaled(self, points: Array, values: Array) -> tuple[Array, float]:
        """The points, centred and at the scale of the values, and how far they are from giving them."""
        squares = self.measure(points, points)
        ratio = np.abs(values).sum() / (squares.sum() or 1)
        return self.canonical(points) * np.sqrt(ratio), float(np.linalg.norm(ratio * squares - values))
