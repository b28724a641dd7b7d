"""The weights of entries, which lie in an array of their own, in the order of the triplets."""

from rankfold.base.arrays import Array
from rankfold.data.entries.triplets import Triplets
from rankfold.kernels.cpu.digest import DIGEST_RANGE, digest_entries


def digest_of(triplets: Triplets, weights: Array | None, origin: tuple[int, int] = (0, 0)) -> int:
    """Those of disjoint sets of entries add up, modulo DIGEST_RANGE, to that of their union."""
    rows, cols, values, _ = triplets
    of_weights = 0 if weights is None else 3 * int(digest_entries(rows, cols, weights, *origin))
    return (int(digest_entries(rows, cols, values, *origin)) + of_weights) % DIGEST_RANGE
