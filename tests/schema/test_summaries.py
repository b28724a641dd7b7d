import numpy as np
import pandas as pd
import polars as pl
import pytest
from support.everyday import gap_mask, readings

import rankfold as rf
from rankfold.schema.summaries import summary_rows

KINDS = {
    "readings": lambda rng, n: readings(n, 6, seed=rng).to_numpy(),
    "centred": lambda rng, n: rng.normal(size=(n, 4)).round(2),
    "amounts": lambda rng, n: (rng.lognormal(5, 1, (n, 1)) * rng.lognormal(0, 0.3, (n, 5))).round(),
    "answers": lambda rng, n: (3 + rng.normal(size=(n, 1)) + rng.normal(0, 0.5, (n, 9))).round().clip(1, 5),
}


def found(values, added):
    """`added` gives the label, and perhaps the values, of rows to insert at these places of the result."""
    labels, rows = [f"row {at}" for at in range(len(values))], list(values)
    for at, (label, row) in sorted(added.items()):
        labels.insert(at, label)
        rows.insert(at, row)
    return np.flatnonzero(summary_rows(pl.Series(labels), np.array(rows))).tolist()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("n", [4, 30, 300])
def test_true_summaries_are_found_wherever_they_stand(kind, n):
    values = KINDS[kind](np.random.default_rng(n), n)
    total, half = values.sum(0), n // 2
    assert found(values, {n: ("Total", total)}) == [n]
    assert found(values, {0: ("TOTAL:", total)}) == [0]
    parts = {half: ("Subtotal", values[:half].sum(0)), n + 1: ("Subtotal", values[half:].sum(0))}
    assert found(values, parts | {n + 2: ("Grand total", total)}) == [half, n + 1, n + 2]
    block = {"Min": values.min(0), "Median": np.median(values, 0), "Mean": values.mean(0), "SD": values.std(0, ddof=1)}
    assert found(values, dict(enumerate(block.items(), n))) == [n, n + 1, n + 2, n + 3]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("label", ["Total", "Average", "Max", "SD", "N"])
def test_ordinary_rows_under_those_labels_are_data(kind, label):
    rng = np.random.default_rng(0)
    for n in (12, 60, 300):
        values = KINDS[kind](rng, n)
        assert found(values[1:], {int(rng.integers(n)): (label, values[0])}) == []
        assert found(values[: n - 6], {2 * at + 1: (label, values[-1 - at]) for at in range(6)}) == []


def test_a_total_is_found_although_cells_were_blanked_or_rows_left_out_after_it_was_summed():
    values = readings(100).to_numpy()
    assert found(np.where(gap_mask(values.shape, 0.2), np.nan, values), {100: ("Total", values.sum(0))}) == [100]
    assert found(values[:20], {20: ("Total", values.sum(0))}) == [20]


def test_a_firm_named_total_does_not_hide_the_total():
    values = readings(100).to_numpy()
    assert found(values[1:], {40: ("Total", values[0]), 100: ("Total", values.sum(0))}) == [100]


def test_a_sorted_group_of_average_rows_is_data_although_one_is_the_mean():
    values = readings(200).to_numpy()
    near = values.mean(0) + np.random.default_rng(0).normal(0, 0.1, (20, 8)) * np.arange(20)[:, None] / 20
    assert found(values, {200 + at: ("Average", row) for at, row in enumerate(near)}) == []


def test_unlabelled_sums_include_the_firm_named_total():
    values = readings(30).to_numpy()
    assert found(values[1:], {9: ("Total", values[0]), 30: ("", values.sum(0))}) == [30]


def test_a_total_above_the_table_is_found_among_subtotals():
    values = readings(40).to_numpy()
    parts = {21: ("Subtotal", values[:20].sum(0)), 42: ("Subtotal", values[20:].sum(0))}
    assert found(values, parts | {0: ("Total", values.sum(0))}) == [0, 21, 42]


def test_cleaning_a_typed_table_leaves_its_total_alone(cli, tmp_path):
    table = readings(120, 8).mask(gap_mask((120, 8), 0.1))
    table.loc[120] = table.sum()
    sound = readings(120, 8).iloc[5, 2]
    table.iloc[5, 2] = sound + 60
    table.insert(0, "site", [*(f"s{at}" for at in range(120)), "Total"])
    table.to_parquet(tmp_path / "t.parquet")
    assert cli("separate", tmp_path / "t.parquet").status == 0
    model = rf.RobustPCA().fit(table)
    assert model.suspects(table)[["row", "column"]].tolist() == [(5, 3)]
    for cleaned in (model.clean(table), pd.read_parquet(tmp_path / "t.cleaned.parquet")):
        assert cleaned.iloc[5, 3] == pytest.approx(sound, abs=1)
        pd.testing.assert_frame_equal(cleaned.drop(index=5), table.drop(index=5))
