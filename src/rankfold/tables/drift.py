"""The error in gaps that are too large to copy: after a sensor has stopped, or where a whole site lacks a column.

Relations between columns drift over time and differ between sites, which scattered hidden cells cannot show. So such a
column is cross-validated by whole blocks. Its gaps may lie further away than any block, so that error is widened by
their length, and by what the other columns witness there: unfamiliar rows, and relations that no longer hold.
"""

from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse

from rankfold.base.arrays import Array
from rankfold.tables.holdout import SHARE, HeldOut, leaders, missing_runs
from rankfold.tables.interpolation import NearestObserved
from rankfold.tables.order import RowOrder
from rankfold.tables.predictor import with_fills
from rankfold.tables.rare import DRIFT_RIDGE
from rankfold.tables.trials import RowTrial

_FOLDS, _STRETCHES, _LEAST_BLOCK, _LEAST_VALUES = 4, 8, 8, 24
_BY_CHANCE = 0.01  # the expected number of such blocks among scattered gaps, below which they are no accident
_DRIFTS = 1.2  # the ratio of the errors to their noise from row to row, from which a column is taken to drift
_FAR = 0.75  # the reach from which no error is stated
_WITNESSES, _LEAST_VARIANCE = 24, 0.04  # columns, and a floor under their variances


class Drift(NamedTuple):
    """For each coordinate, in standard scores; zero where the ordinary hidden cells speak for the gaps."""

    deviations: Array
    depths: Array
    """The distance from the nearest value at which a series reaches that deviation."""
    extrapolated: Array

    @classmethod
    def none(cls, p: int) -> "Drift":
        return cls(np.zeros(p), np.ones(p), np.zeros(p, bool))

    def least_deviation(self, scores: Array, cols: Array, order: RowOrder | None) -> Array:
        """Of each missing cell."""
        if order is None or not self.deviations.any():
            return self.deviations[cols]
        distance = NearestObserved.of(np.isnan(scores), order).distance
        return self.deviations[cols] * np.sqrt(distance / self.depths[cols]).clip(max=1) * (distance > _LEAST_BLOCK)


class Blocking(NamedTuple):
    """A column whose gaps come in blocks."""

    blocks: Array
    """Each row's, numbered from 0; −1 in the blocks that lack the column."""
    reach: float
    """The length of its gaps, as a share of the other rows; 0 if the blocks are no stretches of time."""


def find_blockings(missing: Array, labellings: Sequence[Array], allowed: Array) -> dict[int, Blocking]:
    """`labellings` number the rows by subject, site or category, with −1 for unknown."""
    n, gaps = len(missing), missing.sum(0)
    if not (allowed := allowed & (gaps >= _LEAST_BLOCK) & (n - gaps >= _LEAST_VALUES)).any():
        return {}
    found, share = {}, gaps / n
    cols, starts, lengths = missing_runs(missing)
    long = lengths >= np.maximum(_LEAST_BLOCK, SHARE * (n - gaps))[cols]
    cols, starts, lengths = cols[long], starts[long], lengths[long]
    long = n * share[cols] ** lengths < _BY_CHANCE
    cols, starts, lengths = cols[long], starts[long], lengths[long]
    edges = np.unique(np.r_[starts, starts + lengths])
    for col in np.flatnonzero(allowed & (2 * np.bincount(cols, lengths, len(gaps)) >= gaps)):
        found[int(col)] = _stretches(n, starts[cols == col], lengths[cols == col], edges)
    for labels in (*labellings, *_patterns(missing, share)):
        rows = np.flatnonzero(labels >= 0)
        members = scipy.sparse.csr_array((np.ones(len(rows), np.int32), (labels[rows], rows)), (labels.max() + 2, n))
        sizes = members.sum(1)[:, None]
        lacking = (members @ missing == sizes) & (sizes > 1)
        lost, expected = (lacking * sizes).sum(0), (sizes * share**sizes).sum(0)
        for col in np.flatnonzero(allowed & (2 * lost >= gaps) & (lost > 2 * expected + _LEAST_BLOCK)):
            has = np.flatnonzero(~lacking[:, col] & (sizes[:, 0] > 0))
            if len(has) > 1:
                found[int(col)] = Blocking(np.where(np.isin(labels, has), has.searchsorted(labels), -1), 0)
    return found


def measure_drift(
    scores: Array,
    hidden: Array,
    filled: Array,
    is_number: Array,
    blockings: dict[int, Blocking],
    start: Callable[[HeldOut], RowTrial],
    in_order: bool,
) -> Generator[None, None, Drift]:
    """Yields after each sweep of the trials that `start` gives. `filled` is `scores` with its fills."""
    drift, seen, cols = Drift.none(scores.shape[1]), ~np.isnan(scores), list(blockings)
    blocks, rows = np.column_stack([blocking.blocks for blocking in blockings.values()]), seen[:, cols].any(1)
    n_blocks = blocks.max(0) + 1
    turns = np.minimum(n_blocks, _FOLDS)
    folds = np.where(
        blocks < 0, -1, (blocks + leaders(~seen)[cols]) % turns
    )  # columns lost together are hidden together
    misses = np.full(scores.shape, np.nan)
    for fold in range(turns.max()):
        lost = np.zeros_like(seen)
        lost[:, cols] = seen[:, cols] & (folds == fold)
        usable = np.ix_(rows, (seen & ~lost & ~hidden)[rows].sum(0) > 1)
        # The block is a gap like the real ones: a trial that was stopped by it would do better than the real fit.
        holdout = HeldOut.of(np.where(lost, np.nan, scores)[usable], (hidden & ~lost)[usable])
        if lost[usable].any():
            yield from (trial := start(holdout)).sweeps()
            found = with_fills(holdout.given, trial.prediction.mean) - scores[usable]
            misses[usable] = np.where(lost[usable], found, misses[usable])
    witnesses = filled[:, is_number], seen[:, is_number]
    for (col, (block, reach)), count in zip(blockings.items(), n_blocks, strict=True):
        errors = misses[np.argsort(block, kind="stable"), col]
        if len(errors := errors[~np.isnan(errors)]) < _LEAST_BLOCK:
            continue
        whole, noise = np.mean(errors**2), np.mean(np.diff(errors) ** 2) / 2
        novelty, excess = _witnessed(*witnesses, np.where(block < 0, -1, block % _FOLDS))
        # The slow part of the error grows with distance, and a few blocks may have shown too little of it.
        slow = max(whole - noise, 0) * (np.sqrt(reach / 2) + 3 / count)
        variance = whole * novelty + slow + excess
        drifts = variance > _DRIFTS**2 * noise
        if drifts or in_order:
            drift.deviations[col], drift.depths[col] = np.sqrt(variance), np.count_nonzero(block >= 0) / count / 4
            drift.extrapolated[col] = drifts and reach > _FAR
    return drift


def _witnessed(filled: Array, seen: Array, folds: Array) -> tuple[float, float]:
    """What the columns known throughout show of the rows of fold −1, beside the rows of any other fold.

    The first is the ratio of their Mahalanobis distances from the other rows, to which a Student t's conditional
    variance is proportional. The second is how much more of a column's variance the rest leave unexplained there.
    """
    away = folds < 0
    known = np.minimum(seen[away].mean(0), seen[~away].mean(0))
    cols = np.argsort(-known, kind="stable")[: min(_WITNESSES, np.count_nonzero(known > 0.5))]
    if not len(cols):
        return 1.0, 0.0
    table, seen = filled[:, cols], seen[:, cols]
    distances, squares = np.empty((2, *table.shape))
    for fold in np.unique(folds):
        learning, judged = table[~away & (folds != fold)], folds == fold
        precision = np.linalg.inv(np.cov(learning.T) + DRIFT_RIDGE * np.eye(len(cols)))
        offsets = table[judged] - learning.mean(0)
        pulls = offsets @ precision
        distances[judged], squares[judged] = offsets * pulls, (pulls / precision.diagonal()) ** 2
    far, near = (np.mean(squares[rows], 0, where=seen[rows]) for rows in (away, ~away))
    excess = np.mean((far - near) / table[~away].var(0).clip(_LEAST_VARIANCE))
    return max((1 + distances[away].mean()) / (1 + distances[~away].mean()), 1), max(excess, 0)


def _stretches(n: int, starts: Array, lengths: Array, edges: Array) -> Blocking:
    """The other rows, cut into stretches no longer than these gaps: at the edge of any column's gap, if one is near."""
    steps = np.bincount(starts, minlength=n + 1) - np.bincount(starts + lengths, minlength=n + 1)
    kept, length = np.flatnonzero(steps.cumsum()[:n] == 0), float(lengths @ lengths / lengths.sum())
    count = max(min(_STRETCHES, len(kept) // _LEAST_BLOCK), 2, round(len(kept) / length))
    cuts, near = len(kept) * np.arange(1, count) // count, kept.searchsorted(edges)
    nearest = near[np.abs(near - cuts[:, None]).argmin(1)]
    cuts = np.where(3 * count * np.abs(nearest - cuts) < len(kept), nearest, cuts)
    blocks = np.full(n, -1)
    blocks[kept] = cuts.searchsorted(np.arange(len(kept)), "right")
    return Blocking(blocks, length / len(kept))


def _patterns(missing: Array, share: Array) -> list[Array]:
    """The rows' patterns of gaps as a labelling, if they are so few that they must mark sources, in whatever order."""
    keys = missing @ np.sqrt(np.arange(len(share)) + np.pi)
    count, rare = 1 + np.count_nonzero(np.diff(np.sort(keys))), np.minimum(share, 1 - share)
    few = count * _LEAST_VALUES <= len(missing) and np.log2(count) + 1 < np.sum(
        2 * np.sqrt(rare * (1 - rare)) * (rare > 0.05)
    )
    return [np.unique(keys, return_inverse=True)[1]] if few else []
