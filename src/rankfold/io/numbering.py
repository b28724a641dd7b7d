"""Ids numbered as they stream past, in four bytes each."""

from array import array

import numpy as np
import polars as pl

from rankfold.base.arrays import Array

_TABLE_SIZE = 1 << 24
_CHUNK = 1 << 18


class Numbering:
    """Ids compare as text. Small whole numbers, the usual case, index a table instead of being hashed."""

    def __init__(self) -> None:
        self._categories = pl.Categorical(pl.Categories.random())
        self._codes = array("i")  # grows in place, where joining parts would briefly need twice the memory
        self._present = np.zeros(0, bool)  # by provisional code
        self._witness: pl.Series | None = None  # polars forgets the categories once no series uses them

    def add(self, ids: pl.Series) -> None:
        """Integers or text, none of them null."""
        self._codes.frombytes(self.provisional(ids).tobytes())

    def provisional(self, ids: pl.Series) -> Array:
        """As `add`, for a caller that keeps the int32 codes itself: even for small numbers, and odd if hashed."""
        if (numbers := _as_small_numbers(ids)) is None:
            self._witness = ids.cast(pl.String).cast(self._categories)
            codes = 2 * self._witness.to_physical().to_numpy().view(np.int32) + 1
        else:
            codes = 2 * numbers.to_numpy().view(np.int32)
        if (needed := int(codes.max(initial=-1)) + 1) > len(self._present):
            self._present = np.pad(self._present, (0, needed))
        self._present[codes] = True
        return codes

    def places(self) -> tuple[pl.Series, Array]:
        """The distinct ids, sorted as text, and the int32 place among them of each provisional code."""
        numbers, hashed = (pl.Series(np.flatnonzero(self._present[odd::2]), dtype=pl.UInt32) for odd in (0, 1))
        found = numbers.cast(pl.String), hashed.cat.to(self._categories).cast(pl.String)
        ids, places = pl.concat(found).unique().sort(), np.zeros(len(self._present), np.int32)
        for odd, texts in enumerate(found):
            places[odd::2][self._present[odd::2]] = ids.search_sorted(texts).to_numpy()
        return ids, places

    def finish(self) -> tuple[pl.Series, Array]:
        """The distinct ids, sorted as text, and the int32 place among them of every id that was added."""
        (ids, places), codes = self.places(), np.frombuffer(self._codes, np.int32)
        for chunk in np.array_split(codes, 1 + len(codes) // _CHUNK):
            chunk[:] = places.take(chunk)
        return ids, codes


def _as_small_numbers(ids: pl.Series) -> pl.Series | None:
    """None if that would lose anything: `007` and `+7` are not `7`."""
    if ids.head(8).cast(pl.UInt32, strict=False).has_nulls():
        return None
    numbers = ids.cast(pl.UInt32, strict=False)
    if numbers.has_nulls() or (largest := int((values := numbers.to_numpy()).max(initial=0))) >= _TABLE_SIZE:
        return None
    if ids.dtype == pl.String:
        digits = len(ids) + sum(np.count_nonzero(values >= 10**power) for power in range(1, len(str(largest))))
        if ids.str.len_bytes().sum() != digits:
            return None
    return numbers
