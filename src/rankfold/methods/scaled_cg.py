"""Scaled conjugate gradients: ScaledGD's preconditioner, Polak–Ribière directions and an exact line search.

With g = (Z R, Zᴴ L) and h = (Z R (RᴴR)⁻¹, Zᴴ L (LᴴL)⁻¹), each row of h divided by its share of the data,

    d ← −h + β d,    β = max(0, ⟨g, h − h_old⟩/⟨g_old, h_old⟩).

The squared residual along d is a quartic, so the step is the best root of a cubic. There is nothing to set, and it
takes far fewer steps than ScaledGD when samples are scarce. Near a solution the quartic is a parabola, along which the
gradient is linear. One gradient, at the last step's length, then gives the best length and the gradient there.
"""

from collections.abc import Callable

import numpy as np

from rankfold.base.arrays import Array
from rankfold.core.loop import Step
from rankfold.core.starts import Factors
from rankfold.data.problem import Gradient, LeastSquares
from rankfold.methods.scaled_gd import ScaledGD

_PARABOLIC = 0.03  # the most that higher terms may be, of the quadratic one
_NEAR = 0.5  # of a step: an interpolated gradient inherits this share, at most, of the last one's error


class ScaledCG(ScaledGD):
    problem: LeastSquares

    def __init__(self, problem: LeastSquares, start: Factors, *, psd: bool = False) -> None:
        super().__init__(problem, start, step_size=1.0, psd=psd)
        rows, cols = problem.shares()
        shares = [(rows + cols) / 2] if psd else [rows, cols]
        self._row_weights = [1 / np.where(share > 0, share, np.inf)[:, None] for share in shares]
        self._previous: tuple[list[Array], list[Array], float] | None = None
        self._length, self._is_parabolic = 0.0, False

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
        left, right = self.left, self.right

        def point(length: float) -> Factors:
            moved = left + length * up_left
            return moved, moved if self.psd else right + length * up_right

        if self._is_parabolic and self._follow_secant(point, [up_left, up_right]):
            return
        quartic = self.problem.along(left, right, up_left, up_right)
        self._length = length = _lowest_point(quartic)
        self._is_parabolic = 0 < abs(length) * (abs(quartic[3]) + quartic[4] * abs(length)) < _PARABOLIC * quartic[2]
        self._move_to(*point(length))

    def _follow_secant(self, point: Callable[[float], Factors], uphill: list[Array]) -> bool:
        """Go to where the slope vanishes, if the loss proves to be a parabola. Returns whether it did."""
        old = self.gradient
        self._move_to(*point(self._length))
        new = self.gradient
        first, last = (self._length * _inner([end.left, end.right], uphill) for end in (old, new))  # half slopes
        trapezoid_error = abs(new.residual**2 - old.residual**2 - first - last)
        if not (first < 0 and trapezoid_error < _PARABOLIC * (last - first)):
            return False
        beyond = last / (first - last)
        self._length *= 1 + beyond
        if abs(beyond) < _NEAR and (squared := new.residual**2 + beyond * last) > _NEAR * new.residual**2:
            self.left, self.right = point(self._length)
            sides = (after + beyond * (after - before) for before, after in zip(old[1:], new[1:], strict=True))
            self.gradient = Gradient(squared**0.5, *sides)
        else:
            self._move_to(*point(self._length))
        return True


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
