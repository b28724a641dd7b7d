import pickle
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.utils.estimator_checks import parametrize_with_checks
from support.everyday import readings

import rankfold as rf
from rankfold.experiments.corruption import corrupted as sign_problem
from rankfold.planted import low_rank, relative_error
from rankfold.robust.line_model import quantile
from rankfold.robust.trimmed import largest


def corrupted(shape=(120, 90), rank=3, kappa=10, share=0.1, noise=0.0, seed=0, sizes=(-10, 10)):
    """The matrix, scaled to deviation 1; the data; and where the errors are."""
    rng = np.random.default_rng(seed)
    M = low_rank(shape, rank, kappa, rng)
    M, wrong = M / M.std(), rng.random(shape) < share
    return M, M + wrong * rng.uniform(*sizes, shape) + noise * rng.standard_normal(shape), wrong


def nullable(Y):
    return pd.DataFrame(Y).convert_dtypes()


def stored(Y):
    return scipy.sparse.coo_array((Y[~np.isnan(Y)], np.nonzero(~np.isnan(Y))), shape=Y.shape)


@pytest.mark.parametrize(
    "setting",
    [
        {"kappa": 1},
        {"kappa": 1e5},
        {"share": 0},
        {"share": 0.35},
        {"share": 0.25, "sizes": (2, 10)},
        {"sizes": (-1e100, 1e100)},
        {"sizes": (-0.1, 0.1)},
        {"shape": (200, 200), "rank": 15},
        {"shape": (9000, 40)},
        {"shape": (60, 9000)},
    ],
    ids=str,
)
def test_exact_recovery_untold(setting):
    M, Y, wrong = corrupted(**setting)
    fit = rf.robust_pca(Y)
    assert relative_error(fit.to_dense(), M) < 1e-7
    assert (fit.rank, fit.stop_reason) == (setting.get("rank", 3), "converged")
    assert_allclose(fit.outliers.toarray(), Y - M, rtol=1e-9, atol=1e-4)
    assert not fit.outliers.toarray()[~wrong].any()


@pytest.mark.parametrize("form", [np.asarray, np.ma.masked_invalid, stored, pd.DataFrame, nullable])
def test_missing_cells(form):
    M, Y, _ = corrupted((200, 150))
    Y[np.random.default_rng(1).random(Y.shape) < 0.5] = np.nan
    assert relative_error(rf.robust_pca(form(Y)).to_dense(), M) < 1e-7


@pytest.mark.parametrize("noise", [1e-4, 0.1])
@pytest.mark.parametrize("share", [0, 0.1])
@pytest.mark.parametrize("rank", [None, 10])
def test_noise_is_neither_rank_nor_outliers(noise, share, rank):
    M, Y, wrong = corrupted((200, 200), share=share, noise=noise)
    fit = rf.robust_pca(Y, rank=rank)
    least_squares = noise * np.sqrt(3 * 397 / (~wrong).sum())  # for one who knows where the errors are
    assert relative_error(fit.to_dense(), M) < 1.2 * least_squares
    assert (fit.rank, fit.noise) == (3, pytest.approx(noise, rel=0.1))
    flagged = fit.outliers.toarray() != 0
    assert not flagged[~wrong].any()
    assert flagged[np.abs(Y - M) > 10 * noise].all()


@pytest.mark.parametrize("minority", [0.1, 0.3, 0.5])
@pytest.mark.parametrize("turn", [np.asarray, np.transpose])
def test_a_second_kind_of_row_is_no_error(minority, turn):
    rng = np.random.default_rng(0)
    M = rng.normal(3, 1, (2, 60))[(rng.random(400) < minority).astype(int)]
    Y = M + rng.normal(0, 0.05, M.shape) + (rng.random(M.shape) < 0.05) * rng.uniform(-10, 10, M.shape)
    assert np.abs(rf.robust_pca(turn(Y)).to_dense() - turn(M)).max() < 0.2


@pytest.mark.parametrize(("kappa", "seed"), [(10, 1), (10, 3), (10, 7), (20, 4), (50, 7), (1000, 12)])
def test_repeated_rows_and_columns_are_split_exactly(kappa, seed):
    (left, right), Y = sign_problem(100, 3, 0.1, kappa, seed)
    fit = rf.robust_pca(Y)
    assert (fit.rank, fit.stop_reason) == (3, "converged")
    assert relative_error(fit.to_dense(), left @ right.T) < 1e-7


def two_kinds(n_rare, seed, shape=(300, 60)):
    rng = np.random.default_rng(seed)
    return rng.standard_normal((2, shape[1]))[(np.arange(shape[0]) < n_rare).astype(int)], rng


@pytest.mark.parametrize("noise", [0, 0.01])
@pytest.mark.parametrize("seed", range(3))
def test_a_twentieth_of_the_rows_can_be_of_another_kind(seed, noise):
    M, rng = two_kinds(15, seed)
    Y = M + rng.normal(0, noise, M.shape) + (rng.random(M.shape) < 0.05) * rng.uniform(-10, 10, M.shape)
    assert np.abs(rf.robust_pca(Y).to_dense() - M).max() < max(5 * noise, 1e-6)


@pytest.mark.parametrize(
    ("shape", "n_rare", "turn"),
    [
        ((4400, 60), 88, np.asarray),
        ((6500, 90), 130, np.asarray),
        ((30_000, 40), 100, np.asarray),
        ((1500, 60), 30, np.transpose),
    ],
)
def test_a_rare_kind_of_line_is_found_at_any_size(shape, n_rare, turn):
    M, rng = two_kinds(n_rare, 1, shape)
    Y = M + rng.normal(0, 0.01, shape) + (rng.random(shape) < 0.05) * rng.uniform(-10, 10, shape)
    fit = rf.robust_pca(turn(Y))
    assert fit.rank == 2
    assert np.abs(fit.to_dense() - turn(M)).max() < 0.05


def test_a_few_rows_can_have_a_subspace_of_their_own():
    rng = np.random.default_rng(0)
    M = np.vstack([rng.normal(size=(n, rank)) @ rng.normal(size=(rank, 40)) for n, rank in ((60, 2), (2000, 3))])
    fit = rf.robust_pca(M + rng.normal(0, 0.01, M.shape) + (rng.random(M.shape) < 0.05) * rng.uniform(-10, 10, M.shape))
    assert fit.rank == 5
    assert np.abs(fit.to_dense() - M).max() < 0.08


def test_a_huge_offset_changes_nothing():
    M, Y, wrong = corrupted((300, 20), 2, 2, share=0.03, noise=0.1, sizes=(5, 6))
    fit = rf.robust_pca(Y + 1e9)
    assert_array_equal(fit.outliers.toarray() != 0, wrong)
    assert np.abs(fit.to_dense() - 1e9 - M).max() < 0.3
    assert fit.rank == rf.robust_pca(M + 6 * wrong + 1e9).rank == 3
    model = rf.RobustPCA().fit(Y + 1e9)
    assert np.abs(model.inverse_transform(model.transform(Y + 1e9)) - 1e9 - M).max() < 0.3


def test_a_rank_that_fades_into_the_noise_is_reported():
    rng = np.random.default_rng(0)
    M = rng.normal(size=(200, 80)) @ rng.normal(size=(80, 140)) / 80**0.5
    with pytest.warns(rf.ConvergenceWarning, match="too little data for this rank"):
        rf.robust_pca(M + rng.normal(0, 0.05, M.shape) + 6 * (rng.random(M.shape) < 0.03))


def test_a_rank_of_two_fifths_of_the_columns_is_found():
    rng = np.random.default_rng(0)
    M = rng.normal(size=(200, 48)) @ rng.normal(size=(48, 120)) / 48**0.5
    fit = rf.robust_pca(M + rng.normal(0, 0.05, M.shape) + 6 * (rng.random(M.shape) < 0.03))
    assert fit.rank == 48
    assert relative_error(fit.to_dense(), M) < 0.05


@pytest.mark.parametrize("seed", range(2))
def test_columns_that_are_tiny_in_common_rows_are_freed_in_a_large_matrix(seed):
    M, rng = two_kinds(300, seed, (6000, 200))
    Y = M + (rng.random(M.shape) < 0.05) * rng.uniform(-10, 10, M.shape)
    assert np.abs(rf.robust_pca(Y).to_dense() - M).max() < 1e-6


def test_errors_that_do_crowd_into_some_columns_of_a_large_matrix_stay_errors():
    rng = np.random.default_rng(0)
    M = rng.standard_normal((6000, 3)) @ rng.standard_normal((3, 200))
    Y = M + (rng.random(M.shape) < np.where(np.arange(200) < 10, 0.3, 0.02)) * rng.uniform(2, 20, M.shape)
    fit = rf.robust_pca(Y)
    assert fit.stop_reason == "converged"
    assert relative_error(fit.to_dense(), M) < 1e-7


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("form", [np.asarray, lambda X: scipy.sparse.coo_array((X.ravel(), np.nonzero(X == X)))])
def test_readings_beside_a_floor_or_ceiling_are_not_cleaned_away(sign, form):
    rng = np.random.default_rng(0)
    rain = np.where(rng.random(600) < 0.2, rng.exponential(3, 600), 0)
    X = np.c_[rng.normal(size=(600, 2)) @ rng.normal(size=(2, 5)) + rng.normal(0, 0.1, (600, 5)), sign * rain]
    X[7, 5] = sign * 987
    assert rf.RobustPCA().fit(form(X)).outliers(form(X))[:, [5]].nonzero()[0].tolist() == [7]


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_a_rare_kind_is_found_at_any_scale(scale):
    M, _ = two_kinds(15, 0)
    M[:, 3] = 0
    Y = M * scale
    Y[-1, -1] = 1e300
    assert np.abs(rf.robust_pca(Y).to_dense() / scale - M).max() < 1e-6


def test_a_split_that_the_cells_do_not_settle_is_reported():
    M, _ = two_kinds(15, 0)
    M[2:15, 7], M[1, 7] = np.nan, 5  # the rare kind has two values in this column, and either could be the error
    with pytest.warns(rf.ConvergenceWarning, match="equally well"):
        assert rf.robust_pca(M).stop_reason == "underdetermined"


@pytest.mark.parametrize("noise", [0, 0.02])
def test_rows_that_are_wrong_throughout_earn_no_rank(noise):
    M, Y, _ = corrupted((80, 80), share=0.03, noise=noise)
    Y[:3] += np.random.default_rng(1).uniform(-10, 10, (3, 80))
    fit = rf.robust_pca(Y)
    assert fit.rank == 3
    assert np.abs(fit.to_dense() - M)[3:].max() < max(5 * noise, 1e-5)


@pytest.mark.parametrize("noise", [0, 0.02])
@pytest.mark.parametrize("other", [0, 3])
def test_a_row_that_is_half_of_one_kind_and_half_of_another_is_reported(noise, other):
    M, Y, _ = corrupted((300, 60), kappa=2, share=0.01, noise=noise)
    Y[5, :15] = other * M[6, :15]
    assert np.abs(rf.robust_pca(Y).to_dense() - M).max() < 0.1
    Y[5, :30] = other * M[6, :30]
    with pytest.warns(rf.ConvergenceWarning, match="equally well"):
        rf.robust_pca(Y)


def test_more_errors_than_can_be_told_apart_are_reported():
    with pytest.warns(rf.ConvergenceWarning):
        rf.robust_pca(corrupted((200, 200), share=0.65, noise=0.01)[1])


def test_a_table_keeps_its_long_tails_and_loses_its_errors():
    M, Y, wrong = corrupted((2000, 30), kappa=2, share=0.01, sizes=(6, 10))
    Y += 0.1 * np.random.default_rng(1).standard_t(3, Y.shape) * M.std(0)
    flagged = rf.RobustPCA().fit(Y).outliers(Y).toarray() != 0
    assert flagged[wrong].all()
    assert flagged[~wrong].mean() < 1e-3


def test_a_column_at_rest_half_the_time_is_no_error():
    rng = np.random.default_rng(0)
    pulse = np.sin(np.arange(600) / 15).clip(0.1) - 0.1
    M = np.c_[np.ones(600), pulse, rng.standard_normal(600)] @ np.c_[rng.standard_normal((3, 39)), [0, 1, 0]]
    assert rf.robust_pca(M + rng.normal(0, 0.01, M.shape)).outliers.nnz == 0


def test_results_follow_the_units_of_each_column():
    _, Y, _ = corrupted(noise=0.05)
    units = 2.0 ** np.random.default_rng(0).integers(-300, 300, Y.shape[1])
    plain, scaled = rf.robust_pca(Y), rf.robust_pca(Y * units)
    assert_allclose(scaled.to_dense() / units, plain.to_dense(), atol=1e-9)
    assert_array_equal(scaled.outliers.indices, plain.outliers.indices)


@pytest.mark.parametrize("form", [np.asfortranarray, np.float32, np.int16, np.uint8, stored])
def test_layout_and_dtype_hardly_matter(form):
    Y = (100 + 6 * corrupted(noise=0.3)[1]).round().clip(0, 255)
    assert np.abs(rf.robust_pca(form(Y)).to_dense() - rf.robust_pca(Y).to_dense()).max() < 0.2


def test_permuting_and_transposing_hardly_matter():
    _, Y, _ = corrupted(noise=0.01)
    order, plain = np.random.default_rng(0).permutation(len(Y)), rf.robust_pca(Y).to_dense()
    assert np.abs(rf.robust_pca(Y[order]).to_dense() - plain[order]).max() < 0.01
    assert np.abs(rf.robust_pca(Y.T).to_dense() - plain.T).max() < 0.01


def test_threads_change_nothing():
    _, Y, _ = corrupted((700, 500), noise=0.1)
    assert_array_equal(*(rf.robust_pca(Y, n_threads=n).left for n in (1, 3)))


@pytest.mark.parametrize("form", ["bytes", "sparse"])
def test_no_dense_copy(form):
    rng = np.random.default_rng(0)
    if form == "bytes":
        Y = rng.integers(100, 200, 3000, np.uint8) + rng.integers(0, 9, (4000, 3000), np.uint8)
    else:
        Y = scipy.sparse.random_array((8000, 8000), density=0.004, rng=rng)
    rf.robust_pca(Y[:50, :50] if form == "bytes" else stored(np.eye(9) + 1), max_iter=1, callback=bool)  # compiles
    tracemalloc.start()
    rf.robust_pca(Y, max_rank=2, n_threads=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < Y.shape[0] * Y.shape[1]


def test_empty_and_constant_lines():
    M, Y, _ = corrupted(noise=0.01)
    Y[:, 0], Y[:, 1], Y[:, 2], Y[0] = np.nan, 0, -7, np.nan
    estimate = rf.robust_pca(Y).to_dense()
    assert np.isfinite(estimate).all()
    assert_allclose(estimate[1:, 1:], np.c_[np.zeros(120), np.full(120, -7), M[:, 3:]][1:], atol=0.05)


@pytest.mark.parametrize("seed", range(3))
def test_constant_columns_add_no_rank_to_a_narrow_table(seed):
    Y = readings(seed=seed).assign(b=5.0, d=0.0)
    assert rf.robust_pca(Y).rank == 3


@pytest.mark.parametrize("value", [0, 5])
def test_constant_matrix_with_one_error(value):
    Y = np.full((20, 10), float(value))
    Y[3, 4] = 99
    fit = rf.robust_pca(Y)
    assert_allclose(fit.to_dense(), value, atol=1e-6)
    assert [list(part) for part in fit.outliers.nonzero()] == [[3], [4]]


@pytest.mark.parametrize("tol", [0.1, 1e-3])
def test_a_loose_tolerance_keeps_the_directions_found(tol):
    M, Y, _ = corrupted(kappa=2)
    fit = rf.robust_pca(Y, tol=tol)
    assert (fit.rank, fit.stop_reason) == (3, "converged")
    assert relative_error(fit.to_dense(), M) < 2 * tol


def test_the_callback_sees_every_sweep_of_a_fit_that_goes_on():
    M, rng = two_kinds(8, 0)
    seen = []
    fit = rf.robust_pca(M + rng.normal(0, 0.01, M.shape), callback=lambda now: seen.append(now.n_iter))
    assert (fit.rank, seen) == (2, list(range(1, fit.n_iter + 1)))


def test_budget_restart_and_saving(tmp_path):
    M, Y, _ = corrupted()
    with pytest.warns(rf.ConvergenceWarning, match="max_iter"):
        early = rf.robust_pca(Y, max_iter=4)
    fit = rf.robust_pca(Y, init=early)
    assert relative_error(fit.to_dense(), M) < 1e-7
    fit.save(tmp_path / "fit.npz")
    assert (rf.load(tmp_path / "fit.npz").outliers != fit.outliers).nnz == 0
    assert rf.robust_pca(Y, max_rank=2).rank == 2


@pytest.mark.parametrize("length", [1, 2, 7, 50])
@pytest.mark.parametrize("share", [0.5, 0.97])
def test_quantiles_are_those_of_numpy(length, share):
    values = np.random.default_rng(0).random(length)
    assert quantile(values, share) == pytest.approx(np.quantile(values, share), rel=1e-14)


def test_trimming_keeps_the_largest_of_both_row_and_column():
    matrix = np.random.default_rng(0).standard_normal((30, 50))
    places = [(-np.abs(matrix)).argsort(axis).argsort(axis) for axis in (0, 1)]
    assert_array_equal(largest(matrix, 0.1), (places[0] < 3) & (places[1] < 5))


def test_a_published_step_is_the_published_formula():
    _, Y, _ = corrupted((40, 30), share=0.02)
    u, s, vt = np.linalg.svd(Y * ~largest(Y, 0.1))
    L, R = u[:, :3] * np.sqrt(s[:3]), vt[:3].T * np.sqrt(s[:3])
    Z = (L @ R.T - Y) * ~largest(Y - L @ R.T, 0.2)
    wanted = (L - 0.5 * Z @ R @ np.linalg.inv(R.T @ R)) @ (R - 0.5 * Z.T @ L @ np.linalg.inv(L.T @ L)).T
    fit = rf.robust_pca(Y, method="scaled_gd", rank=3, outlier_share=0.1, callback=lambda _: True)
    assert_allclose(fit.to_dense(), wanted, atol=1e-9)


@pytest.mark.parametrize("method", ["scaled_gd", "gd"])
def test_published_methods_borrow_their_settings(method):
    M, Y, wrong = corrupted((100, 100), rank=2, kappa=2, share=0.02, sizes=(10, 20))
    fit = rf.robust_pca(Y, method=method)
    assert relative_error(fit.to_dense(), M) < 1e-6
    assert_array_equal(fit.outliers.toarray() != 0, wrong)


@pytest.mark.parametrize(
    ("Y", "settings", "message"),
    [
        (np.array([[1, 2], [np.inf, 3]]), {}, r"Y\[1, 0\] is infinite"),
        (np.asfortranarray([[1, 2], [np.inf, 3]]), {}, r"Y\[1, 0\] is infinite"),
        (scipy.sparse.coo_array(([1.0, 2], ([1, 1], [0, 0]))), {}, r"cell \(1, 0\) is stored more than once"),
        (np.full((3, 3), np.nan), {}, "no observed"),
        (np.ones(5), {}, "must be a matrix"),
        (np.eye(3) * 1j, {}, "real numbers"),
        (np.eye(3), {"rank": 0}, "rank must be"),
        (np.eye(3), {"rank": 3, "max_rank": 2}, "above max_rank"),
        (np.eye(3), {"outlier_share": 0.1}, "'auto' learns it"),
        (np.eye(3), {"method": "gd", "outlier_share": 0.5}, "below 0.5"),
        (np.array([[1, np.nan], [2, 3]]), {"method": "gd"}, "needs every cell"),
    ],
)
def test_bad_input(Y, settings, message):
    with pytest.raises(rf.InputError, match=message):
        rf.robust_pca(Y, **settings)


@pytest.mark.filterwarnings("ignore::rankfold.errors.ConvergenceWarning")  # some of its tables are tiny
@parametrize_with_checks([rf.RobustPCA()])
def test_scikit_learn_contract(estimator, check):
    check(estimator)


@pytest.mark.parametrize("noise", [0, 0.02])
def test_estimator_splits_new_rows(noise):
    M, Y, wrong = corrupted((400, 60), noise=noise, sizes=(2, 10))
    model = pickle.loads(pickle.dumps(rf.RobustPCA().fit(Y[:300])))
    M, Y, wrong, close = M[300:], Y[300:], wrong[300:], max(5 * noise, 1e-5)
    assert_allclose(model.components_ @ model.components_.T, np.eye(3), atol=1e-12)
    assert_allclose(model.inverse_transform(model.transform(Y)), M, atol=close)
    assert_allclose(model.low_rank(Y), M, atol=close)
    assert_array_equal(model.outliers(Y).toarray() != 0, wrong)
    assert_allclose(model.clean(Y), M, atol=close)
    assert_array_equal(model.clean(Y)[~wrong], Y[~wrong])
    assert_allclose(model.clean(stored(Y)).toarray(), model.clean(Y), atol=close / 10)
    assert_allclose(model.transform(Y[7:8]), model.transform(Y)[7:8], atol=1e-9)


def test_scores_rank_rows():
    _, Y, _ = corrupted((300, 40), share=0, noise=0.1)
    model, rows = rf.RobustPCA().fit(Y), Y[:4].copy()
    rows[1, 5] += 20
    rows[2] = np.random.default_rng(0).standard_normal(40)
    rows[3] = np.nan
    scores = model.residual_scores(rows)
    assert_allclose(scores[[0, 1, 3]], [1, 200 / np.sqrt(40), np.nan], rtol=0.15)
    assert 4 < scores[2] < 12


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_frames_keep_their_labels_flags_gaps_and_bounds(frame):
    rng = np.random.default_rng(0)
    size = rng.uniform(0, 1, 200)
    size[0] = -0.004
    columns = {f"m{at}": np.abs(size * (at + 1) + rng.normal(0, 0.002, 200)) for at in range(8)}
    columns["m7"] = (8 * size).clip(0)
    for at in range(7):
        columns[f"m{at}"][0] = 0
    columns["m7"][0], columns["m1"][5], columns["m2"][6] = -50, 50, np.nan
    table = frame({"id": [f"s{row}" for row in range(200)], "flag": (rng.random(200) < 0.05).astype(int), **columns})
    cleaned = rf.RobustPCA().fit(table).clean(table)
    assert (type(cleaned), list(cleaned.columns)) == (type(table), list(table.columns))
    for name in ("id", "flag", "m2"):
        assert_array_equal(cleaned[name].to_numpy(), table[name].to_numpy())
    assert cleaned["m1"][5] == pytest.approx(2 * size[5], abs=0.02)
    assert 0 <= cleaned["m7"][0] < 0.05


def test_a_block_of_repeated_lines_is_seen_before_the_cutoffs_close_on_it():
    problems = (sign_problem(100, 3, 0.1, kappa, seed)[1] for kappa in (20, 1000) for seed in range(5))
    assert np.median([rf.robust_pca(Y).n_iter for Y in problems]) < 25


@pytest.mark.parametrize(("rank", "most_sweeps"), [(None, 16), (12, 14)])
def test_a_steep_spectrum_is_found_several_directions_at_a_time(rank, most_sweeps):
    M, Y, _ = corrupted((400, 300), rank=12, kappa=300)
    fit = rf.robust_pca(Y, rank=rank, tol=1e-6)
    assert (fit.rank, fit.n_iter <= most_sweeps) == (12, True)
    assert relative_error(fit.to_dense(), M) < 1e-5


@pytest.mark.filterwarnings("ignore::rankfold.errors.ConvergenceWarning")  # a few pixels are truly ambiguous
@pytest.mark.parametrize("seed", range(2))
def test_a_busy_pixel_does_not_take_a_lingering_object_for_its_background(seed):
    rng, times = np.random.default_rng(seed), np.linspace(0, 1, 120)
    scene = 110 + rng.normal(0, 12, (4000, 4)) @ np.cos(np.pi * np.outer(range(4), times))
    clip, busy = rng.normal(scene, 6), np.arange(4000)[:, None] < 800
    clip += busy * (rng.random(clip.shape) < 0.4) * rng.normal(0, 40, clip.shape)
    covered = busy & (np.abs(times - rng.random((4000, 1))) < 0.12)
    fit = rf.robust_pca(np.where(covered, 255, clip))
    assert np.abs(fit.to_dense() - scene)[covered].mean() < 6
