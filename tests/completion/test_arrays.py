"""`complete` on arrays with three or more axes, and on complex entries."""

from functools import reduce

import numpy as np
import pytest
import scipy.sparse

import rankfold as rf
from rankfold.planted import relative_error


def planted_array(shape, rank, noise=0.0, share=0.5, is_complex=False):
    """A sum of outer products, a noisy copy, and that with gaps."""
    rng = np.random.default_rng(0)

    def draw(*size):
        return rng.standard_normal((*size, 2)) @ [1, 1j] / 2**0.5 if is_complex else rng.standard_normal(size)

    axes = "ijkl"[: len(shape)]
    truth = np.einsum(",".join(f"{axis}r" for axis in axes) + f"->{axes}", *(draw(length, rank) for length in shape))
    truth /= truth.std()
    noisy = truth + noise * draw(*shape)
    return truth, noisy, np.where(rng.random(shape) < share, noisy, np.nan)


@pytest.fixture(scope="module")
def cube():
    truth, noisy, X = planted_array((24, 20, 16), 3, noise=0.2)
    return truth, noisy, X, rf.complete(X)


@pytest.mark.parametrize(
    ("shape", "is_complex"), [((20, 15, 18), False), ((7, 8, 6, 9), False), ((20, 1, 30), False), ((15, 20, 18), True)]
)
def test_an_exact_array_is_recovered(shape, is_complex):
    truth, _, X = planted_array(shape, 2, share=0.75, is_complex=is_complex)
    fit = rf.complete(X)
    assert (fit.stop_reason, fit.shape, fit.to_dense().dtype) == ("converged", shape, X.dtype)
    assert relative_error(fit.to_dense(), truth) < 1e-8


def test_the_answer_beats_every_unfolding_alone_and_its_intervals_cover(cube):
    truth, noisy, X, fit = cube
    gaps = np.isnan(X)
    for axis, length in enumerate(X.shape):
        moved = np.moveaxis(X, axis, 0)
        alone = np.moveaxis(rf.complete(moved.reshape(length, -1)).to_dense().reshape(moved.shape), 0, axis)
        assert relative_error(fit.to_dense()[gaps], truth[gaps]) < 0.9 * relative_error(alone[gaps], truth[gaps])
    low, high = fit.interval(*np.nonzero(gaps), level=0.8)
    assert 0.74 < np.mean((low <= noisy[gaps]) & (noisy[gaps] <= high)) < 0.87
    assert fit.noise == pytest.approx(0.2, rel=0.15)


@pytest.mark.parametrize("axis", range(3))
def test_whole_missing_fibres_are_filled_from_the_other_axes(axis):
    truth, X, _ = planted_array((22, 20, 18), 2, noise=0.05)
    gaps = np.broadcast_to(np.random.default_rng(1).random(X.shape).take([0], axis) < 0.25, X.shape)
    assert relative_error(rf.complete(np.where(gaps, np.nan, X)).to_dense()[gaps], truth[gaps]) < 0.06


def separable_draw(shape, rng):
    """A Gaussian array whose covariance along each axis is smooth, and that covariance."""
    parts = [np.exp(-np.abs(np.subtract.outer(*[np.arange(length)] * 2)) / 4) for length in shape]
    covariance = reduce(np.kron, parts)
    return (np.linalg.cholesky(covariance) @ rng.standard_normal(len(covariance))).reshape(shape), covariance


def test_a_smooth_array_is_filled_in_few_sweeps_and_closer_than_by_its_unfoldings():
    rng = np.random.default_rng(0)
    truth, covariance = separable_draw((12, 11, 10), rng)
    noisy, gaps = truth + 0.05 * rng.standard_normal(truth.shape), rng.random(truth.shape) < 0.4
    seen = ~gaps.ravel()
    gains = np.linalg.solve(covariance[seen][:, seen] + 0.05**2 * np.eye(seen.sum()), noisy[~gaps])
    fit = rf.complete(np.where(gaps, np.nan, noisy))
    best = relative_error(covariance[~seen][:, seen] @ gains, truth[gaps])
    assert relative_error(fit.to_dense()[gaps], truth[gaps]) < 1.5 * best
    unfolded = rf.complete(np.where(gaps, np.nan, noisy), max_rank=12).to_dense()
    assert relative_error(fit.to_dense()[gaps], truth[gaps]) < 0.9 * relative_error(unfolded[gaps], truth[gaps])
    assert fit.n_iter < 50


@pytest.mark.parametrize(("scale", "offset"), [(1e-150, 0), (1e150, 0), (1, 1e9)])
def test_an_arrays_units_do_not_matter(cube, scale, offset):
    truth, _, X, fit = cube
    moved = (rf.complete(scale * X + offset).to_dense() - offset) / scale
    assert relative_error(moved, truth) < 1.1 * relative_error(fit.to_dense(), truth)


@pytest.mark.parametrize("columns", [(2, 3), (1, 3), (1, 2)])
def test_an_array_of_low_rank_in_only_one_unfolding(columns):
    rng = np.random.default_rng(1)
    matrix = rng.standard_normal((64, 3)) @ rng.standard_normal((3, 64))
    truth = np.moveaxis(matrix.reshape(8, 8, 8, 8), (2, 3), columns)
    fit = rf.complete(np.where(rng.random(truth.shape) < 0.4, np.nan, truth + 0.1 * rng.standard_normal(truth.shape)))
    assert relative_error(fit.to_dense(), truth) < 0.05


def test_a_slice_with_no_entry_gets_typical_values(cube):
    pattern = 5 * cube[0][0]
    X = cube[2] + pattern
    X[7] = np.nan
    assert relative_error(rf.complete(X).to_dense()[7], pattern) < 0.3


def test_positions_broadcast_and_are_checked(cube):
    fit = cube[-1]
    np.testing.assert_allclose(fit.predict(3, np.arange(20)[:, None], [0, 5]), fit.to_dense()[3][:, [0, 5]])
    assert fit.predict(1, 2, 3) == pytest.approx(fit.to_dense()[1, 2, 3])
    assert fit.interval([], [], [])[0].shape == (0,)
    for indices, message in [((0, 0), "3 axes"), ((0, 20, 0), "axis 1 must lie"), ((0, 0, 0.5), "integer positions")]:
        with pytest.raises(rf.InputError, match=message):
            fit.predict(*indices)


def test_a_saved_array_answers_as_before_and_a_damaged_one_is_refused(cube, tmp_path):
    fit, path = cube[-1], tmp_path / "cube.npz"
    fit.save(path)
    np.testing.assert_array_equal(rf.load(path).to_dense(), fit.to_dense())
    np.testing.assert_array_equal(rf.load(path).interval(1, 2, [3, 4]), fit.interval(1, 2, [3, 4]))
    np.savez(path, **dict(np.load(path)) | {"shape": np.array([24, 20, 17])})
    with pytest.raises(rf.InputError, match="damaged"):
        rf.load(path)


def test_float32_masked_and_listed_arrays(cube):
    truth, _, X, fit = cube
    narrow = rf.complete(np.ma.array(np.nan_to_num(X, nan=99), mask=np.isnan(X), dtype="f4")).to_dense()
    assert narrow.dtype == "f4"
    assert relative_error(narrow, truth) < 1.1 * relative_error(fit.to_dense(), truth)
    np.testing.assert_array_equal(rf.complete(X.tolist()).to_dense(), fit.to_dense())


def test_weights_discount_an_arrays_noisy_cells(cube):
    truth, _, X, fit = cube
    rng = np.random.default_rng(1)
    bad = rng.random(X.shape) < 0.2
    weighted = rf.complete(X + 5 * bad * rng.standard_normal(X.shape), weights=np.where(bad, 0.04 / 25, 1))
    assert relative_error(weighted.to_dense(), truth) < 1.5 * relative_error(fit.to_dense(), truth)


def test_a_callback_stops_an_array_and_init_goes_on(cube):
    truth, _, X, fit = cube
    early = rf.complete(X, callback=lambda progress: progress.n_iter == 3)
    assert (early.stop_reason, early.n_iter) == ("callback", 3)
    assert relative_error(rf.complete(X, init=early).to_dense(), truth) < 1.1 * relative_error(fit.to_dense(), truth)


@pytest.mark.filterwarnings("ignore::rankfold.errors.ConvergenceWarning")
@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 2, 2), (1, 5, 1), (2, 1, 3, 2), (9, 8, 7)])
def test_tiny_and_constant_arrays(shape):
    X = np.full(shape, 2.5)
    X.flat[1::3] = np.nan
    np.testing.assert_allclose(rf.complete(X).to_dense(), 2.5)


@pytest.mark.parametrize("options", [{}, {"rank": 3, "method": "scaled_gd"}, {"rank": 3, "method": "varpro"}])
def test_an_exact_complex_matrix_is_recovered(options):
    truth, _, X = planted_array((70, 50), 3, share=0.45, is_complex=True)
    fit = rf.complete(X, **options)
    assert (fit.rank, fit.stop_reason) == (3, "converged")
    assert relative_error(fit.to_dense(), truth) < 1e-9
    np.testing.assert_array_equal(fit.counts[0], np.isfinite(X).sum(1))


def test_a_noisy_complex_matrix_reaches_the_error_of_its_degrees_of_freedom(tmp_path):
    truth, _, X = planted_array((120, 90), 3, noise=0.2, share=0.4, is_complex=True)
    fit, freedom = rf.complete(X), 3 * (120 + 90 - 3)
    assert (fit.rank, fit.noise) == (3, pytest.approx(0.2, rel=0.1))
    assert relative_error(fit.to_dense(), truth) < 1.15 * 0.2 * np.sqrt(freedom / (np.isfinite(X).sum() - freedom))
    fit.save(tmp_path / "fit.npz")
    np.testing.assert_allclose(rf.load(tmp_path / "fit.npz").predict(4, np.arange(90)), fit.to_dense()[4])
    seen, errors = np.isfinite(X), []
    sparse = scipy.sparse.csr_array((X[seen].astype("c8"), np.nonzero(seen)), X.shape)

    def watch(progress):
        errors.append(relative_error(progress.estimate().left @ progress.estimate().right.conj().T, truth))

    assert rf.complete(sparse, init=fit, callback=watch, weights=seen).to_dense().dtype == "c8"
    assert max(errors) < 1.1 * relative_error(fit.to_dense(), truth)


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        ([[[1, np.inf]]], {}, r"X\[0, 0, 1\] is infinite"),
        ([[[np.nan]]], {}, "no observed entry"),
        ([[["a"]]], {}, "must hold numbers"),
        ([[[1]]], {"method": "gd"}, "3 axes needs method='auto'"),
        ([[[1, 2]]], {"weights": [[[1, -1]]]}, r"weights\[0, 0, 1\] is -1"),
        ([[[1, 2]]], {"weights": [[1, 1]]}, "shape of X"),
        ([[[1, 0], [0, 2]]], {"loss": "logistic"}, r"X\[0, 1, 1\] is 2"),
        ([[[1]]], {"init": (np.ones((1, 1)),) * 2}, "ArrayFit"),
        ([[1, complex(0, np.inf)]], {}, r"X\[0, 1\] is infinite"),
        ([[1j]], {"loss": "poisson"}, "is complex"),
        ([[1j]], {"rank": 2, "method": "gd"}, r"at most 1 for shape \(1, 1\)"),
    ],
)
def test_bad_input(X, options, message):
    with pytest.raises(rf.InputError, match=message):
        rf.complete(X, **options)


@pytest.mark.parametrize("noise", [0, 0.05])
def test_blocks_of_an_array_that_share_only_one_axis_are_flagged(noise):
    X = planted_array((20, 20, 8), 2, noise=noise)[1]
    X[:10, 10:] = X[10:, :10] = np.nan
    with pytest.warns(rf.ConvergenceWarning, match="too little data"):
        rf.complete(X)


def test_an_array_whose_sweeps_run_out_says_so(cube):
    with pytest.warns(rf.ConvergenceWarning, match="max_iter"):
        rf.complete(cube[2], max_iter=3)


def test_an_array_of_counts():
    rates = np.exp(1 + 0.6 * planted_array((20, 18, 16), 2)[0].clip(-3, 3))
    rng = np.random.default_rng(1)
    counts, gaps = rng.poisson(rates), rng.random(rates.shape) < 0.4
    fit = rf.complete(np.where(gaps, np.nan, counts), loss="poisson")
    low, high = fit.interval(*np.nonzero(gaps))
    assert relative_error(fit.to_dense()[gaps], rates[gaps]) < 0.6 * relative_error(counts[gaps], rates[gaps])
    assert low.min() >= 0
    assert np.mean((low - 1e-9 <= counts[gaps]) & (counts[gaps] <= high + 1e-9)) > 0.85
