"""Sources of unbiased samples of a matrix, for `rankfold.alecton` (De Sa, Olukotun and Ré 2015).

Each has a `variance_bound`: an s² with E[(vᵀÃw)²] ≤ s²‖v‖²‖w‖², which the theorem's step and horizon need.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import scipy.sparse

from rankfold.base.arrays import Array
from rankfold.data.entries.triplets import as_dense
from rankfold.data.samples import Batch, Entries, Outer, SampleLayout, Samples
from rankfold.errors import InputError, check_amount
from rankfold.kernels.cpu.samples import pick_entries

__all__ = ["Entries", "Entrywise", "Noisy", "Outer", "Rectangular", "Sampler", "Subspace", "Trace"]

_BATCH_NUMBERS = 1 << 16  # so that a batch stays in the cache between being drawn and being used


class Sampler(ABC):
    layout: SampleLayout
    variance_bound: float
    unit_variance: float
    """What noise of variance 1 on a sample's value adds to `variance_bound`."""
    batch_size: int = _BATCH_NUMBERS

    @abstractmethod
    def draw(self, count: int, rng: np.random.Generator) -> Batch:
        """`count` independent samples."""

    def stream(self, rng: np.random.Generator) -> Samples:
        return Samples(lambda count: self.draw(min(count, self.batch_size), rng), self.layout)


class Rectangular(Sampler):
    """Uniform entries of any matrix, whose leading singular vectors are then found."""

    def __init__(self, matrix: Any) -> None:
        self.matrix = _whole_matrix(matrix)
        self.layout = SampleLayout((len(self.matrix), self.matrix.shape[1]), symmetric=False)
        self.unit_variance = 2 * self.layout.cells
        self.variance_bound = self.unit_variance * _largest(self.matrix) ** 2

    def draw(self, count: int, rng: np.random.Generator) -> Entries:
        batch = Entries(np.empty(count, np.int32), np.empty(count, np.int32), np.empty(count, self.matrix.dtype))
        pick_entries(self.matrix, _random_words(count, rng), *batch)
        return batch


class Entrywise(Rectangular):
    """Uniform entries of a symmetric matrix."""

    def __init__(self, matrix: Any) -> None:
        super().__init__(matrix)
        self.layout = _symmetric_layout(self.matrix)
        self.unit_variance, self.variance_bound = self.unit_variance / 2, self.variance_bound / 2


class Trace(Sampler):
    """Measurements vᵀAw of a symmetric matrix, with v and w uniform on the unit sphere."""

    def __init__(self, matrix: Any) -> None:
        whole = _whole_matrix(matrix)
        self.layout = _symmetric_layout(whole)
        self.unit = _largest(whole) or 1.0
        self.matrix = (whole / self.unit).astype(np.float32)
        self.unit_variance = self.layout.cells
        self.variance_bound = 9 * (self.unit * float(np.linalg.norm(self.matrix))) ** 2
        self.batch_size = max(32, _BATCH_NUMBERS // len(whole))

    def draw(self, count: int, rng: np.random.Generator) -> Outer:
        n = len(self.matrix)
        left, right = pair = _normal_pairs((count, n), rng)
        pair *= n / np.sqrt(np.einsum("sij,sij->si", pair, pair))[..., None]  # length n makes the sample n²·value·v wᵀ
        return Outer(left, right, np.einsum("ij,ij->i", left @ self.matrix, right).astype(float) * (self.unit / n**2))


class Subspace(Sampler):
    """Two partial views of a random unit vector in the span of `basis`. The mean is the projector onto that span.

    `basis` is any matrix whose columns span it, the projector included. Each view keeps a `share` of the coordinates.
    """

    def __init__(self, basis: Any, *, share: float = 1.0) -> None:
        check_amount("share", share)
        if share > 1:
            raise InputError(f"share is the part of each vector that is seen, so at most 1; got {share!r}.")
        self.basis, self.share = orthonormal_basis(_whole_matrix(basis)), share
        n, rank = self.basis.shape
        if not rank:
            raise InputError("basis is all zero, so it spans nothing. Pass the vectors as its columns.")
        self.layout = SampleLayout((n, n), symmetric=True)
        leverage = np.square(self.basis).sum(1).max()
        self.unit_variance = self.variance_bound = float(rank * (1 + (1 / share - 1) * leverage)) ** 2
        self.batch_size = max(32, _BATCH_NUMBERS // n)

    def draw(self, count: int, rng: np.random.Generator) -> Outer:
        directions = rng.standard_normal((count, self.basis.shape[1]))
        directions *= np.sqrt(self.basis.shape[1]) / self.share / np.linalg.norm(directions, axis=1, keepdims=True)
        vectors = (directions @ self.basis.T).astype(np.float32)
        left, right = vectors * (rng.random((2, *vectors.shape), np.float32) < self.share)
        return Outer(left, right, np.ones(count))


class Noisy(Sampler):
    """Another sampler, each value v replaced by v·(1 + multiplicative·ξ) + additive·ξ′, for standard normal ξ, ξ′."""

    def __init__(self, sampler: Sampler, *, additive: float = 0.0, multiplicative: float = 0.0) -> None:
        if not isinstance(sampler, Sampler):
            raise InputError(f"Noisy wraps a sampler, such as Entrywise(A); got {type(sampler).__name__}.")
        check_amount("additive", additive, zero_allowed=True)
        check_amount("multiplicative", multiplicative, zero_allowed=True)
        self.sampler, self.additive, self.multiplicative = sampler, additive, multiplicative
        self.layout, self.unit_variance, self.batch_size = sampler.layout, sampler.unit_variance, sampler.batch_size
        self.variance_bound = sampler.variance_bound * (1 + multiplicative**2) + self.unit_variance * additive**2

    def draw(self, count: int, rng: np.random.Generator) -> Batch:
        batch, noise = self.sampler.draw(count, rng), _normal_pairs((count,), rng).astype(float)
        return batch._replace(values=batch.values * (1 + self.multiplicative * noise[0]) + self.additive * noise[1])


def orthonormal_basis(columns: Array) -> Array:
    """Of the span of these columns, which may be dependent."""
    u, s, _ = np.linalg.svd(columns, full_matrices=False)
    return u[:, s > s.max(initial=0) * np.sqrt(max(columns.shape)) * 10 * np.finfo(s.dtype).eps].astype(float)


def _random_words(pairs: int, rng: np.random.Generator) -> Array:
    return rng.integers(0, 1 << 64, pairs, np.uint64).view(np.uint32)


def _normal_pairs(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Two float32 arrays of standard normals. Box–Muller vectorises, and NumPy's ziggurat does not."""
    radius, angle = pair = _random_words(int(np.prod(shape)), rng).astype(np.float32).reshape(2, *shape)
    radius = np.sqrt(-2 * np.log((radius + 1) * np.float32(2**-32 * (1 - 2**-23))))  # never log(0), nor a zero vector
    angle *= np.float32(2 * np.pi * 2**-32)
    np.cos(angle, out=pair[0])
    np.sin(angle, out=pair[1])
    pair *= radius
    return pair


def _whole_matrix(given: Any) -> Array:
    if scipy.sparse.issparse(given):
        raise InputError("A sampler needs a dense matrix. For one that is partly observed, use rankfold.complete.")
    matrix = np.ascontiguousarray(as_dense(given, "The matrix"))
    if not np.isfinite(_largest(matrix)):
        i, j = np.argwhere(~np.isfinite(matrix))[0]
        raise InputError(
            f"A sampler needs every entry, and [{i}, {j}] is {matrix[i, j]}. For gaps, use rankfold.complete."
        )
    return matrix


def _largest(matrix: Array) -> float:
    return float(max(matrix.max(), -matrix.min()))


def _symmetric_layout(matrix: Array) -> SampleLayout:
    n, tolerance = len(matrix), 1e-5 * _largest(matrix)
    if matrix.shape != (n, n) or any(
        _largest(matrix[i : i + 256] - matrix[:, i : i + 256].T) > tolerance for i in range(0, n, 256)
    ):
        raise InputError(f"This sampler needs a symmetric matrix, and this {matrix.shape} one is not. Use Rectangular.")
    return SampleLayout((n, n), symmetric=True)
