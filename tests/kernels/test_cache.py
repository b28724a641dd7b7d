"""Each test runs kernels in new processes, from a copy of the package."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rankfold as rf

PROBE = """
from rankfold.kernels.cpu.jit import kernel
from rankfold.kernels.cpu.probe_helper import scaled

@kernel
def probe(x):
    return scaled(x)
"""
HELPER = """
from rankfold.kernels.cpu.jit import helper

@helper
def scaled(x):
    return {} * x
"""
COMPILE = "from rankfold.cli.app import main; main(['compile'])"
FIT_CLICKS = """
import numpy as np, rankfold as rf
clicks = np.argwhere(np.random.default_rng(0).random((200, 60)) < 0.3)
print(rf.Recommender().fit(clicks).predict(clicks[:50]).tolist())
"""
# File modes would not stop root, so Numba's test of a folder is made to fail.
LOCK = """
import tempfile
def try_folder(dir, allowed=tempfile.TemporaryFile):
    if {}:
        raise PermissionError
    return allowed(dir=dir)
tempfile.TemporaryFile = try_folder
"""


@pytest.fixture
def kernels(tmp_path):
    shutil.copytree(Path(rf.__file__).parent, tmp_path / "rankfold", ignore=shutil.ignore_patterns("__pycache__"))
    folder = tmp_path / "rankfold/kernels/cpu"
    (folder / "probe.py").write_text(PROBE)
    (folder / "probe_helper.py").write_text(HELPER.format(2))
    return folder


def python(kernels, code):
    environment = os.environ | {"PYTHONPATH": str(kernels.parents[2]), "NUMBA_CACHE_DIR": str(kernels / "compiled")}
    return subprocess.run([sys.executable, "-Bc", code], env=environment, capture_output=True, text=True)


def probe(kernels, before=""):
    """What the kernel makes of 3, and whether it had to be compiled."""
    run = python(kernels, before + "from rankfold.kernels.cpu.probe import probe; print(probe(3))")
    assert run.returncode == 0, run.stderr
    return int(run.stdout), "Compiling" in run.stderr


def test_a_new_helper_reaches_a_kernel_whose_own_file_is_unchanged(kernels):
    assert probe(kernels) == (6, True)
    (code,) = kernels.rglob("*.nbc")
    old_code = code.read_bytes()
    (kernels / "probe_helper.py").write_text(HELPER.format(5))
    assert probe(kernels) == (15, True)
    code.write_bytes(old_code)  # as after a crash between writing the index and the code
    assert probe(kernels) == (15, True)


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_an_empty_cache_file_costs_one_compile(kernels, pattern):
    probe(kernels)
    (file,) = kernels.rglob(pattern)
    file.write_bytes(b"")
    assert [probe(kernels), probe(kernels)] == [(6, True), (6, False)]


def test_a_cache_file_that_cannot_be_read_or_replaced_is_done_without(kernels):
    probe(kernels)
    (index,) = kernels.rglob("*.nbi")
    index.unlink()
    index.mkdir()  # file modes would not stop root
    assert probe(kernels) == (6, True)


@pytest.mark.parametrize("locked", ["'compiled' in dir", "True"], ids=["the cache", "every folder"])
def test_kernels_are_read_from_a_folder_that_cannot_be_written(kernels, locked):
    probe(kernels)
    assert probe(kernels, LOCK.format(locked)) == (6, False)


def test_what_compile_builds_is_what_a_later_call_looks_for(kernels):
    (kernels / "signatures.json").write_text('{"probe.probe": ["(int64,)"]}')
    run = python(kernels, COMPILE)
    assert run.returncode == 0, run.stderr
    assert f"ready in {kernels / 'compiled'}" in run.stderr
    assert probe(kernels) == (6, False)


def test_compile_fails_where_it_can_save_nothing(kernels):
    (kernels / "signatures.json").write_text('{"probe.probe": ["(int64,)"]}')
    run = python(kernels, LOCK.format(True) + COMPILE)
    assert run.returncode == 1
    assert "NUMBA_CACHE_DIR" in run.stderr


def test_the_run_that_compiles_gives_the_same_bits_as_later_ones(kernels):
    first, later = python(kernels, FIT_CLICKS), python(kernels, FIT_CLICKS)
    assert (first.returncode, "Compiling" in first.stderr, "Compiling" in later.stderr) == (0, True, False)
    assert first.stdout == later.stdout
