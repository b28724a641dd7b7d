"""Columns or rows whose noise differs, skewed counts, and data that should keep one level."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import rankfold as rf
from rankfold.completion.scaling import credible_means

UNITS = np.repeat([1.0, 40.0, 0.01], [14, 6, 4])


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


def table(seed=0, n_rows=900):
    """The signal, the table and its gaps. Columns differ in units, and in noise relative to those."""
    rng = np.random.default_rng(seed)
    signal = (5 + rng.standard_normal((n_rows, 3)) @ rng.standard_normal((3, 24)) / 3**0.5) * UNITS
    noisy = signal + UNITS * np.resize([0.1, 0.6], 24) * rng.standard_normal(signal.shape)
    return signal, noisy, rng.random(signal.shape) < 0.2


def skewed_counts(seed, by_user=0.7, by_item=0.7):
    """Most are 1 or 2, and a few are in the hundreds. Returns nine tenths as a matrix, and the rest."""
    rng = np.random.default_rng(seed)
    users, items = np.nonzero(rng.random((1400, 350)) < 0.06)
    logs = rng.normal(0, by_user, 1400)[users] + rng.normal(0, by_item, 350)[items] + rng.normal(-0.3, 0.7, len(users))
    logs += 0.5 * np.sum(rng.normal(size=(1400, 2))[users] * rng.normal(size=(350, 2))[items], 1)
    counts, hidden = np.ceil(np.exp(logs)), rng.random(len(users)) < 0.1
    given = scipy.sparse.coo_array((counts[~hidden], (users[~hidden], items[~hidden])), (1400, 350))
    return given, (users[hidden], items[hidden]), counts[hidden]


@pytest.fixture(scope="module")
def fitted():
    signal, noisy, gaps = table()
    return rf.complete(np.where(gaps, np.nan, noisy)), signal, noisy, gaps


def test_every_column_is_recovered_whatever_its_units(fitted):
    fit, signal, _, gaps = fitted
    errors = np.sqrt(np.mean(((fit.to_dense() - signal) / UNITS) ** 2, 0, where=gaps))
    assert (fit.stop_reason, fit.rank <= 5) == ("noise_floor", True)
    assert errors.max() < 0.16
    assert_allclose(fit.noise * fit.scales[1], UNITS * np.resize([0.1, 0.6], 24), rtol=0.6)


def test_intervals_hold_in_every_column(fitted):
    fit, _, noisy, gaps = fitted
    low, high = fit.interval(*np.indices(gaps.shape))
    assert_allclose(np.mean((low <= noisy) & (noisy <= high), 0, where=gaps), 0.9, atol=0.08)


def test_a_new_row_is_folded_in_on_the_columns_scales(fitted):
    fit, signal, noisy, _ = fitted
    seen = np.arange(4, 24)
    guesses = np.array([fit.right @ fit.posterior.rows.fold_in(seen, row[seen]) for row in noisy[:50]])
    assert rms((guesses - signal[:50]) / UNITS) < 0.12


def test_scales_are_saved_and_checked(fitted, tmp_path):
    fitted[0].save(path := tmp_path / "fit.npz")
    assert_array_equal(rf.load(path).interval(3, np.arange(24)), fitted[0].interval(3, np.arange(24)))
    np.savez(path, **dict(np.load(path)) | {"col_scales": np.zeros(24)})
    with pytest.raises(rf.InputError, match="out of range"):
        rf.load(path)


def test_a_limit_on_the_rank_holds():
    signal, noisy, gaps = table(1)
    fit = rf.complete(np.where(gaps, np.nan, noisy), rank=4)
    assert fit.rank == 4
    assert rms(((fit.to_dense() - signal) / UNITS)[gaps]) < 0.15


def test_running_to_the_end_is_no_worse_than_ten_sweeps(fitted):
    fit, _, noisy, gaps = fitted
    early = rf.complete(np.where(gaps, np.nan, noisy), callback=lambda progress: progress.n_iter == 10)
    assert (early.n_iter, early.scales) == (10, None)
    assert rms((fit.to_dense() - noisy)[gaps]) < rms((early.to_dense() - noisy)[gaps])


@pytest.mark.parametrize("scale", [1e-100, 1e100])
def test_the_answer_follows_the_units_of_the_whole_table(fitted, scale):
    fit, _, noisy, gaps = fitted
    assert rms((rf.complete(scale * np.where(gaps, np.nan, noisy)).to_dense() / scale - fit.to_dense()) / UNITS) < 0.03


def test_columns_that_repeat_each_other_do_not_run_away_with_the_levels():
    rng = np.random.default_rng(0)
    stars = np.round(3.5 + rng.normal(0, 0.8, (60, 1)) * rng.standard_normal(30)).clip(2, 5)
    seen = rng.random(stars.shape) < 0.55
    fit = rf.complete(np.where(seen, stars, np.nan), random_state=2)
    assert rms((fit.to_dense() - stars)[~seen]) < 0.5


def test_whole_stars_are_not_taken_for_unequal_noise():
    rng = np.random.default_rng(0)
    users, items = np.arange(110_000).repeat(2), rng.integers([0, 25], [25, 50], (110_000, 2)).ravel()
    stars = np.round(rng.uniform(2, 4, 50)[items] + 0.7 * rng.standard_normal(len(items)))
    sweeps = []
    fit = rf.complete(
        scipy.sparse.coo_array((stars, (users, items))), callback=lambda progress: sweeps.append(progress.n_iter)
    )
    assert fit.n_iter == len(sweeps)  # the callback does not see a trial


def test_constant_and_empty_columns_do_no_harm():
    signal, noisy, gaps = table(2)
    noisy[:, 0], noisy[:, 1], gaps[:, 2] = 7, 0, True
    filled = rf.complete(np.where(gaps, np.nan, noisy)).to_dense()
    assert_allclose(filled[:, :2], noisy[:, :2], atol=0.02)
    assert_allclose(filled[:, 2], np.delete(filled, 2, 1).mean(1))
    assert rms(((filled - signal) / UNITS)[:, 3:][gaps[:, 3:]]) < 0.15


@pytest.mark.parametrize("noise", [0, 0.3])
def test_equal_noise_keeps_one_level(noise):
    rng = np.random.default_rng(3)
    signal = rng.standard_normal((500, 2)) @ (rng.standard_normal((2, 30)) * rng.lognormal(0, 1, 30))
    fit = rf.complete(np.where(rng.random(signal.shape) < 0.2, np.nan, rng.normal(signal, noise)))
    assert fit.scales is None
    assert fit.noise == pytest.approx(noise, rel=0.05, abs=1e-9)


@pytest.mark.parametrize("spreads", [(0.7, 0.7), (1.1, 0.1)], ids=["users and items", "users"])
def test_skewed_counts_beat_their_mean_in_few_sweeps(spreads):
    given, at, truth = skewed_counts(0, *spreads)
    fit, early = rf.complete(given), rf.complete(given, callback=lambda progress: progress.n_iter == 3)
    assert (fit.converged, fit.n_iter < 200) == (True, True)
    assert rms(fit.predict(*at) - truth) < 0.9 * rms(given.data.mean() - truth)
    assert rms(fit.predict(*at) - truth) < rms(early.predict(*at) - truth)


def test_skewed_amounts_in_communities_are_not_started_again():
    given, at, truth = skewed_counts(1, 1.3, 1.0)
    kept = (given.row % 4 == given.col % 4) | (np.arange(given.nnz) % 9 == 0)
    amounts = given.data[kept] * np.random.default_rng(0).uniform(0.9, 1.1, kept.sum())
    fit = rf.complete(scipy.sparse.coo_array((amounts, (given.row[kept], given.col[kept])), given.shape))
    assert (fit.converged, fit.n_iter < 250) == (True, True)
    assert rms(fit.predict(*at) - truth) < rms(amounts.mean() - truth)


def error_over_the_means(values, rng):
    gaps = rng.random(values.shape) < 0.3
    filled = rf.complete(np.where(gaps, np.nan, values)).to_dense()
    return rms((filled - values)[gaps]) / rms((values[~gaps].mean() - values)[gaps])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("spread", [0, 1], ids=["rare everywhere", "with hubs"])
def test_rare_ones_among_zeros_beat_their_mean(seed, spread):
    rng = np.random.default_rng(100 + seed)
    scores = rng.standard_normal((500, 2)) @ rng.standard_normal((2, 220)) / 2**0.5
    scores += rng.normal(0, spread, (500, 1)) + rng.normal(0, spread, 220)
    assert error_over_the_means(1.0 * (rng.normal(scores) > 3), rng) < 1


@pytest.mark.parametrize("seed", range(3))
def test_a_long_tail_that_all_rows_and_columns_share_beats_its_mean(seed):
    rng = np.random.default_rng(100 + seed)
    logs = rng.standard_normal((300, 2)) @ rng.standard_normal((2, 60)) / 2**0.5
    assert error_over_the_means(rng.lognormal(logs), rng) < 1


@pytest.mark.parametrize("shape", [0.02, 0.3])
def test_credibility_finds_the_posterior_means_of_gamma_poisson_counts(shape):
    rng, rate = np.random.default_rng(0), 10
    lines = np.arange(40_000).repeat(rng.integers(1, 12, 40_000))
    exposures = rng.uniform(0.5, 2, len(lines))
    counts = rng.poisson(rng.gamma(shape, 1 / rate, 40_000)[lines] * exposures)
    posterior = (shape + np.bincount(lines, counts)) / (rate + np.bincount(lines, exposures))
    means = credible_means(lines, counts / exposures, exposures, 40_001)
    assert_allclose(means, [*posterior, shape / rate], rtol=0.25)


def test_lines_that_differ_only_by_chance_share_one_mean():
    lines = np.arange(50).repeat(20)
    assert_allclose(credible_means(lines, 1.0 * (np.arange(1000) % 41 == 0), np.ones(1000), 50), 0.025)
