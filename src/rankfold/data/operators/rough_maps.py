"""Points placed roughly, from a symmetric graph whose edges are their measured distances."""

import numpy as np
from scipy.linalg import orthogonal_procrustes
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from rankfold.base.arrays import Array

_LANDMARKS = 100
_PATCH = 20  # points for each dimension
_CORE = 5  # one in this many of a patch's points lie too near its centre to need a patch of their own


def landmark_map(graph: csr_array, rng: np.random.Generator) -> Array | None:
    """Classical scaling of the shortest paths to some landmarks, widest axis first. None if the graph is in pieces."""
    landmarks = rng.permutation(graph.shape[0])[:_LANDMARKS]
    products = dijkstra(graph, indices=landmarks) ** 2 / -2
    if not np.isfinite(products).all():
        return None
    products -= products.mean(0)
    products -= products[:, landmarks].mean(1, keepdims=True)
    spreads, axes = np.linalg.eigh(products[:, landmarks])
    # Paths are not straight. The negative eigenvalues show how much of a dimension that alone can make.
    kept = np.flatnonzero(spreads > max(-2 * spreads[0], 1e-10 * spreads[-1]))[::-1]
    return products.T @ axes[:, kept] / np.sqrt(spreads[kept]) if kept.size else None


def stitched_map(graph: csr_array, dimension: int, rng: np.random.Generator) -> Array | None:
    """Place small patches on their own, and join the one that overlaps the map most. None if they hardly overlap.

    Paths within a patch are nearly straight however the whole is bent, and a wide overlap tells a patch from its
    mirror image. Scaling all the paths at once cannot do that along a thin shape, and leaves it twisted.
    """
    patches, n_points = _patches(graph, _PATCH * dimension, rng), graph.shape[0]
    holders = csr_array((np.ones(sum(map(len, patches))), np.concatenate(patches), np.cumsum([0, *map(len, patches)])))
    holders = holders.T.tocsr()
    sums, counts, overlaps = np.zeros((n_points, dimension)), np.zeros(n_points), np.zeros(len(patches))
    for _ in patches:
        members = patches[chosen := int(overlaps.argmax())]
        known = counts[members] > 0
        if len(members) <= dimension or (counts.any() and known.sum() <= dimension):
            return None
        points = _scaled(dijkstra(graph[members][:, members]), dimension)
        if known.any():
            placed = sums[members[known]] / counts[members[known], None]
            points -= points[known].mean(0)
            points = points @ orthogonal_procrustes(points[known], placed - placed.mean(0))[0] + placed.mean(0)
        sums[members] += points
        counts[members] += 1
        np.add.at(overlaps, holders[members[~known]].indices, 1)
        overlaps[chosen] = -np.inf
    return sums / counts[:, None]


def _patches(graph: csr_array, size: int, rng: np.random.Generator) -> list[Array]:
    """Each is the points nearest to a centre, and so is connected. The graph must be in one piece."""
    covered, patches = np.zeros(graph.shape[0], bool), []
    for centre in rng.permutation(len(covered)):
        if covered[centre]:
            continue
        near = np.array([centre])
        while len(near) < min(3 * size // 2, len(covered)):
            near = np.union1d(near, graph[near].indices)
        paths = dijkstra(graph[near][:, near], indices=np.searchsorted(near, centre))
        patches.append(near[np.lexsort((near != centre, paths))[:size]])
        covered[patches[-1][: size // _CORE]] = True
    return patches


def _scaled(paths: Array, dimension: int) -> Array:
    """Classical scaling."""
    products = paths**2 / -2
    products -= products.mean(0)
    spreads, axes = np.linalg.eigh(products - products.mean(1, keepdims=True))
    return axes[:, -dimension:] * np.sqrt(spreads[-dimension:].clip(0))
