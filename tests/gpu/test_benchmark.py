"""The benchmark runs, and its rival computes the same sweep, which it checks itself."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from rankfold import planted


@pytest.mark.filterwarnings("ignore:Sparse ", "ignore::rankfold.errors.ConvergenceWarning")
@pytest.mark.usefixtures("gpu")
def test_the_benchmark_runs_on_tiny_data(monkeypatch):
    monkeypatch.syspath_prepend(folder := Path(__file__).parents[2] / "benchmarks")
    monkeypatch.setattr("harness.timed", lambda work, repeats: (1.0, work()))
    benchmark = runpy.run_path(folder / "gpu.py")
    train, test = benchmark["held_out"](planted.ratings(12, 8, 200, np.random.default_rng(0)))
    results = benchmark["whole_fit"](train, test, max_iter=1) + benchmark["sweep"](train, 16)
    results += benchmark["video"](6, 8, max_iter=1)
    assert np.isfinite([found for _, _, found in results]).tolist() == [True] * 6
