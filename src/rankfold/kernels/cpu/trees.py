"""Extremely randomised classification trees (Geurts, Ernst and Wehenkel, 2006), grown into flat arrays.

A node with `feature` f ≥ 0 sends a row to the node `child` if its value is at most `threshold`, and otherwise to the
next one. In a leaf f is −1, and `child` is its row among the `counts` of each class.
"""

import numpy as np

from rankfold.base.arrays import Array
from rankfold.kernels.cpu.jit import helper, kernel


@kernel
def grow(
    columns: Array, labels: Array, tries: int, least: int, seed: int, feature: Array, threshold: Array, child: Array,
    counts: Array,
) -> int:  # fmt: skip
    """Grow one tree on features × rows, with `least` rows or more in a leaf, and return the number of its leaves.

    Each node takes the purest, by Gini's index, of `tries` random features cut between two of its rows.
    """
    rows, spans = np.arange(len(labels)), np.empty((len(feature), 2), np.int64)
    whole, left = np.empty(counts.shape[1], np.int64), np.empty(counts.shape[1], np.int64)
    state, n_nodes, n_leaves, node = np.full(1, seed, np.uint64), 1, 0, 0
    spans[0, 0], spans[0, 1] = 0, len(labels)
    while node < n_nodes:
        own = rows[spans[node, 0] : spans[node, 1]]
        whole[:] = 0
        for row in own:
            whole[labels[row]] += 1
        feature[node], best = -1, 0.0
        divisible = (len(own) >= 2 * least) & (whole[labels[own[0]]] < len(own))
        for _ in range(tries * divisible):
            tried = _below(state, len(columns))
            values = columns[tried]
            cut = np.float32(0.5) * (values[own[_below(state, len(own))]] + values[own[_below(state, len(own))]])
            left[:] = 0
            for row in own:
                left[np.uint64(labels[np.uint64(row)])] += values[np.uint64(row)] <= cut
            purity = _purity(left, whole, len(own), least)
            if purity > best:
                feature[node], threshold[node], best = tried, cut, purity
        if feature[node] < 0:
            for label in range(len(whole)):
                counts[n_leaves, label] = whole[label]
            child[node], n_leaves = n_leaves, n_leaves + 1
        else:
            middle = spans[node, 0] + _partition(own, columns[feature[node]], threshold[node])
            spans[n_nodes, 0], spans[n_nodes, 1] = spans[node, 0], middle
            spans[n_nodes + 1, 0], spans[n_nodes + 1, 1] = middle, spans[node, 1]
            child[node], n_nodes = n_nodes, n_nodes + 2
        node += 1
    return n_leaves


@kernel
def vote(
    rows: Array, roots: Array, feature: Array, threshold: Array, child: Array, shares: Array, votes: Array
) -> None:
    """Add to each row's `votes` the `shares` of the leaf that it reaches in each tree."""
    for root in roots:
        for t in range(len(rows)):
            node = root
            while feature[node] >= 0:
                node = child[node] + (rows[t, feature[node]] > threshold[node])
            for label in range(shares.shape[1]):
                votes[t, label] += shares[child[node], label]


@helper
def _below(state: Array, limit: int) -> int:
    """A random integer, from the high bits of Knuth's linear congruential generator."""
    state[0] = state[0] * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
    return int(np.int64((state[0] >> np.uint64(32)) * np.uint64(limit) >> np.uint64(32)))


@helper
def _purity(left: Array, whole: Array, size: int, least: int) -> float:
    count, below, above = 0, 0, 0
    for label in range(len(left)):
        count += left[label]
        below += left[label] ** 2
        above += (whole[label] - left[label]) ** 2
    return below / count + above / (size - count) if least <= count <= size - least else 0.0


@helper
def _partition(rows: Array, values: Array, cut: float) -> int:
    middle = 0
    for at in range(len(rows)):
        row = rows[at]
        rows[at], rows[middle] = rows[middle], row
        middle += values[row] <= cut
    return middle
