"""Robust regression of each line (row or column) of a matrix on a shared basis, reading the line once.

Lines lie end to end in `values`, line i at `starts[i]:starts[i + 1]`. `positions` gives each value's place along its
line; it is empty for dense lines, which hold every place and NaN in their gaps. A cell's residual r has Tukey's weight
w = max(0, 1 − (r/window)²)², so a gross error has no say at all, whatever its size.
"""

import math

import numpy as np

from rankfold.arrays import Array
from rankfold.kernels.jit import helper, kernel
from rankfold.kernels.lanes import below, lane_count, load, maximum, store, total, zeros

_FAR = 1e18  # stands for a gap, padding or a huge value: outside every window, yet finite when squared in float32
_BISECTION = tuple(2 ** (2 / 2**halving) for halving in range(8))  # eight octaves, to within 1.1%
_MOST_STEPS = 5
N_SUMS = 4


def interleaved(basis: Array, lanes: int, dtype: np.dtype) -> Array:
    """A (places, width) basis as (chunks, width, lanes), the order in which `refit_lines` reads it."""
    whole, rest = divmod(len(basis), lanes)
    packed = np.zeros((whole + bool(rest), basis.shape[1], lanes), dtype)
    packed[:whole] = basis[: whole * lanes].reshape(whole, lanes, basis.shape[1]).transpose(0, 2, 1)
    packed[whole:, :, :rest] = basis[whole * lanes :].T
    return packed


@kernel
def refit_lines(
    values: Array,
    starts: Array,
    positions: Array,
    line_gain: Array,
    place_gain: Array,
    basis: Array,
    mean: Array,
    ridge: Array,
    windows: Array,
    factor: Array,
    sums: Array,
) -> None:
    """Move each row of `factor` by a few conjugate-gradient steps on Σ w r² + Σ ridge (factor − mean)².

    A value is first multiplied by the gains of its line and place. `basis`, whose dtype sets the precision, is
    `interleaved` for dense lines and (places, width, 1) for sparse ones; its Gram matrix per cell should be near the
    identity. Its columns past `len(ridge)` are probes: their products with w r are left in the same columns of
    `factor`. A row of `sums` receives the last four members of `problems.cells.Refit`.
    """
    lanes, real, width, rank = lane_count(basis), basis.dtype.type, basis.shape[1], len(ridge)
    longest = -(-np.max(starts[1:] - starts[:-1]) // lanes) * lanes
    residual, weight, change = np.empty(longest, real), np.empty(longest, real), np.zeros(longest, real)
    local = np.zeros((longest // lanes, width, lanes), real) if len(positions) else basis
    products, coefficients = np.empty((width, lanes), real), np.empty(rank, real)
    direction, gradient = np.zeros(rank), np.empty(rank)
    zero = zeros(basis)
    for line in range(len(factor)):
        cells = values[starts[line] : starts[line + 1]]
        end = -(-len(cells) // lanes) * lanes
        if len(positions):
            places = positions[starts[line] : starts[line + 1]]
            _gather(cells, places, line_gain[line], place_gain, basis, residual, local)
        else:
            for cell in range(len(cells)):
                residual[cell] = _bounded(cells[cell] * line_gain[line] * place_gain[cell])
        for cell in range(len(cells), end):
            residual[cell] = _FAR
        reach = real(1 / windows[line])

        for column in range(rank):
            coefficients[column] = factor[line, column]
        for column in range(width):
            store(products, column * lanes, zero)
        weights, squares = zero, zero
        for at in range(0, end, lanes):
            r = load(residual, at) - _combine(local, at, coefficients)
            w = _weight(r * reach, zero)
            store(residual, at, r)
            store(weight, at, w)
            weights, squares = weights + w, squares + w * r * r
            _correlate(local, at, w * r, 0, rank, products)

        inliers, gained, previous, step = total(weights), 0.0, np.inf, real(0)
        for turn in range(min(rank, _MOST_STEPS)):
            if turn:
                for at in range(0, end, lanes):
                    r = load(residual, at) - load(change, at) * step
                    store(residual, at, r)
                    _correlate(local, at, load(weight, at) * r, 0, rank, products)
            slope = 0.0
            for column in range(rank):
                pull = ridge[column] * (factor[line, column] - mean[column])
                gradient[column] = total(load(products, column * lanes)) - pull
                store(products, column * lanes, zero)
                slope += gradient[column] ** 2 / (inliers + ridge[column])
            curvature, momentum = 0.0, slope / previous if turn and previous > 0 else 0.0
            for column in range(rank):
                direction[column] = gradient[column] / (inliers + ridge[column]) + momentum * direction[column]
                coefficients[column] = direction[column] * reach  # in windows, so that its square cannot underflow
                curvature += ridge[column] * direction[column] ** 2
            bend = zero
            for at in range(0, end, lanes):
                q = _combine(local, at, coefficients)
                store(change, at, q)
                bend = bend + load(weight, at) * q * q
            curvature += total(bend) * windows[line] ** 2
            length = slope / curvature if curvature > 0 else 0.0
            for column in range(rank):
                factor[line, column] += length * direction[column]
            gained, previous, step = gained + length * slope, slope, real(length * windows[line])
            left = total(squares) - gained
            if length * slope < 0.1 * left or left < 1e-3 * gained:  # the rest is noise, or is best left to new weights
                break

        energy = zero
        for at in range(0, end, lanes):
            r = load(residual, at) - load(change, at) * step
            size, score = maximum(r, zero - r), _weight(r * reach, zero) * r
            store(residual, at, size)
            energy = energy + score * score
            _correlate(local, at, score, rank, width, products)
        for column in range(rank, width):
            factor[line, column] = total(load(products, column * lanes))
        inside, present = _count(residual, end, windows[line]), _count(residual, end, _FAR / 2)
        near, far = _count(residual, end, 2 * windows[line]), _count(residual, end, 4 * windows[line])
        order = min((max(inside, present / 2) + rank) / 2, present)  # a fit can bring `rank` residuals to zero
        sums[line, 0], sums[line, 1] = _quantile(residual, end, order, windows[line]), total(energy)
        sums[line, 2], sums[line, 3] = gained, near - inside - (far - near) / 2


@helper
def _count(sizes: Array, end: int, bound: float) -> float:
    count, bounds = zeros(sizes), zeros(sizes) + bound
    for at in range(0, end, lane_count(sizes)):
        count = count + below(load(sizes, at), bounds)
    return total(count)


@helper
def _quantile(sizes: Array, end: int, order: float, window: float) -> float:
    """The size that `order` others lie below, by bisection on a fixed grid from about window/64 to 4 × window."""
    bound = math.ldexp(1 / 8, math.frexp(window)[1])
    for ratio in _BISECTION:
        bound *= ratio if _count(sizes, end, bound) < order else 1 / ratio
    return bound


@helper
def _bounded(value: float) -> float:
    return value if abs(value) < _FAR else _FAR


@helper
def _weight(ratio: Array, zero: Array) -> Array:
    root = maximum(1 - ratio * ratio, zero)
    return root * root


@helper
def _combine(basis: Array, at: int, coefficients: Array) -> Array:
    """The fitted values of the chunk that begins at place `at`."""
    fitted = zeros(basis)
    for column in range(len(coefficients)):
        fitted = fitted + load(basis, at * basis.shape[1] + column * lane_count(basis)) * coefficients[column]
    return fitted


@helper
def _correlate(basis: Array, at: int, scores: Array, first: int, last: int, products: Array) -> None:
    for column in range(first, last):
        offset = column * lane_count(basis)
        store(products, offset, load(products, offset) + load(basis, at * basis.shape[1] + offset) * scores)


@helper
def _gather(
    cells: Array, places: Array, gain: float, place_gain: Array, basis: Array, out: Array, local: Array
) -> None:
    """Make a sparse line look dense: its scaled values, and the interleaved basis of its own places."""
    lanes = lane_count(basis)
    for cell in range(len(cells)):
        place = np.uint64(places[cell])
        out[cell] = _bounded(cells[cell] * gain * place_gain[place])
        for column in range(basis.shape[1]):
            local[cell // lanes, column, cell % lanes] = basis[place, column, 0]


@kernel
def sample_lines(values: Array, starts: Array, counts: Array, samples: Array) -> None:
    """Copy evenly spaced ones of each line's `counts` observed values over the start of its row of `samples`."""
    for line, count in enumerate(counts):
        cells = values[starts[line] : starts[line + 1]]
        wanted, cell, passed = min(count, samples.shape[1]), -1, 0
        for taken in range(wanted):
            target = (2 * taken + 1) * count // (2 * wanted)
            if count == len(cells):
                cell = target
            else:
                while passed <= target:
                    cell += 1
                    passed += cells[cell] == cells[cell]
            samples[line, taken] = cells[cell]


@kernel
def exceeding(
    values: Array,
    starts: Array,
    positions: Array,
    factor: Array,
    other: Array,
    line_limit: Array,
    place_limit: Array,
    counts: Array,
    found: Array,
    errors: Array,
) -> int:
    """List, line by line, the places and residuals beyond the product of their limits. `other` is (rank, places)."""
    residual, n_found = np.empty(np.max(starts[1:] - starts[:-1])), 0
    for line in range(len(factor)):
        cells, places = values[starts[line] : starts[line + 1]], positions[starts[line] : starts[line + 1]]
        for cell in range(len(cells)):
            residual[cell] = cells[cell]
        for column in range(len(other)):
            coefficient, loadings = factor[line, column], other[column]
            if len(places):
                for cell in range(len(cells)):
                    residual[cell] -= coefficient * loadings[places[cell]]
            else:
                for cell in range(len(cells)):
                    residual[cell] -= coefficient * loadings[cell]
        before = n_found
        for cell in range(len(cells)):
            place = places[cell] if len(places) else cell
            found[n_found], errors[n_found] = place, residual[cell]  # kept only if the count moves on: no branch
            n_found += abs(residual[cell]) > line_limit[line] * place_limit[place]
        counts[line] = n_found - before
    return n_found


@kernel
def transpose(source: Array, out: Array) -> None:
    """`out[:] = source` for a source whose columns are contiguous, in tiles that stay in the cache."""
    for first in range(0, source.shape[1], 64):
        for line in range(source.shape[0]):
            part, target = source[line, first : first + 64], out[line, first : first + 64]
            for place in range(len(part)):
                target[place] = part[place]
