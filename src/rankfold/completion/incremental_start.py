"""Incremental initialisation from a well-observed patch, for entries that lie in bands or blocks.

From a random start, distant parts of such a pattern each settle on a basis of their own, and the seams between them
harden into extra rank. A patch is too small to have seams. Each line that joins it is regressed on those already in,
so one basis spreads over the whole, and a short refit now and then keeps errors from building up.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import scipy.sparse

from rankfold.base.arrays import Array
from rankfold.core.fit import Fit
from rankfold.data.entries.triplets import Triplets

_ROUND = 0.05  # the lines that join at a time, as a share of those that are in
_MOST_ROUNDS = 2000
_COHESIVE = 0.65  # the share of its lines' entries that makes a patch as good as the whole
_LARGEST_PATCH = 0.15  # of all entries
_LEAST_PATCH = 300  # entries
_GROWTH = 1.3  # of the entries, between refits
_PATCH_SWEEPS, _REFIT_SWEEPS = 300, 30


def incremental_start(entries: Triplets, solve: Callable[..., Fit], rng: np.random.Generator) -> Fit | None:
    """A start for all the entries. `solve(start, part, most_sweeps)` fits some of them."""
    by_row = scipy.sparse.csr_array((entries.values, (entries.rows, entries.cols)), entries.shape)
    lines, n_rows = (by_row, by_row.T.tocsr()), entries.shape[0]
    fit, n_fitted = None, 0
    for inside, links, degrees in _patches(by_row, rng):
        members, n_inside = np.split(inside, [n_rows]), links[inside].sum() / 2
        if fit is not None:
            fit = _extended(fit, lines, members)
            due = _GROWTH * n_fitted < n_inside < by_row.nnz / _GROWTH**0.5
        else:
            cohesive = n_inside > _LEAST_PATCH and 2 * n_inside > _COHESIVE * degrees[inside].sum()
            due = cohesive or n_inside > _LARGEST_PATCH * by_row.nnz
        if due:
            kept = members[0][entries.rows] & members[1][entries.cols]
            part = Triplets(entries.rows[kept], entries.cols[kept], entries.values[kept], entries.shape)
            fit, n_fitted = solve(fit, part, _PATCH_SWEEPS if fit is None else _REFIT_SWEEPS), n_inside
    return fit


def _patches(matrix: scipy.sparse.csr_array, rng: np.random.Generator) -> Iterator[tuple[Array, Array, Array]]:
    """Ever larger patches. For each row and then column: whether it is in, its links to those in, and all its links."""
    pattern = scipy.sparse.csr_array((np.ones(matrix.nnz, bool), matrix.indices, matrix.indptr), matrix.shape)
    graph = scipy.sparse.block_array([[None, pattern], [pattern.T, None]], format="csr")
    degrees = np.diff(graph.indptr)
    inside, links = np.zeros(len(degrees), bool), np.zeros(len(degrees), np.int64)
    joining = rng.choice(len(degrees), 1, p=degrees / degrees.sum())
    for _ in range(_MOST_ROUNDS):
        inside[joining] = True
        links += np.bincount(graph[joining].indices, minlength=len(links))
        yield inside, links, degrees
        if not (frontier := np.flatnonzero(links * ~inside)).size:
            return
        # The root lets short lines and long ones compete: the first on their share inside, the others on their count.
        order = np.argsort(-links[frontier] / np.sqrt(degrees[frontier]), kind="stable")
        joining = frontier[order[: 2 + int(min(_ROUND * inside.sum(), len(frontier) / 4))]]


def _extended(fit: Fit, lines: tuple[scipy.sparse.csr_array, ...], members: list[Array]) -> Fit:
    """With each member that has joined, or had too few entries, regressed on the lines that were in before."""
    assert fit.counts is not None
    factors, counts = [fit.left.copy(), fit.right.copy()], [count.copy() for count in fit.counts]
    for side, posterior in enumerate((fit.posterior.rows, fit.posterior.cols)):
        matrix, placed = lines[side], fit.counts[1 - side] > 0
        for line in np.flatnonzero(members[side] & (fit.counts[side] < 2 * fit.left.shape[1] + 1)):
            cells = slice(*matrix.indptr[line : line + 2])
            if (count := (usable := placed[matrix.indices[cells]]).sum()) > counts[side][line]:
                factors[side][line] = posterior.fold_in(matrix.indices[cells][usable], matrix.data[cells][usable])
                counts[side][line] = count
    return replace(fit, left=factors[0], right=factors[1], counts=(counts[0], counts[1]))
