import numpy as np
import pytest

import rankfold as rf
from rankfold.planted import low_rank, relative_error, sample_entries


def rng(seed=0):
    return np.random.default_rng(seed)


def planted(shape=(90, 60), rank=3, kappa=10, seed=0, psd=False):
    random = rng(seed)
    truth = low_rank(shape, rank, kappa, random, psd=psd)
    return truth, sample_entries(truth, rank, 6, random)


@pytest.mark.parametrize("psd", [False, True])
@pytest.mark.parametrize("rank", [3, 9])
def test_a_given_step_is_the_published_iteration(psd, rank):
    shape, random = (14, 14 if psd else 12), rng()
    matrix, left = random.standard_normal(shape), random.standard_normal((14, rank))
    right = left if psd else random.standard_normal((12, rank))
    settings = {"init": (left, right), "psd": psd, "step": 0.2, "callback": lambda _: True, "random_state": 5}
    fit = rf.complete(matrix, method="scaled_sgd", **settings)
    for i, j in zip(*np.unravel_index(rng(5).permutation(matrix.size), shape), strict=True):
        error = left[i] @ right[j] - matrix[i, j]
        moves = np.linalg.solve(right.T @ right, right[j]), np.linalg.solve(left.T @ left, left[i])
        left[i] -= 0.2 * error * moves[0]
        right[j] -= 0.2 * error * moves[1] * (not psd or i != j)
    assert relative_error(fit.to_dense(), left @ right.T) < 1e-10


@pytest.mark.parametrize(
    ("shape", "rank", "psd"),
    [((90, 60), 3, False), ((40, 400), 3, False), ((200, 200), 10, False), ((80, 80), 3, True)],
)
def test_its_own_step_recovers_the_matrix(shape, rank, psd):
    truth, entries = planted(shape, rank, psd=psd)
    fit = rf.complete(entries, rank=rank, method="scaled_sgd", psd=psd)
    assert fit.stop_reason is rf.StopReason.CONVERGED
    assert fit.n_iter < 100
    assert relative_error(fit.to_dense(), truth) < 1e-10


@pytest.mark.parametrize("unit", [1e-30, 1, 1e30])
def test_it_needs_neither_rank_nor_units(unit):
    truth, entries = planted()
    assert relative_error(rf.complete(entries * unit, method="scaled_sgd").to_dense() / unit, truth) < 1e-10


def test_with_noise_it_settles_at_the_least_squares_fit():
    truth, entries = planted(kappa=2)
    entries.data += 0.1 * truth.std() * rng(1).standard_normal(entries.nnz)
    fit, best = (rf.complete(entries, rank=3, method=method) for method in ("scaled_sgd", "scaled_gd"))
    assert fit.stop_reason is rf.StopReason.NOISE_FLOOR
    assert relative_error(fit.to_dense(), best.to_dense()) < 0.005
    assert fit.noise == pytest.approx(0.1 * truth.std(), rel=0.05)


@pytest.mark.parametrize("seed", range(6))
def test_a_very_weak_component_is_found(seed):
    truth, entries = planted(kappa=1e4, seed=seed)
    assert relative_error(rf.complete(entries, rank=3, method="scaled_sgd").to_dense(), truth) < 1e-9


def test_a_step_that_is_too_long_is_reported():
    with pytest.warns(rf.ConvergenceWarning):
        assert not rf.complete(planted()[1], rank=3, method="scaled_sgd", step=1e4).converged


def test_a_matrix_of_zeros():
    assert rf.complete(np.zeros((6, 5)), rank=1, method="scaled_sgd").to_dense() == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"damping": 1.0}, "damping"), ({"step": -1}, "step"), ({"rank": 61}, "at most 60"), ({"psd": True}, "square")],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(rf.InputError, match=message):
        rf.complete(planted()[1], method="scaled_sgd", **settings)
