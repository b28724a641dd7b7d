"""The judge: what it hides, and when it lets a trial win."""

import numpy as np
import pytest

from rankfold.core.holdout import Holdout, hide_like_gaps, wins
from rankfold.data.entries.triplets import as_triplets


def test_a_trial_wins_by_a_real_gain_and_seldom_by_chance():
    losses = np.random.default_rng(0).standard_normal((2, 400, 500)) ** 2
    assert 0.1 < np.mean([wins(a, b) for a, b in zip(*losses, strict=True)]) < 0.22  # one standard error is 16%
    assert all(wins(0.5 * a, b) for a, b in zip(*losses, strict=True))


def test_a_tie_a_failure_and_no_evidence_leave_the_incumbent():
    ones = np.ones(9)
    assert not any(
        [wins(ones, ones), wins(ones * np.nan, ones), wins(ones[:0], ones[:0]), wins(ones[:1], 2 * ones[:1])]
    )
    assert wins(ones, ones * np.nan)


def test_one_outage_counts_once():
    groups = np.r_[np.zeros(50, int), 1:51]
    trial, incumbent = np.where(groups == 0, 0, 1.1), np.ones(100)
    assert wins(trial, incumbent)
    assert not wins(trial, incumbent, groups)


@pytest.mark.parametrize("axis", range(3))
def test_whole_fibres_are_hidden_where_whole_fibres_are_missing(axis):
    rng, shape = np.random.default_rng(0), (30, 25, 20)
    missing = np.broadcast_to(rng.random(shape).take([0], axis) < 0.3, shape)
    hidden = hide_like_gaps(missing, rng) > 0
    assert (hidden.all(axis) == hidden.any(axis)).all()
    assert not hidden[missing].any()
    assert 0.07 < hidden[~missing].mean() < 0.13


def test_hidden_runs_are_as_long_as_the_outages():
    rng = np.random.default_rng(0)
    missing = np.repeat(rng.random((100, 12)) < 0.1, 24, 0)
    hidden = hide_like_gaps(missing, rng) > 0
    assert hidden.sum() / np.sum(hidden[1:] & ~hidden[:-1]) > 18


@pytest.mark.parametrize("share", [0.01, 0.3, 1])
def test_entries_are_parted_and_no_line_is_emptied(share):
    rng = np.random.default_rng(0)
    entries = as_triplets(np.where(rng.random((300, 200)) < share, rng.random((300, 200)), np.nan))
    given, hidden, *_ = Holdout.of(entries, rng)
    assert sorted([*given.values, *hidden.values]) == sorted(entries.values)
    assert set(given.rows) == set(entries.rows)
    assert set(given.cols) == set(entries.cols)
    assert 0.05 < len(hidden.values) / len(entries.values) < 0.13


def test_hidden_cells_lie_in_the_slices_that_have_the_gaps():
    rng = np.random.default_rng(0)
    missing = rng.random((30, 40, 20)) < np.repeat([0, 0.1, 0.3], 10)[:, None, None]
    hidden = (hide_like_gaps(missing, rng) > 0).reshape(3, -1).sum(1)
    np.testing.assert_allclose(hidden / hidden.sum(), [0, 0.25, 0.75], atol=0.04)
