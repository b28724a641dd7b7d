"""Evident bounds, and wild values."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.everyday import readings, with_gaps

from rankfold.schema.codes import find_codes
from rankfold.schema.limits import Fences, evident_bounds, extremes


def test_bounds_are_the_ends_of_a_scale_a_point_mass_or_a_sign():
    rng = np.random.default_rng(0)
    normal, stars = rng.normal(size=400), np.r_[1, rng.integers(2, 5, 398), 5]
    low, high = evident_bounds(np.c_[normal, normal + 9, normal - 9, normal.clip(-0.5, 0.7), stars])
    assert (list(low), list(high)) == ([-np.inf, 0, -np.inf, -0.5, 1], [np.inf, np.inf, 0, 0.7, 5])


@pytest.mark.parametrize(("cells", "factor"), [(np.s_[[7, 20, 30], 0], 1000), (np.s_[7], 1000), (np.s_[[3, 4], 2], 10)])
@pytest.mark.parametrize("n_rows", [40, 100, 5000])
def test_slipped_decimal_points_are_wild_and_nothing_else_is(cells, factor, n_rows):
    values, slipped = with_gaps(readings(n_rows)).to_numpy().copy(), np.zeros((n_rows, 8), bool)
    values[cells] *= factor
    slipped[cells] = True
    assert_array_equal(Fences.of(values).wild(values), slipped & ~np.isnan(values))


def test_a_row_that_is_far_out_as_a_whole_confirms_its_values():
    values = readings().to_numpy().copy()
    values[7] *= 1000
    values[9, 1] *= 1000
    assert np.argwhere(np.isnan(Fences.of(values).tamed(values, lone=True))).tolist() == [[9, 1]]


@pytest.mark.parametrize("n_rows", [1, 12, 60, 3000])
def test_long_tails_rare_events_and_groups_are_not_wild(n_rows):
    rng, shape = np.random.default_rng(0), (n_rows, 20)
    rain = np.where(rng.random(shape) < 0.05, rng.lognormal(-0.7, 1.6, shape) + 0.1, 0).round(1)
    groups = rng.normal(size=shape) + 500 * (np.arange(n_rows) % 5 == 0)[:, None]
    values = np.c_[rng.lognormal(0, 2, shape), rng.standard_t(2, shape), rng.random(shape) < 0.01, rain, groups]
    assert Fences.of(values).tamed(values) is values


@pytest.mark.parametrize("shape", [(1, 3), (7, 1), (1001, 5), (40, 2000)])
def test_extremes_pass_over_gaps(shape):
    values = np.random.default_rng(0).normal(size=shape)
    values[1::3] = np.nan
    assert_array_equal(extremes(values), [np.nanmin(values, 0), np.nanmax(values, 0)])


def test_a_value_past_all_others_is_wild_only_if_its_row_contradicts_it():
    rng = np.random.default_rng(0)
    level = rng.normal(size=(300, 1))
    level[5] = 8
    values = np.where(rng.random((300, 6)) < 0.1, np.nan, level + rng.normal(0, 0.1, (300, 6)))
    values[5] = 8
    assert not Fences.of(values).wild(values).any()
    values[5, 1:] = np.nan
    assert not Fences.of(values).wild(values).any()
    values[5], values[[9, 40, 77], [0, 0, 3]] = 0, [-8, 9, 8]
    assert np.argwhere(Fences.of(values).wild(values)).tolist() == [[9, 0], [40, 0], [77, 3]]


def test_a_cap_of_a_skewed_columns_own_width_is_no_code():
    gains = np.r_[np.zeros(180), 2174, 2202, 2885, 3103, 3103, 4386, 5178, 7298, 7298, 7688, 7688, 8614, 15024, 15024]
    assert find_codes(np.r_[gains, 99999][:, None]) == {}
    assert find_codes(np.r_[gains, 999999][:, None]) == {999999: 0}
    assert find_codes(np.r_[np.linspace(8000, 15024, 99), 99999][:, None]) == {99999: 0}
