"""Products of factors. PyTorch's own float32 products round to TF32 if any code in the process has allowed that."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rankfold.kernels.gpu.jit import block_range, kernel, launch, load_rows, per_tile
from rankfold.kernels.gpu.runtime import empty

DEPTH = 16
"""The least inner dimension of `tl.dot`. Widths given to `times` and `grams` are multiples of it."""
_MOST_PARTS = 1024


def times(factor: Tensor, transform: Tensor) -> Tensor:
    """factor @ transform, in float32."""
    (n_rows, inner), width = factor.shape, transform.shape[1]
    out, lanes = empty(n_rows, width, dtype=factor.dtype), min(triton.next_power_of_2(width), 64)
    block = min(per_tile(DEPTH), 256)
    grid = triton.cdiv(n_rows, block), triton.cdiv(width, lanes)
    launch(_times, grid, factor, transform, out, n_rows, inner, width, block, lanes, DEPTH)
    return out


def grams(factor: Tensor, counts: Tensor) -> Tensor:
    """Σ z zᵀ above Σ count · z zᵀ over the rows z. Parts are summed in float32, and added in float64."""
    n_rows, width = factor.shape
    lanes = min(triton.next_power_of_2(width), 64)
    tiles, depth = triton.cdiv(width, lanes), min(per_tile(64), 256)
    span = max(triton.cdiv(n_rows * tiles**2, _MOST_PARTS * depth), 16) * depth
    parts = empty(triton.cdiv(n_rows, span), 2, width, width, dtype=factor.dtype)
    launch(_grams, (len(parts), tiles, tiles), factor, counts, parts, n_rows, span, width, lanes, depth, warps=8)
    return parts.sum(0, dtype=torch.float64)


def paired_dots(left: Tensor, right: Tensor, rows: Tensor, cols: Tensor) -> Tensor:
    """`(left @ right.T)[rows, cols]` for real factors, and vectors of positions already checked to be in range."""
    out, width = empty(len(rows), dtype=left.dtype), left.shape[1]
    lanes = triton.next_power_of_2(width)
    block = per_tile(max(lanes, 4), left.itemsize)
    launch(_paired_dots, (triton.cdiv(len(out), block),), left, right, rows, cols, out, len(out), width, lanes, block)
    return out


@kernel
def _times(
    factor: tl.tensor,
    transform: tl.tensor,
    out: tl.tensor,
    n_rows: tl.int64,
    INNER: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    rows, lanes = block_range(0, BLOCK)[:, None], block_range(1, LANES)[None, :]
    total = tl.zeros((BLOCK, LANES), tl.float32)
    for done in range(0, INNER, DEPTH):
        inner = done + tl.arange(0, DEPTH)
        a = tl.load(factor + rows * INNER + inner[None, :], rows < n_rows, 0.0)
        b = tl.load(transform + inner[:, None] * WIDTH + lanes, lanes < WIDTH, 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    tl.store(out + rows * WIDTH + lanes, total, (rows < n_rows) & (lanes < WIDTH))


@kernel
def _grams(
    factor: tl.tensor,
    counts: tl.tensor,
    parts: tl.tensor,
    n_rows: tl.int64,
    span: tl.int64,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    part, down, across = tl.program_id(0).to(tl.int64), block_range(1, LANES), block_range(2, LANES)[None, :]
    plain, weighted = tl.zeros((LANES, LANES), tl.float32), tl.zeros((LANES, LANES), tl.float32)
    for first in range(part * span, tl.minimum(part * span + span, n_rows), DEPTH):
        rows = (first + tl.arange(0, DEPTH).to(tl.int64))[:, None]
        a = tl.trans(tl.load(factor + rows * WIDTH + down[None, :], (rows < n_rows) & (down[None, :] < WIDTH), 0.0))
        b = tl.load(factor + rows * WIDTH + across, (rows < n_rows) & (across < WIDTH), 0.0)
        plain = tl.dot(a, b, plain, input_precision="ieee")
        weighted = tl.dot(a, b * tl.load(counts + rows, rows < n_rows, 0.0), weighted, input_precision="ieee")
    at, live = parts + (2 * part * WIDTH + down[:, None]) * WIDTH + across, (down[:, None] < WIDTH) & (across < WIDTH)
    tl.store(at, plain, live)
    tl.store(at + WIDTH * WIDTH, weighted, live)


@kernel
def _paired_dots(
    left: tl.tensor,
    right: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    out: tl.tensor,
    count: tl.int64,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pairs = block_range(0, BLOCK)
    live = pairs < count
    a = load_rows(left, tl.load(rows + pairs, live, 0).to(tl.int64), live, WIDTH, LANES)
    b = load_rows(right, tl.load(cols + pairs, live, 0).to(tl.int64), live, WIDTH, LANES)
    tl.store(out + pairs, tl.sum(a * b, 1), live)
