"""PrecGD (Zhang, Fattahi and Zhang 2021): ScaledGD damped by the norm of the current residual.

    X ← X − η Z X (XᴴX + ‖𝒜(XXᴴ) − y‖ I)⁻¹,   and in both factors for a rectangular matrix.

It stays linear with a modestly overstated rank and needs no singular value. With noise it goes on to fit every
column that it has, so ScaledGD(λ) is then the more accurate.
"""

from rankfold.base.arrays import Array
from rankfold.methods.descent import Descent
from rankfold.methods.scaled_gd import precondition


class PrecGD(Descent):
    def direction(self, gradient: Array, own: Array, other: Array) -> Array:
        return precondition(gradient, other, self.gradient.residual)
