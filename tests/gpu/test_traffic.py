"""How often a sweep reads the data, and what crosses between the GPU and the host."""

from collections import Counter

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from support.gpu import Foreign
from triton.runtime import interpreter

import rankfold as rf
from rankfold.base.arrays import on_host
from rankfold.data.cells.gpu import GpuDenseCells
from rankfold.data.cells.protocol import Regression
from rankfold.data.cells.reading import as_cells
from rankfold.kernels.gpu.runtime import INTERPRETED, upload

pytestmark = pytest.mark.usefixtures("gpu", "all_large")


@pytest.fixture
def traffic(monkeypatch):
    """The `reads` of dense cells, and the `bytes` that cross, outside the kernels and their stand-ins."""
    counted = Counter()

    def watch(owner, name, size):
        def watched(*arguments, **options):
            result = original(*arguments, **options)
            counted["bytes"] += size(result)
            return result

        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, watched)

    def unwatched(original, reads):
        def call(*arguments, **options):
            before, result = counted["bytes"], original(*arguments, **options)
            counted["bytes"], counted["reads"] = before, counted["reads"] + reads
            return result

        return call

    watch(torch, "tensor", lambda tensor: tensor.nbytes)
    watch(torch.Tensor, "numpy", lambda array: array.nbytes)
    watch(torch.Tensor, "tolist", lambda values: 8 * np.size(values))
    monkeypatch.setattr(GpuDenseCells, "_read", unwatched(GpuDenseCells._read, 1))
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", unwatched(interpreter.GridExecutor.__call__, 0))
    return counted


def sweeps_of(call, matrix, traffic, **settings):
    """The reads and bytes of each sweep but the first, which includes the start."""
    totals = []
    call(matrix, callback=lambda _: totals.append((traffic["reads"], traffic["bytes"])), **settings)
    return np.diff(totals, axis=0).T


def video(n_frames, n_pixels):
    rng = np.random.default_rng(0)
    frames = 60 * rng.random((n_frames, 3)) @ rng.random((3, n_pixels)) + rng.standard_normal((n_frames, n_pixels))
    return np.where(rng.random(frames.shape) > 0.05, frames, 255 * rng.random(frames.shape)).astype(np.float32)


@pytest.mark.usefixtures("quick_kernels")
def test_a_settled_sweep_of_a_video_reads_it_twice_and_sends_no_line(traffic):
    reads, crossed = sweeps_of(rf.robust_pca, video(250, 9000), traffic)
    assert reads[-1] == 2
    assert 0 < crossed.max() < 2000  # one float64 for each frame


@pytest.mark.usefixtures("quick_kernels")
def test_a_searching_sweep_reads_four_times_and_sends_lines_only_between_stages(traffic):
    reads, crossed = sweeps_of(rf.robust_pca, video(400, 500), traffic)
    assert np.median(reads) == 4
    assert np.mean(crossed < 8 * 400) > 0.6


@pytest.mark.filterwarnings("ignore::rankfold.errors.ConvergenceWarning")
@pytest.mark.parametrize(
    ("call", "settings"),
    [
        (rf.complete, {}),
        (rf.complete, {"method": "scaled_gd", "rank": 2}),
        (rf.complete, {"method": "prec_gd", "rank": 2}),
        (rf.robust_pca, {"method": "scaled_gd", "rank": 2, "outlier_share": 0.1}),
    ],
)
def test_a_sweep_sends_the_same_at_any_size(call, settings, traffic):
    small, large = (sweeps_of(call, video(n, 20), traffic, max_iter=3, **settings)[1] for n in (40, 160))
    assert small.tolist() == large.tolist() != [0, 0]


def test_the_exact_finish_sends_no_factor(traffic):
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((150, 2)) @ rng.standard_normal((2, 20))
    crossed = sweeps_of(rf.complete, np.where(rng.random(matrix.shape) < 0.7, matrix, np.nan), traffic, tol=1e-5)[1]
    assert 0 < crossed[-3:].max() < 8 * 150


@pytest.mark.skipif(not INTERPRETED, reason="counts the interpreter's loads")
@pytest.mark.usefixtures("small_pieces")
def test_only_blocks_in_which_a_line_moved_are_read_again(monkeypatch):
    def counting(pointers, mask, *rest, **options):
        used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        loaded.append(np.sum((used >= matrix.data_ptr()) & (used < matrix.data_ptr() + matrix.nbytes)))
        return load(pointers, mask, *rest, **options)

    matrix, loaded = upload(np.tile([4.8, 5.2], (512, 8))), []
    load, start = interpreter.interpreter_builder.create_masked_load, np.full((512, 1), 5.0)
    monkeypatch.setattr(interpreter.interpreter_builder, "create_masked_load", counting)
    start[300] = 5.5
    regression = Regression(np.ones(512), np.ones(16), np.ones((16, 1)), [0], [0], np.ones(512), np.float32)
    found = as_cells(matrix).refit(0, start, regression)
    assert sum(loaded) == (512 + 128) * 16
    assert_allclose(on_host(found.median), 0.2, rtol=0.3)


@pytest.mark.usefixtures("quick_kernels")
def test_the_data_of_robust_pca_stay_on_the_gpu(traffic):
    rng = np.random.default_rng(0)
    table = Foreign(upload(np.outer(rng.random(700), rng.random(400)) + 0.01 * rng.standard_normal((700, 400))))
    traffic.clear()
    rf.RobustPCA().fit(table).clean(table)
    assert 0 < traffic["bytes"] < table.tensor.nbytes / 4
