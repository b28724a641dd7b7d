"""The two things that every pass over entries does with the factor rows that the entries point to.

Entries are records of (index, value) or (index, value, weight), and a kernel is compiled for the kind that it meets.
They are handled in runs of at most RUN, so that the rows gathered for the dot products are still in the first-level
cache for the weighted sum. A run is read a vector's worth of records at a time, and the records ahead of it are read
for prefetching, so they end with OVERHANG spare ones. Scratch arrays hold RUN elements. `width` is a whole number of
vectors.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from rankfold.base.arrays import Array
from rankfold.kernels.cpu.jit import FAST_MATH, helper, intrinsic
from rankfold.kernels.cpu.lanes import (
    LINE_BYTES,
    Lanes,
    head,
    lane_count,
    load,
    load_like,
    load_two,
    pick,
    pointer,
    prefetch,
    store,
    zeros,
)

RUN = 32
OVERHANG = 64
_AHEAD = 32  # records; enough to cover a trip to the last-level cache
_STREAM_AHEAD = 256  # records; the hardware's own prefetching stops while a row is read again
_MOST_UNROLLED = 4  # vectors; each width up to this is compiled by itself and runs a third faster for it


def width_tag(factor: Array) -> tuple[int, ...]:
    """Carries a factor's width into a kernel in its type, as its length, so that the width is a constant there."""
    vectors = factor.shape[1] * factor.itemsize // LINE_BYTES
    return (0,) * (vectors if vectors <= _MOST_UNROLLED else 0)


@helper
def tagged_width(factor: Array, tag: tuple[int, ...]) -> int:
    return len(tag) * lane_count(factor) if len(tag) else factor.shape[1]


@intrinsic
def gathered_dots(_: Any, factor: Any, width: Any, records: Any, first: Any, source: Any, at: Any) -> Any:
    """The vector whose lane p is factor[records[first + p].index] · source.flat[at : at + width]."""
    lanes, whole = Lanes(factor.dtype), ir.IntType(64)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        vector, n = context.get_value_type(lanes), lanes.count

        def read(kind: Any, array: Any, position: Any, pointee: Any) -> Any:
            return builder.load(pointer(context, builder, kind, array, position, to=pointee), align=4)

        def products(entry: int) -> Any:
            index = read(records, args[2], builder.add(args[3], whole(entry)), ir.IntType(32))
            start = builder.mul(builder.zext(index, whole), args[1])

            def product(lane: Any) -> Any:
                x, y = builder.add(start, lane), builder.add(args[5], lane)
                return builder.fmul(read(factor, args[0], x, vector), read(source, args[4], y, vector), flags=FAST_MATH)

            sums = cgutils.alloca_once(builder, vector)
            builder.store(product(whole(0)), sums)
            with cgutils.for_range_slice(builder, whole(n), args[1], whole(n)) as (lane, _):
                builder.store(builder.fadd(builder.load(sums), product(lane), flags=FAST_MATH), sums)
            return builder.load(sums)

        def merged(entry: int, gap: int) -> Any:
            # Each level halves two vectors' partial sums and interleaves them: n − 1 additions for n dot products.
            if gap == n:
                return products(entry)
            x, y = merged(entry, 2 * gap), merged(entry + gap, 2 * gap)
            in_place = [n + lane if lane & gap else lane for lane in range(n)]  # a blend, cheaper than a shuffle
            return builder.fadd(pick(builder, x, y, in_place), pick(builder, x, y, [lane ^ gap for lane in in_place]))

        return merged(0, 1)

    return lanes(factor, types.int64, records, types.int64, source, types.int64), emit


def _field_reader(records: Any, name: str) -> Any:
    """Reads one field of a vector's worth of records. A field that they lack is 1, which the compiler folds away."""
    lanes, words = Lanes(records.dtype.typeof("value")), records.dtype.size // 4

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        vector = context.get_value_type(lanes)
        if name not in records.dtype.fields:
            return vector([1.0] * lanes.count)
        span, start = ir.VectorType(ir.IntType(32), words * lanes.count), records.dtype.offset(name) // 4
        whole = builder.load(pointer(context, builder, records, *args, to=span), align=4)
        field = [word for word in range(span.count) if 0 <= word % words - start < lanes.dtype.bitwidth // 32]
        return builder.bitcast(pick(builder, whole, whole, field), vector)

    return lanes(records, types.int64), emit


@intrinsic
def record_values(_: Any, records: Any, first: Any) -> Any:
    return _field_reader(records, "value")


@intrinsic
def record_weights(_: Any, records: Any, first: Any) -> Any:
    return _field_reader(records, "weight")


@helper
def row_start(records: Array, place: int, width: int) -> int:
    return records[np.uint64(place)].index * width


@helper
def prefetch_rows(factor: Array, width: int, records: Array, first: int) -> None:
    """Start to fetch the rows of a vector's worth of the records that are to come, and records further on."""
    prefetch(records, first + _STREAM_AHEAD)
    prefetch(records, first + _STREAM_AHEAD + lane_count(factor) // 2)
    for ahead in range(lane_count(factor)):
        start, lane = row_start(records, first + _AHEAD + ahead, width), 0
        while lane < width:
            prefetch(factor, start + lane)
            lane += lane_count(factor)


@helper
def run_residuals(
    factor: Array, width: int, records: Array, first: int, n: int, source: Array, at: int, out: Array
) -> Any:
    """out[p] = weight · residual of each record, with zeros to the end of the vector; returns weight · residual²."""
    squares, p = zeros(factor), 0
    while p < n:
        prefetch_rows(factor, width, records, first + p)
        fitted = gathered_dots(factor, width, records, first + p, source, at)
        residuals = head(record_values(records, first + p) - fitted, n - p)
        weighted = residuals * record_weights(records, first + p)
        store(out, p, weighted)
        squares, p = squares + weighted * residuals, p + lane_count(factor)
    return squares


@helper
def run_sum(factor: Array, width: int, records: Array, first: int, n: int, weights: Array, out: Array, at: int) -> None:
    """out.flat[at : at + width] += Σ weights[p] · factor[records[first + p].index], for weights that end in zeros."""
    lane = 0
    while lane + lane_count(factor) < width:
        store(out, at + lane, _plus_sum(load_two(out, at + lane), factor, width, lane, records, first, n, weights))
        lane += 2 * lane_count(factor)
    if lane < width:
        store(out, at + lane, _plus_sum(load(out, at + lane), factor, width, lane, records, first, n, weights))


@helper
def _plus_sum(
    sums: Any, factor: Array, width: int, lane: int, records: Array, first: int, n: int, weights: Array
) -> Any:
    p, more = 0, sums - sums  # two sums, so that each addition need not wait for the last
    while p < n:
        a = weights[np.uint64(p)] * load_like(factor, row_start(records, first + p, width) + lane, sums)
        b = weights[np.uint64(p + 1)] * load_like(factor, row_start(records, first + p + 1, width) + lane, sums)
        c = weights[np.uint64(p + 2)] * load_like(factor, row_start(records, first + p + 2, width) + lane, sums)
        d = weights[np.uint64(p + 3)] * load_like(factor, row_start(records, first + p + 3, width) + lane, sums)
        sums, more, p = sums + a + c, more + b + d, p + 4
    return sums + more
