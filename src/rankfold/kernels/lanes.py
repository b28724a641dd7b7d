"""Explicit vectors for Numba kernels: one cache line of float32 or float64, with + - * / and a few reductions.

They are generic LLVM vectors, which LLVM lowers to AVX-512, AVX2, NEON or scalar code as the machine allows.
Positions count elements from the start of a C-contiguous array of any dimension, and are not checked.
"""

import math
import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model
from numpy.typing import DTypeLike

from rankfold.arrays import Array
from rankfold.kernels.jit import FAST_MATH

LINE_BYTES = 64
_I32 = ir.IntType(32)


def padded_width(width: int, dtype: DTypeLike) -> int:
    """The least whole number of vectors, in elements, that holds `width`."""
    lanes = LINE_BYTES // np.dtype(dtype).itemsize
    return max(1, -(-width // lanes)) * lanes


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """An array that starts on a cache line, so that no vector straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + LINE_BYTES, np.uint8)
    start = -raw.ctypes.data % LINE_BYTES
    return raw[start : start + size].view(dtype).reshape(shape)


class Lanes(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype, self.count = dtype, 8 * LINE_BYTES // dtype.bitwidth
        super().__init__(f"Lanes({dtype})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, ir.VectorType(manager.lookup(lanes.dtype).get_value_type(), lanes.count))


def _pointer(context: Any, builder: Any, array_type: Any, array: Any, position: Any) -> Any:
    element = builder.gep(context.make_array(array_type)(context, builder, array).data, [position])
    return builder.bitcast(element, context.get_value_type(Lanes(array_type.dtype)).as_pointer())


def _pick(builder: Any, first: Any, second: Any, positions: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_I32, len(positions))(positions))


def _fold(builder: Any, vector: Any, count: int) -> Any:
    """Add the halves of a vector until `count` lanes are left."""
    while (half := vector.type.count // 2) >= count:
        low, high = (_pick(builder, vector, vector, list(range(start, start + half))) for start in (0, half))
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


@intrinsic
def load(_: Any, array: Any, position: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(_pointer(context, builder, array, *args), align=4)

    return Lanes(array.dtype)(array, types.int64), emit


@intrinsic
def store(_: Any, array: Any, position: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        builder.store(args[2], _pointer(context, builder, array, *args[:2]), align=4)

    return types.none(array, types.int64, Lanes(array.dtype)), emit


@intrinsic
def total(_: Any, lanes: Any) -> Any:
    """The sum of a vector's lanes."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.extract_element(_fold(builder, args[0], 1), _I32(0))

    return lanes.dtype(lanes), emit


@intrinsic
def store_totals(_: Any, array: Any, position: Any, four: Any) -> Any:
    """Write the sums of a tuple of four vectors side by side, for under half the cost of four `total`s."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        def add_pairs(x: Any, y: Any) -> Any:
            # Neighbours within each group of four lanes: the shuffles that x86 and Arm do fastest.
            n = x.type.count
            even = [group + offset for group in range(0, n, 4) for offset in (0, 2, n, n + 2)]
            return builder.fadd(_pick(builder, x, y, even), _pick(builder, x, y, [lane + 1 for lane in even]))

        a, b, c, d = (_fold(builder, builder.extract_value(args[2], n), four.dtype.count // 2) for n in range(4))
        sums = _fold(builder, add_pairs(add_pairs(a, b), add_pairs(c, d)), 4)
        target = builder.bitcast(_pointer(context, builder, array, *args[:2]), sums.type.as_pointer())
        builder.store(sums, target, align=4)

    return types.none(array, types.int64, four), emit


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
            def spread(value: Any) -> Any:
                if isinstance(value.type, ir.VectorType):
                    return value
                first = builder.insert_element(context.get_value_type(lanes)(ir.Undefined), value, _I32(0))
                return _pick(builder, first, first, [0] * lanes.count)

            return getattr(builder, instruction)(*map(spread, args), flags=FAST_MATH)

        return lanes(*(side if isinstance(side, Lanes) else lanes.dtype for side in (x, y))), emit

    @overload(python_operator)
    def _(x, y):  # type: ignore[no-untyped-def]  # Numba wants the lambda's signature, annotations included
        return (lambda x, y: apply(x, y)) if isinstance(x, Lanes) or isinstance(y, Lanes) else None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
