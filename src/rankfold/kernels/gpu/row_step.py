"""The half-sweep of the default solver, as `kernels.cpu.row_step` defines it, in four launches with no wait between."""

import torch
import triton.language as tl
from torch import Tensor

from rankfold.kernels.cpu import row_step
from rankfold.kernels.gpu.gather import Chunked, add_slots, chunk_curvatures, chunk_gradients, launch_rows
from rankfold.kernels.gpu.jit import block_range, helper, kernel, load_rows, store_rows
from rankfold.kernels.gpu.runtime import empty

_ENERGY, _SPREAD, _FREE = map(tl.constexpr, (row_step.ENERGY, row_step.SPREAD, row_step.FREE))
_TINY = tl.constexpr(float(row_step.TINY))


def step_rows(
    entries: Chunked,
    totals: Tensor,
    own: Tensor,
    penalties: Tensor,
    other: Tensor,
    terms: Tensor,
    noise: float,
    relaxation: float,
) -> Tensor:
    """Step every row of `own` in place; return the weighted squared residual after the step."""
    gradients, squares = chunk_gradients(entries, own, other)
    direction = torch.empty_like(own)
    slope, stiffness, gain, fall = (empty(len(own), dtype=own.dtype) for _ in range(4))
    launch_rows(
        _direct, penalties, entries.slots, totals, gradients, terms, float(noise), direction, slope, stiffness, gain
    )
    curvatures = chunk_curvatures(entries, direction, other)
    launch_rows(_advance, own, entries.slots, curvatures, direction, slope, stiffness, gain, float(relaxation), fall)
    return squares.sum(dtype=torch.float64) - fall.sum(dtype=torch.float64)


@helper
def _term(terms: tl.tensor, which: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    lanes = tl.arange(0, LANES)[None, :]
    return tl.load(terms + which * WIDTH + lanes, lanes < WIDTH, 0.0)


@kernel
def _direct(
    penalties: tl.tensor,
    slots: tl.tensor,
    totals: tl.tensor,
    gradients: tl.tensor,
    terms: tl.tensor,
    noise: tl.float32,
    direction: tl.tensor,
    slope: tl.tensor,
    stiffness: tl.tensor,
    gain: tl.tensor,
    n_rows: tl.int64,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = block_range(0, BLOCK)
    live = rows < n_rows
    total = tl.load(totals + rows, live, 0.0)[:, None]
    gradient = add_slots(slots, gradients, rows, live, WIDTH, LANES)
    descent = gradient - load_rows(penalties, rows, live, WIDTH, LANES)
    d = _term(terms, _FREE, WIDTH, LANES) * descent / (_term(terms, _ENERGY, WIDTH, LANES) * total + noise)
    store_rows(direction, rows, live, d, WIDTH, LANES)
    tl.store(slope + rows, tl.sum(descent * d, 1), live)
    tl.store(stiffness + rows, tl.sum((_term(terms, _SPREAD, WIDTH, LANES) * total + noise) * d * d, 1), live)
    tl.store(gain + rows, tl.sum(gradient * d, 1), live)


@kernel
def _advance(
    own: tl.tensor,
    slots: tl.tensor,
    curvatures: tl.tensor,
    direction: tl.tensor,
    slope: tl.tensor,
    stiffness: tl.tensor,
    gain: tl.tensor,
    relaxation: tl.float32,
    fall: tl.tensor,
    n_rows: tl.int64,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = block_range(0, BLOCK)
    live = rows < n_rows
    curvature = tl.sum(add_slots(slots, curvatures, rows, live, 1, 1), 1)
    step = relaxation * tl.load(slope + rows, live, 0.0) / (tl.load(stiffness + rows, live, 0.0) + curvature + _TINY)
    moved = load_rows(own, rows, live, WIDTH, LANES) + step[:, None] * load_rows(direction, rows, live, WIDTH, LANES)
    store_rows(own, rows, live, moved, WIDTH, LANES)
    tl.store(fall + rows, step * (2 * tl.load(gain + rows, live, 0.0) - step * curvature), live)
