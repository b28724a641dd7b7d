"""`rankfold.evaluate` and `rankfold evaluate`: fit part of a log, and judge the model on the rest."""

import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rankfold.base.arrays import Array
from rankfold.errors import InputError, check_choice, check_count
from rankfold.ratings.evaluation import ListQuality, judge
from rankfold.ratings.log import Log, entries_at
from rankfold.ratings.model import CAUTION
from rankfold.ratings.training import train
from rankfold.schema.ids import UNKNOWN

SPLITS = "random", "time"


class Evaluation(NamedTuple):
    """The columns of a table, with a row for the model and one for the most popular items."""

    method: Array
    ndcg: Array
    recall: Array
    coverage: Array
    rmse: Array
    """Of the model and of item means. NaN for clicks."""
    n_users: Array
    """Whose lists were judged: those with a pair in the fit, and a wanted item in the test."""


def check_split(split: str, test_share: float, n: int) -> None:
    check_choice("split", split, SPLITS)
    check_count("n", n or 0)
    if not 0 < test_share < 1:
        raise InputError(f"test_share must lie between 0 and 1, such as 0.2 for a fifth; got {test_share!r}.")


def evaluate_log(
    log: Log, test: Log | None, split: str, test_share: float, n: int, caution: float | None, **settings: Any
) -> Evaluation:
    """On `test` if it is given, less the pairs that `log` has too. `settings` are those of `train`."""
    places = np.empty(0, int) if test else _test_places(log, split, test_share, settings.get("random_state", 0))
    held_out = log.unseen_in(test) if test else entries_at(log.ratings, places)
    if not len(held_out.rows) > 0 or len(places) == log.ratings.nnz:
        raise InputError("There is no pair to test on that is not fitted too. Give a longer log, or another test.")
    for side, ids, codes in ("user", log.users, held_out.rows), ("item", log.items, held_out.cols):
        if (share := np.mean(codes == UNKNOWN)) > 0.5:
            message = f"In {share:.0%} of the test's pairs the {side} is none of the log's, such as {ids.examples()}."
            warnings.warn(message, stacklevel=3)
    with log.hiding(places) as rest:
        trial = judge(replace(train(rest, **settings), caution=CAUTION if caution is None else caution), held_out, n)
    unknown = ListQuality(np.nan, np.nan, np.nan)
    ndcg, recall, coverage = np.transpose([trial.lists.model, trial.lists.popular] if trial.lists else [unknown] * 2)
    errors = trial.ratings.errors() if trial.ratings else {}
    rmse = np.array([errors.get("model", np.nan), errors.get("item mean", np.nan)])
    n_users = np.full(2, trial.lists.n_users if trial.lists else 0)
    return Evaluation(np.array(["rankfold", "popularity"], object), ndcg, recall, coverage, rmse, n_users)


def _test_places(log: Log, split: str, share: float, random_state: Any) -> Array:
    count = round(share * log.ratings.nnz)
    if split == "random":
        return np.sort(np.random.default_rng(random_state).choice(log.ratings.nnz, count, replace=False))
    if log.times is None:
        raise InputError("A split by time needs times that differ. Name their column with --time (time=).")
    cut = np.partition(log.times, -count - 1)[-count - 1] if count < log.ratings.nnz else -np.inf
    return np.flatnonzero(log.times > cut if cut < log.period[1] else log.times == cut)
