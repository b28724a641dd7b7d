"""What a cleaned table keeps and loses, from Python and from the command."""

import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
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


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    kinds=st.dictionaries(st.sampled_from(["x", "y", "sample", "week", "site"]), st.sampled_from(list(COLUMNS))),
    told=st.fixed_dictionaries(
        {}, optional={"missing": st.just(-999), "ignore": st.just("b"), "threshold": st.just(2)}
    ),
    seed=st.integers(0, 99),
)
def test_the_estimator_and_the_command_give_the_same_table_or_the_same_refusal(kinds, told, seed, cli, tmp_path):
    rng, table = np.random.default_rng(seed), readings(120, 6, seed=seed)
    table = table.mask(rng.random(table.shape) < 0.03) + 15 * (rng.random(table.shape) < 0.01)
    table = table.round(3).assign(**{name: COLUMNS[kind](rng, 120) for name, kind in kinds.items()})
    table.to_csv(tmp_path / "t.csv", index=False)
    run = cli("separate", tmp_path / "t.csv", *(f"--{name}={value}" for name, value in told.items()))
    try:
        cleaned = rf.RobustPCA(**told | {"ignore": list(told.get("ignore", ""))}).fit(table).clean(table)
    except rf.InputError as refusal:
        row, cause = re.match(r"Row (\d+), (column .*? holds \S+)", str(refusal)).groups()
        assert f"line {int(row) + 2}, {cause}" in run.err
        return
    assert run.status == 0, run.err
    written = pd.read_csv(tmp_path / "t.cleaned.csv")
    assert_array_equal(written != table, cleaned != table)
    numbers = list(written.select_dtypes("number"))
    assert_allclose(written[numbers], cleaned[numbers], atol=0.006)  # a file's new numbers are rounded
