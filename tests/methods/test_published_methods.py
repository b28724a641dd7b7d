"""The named methods, step by step against the papers' formulas, and with their defaults."""

from fractions import Fraction
from functools import partial

import numpy as np
import pytest

import rankfold as rf
from rankfold.methods.scaled_gd import precondition
from rankfold.planted import low_rank, relative_error

METHODS = ["gd", "scaled_gd", "scaled_gd_lambda", "prec_gd"]


def posed(kind, *, psd=False, kappa=3):
    """The truth, the public call on its data, and the map from an estimate to Z and the residual's norm."""
    rng = np.random.default_rng(0)
    if kind == "entries":
        M = low_rank((60, 60 if psd else 50), 2, kappa, rng, psd=psd)
        seen = rng.random(M.shape) < 0.7
        return (
            M,
            partial(rf.complete, np.where(seen, M, np.nan), psd=psd),
            lambda X: ((X - M) * seen / seen.mean(), np.linalg.norm((X - M)[seen]) / np.sqrt(seen.mean())),
        )
    M = low_rank((14, 14 if psd else 11), 2, kappa, rng, psd=psd)
    A = rng.normal(0, 400**-0.5, (400, *M.shape))
    measure = partial(np.tensordot, A)
    return (
        M,
        partial(rf.sense, A, measure(M), psd=psd, gain=1.0),
        lambda X: (np.tensordot(measure(X - M), A, 1), np.linalg.norm(measure(X - M))),
    )


def after(steps, call, **settings):
    return call(callback=lambda progress: progress.n_iter == steps, **settings)


@pytest.mark.parametrize("psd", [False, True])
@pytest.mark.parametrize("kind", ["entries", "measurements"])
@pytest.mark.parametrize("method", METHODS)
def test_steps_are_the_published_ones(method, kind, psd):
    M, call, oracle = posed(kind, psd=psd)
    rng = np.random.default_rng(1)
    L, R = (rng.normal(0, length**-0.5, (length, 3)) for length in M.shape)
    R = L if psd else R
    fit = after(3, call, method=method, init=(L, R), damping=0.2 if method == "scaled_gd_lambda" else None)
    step = 0.5 if method in ("gd", "scaled_gd") else 0.3
    largest = np.linalg.norm(oracle(0 * M)[0], 2)
    for _ in range(3):
        Z, residual = oracle(L @ R.T)
        Z = (Z + Z.T) / 2 if psd else Z
        if method == "gd":
            gap = (L.T @ L - R.T @ R) / 2
            L, R = L - step / largest * (Z @ R + L @ gap), R - step / largest * (Z.T @ L - R @ gap)
        else:
            ridge = {"scaled_gd": 0, "scaled_gd_lambda": 0.2, "prec_gd": residual}[method] * np.eye(3)
            L, R = (
                L - step * Z @ R @ np.linalg.inv(R.T @ R + ridge),
                R - step * Z.T @ L @ np.linalg.inv(L.T @ L + ridge),
            )
    np.testing.assert_allclose(fit.to_dense(), L @ R.T, atol=1e-10)


@pytest.mark.parametrize("kind", ["entries", "measurements"])
def test_the_default_start_is_spectral(kind):
    M, call, oracle = posed(kind)
    u, s, vt = np.linalg.svd(-oracle(0 * M)[0])
    fit = after(1, call, method="scaled_gd", rank=2, step=1e-13)
    np.testing.assert_allclose(fit.to_dense(), u[:, :2] * s[:2] @ vt[:2], atol=1e-8)


@pytest.mark.parametrize("psd", [False, True])
@pytest.mark.parametrize("kind", ["entries", "measurements"])
@pytest.mark.parametrize("method", METHODS)
def test_a_method_finds_its_own_rank_and_damping(method, kind, psd):
    M, call, _ = posed(kind, psd=psd)
    fit = call(method=method)
    assert (fit.rank, fit.stop_reason, fit.method) == (2, "converged", method)
    assert relative_error(fit.to_dense(), M) < 1e-9


def test_scaled_gd_does_not_feel_the_condition_number_and_gd_does():
    steps = {(m, k): posed("measurements", kappa=k)[1](method=m, rank=2).n_iter for m in METHODS[:2] for k in (1, 20)}
    assert steps["scaled_gd", 20] < 1.3 * steps["scaled_gd", 1]
    assert steps["gd", 20] > 10 * steps["gd", 1]


def test_scaled_sm_steps_are_the_published_ones():
    rng = np.random.default_rng(0)
    A, y = rng.standard_normal((200, 8, 6)), rng.standard_normal(200)
    start = rng.standard_normal((8, 2)), rng.standard_normal((6, 2))
    for least in (None, 50.0):
        fit = after(3, partial(rf.sense, A, y), method="scaled_gd", loss="absolute", init=start, optimal_loss=least)
        L, R = start
        first = 0.5 * np.linalg.norm(L @ R.T, 2)
        for t in range(3):
            residual = np.tensordot(A, L @ R.T) - y
            Z = np.tensordot(np.sign(residual), A, 1)
            DL, DR = Z @ R @ np.linalg.inv(R.T @ R), Z.T @ L @ np.linalg.inv(L.T @ L)
            N2 = np.vdot(Z @ R, DL) + np.vdot(Z.T @ L, DR)
            step = first * 0.92**t / np.sqrt(N2) if least is None else (np.abs(residual).sum() - least) / N2
            L, R = L - step * DL, R - step * DR
        np.testing.assert_allclose(fit.to_dense(), L @ R.T, atol=1e-10)


def test_preconditioner_is_accurate_column_by_column_at_extreme_conditioning():
    rng = np.random.default_rng(0)
    factor, gradient = (rng.standard_normal((30, 2)) * [1e-9, 1e3] for _ in "FG")
    F, G = (np.vectorize(Fraction, otypes=[object])(array) for array in (factor, gradient))
    (a, b), (_, d) = F.T @ F
    exact = G @ np.array([[d, -b], [-b, a]]) / (a * d - b * b)
    np.testing.assert_allclose(precondition(gradient, factor), exact.astype(float), rtol=1e-12)


def test_preconditioner_leaves_an_absent_direction_at_zero():
    factor = np.array([[2.0, 0], [0, 0], [0, 0]])
    np.testing.assert_allclose(precondition(np.ones((4, 2)), factor), [[0.25, 0]] * 4)


def test_too_long_a_step_is_reported_as_divergence():
    with pytest.warns(rf.ConvergenceWarning, match="smaller step"):
        assert posed("measurements")[1](method="gd", rank=2, step=5).stop_reason == "diverged"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "scaled_gd", "damping": 1.0}, "scaled_gd_lambda"),
        ({"method": "gd", "step": -1}, "above 0"),
        ({"method": "gd", "rank": 61}, "at most"),
        ({"method": "gd", "init": "zeros"}, "spectral"),
        ({"method": "gd", "init": "spectral", "init_scale": 1e-3}, "random start"),
        ({"method": "gd", "init": (np.ones((3, 2)), np.ones((3, 2)))}, "must have shapes"),
    ],
)
@pytest.mark.parametrize("kind", ["entries", "measurements"])
def test_bad_settings_are_refused(kind, settings, message):
    with pytest.raises(rf.InputError, match=message):
        posed(kind)[1](**settings)
