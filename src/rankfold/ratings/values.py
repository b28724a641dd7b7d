"""The model of the ratings' values, whose prior is told who rated what, and any features (docs/clicks.md)."""

from dataclasses import replace
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse

from rankfold.base.arrays import Array
from rankfold.base.atomic import PathLike
from rankfold.completion.call import CompletionRequest
from rankfold.completion.checkpoint import Checkpoint, as_checkpoint
from rankfold.core.fit import Fit, delivered
from rankfold.core.loop import Callback, Prior
from rankfold.data.entries.grouped import COLS, ROWS
from rankfold.data.entries.sharded import Shard, row_blocks
from rankfold.errors import check_ranks
from rankfold.kernels.threads import using_threads
from rankfold.ratings.faint_sweeps import Factors
from rankfold.ratings.features import Design, departures, leading_components
from rankfold.ratings.interaction_path import rough_factors
from rankfold.ratings.neighbours import Pairs

_PATTERN_RANK, _MOST_COMPONENTS = 47, 48
_FEWEST_PER_USER = 5  # on average; with fewer, users' patterns only name their items, and absorb those items' offsets


def fit_values(
    ratings: Pairs,
    *,
    resident: object = None,
    start: Fit | None = None,
    pattern: Factors | None = None,
    widest: int | None = None,
    weights: Any = None,
    user_features: Design | None = None,
    item_features: Design | None = None,
    rank: int | None = None,
    max_rank: int | None = None,
    max_iter: int | None = None,
    tol: float | None = None,
    callback: Callback | None = None,
    random_state: int | np.random.Generator | None = 0,
    checkpoint: PathLike | Checkpoint | None = None,
) -> Fit:
    """As `complete`. A row or column with no ratings gets what its features suggest, or the prior's mean.

    `resident` is the same ratings on a GPU, and `pattern` the factors of who rated what, if they are at hand.
    If not, they are fitted no wider than `widest`.
    """
    check_ranks(rank, max_rank)
    resumable, designs = as_checkpoint(checkpoint, random_state), (user_features, item_features)
    with using_threads():
        users, items = pattern or rough_factors(resident or ratings, min(_PATTERN_RANK, widest or _PATTERN_RANK))
        is_thin = ratings.nnz < _FEWEST_PER_USER * np.count_nonzero(np.diff(ratings.indptr))
        rows, cols = map(_regressors, (users[:, :0] if is_thin else users, items), designs)
        settings = rank, max_rank, "squared", max_iter, tol, callback, np.random.default_rng(random_state), resumable
        request = CompletionRequest("auto", *settings, {"psd": False}, (rows, cols))
        fit = request.solved(resident or ratings, weights, start)
        return delivered(_with_newcomers(fit, ratings, designs, rank or max_rank or np.inf))


def _regressors(pattern: Array, features: Design | None) -> Array | None:
    """The direction of each row of the `pattern`, less its first axis, which is activity; then the features."""
    tastes = pattern @ np.linalg.eigh(pattern.T.astype(float) @ pattern)[1][:, -_PATTERN_RANK:-1]
    tastes /= np.linalg.norm(tastes, axis=1, keepdims=True).clip(1e-12)
    if features is not None:
        return np.hstack([tastes, leading_components(features, _MOST_COMPONENTS)])
    return tastes if tastes.size else None


def _with_newcomers(fit: Fit, ratings: Pairs, designs: tuple[Design | None, Design | None], widest: float) -> Fit:
    """An item with no ratings is taken for a typical one among those that the user chose.

    The average item would be far too low, since most items are obscure and most ratings are of popular ones. How a
    user's own choice differs from everyone's takes one more column, in which every rated item has a zero. An item with
    features departs from the features that the user chose, and not from everyone's, which takes a second.
    """
    if fit.counts is None or not (np.isfinite(fit.left).all() and np.isfinite(fit.right).all()):
        return fit
    weights = np.sign(fit.counts[ROWS]), fit.counts[COLS]
    left, right, priors = fit.left, fit.right, fit.priors
    user, item = (weight @ factor / weight.sum() for weight, factor in zip(weights, (left, right), strict=True))
    user, shifts = priors[ROWS].mean if priors else user, [right - item]
    for side, (factor, mean, features) in enumerate(zip((left, right), (user, item), designs, strict=True)):
        factor[is_new := weights[side] == 0] = mean
        if features is not None:
            explained = departures(features, factor, np.sqrt(weights[side]))  # counts would let a few items decide
            explained -= weights[side] @ explained / weights[side].sum()
            factor[is_new] += explained[is_new]
            shifts += [-explained] * side
    if not priors:
        return replace(fit, left=left, right=right)
    unit, n_more = np.abs(item).max(initial=0) or 1.0, int(min(len(shifts), widest - len(item)) if len(item) else 0)
    choices = [_sums_of_products(ratings, left, shift) / fit.counts[ROWS].clip(1) / unit for shift in shifts[:n_more]]
    means = np.pad(user, (0, n_more)), np.r_[item, [unit, 0][:n_more]]
    wider = [Prior(mean, np.pad(prior.covariance, (0, n_more))) for mean, prior in zip(means, priors, strict=True)]
    left, right = np.column_stack([left, *choices]), np.column_stack([right, *[unit * (weights[COLS] == 0)] * n_more])
    return replace(fit, left=left, right=right, priors=(wider[ROWS], wider[COLS]))


def _sums_of_products(ratings: Pairs, left: Array, right: Array) -> Array:
    """For each row, over its pairs."""
    if isinstance(ratings, scipy.sparse.csr_array):
        return _shard_sums(Shard(ratings, (0, 0)), (left, right))
    spans = [slice(*ends) for ends in pairwise(ratings.cuts)]
    parts = [(left[span], right) if ratings.long == ROWS else (left, right[span]) for span in spans]
    sums = ratings.store.map(_shard_sums, dict(enumerate(parts)))
    return np.concatenate(list(sums)) if ratings.long == ROWS else reduce(np.add, sums)


def _shard_sums(shard: Shard, factors: tuple[Array, Array]) -> Array:
    (left, right), sums = factors, []
    for rows in row_blocks(shard.matrix):
        pattern = shard.matrix[rows]
        pattern.data = np.ones(pattern.nnz)
        sums.append(np.einsum("ik,ik->i", left[rows], pattern @ right))
    return np.concatenate(sums)
