"""What holds for the outputs of every command: they destroy nothing, and show nothing to new readers."""

import io
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support.everyday import readings, star_log, with_gaps

from rankfold.base.archive import write_archive

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs file modes, signals and named pipes")


@pytest.fixture(autouse=True)
def _inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with_gaps(readings(60, 4)).to_csv("table.csv", index=False)
    star_log(40, 20).to_csv("log.csv", index=False)
    np.save("A.npy", matrices := np.random.default_rng(0).normal(size=(40, 3, 3)))
    np.save("y.npy", matrices.sum((1, 2)))
    before = os.umask(0o022)
    yield
    os.umask(before)


def modes(known):
    return {path.name: path.stat().st_mode & 0o777 for path in Path().iterdir() if path not in known}


@posix_only
@pytest.mark.parametrize(
    ("private", "line"),
    [
        ("table.csv", "fill table.csv --mask mask.xlsx --intervals ends.parquet --report page.html"),
        ("table.csv", "separate table.csv"),
        ("table.csv", "track table.csv -o out.csv --state state.npz --components axes.csv"),
        ("log.csv", "fit log.csv -o model.npz --report page.html"),
        ("y.npy", "sense A.npy y.npy -o matrix.npy"),
    ],
)
def test_outputs_of_a_private_file_are_private(cli, private, line):
    Path(private).chmod(0o600)
    inputs = set(Path().iterdir())
    assert cli(*line.split()).status == 0
    assert set(modes(inputs).values()) == {0o600}


@posix_only
@pytest.mark.parametrize(
    ("given", "old", "expected"),
    [(0o644, None, 0o644), (0o440, None, 0o640), (0o600, 0o664, 0o600), (0o644, 0o600, 0o600)],
)
def test_an_output_has_the_readers_that_the_input_and_its_earlier_self_share(cli, given, old, expected):
    Path("table.csv").chmod(given)
    if old:
        Path("out.csv").touch()
        Path("out.csv").chmod(old)
    assert cli("fill", "table.csv", "-o", "out.csv").status == 0
    assert modes(())["out.csv"] == expected


@posix_only
def test_privacy_passes_through_a_folder_a_model_and_standard_input(cli, monkeypatch):
    Path("parts").mkdir()
    star_log(40, 20).to_parquet("parts/0.parquet")
    for name in ("parts/0.parquet", "table.csv"):
        Path(name).chmod(0o600)
    inputs = set(Path().iterdir())
    cli("fit", "parts", "-o", "model.npz")
    cli("recommend", "model.npz", "-o", "top.csv")
    with Path("table.csv").open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        cli("fill", "-", "-o", "out.csv")
    assert [modes(inputs)[name] for name in ("model.npz", "top.csv", "out.csv")] == [0o600] * 3


@pytest.mark.parametrize(
    "line",
    [
        "fit log.csv -o table.csv",
        "fit log.csv -o state.npz",
        "fit log.csv -o new.npz --report table.csv",
        "fit log.csv -o new.npz --checkpoint model.bin",
        "fill table.csv -o model.bin",
        "fill table.csv -o old.html",
        "fill table.csv --report log.csv",
        "track table.csv --state log.csv",
        "track table.csv --components state.npz",
        "sense A.npy y.npy -o state.npz",
    ],
)
def test_a_file_of_another_kind_is_not_replaced(cli, line):
    write_archive("state.npz", "stream", {})
    write_archive("model.bin", "recommender", {})
    Path("old.html").write_text("<p>A page")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    run = cli(*line.split())
    assert (run.status, f"{line.split()[-1]} was not saved by rankfold as" in run.err) == (1, True)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_an_earlier_output_is_replaced_whatever_its_name_and_state(cli):
    Path("cut.npz").write_bytes(b"PK\x03\x04")
    Path("empty").touch()
    for output in ("cut.npz", "empty", "model", "model"):
        assert cli("fit", "log.csv", "-o", output, "--report", "page").status == 0


@pytest.mark.parametrize("command", ["fill", "track"])
def test_the_file_behind_standard_input_is_an_input(cli, monkeypatch, command):
    before = Path("table.csv").read_bytes()
    with Path("table.csv").open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        assert "is also an input" in cli(command, "-", "-o", "table.csv").err
    assert Path("table.csv").read_bytes() == before


def test_standard_output_is_not_appended_to_the_input(cli, monkeypatch):
    with Path("table.csv").open("a") as file:
        monkeypatch.setattr(sys, "stdout", file)
        assert "goes to an input" in cli("track", "table.csv").err


@posix_only
def test_sigterm_in_the_middle_of_writing_leaves_no_file():
    os.mkfifo("out.csv")  # nobody reads it, so the command waits there with the mask written
    inputs = set(Path().iterdir())
    line = [sys.executable, "-m", "rankfold", "fill", "table.csv", "-o", "out.csv", "--mask", "mask.csv"]
    with subprocess.Popen(line, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not any(path.stat().st_size for path in Path().glob(".*")):
            time.sleep(0.02)
        process.terminate()
    assert (process.returncode, modes(inputs)) == (128 + signal.SIGTERM, {})


def test_standard_output_may_lack_greek_letters(monkeypatch, cli):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp1252", write_through=True))
    assert cli("reproduce", "--list").status == 0
    assert b"\\u03ba" in written.getvalue()
