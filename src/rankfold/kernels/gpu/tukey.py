"""What robust regression (`kernels.cpu.reweighting`) does with each cell: weigh it, and count it by its size.

A cell is its value times its line's and its place's gain, in units of the line's cutoff. Its residual r from the
line's factor z has the weight w = max(0, 1 − r²)². Residuals are never stored.

The sizes of r are counted in a cumulative histogram, whose bin j < 31 holds the cells with r² < 2^(j − INSIDE), and
whose last holds all that are present. A cell's *mark* has a bit set for each bin that it is in. Marks are added up in
bit *planes*, of which the p-th holds bit p of all 32 counts, so that a few logical operations serve every bin.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rankfold.kernels.cpu import reweighting
from rankfold.kernels.gpu.jit import helper
from rankfold.kernels.gpu.runtime import INTERPRETED

BINS, INSIDE, TOTALS, PLANES = map(tl.constexpr, (32, 26, 3, 10))
MOST_MARKS = 2**PLANES.value - 1
_FAR = tl.constexpr(reweighting.FAR)
_PROGRAMS = 4096  # enough to fill a GPU
_FEWEST_TURNS = 32  # in a span, at whose end the threads' sums are added up
_BINS_AT_ONCE = tl.constexpr(32 if INTERPRETED else 2)


class Task(NamedTuple):
    """Cells are scaled in the dtype of the gains, and all else is done in `dtype`."""

    line_gain: Tensor
    place_gain: Tensor
    basis: Tensor
    """B, transposed: a row for each direction of the factor, and then for each probe."""
    dtype: torch.dtype


class Sums(NamedTuple):
    """Over the cells of each line. The lines are the last axis."""

    totals: Tensor
    """Σ w, Σ w r² and Σ (w r)²"""
    gradients: Tensor
    """The negative gradients, Bᵀ(w r)."""
    below: Tensor
    """The histogram."""
    gram: Tensor | None = None
    """Bᵀ diag(w) B, without the probes, from a kernel that gives it."""


def cut_lines(n_places: int, blocks: int, turn: int, most_turns: int) -> tuple[int, int]:
    """How many spans to cut the lines of this many blocks into, and their length, in whole turns of a kernel's loop."""
    turns = triton.cdiv(n_places, turn)
    spans = max(triton.cdiv(turns, most_turns), min(_PROGRAMS // blocks, turns // _FEWEST_TURNS))
    span = turn * triton.cdiv(turns, spans)
    return triton.cdiv(n_places, span), span


@helper
def span_and_lines(n_lines: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """Of this program. The grid has one axis, since the others hold only 65,535."""
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(n_lines, BLOCK)
    return program // blocks, program % blocks * BLOCK + tl.arange(0, BLOCK)


@helper
def weighed(cells: tl.tensor, fitted: tl.tensor) -> tl.tuple:
    """r, w and the mark of each cell. A gap is NaN."""
    present = tl.abs(cells) < _FAR
    r = tl.where(present, cells, _FAR).to(fitted.dtype) - fitted
    root = tl.maximum(1 - r * r, 0.0)
    exponent = tl.minimum(r * r, 2.0 ** (BINS - 2 - INSIDE)).to(tl.float32).to(tl.int32, bitcast=True) >> 23
    first_bin = tl.maximum(exponent + (INSIDE + 1 - 127), 0)
    return r, root * root, tl.where(present, -1, 0) << first_bin


@helper
def no_marks(BLOCK: tl.constexpr, STEP: tl.constexpr) -> tl.tuple:
    return repeated(tl.zeros((BLOCK, STEP), tl.int32), PLANES)


@helper
def repeated(tile: tl.tensor, TIMES: tl.constexpr) -> tl.tuple:
    tiles: tl.tuple = ()
    for _ in tl.static_range(TIMES):
        tiles += (tile,)
    return tiles


@helper
def add_marks(planes: tl.tuple, marks: tl.tuple) -> tl.tuple:
    """By carry-save addition: each two marks leave one carry for the next plane. Their number is a power of two."""
    added: tl.tuple = ()
    for level in tl.static_range(PLANES):
        plane = planes[level]
        carries: tl.tuple = ()
        for pair in tl.static_range((len(marks) + 1) // 2):
            a, b = marks[2 * pair], marks[2 * pair + 1] if len(marks) > 1 else 0
            carries += ((plane & a) | ((plane ^ a) & b),)
            plane = plane ^ a ^ b
        added += (plane,)
        marks = carries
    return added


@helper
def store_histogram(planes: tl.tuple, at: tl.tensor, pitch: tl.tensor, live: tl.tensor) -> None:
    """The planes are lines × places. `at` points to each line's first bin, and its bins lie `pitch` apart."""
    for first in range(0, BINS, _BINS_AT_ONCE):
        bins = first + tl.arange(0, _BINS_AT_ONCE)
        counts = (planes[0][:, :, None] >> bins) & 1
        for level in tl.static_range(1, PLANES):
            counts += ((planes[level][:, :, None] >> bins) & 1) << level
        tl.store(at[:, None] + bins.to(tl.int64) * pitch, tl.sum(counts, 1), live[:, None])
