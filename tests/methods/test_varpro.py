"""Variable projection, against optima that are known by other means."""

import tracemalloc

import numpy as np
import pytest
from scipy.optimize import least_squares

import rankfold as rf
from rankfold.planted import relative_error


def noisy(shape, rank, share, noise=0.1):
    rng = np.random.default_rng(0)
    truth = rng.standard_normal((shape[0], rank)) @ rng.standard_normal((rank, shape[1]))
    return truth, np.where(rng.random(shape) < share, truth + noise * rng.standard_normal(shape), np.nan)


def test_a_full_matrix_gives_its_truncated_svd():
    _, X = noisy((40, 25), 6, 1)
    u, s, vt = np.linalg.svd(X, full_matrices=False)
    assert relative_error(rf.complete(X, rank=3, method="varpro").to_dense(), u[:, :3] * s[:3] @ vt[:3]) < 1e-3


@pytest.mark.parametrize("shape", [(30, 14), (14, 30)])
@pytest.mark.parametrize("rank", [2, None])
def test_a_general_solver_finds_nothing_lower(shape, rank):
    _, X = noisy(shape, 2, 0.7)
    seen, fit = np.isfinite(X), rf.complete(X, rank=rank, method="varpro")

    def residuals(flat):
        left, right = np.split(flat.reshape(sum(shape), -1), [shape[0]])
        return (left @ right.T - X)[seen]

    ours = np.vstack([fit.left, fit.right]).ravel()
    assert (fit.stop_reason, fit.rank) == ("noise_floor", 2)
    assert np.sum(residuals(ours) ** 2) == pytest.approx(2 * least_squares(residuals, ours + 0.01).cost, rel=1e-6)
    assert fit.noise == pytest.approx(0.1, rel=0.15)


def test_short_tracks_are_recovered_exactly_at_any_thread_count():
    truth, _ = noisy((60, 900), 4, 1)
    first = np.random.default_rng(1).integers(-6, 54, 900)
    X = np.where((np.arange(60)[:, None] - first) // 14 == 0, truth, np.nan)
    fits = [rf.complete(X, rank=4, method="varpro", n_threads=n) for n in (1, 3)]
    assert fits[0].stop_reason == "converged"
    assert relative_error(fits[0].to_dense(), truth) < 1e-8
    np.testing.assert_array_equal(fits[0].left, fits[1].left)


def test_memory_follows_the_entries_and_not_the_square_of_the_longer_side():
    _, X = noisy((12, 20_000), 2, 0.9)
    rf.complete(X[:, :50], rank=2, method="varpro")
    tracemalloc.start()
    rf.complete(X, rank=2, method="varpro")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 300 * X.size


def test_a_line_with_fewer_entries_than_the_rank_is_flagged():
    _, X = noisy((30, 14), 2, 0.8)
    X[3, 1:] = X[4] = np.nan
    with pytest.warns(rf.ConvergenceWarning, match="too little data"):
        assert np.abs(rf.complete(X, rank=2, method="varpro").to_dense()).max() < 20


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((500, 400), {"rank": 21}, "limit of 8,000 unknowns: with 400 lines the rank can be at most 20"),
        ((5, 4), {"rank": 5}, "at most 4"),
        ((5, 4), {"step": 0.1}, "published methods"),
        ((5, 4), {"weights": np.ones((5, 4))}, "plain least squares"),
    ],
)
def test_bad_settings(shape, options, message):
    with pytest.raises(rf.InputError, match=message):
        rf.complete(np.ones(shape), method="varpro", **options)
