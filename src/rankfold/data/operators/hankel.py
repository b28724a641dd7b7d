"""Samples of a signal whose Hankel matrix, H(x)[i, j] = x[i + j], has low rank: a sum of a few exponentials."""

import numpy as np
import scipy.fft
from numpy.typing import ArrayLike
from scipy.sparse.linalg import LinearOperator

from rankfold.base.arrays import Array
from rankfold.data.linear_operator import implicit_matrix
from rankfold.data.operators.base import Operator, as_positions
from rankfold.errors import InputError, check_count


class Hankel(Operator):
    """y = x[positions], for M = H(x) with `n_rows` rows, by default as square as can be. All by FFT: O(k n log n).

    `sense` holds the matrix to Hankel form, and `signal(fit.left, fit.right)` is then the whole of x.
    """

    def __init__(self, length: int, positions: ArrayLike, *, n_rows: int | None = None) -> None:
        check_count("length", length)
        check_count("n_rows", n_rows)
        n1 = n_rows or (length + 1) // 2
        if n1 > length:
            raise InputError(f"n_rows can be at most the signal's length, {length}; got {n_rows}.")
        self.length, self.positions = length, as_positions(positions, "positions", length)
        super().__init__((n1, length + 1 - n1), len(self.positions))
        self.weights = np.minimum(
            np.minimum(np.arange(1, length + 1), np.arange(length, 0, -1)), min(self.matrix_shape)
        )
        """How many cells lie on each anti-diagonal."""
        self._padded = scipy.fft.next_fast_len(length)

    def signal(self, left: Array, right: Array) -> Array:
        """The means of the anti-diagonals of `left @ right.conj().T`."""
        sums = scipy.fft.ifft(np.einsum("fk,fk->f", self._spectrum(left), self._spectrum(right.conj())))[: self.length]
        return (sums if np.iscomplexobj(left) or np.iscomplexobj(right) else sums.real) / self.weights

    def matrix(self, signal: Array) -> LinearOperator:
        """H(signal), without forming it."""
        spectrum, (n1, n2) = self._spectrum(signal[:, None]), self.matrix_shape

        def correlate(block: Array) -> Array:
            full = scipy.fft.ifft(spectrum * self._spectrum(block[::-1]), axis=0)[len(block) - 1 : self.length]
            return full if np.iscomplexobj(signal) or np.iscomplexobj(block) else full.real

        return implicit_matrix((n1, n2), signal.dtype, correlate, lambda block: correlate(block.conj()).conj())

    def scatter(self, values: Array) -> Array:
        """A signal with these values summed at `positions`, and zero elsewhere."""
        signal = np.zeros(self.length, np.result_type(values, float))
        np.add.at(signal, self.positions, values)
        return signal

    def measure(self, left: Array, right: Array) -> Array:
        return self.signal(left, right)[self.positions]

    def back_project(self, values: Array) -> LinearOperator:
        return self.matrix(self.scatter(values) / self.weights)

    def degrees_of_freedom(self, rank: int, *, psd: bool = False) -> int:
        return 2 * rank

    def _spectrum(self, columns: Array) -> Array:
        return scipy.fft.fft(columns, self._padded, axis=0)
