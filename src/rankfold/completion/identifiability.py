"""Whether entries that a fit matches also determine it (docs/completion.md)."""

import numpy as np
import scipy.sparse

from rankfold.base.arrays import Array
from rankfold.core.fit import Fit
from rankfold.core.loop import StopReason
from rankfold.data.entries.grouped import standard_units
from rankfold.data.entries.observed import ResidentEntries
from rankfold.data.entries.triplets import Triplets
from rankfold.data.problem import degrees_of_freedom, occupied_shape

_PRECISE = 0.5  # the residual, as a share of the data's deviation, below which wrong factors would mislead
_SCARCE = 2.0  # samples per degree of freedom
_CLOSER = 1.05, 0.95, 0.5  # of another fit's noise: with a lower rank, the same, and a higher
_MANY, _LONE = 20, 0.5  # lines for each direction, and the leverage of one of them
_POWER_STEPS = 5
_ENOUGH_PER_LINE = 30  # entries, to show the pattern
_PROBES = 4000
_MOST_UNLINKED = 0.05  # of the cells
_MOST_DISSENT = 0.35  # of a cell's deviation, as a root mean square; fits that are well posed differ by far less


def has_too_few_entries(fit: Fit, psd: bool = False) -> bool:
    """A zero residual proves nothing about a row with fewer entries than the rank, nor with too few entries in all."""
    assert fit.counts is not None
    rows, cols = fit.counts
    if rows.sum() == len(rows) * len(cols):
        return False
    thinnest = (rows + cols).min() if psd else min(rows.min(), cols.min())
    return bool(thinnest < fit.rank or rows.sum() < degrees_of_freedom(fit.shape, fit.rank, psd=psd))


def is_close(noise: float, sample: Array) -> bool:
    """Whether a fit with this noise claims so much that wrong factors would mislead."""
    return noise < _PRECISE * standard_units(sample).scale


def says_little(fit: Fit, sample: Array) -> bool:
    """Whether the entries are too scarce for an inexact fit to be the only one, or are mostly alike."""
    assert fit.counts is not None
    scarce = fit.counts[0].sum() < _SCARCE * degrees_of_freedom(occupied_shape(fit.counts), fit.left.shape[1])
    alike = np.unique(sample, return_counts=True)[1].max() > len(sample) / 2  # a few spikes on a level have low rank
    return bool((scarce and fit.stop_reason is StopReason.NOISE_FLOOR) or alike)


def leans_on_one_line(fit: Fit) -> bool:
    """Whether an inexact fit gives most of a direction to one of many rows or columns, as a false minimum does."""
    if fit.stop_reason is not StopReason.NOISE_FLOOR:
        return False
    bases = (np.linalg.qr(factor)[0] for factor in (fit.left, fit.right) if len(factor) > _MANY * factor.shape[1])
    return any(np.einsum("ij,ij->i", basis, basis).max() > _LONE for basis in bases)


def is_better(fit: Fit, other: Fit) -> bool:
    """Whether it explains the same entries clearly more closely, or as closely with a lower rank."""
    if fit.converged != other.converged:
        return fit.converged
    if other.stop_reason is StopReason.CONVERGED:
        return fit.stop_reason is StopReason.CONVERGED and fit.rank < other.rank
    return fit.noise < other.noise * _CLOSER[1 + int(np.sign(fit.rank - other.rank))]


def disagree(fit: Fit, other: Fit, tol: float) -> bool:
    """Whether another fit to the same entries differs from this one by a fair part of its posterior deviation."""
    assert fit.counts is not None
    rng = np.random.default_rng(0)
    rows, cols = (rng.choice(np.flatnonzero(counts), _PROBES) for counts in fit.counts)
    ours = fit.predict(rows, cols)
    allowed = fit.posterior.deviation(rows, cols) + np.sqrt(max(tol, 1e-12)) * np.abs(ours).mean()
    dissent = np.abs(other.predict(rows, cols) - ours) / allowed.clip(np.finfo(float).tiny)
    return bool(np.mean(dissent.clip(max=1e6) ** 2) > _MOST_DISSENT**2)


def is_in_pieces(triplets: Triplets) -> bool:
    """Whether many cells join a row and a column that no chain of entries links. Two fits may agree there by luck."""
    from scipy.sparse.csgraph import connected_components  # slow to import

    rows, cols, _, (n_rows, n_cols) = triplets
    graph = scipy.sparse.coo_array((np.ones(len(rows), bool), (rows, cols + np.int64(n_rows))), (n_rows + n_cols,) * 2)
    n_pieces, pieces = connected_components(graph, directed=False)
    sizes = np.array([np.bincount(side, minlength=n_pieces) for side in np.split(pieces, [n_rows])], float)
    heights, widths = sizes[:, sizes.all(0)]
    return bool(heights @ widths < (1 - _MOST_UNLINKED) * heights.sum() * widths.sum())


def is_clustered(entries: ResidentEntries) -> bool:
    """Whether the pattern of entries has a singular value, past its first, well above a random pattern's."""
    triplets = entries.triplets(1 + entries.n_entries // (_ENOUGH_PER_LINE * sum(entries.shape)))
    positions = triplets.rows, triplets.cols
    pattern = scipy.sparse.coo_array((np.ones(len(positions[0]), np.float32), positions), triplets.shape)
    counts = [np.bincount(line, minlength=length) for line, length in zip(positions, triplets.shape, strict=True)]
    means = pattern.nnz / np.array(occupied_shape((counts[0], counts[1])))
    # Adding the mean count keeps a few stray rows from passing for a cluster, and halves every singular value.
    weights = [(count + mean) ** -0.5 for count, mean in zip(counts, means, strict=True)]
    vector = np.random.default_rng(0).standard_normal(triplets.shape[1])
    for side, matrix in [(0, pattern), (1, pattern.T)] * _POWER_STEPS:
        spread = weights[1 - side] * vector / (np.linalg.norm(vector) or 1)
        expected = counts[side] * (counts[1 - side] @ spread) / pattern.nnz
        vector = weights[side] * (matrix @ spread.astype(np.float32) - expected)
    return bool(2 * np.linalg.norm(vector) > min(0.1 + 1.2 * np.sum(means**-0.5), 0.9))
