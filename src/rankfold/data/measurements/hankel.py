"""Hankel completion, with the loss of Tong, Ma and Chi (2021). For x̂ the anti-diagonal means of X = L Rᴴ:

    ½ ‖H(P(x̂ − y))‖² / p + ½ ‖X − H(x̂)‖²,    so    Z = H(P(x̂ − y) / p − x̂) + X,

where P keeps the sampled positions and p is their share. No matrix is formed.
"""

import numpy as np

from rankfold.base.arrays import Array
from rankfold.data.linear_operator import Matrix, implicit_matrix
from rankfold.data.measurements.least_squares import MeasuredProblem, Setting
from rankfold.data.operators.hankel import Hankel

_CANCELS_BELOW = 1e-7  # of ‖X‖²
_SKETCH_COLUMNS = 8


class HankelProblem(MeasuredProblem):
    operator: Hankel

    def __init__(self, setting: Setting, y: Array) -> None:
        super().__init__(setting, y)
        self.share = len(y) / self.operator.length
        self.sample_weights = self.operator.weights[self.operator.positions] / self.share
        self.norm = float(np.sqrt(self.sample_weights @ np.abs(y) ** 2))
        self.chance_gain = 2 + np.log(self.operator.length)  # noise has its pick of this many frequencies
        self.sketch = np.random.default_rng(0).standard_normal((self.shape[1], _SKETCH_COLUMNS))

    def evaluate(self, left: Array, right: Array) -> tuple[float, Matrix]:
        signal = self.operator.signal(left, right)
        sampled = self.sample_weights @ np.abs(signal[self.operator.positions] - self.y) ** 2
        return float(np.sqrt(sampled + self._off_form(left, right, signal))), self._z(left, right, signal, self.y)

    def round_trip(self, left: Array, right: Array, weights: Array | None) -> Matrix:
        return self._z(left, right, self.operator.signal(left, right), 0.0)

    def _z(self, left: Array, right: Array, signal: Array, y: Array | float) -> Matrix:
        operator = self.operator
        hankel = operator.matrix(operator.scatter(signal[operator.positions] - y) / self.share - signal)
        return implicit_matrix(
            self.shape,
            self.dtype,
            lambda block: hankel.matmat(block) + left @ (right.conj().T @ block),
            lambda block: hankel.rmatmat(block) + right @ (left.conj().T @ block),
        )

    def _off_form(self, left: Array, right: Array, signal: Array) -> float:
        """‖X − H(x̂)‖². As a difference of squares it loses its digits when small; a sketch of it then serves."""
        whole = np.vdot(left.conj().T @ left, right.conj().T @ right).real
        difference = whole - self.operator.weights @ np.abs(signal) ** 2
        if not difference < _CANCELS_BELOW * whole:
            return float(difference)
        sketched = left @ (right.conj().T @ self.sketch) - self.operator.matrix(signal) @ self.sketch
        return float(np.linalg.norm(sketched) ** 2 / _SKETCH_COLUMNS)
