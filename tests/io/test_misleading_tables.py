"""Tables that could be misread, or that a few cells could spoil, with no flag given."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.everyday import gap_mask, readings, with_gaps
from support.files import timeline_of
from support.tables import rms

from rankfold import InputError, LowRankImputer
from rankfold.io.options import ReadOptions
from rankfold.io.tables import read_table

TRUTH = readings()


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("cells", "first"), [(np.s_[[4, 60, 61], 2], "c"), (np.s_[4], "a")], ids=["cells", "row"])
def test_wild_values_are_kept_named_and_not_learned(cells, first, cli):
    gaps = gap_mask(TRUTH.shape)
    gaps[[4, 60, 61]] = False
    values = np.where(gaps, np.nan, TRUTH)
    values[cells] *= 1000
    (given := pd.DataFrame(values, columns=TRUTH.columns)).to_csv("t.csv", index=False)
    assert f"line 6, column '{first}'" in cli("fill", "t.csv").err
    with pytest.warns(UserWarning, match=f"too far out to learn from: Row 4, column '{first}'"):
        results = [LowRankImputer().fit_transform(given), pd.read_csv("t.filled.csv")]
    for filled in results:
        assert_allclose(filled.to_numpy()[~gaps], values[~gaps])
        assert rms((filled - TRUTH).to_numpy()[gaps]) < 0.16  # 0.13 without them


@pytest.mark.parametrize(("mark", "stray"), [(".", "21,5"), (",", "21.5")])
def test_one_cell_with_the_other_decimal_mark_changes_no_other(mark, stray):
    cells, expected = TRUTH.map(lambda value: f"{value:.3f}".replace(".", mark)), TRUTH.copy()
    cells.loc[9, "b"], expected.loc[9, "b"] = stray, 21.5
    cells.to_csv("t.tsv", sep="\t", index=False)
    assert_array_equal(read_table("t.tsv").values, expected)


def test_one_comma_in_another_column_does_not_settle_the_mark():
    TRUTH.map("{:.3f}".format).assign(n=["2,5"] + ["3"] * 299).to_csv("t.tsv", sep="\t", index=False)
    with pytest.raises(InputError, match="--decimal"):
        read_table("t.tsv")


@pytest.mark.parametrize("spelling", ["%y-%m-%d", "%y/%m/%d", "%d.%m.%y", "%m/%d/%y"])
@pytest.mark.parametrize(
    "days", [np.arange(330), np.random.default_rng(0).choice(500, 90, replace=False)], ids=["daily", "unordered"]
)
def test_a_short_year_may_come_first_or_last(spelling, days):
    dates = (pd.Timestamp("2023-01-01") + pd.to_timedelta(days, "D")).strftime(spelling)
    readings(len(days)).assign(date=dates).to_csv("t.csv", index=False)
    times = timeline_of(read_table("t.csv")).times
    assert_array_equal(times - times[0], 86_400 * (days - days[0]))


@pytest.mark.parametrize("word", ["nil", "none", "NIL"])
def test_a_word_for_zero_is_no_gap(word):
    TRUTH.assign(rain=TRUTH.a.astype(object).mask(gap_mask(300, 0.6), word)).to_csv("t.csv", index=False)
    with pytest.raises(InputError, match=f"'rain' holds '{word}' among numbers"):
        read_table("t.csv")


@pytest.mark.parametrize(
    "index", [np.r_[:297, 900:903][::-1] * 3, TRUTH.a.to_numpy(), [f"r{k % 3}" for k in range(300)]]
)
def test_a_pandas_index_in_parquet_is_no_measurement_and_stays_the_index(index, cli):
    with_gaps(TRUTH).set_axis(index).to_parquet("t.parquet")
    assert read_table("t.parquet").names == list(TRUTH)
    cli("fill", "t.parquet")
    assert pd.read_parquet("t.filled.parquet").index.tolist() == list(index)


@pytest.mark.parametrize("dash", ["-", "–"])
def test_a_dash_that_may_mean_nil_is_asked_about(dash):
    rain = pd.Series(np.random.default_rng(0).uniform(1, 30, 300).round(1)).astype(str)
    table = TRUTH.assign(rain=rain.mask(is_dry := gap_mask(300, 0.4), dash))
    table.to_csv("only.csv", index=False)
    table.loc[7, "a"] = np.nan
    table.to_csv("both.csv", index=False)
    table.assign(rain=table.rain.replace(rain[~is_dry].iloc[0], "0")).to_csv("zero.csv", index=False)
    with pytest.raises(InputError, match=f"'rain' holds '{dash}', which may mean nil"):
        read_table("both.csv")
    with pytest.raises(InputError, match=f"'rain' holds '{dash}', which may mean nil"):
        LowRankImputer().fit(table)
    for read in (read_table("only.csv"), read_table("zero.csv"), read_table("both.csv", ReadOptions(missing=(dash,)))):
        assert_array_equal(np.isnan(read.values[:, -1]), is_dry)


@pytest.mark.parametrize(("spelling", "step"), [("%y%m%d", 1), ("%d%m%y", 1), ("%G-W%V", 7), ("%GW%V%u", 1)])
def test_packed_dates_and_weeks_keep_their_spacing(spelling, step):
    days = step * np.r_[:200, 230:330]
    dates = (pd.Timestamp("2020-06-01") + pd.to_timedelta(days, "D")).strftime(spelling)
    TRUTH.assign(date=dates).to_csv("t.csv", index=False)
    times = timeline_of(read_table("t.csv")).times
    assert_array_equal(times - times[0], 86_400 * days)


@pytest.mark.parametrize("code", [-9.99, -888.8, 777.7])
def test_a_code_need_not_be_whole(code):
    TRUTH.mask(gap_mask(TRUTH.shape, 0.04), code).to_csv("t.csv", index=False)
    with pytest.raises(InputError, match=f"holds {code}, which looks like a code"):
        read_table("t.csv")


@pytest.mark.parametrize("spelling", ["({:.2f})", "{:.2f}-"])
def test_an_accountants_negatives_do_not_make_their_column_text(spelling):
    TRUTH.assign(a=[f"{v:.2f}" if v >= 0 else spelling.format(-v) for v in TRUTH.a - 20]).to_csv("t.csv", index=False)
    with pytest.raises(InputError, match=r"column 'a' holds .* among numbers"):
        read_table("t.csv")


def test_a_model_is_not_put_over_the_users_own_arrays(cli):
    with_gaps(TRUTH).to_csv("t.csv", index=False)
    np.savez("mine.npz", x=np.arange(5))
    assert "would be lost" in cli("fill", "t.csv", "--save", "mine.npz").err
    with np.load("mine.npz") as kept:
        assert list(kept) == ["x"]


@pytest.mark.parametrize("spelling", ["%b %Y", "%B-%Y", "%Y%m", "%m/%Y"])
def test_months_are_read_as_their_first_days(spelling):
    months = pd.date_range("2001-03-01", periods=300, freq="MS")[::-1]
    TRUTH.assign(date=months.strftime(spelling)).to_csv("t.csv", index=False)
    assert_array_equal(timeline_of(read_table("t.csv")).moments, months.to_numpy())
