"""Mixtures, forests and levels: their mathematics, and what they gain."""

import numpy as np
import pandas as pd
import pytest
import scipy.special
import scipy.stats
from sklearn.impute import KNNImputer
from support.tables import hide, planted_table, rms

from rankfold import LowRankImputer
from rankfold.tables.forest import Forest
from rankfold.tables.mixture import MixedRows, Mixture


def curved(n=1000, seed=0):
    rng = np.random.default_rng(seed)
    return np.sin(rng.uniform(0, 6, (n, 1)) * np.arange(1, 7)) + rng.normal(0, 0.05, (n, 6))


@pytest.mark.parametrize(("k", "p"), [(1, 3), (5, 18), (21, 7)])
def test_a_mixture_conditions_and_sums_as_the_textbook_does(k, p):
    rng = np.random.default_rng(0)
    roots, means, counts = rng.standard_normal((k, p, 3 * p)), rng.normal(0, 0.4, (k, p)), rng.uniform(1, 3, k)
    covariances, scores = roots @ roots.mT / (3 * p), hide(rng.standard_normal((40, p)), 0.4)
    scores[0], scores[1] = np.nan, 0.5
    logs, filled, spreads = np.empty((40, k)), np.empty((40, k, p)), np.zeros((40, k, p, p))
    for t, part in np.ndindex(40, k):
        gaps, mean, covariance = np.isnan(scores[t]), means[part], covariances[part]
        seen, across = covariance[~gaps][:, ~gaps], covariance[~gaps][:, gaps]
        density = scipy.stats.multivariate_normal.logpdf(scores[t, ~gaps], mean[~gaps], seen) if len(seen) else 0
        logs[t, part], filled[t, part] = np.log(counts[part]) + density, scores[t]
        filled[t, part, gaps] = mean[gaps] + (scores[t] - mean)[~gaps] @ np.linalg.solve(seen, across)
        spreads[t, part][np.ix_(gaps, gaps)] = covariance[gaps][:, gaps] - across.T @ np.linalg.solve(seen, across)
    shares = scipy.special.softmax(logs, 1)
    mean = np.einsum("tk,tkp->tp", shares, filled)
    variance = np.einsum("tk,tkp->tp", shares, spreads.diagonal(0, 2, 3) + (filled - mean[:, None]) ** 2)

    model, rows = Mixture(counts, means, covariances, [], []), MixedRows.of(scores, [], [])
    found, moments, gaps = model.forecast(rows), model.moments(rows), np.isnan(scores)
    np.testing.assert_allclose([found.mean, found.variance], [mean[gaps], variance[gaps]], atol=1e-4)
    shares *= shares > 0.01
    offsets = filled - moments.means
    scatters = np.einsum("tk,tkpq->kpq", shares, spreads + offsets[..., None] * offsets[:, :, None])
    np.testing.assert_allclose(moments.counts, shares.sum(0), atol=2e-3)
    np.testing.assert_allclose(np.einsum("tk,tkp->kp", shares, offsets), 0, atol=0.01)
    np.testing.assert_allclose(moments.scatters, scatters, atol=0.02)


def test_curves_are_filled_better_than_by_neighbours_and_each_row_alone():
    truth = curved()
    given, gaps = hide(truth), np.isnan(hide(truth))
    imputer = LowRankImputer(n_threads=1).fit(given)
    filled, (low, high) = imputer.transform(given), imputer.interval(given)
    assert imputer.validation_.uses_mixtures
    assert rms((filled - truth)[gaps]) < 0.8 * rms((KNNImputer().fit_transform(given) - truth)[gaps])
    assert 0.87 < ((low <= truth) & (truth <= high))[gaps].mean() < 0.95
    np.testing.assert_allclose([imputer.transform(row[None])[0] for row in given[:20]], filled[:20], atol=1e-5)
    np.testing.assert_array_equal(LowRankImputer(n_threads=3).fit_transform(given), filled)


@pytest.mark.parametrize("seed", range(3))
def test_a_linear_table_gets_no_mixtures(seed):
    assert not LowRankImputer().fit(hide(planted_table(1500, 12, seed=seed))).validation_.uses_mixtures


def test_a_forest_finds_crooked_borders_and_refuses_a_broken_tree():
    rng = np.random.default_rng(0)
    inputs, later = rng.uniform(-1, 1, (2, 1500, 4))
    labels, truth = ((x[:, 0] * x[:, 1] > 0) + 2 * (x[:, 2] > 0.7) for x in (inputs, later))
    forest = Forest.of(inputs, labels, 4, 32, rng)
    assert np.mean(forest.probabilities(later).argmax(1) == truth) > 0.92
    np.testing.assert_allclose(forest.probabilities(later).sum(1), 1, atol=1e-6)
    with pytest.raises(ValueError, match="leads out"):
        Forest(4, forest.roots, forest.feature, forest.threshold, forest.child + 1, forest.shares)


def test_the_probabilities_of_levels_are_near_those_of_bayes_rule():
    rng, shares, centres = np.random.default_rng(0), np.array([0.6, 0.3, 0.1]), np.array([[0, 0], [1.5, 0], [0, 2]])
    codes = rng.choice(3, 3000, p=shares)
    numbers, gaps = centres[codes] + rng.standard_normal((3000, 2)), rng.random(3000) < 0.2
    frame = pd.DataFrame(numbers, columns=["x", "y"]).assign(
        kind=pd.Categorical.from_codes(np.where(gaps, -1, codes), list("abc"))
    )
    imputer = LowRankImputer().fit(frame)
    best = scipy.special.softmax(np.log(shares) - ((numbers[:, None] - centres) ** 2).sum(2) / 2, 1)[gaps]
    assert np.abs(imputer.probabilities(frame)["kind"].to_numpy()[gaps] - best).mean() < 0.035
    assert imputer.validation_.wrong.overall == pytest.approx(1 - best.max(1).mean(), abs=0.07)
    assert imputer.validation_.wrong_mode.overall == pytest.approx(0.4, abs=0.08)


def test_a_number_that_a_complete_category_fixes_is_filled_to_its_noise():
    rng = np.random.default_rng(1)
    codes, gaps = rng.integers(3, size=400), rng.random(400) < 0.15
    mass = np.array([9, 4, 30])[codes] + rng.normal(0, 0.5, 400)
    frame = pd.DataFrame(planted_table(400, 4)).add_prefix("x")
    frame = frame.assign(breed=np.array(list("abc"))[codes], mass=np.where(gaps, np.nan, mass))
    assert rms((LowRankImputer().fit_transform(frame).mass - mass)[gaps]) < 0.65


@pytest.mark.parametrize(("effect", "limit"), [(0, 1.02), (1, 0.85)])
def test_a_thousand_levels_help_if_they_can_and_never_harm(effect, limit):
    rng = np.random.default_rng(0)
    codes = rng.integers(1000, size=3000)
    truth = planted_table(3000, 5) + effect * rng.standard_normal((1000, 5))[codes]
    numbers = pd.DataFrame(hide(truth, 0.15)).add_prefix("x")
    with_levels = LowRankImputer().fit_transform(numbers.assign(shop=pd.Categorical(codes)))[numbers.columns]
    assert rms(with_levels - truth) < limit * rms(LowRankImputer().fit_transform(numbers) - truth)


@pytest.mark.parametrize("seed", range(6))
def test_intensities_get_a_log_scale_whatever_the_seed(seed):
    rng = np.random.default_rng(seed)
    truth = 2 ** (rng.normal(25, 2.5, (600, 1)) + rng.normal(0, 0.4, (600, 6)))
    imputer, gaps = LowRankImputer(random_state=seed), np.isnan(hide(truth))
    filled = imputer.fit_transform(hide(truth))
    assert len(imputer.validation_.log_columns) == 6
    assert rms(np.log2(filled / truth)[gaps]) < 0.65


@pytest.mark.parametrize("linear_in_its_logarithm", [False, True])
def test_a_skewed_covariate_takes_the_scale_on_which_the_outcome_is_linear(linear_in_its_logarithm):
    for seed in range(12):
        logs, z, noise = np.random.default_rng(seed).standard_normal((3, 300))
        y = (logs if linear_in_its_logarithm else np.exp(logs)) + z + noise
        given = np.c_[hide(np.exp(logs)[:, None], 0.3), z, y]
        assert (0 in LowRankImputer(random_state=seed).fit(given).validation_.log_columns) == linear_in_its_logarithm


def test_the_seed_does_not_settle_a_close_choice_of_scale():
    given = hide(np.random.default_rng(0).lognormal(size=(200, 4)))
    assert len({tuple(LowRankImputer(random_state=seed).fit(given).validation_.log_columns) for seed in range(8)}) == 1


@pytest.mark.filterwarnings("ignore:Kept, but")
def test_fills_among_positives_are_positive():
    truth = np.abs(planted_table(300, 4, rank=1, noise=0.05) + 4 * planted_table(300, 4, rank=1, noise=0).std(0))
    imputer = LowRankImputer().fit(hide(truth))
    far = np.c_[np.full(2, np.nan), [[-50, -50, -50], [50, 50, 50]]]
    assert min(part[:, 0].min() for part in (imputer.transform(far), *imputer.interval(far))) > 0
