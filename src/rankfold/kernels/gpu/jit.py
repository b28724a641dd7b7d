"""How kernels are declared and sized.

A kernel's tensors are contiguous unless it is given their strides. Its offsets are 64-bit: each starts from
`block_range` or from a widened index. Python floats arrive as float32, so a float64 kernel takes none.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from rankfold.kernels.gpu.runtime import INTERPRETED

WARP_TILE = 1 << 10
"""The float32 values in one tile of one warp: 32 registers a thread."""
TILE = 1 << 16 if INTERPRETED else WARP_TILE  # the interpreter's time goes by the number of tiles

_USERS_VIEWS = "matrix", "rows", "cols"

helper = triton.jit


def kernel(function: Callable[..., None]) -> Any:
    """Triton compiles anew for integers that are 1 or multiples of 16, and for unaligned tensors. Here it must not.

    So sizes are annotated `tl.int64`, and only the tensors that may be the user's own views can be unaligned.
    """
    plain = [name for name, kind in function.__annotations__.items() if kind is tl.int64 or name in _USERS_VIEWS]
    return triton.jit(function, do_not_specialize=plain)


def launch(function: Any, grid: tuple[int, ...], *arguments: Any, warps: int = 4, registers: int | None = None) -> None:
    function[grid](*arguments, num_warps=warps, maxnreg=registers, enable_fp_fusion=True)


def per_tile(each: int, itemsize: int = 4) -> int:
    """How many things of `each` values, a power of two, fit in a tile; at least one."""
    return max(TILE * 4 // itemsize // each, 1)


def trimmed(size: int, length: int) -> int:
    """A tile's side for an axis of this length. Only the interpreter's follows it: a GPU would compile each."""
    return size if TILE == WARP_TILE else min(size, max(triton.next_power_of_2(length), 16))


@helper
def block_range(axis: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    return tl.program_id(axis).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@helper
def load_rows(
    matrix: tl.tensor, rows: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """rows × LANES, with zeros where a row is not `live` and past WIDTH."""
    lanes = tl.arange(0, LANES)[None, :]
    return tl.load(matrix + rows[:, None] * WIDTH + lanes, live[:, None] & (lanes < WIDTH), 0.0)


@helper
def store_rows(
    matrix: tl.tensor, rows: tl.tensor, live: tl.tensor, tile: tl.tensor, WIDTH: tl.constexpr, LANES: tl.constexpr
) -> None:
    lanes = tl.arange(0, LANES)[None, :]
    tl.store(matrix + rows[:, None] * WIDTH + lanes, tile, live[:, None] & (lanes < WIDTH))
