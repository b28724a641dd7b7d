"""Fitting the model of who meets what, and choosing its settings along one warm-started path (docs/clicks.md)."""

from collections.abc import Generator
from contextlib import closing
from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse

from rankfold.base.arrays import Array
from rankfold.completion.call import MAX_ITER
from rankfold.core.fit import delivered, solve
from rankfold.core.holdout import wins
from rankfold.core.loop import Callback, Estimate, Limits, Step, StopReason
from rankfold.data.entries.absent import FaintZeros, StoredFactor, step_with_absent_cells
from rankfold.data.entries.backend import Backend
from rankfold.data.entries.grouped import COLS, RAW, ROWS
from rankfold.data.entries.observed import as_entries
from rankfold.errors import check_ranks
from rankfold.kernels.cpu.neighbours import add_neighbours, list_best
from rankfold.kernels.threads import map_blocks, using_threads
from rankfold.ratings.features import Design, departures
from rankfold.ratings.interactions import (
    PAIR_DAMPING,
    InteractionModel,
    NeighbourTable,
    Tuning,
    user_blocks,
)
from rankfold.ratings.neighbours import Pairs, find_neighbours, rows_at

Factors = tuple[Array, Array]

_FIRST_RANK, _HIGHEST_RANK = 63, 511  # with the backend's column of ones, whole vectors
_FIRST_FAINT = 15  # the zeros' weight over the pairs'
_FIRST_DAMPING = 0.5  # of that which would just erase a matrix of random pairs
_DAMPING_STEP, _FAINT_STEP = 0.65, 2.5
_BLENDS = (0.0, 0.03, 0.1, 0.3, 1.0, 3.0)
_RELAXATION = 1.3
_SETTLED = 3e-3  # the change of the residual in a sweep, as a share of the data's norm
_JUDGED_USERS, _JUDGED_LENGTH = 2000, 20
_AMOUNTS_SAMPLED = 100_000


def fit_interactions(
    met: Pairs,
    *,
    amounts: bool,
    held_out: tuple[Array, Array] | None = None,
    start: InteractionModel | None = None,
    user_features: Design | None = None,
    item_features: Design | None = None,
    rank: int | None = None,
    max_rank: int | None = None,
    max_iter: int | None = None,
    callback: Callback | None = None,
    random_state: int | np.random.Generator | None = 0,
) -> InteractionModel:
    """Fit users × items, whose values are `amounts` or else are ignored.

    The `held_out` rows and columns, which `met` lacks, choose the settings. A `start` keeps its own, and its basis.
    """
    check_ranks(rank, max_rank)
    rng, limits = np.random.default_rng(random_state), Limits(max_iter=max_iter or MAX_ITER, callback=callback)
    typical = (start and start.tuning.typical) or (_typical_amount(met) if amounts else 0.0)
    with using_threads():
        neighbours = find_neighbours(met, rng)
        sweeps = _Sweeps(as_entries(met).backend(RAW, Tuning(0, 0, 0, typical).as_entries), rng)
        highest = min(rank or max_rank or _HIGHEST_RANK, *sweeps.lengths)
        if start:
            tuning = start.tuning._replace(typical=typical)
            sweeps.load((start.fit.left, start.fit.right))
        else:
            tuning = sweeps.tuning(_FIRST_FAINT, _FIRST_DAMPING, typical)
        if not start or rank or (max_rank and max_rank < sweeps.rank):
            sweeps.resize(highest if rank or start else min(highest, _FIRST_RANK))
        judge = _ListJudge(met, held_out, neighbours, tuning) if held_out and not start else None
        with closing(_Path(sweeps, tuning, judge, highest)) as path:
            counts = sweeps.entries.counts
            fit = solve(path, limits, "interactions", (counts[ROWS], counts[COLS]))
        for side, (factor, features) in enumerate(((fit.left, user_features), (fit.right, item_features))):
            seen = counts[side] > 0
            if not seen.all() and (side == ROWS or features is not None):
                own = 0 if features is None else departures(features, factor, np.sign(counts[side]))
                factor[~seen] = factor[seen].mean(0) + own
    blend = path.tuning.blend if judge or start else _BLENDS[2]
    return InteractionModel(delivered(fit), path.tuning._replace(blend=blend), neighbours)


def rough_factors(met: object, rank: int) -> Factors:
    """From a few sweeps at the usual settings, over the pairs of anything that `complete` takes."""
    sweeps = _Sweeps(as_entries(met).backend(RAW, Tuning(0, 0, 0, 0).as_entries), np.random.default_rng(0))
    sweeps.resize(min(rank, *sweeps.lengths))
    for relaxation in 1.0, *[_RELAXATION] * 3:
        sweeps.sweep(sweeps.tuning(_FIRST_FAINT, _FIRST_DAMPING, 0.0), relaxation)
    return sweeps.factors()


def _typical_amount(met: Pairs) -> float:
    """The median of a sample, or zero if they are all alike."""
    places = np.arange(0, met.nnz, -(-met.nnz // _AMOUNTS_SAMPLED))
    sample = met.data[places] if isinstance(met, scipy.sparse.csr_array) else met.entries_at(places)[1]
    return float(np.median(sample[sample > 0])) if sample.min() < sample.max() else 0.0


class _Sweeps:
    """The two factors on a backend."""

    def __init__(self, entries: Backend, rng: np.random.Generator) -> None:
        self.entries, self._rng = entries, rng
        self.lengths = [int(np.count_nonzero(counts)) for counts in entries.counts]
        self._weight = float(entries.totals[ROWS].sum(dtype=float))
        self.load((np.empty((entries.shape[ROWS], 0)), np.empty((entries.shape[COLS], 0))))

    @property
    def rank(self) -> int:
        return self._stored[ROWS].basis.shape[1]

    def tuning(self, zeros: float, damping: float, typical: float) -> Tuning:
        """`zeros` weigh so many times the pairs. `damping` is a share of the largest singular value of random pairs."""
        faint, totals = zeros * self._weight / np.prod(self.lengths, dtype=float), self._weight / np.array(self.lengths)
        masses = PAIR_DAMPING * totals + faint * np.array(self.lengths[::-1])
        return Tuning(float(faint), float(damping * np.sqrt(totals).sum() / np.sqrt(masses.prod())), 0.0, typical)

    def load(self, factors: Factors) -> None:
        self._stored = []
        for side, factor in enumerate(factors):
            seen = self.entries.counts[side][:, None] > 0
            stored = np.hstack([seen, factor * seen], dtype=np.float32)
            self._stored.append(StoredFactor(np.eye(factor.shape[1]), self.entries.assign(side, stored)))

    def resize(self, rank: int) -> None:
        """New directions start at random for the items, and at zero for the users, who move first."""
        basis, moments = self._stored[COLS]
        axes = np.eye(self.rank, rank)
        if rank < self.rank:
            axes = np.linalg.eigh(basis.T @ moments.plain[1:, 1:] @ basis)[1][:, -rank:]
        fresh = np.r_[0, np.arange(rank) >= self.rank] * 0.1 / np.sqrt(rank)
        for side, (basis, _) in enumerate(self._stored):
            transform = scipy.linalg.block_diag(1, basis @ axes)
            seed = int(self._rng.integers(1 << 31))
            self._stored[side] = StoredFactor(np.eye(rank), self.entries.mix(side, transform, side * fresh, seed))

    def sweep(self, tuning: Tuning, relaxation: float) -> float:
        """Returns the pairs' residual."""
        for side in ROWS, COLS:
            ridge = tuning.damping * tuning.faint * self.lengths[1 - side]
            penalty = FaintZeros(tuning.faint, ridge, PAIR_DAMPING * tuning.damping)
            self._stored[side] = step_with_absent_cells(self.entries, side, self._stored, penalty, relaxation)
        return float(np.sqrt(max(self._stored[COLS].moments.squares, 0) / self._weight))

    def factors(self) -> Factors:
        left, right = (
            self.entries.export(side, np.pad(stored.basis, ((1, 0), (0, 0))).astype(np.float32)).astype(np.float32)
            for side, stored in enumerate(self._stored)
        )
        return left, right


class _ListJudge:
    """The NDCG of each of a sample of users, on their held-out pairs."""

    def __init__(self, met: Pairs, held_out: tuple[Array, Array], neighbours: NeighbourTable, tuning: Tuning) -> None:
        rows, cols = held_out
        users, wanted = np.unique(rows, return_counts=True)
        stride, self._n_items = -(-len(users) // _JUDGED_USERS), met.shape[1]
        self._users, self._neighbours = users[::stride], neighbours
        self._own = own = rows_at(met, self._users)
        self._ballots = tuning._replace(blend=1.0).ballots(own.indptr, own.data)
        self._cells = np.sort(rows.astype(np.int64) * self._n_items + cols)
        self._discounts = 1 / np.log2(2 + np.arange(min(_JUDGED_LENGTH, self._n_items)))
        self._ideal = self._discounts.cumsum()[wanted[::stride].clip(max=len(self._discounts)) - 1]

    def gains(self, factors: Factors, blends: tuple[float, ...]) -> Array:
        """A row for each of these rising blends."""
        chosen = np.empty((len(blends), len(self._users), len(self._discounts)), np.int32)

        def search(block: slice) -> None:
            scores = factors[ROWS][self._users[block]] @ factors[COLS].T
            own = self._own.indptr[block.start : block.stop + 1], self._own.indices
            for lists, more in zip(chosen[:, block], np.diff(blends, prepend=0), strict=True):
                if more:
                    add_neighbours(*own, self._ballots * np.float32(more), *self._neighbours, scores)
                list_best(scores, *own, np.empty(lists.shape, np.float32), lists)

        map_blocks(search, user_blocks(len(self._users), self._n_items))
        cells = self._users[:, None].astype(np.int64) * self._n_items + chosen
        hits = (chosen >= 0) & (self._cells.take(self._cells.searchsorted(cells), mode="clip") == cells)
        return hits @ self._discounts / self._ideal


class _Candidate(NamedTuple):
    zeros: float
    damping: float
    """These two are the arguments of `_Sweeps.tuning`."""
    blend: float
    factors: Factors
    gains: Array


class _Path:
    """A `Solver`. With a judge, it changes one setting at a time, and goes on for as long as the lists gain."""

    def __init__(self, sweeps: _Sweeps, tuning: Tuning, judge: _ListJudge | None, highest: int) -> None:
        self._sweeps, self.tuning, self._highest = sweeps, tuning, highest
        self._best: _Candidate | None = None
        self._steps = self._search(judge) if judge else self._settle()

    def step(self) -> Step:
        return next(self._steps)

    def close(self) -> None:
        self._steps.close()

    def estimate(self) -> Estimate:
        return Estimate(*(self._best.factors if self._best else self._sweeps.factors()))

    def _settle(self) -> Generator[Step, None, None]:
        before = np.inf
        while True:
            residual = self._sweeps.sweep(self.tuning, _RELAXATION if before < np.inf else 1.0)
            yield Step(
                residual, self._sweeps.rank, StopReason.NOISE_FLOOR if abs(before - residual) < _SETTLED else None
            )
            before = residual

    def _search(self, judge: _ListJudge) -> Generator[Step, None, None]:
        sweeps, residual = self._sweeps, 1.0

        def trial(zeros: float, damping: float, rank: int) -> Generator[Step, None, bool]:
            nonlocal residual
            best, tuning = self._best, sweeps.tuning(zeros, damping, self.tuning.typical)
            if is_wider := rank > sweeps.rank:
                sweeps.resize(rank)
            for sweep in range(2 if best and not is_wider else 4):
                residual = sweeps.sweep(tuning, _RELAXATION if sweep or (best and not is_wider) else 1.0)
                yield Step(residual, rank)
            at = _BLENDS.index(best.blend) if best else 0
            blends = _BLENDS[max(at - 1, 0) : at + 2] if best else _BLENDS
            gains = judge.gains(factors := sweeps.factors(), blends)
            at = int(gains.mean(1).argmax())
            if best and not (wins(-gains[at], -best.gains) if is_wider else gains[at].mean() > best.gains.mean()):
                sweeps.load(best.factors)
                return False
            self._best = _Candidate(zeros, damping, blends[at], factors, gains[at])
            self.tuning = tuning._replace(blend=blends[at])
            return True

        def walk(zeros: float, damping: float) -> Generator[Step, None, bool]:
            """By these factors. Returns whether it moved."""
            first = self._best
            while (best := self._best) and (yield from trial(best.zeros * zeros, best.damping * damping, sweeps.rank)):
                pass
            return best is not first

        yield from trial(_FIRST_FAINT, _FIRST_DAMPING, sweeps.rank)
        _ = (yield from walk(1, _DAMPING_STEP)) or (yield from walk(1, _DAMPING_STEP**-0.5))
        _ = (yield from walk(_FAINT_STEP, 1)) or (yield from walk(1 / _FAINT_STEP, 1))
        while (best := self._best) and sweeps.rank < self._highest:
            if not (yield from trial(best.zeros, best.damping, min(2 * sweeps.rank + 1, self._highest))):
                break
        yield Step(residual, sweeps.rank, StopReason.NOISE_FLOOR)
