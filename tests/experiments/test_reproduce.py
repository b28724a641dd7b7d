"""The command and its quickest experiments. `rankfold reproduce` itself is the test of the others."""

import numpy as np
import polars as pl
import pytest
from matplotlib.colors import to_rgb
from matplotlib.image import imread

from rankfold.experiments.trials import diverged, sensing_trial, steps_to
from rankfold.methods.alecton.solver import Angular
from rankfold.methods.gd import GD
from rankfold.methods.scaled_gd import ScaledGD
from rankfold.planted import relative_error


def test_writes_a_figure_and_tables(cli, tmp_path):
    run = cli("reproduce", "invariance", "-o", tmp_path / "new")
    assert (run.status, run.out.splitlines()[-1]) == (0, "2 of 2 claims held.")
    pixels = imread(tmp_path / "new/invariance.png")[..., :3]
    assert all((abs(pixels - to_rgb(colour)).max(2) < 0.01).sum() > 200 for colour in ("C0", "C1"))  # the two curves
    largest = dict(pl.read_csv(tmp_path / "new/invariance.csv")[:, [0, 2]].iter_rows())
    assert largest["ScaledGD"] < 1e-13 < 1e-2 < largest["GD"]
    assert (tmp_path / "new/invariance.md").read_text(encoding="utf-8").count("| held |") == 2


def test_a_broken_method_fails_its_claim_and_the_command(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(ScaledGD, "direction", GD.direction)
    run = cli("reproduce", "invariance", "-o", tmp_path)
    assert (run.status, "FAILED" in run.out) == (1, True)
    assert "**FAILED**" in (tmp_path / "invariance.md").read_text(encoding="utf-8")


def test_the_radial_phase_is_put_to_the_test(cli, tmp_path, monkeypatch):
    assert cli("reproduce", "alecton-radial", "-o", tmp_path).status == 0
    monkeypatch.setattr(Angular, "radial", lambda self, count: None)
    assert "FAILED" in cli("reproduce", "alecton-radial", "-o", tmp_path).out


def test_chlorine_is_skipped_without_its_file(cli, tmp_path):
    run = cli("reproduce", "chlorine", "-o", tmp_path)
    assert (run.status, "skipped" in run.out, "--chlorine" in run.out) == (0, True, True)


def test_chlorine_refuses_another_table(cli, tmp_path):
    np.savetxt(tmp_path / "small.txt", np.random.default_rng(0).random((9, 4)))
    run = cli("reproduce", "chlorine", "-o", tmp_path, "--chlorine", tmp_path / "small.txt")
    assert (run.status, "whole chlorine table" in run.err) == (1, True)


def test_lists_experiments_and_refuses_an_unknown_one(cli):
    assert "step-size" in cli("reproduce", "--list").out
    assert "'step-size'" in cli("reproduce", "stepsize").err


def test_a_trial_reports_the_true_error():
    trial = sensing_trial(10, 2, 200, 5)
    fit = trial.recover(method="scaled_gd", rank=2, callback=lambda progress: progress.n_iter == 7)
    expected = relative_error(fit.to_dense(), trial.truth[0] @ trial.truth[1].T)
    assert trial.errors("scaled_gd", 7)[-1] == pytest.approx(expected)
    blown_up = trial.errors("gd", 100, step=9)
    assert diverged(blown_up)
    assert steps_to(blown_up) == np.inf
