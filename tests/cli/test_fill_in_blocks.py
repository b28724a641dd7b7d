"""`rankfold fill --memory`, with a limit that leaves room for some 65,000 cells."""

import gzip
import os
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from support.tables import hide, planted_series, planted_table, rms

from rankfold.cli import fill_blocks
from rankfold.io import streams

TIGHT = ("--memory", "402MB")
NAMES, N = list("abcdef"), 24_000


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(streams, "FIRST_BYTES", 1 << 15)
    monkeypatch.setattr(streams, "BLOCK_BYTES", 1 << 15)


def mixed(n=N):
    """The whole numbers, and a frame with gaps, an id, a category, a count and notes."""
    truth, rng = planted_table(n, 6).round(3), np.random.default_rng(2)
    frame = pd.DataFrame(hide(truth, 0.1), columns=NAMES)
    frame.insert(0, "id", [f"{k:06}" for k in rng.permutation(n)])
    frame["side"] = pd.Series(np.where(truth[:, 0] > 0, "north-east, far", "west")).mask(rng.random(n) < 0.1)
    frame["count"] = pd.Series((50 + 9 * truth[:, 1]).round(), dtype="Int64").mask(rng.random(n) < 0.1)
    return truth, frame.assign(note=rng.choice(["=1+1", "two\nlines", "é", ""], n))


def in_blocks(cli, *arguments):
    run = cli("fill", *arguments, *TIGHT)
    assert (run.status, "filled in blocks" in run.err) == (0, True), run.err
    return run


def read(path):
    path = Path(path)
    if path.suffix == ".npy":
        return np.load(path).tobytes(), np.load(path).shape
    if path.suffix == ".parquet":
        return (frame := pl.read_parquet(path)).schema, frame.rows(), pd.read_parquet(path).index.name
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def untidy(frame, path):
    """With a title, a byte-order mark, decimal commas, blank lines, a note, and no end to the last line."""
    text = frame.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n").split("\r\n")
    text[2500:2500] = ["", ";" * 9, "# moved the mast"]
    Path(path).write_bytes("\r\n".join(["\ufeffStation 7", "", *text, "Source: our own"]).encode())


SAVED = {
    "t.csv": lambda frame, path: frame.to_csv(path, index=False),
    "t.csv.gz": lambda frame, path: frame.to_csv(path, index=False, encoding="utf-16"),
    "untidy.csv": untidy,
    "t.parquet": lambda frame, path: frame.astype({"side": "category", "a": "f4"}).set_index("id").to_parquet(path),
    "folder": lambda frame, path: frame.assign(year=np.arange(len(frame)) // 1500).to_parquet(
        path, partition_cols=["year"]
    ),
    "t.npy": lambda frame, path: np.save(path, np.asfortranarray(frame[NAMES].to_numpy())),
}


@pytest.mark.parametrize(
    ("source", "suffix"),
    [
        *((name, "".join(Path(name).suffixes) or ".parquet") for name in SAVED),
        ("t.csv", ".parquet"),
        ("t.parquet", ".csv"),
        ("t.npy", ".csv"),
    ],
)
def test_a_model_writes_the_same_in_blocks_as_in_memory(source, suffix, cli, monkeypatch):
    monkeypatch.setattr(fill_blocks, "_FEWEST_CELLS", 20_000)
    SAVED[source](mixed(4000)[1], source)
    others = ["mask", "intervals", "probabilities"][: 2 if source == "t.npy" else 3]

    def outputs(tag):
        return [f"--{name}={tag}.{name}{suffix}" for name in ("output", *others)]

    learned = in_blocks(cli, source, *outputs("blocks"), "--save", "model.npz")
    whole = cli("fill", source, *outputs("whole"), "--model", "model.npz")
    in_blocks(cli, source, *outputs("again"), "--model", "model.npz")
    for name in ("output", *others):
        assert read(f"blocks.{name}{suffix}") == read(f"whole.{name}{suffix}") == read(f"again.{name}{suffix}")
    assert {line for line in whole.err.splitlines() if "Wrote" not in line} < set(learned.err.splitlines())


def test_a_sample_fills_as_well_as_the_whole_and_finds_what_is_rare(cli):
    truth, frame = mixed()
    rare = np.arange(11_111, 11_141)
    frame.loc[rare, "side"], frame.loc[rare[::3], "side"], frame.loc[rare, ["a", "b"]] = "south", None, [3.0, -3.0]
    frame["sparse"] = pd.Series(truth[:, 2]).where(frame.index.isin(range(17_003, 17_103)))
    frame.insert(0, "depth", np.arange(N) / 4)
    frame.to_csv("t.csv", index=False)
    run = in_blocks(cli, "t.csv", "-o", "blocks.csv", "--report", "page.html")
    assert cli("fill", "t.csv", "-o", "whole.csv").status == 0
    blocks, whole, gaps = pd.read_csv("blocks.csv"), pd.read_csv("whole.csv"), frame[NAMES].isna().to_numpy()
    assert rms((blocks[NAMES].to_numpy() - truth)[gaps]) < 1.02 * rms((whole[NAMES].to_numpy() - truth)[gaps])
    assert (blocks.side[rare[::3]] == "south").mean() > 0.6
    assert rms(blocks["sparse"] - truth[:, 2]) < 0.5 * truth[:, 2].std()
    for said in ("24,000 × 9", "depth (counter)", "Gaps are left in note", "Learned from a sample"):
        assert said in run.err
    assert "describes a sample" in Path("page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("layout", ["bare", "dated", "backwards", "two sites in turn"])
def test_a_series_has_its_neighbours_across_blocks(layout, cli):
    truth = planted_series(N, 6).round(3)
    frame = pd.DataFrame(hide(truth, run=6), columns=NAMES)
    if layout != "bare":
        frame.insert(0, "time", pd.date_range("2020-01-01", periods=N, freq="7min"))
    if layout == "two sites in turn":
        frame = frame.assign(time=np.tile(frame.time[: N // 2], 2), site=np.repeat(["x", "y"], N // 2))
        frame = frame.sort_values("time", kind="stable")
    frame = frame[::-1] if layout == "backwards" else frame
    frame.to_csv("t.csv", index=False)
    assert "neighbouring rows" in in_blocks(cli, "t.csv", "-o", "blocks.csv", "--save", "model.npz").err
    cli("fill", "t.csv", "-o", "same.csv", "--model", "model.npz")
    cli("fill", "t.csv", "-o", "whole.csv")
    blocks, same, whole = (pd.read_csv(f"{name}.csv")[NAMES].to_numpy() for name in ("blocks", "same", "whole"))
    assert_allclose(blocks, same, atol=0.005)
    assert rms(blocks - truth[frame.index]) < 1.05 * rms(whole - truth[frame.index])


@pytest.mark.parametrize("step", [1, -1])
def test_totals_and_subjects_agree_across_blocks(step, cli):
    truth, rng = planted_series(N, 4).round(3), np.random.default_rng(3)
    frame = pd.DataFrame(hide(truth, 0.1), columns=NAMES[:4])
    site, hour = np.divmod(np.arange(N), N // 2)
    frame = frame.assign(time=pd.to_datetime(hour, unit="h"), site=np.array(["x", "y"])[site])
    # The meter creeps through its outage, while the other columns make the model's guesses swing.
    is_out = (hour > 2000) & (hour < 9000)
    meter = pd.Series(rng.random(N) * np.where(is_out, 0.01, 1)).groupby(site).cumsum().round(3)
    frame["meter"] = meter.mask(is_out | (rng.random(N) < 0.1))
    frame["height"] = pd.Series(np.where(site, 120.5, 80.25)).mask(hour > np.where(site, 600, 12_000))
    frame[::step].to_csv("t.csv", index=False)
    run = in_blocks(cli, "t.csv", "--intervals", "ends.csv")
    assert "meter (total); height (constant within subjects)" in run.err
    filled, ends = (pd.read_csv(name)[::step] for name in ("t.filled.csv", "ends.csv"))
    assert (filled.groupby("site").meter.diff().dropna() >= 0).all()
    assert filled.height.tolist() == np.where(site, 120.5, 80.25).tolist()
    assert filled.meter.between(ends.meter_low, ends.meter_high).all()


def test_percentages_that_start_late_have_their_sign_in_every_block(cli):
    frame = pd.DataFrame(planted_table(N, 6).round(2), columns=NAMES)
    frame.assign(f=frame.f[20_000:].map("{}%".format)).to_csv("t.csv", index=False)
    in_blocks(cli, "t.csv")
    assert pd.read_csv("t.filled.csv", dtype=str).f.str.fullmatch(r"-?[0-9.]+%").all()


def with_cell(value):
    def change(frame):
        frame = frame.astype({"c": object})
        frame.loc[20_001, "c"] = value
        return frame

    return change


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (with_cell(-9999), "", "line 20003, column 'c' holds -9999"),
        (with_cell("oops"), "", "line 20003, column 'c' holds 'oops'"),
        (lambda frame: frame.assign(t=np.random.default_rng(0).permutation(N)), "--time t --time-series", "Sort it"),
        (lambda frame: frame.stack().rename_axis(["id", "variable"]).reset_index(name="value"), "", "long table"),
        (lambda frame: frame, "--draws 2", "Leave out --draws"),
        (lambda frame: frame, "--mask mask.xlsx", "written whole"),
    ],
)
def test_what_blocks_cannot_fill_rightly_is_refused(change, flags, message, cli):
    change(pd.DataFrame(hide(planted_table(N, 6).round(3), 0.1), columns=NAMES)).to_csv("t.csv", index=False)
    run = cli("fill", "t.csv", *flags.split(), *TIGHT)
    assert (run.status, os.listdir()) == (1, ["t.csv"])  # noqa: PTH208
    assert message in run.err


def test_a_saved_model_gets_a_report_on_a_later_table(cli):
    frame = mixed(450)[1]
    frame[:400].to_csv("first.csv", index=False)
    frame.iloc[400:, ::-1].to_csv("later.csv", index=False)
    cli("fill", "first.csv", "--save", "model.npz")
    assert cli("fill", "later.csv", "--model", "model.npz", "--report", "page.html").status == 0
    assert "the saved model was fitted to" in Path("page.html").read_text(encoding="utf-8")
