"""Values that are missing because they are low: stated limits, and floors that the data show."""

import numpy as np
import pytest
import scipy.stats
from scipy.special import ndtr
from support.tables import hide, planted_table, rms

from rankfold import LowRankImputer
from rankfold.schema.kinds import Censored
from rankfold.tables.censoring import NO_FLOORS, CellLimits, plugged
from rankfold.tables.gaussian import GaussianModel
from rankfold.tables.model import fit_table

pytestmark = pytest.mark.filterwarnings("ignore:The gaps appear")


def related(n=800, p=6, noise=0.6, seed=0):
    rng = np.random.default_rng(seed)
    return rng.standard_normal((n, 1)) + noise * rng.standard_normal((n, p))


def lost_when_low(values, seed=1):
    edge = (np.quantile(values, 0.2, axis=0) - values) / (0.3 * values.std(0))
    return np.random.default_rng(seed).random(values.shape) < ndtr(edge)


@pytest.mark.parametrize(
    ("low", "high", "softness", "background"),
    [(-np.inf, 0.3, 0, 0), (2, np.inf, 0, 0), (-1, 0.5, 0, 0), (-np.inf, -7, 0, 0), (-np.inf, -1, 0.4, 0.05)],
)
def test_a_limit_tilts_a_gaussian_as_quadrature_does(low, high, softness, background):
    grid, width = np.linspace(-14, 14, 280_001), softness or 1e-9
    chance = background + (1 - background) * (ndtr((high - grid) / width) - ndtr((low - grid) / width))
    weights = scipy.stats.norm.pdf(grid, 0.5, 1.2) * chance
    mean = np.average(grid, weights=weights)
    found = CellLimits(*np.array([[low], [high], [softness], [background]])).tilted(np.array([0.5]), np.array([1.44]))
    np.testing.assert_allclose(np.ravel(found), [mean, np.average((grid - mean) ** 2, weights=weights)], atol=1e-3)


def test_several_limits_in_a_row_act_together():
    covariance = 0.3 * np.eye(4) + 0.7
    rest = np.random.default_rng(0).multivariate_normal(np.full(3, 0.35), covariance[1:, 1:] - 0.49, 400_000)
    inside = rest[(rest[:, :2] < -0.5).all(1)]
    limits = CellLimits(np.full(3, -np.inf), np.array([-0.5, -0.5, np.inf]), np.zeros(3), np.zeros(3))
    row = np.array([[0.5, np.nan, np.nan, np.nan]])
    found = plugged(GaussianModel(np.zeros(4), covariance, 1e9), row, limits, NO_FLOORS)[1]
    np.testing.assert_allclose(found, [inside.mean(0), inside.var(0)], atol=0.02)


def test_censored_cells_are_filled_under_their_limits_and_far_better_than_by_half():
    truth = np.exp(0.5 * planted_table(400, 5))
    given, limits = hide(truth, 0.08), np.quantile(truth, 0.3, axis=0)
    under = (given < limits) & (np.arange(5) < 3)
    given[under], (rows, cols) = np.nan, np.nonzero(under)
    known = {"censored": Censored(rows, cols, limits[cols], np.zeros(len(rows), bool))}
    model = fit_table(given, **known)
    filled, (low, high) = model.fill(given, **known), model.interval(given, **known)
    for result in (filled, low, high, *model.sample(given, 2, **known)):
        assert ((result > 0) & (result <= limits))[under].all()
    assert rms((filled - truth)[under]) < 0.5 * rms((limits / 2 - truth)[under])
    assert ((low <= truth) & (truth <= high))[under].mean() > 0.85


def test_gaps_under_a_floor_are_filled_low_and_their_error_is_not_vouched_for():
    truth = related()
    gaps = lost_when_low(truth)
    imputer = LowRankImputer().fit(given := np.where(gaps, np.nan, truth))
    found, (low, high) = imputer.validation_, imputer.interval(given)
    assert found.floor_columns.tolist() == found.unchecked_columns.tolist() == list(range(6))
    assert np.isnan(found.model.overall)
    assert abs((imputer.transform(given) - truth)[gaps].mean()) < 0.1
    assert ((low <= truth) & (truth <= high))[gaps].mean() > 0.8


def test_a_fall_through_the_floor_in_one_group_of_columns_survives():
    truth = 25 + 2 * related(1200, 8, 0.15)
    truth[:50] = 26 + 0.3 * related(50, 8, 1) - 7 * (np.arange(8) >= 4)
    given = np.where(truth + np.random.default_rng(1).normal(0, 0.4, truth.shape) < 22, np.nan, truth)
    filled = LowRankImputer().fit_transform(given[np.isnan(given).sum(1) < 6])[:50]
    assert filled[:, :4].mean() - filled[:, 4:].mean() > 3.5


def proteome(samples):
    """Log intensities of 900 proteins, of which the first 30 fall by 7 in half of the samples."""
    rng = np.random.default_rng(0)
    levels = np.r_[np.full(30, 26), rng.normal(25, 2, 870)]
    truth = levels + planted_table(samples, 900, noise=1) / 4
    truth[samples // 2 :, :30] -= 7
    return truth, rng


@pytest.mark.parametrize(("samples", "as_logs"), [(8, True), (12, False), (40, True)])
def test_a_floor_is_found_under_a_few_samples_laid_out_as_rows(samples, as_logs):
    truth, rng = proteome(samples)
    gaps = (truth + rng.normal(0, 0.4, truth.shape) < 23) | (rng.random(truth.shape) < 0.01)
    truth, gaps = truth[:, (~gaps).sum(0) > 1], gaps[:, (~gaps).sum(0) > 1]
    filled = LowRankImputer().fit_transform(np.where(gaps, np.nan, truth if as_logs else 2**truth))
    filled = filled if as_logs else np.log2(filled)
    assert filled[: samples // 2, :30].mean() - filled[samples // 2 :, :30].mean() > 2.3
    assert abs((filled - truth)[:, 30:][gaps[:, 30:]].mean()) < 0.25


@pytest.mark.parametrize("cause", ["chance", "another column", "a whole panel"])
def test_a_wide_tables_gaps_with_another_cause_are_not_taken_for_a_floor(cause):
    truth, rng = proteome(20)
    driver, is_low = truth[:, -1:] + rng.normal(0, 0.1, truth.shape), truth.mean(0) < 24
    gaps = (rng.random(truth.shape) < 0.05) | {
        "chance": rng.random(truth.shape) < 0.4 * rng.random(900),
        "another column": (driver < np.quantile(driver, 0.3)) & is_low,
        "a whole panel": (np.arange(20)[:, None] < 7) & is_low,
    }[cause]
    assert not len(LowRankImputer().fit(np.where(gaps, np.nan, truth)).validation_.floor_columns)


@pytest.mark.parametrize("cause", ["another column", "the sum of the others", "each its neighbour", "a whole panel"])
def test_gaps_with_another_cause_are_not_taken_for_a_floor(cause):
    truth, first = related(), np.arange(6) < 1
    gaps = {
        "another column": lost_when_low(truth[:, 5:]) & (np.arange(6) < 3),
        "the sum of the others": lost_when_low(truth[:, 1:].sum(1, keepdims=True)) & first,
        "each its neighbour": np.roll(lost_when_low(truth), 1, axis=1),
        "a whole panel": (np.arange(800)[:, None] % 10 == 0) & (np.arange(6) < 3),
    }[cause]
    assert not len(LowRankImputer().fit(np.where(gaps, np.nan, truth)).validation_.floor_columns)
