"""The implicit-feedback model, against dense NumPy and on logs with planted groups."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from rankfold import ConvergenceWarning
from rankfold.data.entries.sharded import Shard, ShardedMatrix
from rankfold.kernels.cpu.neighbours import list_best
from rankfold.ratings import neighbours
from rankfold.ratings.interaction_path import fit_interactions
from rankfold.ratings.interactions import PAIR_DAMPING, InteractionModel, NeighbourTable
from rankfold.ratings.neighbours import fit_neighbours
from rankfold.ratings.scale.out_of_core import DiskStore, Workshop
from rankfold.ratings.scale.spill import Spill


def grouped_log(n_users=300, n_items=90, groups=3, inside=0.35, seed=0):
    """Amounts. A user mostly meets the items whose position has the same remainder."""
    rng = np.random.default_rng(seed)
    chance = np.where(np.arange(n_users)[:, None] % groups == np.arange(n_items) % groups, inside, inside / 30)
    return ((rng.random(chance.shape) < chance) * rng.geometric(0.3, chance.shape)).astype(np.float32)


def bundles(taken=3):
    """Items go in threes, and each user takes about so many of the 200 bundles."""
    return np.repeat(np.random.default_rng(0).random((1500, 200)) < taken / 200, 3, axis=1) * 1.0


def split(table):
    hidden = (table > 0) & (np.random.default_rng(1).random(table.shape) < 0.1)
    return scipy.sparse.csr_array(table * ~hidden), np.nonzero(hidden)


def searched(table, **settings):
    rest, held_out = split(table)
    return fit_interactions(rest, **{"amounts": True, "held_out": held_out} | settings)


@pytest.fixture(scope="module")
def met():
    return scipy.sparse.csr_array(grouped_log())


@pytest.fixture(scope="module")
def model(met):
    fitted = searched(met.toarray())
    return fit_interactions(met, amounts=True, start=replace(fitted, tuning=fitted.tuning._replace(blend=0.5)))


def test_lists_come_from_the_users_own_group(model, met):
    chosen, _ = model.best(model.fit.left, met, 5, met)
    assert np.mean(chosen % 3 == np.arange(300)[:, None] % 3) > 0.97


@pytest.mark.parametrize("users", [slice(7, 8), slice(0, 300)])
@pytest.mark.parametrize("n", [4, 90])
def test_lists_are_the_best_of_the_dense_scores(model, met, users, n):
    own, factors = met[users], model.fit.left[users]
    scores = model.scores(factors, own, np.arange(90))
    assert np.abs(scores - model.scores(factors, None, np.arange(90))).max() > 0.01
    scores[own.nonzero()] = -np.inf
    chosen, best = model.best(factors, own, n, own)
    assert_allclose(best, -np.sort(-scores)[:, :n], atol=1e-5)
    assert_array_equal(chosen < 0, best == -np.inf)
    assert_allclose(np.take_along_axis(scores, chosen, 1)[chosen >= 0], best[chosen >= 0], atol=1e-5)


@pytest.mark.parametrize("spread", [0.01, 2])
def test_one_user_of_a_large_catalogue_gets_the_list_of_a_batch(model, spread):
    rng, n_items = np.random.default_rng(0), 30_000
    right = ((rng.normal(size=(n_items, 40)) + 3) * rng.lognormal(0, spread, (n_items, 1))).astype(np.float32)
    table = NeighbourTable(rng.integers(n_items, size=(n_items, 4), dtype=np.int32), rng.random((n_items, 4), "f4"))
    large = InteractionModel(replace(model.fit, right=right), model.tuning._replace(blend=8.0), table)
    factors, own = rng.normal(size=(6, 40)), scipy.sparse.random_array((6, n_items), density=0.05, format="csr", rng=0)
    chosen, scores = large.best(factors, own, 30, own)
    for user in range(6):
        alone = large.best(factors[[user]], own[[user]], 30, own[[user]])
        assert_array_equal(alone[0][0], chosen[user])
        assert_allclose(alone[1][0], scores[user], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("n", [1, 10, 300, 2000])
def test_the_best_scores_are_found_among_ties_and_negative_ones(n):
    rng = np.random.default_rng(0)
    scores = np.float32(rng.normal(np.linspace(-4, 4, 27)[:, None], 1, (27, 2000)))
    scores[::2] = scores[::2].round()
    best, chosen = np.empty((27, n), np.float32), np.empty((27, n), np.int32)
    list_best(scores, np.zeros(28, np.int32), np.empty(0, np.int32), best, chosen)
    assert_array_equal(best, -np.sort(-scores)[:, :n])
    assert_array_equal(np.take_along_axis(scores, chosen, 1), best)


def test_votes_are_the_slopes_of_each_items_ridge_regression(monkeypatch):
    monkeypatch.setattr(neighbours, "_STEPS", 30)
    monkeypatch.setattr(neighbours, "_NEIGHBOURS", 8)
    X = np.sign(grouped_log(200, 30)).astype(float)
    nearest, slopes = fit_neighbours(scipy.sparse.csr_array(X), np.random.default_rng(0))
    weights = X.sum(1).clip(1) ** -0.5
    gram = (X.T * weights) @ X * X.sum() / (weights @ X).sum()
    totals = np.diag(gram)
    cosines = (gram - np.diag(totals)) / np.sqrt(totals + 20)
    assert_allclose(np.sort(np.take_along_axis(cosines, nearest, 1)), np.sort(cosines)[:, -8:], rtol=1e-5)
    for item in range(30):
        voters, places = np.nonzero(nearest == item)
        exact = np.linalg.solve(gram[np.ix_(voters, voters)] + np.diag(20 + 2 * totals[voters]), gram[voters, item])
        discount = ((totals[item] + 1) / (totals.mean() + 1)) ** -0.15
        assert_allclose(slopes[voters, places], discount * exact, atol=1e-5)


def test_neighbours_find_more_bundles_than_the_rank_can_hold():
    table = bundles()
    (rest, (rows, cols)), model = split(table), searched(table, rank=8)
    with_votes, without = (model.best(model.fit.left, own, 3, rest)[0] for own in (rest, None))
    assert np.mean((with_votes[rows] == cols[:, None]).any(1)) > 0.9
    assert np.mean((without[rows] == cols[:, None]).any(1)) < 0.4


def test_the_search_widens_for_many_bundles_and_beats_the_usual_settings():
    table = bundles(25)
    (rest, (rows, cols)), model = split(table), searched(table)
    usual = fit_interactions(rest, amounts=True)
    found = [np.mean((m.best(m.fit.left, None, 2, rest)[0][rows] == cols[:, None]).any(1)) for m in (model, usual)]
    assert model.fit.left.shape[1] > 63
    assert found[0] > found[1] + 0.05


@pytest.mark.parametrize("n_own", [3, 80])
def test_a_new_user_solves_the_normal_equations_and_the_parts_add_up(model, n_own):
    cols, amounts, right = np.arange(n_own), np.arange(1.0, n_own + 1), model.fit.right.astype(float)
    faint, damping, _, typical = model.tuning
    weights = np.pad(0.5 + np.log2(1 + amounts / typical) / 2, (0, 90 - n_own))
    ridge = damping * (PAIR_DAMPING[0] * weights.sum() + faint * 90) * np.eye(right.shape[1])
    factor = model.fold_in(cols, amounts)
    assert_allclose(factor, np.linalg.solve((right.T * (weights + faint)) @ right + ridge, weights @ right), atol=1e-5)
    own, listed = scipy.sparse.csr_array((amounts, cols, [0, n_own]), (1, 90)), np.arange(82, 90)
    parts = model.contributions(cols, amounts, listed)
    assert_allclose(parts.sum(1), model.scores(factor[None], own, listed)[0], atol=1e-5)


def test_a_fitted_user_is_where_folding_in_puts_them(model, met):
    folded = np.array([model.fold_in(met[[row]].indices, met[[row]].data) for row in range(30)])
    assert np.linalg.norm(folded - model.fit.left[:30]) < 0.1 * np.linalg.norm(folded)


def test_a_user_with_no_history_gets_popular_items():
    rng = np.random.default_rng(0)
    model = searched((rng.random((300, 40)) < np.where(np.arange(40) < 4, 0.6, 0.1)).astype(float))
    assert set(model.best(model.fold_in(np.empty(0, int), np.empty(0))[None], None, 4, None)[0][0]) == {0, 1, 2, 3}


def test_a_log_with_no_tastes_is_listed_about_as_well_as_by_popularity():
    ours, popular = [], []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        chances = (0.06 * rng.lognormal(0, 1, 100)).clip(max=0.6)
        table = (rng.random((100, 100)) < chances) * 1.0
        model, own = searched(table), split(table)[0]
        ours.append(chances[model.best(model.fit.left, own, 5, own)[0]].mean())
        popular.append(chances[np.argsort(-own.sum(0) * (own.toarray() == 0))[:, :5]].mean())
    assert np.mean(ours) > 0.975 * np.mean(popular)


def test_amounts_raise_confidence_in_any_unit(model, met):
    for group in range(3):
        factor = model.fold_in(np.arange(9), np.where(np.arange(9) % 3 == group, 50.0, 1.0))
        assert (model.fit.right @ factor).reshape(-1, 3).mean(0).argmax() == group
    first, second = (fit_interactions(met * unit, amounts=True).fit.to_dense() for unit in (1, 3600))
    assert_allclose(first, second, atol=1e-3)
    ignored, ones = fit_interactions(-met, amounts=False), fit_interactions(met.sign(), amounts=True)
    assert_array_equal(ignored.fit.right, ones.fit.right)


def test_similar_items_are_of_the_same_group(model):
    near, cosines = model.similar(4, 10)
    assert np.all((near % 3 == 1) & (near != 4))
    assert np.all(np.diff(cosines) <= 0)


def test_a_refit_keeps_the_width_and_the_basis(model, met):
    table = np.pad(met.toarray(), ((0, 1), (0, 1)))
    table[300, :30:3] = table[:60:3, 90] = 2
    start = model.rearranged(np.r_[:300, -1], np.r_[:90, -1])
    later = fit_interactions(scipy.sparse.csr_array(table), amounts=True, start=start)
    assert later.tuning == model.tuning
    assert np.linalg.norm(later.fit.right[:90] - model.fit.right) < 0.1 * np.linalg.norm(model.fit.right)
    assert np.all(np.argsort(-model.fit.right @ later.fit.left[300])[:10] % 3 == 0)


def test_removing_items_leaves_the_other_scores(model, met):
    cols = np.arange(89, 9, -1)
    rest, own = model.rearranged(np.arange(300), cols), scipy.sparse.csr_array(met.toarray() * (np.arange(90) > 9))
    expected = model.scores(model.fit.left, own, cols)
    assert_allclose(rest.scores(rest.fit.left, own[:, cols], np.arange(80)), expected, atol=1e-5)


def test_features_place_new_items_and_new_users():
    table = grouped_log()
    table[:, 84:] = table[294:] = 0
    user_features, item_features = (scipy.sparse.csr_array(np.eye(3)[np.arange(n) % 3]) for n in table.shape)
    scores = searched(table, user_features=user_features, item_features=item_features).fit.to_dense()
    assert np.mean(scores[:, 84:].argmax(1) % 3 == np.arange(300) % 3) > 0.97
    assert_array_equal(scores[294:].argmax(1) % 3, np.arange(6) % 3)


def test_shards_give_the_same_model(tmp_path):
    rest, held_out = split(grouped_log())
    shards = [Shard(rest[first : first + 100], (first, 0)) for first in (0, 100, 200)]
    store = DiskStore(Workshop(tmp_path, memory=1 << 30, shard_entries=1000, at_once=2), Spill(tmp_path), shards)
    on_disk = ShardedMatrix(store, rest.shape, rest.dtype, 0, np.arange(0, 301, 100))
    found, expected = (fit_interactions(met, amounts=True, held_out=held_out) for met in (on_disk, rest))
    assert_allclose(found.tuning, expected.tuning, rtol=1e-5)
    assert_allclose(found.fit.to_dense(), expected.fit.to_dense(), atol=5e-3)
    found, expected = (fit_neighbours(met, np.random.default_rng(0)) for met in (on_disk, rest))
    assert_array_equal(found, expected)


@pytest.mark.parametrize("table", [[[1]], [[1, 0, 2]], [[1], [3], [0]], np.ones((4, 5)), np.eye(6)])
def test_tiny_logs(table):
    met = scipy.sparse.csr_array(np.array(table, np.float32))
    model = fit_interactions(met, amounts=True)
    assert model.fit.converged
    assert np.all(model.fit.predict(*met.nonzero()) > 0)


def test_many_users_with_few_pairs_get_narrow_factors(monkeypatch):
    monkeypatch.setattr("rankfold.ratings.interaction_path._LARGE_FACTOR", 1000)
    widths = [searched(((np.arange(300)[:, None] + np.arange(100)) % 100 < n) * 1.0).fit.left.shape[1] for n in (2, 30)]
    assert widths == [15, 63]


def test_limits_are_kept(met):
    assert searched(met.toarray(), rank=5).fit.left.shape[1] == 5
    assert searched(met.toarray(), max_rank=7).fit.left.shape[1] <= 7
    assert searched(met.toarray(), callback=lambda progress: progress.n_iter == 2).fit.n_iter == 2
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        fit_interactions(met, amounts=True, max_iter=1)


def test_saved_members_give_the_same_lists(model, met):
    again = InteractionModel.from_arrays(model.to_arrays(), model.fit)
    assert_array_equal(again.best(model.fit.left, met, 5, met), model.best(model.fit.left, met, 5, met))


@pytest.mark.parametrize("name", ["tuning", "nearest", "slopes"])
@pytest.mark.parametrize("damage", [lambda a: a[1:], lambda a: a + 10**7, lambda a: a * np.nan])
def test_damaged_members_are_refused(model, name, damage):
    arrays = model.to_arrays()
    with pytest.raises(ValueError, match=r"settings|neighbour|slopes"):
        InteractionModel.from_arrays(arrays | {(key := f"interactions_{name}"): damage(arrays[key])}, model.fit)
