"""The implicit-feedback model: a low-rank score, plus the votes of a user's own items for their neighbours.

docs/clicks.md gives the method, and `interaction_path` fits it. Loading one needs neither Numba nor SciPy's matrices.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rankfold.base.arrays import Array
from rankfold.core.fit import Fit
from rankfold.kernels.threads import map_blocks, slices, using_threads

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_SCORES_PER_BLOCK, _USERS_PER_BLOCK = 1 << 22, 256
_PREFIX = "interactions_"
PAIR_DAMPING = 16, 3  # for users and for items: how much more a pair's weight damps than a zero's
TYPICAL_AMOUNTS = 1e-30, 1e30  # within float32
_WORTH_BYTES = 1 << 20  # numbers in the item factor, past which they outgrow the caches


class Tuning(NamedTuple):
    """What a fit chooses, and a refit keeps."""

    faint: float
    """The weight of every cell's zero, where a typical pair has 1."""
    damping: float
    """A row's ridge, as a share of the weight of its zeros and `PAIR_DAMPING` times that of its pairs."""
    blend: float
    """The weight of the neighbours' votes."""
    typical: float
    """The amount that has a confidence of 1. Zero if every pair has."""

    def confidence(self, amounts: Array) -> Array:
        """Each doubling of a large amount adds a half."""
        if not self.typical:
            return np.ones(len(amounts), np.float32)
        return 0.5 + (np.log(amounts + self.typical) - math.log(self.typical)) / math.log(4)

    def ballots(self, amounts: Array) -> Array:
        """The weight of each own item's vote."""
        return (self.blend * self.confidence(amounts)).astype(np.float32)

    def as_entries(self, amounts: Array, _: Array | None) -> tuple[Array, Array | None]:
        """A `Recoding`."""
        return 0 * amounts + 1, self.confidence(amounts) if self.typical else None


class NeighbourTable(NamedTuple):
    """For each item, the same number of others. A place that is not needed has a slope of zero."""

    nearest: Array
    slopes: Array

    @classmethod
    def empty(cls, n_items: int) -> "NeighbourTable":
        return cls(np.empty((n_items, 0), np.int32), np.empty((n_items, 0), np.float32))


@dataclass(frozen=True, eq=False, repr=False)
class InteractionModel:
    """`own` holds the raw values of the users whose `factors` are given; without it the score is the low-rank one."""

    fit: Fit
    tuning: Tuning
    neighbours: NeighbourTable

    def scores(self, factors: Array, own: "csr_array | None", cols: Array) -> Array:
        scores = factors.astype(np.float32) @ self.fit.right[cols].T
        return scores if own is None else scores + self.votes(own)[:, cols].toarray()

    def best(self, factors: Array, own: "csr_array | None", n: int, skip: "csr_array | None") -> tuple[Array, Array]:
        """Each user's best `n` items outside `skip`, in order and -1 where they run out, and their scores."""
        from rankfold.kernels.cpu.neighbours import add_neighbours, list_best, list_by_bytes

        factors, right = np.ascontiguousarray(factors, np.float32), self.fit.right
        chosen, best = np.empty((len(factors), n), np.int32), np.empty((len(factors), n), np.float32)
        none = np.zeros(len(factors) + 1, np.int32), np.empty(0, np.int32)
        starts, skipped = none if skip is None else (skip.indptr, skip.indices)
        by_bytes = len(factors) == 1 and right.size > _WORTH_BYTES

        def search(block: slice) -> None:
            scores = np.zeros((1, len(right)), np.float32) if by_bytes else factors[block] @ right.T
            ends = slice(block.start, block.stop + 1)
            if own is not None and self.tuning.blend:
                span, offsets = (
                    slice(*own.indptr[[block.start, block.stop]]),
                    own.indptr[ends] - own.indptr[block.start],
                )
                add_neighbours(
                    offsets, own.indices[span], self.tuning.ballots(own.data[span]), *self.neighbours, scores
                )
            if by_bytes:
                scores[0, skipped] = -np.inf
                list_by_bytes(factors[0], right, self._bytes, scores[0], best, chosen)
            else:
                list_best(scores, starts[ends], skipped, best[block], chosen[block])

        if len(factors) == 1:
            search(slice(0, 1))
        else:
            with using_threads():
                map_blocks(search, user_blocks(len(factors), len(right)))
        return chosen, best

    def votes(self, own: "csr_array") -> "csr_array":
        """The item-to-item part of these users' scores."""
        return type(own)((self.tuning.ballots(own.data), own.indices, own.indptr), own.shape) @ self._graph

    def fold_in(self, cols: Array, values: Array) -> Array:
        """The factor of a new user. With no items it is the average user's, which lists popular ones."""
        return self._shares(cols, values).sum(0) if len(cols) else self._average_user.copy()

    def contributions(self, cols: Array, values: Array, listed: Array) -> Array:
        """What each of a user's items adds to each listed one's score, were the user folded in."""
        if not len(cols):
            return np.zeros((len(listed), 0))
        votes = self._graph[cols][:, listed].toarray().T * self.tuning.ballots(values)
        return self.fit.right[listed] @ self._shares(cols, values).T + votes

    def similar(self, col: int, n: int) -> tuple[Array, Array]:
        """The other items whose factors are nearest in angle, and the cosines."""
        cosines = (self.fit.right @ self.fit.right[col] / self._lengths / self._lengths[col]).clip(-1, 1)
        order = np.argsort(-cosines, kind="stable")
        order = order[order != col][:n]
        return order, cosines[order].astype(float)

    def rearranged(self, rows: Array, cols: Array) -> "InteractionModel":
        """The model of these rows and columns. One that is -1 is new."""
        fit, (nearest, slopes) = self.fit, self.neighbours
        left = np.where(rows[:, None] < 0, self._average_user, fit.left[rows])
        right = np.where(cols[:, None] < 0, 0, fit.right[cols])
        counts = np.where(rows < 0, 0, self._counts[0][rows]), np.where(cols < 0, 0, self._counts[1][cols])
        codes = np.full(len(nearest), -1, np.int32)
        codes[cols[cols >= 0]] = np.flatnonzero(cols >= 0)
        nearest = codes[nearest[cols]]
        neighbours = NeighbourTable(nearest.clip(0), slopes[cols] * ((nearest >= 0) & (cols[:, None] >= 0)))
        return InteractionModel(replace(fit, left=left, right=right, counts=counts), self.tuning, neighbours)

    def to_arrays(self) -> dict[str, Array]:
        """The members of a saved model, other than those of `fit`."""
        members = {"tuning": np.array(self.tuning, float), **self.neighbours._asdict()}
        return {_PREFIX + name: array for name, array in members.items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], fit: Fit) -> "InteractionModel":
        """Everything is checked, because kernels index without checks."""
        tuning, nearest, slopes = (arrays[_PREFIX + name] for name in ("tuning", *NeighbourTable._fields))
        if tuning.shape != (4,) or tuning.dtype != float or not np.all((tuning >= 0) & (tuning <= TYPICAL_AMOUNTS[1])):
            raise ValueError("the settings of the interactions must be four amounts")
        if tuning[:2].min() < 1e-30 or tuning[:3].max() > 1e6 or 0 < tuning[3] < TYPICAL_AMOUNTS[0]:
            raise ValueError("the settings of the interactions are out of range")
        if nearest.ndim != 2 or nearest.shape != slopes.shape or len(nearest) != fit.shape[1]:
            raise ValueError("the neighbours need a row for each item")
        if nearest.dtype != np.int32 or not np.all((nearest >= 0) & (nearest < len(nearest))):
            raise ValueError("a neighbour is no item")
        if slopes.dtype != np.float32 or not np.all(np.abs(slopes) < 1e6):
            raise ValueError("a neighbour's slope is out of range")
        if fit.counts is None or not fit.left.dtype == fit.right.dtype == np.float32:
            raise ValueError("the fit of the interactions needs counts, and factors in float32")
        return cls(fit, Tuning(*tuning.tolist()), NeighbourTable(*map(np.ascontiguousarray, (nearest, slopes))))

    def _shares(self, cols: Array, values: Array) -> Array:
        """Each item's part of the factor that solves a user's normal equations."""
        (faint, damping, *_), (energy, axes) = self.tuning, self._gram
        weights = self.tuning.confidence(np.asarray(values, float)).astype(float)
        ridge = damping * (PAIR_DAMPING[0] * weights.sum() + faint * np.count_nonzero(self._counts[1]))
        scales, roots = (faint * energy + ridge) ** -0.5, np.sqrt(weights)[:, None]
        white = roots * (self.fit.right[cols] @ axes) * scales
        if len(white) < len(axes):
            solved = np.linalg.solve(white @ white.T + np.eye(len(white)), white)
        else:
            solved = np.linalg.solve(white.T @ white + np.eye(len(axes)), white.T).T
        return (roots * solved * scales) @ axes.T

    @property
    def _counts(self) -> tuple[Array, Array]:
        assert self.fit.counts
        return self.fit.counts

    @cached_property
    def _average_user(self) -> Array:
        return self.fit.left.mean(0, float).astype(np.float32)

    @cached_property
    def _gram(self) -> tuple[Array, Array]:
        met = self.fit.right[self._counts[1] > 0].astype(float)
        energy, axes = np.linalg.eigh(met.T @ met)
        return energy.clip(0), axes

    @cached_property
    def _bytes(self) -> tuple[Array, ...]:
        """Each item's length, its row in a byte a number, their unit, and the length of the rounding error."""
        units = np.abs(self.fit.right).max(1, initial=1e-30) / 127
        scaled = self.fit.right / units[:, None]
        rounded = np.rint(scaled).astype(np.int8)
        scaled -= rounded
        padded = np.pad(rounded, ((0, 0), (0, -rounded.shape[1] % 32)))  # to whole vectors
        lengths, errors = (np.linalg.norm(part, axis=1) for part in (self.fit.right, scaled))
        return lengths, padded, units, units * (errors + np.float32(0.01))

    @cached_property
    def _lengths(self) -> Array:
        lengths = np.linalg.norm(self.fit.right, axis=1)
        return np.where(lengths > 0, lengths, 1)

    @cached_property
    def _graph(self) -> "csr_array":
        from scipy.sparse import csr_array

        (nearest, slopes), (n, length) = self.neighbours, self.neighbours.nearest.shape
        return csr_array((slopes.ravel(), nearest.ravel(), length * np.arange(n + 1)), (n, n))


def user_blocks(n_users: int, n_items: int) -> list[slice]:
    """Users whose scores of every item are held at once."""
    return slices(n_users, min(-(-_SCORES_PER_BLOCK // n_items), _USERS_PER_BLOCK))
