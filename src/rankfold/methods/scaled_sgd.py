"""ScaledSGD (Zhang, Chiu and Zhang 2022): ScaledGD on one entry at a time, at O(k²) each.

For the entry (i, j), with e = l_i·r_j − M_ij and the old rows on the right:

    l_i ← l_i − η e (RᵀR)⁻¹ r_j        r_j ← r_j − η e (LᵀL)⁻¹ l_i

The inverses follow each change by Sherman–Morrison. The published method is the PSD one, with L = R. Each entry's
step removes the share η·(h_i + h_j) of its error, where h is a row's leverage, which averages k over its factor's
length. With no η given, that share is set for the average entry, limited for every entry, and lowered as noise shows.
The columns of a random start then join one by one: driven by the errors of strong components, a weak one would grow
into cells that are not observed.
"""

from typing import Any

import numpy as np

from rankfold.base.arrays import Array
from rankfold.core.loop import Estimate, Step, StopReason
from rankfold.core.starts import Factors, random_start
from rankfold.data.entries.triplets import Triplets
from rankfold.data.problem import LeastSquares, entry_noise
from rankfold.errors import InputError, check_amount, check_rank_fits
from rankfold.kernels.cpu.lanes import aligned_zeros, padded_width
from rankfold.kernels.cpu.scaled_sgd import scaled_sgd_epoch
from rankfold.methods.named import named_start, pilot_spectrum
from rankfold.methods.rank_growth import RankGrowth

_FIRST_SHARE = 2.0
_MOST_SHARE = 1.4  # overshooting a little halves the epochs; from 2 on, the error grows
_PATIENCE = 4  # epochs without a better residual, before the step is halved
_LEAST_GAIN = 1e-3  # of the residual, for it to count as better
_HALVINGS = 8


class ScaledSGD:
    """A `Solver` whose step is an epoch over the shuffled entries. Columns that `start` lacks join it one by one."""

    def __init__(
        self,
        problem: LeastSquares,
        triplets: Triplets,
        start: Factors,
        rank: int,
        step_size: float | None,
        rng: np.random.Generator,
        *,
        psd: bool = False,
    ) -> None:
        self.problem, self.triplets, self.rank, self.step_size = problem, triplets, rank, step_size
        self.rng, self.psd = rng, psd
        self.offset = 0 if psd else problem.shape[0]
        self.factor = aligned_zeros((self.offset + problem.shape[1], padded_width(rank, float)), float)
        self.width, self.halvings, self.residual = 0, 0, np.inf
        self._append(*start)

    def _append(self, left: Array, right: Array) -> None:
        old, self.width = self.width, self.width + left.shape[1]
        self.left, self.right = self.factor[: len(left), : self.width], self.factor[self.offset :, : self.width]
        self.left[:, old:], self.right[:, old:] = left, right
        self.best, self.idle = np.inf, 0

    def step(self) -> Step:
        inverses = aligned_zeros((1 if self.psd else 2, self.width, self.factor.shape[1]), float)
        for inverse, factor in zip(inverses, (self.left, self.right), strict=False):  # afresh, as rounding builds up
            inverse[:, : self.width] = np.linalg.pinv(factor.T @ factor, hermitian=True)
        leverage = self.width / len(self.left) + self.width / len(self.right)
        size = self.step_size or _FIRST_SHARE / 2**self.halvings / leverage
        order = self.rng.permutation(self.problem.n_observed)
        entries = (part[order] for part in self.triplets[:3])
        scaled_sgd_epoch(self.factor, inverses, self.offset, *entries, size, np.inf if self.step_size else _MOST_SHARE)
        with np.errstate(over="ignore", invalid="ignore"):  # the loop reports divergence
            self.residual = self.problem.gradient(self.left, self.right).residual
        return Step(self.residual / (self.problem.norm or 1), self.width, self._stop_reason())

    def _stop_reason(self) -> StopReason | None:
        self.idle += 1
        if self.residual < (1 - _LEAST_GAIN) * self.best:
            self.best, self.idle = self.residual, 0
        if self.width < self.rank:
            if self.idle:
                self._append(*random_start(self.problem, 1, np.sqrt(self.residual), self.rng, psd=self.psd))
        elif self.idle >= _PATIENCE:
            self.idle, self.halvings = 0, self.halvings + 1
        if self.halvings <= _HALVINGS:
            return None
        return StopReason.STALLED if self.step_size else StopReason.NOISE_FLOOR

    def estimate(self) -> Estimate:
        left, noise = self.left.copy(), entry_noise(self.problem, self.residual, self.width, psd=self.psd)
        return Estimate(left, left if self.psd else self.right.copy(), noise)


def scaled_sgd_solver(
    problem: LeastSquares,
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
    check_rank_fits(rank, problem.shape)
    if init is None:
        init = "random"
    if rank is None and isinstance(init, str):
        rank = len(pilot_spectrum(RankGrowth(problem, max_rank=min(problem.shape), rng=rng, psd=psd)))
    grows = step is None and isinstance(init, str) and init == "random"
    start = named_start(problem, init, init_scale, 1 if grows else rank, rng, psd=psd)
    return ScaledSGD(problem, triplets, start, rank or start[0].shape[1], step, rng, psd=psd)
