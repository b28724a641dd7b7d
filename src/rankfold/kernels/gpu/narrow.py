"""All that robust regression of a low rank needs of a dense matrix, from one read of it. The terms are `tukey`'s.

A tile is BLOCK lines × STEP places. Each of its elements keeps its own sums in registers until the end of a span.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rankfold.kernels.gpu.jit import helper, kernel, launch, per_tile, trimmed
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

LARGE = 1 << 24  # cells. A smaller matrix is read in microseconds by `wide`, which one compilation serves at any rank
_SUM_REGISTERS = 96  # of a thread's 255
_SHORT, _MANY = 256, 128  # places in a line, and lines
_AT_ONCE = tl.constexpr(4)  # tiles


def is_narrow(task: Task, rank: int) -> bool:
    """Whether the matrix is worth compiling for, and its sums fit: up to rank 10 in float32 and 7 in float64."""
    is_large = len(task.line_gain) * len(task.place_gain) >= LARGE
    return is_large and _registers_each(*_compiled(rank, len(task.basis)), task.dtype) <= _SUM_REGISTERS


def narrow_sums(matrix: Tensor, task: Task, factor: Tensor, wanted: Tensor) -> Sums:
    """Of each row of a matrix with any strides. A block of rows of which none is `wanted` is not read."""
    (n_lines, n_places), (rank, width) = matrix.shape, _compiled(len(factor), len(task.basis))
    block, step = _tile(matrix, _registers_each(rank, width, task.dtype))
    blocks = triton.cdiv(n_lines, block)
    spans, span = cut_lines(n_places, blocks, _AT_ONCE.value * step, MOST_MARKS // _AT_ONCE.value)
    sums = empty(spans, TOTALS.value + width + rank**2, n_lines, dtype=task.dtype)
    below = empty(spans, BINS.value, n_lines, dtype=torch.int32)
    operands = task.line_gain, task.place_gain, _padded(task.basis, width, task), _padded(factor, rank, task), wanted
    sizes = n_lines, n_places, span, _aligned_axis(matrix), rank, width, block, step
    launch(_narrow, (blocks * spans,), matrix, *matrix.stride(), *operands, sums, below, *sizes)
    totals, gradients, gram = sums.sum(0).double().tensor_split((TOTALS.value, TOTALS.value + width))
    gram = gram.view(rank, rank, n_lines)[: len(factor), : len(factor)]
    return Sums(totals, gradients[: len(task.basis)], below.sum(0, dtype=torch.int32), gram)


def _compiled(rank: int, width: int) -> tuple[int, int]:
    """While probes seek the rank, a few padded sizes serve every rank on the way."""
    padded = triton.next_power_of_2(max(rank, (width + 1) // 2, 4))
    return (rank, width) if rank == width else (padded, 2 * padded)


def _padded(rows: Tensor, count: int, task: Task) -> Tensor:
    return torch.nn.functional.pad(rows.to(task.dtype), (0, 0, 0, count - len(rows))).contiguous()


def _registers_each(rank: int, width: int, dtype: torch.dtype) -> int:
    return (TOTALS.value + width + rank * (rank + 1) // 2) * dtype.itemsize // 4 + PLANES.value


def _aligned_axis(matrix: Tensor) -> int:
    """The axis along which 16 bytes can be loaded at a time, or -1."""
    is_round = not any(size % 16 for size in (*matrix.shape, max(matrix.stride()), matrix.data_ptr()))
    return matrix.stride().index(1) if is_round and 1 in matrix.stride() else -1


def _tile(matrix: Tensor, registers_each: int) -> tuple[int, int]:
    """BLOCK and STEP: one, two or four elements for each thread. The choices are few, since each is compiled."""
    size = per_tile(next((share for share in (2, 4) if 8 * registers_each <= share * _SUM_REGISTERS), 8))
    side_by_side = matrix.stride(0) < matrix.stride(1) and len(matrix) >= _MANY
    block = trimmed(size // (4 if side_by_side or matrix.shape[1] < _SHORT else 32), len(matrix))
    return block, trimmed(size // block, matrix.shape[1] // _AT_ONCE.value)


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
    line_stride: tl.int64,
    place_stride: tl.int64,
    line_gain: tl.tensor,
    place_gain: tl.tensor,
    basis: tl.tensor,
    factor: tl.tensor,
    wanted: tl.tensor,
    out: tl.tensor,
    below: tl.tensor,
    n_lines: tl.int64,
    n_places: tl.int64,
    span: tl.int64,
    ALIGNED: tl.constexpr,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    n_lines, n_places = tl.cast(n_lines, tl.int64), tl.cast(n_places, tl.int64)
    if ALIGNED >= 0:  # these change nothing, but show the compiler that its loads may be wide
        n_lines, n_places, span = n_lines // 16 * 16, n_places // 16 * 16, span // 16 * 16
        line_stride = 1 if ALIGNED == 0 else line_stride // 16 * 16
        place_stride = 1 if ALIGNED == 1 else place_stride // 16 * 16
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
            at = matrix + lines[:, None] * line_stride + places * place_stride
            if ALIGNED >= 0:
                at = tl.multiple_of(at, (16, 1) if ALIGNED == 0 else (1, 16))
            values = tl.load(at, exists[:, None] & live, 0)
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
