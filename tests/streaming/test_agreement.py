"""`StreamingPCA` and `rankfold track` make the same of the same rows."""

import io
import re
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from support.everyday import readings, with_gaps

import rankfold as rf

LABELS = {
    "id": lambda count: np.arange(count) * 7 % 1009,
    "serial": lambda count: np.arange(count) + 5,
    "day": lambda count: pd.date_range("2024-01-01", periods=count).astype(str),
    "site": lambda count: np.resize(["north", "south", "Average"], count),
    "late": lambda count: np.where(np.arange(count) < 55, np.nan, np.sin(np.arange(count)).round(3)),
    "wet %": lambda count: np.where(np.arange(count) % 5, 95 + 5 * np.sin(np.arange(count)).round(2), np.nan),
}


@st.composite
def streams(draw):
    count = draw(st.sampled_from([20, 70, 150]))
    frame = with_gaps(readings(count, 5, seed=draw(st.integers(0, 9))))
    for name in draw(st.lists(st.sampled_from(list(LABELS)), unique=True, max_size=3)):
        frame.insert(draw(st.integers(0, frame.shape[1])), name, LABELS[name](count))
    if odd := draw(st.sampled_from([None, -999, 20_123.5, np.inf, "failed"])):
        frame["b"] = frame["b"].mask(frame.index == draw(st.integers(0, count - 1)), odd)
    choices = {"missing": [-999, "failed"], "keep": [-999], "ignore": ["b", "c"], "use": list({"id"} & set(frame))}
    names = draw(st.lists(st.sampled_from([name for name in choices if choices[name]]), unique=True, max_size=2))
    return frame, {name: [draw(st.sampled_from(choices[name]))] for name in names}


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(stream=streams())
@example(stream=(readings(20, 5).assign(b=lambda frame: frame["b"].mask(frame.index == 0, np.inf)), {}))
def test_the_same_rows_give_the_same_answer_or_the_same_refusal(cli, tmp_path, stream):
    frame, said = stream
    frame.to_csv(path := tmp_path / "in.csv", index=False)
    run = cli("track", path, *(f"--{name}={value}" for name, (value,) in said.items()))
    model = rf.StreamingPCA(standardize=True, **said)
    try:
        with warnings.catch_warnings(action="ignore"):
            scores, filled = model.follow(pd.read_csv(path))
    except rf.InputError as error:
        row, cause = re.match(r"Row (\d+)(, column '\w+' holds [^.]+)", str(error)).groups()
        assert run.status == 1
        assert f"line {int(row) + 2}{cause}" in run.err
    else:
        out = pd.read_csv(io.StringIO(run.out))
        assert run.status == 0
        np.testing.assert_allclose(out["score"], scores, rtol=1e-3)
        np.testing.assert_allclose(out.iloc[:, model.measured_columns_].astype(float), filled, rtol=1e-8)


def test_a_state_remembers_its_columns_and_codes_for_either(cli, tmp_path):
    clean = with_gaps(readings(120, 5))
    frame = clean.fillna(-200).assign(site="north", id=np.arange(120))
    expected = rf.StreamingPCA(standardize=True).follow(clean)[1]
    frame[:60].to_csv(tmp_path / "in.csv", index=False)
    cli("track", tmp_path / "in.csv", "--missing=-200", "--state", state := tmp_path / "state.npz")
    for later in (frame[60:90], frame[60:90][list(clean)], clean[60:90].to_numpy()):
        assert rf.StreamingPCA.load(state).follow(later)[1] == pytest.approx(expected[60:90])
    rf.StreamingPCA.load(state).partial_fit(frame[60:90]).save(state)
    frame[90:].to_csv(tmp_path / "in.csv", index=False)
    out = pd.read_csv(io.StringIO(cli("track", tmp_path / "in.csv", "--state", state).out))
    assert out[list(clean)].to_numpy() == pytest.approx(expected[90:])


def test_labels_are_named_and_codes_refused_in_python():
    with pytest.warns(UserWarning, match=r"id \(id\)"):
        model = rf.StreamingPCA().fit(readings(60, 4).assign(id=np.arange(60)))
    assert model.components_.shape[1] == len(model.measured_columns_) == 4
    rows = with_gaps(readings(60, 4)).to_numpy()
    with pytest.raises(rf.InputError, match=r"missing=\[-999\]"):
        rf.StreamingPCA().fit(np.nan_to_num(rows, nan=-999))
    told = rf.StreamingPCA(missing=-999).fit(np.nan_to_num(rows, nan=-999))
    assert np.array_equal(told.mean_, rf.StreamingPCA().fit(rows).mean_)


def test_reordered_polars_columns_are_refused_where_scikit_learn_knows_no_names():
    frame = pl.from_pandas(readings(60, 4))
    model = rf.StreamingPCA().fit(frame)
    vars(model).pop("feature_names_in_", None)  # as up to version 1.6
    with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError, match="order"):
        model.partial_fit(frame.select("b", "a", "c", "d"))


@pytest.mark.filterwarnings("ignore:Left as they are")
@pytest.mark.parametrize("save", [pd.DataFrame.to_csv, pd.DataFrame.to_parquet])
def test_rows_that_sum_up_the_others_are_not_learned(cli, tmp_path, save):
    rows = with_gaps(readings(90, 5)).rename(index=lambda row: f"site {row}")
    frame = pd.concat([rows, rows.agg(["mean", "std", "sum"]).round(3)]).reset_index(names="place")
    plain, model = rf.StreamingPCA(standardize=True), rf.StreamingPCA(standardize=True)
    expected, (scores, filled) = plain.follow(rows)[0], model.follow(frame)
    np.testing.assert_array_equal(scores, np.r_[expected, [np.nan] * 3])
    assert np.array_equal(filled[90:], frame.iloc[90:, 1:])
    assert np.array_equal(model.components_, plain.components_)
    save(frame, tmp_path / "table", index=False)
    out = pd.read_csv(io.StringIO(cli("track", tmp_path / "table").out))
    assert out["score"].dropna().to_numpy() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("has_header", [True, False])
def test_a_state_of_version_1_finds_its_columns(cli, tmp_path, has_header):
    rows, state = with_gaps(readings(100, 4)), tmp_path / "state.npz"
    rf.StreamingPCA(standardize=True).fit(rows[:97]).save(state)
    with np.load(state) as saved:
        members = {name: saved[name] for name in saved if name not in ("schema", "keep", "wild", "first_rows")}
    np.savez(state, **members | {"format_version": 1, "columns": [-1, 0, 1, 2, 3]})
    rows[97:].to_csv(tmp_path / "in.csv", header=has_header)
    out = pd.read_csv(io.StringIO(cli("track", tmp_path / "in.csv", "--state", state).out), header=None)
    expected = rf.StreamingPCA(standardize=True).follow(rows)[0]
    assert out.iloc[-3:, -1].to_numpy(float) == pytest.approx(expected[97:], rel=1e-3)


@pytest.mark.filterwarnings("ignore:Left as they are")
@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas])
@pytest.mark.parametrize("size", [1, 7])
def test_short_first_batches_end_in_the_columns_and_model_of_a_long_one(convert, size):
    frame = convert(with_gaps(readings(70, 6)).assign(n=np.arange(70) + 5, site=[None, *["north"] * 69]))
    whole, parts = rf.StreamingPCA().fit(frame), rf.StreamingPCA()
    for start in range(0, 70, size):
        parts.partial_fit(frame[start : start + size])
    assert parts.measured_columns_.tolist() == list(range(6))
    assert np.array_equal(parts.components_, whole.components_)


def test_track_keeps_a_label_from_running_as_a_formula(cli, tmp_path):
    names = ["=1+1", '=HYPERLINK("a","b")', "-1", "@ann", "bob"]
    readings(60, 4).assign(who=np.resize(names, 60)).to_csv(tmp_path / "in.csv", index=False)
    out = pd.read_csv(io.StringIO((run := cli("track", tmp_path / "in.csv")).out))
    assert "formula" in run.err
    assert out["who"][:5].tolist() == ["'" + name for name in names[:2]] + names[2:]
