"""The error in gaps that are too large to copy: after a sensor has stopped, or where a whole site lacks a column.

Relations between columns drift over time and differ between sites, which scattered hidden cells cannot show. So such a
column is cross-validated by whole blocks. Where its gaps are longer than half of what was seen, the error is taken to
go on growing by the same power of the length.
"""

from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse

from rankfold.base.arrays import Array
from rankfold.tables.holdout import SHARE, HeldOut, leaders, missing_runs
from rankfold.tables.interpolation import NearestObserved
from rankfold.tables.order import RowOrder
from rankfold.tables.trials import RowTrial

_FOLDS, _LEAST_BLOCK, _LEAST_VALUES = 4, 8, 24
_BY_CHANCE = 0.01  # the expected number of such blocks among scattered gaps, below which they are no accident
_DRIFTS = 1.2  # the ratio of the error in blocks to the model's own word, from which a column is taken to drift
_STEEPEST = 0.5  # the power by which a random walk strays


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
    sums = np.zeros((3, scores.shape[1]))
    for fold in range(turns.max()):
        hidden = np.zeros_like(seen)
        hidden[:, cols] = seen[:, cols] & (folds == fold % turns)
        usable = np.flatnonzero((seen & ~hidden)[rows].sum(0) > 1)
        holdout = HeldOut.of(scores[rows].take(usable, 1), hidden[rows].take(usable, 1))
        if len(holdout.truth):
            yield from (trial := start(holdout)).sweeps()
            mean, variance = (side[holdout.cells] for side in trial.prediction)
            for total, part in zip(sums, (None, (mean - holdout.truth) ** 2, variance), strict=True):
                total += np.bincount(usable[holdout.cols], part, len(total))
    for (col, blocking), count in zip(blockings.items(), n_blocks, strict=True):
        cells, squares, variances = sums[:, col]
        ratio, hidden_length = np.sqrt(squares / (variances or np.inf)), np.count_nonzero(blocking.blocks >= 0) / count
        if ratio > _DRIFTS or (in_order and cells):
            beyond = max(blocking.length / hidden_length, 1) if ratio > _DRIFTS else 1
            power = min(np.log(max(ratio, 1)) / np.log(max(hidden_length, 2)), _STEEPEST)
            drift.deviations[col], drift.extrapolated[col] = np.sqrt(squares / cells) * beyond**power, beyond > 1.5
            drift.depths[col] = hidden_length / 4
    return drift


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
