"""A hash of a set of entries that is a sum over them, so that neither their order nor their sharding matters."""

import numpy as np

from rankfold.base.arrays import Array
from rankfold.kernels.cpu.jit import helper, kernel

DIGEST_RANGE = 2**64


@helper
def _scrambled(bits: np.uint64) -> np.uint64:
    """The output function of SplitMix64."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@kernel
def digest_entries(rows: Array, cols: Array, values: Array, first_row: int, first_col: int) -> np.uint64:
    """The digests of disjoint sets add up, modulo DIGEST_RANGE, to that of their union."""
    digest = np.uint64(0)
    for entry in range(len(values)):
        cell = np.uint64(1 + first_row + rows[entry]) << np.uint64(32) | np.uint64(first_col + cols[entry])
        digest += _scrambled(_scrambled(cell) ^ np.float64(values[entry]).view(np.uint64))
    return digest
