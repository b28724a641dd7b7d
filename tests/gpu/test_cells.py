"""Robust PCA's passes on a GPU against those on the CPU."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import rankfold as rf
from rankfold.kernels.gpu.runtime import upload
from rankfold.problems.cells import DenseCells, SparseCells, as_cells
from rankfold.problems.gpu import cells as gpu_cells
from rankfold.problems.passes import Regression

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(gpu_cells, "_BLOCK_CELLS", 200)


def planted(shape, rank):
    rng = np.random.default_rng(0)
    left, right = rng.uniform(1, 3, (shape[0], rank)), rng.uniform(5, 15, (shape[1], rank))
    matrix = left @ right.T + 2 * rng.standard_normal(shape) + 70 * (rng.random(shape) < 0.1) + 10
    return matrix, left, right


def with_gaps(matrix):
    matrix = np.where(np.random.default_rng(1).random(matrix.shape) < 0.2, np.nan, matrix)
    matrix[1], matrix[:, -1] = np.nan, np.nan
    return matrix


def as_sparse(matrix):
    matrix = with_gaps(matrix)
    return scipy.sparse.coo_array((matrix[matrix == matrix], np.nonzero(matrix == matrix)), shape=matrix.shape)


FORMS = {
    "gaps": with_gaps,
    "uint8": lambda matrix: matrix.astype(np.uint8),
    "float32 by columns": lambda matrix: np.asfortranarray(with_gaps(matrix), np.float32),
    "int16": lambda matrix: matrix.astype(np.int16),
    "sparse": as_sparse,
    "sparse float32": lambda matrix: as_sparse(matrix).astype(np.float32),
}


def both(given):
    return as_cells(given), (SparseCells if scipy.sparse.issparse(given) else DenseCells)(given)


@pytest.mark.parametrize("form", FORMS)
def test_counts_samples_parts_and_outliers(form):
    matrix, left, right = planted((90, 7), 2)
    found, expected = both(FORMS[form](matrix))
    assert isinstance(found, gpu_cells.GpuCells)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    for axis in (0, 1):
        assert_array_equal(found.counts[axis], expected.counts[axis])
        assert_allclose(*(cells.take(axis, np.array([1, 2, 5])).columns() for cells in (found, expected)))
    assert_allclose(found.columns(), expected.columns())
    limits = np.linspace(1, 2, 90), np.linspace(15, 25, 7)
    errors, reference = (cells.outliers((left, right), limits) for cells in (found, expected))
    assert 0 < errors.nnz == reference.nnz
    assert_allclose(errors.toarray(), reference.toarray())


def assert_same_refit(form, shape, axis, rank, probes, dtype):
    rng, (matrix, *factors) = np.random.default_rng(2), planted(shape, rank)
    n_lines, n_places = shape[axis], shape[1 - axis]
    line_gain, place_gain = rng.uniform(0.99, 1.01, n_lines), rng.uniform(0.99, 1.01, n_places)
    basis = np.hstack([factors[1 - axis], rng.standard_normal((n_places, probes))])
    start, prior = factors[axis] * rng.uniform(0.8, 1.2, (n_lines, rank)), (np.ones(rank), np.full(rank, 0.1))
    regression = Regression(line_gain, place_gain, basis, *prior, rng.uniform(25, 40, n_lines), dtype)
    found, expected = (cells.refit(axis, start, regression) for cells in both(FORMS[form](matrix)))
    tolerance = 1e-3 if dtype == np.float32 else 1e-8
    for name, values in expected._asdict().items():
        assert_allclose(getattr(found, name), values, atol=tolerance * np.abs(values).max(initial=0), err_msg=name)


@pytest.mark.parametrize(
    ("form", "axis", "rank", "probes", "dtype"),
    [
        ("gaps", 0, 3, 2, np.float64),
        ("gaps", 1, 0, 3, np.float32),
        ("uint8", 1, 2, 0, np.float32),
        ("float32 by columns", 0, 1, 9, np.float32),
        ("sparse", 1, 2, 3, np.float64),
        ("sparse float32", 0, 2, 3, np.float32),
    ],
)
def test_a_refit(form, axis, rank, probes, dtype):
    assert_same_refit(form, (30, 20), axis, rank, probes, dtype)


@pytest.mark.parametrize(("form", "shape"), [("gaps", (3, 600)), ("sparse", (3, 20))])
@pytest.mark.usefixtures("small_pieces")
def test_a_refit_of_lines_cut_into_pieces(form, shape):
    assert_same_refit(form, shape, 0, 1, 1, np.float64)


def test_a_tensor_is_read_in_place_and_infinity_is_refused():
    matrix = upload(np.ones((60, 12), np.float32))[:, ::2]
    assert as_cells(matrix)._matrix.data_ptr() == matrix.data_ptr()
    matrix[55, 4] = np.inf
    with pytest.raises(rf.InputError, match=r"Y\[55, 4\] is infinite"):
        rf.robust_pca(matrix)
