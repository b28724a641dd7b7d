"""Passes over a stack of measurement matrices, one flattened matrix to a row.

Memory traffic sets their speed, so `stack_residual` applies the adjoint to a few rows while they are still in cache.
"""

import numpy as np

from rankfold.base.arrays import Array
from rankfold.kernels.cpu.jit import kernel
from rankfold.kernels.threads import map_blocks, slices

_BLOCK_CELLS = 1 << 20
_MOST_BLOCKS = 16  # each needs a back-projection of its own


def stack_forward(rows: Array, flat: Array) -> Array:
    """`rows @ flat`, in double precision."""
    if np.iscomplexobj(flat) and not np.iscomplexobj(rows):
        return stack_forward(rows, flat.real) + 1j * stack_forward(rows, flat.imag)
    flat = np.ascontiguousarray(flat, np.result_type(rows, np.float64))
    return np.concatenate(map_blocks(lambda block: _dot(rows[block], flat), row_blocks(rows)))


def stack_adjoint(rows: Array, values: Array) -> Array:
    """`rows.conj().T @ values`, in double precision."""
    if np.iscomplexobj(values) and not np.iscomplexobj(rows):
        return stack_adjoint(rows, values.real) + 1j * stack_adjoint(rows, values.imag)
    weights = np.ascontiguousarray(values.conj(), np.result_type(rows, np.float64))
    return np.sum(map_blocks(lambda block: _combine(rows[block], weights[block]), row_blocks(rows)), axis=0).conj()


def stack_residual(rows: Array, flat: Array, target: Array) -> tuple[Array, Array]:
    """For real rows: r = `rows @ flat − target` and `rows.T @ r`, in double precision and one pass."""
    blocks, residual = row_blocks(rows), np.empty(len(rows))
    sums = np.zeros((len(blocks), len(flat)))
    map_blocks(
        lambda b: _residual(rows[blocks[b]], flat, target[blocks[b]], residual[blocks[b]], sums[b]), range(len(blocks))
    )
    return residual, sums.sum(0)


def row_blocks(rows: Array) -> list[slice]:
    """Shares of the rows that are worth a thread each."""
    count = min(1 << (rows.size // _BLOCK_CELLS).bit_length() >> 1, _MOST_BLOCKS)  # a power of two shares out evenly
    return slices(len(rows), -(-len(rows) // max(count, 1)) or 1)


def _dot(rows: Array, flat: Array) -> Array:
    if rows.dtype == flat.dtype:
        return rows.dot(flat)  # unlike `@`, it releases the GIL however few the rows
    return np.einsum("ij,j->i", rows, flat)  # casts piecemeal, where `dot` would copy the block


def _combine(rows: Array, weights: Array) -> Array:
    return weights.dot(rows) if rows.dtype == weights.dtype else np.einsum("ij,i->j", rows, weights)


@kernel
def _residual(rows: Array, flat: Array, target: Array, residual: Array, total: Array) -> None:
    last, dots = len(rows) - 1, np.empty(4)
    for i in range(0, len(rows), 4):
        a, b, c, d = rows[i], rows[min(i + 1, last)], rows[min(i + 2, last)], rows[min(i + 3, last)]
        ra = rb = rc = rd = 0.0
        for j in range(len(flat)):
            ra += a[j] * flat[j]
            rb += b[j] * flat[j]
            rc += c[j] * flat[j]
            rd += d[j] * flat[j]
        for row, dot in enumerate((ra, rb, rc, rd)):
            dots[row] = 0  # past the end, the last row is repeated only to fill the group
            if i + row <= last:
                dots[row] = residual[i + row] = dot - target[i + row]
        ra, rb, rc, rd = dots[0], dots[1], dots[2], dots[3]
        for j in range(len(flat)):
            total[j] += ra * a[j] + rb * b[j] + rc * c[j] + rd * d[j]
