"""Predicted ratings that use who rated what and features, and those of items with no ratings."""

from itertools import pairwise

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import rankfold as rf
from rankfold.data.entries.sharded import Shard, ShardedMatrix
from rankfold.ratings.features import departures
from rankfold.ratings.scale.out_of_core import DiskStore, Workshop
from rankfold.ratings.scale.spill import Spill
from rankfold.ratings.values import fit_values


def chosen_ratings(n_users=500, n_items=200):
    """Users tend to rate what suits them, popular items are better, and some users are choosier than others."""
    rng = np.random.default_rng(0)
    tastes, traits, quality = rng.normal(size=(n_users, 3)), rng.normal(size=(n_items, 3)), rng.normal(size=n_items)
    truth = 3 + 0.35 * tastes @ traits.T + 0.5 * quality
    appeal = 0.8 * tastes @ traits.T + rng.uniform(0, 2, (n_users, 1)) * quality - 3.5
    seen = rng.logistic(size=truth.shape) < appeal
    return truth, truth + rng.normal(size=truth.shape), seen, np.column_stack([traits, quality])


def sparse(table, seen):
    return scipy.sparse.csr_array((table[seen], np.nonzero(seen)), table.shape)


def error(fit, truth, cells):
    return np.sqrt(np.mean((fit.to_dense() - truth)[cells] ** 2))


def test_who_rated_what_improves_predicted_ratings():
    truth, noisy, seen, _ = chosen_ratings()
    hidden = seen & (np.random.default_rng(1).random(seen.shape) < 0.2)
    ratings = sparse(noisy, seen & ~hidden)
    assert error(fit_values(ratings), truth, hidden) < 0.9 * error(rf.complete(ratings), truth, hidden)


def test_the_pattern_of_users_with_two_ratings_does_no_harm():
    rng, n = np.random.default_rng(0), 8000
    items = np.c_[np.full(n, 500), (rng.pareto(1, (n, 2)) * 20).astype(int) % 500]
    truth = rng.normal(0, 0.4, (n, 1)) + rng.normal(0, 0.4, 501)[items]
    values, users = truth[:, :2] + rng.normal(0, 0.8, (n, 2)), np.arange(n)
    ratings = scipy.sparse.csr_array((values.ravel(), (users.repeat(2), items[:, :2].ravel())))
    ours, plain = (
        np.std(solve(ratings).predict(users, items[:, 2]) - truth[:, 2]) for solve in (fit_values, rf.complete)
    )
    assert ours < 1.02 * plain


def test_a_new_item_is_not_too_low_and_features_place_it():
    truth, noisy, seen, features = chosen_ratings()
    is_new = np.arange(200) % 4 == 0
    ratings, asked = sparse(noisy, seen & ~is_new), seen & is_new
    plain, informed = fit_values(ratings), fit_values(ratings, item_features=scipy.sparse.csr_array(features))
    assert np.mean((rf.complete(ratings).to_dense() - truth)[asked]) < -0.3
    assert abs(np.mean((plain.to_dense() - truth)[asked])) < 0.1
    assert_allclose(plain.right[0], plain.priors[1].mean)
    assert error(informed, truth, asked) < 0.8 * error(plain, truth, asked)


def test_a_new_item_gets_the_users_own_mean():
    _, noisy, seen, _ = chosen_ratings(200, 80)
    fit, busy = fit_values(sparse(noisy, seen)), seen.any(1)
    expected = (fit.to_dense() * seen).sum(1)[busy] / seen.sum(1)[busy]
    assert_allclose((fit.left @ fit.priors[1].mean)[busy], expected, atol=1e-6)


def test_features_do_not_count_a_users_favourite_kind_twice():
    rng = np.random.default_rng(0)
    is_own = np.arange(300)[:, None] % 2 == np.arange(120) % 2
    truth, seen = 3 + is_own + rng.normal(0, 0.3, (300, 1)), rng.random(is_own.shape) < np.where(is_own, 0.5, 0.1)
    ratings = sparse(truth + rng.normal(0, 0.3, truth.shape), seen & (np.arange(120) < 100))
    fit = fit_values(ratings, item_features=scipy.sparse.csr_array(np.eye(2)[np.arange(120) % 2]))
    assert abs(np.mean((fit.to_dense() - truth)[:, 100:])) < 0.05
    undescribed = (fit.to_dense() * seen)[:, :100].sum(1) / seen[:, :100].sum(1)
    assert_allclose(fit.left @ fit.priors[1].mean, undescribed, atol=1e-6)


def test_features_place_a_new_user():
    truth, noisy, seen, features = (part.T for part in chosen_ratings())
    is_new = np.arange(200)[:, None] % 4 == 0
    plain, informed = (fit_values(sparse(noisy, seen & ~is_new), user_features=given) for given in (None, features.T))
    assert error(informed, truth, seen & is_new) < 0.7 * error(plain, truth, seen & is_new)


@pytest.mark.parametrize("long", [0, 1])
def test_shards_give_the_same_fit(tmp_path, long):
    _, noisy, seen, _ = chosen_ratings(120, 120)
    seen[:, 7] = False
    ratings, cuts = sparse(noisy, seen), np.array([0, 50, 120])
    shards = [Shard(ratings[:, a:b], (0, a)) if long else Shard(ratings[a:b], (a, 0)) for a, b in pairwise(cuts)]
    store = DiskStore(Workshop(tmp_path, memory=1 << 30, shard_entries=1000, at_once=2), Spill(tmp_path), shards)
    on_disk = fit_values(ShardedMatrix(store, ratings.shape, ratings.dtype, long, cuts))
    assert_allclose(on_disk.to_dense(), fit_values(ratings).to_dense(), atol=0.01)


def test_a_given_rank_is_kept():
    _, noisy, seen, _ = chosen_ratings(200, 80)
    assert fit_values(sparse(noisy, seen), rank=2).left.shape[1] == 2


def test_the_ridge_lets_useful_features_through_and_stops_useless_ones():
    rng = np.random.default_rng(0)
    features, weights = rng.normal(size=(300, 40)), 1.0 * (np.arange(300) >= 50)
    factor = features @ rng.normal(size=(40, 5))
    assert_allclose(departures(features, factor, weights)[:50], factor[:50] - factor[50:].mean(0), atol=0.01)
    assert departures(features, rng.normal(size=(300, 5)), weights)[:50].std() < 0.1
