"""Gradient descent on the factors, with the balancing term of Tu et al. (2016): the baseline.

    L ← L − (η/σ₁) (Z R + ½ L (LᴴL − RᴴR)),   and likewise for R.

It takes O(κ log 1/ε) steps where ScaledGD takes O(log 1/ε) at the same cost each, so choose it only to compare.
"""

from rankfold.base.arrays import Array
from rankfold.methods.descent import Descent


class GD(Descent):
    """`step_size` is η/σ₁, in the inverse units of the matrix."""

    def direction(self, gradient: Array, own: Array, other: Array) -> Array:
        if self.psd:
            return gradient
        return gradient + own @ (own.conj().T @ own - other.conj().T @ other) / 2
