"""Each operator against its definition on the whole matrix, and the stack's kernels against NumPy."""

import numpy as np
import pytest
import scipy.linalg

import rankfold as rf
from rankfold.data.linear_operator import densified
from rankfold.data.operators.base import random_array
from rankfold.kernels.cpu.stack import stack_adjoint, stack_forward, stack_residual
from rankfold.kernels.cpu.thin_products import thin_products

ops = rf.operators


def definitions(dtype, rng):
    A, a, b = (random_array(shape, dtype, rng) for shape in [(20, 7, 5), (20, 7), (20, 5)])
    i, j = rng.integers(0, 7, 20), rng.integers(0, 5, 20)
    k = (i + 1 + j) % 7
    return {
        "stack": (ops.Stack(A), lambda M: np.tensordot(A, M, 2)),
        "bilinear": (ops.Bilinear(a, b), lambda M: np.einsum("mi,ij,mj->m", a.conj(), M, b)),
        "quadratic": (ops.Quadratic(a), lambda M: np.einsum("mi,ij,mj->m", a.conj(), M, a)),
        "fourier": (ops.Fourier((7, 5), i, j), lambda M: np.fft.fft2(M, norm="ortho")[i, j]),
        "hankel": (ops.Hankel(11, i + j, n_rows=7), lambda M: [M[::-1].diagonal(t - 6).mean() for t in i + j]),
        "distances": (ops.Distances(7, i, k), lambda M: M[i, i] + M[k, k] - M[i, k] - M[k, i]),
    }


@pytest.mark.parametrize("dtype", [np.dtype(float), np.dtype(complex)])
@pytest.mark.parametrize("name", ["stack", "bilinear", "quadratic", "fourier", "hankel", "distances"])
def test_operator_matches_its_definition_and_its_adjoint(name, dtype):
    rng = np.random.default_rng(0)
    operator, definition = definitions(dtype, rng)[name]
    left, right = (random_array((length, 2), dtype, rng) for length in operator.matrix_shape)
    M = left @ right.conj().T
    np.testing.assert_allclose(operator.measure(left, right), definition(M), atol=1e-12)
    np.testing.assert_allclose(operator(M), definition(M), atol=1e-12)

    values = random_array((20,), np.result_type(dtype, operator.dtype), rng)
    explicit = np.transpose([definition(unit.reshape(M.shape)) for unit in np.eye(M.size)])
    expected = (explicit.conj().T @ values).reshape(M.shape)
    back = operator.back_project(values)
    np.testing.assert_allclose(densified(back), expected, atol=1e-12)
    np.testing.assert_allclose(back.T @ left, expected.T @ left, atol=1e-11)


def test_hankel_matrix_is_scipys():
    x = np.random.default_rng(0).standard_normal(12)
    matrix = ops.Hankel(12, [0], n_rows=4).matrix(x)
    np.testing.assert_allclose(densified(matrix), scipy.linalg.hankel(x[:4], x[3:]), atol=1e-14)


@pytest.mark.parametrize("symmetric", [False, True])
def test_gaussian_measurements_keep_the_norm_on_average(symmetric):
    M = np.outer(*[np.arange(6.0)] * 2)
    ratio = np.linalg.norm(ops.Gaussian(M.shape, 20_000, symmetric=symmetric)(M)) / np.linalg.norm(M)
    assert ratio == pytest.approx(1, abs=0.02)  # four standard errors


def test_the_guess_from_all_distances_is_exact():
    points = np.random.default_rng(0).standard_normal((150, 3))
    points -= points.mean(0)
    operator = ops.Distances(150, *np.triu_indices(150, 1))
    guess, _ = operator.guess(operator.measure(points, points), 5, np.random.default_rng(0))
    np.testing.assert_allclose(guess @ guess.T, points @ points.T, atol=1e-9)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ops.Stack(np.ones((3, 4))), "stack of matrices"),
        (lambda: ops.Stack([np.ones((2, 2)), np.ones((2, 3))]), "differ in shape"),
        (lambda: ops.Bilinear(np.ones((3, 2)), np.ones((4, 2))), "3 and 4"),
        (lambda: ops.Quadratic([[1, np.nan]]), r"a\[0, 1\] is nan"),
        (lambda: ops.Fourier((4, 4), [0, 4], [0, 0]), "between 0 and 3; got 4"),
        (lambda: ops.Hankel(9, [0.5]), "integer positions"),
        (lambda: ops.Hankel(9, [0], n_rows=10), "at most"),
        (lambda: ops.Distances(4, [0, 2], [1, 2]), "point 2 to itself"),
        (lambda: ops.Gaussian((3, 4), 5, symmetric=True), "square"),
        (lambda: ops.Gaussian((10**5, 10**5), 10**5), "GB"),
    ],
)
def test_bad_operators_are_refused(build, message):
    with pytest.raises(rf.InputError, match=message):
        build()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("shape", "width"), [((1, 1, 1), 1), ((9, 2, 3), 2), ((7, 17, 33), 5), ((6, 16, 8), 4), ((2501, 31, 29), 3)]
)
def test_stack_kernels_match_numpy(shape, width, dtype):
    rng = np.random.default_rng(0)
    A = rng.standard_normal(shape).astype(dtype)
    rows, y = A.reshape(len(A), -1), rng.standard_normal(len(A))
    u, v, flat = (rng.standard_normal(size) for size in [(shape[1], width), (shape[2], width), rows.shape[1]])
    expected = np.concatenate([A @ v, A.mT @ u], 1).mT.reshape(len(A), -1) / 4
    np.testing.assert_allclose(thin_products(A, u, v, 0.25), expected, atol=1e-5)
    np.testing.assert_allclose(stack_forward(rows, flat), rows @ flat, atol=1e-10)
    np.testing.assert_allclose(stack_adjoint(rows, y), y @ rows, atol=1e-10)
    residual, projected = stack_residual(rows, flat, y)
    np.testing.assert_allclose(residual, rows @ flat - y, atol=1e-10)
    np.testing.assert_allclose(projected, (rows @ flat - y) @ rows, atol=1e-9)
