"""From a coded log to a model, and a trial fit that says how far to trust it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse

from rankfold.base.arrays import Array
from rankfold.completion.call import complete
from rankfold.core.fit import Fit
from rankfold.core.holdout import HELPS, LEVELS
from rankfold.core.loop import StopReason
from rankfold.data.entries.sharded import ShardedMatrix
from rankfold.errors import InputError
from rankfold.kernels.threads import slices
from rankfold.ratings.log import Log
from rankfold.ratings.model import CAUTION, RatingsModel, rearranged
from rankfold.schema.roles import LogSettings

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 100_000
_FEWEST_HELD_OUT = 5


def train(log: Log, start: RatingsModel | None = None, **settings: Any) -> RatingsModel:
    """Fit with the `settings` of `complete`. Ids that `start` knows begin where it left them."""
    fit = complete(log.resident or log.ratings, init=_start_for(log, start) if start else None, **settings)
    if fit.stop_reason is StopReason.DIVERGED:
        raise InputError("The fit broke down, so there is no model. Check the largest and smallest ratings.")
    roles = log.summary.roles.remembered() if log.summary else LogSettings()
    model = RatingsModel(fit=fit, users=log.users, items=log.items, bounds=log.value_counts().bounds(), history=log)
    return replace(model, settings=roles, caution=start.caution if start else CAUTION)


def _start_for(log: Log, model: RatingsModel) -> Fit:
    if log.users is model.users and log.items is model.items:
        return model.fit
    return rearranged(model.fit, model.users.codes_of(log.users), model.items.codes_of(log.items))


@dataclass(frozen=True, kw_only=True)
class TrialFit:
    """Ratings that were hidden from a fit of the others, in order of user, and what was predicted for them."""

    rows: Array
    cols: Array
    truth: Array
    predictions: dict[str, Array]
    """By "model", "mean" (of all ratings) and "item mean"."""
    band: Array
    """The low and high ends of their 90% intervals."""
    coverage: dict[float, float]
    """For each of `LEVELS`, the share that lay inside their intervals."""
    history: Array
    """Of the fit that made the predictions."""

    def errors(self, chosen: Array | slice = slice(None)) -> dict[str, float]:
        """The root-mean-square error of each of `predictions`."""
        misses = {name: (values - self.truth)[chosen] for name, values in self.predictions.items()}
        return {name: float(np.sqrt(np.mean(miss**2))) for name, miss in misses.items()}

    @property
    def helps(self) -> bool:
        """Whether the model clearly beats both simple rules."""
        errors = self.errors()
        return errors.pop("model") < HELPS * min(errors.values())


def try_out(log: Log, *, random_state: Any = 0, **settings: Any) -> tuple[RatingsModel | None, TrialFit | None]:
    """Hide a random tenth of the ratings, at most 100,000, and fit the rest. Nothing, if there are too few.

    The model that is returned serves as the `start` of the fit to all the ratings.
    """
    ratings = log.ratings
    if (count := min(round(_HELD_OUT_SHARE * ratings.nnz), _MOST_HELD_OUT)) < _FEWEST_HELD_OUT:
        return None, None
    hidden = np.sort(np.random.default_rng(random_state).choice(ratings.nnz, count, replace=False))
    entries = _entries_at(ratings, hidden)
    with log.hiding(hidden) as rest:
        model = replace(train(rest, random_state=random_state, **settings), history=None)
        means = _means(rest.ratings)
    # The copy of the fit takes with it the large arrays that intervals leave behind.
    return model, judge(replace(model, fit=replace(model.fit)), *entries, *means)


def try_on_new(model: RatingsModel, log: Log) -> TrialFit | None:
    """How `model` does on the pairs by which `log` continues its own. Nothing, if there are too few."""
    old = model.log().ratings.tocsr().copy()
    old.resize(log.ratings.shape)
    old_cells, cells = (
        np.ravel_multi_index(ratings.tocsr().tocoo().coords, old.shape) for ratings in (old, log.ratings)
    )
    new = np.delete(np.arange(len(cells)), np.searchsorted(cells, old_cells))
    if len(new) < _FEWEST_HELD_OUT:
        return None
    widened = replace(model, fit=replace(_start_for(log, model)), users=log.users, items=log.items, history=None)
    return judge(widened, *_entries_at(log.ratings, new[:: -(-len(new) // _MOST_HELD_OUT)]), *_means(old))


def judge(model: RatingsModel, rows: Array, cols: Array, truth: Array, mean: float, item_means: Array) -> TrialFit:
    """From ratings that `model` has not seen, and the means of those that it has."""

    def covered(level: float) -> float:
        low, high = model.interval(rows, cols, level)
        return float(np.mean((low <= truth) & (truth <= high)))

    return TrialFit(
        rows=rows.astype(np.int32),
        cols=cols,
        truth=truth,
        predictions={
            "model": model.predict(rows, cols),
            "mean": np.broadcast_to(mean, len(rows)),
            "item mean": item_means[cols],
        },
        band=np.array(model.interval(rows, cols, 0.9)),
        coverage={level: covered(level) for level in LEVELS},
        history=model.fit.history,
    )


def _entries_at(ratings: scipy.sparse.csr_array | ShardedMatrix, places: Array) -> tuple[Array, Array, Array]:
    rows = np.searchsorted(ratings.indptr, places, "right") - 1
    if isinstance(ratings, ShardedMatrix):
        return rows, *ratings.entries_at(places)
    return rows, ratings.indices[places], ratings.data[places]


def _means(ratings: scipy.sparse.csr_array | ShardedMatrix) -> tuple[float, Array]:
    """Of all the ratings, and of each item's; an item with none gets the first."""
    if isinstance(ratings, ShardedMatrix):
        sums, counts = ratings.survey.col_sums, ratings.survey.counts[1]
    else:
        sums, counts = np.zeros((2, n_items := ratings.shape[1]))
        for part in slices(ratings.nnz, max(1 << 18, n_items)):
            sums += np.bincount(ratings.indices[part], ratings.data[part], n_items)
            counts += np.bincount(ratings.indices[part], minlength=n_items)
    mean = sums.sum() / ratings.nnz
    return mean, np.where(counts > 0, sums / counts.clip(1), mean)
