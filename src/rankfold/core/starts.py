"""Where a gradient method begins: the spectral start, a small random one, or factors that the user gives."""

from typing import Any

import numpy as np
from scipy.linalg import eigh
from scipy.sparse.linalg import eigsh, svds

from rankfold.base.arrays import Array
from rankfold.core.factors import balanced
from rankfold.data.linear_operator import as_operator, densified
from rankfold.data.problem import Problem
from rankfold.errors import InputError

Factors = tuple[Array, Array]
_DIRECT_SIDE = 48  # up to this many rows or columns, a full decomposition is quicker; for an array, four times as many
_LANCZOS_TOLERANCE = 1e-10
_ROUGH_TOLERANCE = 3e-2


def leading_triplets(
    matrix: Any, count: int, rng: np.random.Generator, *, psd: bool = False, rough: bool = False
) -> tuple[Array, Array, Array]:
    """U, s and Vᴴ of the `count` largest singular values of an array, sparse array or LinearOperator, largest first.

    With `psd`, the algebraically largest eigenpairs of its Hermitian part instead: s may be negative, and V is U.
    `rough` is quicker, and gives only a digit or two.
    """
    n1, n2 = matrix.shape
    tolerance = _ROUGH_TOLERANCE if rough else _LANCZOS_TOLERANCE
    if min(n1, n2) <= max(_DIRECT_SIDE * (4 if isinstance(matrix, np.ndarray) else 1), 3 * count):
        dense = densified(matrix)
        if rough and not psd and n2 <= n1:
            squares, v = eigh(dense.conj().T @ dense, subset_by_index=(n2 - count, n2 - 1), check_finite=False)
            if squares[0] > 0:
                s, v = np.sqrt(squares[::-1]), v[:, ::-1]
                return dense @ v / s, s, v.conj().T
        if not psd:
            u, s, vh = np.linalg.svd(dense, full_matrices=False)
            return u[:, :count], s[:count], vh[:count]
        s, u = np.linalg.eigh((dense + dense.conj().T) / 2)
    else:
        operator = as_operator(matrix)
        operator = (operator + operator.H) / 2 if psd else operator
        start = rng.standard_normal(min(n1, n2))
        size = np.abs(operator.matvec(start) if n2 <= n1 else operator.rmatvec(start)).max()
        if size == 0:  # ARPACK refuses the zero matrix
            return np.eye(n1, count), np.zeros(count), np.eye(count, n2)
        operator = operator / size  # its tolerance is absolute for small eigenvalues
        if not psd:
            u, s, vh = svds(operator, count, v0=start, tol=np.sqrt(tolerance))  # svds squares it
            order = np.argsort(-s)
            return u[:, order], size * s[order], vh[order]
        s, u = eigsh(operator, count, which="LA", v0=start.astype(operator.dtype), tol=tolerance)
        s = size * s
    order = np.argsort(-s)[:count]
    return u[:, order], s[order], u[:, order].conj().T


def no_factors(problem: Problem) -> Factors:
    """The zero matrix, as factors without columns."""
    n1, n2 = problem.shape
    return np.zeros((n1, 0), problem.dtype), np.zeros((n2, 0), problem.dtype)


def appended(factors: Factors, more: Factors, *, psd: bool = False) -> Factors:
    left = np.hstack([factors[0], more[0]])
    return left, left if psd else np.hstack([factors[1], more[1]])


def spectral_start(
    problem: Problem, rank: int, rng: np.random.Generator, *, psd: bool = False, onto: Factors | None = None
) -> Factors:
    """Balanced factors of the best rank-`rank` approximation to the back-projected data.

    With `onto`, a step of rank growth: those factors, and then a rough approximation to what they leave unexplained.
    """
    factors = onto or no_factors(problem)
    u, s, vh = leading_triplets(problem.misfit(*factors), rank, rng, psd=psd, rough=onto is not None)
    # A column clipped to zero could never grow, so a negative eigenvalue keeps its size.
    left, right = (np.ascontiguousarray(factor, problem.dtype) for factor in balanced(u, np.abs(s), vh))
    return appended(factors, (left, right), psd=psd)


def random_start(problem: Problem, rank: int, size: float, rng: np.random.Generator, *, psd: bool = False) -> Factors:
    """Gaussian factors whose columns have a norm of about `size`."""

    def draw(length: int) -> Array:
        factor: Array = rng.standard_normal((length, rank))
        if problem.dtype.kind == "c":
            factor = (factor + 1j * rng.standard_normal((length, rank))) / np.sqrt(2)
        return size / np.sqrt(length) * factor

    left = draw(problem.shape[0])
    return left, left if psd else draw(problem.shape[1])


def given_start(
    shape: tuple[int, int],
    dtype: np.dtype[Any],
    init: Any,
    rank: int | None = None,
    *,
    psd: bool = False,
    copy: bool = True,
) -> Factors:
    """Checked copies of a pair of factors, or of a `Fit`'s. A PSD problem also takes one factor alone."""
    if hasattr(init, "left"):
        init = init.left, init.right
    elif psd and isinstance(init, np.ndarray) and init.ndim == 2:
        init = init, init
    try:
        left, right = (np.asarray(factor).astype(dtype, order="C", casting="same_kind", copy=copy) for factor in init)
    except (TypeError, ValueError):
        raise InputError(
            f"init must be 'spectral', 'random', a Fit or a pair of {dtype} factors; got {type(init).__name__}."
        ) from None
    width = rank or (left.shape[-1] if left.ndim == 2 else 1)
    if (left.shape, right.shape) != (wanted := tuple((length, width) for length in shape)):
        raise InputError(f"The factors in init must have shapes {wanted}; got {(left.shape, right.shape)}.")
    if not (np.isfinite(left).all() and np.isfinite(right).all()):
        raise InputError("The factors in init hold NaN or infinity. Start from 'spectral', or from a finite fit.")
    if psd and not np.array_equal(left, right):
        raise InputError("With psd=True the two factors in init must be the same. Pass one of them alone.")
    return left, left if psd else right
