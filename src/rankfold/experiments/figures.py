"""The look that all the figures share. No pyplot, so no window opens and no global setting changes."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rankfold.base.arrays import Array

DOTS_PER_INCH = 100


def panels(*titles: str, x: str, y: str, log_x: bool = False, log_y: bool = True) -> tuple[Figure, list[Axes]]:
    """A row of panels, one per title, with these axis labels. Curves that have a label get a legend when saved."""
    figure = Figure(figsize=(max(4.4 * len(titles), 6), 3.8), dpi=DOTS_PER_INCH, layout="constrained")
    row = list(figure.subplots(1, len(titles), squeeze=False)[0])
    for axes, title in zip(row, titles, strict=True):
        axes.set(xlabel=x, ylabel=y, xscale="log" if log_x else "linear", yscale="log" if log_y else "linear")
        axes.set_title(title, fontsize=11)
        axes.grid(color="0.9")
        axes.set_axisbelow(True)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, row


def curve(axes: Axes, errors: Array, label: str, **style: Any) -> None:
    """Errors against steps, from 1. A run that blows up is cut off at 10."""
    axes.plot(np.arange(1, len(errors) + 1), errors.clip(max=10), label=label, **style)


def add_legends(figure: Figure) -> None:
    for axes in figure.axes:
        if axes.get_legend() is None and axes.get_legend_handles_labels()[0]:
            axes.legend(fontsize=8, edgecolor="none")
