"""Least squares on a real stack of matrices, where a pass over the stack is the whole cost.

A gradient takes one pass, not two. The tangent space of a rank-k matrix needs only Aᵢ V and Aᵢᵀ U, which are smaller
than the stack by about n / k, so those are formed once and a Gauss–Newton step is solved on them. They are single
precision, which can only slow convergence: residuals and gradients always come from the stack itself.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from rankfold.base.arrays import Array
from rankfold.data.measurements.least_squares import Curvature, MeasuredProblem
from rankfold.data.operators.stack import Stack
from rankfold.kernels.cpu.stack import row_blocks, stack_residual
from rankfold.kernels.cpu.thin_products import thin_products
from rankfold.kernels.threads import map_blocks

_SAME_SPACE = 1e-3  # bases this close can share their products


class StackProblem(MeasuredProblem):
    operator: Stack
    _products: tuple[Array, Array, Array] | None = None

    def evaluate(self, left: Array, right: Array) -> tuple[float, Array]:
        residual, projected = stack_residual(self.operator.rows, (left @ right.T).ravel(), self.y)
        return float(np.linalg.norm(residual) / np.sqrt(self.gain)), projected.reshape(self.shape) / self.gain

    def curvature(self, u: Array, v: Array, weights: Array | None = None) -> Curvature:
        if not (self._products and _same_space(self._products[0], u) and _same_space(self._products[1], v)):
            self._products = None  # freed before its successor is made
            self._products = u, v, thin_products(self.operator.matrices, u, v, self.gain**-0.5)
        old_u, old_v, products = self._products
        to_old_v, to_old_u, n1 = v.T @ old_v, u.T @ old_u, len(u)
        normal = _normal_product(products, weights if weights is None else weights.astype(np.float32))

        def times(tangent: Array) -> Array:
            turned = np.concatenate([tangent[:n1].dot(to_old_v), tangent[n1:].dot(to_old_u)], dtype=np.float32).T
            result = normal(turned.ravel()).reshape(turned.shape).T
            return np.concatenate([result[:n1].dot(to_old_v.T), result[n1:].dot(to_old_u.T)])

        return Curvature(times, reads_data=False, resolution=1e-6)


def _same_space(old: Array, new: Array) -> bool:
    return old.shape == new.shape and bool(np.linalg.norm(new - old @ (old.T @ new)) < _SAME_SPACE)


def _normal_product(products: Array, weights: Array | None) -> Callable[[Array], Array]:
    """x ↦ (weights · products @ x) @ products, on threads if it is large enough to gain by them."""

    def part(flat: Array, block: slice = slice(None)) -> Array:
        measured = products[block].dot(flat)
        return (measured if weights is None else measured * weights[block]).dot(products[block])

    if len(blocks := row_blocks(products)) <= 2:
        return part
    return lambda flat: np.sum(map_blocks(partial(part, flat), blocks), axis=0)
