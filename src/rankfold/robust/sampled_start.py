"""A head start for robust PCA of a long matrix: the rank and the short factor show in a sample of its lines."""

from dataclasses import replace

import numpy as np

from rankfold.data.cells.protocol import Cells
from rankfold.robust.reweighted import Reweighted, RobustSettings

_LEAST_SAMPLE = 2048  # cells for each line of the short side, on average
_LEAST_CELLS = 200  # and for the poorest of them
_ASPECT = 8  # beyond this, more lines hardly lower the noise that a direction must beat
_MOST_SWEEPS = 60
_EXACT = 1e-4


def started(cells: Cells, rng: np.random.Generator, settings: RobustSettings) -> Reweighted:
    """The solver, caught up with a fit to at most a quarter of the lines if that is sample enough."""
    solver = Reweighted(cells, rng, settings)
    axis = int(np.argmax(cells.shape))
    n_lines, short = cells.shape[axis], cells.counts[1 - axis][cells.counts[1 - axis] > 0]
    share = max(max(_LEAST_SAMPLE, _ASPECT * len(short)) / short.mean(), _LEAST_CELLS / short.min())
    if share > 1 / 4:
        return solver
    lines = np.sort(rng.choice(n_lines, int(share * n_lines), replace=False))
    steps = settings.steps[lines] if axis and settings.steps is not None else settings.steps
    pilot = Reweighted(cells.take(axis, lines), rng, replace(settings, steps=steps))
    for _ in range(_MOST_SWEEPS):
        if pilot.step().residual < _EXACT or pilot.finishing:
            break
    if pilot.rank:
        solver.catch_up(pilot, axis)
    return solver
