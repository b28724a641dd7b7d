"""The default method of `complete`, against planted answers."""

from unittest.mock import Mock

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import rankfold as rf
from rankfold import planted
from rankfold.completion.scaling import Scaling
from rankfold.core.fit import solve
from rankfold.core.loop import Limits
from rankfold.core.starts import spectral_start
from rankfold.data.entries.least_squares import EntryProblem
from rankfold.data.entries.triplets import as_triplets
from rankfold.methods.scaled_cg import ScaledCG
from rankfold.planted import relative_error

tolerant = pytest.mark.filterwarnings("ignore::rankfold.errors.ConvergenceWarning")


def exact(shape, rank, kappa, oversampling, seed=0):
    rng = np.random.default_rng(seed)
    truth = planted.low_rank(shape, rank, kappa, rng)
    return truth, planted.sample_entries(truth, rank, oversampling, rng)


def noisy(noise, seed=0, shape=(120, 90), rank=3):
    rng = np.random.default_rng(seed)
    truth = planted.low_rank(shape, rank, 3, rng)
    truth /= truth.std()
    return truth, np.where(rng.random(shape) < 0.4, truth + noise * rng.standard_normal(shape), np.nan)


@pytest.mark.parametrize(
    ("shape", "rank", "kappa", "oversampling"),
    [
        ((300, 300), 5, 1, 3),
        ((300, 300), 5, 1e4, 3),
        ((2000, 100), 4, 100, 3),
        ((100, 2000), 4, 100, 3),
        ((250, 250), 40, 10, 2.5),
        ((500, 500), 3, 1e5, 2),
        ((400, 400), 5, 1, 1.6),
        ((12, 9), 2, 3, 2.4),
    ],
)
def test_exact_recovery_without_the_rank(shape, rank, kappa, oversampling):
    truth, X = exact(shape, rank, kappa, oversampling)
    fit = rf.complete(X)
    assert (fit.rank, fit.stop_reason) == (rank, "converged")
    assert relative_error(fit.to_dense(), truth) < 1e-9


@pytest.mark.parametrize("offset", [5, 1e4])
def test_an_offset_counts_as_rank(offset):
    truth, X = noisy(0)
    fit = rf.complete(X + offset)
    assert fit.rank == 4
    assert np.abs(fit.to_dense() - offset - truth).max() < 1e-9 * offset


@pytest.mark.parametrize("noise", [1e-7, 1e-3, 0.1, 0.5])
def test_noise_and_rank_are_learned(noise):
    truth, X = noisy(noise)
    fit = rf.complete(X)
    freedom = 3 * (120 + 90 - 3)
    assert (fit.rank, fit.stop_reason) == (3, "noise_floor")
    assert fit.noise == pytest.approx(noise, rel=0.1)
    assert relative_error(fit.to_dense(), truth) < 1.15 * noise * np.sqrt(freedom / (np.isfinite(X).sum() - freedom))


def test_ratings_beat_a_tuned_ridge_als_and_intervals_cover():
    ratings = planted.ratings(500, 200, 40_000, np.random.default_rng(0), rank=6)
    test = np.arange(ratings.nnz) % 5 == 0
    X = np.full(ratings.shape, np.nan)
    X[ratings.row[~test], ratings.col[~test]] = ratings.data[~test]
    cells, truth = (ratings.row[test], ratings.col[test]), ratings.data[test]

    def als_error(penalty):
        seen, centred = np.isfinite(X).astype(float), np.nan_to_num(X - np.nanmean(X))
        factors = [None, np.random.default_rng(0).standard_normal((200, 8))]
        for side in (0, 1) * 12:
            mask, values, F = (seen.T, centred.T, factors[0]) if side else (seen, centred, factors[1])
            grams = np.tensordot(mask, F[:, :, None] * F[:, None], 1) + penalty * np.eye(8)
            factors[side] = np.linalg.solve(grams, (values @ F)[..., None])[..., 0]
        return np.std((factors[0] @ factors[1].T)[cells] - truth)

    fit = rf.complete(X)
    low, high = fit.interval(*cells)
    assert np.std(fit.predict(*cells) - truth) < min(map(als_error, (2, 4, 8, 16)))
    assert 0.88 < np.mean((low <= truth) & (truth <= high)) < 0.92


def test_pure_noise_is_not_fitted():
    _, X = noisy(1e3)
    assert rf.complete(X).to_dense().std() < 0.15 * 1e3


@pytest.mark.parametrize("limit", ["rank", "max_rank"])
def test_a_rank_set_too_high_does_no_harm_and_a_low_one_is_kept(limit):
    truth, X = noisy(0)
    assert relative_error(rf.complete(X, **{limit: 30}).to_dense(), truth) < 1e-9
    low = rf.complete(X, **{limit: 2})
    assert low.rank == 2
    assert relative_error(low.to_dense(), truth) < 1.1 * np.linalg.svd(truth)[1][2] / np.linalg.norm(truth)


@settings(max_examples=8)
@given(seed=st.integers(0, 99), noise=st.sampled_from([0, 0.2]), power=st.integers(-900, 900))
def test_the_answer_follows_the_units(seed, noise, power):
    _, X = noisy(noise, seed)
    fit, scaled = rf.complete(X), rf.complete(X * 2.0**power)
    np.testing.assert_allclose(scaled.to_dense() / 2.0**power, fit.to_dense(), atol=1e-9)
    np.testing.assert_allclose(np.divide(scaled.interval(3, 4), 2.0**power), fit.interval(3, 4), atol=1e-6)
    assert scaled.rank == fit.rank


@settings(max_examples=8)
@given(seed=st.integers(0, 99), noise=st.sampled_from([0, 0.2]))
def test_order_and_orientation_change_the_answer_far_less_than_noise_does(seed, noise):
    _, X = noisy(noise, seed)
    rng = np.random.default_rng(seed)
    shuffle, dense = np.ix_(rng.permutation(120), rng.permutation(90)), rf.complete(X).to_dense()
    assert relative_error(rf.complete(X[shuffle]).to_dense(), dense[shuffle]) < 1e-9 + noise / 10
    assert relative_error(rf.complete(X.T).to_dense(), dense.T) < 1e-9 + noise / 10


def test_every_form_of_input_gives_the_same_answer():
    X = np.round(4 * noisy(0.3)[1])
    seen = ~np.isnan(X)
    assert np.any(X == 0)
    sparse = scipy.sparse.coo_array((X[seen], np.nonzero(seen)), shape=X.shape)
    frozen = np.asfortranarray(X)
    frozen.flags.writeable = False
    masked = np.ma.array(np.where(seen, X, 99).astype(int), mask=~seen)
    expected = rf.complete(X).to_dense()
    for form in [frozen, np.repeat(X, 2, 1)[:, ::2], X.astype("f4"), X.astype(">f8"), X.tolist(), masked]:
        np.testing.assert_array_equal(rf.complete(form).to_dense(), expected)
    for form in [sparse, sparse.tocsc(), scipy.sparse.csr_matrix(sparse).astype("i2")]:
        np.testing.assert_allclose(rf.complete(form).to_dense(), expected, atol=1e-3)


def test_float32_data_stop_at_their_own_precision():
    truth, X = noisy(0)
    fit = rf.complete(X.astype("f4"))
    assert fit.rank == 3
    assert relative_error(fit.to_dense(), truth) < 1e-6


@pytest.mark.parametrize("noise", [0, 0.3])
def test_a_warm_start_is_good_from_the_first_sweep(noise):
    truth, X = noisy(noise)
    cold, errors = rf.complete(X), []

    def watch(progress):
        errors.append(relative_error(progress.estimate().left @ progress.estimate().right.T, truth))

    warm = rf.complete(X, init=cold, callback=watch)
    assert warm.n_iter < cold.n_iter
    assert max(errors) < 1.05 * relative_error(cold.to_dense(), truth) + 1e-4


@pytest.mark.parametrize("level", [0.0, -7.5])
def test_constant_data(level):
    fit = rf.complete(np.where(np.eye(5, 4), np.nan, level))
    np.testing.assert_array_equal(fit.to_dense(), np.full((5, 4), level))
    assert fit.rank == (level != 0)


@tolerant
@settings(max_examples=40)
@given(n1=st.integers(1, 7), n2=st.integers(1, 7), share=st.floats(0, 1), seed=st.integers(0, 999))
def test_tiny_tables_get_finite_answers_on_the_scale_of_the_data(n1, n2, share, seed):
    rng = np.random.default_rng(seed)
    X = np.where(rng.random((n1, n2)) < share, rng.integers(1, 6, (n1, n2)), np.nan)
    X[0, 0] = 3
    fit = rf.complete(X)
    low, high = fit.interval(*np.indices(X.shape))
    assert np.all((low > -200) & (low <= high) & (high < 200))


def test_an_empty_row_gets_the_typical_row_and_a_wide_interval():
    truth, X = noisy(0.1)
    X = X + np.arange(90)
    X[7] = np.nan
    fit = rf.complete(X)
    low, high = fit.interval(7, np.arange(90))
    assert fit.counts[0][7] == 0
    assert np.abs(fit.to_dense()[7] - np.nanmean(X, 0)).mean() < 0.2
    assert np.mean(high - low) == pytest.approx(2 * 1.645 * truth.std(0).mean(), rel=0.2)


@pytest.mark.parametrize("options", [{}, {"max_iter": 25}, {"method": "scaled_gd", "rank": 3, "step": 0.003}])
@tolerant
def test_empty_lines_do_not_change_the_noise(options):
    _, X = noisy(0.01)
    spaced = np.full((10 * len(X), 10 * len(X.T)), np.nan)
    spaced[::10, ::10] = X
    assert rf.complete(spaced, **options).noise == pytest.approx(0.01, rel=0.1)


def test_an_exact_fit_to_a_thin_row_is_flagged():
    _, X = noisy(0)
    X[7, np.flatnonzero(np.isfinite(X[7]))[2:]] = np.nan
    with pytest.warns(rf.ConvergenceWarning, match="too little data"):
        assert rf.complete(X).stop_reason == "underdetermined"


def test_thin_rows_are_blamed_when_the_default_sweeps_run_out(monkeypatch):
    monkeypatch.setattr("rankfold.completion.call.MAX_ITER", 20)
    _, X = noisy(0)
    with pytest.warns(rf.ConvergenceWarning, match="Raise max_iter"):
        rf.complete(X)
    X[7, np.flatnonzero(np.isfinite(X[7]))[2:]] = np.nan
    with pytest.warns(rf.ConvergenceWarning, match="too little data"):
        rf.complete(X)


@pytest.mark.parametrize("noise", [0, 0.01])
def test_blocks_that_share_nothing_are_flagged(noise):
    _, X = noisy(noise, shape=(160, 160))
    X[:80, 80:] = X[80:, :80] = np.nan
    with pytest.warns(rf.ConvergenceWarning, match="too little data"):
        rf.complete(X)


def test_an_island_is_flagged_even_if_two_starts_agree_on_it():
    rng = np.random.default_rng(0)
    X = np.add.outer(rng.standard_normal(40), rng.standard_normal(40)) + 0.3 * rng.standard_normal((40, 40))
    X[:28, 28:] = X[28:, :28] = np.nan
    with pytest.warns(rf.ConvergenceWarning, match="too little data"):
        rf.complete(X)


def test_blocks_that_overlap_are_recovered():
    truth, X = noisy(0, shape=(160, 160))
    X[:60, 100:] = X[100:, :60] = np.nan
    assert relative_error(rf.complete(X).to_dense(), truth) < 1e-9


def banded(shape, rank, kappa, half_width, share, noise=0.0):
    rng = np.random.default_rng(0)
    truth = planted.low_rank(shape, rank, kappa, rng)
    truth /= truth.std()
    rows, cols = np.indices(shape)
    seen = (np.abs(rows / shape[0] - cols / shape[1]) < half_width) & (rng.random(shape) < share)
    return truth, np.where(seen, truth + noise * rng.standard_normal(shape), np.nan)


@pytest.mark.parametrize(
    ("shape", "rank", "kappa", "half_width", "share"),
    [((300, 300), 3, 3, 0.04, 0.9), ((200, 400), 5, 1000, 0.12, 0.6), ((600, 60), 2, 1, 0.1, 1)],
)
def test_a_band_is_recovered_far_from_its_entries(shape, rank, kappa, half_width, share):
    truth, X = banded(shape, rank, kappa, half_width, share)
    fit = rf.complete(X)
    assert (fit.rank, fit.stop_reason) == (rank, "converged")
    assert relative_error(fit.to_dense(), truth) < 1e-8


def test_a_noisy_band_is_recovered_to_about_its_noise():
    truth, X = banded((300, 300), 3, 3, 0.08, 1, noise=0.01)
    assert relative_error(rf.complete(X).to_dense(), truth) < 0.015


@tolerant
def test_of_two_fits_to_a_band_that_are_as_close_the_outward_one_is_kept():
    truth, X = banded((60, 1200), 5, 10, 0.15, 1, noise=0.1)
    assert relative_error(rf.complete(X, rank=5).to_dense(), truth) < 0.09


def test_blocks_joined_by_fewer_lines_than_the_rank_are_flagged():
    truth, _ = noisy(0, shape=(120, 120))
    X = truth.copy()
    X[:60, 61:] = X[60:, :59] = np.nan
    with pytest.warns(rf.ConvergenceWarning, match="too little data"):
        rf.complete(X)


def test_max_iter_counts_the_sweeps_of_further_starts():
    _, X = banded((300, 300), 3, 3, 0.15, 0.9, noise=0.1)
    first = []
    rf.complete(X, callback=first.append)
    with pytest.warns(rf.ConvergenceWarning, match="max_iter"):
        assert rf.complete(X, max_iter=len(first) + 5).n_iter == len(first) + 5


def test_a_false_minimum_in_one_row_is_left_for_another_start():
    rng = np.random.default_rng([1, 1, 7])
    truth = planted.low_rank((1000, 1000), 5, 1e4, rng)
    assert relative_error(rf.complete(planted.sample_entries(truth, 5, 4, rng), rank=5).to_dense(), truth) < 1e-9


@pytest.mark.parametrize("seed", range(4))
def test_telling_the_rank_does_no_harm(seed):
    truth, X = exact((700, 700), 2, 10, 2.5, seed)
    assert relative_error(rf.complete(X, rank=2).to_dense(), truth) < 1e-9


@pytest.mark.parametrize("tol", [None, 0.05])
def test_what_a_limit_on_the_rank_cuts_off_counts_as_noise(tol):
    _, X = noisy(0, rank=6)
    X += 3 + np.random.default_rng(1).standard_normal((len(X), 1))
    fit = rf.complete(X, max_rank=3, tol=tol)
    assert (fit.rank, fit.stop_reason) == (3, "noise_floor")
    assert fit.noise == pytest.approx(np.sqrt(np.nanmean((X - fit.to_dense()) ** 2)), rel=0.12)


def spikes_on_a_level(seed):
    rng = np.random.default_rng(seed)
    spikes = rng.standard_normal((25, 2)) @ rng.standard_normal((2, 12)) + rng.standard_normal((25, 12)) > 3
    return spikes, np.where(rng.random(spikes.shape) < 0.7, spikes, np.nan)


def test_a_few_spikes_on_a_level_are_not_passed_off_as_a_recovery():
    """Rounding decides whether a start ends in an exact fit, which must warn, or in a noisy one with wide intervals."""
    spikes, X = spikes_on_a_level(3)
    with pytest.warns(rf.ConvergenceWarning):
        fits = [rf.complete(X, random_state=seed) for seed in range(8)]
    gaps = np.nonzero(np.isnan(X))
    for fit in (fit for fit in fits if fit.converged):
        low, high = fit.interval(*gaps)
        assert fit.stop_reason == "noise_floor"
        assert fit.noise > 0.01
        assert np.mean((low <= spikes[gaps]) & (spikes[gaps] <= high)) > 0.85


@tolerant
def test_spikes_so_few_that_the_cap_on_amounts_takes_them_all_leave_a_finite_fit():
    _, X = spikes_on_a_level(41)
    entries = as_triplets(X)
    assert np.ptp(Scaling.by_size(entries).applied(entries).values) == 0
    assert np.isfinite(rf.complete(X).to_dense()).all()


def test_communities_of_zeros_and_ones_are_recovered():
    rng = np.random.default_rng(0)
    truth = np.equal.outer(rng.integers(3, size=90), rng.integers(3, size=80))
    np.testing.assert_allclose(
        rf.complete(np.where(rng.random(truth.shape) < 0.5, truth, np.nan)).to_dense(), truth, atol=1e-9
    )


def test_rounded_ratings_are_not_memorised():
    rng = np.random.default_rng(0)
    stars = np.round(3.5 + rng.normal(0, 0.8, (60, 1)) * rng.standard_normal(30)).clip(2, 5)
    seen = rng.random(stars.shape) < 0.55
    fit = rf.complete(np.where(seen, stars, np.nan))
    assert fit.noise > 0.3 * (fit.to_dense() - stars)[~seen].std()


@pytest.mark.parametrize("oversampling", [2.5, 8])
def test_scaled_cg_always_descends_and_seldom_searches(oversampling):
    truth, X = exact((400, 400), 5, 1, oversampling)
    problem = EntryProblem(as_triplets(X))
    problem.along = Mock(wraps=problem.along)
    solver = ScaledCG(problem, spectral_start(problem, 5, np.random.default_rng(0)))
    fit = solve(solver, Limits(max_iter=300, tol=1e-10), "scaled_cg")
    assert relative_error(fit.to_dense(), truth) < 1e-8
    assert (np.diff(fit.history["residual"]) < 0).all()
    assert problem.along.call_count <= 0.3 * fit.n_iter


@pytest.mark.parametrize("noise", [0, 0.01])
def test_scaled_cg_keeps_to_the_true_gradient_and_the_lowest_point_of_each_line(noise):
    rng, X = np.random.default_rng(0), exact((200, 200), 4, 1, 5)[1].tocoo()
    X.data += noise * X.data.std() * rng.standard_normal(X.nnz)
    problem = EntryProblem(as_triplets(X))
    solver = ScaledCG(problem, spectral_start(problem, 4, rng))

    def misfit(left, right):
        return np.sum(left[X.row] * right[X.col], 1) - X.data

    for _ in range(20):
        left, right = solver.left, solver.right
        reported = solver.step().residual
        errors = misfit(solver.left, solver.right)
        assert reported == pytest.approx(np.linalg.norm(errors) / np.linalg.norm(X.data), 0.01)
        Z = scipy.sparse.coo_array((errors, (X.row, X.col)), X.shape) * (200 * 200 / X.nnz)
        assert relative_error(solver.gradient.left, Z @ solver.right) < 0.03
        for share in (0.9, 1.1):
            nearby = misfit(left + share * (solver.left - left), right + share * (solver.right - right))
            assert nearby @ nearby > errors @ errors


def test_max_iter_counts_every_stage():
    with pytest.warns(rf.ConvergenceWarning, match="max_iter"):
        assert rf.complete(exact((300, 300), 5, 1e4, 3)[1], max_iter=40).n_iter == 40


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        ([[1, np.inf]], {}, r"X\[0, 1\] is infinite"),
        ([[np.nan]], {}, "no observed entry"),
        (scipy.sparse.coo_array((3, 3)), {}, "no observed entry"),
        ([1.0, 2.0], {}, "must be a matrix"),
        ([[1], [1, 2]], {}, "matrix of numbers"),
        ([["a"]], {}, "real numbers"),
        (scipy.sparse.coo_array(([1.0], ([0], [0])), shape=(2**31 - 1, 2**31 - 1)), {}, "use Recommender"),
        ([[1]], {"rank": 0}, "rank must be"),
        ([[1]], {"rank": 3, "max_rank": 2}, "above max_rank"),
        ([[1]], {"method": "als"}, "must be one of"),
        ([[1]], {"step": 0.5}, "published methods"),
        ([[1]], {"tol": -1}, "tol must be"),
        ([[1]], {"n_threads": 0}, "n_threads must be"),
        ([[1]], {"init": (np.ones((2, 1)), np.ones((1, 1)))}, "must have shapes"),
    ],
)
def test_bad_input(X, options, message):
    with pytest.raises(rf.InputError, match=message):
        rf.complete(X, **options)


@pytest.mark.parametrize("backend", ["numpy_nullable", "pyarrow", "polars"])
def test_a_frame_gives_the_answer_of_its_array(backend):
    X = noisy(0.3)[1]
    if backend == "polars":
        frame = pl.DataFrame(X).fill_nan(None)
    else:
        frame = pd.DataFrame(X).convert_dtypes(dtype_backend=backend)
    np.testing.assert_array_equal(rf.complete(frame).to_dense(), rf.complete(X).to_dense())


def unequal_table(seed=1):
    rng = np.random.default_rng(seed)
    signal = rng.standard_normal((1500, 3)) @ rng.standard_normal((3, 32)) / 3**0.5
    truth = (3 + signal + 0.4 * rng.standard_normal(signal.shape)) * np.repeat([1, 30], [24, 8])
    return truth, np.where(rng.random(truth.shape) < 0.2, np.nan, truth)


def test_a_table_of_unequal_columns_ends_no_worse_than_it_began():
    (truth, X), errors = unequal_table(), []

    def watch(progress):
        if progress.n_iter % 10 == 0:
            left, right, *_ = progress.estimate()
            errors.append(relative_error((left @ right.T)[np.isnan(X)], truth[np.isnan(X)]))

    fit = rf.complete(X, callback=watch)
    assert (fit.stop_reason, fit.scales is None, fit.n_iter < 200) == ("noise_floor", False, True)
    assert max(*errors, relative_error(fit.to_dense()[np.isnan(X)], truth[np.isnan(X)])) < 1.15 * errors[0]


def test_a_trial_that_loses_leaves_no_trace(monkeypatch):
    _, X = noisy(0.07, rank=12)
    X[:, :6] += 0.2 * np.random.default_rng(0).standard_normal((len(X), 6))
    X += 20 * np.arange(X.shape[1]) / X.shape[1]
    monkeypatch.setattr("rankfold.completion.left_out.LeftOut.prefers", lambda *_: False)
    monkeypatch.setattr("rankfold.completion.automatic._SEARCH_ENTRIES", 0)
    tried = rf.complete(X)
    monkeypatch.setattr("rankfold.completion.automatic._PROMISING", 0)
    untried = rf.complete(X)
    assert tried.n_iter > untried.n_iter
    np.testing.assert_array_equal(tried.to_dense(), untried.to_dense())


@pytest.mark.parametrize("transposed", [False, True])
def test_noisy_blocks_that_share_fewer_columns_than_the_rank_are_flagged(transposed):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((600, 3)) @ rng.standard_normal((3, 12)) + 0.15 * rng.standard_normal((600, 12))
    X[:300, :5] = X[300:, 7:] = np.nan
    with pytest.warns(rf.ConvergenceWarning, match="too little data"):
        rf.complete(X.T if transposed else X)


def test_rows_that_all_lack_the_same_columns_are_no_reason_to_warn():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((600, 3)) @ rng.standard_normal((3, 16)) + 0.15 * rng.standard_normal((600, 16))
    X[300:, 2:] = np.nan
    assert rf.complete(X).converged


def test_a_frames_code_for_a_gap_is_refused_until_it_is_settled():
    X = noisy(0.3)[1]
    frame = pd.DataFrame(X).fillna(-999)
    with pytest.raises(rf.InputError, match=r"missing=\[-999\]"):
        rf.complete(frame)
    np.testing.assert_array_equal(rf.complete(frame, missing=-999).to_dense(), rf.complete(X).to_dense())
    assert rf.complete(frame, keep=-999).counts[0].sum() == X.size


@pytest.mark.parametrize("one_item_is_rated_by_all", [False, True])
def test_the_noise_is_found_from_two_entries_a_row(one_item_is_rated_by_all):
    rng = np.random.default_rng(0)
    users, items = np.arange(20_000).repeat(2), rng.integers([1, 100], [100, 200], (20_000, 2))
    items[:, 0] *= not one_item_is_rated_by_all
    values = rng.normal(0, 1, 20_000)[users] + rng.normal(0, 1, 200)[items.ravel()] + rng.normal(0, 1, 40_000)
    fit = rf.complete(scipy.sparse.coo_array((values, (users, items.ravel()))))
    assert fit.stop_reason == "noise_floor"
    assert fit.noise == pytest.approx(1, abs=0.1)


def test_empty_lines_change_nothing_else():
    _, X = exact((120, 80), 3, 1, 6)
    X.data += 0.3 * X.data.std() * np.random.default_rng(0).standard_normal(X.nnz)
    spaced = scipy.sparse.coo_array((X.data, (50 * X.row, 3 * X.col)), shape=(6000, 240))
    shapes = set()
    fit, dense = rf.complete(spaced, callback=lambda now: shapes.add(len(now.estimate().left))), rf.complete(X)
    assert shapes == {6000}
    assert np.array_equal(fit.counts[0], np.bincount(spaced.row, minlength=6000))
    np.testing.assert_allclose(fit.to_dense()[::50, ::3], dense.to_dense(), atol=1e-12)
    np.testing.assert_allclose(fit.left[1], dense.left.mean(0), atol=0.02 * abs(dense.left).max())
    assert np.diff(fit.interval(1, 0), axis=0) > np.diff(fit.interval(0, 0), axis=0)
    again = rf.complete(spaced, init=fit).to_dense()[::50, ::3]
    np.testing.assert_allclose(again, rf.complete(X, init=dense).to_dense(), atol=1e-12)


@pytest.mark.parametrize("rank", [12, 13, 14, 18])
@pytest.mark.parametrize("kappa", [1, 30])
def test_ranks_around_the_first_width_are_found(rank, kappa):
    truth, X = exact((300, 250), rank, kappa, 5)
    X.data += 0.01 * X.data.std() * np.random.default_rng(0).standard_normal(X.nnz)
    fit = rf.complete(X)
    assert (fit.rank, fit.stop_reason) == (rank, "noise_floor")
    assert planted.relative_error(fit.to_dense(), truth) < 0.008
