"""Python and the command decide alike what a table is, and a name alone decides nothing."""

import re
import warnings
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support.everyday import gap_mask, readings, with_gaps
from support.tables import rms

from rankfold import InputError, LowRankImputer
from rankfold.schema.containers import as_frame, frame_values
from rankfold.schema.settings import DataSettings
from rankfold.schema.table import Schema, find_schema, frame_matrix

TRUTH = readings()
GIVEN = with_gaps(TRUTH)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def schema_of(frame, **told):
    return find_schema(as_frame(frame), DataSettings(**told))


@pytest.mark.parametrize("form", [lambda frame: frame, pl.from_pandas, pd.DataFrame.to_numpy])
def test_a_code_is_refused_until_a_setting_settles_it(form):
    coded = form(GIVEN.fillna(-999))
    with pytest.raises(InputError, match=r"holds -999.* missing=\[-999\] .* keep=\[-999\] "):
        LowRankImputer().fit(coded)
    assert_allclose(LowRankImputer(missing=-999).fit_transform(coded), LowRankImputer().fit_transform(GIVEN))
    assert_array_equal(LowRankImputer(keep=[-999]).fit_transform(coded), coded)


def test_the_calls_settle_a_frames_codes_and_leave_a_bare_matrix_alone():
    coded = GIVEN.fillna(-999)
    with pytest.raises(InputError, match=r"missing=\[-999\]"):
        frame_matrix(coded)
    for table in (coded, coded.to_numpy()):
        assert_array_equal(frame_matrix(table, missing=-999), GIVEN)
    assert_array_equal(frame_matrix(coded, keep=-999), frame_matrix(coded.to_numpy()))


def test_a_code_may_hold_in_one_column_only():
    rng = np.random.default_rng(0)
    frame = TRUTH.assign(answer=rng.choice([1, 2, 3, 4, 5, 9], 300), school=rng.integers(5, 18, 300))
    with pytest.raises(InputError, match=r"missing=\{'answer': 9\}"):
        LowRankImputer().fit(frame)
    filled = LowRankImputer(missing={"answer": 9}).fit_transform(frame)
    assert (filled.answer.max(), filled.school.tolist()) == (5, frame.school.tolist())


@pytest.mark.parametrize(
    "values",
    [
        np.repeat([0, 1, 2, 3, 4, 5, 8], [200, 62, 13, 8, 9, 4, 4]),
        np.r_[np.zeros(250), np.geomspace(500, 30_000, 46).round(), [99999] * 4],
    ],
    ids=["siblings", "capped gains"],
)
def test_the_end_of_a_long_tail_is_no_code(values):
    assert not schema_of(TRUTH.assign(x=np.random.default_rng(0).permutation(values))).left


@pytest.mark.parametrize("name", ["phone", "key", "sample", "id", "Minutes", "date"])
def test_decimals_in_no_order_are_measurements_under_any_name(name):
    filled = LowRankImputer().fit_transform(GIVEN.rename(columns={"h": name}))
    assert_array_equal(filled, LowRankImputer().fit_transform(GIVEN))


def test_steps_and_minutes_in_no_order_are_not_the_time(cli):
    rng, gaps = np.random.default_rng(1), gap_mask(300, 0.2)
    days = pd.DataFrame({"Steps": rng.integers(1000, 25000, 300), "Minutes": rng.integers(10, 120, 300)})
    kcal = 1400 + 0.04 * days.Steps + 6 * days.Minutes + rng.normal(0, 20, 300)
    days.assign(kcal=kcal.round(1).mask(gaps)).to_csv("t.csv", index=False)
    assert "neighbouring rows" not in cli("fill", "t.csv").err
    assert rms((pd.read_csv("t.filled.csv").kcal - kcal)[gaps]) < 25


@pytest.mark.parametrize("name", ["rownames", "V1"])
def test_the_row_numbers_of_a_filtered_table_are_no_measurement(name):
    numbers = np.sort(np.random.default_rng(0).choice(900, 300, replace=False))
    assert schema_of(pd.concat([pd.Series(numbers, name=name), GIVEN], axis=1)).left == {0: "id"}


def test_naming_a_time_column_puts_it_to_use():
    hours = np.random.default_rng(0).permutation(400)
    truth, gaps = pd.DataFrame({"h": hours, "a": np.sin(hours / 9), "b": np.cos(hours / 23)}), hours % 20 == 7
    filled = LowRankImputer(time_column="h").fit_transform(truth.assign(a=truth.a.mask(gaps)))
    assert rms((filled.a - truth.a)[gaps]) < 0.02


def test_a_column_that_was_empty_at_fit_keeps_its_later_gaps():
    imputer = LowRankImputer().fit(GIVEN.assign(h=np.nan))
    with pytest.warns(UserWarning, match=r"Gaps are left in h \(empty\)"):
        filled = imputer.transform(GIVEN)
    assert filled.h.equals(GIVEN.h)
    assert filled.drop(columns="h").notna().all(axis=None)


def test_any_type_of_number_becomes_a_float():
    decimals = [None if np.isnan(value) else Decimal(f"{value:.3f}") for value in GIVEN.a]
    frames = [GIVEN.convert_dtypes(dtype_backend=backend) for backend in ("numpy_nullable", "pyarrow")]
    frames += [GIVEN.assign(a=pd.array(decimals, pd.ArrowDtype(pa.decimal128(10, 3)))), GIVEN.assign(a=decimals)]
    for frame in (*frames, pl.from_pandas(frames[2])):
        assert_allclose(frame_values(frame), GIVEN)
        assert_allclose(frame_values(LowRankImputer().fit_transform(frame)), LowRankImputer().fit_transform(GIVEN))
    with pytest.raises(InputError, match="'name' must hold numbers"):
        frame_values(GIVEN.assign(name="x"))


def test_a_saved_schema_reads_a_later_table_by_name():
    schema = schema_of(GIVEN.assign(n=range(300)), missing={"b": [-1, "lost"]}, bounds={"a": (0, None)})
    again, later = Schema.from_json(schema.to_json()), as_frame(GIVEN.fillna({"b": -1}).iloc[:5, ::-1])
    assert (str(again), again.bounds[0][0]) == (str(schema), 0)
    assert_array_equal(again.values(later, again.located(later)), GIVEN[:5])
    with pytest.raises(InputError, match="no column 'c'"):
        again.located(as_frame(GIVEN.drop(columns="c")))


COLUMNS = {
    "amount": lambda rng, n: rng.normal(50, 9, n).round(3),
    "walk": lambda rng, n: rng.normal(size=n).cumsum().round(3),
    "count": lambda rng, n: pd.array(rng.poisson(30, n), "Int64"),
    "answers": lambda rng, n: pd.array(rng.integers(1, 6, n), "Int64"),
    "counter": lambda rng, n: pd.array(np.arange(n) + 7, "Int64"),
    "words": lambda rng, n: rng.choice(["oak", "elm", "ash"], n),
    "dates": lambda rng, n: rng.permutation(pd.date_range("2024-01-01", periods=n).astype(str)),
    "code": lambda rng, n: np.where(rng.random(n) < 0.1, -999, rng.normal(5, 1, n).round(3)),
    "typo": lambda rng, n: np.array([*rng.normal(size=n - 1).round(3), "1.2x"], object),
    "truths": lambda rng, n: pd.array(rng.random(n) < 0.4, "boolean"),
    "limits": lambda rng, n: np.array([x if x > 0.6 else "<0.6" for x in rng.lognormal(size=n).round(3)], object),
    "nothing": lambda rng, n: np.full(n, np.nan),
}
NAMES = ["x", "y", "phone", "key", "sample", "Steps", "week", "date", "site", "patient_id", "RH %"]


@settings(max_examples=25, deadline=None, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    kinds=st.dictionaries(st.sampled_from(NAMES), st.tuples(st.sampled_from(list(COLUMNS)), st.booleans()), min_size=2),
    missing=st.sampled_from([None, -999]),
    time_series=st.sampled_from([False, "auto"]),
    seed=st.integers(0, 99),
)
@example(kinds={"x": ("amount", False), "patient_id": ("truths", True)}, missing=None, time_series=False, seed=0)
def test_the_estimator_and_the_command_give_the_same_answer_or_the_same_refusal(kinds, missing, time_series, seed, cli):
    rng, frame = np.random.default_rng(seed), with_gaps(readings(80, 2, seed=seed)).assign(c=TRUTH.c)
    for name, (kind, has_gaps) in kinds.items():
        frame[name] = pd.Series(COLUMNS[kind](rng, 80)).mask(has_gaps & (rng.random(80) < 0.05))
    frame.to_csv("t.csv", index=False)
    run = cli("fill", "t.csv", *[f"--missing={missing}"] * bool(missing), *["--no-time-series"] * (not time_series))
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            filled = LowRankImputer(missing=missing, time_series=time_series).fit_transform(frame)
    except InputError as refusal:
        row, cause = re.match(r"Row (\d+), (column .*? holds \S+)", str(refusal)).groups()
        assert f"line {int(row) + 2}, {cause}" in run.err
        return
    assert run.status == 0
    for name, written in pd.read_csv("t.filled.csv").items():
        if written.dtype.kind in "fi":
            rounding = np.nan_to_num(written.max() - written.min()) / 300
            assert_allclose(written, filled[name].astype(float), atol=rounding)
        else:
            assert written.astype("string").fillna("").tolist() == filled[name].astype("string").fillna("").tolist()
