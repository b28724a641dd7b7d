"""These tests run on a GPU if there is one, and otherwise under Triton's interpreter. Run them with `make test-gpu`."""

import os

import numpy as np
import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read as Triton is imported
    torch.set_num_threads(1)  # the tensors are tiny

from support.gpu import STAND_INS
from triton.language import constexpr
from triton.runtime import interpreter

from rankfold.data.cells import gpu as cells
from rankfold.data.devices import using_device
from rankfold.data.entries.gpu import grouped, triplets
from rankfold.kernels.gpu import jit, narrow, runtime


@pytest.fixture
def gpu():
    with using_device("cuda"):
        yield runtime.gpu()


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """For the contracts that both devices must meet."""
    with using_device(request.param):
        yield request.param


@pytest.fixture
def small_pieces(monkeypatch):
    """Tiles as on a GPU, and chunks and bands so short that tiny data have several."""
    monkeypatch.setattr(jit, "TILE", jit.WARP_TILE)
    monkeypatch.setattr(grouped, "CHUNK", 6)
    monkeypatch.setattr(triplets, "BAND", 37)


@pytest.fixture
def all_large(monkeypatch):
    """Tiny matrices are read by the kernel for large ones."""
    monkeypatch.setattr(narrow, "LARGE", 0)


@pytest.fixture
def quick_kernels(monkeypatch):
    """With no GPU, NumPy stands in for the kernels of robust regression, so that whole fits take moments."""
    for name, stand_in in STAND_INS.items() if runtime.INTERPRETED else ():
        monkeypatch.setattr(cells, name, stand_in)


@pytest.fixture(autouse=True)
def as_strict_as_a_gpu(monkeypatch):
    """Make fail in main memory what would fail on a GPU: stray tensors, unwritten outputs and bad addresses."""
    if not runtime.INTERPRETED:
        yield
        return
    spans, call, builder = [], interpreter.GridExecutor.__call__, interpreter.interpreter_builder

    def checked_call(self, *arguments, **options):
        spans.clear()
        for name, value in zip(self.arg_names, arguments, strict=True):
            assert type(value) in (torch.Tensor, bool, int, float, constexpr), f"{name} is a {type(value)}"
            if torch.is_tensor(value):
                assert value.device == runtime.gpu(), f"{name} is on {value.device}"
                assert value.is_contiguous() or name == "matrix", f"{name} is not contiguous"
                reach = 1 + sum((length - 1) * step for length, step in zip(value.shape, value.stride(), strict=True))
                spans.append((value.data_ptr(), value.data_ptr() + reach * value.itemsize))
        with np.errstate(over="ignore"):  # as silently as on a GPU
            return call(self, *arguments, **options)

    def bounded(access, mask_at):
        def checked(*arguments, **options):
            used = arguments[0].data[np.broadcast_to(arguments[mask_at].data, arguments[0].data.shape).astype(bool)]
            if used.size:
                first, last = used.min(), used.max()
                assert any(low <= first and last < high for low, high in spans), "an address outside every argument"
            return access(*arguments, **options)

        return checked

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", checked_call)
    monkeypatch.setattr(builder, "create_masked_load", bounded(builder.create_masked_load, 1))
    monkeypatch.setattr(builder, "create_masked_store", bounded(builder.create_masked_store, 2))
    monkeypatch.setattr(torch.Tensor, "__array__", lambda *_, **__: pytest.fail("a tensor was taken for a host array"))
    torch.use_deterministic_algorithms(True)  # fills torch.empty with NaN
    # A tensor made without a device goes to "meta", and cannot be used.
    with torch.device("meta"):
        yield
    torch.use_deterministic_algorithms(False)
