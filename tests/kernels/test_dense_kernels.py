"""Staging and counting, at the sizes where a vector, a square or a counter ends."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from rankfold.data.cells.protocol import Regression
from rankfold.data.cells.reading import as_cells
from rankfold.data.entries.grouped import line_counts
from rankfold.kernels.cpu.reweighting import FAR
from rankfold.kernels.cpu.staging import stage, stage_transposed


@pytest.mark.parametrize("given", [np.uint8, np.float32, np.float64])
@pytest.mark.parametrize("staged", [np.float32, np.float64])
def test_a_staged_block_is_scaled_bounded_and_padded(given, staged):
    rng = np.random.default_rng(0)
    matrix = rng.uniform(0, 256, (40, 50)).astype(given)
    if given != np.uint8:
        matrix.flat[rng.choice(matrix.size, 200)] = rng.choice([np.nan, -1e30, np.finfo(given).max, -3.5], 200)
    matrix.flags.writeable = False
    for n_rows, n_cols in [(1, 1), (7, 9), (16, 16), (17, 15), (33, 17), (40, 50)]:
        row_gain, col_gain = rng.uniform(0.5, 1, n_rows), rng.uniform(0.5, 1, n_cols)
        scaled = matrix[-n_rows:, -n_cols:] * row_gain[:, None] * col_gain
        wanted = np.full((64, 64), FAR)
        wanted[:n_rows, :n_cols] = np.where(np.abs(scaled) < FAR, scaled, FAR)
        for kernel, expected in [(stage, wanted), (stage_transposed, wanted.T)]:
            kernel(matrix, 40 - n_rows, 50 - n_cols, row_gain, col_gain, out := np.zeros((64, 64), staged))
            assert_allclose(out, expected, 4 * np.finfo(staged).eps)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_line_too_long_for_sixteen_bit_counters_is_counted_in_full(dtype):
    line = np.random.default_rng(0).normal(0, 0.3, (1, 2_500_000))
    length, none = line.size, np.zeros(0)
    regression = Regression(np.ones(1), np.ones(length), np.zeros((length, 0)), none, none, np.ones(1), dtype)
    found = as_cells(line).refit(0, np.zeros((1, 0)), regression)
    assert found.inliers[0] == np.sum(np.abs(line) < 1)
    assert_allclose(found.median[0], np.median(np.abs(line)), 0.008)


@pytest.mark.parametrize("length", [0, 1, 3, 4, 1001])
def test_lines_are_counted_whatever_the_number_of_entries(length):
    positions = np.random.default_rng(0).integers(9, size=length, dtype=np.int32)
    assert_array_equal(line_counts(positions, 11), np.bincount(positions, minlength=11))
