"""Counting, lane by lane, the values below a bound, at twice a vector's worth for each comparison.

The leading 16 bits of a float32 that is not negative are a *key*, which sorts as the value does. Two keys share a lane.
A bound is rounded to the nearest key, which moves it by at most 0.4%, and a power of two not at all.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from rankfold.base.arrays import Array
from rankfold.kernels.cpu.jit import helper, intrinsic
from rankfold.kernels.cpu.lanes import lane_count, pointer, zeros

_MOST_PAIRS = 1 << 14  # that 16-bit counters take in one go


def _bits(builder: Any, values: Any) -> Any:
    n = values.type.count
    return builder.bitcast(builder.fptrunc(values, ir.VectorType(ir.FloatType(), n)), ir.VectorType(ir.IntType(32), n))


def _each(vector: Any, number: int) -> Any:
    return vector.type([number] * vector.type.count)


def _paired(builder: Any, upper: Any, lower: Any) -> Any:
    both = builder.or_(builder.and_(upper, _each(upper, -1 << 16)), builder.lshr(lower, _each(lower, 16)))
    return builder.bitcast(both, ir.VectorType(ir.IntType(16), 2 * both.type.count))


@intrinsic
def store_keys(_: Any, array: Any, position: Any, x: Any, y: Any) -> Any:
    """Put the keys of two vectors in the place of one."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        keys = _paired(builder, _bits(builder, args[2]), _bits(builder, args[3]))
        builder.store(keys, pointer(context, builder, array, *args[:2], to=keys.type), align=4)

    return types.none(array, types.int64, x, y), emit


@intrinsic
def _tally(_: Any, array: Any, first: Any, last: Any, bound: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        bits, whole = _bits(builder, args[3]), args[1].type
        rounded = builder.add(bits, _each(bits, 1 << 15))
        limit = _paired(builder, rounded, rounded)
        counters = [cgutils.alloca_once_value(builder, limit.type(None)) for _ in range(2)]
        with cgutils.for_range_slice(builder, args[1], args[2], whole(2 * bound.count)) as (position, _):
            for number, counter in enumerate(counters):
                at = builder.add(position, whole(number * bound.count))
                keys = builder.load(pointer(context, builder, array, args[0], at, to=limit.type), align=4)
                is_below = builder.zext(builder.icmp_signed("<", keys, limit), limit.type)
                builder.store(builder.add(builder.load(counter), is_below), counter)
        halves = builder.bitcast(builder.add(*map(builder.load, counters)), bits.type)
        counts = builder.add(builder.lshr(halves, _each(bits, 16)), builder.and_(halves, _each(bits, 0xFFFF)))
        return builder.sitofp(counts, args[3].type)

    return bound(array, types.int64, types.int64, bound), emit


@helper
def count_below(keys: Array, n_pairs: int, bound: Any) -> Any:
    """Among the first `n_pairs` that `store_keys` put in `keys`, which is an even number."""
    count, lanes = zeros(keys), lane_count(keys)
    for first in range(0, n_pairs, _MOST_PAIRS):
        count = count + _tally(keys, first * lanes, min(first + _MOST_PAIRS, n_pairs) * lanes, bound)
    return count
