"""Small algebra on a pair of factors whose product, L Rᴴ, is never formed."""

import numpy as np

from rankfold.base.arrays import Array

RANK_TOLERANCE = 1e-8  # singular values below this share of the largest do not count toward the rank
_ROUNDING = 1e-14


def thin_svd(left: Array, right: Array, significant: float = np.inf) -> tuple[Array, Array, Array]:
    """U, s and Vᴴ of the product, cut to its numerical rank. A `significant` size counts even beside a huge offset."""
    (left_basis, left_core), (right_basis, right_core) = np.linalg.qr(left), np.linalg.qr(right)
    u, s, vh = np.linalg.svd(left_core @ right_core.conj().T, full_matrices=False)
    kept = s > np.clip(significant, _ROUNDING * s.max(initial=0), RANK_TOLERANCE * s.max(initial=0))
    return left_basis @ u[:, kept], s[kept], vh[kept] @ right_basis.conj().T


def balanced(u: Array, s: Array, vh: Array) -> tuple[Array, Array]:
    """The factors U√S and V√S."""
    return u * np.sqrt(s), vh.conj().T * np.sqrt(s)


def with_typical_rows(factors: tuple[Array, Array], counts: tuple[Array, Array]) -> tuple[Array, Array]:
    """A row with no entries becomes the mean of the others."""
    left, right = (np.where(n[:, None] > 0, part, part[n > 0].mean(0)) for part, n in zip(factors, counts, strict=True))
    return left, right


def matrix_root(gram: Array, least: float = 0.0) -> Array:
    """C with C Cᵀ equal to a symmetric matrix whose eigenvalues are raised to at least `least`."""
    values, axes = np.linalg.eigh(gram)
    return axes * np.sqrt(np.maximum(values, least))


def principal_axes(left_root: Array, right_root: Array) -> tuple[Array, Array, Array]:
    """From roots of LᵀL and RᵀR: A, s and B such that L A and R B are the balanced factors of the SVD of L Rᵀ."""
    u, s, vh = np.linalg.svd(left_root.T @ right_root, full_matrices=False)
    kept = s > np.finfo(float).eps * s.max(initial=0)
    return right_root @ vh[kept].T / np.sqrt(s[kept]), s[kept], left_root @ u[:, kept] / np.sqrt(s[kept])
