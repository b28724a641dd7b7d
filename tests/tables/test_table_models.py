"""The mathematics of table filling against independent answers, and its accuracy on planted tables."""

import numpy as np
import pandas as pd
import pytest
from support.tables import hide, planted_series, planted_table, rms

from rankfold import InputError, LowRankImputer
from rankfold.kernels.cpu.conditional import condition, condition_rows
from rankfold.tables import blocks
from rankfold.tables.calibration import Calibration
from rankfold.tables.factors import Factors
from rankfold.tables.gaussian import GaussianModel, _damping_shape
from rankfold.tables.holdout import hold_out, sample_columns
from rankfold.tables.interpolation import NearestObserved
from rankfold.tables.order import row_order


def random_covariance(size, rng):
    root = rng.standard_normal((size, 2 * size))
    return root @ root.T / size


def conditioned(covariance, values):
    """The textbook mean and covariance of a centred vector's missing elements."""
    gaps = np.isnan(values)
    gain = np.linalg.solve(covariance[~gaps][:, ~gaps], covariance[~gaps][:, gaps]).T
    return gain @ values[~gaps], covariance[gaps][:, gaps] - gain @ covariance[~gaps][:, gaps]


def error(given, truth, **settings):
    return rms((LowRankImputer(**settings).fit_transform(given) - truth)[np.isnan(given)])


def coverage(imputer, given, truth, level=0.9):
    low, high = imputer.interval(given, level=level)
    return np.ma.array((low <= truth) & (truth <= high), mask=~np.isnan(given))


@pytest.mark.parametrize(("p", "lags", "share"), [(21, 0, 0.6), (1, 9, 0.5), (7, 2, 0.4), (5, 1, 1.0), (3, 2, 0.0)])
def test_the_kernel_matches_dense_algebra(p, lags, share):
    rng, n, size = np.random.default_rng(0), 30, (lags + 1) * p
    missing, depth = rng.random((n, p)) < share, np.minimum(np.arange(n) % 17, lags)
    forms, joint = np.zeros((lags + 1, size, size)), np.zeros(((n + lags) * p,) * 2)
    for level, form in enumerate(forms):
        form[-(level + 1) * p :, -(level + 1) * p :] = random_covariance((level + 1) * p, rng)
    for t in range(n):
        joint[t * p : t * p + size, t * p : t * p + size] += forms[depth[t]]
    cells = lags * p + np.flatnonzero(missing)
    precision, rhs, noise = joint[np.ix_(cells, cells)], *rng.standard_normal((2, len(cells)))
    covariance = np.zeros_like(joint)
    covariance[np.ix_(cells, cells)] = np.linalg.inv(precision)
    draw, variance, scatter = rhs.copy(), np.empty(len(cells)), np.zeros((size, size))
    condition(missing, depth, forms, draw, noise, variance, scatter)
    expected = np.linalg.solve(precision, rhs) + np.linalg.solve(np.linalg.cholesky(precision).T, noise)
    windows = sum(covariance[t * p : t * p + size, t * p : t * p + size] for t in np.flatnonzero(depth == lags))
    np.testing.assert_allclose(draw, expected, atol=1e-10)
    np.testing.assert_allclose(variance, np.diag(covariance)[cells], atol=1e-10)
    np.testing.assert_allclose(scatter, np.triu(windows), atol=1e-10)


@pytest.mark.parametrize(("n", "p"), [(1, 1), (37, 21), (8, 5)])
def test_the_kernel_for_rows_matches_dense_algebra(n, p):
    rng = np.random.default_rng(0)
    missing, precision = rng.random((n, p)) < np.linspace(1, 0, n)[:, None], random_covariance(p, rng)
    rhs, start = rng.standard_normal(missing.sum()), np.r_[0, missing.sum(1).cumsum()]
    extra = rng.random(len(rhs))
    mean, variance, scatter, total = rhs.copy(), np.empty(len(rhs)), *np.zeros((2, p, p))
    condition_rows(np.flatnonzero(missing) % p, start, precision, extra, mean, variance, scatter)
    for gaps, cells in zip(missing, map(slice, start, start[1:]), strict=True):
        covariance = np.linalg.inv(precision[np.ix_(gaps, gaps)] + np.diag(extra[cells]))
        total[np.ix_(gaps, gaps)] += covariance
        np.testing.assert_allclose([mean[cells], variance[cells]], [covariance @ rhs[cells], np.diag(covariance)])
    np.testing.assert_allclose(scatter, np.triu(total), atol=1e-10)


@pytest.mark.parametrize("time_series", [False, True])
def test_exact_relations_survive_rows_with_hardly_any_value(time_series):
    truth = planted_table(600, 30, rank=4, noise=0).cumsum(0)
    given = hide(truth, 0.1)
    given[::150, 2:] = np.nan
    misses = LowRankImputer(time_series=time_series).fit_transform(given) - truth
    assert rms(np.delete(misses, slice(None, None, 150), 0)) < 1e-3 * rms(truth)


@pytest.mark.parametrize("kind", ["gaussian", "factors"])
def test_row_models_give_the_conditional_distribution(kind):
    rng = np.random.default_rng(0)
    mean, noise, loadings = rng.standard_normal(9), rng.uniform(0.2, 1, 9), rng.standard_normal((9, 3))
    covariance = np.outer(noise, noise) * (loadings @ loadings.T + np.eye(9))
    model = GaussianModel(mean, covariance, 1e9) if kind == "gaussian" else Factors(mean, noise, loadings, np.zeros(3))
    scores = hide(rng.standard_normal((20, 9)), 0.5)
    answers = [conditioned(covariance, row - mean) for row in scores]
    prediction = model.predict(scores, None)
    np.testing.assert_allclose(
        prediction.mean - mean[np.nonzero(np.isnan(scores))[1]], np.hstack([a for a, _ in answers])
    )
    np.testing.assert_allclose(prediction.variance, np.hstack([np.diag(b) for _, b in answers]))
    draws, spread = (
        model.scatter(scores[:1].repeat(4000, 0), None, rng).reshape(4000, -1),
        np.diag(answers[0][1]) ** 0.5,
    )
    np.testing.assert_allclose(np.cov(draws.T), answers[0][1] / np.outer(spread, spread), atol=0.08)


def test_a_window_model_is_exact_for_an_autoregression_with_skipped_times(monkeypatch):
    rng = np.random.default_rng(0)
    times, across = np.cumsum(rng.choice([1, 1, 1, 3], 300)), random_covariance(2, rng)

    def covariance(moments):
        return np.kron(0.8 ** np.abs(moments[:, None] - moments), across)

    scores, model = hide(rng.standard_normal((300, 2)), 0.4), GaussianModel(np.zeros(2), covariance(np.arange(3)), 1e9)
    mean, posterior = conditioned(covariance(times), scores.ravel())
    for stretch in (2048, 130):  # whole, and cut into overlapping blocks
        monkeypatch.setattr(blocks, "_LEAST_STRETCH", stretch)
        monkeypatch.setattr(blocks, "_BLOCK_CELLS", 1)
        np.testing.assert_allclose(model.predict(scores, row_order(300, times)), [mean, np.diag(posterior)], atol=1e-9)


def test_interpolation_is_linear_in_time_and_stays_within_a_series():
    rng = np.random.default_rng(0)
    times, groups = np.sort(rng.random(60)), np.arange(60) // 30
    given = hide(rng.standard_normal((60, 3)), 0.4)
    expected = given.copy()
    for rows in (slice(30), slice(30, 60)):
        for column in expected[rows].T:
            column[:] = np.interp(times[rows], times[rows][~np.isnan(column)], column[~np.isnan(column)])
    lines = NearestObserved.of(np.isnan(given), row_order(60, times, groups)).interpolate(given)
    np.testing.assert_allclose(lines, expected[np.isnan(given)], atol=1e-6)


def test_hidden_cells_are_shaped_like_the_gaps():
    missing = np.isnan(hide(np.zeros((6000, 1)), 0.1, run=12)).repeat(4, 1)
    hidden = hold_out(missing, np.random.default_rng(0))
    assert not (hidden & missing).any()
    assert hidden.sum() / np.count_nonzero(hidden[1:] & ~hidden[:-1]) > 9
    np.testing.assert_array_equal(hidden.any(1), hidden.all(1))


def test_a_long_table_is_sampled_without_losing_a_rare_column():
    truth = planted_table(200_000, 4, rank=1, noise=0.05)
    given = truth.copy()
    given[:123_456, 3] = given[123_500:, 3] = np.nan
    imputer = LowRankImputer().fit(given)
    assert imputer.validation_.held_out.sum() < 0.03 * truth.size
    assert rms((imputer.transform(given[:1000]) - truth[:1000])[:, 3]) < 0.1


def test_a_wide_table_is_sampled_without_losing_a_rare_row():
    missing = np.zeros((10, 40_000), bool)
    missing[2, 44:] = True
    kept = sample_columns(missing, np.random.default_rng(0))
    assert 1300 < len(kept) < 1800
    assert np.count_nonzero(~missing[2, kept]) == 44
    assert sample_columns(missing[:, :2000], np.random.default_rng(0)) is None


@pytest.mark.parametrize("case", ["plain", "uneven noise", "skewed", "exact"])
def test_a_sample_of_columns_fills_as_well_as_all_of_them(case, monkeypatch):
    truth = planted_table(40, 5000, rank=4, noise=0)
    rng = np.random.default_rng(3)
    truth += {"uneven noise": rng.lognormal(-1, 0.7, 5000), "exact": 0}.get(case, 0.3) * rng.normal(size=truth.shape)
    truth = np.exp(truth / 2) if case == "skewed" else truth
    given = hide(truth)
    given[:, 7] = 1.0
    imputer = LowRankImputer().fit(given)
    found = imputer.validation_
    monkeypatch.setattr("rankfold.tables.model.sample_columns", lambda *_: None)
    whole = LowRankImputer().fit(given)
    ours, theirs = (
        rms(((model.transform(given) - truth) / truth.std(0))[np.isnan(given)]) for model in (imputer, whole)
    )
    assert found.held_out.sum() < whole.validation_.held_out.sum() / 2
    assert ours < 1.02 * theirs + 1e-4
    assert coverage(imputer, given, truth, 0.9).mean() == pytest.approx(0.9, abs=0.03)
    assert found.model.overall == pytest.approx(ours, rel=0.15, abs=1e-4)
    assert (len(found.log_columns) > 3000) == (case == "skewed")
    np.testing.assert_allclose(found.deviations, np.nanstd(given, 0))


def test_a_wide_series_is_validated_in_all_its_columns():
    walks = np.random.default_rng(0).standard_normal((100, 5200)).cumsum(0)
    found = LowRankImputer(time_series="auto").fit(hide(walks)).validation_
    assert found.uses_row_order
    assert np.mean(found.held_out > 0) > 0.7


def test_a_wide_table_of_noise_is_filled_with_its_means_in_silence(capfd):
    given = hide(np.random.default_rng(0).standard_normal((30, 8000)))
    imputer = LowRankImputer()
    assert rms((imputer.fit_transform(given) - np.nanmean(given, 0))[np.isnan(given)]) < 0.1
    assert imputer.rank_ == 0
    assert capfd.readouterr() == ("", "")


def test_a_wide_fit_can_be_stopped_at_once():
    given = hide(planted_table(20, 4000))
    assert np.isfinite(LowRankImputer(callback=lambda _: True).fit(given).interval(given)).all()


@pytest.mark.parametrize("level", [0.5, 0.9, 0.99])
def test_calibration_finds_the_quantiles_of_heavy_tails(level):
    errors, cols = np.random.default_rng(0).laplace(size=40_000), np.arange(40_000) % 2
    found = Calibration.of(errors * (1 + 4 * cols), cols, np.arange(40_000), 2)
    np.testing.assert_allclose(found.half_width(level) * found.widths, -np.log(1 - level) * np.array([1, 5]), rtol=0.05)


@pytest.mark.parametrize(("n", "p", "slack"), [(2000, 12, 1.02), (150, 80, 1.1), (60, 600, 1.12), (25, 8, 1.35)])
def test_fills_come_close_to_those_of_the_true_model_with_unequal_noise(n, p, slack):
    rng = np.random.default_rng(0)
    loadings, noise = rng.standard_normal((p, 3)), np.geomspace(0.1, 2, p)
    truth = rng.standard_normal((n, 3)) @ loadings.T + noise * rng.standard_normal((n, p))
    given = hide(truth)
    best = Factors(np.zeros(p), noise, loadings / noise[:, None], np.zeros(3)).predict(given, None).mean
    assert error(given, truth) < slack * rms(best - truth[np.isnan(given)])


@pytest.mark.parametrize(("shape", "limit"), [((300, 30), 1e-5), ((40, 400), 1e-3)])
def test_an_exact_table_is_recovered_with_its_rank(shape, limit):
    truth = planted_table(*shape, rank=3, noise=0)
    imputer = LowRankImputer().fit(hide(truth))
    assert rms(imputer.transform(hide(truth)) - truth) < limit
    assert imputer.rank_ == 3


def test_unrelated_columns_get_about_their_means():
    truth = np.random.default_rng(0).standard_normal((200, 20))
    assert error(hide(truth), truth) < 1.04 * rms(truth[np.isnan(hide(truth))])


def test_a_log_scale_is_used_only_where_it_makes_the_columns_more_nearly_linear():
    products = np.exp(0.7 * planted_table(1500, 10, noise=0.1))
    assert error(hide(products), products) < 0.6 * error(hide(products), products, log_scale=False)
    rng = np.random.default_rng(0)
    sums = rng.lognormal(size=(1500, 3)) @ rng.random((3, 10)) + 0.01 * rng.random((1500, 10))
    assert not len(LowRankImputer().fit(hide(sums)).validation_.log_columns)


@pytest.mark.parametrize(
    ("n", "p", "run", "share"), [(2000, 1, 3, 1.04), (2000, 5, 1, 0.9), (2000, 5, 10, 0.9), (150, 300, 3, 1)]
)
def test_a_series_is_filled_at_least_as_well_as_by_rows_or_by_lines(n, p, run, share):
    """For one autoregression alone, a line is all but the best there is."""
    truth = planted_series(n, p)
    given = hide(truth, run=run)
    given[50::50] = np.nan
    lines = pd.DataFrame(given).interpolate(limit_direction="both").to_numpy()
    rival = min(error(given, truth), rms((lines - truth)[np.isnan(given)]))
    assert error(given, truth, time_series=True) < share * rival


def test_a_lone_seasonal_series_keeps_its_cycle_across_outages():
    truth = np.sin(np.arange(3000) * np.pi / 12)[:, None] + 0.1 * np.random.default_rng(0).standard_normal((3000, 1))
    assert error(hide(truth, 0.1, run=24), truth, time_series=True) < 0.15


def test_auto_uses_row_order_only_where_it_tells():
    given = hide(planted_series(400, 5))
    assert LowRankImputer(time_series="auto").fit(given).validation_.uses_row_order
    for seed in range(8):
        shuffled = np.random.default_rng(seed).permutation(given)
        assert not LowRankImputer(time_series="auto").fit(shuffled).validation_.uses_row_order


def test_a_time_column_or_index_gives_the_order_and_the_spacing():
    rng = np.random.default_rng(0)
    kept = np.flatnonzero(rng.random(4000) < 0.4)
    truth = np.sin(kept[:, None] / [15, 23])
    given, when = hide(truth), pd.Timestamp("2024-03-01", tz="Europe/Rome") + pd.to_timedelta(kept, "min")
    frame = pd.DataFrame(given, columns=["a", "b"]).assign(when=when).sample(frac=1, random_state=0)
    by_column = LowRankImputer(time_series=True, time_column="when").fit_transform(frame)
    pd.testing.assert_frame_equal(
        by_column.set_index("when"), LowRankImputer(time_series=True).fit_transform(frame.set_index("when"))
    )
    misses = (by_column.sort_index()[["a", "b"]].to_numpy() - truth)[np.isnan(given)]
    assert rms(misses) < 0.5 * error(given, truth, time_series=True)


def test_each_series_is_filled_alone_even_at_repeated_times():
    given = np.vstack([hide(planted_series(2500, 3, seed=seed), run=4, seed=seed) + 5 * seed for seed in (0, 1)])
    frame = pd.DataFrame(given).assign(site=np.repeat(["7", "007"], 2500), tick=np.tile(np.arange(2500) // 2, 2))
    frame = frame.rename(columns=str).sort_values("tick", kind="stable")
    imputer = LowRankImputer(time_series=True, time_column="tick", group_column="site").fit(frame)
    together = imputer.transform(frame)
    pd.testing.assert_frame_equal(together.where(frame.notna()), frame)
    for _, site in frame.groupby("site"):
        pd.testing.assert_frame_equal(imputer.transform(site), together.loc[site.index], atol=1e-9)


@pytest.mark.parametrize("case", ["tall", "heavy tails", "skewed", "wide", "outages"])
def test_intervals_cover_as_stated(case):
    truth = {"wide": planted_table(50, 800), "outages": planted_series(8000, 8)}.get(case, planted_table(4000, 10))
    if case == "heavy tails":
        truth = truth + np.random.default_rng(2).standard_t(2, truth.shape)
    truth = np.exp(truth) if case == "skewed" else truth
    given = hide(truth, run=12 if case == "outages" else 1)
    imputer = LowRankImputer(time_series=case == "outages").fit(given)
    for level in (0.5, 0.9):
        assert coverage(imputer, given, truth, level).mean() == pytest.approx(level, abs=0.035)
        assert imputer.validation_.coverage[level] == pytest.approx(level, abs=0.035)


def test_intervals_are_wider_where_less_is_known():
    truth = planted_table(3000, 8, noise=np.geomspace(0.1, 2, 8))
    imputer = LowRankImputer().fit(hide(truth))
    np.testing.assert_allclose(coverage(imputer, hide(truth), truth).mean(0), 0.9, atol=0.06)
    low, high = imputer.interval(np.where(np.tri(8, dtype=bool), np.nan, truth[:8]))
    assert (np.diff((high - low)[:, 0]) > 0).all()
    series = planted_series(2000, 3)
    imputer = LowRankImputer(time_series=True).fit(hide(series, run=8))
    series[100:121] = np.nan
    low, high = imputer.interval(series)
    assert ((high - low)[110] > 1.5 * (high - low)[[100, 120]]).all()


def test_multiple_imputations_give_valid_inference_by_rubins_rules():
    """For a slope, with half of the outcomes missing more often where the predictor is high."""
    inside = []
    for seed in range(150):
        rng = np.random.default_rng(seed)
        x = rng.standard_normal(300)
        y = np.where(x + rng.normal(0, 3, 300) > 0, np.nan, 0.6 * x + 0.8 * rng.standard_normal(300))
        copies = LowRankImputer().fit(np.c_[x, y]).sample(np.c_[x, y], 10, random_state=seed)
        fits = [np.polyfit(*copy.T, 1, cov=True) for copy in copies]
        slopes, within = [fit[0] for fit, _ in fits], np.mean([covariance[0, 0] for _, covariance in fits])
        inside.append(abs(np.mean(slopes) - 0.6) < 2 * np.sqrt(within + 1.1 * np.var(slopes, ddof=1)))
    assert np.mean(inside) > 0.85


def test_draws_keep_the_spread_and_smoothness_that_fills_lose():
    truth = planted_series(4000, 2)
    given = hide(truth, 0.3, run=20)
    imputer = LowRankImputer(time_series=True).fit(given)
    first, second = imputer.sample(given, 2)
    assert rms(np.diff(first, axis=0)) == pytest.approx(rms(np.diff(truth, axis=0)), rel=0.08)
    assert rms(first - second) == pytest.approx(2**0.5 * rms(imputer.transform(given) - truth), rel=0.2)
    np.testing.assert_array_equal(imputer.sample(given, 1)[0], first)


def test_a_rarely_measured_column_is_learned_from_its_few_rows():
    truth = planted_table(2000, 10, noise=0.1)
    given = truth.copy()
    given[40:, 3] = np.nan
    assert error(given, truth) < 0.16


def test_one_slip_is_flagged_kept_and_not_learned_from():
    truth = planted_table(1000, 10)
    given = hide(truth)
    given[5, :4] = np.nan, *truth[5, 1:3], 1e6
    imputer = LowRankImputer().fit(given)
    filled = imputer.transform(given)
    assert filled[5, 3] == 1e6
    assert imputer.validation_.wild_cells.tolist() == [[5, 3]]
    assert rms((filled - truth)[np.isnan(given)]) < 1.05 * error(hide(truth), truth)
    given[5] = np.nan, *(1000 * truth[5, 1:])  # a whole row is an event: it fills its own gap, and spoils no other
    filled = LowRankImputer().fit_transform(given)
    assert filled[5, 0] == pytest.approx(1000 * imputer.transform(given[5:6] / 1000)[0, 0], rel=0.1)
    assert rms((filled - truth)[6:][np.isnan(given[6:])]) < 1.05 * error(hide(truth), truth)


def test_the_rank_is_not_inflated_by_unequal_noise():
    assert LowRankImputer().fit(hide(planted_table(5000, 30, rank=4, noise=np.geomspace(0.1, 2, 30)))).rank_ == 4


def test_times_may_be_of_any_usual_type_but_not_missing():
    days = pd.Series(pd.to_datetime([0, 3, 1, 2], unit="D", utc=True))
    for times in (days, days.dt.date, days.dt.tz_convert(None), days - days[0], [5, 8, 6, 7]):
        order = row_order(4, times)
        assert (order.rows.tolist(), order.clock.tolist()) == ([0, 2, 3, 1], [0, 1, 2, 3])
    with pytest.raises(InputError, match="Row 1 has no time"):
        row_order(4, days.where(days < days[1]))


def test_a_model_of_a_complete_series_serves_later_outages():
    truth = planted_series(12_000, 6)
    imputer, given = LowRankImputer(time_series=True).fit(truth[:4000]), hide(truth[4000:], run=24)
    assert rms((imputer.transform(given) - truth[4000:])[np.isnan(given)]) < 1.1 * error(
        given, truth[4000:], time_series=True
    )
    assert coverage(imputer, given, truth[4000:]).mean() == pytest.approx(0.9, abs=0.05)


def test_only_near_twins_share_their_damping():
    rng = np.random.default_rng(0)
    table = rng.standard_normal((5000, 6))
    table[:, 1], table[:, 2], table[:, 3] = -7 * table[:, 0], table[:, 2] + table[:, 4], 0
    expected = np.eye(6)
    expected[:2, :2] = [[4, -3.7], [-3.7, 4]]
    np.testing.assert_allclose(_damping_shape(np.cov(table.T)), expected, atol=0.2)
    for rows in (2, 3, 40):  # however few the rows, it is no weaker than a share of the identity
        assert (
            np.linalg.eigvalsh(_damping_shape(np.cov(rng.standard_normal((rows, 30)).cumsum(1).T))).min() > 0.3 - 1e-9
        )


def test_outages_in_the_chlorine_table_do_not_lock_into_their_first_fills(data):
    truth = np.loadtxt(data / "chlorine" / "chlorine_1000x166.txt.gz")
    truth /= truth.std(0)
    assert np.mean([error(hide(truth, run=24, seed=seed), truth) for seed in range(4)]) < 0.19
