"""Explicit vectors for Numba kernels: one cache line of float32 or float64, with + - * / and a few reductions.

They are generic LLVM vectors, which LLVM lowers to AVX-512, AVX2, NEON or scalar code as the machine allows.
Positions count elements from the start of a C-contiguous array of any dimension, and are not checked.
"""

import ctypes
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import models, overload, register_model
from numpy.typing import DTypeLike

from rankfold.base.arrays import Array
from rankfold.kernels.cpu.jit import FAST_MATH, intrinsic

LINE_BYTES = 64
_I32 = ir.IntType(32)


def padded_width(width: int, dtype: DTypeLike) -> int:
    """The least whole number of vectors, in elements, that holds `width`."""
    lanes = LINE_BYTES // np.dtype(dtype).itemsize
    return max(1, -(-width // lanes)) * lanes


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """An array that starts on a cache line, so that no vector straddles two."""
    return _aligned(np.zeros, shape, dtype)


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    return _aligned(np.empty, shape, dtype)


def _aligned(allocate: Callable[..., Array], shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    raw = allocate(math.prod(shape) * np.dtype(dtype).itemsize + LINE_BYTES, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(raw.data))  # several times quicker than `raw.ctypes`
    return np.ndarray(shape, dtype, raw, -address % LINE_BYTES)


class Lanes(types.Type):
    def __init__(self, dtype: Any, lines: int = 1) -> None:
        self.dtype, self.count = dtype, lines * 8 * LINE_BYTES // dtype.bitwidth
        super().__init__(f"Lanes({dtype}, {lines})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, ir.VectorType(manager.lookup(lanes.dtype).get_value_type(), lanes.count))


def pointer(context: Any, builder: Any, array_type: Any, array: Any, position: Any, *, to: Any) -> Any:
    element = builder.gep(context.make_array(array_type)(context, builder, array).data, [position])
    return builder.bitcast(element, to.as_pointer())


def pick(builder: Any, first: Any, second: Any, positions: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_I32, len(positions))(positions))


def spread(builder: Any, scalar: Any, vector_type: Any) -> Any:
    first = builder.insert_element(vector_type(ir.Undefined), scalar, _I32(0))
    return pick(builder, first, first, [0] * vector_type.count)


def _fold(builder: Any, vector: Any, count: int) -> Any:
    """Add the halves of a vector until `count` lanes are left."""
    while (half := vector.type.count // 2) >= count:
        low, high = (pick(builder, vector, vector, list(range(start, start + half))) for start in (0, half))
        vector = builder.fadd(low, high)
    return vector


@intrinsic
def lane_count(_: Any, array: Any) -> Any:
    """How many of this array's elements make a vector; a constant once compiled."""
    return types.int64(array), lambda context, *_: context.get_constant(types.int64, Lanes(array.dtype).count)


@intrinsic
def zeros(_: Any, array: Any) -> Any:
    """A vector of zeros of this array's dtype."""
    return Lanes(array.dtype)(array), lambda context, *_: context.get_constant_null(Lanes(array.dtype))


def _loading(array: Any, lanes: Lanes) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(pointer(context, builder, array, *args[:2], to=context.get_value_type(lanes)), align=4)

    return emit


@intrinsic
def load(_: Any, array: Any, position: Any) -> Any:
    return Lanes(array.dtype)(array, types.int64), _loading(array, Lanes(array.dtype))


@intrinsic
def load_two(_: Any, array: Any, position: Any) -> Any:
    """Two vectors side by side, which behave as one."""
    return Lanes(array.dtype, 2)(array, types.int64), _loading(array, Lanes(array.dtype, 2))


@intrinsic
def load_like(_: Any, array: Any, position: Any, like: Any) -> Any:
    return like(array, types.int64, like), _loading(array, like)


@intrinsic
def store(_: Any, array: Any, position: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        builder.store(args[2], pointer(context, builder, array, *args[:2], to=args[2].type), align=4)

    return (types.none(array, types.int64, lanes), emit) if lanes.dtype == array.dtype else None


@intrinsic
def transpose_square(_: Any, array: Any) -> Any:
    """Transpose in place an array of as many vectors as one has lanes."""
    lanes = Lanes(array.dtype)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        n, vector = lanes.count, context.get_value_type(lanes)
        places = [pointer(context, builder, array, args[0], _I32(row * n), to=vector) for row in range(n)]
        rows = [builder.load(place, align=4) for place in places]
        for gap in (1 << level for level in range(n.bit_length() - 1)):  # swap the off-diagonal blocks of each size
            upper = [n + lane - gap if lane & gap else lane for lane in range(n)]
            for row in (row for row in range(n) if not row & gap):
                pair = rows[row], rows[row + gap]
                rows[row], rows[row + gap] = pick(builder, *pair, upper), pick(builder, *pair, [i + gap for i in upper])
        for place, turned in zip(places, rows, strict=True):
            builder.store(turned, place, align=4)

    return types.none(array), emit


@intrinsic
def total(_: Any, lanes: Any) -> Any:
    """The sum of a vector's lanes."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.extract_element(_fold(builder, args[0], 1), _I32(0))

    return lanes.dtype(lanes), emit


@intrinsic
def head(_: Any, lanes: Any, count: Any) -> Any:
    """The first `count` lanes of a vector, and zero in the others."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        numbers = ir.VectorType(_I32, lanes.count)
        kept = builder.icmp_signed("<", numbers(list(range(lanes.count))), spread(builder, args[1], numbers))
        return builder.select(kept, args[0], args[0].type(None))

    return lanes(lanes, types.int32), emit


def _prefetching(array: Any, for_writing: bool) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        address = pointer(context, builder, array, *args, to=ir.IntType(8))
        signature = ir.FunctionType(ir.VoidType(), [address.type, _I32, _I32, _I32])
        every_level, of_data = _I32(3), _I32(1)
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], signature)
        builder.call(function, [address, _I32(int(for_writing)), every_level, of_data])

    return types.none(array, types.int64), emit


@intrinsic
def prefetch(_: Any, array: Any, position: Any) -> Any:
    """Start to bring an element into the cache. A position outside the array is harmless."""
    return _prefetching(array, False)


@intrinsic
def prefetch_to_write(_: Any, array: Any, position: Any) -> Any:
    """Also take its line from other cores' caches, which a store would otherwise wait for."""
    return _prefetching(array, True)


@intrinsic
def maximum(_: Any, x: Any, y: Any) -> Any:
    """The larger of two vectors, lane by lane; `y` where either is NaN."""
    return x(x, y), lambda _, builder, __, args: builder.select(builder.fcmp_ordered(">", *args), *args)


@intrinsic
def below(_: Any, x: Any, y: Any) -> Any:
    """One in the lanes where `x` < `y`, and zero in the others."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *args), args[0].type([1.0] * x.count), args[0].type(None))

    return x(x, y), emit


def _define(python_operator: Any, instruction: str) -> None:
    @intrinsic
    def apply(_: Any, x: Any, y: Any) -> Any:
        lanes = x if isinstance(x, Lanes) else y

        def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
            vector = context.get_value_type(lanes)
            sides = (side if side.type == vector else spread(builder, side, vector) for side in args)
            return getattr(builder, instruction)(*sides, flags=FAST_MATH)

        return lanes(*(side if isinstance(side, Lanes) else lanes.dtype for side in (x, y))), emit

    @overload(python_operator)
    def _(x, y):  # type: ignore[no-untyped-def]  # Numba wants the lambda's signature, annotations included
        return (lambda x, y: apply(x, y)) if isinstance(x, Lanes) or isinstance(y, Lanes) else None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
