"""LowRankImputer as its users meet it: scikit-learn's contract, data frames, and what they may rely on."""

import multiprocessing
import pickle
import signal
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from pandas.testing import assert_frame_equal
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks
from support.tables import hide, planted_series, planted_table, rms

import rankfold as rf
from rankfold import LowRankImputer

TRUTH = planted_table(300, 8)
GIVEN = hide(TRUTH)
NAMES = list("abcdefgh")
SHAPES = {
    "tall": (GIVEN, {}),
    "wide": (hide(planted_table(25, 260)), {}),
    "series": (hide(planted_series(500, 5), run=6), {"time_series": True}),
    "skewed": (np.exp(GIVEN), {}),
}
every_shape = pytest.mark.parametrize(("given", "settings"), SHAPES.values(), ids=SHAPES)


def fill(table, **settings):
    return LowRankImputer(**settings).fit_transform(table)


# scikit-learn


@estimator_checks.parametrize_with_checks([LowRankImputer()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:X .* feature names")
@pytest.mark.parametrize(
    "check",
    [
        "check_set_output_transform_pandas",
        "check_global_output_transform_pandas",
        "check_set_output_transform_polars",
        "check_transformer_get_feature_names_out_pandas",
        "check_dataframe_column_names_consistency",
    ],
)
def test_scikit_learns_checks_of_frames(check):
    getattr(estimator_checks, check)("LowRankImputer", LowRankImputer())


def test_a_search_over_a_pipeline_gives_the_same_in_two_processes():
    pipeline = make_pipeline(LowRankImputer(), Ridge()).set_output(transform="pandas")
    frame, grid = pd.DataFrame(GIVEN, columns=NAMES), {"lowrankimputer__log_scale": [True, False]}
    one, two = (
        GridSearchCV(pipeline, grid, cv=2, n_jobs=n, error_score="raise").fit(frame, TRUTH.sum(1)) for n in (1, 2)
    )
    assert two.best_score_ == pytest.approx(one.best_score_, rel=1e-12)
    assert two.best_score_ > 0.9


def test_times_reach_the_imputer_through_a_pipeline():
    series = hide(planted_series(300, 3))
    shuffled = np.random.default_rng(0).permutation(300)
    pipeline = make_pipeline(LowRankImputer(time_series=True))
    filled = pipeline.fit_transform(series[shuffled], lowrankimputer__times=shuffled)
    np.testing.assert_allclose(filled, fill(series, time_series=True)[shuffled])


# Frames


def test_pandas_keeps_its_labels_types_and_other_columns():
    frame = pd.DataFrame(GIVEN[:, :4], columns=NAMES[:4], index=[f"r{i // 2}" for i in range(300)])
    frame.insert(1, "text", ["007", None, "NA"] * 100)
    frame["b"] = frame["b"].astype("float32")
    frame["whole"] = np.rint(10 * TRUTH[:, 4]).astype("int16")
    frame["nullable"] = pd.array(np.rint(10 * GIVEN[:, 5]), dtype="Int64")
    frame["boxed"] = [None if np.isnan(x) else Decimal(x) for x in GIVEN[:, 6]]
    frame["flag"], frame["kind"] = TRUTH[:, 0] > 0, pd.Categorical([1, None, 3] * 100)
    frame["day"] = pd.date_range("2024-01-01", periods=300)
    frame.columns.name, frame.attrs["source"] = "field", "laboratory"
    before = frame.copy()
    filled, gappy = fill(frame), [*NAMES[:4], "nullable", "boxed", "text", "kind"]
    assert_frame_equal(frame, before)
    assert_frame_equal(filled.drop(columns=gappy), frame.drop(columns=gappy))
    assert list(filled) == list(frame)
    assert filled.attrs == frame.attrs
    assert filled.dtypes.to_dict() == frame.dtypes.to_dict() | {"boxed": np.dtype(float)}
    for name in gappy:
        assert filled[name].notna().all()
        seen = frame[name].notna().to_numpy()
        assert filled[name][seen].tolist() == frame[name][seen].tolist()


def test_polars_keeps_its_types_and_takes_null_and_nan_as_gaps():
    frame = pl.DataFrame(GIVEN, schema=NAMES).with_columns(
        pl.col("a").fill_nan(None), pl.col("b").cast(pl.Float32), (pl.col("c").fill_nan(None) * 10).cast(pl.Int32),
        pl.col("d").fill_nan(None).cast(pl.Decimal(12, 4)), pl.Series("text", ["x", None, "y"] * 100),
        pl.Series("whole", np.rint(10 * TRUTH[:, 0]).astype("i2")),
    )  # fmt: skip
    filled = fill(frame)
    assert filled.schema == {**frame.schema, "d": pl.Float64}
    assert filled["whole"].equals(frame["whole"])
    assert filled["text"].is_in(["x", "y"]).all(ignore_nulls=False)
    numbers = frame.drop("text").cast(pl.Float64).to_numpy()
    filled, expected = fill(frame.drop("text")), fill(numbers)
    np.testing.assert_allclose(filled.drop("c").to_numpy(), np.delete(expected, 2, 1), atol=1e-6)
    np.testing.assert_array_equal(filled["c"], np.rint(expected[:, 2]))


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame])
def test_every_method_returns_the_kind_that_it_was_given(kind):
    frame = kind(dict(zip(NAMES, GIVEN.T, strict=True)))
    on_frame, on_array = LowRankImputer().fit(frame), LowRankImputer().fit(GIVEN)

    def results(imputer, table):
        return [imputer.transform(table), *imputer.interval(table), *imputer.sample(table, 2)]

    for result, expected in zip(results(on_frame, frame), results(on_array, GIVEN), strict=True):
        assert isinstance(result, kind)
        np.testing.assert_allclose(result.to_numpy(), expected, atol=1e-12)


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame])
def test_a_new_row_may_have_none_where_numbers_were_but_not_text(kind):
    imputer = LowRankImputer().fit(kind(dict(zip(NAMES, GIVEN.T, strict=True))))
    row = {name: [value] for name, value in zip(NAMES, TRUTH[0], strict=True)}
    assert imputer.transform(kind(row | {"c": [None]}))["c"][0] == pytest.approx(TRUTH[0, 2], abs=1)
    with pytest.raises(rf.InputError, match="'c' holds 'high' among numbers"):
        imputer.transform(kind(row | {"c": ["high"]}))


def test_counters_ids_and_time_stamps_are_not_measurements():
    frame = pd.DataFrame(GIVEN, columns=NAMES)
    ids = pd.array([None, *(2**60 + 7 * i for i in range(299))], dtype="Int64")
    labelled = frame.assign(n=np.arange(300), patient_id=ids, timestamp=1.7e9 + 60 * np.arange(300))
    with pytest.warns(UserWarning, match=r"Gaps are left in patient_id \(id\)"):
        filled = fill(labelled)
    assert_frame_equal(filled[NAMES], fill(frame))
    assert_frame_equal(filled.drop(columns=NAMES), labelled.drop(columns=NAMES))
    assert fill(labelled, ignore=["a"], use=["patient_id"]).isna().any().tolist() == [True] + [False] * 10
    assert len(LowRankImputer().fit(frame.assign(hour=np.arange(300) * 7 % 24)).measured_columns_) == 9


# What users may rely on


@every_shape
def test_observed_cells_and_the_input_are_untouched(given, settings):
    frozen = given.copy()
    frozen.flags.writeable = False
    imputer, seen = LowRankImputer(**settings).fit(frozen), ~np.isnan(given)
    for result in (imputer.transform(frozen), *imputer.interval(frozen), *imputer.sample(frozen, 2)):
        assert np.isfinite(result).all()
        np.testing.assert_array_equal(result[seen], given[seen])


@every_shape
def test_rescaling_a_column_rescales_its_fills_and_nothing_else(given, settings):
    units = np.resize([1e-200, 1, 1e200, 0.37, 12], given.shape[1])
    plain, scaled = (LowRankImputer(**settings).fit(table) for table in (given, given * units))
    tolerance = {"rtol": 1e-4, "atol": 1e-4}  # a wide table is fitted in float32
    np.testing.assert_allclose(scaled.transform(given * units) / units, plain.transform(given), **tolerance)
    np.testing.assert_allclose(scaled.interval(given * units) / units, plain.interval(given), **tolerance)


def test_a_large_offset_costs_no_accuracy():
    np.testing.assert_allclose(fill(GIVEN + 1e9) - 1e9, fill(GIVEN), atol=1e-4)


def test_layout_dtype_and_masks_change_nothing():
    expected = fill(GIVEN)
    for same in (np.asfortranarray(GIVEN), GIVEN.repeat(2, 1)[:, ::2], np.ma.array(TRUTH, mask=np.isnan(GIVEN))):
        np.testing.assert_allclose(fill(same), expected, atol=1e-10)
    single = fill(GIVEN.astype(np.float32))
    assert single.dtype == np.float32
    np.testing.assert_allclose(single, expected, atol=1e-4)


def test_permuting_changes_only_which_cells_are_held_out():
    rng = np.random.default_rng(0)
    moved = np.ix_(rng.permutation(300), rng.permutation(8))
    assert rms(fill(GIVEN[moved]) - fill(GIVEN)[moved]) < 0.2 * rms(fill(GIVEN) - TRUTH)


@pytest.mark.parametrize("time_series", [False, True])
def test_constant_empty_and_single_value_lines_get_flagged_fallbacks(time_series):
    table = np.c_[GIVEN, np.full((300, 3), np.nan)]
    table[::2, 8], table[7, 9], table[5] = 4.5, -3, np.nan
    table[6, 1:8] = np.nan
    imputer = LowRankImputer(time_series=time_series).fit(table)
    with pytest.warns(UserWarning, match=r"Gaps are left in 10 \(empty\)"):
        filled, found, (low, high) = imputer.transform(table), imputer.validation_, imputer.interval(table)
    assert np.isfinite(filled[:, :10]).all()
    np.testing.assert_array_equal(filled[:, 8:], [[4.5, -3, np.nan]] * 300)
    assert rms((filled[5, :8] - np.nanmean(GIVEN, 0)) / TRUTH.std(0)) < (0.5 if time_series else 0.1)
    assert (list(found.constant_columns), imputer.schema_.left) == ([8, 9], {10: "empty"})
    assert 5 in found.empty_rows
    assert (list(low[1, 8:10]), list(high[1, 8:10])) == ([4.5, -np.inf], [4.5, 0])


@pytest.mark.parametrize("time_series", [False, True, "auto"])
def test_any_small_table_is_filled(time_series):
    rng = np.random.default_rng(0)
    for seed in range(60):
        shape = rng.choice([1, 2, 3, 5, 12, 40]), rng.choice([1, 2, 3, 7, 60, 230])
        truth = [rng.standard_normal(shape), rng.integers(2, size=shape), rng.lognormal(0, 3, shape)][seed % 3]
        given = hide(truth, rng.choice([0, 0.2, 0.8]), seed=seed)
        given[0, np.isnan(given).all(0)] = given[0, 0] = 1
        imputer = LowRankImputer(time_series=time_series).fit(given)
        filled, (low, high) = imputer.transform(given), imputer.interval(given)
        assert np.isfinite(filled).all()
        assert np.isfinite(imputer.sample(given, 1)).all()
        assert (low <= filled).all()
        assert (filled <= high).all()


@pytest.mark.parametrize("shape", ["tall", "wide", "skewed"])
def test_transform_treats_each_row_alone_and_keeps_the_model(shape):
    given = SHAPES[shape][0]
    imputer = LowRankImputer().fit(given)
    saved, together = pickle.dumps(imputer), imputer.transform(given)
    np.testing.assert_allclose([imputer.transform(row[None])[0] for row in given[:20]], together[:20], atol=1e-9)
    assert pickle.dumps(imputer) == saved
    np.testing.assert_array_equal(pickle.loads(saved).transform(given), together)


def test_fills_respect_evident_and_given_bounds():
    given = np.c_[GIVEN[:, :5], np.abs(GIVEN[:, 5]), -np.abs(GIVEN[:, 6]), GIVEN[:, 0].clip(-0.5, 0.7)]
    strange = np.c_[20 * TRUTH[:, :5], np.full((300, 3), np.nan)]
    strange[::2, 1] = np.nan
    imputer = LowRankImputer(bounds={1: (None, 0.25)}).fit(given)
    for result in (imputer.transform(strange), *imputer.interval(strange), *imputer.sample(strange, 2)):
        assert result[:, 5].min() >= 0 >= result[:, 6].max()
        assert (result[:, 7].min(), result[:, 7].max()) == (-0.5, 0.7)
        assert result[::2, 1].max() == 0.25 < result[1::2, 1].max()
    assert np.abs(fill(GIVEN, bounds=(-1, 1))[np.isnan(GIVEN)]).max() == 1


def test_infinity_is_refused_by_its_cell():
    frame = pd.DataFrame(GIVEN, columns=NAMES).assign(text="x")[["text", *NAMES]]
    imputer = LowRankImputer().fit(frame)
    frame.loc[17, "c"] = -np.inf
    for call in (imputer.transform, imputer.interval, imputer.sample, LowRankImputer().fit):
        with pytest.raises(rf.InputError, match="Row 17, column 'c' holds infinity"):
            call(frame)


@pytest.mark.parametrize(
    ("table", "settings", "message"),
    [
        (np.full((3, 2), np.nan), {}, "no observed value"),
        (pd.DataFrame({"a": ["1", "2"]}), {}, "no column of measurements"),
        (scipy.sparse.eye_array(10**6), {}, "rankfold.complete"),
        (GIVEN, {"time_series": "yes"}, "time_series must be"),
        (GIVEN, {"time_column": "when"}, "time_column names 'when'"),
        (GIVEN, {"time_series": True, "time_column": 0}, "has no time"),
        (GIVEN, {"ignore": "a"}, "ignore must be"),
        (GIVEN, {"bounds": (1, 0)}, "low is the greater"),
        (GIVEN, {"bounds": ([0, 0], None)}, "one per column"),
        (GIVEN, {"bounds": {0: 5}}, "bounds"),
        (GIVEN, {"max_iter": 0}, "max_iter"),
    ],
)
def test_bad_input_gets_a_clear_error(table, settings, message):
    with pytest.raises(rf.InputError, match=message):
        fill(table, **settings)


@every_shape
def test_a_fit_that_is_cut_short_says_so_and_still_fills(given, settings):
    for max_iter in (1, LowRankImputer(**settings).fit(given).n_iter_ - 1):
        with pytest.warns(rf.ConvergenceWarning, match="max_iter"):
            imputer = LowRankImputer(max_iter=max_iter, **settings).fit(given)
        assert imputer.n_iter_ == max_iter
        assert np.isfinite(imputer.transform(given)).all()


def test_a_callback_sees_each_sweep_and_ctrl_c_interrupts():
    seen = []
    imputer = LowRankImputer(callback=lambda now: seen.append(now.estimate()) or now.n_iter == 3).fit(GIVEN)
    assert imputer.validation_.stop_reason is rf.StopReason.CALLBACK
    assert [(estimate.left @ estimate.right.T).shape for estimate in seen] == [GIVEN.shape] * 3
    with pytest.raises(KeyboardInterrupt):
        LowRankImputer(callback=lambda _: signal.raise_signal(signal.SIGINT)).fit(GIVEN)


@pytest.mark.parametrize(("shape", "time_series"), [((20_000, 6), False), ((20_000, 6), True), ((12, 10_000), False)])
def test_nothing_is_quadratic_in_the_longer_side(shape, time_series):
    given = hide(planted_series(*shape))
    fill(given[:300, :300], time_series=time_series)
    tracemalloc.start()
    fill(given, time_series=time_series)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < max(shape) ** 2  # a byte for each pair


@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_and_forked_workers_give_the_same_bits():
    given = hide(planted_table(5000, 20))
    expected = fill(given, n_threads=1)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda n: fill(given, n_threads=n), (2, 3, 4)))
    if "fork" in multiprocessing.get_all_start_methods():
        with multiprocessing.get_context("fork").Pool(1) as workers:
            results.append(workers.apply_async(LowRankImputer().fit_transform, (given,)).get(600))
    for result in results:
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("library", [pd, pl])
@pytest.mark.parametrize(
    ("name", "numbers"),
    [
        ("timestamp", 1_700_000_000 + 60 * np.arange(300)),
        ("time", 1_700_000_000 + 60 * (np.arange(300) % 100)),
        ("Time (s)", 7 * np.arange(300)),
        ("order", 2**60 + np.random.default_rng(0).integers(10**6, size=300)),
    ],
)
def test_stamps_and_long_ids_with_a_gap_come_back_as_they_were(library, name, numbers):
    column = pd.Series(numbers, dtype="Int64").mask(np.arange(300) == 5)
    frame = pd.DataFrame(GIVEN, columns=NAMES).assign(**{name: column})
    frame = frame if library is pd else pl.from_pandas(frame)
    with pytest.warns(UserWarning, match=f"Gaps are left in {name[:4]}"):
        assert LowRankImputer().fit_transform(frame)[name].equals(frame[name])


def test_numbered_columns_in_another_order_are_refused():
    frame = pd.DataFrame(GIVEN, columns=range(2001, 2009))
    with pytest.raises(ValueError, match="column 2008 is not where it was"):
        LowRankImputer().fit(frame).transform(frame.iloc[:, ::-1])
