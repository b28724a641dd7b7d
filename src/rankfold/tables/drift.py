"""The error in gaps that are too large to copy: after a sensor has stopped, or where a whole site lacks a column.

Relations between columns drift over time and differ between sites, which scattered hidden cells cannot show. So such a
column is cross-validated by whole blocks. Its gaps may lie further away than any block: the error is then extrapolated,
by a power of their length and by how much worse the other columns' relations hold there.
"""

from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse

from rankfold.base.arrays import Array
from rankfold.tables.gaussian import GaussianModel
from rankfold.tables.holdout import SHARE, HeldOut, leaders, missing_runs
from rankfold.tables.interpolation import NearestObserved
from rankfold.tables.order import RowOrder
from rankfold.tables.predictor import with_fills
from rankfold.tables.trials import RowTrial

_FOLDS, _LEAST_BLOCK, _LEAST_VALUES = 4, 8, 24
_BY_CHANCE = 0.01  # the expected number of such blocks among scattered gaps, below which they are no accident
_DRIFTS = 1.2  # the ratio of the errors to their noise from row to row, from which a column is taken to drift
_STEEPEST = 0.5  # the power by which a random walk strays
_WITNESSES, _WIDEST = 24, 2.0  # columns; and the standard deviations at which extrapolation ends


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
    length: float
    """Of its gaps, in rows; 0 if the blocks are no stretches of time."""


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
    scores: Array, blockings: dict[int, Blocking], start: Callable[[HeldOut], RowTrial], in_order: bool
) -> Generator[None, None, Drift]:
    """Yields after each sweep of the trials that `start` gives."""
    drift, seen, cols = Drift.none(scores.shape[1]), ~np.isnan(scores), list(blockings)
    if not cols:
        return drift
    blocks, rows = np.column_stack([blocking.blocks for blocking in blockings.values()]), seen[:, cols].any(1)
    n_blocks = blocks.max(0) + 1
    turns = np.minimum(n_blocks, _FOLDS)
    folds = np.where(
        blocks < 0, -1, (blocks + leaders(~seen)[cols]) % turns
    )  # columns lost together are hidden together
    misses = np.full(scores.shape, np.nan)
    for fold in range(turns.max()):
        hidden = np.zeros_like(seen)
        hidden[:, cols] = seen[:, cols] & (folds == fold)
        usable = np.flatnonzero((seen & ~hidden)[rows].sum(0) > 1)
        holdout = HeldOut.of(scores[rows].take(usable, 1), hidden[rows].take(usable, 1))
        if len(holdout.truth):
            yield from (trial := start(holdout)).sweeps()
            cells = np.flatnonzero(rows)[holdout.rows], usable[holdout.cols]
            misses[cells] = trial.prediction.mean[holdout.cells] - holdout.truth
    for (col, (block, length)), count in zip(blockings.items(), n_blocks, strict=True):
        errors = misses[np.argsort(block, kind="stable"), col]
        if len(errors := errors[~np.isnan(errors)]) < _LEAST_BLOCK:
            continue
        error, block_length = np.sqrt(np.mean(errors**2)), np.count_nonzero(block >= 0) / count
        ratio = max(error / np.sqrt(np.mean(np.diff(errors) ** 2) / 2 + 1e-300), 1)
        if ratio > _DRIFTS:
            beyond, power = max(length / block_length, 1), min(np.log(ratio) / np.log(max(block_length, 2)), _STEEPEST)
            growth = beyond**power * max(_witnessed(scores, np.where(block < 0, -1, block % _FOLDS)), 1)
            error = max(error, min(error * growth, _WIDEST))
            drift.extrapolated[col] = beyond > 1.5
        if ratio > _DRIFTS or in_order:
            drift.deviations[col], drift.depths[col] = error, block_length / 4
    return drift


def _witnessed(scores: Array, folds: Array) -> float:
    """How much worse the columns known throughout predict one another in the rows of fold −1 than in any other."""
    seen, away = ~np.isnan(scores), folds < 0
    known = np.minimum(seen[away].mean(0), seen[~away].mean(0))
    table = scores[:, np.argsort(-known, kind="stable")[: min(_WITNESSES, np.count_nonzero(known > 0.5))]]

    def squares(learning: Array, judged: Array) -> Array:
        """Of each column's residuals, where gaps hold their expected values."""
        model = GaussianModel(np.nanmean(table, 0), np.eye(table.shape[1]), 1)
        for _ in range(4):
            filled = with_fills(table[learning], model.predict(table[learning], None).mean)
            ridge = (1e-3 + table.shape[1] / len(filled)) * np.eye(table.shape[1])
            model = GaussianModel(filled.mean(0), np.cov(filled.T, bias=True) + ridge, 1)
        return (model.residuals(with_fills(table[judged], model.predict(table[judged], None).mean)) ** 2).sum(0)

    if not table.shape[1]:
        return 1.0
    near = sum(squares(~away & (folds != fold), folds == fold) for fold in np.unique(folds[~away])) / np.sum(~away)
    return float(np.sqrt(np.mean(squares(~away, away) / np.sum(away) / (near + 1e-12))))


def _stretches(n: int, starts: Array, lengths: Array, edges: Array) -> Blocking:
    """The other rows, cut into stretches as long as these gaps: at the edge of any column's gap, if one is near."""
    steps = np.bincount(starts, minlength=n + 1) - np.bincount(starts + lengths, minlength=n + 1)
    kept, length = np.flatnonzero(steps.cumsum()[:n] == 0), float(lengths @ lengths / lengths.sum())
    count = max(2, round(len(kept) / length))
    cuts, near = len(kept) * np.arange(1, count) // count, kept.searchsorted(edges)
    nearest = near[np.abs(near - cuts[:, None]).argmin(1)]
    cuts = np.where(3 * count * np.abs(nearest - cuts) < len(kept), nearest, cuts)
    blocks = np.full(n, -1)
    blocks[kept] = cuts.searchsorted(np.arange(len(kept)), "right")
    return Blocking(blocks, length)


def _patterns(missing: Array, share: Array) -> list[Array]:
    """The rows' patterns of gaps as a labelling, if they are so few that they must mark sources, in whatever order."""
    keys = missing @ np.sqrt(np.arange(len(share)) + np.pi)
    count, rare = 1 + np.count_nonzero(np.diff(np.sort(keys))), np.minimum(share, 1 - share)
    few = count * _LEAST_VALUES <= len(missing) and np.log2(count) + 1 < np.sum(
        2 * np.sqrt(rare * (1 - rare)) * (rare > 0.05)
    )
    return [np.unique(keys, return_inverse=True)[1]] if few else []
