"""Scaled conjugate gradients: ScaledGD's preconditioner, Polak–Ribière directions and an exact line search.

With g = (Z R, Zᴴ L) and h = (Z R (RᴴR)⁻¹, Zᴴ L (LᴴL)⁻¹), each row of h divided by its share of the data,

    d ← −h + β d,    β = max(0, ⟨g, h − h_old⟩/⟨g_old, h_old⟩).

The squared residual along d is a quartic, so the step is the best root of a cubic. A step costs a gradient and a
line search. There is nothing to set, and it takes far fewer steps than ScaledGD when samples are scarce. When they
are ample the best length soon settles, and is then kept without a search for as long as it does about as well.
"""

import numpy as np

from rankfold.base.arrays import Array
from rankfold.core.loop import Step
from rankfold.core.starts import Factors
from rankfold.data.problem import LeastSquares
from rankfold.methods.scaled_gd import ScaledGD

_BRISK = 0.75  # the most of the residual that a step may leave, for its length to be kept
_STEADY = 0.1  # the most that the length may have changed
_AS_WELL = 0.8  # of the searched step's gain, in logarithms


class ScaledCG(ScaledGD):
    problem: LeastSquares

    def __init__(self, problem: LeastSquares, start: Factors, *, psd: bool = False) -> None:
        super().__init__(problem, start, step_size=1.0, psd=psd)
        rows, cols = problem.shares()
        shares = [(rows + cols) / 2] if psd else [rows, cols]
        self._row_weights = [1 / np.where(share > 0, share, np.inf)[:, None] for share in shares]
        self._previous: tuple[list[Array], list[Array], float] | None = None
        self._length, self._kept_while = 0.0, 0.0
        """The last searched length is used again while steps leave less than this share of the residual."""

    def step(self) -> Step:
        factors = self.left, self.right
        gradients = [self.gradient.left, self.gradient.right][: len(self._row_weights)]
        scaled = [self.direction(g, factors[side], factors[1 - side]) for side, g in enumerate(gradients)]
        for h, weights in zip(scaled, self._row_weights, strict=True):
            h *= weights
        size = _inner(gradients, scaled)
        uphill = scaled
        if self._previous:
            old_scaled, old_uphill, old_size = self._previous
            beta = max(0.0, (size - _inner(gradients, old_scaled)) / old_size)
            if size + beta * _inner(gradients, old_uphill) > 0:
                uphill = [h + beta * d for h, d in zip(scaled, old_uphill, strict=True)]
        if size > 0:
            self._previous = scaled, uphill, size
            self._descend(uphill[0], uphill[-1])
        return Step(self.gradient.residual / (self.problem.norm or 1), self.left.shape[1])

    def _descend(self, up_left: Array, up_right: Array) -> None:
        left, right, before = self.left, self.right, self.gradient.residual

        def left_over(length: float) -> float:
            moved = left + length * up_left
            self._move_to(moved, moved if self.psd else right + length * up_right)
            return self.gradient.residual / before

        if self._kept_while and (share := left_over(self._length)) < 1:
            self._kept_while *= share < self._kept_while
            return
        length = _lowest_point(self.problem.along(left, right, up_left, up_right))
        steady, self._length = abs(length - self._length) < _STEADY * abs(length), length
        share = left_over(length)
        self._kept_while = share**_AS_WELL if steady and share < _BRISK else 0.0


def _inner(first: list[Array], second: list[Array]) -> float:
    return float(sum(np.vdot(x, y).real for x, y in zip(first, second, strict=True)))


def _lowest_point(quartic: Array) -> float:
    """Where a quartic, t⁰ first, is least."""
    _, c1, c2, c3, c4 = quartic.tolist()
    if c1 == 0:
        return 0.0
    # Near a solution c4 and c3 vanish. In 1/t the cubic's leading coefficient is c1, and the wanted root its largest.
    companion = [-2 * c2 / c1, -3 * c3 / c1, -4 * c4 / c1], [1, 0, 0], [0, 1, 0]
    inverses = np.linalg.eigvals(companion).real.tolist()
    candidates = [0.0, *(1 / inverse for inverse in inverses if abs(inverse) > 1e-30)]
    return min(candidates, key=lambda t: t * (c1 + t * (c2 + t * (c3 + t * c4))))
