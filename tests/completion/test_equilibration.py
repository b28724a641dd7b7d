"""Matrices in which some rows and columns are far larger than the rest."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rankfold as rf
from rankfold.completion.scaling import Scaling
from rankfold.data.entries.triplets import as_triplets
from rankfold.planted import relative_error

FACTORS = {
    "unequal sizes": lambda rng, shape: rng.standard_normal(shape) * rng.lognormal(0, 1, (shape[0], 1)),
    "skewed": lambda rng, shape: rng.lognormal(0, 1.3, shape),
    "long tails": lambda rng, shape: rng.standard_t(2.5, shape),
}


def unequal(kind="unequal sizes", seed=0, shape=(220, 340), rank=4, noise=0.0):
    rng = np.random.default_rng(20 + seed)
    truth = FACTORS[kind](rng, (shape[0], rank)) @ FACTORS[kind](rng, (shape[1], rank)).T
    return truth, np.where(rng.random(shape) < 0.25, rng.normal(truth, noise * truth.std()), np.nan)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", FACTORS)
def test_no_large_row_or_column_keeps_a_direction_to_itself(kind, seed):
    truth, X = unequal(kind, seed)
    fit = rf.complete(X)
    assert (fit.stop_reason, fit.rank, fit.scales, fit.n_iter < 400) == ("converged", 4, None, True)
    assert relative_error(fit.to_dense(), truth) < 1e-9


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", FACTORS)
def test_under_noise_the_error_is_below_the_noise(kind, seed):
    truth, X = unequal(kind, seed, noise=0.03)
    fit = rf.complete(X)
    assert fit.noise == pytest.approx(0.03 * truth.std(), rel=0.15)
    assert np.std(fit.to_dense() - truth) < 0.03 * truth.std()


@pytest.mark.parametrize(("scale", "level"), [(1e-100, 0), (1e100, 0), (1, 200)])
def test_units_and_a_high_level_change_nothing(scale, level):
    truth, X = unequal()
    assert relative_error(rf.complete(scale * X + level).to_dense() / scale - level, truth) < 1e-8


def test_weights_and_a_limit_on_the_rank_hold():
    truth, X = unequal()
    fit = rf.complete(X, max_rank=6, weights=np.random.default_rng(0).uniform(0.5, 2, X.shape))
    assert fit.left.shape[1] == 4
    assert relative_error(fit.to_dense(), truth) < 1e-9


@pytest.mark.parametrize("sweeps", [40, 100])
def test_a_callback_that_stops_the_fit_is_obeyed(sweeps):
    fit = rf.complete(unequal()[1], callback=lambda progress: progress.n_iter == sweeps)
    assert (fit.stop_reason, fit.n_iter) == ("callback", sweeps)


def test_equilibrating_finds_the_sizes_of_rows_and_columns():
    rng = np.random.default_rng(0)
    sizes = np.outer(rng.lognormal(0, 2, 300), rng.lognormal(0, 2, 200))
    entries = as_triplets(sizes * rng.choice([-1, 1], sizes.shape))
    assert_allclose(np.abs(Scaling.equilibrating(entries).applied(entries).values), 1, rtol=0.2)


def test_a_callback_can_stop_the_fit_that_goes_on_after_the_trial():
    X, seen = unequal(noise=0.003)[1], []
    rf.complete(X, callback=lambda progress: seen.append(progress.n_iter))
    assert np.diff(seen).min() == 1 < np.diff(seen).max()
    fit = rf.complete(X, callback=lambda progress: progress.n_iter == seen[-2])
    assert (fit.stop_reason, fit.n_iter) == ("callback", seen[-2])


@pytest.mark.parametrize(("kind", "tol"), [("skewed", 0.1), ("unequal sizes", 1e-3)])
def test_a_loose_tolerance_is_met_in_the_datas_own_units(kind, tol):
    X = unequal(kind)[1]
    fit = rf.complete(X, tol=tol)
    assert np.nanmean((fit.to_dense() - X) ** 2) <= tol**2 * np.nanmean(X**2)


@pytest.mark.parametrize("noise", [0.01, 0.03])
def test_a_recommender_keeps_its_regressors_when_the_exact_finish_loses(noise):
    truth, X = unequal(noise=noise)
    users, items = np.nonzero(~np.isnan(X))
    model = rf.Recommender(feedback="ratings").fit(list(zip(users, items, X[users, items], strict=True)))
    gaps = np.nonzero(np.isnan(X))
    assert np.median(np.abs(model.predict(np.column_stack(gaps)) - truth[gaps])) < noise * truth.std()


@pytest.mark.parametrize("max_iter", [160, 240, 320])
def test_few_sweeps_are_left_to_the_trial_of_noise_levels(max_iter):
    rng = np.random.default_rng(0)
    truth = unequal("long tails", shape=(150, 30))[0] * rng.lognormal(0, 1, 30)
    noisy = rng.normal(truth, 0.1 * truth.std(0) * rng.lognormal(0, 1, 30))
    fit = rf.complete(np.where(rng.random(truth.shape) < 0.9, noisy, np.nan), max_iter=max_iter)
    assert (fit.converged, fit.rank <= 5) == (True, True)
