"""The regression that one line of a robust fit solves: its basis, its prior, and the same for rows met later.

Values are in *units*, each column divided by its own robust deviation, so no result depends on how a column is
scaled. A cell's noise is taken to be level × its row's spread × its column's spread; spreads are about 1.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.linalg import qr

from rankfold.base.arrays import Array, DeviceArray, on_host
from rankfold.core.factors import matrix_root
from rankfold.core.loop import Prior
from rankfold.data.cells.protocol import Cells, Regression

# Cutoffs are in deviations of the noise. The narrow one escapes errors that all lean one way; the wide one keeps 95%
# of the efficiency of least squares.
SEARCH_CUTOFF, FINAL_CUTOFF = 3.0, 4.685
MEDIAN_SIZE = 0.6745  # of a standard normal
_WIDEST = 1e12  # in units: sums of squares within any cutoff must fit float32
EXCUSED_SPREAD = 4.0  # a row noisier than this is itself in error, and its cells count as outliers
# How far each pass has gone from the data's spread to the noise, and its cutoff. A wide one lets in a far-out row.
_FOLD_STAGES = [(0, 6.0), (0, 6.0), (0.25, 5.0), (0.25, 4.0), (0.5, 4.0)]
_FOLD_STAGES += [(stage / 4, SEARCH_CUTOFF) for stage in (2, 3, 3, 4, 4, 4)] + [(1.0, FINAL_CUTOFF)] * 3
_EXTRA_PASSES = 20
_MOST_CLOSING = 10.0  # of a row's cutoff past its own residuals, in one pass


class Frame(NamedTuple):
    """Coordinates in which the other factor's Gram matrix is the identity, and the prior is diagonal."""

    to_own: Array
    to_other: Array
    """Right multipliers for the two factors, which leave their product as it was."""
    mean: Array
    ridge: Array


def choose_frame(prior: Prior, other: Array, counts: Array, cells_per_line: float, level: float) -> Frame:
    """`prior` describes the fitted lines. `other` is divided by its spreads, and has `counts` cells a row."""
    weighted = other * np.sqrt(counts / counts.sum())[:, None]
    _, sizes, turn = np.linalg.svd(triangle(weighted) if other.size else np.zeros((0, 0)))
    sizes = np.maximum(sizes, 1e-15 * sizes.max(initial=0) or 1.0)
    stretch = turn.T * sizes
    fitted, axes = np.linalg.eigh(stretch.T @ prior.covariance @ stretch)
    uncertainty = level**2 / cells_per_line
    fitted = np.maximum(fitted, 1e-4 * uncertainty + 1e-16 * fitted.max(initial=0))
    # Fitted lines are shrunk: a prior of variance s gives them s² / (s + uncertainty), which is solved here for s.
    variance = (fitted + np.sqrt(fitted * (fitted + 4 * uncertainty))) / 2
    ridge = (level**2 / variance).clip(1e-14)
    return Frame(stretch @ axes, turn.T / sizes @ axes, prior.mean @ stretch @ axes, ridge)


def triangle(tall: Array) -> Array:
    if isinstance(tall, np.ndarray):  # NumPy's QR makes copies, which take longer than the work
        return qr(tall, mode="raw", overwrite_a=True, check_finite=False)[1]
    return on_host(np.linalg.qr(tall, mode="r"))


def orthonormal(tall: Array) -> Array:
    return (qr(tall, mode="economic", check_finite=False) if isinstance(tall, np.ndarray) else np.linalg.qr(tall))[0]


def quantile(values: Array, share: float = 0.5) -> float:
    """As `np.quantile`, whose checks take ten times as long as the work on a short array."""
    below, part = divmod(share * (len(values) - 1), 1)
    if isinstance(values, np.ndarray):  # one split is several times quicker than two, or than sorting
        upper = np.partition(values, int(below))[int(below) :]
        pair = upper[0], upper[int(part > 0) :].min()
    else:
        pair = on_host(np.sort(values)[int(below) : int(below) + 1 + (part > 0)])
    return float(pair[0] * (1 - part) + pair[-1] * part)


def turned(factor: Array, turn: Array) -> Array:
    """`factor @ turn` with contiguous columns, the layout in which NumPy is quick on a long, thin array."""
    return (turn.T @ factor.T).T


def row_noise(medians: Array, counts: Array) -> Array:
    """The least noise that these median residuals allow each row, so that chance alone singles none out."""
    return np.minimum(medians / MEDIAN_SIZE / (1 + 2.5 / np.sqrt(counts.clip(1))), _WIDEST)


class Folded(NamedTuple):
    left: DeviceArray
    spread: DeviceArray
    """How many times noisier than a typical row each row is; at least 1."""

    @property
    def excuse(self) -> Array:
        """What each row's limits are multiplied by."""
        return self.spread.clip(max=EXCUSED_SPREAD)


@dataclass(frozen=True, eq=False)
class RobustRowModel:
    """All that a finished fit knows of its columns, with which further rows are split, each on its own."""

    right: Array
    """The column factor, in units."""
    unit: Array
    noise: Array
    limit: Array
    """Per column and in units: the deviation of a residual, and the residual beyond which a cell is an outlier."""
    prior: Prior
    """Of the rows of the left factor."""
    counts: Array
    cells_per_row: float
    tail: Array
    """Per column and in units: the residual that noise with tails as long as these passes once in 10,000 cells."""

    @property
    def loadings(self) -> Array:
        """The column factor, in the data's own units."""
        return self.right * self.unit[:, None]

    @property
    def whitened(self) -> Array:
        """The column factor for row factors that are uncorrelated and of variance 1."""
        return self.right @ matrix_root(self.prior.covariance)

    def prediction_errors(self) -> Array:
        """Per column and in units: the noise, or what the rest of a row leaves open about a cell, if that is more.

        A column with a direction nearly to itself is fitted far more closely than it can be predicted.
        """
        scaled = self.whitened / self.noise[:, None]
        stacked = orthonormal(np.vstack([scaled, np.eye(scaled.shape[1])]))  # with the prior as further cells
        leverage = np.square(stacked[: len(scaled)]).sum(1)
        return self.noise * np.sqrt(leverage / (1 - leverage).clip(1e-15)).clip(1)

    def of_columns(self, kept: Array) -> "RobustRowModel":
        """The model of rows that have these columns alone."""
        parts = {name: getattr(self, name)[kept] for name in ("right", "unit", "noise", "limit", "counts", "tail")}
        return replace(self, **parts, cells_per_row=self.cells_per_row * len(kept) / len(self.right))

    def fold_in(self, cells: Cells, dtype: type[np.floating] = np.float64, start: Prior | None = None) -> Folded:
        """Regress each row on the columns, with cutoffs that close from the data's own spread down to the noise.

        A `start` tells more than the prior: its mean has a row for each row.
        """
        right, unit, noise, counts = map(cells.on_device, (self.right, self.unit, self.noise, self.counts))

        def regress(cells: Cells, left: Array, cutoffs: Array, scale: Array) -> tuple[Array, Array]:
            """With each column's noise taken to be `scale`. Returns the new factor, and each row's noise."""
            loadings = right / scale[:, None]
            frame = choose_frame(self.prior, loadings, counts, self.cells_per_row, 1.0)
            gains = np.full(len(left), 1.0, like=left), 1 / (unit * scale)
            regression = Regression(*gains, loadings @ frame.to_other, frame.mean, frame.ridge, cutoffs, dtype)
            refit = cells.refit(0, turned(left, frame.to_own), regression)
            return turned(refit.factor, frame.to_other.T), row_noise(refit.median, cells.on_device(cells.counts[0]))

        left = cells.on_device(start.mean) if start else np.tile(cells.on_device(self.prior.mean), (cells.shape[0], 1))
        lag = np.zeros(cells.shape[0], like=noise)
        apart = np.sqrt(noise**2 + np.sum(right @ (start or self.prior).covariance * right, 1).clip(0))
        span, reached = quantile(apart / noise), 0.0
        for stage, cutoff in _FOLD_STAGES:
            before, reached = lag * max(span ** (stage - reached) / _MOST_CLOSING, 1), stage
            left, lag = regress(cells, left, cutoff * before.clip(1), apart ** (1 - stage) * noise**stage)
        for _ in range(_EXTRA_PASSES):  # on exact data, a row with many errors may still be closing in
            if not (late := on_host(np.flatnonzero((lag > 1) & (lag < before / 2)))).size:
                break
            before = lag.copy()
            left[late], lag[late] = regress(cells.take(0, late), left[late], FINAL_CUTOFF * lag[late], noise)
        return Folded(left, lag.clip(1))

    def outliers(self, cells: Cells, rows: Folded) -> scipy.sparse.csr_array:
        return cells.outliers((rows.left, self.loadings), (rows.excuse, self.limit * self.unit))
