"""`method="auto"` for entries: learned damping, handing over to scaled CG when the data look exact.

Learned damping is the better estimator under noise, but it works in float32 and converges slowly on rows with few
entries. Scaled CG with rank growth reaches float64 precision from far fewer samples, but overfits noise. So it is a
trial. It ends the solve if its residual vanishes while samples outnumber the degrees of freedom, which a wrong answer's
all but never does. Short of that it must win on left-out cells, or learned damping goes on untouched.
"""

from bisect import bisect_left
from collections.abc import Generator
from functools import cached_property
from typing import cast

import numpy as np

from rankfold.completion.learned_damping import CERTAIN, NO_ASSUMPTIONS, Assumptions, LearnedDamping
from rankfold.completion.left_out import LeftOut
from rankfold.core.factors import with_typical_rows
from rankfold.core.loop import Estimate, Step, StopReason
from rankfold.core.starts import Factors
from rankfold.data.entries.grouped import RAW
from rankfold.data.entries.protocol import ObservedEntries, ResidentEntries
from rankfold.data.problem import degrees_of_freedom, occupied_shape
from rankfold.methods.rank_growth import RankGrowth

_PROMISING = 5e-3  # the noise variance, as a share of the data's, below which exactness is worth testing
_FAINT = 1e-5  # the noise deviation, likewise, below which float32 would add to it
_LEAST_GAIN = 0.3  # a spectrum that decays more slowly than this belongs to learned damping
_CLOSER = (1 - _LEAST_GAIN) ** 0.5  # the same gain, as a share of the misses on left-out cells
_MOST_ATTEMPT_STEPS = 2000
_SCARCE = 2.5  # samples per degree of freedom
_HOPELESS = 1.3  # likewise
_QUENCHING = 0.93  # of the noise, a sweep
_SEARCH_RANK = 10  # the highest rank worth a blind search when learned damping has found little
_SEARCH_ENTRIES = 200_000


class Automatic:
    """A `Solver`. It asks for the entries in one layout at a time, so that both are never in memory together."""

    def __init__(
        self,
        entries: ObservedEntries,
        *,
        rank: int | None,
        max_rank: int | None,
        tol: float,
        rng: np.random.Generator,
        start: Estimate | None = None,
        assumptions: Assumptions = NO_ASSUMPTIONS,
        trials: bool = True,
    ) -> None:
        self._entries, self._tol, self.rng = entries, tol, rng
        self._assumptions, may_be_exact = (
            assumptions,
            trials and assumptions.likelihood is None and assumptions.noise is None,
        )
        self._exact = entries.least_squares if isinstance(entries, ResidentEntries) and may_be_exact else None
        self._max_rank, self._rank_known = rank or max_rank or min(entries.shape), rank is not None
        self.stage: LearnedDamping | RankGrowth | None = None
        self._incumbent: Estimate | None = None
        """What stands while a trial runs."""
        backend = self._start_damping(start, narrow=trials).entries  # a first look has too few sweeps to widen
        self.counts, self._shape, self._units = backend.counts, backend.shape, backend.units
        self._n_entries = int(self.counts[0].sum())
        self._scale = float(np.hypot(*self._units)) or 1.0
        self.worth_trying = _PROMISING if self._exact and self._highest_rank(1.0) else 0.0
        self.resumable = False
        """Whether `stage`, `rng` and `worth_trying` are all that the next steps depend on; checkpoints save those."""
        self._steps = self._stages()

    def step(self) -> Step:
        return next(self._steps)

    def close(self) -> None:
        """End the steps, whose generator refers to this solver and so keeps its entries until a garbage collection."""
        self._steps.close()

    def estimate(self) -> Estimate:
        if not isinstance(self.stage, RankGrowth):
            return self._incumbent or cast(LearnedDamping, self.stage).estimate()
        grown = self._unscaled(self.stage.estimate())
        return grown if not self._incumbent or self._judge.prefers(grown, self._incumbent, 1.0) else self._incumbent

    @cached_property
    def _judge(self) -> LeftOut:
        assert isinstance(self._entries, ResidentEntries)
        return LeftOut(self._entries.triplets(), self.counts)

    def _stages(self) -> Generator[Step, None, None]:
        if not self._units.scale:
            level = np.full((self._shape[0], int(self._units.centre != 0)), self._units.centre)
            self._incumbent = Estimate(level, np.ones((self._shape[1], level.shape[1])))
            yield Step(0.0, level.shape[1], StopReason.CONVERGED)
        while True:
            step, promising = yield from self._damp(self.worth_trying)
            if not promising:
                break
            yield step._replace(stop_reason=None)
            yield from self._finish_exactly()
        if self._exact and (max_rank := self._search_rank()):
            yield (standing := step._replace(stop_reason=None))
            self._incumbent = self.estimate()
            if (yield from self._trial((yield from self._quench(max_rank, standing)), max_rank))[0]:
                step, _ = yield from self._damp(0.0, searching=True)
        yield step

    def _start_damping(
        self, start: Estimate | None, max_rank: int | None = None, narrow: bool = False
    ) -> LearnedDamping:
        self.stage = None
        seed = int(self.rng.integers(2**31))
        backend = self._entries.backend(RAW if self._assumptions.likelihood else None)
        self.stage = LearnedDamping(
            backend,
            max_rank=max_rank or self._max_rank,
            seed=seed,
            start=start,
            assumptions=self._assumptions,
            narrow=narrow,
        )
        return self.stage

    def _quench(self, max_rank: int, standing: Step) -> Generator[Step, None, Factors]:
        """Force the noise down, past where it settles; return the directions above the spectrum's widest gap."""
        stage = self._start_damping(None, max_rank)
        ceiling = stage.schedule.noise
        while stage.schedule.noise > _PROMISING:
            stage.step()
            stage.schedule.noise = min(stage.schedule.noise, ceiling := _QUENCHING * ceiling)
            yield standing
        estimate = stage.estimate()
        sizes = np.linalg.norm(estimate.left / np.sqrt(self._scale), axis=0)
        gaps = sizes / np.append(sizes[1:], sizes[:1] / 3)
        return self._scaled(estimate, 1 + int(gaps.argmax()) if gaps.size else 0)

    def _scaled(self, estimate: Estimate, rank: int) -> Factors:
        return estimate.left[:, :rank] / np.sqrt(self._scale), estimate.right[:, :rank] / np.sqrt(self._scale)

    def _unscaled(self, grown: Estimate) -> Estimate:
        factors = np.sqrt(self._scale) * grown.left, np.sqrt(self._scale) * grown.right
        return Estimate(*with_typical_rows(factors, self.counts), self._scale * grown.noise)

    def _damp(self, worth_trying: float, searching: bool = False) -> Generator[Step, None, tuple[Step, bool]]:
        """Run until settled, or until the noise is below `worth_trying`; return the last step, and which it was."""
        stage = self.stage
        assert isinstance(stage, LearnedDamping)
        while True:
            step = stage.step()
            promising = stage.schedule.noise < worth_trying and not stage.crowded
            self.resumable = not (promising or step.stop_reason or searching)
            if promising or step.stop_reason:
                return step, promising
            yield step

    def _finish_exactly(self) -> Generator[Step, None, None]:
        """A trial from the directions that are certain."""
        damping, max_rank = self.stage, self._highest_rank(1.0)
        assert isinstance(damping, LearnedDamping)
        self._incumbent = damping.estimate()
        start = self._scaled(self._incumbent, min(damping.certain_rank, max_rank))
        factors = damping.release()
        won, noise = yield from self._trial(start, max_rank)
        self.worth_trying = min(damping.schedule.noise, (noise / self._units.scale) ** 2) / 100
        if not won:
            self.stage, self._incumbent = damping, None
            damping.restore(self._entries.backend(), factors)

    def _trial(self, start: Factors, max_rank: int) -> Generator[Step, None, tuple[bool, float]]:
        """Grow from `start`. Unless that ends the solve, return whether it won, and its noise.

        A winner is where learned damping starts again.
        """
        assert self._exact is not None
        self.stage = None
        self.stage = stage = RankGrowth(
            self._exact(self._scale),
            max_rank=max_rank,
            rng=self.rng,
            start=start,
            patience=1,
            least_gain=_LEAST_GAIN,
            confirms=lambda new, old: self._judge.shrinks(self._unscaled(new), self._unscaled(old), _CLOSER),
        )
        for _ in range(_MOST_ATTEMPT_STEPS):
            step = stage.step()
            faint = not stage.growing and stage.noise * self._scale < _FAINT * self._units.scale
            if step.residual < self._tol or step.stop_reason is StopReason.CONVERGED or (step.stop_reason and faint):
                self._incumbent = None
            elif not (stage.growing or faint):
                break
            yield step
        grown = self._unscaled(stage.estimate())
        self.stage = None
        del stage
        if won := not self._incumbent or self._judge.prefers(grown, self._incumbent, _CLOSER):
            self._incumbent = None
            self._start_damping(grown)
        return won, grown.noise

    def _highest_rank(self, oversampling: float) -> int:
        """The highest rank, within the user's limit, that has more than this many samples per degree of freedom."""
        shape = occupied_shape(self.counts)
        ranks = range(1, min(self._max_rank, *shape) + 1)
        return bisect_left(ranks, self._n_entries / oversampling, key=lambda rank: degrees_of_freedom(shape, rank))

    def _search_rank(self) -> int:
        """How far to search from scratch for an exact answer that learned damping is too short of samples to see."""
        assert isinstance(self.stage, LearnedDamping)
        thin = min(np.quantile(counts[counts > 0], 0.05, method="lower") for counts in self.counts)
        rank = min(self._highest_rank(_HOPELESS), int(thin))
        if self._rank_known:
            return rank if rank == self._max_rank > self._highest_rank(_SCARCE) else 0
        found = int(np.sum(self.stage.schedule.strengths > CERTAIN))
        scarce = self._highest_rank(_SCARCE) < min(rank + 1, found + 2 if found else _SEARCH_RANK)
        return rank if scarce and self._n_entries <= _SEARCH_ENTRIES else 0
