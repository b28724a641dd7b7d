"""ScaledSM (Tong, Ma and Chi 2021): ScaledGD's preconditioner on a subgradient Z of the absolute loss f.

    D_L = Z R (RᴴR)⁻¹,   D_R = Zᴴ L (LᴴL)⁻¹,   N² = ⟨Z R, D_L⟩ + ⟨Zᴴ L, D_R⟩,   L ← L − η D_L,   R ← R − η D_R,

with the geometric step η = c qᵗ / N, or Polyak's η = (f − f*) / N² when the least loss f* is known.

One addition: geometric steps can die out far from the answer, where the published method would stand still. The
schedule then starts again at the size of the residual, and the run ends once that no longer helps.
"""

import numpy as np

from rankfold.base.arrays import Array
from rankfold.core.factors import thin_svd
from rankfold.core.loop import StopReason
from rankfold.core.starts import Factors
from rankfold.data.measurements.absolute import AbsoluteProblem
from rankfold.methods.descent import Descent
from rankfold.methods.scaled_gd import precondition

FIRST_STEP = 0.5  # c, over the start's largest singular value
DECAY = 0.92  # q
_DIED_OUT = 3e-3  # a step this small beside the residual
_RESTART_GAIN = 0.05


class ScaledSM(Descent):
    """With `scaled=False` it is the plain subgradient method, the baseline."""

    problem: AbsoluteProblem

    def __init__(
        self,
        problem: AbsoluteProblem,
        start: Factors,
        *,
        step: float = FIRST_STEP,
        decay: float = DECAY,
        optimal_loss: float | None = None,
        scaled: bool = True,
        psd: bool = False,
    ) -> None:
        super().__init__(problem, start, 0.0, psd=psd)
        self.decay, self.optimal_loss, self.scaled = decay, optimal_loss, scaled
        largest = thin_svd(*start)[1].max(initial=0)
        self.length = step * largest
        self._length_unit = 1.0 if scaled else np.sqrt(largest) or 1.0  # unscaled, N is measured among the factors
        self._at_restart = np.inf

    def direction(self, gradient: Array, own: Array, other: Array) -> Array:
        return precondition(gradient, other) if self.scaled else gradient

    def choose_step(self, directions: Factors) -> float:
        squared = sum(np.vdot(*pair).real for pair in zip(self.gradient[1:], directions, strict=True))
        if not squared > 0:
            return 0.0
        if self.optimal_loss is not None:
            return float((self.problem.loss - self.optimal_loss) / squared)
        length, self.length = self.length, self.length * self.decay
        return float(length / self._length_unit / np.sqrt(squared))

    def stop_reason(self) -> StopReason | None:
        residual = self.gradient.residual
        if self.optimal_loss is not None:
            return super().stop_reason()
        if self.length > _DIED_OUT * residual:
            return None
        if residual >= (1 - _RESTART_GAIN) * self._at_restart:
            return StopReason.NOISE_FLOOR
        self.length, self._at_restart = residual, residual
        return None
