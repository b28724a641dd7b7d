"""ScaledSGD (Zhang, Chiu and Zhang 2022): ScaledGD on one entry at a time, at O(k²) each.

For the entry (i, j), with e = l_i·r_j − M_ij and the old rows on the right:

    l_i ← l_i − η e (RᵀR)⁻¹ r_j        r_j ← r_j − η e (LᵀL)⁻¹ l_i

The inverses follow each change by Sherman–Morrison. The published method is the PSD one, with L = R. Each entry's
step removes the share η·(h_i + h_j) of its error, where h is a row's leverage, which averages k over its factor's
length. With no η given, that share is set for the average entry, limited for every entry, and lowered as noise shows.
A weak component, driven by the errors of strong ones, can grow into cells that are not observed; it is then redrawn.
"""

from typing import Any

import numpy as np
import scipy.sparse

from rankfold.arrays import Array
from rankfold.errors import InputError, check_amount
from rankfold.kernels.lanes import aligned_zeros, padded_width
from rankfold.kernels.scaled_sgd import scaled_sgd_epoch
from rankfold.problems.entries import EntryProblem
from rankfold.problems.triplets import Triplets
from rankfold.solvers.factors import balanced, degrees_of_freedom, thin_svd
from rankfold.solvers.loop import Estimate, Step, StopReason
from rankfold.solvers.named import named_start, pilot_spectrum
from rankfold.solvers.rank_growth import RankGrowth
from rankfold.solvers.starts import Factors, random_start

_FIRST_SHARE = 2.0
_MOST_SHARE = 1.4  # overshooting a little halves the epochs; from 2 on, the error grows
_PATIENCE = 4  # epochs without a better residual, before the step is halved
_LEAST_GAIN = 1e-3  # of the residual, for it to count as better
_HALVINGS = 8
_LEAST_SEEN = 0.3
_REDRAWS = 10


class ScaledSGD:
    """A `Solver` whose step is an epoch over the shuffled entries."""

    def __init__(
        self,
        problem: EntryProblem,
        triplets: Triplets,
        start: Factors,
        step_size: float | None,
        rng: np.random.Generator,
        *,
        psd: bool = False,
    ) -> None:
        self.problem, self.triplets, self.rng, self.psd, self.adaptive = problem, triplets, rng, psd, not step_size
        (n1, n2), self.rank = problem.shape, start[0].shape[1]
        self.offset = 0 if psd else n1
        self.factor = aligned_zeros((self.offset + n2, padded_width(self.rank, float)), float)
        self.left, self.right = self.factor[:n1, : self.rank], self.factor[self.offset :, : self.rank]
        self.left[:], self.right[:] = start
        self.inverses = aligned_zeros((1 if psd else 2, self.rank, self.factor.shape[1]), float)
        self.step_size = step_size or _FIRST_SHARE / (self.rank / n1 + self.rank / n2)
        self.best, self.residual, self.idle, self.halvings, self.redraws = np.inf, np.inf, 0, 0, 0

    def step(self) -> Step:
        for inverse, factor in zip(self.inverses, (self.left, self.right), strict=False):  # afresh: rounding builds up
            inverse[:, : self.rank] = np.linalg.pinv(factor.T @ factor, hermitian=True)
        order = self.rng.permutation(self.problem.n_observed)
        rows, cols, values = (part[order] for part in self.triplets[:3])
        most = _MOST_SHARE if self.adaptive else np.inf
        scaled_sgd_epoch(self.factor, self.inverses, self.offset, rows, cols, values, self.step_size, most)
        with np.errstate(over="ignore", invalid="ignore"):  # the loop reports divergence
            self.residual = self.problem.gradient(self.left, self.right).residual
        return Step(self.residual / (self.problem.norm or 1), self.rank, self._verdict())

    def _verdict(self) -> StopReason | None:
        self.idle += 1
        if self.residual < (1 - _LEAST_GAIN) * self.best:
            self.best, self.idle = self.residual, 0
        if not self.adaptive:
            return StopReason.STALLED if self.idle > _HALVINGS * _PATIENCE else None
        if self.idle < _PATIENCE:
            return None
        self.idle = 0
        u, s, vh = thin_svd(self.left, self.right)
        astray = self._seen_shares(u, vh.T) < _LEAST_SEEN
        if astray.any() and self.redraws < _REDRAWS:
            self._redraw(*balanced(u[:, ~astray], s[~astray], vh[~astray]))
            return None
        self.step_size, self.halvings = self.step_size / 2, self.halvings + 1
        if self.halvings <= _HALVINGS:
            return None
        return StopReason.STALLED if astray.any() else StopReason.NOISE_FLOOR

    def _seen_shares(self, u: Array, v: Array) -> Array:
        """The energy of each component on the observed cells, over its energy on as many average cells."""
        rows, cols, values, shape = self.triplets
        seen = scipy.sparse.coo_array((np.full(len(values), shape[0] * shape[1] / len(values)), (rows, cols)), shape)
        return (u**2 * (seen @ v**2)).sum(0)

    def _redraw(self, left: Array, right: Array) -> None:
        """Keep these components, and start the others again, now no larger than what is left to fit."""
        kept = left.shape[1]
        fresh = random_start(self.problem, self.rank - kept, np.sqrt(self.residual), self.rng, psd=self.psd)
        self.left[:], self.right[:] = np.c_[left, fresh[0]], np.c_[right, fresh[1]]
        self.best, self.redraws = np.inf, self.redraws + 1

    def estimate(self) -> Estimate:
        problem, left = self.problem, self.left.copy()
        spare = problem.n_observed - degrees_of_freedom(problem.shape, self.rank, psd=self.psd)
        noise = self.residual * np.sqrt(problem.n_observed / (problem.shape[0] * problem.shape[1]) / max(spare, 1))
        return Estimate(left, left if self.psd else self.right.copy(), float(noise))


def scaled_sgd_solver(
    problem: EntryProblem,
    triplets: Triplets,
    *,
    rank: int | None,
    rng: np.random.Generator,
    psd: bool,
    step: float | None,
    damping: float | None,
    init: Any,
    init_scale: float | None,
) -> ScaledSGD:
    """At its start, with the settings of `named_solver`."""
    check_amount("step", step)
    if damping is not None:
        raise InputError("damping belongs to method='scaled_gd_lambda'; 'scaled_sgd' has none to set. Leave it out.")
    if rank is not None and rank > min(problem.shape):
        raise InputError(f"rank can be at most {min(problem.shape)} for shape {problem.shape}; got {rank}.")
    if init is None:
        init = "random"
    if rank is None and isinstance(init, str):
        rank = len(pilot_spectrum(RankGrowth(problem, max_rank=min(problem.shape), rng=rng, psd=psd)))
    return ScaledSGD(problem, triplets, named_start(problem, init, init_scale, rank, rng, psd=psd), step, rng, psd=psd)
