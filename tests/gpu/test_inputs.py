"""What a GPU takes in, and what it refuses."""

from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_array_equal
from support.gpu import Foreign, ForeignCsr

import rankfold as rf
from rankfold.data import devices
from rankfold.data.entries.gpu.backend import GpuBackend
from rankfold.data.entries.gpu.grouped import grouping_bytes
from rankfold.data.entries.gpu.triplets import as_gpu_triplets
from rankfold.kernels.gpu import runtime
from rankfold.kernels.gpu.runtime import download, upload

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* (support is in beta|checks are implicitly)")

MATRIX = np.arange(120.0).reshape(12, 10)  # its first cell is an observed zero
MATRIX[np.random.default_rng(0).random(MATRIX.shape) < 0.3], MATRIX[0, 0], MATRIX[[3, 11]] = np.nan, 0, np.nan
STORED = scipy.sparse.coo_array((MATRIX[MATRIX == MATRIX], np.nonzero(MATRIX == MATRIX)), shape=MATRIX.shape)


def coo_tensor(rows, cols, values, shape):
    return torch.sparse_coo_tensor(upload([rows, cols]), upload(values), shape, device=runtime.gpu())


def cupy_array(matrix):
    return pytest.importorskip("cupy").asarray(matrix[::-1].copy())[::-1]


FORMS = {
    "array": lambda: MATRIX,
    "reversed": lambda: MATRIX[::-1].copy()[::-1],
    "masked": lambda: np.ma.masked_invalid(MATRIX),
    "list": MATRIX.tolist,
    "coo": lambda: STORED,
    "csr": STORED.tocsr,
    "csc": STORED.tocsc,
    "lil": STORED.tolil,
    "integers": lambda: STORED.astype(np.int16),
    "stored NaN": lambda: scipy.sparse.coo_array((MATRIX.ravel(), np.indices(MATRIX.shape).reshape(2, -1))),
    "tensor": lambda: upload(MATRIX).requires_grad_(),
    "transposed bfloat16": lambda: upload(MATRIX.T).bfloat16().T,
    "coo tensor": lambda: coo_tensor(*STORED.coords, STORED.data, STORED.shape),
    "csr tensor": lambda: FORMS["coo tensor"]().to_sparse_csr(),
    "csc tensor": lambda: FORMS["coo tensor"]().to_sparse_csc(),
    "foreign": lambda: Foreign(upload(MATRIX)),
    "foreign csr": lambda: ForeignCsr(STORED.tocsr()),
    "cupy": lambda: cupy_array(MATRIX),
    "cupy csr": lambda: pytest.importorskip("cupyx.scipy.sparse").csr_matrix(STORED.tocsr()),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.usefixtures("gpu", "small_pieces")
def test_every_form_gives_the_same_entries(form):
    triplets = as_gpu_triplets(FORMS[form]())
    rows, cols, values = map(download, triplets[:3])
    found = np.full(triplets.shape, np.nan)
    found[rows, cols] = values
    assert_array_equal(found, MATRIX)
    assert (rows.dtype, cols.dtype, len(values)) == (np.int32, np.int32, STORED.nnz)


def test_the_device_follows_the_data(gpu):
    resident = Foreign(upload(MATRIX))
    with devices.using_device("cpu"):
        with devices.using_device(None, MATRIX, resident):
            assert devices.on_gpu()
        with devices.using_device(None, MATRIX, torch.ones(2, device="cpu")):
            assert not devices.on_gpu()
    with pytest.raises(rf.InputError, match="data are on a GPU, but device is 'cpu'"):
        rf.complete(resident, device="cpu")


def stored(cells, values=None, shape=(50, 4)):
    return scipy.sparse.coo_array((np.ones(len(cells)) if values is None else values, np.transpose(cells)), shape=shape)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (stored([(row, 1) for row in (*range(50), 44)]), r"cell \(44, 1\) is stored more than once"),
        (stored([(0, 0), (7, 2)], [1, -np.inf]), r"X\[7, 2\] is infinite"),
        (stored([(0, 0)], [np.nan]), "no observed entry"),
        (scipy.sparse.csr_array((3, 3)), "no observed entry"),
        (np.full((2, 2), np.nan), "no observed entry"),
        (stored([(0, 0), (7, 2)], [1j, np.inf]), r"X\[7, 2\] is infinite"),
        (np.ones(3), "must be a matrix"),
        (scipy.sparse.eye_array(3), "DIA format"),
    ],
)
@pytest.mark.usefixtures("device", "small_pieces")
def test_bad_data_are_refused_alike(given, message):
    with pytest.raises(rf.InputError, match=message):
        rf.complete(given)


def compressed(starts, positions):
    parts = upload(starts), upload(positions), upload(np.ones(len(positions)))
    return torch.sparse_csr_tensor(*parts, (2, 2), device=runtime.gpu())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: coo_tensor([0, 0], [1, 1], [1.0, 2.0], (2, 2)), r"cell \(0, 1\) is stored more than once"),
        (lambda: compressed([0, 1, 2], [0, 2]), "indices of X do not fit"),
        (lambda: compressed([0, 1, 2], [0, -1]), "indices of X do not fit"),
        (lambda: compressed([0, 3, 2], [0, 1]), "pointers of X do not rise"),
        (lambda: upload(np.eye(4)).to_sparse_bsr((2, 2)), "dense blocks"),
        (lambda: upload(np.eye(4)).to_sparse(1), "dense blocks"),
        (lambda: upload([[1, np.inf]]), r"X\[0, 1\] is infinite"),
        (lambda: upload([[np.nan]]), "no observed entry"),
        (lambda: upload([[1j, np.inf]]), r"X\[0, 1\] is infinite"),
        (lambda: upload(np.full((2, 2, 2), np.nan)), "no observed"),
        (lambda: upload(np.ones(3)), "must be a matrix"),
    ],
)
@pytest.mark.usefixtures("gpu")
def test_bad_tensors_are_refused(build, message):
    with pytest.raises(rf.InputError, match=message):
        rf.complete(build())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rf.complete(MATRIX, device="gpu"), "device must be 'cpu', 'cuda'"),
        (lambda: rf.complete(MATRIX, method="scaled_sgd", device="cuda"), "needs device='cpu'"),
        (lambda: rf.RobustPCA().fit(ForeignCsr(STORED.tocsr())), "X must be dense"),
        (lambda: rf.sense(scipy.sparse.eye_array(4), np.ones(4), (2, 2), device="cuda"), "Use the device 'cpu' for it"),
    ],
)
def test_what_cannot_run_on_a_gpu_is_refused(call, message):
    with pytest.raises(rf.InputError, match=message):
        call()


def test_too_little_memory_is_named(monkeypatch):
    def exhaust(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(GpuBackend, "improve", exhaust)
    with pytest.raises(rf.InputError, match=r"GPU ran out of memory.*device 'cpu'"):
        rf.complete(MATRIX, device="cuda")
    monkeypatch.setattr(runtime, "free_memory", lambda: 3000)
    with pytest.raises(rf.InputError, match=rf"Grouping {STORED.nnz} entries would take .* GB.*device 'cpu'"):
        rf.complete(MATRIX, device="cuda")
    assert not devices.on_gpu()


def test_a_billion_entries_are_budgeted_within_80_gb():
    assert 16e9 + grouping_bytes(10**9, 8) < 80e9


def test_a_missing_gpu_is_named(monkeypatch):
    def no_driver():
        raise RuntimeError("Found no NVIDIA driver")

    monkeypatch.setattr(runtime, "INTERPRETED", False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    with pytest.raises(rf.InputError, match=r"built without CUDA.*device 'cpu'"):
        rf.complete(MATRIX, device="cuda")
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", no_driver)
    with pytest.raises(rf.InputError, match=r"No GPU can be used: Found no NVIDIA driver\. Check nvidia-smi"):
        rf.complete(MATRIX, device="cuda")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(rf.InputError, match="no GPU cuda:2; the last one here is cuda:1"):
        rf.complete(MATRIX, device="cuda:2")
    assert runtime._checked_index(None, SimpleNamespace(__dlpack_device__=lambda: (2, 1))) == 1
