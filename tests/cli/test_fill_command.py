"""`rankfold fill`, from file to file."""

import io
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from rankfold.io.tables import Table

NAMES = list("abcdef")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def planted(n=300, noise=0.1):
    """A rank-2 table with labels, saved as t.csv with a tenth hidden. Returns the whole values and the gaps."""
    rng = np.random.default_rng(0)
    turns = np.linspace(0, 2.6, len(NAMES))
    whole = (rng.normal(size=(n, 2)) @ [np.cos(turns), np.sin(turns)] + noise * rng.normal(size=(n, 6))).round(3)
    gaps = rng.random(whole.shape) < 0.1
    frame = pd.DataFrame(np.where(gaps, np.nan, whole), columns=NAMES)
    frame.insert(0, "id", [f"{k:04}" for k in rng.permutation(n)])
    frame.assign(note=rng.choice(["=1+1", "x, y", ""], n)).to_csv("t.csv", index=False)
    return whole, gaps


def waves(n, phase=0.0):
    """Smooth columns that say nothing about one another at any one time."""
    return np.sin(np.arange(n)[:, None] / [5.3, 7.1, 11.7] + phase).round(4)


def rms(errors):
    return np.sqrt(np.mean(np.square(errors)))


def left_behind():
    return sorted(os.listdir())  # noqa: PTH208


def test_the_gaps_are_filled_and_nothing_else_changes(cli):
    whole, gaps = planted()
    run = cli("fill", "t.csv")
    before, after = (pd.read_csv(name, dtype=str, keep_default_na=False) for name in ("t.csv", "t.filled.csv"))
    assert (run.status, run.out) == (0, "")
    assert_array_equal(before[NAMES] != after[NAMES], gaps)
    assert before[["id", "note"]].equals(after[["id", "note"]])
    assert rms((after[NAMES].to_numpy(float) - whole)[gaps]) < 0.2  # the noise is 0.1, and column means give 1
    for said in ("300 × 6", "id (id), note (text)", f"{gaps.sum()} gaps", "Rank 2", "held-out", "column means"):
        assert said in run.err
    assert "neighbouring rows" not in run.err


def test_intervals_mask_and_report(cli, tmp_path):
    whole, gaps = planted(1500)
    flags = "--intervals", "ends.csv", "--level", 0.8, "--mask", "mask.parquet", "--report", "page.html"
    assert cli("fill", "t.csv", "-o", "out.csv", *flags).status == 0
    ends, mask = pd.read_csv("ends.csv", dtype={"id": str}), pd.read_parquet("mask.parquet")
    low, high = (ends[[f"{name}_{end}" for name in NAMES]].to_numpy() for end in ("low", "high"))
    filled = pd.read_csv("out.csv", dtype={"id": str})
    assert_array_equal(mask[NAMES], gaps)
    assert mask["id"].tolist() == ends["id"].tolist() == filled["id"].tolist()
    assert np.all((low <= filled[NAMES]) & (filled[NAMES] <= high))
    assert_array_equal(low[~gaps], whole[~gaps])
    assert 0.73 < np.mean(((low <= whole) & (whole <= high))[gaps]) < 0.87  # 900 cells, calibrated on 400
    assert "t.csv" in (tmp_path / "page.html").read_text("utf-8")


def test_rounding_never_crosses_a_bound(cli):
    _, gaps = planted()
    assert cli("fill", "t.csv", "--bounds", "-0.5:", "--bounds", "A=:0.12355").status == 0
    fills = pd.read_csv("t.filled.csv")[NAMES].where(gaps)
    assert (fills.min().min(), fills["a"].max()) == (-0.5, 0.12355)
    assert fills["b"].max() > 1


@pytest.mark.parametrize("flags", [(), ("--time", "when", "--by", "site")])
def test_time_gives_the_order_and_series_stay_apart(flags, cli):
    whole, rng = np.vstack([waves(200), waves(200, 2.0)]), np.random.default_rng(0)
    gaps = np.repeat(rng.random((400, 1)) < 0.08, 3, axis=1)
    frame = pd.DataFrame(np.where(gaps, np.nan, whole), columns=NAMES[:3])
    frame["when"] = np.tile(pd.date_range("2024-01-28", periods=200, freq="h").strftime("%d/%m/%Y %H:%M"), 2)
    frame["site"] = np.repeat(["north", "south"], 200)
    frame.iloc[order := rng.permutation(400)].to_csv("t.csv", index=False)
    run = cli("fill", "t.csv", *flags)
    assert "in the order of when, apart for each site" in run.err
    assert rms((pd.read_csv("t.filled.csv")[NAMES[:3]].to_numpy() - whole[order])[gaps[order]]) < 0.1  # means: 0.7


def test_an_empty_row_is_a_missed_reading_only_in_a_series(cli):
    values = waves(200)
    values[50] = np.nan
    pd.DataFrame(values, columns=NAMES[:3]).to_csv("t.csv", index=False)
    cli("fill", "t.csv")
    assert rms(pd.read_csv("t.filled.csv").iloc[50] - waves(200)[50]) < 0.05
    assert "no gap to fill" in cli("fill", "t.csv", "--no-time-series").err


def test_noise_is_said_to_be_beyond_help(cli):
    planted(1000, noise=30)
    assert "Low rank does not help" in cli("fill", "t.csv").err


@pytest.mark.parametrize("content", ["a,b\n1,2\n,3\n", "a\n1\n\n3\n", "a,b\n5,1\n,1\n5,\n", "a,b\n1,2\n"])
def test_tiny_and_constant_tables(content, cli, tmp_path):
    (tmp_path / "t.csv").write_text(content)
    run = cli("fill", "t.csv", "-o", "-", "--report", "page.html", "--intervals", "ends.csv")
    assert run.status == 0
    assert np.isfinite(np.loadtxt(io.StringIO(run.out), delimiter=",", skiprows=1)).all()
    assert run.out.count("\n") == content.count("\n")


def test_a_code_for_missing_stops_it_until_the_flag_is_given(cli):
    planted()
    pd.read_csv("t.csv", dtype=str).fillna(dict.fromkeys(NAMES, "-200")).to_csv("coded.csv", index=False)
    run = cli("fill", "coded.csv")
    assert (run.status, left_behind()) == (1, ["coded.csv", "t.csv"])
    assert "--missing=-200" in run.err
    cli("fill", "coded.csv", "--missing=-200")
    cli("fill", "t.csv")
    assert pd.read_csv("coded.filled.csv").equals(pd.read_csv("t.filled.csv"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.csv", "absent.csv: No such file"),
        (". -o out.csv", "no .parquet file"),
        ("t.csv -o t.csv", "also an input"),
        ("t.csv --mask ./t.csv", "also an input"),
        ("t.csv --in-place --mask t.csv", "also an input"),
        ("t.csv --in-place -o out.csv", "one or the other"),
        ("t.csv -o out.csv --mask out.csv", "same name"),
        ("t.csv -o nowhere/out.csv", "no folder nowhere"),
        ("t.csv -o out.npy --mask mask.csv", "would be lost"),
        ("t.csv --by town", "no column 'town'"),
        ("t.csv --time note", "'note' has no time"),
        ("t.csv --use note", "among numbers"),
        ("t.csv --bounds 3:1", "--bounds cannot be"),
        ("t.csv --level 90", "between 0 and 1"),
        ("t.csv --encoding rot13", "not known"),
    ],
)
def test_a_refusal_is_one_message_and_no_output(arguments, message, cli):
    planted(40)
    run = cli("fill", *arguments.split())
    assert (run.status, run.out, run.err.count("\n"), left_behind()) == (1, "", 1, ["t.csv"])
    assert message in run.err


def test_in_place(cli):
    planted(40)
    assert cli("fill", "t.csv", "--in-place").status == 0
    assert left_behind() == ["t.csv"]
    assert pd.read_csv("t.csv")[NAMES].notna().all(axis=None)


@pytest.mark.parametrize("suffix", [".csv", ".csv.gz", ".xlsx", ".parquet"])
@pytest.mark.parametrize("converted", [False, True])
def test_a_full_disk_leaves_the_old_files(suffix, converted, cli, tmp_path):
    resource = pytest.importorskip("resource")
    planted(1000)
    cli("fill", "t.csv", "-o", out := tmp_path / f"out{suffix}")
    before, limits = out.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        run = cli("fill", *(("t.csv", "-o", out) if converted else (out, "--in-place")), "--mask", "mask.csv.gz")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (run.status, left_behind(), out.read_bytes()) == (1, [out.name, "t.csv"], before)
    assert run.err.count("\n") == run.err.count("File too large") == 1


def test_a_file_of_an_input_folder_is_not_written_over(cli, tmp_path):
    planted(40)
    (tmp_path / "parts").mkdir()
    pd.read_csv("t.csv").to_parquet(part := tmp_path / "parts" / "0.parquet")
    before = part.read_bytes()
    assert "also an input" in cli("fill", "parts", "-o", part).err
    assert part.read_bytes() == before


def test_ctrl_c_in_mid_write_leaves_nothing(cli, monkeypatch):
    def interrupted(self, path, file, values):
        file.write(b"half")
        raise KeyboardInterrupt

    planted(40)
    monkeypatch.setattr(Table, "dump", interrupted)
    run = cli("fill", "t.csv", "--mask", "mask.csv")
    assert (run.status, run.err.strip(), left_behind()) == (130, "", ["t.csv"])


def test_pipes_and_a_reader_that_leaves(tmp_path):
    planted(5000)
    command = [sys.executable, "-u", "-X", "importtime", "-m", "rankfold", "fill", "-", "--mask", "mask.csv"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (tmp_path / "log").open("wb") as log, subprocess.Popen(command, stderr=log, **pipes) as child:
        child.stdin.write((tmp_path / "t.csv").read_bytes())
        child.stdin.close()
        assert child.stdout.readline().startswith(b"id,a,b")
        child.stdout.close()
    lines = (tmp_path / "log").read_text().splitlines()
    assert (child.returncode, left_behind()) == (1, ["log", "t.csv"])
    assert all(line.startswith("import time:") for line in lines)
    assert not any(slow in line for line in lines for slow in ("sklearn", "pandas", "matplotlib"))


def test_an_array_with_three_axes_is_filled_along_all_of_them(cli):
    rng = np.random.default_rng(0)
    whole = np.einsum("ir,jr,kr->ijk", *(rng.normal(size=(length, 2)) for length in (6, 30, 20))).astype(np.float32)
    gaps = rng.random(whole.shape) < 0.6  # which leaves some fibres of the first axis empty
    np.save("cube.npy", np.where(gaps, np.nan, whole))
    assert cli("fill", "cube.npy", "--intervals", "ends.npy").status == 0
    filled, ends = np.load("cube.filled.npy"), np.load("ends.npy").reshape(*whole.shape, 2)
    assert (filled.dtype, gaps.all(0).any()) == (np.float32, True)
    assert_array_equal(filled[~gaps], whole[~gaps])
    assert rms((filled - whole)[gaps]) < 0.02 * whole.std()
    assert (ends[..., 0] <= ends[..., 1]).all()
