"""`GpuArray` against NumPy itself."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from rankfold.base.arrays import on_host
from rankfold.kernels.gpu.array import GpuArray
from rankfold.kernels.gpu.runtime import upload

pytestmark = pytest.mark.usefixtures("gpu")

FLOATS, COUNTS = np.random.default_rng(0).standard_normal((6, 3)), np.array([3, 0, 2**25 + 1, 7, 7, 1])


def assigned(x, n):
    x = x.copy()
    x[np.array([4, 1])], x[n == 0] = FLOATS[:2], np.inf
    return x


def updated(x, n):
    view = (x := x.copy())[:, 1]
    view /= 3
    return x


@pytest.mark.parametrize(
    "work",
    [
        lambda x, n: n / n.sum(),
        lambda x, n: 1 / np.sqrt(n.clip(1)),
        lambda x, n: np.float64(0.1) - n,
        lambda x, n: (n > 2) * 0.1,
        lambda x, n: np.where(n > 2, n, 0.1),
        lambda x, n: np.maximum(0.1, n) + np.minimum(x[:, 0], FLOATS[:, 1]),
        lambda x, n: (n - 4) % 5,
        lambda x, n: FLOATS.T @ x,
        lambda x, n: np.vdot(x.conj().T, x.T + 1),
        lambda x, n: x[:, :0] @ np.ones((0, 2)),
        lambda x, n: np.sort(x[n > 0]),
        lambda x, n: np.mean(x > 0),
        lambda x, n: x.max() + x.max(0),
        lambda x, n: np.vstack([x.T, np.ones(6)]).T,
        lambda x, n: np.tile(x[0], (4, 1)),
        lambda x, n: np.full(4, 0.1, like=x),
        lambda x, n: np.zeros((4, 0), like=n),
        lambda x, n: np.partition(x, 4, 0).take([4], 0),
        lambda x, n: np.abs(np.linalg.qr(x, mode="r")),
        lambda x, n: np.abs(np.linalg.svd(x, full_matrices=False)[0]),
        lambda x, n: x.T[np.array([True, False, True])],
        assigned,
        updated,
    ],
)
def test_the_values_dtypes_and_scalars_are_those_of_numpy(work):
    found, expected = work(GpuArray(upload(FLOATS)), GpuArray(upload(COUNTS))), work(FLOATS, COUNTS)
    assert type(found) is (GpuArray if expected.ndim else type(expected))
    assert_allclose(on_host(found), expected, rtol=1e-13, strict=True)


@pytest.mark.parametrize("work", [np.asarray, np.cumsum, np.tan, np.add.reduce, lambda x: np.ones(6).__iadd__(x)])
def test_nothing_falls_back_to_the_host(work):
    with pytest.raises(TypeError):
        work(GpuArray(upload(COUNTS)))
