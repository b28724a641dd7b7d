"""What a cleaned table keeps and loses, from Python and from the command."""

import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support.everyday import readings

import rankfold as rf


@pytest.mark.parametrize("seed", range(6))
def test_sound_answers_from_one_to_five_are_left_alone_and_a_slip_is_not(seed):
    rng = np.random.default_rng(seed)
    opinion = 0.7 * rng.normal(size=(400, 2)) @ rng.normal(size=(2, 12))
    answers = np.rint(rng.normal(3 + opinion, 0.25)).clip(1, 5)
    typed = answers.copy()
    typed[5, 5] *= 11
    cleaned = rf.RobustPCA().fit(typed).clean(typed)
    assert np.argwhere(cleaned != typed).tolist() == [[5, 5]]
    assert abs(cleaned[5, 5] - answers[5, 5]) <= 1


def test_a_code_is_refused_until_it_is_named_and_then_comes_back():
    table = readings()
    table.loc[::9, "a"], table.loc[4, "a"] = -999, 70
    with pytest.raises(rf.InputError, match=r"missing=\[-999\]"):
        rf.RobustPCA().fit(table)
    cleaned = rf.RobustPCA(missing=-999).fit(table).clean(table)
    assert np.argwhere(cleaned != table).tolist() == [[4, 0]]


def test_reordered_polars_columns_are_refused():
    table = pl.from_pandas(readings())
    with pytest.raises(ValueError, match="order"):
        rf.RobustPCA().fit(table).clean(table[:, ::-1])


def cleaned_and_reasons(table, slips):
    """Checks that the `slips`, added to it, are all that is replaced. Returns the reasons of the other suspects."""
    given = table.to_numpy(float, copy=True)
    for cell, size in slips.items():
        given[cell] += size
    model = rf.RobustPCA().fit(given)
    cleaned = model.clean(given)
    assert sorted(map(tuple, np.argwhere(cleaned != given).tolist())) == sorted(slips)
    assert_allclose(cleaned, table, atol=0.1 * min(map(abs, slips.values())))
    return pd.DataFrame(model.suspects(given)).query("reason != 'error'")


TAILS = {
    "rain": lambda rng, n: ((rng.lognormal(-0.7, 1.6, n) + 0.1) * (rng.random(n) < 0.05)).round(1),
    "rare rain": lambda rng, n: (rng.exponential(4, n) * (rng.random(n) < 0.005)).round(1),
    "income": lambda rng, n: rng.lognormal(10, 1.2, n),
    "debt": lambda rng, n: -rng.pareto(1.5, n),
    "returns": lambda rng, n: rng.standard_t(3, n),
    "children": lambda rng, n: rng.geometric(0.6, n) - 1,
}


@pytest.mark.parametrize("kind", TAILS)
def test_a_long_tail_is_kept(kind):
    table = readings(3000, 6).assign(tail=TAILS[kind](np.random.default_rng(1), 3000))
    kept = cleaned_and_reasons(table, {(7, 1): 9, (900, 4): -9})
    assert set(kept.reason) <= {"long tail", "common"}
    assert set(kept.column) <= {6}


def test_a_value_beyond_a_long_tail_is_replaced():
    rng = np.random.default_rng(0)
    level = np.exp(rng.normal(size=(1500, 1)))
    table = pd.DataFrame(level * rng.lognormal(0, 0.1, (1500, 6)))
    assert set(cleaned_and_reasons(table, {(3, 2): 50}).reason) <= {"long tail", "group", "confirmed", "whole row"}


@pytest.mark.parametrize(("columns", "share"), [("abc", 0.2), ("abc", 0.01), ("ab", 0.05), ("a", 0.1)])
def test_an_effect_that_a_group_of_rows_shares_is_kept(columns, share):
    table, treated = readings(1500, 16, 0.2), np.random.default_rng(0).random(1500) < share
    table.loc[treated, list(columns)] += 4
    kept = cleaned_and_reasons(table, {(int(treated.argmax()), 9): 10, (int(treated.argmin()), 0): -10})
    assert set(kept.reason) <= {"group", "episode"}
    later = table[treated][:1]
    assert_array_equal((model := rf.RobustPCA().fit(table)).clean(later), later)
    assert model.n_components_ <= 4


def test_episodes_whole_rows_and_events_that_a_related_column_confirms_are_kept():
    table = readings(2000, 12)
    table["b"] = table.a + np.random.default_rng(1).normal(0, 0.05, 2000)
    table.loc[300:304, "e"] += 8
    table.loc[700, ["a", "b"]] += 10
    table.loc[900, list("cdefg")] += [30, -40, 50, 30, -20]
    kept = cleaned_and_reasons(table, {(50, 0): 10, (1200, 4): 8})
    assert sorted(set(kept.row)) == [300, 301, 302, 303, 304, 700, 900]
    assert kept.groupby("row").reason.first()[[302, 900]].tolist() == ["episode", "whole row"]


def test_a_single_event_is_confirmed_by_the_column_most_like_its_own():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        rng.normal(size=(600, 2)) @ [[1, 1, 0, 0, 0.7, 0.7, -0.7, 0.5], [0, 0, 1, 1, 0.7, -0.7, 0.7, 1]]
    )
    table += rng.normal(0, 0.1, table.shape)
    table.loc[70, [0, 1]] += 12
    kept = cleaned_and_reasons(table, {(50, 0): 12})
    assert kept[["row", "column", "reason"]].to_numpy().tolist() == [[70, 0, "confirmed"], [70, 1, "confirmed"]]


@pytest.mark.parametrize("share", [0.002, 0.02, 0.1])
def test_errors_that_meet_by_chance_are_replaced(share):
    rng, table = np.random.default_rng(2), readings(1000, 20).to_numpy()
    wrong = rng.random(table.shape) < share
    changed = rf.RobustPCA().fit(given := table + 6 * wrong).clean(given) != given
    assert changed[wrong].mean() > 0.99
    assert changed[~wrong].mean() < 1e-3


def test_the_command_lists_what_it_keeps_with_the_reason(cli, tmp_path):
    table = readings(500)
    table.loc[100:103, "c"] += 30
    table.loc[7, "a"] += 10
    table.round(3).to_csv(tmp_path / "t.csv", index=False)
    assert "4 unusual cells, by reason: episode 4" in cli("separate", tmp_path / "t.csv").err
    assert pd.read_csv(tmp_path / "t.suspects.csv").reason.tolist() == ["error", *["episode"] * 4]
    assert np.argwhere(pd.read_csv(tmp_path / "t.cleaned.csv") != table.round(3)).tolist() == [[7, 0]]


def test_a_pandas_index_in_parquet_comes_back(cli, tmp_path):
    table = readings(400, 5).iloc[[*range(0, 150), 200, 390, 399]].query("a > 19")
    table.to_parquet(tmp_path / "t.parquet")
    assert cli("separate", tmp_path / "t.parquet").status == 0
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "t.cleaned.parquet"), table)


def test_real_tables_keep_their_cells_and_lose_added_errors(data):
    table = pd.read_csv(data / "sensors/AirQualityUCI.csv", sep=";", decimal=",").iloc[:9357, 2:15]
    table = table.replace(-200, np.nan).to_numpy()
    wrong = (np.random.default_rng(0).random(table.shape) < 0.01) & ~np.isnan(table)
    given = table + 6 * np.nanstd(table, 0) * wrong
    changed = np.abs(rf.RobustPCA().fit(given).clean(given) - given) > 0
    assert changed[wrong].mean() > 0.95
    assert changed[~wrong].mean() < 1e-3


def test_a_real_trial_keeps_its_high_bilirubin_and_the_levels_of_its_scales(data):
    table = pd.read_csv(data / "mixed/pbcseq.csv.gz")[:1000]
    kept = ["bili", "edema", "stage"]
    pd.testing.assert_frame_equal(rf.RobustPCA().fit(table).clean(table)[kept], table[kept])


COLUMNS = {
    "amount": lambda rng, n: rng.normal(50, 9, n).round(3),
    "answers": lambda rng, n: rng.integers(1, 6, n),
    "flag": lambda rng, n: (rng.random(n) < 0.1).astype(int),
    "rain": lambda rng, n: (rng.lognormal(0, 1.2, n) * (rng.random(n) < 0.2)).round(1),
    "counter": lambda rng, n: np.arange(n) + 7,
    "words": lambda rng, n: rng.choice(["oak", "elm", "ash"], n),
    "code": lambda rng, n: np.where(rng.random(n) < 0.1, -999, rng.normal(5, 1, n).round(3)),
    "typo": lambda rng, n: np.array([*rng.normal(size=n - 1).round(3), "1.2x"], object),
}


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=15)
@given(
    kinds=st.dictionaries(st.sampled_from(["x", "y", "sample", "week", "site"]), st.sampled_from(list(COLUMNS))),
    told=st.fixed_dictionaries(
        {}, optional={"missing": st.just(-999), "ignore": st.just("b"), "threshold": st.just(2)}
    ),
    seed=st.integers(0, 99),
)
@example(kinds={"x": "amount", "y": "counter"}, told={}, seed=0)
@example(kinds={"x": "flag", "y": "flag", "sample": "flag"}, told={}, seed=1)
@example(kinds={"x": "amount", "y": "rain", "sample": "flag", "week": "rain"}, told={}, seed=1)
def test_the_estimator_and_the_command_give_the_same_table_or_the_same_refusal(kinds, told, seed, cli, tmp_path):
    rng, table = np.random.default_rng(seed), readings(120, 6, seed=seed)
    table = table.mask(rng.random(table.shape) < 0.03) + 15 * (rng.random(table.shape) < 0.01)
    table = table.round(3).assign(**{name: COLUMNS[kind](rng, 120) for name, kind in kinds.items()})
    table.to_csv(tmp_path / "t.csv", index=False)
    run = cli("separate", tmp_path / "t.csv", *(f"--{name}={value}" for name, value in told.items()))
    try:
        cleaned = rf.RobustPCA(**told | {"ignore": list(told.get("ignore", "")) or None}).fit(table).clean(table)
    except rf.InputError as refusal:
        row, cause = re.match(r"Row (\d+), (column .*? holds \S+)", str(refusal)).groups()
        assert f"line {int(row) + 2}, {cause}" in run.err
        return
    assert run.status == 0, run.err
    written = pd.read_csv(tmp_path / "t.cleaned.csv")
    assert_array_equal(written != table, cleaned != table)
    for name in written.select_dtypes("number"):  # a file's new numbers are rounded as their column's are
        assert_allclose(written[name], cleaned[name], atol=0.051 if kinds.get(name) == "rain" else 0.006)


@pytest.mark.parametrize("kind", ["rain", "income", "children"])
def test_a_long_tail_excuses_nothing_on_its_short_side(kind):
    table = readings(3000, 6).assign(tail=TAILS[kind](np.random.default_rng(1), 3000).astype(float))
    table.loc[[40, 800, 2100], "tail"] = -np.array([4, 6, 9]) * table["tail"].std()
    changed = rf.RobustPCA().fit(table).clean(table) != table
    assert np.argwhere(changed).tolist() == [[40, 6], [800, 6], [2100, 6]]


def test_a_tail_ends_at_a_gap_but_not_at_a_heap_or_a_rare_sign():
    rng = np.random.default_rng(0)
    hours = np.where(rng.random(3000) < 0.5, 40, (rng.normal(8, 2.5, 3000).round() * 5).clip(5))
    hours[rng.choice(3000, 12)] = 98
    balance = rng.exponential(50, 3000) * rng.choice([0, 1, -1], 3000, p=[0.79, 0.2, 0.01])
    table = readings(3000, 6).assign(hours=hours, balance=balance)
    table.loc[9, "hours"] = 400
    assert np.argwhere(rf.RobustPCA().fit(table).clean(table) != table).tolist() == [[9, 6]]


@pytest.mark.parametrize("kinds", ["flag flag flag", "amount rain flag rain", "flag flag answers flag rain"])
@pytest.mark.parametrize("n_rows", [120, 1000])
def test_coarse_columns_do_not_make_the_noise_of_the_others_pass_for_rank(kinds, n_rows):
    rng, table = np.random.default_rng(1), readings(n_rows, 6, seed=1)
    table = table.assign(**{f"x{at}": COLUMNS[kind](rng, n_rows) for at, kind in enumerate(kinds.split())})
    table.loc[9, "a"] += 15
    model = rf.RobustPCA().fit(table)
    assert model.n_components_ <= 4
    assert np.argwhere(model.clean(table) != table).tolist() == [[9, 0]]
