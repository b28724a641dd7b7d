"""Whether entries that a fit matches also determine it (docs/completion.md)."""

import numpy as np
import scipy.sparse

from rankfold.base.arrays import Array
from rankfold.core.fit import Fit
from rankfold.core.loop import StopReason
from rankfold.data.entries.grouped import line_counts, standard_units
from rankfold.data.entries.protocol import ResidentEntries
from rankfold.data.entries.triplets import Triplets
from rankfold.data.problem import degrees_of_freedom, occupied_shape

_PRECISE = 0.5  # the residual, as a share of the data's deviation, below which wrong factors would mislead
_POWER_STEPS = 5
_ENOUGH_PER_LINE = 30  # entries, to show the pattern
_PROBES = 4000
_END = 0.05  # of the entries, at each end of the pattern
_MOST_DISSENT = 0.25  # of a cell's deviation; planted problems that are well posed stay below it


def has_too_few_entries(fit: Fit, psd: bool = False) -> bool:
    """A zero residual proves nothing about a row with fewer entries than the rank, nor with too few entries in all."""
    assert fit.counts is not None
    rows, cols = fit.counts
    if rows.sum() == len(rows) * len(cols):
        return False
    thinnest = (rows + cols).min() if psd else min(rows.min(), cols.min())

    def is_too_high(rank: int) -> bool:
        return bool(thinnest < rank or rows.sum() < degrees_of_freedom(fit.shape, rank, psd=psd))

    return is_too_high(min(fit.left.shape[1], *fit.shape)) and is_too_high(fit.rank)  # the rank costs an SVD


def is_close(noise: float, sample: Array) -> bool:
    """Whether a fit with this noise claims so much that wrong factors would mislead."""
    return noise < _PRECISE * standard_units(sample).scale


def is_mostly_alike(sample: Array) -> bool:
    """A few spikes on a level have low rank, wherever they are put."""
    return bool(np.unique(sample, return_counts=True)[1].max() > len(sample) / 2)


def disagree(fit: Fit, other: Fit, tol: float) -> bool:
    """Whether another fit to the same entries differs from this one by a fair part of its posterior deviation."""
    assert fit.counts is not None
    rng = np.random.default_rng(0)
    rows, cols = (rng.choice(np.flatnonzero(counts), _PROBES) for counts in fit.counts)
    ours = fit.predict(rows, cols)
    allowed = fit.posterior.deviation(rows, cols) + np.sqrt(max(tol, 1e-12)) * np.abs(ours).mean()
    dissent = np.abs(other.predict(rows, cols) - ours) / allowed.clip(np.finfo(float).tiny)
    # An exact fit vouches for every cell. Under noise, a few lines with hardly any entries must not speak for all.
    most = 1e6 if fit.stop_reason is StopReason.CONVERGED else 1
    return bool(np.mean(dissent.clip(max=most) ** 2) > _MOST_DISSENT**2)


def is_loosely_linked(fit: Fit, triplets: Triplets) -> bool:
    """Whether more than the noise rests on directions that the two ends of the pattern do not share.

    Parts that meet in fewer lines than the rank can be transformed against each other without changing an entry, and
    two fits may well agree on the wrong transform. By Menger's theorem, those lines are counted by a maximum flow.
    """
    from scipy.sparse.csgraph import maximum_flow  # slow to import

    rows, cols, _, shape = triplets
    if shape[0] < shape[1]:  # a few short lines, cut off, are no part: their intervals are wide already
        rows, cols, shape = cols, rows, shape[::-1]
    pattern = _Pattern(rows, cols, shape)
    order = np.argsort(pattern.second_singular_pair(4 * _POWER_STEPS)[1])
    shares = np.cumsum(pattern.counts[1][order]) / len(cols)
    low, high = np.searchsorted(shares, [_END, 1 - _END])
    # A line is an edge of capacity 1, from node `line` to node `line + n`. The two ends are drawn into one node each.
    n, rows = sum(shape), rows + shape[1]
    entrance, leaving = np.arange(n), np.arange(n, 2 * n)
    leaving[order[: low + 1]], entrance[order[high:]] = 2 * n, 2 * n + 1
    edges = np.r_[:n, leaving[rows], leaving[cols]], np.r_[n : 2 * n, entrance[cols], entrance[rows]]
    graph = scipy.sparse.csr_array((np.ones(len(edges[0]), np.int32), np.array(edges, np.int32)), (2 * n + 2,) * 2)
    unshared = fit.svd()[1][maximum_flow(graph, 2 * n, 2 * n + 1).flow_value :]
    return bool(np.hypot.reduce(unshared, initial=0) > fit.noise * np.sqrt(np.prod(shape, dtype=float)))


def is_clustered(entries: ResidentEntries) -> bool:
    """Whether the pattern of entries has a singular value, past its first, well above a random pattern's."""
    rows, cols, _, shape = entries.triplets(1 + entries.n_entries // (_ENOUGH_PER_LINE * sum(entries.shape)))
    pattern = _Pattern(rows, cols, shape)
    return bool(pattern.second_singular_pair(_POWER_STEPS)[0] > min(0.1 + 1.2 * np.sum(pattern.means**-0.5), 0.9))


class _Pattern:
    """Ones at the entries."""

    def __init__(self, rows: Array, cols: Array, shape: tuple[int, int]) -> None:
        ones = scipy.sparse.coo_array((np.ones(len(rows), np.float32), (rows, cols)), shape)
        self._sides, self._n_entries = (ones, ones.T), len(rows)
        self.counts = line_counts(rows, shape[0]), line_counts(cols, shape[1])
        self.means = len(rows) / np.array(occupied_shape(self.counts))

    def second_singular_pair(self, steps: int) -> tuple[float, Array]:
        """When normalised so that the first singular value is 1: the value, and each column's place along it."""
        counts = self.counts
        # Adding the mean count keeps a few stray rows from passing for a cluster, and halves every singular value.
        weights = [(count + mean) ** -0.5 for count, mean in zip(counts, self.means, strict=True)]
        vector = np.random.default_rng(0).standard_normal(len(counts[1]))
        for side in (0, 1) * steps:
            spread = weights[1 - side] * vector / (np.linalg.norm(vector) or 1)
            expected = counts[side] * (counts[1 - side] @ spread) / self._n_entries
            vector = weights[side] * (self._sides[side] @ spread.astype(np.float32) - expected)
        return 2 * float(np.linalg.norm(vector)), weights[1] * vector
