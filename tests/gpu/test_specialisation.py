"""Triton compiles a kernel for each specialisation of its arguments. A new shape must not bring a new one."""

import numpy as np
import pytest
import scipy.sparse
import torch
from support.gpu import STAND_INS
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime import JITFunction, interpreter
from triton.runtime.jit import create_function_from_signature

import rankfold as rf
from rankfold.data.cells import gpu as cells
from rankfold.data.entries.backend import HalfSweep
from rankfold.data.entries.gpu.backend import GpuBackend
from rankfold.data.entries.gpu.least_squares import GpuEntryProblem, padded_factor
from rankfold.data.entries.gpu.triplets import as_gpu_triplets
from rankfold.kernels.gpu import jit, products
from rankfold.kernels.gpu.runtime import INTERPRETED, upload
from rankfold.kernels.gpu.tukey import Task

pytestmark = [pytest.mark.usefixtures("gpu"), pytest.mark.skipif(not INTERPRETED, reason="hooks the interpreter")]


@pytest.fixture
def keys(monkeypatch):
    """What each launch would be compiled for, by Triton's own rule. No kernel runs."""
    found, binders, backend = set(), {}, make_backend(GPUTarget("cuda", 90, 32))

    def bind(self, grid):
        if self not in binders:
            compiled = JITFunction(self.fn, **self.kwargs)
            binders[self] = create_function_from_signature(compiled.signature, compiled.params, backend)
        return lambda *arguments, **_: found.add((self.fn.__name__, *binders[self](*arguments)[1]))

    monkeypatch.setattr(interpreter.InterpretedFunction, "__getitem__", bind)
    monkeypatch.setattr(jit, "TILE", jit.WARP_TILE)
    return found


def test_robust_pca_of_a_table_compiles_two_kernels_and_other_shapes_none(keys, monkeypatch):
    for name, stand_in in STAND_INS.items():
        launch = getattr(cells, name)
        monkeypatch.setattr(cells, name, lambda *given, f=launch, g=stand_in: (f(*given), g(*given))[1])
    rng, counts = np.random.default_rng(0), []
    for shape, rank in (((569, 30), 12), ((64, 32), 3), ((301, 17), 5), ((33, 500), 9), ((16, 4), 1)):
        table = rng.normal(size=(shape[0], rank)) @ rng.normal(size=(rank, shape[1])) + rng.normal(0, 0.1, shape)
        rf.robust_pca(upload(table)[:, shape[1] % 2 :], device="cuda")
        counts.append(len(keys))
    assert 0 < counts[0] == counts[-1] <= 2


@pytest.mark.usefixtures("all_large")
def test_a_large_matrix_is_compiled_for_by_layout_alone(keys):
    def read(*shapes):
        for n_rows, n_columns, skipped in shapes:
            found = cells.as_gpu_cells(upload(np.ones((n_rows, n_columns + skipped), np.float32))[:, skipped:])
            for axis in (0, 1):
                own, other = (upload(np.ones(found.shape[at], np.float32)) for at in (axis, 1 - axis))
                for rank, width in ((0, 3), (1, 4), (4, 8), (3, 3)):
                    task = Task(own, other, other.expand(width, -1), torch.float32)
                    found._read(axis, cells.Visit(task, own.expand(rank, -1), own > 0))
        return len(keys)

    assert read((256, 512, 0), (257, 300, 0)) == read((1024, 272, 0), (512, 301, 0), (333, 256, 1), (256, 256, 3)) == 8


def test_the_passes_over_entries_are_compiled_by_width_alone(keys):
    counts, identity = [], np.eye(5)
    for shape in ((40, 50), (32, 64), (17, 16), (1000, 33)):
        triplets = as_gpu_triplets(scipy.sparse.coo_array(np.ones(shape)))
        entries, problem, factors = GpuBackend(triplets), GpuEntryProblem(triplets), [np.ones((n, 5)) for n in shape]
        with np.errstate(all="ignore"):
            entries.assign(0, factors[0]), entries.assign(1, factors[1])
            for side in (0, 1):
                entries.improve(side, HalfSweep(identity, identity, identity, identity[:3], np.float64(0.5), 1.0))
            problem.gradient(*factors), problem.along(*factors, *factors), problem.misfit(*factors)
        skipped = shape[0] % 16
        products.paired_dots(*map(padded_factor, factors), triplets.rows[skipped:], triplets.cols[skipped:])
        counts.append(len(keys))
    assert 0 < counts[0] == counts[-1]
