"""ScaledGD (Tong, Ma and Chi 2021) and ScaledGD(λ) (Xu, Shen, Chi and Ma 2023).

    L ← L − η Z R (RᴴR + λI)⁻¹,   R ← R − η Zᴴ L (LᴴL + λI)⁻¹.

A step costs one gradient and O((n1 + n2) k²). With λ = 0 it needs the true rank and a spectral start, and its rate is
free of κ. With λ near the smallest singular value and a tiny random start, the rank may be overstated.
"""

import numpy as np
from scipy.linalg import get_lapack_funcs

from rankfold.base.arrays import Array, on_host
from rankfold.core.starts import Factors
from rankfold.data.problem import Problem
from rankfold.methods.descent import Descent


class ScaledGD(Descent):
    """`damping` is λ, in the units of the matrix."""

    def __init__(
        self, problem: Problem, start: Factors, step_size: float, damping: float = 0.0, *, psd: bool = False
    ) -> None:
        super().__init__(problem, start, step_size, psd=psd)
        self.damping = damping

    def direction(self, gradient: Array, own: Array, other: Array) -> Array:
        return precondition(gradient, other, self.damping)


def precondition(gradient: Array, other: Array, damping: float = 0.0) -> Array:
    """`gradient` (FᴴF + damping I)⁻¹ for the other factor F. Directions that F lacks altogether are left at zero."""
    identity = np.eye(other.shape[1])
    gram = on_host(other.conj().T @ other) + damping * identity
    # Columns of very different sizes cost Cholesky's method no accuracy. The pseudo-inverse needs them made alike.
    _, inverse, is_singular = get_lapack_funcs("posv", (gram,))(gram, identity)
    if is_singular:
        sizes = np.sqrt(gram.diagonal().real)
        sizes[sizes == 0] = 1
        scales = sizes[:, None] * sizes
        inverse = np.linalg.pinv(np.nan_to_num(gram / scales), hermitian=True) / scales
    return gradient @ inverse  # far quicker than a solve with thousands of right-hand sides
