"""What every `Backend` must do, against dense NumPy. A subclass supplies `entries_of`, a fixture."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from rankfold.core.likelihoods import Logistic, Poisson
from rankfold.data.entries.absent import FaintZeros, StoredFactor, step_with_absent_cells
from rankfold.data.entries.backend import HalfSweep
from rankfold.data.entries.grouped import COLS, RAW, ROWS


def ragged(shape, rng):
    """Shares, with an empty row and column, a row of one entry and a nearly full one."""
    table = np.where(rng.random(shape) < 0.3, rng.random(shape), np.nan)
    table[0], table[1:3] = rng.random(shape[1]), np.nan
    table[2, 3], table[:, 5] = 1.0, np.nan
    return table


def assign_random(backend, width, rng):
    factors = [rng.normal(0, 0.3, (len(counts), width)) for counts in backend.counts]
    for side, factor in enumerate(factors):
        factor[:, 0] = 1
        factor[backend.counts[side] == 0] = 0
        backend.assign(side, factor)
    return factors


def random_plan(width, rng):
    own, other, root = (np.eye(width) + rng.normal(0, 0.3 / np.sqrt(width), (width, width)) for _ in range(3))
    covariance = 0.01 * root @ root.T
    terms = np.array([rng.uniform(0.1, 1, width), np.diag(covariance), np.arange(width) >= 2])
    return HalfSweep(own, other, covariance, terms, np.float64(0.4), 1.3)


def stepped_rows(table, weights, own, other, plan, regressors=None):
    """The half-sweep, one row at a time: the new factor, each row's total, and the weighted squared residual."""
    own, other, (energy, spread, free) = own @ plan.own, other @ plan.other, plan.terms
    means = np.zeros_like(own) if plan.slopes is None else regressors @ plan.slopes
    totals, squares = np.zeros(len(own)), 0.0
    for row in np.flatnonzero(~np.isnan(table).all(1)):
        seen, z = ~np.isnan(table[row]), own[row]
        F, y, w = other[seen], table[row, seen], weights[row, seen]
        if plan.likelihood:
            y, working = plan.likelihood(y, F @ z)
            w = w * working
        n = totals[row] = w.sum()
        descent = F.T @ (w * (y - F @ z)) - n * plan.covariance @ z - plan.noise * (z - means[row])
        d = free * descent / (n * energy + plan.noise)
        z += plan.relaxation * d * (descent @ d) / (w @ (F @ d) ** 2 + (n * spread + plan.noise) @ d**2)
        squares += w @ (y - F @ z) ** 2
    return own, totals, squares


def as_confidence(values, weights):
    return 0 * values + 1, 1 + values


class BackendContract:
    shape = 23, 40
    sides = ROWS, COLS, COLS, ROWS, ROWS, COLS  # shards treat a repeated side, and each side, differently

    @pytest.mark.parametrize(
        ("weighted", "likelihood", "n_regressors"),
        [(False, None, 0), (True, None, 0), (False, Logistic(0.3), 0), (True, Poisson(-1, 0.2), 3), (False, None, 3)],
        ids=["plain", "weights", "logistic", "everything", "regressors"],
    )
    def test_half_sweep(self, entries_of, weighted, likelihood, n_regressors):
        rng, width = np.random.default_rng(1), 7
        table, weights = ragged(self.shape, rng), rng.lognormal(0, 1, self.shape) ** weighted
        backend = entries_of(table, weights if weighted else None).backend(RAW if likelihood else None)
        seen = ~np.isnan(table)
        if not likelihood:
            mean = np.average(table[seen], weights=weights[seen])
            deviation = np.sqrt(np.average((table[seen] - mean) ** 2, weights=weights[seen]))
            assert_allclose(backend.units, (mean, deviation), rtol=1e-6)
            table = (table - mean) / deviation
        regressors = [rng.normal(size=(len(n), n_regressors)) * (n > 0)[:, None] for n in backend.counts]
        for side in ROWS, COLS:
            assert np.array_equal(backend.counts[side], seen.sum(1 - side))
            assert_allclose(backend.totals[side], (seen * weights).sum(1 - side), rtol=1e-5)
            backend.set_regressors(side, regressors[side])
        factors = assign_random(backend, width, rng)
        for side in self.sides:
            slopes = rng.normal(0, 0.2, (n_regressors, width)) if n_regressors else None
            plan = random_plan(width, rng)._replace(likelihood=likelihood, slopes=slopes)
            moments = backend.improve(side, plan)
            oriented = (table.T, weights.T) if side else (table, weights)
            own, totals, squares = stepped_rows(*oriented, factors[side], factors[1 - side], plan, regressors[side])
            factors[side] = backend.export(side, np.eye(width))
            assert_allclose(factors[side], own, atol=1e-4)
            assert_allclose(backend.totals[side], totals, rtol=1e-4)
            assert_allclose(moments.plain, own.T @ own, rtol=1e-4, atol=1e-3)
            assert_allclose(moments.weighted, (own.T * totals) @ own, rtol=1e-4, atol=1e-2)
            assert moments.squares == pytest.approx(squares, rel=1e-4)
            if n_regressors:
                assert_allclose(moments.crossed, regressors[side].T @ own, atol=1e-3)

    def test_absent_cells_are_faint_zeros(self, entries_of):
        """Steps of one side end at the solution of its dense normal equations."""
        rng, rank, penalty = np.random.default_rng(2), 2, FaintZeros(0.3, 0.5, 0.02)
        table = ragged(self.shape, rng)
        backend = entries_of(table, None).backend(RAW, as_confidence)
        factors = [
            StoredFactor(np.eye(rank) + rng.normal(0, 0.2, (rank, rank)), backend.assign(side, stored))
            for side, stored in enumerate(assign_random(backend, 1 + rank, rng))
        ]

        def exported(side):
            return backend.export(side, np.vstack([np.zeros(rank), factors[side].basis]))

        for side in ROWS, COLS:
            for _ in range(6):
                factors[side] = step_with_absent_cells(backend, side, factors, penalty)
            G = exported(1 - side)
            for z, w in zip(exported(side), np.nan_to_num(1 + (table.T if side else table)), strict=True):
                ridge = penalty.ridge + w.sum() * penalty.ridge_per_weight
                normal = (G.T * (w + penalty.faint)) @ G + ridge * np.eye(rank)
                assert_allclose(z, np.linalg.solve(normal, G.T @ w), atol=2e-3)
