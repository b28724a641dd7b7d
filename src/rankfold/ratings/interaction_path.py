"""Fitting the implicit-feedback model, and choosing its settings along one warm-started path (docs/clicks.md)."""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import NamedTuple

import numpy as np
import scipy.sparse

from rankfold.base.arrays import Array
from rankfold.completion.call import MAX_ITER
from rankfold.core.fit import Fit, delivered, solve
from rankfold.core.holdout import wins
from rankfold.core.loop import Callback, Estimate, Limits, Step, StopReason
from rankfold.data.entries.grouped import COLS, ROWS
from rankfold.errors import check_ranks
from rankfold.kernels.cpu.neighbours import add_neighbours, list_best
from rankfold.kernels.cpu.queries import queried_dots
from rankfold.kernels.threads import map_blocks, using_threads
from rankfold.ratings.faint_sweeps import Factors, FaintSweeps
from rankfold.ratings.features import Design, departures
from rankfold.ratings.interactions import (
    TYPICAL_AMOUNTS,
    InteractionModel,
    NeighbourTable,
    Tuning,
    user_blocks,
)
from rankfold.ratings.neighbours import Pairs, fit_neighbours, rows_at

_FIRST_RANK = 63  # with the backend's column of ones, whole vectors
_RANKS = np.array([15, 31, 63, 127, 255])
_LARGE_FACTOR, _NUMBERS_PER_PAIR = 1 << 22, 8
_FIRST_ZEROS = 15  # their weight over the pairs'
_FIRST_DAMPING = 0.4  # of that which would just erase a matrix of random pairs
_LEAST_DAMPING = 0.07  # with less, the factors gain only what the neighbours already give
_DAMPING_STEP, _ZEROS_STEP = 0.65, 2.5
_FIRST_SWEEPS, _TRIAL_SWEEPS = 4, 2  # with new directions, and with new settings
_HEAD_START = 1.01  # about what a trial gains from its further sweeps alone
_TOO_NARROW = 1.25  # votes that multiply the NDCG by more than this show what the factors have no room for
_BLENDS, _USUAL_BLEND = (0.0, 0.75, 1.5, 3.0, 5.0, 8.0), 3.0
_SETTLED = 3e-3  # the change of the residual in a sweep, as a share of the data's norm
_JUDGED_USERS, _JUDGED_LENGTH, _POOL = 2000, 20, 64
_JUDGES_ERROR = 0.005  # as a share of the NDCG, between blends that are near
_AMOUNTS_SAMPLED = 100_000


def fit_interactions(
    met: Pairs,
    *,
    amounts: bool,
    held_out: tuple[Array, Array] | None = None,
    start: InteractionModel | None = None,
    neighbours: NeighbourTable | None = None,
    user_features: Design | None = None,
    item_features: Design | None = None,
    rank: int | None = None,
    max_rank: int | None = None,
    widest: int | None = None,
    max_iter: int | None = None,
    callback: Callback | None = None,
    random_state: int | np.random.Generator | None = 0,
    sweeper: Callable[..., FaintSweeps] = FaintSweeps,
) -> InteractionModel:
    """Fit users × items, whose values are `amounts` or else are ignored.

    The `held_out` rows and columns, which `met` lacks, choose the settings. A `start` keeps its own, and its basis.
    `neighbours` spare the fit of new ones. Memory has room for a rank of `widest`.
    """
    check_ranks(rank, max_rank)
    rng = np.random.default_rng(random_state)
    limits = Limits(max_iter=MAX_ITER if max_iter is None else max_iter, callback=callback)
    typical = (start and start.tuning.typical) or (_typical_amount(met) if amounts else 0.0)
    with using_threads():
        is_unused = start and not start.tuning.blend
        neighbours = neighbours or (NeighbourTable.empty(met.shape[COLS]) if is_unused else fit_neighbours(met, rng))
        judge = _ListJudge(met, held_out, neighbours, typical) if held_out and not start else None
        fit, tuning = _fit_factors(sweeper(met, typical, rng), typical, start, judge, rank, max_rank, widest, limits)
        assert fit.counts
        for side, (factor, features) in enumerate(((fit.left, user_features), (fit.right, item_features))):
            if not (seen := fit.counts[side] > 0).all() and (side == ROWS or features is not None):
                own = 0 if features is None else departures(features, factor, seen * 1.0)[~seen]
                factor[~seen] = factor[seen].mean(0) + own
    return InteractionModel(
        delivered(fit), tuning, neighbours if tuning.blend else NeighbourTable.empty(met.shape[COLS])
    )


def _fit_factors(
    sweeps: FaintSweeps,
    typical: float,
    start: InteractionModel | None,
    judge: "_ListJudge | None",
    rank: int | None,
    max_rank: int | None,
    widest: int | None,
    limits: Limits,
) -> tuple[Fit, Tuning]:
    highest = min(rank or max_rank or min(_affordable_rank(sweeps), widest or _RANKS.item(-1)), *sweeps.lengths)
    usual = sweeps.tuning(_FIRST_ZEROS, _FIRST_DAMPING)._replace(blend=_USUAL_BLEND)
    tuning = start.tuning._replace(typical=typical) if start else usual
    if start:
        sweeps.load((start.fit.left, start.fit.right))
        if rank or (max_rank and max_rank < sweeps.rank):
            sweeps.resize(highest)
    else:
        sweeps.resize(highest if rank else min(highest, _FIRST_RANK))
    with closing(_Path(sweeps, tuning, judge, highest)) as path:
        return solve(path, limits, "interactions", sweeps.entries.counts), path.tuning


def _affordable_rank(sweeps: FaintSweeps) -> int:
    """One user's list reads the item factor, and a user costs a sweep rank² however few their pairs."""
    n_users, n_items = sweeps.lengths
    counts = sweeps.entries.counts[ROWS]
    by_users = _LARGE_FACTOR / n_users + _NUMBERS_PER_PAIR * counts.sum() / np.count_nonzero(counts)
    return int(_RANKS[min(by_users, max(_LARGE_FACTOR / n_items, _FIRST_RANK)) >= _RANKS].max(initial=_RANKS[0]))


def rough_factors(met: object, rank: int) -> Factors:
    """From a few sweeps at the usual settings, over the pairs of anything that `complete` takes."""
    sweeps = FaintSweeps(met, 0.0, np.random.default_rng(0))
    sweeps.resize(min(rank, _affordable_rank(sweeps), *sweeps.lengths))
    for _ in range(_FIRST_SWEEPS):
        sweeps.sweep(sweeps.tuning(_FIRST_ZEROS, _FIRST_DAMPING))
    return sweeps.factors()


def _typical_amount(met: Pairs) -> float:
    """The median of a sample, or zero if they are all alike."""
    places = np.arange(0, met.nnz, -(-met.nnz // _AMOUNTS_SAMPLED))
    sample = met.data[places] if isinstance(met, scipy.sparse.csr_array) else met.entries_at(places)[1]
    return float(np.clip(np.median(sample[sample > 0]), *TYPICAL_AMOUNTS)) if sample.min() < sample.max() else 0.0


class _ListJudge:
    """The NDCG of each of a sample of users, on their held-out pairs.

    Only the first factors of each width score every item. Later ones reorder the pool of the best by those.
    """

    def __init__(self, met: Pairs, held_out: tuple[Array, Array], neighbours: NeighbourTable, typical: float) -> None:
        rows, cols = held_out
        users, wanted = np.unique(rows, return_counts=True)
        stride, self._n_items = -(-len(users) // _JUDGED_USERS), met.shape[COLS]
        self._users, self._neighbours = users[::stride], neighbours
        self._own = rows_at(met, self._users)
        self._ballots = Tuning(0, 0, _USUAL_BLEND, typical).ballots(self._own.data)
        self._cells = np.sort(rows.astype(np.int64) * self._n_items + cols)
        self._discounts = np.r_[1 / np.log2(2 + np.arange(_JUDGED_LENGTH)), 0]
        self._ideal = self._discounts.cumsum()[wanted[::stride].clip(max=_JUDGED_LENGTH) - 1]
        self._width = 0

    def gains(self, factors: Factors) -> Array:
        """A row for each of `_BLENDS`."""
        left, right = factors[ROWS][self._users], factors[COLS]
        blended = None if self._width == left.shape[1] else self._fill_pool(left, right)
        plain = queried_dots(left, right, np.indices(self._pool.shape, np.int32)[0], self._pool.clip(0))
        if blended is not None:
            self._votes = np.where(self._pool < 0, 0, blended - plain) / _USUAL_BLEND
        return np.array([self._ndcg(plain + blend * self._votes) for blend in _BLENDS])

    def by_popularity(self, counts: Array) -> Array:
        """Of the same pool."""
        return self._ndcg(counts[self._pool] + np.linspace(0, 0.5, self._n_items)[self._pool])  # with no ties

    def _ndcg(self, scores: Array) -> Array:
        scores, (who, where) = np.where(self._pool < 0, -np.inf, scores).astype(np.float32), self._hits
        places = np.count_nonzero(scores[who] > scores[who, where, None], axis=1)
        return np.bincount(who, self._discounts[places.clip(max=_JUDGED_LENGTH)], len(scores)) / self._ideal

    def _fill_pool(self, left: Array, right: Array) -> Array:
        self._pool, self._width = np.empty((len(left), min(_POOL, len(right))), np.int32), left.shape[1]
        best = np.empty(self._pool.shape, np.float32)

        def search(block: slice) -> None:
            scores, own = left[block] @ right.T, (self._own.indptr[block.start : block.stop + 1], self._own.indices)
            add_neighbours(*own, self._ballots, *self._neighbours, scores)
            list_best(scores, *own, best[block], self._pool[block])

        map_blocks(search, user_blocks(len(left), len(right)))
        cells = self._users[:, None].astype(np.int64) * self._n_items + self._pool
        is_hit = self._cells.take(self._cells.searchsorted(cells), mode="clip") == cells
        self._hits = np.nonzero(is_hit & (self._pool >= 0))
        return best


class _Candidate(NamedTuple):
    zeros: float
    damping: float
    """These two are the arguments of `FaintSweeps.tuning`."""
    factors: Factors
    by_blend: Array
    """What the judge gives."""

    @property
    def gains(self) -> Array:
        """Of the factors alone, which is all that embeddings and a model without its history have."""
        return self.by_blend[0]

    @property
    def blend(self) -> float:
        """The mean of those that the judge cannot tell from the best. A log with no tastes needs clear proof."""
        means = self.by_blend.mean(1)
        if not means.argmax() or (self.damping >= 1 and not wins(-self.by_blend[means.argmax()], -self.gains)):
            return 0.0
        return float(np.average(_BLENDS, weights=np.exp((means / means.max() - 1) / _JUDGES_ERROR)))


class _Path:
    """A `Solver`. With a judge, it changes one setting at a time, and goes on for as long as the lists gain."""

    def __init__(self, sweeps: FaintSweeps, tuning: Tuning, judge: _ListJudge | None, highest: int) -> None:
        self._sweeps, self.tuning, self._residual = sweeps, tuning, np.inf
        self._best: _Candidate | None = None
        self._steps = self._search(judge, highest) if judge else self._settle()

    def step(self) -> Step:
        return next(self._steps)

    def close(self) -> None:
        self._steps.close()

    def estimate(self) -> Estimate:
        return Estimate(*(self._best.factors if self._best else self._sweeps.factors()))

    def _settle(self) -> Generator[Step, None, None]:
        while True:
            before, self._residual = self._residual, self._sweeps.sweep(self.tuning)
            is_settled = abs(before - self._residual) < _SETTLED
            yield Step(self._residual, self._sweeps.rank, StopReason.NOISE_FLOOR if is_settled else None)

    def _search(self, judge: _ListJudge, highest: int) -> Generator[Step, None, None]:
        best = self._keep((yield from self._trial(judge, _FIRST_ZEROS, _FIRST_DAMPING, _FIRST_SWEEPS)))
        if not wins(-best.gains, -judge.by_popularity(self._sweeps.entries.counts[COLS])):  # it shows no tastes
            best = self._keep((yield from self._trial(judge, _FIRST_ZEROS, 1.0)))
        for zeros, damping in (1, _DAMPING_STEP), (_ZEROS_STEP, 1):
            found, beyond = yield from self._walk(judge, best, zeros, damping)
            if found is best and wins(-best.gains, -beyond):  # the peak may lie the other way
                found, _ = yield from self._walk(judge, best, 1 / zeros, 1 / damping)
            best = self._keep(found)
        while self._sweeps.rank < highest and best.by_blend.mean(1).max() > _TOO_NARROW * best.gains.mean():
            self._sweeps.resize(min(2 * self._sweeps.rank + 1, highest))
            wide = yield from self._trial(judge, best.zeros, best.damping * _DAMPING_STEP, _FIRST_SWEEPS)
            if not wins(-wide.gains, -best.gains):
                break
            best = self._keep(wide)
        yield Step(self._residual, best.factors[ROWS].shape[1], StopReason.NOISE_FLOOR)

    def _walk(
        self, judge: _ListJudge, best: _Candidate, zeros: float, damping: float
    ) -> Generator[Step, None, tuple[_Candidate, Array]]:
        """Multiply the settings by these while that clearly gains. Also returns the gains of the step too far."""
        while _LEAST_DAMPING < best.damping * damping <= 1:
            trial = yield from self._trial(judge, best.zeros * zeros, best.damping * damping)
            if not wins(-trial.gains, -_HEAD_START * best.gains):
                self._sweeps.load(best.factors)
                return best, trial.gains
            best = trial
        return best, best.gains

    def _trial(
        self, judge: _ListJudge, zeros: float, damping: float, n_sweeps: int = _TRIAL_SWEEPS
    ) -> Generator[Step, None, _Candidate]:
        for _ in range(n_sweeps):
            self._residual = self._sweeps.sweep(self._sweeps.tuning(zeros, damping))
            yield Step(self._residual, self._sweeps.rank)
        return _Candidate(zeros, damping, factors := self._sweeps.factors(), judge.gains(factors))

    def _keep(self, candidate: _Candidate) -> _Candidate:
        self._best = candidate
        self.tuning = self._sweeps.tuning(candidate.zeros, candidate.damping)._replace(blend=candidate.blend)
        return candidate
