"""Top-N lists, similar items, and the reasons for a listed item.

Lists go by the chance that the user meets an item, which the model of interactions scores. For ratings that is
multiplied by the root of the chance of a liking, a probit of the predicted rating. They may go by that rating alone.
"""

import warnings
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import scipy.sparse

from rankfold.base.arrays import Array
from rankfold.data.devices import on_gpu
from rankfold.errors import InputError, check_amount, check_choice, check_count
from rankfold.kernels.cpu.queries import queried_dots
from rankfold.kernels.threads import slices, using_threads
from rankfold.ratings.model import BY_CHANCE, BY_RATING, USERS, RatingsModel, factor_rows
from rankfold.ratings.ranking import Ranker
from rankfold.schema.ids import UNKNOWN, Ids

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_LISTED_PER_BLOCK = 1 << 18
_SCORES_PER_BLOCK = 1 << 21
_FEW_BLOCKED = 256  # up to so many, a longer list is quicker than scoring all the other items
_POOL_GROWTH = 4
_LEAST_NOISE = 1e-150  # exact ratings have none


class Recommendations(NamedTuple):
    """A row per listed item: user by user, in the order asked, best first. A list is short if items run out."""

    user: Array
    rank: Array
    """From 1."""
    item: Array
    prediction: Array
    """What `predict` gives."""
    score: Array
    """What the list is sorted by."""
    known_user: Array
    """False for a user that the model has not seen, who gets the list of an average user."""


class Shortlist(NamedTuple):
    """The list of a new user, best first; the fields are those of `Recommendations`."""

    item: Array
    prediction: Array
    score: Array
    unknown_items: list[Any]
    """The user's items that the model has not seen. They had no effect."""


class Neighbours(NamedTuple):
    item: Array
    similarity: Array
    """From -1 to 1, most similar first."""


class Askers(NamedTuple):
    """Users who want lists."""

    factors: Array
    """In the model's `fit`."""
    habits: Array
    """Their factors in the model of interactions, if that ranks."""
    rows: Array
    """Of the next two, or `UNKNOWN`."""
    own: "csr_array | None"
    skip: "csr_array | None"

    def take(self, chosen: Array | slice) -> "Askers":
        return self._replace(factors=self.factors[chosen], habits=self.habits[chosen], rows=self.rows[chosen])


class Lister:
    def __init__(self, model: RatingsModel, caution: float | None = None, rank_by: str | None = None) -> None:
        self.model, self.caution = model, model.caution if caution is None else caution
        self.rank_by = rank_by or model.rank_by
        check_amount("caution", self.caution, zero_allowed=True)
        check_ranking(self.rank_by, model.has_values)
        if self.rank_by == BY_CHANCE and model.interactions is None:
            raise InputError(f"This model was fitted to rank by {BY_RATING!r} alone. Fit it again to rank by chance.")
        self.interactions = model.interactions if self.rank_by == BY_CHANCE else None

    def allowed(self, candidates: Any, blocked: Any) -> Array | None:
        """The rising codes of the items that may be listed; None for all. An unknown item cannot be."""
        if candidates is None and blocked is None:
            return None
        items = self.model.items
        codes = np.arange(len(items)) if candidates is None else np.unique(items.find(candidates, "item"))
        if candidates is not None and len(codes) and codes[-1] == UNKNOWN:
            raise InputError(f"The model knows none of the candidates. Its items look like {items.examples()}.")
        barred = np.r_[UNKNOWN, items.find([] if blocked is None else blocked, "item")]
        if len(barred) > 1 and barred.max() == UNKNOWN:
            message = f"The model knows none of the blocked items. Its items look like {items.examples()}."
            warnings.warn(message, stacklevel=3)
        return codes[~np.isin(codes, barred)]

    def recommend(
        self,
        users: Ids | None,
        n: int,
        *,
        include_rated: bool = False,
        excluded: "csr_array | None" = None,
        allowed: Array | None = None,
    ) -> Iterator[Recommendations]:
        """The lists of these users, or of all, a block of users at a time. `excluded` has further pairs to skip."""
        model, n = self.model, self._length(n)
        if model.ratings is None and excluded is None and not include_rated:
            raise InputError(
                f"{model.no_history}. So lists cannot leave out what users have rated. Name the ratings with --exclude "
                "(exclude=), or allow rated items with --include-rated (include_rated=True)."
            )
        rows = np.arange(len(model.users), dtype=np.int32) if users is None else model.users.codes_of(users)
        labels, is_needed = (model.users if users is None else users).labels, self.interactions or not include_rated
        own = excluded if model.ratings is None or not is_needed else model.ratings.tocsr()
        skip = excluded if include_rated else own
        if skip is not None and excluded is not None and skip is not excluded:
            skip = (_pattern(skip) + excluded).tocsr()

        def lists(block: slice) -> Recommendations:
            askers = self.askers(rows[block], own, skip)
            chosen, scores = self.best(askers, n, allowed)
            who, place = np.nonzero(chosen >= 0)
            cols = chosen[who, place]
            predictions = queried_dots(askers.factors, model.fit.right, who, cols).clip(*model.bounds)
            known = askers.rows[who] != UNKNOWN
            return Recommendations(
                labels[block][who], place + 1, model.items.labels[cols], predictions, scores[who, place], known
            )

        return map(lists, slices(len(rows), -(-_LISTED_PER_BLOCK // max(n, 10))))

    def recommend_one(self, user: Any, n: int, include_rated: bool) -> Recommendations | None:
        """As `recommend`, for a live query. None unless `user` is one plain id that is known, with its history."""
        model = self.model
        if (row := model.users.code(user)) == UNKNOWN or not isinstance(own := model.ratings, scipy.sparse.csr_array):
            return None
        span = slice(own.indptr[row], own.indptr[row + 1])
        habit = self.interactions.fit.left[row] if self.interactions else None
        chosen, predictions, scores = self._one(
            model.fit.left[row], habit, own.indices[span], own.data[span], self._length(n), include_rated
        )
        is_text = isinstance(user, str) or abs(int(user)) >= 2**63
        label = np.array([str(user)], object) if is_text else np.array([user], np.int64)
        items, n = model.items.labels[chosen], len(chosen)
        return Recommendations(label.repeat(n), np.arange(1, n + 1), items, predictions, scores, np.ones(n, bool))

    def recommend_new(self, given: Any, n: int, allowed: Array | None = None) -> Shortlist:
        """The list of a user who is not in the fit."""
        cols, values, unknown = self.model.newcomer(given)
        factor = self.model.fold_in(cols, values)
        habit = self.interactions.fold_in(cols, values) if self.interactions and self.model.has_values else factor
        chosen, predictions, scores = self._one(factor, habit, cols, values, self._length(n), False, allowed)
        return Shortlist(self.model.items.labels[chosen], predictions, scores, unknown)

    def similar_items(self, item: Any, n: int) -> Neighbours:
        """For ratings, by how users' predicted ratings of two items go together; otherwise by their users."""
        n, model, items = self._length(n), self.model, self.model.items
        if (col := items.code(item)) == UNKNOWN == (col := items.find([item], "item")[0]):
            raise InputError(f"The model does not know the item {item!r}. Its items look like {items.examples()}.")
        if model.interactions and not model.has_ratings:
            near, similarity = model.interactions.similar(col, n)
        else:
            near, similarity, _ = self._profile_ranker.best_for_one(self._profiles[col], n, np.array([col], np.int32))
        return Neighbours(items.labels[near], similarity)

    def contributions(self, cols: Array, values: Array, listed: Array) -> Array:
        """What each of a user's own items adds to the score of each listed one."""
        if self.interactions:
            return self.interactions.contributions(cols, values, listed)
        # A factor is linear in the ratings, so each one's part is what it adds to those of an average user.
        usual = self.model.fit.right[cols] @ (average := self.model.fold_in(cols[:0], values[:0]))
        factors = [self.model.fold_in(cols, np.where(cols == col, values, usual)) - average for col in cols]
        return self.model.fit.right[listed] @ np.reshape(factors, (len(cols), len(average))).T

    def askers(self, rows: Array, own: "csr_array | None", skip: "csr_array | None") -> Askers:
        habits = factors = factor_rows(self.model.fit, USERS, rows)
        if self.interactions:
            habits = self.interactions.fit.left[rows]
            if (unseen := rows == UNKNOWN).any():
                habits[unseen] = self.interactions.fold_in(rows[:0], np.empty(0))
        return Askers(factors if self.model.has_values else habits, habits, rows, own, skip)

    def best(self, askers: Askers, n: int, allowed: Array | None = None) -> tuple[Array, Array]:
        """Each user's best `n` items, in order and -1 where they run out, and their scores."""
        if allowed is not None:
            return self._best_among(askers, n, allowed)
        if self.interactions:
            return self._best_by_chance(
                askers, n, min(n + (2 * n + 20) * self.model.has_ratings, len(self.model.items))
            )
        if on_gpu():
            from rankfold.ratings.gpu_ranking import GpuRanker

            chosen = GpuRanker(self.model.fit.right, self._bonus).best(askers.factors, n, askers.skip, askers.rows)
        else:
            chosen = self._ranker.best(askers.factors, n, askers.skip, askers.rows)
        return _top(chosen, self._cautious(askers, chosen), n)

    def _one(
        self,
        factor: Array,
        habit: Array | None,
        cols: Array,
        values: Array,
        n: int,
        include_own: bool,
        allowed: Array | None = None,
    ) -> tuple[Array, Array, Array]:
        """One user's list, with its predictions and scores."""
        model = self.model
        if self.interactions is None and allowed is None:
            chosen, predictions, scores = self._ranker.best_for_one(factor, n, cols[:0] if include_own else cols)
            return chosen, predictions.clip(*model.bounds), scores
        own = scipy.sparse.csr_array((values, cols, np.array([0, len(cols)], cols.dtype)), (1, len(model.items)))
        habits, rows = (factor if habit is None else habit)[None], np.zeros(1, np.int32)
        (chosen,), (scores,) = self.best(
            Askers(factor[None], habits, rows, own, None if include_own else own), n, allowed
        )
        chosen, scores = chosen[chosen >= 0], scores[chosen >= 0]
        return chosen, (model.fit.right[chosen] @ factor).astype(float).clip(*model.bounds), scores

    def _best_by_chance(self, askers: Askers, n: int, pool: int) -> tuple[Array, Array]:
        """A chance of liking is at most 1, so no item outside the pool can beat the pool's last chance of meeting."""
        assert self.interactions
        own = rows_of(askers.own, askers.rows)
        skip = own if askers.skip is askers.own else rows_of(askers.skip, askers.rows)
        found, meeting = self.interactions.best(askers.habits, own, pool, skip)
        if not self.model.has_ratings:
            return found, meeting.astype(float)
        chosen, scores = _top(found, self._chances(meeting, self._cautious(askers, found)), n)
        is_open = (found[:, -1] >= 0) & (scores[:, -1] < meeting[:, -1])
        if pool < len(self.model.items) and is_open.any():
            pool, at = min(_POOL_GROWTH * pool, len(self.model.items)), np.flatnonzero(is_open)
            for block in slices(len(at), -(-_SCORES_PER_BLOCK // pool)):
                chosen[at[block]], scores[at[block]] = self._best_by_chance(askers.take(at[block]), n, pool)
        return chosen, scores

    def _best_among(self, askers: Askers, n: int, allowed: Array) -> tuple[Array, Array]:
        if (n_blocked := len(self.model.items) - len(allowed)) <= min(_FEW_BLOCKED, len(allowed)):
            chosen, scores = self.best(askers, min(n + n_blocked, len(self.model.items)))
            return _top(np.where(np.isin(chosen, allowed), chosen, -1), scores, n)

        def best(some: Askers) -> tuple[Array, Array]:
            if self.model.has_ratings or not self.interactions:
                scores = some.factors @ self.model.fit.right[allowed].T + self._bonus[allowed]
            if self.interactions:
                meeting = self.interactions.scores(some.habits, rows_of(some.own, some.rows), allowed)
                scores = self._chances(meeting, scores) if self.model.has_ratings else meeting.astype(float)
            chosen = np.tile(allowed, (len(scores), 1))
            if (skip := rows_of(some.skip, some.rows)) is not None:
                chosen[skip[:, allowed].tocoo().coords] = -1
            return _top(chosen, scores, n)

        blocks = slices(len(askers.rows), -(-_SCORES_PER_BLOCK // max(len(allowed), 1)))
        lists, values = zip(*(best(askers.take(block)) for block in blocks), strict=True)
        return np.concatenate(lists), np.concatenate(values)

    def _cautious(self, askers: Askers, cols: Array) -> Array:
        owners = np.arange(len(cols)).repeat(cols.shape[1]).reshape(cols.shape)
        return queried_dots(askers.factors, self.model.fit.right, owners, np.maximum(cols, 0)) + self._bonus[cols]

    def _chances(self, meeting: Array, ratings: Array) -> Array:
        """Damping flattens the scores of meeting, and the root flattens the other chance to match."""
        liking = scipy.special.ndtr((ratings - self.model.liked) / max(self.model.fit.noise, _LEAST_NOISE))
        return np.where(meeting > 0, meeting.clip(0) * np.sqrt(liking), meeting)

    def _length(self, n: int) -> int:
        if not (type(n) is int and n > 0):  # the check would be a sixth of a live query
            check_count("n", n or 0)
        return min(n, len(self.model.fit.right))

    @cached_property
    def _deviation(self) -> Array:
        """The standard deviation of a typical user's rating of each item that comes from not knowing the item."""
        with using_threads():
            return np.sqrt(self.model.fit.posterior.cols.typical_variance())

    @cached_property
    def _bonus(self) -> Array:
        return -self.caution * self._deviation

    @cached_property
    def _ranker(self) -> Ranker:
        with using_threads():
            return Ranker(self.model.fit.left, self.model.fit.right, self._bonus)

    @cached_property
    def _profiles(self) -> Array:
        """Each item's departure from the average item, in units of how users vary, over its expected length."""
        users = self.model.fit.posterior.rows
        profiles = (users.loadings - users.loadings.mean(0)) * users.unit
        lengths = np.sqrt(np.einsum("jk,jk->j", profiles, profiles) + self._deviation**2)
        return profiles / np.where(lengths > 0, lengths, 1)[:, None]

    @cached_property
    def _profile_ranker(self) -> Ranker:
        with using_threads():
            return Ranker(self._profiles, self._profiles, np.zeros(len(self._profiles)))


def check_ranking(rank_by: str, has_values: bool) -> None:
    check_choice("rank_by", rank_by, (BY_CHANCE, BY_RATING))
    if rank_by == BY_RATING and not has_values:
        raise InputError(
            "Clicks cannot be ranked by rating. If these values are such, say --feedback ratings (feedback=)."
        )


def rows_of(matrix: "csr_array | None", rows: Array) -> "csr_array | None":
    """An `UNKNOWN` row is empty."""
    if matrix is None or (len(rows) == matrix.shape[0] == 1 and rows[0] == 0):
        return matrix
    found, offsets = matrix[rows[rows >= 0]], np.r_[0, np.cumsum(rows >= 0)]
    return scipy.sparse.csr_array((found.data, found.indices, found.indptr[offsets]), (len(rows), matrix.shape[1]))


def _pattern(matrix: "csr_array") -> "csr_array":
    """A sum would drop a rating of 0."""
    return scipy.sparse.csr_array((np.ones(matrix.nnz, np.float32), matrix.indices, matrix.indptr), matrix.shape)


def _top(chosen: Array, scores: Array, n: int) -> tuple[Array, Array]:
    """The best `n` of each row, in order. Those that are -1 come last."""
    scores, who = np.where(chosen < 0, -np.inf, scores), np.arange(len(chosen))[:, None]
    if chosen.shape[1] > 16 * n:
        best = np.sort(np.argpartition(-scores, n, axis=1)[:, :n])
        chosen, scores = chosen[who, best], scores[who, best]
    order = np.argsort(-scores, axis=1, kind="stable")[:, :n]
    return chosen[who, order], scores[who, order]
