"""PCA of a stream of rows in one pass and constant memory.

Rows wait in a block of fixed length and join the summary when it is full, so the result depends on the rows alone, not
on how they were batched, saved or looked at. Waiting rows are float32, as differences from the mean so far. Their wild
cells are left out as they join.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from rankfold.base.arrays import Array, check_memory
from rankfold.data.entries.triplets import infinity_error
from rankfold.errors import InputError, check_amount, check_count
from rankfold.kernels.cpu.rows import LARGEST, take_rows
from rankfold.kernels.threads import slices, using_threads
from rankfold.schema.codes import Code
from rankfold.streaming.scatter import axis_count
from rankfold.streaming.subspace import PrincipalSubspace
from rankfold.streaming.summary import BlockSums, Settings, Summary
from rankfold.streaming.wild import WildCells, find_wild

Rows: TypeAlias = Array | scipy.sparse.csr_array
"""float32 or float64, with NaN in the gaps. A cell absent from a sparse matrix is zero."""

WARM_UP = 32
MAX_BLOCK = 2048
_LATE_STRIDE = 128
_BLOCK_CELLS = 1 << 22


class Oversized(InputError):
    """A cell too large for a float32 block."""

    def __init__(self, row: int, column: int, value: float) -> None:
        super().__init__(row, column, value)
        self.row, self.column = row, column
        self.complaint = (
            f"is {value:g}, over {LARGEST:g} times the first row's size. Correct it, or mark it as missing."
        )

    def __str__(self) -> str:
        return f"X[{self.row}, {self.column}] {self.complaint}"


class Tracker:
    def __init__(
        self, n_columns: int, *, rank: int | None = None, half_life: float | None = None, standardize: bool = False
    ) -> None:
        check_count("The number of components", rank)
        check_amount("half_life", half_life)
        if half_life is not None and half_life < 1:
            raise InputError(f"half_life is a number of rows, so at least 1; got {half_life!r}.")
        rank = int(rank or min(10, max(1, n_columns // 3)))
        if rank > n_columns:
            raise InputError(
                f"{rank} components were asked for, and rows have only {n_columns} columns. Ask for fewer."
            )
        self.settings = Settings(rank, float(half_life or math.inf), bool(standardize))
        length = min(
            max(_BLOCK_CELLS // n_columns, 2 * axis_count(rank)), max(self.settings.half_life / 2, 8), MAX_BLOCK
        )
        needed = n_columns * (8 * length + 48 * axis_count(rank))
        check_memory(needed, f"Tracking {n_columns:,} columns", "Use fewer columns or components.")
        self._length, self.n_rows, self.n_columns = int(length), 0, n_columns
        self._new_block(math.ceil(WARM_UP / self._length) * self._length)  # in fewer rows a spike would not stand out
        self.summary = Summary.empty(n_columns, self.settings)
        self.origin = np.full(n_columns, np.nan)
        """What the block and the summary's mean are measured from; NaN until the column has had a value."""
        self.unit = 0.0
        """A power of two near the first values, by which rows are divided to fit float32; 0 until one is not zero."""
        self.keep: tuple[Code, ...] = ()
        """Values that are data however wild they look, or "all"."""
        self.wild = WildCells()
        """The latest cells that were left out of the summary."""
        self._first_rows = np.zeros((0, n_columns))
        self._views: dict[int, PrincipalSubspace] = {}

    @property
    def waiting(self) -> int:
        return self.n_rows % len(self.block)

    def _new_block(self, length: int) -> None:
        self.block, self.gaps = np.empty((length, self.n_columns), np.float32), np.empty(length, np.int64)

    def differences(self, **asked: float | None) -> list[str]:
        """The names of the settings that are not as asked. None asks for nothing."""
        return [name for name, value in asked.items() if value is not None and value != getattr(self.settings, name)]

    def update(self, rows: Rows) -> None:
        """Take in these rows: all of them or, if one is refused, none."""
        with self._all_or_none():
            start = 0
            while start < rows.shape[0]:
                part = dense(rows[start : start + len(self.block) - self.waiting])
                self._take(part, start)
                start += len(part)

    def follow(self, rows: Rows) -> tuple[Array, Array]:
        """Score and fill each row from the rows before it, then take it in.

        The first WARM_UP rows of a stream, having too little before them, are judged with those of them that have come.
        """
        scores, filled, start = np.empty(rows.shape[0]), np.empty(rows.shape), 0
        with self._all_or_none(), using_threads():
            while start < rows.shape[0]:
                if self.n_rows < WARM_UP:
                    room = min(WARM_UP - self.n_rows, len(self.block) - self.waiting)
                    model = None
                else:  # renewed with each block and, while the stream is young, each time it grows by a third or a half
                    stride = 1 << self.n_rows.bit_length() - 2
                    stride = stride if stride < len(self.block) // 2 else MAX_BLOCK
                    # A column that starts late would otherwise stay unfilled for the rest of a long block.
                    is_awaited = stride > _LATE_STRIDE and self.summary.weight and not self.summary.known.all()
                    stride = _LATE_STRIDE if is_awaited else stride
                    room = min(stride - self.waiting % stride, len(self.block) - self.waiting)
                    count = self.waiting - self.waiting % stride
                    is_idle = is_awaited and np.isnan(self.block[:count, ~self.summary.known]).all()
                    model = self._view(0 if is_idle else count)
                self._take(part := dense(rows[start : start + room]), start)
                done = slice(start, start := start + len(part))
                scores[done], filled[done] = (model or self.subspace()).assess(part)
        return scores, filled

    @contextmanager
    def _all_or_none(self) -> Iterator[None]:
        before = self.__dict__.copy()  # enough, since nothing is changed in place but the block's unused rows
        try:
            yield
        except BaseException:
            self.__dict__.update(before)
            raise

    def subspace(self) -> PrincipalSubspace:
        """Of every row so far."""
        return self._view(self.waiting)

    def _view(self, count: int) -> PrincipalSubspace:
        if count not in self._views:
            with using_threads():
                summary = self._absorbed(count, self.n_rows - self.waiting)[0]
                view = PrincipalSubspace(summary, self.origin, self.unit or 1.0)
            self._views = dict(list(self._views.items())[-1:]) | {count: view}
        return self._views[count]

    def all_wild(self) -> WildCells:
        """With those among the waiting rows, which later rows may yet show to be a new level."""
        block = self.block[: self.waiting]
        return self.wild.joined(self._wild(block, self.summary.survey(block), self.n_rows - self.waiting))

    def _wild(self, block: Array, survey: BlockSums, first: int) -> WildCells:
        unit = self.unit or 1.0
        return find_wild(block, survey.ends, self.summary, first, self.origin, unit, self.keep, self.wild.values)

    def _absorbed(self, count: int, first: int) -> tuple[Summary, WildCells]:
        """With the block's first `count` rows, which begin at this row of the stream."""
        block, gaps = self.block[:count], self.gaps[:count]
        if len((wild := self._wild(block, survey := self.summary.survey(block), first)).rows):
            block, gaps = block.copy(), gaps + np.bincount(wild.rows - first, minlength=count)
            block[wild.rows - first, wild.columns] = np.nan
            survey = self.summary.survey(block)
        return self.summary.absorb(block, gaps, survey, first + count), wild

    def _take(self, rows: Array, start: int) -> None:
        if len(self._first_rows) == self.n_rows < 3:
            rows, start = self._begin_again(rows), start - len(self._first_rows)
            self._first_rows = rows[:2].astype(float)
        if not self.unit or np.isnan(self.origin).any():
            self._find_origin(rows)
        room = slice(self.waiting, self.waiting + len(rows))
        if (bad := take_rows(rows, self.origin, 1 / (self.unit or 1), self.block[room], self.gaps[room])) >= 0:
            column = int(np.nanargmax(np.abs(rows[bad])))
            if np.isinf(rows[bad, column]):
                raise infinity_error("X", start + bad, column)
            raise Oversized(start + bad, column, rows[bad, column])
        self.n_rows += len(rows)
        if not self.waiting:
            self._commit()

    def _begin_again(self, rows: Array) -> Array:
        """The origin is the median of the first three rows: measured from a spike, float32 would lose the others."""
        if self.n_rows:
            rows, self.block = np.vstack([self._first_rows, rows]), np.empty_like(self.block)
        self.origin, self.unit, self.n_rows = np.full(self.n_columns, np.nan), 0.0, 0
        if len(rows) >= 3:
            a, b, c = rows[:3]
            middle = np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))
            if (lacking := np.flatnonzero(np.isnan(middle))).size:  # of two values, the larger is the likelier spike
                middle[lacking] = rows[np.argsort(np.abs(rows[:3, lacking]), 0)[0], lacking]
            self._find_origin(middle[None])
        return rows

    def _find_origin(self, rows: Array) -> None:
        for row in rows:
            unset = np.isnan(self.origin)
            if self.unit and not unset.any():
                break
            self.origin = np.where(unset, np.where(np.isinf(row), 0, row), self.origin)
            if not self.unit and (size := float(np.abs(row).max(initial=0, where=np.isfinite(row)))):
                self.unit = math.ldexp(1, min(max(math.frexp(size)[1], -1000), 1000))

    def _commit(self) -> None:
        with using_threads():
            summary, wild = self._absorbed(len(self.block), self.n_rows - len(self.block))
        self.wild = self.wild.joined(wild) if len(wild.rows) else self.wild
        self.origin = self.origin + self.unit * summary.mean
        self.summary = replace(summary, mean=np.zeros(self.n_columns), extremes=summary.extremes - summary.mean)
        self._new_block(self._length)
        self._views = {}

    def to_arrays(self) -> dict[str, ArrayLike]:
        """The members of the saved state (docs/streaming.md)."""
        own: dict[str, ArrayLike] = {
            "origin": self.origin,
            "unit": self.unit,
            "n_rows": self.n_rows,
            "waiting": self.block[: self.waiting],
            "first_rows": self._first_rows[: 2 * (self.n_rows < 3)],
            "wild": np.array(self.wild, float),
            "keep": np.array(self.keep, str),
        }
        saved = "squares", "known", "extremes", "weight", "squared_weight"
        summary = {name: getattr(self.summary, name) for name in saved}
        return own | self.settings._asdict() | summary | {"scatter": self.summary.scatter.matrix}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> "Tracker":
        (n_columns,), half_life = arrays["origin"].shape, float(arrays["half_life"])
        self = cls(
            n_columns,
            rank=int(arrays["rank"]),
            half_life=None if half_life == math.inf else half_life,
            standardize=bool(arrays["standardize"]),
        )
        self.origin, self.unit, self.n_rows = (
            arrays["origin"].astype(float),
            float(arrays["unit"]),
            int(arrays["n_rows"]),
        )
        if len(arrays["waiting"]) < self.n_rows:
            self._new_block(self._length)
        self.block[: self.waiting] = arrays["waiting"].reshape(self.waiting, n_columns)
        self.gaps[: self.waiting] = np.isnan(self.block[: self.waiting]).sum(1)
        self._first_rows = arrays.get("first_rows", self._first_rows).astype(float).reshape(-1, n_columns)
        self.keep = tuple(map(str, arrays.get("keep", ())))
        rows, columns, values = arrays.get("wild", np.zeros((3, 0)))
        self.wild = WildCells(rows.astype(int), columns.astype(int), values)
        blank = self.summary.scatter
        self.summary = Summary(
            self.settings,
            np.zeros(n_columns),
            type(blank)(
                arrays["scatter"].astype(float).reshape(len(blank.matrix) or len(arrays["scatter"]), n_columns)
            ),
            arrays["squares"].astype(float).reshape(n_columns),
            arrays["known"].astype(bool).reshape(n_columns),
            arrays["extremes"].astype(float).reshape(2, n_columns),
            float(arrays["weight"]),
            float(arrays["squared_weight"]),
        )
        return self


def dense(rows: Rows) -> Array:
    return np.ascontiguousarray(rows if isinstance(rows, np.ndarray) else rows.toarray())


def dense_blocks(rows: Rows) -> Iterator[Array]:
    """The rows, in dense pieces of bounded size, with infinity refused."""
    for part in slices(rows.shape[0], max(1, _BLOCK_CELLS // 16 // rows.shape[1])):
        if (infinite := np.isinf(piece := dense(rows[part]))).any():
            row, column = np.argwhere(infinite)[0]
            raise infinity_error("X", part.start + row, column)
        yield piece
