"""`method="auto"` on a real matrix: one run of the default solver, and further starts where one may not do."""

from contextlib import closing
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rankfold.completion.automatic import Automatic
from rankfold.completion.checkpoint import Checkpoint, solve_resumably
from rankfold.completion.equilibration import Equilibration
from rankfold.completion.identifiability import is_close, is_clustered
from rankfold.completion.learned_damping import NO_ASSUMPTIONS, Assumptions
from rankfold.completion.multistart import Restarts
from rankfold.completion.noise_levels import NoiseLevels
from rankfold.completion.occupied import solve_occupied
from rankfold.core.fit import Fit, solve
from rankfold.core.likelihoods import Poisson
from rankfold.core.loop import Estimate, Limits, StopReason
from rankfold.core.multistart import SweepBudget
from rankfold.core.starts import given_start
from rankfold.data.entries.observed import as_entries
from rankfold.data.entries.protocol import ObservedEntries, ResidentEntries


class DefaultMethod(NamedTuple):
    """With the settings of `complete`. `init` is a `Fit`, a pair of factors or None."""

    rank: int | None
    max_rank: int | None
    rng: np.random.Generator
    assumptions: Assumptions = NO_ASSUMPTIONS

    def fit(
        self, entries: ObservedEntries, limits: Limits, init: Any = None, checkpoint: Checkpoint | None = None
    ) -> Fit:
        if checkpoint or any(features is not None for features in self.assumptions.features):  # these are of every line
            return self._checked(entries, limits, init, checkpoint)
        return solve_occupied(self._checked, entries, limits, init)

    def _checked(
        self, entries: ObservedEntries, limits: Limits, init: Any, checkpoint: Checkpoint | None = None
    ) -> Fit:
        if not isinstance(entries, ResidentEntries) or self.assumptions.likelihood:
            fit = self.run(entries, limits, init, checkpoint)
            if isinstance(fit.likelihood, Poisson) and isinstance(entries, ResidentEntries) and fit.converged:
                return self._without_seams(entries, limits, fit)
            return fit
        apart = self._replace(rng=deepcopy(self.rng))  # so that the draws of the other stages do not depend on this one
        sizes = Equilibration(apart.run, apart._replace(assumptions=NO_ASSUMPTIONS).run, entries, limits)
        restarts = Restarts(self.run, entries, sizes.first_limits, self.rng)
        levels = NoiseLevels(self.run, entries, limits, self.rank or self.max_rank, self.assumptions, self.rng)
        first_limits = limits if checkpoint else levels.watching(restarts.first_limits)  # a checkpoint ends with it
        fit, scaling = levels.tried(sizes.tried(self.run(entries, first_limits, init, checkpoint)))
        if scaling is None:
            return restarts.checked(fit)
        # Hidden cells vouch for the fit, but not for the links between its parts. Amounts are too noisy for seams.
        if not scaling.is_capped and is_clustered(entries):
            scaled = as_entries(scaling.applied(entries.triplets()))
            assert isinstance(scaled, ResidentEntries)
            fit = Restarts(self.run, scaled, limits, self.rng).checked(fit)
        return scaling.undone(fit)

    def _without_seams(self, entries: ResidentEntries, limits: Limits, first: Fit) -> Fit:
        """Large counts in bands or blocks start again from a fit to their logs, which has the checks these need."""
        if not (is_close(first.noise, np.log(entries.sample + 0.5)) and is_clustered(entries)):
            return first
        triplets, plain = entries.triplets(), self._replace(assumptions=NO_ASSUMPTIONS)
        logs, fit, reason = as_entries(triplets._replace(values=np.log(triplets.values + 0.5))), first, None
        with SweepBudget(first, limits) as budget:
            start = budget.run(partial(plain.fit, logs))
            fit = budget.run(lambda left: self.run(entries, left, start))
            reason = start.stop_reason if start.stop_reason is StopReason.UNDERDETERMINED else None
        return budget.result(fit, reason)

    def run(
        self, entries: ObservedEntries, limits: Limits, init: Any = None, checkpoint: Checkpoint | None = None
    ) -> Fit:
        """From one start."""
        start = None
        if init is not None:
            factors = given_start(entries.shape, np.dtype(float), init, copy=False)
            start = Estimate(*factors, noise=getattr(init, "noise", np.inf))
        ranks: dict[str, Any] = {"rank": self.rank, "max_rank": self.max_rank}
        build = partial(
            Automatic, entries, **ranks, tol=limits.tol, rng=self.rng, start=start, assumptions=self.assumptions
        )
        if checkpoint:
            loss = getattr(self.assumptions.likelihood, "name", "squared")
            return solve_resumably(build, limits, checkpoint, entries, self.rng, ranks | {"loss": loss})
        with closing(build()) as solver:
            return solve(solver, limits, "auto", solver.counts)

    def first_look(self, entries: ObservedEntries, limits: Limits, earlier: Fit | None) -> Fit:
        """Learned damping alone, for a caller that judges the result on hidden cells."""
        start = earlier and Estimate(earlier.left, earlier.right, earlier.noise)
        settings: dict[str, Any] = self._asdict() | {"tol": limits.tol, "start": start, "trials": False}
        with closing(Automatic(entries, **settings)) as solver:
            return solve(solver, limits, "auto", solver.counts)
