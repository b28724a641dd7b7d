"""Batches of samples Ã whose mean is the matrix sought, and the stream that deals them out.

A matrix that is not symmetric is handled through its dilation [0 M; Mᵀ 0], whose rows are M's rows, then its columns.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rankfold.base.arrays import Array
from rankfold.errors import InputError
from rankfold.kernels.cpu.samples import add_entry_products, add_outer_products, sum_of_squares

_PROBED = 256  # samples of a batch that are measured against the current basis


class SampleLayout(NamedTuple):
    """The matrix that is sampled, and the symmetric one whose eigenvectors are found."""

    shape: tuple[int, int]
    symmetric: bool

    @property
    def offset(self) -> int:
        return 0 if self.symmetric else self.shape[0]

    @property
    def size(self) -> int:
        return self.offset + self.shape[1]

    @property
    def cells(self) -> float:
        return float(self.shape[0]) * self.shape[1]


class Entries(NamedTuple):
    """Entries drawn independently and uniformly from the whole matrix. Each stands for n1·n2 · value · e_row e_colᵀ."""

    rows: Array
    cols: Array
    values: Array

    def add_products(self, target: Array, source: Array, gain: float, layout: SampleLayout) -> None:
        add_entry_products(target, source, *self, gain * layout.cells, layout.offset)

    def energy(self, basis: Array, layout: SampleLayout) -> tuple[float, float]:
        """Σ‖Ãy‖² over the batch: for a random unit y, and for an average column of `basis`."""
        rows, cols, values = (part[:_PROBED] for part in self)
        reach = _squared_norms(basis[cols + layout.offset]) + (0 if layout.symmetric else _squared_norms(basis[rows]))
        probed = np.square(values, dtype=float) @ reach * len(self.values) / len(values) / basis.shape[1]
        typical = sum_of_squares(self.values) * (1 if layout.symmetric else 2) / layout.size
        return layout.cells**2 * typical, layout.cells**2 * probed


class Outer(NamedTuple):
    """Samples of rank one. Each stands for value · left rightᵀ, where `left` and `right` hold a vector per row."""

    left: Array
    right: Array
    values: Array

    def add_products(self, target: Array, source: Array, gain: float, layout: SampleLayout) -> None:
        add_outer_products(target, source, *self, gain, layout.offset)

    def energy(self, basis: Array, layout: SampleLayout) -> tuple[float, float]:
        """Σ‖Ãy‖² over the batch: for a random unit y, and for an average column of `basis`."""
        left, right = (np.square(self.values) * _squared_norms(side) for side in (self.left, self.right))
        typical, probed = left @ _squared_norms(self.right), left @ _squared_norms(self.right @ basis[layout.offset :])
        if not layout.symmetric:
            typical, probed = 2 * typical, probed + right @ _squared_norms(self.left @ basis[: layout.offset])
        return typical / layout.size, probed / basis.shape[1]


Batch = Entries | Outer


def _squared_norms(vectors: Array) -> Array:
    return np.einsum("ij,ij->i", vectors, vectors)


class Samples:
    """Deals out exactly as many samples as asked for, until the source ends."""

    def __init__(self, draw: Callable[[int], Batch | None], layout: SampleLayout) -> None:
        """`draw(count)` gives the next batch, of any size, or None at the end; `count` says how many are wanted."""
        self.draw, self.layout = draw, layout
        self.used = 0
        self.waiting: Batch | None = None

    def peek(self, count: int) -> Batch | None:
        self.waiting = self.waiting or self.draw(count)
        return self.waiting

    def take(self, count: int) -> Iterator[Batch]:
        end = self.used + count
        while (wanted := end - self.used) and (batch := self.peek(wanted)):
            kind = type(batch)
            self.waiting = kind(*(part[wanted:] for part in batch)) if len(batch.values) > wanted else None
            self.used += min(wanted, len(batch.values))
            yield kind(*(part[:wanted] for part in batch))


def from_batches(batches: Iterable[Any], layout: SampleLayout) -> Samples:
    """The user's own samples, checked one batch at a time, since the kernels index without checks."""

    def checked() -> Iterator[Batch]:
        for number, given in enumerate(batches):
            try:
                batch = _checked_batch(given, layout)
            except (TypeError, ValueError) as error:
                raise InputError(f"Batch {number} cannot be used: {error}.") from None
            if len(batch.values):
                yield batch

    stream = checked()
    return Samples(lambda _: next(stream, None), layout)


def _checked_batch(given: Any, layout: SampleLayout) -> Batch:
    if not isinstance(given, tuple | list) or len(given) != 3:
        raise ValueError("it must be (rows, cols, values) or rankfold.samplers.Outer(left, right, values)")
    first, second, values = map(np.asarray, given)
    if values.ndim != 1 or values.dtype.kind not in "fiub":
        raise ValueError(f"its values must be a list of real numbers, not {values.dtype} of shape {values.shape}")
    values = np.ascontiguousarray(values, np.float32 if values.dtype == np.float32 else float)
    if not values.size:
        return Entries(first, second, values)
    batch: Batch
    if isinstance(given, Outer):
        (left, left_sizes), (right, right_sizes) = (
            _scaled_vectors(name, side, (len(values), length))
            for name, side, length in zip(Outer._fields, (first, second), layout.shape, strict=False)
        )
        batch = Outer(left, right, values * left_sizes * right_sizes)
    else:
        rows, cols = (
            _positions(name, side, len(values), length)
            for name, side, length in zip(Entries._fields, (first, second), layout.shape, strict=False)
        )
        batch = Entries(rows, cols, values)
    if not np.isfinite(sum_of_squares(batch.values)):
        worst = np.nan_to_num(np.abs(batch.values), nan=np.inf).argmax()
        raise ValueError(f"sample {worst} has the value {batch.values[worst]}. Leave it out, or rescale the data")
    return batch


def _positions(name: str, given: Array, count: int, length: int) -> Array:
    if given.shape != (count,) or given.dtype.kind not in "iu":
        raise ValueError(
            f"its {name} must be {count} integers, one per value, not {given.dtype} of shape {given.shape}"
        )
    positions = np.ascontiguousarray(given, np.int32 if given.dtype == np.int32 else np.int64)
    unsigned = positions.view(f"u{positions.itemsize}")  # where negative numbers are the largest
    if unsigned.max() >= length:
        raise ValueError(f"its {name} must lie between 0 and {length - 1}; got {given[unsigned.argmax()]}")
    return positions


def _scaled_vectors(name: str, given: Array, shape: tuple[int, int]) -> tuple[Array, Array]:
    """Vectors scaled to suit float32, and the scale of each."""
    if given.shape != shape or given.dtype.kind not in "fiub":
        raise ValueError(f"its {name} must be real, of shape {shape}, not {given.dtype} of shape {given.shape}")
    sizes = np.abs(given, dtype=float).max(1)
    if not np.isfinite(sizes).all():
        raise ValueError(f"row {np.isfinite(sizes).argmin()} of its {name} is not finite. StreamingPCA allows gaps")
    return np.ascontiguousarray(given / np.where(sizes, sizes, 1)[:, None], np.float32), sizes
