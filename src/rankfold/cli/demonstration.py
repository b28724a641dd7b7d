"""The work of `rankfold demo`, apart from its flags so that `--help` need not import it."""

import time
from pathlib import Path

import numpy as np
import scipy.ndimage
from matplotlib import colormaps
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

from rankfold.base.arrays import Array
from rankfold.base.atomic import replacing
from rankfold.tables.model import fit_table

_SHOWN = 14
_INK = 16  # the darkest pixel


def demonstrate(picture: Path, share: float, seed: int) -> list[str]:
    """Draw the picture, and return the lines to print."""
    truth = load_digits().data
    hidden = np.random.default_rng(seed).random(truth.shape) < share
    given = np.where(hidden, np.nan, truth)
    fit_table(given[:100])  # so that compiling is not timed
    began = time.perf_counter()
    model = fit_table(given)
    filled = model.fill(given)
    seconds = time.perf_counter() - began
    low, high = model.interval(given, level=0.9)

    means = np.where(hidden, np.nanmean(given, 0), given)
    fills = {"column means": means, "adjacent pixels": _from_adjacent(given, means), "rankfold": filled}
    errors = {name: float(np.sqrt(np.mean((fill - truth)[hidden] ** 2))) for name, fill in fills.items()}
    rows = {"given": given} | {f"{name}\nerror {errors[name]:.2f}": fill for name, fill in fills.items()}
    with replacing(picture) as scratch:
        _draw(rows | {"truth": truth}, f"Handwritten digits with {share:.0%} of their pixels hidden").savefig(scratch)
    return [
        f"Hid {hidden.sum():,} of the pixels ({share:.0%}) of {len(truth):,} handwritten digits, a row of 64 each.",
        f"Filled them in {seconds:.2f} s, with no settings and no word that the rows are images.",
        f"Root-mean-square error, in grey levels from 0 to {_INK}:",
        *(f"  {name:<16} {error:.2f}" for name, error in errors.items()),
        f"The 90% intervals hold {np.mean(((low <= truth) & (truth <= high))[hidden]):.0%} of the hidden values.",
    ]


def _from_adjacent(given: Array, fallback: Array) -> Array:
    """The mean of the known pixels above, below and to either side."""
    images, cross = given.reshape(-1, 8, 8), np.array([[[0.0, 1, 0], [1, 0, 1], [0, 1, 0]]])
    total, count = (
        scipy.ndimage.convolve(part, cross, mode="constant").reshape(given.shape)
        for part in (np.nan_to_num(images), np.isfinite(images).astype(float))
    )
    return np.where(np.isnan(given) & (count > 0), total / count.clip(1), fallback)


def _draw(rows: dict[str, Array], title: str) -> Figure:
    figure = Figure(figsize=(9.5, 3.9), dpi=100, layout="constrained")
    figure.suptitle(title)
    greys = colormaps["gray_r"].with_extremes(bad="#f0a860")
    for axes, (name, table) in zip(figure.subplots(len(rows)), rows.items(), strict=True):
        images = np.pad(table[:_SHOWN].reshape(-1, 8, 8), ((0, 0), (0, 0), (1, 1)))
        axes.imshow(np.hstack(list(images)), cmap=greys, vmin=0, vmax=_INK, interpolation="nearest")
        axes.set(xticks=[], yticks=[], frame_on=False)
        axes.set_ylabel(name, rotation=0, ha="right", va="center", weight="bold" if "rankfold" in name else "normal")
    return figure
