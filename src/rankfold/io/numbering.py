"""Ids numbered as they stream past, in four bytes each."""

from array import array

import numpy as np
import polars as pl

from rankfold.arrays import Array

_TABLE_SIZE = 1 << 24


class Numbering:
    """Ids compare as text. Small whole numbers, the usual case, index a table instead of being hashed."""

    def __init__(self) -> None:
        self._categories = pl.Categorical(pl.Categories.random())
        self._codes = array("i")  # grows in place, where joining parts would briefly need twice the memory
        self._spans: dict[bool, list[slice]] = {False: [], True: []}  # by whether the codes are hashed
        self._witness: pl.Series | None = None  # polars forgets the categories once no series uses them

    def add(self, ids: pl.Series) -> None:
        """Integers or text, none of them null."""
        codes = numbers = _as_small_numbers(ids)
        if codes is None:
            self._witness = ids.cast(pl.String).cast(self._categories)
            codes = self._witness.to_physical()
        self._spans[numbers is None].append(slice(len(self._codes), len(self._codes) + len(ids)))
        self._codes.frombytes(codes.to_numpy().tobytes())

    def finish(self) -> tuple[pl.Series, Array]:
        """The distinct ids, sorted as text, and the int32 place among them of every id that was added."""
        codes, found = np.frombuffer(self._codes, np.int32), []
        for hashed, spans in self._spans.items():
            present = np.zeros(max((codes[span].max(initial=0) for span in spans), default=0) + 1, bool)
            for span in spans:
                present[codes[span]] = True
            distinct = pl.Series(np.flatnonzero(present), dtype=pl.UInt32)
            found.append((spans, present, (distinct.cat.to(self._categories) if hashed else distinct).cast(pl.String)))
        ids = pl.concat(texts for *_, texts in found).unique().sort()
        for spans, present, texts in found:
            places = np.zeros(len(present), np.int32)
            places[present] = ids.search_sorted(texts).to_numpy()
            for span in spans:
                codes[span] = places.take(codes[span])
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
