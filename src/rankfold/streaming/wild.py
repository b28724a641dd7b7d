"""The cells of a block that a stream does not learn from: spikes, and codes for a gap that turn up late.

The rules are the schema's. What a stream adds is its past, which vouches for values like those it has had, and its
order: values that stay far out until the block ends are a new level. Most columns are cleared by their extremes alone.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rankfold.base.arrays import Array
from rankfold.schema.codes import Code, as_codes, find_codes, is_customary_code
from rankfold.schema.limits import WIDEST_TABLE, Fences
from rankfold.streaming.summary import Summary

_FAR = 4  # times as far out as any earlier value
_LASTING = 5  # rows
_LONG = 256  # rows, which show a column's tail better than its earlier extremes do
_SAMPLED_ROWS = 16


class WildCells(NamedTuple):
    """Rows count from the start of the stream. The values are known to about six digits."""

    rows: Array = np.zeros(0, int)
    columns: Array = np.zeros(0, int)
    values: Array = np.zeros(0)

    def joined(self, later: "WildCells", most: int = 1000) -> "WildCells":
        return WildCells(*(np.append(old, new)[-most:] for old, new in zip(self, later, strict=True)))

    def since(self, row: int) -> "WildCells":
        return WildCells(*(part[self.rows >= row] for part in self))

    def described(self, place: Callable[[int, int], str], prefix: str = "") -> str:
        """The settings are spelled as flags if `prefix` is `--`."""
        cells = [
            f"{place(row, column)} holds {value:g}"
            for row, column, value in zip(*(part[:3] for part in self), strict=True)
        ]
        more = f", and {len(self.rows) - 3:,} more cells are like them" * (len(self.rows) > 3)
        return (
            f"Kept, but not learned from, being far from the column's other values: {'; '.join(cells)}{more}. "
            f"Name a code for a gap in {prefix}missing to have it filled, or real data in {prefix}keep."
        )


def find_wild(
    block: Array,
    ends: Array,
    past: Summary,
    n_earlier: int,
    origin: Array,
    unit: float,
    keep: Sequence[Code],
    known: Array,
) -> WildCells:
    """Of a block of (row − origin)/unit whose columns have these `ends`. The past's mean is zero.

    `known` are values that were wild before: a code that has shown itself once needs no more proof.
    """
    if "all" in keep or not len(block):
        return WildCells()
    columns, is_wild = _spikes(block, ends, past)
    rows, places = np.nonzero(is_wild)
    cells = [rows * len(origin) + columns[places]]
    for side in (0, 1):
        for column in _coded(block, ends[side], side, past, origin, unit, known):
            cells.append(np.flatnonzero(block[:, column] == ends[side, column]) * len(origin) + column)
    if not len(found := np.concatenate(cells)):
        return WildCells()
    rows, columns = np.divmod(np.unique(found), len(origin))
    values = _restored(block[rows, columns], origin[columns], unit)
    return WildCells(*(part[~np.isin(values, as_codes(keep))] for part in (rows + n_earlier, columns, values)))


def _spikes(block: Array, ends: Array, past: Summary) -> tuple[Array, Array]:
    """Some columns, and which of their cells are spikes."""
    # In a wide row one cell must go further to matter, and a pixel that a car passes is no error.
    leeway = max(1, np.sqrt(block.shape[1] / WIDEST_TABLE) * 2)
    usual = np.where(past.known, np.abs(past.extremes).max(0), 0) * _FAR * leeway
    is_suspect = np.maximum(-ends[0], ends[1]) > usual
    if (is_new := is_suspect & (usual == 0)).any():
        sample = np.sort(_sample(block).compress(is_new, 1), 0)
        count, places = (sample == sample).sum(0), np.arange(sample.shape[1])
        low, high = sample[count // 6, places], sample[count - 1 - count // 6, places]
        is_near = np.maximum(low - ends[0, is_new], ends[1, is_new] - high) <= _FAR * leeway * (high - low)
        is_suspect[is_new] = ~is_near & ((high > low) | (leeway == 1))
    if not len(columns := np.flatnonzero(is_suspect)):
        return columns, np.zeros((0, 0), bool)
    values, usual = block[:, columns], usual[columns]
    judged = block if block.shape[1] <= WIDEST_TABLE else values  # in a table, the rest of a row bears witness
    fences = Fences.of(judged)
    low, high = (end[columns] if judged is block else end for end in (fences.low, fences.high))
    is_far = np.abs(2 * values - low - high) > leeway * (high - low)
    is_wild = (is_far | ((usual > 0) & (len(block) < _LONG))) & (np.abs(values) > usual)
    is_out = is_wild | ((np.abs(values) > usual / 2) & (usual > 0))
    is_last = np.logical_and.accumulate((is_out | np.isnan(values))[::-1])[::-1] & is_out
    is_level = (is_last.sum(0) > 1) & is_last[: max(len(block) - _LASTING + 1, 0)].any(0)
    return columns, is_wild & ~(is_last & is_level)


def _coded(block: Array, ends: Array, side: int, past: Summary, origin: Array, unit: float, known: Array) -> list[int]:
    """The columns whose lowest value (side 0), or highest, is a code."""
    outward = 2 * side - 1
    columns = np.flatnonzero(outward * ends > outward * past.extremes[side])
    if len(origin) > WIDEST_TABLE:  # a saturated pixel is no code
        columns = columns[origin[columns] + unit * ends[columns].astype(float) < 0] if outward < 0 else columns[:0]
    codes = _restored(ends[columns], origin[columns], unit)
    is_suspect = (codes != 0) & (codes == np.where(np.abs(codes) < 9, codes.round(), codes.round(2)))
    for rows in (_sample(block), block):
        if not len(columns := columns[is_suspect]):
            return []
        codes, rest = codes[is_suspect], np.where(rows[:, columns] == ends[columns], np.nan, rows[:, columns])
        low = np.minimum(np.fmin.reduce(rest, initial=np.inf), past.extremes[0, columns])
        high = np.maximum(np.fmax.reduce(rest, initial=-np.inf), past.extremes[1, columns])
        is_apart = outward * (ends[columns] - (high if side else low)) > high - low
        is_suspect = is_apart | ((codes < 0) & (origin[columns] + unit * low >= 0))

    def is_code(column: int, code: float) -> bool:
        earlier: ArrayLike = (
            np.linspace(past.extremes[0, column], past.extremes[1, column], _LONG) if past.known[column] else []
        )
        values = _restored(np.append(block[:, column], earlier), origin[column], unit)
        if not (np.abs(values - code) > 0).any():  # a sensor that has been off from the start
            return bool(abs(code) >= 999 and is_customary_code(np.array([code]))[0])
        return code in known or code in find_codes(values[:, None])

    return [
        column for column, code in zip(columns[is_suspect], codes[is_suspect], strict=True) if is_code(column, code)
    ]


def _sample(block: Array) -> Array:
    return block[:: max(1, len(block) // _SAMPLED_ROWS)]


def _restored(shifted: Array, origin: Array | float, unit: float) -> Array:
    """In the data's units, less the digits that float32 has spoilt."""
    moves = unit * shifted.astype(float)
    values = origin + moves
    with np.errstate(all="ignore"):
        scale = 10.0 ** (5 - np.floor(np.log10(np.maximum(np.abs(moves), 1e-6 * np.abs(values)))))
        return np.where(np.isfinite(scale), np.round(values * scale) / scale, values)
