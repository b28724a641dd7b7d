"""Robust PCA's passes on a GPU against those on the CPU."""

import itertools

import numpy as np
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_allclose, assert_array_equal
from support.gpu import plain_sums

import rankfold as rf
from rankfold.base.arrays import on_host
from rankfold.data.cells import gpu as gpu_cells
from rankfold.data.cells import gpu_refit
from rankfold.data.cells.host import DenseCells, SparseCells
from rankfold.data.cells.protocol import Regression
from rankfold.data.cells.reading import as_cells
from rankfold.data.entries.gpu import grouped
from rankfold.kernels.gpu.runtime import download, upload
from rankfold.kernels.gpu.tukey import MOST_MARKS, Task, cut_lines

pytestmark = pytest.mark.usefixtures("gpu", "all_large")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(gpu_cells, "_BLOCK_CELLS", 200)


def planted(shape, rank):
    rng = np.random.default_rng(0)
    left, right = rng.uniform(1, 3, (shape[0], rank)), rng.uniform(5, 15, (shape[1], rank))
    right -= 10 * (np.arange(rank) > 2)  # or rounding would steer a long run of conjugate gradients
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
    assert_array_equal(on_host(found.dense()), expected.dense())
    limits = np.linspace(1, 2, 90), np.linspace(15, 25, 7)
    errors, reference = (cells.outliers((left, right), limits) for cells in (found, expected))
    assert 0 < errors.nnz == reference.nnz
    assert_allclose(errors.toarray(), reference.toarray())


def posed(shape, axis, rank, probes, dtype):
    rng, (matrix, *factors) = np.random.default_rng(2), planted(shape, rank)
    n_lines, n_places = shape[axis], shape[1 - axis]
    line_gain, place_gain = rng.uniform(0.99, 1.01, n_lines), rng.uniform(0.99, 1.01, n_places)
    basis = np.hstack([factors[1 - axis], rng.standard_normal((n_places, probes))])
    start, prior = factors[axis] * rng.uniform(0.8, 1.2, (n_lines, rank)), (np.ones(rank), np.full(rank, 0.1))
    return matrix, start, Regression(line_gain, place_gain, basis, *prior, rng.uniform(25, 40, n_lines), dtype)


def assert_same_refit(given, axis, start, regression, median_within=2**0.5):
    found, expected = (cells.refit(axis, start, regression) for cells in both(given))
    tolerance = 3e-3 if regression.dtype == np.float32 else 1e-8
    for name, values in expected._asdict().items():
        if name != "median":
            slack = tolerance * np.abs(values).max(initial=0)
            assert_allclose(on_host(getattr(found, name)), values, atol=slack, err_msg=name)
    assert_allclose(np.log(on_host(found.median)), np.log(expected.median), atol=np.log(median_within))


@pytest.mark.parametrize(
    ("form", "axis", "rank", "probes", "dtype"),
    [
        ("gaps", 0, 3, 2, np.float64),
        ("gaps", 1, 0, 3, np.float32),
        ("gaps", 0, 9, 2, np.float64),
        ("uint8", 1, 2, 0, np.float32),
        ("float32 by columns", 0, 1, 9, np.float32),
        ("sparse", 1, 2, 3, np.float64),
        ("sparse float32", 0, 2, 3, np.float32),
    ],
)
def test_a_refit(form, axis, rank, probes, dtype, monkeypatch):
    monkeypatch.setattr(gpu_refit, "STILL", 0)
    matrix, *problem = posed((30, 20), axis, rank, probes, dtype)
    assert_same_refit(FORMS[form](matrix), axis, *problem)


def test_the_median_of_a_long_line_is_close():
    matrix, *problem = posed((4, 20_000), 0, 1, 1, np.float64)
    assert_same_refit(matrix, 0, *problem, median_within=1.025)


@pytest.mark.parametrize("scale", [1e-36, 1e30])
def test_a_refit_of_float32_data_near_the_ends_of_its_range(scale):
    matrix, start, regression = posed((9, 20), 0, 1, 1, np.float32)
    regression = regression._replace(line_gain=regression.line_gain * 1e-9, place_gain=1e9 / scale * np.ones(20))
    assert_same_refit((matrix * scale).astype(np.float32), 0, start, regression)


def test_lines_keep_their_cells_when_the_gram_matrix_is_singular_in_float32():
    rng = np.random.default_rng(0)
    basis = np.array([1, 0.37]) + 1e-4 * rng.standard_normal((16, 2))
    values = 0.2 + 0.02 * rng.standard_normal((1000, 16))
    values += 100 * (0.37 * basis[:, 0] - basis[:, 1])
    prior = np.zeros(2), np.full(2, 1e-14)
    regression = Regression(np.ones(1000), np.ones(16), basis, *prior, np.ones(1000), np.float32)
    factor = on_host(as_cells(values).refit(0, np.zeros((1000, 2)), regression).factor)
    assert np.abs(values - factor @ basis.T).max() < 0.15


@pytest.mark.parametrize(
    ("form", "shape", "rank"),
    [
        ("gaps", (3, 4500), 1),
        ("float32 by columns", (140, 20), 2),
        ("uint8", (20, 300), 0),
        ("float32 by columns", (144, 32), 2),
        ("gaps", (16, 272), 2),
        ("gaps", (3, 1100), 12),
        ("sparse", (3, 20), 2),
    ],
)
@pytest.mark.usefixtures("small_pieces")
def test_the_kernels_match_their_specification_in_the_tiles_of_a_gpu(form, shape, rank):
    matrix, start, regression = posed(shape, 0, rank, 1, np.float64)
    given, cutoffs = FORMS[form](matrix), regression.cutoffs * np.geomspace(0.1, 1e3, shape[0])
    cells, factor = as_cells(given), upload(start.T / cutoffs)
    task = Task(upload(1 / cutoffs), upload(regression.place_gain), upload(regression.basis.T), torch.float64)
    found = cells._read(0, gpu_refit.Visit(task, factor, upload(np.ones(shape[0], bool))))
    expected = plain_sums(on_host(cells.dense()), task, factor)
    assert (found.gram is None) == (form == "sparse" or rank > 7)
    for name, values in found._asdict().items():
        if values is not None:
            assert_allclose(download(values), download(getattr(expected, name)), rtol=1e-9, atol=1e-9, err_msg=name)


def test_no_count_outgrows_its_planes():
    assert grouped.CHUNK <= MOST_MARKS
    for n_places, blocks in itertools.product([1, 1023, 1024, 307_200, 2**31 - 1], [1, 2400, 10**6]):
        spans, span = cut_lines(n_places, blocks, 1, MOST_MARKS)
        assert (spans - 1) * span < n_places <= spans * span <= spans * MOST_MARKS


def test_a_tensor_is_read_in_place_and_infinity_is_refused():
    matrix = upload(np.ones((60, 12), np.float32))[:, ::2]
    assert as_cells(matrix)._matrix.data_ptr() == matrix.data_ptr()
    matrix[55, 4] = np.inf
    with pytest.raises(rf.InputError, match=r"Y\[55, 4\] is infinite"):
        rf.robust_pca(matrix)
