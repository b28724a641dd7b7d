"""The result of completing an array with three or more axes: an average of fits to its unfoldings."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rankfold.base.archive import write_archive
from rankfold.base.arrays import Array, check_memory
from rankfold.base.atomic import PathLike
from rankfold.core.fit import Fit, Solved, checked_positions
from rankfold.core.loop import HISTORY, StopReason
from rankfold.errors import InputError, check_level
from rankfold.kernels.threads import slices

Axes = tuple[int, ...]
_BLOCK = 1 << 18  # cells that are predicted at a time


class Unfolding(NamedTuple):
    """The matrix whose columns run over `columns`, some of the axes of an array, and whose rows run over the rest."""

    array_shape: tuple[int, ...]
    columns: Axes

    @property
    def sides(self) -> tuple[Axes, Axes]:
        return tuple(axis for axis in range(len(self.array_shape)) if axis not in self.columns), self.columns

    @property
    def shape(self) -> tuple[int, int]:
        n1, n2 = (math.prod(self.array_shape[axis] for axis in side) for side in self.sides)
        return n1, n2

    def of(self, array: Array) -> Array:
        return array.transpose(sum(self.sides, ())).reshape(self.shape)

    def cells(self, indices: tuple[Array, ...]) -> tuple[Array, Array]:
        rows, cols = (
            np.ravel_multi_index([indices[axis] for axis in side], [self.array_shape[axis] for axis in side])
            for side in self.sides
        )
        return np.asarray(rows), np.asarray(cols)


def shares_of(weights: Array, deviations: Array) -> Array:
    """Each unfolding's share of each cell: its weight over its variance there, so it yields where it saw little."""
    deviations = deviations.clip(np.finfo(float).tiny)
    shares = weights[:, None] * (deviations.min(0) / deviations) ** 2
    return shares / shares.sum(0)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ArrayFit(Solved):
    """An array with three or more axes, kept as fits to unfoldings of it. It is used as a `Fit` is."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    unfoldings: dict[Axes, Fit]
    """By the axes that form the columns; the one with the most say is first. A complex array's real and imaginary parts
    lie along a further, last axis."""
    weights: Array
    """Of the unfoldings, for `shares_of`."""
    noise: float
    """That of the first unfolding."""
    miss_quantiles: Array
    """Evenly spaced quantiles of the misses on hidden cells, in deviations. Empty if there were none to go by."""
    method = "auto"

    @property
    def rank(self) -> int:
        """That of the first unfolding."""
        return next(iter(self.unfoldings.values())).rank

    def predict(self, *indices: ArrayLike) -> Array:
        """The entries at these positions: one array for each axis, which broadcast against each other."""
        cells = self._positions(indices)
        if self.dtype.kind != "c":
            return self._averaged(cells)[0].astype(self.dtype)
        real, imaginary = (self._averaged((*cells, np.full_like(cells[0], part)))[0] for part in (0, 1))
        return np.asarray(real + 1j * imaginary, self.dtype)

    def interval(self, *indices: ArrayLike, level: float = 0.9) -> tuple[Array, Array]:
        """(low, high) for a new observation at each position, as wide as the misses on hidden cells call for."""
        check_level(level)
        if self.dtype.kind == "c":
            raise InputError("Intervals need a real array, and this fit is complex. Its `noise` gives their scale.")
        centre, low, high = self._averaged(self._positions(indices), level)
        widening = 1.0
        if len(quantiles := self.miss_quantiles):
            widening = np.interp(level, np.linspace(0, 1, len(quantiles)), quantiles) / NormalDist().inv_cdf(
                (1 + level) / 2
            )
        return centre + widening * (low - centre), centre + widening * (high - centre)

    def to_dense(self) -> Array:
        size = math.prod(self.shape)
        check_memory(size * self.dtype.itemsize, f"A dense array of shape {self.shape}", "Use predict().")
        dense = np.empty(size, self.dtype)
        for block in slices(size, _BLOCK):
            dense[block] = self.predict(*np.unravel_index(np.arange(block.start, block.stop), self.shape))
        return dense.reshape(self.shape)

    def save(self, path: PathLike) -> None:
        """Write a `.npz` that `rankfold.load` reads (docs/formats.md)."""
        arrays: dict[str, ArrayLike] = {name: getattr(self, name) for name in _PLAIN_MEMBERS}
        arrays |= {"dtype": self.dtype.name, "stop_reason": self.stop_reason.value}
        for number, (columns, fit) in enumerate(self.unfoldings.items()):
            arrays |= {f"{number}.{name}": part for name, part in {"columns": columns, **fit.to_arrays()}.items()}
        write_archive(path, "fit", arrays)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> "ArrayFit":
        """The inverse of `save`. Shapes are checked, because kernels index without checks."""
        shape, dtype = tuple(map(int, arrays["shape"])), np.dtype(str(arrays["dtype"]))
        weights, quantiles = (arrays[name].astype(float, casting="same_kind").ravel() for name in _PLAIN_MEMBERS[-2:])
        unfoldings = {}
        for prefix in (f"{number}." for number in range(len(weights))):
            own = {name.removeprefix(prefix): part for name, part in arrays.items() if name.startswith(prefix)}
            unfolding, fit = Unfolding(real_shape(shape, dtype), tuple(map(int, own["columns"]))), Fit.from_arrays(own)
            if fit.shape != unfolding.shape or len(sum(unfolding.sides, ())) != len(unfolding.array_shape):
                raise ValueError(f"{prefix}left and {prefix}right do not unfold the shape {shape}")
            unfoldings[unfolding.columns] = fit
        if dtype.kind not in "fc" or not 0 < len(unfoldings) == len(weights) or not (weights > 0).all():
            raise ValueError("dtype or weights is wrong")
        return cls(
            shape=shape,
            dtype=dtype,
            unfoldings=unfoldings,
            weights=weights,
            stop_reason=StopReason(str(arrays["stop_reason"])),
            history=arrays["history"].astype(HISTORY, casting="equiv").reshape(-1),
            noise=float(arrays["noise"]),
            miss_quantiles=quantiles,
        )

    def _averaged(self, cells: tuple[Array, ...], level: float | None = None) -> Array:
        """The predictions at these cells, and after them the ends of the intervals if there is a `level`."""
        result, shape = np.empty((3 if level else 1, cells[0].size)), real_shape(self.shape, self.dtype)
        for block in slices(cells[0].size, _BLOCK):
            answers, deviations = [], []
            for columns, fit in self.unfoldings.items():
                at = Unfolding(shape, columns).cells(tuple(index.flat[block] for index in cells))
                answers.append([fit.predict(*at), *(fit.interval(*at, level=level) if level else ())])
                deviations.append(fit.posterior.deviation(*at) if len(self.weights) > 1 else np.ones(len(at[0])))
            result[:, block] = np.einsum("uc,uac->ac", shares_of(self.weights, np.array(deviations)), np.array(answers))
        return result.reshape(len(result), *cells[0].shape)

    def _positions(self, indices: tuple[ArrayLike, ...]) -> tuple[Array, ...]:
        if len(indices) != len(self.shape):
            raise InputError(f"Give a position along each of the {len(self.shape)} axes; got {len(indices)}.")
        named = {f"Indices on axis {axis}": index for axis, index in enumerate(indices)}
        return tuple(index.astype(np.intp, copy=False) for index in checked_positions(named, self.shape))

    def __repr__(self) -> str:
        ranks = {columns: fit.rank for columns, fit in self.unfoldings.items()}
        return (
            f"ArrayFit(shape={self.shape}, ranks={ranks}, n_iter={self.n_iter}, stop_reason={self.stop_reason.value!r})"
        )


_PLAIN_MEMBERS = "shape", "history", "noise", "weights", "miss_quantiles"


def real_shape(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[int, ...]:
    return (*shape, 2) if dtype.kind == "c" else shape
