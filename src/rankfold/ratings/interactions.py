"""The model of who meets what: a low-rank score, plus the votes of a user's own items for their neighbours.

docs/clicks.md gives the method, and `interaction_path` fits it. Loading one needs neither Numba nor SciPy's matrices.
"""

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
PAIR_DAMPING = 4  # so much more does a pair's weight damp than a zero's; up to 1% better lists than at 1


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
        return 0.5 + np.log(1 + amounts / self.typical) / float(np.log(4))

    def ballots(self, offsets: Array, values: Array) -> Array:
        """The weight of each own item's vote. Together they grow as the root of a user's number of items."""
        sizes = np.diff(offsets)
        each = (self.blend / np.sqrt(sizes.clip(1))).repeat(sizes)
        return (each * self.confidence(values)).astype(np.float32)

    def as_entries(self, amounts: Array, _: Array | None) -> tuple[Array, Array | None]:
        """A `Recoding`."""
        return 0 * amounts + 1, self.confidence(amounts) if self.typical else None


class NeighbourTable(NamedTuple):
    """For each item, the same number of others. A place that is not needed has a similarity of zero."""

    nearest: Array
    similarity: Array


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
        from rankfold.kernels.cpu.neighbours import add_neighbours, list_best

        factors, right = np.asarray(factors, np.float32), self.fit.right
        chosen, best = np.empty((len(factors), n), np.int32), np.empty((len(factors), n), np.float32)
        none = np.zeros(len(factors) + 1, np.int32), np.empty(0, np.int32)
        starts, skipped = none if skip is None else (skip.indptr, skip.indices)

        def search(block: slice) -> None:
            scores, ends = factors[block] @ right.T, slice(block.start, block.stop + 1)
            if own is not None and self.tuning.blend:
                span = slice(own.indptr[block.start], own.indptr[block.stop])
                offsets = own.indptr[ends] - own.indptr[block.start]
                add_neighbours(
                    offsets, own.indices[span], self.tuning.ballots(offsets, own.data[span]), *self.neighbours, scores
                )
            list_best(scores, starts[ends], skipped, best[block], chosen[block])

        if len(factors) == 1:
            search(slice(0, 1))
        else:
            with using_threads():
                map_blocks(search, user_blocks(len(factors), len(right)))
        return chosen, best

    def votes(self, own: "csr_array") -> "csr_array":
        """The item-to-item part of these users' scores."""
        return type(own)((self.tuning.ballots(own.indptr, own.data), own.indices, own.indptr), own.shape) @ self._graph

    def fold_in(self, cols: Array, values: Array) -> Array:
        """The factor of a new user. With no items it is the average user's, which lists popular ones."""
        return self._shares(cols, values).sum(0) if len(cols) else self._average_user.copy()

    def contributions(self, cols: Array, values: Array, listed: Array) -> Array:
        """What each of a user's items adds to each listed one's score, were the user folded in."""
        if not len(cols):
            return np.zeros((len(listed), 0))
        votes = self._graph[cols][:, listed].toarray().T * self.tuning.ballots(np.array([0, len(cols)]), values)
        return self.fit.right[listed] @ self._shares(cols, values).T + votes

    def similar(self, col: int, n: int) -> tuple[Array, Array]:
        """The other items whose factors are nearest in angle, and the cosines."""
        cosines = (self.fit.right @ self.fit.right[col] / self._lengths / self._lengths[col]).clip(-1, 1)
        order = np.argsort(-cosines, kind="stable")
        order = order[order != col][:n]
        return order, cosines[order].astype(float)

    def rearranged(self, rows: Array, cols: Array) -> "InteractionModel":
        """The model of these rows and columns. One that is -1 is new."""
        fit, (nearest, similarity) = self.fit, self.neighbours
        left = np.where(rows[:, None] < 0, self._average_user, fit.left[rows])
        right = np.where(cols[:, None] < 0, 0, fit.right[cols])
        counts = np.where(rows < 0, 0, self._counts[0][rows]), np.where(cols < 0, 0, self._counts[1][cols])
        codes = np.full(len(nearest), -1, np.int32)
        codes[cols[cols >= 0]] = np.flatnonzero(cols >= 0)
        nearest = codes[nearest[cols]]
        neighbours = NeighbourTable(nearest.clip(0), similarity[cols] * ((nearest >= 0) & (cols[:, None] >= 0)))
        return InteractionModel(replace(fit, left=left, right=right, counts=counts), self.tuning, neighbours)

    def to_arrays(self) -> dict[str, Array]:
        """The members of a saved model, other than those of `fit`."""
        members = {"tuning": np.array(self.tuning, float), **self.neighbours._asdict()}
        return {_PREFIX + name: array for name, array in members.items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], fit: Fit) -> "InteractionModel":
        """Everything is checked, because kernels index without checks."""
        tuning, nearest, similarity = (arrays[_PREFIX + name] for name in ("tuning", *NeighbourTable._fields))
        if tuning.shape != (4,) or tuning.dtype.kind != "f" or not np.all((tuning >= 0) & (tuning < 1e300)):
            raise ValueError("the settings of the interactions must be four amounts")
        if not np.all((tuning[:2] > 1e-30) & (tuning[:3].max() < 1e6)):
            raise ValueError("the settings of the interactions are out of range")
        if nearest.ndim != 2 or nearest.shape != similarity.shape or len(nearest) != fit.shape[1]:
            raise ValueError("the neighbours need a row for each item")
        if nearest.dtype != np.int32 or not np.all((nearest >= 0) & (nearest < len(nearest))):
            raise ValueError("a neighbour is no item")
        if similarity.dtype != np.float32 or not np.all(np.abs(similarity) < 1e6):
            raise ValueError("a similarity is out of range")
        if fit.counts is None or not fit.left.dtype == fit.right.dtype == np.float32:
            raise ValueError("the fit of the interactions needs counts, and factors in float32")
        return cls(fit, Tuning(*tuning.tolist()), NeighbourTable(*map(np.ascontiguousarray, (nearest, similarity))))

    def _shares(self, cols: Array, values: Array) -> Array:
        """Each item's part of the factor that solves a user's normal equations."""
        (faint, damping, *_), (energy, axes) = self.tuning, self._gram
        weights = self.tuning.confidence(np.asarray(values, float)).astype(float)
        ridge = damping * (PAIR_DAMPING * weights.sum() + faint * np.count_nonzero(self._counts[1]))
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
    def _lengths(self) -> Array:
        lengths = np.linalg.norm(self.fit.right, axis=1)
        return np.where(lengths > 0, lengths, 1)

    @cached_property
    def _graph(self) -> "csr_array":
        from scipy.sparse import csr_array

        (nearest, similarity), (n, length) = self.neighbours, self.neighbours.nearest.shape
        return csr_array((similarity.ravel(), nearest.ravel(), length * np.arange(n + 1)), (n, n))


def user_blocks(n_users: int, n_items: int) -> list[slice]:
    """Users whose scores of every item are held at once."""
    return slices(n_users, min(-(-_SCORES_PER_BLOCK // n_items), _USERS_PER_BLOCK))
