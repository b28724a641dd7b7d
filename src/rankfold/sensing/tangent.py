"""Linear least squares on the tangent space at a low-rank matrix U S Vᴴ: the matrices P Vᴴ + U Qᴴ.

A tangent is kept as one array, P above Q. For a PSD matrix V is U and Q is P.
"""

from collections.abc import Callable, Iterator

import numpy as np

from rankfold.base.arrays import Array


class TangentSpace:
    def __init__(self, u: Array, v: Array, *, psd: bool) -> None:
        self.u, self.v, self.psd = u, v, psd
        self._halves = u.conj().T / 2, v.conj().T / 2

    def project(self, products: Array) -> Array:
        """The tangent nearest to a matrix W, from W V above Wᴴ U."""
        u, v, (half_u, half_v) = self.u, self.v, self._halves
        p, q = products[: len(u)], products[len(u) :]
        if not self.psd:
            return np.concatenate([p - u.dot(half_u.dot(p)), q - v.dot(half_v.dot(q))])
        core = half_u.dot(p := (p + q) / 2)
        return np.concatenate([p - u.dot(1.5 * core - 0.5 * core.conj().T)] * 2)

    def norm(self, tangent: Array) -> float:
        u, v = self.u, self.v
        p, q = tangent[: len(u)], tangent[len(u) :]
        across = p + u @ (q.conj().T @ v)
        return float(np.hypot(np.linalg.norm(across), np.linalg.norm(q - v @ (v.conj().T @ q))))

    def retract(self, values: Array, tangent: Array) -> tuple[Array, Array, Array]:
        """U, s and V of the best approximation to U diag(values) Vᴴ + tangent that is no wider, and PSD if need be."""
        u, v, width = self.u, self.v, len(values)
        p, q = tangent[: len(u)], tangent[len(u) :]
        if self.psd:
            basis, core = np.linalg.qr(np.hstack([u, u * values / 2 + p]))
            half = core[:, :width] @ core[:, width:].conj().T
            s, axes = np.linalg.eigh(half + half.conj().T)
            kept = np.flatnonzero(s > 0)[::-1][:width]
            return (u := basis @ axes[:, kept]), s[kept], u
        left_basis, left_core = np.linalg.qr(np.hstack([u * values + p, u]))
        right_basis, right_core = np.linalg.qr(np.hstack([v, q]))
        left, s, right = np.linalg.svd(left_core @ right_core.conj().T)
        return left_basis @ left[:, :width], s[:width], right_basis @ right[:width].conj().T

    def conjugate_gradients(
        self, times: Callable[[Array], Array], target: Array
    ) -> Iterator[tuple[Array, float, float]]:
        """Solve times(x) = target. Yields each x, the share of the gradient left, and the last fall in the loss."""
        size = np.abs(target).max()
        if not size:
            return
        remainder = target / size  # `times` may be single precision
        solution, direction = np.zeros_like(target), self.project(remainder)
        first = energy = np.vdot(remainder, direction).real
        while energy > 0:
            product = times(direction)
            if not (bend := np.vdot(direction, product).real) > 0:
                return
            length = energy / bend
            solution, remainder = solution + length * direction, remainder - length * product
            projected, before = self.project(remainder), energy
            energy = np.vdot(remainder, projected).real
            direction = projected + energy / before * direction
            yield size * solution, np.sqrt(max(energy, 0) / first), size**2 * length * before
