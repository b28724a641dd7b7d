"""From a user's operator and measurements to the problem that suits them."""

import numpy as np

from rankfold.base.arrays import Array
from rankfold.data.devices import on_gpu
from rankfold.data.measurements.hankel import HankelProblem
from rankfold.data.measurements.least_squares import MeasuredProblem, Setting
from rankfold.data.measurements.stack import StackProblem
from rankfold.data.operators import Gaussian, Hankel, Operator, Stack
from rankfold.data.operators.base import check_finite, random_array
from rankfold.data.operators.foreign import check_adjoint
from rankfold.errors import InputError

_PROBED_VALUES = 100_000  # these many measurements of random matrices fix the gain to about half a percent
_MOST_PROBES = 64
_GAINS = 1e-200, 1e200


def pose(
    operator: Operator,
    y: Array,
    rng: np.random.Generator,
    *,
    psd: bool = False,
    real: bool = False,
    gain: float | None = None,
    exact_gain: bool = False,
) -> MeasuredProblem:
    """Check the operator and find its scale: roughly, unless fixed steps will rely on it (`exact_gain`)."""
    psd, (n1, n2) = psd or operator.psd, operator.matrix_shape
    if len(y) != operator.n_measurements:
        raise InputError(f"A makes {operator.n_measurements:,} measurements, but y has {len(y):,}. Give one for each.")
    if psd and n1 != n2:
        raise InputError(f"A positive semidefinite matrix is square, but the shape is {n1, n2}. Leave psd out.")
    is_complex = operator.dtype.kind == "c" or y.dtype.kind == "c"
    dtype = np.dtype(complex if is_complex and not (real or operator.real_only) else float)
    if type(operator) not in (Stack, Gaussian):  # their adjoint is a transpose, and passes are dear
        check_adjoint(operator, dtype, rng)

    count = min(-(-_PROBED_VALUES // len(y)), _MOST_PROBES) if exact_gain and gain is None else 1
    # Some operators magnify the trace. Fixed steps must allow for that; an error, mostly traceless, must not be hidden.
    signs = np.array([1, 1, 1, 1] if exact_gain else [1, -1, 1, -1]) if psd else None
    with np.errstate(all="ignore"):
        probes = np.array([_probe(operator, dtype, rng, signs) for _ in range(count)])
        probed_gain = float(np.sum(np.abs(probes) ** 2)) / count
    if not _GAINS[0] < probed_gain < _GAINS[1]:
        if isinstance(operator, Stack):
            check_finite(operator.matrices, "A")
        size = np.abs(probes).max()
        raise InputError(f"A measures a matrix of norm 1 as values up to {size:.3g}. Check it, or rescale it and y.")
    # Some measurements of a Hermitian matrix are real, and then say half as much.
    two_each = np.abs(probes.imag).max() > 1e-6 * np.abs(probes).max()
    n_observed = max(len(y) * (1 + two_each) // (1 + (dtype.kind == "c")), 1)

    setting = Setting(operator, dtype, psd, gain or probed_gain, int(n_observed))
    if isinstance(operator, Hankel):
        return HankelProblem(setting, y)
    if on_gpu() and not is_complex:
        from rankfold.data.measurements.gpu import GpuStack, GpuStackProblem

        if isinstance(operator, GpuStack):
            return GpuStackProblem(setting, y)
    return (StackProblem if isinstance(operator, Stack) and not is_complex else MeasuredProblem)(setting, y)


def _probe(operator: Operator, dtype: np.dtype, rng: np.random.Generator, signs: Array | None) -> Array:
    """The measurements of a random matrix of norm 1; Hermitian if its four terms are given `signs`."""
    left, right = (random_array((length, 4), dtype, rng) for length in operator.matrix_shape)
    right = right if signs is None else left * signs
    return operator.measure(left, right) / np.sqrt(np.vdot(left.conj().T @ left, right.conj().T @ right).real)
