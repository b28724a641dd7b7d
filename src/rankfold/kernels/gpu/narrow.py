"""All that robust regression of a low rank needs of a dense matrix, from one read of it. The terms are `tukey`'s.

A tile is BLOCK lines × STEP places. Each of its elements keeps its own sums in registers until the end of a span.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rankfold.kernels.gpu.jit import helper, kernel, launch, per_tile
from rankfold.kernels.gpu.runtime import empty
from rankfold.kernels.gpu.tukey import (
    BINS,
    MOST_MARKS,
    PLANES,
    TOTALS,
    Sums,
    Task,
    add_marks,
    cut_lines,
    no_marks,
    repeated,
    span_and_lines,
    store_histogram,
    weighed,
)

_SUM_REGISTERS = 96  # of a thread's 255
_SHORT, _MANY = 256, 128  # places in a line, and lines
_AT_ONCE = tl.constexpr(4)  # tiles


def is_narrow(task: Task, rank: int) -> bool:
    """Up to rank 10 in float32 and 6 in float64, with as many probes."""
    return _registers_each(task, rank) <= _SUM_REGISTERS


def narrow_sums(matrix: Tensor, task: Task, factor: Tensor, wanted: Tensor) -> Sums:
    """Of each row of a matrix with any strides. A block of rows of which none is `wanted` is not read."""
    (n_lines, n_places), rank, width = matrix.shape, len(factor), len(task.basis)
    n_plain = TOTALS.value + width
    block, step = _tile(matrix, _registers_each(task, rank))
    blocks = triton.cdiv(n_lines, block)
    spans, span = cut_lines(n_places, blocks, _AT_ONCE.value * step, MOST_MARKS // _AT_ONCE.value)
    sums = empty(spans, n_plain + rank**2, n_lines, dtype=task.dtype)
    below = empty(spans, BINS.value, n_lines, dtype=torch.int32)
    operands = task.line_gain, task.place_gain, *(x.to(task.dtype).contiguous() for x in (task.basis, factor)), wanted
    sizes = n_lines, n_places, span, rank, width, block, step
    launch(_narrow, (blocks * spans,), matrix, *matrix.stride(), *operands, sums, below, *sizes)
    totals, gradients, gram = sums.sum(0).double().tensor_split((TOTALS.value, n_plain))
    return Sums(totals, gradients, below.sum(0, dtype=torch.int32), gram.view(rank, rank, n_lines))


def _registers_each(task: Task, rank: int) -> int:
    return (TOTALS.value + len(task.basis) + rank * (rank + 1) // 2) * task.dtype.itemsize // 4 + PLANES.value


def _tile(matrix: Tensor, registers_each: int) -> tuple[int, int]:
    """BLOCK and STEP: one, two or four elements for each thread. The choices are few, since each is compiled."""
    size = per_tile(next((share for share in (2, 4) if 8 * registers_each <= share * _SUM_REGISTERS), 8))
    most_lines, most_places = (max(triton.next_power_of_2(length), 16) for length in matrix.shape)
    side_by_side = matrix.stride(0) < matrix.stride(1) and len(matrix) >= _MANY
    step = max(4 if side_by_side or matrix.shape[1] < _SHORT else 32, min(size // most_lines, most_places // 4))
    return min(size // step, most_lines), step


@helper
def _load_each(array: tl.tensor, pitch: tl.tensor, at: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """These elements of each of COUNT rows, which are `pitch` long."""
    rows: tl.tuple = ()
    for row in tl.static_range(COUNT):
        rows += (tl.load(array + row * pitch + at, at < pitch, 0.0),)
    return rows


@helper
def _add_terms(sums: tl.tuple, r: tl.tensor, w: tl.tensor, basis: tl.tuple, RANK: tl.constexpr) -> tl.tuple:
    """The totals, the gradients, and the lower triangle of the Gram matrix."""
    score = w * r
    terms: tl.tuple = (w, score * r, score * score)
    for column in tl.static_range(len(basis)):
        terms += (score * basis[column],)
    for row in tl.static_range(RANK):
        for column in tl.static_range(row + 1):
            terms += (w * basis[row] * basis[column],)
    added: tl.tuple = ()
    for which in tl.static_range(len(sums)):
        added += (sums[which] + terms[which],)
    return added


@kernel
def _narrow(
    matrix: tl.tensor,
    line_stride: tl.tensor,
    place_stride: tl.tensor,
    line_gain: tl.tensor,
    place_gain: tl.tensor,
    basis: tl.tensor,
    factor: tl.tensor,
    wanted: tl.tensor,
    out: tl.tensor,
    below: tl.tensor,
    n_lines: tl.tensor,  # loads are wide only if the compiler is told that these three are multiples of 16
    n_places: tl.tensor,
    span: tl.tensor,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    n_lines, n_places = tl.cast(n_lines, tl.int64), tl.cast(n_places, tl.int64)
    part, lines = span_and_lines(n_lines, BLOCK)
    exists = lines < n_lines
    z, gain = _load_each(factor, n_lines, lines[:, None], RANK), tl.load(line_gain + lines, exists, 0.0)[:, None]
    zero = tl.zeros((BLOCK, STEP), out.dtype.element_ty)
    sums, planes = repeated(zero, TOTALS + WIDTH + RANK * (RANK + 1) // 2), no_marks(BLOCK, STEP)
    length = tl.minimum(span, n_places - part * span) * tl.max(tl.load(wanted + lines, exists, 0).to(tl.int32))
    for done in range(0, length, _AT_ONCE * STEP):
        marks: tl.tuple = ()
        for tile in tl.static_range(_AT_ONCE):
            places = (part * span + done + tile * STEP + tl.arange(0, STEP))[None, :]
            live = places < n_places
            values = tl.load(matrix + lines[:, None] * line_stride + places * place_stride, exists[:, None] & live, 0)
            cells = values.to(gain.dtype) * gain * tl.load(place_gain + places, live, float("nan"))
            loadings, fitted = _load_each(basis, n_places, places, WIDTH), zero
            for column in tl.static_range(RANK):
                fitted += z[column] * loadings[column]
            r, w, mark = weighed(cells, fitted)
            sums = _add_terms(sums, r, w, loadings, RANK)
            marks += (mark,)
        planes = add_marks(planes, marks)
    out += part * (TOTALS + WIDTH + RANK * RANK) * n_lines + lines
    for which in tl.static_range(TOTALS + WIDTH):
        tl.store(out + which * n_lines, tl.sum(sums[which], 1), exists)
    for row in tl.static_range(RANK):
        for column in tl.static_range(row + 1):
            pair = tl.sum(sums[TOTALS + WIDTH + row * (row + 1) // 2 + column], 1)
            tl.store(out + (TOTALS + WIDTH + row * RANK + column) * n_lines, pair, exists)
            tl.store(out + (TOTALS + WIDTH + column * RANK + row) * n_lines, pair, exists)
    store_histogram(planes, below + part * BINS * n_lines + lines, n_lines, exists)
