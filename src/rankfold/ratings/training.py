"""From a coded log to a model, and a trial fit that says how far to trust it.

Every log gets an implicit-feedback model, whose settings are chosen on held-out pairs. Ratings and amounts also get a
model of their values, and only that if lists are to go by it. Both go on from a `start` in its basis and at its width.
"""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse

from rankfold.base.arrays import Array
from rankfold.completion.checkpoint import as_checkpoint
from rankfold.core.fit import Fit
from rankfold.core.loop import Prior, StopReason
from rankfold.data.devices import using_device
from rankfold.errors import InputError
from rankfold.kernels.threads import using_threads
from rankfold.ratings.evaluation import TrialFit, judge
from rankfold.ratings.interaction_path import fit_interactions
from rankfold.ratings.interactions import InteractionModel, NeighbourTable
from rankfold.ratings.lists import check_ranking
from rankfold.ratings.log import HiddenPairs, Log, compressed, entries_at
from rankfold.ratings.model import BY_CHANCE, CAUTION, RatingsModel
from rankfold.ratings.resumable_sweeps import ResumableSweeps, discard
from rankfold.ratings.values import fit_values
from rankfold.schema.log_values import CLICKS, RATINGS
from rankfold.schema.roles import LogSettings

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 20_000
_SPARE_SHARE, _AMPLE = 0.03, 100  # neighbours do as well without this share of the pairs, if an item has so many
_FEWEST_HELD_OUT = 5
_MOST_USERS_JUDGED = 2000
_NEGLIGIBLE = 0.15  # of the noise: it adds 1% to the error
_OUTGROWN = 2  # a log so many times as long as the one that chose the width is fitted afresh


def train(
    log: Log,
    start: RatingsModel | None = None,
    *,
    trial: InteractionModel | None = None,
    rank_by: str | None = None,
    n_threads: int | None = None,
    device: Any = None,
    **settings: Any,
) -> RatingsModel:
    """Fit with the `settings` of `complete`. Ids that `start` knows begin where it left them.

    The `trial` from `try_out` saves time, and does not change the result.
    """
    rank_by = rank_by or (start.rank_by if start else BY_CHANCE)
    check_ranking(rank_by, log.feedback != CLICKS)
    told = log.summary.remembered() if log.summary else start.settings if start else LogSettings()
    caution = start.caution if start else CAUTION
    if start and log.ratings.nnz > _OUTGROWN * (start.chosen_on or np.inf):
        warnings.warn(
            "The log has more than doubled, so it is fitted afresh. Export any embeddings again.", stacklevel=4
        )
        start = None
    start = start.rearranged(log.users, log.items) if start else None
    with using_threads(n_threads), using_device(device):
        interactions, neighbours = start.interactions if start else None, None
        if interactions is None and rank_by == BY_CHANCE and len(places := _hidden_places(log, **settings)):
            if (interactions := trial) is None:
                held_out = entries_at(log.ratings, places)
                with log.hiding(places) as rest:
                    interactions = _fit_interactions(rest, None, held_out, **settings)
            if log.ratings.nnz > max(len(places) / _SPARE_SHARE, _AMPLE * len(log.items)):
                neighbours = interactions.neighbours
        if interactions or rank_by == BY_CHANCE:
            is_searched = interactions and not (start and start.interactions) and interactions.fit.converged
            interactions = _fit_interactions(log, interactions, None, neighbours, **settings)
            if log.feedback == CLICKS and is_searched and interactions.fit.converged:
                discard(settings.get("checkpoint"))
        values = _fit_values(log, start, interactions, **settings) if log.feedback != CLICKS else None
    model = _assembled(log, values, interactions, rank_by)
    return replace(
        model, settings=told, caution=caution, chosen_on=(start.chosen_on if start else 0) or log.ratings.nnz
    )


def try_out(
    log: Log, *, rank_by: str | None = None, **settings: Any
) -> tuple[InteractionModel | None, TrialFit | None]:
    """Hide a random tenth of the log, at most 20,000 pairs, and fit the rest. Nothing, if there are too few."""
    check_ranking(rank_by := rank_by or BY_CHANCE, log.feedback != CLICKS)
    if not len(places := _hidden_places(log, **settings)):
        return None, None
    held_out = entries_at(log.ratings, places)
    with log.hiding(places) as rest:
        interactions = _fit_interactions(rest, None, held_out, **settings) if rank_by == BY_CHANCE else None
        values = _fit_values(rest, None, interactions, **settings) if log.feedback != CLICKS else None
        model = _assembled(rest, values, interactions, rank_by)
        return interactions, judge(model, held_out, most_users=_MOST_USERS_JUDGED)


def try_on_new(model: RatingsModel, log: Log) -> TrialFit | None:
    """How `model` does on the pairs by which `log` continues its own. Nothing, if there are too few."""
    new = model.log().unseen_in(log)
    if len(new.rows) < _FEWEST_HELD_OUT:
        return None
    step = -(-len(new.rows) // _MOST_HELD_OUT)
    return judge(model, HiddenPairs(*(column[::step] for column in new)), most_users=_MOST_USERS_JUDGED)


def _hidden_places(log: Log, random_state: Any = 0, **_: Any) -> Array:
    """In a long log they are of a sample of users, so that each list that is judged has more to find."""
    count = min(round(_HELD_OUT_SHARE * log.ratings.nnz), _MOST_HELD_OUT)
    rng, sizes = np.random.default_rng(random_state), np.diff(log.ratings.indptr)
    users = np.arange(len(sizes))
    if count == _MOST_HELD_OUT:
        rng.shuffle(users)
        users = np.sort(users[: sizes[users].cumsum().searchsorted(count / _HELD_OUT_SHARE) + 1])
    ends = sizes[users].cumsum()
    places = np.sort(rng.choice(ends[-1], count * (count >= _FEWEST_HELD_OUT), replace=False))
    return places + (log.ratings.indptr[users + 1] - ends)[ends.searchsorted(places, "right")]


def _assembled(log: Log, values: Fit | None, interactions: InteractionModel | None, rank_by: str) -> RatingsModel:
    shared: dict[str, Any] = {"users": log.users, "items": log.items, "feedback": log.feedback}
    shared["history"] = replace(log, resident=None)
    if values is None:
        assert interactions
        return RatingsModel(fit=interactions.fit, interactions=interactions, rank_by=rank_by, **shared)
    counts = log.value_counts()
    scale: dict[str, Any] = {"bounds": counts.bounds() if log.feedback == RATINGS else (0.0, np.inf)}
    scale["liked"] = counts.liked()
    return RatingsModel(fit=values, interactions=interactions, rank_by=rank_by, **scale, **shared)


def _fit_interactions(
    log: Log,
    start: InteractionModel | None,
    held_out: HiddenPairs | None,
    neighbours: NeighbourTable | None = None,
    random_state: Any = 0,
    **settings: Any,
) -> InteractionModel:
    """Where there are values, the settings are those of the model of values."""
    names = ("max_iter",) if log.feedback != CLICKS else ("max_iter", "rank", "max_rank", "callback")
    told: dict[str, Any] = {name: settings.get(name) for name in names}
    checkpoint = as_checkpoint(settings.get("checkpoint"), random_state) if log.feedback == CLICKS else None
    if checkpoint and held_out:
        told["sweeper"] = partial(ResumableSweeps, checkpoint, {name: settings.get(name) for name in names[1:3]})
    return fit_interactions(
        log.ratings,
        amounts=log.feedback != RATINGS,
        held_out=held_out[:2] if held_out else None,
        start=start,
        neighbours=neighbours,
        widest=log.widest,
        random_state=random_state,
        **log.designs,
        **told,
    )


def _fit_values(log: Log, start: RatingsModel | None, met: InteractionModel | None, **settings: Any) -> Fit:
    ratings, settings["pattern"] = log.ratings, met and (met.fit.left, met.fit.right)
    settings["widest"] = log.widest
    if log.weights is not None and isinstance(ratings, scipy.sparse.csr_array):  # shards carry their own
        settings["weights"] = compressed(log.weights, ratings.indices, ratings.indptr, ratings.shape)
    fit = fit_values(ratings, resident=log.resident, start=start.fit if start else None, **log.designs, **settings)
    if fit.stop_reason is StopReason.DIVERGED:
        raise InputError("The fit broke down, so there is no model. Check the largest and smallest ratings.")
    return _aligned(fit, start.fit) if start and start.chosen_on else fit


def _aligned(fit: Fit, earlier: Fit) -> Fit:
    """At the width of the `earlier` factors, unless that loses something, and rotated to be nearest to them."""
    overlap = fit.left.T @ earlier.left + fit.right.T @ earlier.right
    u, _, vt = scipy.linalg.svd(overlap, full_matrices=False)
    if len(u) > len(vt):
        new = scipy.linalg.null_space(u.T)
        users, items = (factor @ new for factor in (fit.left, fit.right))
        if np.sum(users.T @ users * (items.T @ items)) > (_NEGLIGIBLE * fit.noise) ** 2 * len(users) * len(items):
            warnings.warn("The ratings now need wider factors. Export any embeddings by rating again.", stacklevel=6)
            u, vt = np.c_[u @ vt, new], np.eye(len(u))
    turn = u @ vt
    turned = [Prior(prior.mean @ turn, turn.T @ prior.covariance @ turn) for prior in fit.priors or ()]
    return replace(fit, left=fit.left @ turn, right=fit.right @ turn, priors=(turned[0], turned[1]) if turned else None)
