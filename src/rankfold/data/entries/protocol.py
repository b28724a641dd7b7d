"""Observed entries wherever they are, and the layouts that solvers ask of them. A new device implements these."""

from abc import abstractmethod
from typing import Protocol

from rankfold.base.arrays import Array
from rankfold.data.entries.backend import Backend, Recoding
from rankfold.data.entries.grouped import Units
from rankfold.data.entries.triplets import Triplets
from rankfold.data.problem import LeastSquares


class ObservedEntries(Protocol):
    shape: tuple[int, int]
    itemsize: int
    """Of a value: 4 or 8."""

    def backend(self, units: Units | None = None, recode: Recoding | None = None) -> Backend:
        """By default in the standard units of the values, which are first recoded."""

    def digest(self) -> int:
        """The same for the same entries, in any order and on any device."""


class ResidentEntries(ObservedEntries):
    """ObservedEntries in one device's memory, as shards are not."""

    n_entries: int
    weights: Array | None
    sample: Array
    """A few thousand of the values, evenly spread."""

    @abstractmethod
    def triplets(self, stride: int = 1) -> Triplets:
        """One entry in every `stride`, on the host."""

    @abstractmethod
    def least_squares(self, scale: float = 1.0) -> LeastSquares:
        """In float64, with the values divided by `scale`. It has no weights."""
