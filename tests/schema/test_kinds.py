"""Every kind of column is recognised, used and filled with values that it could hold, in frames and in files."""

import html
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from support.everyday import gap_mask, readings, with_gaps
from support.tables import rms

from rankfold import InputError, LowRankImputer

N = 400
BASE, GAPS = readings(N, 4, seed=3), gap_mask(N, 0.15)
THIRD = pd.qcut(BASE.a, 3, labels=False).to_numpy()  # which the other columns give away
SOILS = np.array(["clay", 'sand, "fine"', "None"])[THIRD]
FIELDS = with_gaps(BASE).assign(soil=pd.Series(SOILS).mask(GAPS))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fill(table, **settings):
    return LowRankImputer(**settings).fit_transform(table)


def read(path):
    return pd.read_csv(path, keep_default_na=False, na_values=[""])


def kinds_of(frame, **settings):
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return {column.name: str(column.kind) for column in LowRankImputer(**settings).fit(frame).schema_.columns}


def test_each_kind_is_told_by_its_values():
    rng = np.random.default_rng(0)
    expected = {
        "amount": rng.normal(size=N),
        "whole": rng.poisson(40, N),
        "binary": rng.random(N) < 0.3,
        "ordinal": rng.choice([3, 6, 7], N),
        "category": rng.choice(["1", "2", "3+"], N),
        "angle": (rng.normal(0, 8, N).cumsum() % 100 - 50 + rng.normal(0, 3, N)).round(1) % 360,
        "total": rng.gamma(1, size=N).cumsum(),
        "id": rng.permutation(N),
        "text": [f"seen by {k}" for k in range(N)],
        "empty": np.nan,
    }
    assert kinds_of(pd.DataFrame(expected), time_series=True) == {name: name for name in expected}


def test_numbered_batches_are_categories_and_sparse_notes_are_text():
    rng = np.random.default_rng(0)
    flags = np.where(rng.random(N) < 0.1, rng.choice(["redone", "spilt"], N), None)
    found = kinds_of(BASE.assign(batch=rng.choice([101, 205, 330], N), flag=flags, site_id=rng.integers(1, 5, N)))
    assert list(found.values())[4:] == ["category", "text", "id"]


@pytest.mark.parametrize(
    "column",
    [
        pd.Series(SOILS, dtype="str"),
        pd.Series(SOILS, dtype="string"),
        pd.Series(SOILS, dtype=object),
        pd.Series(pd.Categorical(np.array([1, 4, 7])[THIRD], [7, 4, 1, 0])),
        pd.Series(pd.Categorical.from_codes(THIRD, ["low", "mid", "high"], ordered=True)),
        pd.Series(THIRD > 0, dtype="boolean"),
        pd.Series(THIRD > 0, dtype=object),
        pd.Series(np.array([3, 6, 7])[THIRD], dtype="Int8"),
    ],
    ids=lambda column: str(column.dtype),
)
def test_levels_are_filled_with_levels_of_the_same_type(column):
    filled = fill(BASE.assign(x=column.mask(GAPS))).x
    assert filled.dtype == column.dtype
    assert filled[~GAPS].tolist() == column[~GAPS].tolist()
    assert np.mean(filled[GAPS].to_numpy(object) == column[GAPS].to_numpy(object)) > 0.85  # a third by chance


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical, pl.Enum(sorted(set(SOILS)))], ids=str)
def test_polars_gets_the_same_levels(dtype):
    given = FIELDS.assign(wet=pd.Series(THIRD > 0, dtype="boolean").mask(GAPS[::-1]))
    filled = fill(frame := pl.from_pandas(given).cast({"soil": dtype}))
    assert filled.schema == frame.schema
    assert filled.rows() == list(fill(given).itertuples(index=False))


@pytest.mark.parametrize(("source", "target"), [(a, b) for a in ("csv", "xlsx", "parquet") for b in sorted({a, "csv"})])
def test_files_get_the_levels_that_python_gives(source, target, cli):
    frame = FIELDS.assign(wet=pd.Series(THIRD > 0, dtype="boolean").mask(GAPS[::-1]))
    getattr(pl.from_pandas(frame), "write_" + source.replace("xlsx", "excel"))(f"t.{source}")
    assert "soil (category)" in cli("fill", f"t.{source}", "-o", f"out.{target}", "--no-time-series").err
    written = getattr(pl, "read_" + target.replace("xlsx", "excel"))(f"out.{target}")
    assert written["soil", "wet"].rows() == list(fill(frame)[["soil", "wet"]].itertuples(index=False))


def test_a_question_mark_is_a_gap_among_words_and_a_continent_is_not(cli):
    BASE.assign(soil=np.where(GAPS, "?", SOILS), land=np.array(["EU", "NA", "AS"])[THIRD]).to_csv("t.csv", index=False)
    assert f"Filled {GAPS.sum()} gaps" in cli("fill", "t.csv").err
    assert_array_equal(read("t.filled.csv").soil, SOILS)


def test_words_help_to_fill_numbers_and_a_new_level_is_no_error():
    rng = np.random.default_rng(0)
    breed = rng.integers(3, size=N)
    mass = np.array([9, 4, 30])[breed] + rng.normal(0, 0.5, N)
    frame = BASE.assign(breed=np.array(["pug", "toy", "boxer"])[breed], mass=np.where(GAPS, np.nan, mass))
    imputer = LowRankImputer().fit(frame)
    assert rms((imputer.transform(frame).mass - mass)[GAPS]) < 0.7  # the noise is 0.5
    later = imputer.transform(frame[GAPS][:2].assign(breed=["collie", None]))
    assert later.breed.iloc[0] == "collie"
    assert later.notna().all(axis=None)


def test_probabilities_agree_with_the_fills_in_python_and_in_a_file(cli):
    imputer = LowRankImputer().fit(FIELDS)
    chances = imputer.probabilities(FIELDS)["soil"]
    assert_allclose(chances.sum(axis=1), 1)
    assert chances.idxmax(axis=1).tolist() == imputer.transform(FIELDS).soil.tolist()
    FIELDS.to_csv("t.csv", index=False)
    cli("fill", "t.csv", "--probabilities", "p.csv", "--no-time-series")
    assert_allclose(read("p.csv")[[f"soil={level}" for level in chances]], chances, atol=1e-4)


def test_a_column_written_as_whole_numbers_stays_whole_and_floats_keep_the_mean(cli):
    counts = (BASE.b * 9).round().mask(GAPS)
    BASE.assign(n=counts.astype("Int64"), x=counts[::-1].to_numpy()).to_csv("t.csv", index=False)
    cli("fill", "t.csv", "--intervals", "ends.csv")
    assert (read("t.filled.csv").n.dtype, (read("ends.csv").n_low % 1).max()) == (np.int64, 0)
    assert (read("t.filled.csv").x % 1 > 0).any()
    cli("fill", "t.csv", "--kind", "n=amount", "--kind", "x=whole")
    assert ((read("t.filled.csv")[["n", "x"]] % 1 > 0).any() == [True, False]).all()


def test_kinds_name_a_class_an_order_and_text(cli):
    frame = FIELDS.assign(cls=np.where(GAPS[::-1], np.nan, np.array([5, 1, 9.5])[THIRD]))
    order = ["None", 'sand, "fine"', "clay"]
    imputer = LowRankImputer(kinds={"cls": "category", "soil": order}).fit(frame)
    assert set(imputer.transform(frame).cls) == {1, 5, 9.5}
    assert f"soil: ordinal; {' < '.join(order)}" in str(imputer.schema_)
    frame.to_csv("t.csv", index=False)
    assert "Gaps are left in soil (text)" in cli("fill", "t.csv", "--kind", "soil=text").err
    assert "soil (ordinal)" in cli("fill", "t.csv", "--kind", "soil=" + "<".join(order)).err


@pytest.mark.parametrize(
    ("kinds", "message"),
    [
        ({"a": "colour"}, "must be one of"),
        ({"a": "binary"}, "not binary"),
        ({"soil": "ordinal"}, "order is not known"),
        ({"soil": ["clay", "None"]}, "lack 'sand"),
        ({"soil": "amount"}, "among numbers"),
        ({"z": "id"}, "kinds names 'z'"),
        (["a"], "must be a dict"),
    ],
)
def test_a_kind_that_cannot_hold_is_refused(kinds, message):
    with pytest.raises(InputError, match=message):
        fill(FIELDS, kinds=kinds)


@pytest.mark.parametrize("word", ["<0.8", "< 0,8", "ND", "<LOD"])
def test_results_below_a_limit_are_used_and_filled_below_it(word, cli):
    truth = np.exp(0.5 * (BASE - 20)).round(3)
    low = (truth.a < 0.8).to_numpy()
    frame = truth.assign(a=truth.a.astype(object).mask(low, word).mask(GAPS & ~low))
    frame.to_csv("t.csv", index=False)
    assert f"{low.sum()} cells of a" in cli("fill", "t.csv", "--report", "page.html").err
    assert "below 0.8" in Path("page.html").read_text("utf-8")
    for fills in (read("t.filled.csv").a, fill(frame).a):
        assert 0 < fills[low].min() <= fills[low].max() <= truth.a[~low & ~GAPS].min()
        assert rms((fills - truth.a)[low]) < 0.7 * rms(truth.a[low] - 0.4)  # half the limit is the custom
    cli("fill", "t.csv", "--keep", "limits")
    for kept in (read("t.filled.csv").a, fill(frame, keep="limits").a):
        assert (kept[low] == word).all()
        assert kept[~low].astype(float).notna().all()


def test_a_column_that_a_group_never_has_is_named_and_may_be_left(cli):
    sex = np.where(np.arange(N) % 5 < 2, "male", "female")
    frame = BASE.assign(sex=sex, births=BASE.a.mask(GAPS | (sex == "male")) + BASE.b)
    with pytest.warns(UserWarning, match="Never observed: births where sex is male.*keep_absent"):
        assert fill(frame).births.notna().all()
    with pytest.warns(UserWarning, match="Those gaps are kept"):
        assert_array_equal(fill(frame, keep_absent=True).births.isna(), sex == "male")
    with pytest.warns(UserWarning, match="births where sex is male. Those gaps are kept"):
        assert_array_equal(fill(frame, keep_absent=True, group_column="sex").births.isna(), sex == "male")
    frame.to_csv("t.csv", index=False)
    assert "births where sex is male" in cli("fill", "t.csv", "--keep-absent").err
    assert_array_equal(read("t.filled.csv").births.isna(), sex == "male")


@pytest.mark.parametrize("settings", [{}, {"time_column": "week", "group_column": "patient_id"}])
def test_a_height_from_the_first_visit_is_carried_to_the_others(settings):
    height = np.random.default_rng(0).normal(170, 9, N // 4).round(1).repeat(4)
    visits = BASE.assign(patient_id=[f"P{k // 4}" for k in range(N)], week=np.tile([0, 2, 6, 12], N // 4))
    assert_array_equal(
        fill(visits.assign(height=np.where(visits.week == 0, height, np.nan)), **settings).height, height
    )


@pytest.mark.parametrize("name", ["variable", "what"])
def test_a_long_table_is_filled_as_its_wide_form_is(name, cli):
    wide = (
        with_gaps(BASE * [0.01, 1, 50, 900]).round(5).assign(id=np.arange(N) // 4, day=np.tile([0, 7, 30, 90], N // 4))
    )
    long = wide.melt(["id", "day"], var_name=name).sort_values(["id", "day"], kind="stable")
    long["unit"] = long[name].map({"a": "g", "b": "g", "c": "mg", "d": "µg"})
    expected = fill(wide).melt(["id", "day"]).value[long.index]
    assert_allclose(fill(long).value, expected)
    long.to_csv("t.csv", index=False)
    assert "A long table" in cli("fill", "t.csv", "--no-time-series").err
    assert_allclose(read("t.filled.csv").value, expected, atol=1e-5)


def test_a_row_of_totals_in_a_frame_is_neither_learned_from_nor_filled():
    frame = with_gaps(BASE).set_axis([f"shop {k}" for k in range(N)])
    totalled = pd.concat([frame, frame.sum().mask(frame.columns == "c").to_frame("Total").T])
    assert_frame_equal(fill(totalled), pd.concat([fill(frame), totalled[-1:]]))


def test_draws_are_valid_and_differ_only_in_the_gaps(cli):
    FIELDS.to_csv("t.csv", index=False)
    assert cli("fill", "t.csv", "--draws", 2, "-o", "out.csv").status == 0
    one, two = read("out.draw1.csv"), read("out.draw2.csv")
    assert set(one.soil) == set(SOILS)
    assert_frame_equal(one.mask(FIELDS.isna()), FIELDS)
    assert (one.a != two.a)[FIELDS.a.isna()].mean() > 0.9
    assert "Give -o a file" in cli("fill", "t.csv", "--draws", 2, "-o", "-").err


def test_a_saved_imputer_fills_later_tables_from_python_and_the_command(cli):
    FIELDS[:300].to_csv("first.csv", index=False)
    (later := FIELDS[300:]).assign(extra=np.nan).iloc[:, ::-1].to_csv("later.csv", index=False)
    imputer = LowRankImputer().fit(FIELDS[:300])
    imputer.save("python.npz")
    cli("fill", "first.csv", "--save", "command.npz", "--no-time-series")
    for model in ("python.npz", "command.npz"):
        assert_frame_equal(LowRankImputer.load(model).transform(later), expected := imputer.transform(later))
        assert "extra (ignored)" in cli("fill", "later.csv", "--model", model).err
        assert_frame_equal(read("later.filled.csv")[list(later)].set_axis(later.index), expected, atol=1e-3)
    later.drop(columns="b").to_csv("later.csv", index=False)
    assert "no column 'b'" in cli("fill", "later.csv", "--model", "python.npz").err
    assert "for a new fit" in cli("fill", "first.csv", "--model", "python.npz", "--ignore", "a").err


def test_the_report_shows_categories(cli):
    FIELDS.to_csv("t.csv", index=False)
    cli("fill", "t.csv", "--report", "page.html")
    assert 'soil <small>None, clay, sand, "fine"</small>' in html.unescape(Path("page.html").read_text("utf-8"))


def test_a_meter_and_a_wind_vane_get_values_that_they_could_show():
    rng, lost = np.random.default_rng(0), np.repeat(gap_mask(N // 4, 0.1), 4)
    vane = np.rint(20 * np.sin(np.arange(N) / 9) + rng.normal(0, 4, N)).astype(int) % 360
    log = pd.DataFrame({"meter": 9000 + rng.poisson(rng.gamma(0.5, 20, N)).cumsum(), "vane": vane}, dtype="Int64")
    filled = fill(log.mask(lost[:, None] | [False, False]), time_series=True)
    assert filled.dtypes.tolist() == log.dtypes.tolist()
    assert filled.meter.is_monotonic_increasing
    assert abs((filled.vane - vane + 180) % 360 - 180).max() < 30
