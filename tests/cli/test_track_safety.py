"""`rankfold track` loses no row, and learns from no wild value."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.everyday import gap_mask, readings, with_gaps

import rankfold as rf

TABLE = with_gaps(readings(200))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def piped(cli, monkeypatch):
    def run(name, *arguments):
        with Path(name).open() as source, monkeypatch.context() as patch:
            patch.setattr(sys, "stdin", source)
            return cli("track", *arguments)

    return run


def test_the_file_behind_standard_input_is_not_written_over(piped):
    TABLE.to_csv("t.csv", index=False)
    assert "also an input" in piped("t.csv", "-o", "t.csv").err
    assert pd.read_csv("t.csv").equals(TABLE)


@pytest.mark.parametrize(
    ("output", "live", "flags", "encoding"),
    [
        ("out.csv", True, [], "utf-8"),
        ("out.csv", False, ["--scores-only"], "utf-8-sig"),
        ("out.csv", False, [], "utf-16"),
        ("out.csv.gz", False, [], "utf-8"),
    ],
)
def test_a_restart_adds_to_the_earlier_rows(cli, piped, output, live, flags, encoding):
    for part in (TABLE[:120], TABLE[120:190], TABLE[190:]):
        part.to_csv("in.csv", index=False, encoding=encoding)
        arguments = "-o", output, "--state", "state.npz", *flags
        assert (piped("in.csv", *arguments) if live else cli("track", "in.csv", *arguments)).status == 0
    expected = rf.StreamingPCA(standardize=True).follow(TABLE)[0]
    assert pd.read_csv(output, encoding=encoding)["score"].to_numpy() == pytest.approx(expected, rel=1e-3)
    assert sorted(path.name for path in Path().iterdir()) == ["in.csv", output, "state.npz"]


def test_a_restart_spares_other_columns_and_ends_a_cut_line(cli):
    TABLE.to_csv("in.csv", index=False)
    cli("track", "in.csv", "-o", "out.csv", "--state", "state.npz")
    Path("out.csv").write_text(cut := Path("out.csv").read_text()[:-9])
    assert "other columns" in cli("track", "in.csv", "-o", "out.csv", "--state", "state.npz", "--scores-only").err
    assert Path("out.csv").read_text() == cut
    cli("track", "in.csv", "-o", "out.csv", "--state", "state.npz")
    assert pd.read_csv("out.csv")["a"][200:].notna().sum() == 200


def test_a_second_run_is_kept_out_and_a_killed_one_is_gone_on_from(cli):
    text = TABLE.to_csv(index=False)
    Path("in.csv").write_text(text)
    command = [sys.executable, "-m", "rankfold", "track", "-o", "out.csv", "--state", "state.npz"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as first:
        try:
            first.stdin.write(text)
            first.stdin.flush()
            while not Path("state.npz").exists():
                with pytest.raises(subprocess.TimeoutExpired):
                    first.wait(0.05)
            for shared in (["-o", "out.csv"], ["--state", "state.npz"]):
                assert "Another run of track is writing" in cli("track", "in.csv", *shared).err
        finally:
            first.kill()
    assert cli("track", "in.csv", "-o", "out.csv", "--state", "state.npz").status == 0
    assert len(pd.read_csv("out.csv")) == 400


def test_a_grade_that_comes_late_is_no_summary(cli):
    grades = np.where(np.arange(200) % 9 == 1, np.where(np.arange(200) < 100, "Fair", "Average"), "Good")
    TABLE.set_index(pd.Index(grades, name="grade")).to_csv("in.csv")
    cli("track", "in.csv", "-o", "out.csv")
    assert pd.read_csv("out.csv")["grade"].tolist() == grades.tolist()


def test_a_spike_and_a_late_code_are_written_named_and_not_learned(cli, piped):
    table = readings(2400).mask(gap_mask((2400, 8), 0.05))
    table.loc[500, "a"], table.loc[2300, "c"] = 20_123, -9999
    table.to_csv("in.csv", index=False)
    run = piped("in.csv", "-o", "out.csv", "--components", "axes.csv")
    assert run.status == 0
    assert run.err.count("line 502, column 'a' holds 20123") == run.err.count("line 2302, column 'c' holds -9999") == 1
    out = pd.read_csv("out.csv")
    assert (out["a"][500], out["c"][2300]) == (20_123, -9999)
    assert pd.read_csv("axes.csv")["mean"].to_numpy() == pytest.approx(readings(2400).mean().to_numpy(), abs=0.02)
