"""`complete(weights=, loss=)` against planted truths."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import rankfold as rf
from rankfold.completion.learned_damping import Assumptions, LearnedDamping
from rankfold.core.likelihoods import Logistic, Poisson
from rankfold.data.entries.observed import as_entries

RNG = np.random.default_rng(7)
M = RNG.standard_normal((300, 3)) @ RNG.standard_normal((3, 200))
GAPS = RNG.random(M.shape) > 0.4
AT = np.nonzero(GAPS)
SPREAD = RNG.choice([0.2, 2], M.shape)
NOISY = M + SPREAD * RNG.standard_normal(M.shape)
RATE = np.exp(2 + 0.5 * M)
DATA = {
    "squared": (NOISY, M, SPREAD**-2),
    "logistic": (RNG.random(M.shape) < expit(M), expit(M), None),
    "poisson": (RNG.poisson(RATE), RATE, None),
}


def given(values):
    return np.where(GAPS, np.nan, values)


def error(fit, truth):
    return np.sqrt(np.mean((fit.predict(*AT) - truth[AT]) ** 2))


def coverage(ends, values):
    return np.mean((ends[0] <= values[AT]) & (values[AT] <= ends[1]))


@pytest.fixture(scope="module", params=DATA)
def case(request):
    values, truth, weights = DATA[request.param]
    settings = {"weights": weights, "loss": request.param}
    return rf.complete(given(values), **settings), values, truth, settings


def test_the_right_model_beats_least_squares(case):
    fit, values, truth, settings = case
    share = {"squared": 0.3, "logistic": 0.97, "poisson": 0.4}[fit.loss]
    assert (fit.converged, fit.loss) == (True, settings["loss"])
    assert error(fit, truth) < share * error(rf.complete(given(values), max_rank=15), truth)
    assert_allclose(fit.to_dense()[AT], fit.predict(*AT))


def test_intervals_hold_on_the_scale_of_the_data(case):
    fit, values, truth, _ = case
    low, high = fit.interval(*AT)
    assert 0.85 < coverage((low, high), truth if fit.loss == "logistic" else values) < 0.95
    assert np.all((low <= fit.predict(*AT)) & (fit.predict(*AT) <= high))


def test_a_saved_fit_answers_alike(case, tmp_path):
    case[0].save(tmp_path / "fit.npz")
    loaded = rf.load(tmp_path / "fit.npz")
    assert_array_equal(loaded.to_dense(), case[0].to_dense())
    assert_array_equal(loaded.interval(*AT), case[0].interval(*AT))


def test_a_checkpoint_resumes_to_the_same_fit_and_no_other(case, tmp_path):
    fit, values, _, settings = case
    path = tmp_path / "state.npz"
    rf.complete(given(values), **settings, checkpoint=path, callback=lambda progress: progress.n_iter == 7)
    with pytest.raises(rf.InputError, match=r"other data|made with loss"):
        rf.complete(given(values), checkpoint=path)
    assert_allclose(rf.complete(given(values), **settings, checkpoint=path).to_dense(), fit.to_dense(), rtol=1e-6)


def test_a_fit_goes_on_from_an_earlier_one(case):
    fit, values, truth, settings = case
    later = rf.complete(given(values), **settings, init=fit)
    assert error(later, truth) < 1.03 * error(fit, truth)


def test_intervals_follow_the_weight_of_the_new_entry():
    fit = rf.complete(given(NOISY), weights=SPREAD**-2)
    low, high = fit.interval(*AT, weights=SPREAD[AT] ** -2)
    inside = (low <= NOISY[AT]) & (NOISY[AT] <= high)
    assert [inside[SPREAD[AT] == spread].mean() for spread in (0.2, 2)] == pytest.approx([0.9, 0.9], abs=0.015)


def test_only_ratios_of_weights_matter_and_they_may_be_sparse():
    seen = np.nonzero(~GAPS)
    X, backwards = scipy.sparse.csr_array((NOISY[seen], seen)), (seen[0][::-1], seen[1][::-1])
    fit = rf.complete(X, weights=scipy.sparse.coo_array((1e-200 * SPREAD[backwards] ** -2, backwards)))
    expected = rf.complete(given(NOISY), weights=SPREAD**-2)
    assert_allclose(fit.interval(*AT), expected.interval(*AT), atol=1e-3)


@pytest.mark.parametrize("faint", [0, 1e-15])
def test_entries_of_no_weight_change_nothing(faint):
    wild = np.random.default_rng(0).random(M.shape) < 0.03
    fit = rf.complete(given(np.where(wild, 1e4, M + 0.1 * (NOISY - M) / SPREAD)), weights=np.where(wild, faint, 1))
    assert error(fit, M) < 0.035
    assert fit.noise == pytest.approx(0.1, rel=0.05)


def test_exact_data_stay_exact_under_weights():
    assert_allclose(rf.complete(given(M), weights=SPREAD).to_dense(), M, atol=1e-8)


def test_counts_that_vary_more_than_poisson_do_not_add_rank():
    rng = np.random.default_rng(1)
    counts = rng.poisson(10 * RATE * rng.gamma(4, 1 / 4, M.shape))
    fit = rf.complete(given(counts), loss="poisson")
    assert fit.likelihood.dispersion == pytest.approx(0.25, rel=0.1)
    assert np.std(np.log(fit.to_dense() / RATE)) < 0.15
    assert coverage(fit.interval(*AT), counts) == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize(("level", "dispersion"), [(0, 0), (0, 0.5), (0, 2), (-1, 0.5)])
def test_the_dispersion_of_small_counts_is_found(level, dispersion):
    rng, logs = np.random.default_rng(1), level + 0.5 * M
    gains = rng.gamma(1 / dispersion, dispersion, M.shape) if dispersion else 1
    fit = rf.complete(given(rng.poisson(np.exp(logs) * gains)), loss="poisson")
    assert fit.likelihood.dispersion == pytest.approx(dispersion, rel=0.5, abs=0.03)
    assert np.std(np.log(fit.to_dense()) - logs) < 0.65 * np.std(logs)


@pytest.mark.parametrize(("per_row", "rank"), [(30, 4), (15, 2)])
def test_few_answers_a_row_show_their_directions_and_the_intervals_hold(per_row, rank):
    """Sampling from the true model's posterior gives an error of 0.21 on both, and the overall mean 0.26 or more."""
    rng = np.random.default_rng(1)
    chance = expit(1.2 * rng.standard_normal((400, rank)) @ rng.standard_normal((rank, 300)))
    gaps = rng.random(chance.shape) > per_row / 300
    fit = rf.complete(np.where(gaps, np.nan, rng.random(chance.shape) < chance), loss="logistic")
    low, high = fit.interval(*np.nonzero(gaps))
    assert np.std((fit.to_dense() - chance)[gaps]) < 0.23
    assert 0.83 < np.mean((low <= chance[gaps]) & (chance[gaps] <= high)) < 0.96


def test_large_counts_in_a_band_are_recovered_far_from_it():
    rng, (rows, cols) = np.random.default_rng(0), np.indices((240, 240))
    logs = 6 + rng.standard_normal((240, 2)) @ rng.standard_normal((2, 240)) / 2
    fit = rf.complete(np.where(abs(rows - cols) < 25, rng.poisson(np.exp(logs)), np.nan), loss="poisson")
    assert np.std(np.log(fit.to_dense()) - logs) < 0.15


def test_a_heavy_weight_does_not_stand_in_for_missing_entries():
    rng = np.random.default_rng(0)
    X, weights = given(M + 0.1 * rng.standard_normal(M.shape)), np.ones(M.shape)
    X[:40], weights[:40] = np.nan, 30
    X[range(40), range(40)] = M.diagonal()[:40]
    low, high = rf.complete(X, weights=weights).interval(*np.indices((40, 200)))
    assert np.mean((low <= M[:40]) & (M[:40] <= high)) > 0.8


def test_coin_flips_show_no_pattern():
    fit = rf.complete(given(np.random.default_rng(1).random(M.shape) < 0.5), loss="logistic")
    assert np.std(fit.to_dense()) < 0.04


def test_a_share_with_its_trials_as_weight():
    trials = np.random.default_rng(1).integers(1, 60, M.shape)
    shares = np.random.default_rng(2).binomial(trials, expit(M)) / trials
    assert error(rf.complete(given(shares), loss="logistic", weights=trials), expit(M)) < 0.025


@pytest.mark.parametrize(("loss", "value"), [("logistic", 0), ("logistic", 1), ("poisson", 0), ("poisson", 7)])
def test_constant_entries(loss, value):
    assert_allclose(rf.complete(given(0 * M + value)[:60, :50], loss=loss).to_dense(), value, atol=0.02)


@pytest.mark.parametrize(
    ("likelihood", "loss"),
    [
        (Logistic(0.3), lambda y, t: np.logaddexp(0, t) - y * t),
        (Poisson(0.3), lambda y, t: np.exp(t) - y * t),
        (Poisson(0.3, 0.5), lambda y, t: (y + 2) * np.log(2 + np.exp(t)) - y * t),
    ],
)
def test_working_values_have_the_gradient_of_the_loss(likelihood, loss):
    values, predictions = (grid.ravel() for grid in np.meshgrid([0, 0.2, 1.0], np.linspace(-9, 9, 61)))
    working, weights = likelihood(values, predictions)
    slope = (loss(values, predictions + 0.3 + 1e-5) - loss(values, predictions + 0.3 - 1e-5)) / 2e-5
    assert weights.min() > 0
    assert_allclose(weights * (predictions - working), slope, rtol=1e-4, atol=1e-8)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights": [[1, 1], [-2, 1]]}, r"weights\[1, 0\] is -2"),
        ({"weights": [[1, np.nan], [1, 1]]}, r"weights\[0, 1\] is missing"),
        ({"weights": [[np.inf, 1], [1, 1]]}, r"weights\[0, 0\] is inf"),
        ({"weights": scipy.sparse.eye_array(2, format="csr")}, r"weights\[0, 1\] is missing"),
        ({"weights": np.zeros((2, 2))}, "nothing to fit"),
        ({"weights": np.ones((2, 3))}, r"shape of X, \(2, 2\)"),
        ({"loss": "logistic"}, r"X\[0, 1\] is 2, but loss='logistic'"),
        ({"loss": "poisson"}, r"X\[1, 0\] is -1, but loss='poisson'"),
        ({"loss": "huber"}, "logistic"),
        ({"loss": "poisson", "method": "scaled_gd"}, "method='auto'"),
    ],
)
def test_bad_input_is_named(settings, message):
    with pytest.raises(rf.InputError, match=message):
        rf.complete(np.array([[0, 2], [-1, np.nan]]), **settings)


def settled(X, **assumptions):
    solver = LearnedDamping(as_entries(X).backend(), max_rank=10, seed=0, assumptions=Assumptions(**assumptions))
    while not solver.step().stop_reason:
        pass
    return solver.estimate()


def test_a_fixed_noise_sets_the_shrinkage():
    estimates = [settled(given(M + 0.1 * (NOISY - M) / SPREAD), noise=noise) for noise in (0.1, 3)]
    sizes = [np.std(estimate.left @ estimate.right.T) / np.std(M) for estimate in estimates]
    assert [estimate.noise for estimate in estimates] == pytest.approx([0.1, 3])
    assert sizes[1] < 0.95 < 0.99 < sizes[0]


def test_features_predict_a_row_without_entries():
    rng = np.random.default_rng(3)
    features = rng.standard_normal((300, 12))
    truth = (features[:, :2] + 0.2 * rng.standard_normal((300, 2))) @ rng.standard_normal((2, 200))
    X = given(truth + 0.3 * rng.standard_normal(truth.shape))
    X[:20] = np.nan
    estimate = settled(X, features=(features, None))
    assert np.std(estimate.left[:20] @ estimate.right.T - truth[:20]) < 0.25 * np.std(truth)
