"""`method="auto"` for entries: learned damping, handing over to scaled CG when the data look exact.

Learned damping is the better estimator under noise, but it works in float32 and converges slowly on rows with few
entries. Scaled CG with rank growth reaches float64 precision from far fewer samples, but overfits noise. Its answer
is therefore kept only if it leaves next to no residual while samples outnumber the degrees of freedom, which a wrong
answer all but never does.
"""

from bisect import bisect_left
from collections.abc import Generator, Iterator

import numpy as np

from rankfold.completion.learned_damping import CERTAIN, LearnedDamping
from rankfold.core.loop import Estimate, Step, StopReason
from rankfold.core.starts import Factors
from rankfold.data.entries.observed import Entries, ResidentEntries
from rankfold.data.problem import degrees_of_freedom, occupied_shape
from rankfold.methods.rank_growth import RankGrowth

_PROMISING = 5e-3  # the noise variance, as a share of the data's, below which exactness is worth testing
_FAINT = 1e-5  # the noise deviation, likewise, below which float32 would add to it
_LEAST_GAIN = 0.3  # a spectrum that decays more slowly than this belongs to learned damping
_MOST_ATTEMPT_STEPS = 2000
_SCARCE = 2.5  # samples per degree of freedom
_HOPELESS = 1.3  # likewise
_QUENCHING = 0.93  # of the noise, a sweep
_FAR_CLOSER = 5
_SEARCH_RANK = 10  # the highest rank worth a blind search when learned damping has found little
_SEARCH_ENTRIES = 200_000


class Automatic:
    """A `Solver`. It asks for the entries in one layout at a time, so that both are never in memory together."""

    def __init__(
        self,
        entries: Entries,
        *,
        rank: int | None,
        max_rank: int | None,
        tol: float,
        rng: np.random.Generator,
        start: Estimate | None = None,
    ) -> None:
        self._entries, self._tol, self.rng = entries, tol, rng
        self._exact = entries.least_squares if isinstance(entries, ResidentEntries) else None
        self._max_rank, self._rank_known = rank or max_rank or min(entries.shape), rank is not None
        self.stage: LearnedDamping | RankGrowth | None = None
        self._fallback: Estimate | None = None
        backend = self._start_damping(start).entries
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
        if self._fallback is not None:
            return self._fallback
        assert self.stage is not None
        estimate = self.stage.estimate()
        if isinstance(self.stage, LearnedDamping):
            return estimate
        factors = [np.sqrt(self._scale) * factor for factor in (estimate.left, estimate.right)]
        for factor, counts in zip(factors, self.counts, strict=True):
            factor[counts == 0] = factor[counts > 0].mean(0)
        return Estimate(factors[0], factors[1], self._scale * estimate.noise)

    def _stages(self) -> Generator[Step, None, None]:
        if not self._units.scale:
            level = np.full((self._shape[0], int(self._units.centre != 0)), self._units.centre)
            self._fallback = Estimate(level, np.ones((self._shape[1], level.shape[1])))
            yield Step(0.0, level.shape[1], StopReason.CONVERGED)
        while True:
            step, promising = yield from self._damp(self.worth_trying)
            if not promising:
                break
            yield step._replace(stop_reason=None)
            resumed = yield from self._finish_exactly()
            self.worth_trying = (resumed.noise / self._units.scale) ** 2 / 100
            self._start_damping(resumed)
        if self._exact and (max_rank := self._search_rank()):
            step = yield from self._search(max_rank, step)
        yield step

    def _search(self, max_rank: int, settled: Step) -> Generator[Step, None, Step]:
        """Look for a far closer fit than the one that has settled; return the last step."""
        yield (standing := settled._replace(stop_reason=None))
        self._fallback = damped = self.estimate()
        start = yield from self._quench(max_rank, standing)
        yield from self._grow(start, max_rank)
        self._fallback = None
        grown = self.estimate()
        # Columns that go on gaining up to the limit are only memorising, as they can with rounded values.
        levelled_off = isinstance(self.stage, RankGrowth) and not self.stage.growing and self.stage.rank < max_rank
        if grown.noise > damped.noise / _FAR_CLOSER or not (levelled_off or self._rank_known):
            self._fallback = damped
            return settled
        self._start_damping(grown)
        return (yield from self._damp(0.0, searching=True))[0]

    def _start_damping(self, start: Estimate | None, max_rank: int | None = None) -> LearnedDamping:
        self.stage = None
        seed = int(self.rng.integers(2**31))
        self.stage = LearnedDamping(
            self._entries.backend(), max_rank=max_rank or self._max_rank, seed=seed, start=start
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

    def _finish_exactly(self) -> Generator[Step, None, Estimate]:
        """Grow from the directions that are certain. If that ends short, return where learned damping is to go on."""
        assert isinstance(self.stage, LearnedDamping)
        damped, certain = self.stage.estimate(), self.stage.estimate(certain_only=True)
        max_rank = self._highest_rank(1.0)
        yield from self._grow(self._scaled(certain, max_rank), max_rank)
        grown = self.estimate()
        return grown if grown.left.shape[1] <= self._highest_rank(_SCARCE) and grown.noise < damped.noise else damped

    def _grow(self, start: Factors, max_rank: int) -> Iterator[Step]:
        """Yield steps, the last of which ends the solve if the answer is good; else return."""
        assert self._exact is not None
        self.stage = None
        self.stage = stage = RankGrowth(
            self._exact(self._scale),
            max_rank=max_rank,
            rng=self.rng,
            start=start,
            patience=1,
            least_gain=_LEAST_GAIN,
        )
        for _ in range(_MOST_ATTEMPT_STEPS):
            step = stage.step()
            faint = stage.noise * self._scale < _FAINT * self._units.scale
            if step.residual < self._tol or step.stop_reason is StopReason.CONVERGED or (step.stop_reason and faint):
                self._fallback = None
            elif not (stage.growing or faint):
                return
            yield step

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
