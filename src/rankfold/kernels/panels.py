"""A real stack of matrices multiplied by two bases, Aᵢ V and Aᵢᵀ U for every i, in one single-precision pass.

BLAS is slow at such thin products. Here a panel interleaves sixteen matrices, one to a vector lane, so that both
products are plain multiply-adds whatever the shape.
"""

import numpy as np

from rankfold.arrays import Array
from rankfold.kernels.jit import helper, kernel
from rankfold.kernels.lanes import aligned_zeros, load, store, zeros
from rankfold.kernels.stack import row_blocks
from rankfold.kernels.threads import map_blocks

PANEL = 16  # float32 lanes in a vector


def as_panels(matrices: Array, factor: float) -> Array:
    """`factor * matrices` as float32 of shape (panels, n1, n2, PANEL), the last panel filled up with zeros."""
    count = -(-len(matrices) // PANEL)
    panels = aligned_zeros((count, *matrices.shape[1:], PANEL), np.float32)
    rows, flat = matrices.reshape(len(matrices), -1), panels.reshape(count, -1, PANEL)
    map_blocks(lambda block: _interleave(rows, factor, block.start, block.stop, flat), row_blocks(flat))
    return panels


def panel_products(panels: Array, u: Array, v: Array) -> Array:
    """Column i is Aᵢ V above Aᵢᵀ U, flattened: shape ((n1 + n2) k, panels × PANEL)."""
    out = aligned_zeros((u.size + v.size, len(panels) * PANEL), np.float32)
    u, v = np.ascontiguousarray(u, np.float32), np.ascontiguousarray(v, np.float32)
    map_blocks(lambda block: _products(panels, u, v, block.start, block.stop, out), row_blocks(panels))
    return out


@kernel
def _interleave(rows: Array, factor: float, first: int, stop: int, panels: Array) -> None:
    for panel in range(first, stop):
        source, target = rows[panel * PANEL : (panel + 1) * PANEL], panels[panel]
        for begin in range(0, rows.shape[1], 256):  # a stretch of the target that stays in the first cache
            piece = target[begin : begin + 256]
            for lane in range(len(source)):
                row = source[lane, begin : begin + 256]
                for cell in range(len(row)):
                    piece[cell, lane] = factor * row[cell]


@kernel
def _products(panels: Array, u: Array, v: Array, first: int, stop: int, out: Array) -> None:
    _, n1, n2, _ = panels.shape
    width, pitch = u.shape[1], out.shape[1]
    for panel in range(first, stop):
        for line in range(n1 + n2):  # the rows of the matrices, then their columns
            is_row = line < n1
            basis, stride = (v, PANEL) if is_row else (u, n2 * PANEL)
            source = (panel * n1 * n2 + (line * n2 if is_row else line - n1)) * PANEL
            for column in range(0, width, 5):
                target, left = (line * width + column) * pitch + panel * PANEL, width - column
                if left >= 5:
                    _contract(panels, source, stride, basis, column, 5, out, target)
                elif left == 4:
                    _contract(panels, source, stride, basis, column, 4, out, target)
                elif left == 3:
                    _contract(panels, source, stride, basis, column, 3, out, target)
                elif left == 2:
                    _contract(panels, source, stride, basis, column, 2, out, target)
                else:
                    _contract(panels, source, stride, basis, column, 1, out, target)


@helper
def _contract(
    panels: Array, source: int, stride: int, basis: Array, column: int, count: int, out: Array, target: int
) -> None:
    """A line of a panel against `count` columns of a basis. Inlined with a constant count, sums stay in registers."""
    a = b = c = d = e = zeros(panels)
    for i in range(len(basis)):
        cells, weights = load(panels, source + i * stride), basis[i, column:]
        a = a + cells * weights[0]
        b = b + cells * weights[1] if count > 1 else b
        c = c + cells * weights[2] if count > 2 else c
        d = d + cells * weights[3] if count > 3 else d
        e = e + cells * weights[4] if count > 4 else e
    for offset, total in enumerate((a, b, c, d, e)):
        if offset < count:
            store(out, target + offset * out.shape[1], total)
