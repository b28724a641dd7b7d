"""The passes over entries, each against dense NumPy."""

import numpy as np
import pytest
import scipy.sparse
from support.half_sweep import stepped_rows

from rankfold.data.entries.backend import HalfSweep, LocalBackend
from rankfold.data.entries.grouped import COLS, ROWS, Units, group, standard_units
from rankfold.data.entries.least_squares import EntryProblem
from rankfold.data.entries.triplets import as_triplets
from rankfold.errors import InputError
from rankfold.kernels.threads import using_threads

# Around the lengths of a vector and of a run, where masks and loops end.
ROW_LENGTHS = [0, 1, 3, 7, 8, 9, 15, 16, 17, 31, 32, 33, 130, 0, 2]


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    table = np.full((len(ROW_LENGTHS), 130), np.nan)
    for row, length in zip(table, ROW_LENGTHS, strict=True):
        row[rng.choice(130, length, replace=False)] = rng.normal(3, 2, length)
    return table


@pytest.mark.parametrize("side", [ROWS, COLS])
@pytest.mark.parametrize(("width", "weighted"), [(5, 0), (32, 0), (41, 0), (64, 0), (80, 0), (5, 1), (32, 1)])
def test_half_sweep(table, width, weighted, side):
    rng = np.random.default_rng(width)
    weights = rng.uniform(0.2, 2, table.shape) ** weighted
    entries = LocalBackend.from_triplets(as_triplets(table), weights[~np.isnan(table)] if weighted else None)
    factors = [rng.standard_normal((length, width)) / np.sqrt(width) for length in table.shape]
    for which, factor in enumerate(factors):
        factor[entries.counts[which] == 0] = 0
        entries.assign(which, factor)
    own, other, root = rng.standard_normal((3, width, width)) / np.sqrt(width)
    terms = np.array([rng.random(width), np.diag(root @ root.T), np.arange(width) >= 2])
    plan = HalfSweep(own, other, root @ root.T, terms, noise=0.3, relaxation=1.4)

    moments = entries.improve(side, plan)

    standard = (table - entries.units.centre) / entries.units.scale
    oriented = (standard.T, weights.T) if side else (standard, weights)
    expected, totals, squares = stepped_rows(*oriented, factors[side], factors[1 - side], plan)
    np.testing.assert_allclose(entries.export(side, np.eye(width)), expected, atol=2e-5)
    np.testing.assert_allclose(moments.plain, expected.T @ expected, atol=1e-4)
    np.testing.assert_allclose(moments.weighted, (expected.T * totals) @ expected, atol=2e-3)
    assert moments.squares == pytest.approx(squares, rel=1e-5)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("width", [3, 11, 40])
def test_gradient_and_line(table, width, transposed):
    table = table.T if transposed else table
    rng = np.random.default_rng(width)
    (left, d_left), (right, d_right) = (rng.standard_normal((2, length, width)) for length in table.shape)
    problem, share = EntryProblem(as_triplets(table)), np.mean(~np.isnan(table))

    def misfit(t):
        return np.nan_to_num(table - (left + t * d_left) @ (right + t * d_right).T)

    gradient = problem.gradient(left, right)
    np.testing.assert_allclose(gradient.left, -misfit(0) @ right / share, atol=1e-9)
    np.testing.assert_allclose(gradient.right, -misfit(0).T @ left / share, atol=1e-9)
    assert gradient.residual == pytest.approx(np.linalg.norm(misfit(0)) / np.sqrt(share))
    np.testing.assert_allclose(problem.misfit(left, right).toarray(), misfit(0) / share, atol=1e-9)
    quartic = np.polynomial.Polynomial(problem.along(left, right, d_left, d_right))
    for t in (-2, -0.5, 0, 1, 3):
        assert quartic(t) == pytest.approx(np.sum(misfit(t) ** 2) / share)


@pytest.mark.parametrize("n_threads", [1, 5])
def test_grouping_is_a_stable_sort(n_threads):
    rng = np.random.default_rng(0)
    positions = np.divmod(rng.choice(900 * 700, 400_000, replace=False), 700)
    triplets = as_triplets(scipy.sparse.coo_array((rng.random(400_000), positions), shape=(901, 700)))
    with using_threads(n_threads):
        grouped = group(triplets, (ROWS, COLS), Units(0.5, 2.0), np.float64)
    for side in (ROWS, COLS):
        order = np.argsort(positions[side], kind="stable")
        records = grouped[side].records[:400_000]
        assert np.array_equal(grouped[side].counts, np.bincount(positions[side], minlength=triplets.shape[side]))
        assert np.array_equal(records["index"], positions[1 - side][order])
        assert np.array_equal(records["value"], (triplets.values[order] - 0.5) / 2)


@pytest.mark.parametrize("side", [ROWS, COLS])
def test_a_repeated_cell_is_named(side):
    repeated = scipy.sparse.coo_array(([1.0, 2, 3, 4], ([0, 2, 1, 2], [0, 1, 1, 1])))
    with pytest.raises(InputError, match=r"cell \(2, 1\) is stored more than once"):
        group(as_triplets(repeated), (side,), Units(0, 1), np.float32)


@pytest.mark.parametrize("scale", [1e-300, 1, 1e300])
def test_units_do_not_overflow(scale):
    values = np.random.default_rng(0).normal(1e4, 1, 1000)
    np.testing.assert_allclose(standard_units(scale * values), [scale * values.mean(), scale * values.std()], rtol=1e-9)
