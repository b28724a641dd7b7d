"""The passes over entries. Each reads a chunk of one row's entries and the other factor's rows that they point to.

A chunk's sums go to its own slot, and a row's slots are consecutive, so `add_slots` can add them in order. A warp
takes BLOCK chunks and STEP entries of each at a time. It reads their indices a turn ahead, so that no gather
waits for one. The precision is that of the factors.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rankfold.kernels.gpu.jit import block_range, helper, kernel, launch, load_rows, per_tile, store_rows
from rankfold.kernels.gpu.runtime import empty

_REGISTERS = 128  # with no limit named, the assembler saves registers by waiting for each gather before the next


class Chunked(NamedTuple):
    """Entries sorted by row, and cut into chunks."""

    index: Tensor
    """int32: each entry's row in the other factor."""
    values: Tensor
    chunks: Tensor
    """int64, in the order of launching: a chunk's first entry, length, row and slot."""
    slots: Tensor
    """int64: row i has the slots from `slots[i]` to `slots[i + 1]`."""
    weights: Tensor | None = None


def chunk_gradients(entries: Chunked, own: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    """By slot, for a row z with entries y at rows F of `other`: Fᵀ W (y − F z) and the weighted squares."""
    count = len(entries.chunks)
    gradients, squares = empty(count, own.shape[1], dtype=own.dtype), empty(count, dtype=own.dtype)
    launch_chunks(_gradient, entries, own, other, entries.values, gradients, squares, *_weights(entries))
    return gradients, squares


def chunk_curvatures(entries: Chunked, direction: Tensor, other: Tensor) -> Tensor:
    """By slot: (F d)ᵀ W (F d)."""
    curvatures = empty(len(entries.chunks), dtype=direction.dtype)
    launch_chunks(_curvature, entries, direction, other, curvatures, *_weights(entries))
    return curvatures


def residuals(entries: Chunked, own: Tensor, other: Tensor) -> Tensor:
    """By entry: y − F z."""
    out = empty(len(entries.values), dtype=own.dtype)
    launch_chunks(_residual, entries, own, other, entries.values, out)
    return out


def line_sums(entries: Chunked, own: Tensor, other: Tensor, d_own: Tensor, d_other: Tensor) -> Tensor:
    """The coefficients of ‖y − (own + t d_own)(other + t d_other)ᵀ‖² at the entries, t⁰ first."""
    sums = empty(len(entries.chunks), 5, dtype=own.dtype)
    launch_chunks(_line, entries, own, other, entries.values, d_own, d_other, sums, tiles=4)
    return sums.sum(0)


def row_sums(entries: Chunked, gradients: Tensor) -> Tensor:
    """From slots to rows."""
    n_rows, width = len(entries.slots) - 1, gradients.shape[1]
    out = empty(n_rows, width, dtype=gradients.dtype)
    launch_rows(_row_sums, out, entries.slots, gradients)
    return out


def row_totals(entries: Chunked) -> Tensor:
    """Each row's sum of weights: its curvature, were both factors a column of ones."""
    n_rows, like = len(entries.slots) - 1, entries.values
    by_slot = chunk_curvatures(entries._replace(index=entries.index * 0), like.new_ones(n_rows, 1), like.new_ones(1, 1))
    return row_sums(entries, by_slot[:, None])[:, 0]


def _weights(entries: Chunked) -> tuple[Tensor, bool]:
    """A kernel is compiled with weights or without, and then never reads the tensor."""
    return (entries.values, False) if entries.weights is None else (entries.weights, True)


def launch_rows(function: Any, factor: Tensor, *arguments: Any) -> None:
    """Run `function(factor, *arguments, n_rows, WIDTH, LANES, BLOCK)` on every block of rows."""
    n_rows, width = factor.shape
    lanes = triton.next_power_of_2(width)
    block = per_tile(max(lanes, 4), factor.itemsize)
    launch(function, (triton.cdiv(n_rows, block),), factor, *arguments, n_rows, width, lanes, block)


def launch_chunks(function: Any, entries: Chunked, own: Tensor, other: Tensor, *arguments: Any, tiles: int = 1) -> None:
    count, width = len(entries.chunks), own.shape[1]
    lanes = triton.next_power_of_2(width)
    room = per_tile(tiles * max(lanes, 8), own.itemsize)
    # Short rows share a tile, of half the size, since each of them also needs registers for its own factor.
    step, room = (4, room // 2) if len(entries.index) < 8 * count and room > 4 else (min(room, 32), room)
    grid = (triton.cdiv(count, room // step),)
    sizes = count, width, lanes, room // step, step
    launch(function, grid, entries.chunks, entries.index, own, other, *arguments, *sizes, warps=1, registers=_REGISTERS)


@helper
def add_slots(
    slots: tl.tensor, sums: tl.tensor, rows: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """For each of `rows`, its slots' rows of `sums`, added in order."""
    first = tl.load(slots + rows, live, 0)
    count = (tl.load(slots + rows + 1, live, 0) - first).to(tl.int32)
    total = load_rows(sums, first, count > 0, WIDTH, LANES)
    for done in range(1, tl.max(count), 4):
        for more in tl.static_range(4):  # four loads in flight, for the rows with hundreds of chunks
            total += load_rows(sums, first + done + more, done + more < count, WIDTH, LANES)
    return total


@helper
def read_chunks(chunks: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """This program's chunks: first entry, length (0 past the last chunk), row and slot."""
    numbers = block_range(0, BLOCK)
    at, live = chunks + 4 * numbers, numbers < count
    return (
        tl.load(at, live, 0),
        tl.load(at + 1, live, 0).to(tl.int32),
        tl.load(at + 2, live, 0),
        tl.load(at + 3, live, 0),
    )


@helper
def read_entries(
    array: tl.tensor, first: tl.tensor, length: tl.tensor, done: tl.tensor, beyond: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """BLOCK × STEP: the next entries' indices or values, and `beyond` past the end of a chunk."""
    steps = done + tl.arange(0, STEP)[None, :]
    return tl.load(array + first[:, None] + steps, steps < length[:, None], beyond)


@helper
def gather_rows(other: tl.tensor, targets: tl.tensor, WIDTH: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """BLOCK × STEP × LANES: these rows of a factor, and zeros for row −1."""
    rows, lanes = targets[:, :, None], tl.arange(0, LANES)[None, None, :]
    return tl.load(other + rows.to(tl.int64) * WIDTH + lanes, (rows >= 0) & (lanes < WIDTH), 0.0)


@kernel
def _gradient(
    chunks: tl.tensor,
    index: tl.tensor,
    own: tl.tensor,
    other: tl.tensor,
    values: tl.tensor,
    gradients: tl.tensor,
    squares: tl.tensor,
    weights: tl.tensor,
    WEIGHTED: tl.constexpr,
    count: tl.int64,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    first, length, rows, slots = read_chunks(chunks, count, BLOCK)
    z = load_rows(own, rows, length > 0, WIDTH, LANES)[:, None, :]
    gradient, square = tl.zeros((BLOCK, LANES), z.dtype), tl.zeros((BLOCK, STEP), z.dtype)
    ahead = read_entries(index, first, length, 0, -1, STEP)
    for done in range(0, tl.max(length), STEP):
        targets, ahead = ahead, read_entries(index, first, length, done + STEP, -1, STEP)
        gathered = gather_rows(other, targets, WIDTH, LANES)
        residual = read_entries(values, first, length, done, 0.0, STEP) - tl.sum(gathered * z, 2)
        weighted = residual * read_entries(weights, first, length, done, 0.0, STEP) if WEIGHTED else residual
        gradient += tl.sum(weighted[:, :, None] * gathered, 1)
        square += weighted * residual
    store_rows(gradients, slots, length > 0, gradient, WIDTH, LANES)
    tl.store(squares + slots, tl.sum(square, 1), length > 0)


@kernel
def _curvature(
    chunks: tl.tensor,
    index: tl.tensor,
    direction: tl.tensor,
    other: tl.tensor,
    curvatures: tl.tensor,
    weights: tl.tensor,
    WEIGHTED: tl.constexpr,
    count: tl.int64,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    first, length, rows, slots = read_chunks(chunks, count, BLOCK)
    d = load_rows(direction, rows, length > 0, WIDTH, LANES)[:, None, :]
    square = tl.zeros((BLOCK, STEP), d.dtype)
    ahead = read_entries(index, first, length, 0, -1, STEP)
    for done in range(0, tl.max(length), STEP):
        targets, ahead = ahead, read_entries(index, first, length, done + STEP, -1, STEP)
        change = tl.sum(gather_rows(other, targets, WIDTH, LANES) * d, 2)
        weighted = change * read_entries(weights, first, length, done, 0.0, STEP) if WEIGHTED else change
        square += weighted * change
    tl.store(curvatures + slots, tl.sum(square, 1), length > 0)


@kernel
def _residual(
    chunks: tl.tensor,
    index: tl.tensor,
    own: tl.tensor,
    other: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    count: tl.int64,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    first, length, rows, _ = read_chunks(chunks, count, BLOCK)
    z = load_rows(own, rows, length > 0, WIDTH, LANES)[:, None, :]
    ahead = read_entries(index, first, length, 0, -1, STEP)
    for done in range(0, tl.max(length), STEP):
        targets, ahead = ahead, read_entries(index, first, length, done + STEP, -1, STEP)
        fitted = tl.sum(gather_rows(other, targets, WIDTH, LANES) * z, 2)
        steps = done + tl.arange(0, STEP)[None, :]
        residual = read_entries(values, first, length, done, 0.0, STEP) - fitted
        tl.store(out + first[:, None] + steps, residual, steps < length[:, None])


@kernel
def _line(
    chunks: tl.tensor,
    index: tl.tensor,
    own: tl.tensor,
    other: tl.tensor,
    values: tl.tensor,
    d_own: tl.tensor,
    d_other: tl.tensor,
    sums: tl.tensor,
    count: tl.int64,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    first, length, rows, slots = read_chunks(chunks, count, BLOCK)
    z = load_rows(own, rows, length > 0, WIDTH, LANES)[:, None, :]
    dz = load_rows(d_own, rows, length > 0, WIDTH, LANES)[:, None, :]
    c0 = tl.zeros((BLOCK, STEP), z.dtype)
    c1, c2, c3, c4 = c0, c0, c0, c0
    ahead = read_entries(index, first, length, 0, -1, STEP)
    for done in range(0, tl.max(length), STEP):
        targets, ahead = ahead, read_entries(index, first, length, done + STEP, -1, STEP)
        f, df = gather_rows(other, targets, WIDTH, LANES), gather_rows(d_other, targets, WIDTH, LANES)
        e = read_entries(values, first, length, done, 0.0, STEP) - tl.sum(f * z, 2)
        b, c = tl.sum(f * dz + df * z, 2), tl.sum(df * dz, 2)  # the residual is e − b t − c t²
        c0, c1, c2, c3, c4 = c0 + e * e, c1 - 2 * e * b, c2 + b * b - 2 * e * c, c3 + 2 * b * c, c4 + c * c
    coefficients = c0, c1, c2, c3, c4
    for power in tl.static_range(5):
        tl.store(sums + 5 * slots + power, tl.sum(coefficients[power], 1), length > 0)


@kernel
def _row_sums(
    out: tl.tensor,
    slots: tl.tensor,
    sums: tl.tensor,
    n_rows: tl.int64,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = block_range(0, BLOCK)
    store_rows(out, rows, rows < n_rows, add_slots(slots, sums, rows, rows < n_rows, WIDTH, LANES), WIDTH, LANES)
