"""Robust regression's sums for any rank, over dense or sparse lines. The terms are `tukey`'s.

These kernels give no Gram matrix. Given a direction d for each line, they give its product Bᵀ(w B d) as `gradients`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rankfold.kernels.gpu.gather import Chunked, gather_rows, launch_chunks, read_chunks, read_entries, row_sums
from rankfold.kernels.gpu.jit import helper, kernel, launch, load_rows, per_tile, store_rows, trimmed
from rankfold.kernels.gpu.runtime import compiled_width, empty, zeros
from rankfold.kernels.gpu.tukey import (
    BINS,
    MOST_MARKS,
    TOTALS,
    Sums,
    Task,
    add_marks,
    cut_lines,
    no_marks,
    span_and_lines,
    store_histogram,
    weighed,
)


def dense_sums(matrix: Tensor, task: Task, factor: Tensor, direction: Tensor | None) -> Sums:
    """Of each row of a matrix with any strides."""
    basis, own, given = _by_rows(task, factor, direction)
    (n_lines, n_places), width = matrix.shape, basis.shape[1]
    lanes = triton.next_power_of_2(width)
    room = per_tile(max(lanes // 4, 1), basis.itemsize)  # half a tile for each of eight warps
    side = 1 << (room.bit_length() // 2)  # a nearly square tile uses whole cache sectors in either layout
    block, step = trimmed(side, n_lines), trimmed(room // side, n_places)
    blocks = triton.cdiv(n_lines, block)
    spans, span = cut_lines(n_places, blocks, step, MOST_MARKS)
    outputs = _outputs(spans * n_lines, basis, direction)
    operands = task.line_gain, task.place_gain, basis, own, given, *outputs
    sizes = n_lines, n_places, span, int(direction is not None), width, lanes, block, step
    launch(_dense, (blocks * spans,), matrix, *matrix.stride(), *operands, *sizes, warps=8)
    return _by_columns(task, *(part.view(spans, n_lines, part.shape[1]).sum(0, dtype=part.dtype) for part in outputs))


def sparse_sums(entries: Chunked, task: Task, factor: Tensor, direction: Tensor | None) -> Sums:
    """Of lines of stored entries."""
    basis, own, given = _by_rows(task, factor, direction)
    outputs = _outputs(len(entries.chunks), basis, direction)
    operands = entries.values, task.line_gain, task.place_gain, given, *outputs, int(direction is not None)
    launch_chunks(_sparse, entries, own, basis, *operands, tiles=4)
    return _by_columns(task, *(row_sums(entries, part) if part.numel() else part for part in outputs))


def _by_rows(task: Task, factor: Tensor, direction: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    def padded(matrix: Tensor) -> Tensor:
        wider = zeros(matrix.shape[1], compiled_width(max(len(task.basis), 16)), dtype=task.dtype)
        wider[:, : len(matrix)] = matrix.T
        return wider

    own = padded(factor)
    return padded(task.basis), own, own if direction is None else padded(direction)


def _outputs(n_slots: int, basis: Tensor, direction: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    n_totals, n_bins = (TOTALS.value, BINS.value) if direction is None else (0, 0)
    totals, gradients = (empty(n_slots, size, dtype=basis.dtype) for size in (n_totals, basis.shape[1]))
    return totals, gradients, empty(n_slots, n_bins, dtype=torch.int32)


def _by_columns(task: Task, totals: Tensor, gradients: Tensor, below: Tensor) -> Sums:
    return Sums(totals.T.double(), gradients.T[: len(task.basis)].double(), below.T)


@helper
def _add_tile(
    running: tl.tuple, cells: tl.tensor, basis: tl.tensor, z: tl.tensor, d: tl.tensor, bends: tl.tensor
) -> tl.tuple:
    """`cells` is lines × places; the basis, z and d broadcast to lines × places × lanes."""
    weights, squares, energy, gradients, planes = running
    r, w, mark = weighed(cells, tl.sum(basis * z, 2))
    score = w * r
    if bends != 0:
        score = w * tl.sum(basis * d, 2)
    gradients += score[:, :, None] * basis
    return weights + w, squares + score * r, energy + score * score, gradients, add_marks(planes, (mark,))


@helper
def _nothing_yet(dtype: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    zero = tl.zeros((BLOCK, STEP), dtype)
    return zero, zero, zero, tl.zeros((BLOCK, STEP, LANES), dtype), no_marks(BLOCK, STEP)


@helper
def _store(
    running: tl.tuple,
    outputs: tl.tuple,
    slots: tl.tensor,
    live: tl.tensor,
    bends: tl.tensor,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    totals, gradients, below = outputs
    store_rows(gradients, slots, live, tl.sum(running[3], 1), WIDTH, LANES)
    if bends == 0:
        for which in tl.static_range(TOTALS):
            tl.store(totals + TOTALS * slots + which, tl.sum(running[which], 1), live)
        store_histogram(running[4], below + BINS * slots, 1, live)


@kernel
def _dense(
    matrix: tl.tensor,
    line_stride: tl.int64,
    place_stride: tl.int64,
    line_gain: tl.tensor,
    place_gain: tl.tensor,
    basis: tl.tensor,
    factor: tl.tensor,
    direction: tl.tensor,
    totals: tl.tensor,
    gradients: tl.tensor,
    below: tl.tensor,
    n_lines: tl.int64,
    n_places: tl.int64,
    span: tl.int64,
    bends: tl.int64,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    part, lines = span_and_lines(n_lines, BLOCK)
    exists = lines < n_lines
    z = load_rows(factor, lines, exists, WIDTH, LANES)[:, None, :]
    d = load_rows(direction, lines, exists, WIDTH, LANES)[:, None, :]
    gain, running = tl.load(line_gain + lines, exists, 0.0)[:, None], _nothing_yet(z.dtype, BLOCK, STEP, LANES)
    for first in range(part * span, tl.minimum(part * span + span, n_places), STEP):
        places = (first + tl.arange(0, STEP).to(tl.int64))[None, :]
        live = exists[:, None] & (places < n_places)
        values = tl.load(matrix + lines[:, None] * line_stride + places * place_stride, live, 0)
        cells = values.to(gain.dtype) * gain * tl.load(place_gain + places, places < n_places, float("nan"))
        running = _add_tile(running, cells, gather_rows(basis, tl.where(live, places, -1), WIDTH, LANES), z, d, bends)
    _store(running, (totals, gradients, below), part * n_lines + lines, exists, bends, WIDTH, LANES)


@kernel
def _sparse(
    chunks: tl.tensor,
    index: tl.tensor,
    factor: tl.tensor,
    basis: tl.tensor,
    values: tl.tensor,
    line_gain: tl.tensor,
    place_gain: tl.tensor,
    direction: tl.tensor,
    totals: tl.tensor,
    gradients: tl.tensor,
    below: tl.tensor,
    bends: tl.int64,
    count: tl.int64,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    first, length, lines, slots = read_chunks(chunks, count, BLOCK)
    z = load_rows(factor, lines, length > 0, WIDTH, LANES)[:, None, :]
    d = load_rows(direction, lines, length > 0, WIDTH, LANES)[:, None, :]
    gain, running = tl.load(line_gain + lines, length > 0, 0.0)[:, None], _nothing_yet(z.dtype, BLOCK, STEP, LANES)
    ahead = read_entries(index, first, length, 0, -1, STEP)
    for done in range(0, tl.max(length), STEP):
        places, ahead = ahead, read_entries(index, first, length, done + STEP, -1, STEP)
        cells = read_entries(values, first, length, done, 0.0, STEP).to(gain.dtype) * gain
        cells *= tl.load(place_gain + places, places >= 0, float("nan"))
        running = _add_tile(running, cells, gather_rows(basis, places, WIDTH, LANES), z, d, bends)
    _store(running, (totals, gradients, below), slots, length > 0, bends, WIDTH, LANES)
