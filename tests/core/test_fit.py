import zipfile
from contextlib import ExitStack

import numpy as np
import pytest

import rankfold as rf
from rankfold import planted
from rankfold.core.loop import Prior
from rankfold.core.posterior import SidePosterior
from rankfold.kernels.cpu.queries import queried_dots


@pytest.fixture(scope="module")
def fit():
    return rf.complete(planted.ratings(150, 90, 5000, np.random.default_rng(0)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64])
@pytest.mark.parametrize("count", [0, 3, 200_000])
def test_short_and_long_queries_are_exact(dtype, count):
    rng = np.random.default_rng(0)
    left, right = rng.standard_normal((2, 30, 10)).astype(np.finfo(dtype).dtype).view(dtype)
    rows, cols = rng.integers(30, size=(2, count), dtype=np.uint8)
    exact = left.astype(complex) @ right.conj().T
    np.testing.assert_allclose(queried_dots(left, right, rows, cols), exact[rows, cols], rtol=0, atol=1e-13)


def test_views_of_the_estimate_agree(fit):
    dense, (u, s, vt) = fit.to_dense(), fit.svd()
    np.testing.assert_allclose(fit.predict(np.arange(150)[:, None], np.arange(90)), dense)
    np.testing.assert_allclose(u * s @ vt, dense, atol=1e-10)
    np.testing.assert_allclose(s, np.linalg.svd(dense, compute_uv=False)[: fit.rank])
    assert fit.rank == np.linalg.matrix_rank(dense)
    assert fit.predict(3, 4) == pytest.approx(dense[3, 4])
    assert fit.predict([], []).shape == (0,)


@pytest.mark.parametrize(
    ("rows", "cols", "message"),
    [([150], [0], "between 0 and 149"), ([0], [-1], "got -1"), ([0.5], [1], "integer"), ([0, 1], [0, 1, 2], "pair up")],
)
def test_bad_positions(fit, rows, cols, message):
    with pytest.raises(rf.InputError, match=message):
        fit.predict(rows, cols)


def test_intervals_are_wider_where_less_is_known(fit):
    rows = np.argsort(fit.counts[0])[[0, -1]]
    low, high = fit.interval(rows[:, None], np.arange(90))
    rare, busy = (high - low).mean(1)
    assert rare > busy > 2 * 1.644 * fit.noise


@pytest.mark.parametrize("n_entries", [0, 10, 20, 30, 200])
def test_a_rows_variance_matches_the_exact_posterior(n_entries):
    rng = np.random.default_rng(0)
    other, noise = rng.standard_normal((4000, 20)) / np.arange(1, 21) ** 0.5, 0.3
    counts = np.array([n_entries])
    side = SidePosterior(Prior(np.zeros(20), np.eye(20)), counts, (counts, np.ones(4000)), other, noise)
    samples = [other[rng.choice(4000, n_entries, replace=False)] for _ in range(100)]
    exact = np.mean([np.linalg.inv(np.eye(20) + F.T @ F / noise**2) for F in samples], 0)
    assert side.typical_variance()[0] == pytest.approx(np.mean(np.sum(other @ exact * other, 1)), rel=0.1)


def test_a_saved_fit_comes_back_whole(fit, tmp_path):
    fit.save(tmp_path / "fit.npz")
    loaded = rf.load(tmp_path / "fit.npz")
    np.testing.assert_equal(loaded.to_arrays(), fit.to_arrays())
    np.testing.assert_array_equal(loaded.interval([0, 5], [1, 2]), fit.interval([0, 5], [1, 2]))
    assert [path.name for path in tmp_path.iterdir()] == ["fit.npz"]


def test_format_version_1_opens(tmp_path):
    """Spelled out as docs/formats.md gives it, so that a change to the writer cannot hide a break."""
    history = np.array([(0.5, 1, 0.01)], [("residual", "f8"), ("width", "i8"), ("seconds", "f8")])
    members = {"left": [[1.0], [2.0]], "right": [[3.0], [4.0], [5.0]], "noise": 0.25, "history": history}
    members |= {"kind": "fit", "format_version": 1, "method": "auto", "stop_reason": "noise_floor"}
    members |= {"row_counts": [2, 1], "col_counts": [1, 1, 1], "row_prior_mean": [1.5], "col_prior_mean": [4.0]}
    members |= {"row_prior_covariance": [[0.3]], "col_prior_covariance": [[0.7]]}
    members |= {"outliers_data": [9.0], "outliers_indices": [2], "outliers_indptr": [0, 0, 1]}
    np.savez(tmp_path / "old.npz", **members)
    fit = rf.load(tmp_path / "old.npz")
    assert fit.to_dense().tolist() == [[3, 4, 5], [6, 8, 10]]
    assert (fit.noise, fit.n_iter, fit.stop_reason, fit.outliers[1, 2]) == (0.25, 1, "noise_floor", 9)
    assert (fit.counts[0].tolist(), fit.priors[1].covariance.item()) == ([2, 1], 0.7)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 3}, "newer rankfold"),
        ({"kind": "checkpoint"}, "holds a saved checkpoint"),
        ({"right": np.ones((90, 99))}, "wrong shape"),
        ({"method": np.array([{}])}, "damaged"),
    ],
)
def test_a_wrong_file_is_refused(fit, tmp_path, change, message):
    np.savez(tmp_path / "fit.npz", **({"kind": "fit", "format_version": 1} | fit.to_arrays() | change))
    with pytest.raises(rf.InputError, match=message):
        rf.load(tmp_path / "fit.npz")


def test_a_file_that_claims_more_than_it_holds_is_refused(tmp_path):
    np.savez_compressed(tmp_path / "bomb.npz", left=np.zeros(10**6))
    with zipfile.ZipFile(tmp_path / "liar.npz", "w") as archive, archive.open("left.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f8", "fortran_order": False, "shape": (10**13,)})
    for name, message in [("bomb.npz", "unpacks to more"), ("liar.npz", "claims more")]:
        with pytest.raises(rf.InputError, match=message):
            rf.load(tmp_path / name)


def test_a_failed_save_keeps_the_old_file(fit, tmp_path):
    resource = pytest.importorskip("resource")
    (tmp_path / "fit.npz").write_bytes(b"old")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="too large"), ExitStack() as restore:  # noqa: PT012
        restore.callback(resource.setrlimit, resource.RLIMIT_FSIZE, before)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))
        fit.save(tmp_path / "fit.npz")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_the_variance_of_a_cell_of_an_unseen_row_and_column_is_that_of_a_product():
    rng = np.random.default_rng(0)
    left, right = rng.normal(0.5, 1, (400, 3)), rng.normal(0, 2, (300, 3))
    X = left @ right.T + 0.5 * rng.standard_normal((400, 300))
    spread = X.std()
    X[0] = X[:, 0] = np.nan
    low, high = rf.complete(X).interval(0, 0, level=0.6827)
    assert (high - low) / 2 == pytest.approx(spread, rel=0.05)


def test_a_gap_in_a_column_that_no_other_predicts_gets_a_wide_interval():
    rng = np.random.default_rng(0)
    table = rng.standard_normal((1000, 2)) @ rng.standard_normal((2, 12)) + 0.3 * rng.standard_normal((1000, 12))
    table[:, 0] = 2 * rng.standard_normal(1000)
    fit = rf.complete(np.where(rng.random(table.shape) < 0.1, np.nan, table))
    low, high = fit.interval(np.arange(1000), 0, level=0.6827)
    assert np.mean(high - low) / 2 == pytest.approx(2, rel=0.2)
