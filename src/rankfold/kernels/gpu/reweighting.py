"""The sums over cells that robust regression needs (`kernels.reweighting`), for dense and for sparse lines.

A cell is its value times its line's and its place's gain, in units of the line's window. Its residual r from the
line's factor z has the weight w = max(0, 1 − r²)². Residuals are never stored: each pass works them out afresh.
With B the basis at a line's places, and x the line's row of `given`, a pass gives one of

    PULL    Bᵀ(w r), and the totals Σ w, Σ w r² and Σ (w r)²
    BEND    Bᵀ(w B x)
    COUNT   for each element of x, the cells whose r² is below it.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rankfold.kernels import reweighting
from rankfold.kernels.gpu.gather import Chunked, gather_rows, launch_chunks, read_chunks, read_entries, row_sums
from rankfold.kernels.gpu.jit import block_range, helper, kernel, launch, load_rows, per_tile, store_rows
from rankfold.kernels.gpu.runtime import empty

PULL, BEND, COUNT = map(tl.constexpr, range(3))
_FAR = tl.constexpr(reweighting.FAR)
_TOTALS = tl.constexpr(3)
_PROGRAMS = 4096  # enough to fill a GPU; lines are cut into spans only to reach this many


class Pass(NamedTuple):
    """The gains are float64. The rest have one width, and their dtype sets the precision."""

    line_gain: Tensor
    place_gain: Tensor
    basis: Tensor
    factor: Tensor
    given: Tensor


def dense_sums(matrix: Tensor, mode: tl.constexpr, task: Pass) -> tuple[Tensor, Tensor | None]:
    """The sums of each row of a matrix with any strides and NaN in its gaps, and the totals if there are any."""
    (n_lines, n_places), width = matrix.shape, task.basis.shape[1]
    lanes = triton.next_power_of_2(width)
    room = per_tile(max(lanes // 4, 1), task.basis.itemsize)  # half a tile for each of eight warps
    side_by_side = matrix.stride(0) < matrix.stride(1)  # then a tile needs many lines to use whole cache sectors
    most_lines, most_places = map(triton.next_power_of_2, matrix.shape)
    step = min(room // min(room, most_lines, 32 if side_by_side else 4), most_places)
    block = min(room // step, most_lines)
    blocks = triton.cdiv(n_lines, block)
    span = step * max(triton.cdiv(n_places, step * triton.cdiv(_PROGRAMS, blocks)), 8)
    spans = triton.cdiv(n_places, span)
    sums, totals = (empty(spans, n_lines, size, dtype=task.basis.dtype) for size in (width, _TOTALS.value))
    sizes = n_lines, n_places, span, mode, width, lanes, block, step
    launch(_dense, (blocks, spans), matrix, *matrix.stride(), *task, sums, totals, *sizes, warps=8)
    return sums.sum(0), totals.sum(0) if mode == PULL else None


def sparse_sums(entries: Chunked, mode: tl.constexpr, task: Pass) -> tuple[Tensor, Tensor | None]:
    """The same for lines of stored entries."""
    line_gain, place_gain, basis, factor, given = task
    sums, totals = (empty(len(entries.chunks), size, dtype=basis.dtype) for size in (basis.shape[1], _TOTALS.value))
    launch_chunks(
        _sparse, entries, factor, basis, entries.values, line_gain, place_gain, given, sums, totals, mode, tiles=2
    )
    return row_sums(entries, sums), row_sums(entries, totals) if mode == PULL else None


@helper
def _add_tile(
    running: tl.tuple,
    cells: tl.tensor,
    live: tl.tensor,
    basis: tl.tensor,
    z: tl.tensor,
    x: tl.tensor,
    MODE: tl.constexpr,
) -> tl.tuple:
    """`cells` is float64, lines × places; the basis, z and x broadcast to lines × places × lanes."""
    sums, weights, squares, energy = running
    r = tl.where(live & (tl.abs(cells) < _FAR), cells, _FAR).to(z.dtype) - tl.sum(basis * z, 2)
    root = tl.maximum(1 - r * r, 0.0)
    w = root * root
    if MODE == COUNT:
        sums += ((r * r)[:, :, None] < x).to(z.dtype)
    elif MODE == BEND:
        sums += (w * tl.sum(basis * x, 2))[:, :, None] * basis
    else:
        score = w * r
        sums += score[:, :, None] * basis
        weights, squares, energy = weights + w, squares + score * r, energy + score * score
    return sums, weights, squares, energy


@helper
def _nothing_yet(dtype: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    zero = tl.zeros((BLOCK, STEP), dtype)
    return tl.zeros((BLOCK, STEP, LANES), dtype), zero, zero, zero


@helper
def _store(
    running: tl.tuple,
    sums: tl.tensor,
    totals: tl.tensor,
    slots: tl.tensor,
    live: tl.tensor,
    MODE: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    store_rows(sums, slots, live, tl.sum(running[0], 1), WIDTH, LANES)
    if MODE == PULL:
        for which in tl.static_range(_TOTALS):
            tl.store(totals + _TOTALS * slots + which, tl.sum(running[which + 1], 1), live)


@kernel
def _dense(
    matrix: tl.tensor,
    line_stride: tl.tensor,
    place_stride: tl.tensor,
    line_gain: tl.tensor,
    place_gain: tl.tensor,
    basis: tl.tensor,
    factor: tl.tensor,
    given: tl.tensor,
    sums: tl.tensor,
    totals: tl.tensor,
    n_lines: tl.int64,
    n_places: tl.int64,
    span: tl.int64,
    MODE: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    lines, part = block_range(0, BLOCK), tl.program_id(1).to(tl.int64)
    exists = lines < n_lines
    z = load_rows(factor, lines, exists, WIDTH, LANES)[:, None, :]
    x = load_rows(given, lines, exists, WIDTH, LANES)[:, None, :]
    gain, running = tl.load(line_gain + lines, exists, 0.0)[:, None], _nothing_yet(z.dtype, BLOCK, STEP, LANES)
    for first in range(part * span, tl.minimum(part * span + span, n_places), STEP):
        places = (first + tl.arange(0, STEP).to(tl.int64))[None, :]
        live = exists[:, None] & (places < n_places)
        values = tl.load(matrix + lines[:, None] * line_stride + places * place_stride, live, 0)
        cells = values.to(tl.float64) * gain * tl.load(place_gain + places, places < n_places, 0.0)
        loadings = gather_rows(basis, tl.where(places < n_places, places, -1), WIDTH, LANES)
        running = _add_tile(running, cells, live, loadings, z, x, MODE)
    _store(running, sums, totals, part * n_lines + lines, exists, MODE, WIDTH, LANES)


@kernel
def _sparse(
    chunks: tl.tensor,
    index: tl.tensor,
    factor: tl.tensor,
    basis: tl.tensor,
    values: tl.tensor,
    line_gain: tl.tensor,
    place_gain: tl.tensor,
    given: tl.tensor,
    sums: tl.tensor,
    totals: tl.tensor,
    MODE: tl.constexpr,
    count: tl.int64,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    first, length, lines, slots = read_chunks(chunks, count, BLOCK)
    z = load_rows(factor, lines, length > 0, WIDTH, LANES)[:, None, :]
    x = load_rows(given, lines, length > 0, WIDTH, LANES)[:, None, :]
    gain, running = tl.load(line_gain + lines, length > 0, 0.0)[:, None], _nothing_yet(z.dtype, BLOCK, STEP, LANES)
    ahead = read_entries(index, first, length, 0, -1, STEP)
    for done in range(0, tl.max(length), STEP):
        places, ahead = ahead, read_entries(index, first, length, done + STEP, -1, STEP)
        cells = read_entries(values, first, length, done, 0.0, STEP).to(tl.float64) * gain
        cells *= tl.load(place_gain + places, places >= 0, 0.0)
        running = _add_tile(running, cells, places >= 0, gather_rows(basis, places, WIDTH, LANES), z, x, MODE)
    _store(running, sums, totals, slots, length > 0, MODE, WIDTH, LANES)
