"""The passes over entries against dense NumPy, on both devices."""

import numpy as np
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_allclose, assert_array_equal
from support.half_sweep import BackendContract, assign_random, random_plan, stepped_rows
from torch.overrides import TorchFunctionMode

from rankfold.base.arrays import on_host
from rankfold.data.entries.observed import as_entries
from rankfold.data.linear_operator import densified
from rankfold.kernels.gpu import products
from rankfold.kernels.gpu.gather import Chunked, chunk_gradients
from rankfold.kernels.gpu.runtime import INTERPRETED, download, upload


def ragged(shape=(7, 40), seed=0):
    """With an empty row and column, a row of one entry and a nearly full one."""
    rng = np.random.default_rng(seed)
    matrix = np.where(rng.random(shape) < 0.15, rng.normal(3, 2, shape), np.nan)
    matrix[0], matrix[1:3] = rng.normal(3, 2, shape[1]), np.nan
    matrix[2, 3], matrix[:, 5] = 1.0, np.nan
    return matrix


def backend_with_factors(matrix, width, rng):
    entries = as_entries(matrix).backend()
    return entries, assign_random(entries, width, rng)


def assert_moments(moments, factor, counts):
    assert_allclose(moments.plain, factor.T @ factor, rtol=1e-5, atol=1e-4)
    assert_allclose(moments.weighted, (factor.T * counts) @ factor, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize(
    ("side", "width", "shape"), [(0, 5, (7, 40)), (1, 16, (7, 40)), (0, 40, (4, 20)), (0, 70, (3, 9))]
)
@pytest.mark.usefixtures("device", "small_pieces")
def test_a_half_sweep_is_a_scaled_step_with_a_line_search(side, width, shape):
    rng, matrix = np.random.default_rng(1), ragged(shape)
    entries, factors = backend_with_factors(matrix, width, rng)
    plan = random_plan(width, rng)
    moments = entries.improve(side, plan)

    assert_allclose(entries.units, (np.nanmean(matrix), np.nanstd(matrix)))
    values = ((matrix.T if side else matrix) - entries.units.centre) / entries.units.scale
    own, _, squares = stepped_rows(values, np.ones(values.shape), factors[side], factors[1 - side], plan)
    assert_allclose(entries.export(side, np.eye(width)), own, atol=1e-5)
    assert_moments(moments, own, np.sum(values == values, 1))
    assert moments.squares == pytest.approx(squares, rel=1e-5)


@pytest.mark.usefixtures("gpu", "small_pieces")
class TestOnTheGpu(BackendContract):
    shape, sides = (5, 9), (0, 1)

    @pytest.fixture
    def entries_of(self):
        return lambda table, weights: as_entries(table, None if weights is None else weights[~np.isnan(table)])


@pytest.mark.parametrize("after", [7, 40])
@pytest.mark.usefixtures("device")
def test_mixing_changes_the_width_and_shakes_only_what_it_should(after):
    rng = np.random.default_rng(2)
    entries, factors = backend_with_factors(ragged((6, 400)), 20, rng)
    transform = rng.normal(0, 0.3, (20, after))
    transform[:, 0] = np.arange(20) == 0
    jitter = 0.5 * (np.arange(after) >= 4)
    moments = entries.mix(1, transform, jitter, seed=3)
    mixed, counts = entries.export(1, np.eye(after)), entries.counts[1]
    noise = mixed - factors[1] @ transform
    assert_allclose(noise[:, :4], 0, atol=1e-5)
    assert not mixed[counts == 0].any()
    assert (noise[counts > 0, 4:].mean(), noise[counts > 0, 4:].std()) == pytest.approx((0, 0.5), abs=0.05)
    assert_moments(moments, mixed, counts)


@pytest.mark.parametrize(("width", "flipped"), [(0, False), (3, False), (18, True)])
@pytest.mark.usefixtures("device")
def test_the_exact_problem_is_least_squares(width, flipped, small_pieces):
    rng, matrix = np.random.default_rng(3), ragged((5, 14)).T if flipped else ragged((5, 14))
    problem, seen = as_entries(matrix).least_squares(2.0), np.mean(matrix == matrix)
    left, right, d_left, d_right = (rng.standard_normal((length, width)) for length in matrix.shape * 2)

    def residual(t):
        return np.nan_to_num(matrix / 2 - (left + t * d_left) @ (right + t * d_right).T)

    gradient, z = problem.gradient(left, right), -residual(0) / seen
    assert problem.norm == pytest.approx(np.sqrt(np.nansum(matrix**2) / 4 / seen), rel=1e-13)
    assert gradient.residual == pytest.approx(np.linalg.norm(z) * np.sqrt(seen), rel=1e-13)
    assert_allclose(on_host(gradient.left), z @ right, atol=1e-11)
    assert_allclose(on_host(gradient.right), z.T @ left, atol=1e-11)
    assert_allclose(densified(problem.misfit(left, right)), -z, atol=1e-12)
    steps = np.arange(-2.0, 3)
    quartic = np.polynomial.Polynomial(problem.along(left, right, d_left, d_right))
    assert_allclose(quartic(steps), [np.sum(residual(t) ** 2) / seen for t in steps], rtol=1e-12)


@pytest.mark.usefixtures("gpu")
def test_a_misfit_is_clipped_alike_by_rows_and_by_columns():
    matrix = ragged()
    misfit = as_entries(matrix).least_squares().misfit(np.zeros((7, 0)), np.zeros((40, 0)))
    misfit.clip_to_quantile(0.8)
    whole = matrix / np.mean(matrix == matrix)
    limit = np.nanquantile(np.abs(whole), 0.8)
    assert_allclose(misfit @ np.eye(40), np.nan_to_num(whole).clip(-limit, limit))
    assert_allclose(misfit.rmatvec(np.ones(7)), np.nansum(whole.clip(-limit, limit), 0))


@pytest.mark.usefixtures("gpu", "small_pieces")
def test_chunks_cover_each_entry_once_whatever_the_given_order():
    matrix = ragged()
    rows, cols = np.nonzero(matrix == matrix)
    order = np.random.default_rng(0).permutation(len(rows))
    problem = as_entries(
        scipy.sparse.coo_array((matrix[rows, cols][order], (rows[order], cols[order])))
    ).least_squares()
    for entries, lines in zip(problem._entries, (matrix, matrix.T), strict=True):
        index, values, chunks, slots = map(download, entries[:4])
        first, length, row, slot = chunks[np.argsort(chunks[:, 3])].T
        assert_array_equal(index, np.nonzero(lines == lines)[1])
        assert_array_equal(values, lines[lines == lines])
        assert_array_equal(np.repeat(row, length), np.nonzero(lines == lines)[0])
        assert_array_equal(first, np.cumsum(length) - length)
        assert_array_equal(row[slot], np.repeat(np.arange(len(lines)), np.diff(slots)))
        assert (length.min(), length.max()) == (1, min(6, np.sum(lines == lines, 1).max()))


@pytest.mark.usefixtures("gpu", "small_pieces")
def test_dense_products_keep_float32_accuracy_when_tf32_is_allowed(request):
    torch.set_float32_matmul_precision("high")
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    rng = np.random.default_rng(4)
    factor, transform, counts = (rng.random(shape, np.float32) for shape in ((300, 48), (48, 80), 300))
    exact = factor.astype(float)
    assert_allclose(download(products.times(upload(factor), upload(transform))), exact @ transform, rtol=2e-6)
    plain, weighted = download(products.grams(upload(factor), upload(counts)))
    assert_allclose(plain, exact.T @ exact, rtol=2e-6)
    assert_allclose(weighted, (exact.T * counts) @ exact, rtol=2e-6)


@pytest.mark.usefixtures("gpu")
def test_a_half_sweep_crosses_once_each_way_with_small_matrices():
    class Crossings(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            if function.__name__ in ("tensor", "cpu", "item", "tolist", "nonzero", "__bool__", "__float__", "__int__"):
                crossed.append((function.__name__, int(np.prod(arguments[0].shape))))
            return function(*arguments, **options or {})

    rng, crossed = np.random.default_rng(5), []
    entries, _ = backend_with_factors(ragged((6, 400)), 16, rng)
    with Crossings():
        entries.improve(1, random_plan(16, rng))
    assert crossed == [("tensor", 4 * 16**2), ("cpu", 2 * 16**2 + 1)]


@pytest.mark.usefixtures("gpu", "small_pieces")
def test_offsets_past_32_bits(tmp_path, monkeypatch):
    def huge(name, length, dtype):
        if not INTERPRETED:
            return torch.empty(length, dtype=getattr(torch, dtype), device="cuda")
        return torch.from_numpy(np.memmap(tmp_path / name, dtype, "w+", shape=length))  # a hole, which takes no room

    far = 2**31 + 64
    if INTERPRETED:  # it would copy every argument onto itself, and so fill the holes
        monkeypatch.setattr("triton.runtime.interpreter.GridExecutor._restore_args_dev", lambda *_: None)
    elif torch.cuda.mem_get_info()[0] < 13 * far:
        pytest.skip("needs 28 GB on the GPU")
    index, values, other = (
        huge("index", far + 2, "int32"),
        huge("values", far + 2, "float32"),
        huge("f", far, "float32"),
    )
    other, last = other.view(-1, 32), far // 32 - 1
    index[far:], values[far:] = upload([last, last - 1]), upload([100, 200])
    other[last], other[last - 1] = 1, 2
    entries = Chunked(index, values, upload([[far, 2, 0, 0]]), upload([0, 1]))
    gradients, squares = chunk_gradients(entries, upload(np.ones((1, 32), np.float32)), other)
    assert_array_equal(download(gradients), np.full((1, 32), 68 + 2 * 136))
    assert_array_equal(download(squares), [68**2 + 136**2])
    assert_array_equal(download(products.paired_dots(other, other, index[far:], index[far:])), [32, 128])
