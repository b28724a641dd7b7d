"""Stated errors, intervals and draws hold for the table's own gaps, however those lie."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from scipy.special import expit
from support.tables import hide, planted_series, planted_table, rms

import rankfold as rf
from rankfold import LowRankImputer


def covered(truth, gaps, **settings):
    given = np.where(gaps, np.nan, truth)
    low, high = LowRankImputer(**settings).fit(given).interval(given)
    return ((low <= truth) & (truth <= high))[gaps].mean()


def drifting(seed):
    own = np.column_stack([planted_series(4000, 1, 0.995, seed=10 * seed + at + 1)[2000:] for at in range(6)])
    return planted_series(2000, 6, seed=seed) + 0.5 * own / own.std()


@pytest.mark.parametrize("time_series", [False, True])
def test_intervals_hold_after_a_sensor_stops(time_series):
    gaps = (np.arange(2000)[:, None] >= 500) & (np.arange(6) < 2)
    assert np.mean([covered(drifting(seed), gaps, time_series=time_series) for seed in range(3)]) > 0.8


def test_no_error_is_stated_far_beyond_a_drifting_sensors_last_value():
    truth = drifting(0)
    given = truth.copy()
    given[400:, 0] = given[1700:, 1] = np.nan
    imputer = LowRankImputer(time_series=True)
    real, found = rms((imputer.fit_transform(given) - truth)[1700:, 1]) / np.nanstd(given[:, 1]), imputer.validation_
    assert found.unchecked_columns.tolist() == [0]
    assert np.isnan(found.model.by_column[0])
    assert found.model.overall == found.model.by_column[1] > real / 2


def test_a_sensor_that_saw_one_season_is_filled_as_well_as_by_regression():
    rng = np.random.default_rng(0)
    season = np.sin(np.arange(400) / 64 - 2)[:, None]
    truth = 10 + 3 * season + planted_table(400, 8, rank=1, noise=0) / 4 + 0.1 * rng.standard_normal((400, 8))
    given, design = truth.copy(), np.c_[truth[:, 1:], np.ones(400)]
    given[120:, 0] = np.nan
    imputer = LowRankImputer().fit(given)
    by_hand = design @ np.linalg.lstsq(design[:120], truth[:120, 0])[0]
    misses, (low, high) = (imputer.transform(given) - truth)[120:, 0], imputer.interval(given)
    assert rms(misses) < 1.3 * rms((by_hand - truth[:, 0])[120:])
    assert rms(misses) < np.mean((high - low)[120:, 0]) / 2 < 6 * rms(misses)


def test_intervals_widen_when_the_other_sensors_show_drift_after_one_has_stopped():
    aging = np.random.default_rng(0).standard_normal((5, 8))[:, None] * (np.arange(1500)[:, None] / 500 - 1).clip(0)
    gaps = (np.arange(1500)[:, None] >= 500) & (np.arange(8) < 1)
    assert np.mean([covered(planted_table(1500, 8, rank=2, noise=0.1) + 0.4 * own, gaps) for own in aging]) > 0.75


def test_a_block_of_gaps_among_independent_rows_is_stated_as_usual():
    truth = planted_table(1000, 6)
    gaps = (np.arange(1000)[:, None] >= 300) & (np.arange(6) < 1)
    assert covered(truth, gaps) > 0.85
    assert not len(LowRankImputer().fit(np.where(gaps, np.nan, truth)).validation_.unchecked_columns)


@pytest.mark.parametrize("shuffled", [False, True])
def test_intervals_hold_where_sites_lack_columns(shuffled):
    rng = np.random.default_rng(0)
    site = rng.permutation(600) // 50 if shuffled else np.arange(600) // 50
    truth = planted_table(600, 12, noise=0.1) + 0.7 * rng.standard_normal((12, 12))[site]
    assert covered(truth, (rng.random((12, 12)) < 0.25)[site]) > 0.78


def test_intervals_hold_when_a_join_has_repeated_the_rows():
    truth = planted_table(60, 20, noise=0.5).repeat(20, 0)
    assert covered(truth, np.isnan(hide(truth, run=20))) > 0.8


def test_intervals_hold_in_joined_columns_beside_one_that_differs_in_every_row():
    rng = np.random.default_rng(0)
    subjects, visits = planted_table(120, 16, noise=0.5), rng.integers(120, size=1200)
    truth = np.c_[subjects[visits], rng.standard_normal(1200)]
    assert covered(truth, np.c_[np.isnan(hide(subjects))[visits], rng.random(1200) < 0.2]) > 0.8


def test_the_headline_counts_only_columns_with_gaps():
    truth = np.c_[planted_table(1500, 4, rank=1, noise=0.05), np.random.default_rng(5).standard_normal(1500)]
    imputer = LowRankImputer().fit(np.c_[truth[:, :4], hide(truth[:, 4:])])
    assert imputer.validation_.model.overall == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(("step", "days"), [("10min", 1), ("1h", 7)])
def test_a_lost_day_follows_the_daily_or_weekly_cycle(step, days):
    times = pd.date_range("2023-01-02", periods=4032, freq=step)
    phase = (times - times[0]) / pd.Timedelta(days=days)
    weather = 0.3 * planted_series(4032, 1)[:, 0]
    truth = 4 * np.sin(2 * np.pi * phase.to_numpy()) + weather
    lost = np.isin((times - times[0]).days, (9, 19))
    imputer = LowRankImputer(time_series=True)
    filled = imputer.fit_transform(pd.DataFrame({"load": np.where(lost, np.nan, truth)}, times))
    assert imputer.validation_.uses_cycles
    assert rms((filled.load - truth)[lost]) < weather.std()


def test_a_memory_mapped_table_is_scanned_without_a_copy(tmp_path):
    block = hide(planted_table(50_000, 12)).astype(np.float32)
    LowRankImputer().fit(block[:1000])
    np.save(tmp_path / "long.npy", np.tile(block, (40, 1)))
    mapped = np.load(tmp_path / "long.npy", mmap_mode="r")
    tracemalloc.start()
    LowRankImputer().fit(mapped)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < mapped.nbytes


# Multiple imputation


def test_pooling_follows_rubins_rules():
    found = rf.pool([[1, 5], [2, 5], [3, 5]], [[0.5, 4]] * 3)
    total, share = 0.5 + 4 / 3, 8 / 11
    np.testing.assert_allclose(found.standard_error, [total**0.5, 2])
    np.testing.assert_allclose(found.missing_information, [share, 0])
    np.testing.assert_allclose(found.high, [scipy.stats.t.ppf(0.975, 2 / share**2, 2, total**0.5), 5 + 2 * 1.959964])
    small = rf.pool([1, 2, 3], [0.5] * 3, df=10).degrees_of_freedom
    assert small == pytest.approx(1 / (share**2 / 2 + 13 / (110 * (1 - share))))
    with pytest.raises(rf.InputError, match="at least two copies"):
        rf.pool([1.0], [1.0])


@pytest.mark.parametrize("kind", ["normal", "yes or no", "text", "log-normal", "log-normal and related"])
def test_pooled_slopes_are_unbiased_when_a_covariates_gaps_follow_the_outcome(kind):
    scores = []
    for seed in range(16):
        rng = np.random.default_rng(seed)
        latent, z, noise = rng.standard_normal((3, 500))
        numbers = {"normal": latent, "log-normal": np.exp(0.7 * latent)}
        numbers["log-normal and related"] = np.exp(0.8 * latent + 0.6 * z) / 2  # z follows its logarithm, and y itself
        x = numbers.get(kind, 1.0 * (latent + z > 1))
        y = x + z + noise
        column = pd.Series(np.where(x, "yes", "no") if kind == "text" else x)
        frame = pd.DataFrame(
            {"x": column.mask(rng.random(500) < expit((y - y.mean()) / y.std() - 0.6)), "z": z, "y": y}
        )
        slopes, variances = [], []
        for copy in LowRankImputer().fit(frame).sample(frame, 5, random_state=seed):
            assert kind == "normal" or (copy.x.min() > 0 if "log" in kind else copy.x.nunique() == 2)
            design = np.c_[copy.x == "yes" if kind == "text" else copy.x, z, np.ones(500)]
            found, squares = np.linalg.lstsq(design, y)[:2]
            slopes.append(found[0])
            variances.append(squares[0] / 497 * np.linalg.inv(design.T @ design)[0, 0])
        pooled = rf.pool(slopes, variances)
        scores.append((pooled.estimate - 1) / pooled.standard_error)
    assert abs(np.median(scores)) < 0.9
    assert np.mean(np.abs(scores) < 2.5) > 0.8
