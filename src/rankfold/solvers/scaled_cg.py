"""Scaled conjugate gradients: ScaledGD's preconditioner, Polak–Ribière directions and an exact line search.

With g = (Z R, Zᴴ L) and h = (Z R (RᴴR)⁻¹, Zᴴ L (LᴴL)⁻¹), each row of h divided by its share of the data,

    d ← −h + β d,    β = max(0, ⟨g, h − h_old⟩/⟨g_old, h_old⟩).

The squared residual along d is a quartic, so the step is the best root of a cubic. A step costs a gradient and a
line search. There is nothing to set, and it takes far fewer steps than ScaledGD when samples are scarce.
"""

import numpy as np

from rankfold.arrays import Array
from rankfold.problems.protocol import LeastSquares
from rankfold.solvers.loop import Step
from rankfold.solvers.scaled_gd import ScaledGD
from rankfold.solvers.starts import Factors


class ScaledCG(ScaledGD):
    problem: LeastSquares

    def __init__(self, problem: LeastSquares, start: Factors, *, psd: bool = False) -> None:
        super().__init__(problem, start, step_size=1.0, psd=psd)
        shares = [np.mean(problem.shares(), 0)] if psd else problem.shares()
        self._row_weights = [
            np.divide(1, share, out=np.zeros(len(share)), where=share > 0)[:, None] for share in shares
        ]
        self._previous: tuple[list[Array], list[Array], float] | None = None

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
            length = _lowest_point(self.problem.along(*factors, uphill[0], uphill[-1]))
            left = self.left + length * uphill[0]
            self._move_to(left, left if self.psd else self.right + length * uphill[1])
        return Step(self.gradient.residual / (self.problem.norm or 1), self.left.shape[1])


def _inner(first: list[Array], second: list[Array]) -> float:
    return float(sum(np.vdot(x, y).real for x, y in zip(first, second, strict=True)))


def _lowest_point(quartic: Array) -> float:
    """Where a quartic, t⁰ first, is least."""
    _, c1, c2, c3, c4 = quartic.tolist()
    if c1 == 0:
        return 0.0
    # Near a solution c4 and c3 vanish. In 1/t the cubic's leading coefficient is c1, and the wanted root its largest.
    inverses = np.roots([c1, 2 * c2, 3 * c3, 4 * c4]).real.tolist()
    candidates = [0.0, *(1 / inverse for inverse in inverses if abs(inverse) > 1e-30)]
    return min(candidates, key=lambda t: t * (c1 + t * (c2 + t * (c3 + t * c4))))
