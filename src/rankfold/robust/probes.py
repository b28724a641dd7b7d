"""How a robust fit finds its rank.

Each pass also multiplies the thresholded residual by a few probe vectors, which is subspace iteration at almost no
cost. A direction joins the fit when it stands clear of the noise. Gross errors have no weight in that residual, so
they cannot earn a direction, however regular they are.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rankfold.base.arrays import Array, DeviceArray, on_host
from rankfold.core.loop import Prior

_NOISE_MARGIN = 1.15  # over the largest singular value of pure noise


@dataclass
class Side:
    """The rows, or the columns."""

    counts: DeviceArray
    unit: DeviceArray
    spread: DeviceArray
    factor: DeviceArray

    def __post_init__(self) -> None:
        self.seen = self.counts > 0
        self.n_lines = int(self.seen.sum())
        self.balance = 1 / np.sqrt(self.counts.clip(1))  # keeps busy lines from dominating the probes
        self.probes = np.zeros((len(self.counts), 0), like=self.counts)
        self.inliers = self.counts
        self.slack = 0.0  # the share by which a line may always differ from the mean
        self.freedom = 0.0  # the parameters that a typical line spends, net of its prior

    def prior(self, signal: float) -> Prior:
        """A line counts for less once its spread exceeds `signal`. Any sooner, and a rare kind would be shrunk away."""
        weight = self.counts / np.maximum(self.spread, max(signal, 1)) ** 2
        weight /= weight.sum()
        mean = weight @ self.factor
        centred, mean = self.factor - mean, on_host(mean)
        return Prior(mean, on_host((centred.T * weight) @ centred) + self.slack**2 * np.outer(mean, mean))


def parameters(rows: Side, cols: Side) -> float:
    """What the fit spends in all, net of the priors."""
    return rows.freedom * rows.n_lines + cols.freedom * cols.n_lines - rows.freedom * cols.freedom


class Directions(NamedTuple):
    """Singular triplets of the thresholded residual, strongest first."""

    left: Array
    sizes: Array
    right: Array
    share: Array
    """Of the residual's energy."""
    cover: Array
    """The share of the cells that each is spread over."""
    chance: float
    """The share that a direction of pure noise could reach."""

    def stand_out(self, least: float) -> Array:
        """Which beat chance and the share `least`. One counts for less the fewer cells it covers."""
        # In a tiny matrix nothing could beat chance, hence its cap.
        is_broad = (self.share * self.cover > 1e-3) | (self.cover > 0.05)
        return is_broad & (self.share > max(min(self.chance, 0.8), least))

    def factors(self, rows: Side, cols: Side, level: float, chosen: Array | slice) -> tuple[Array, Array]:
        """The chosen ones as further columns of the two factors."""
        n_observed = rows.counts.sum()
        left = self.left.T[chosen] * self.sizes[chosen, None] * (level * n_observed * rows.spread * rows.balance)
        return left.T, (self.right.T[chosen] * (cols.spread * cols.balance)).T


def probed_directions(rows: Side, cols: Side, energy: float, live: float) -> Directions:
    """After a pass over the columns, whose thresholded residual had this `energy` in squared deviations.

    Only the share `live` of the cells had a residual to speak of.
    """
    n_observed = rows.counts.sum()
    right, sizes, mix = np.linalg.svd(cols.probes, full_matrices=False)
    share = sizes**2 * live * max(n_observed - parameters(rows, cols), 1) / (energy or np.inf)
    lengths = np.sqrt(rows.n_lines - rows.freedom) + np.sqrt(max(live * cols.n_lines - cols.freedom, 0))
    left = rows.probes @ mix.T
    cover = 1 / (rows.n_lines * _peakedness(left) * cols.n_lines * _peakedness(right))
    return Directions(left, sizes, right, share, cover, (_NOISE_MARGIN * lengths) ** 2 / n_observed)


def _peakedness(vectors: Array) -> Array:
    return on_host(np.square(np.square(vectors)).sum(0))
