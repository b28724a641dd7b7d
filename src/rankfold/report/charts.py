"""The geometry of the page's charts. The template draws them as inline SVG, so every label passes its escaping."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rankfold.base.arrays import Array

WIDTH, HEIGHT = 370, 150
SHADES = 5


class Curve(NamedTuple):
    """`style` is a class of the template: "line" or "dots" with a colour, or "band", whose `y` is (low, high)."""

    style: str
    x: ArrayLike
    y: ArrayLike


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: list[float]
    log: bool = False

    @classmethod
    def around(cls, values: Array, *, log: bool = False, whole: bool = False) -> "Axis":
        """Just wide enough for the values, with ticks at round numbers, or at powers of ten if `log`."""
        values = np.log10(values[values > 0]) if log else values
        values = values[np.isfinite(values)]
        low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 1.0)
        if log:
            low, high = math.floor(low), math.ceil(high)
        margin = 0.04 * (high - low) if high - low > 1e-9 * abs(high) else 0.1 * abs(high) or 1.0
        low, high = low - margin, high + margin
        power = 10.0 ** math.floor(math.log10((high - low) / 6))
        step = next(power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= 6)
        step = max(step, 1) if log or whole else step
        return cls(low, high, [step * k for k in range(math.ceil(low / step), math.floor(high / step) + 1)], log)

    def shares(self, values: ArrayLike) -> Array:
        values = np.asarray(values, float)
        values = np.log10(np.maximum(values, 10.0**self.low)) if self.log else values
        return (values - self.low) / (self.high - self.low)

    def labelled(self) -> list[tuple[float, str]]:
        """Each tick's share of the axis, and its text with the fewest digits that keep the ticks apart."""
        values = [10.0**tick if self.log else tick for tick in self.ticks]
        digits = next(n for n in range(6, 18) if len({f"{value:.{n}g}" for value in values}) == len(values))
        return [(float(self.shares(value)), f"{value:.{digits}g}") for value in values]


@dataclass(frozen=True)
class Chart:
    x_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    paths: list[tuple[str, str]]
    """The style and the SVG path of each trace."""


def chart(x_label: str, traces: Sequence[Curve], *, log: bool = False, from_zero: bool = False) -> Chart:
    """Traces over whole-numbered x. NaN breaks a line."""
    xs, ys = (np.concatenate([np.ravel(trace[part]) for trace in traces]).astype(float) for part in (1, 2))
    across, up = Axis.around(xs, whole=True), Axis.around(np.append(ys, 0) if from_zero else ys, log=log)
    return Chart(
        x_label,
        [(WIDTH * share, text) for share, text in across.labelled()],
        [(HEIGHT * (1 - share), text) for share, text in up.labelled()],
        [(style, _path(style, WIDTH * across.shares(x), HEIGHT * (1 - up.shares(y)))) for style, x, y in traces],
    )


def _path(style: str, x: Array, y: Array) -> str:
    if y.ndim == 2:
        return "".join(f"M{a:.1f} {b:.1f}V{c:.1f}" for a, b, c in zip(x, *y, strict=True) if np.isfinite(b + c))
    drawn = np.isfinite(y)
    joined = np.r_[False, drawn[:-1]] & style.startswith("line")
    # A step of no length draws a dot, so that a point between two gaps is not lost.
    steps = zip(x[drawn], y[drawn], joined[drawn], strict=True)
    return "".join(f"L{a:.1f} {b:.1f}" if join else f"M{a:.1f} {b:.1f}h0" for a, b, join in steps)


@dataclass(frozen=True)
class Heatmap:
    height: int
    width: int
    paths: list[tuple[float, str]]
    """The opacity and the SVG path of each shade."""


def grid(shares: Array) -> Heatmap:
    """A heat map of values from 0 to 1, in which only 0 is blank."""
    shades, paths = np.ceil(shares * SHADES), []
    for shade in range(1, SHADES + 1):
        rows, edges = np.nonzero(np.diff(shades == shade, prepend=False, append=False))
        runs = zip(rows[::2], edges[::2], edges[1::2], strict=True)
        paths.append((shade / SHADES, "".join(f"M{start} {row}H{end}v1H{start}z" for row, start, end in runs)))
    return Heatmap(len(shares), shares.shape[1], paths)


def bin_edges(length: int, most: int) -> Array:
    """The edges of at most `most` nearly equal, non-empty bins."""
    return np.arange(min(length, most) + 1) * length // min(length, most)
