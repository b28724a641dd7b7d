"""A small forest that gives the probabilities of one column's levels, whose borders are often sharp and crooked.

Its inputs are the row as the linear model fills it without that column, its guess at the column included. The trees
are our own because a library's take several times as long on such tables: `benchmarks/mixed_tables.py` races them.
"""

from dataclasses import dataclass

import numpy as np

from rankfold.base.arrays import Array
from rankfold.kernels.cpu.trees import grow, vote

_LEAF_ROWS, _TRIED_SHARE, _FEWEST_TRIES = 3, 0.5, 4


@dataclass(frozen=True)
class Forest:
    """The arrays of `kernels.cpu.trees`, one tree after another."""

    n_inputs: int
    roots: Array
    feature: Array
    threshold: Array
    child: Array
    shares: Array

    def __post_init__(self) -> None:
        """The kernel checks no index, and the arrays may come from a file."""
        nodes = np.arange(len(self.threshold))
        onward = (nodes < self.child) & (self.child < len(nodes) - 1) & (self.feature < self.n_inputs)
        sound = np.where(self.feature < 0, (self.child >= 0) & (self.child < len(self.shares)), onward)
        if not sound.all() or self.feature.shape != self.child.shape or not np.isin(self.roots, nodes).all():
            raise ValueError("a tree leads out of its forest")

    @classmethod
    def of(cls, inputs: Array, labels: Array, n_levels: int, n_trees: int, rng: np.random.Generator) -> "Forest":
        columns, most_leaves = np.ascontiguousarray(inputs.T, np.float32), 1 + len(inputs) // _LEAF_ROWS
        tries, labels = max(_FEWEST_TRIES, round(_TRIED_SHARE * len(columns))), np.ascontiguousarray(labels, np.int64)
        trees, n_nodes, n_leaves = [], 0, 0
        for seed in rng.integers(2**62, size=n_trees):
            feature, child = np.zeros((2, 2 * most_leaves), np.int32)
            threshold, counts = np.zeros(2 * most_leaves, np.float32), np.empty((most_leaves, n_levels), np.float32)
            leaves = grow(columns, labels, tries, _LEAF_ROWS, seed, feature, threshold, child, counts)
            child += np.where(feature < 0, n_leaves, n_nodes)
            size = 2 * leaves - 1
            trees.append(([n_nodes], feature[:size], threshold[:size], child[:size], counts[:leaves]))
            n_nodes, n_leaves = n_nodes + size, n_leaves + leaves
        roots, feature, threshold, child, counts = map(np.concatenate, zip(*trees, strict=True))
        return cls(len(columns), roots, feature, threshold, child, counts / counts.sum(1, keepdims=True))

    def probabilities(self, inputs: Array) -> Array:
        rows = np.ascontiguousarray(inputs, np.float32).reshape(len(inputs), self.n_inputs)
        votes = np.zeros((len(rows), self.shares.shape[1]))
        vote(rows, self.roots, self.feature, self.threshold, self.child, self.shares, votes)
        return votes / len(self.roots)
