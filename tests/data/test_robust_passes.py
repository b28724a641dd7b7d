"""The passes over the data, against plain NumPy. `refit_line` is their specification."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from rankfold.data.cells.protocol import Regression
from rankfold.data.cells.reading import as_cells
from rankfold.kernels.cpu.frames import KEY, draw

FORMS = {
    "rows": lambda Y: Y,
    "columns": np.asfortranarray,
    "strided": lambda Y: np.repeat(Y, 2, axis=1)[:, ::2],
    "sparse": lambda Y: scipy.sparse.coo_array((Y[~np.isnan(Y)], np.nonzero(~np.isnan(Y))), shape=Y.shape),
}


def weights(residual):
    return np.maximum(1 - residual**2, 0) ** 2


def refit_line(values, basis, probes, factor, mean, ridge):
    """One line, with everything in units of its cutoff."""
    w = weights(values - basis @ factor)
    squares, gained, direction, previous = w @ (values - basis @ factor) ** 2, 0, 0, np.inf
    for _ in range(min(len(factor), 5)):
        gradient = (w * (values - basis @ factor)) @ basis - ridge * (factor - mean)
        slope = gradient @ (scaled := gradient / (w.sum() + ridge))
        direction = scaled + slope / previous * direction
        step = slope / (w @ (basis @ direction) ** 2 + ridge @ direction**2)
        factor, gained, previous = factor + step * direction, gained + step * slope, slope
        if step * slope < 0.1 * (squares - gained) or squares - gained < 1e-3 * gained:
            break
    sizes = np.abs(residual := values - basis @ factor)
    scores, (inside, near, far) = weights(residual) * residual, ((sizes < bound).sum() for bound in (1, 2, 4))
    order = int(np.ceil(min((max(inside, len(sizes) / 2) + len(factor)) / 2, len(sizes))))
    median = np.clip(np.sort(sizes)[order - 1], 2**-14, 4)
    return factor, scores @ probes, median, scores @ scores, gained, near - inside - (far - near) / 2, inside


def problem(shape, rank, rng):
    left, right = rng.standard_normal((shape[0], rank)), rng.standard_normal((shape[1], rank))
    Y = left @ right.T + 0.1 * rng.standard_normal(shape) + 1e6 * (rng.random(shape) < 0.1)
    Y[rng.random(shape) < 0.1] = np.nan
    return Y, (left, right)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("shape", "rank"), [((37, 301), 3), ((19, 4200), 7), ((290, 21), 0)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_refit_matches_its_specification(form, axis, shape, rank, dtype):
    rng = np.random.default_rng(0)
    Y, factors = problem(shape, rank, rng)
    n_lines, n_places = shape[axis], shape[1 - axis]
    line_gain, place_gain, cutoffs = (rng.uniform(0.5, 2, length) for length in (n_lines, n_places, n_lines))
    basis = np.c_[factors[1 - axis] * place_gain[:, None], rng.standard_normal((n_places, 2))]
    start = factors[axis] * line_gain[:, None] + 0.1 * rng.standard_normal((n_lines, rank))
    mean, ridge = rng.standard_normal(rank), rng.uniform(0.01, 0.1, rank)

    regression = Regression(line_gain, place_gain, basis, mean, ridge, cutoffs, dtype)
    found = as_cells(FORMS[form](Y)).refit(axis, start, regression)

    for line in {0, 1, n_lines // 2, n_lines - 1}:
        values, cutoff = Y.take(line, axis) * line_gain[line] * place_gain, cutoffs[line]
        seen = values == values
        parts = values[seen] / cutoff, basis[seen, :rank], basis[seen, rank:], start[line] / cutoff, mean / cutoff
        for name, power, wanted in zip(found._fields, (1, 1, 1, 2, 2, 0, 0), refit_line(*parts, ridge), strict=True):
            tolerance = 0.012 if name == "median" else 1e-3 if dtype == np.float32 else 1e-9
            assert_allclose(getattr(found, name)[line], wanted * cutoff**power, tolerance, tolerance / 10, err_msg=name)


@pytest.mark.parametrize("form", FORMS)
def test_outliers_counts_and_samples(form):
    rng = np.random.default_rng(1)
    Y, (left, right) = problem((50, 3000), 2, rng)
    cells, limits = as_cells(FORMS[form](Y)), (rng.uniform(0.3, 1, 50), rng.uniform(0.3, 1, 3000))
    residual = Y - left @ right.T
    wanted = np.where(np.abs(residual) > np.outer(*limits), residual, 0)
    assert_allclose(cells.outliers((left, right), limits).toarray(), wanted, atol=1e-9)
    assert_array_equal(cells.counts[0], (~np.isnan(Y)).sum(1))
    assert_allclose(cells.columns().deviation, np.nanmedian(np.abs(Y - np.nanmedian(Y, 0)), 0))
    assert_allclose(cells.columns().magnitude, np.nanmedian(np.abs(Y), 0))
    for axis, lines in enumerate(([3, 4, 40], [0, 17, 2999])):
        taken = cells.take(axis, np.array(lines))
        blank = [np.zeros((length, 1)) for length in taken.shape]
        everything = taken.outliers(blank, [part[:, 0] for part in blank])
        assert_array_equal(everything.toarray(), np.nan_to_num(Y.take(lines, axis)))


@pytest.mark.parametrize("channels", [1, 3])
def test_draw(channels):
    rng, size = np.random.default_rng(2), 4000 * channels
    frame, images = rng.integers(0, 256, size, np.uint8), rng.integers(0, 200, (2, size)).astype(np.float32)
    mix, limits = np.array([2, -1], np.float32), rng.uniform(1, 2, size).astype(np.float32)
    background, foreground = np.empty(size, np.uint8), np.empty(3 * 4000, np.uint8)
    count = draw(frame, frame, channels, images, mix, (limits, np.float32(64)), background, foreground)
    fitted = (mix @ images).clip(0, 255)
    moving = (np.abs(frame - fitted) > 64 * limits).reshape(-1, channels).any(1, keepdims=True)
    assert_array_equal(background, fitted)
    assert_array_equal(foreground.reshape(-1, 3), np.where(moving, frame.reshape(-1, channels), KEY))
    assert count == moving.sum()
