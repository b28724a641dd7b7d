"""Each line's exact regression on the other factor, and the Gauss–Newton matrix that is left once it is eliminated.

Line j has the entries `starts[j] : starts[j + 1]`, at the rows `index` of the other factor. F is those rows.
"""

import numpy as np

from rankfold.base.arrays import Array
from rankfold.kernels.cpu.jit import kernel


@kernel
def regress_lines(
    starts: Array, index: Array, values: Array, other: Array, ridge: float, own: Array, basis: Array, residuals: Array
) -> None:
    """own = (FᵀF + ridge I)⁻¹ Fᵀ values, its residuals, and a basis Q with Q Qᵀ = F (FᵀF + ridge I)⁻¹ Fᵀ.

    By modified Gram–Schmidt on F over √ridge I, since FᵀF would square the condition number.
    """
    k = other.shape[1]
    triangle = np.empty((k, k + 1))
    for line in range(len(starts) - 1):
        first, n = starts[line], starts[line + 1] - starts[line]
        columns = np.zeros((k + 1, n + k))
        for entry in range(n):
            columns[k, entry] = values[first + entry]
            for a in range(k):
                columns[a, entry] = other[index[first + entry], a]
        for a in range(k):
            columns[a, n + a] = np.sqrt(ridge)
            for b in range(a, k + 1):
                dot = 0.0
                for entry in range(n + k):
                    dot += columns[a, entry] * columns[b, entry]
                triangle[a, b] = dot
                if b > a:
                    for entry in range(n + k):
                        columns[b, entry] -= dot / triangle[a, a] * columns[a, entry]
        for a in range(k - 1, -1, -1):
            rest = triangle[a, k]
            for b in range(a + 1, k):
                rest -= triangle[a, b] * own[line, b]
            own[line, a] = rest / triangle[a, a]
            for entry in range(n):
                basis[first + entry, a] = columns[a, entry] / np.sqrt(triangle[a, a])
        for entry in range(n):
            residuals[first + entry] = columns[k, entry]


@kernel
def reduced_hessian(
    rows: Array,
    row_starts: Array,
    places: Array,
    lines: Array,
    ends: Array,
    index: Array,
    basis: Array,
    outers: Array,
    out: Array,
) -> None:
    """out[i, :, h, :] = Σ over lines j of (I − Q Qᵀ)[i, h] · outers[j], for i in `rows` and h ≥ i.

    Row i of the other factor meets the `lines`, at the entries `places`, from `row_starts[i]` on. `index` rises within
    a line, up to its entry in `ends`. `outers` has the lower half of a symmetric k × k matrix for each line.
    """
    k = basis.shape[1]
    for i in rows:
        met = range(row_starts[i], row_starts[i + 1])
        projections, met_outers = np.zeros((len(met), len(out) - i)), np.empty((len(met), outers.shape[1]))
        for number, at in enumerate(met):
            place, line = places[at], lines[at]
            for entry in range(place, ends[line]):
                weight = 1.0 if entry == place else 0.0
                for a in range(k):
                    weight -= basis[np.uint64(place), a] * basis[np.uint64(entry), a]
                projections[number, np.uint64(index[entry] - i)] = weight
            for pair in range(outers.shape[1]):
                met_outers[number, pair] = outers[line, pair]
        sums = np.dot(projections.T, met_outers)
        for h in range(i, len(out)):
            pair = 0
            for a in range(k):
                for b in range(a + 1):
                    out[i, a, h, b] = out[i, b, h, a] = sums[h - i, pair]
                    pair += 1
