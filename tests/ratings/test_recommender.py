import multiprocessing
import pickle
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, KFold
from support.scale import log_of

import rankfold as rf
from rankfold import planted
from rankfold.ratings.lists import Lister
from rankfold.ratings.model import RatingsModel
from rankfold.schema.ids import UNKNOWN, Ids, distinct

NOISE = 0.3


class World:
    """300 users and 120 items in two genres, even and odd, with a third of the pairs rated."""

    def __init__(self):
        rng = np.random.default_rng(0)
        genre = np.where(np.arange(120) % 2, 1.0, -1.0)
        self.truth = (
            3 + rng.normal(0, 0.3, (300, 1)) + rng.normal(0, 0.3, 120) + np.outer(rng.normal(0, 0.7, 300), genre)
        )
        self.noisy = self.truth + rng.normal(0, NOISE, self.truth.shape)
        self.seen = rng.random(self.truth.shape) < 1 / 3
        self.pairs, self.values = np.argwhere(self.seen), self.noisy[self.seen]
        self.others = np.argwhere(~self.seen)

    def error(self, model):
        return np.sqrt(np.mean((model.predict(self.others) - self.truth[~self.seen]) ** 2))


@pytest.fixture(scope="module")
def world():
    return World()


@pytest.fixture(scope="module")
def model(world):
    return rf.Recommender(rank_by="rating").fit(world.pairs, world.values)


def test_predictions_are_closer_to_the_truth_than_the_ratings_are(world, model):
    assert world.error(model) < NOISE / 2


def test_intervals_cover_and_widen_for_the_unseen(world, model):
    low, high = model.interval(world.others, level=0.9)
    assert 0.87 < np.mean((low <= world.noisy[~world.seen]) & (world.noisy[~world.seen] <= high)) < 0.93
    with pytest.warns(UserWarning, match="2 of 3 pairs"):
        low, high = model.interval([(0, 0), ("new", 0), (0, "new")])
    assert min((high - low)[1:]) > 1.2 * (high - low)[0]


def frames(pairs, values):
    users, items = pairs.T
    yield "rows", [(str(u), int(i), v) for u, i, v in zip(users, items, values, strict=True)]
    yield "floats", np.c_[pairs, values]
    yield "shuffled", np.random.default_rng(0).permutation(np.c_[pairs, values])
    yield "sparse", scipy.sparse.coo_array((values, (users, items)))
    yield "by order", pd.DataFrame({"a": users, "b": items.astype(str), "c": values})
    yield "by name", pd.DataFrame({"Rating": values, "timestamp": 0, "movieId": items, "User ID": users})
    yield (
        "categories",
        pd.DataFrame({"user": pd.Categorical(users), "item": pd.array(items, "Int64"), "rating": values}),
    )
    yield "text categories", pd.DataFrame({"user": pd.Categorical(users.astype(str)), "item": items, "rating": values})
    yield "enum", pl.DataFrame({"a": pl.Series(users.astype(str), dtype=pl.Categorical), "b": items, "c": values})
    yield "polars", pl.DataFrame({"item": items.astype(str), "user": users, "rating": values})


def test_every_form_of_the_same_ratings_gives_the_same_model(world, model):
    for name, X in frames(world.pairs, world.values):
        np.testing.assert_array_equal(rf.Recommender(rank_by="rating").fit(X).fit_.left, model.fit_.left, name)


def test_ids_compare_as_text():
    ids, codes = distinct(["007", 7, "7", 7.0, np.int8(7), "NA", b"NA", 2**70, 1.5, True], "user")
    assert ids.labels[codes].tolist() == ["007", "7", "7", "7", "7", "NA", "NA", str(2**70), "1.5", "True"]
    assert Ids(np.array([7, 17])).find(["17", "017", 7.0], "user").tolist() == [1, UNKNOWN, 0]


@pytest.mark.parametrize("dtype", ["string[pyarrow]", "string[python]", "large_string[pyarrow]", "category", object])
@pytest.mark.parametrize("block", [100, 10_000])
def test_text_ids_are_numbered_across_chunks_and_threads(dtype, block, monkeypatch):
    monkeypatch.setattr("rankfold.schema.ids._BLOCK", block)
    texts = [f"é{k:03}" for k in np.random.default_rng(0).integers(400, size=1000)]
    column = pd.concat([pd.Series(texts[:333], dtype=dtype), pd.Series(texts[333:], dtype=dtype)])[5:]
    for raw in (column, column.array, pd.Index(column)):
        ids, codes = distinct(raw, "user")
        assert (ids.labels[codes].tolist(), len(ids)) == (texts[5:], len(set(texts[5:])))
        assert codes.flags.writeable


def test_long_ids_keep_their_digits_beside_float_ratings():
    frame = pd.DataFrame({"user": [2**60, 2**60 + 1] * 2, "item": [1, 1, 2, 2], "rating": [1.5, 2.0, 2.5, 3.0]})
    with warnings.catch_warnings(action="ignore", category=rf.ConvergenceWarning):
        assert rf.Recommender().fit(frame).users_.tolist() == [2**60, 2**60 + 1]


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ([("a", "x", 1), (None, "y", 2)], "user id at position 1 is None"),
        (np.array([[1, 1, 1], [2, np.nan, 2]]), "item id at position 1"),
        (pd.DataFrame({"user": pd.array(["a", None]), "item": 1, "rating": 2}), "user id at position 1"),
        (np.array([[2.0**60, 1, 1]]), "lost digits"),
        ([("a", "x", 1), ("b", "y", np.inf)], "position 1 is infinite"),
        ([("a", "x", 1), ("b", "y", "good")], "position 1 is 'good'"),
        ([("a", "x", np.nan)], "no rating"),
        ([("a", "x", 1), ("b", "y", -1e200)], "holds -1e.200, beyond"),
        (pd.DataFrame({"user": pd.array(["a"] * 300 + [None]), "item": 1, "rating": 2}), "user id at position 300"),
        (pl.DataFrame({"user": ["a"] * 300 + [None], "item": 1, "rating": 2}), "user id at position 300"),
        ([], "a row of user, item, value"),
        (np.ones((5, 9)), "rankfold.complete"),
        (pd.DataFrame(np.ones((2, 4)), columns=list("abcd")), "columns named user, item, value"),
    ],
)
def test_bad_ratings_are_refused_by_place(X, message):
    with pytest.raises(rf.InputError, match=message):
        rf.Recommender().fit(X)


def test_the_last_of_repeated_ratings_counts_and_blanks_do_not(world, model):
    rows = np.c_[world.pairs, world.values]
    earlier, blank = rows[:40] + np.array([0, 0, 1]), [[*world.pairs[0], np.nan], [999, 999, np.nan]]
    with pytest.warns(UserWarning, match="40 ratings repeat"):
        repeated = rf.Recommender(rank_by="rating").fit(np.r_[earlier, rows, blank])
    assert repeated.n_repeats_ == 40
    np.testing.assert_array_equal(repeated.fit_.left, model.fit_.left)


def test_unseen_ids_are_average_and_flagged(world, model):
    predictions, known = model.predict([(5, 7), ("new", 7), (5, "new"), ("new", "new")], return_known=True)
    assert known.tolist() == [[True, True], [False, True], [True, False], [False, False]]
    expected = [world.truth[5, 7], world.truth[:, 7].mean(), world.truth[5].mean(), world.truth.mean()]
    np.testing.assert_allclose(predictions, expected, atol=0.25)
    with pytest.raises(rf.InputError, match="knows none of these users and none"):
        model.predict([("005", "007"), ("006", "008")])
    assert model.predict([("new", "new")], return_known=True)[0] == predictions[3]


@pytest.mark.parametrize("unit", [1e-90, 0.1, 1e90])
def test_results_follow_the_units(world, model, unit, tmp_path):
    rf.Recommender(rank_by="rating").fit(world.pairs, world.values * unit).save(tmp_path / "model.npz")
    scaled = rf.Recommender.load(tmp_path / "model.npz")
    np.testing.assert_allclose(np.divide(scaled.interval(world.others), unit), model.interval(world.others), atol=1e-3)
    np.testing.assert_allclose(scaled.predict(world.others) / unit, model.predict(world.others), rtol=1e-4)
    assert np.mean(scaled.recommend().item == model.recommend().item) > 0.99


def test_lists_are_the_best_unrated_items_in_order(world, model):
    lists = rf.Recommender(rank_by="rating", caution=0).fit(world.pairs, world.values).recommend(n=7)
    scores = np.where(world.seen, -np.inf, model.fit_.to_dense())
    np.testing.assert_allclose(lists.score.reshape(300, 7), -np.sort(-scores)[:, :7], atol=1e-5)
    np.testing.assert_allclose(lists.score, scores[lists.user, lists.item])
    np.testing.assert_allclose(lists.prediction, model.predict(np.c_[lists.user, lists.item]))
    assert lists.rank.tolist() == list(range(1, 8)) * 300


def test_lists_come_in_the_order_asked_and_end_when_items_run_out(world, model):
    lists = model.recommend([9, "nobody", "4", 9], n=10**12)
    lengths = [np.sum(~world.seen[9]), 120, np.sum(~world.seen[4]), np.sum(~world.seen[9])]
    assert lists.user.tolist() == np.repeat(["9", "nobody", "4", "9"], lengths).tolist()
    assert lists.known_user.tolist() == np.repeat([True, False, True, True], lengths).tolist()
    assert model.recommend(9, n=3).item.tolist() == lists.item[:3].tolist()
    assert sorted(model.recommend("9", n=500, include_rated=True).item) == list(range(120))
    assert model.recommend([]).item.size == 0
    with pytest.warns(UserWarning, match="No user asked for is known"):
        assert model.recommend("nobody").item.tolist() == lists.item[~lists.known_user][:10].tolist()
    with pytest.raises(rf.InputError, match="n must be"):
        model.recommend(9, n=0)


@pytest.mark.parametrize("user", [7, "7", np.int64(7), 7.0, 2**70])
@pytest.mark.parametrize("include_rated", [False, True])
def test_a_live_query_is_answered_as_in_a_batch(world, user, include_rated):
    rows = [(2**70 if who == 8 else who, what) for who, what in world.pairs.tolist()]
    model = rf.Recommender(rank_by="rating", caution=2).fit(rows, world.values.round().clip(2, 4))
    pairs = [(user, item) for item in range(120)]
    live = np.concatenate([model.predict(pairs[start : start + 3]) for start in range(0, 120, 3)])
    np.testing.assert_allclose(live, model.predict(pairs), rtol=1e-12)
    for n in (5, 500):
        alone, listed = (model.recommend(asked, n=n, include_rated=include_rated) for asked in (user, [user]))
        pd.testing.assert_frame_equal(pd.DataFrame(alone._asdict()), pd.DataFrame(listed._asdict()), rtol=1e-12)
    np.testing.assert_array_equal(model.similar_items(3.0).item, model.similar_items("3").item)
    with pytest.warns(UserWarning, match="1 of 2 pairs"):
        model.predict([(user, 3), (user, "unheard of")])
    with pytest.raises(rf.InputError, match="n must be"):
        model.recommend(user, n=0)


def test_ranking_is_on_unclipped_scores(world):
    lists = rf.Recommender(rank_by="rating").fit(world.pairs, world.values.clip(2, 3.6)).recommend(n=5)
    assert lists.prediction.max() == 3.6 < lists.score.max()
    assert (np.diff(lists.score.reshape(-1, 5)) < 0).all()


def test_a_rarely_rated_item_does_not_top_lists_by_luck():
    rng = np.random.default_rng(0)
    quality = np.r_[rng.normal(3, 0.5, 30), rng.normal(3, 0.5, 1500)]
    common, rare = np.argwhere(rng.random((400, 30)) < 0.4), np.c_[rng.integers(400, size=1500), 30 + np.arange(1500)]
    pairs = np.r_[common, rare]
    values = quality[pairs[:, 1]] + rng.normal(0, 0.8, len(pairs))
    means = np.bincount(pairs[:, 1], values) / np.bincount(pairs[:, 1])
    assert (np.argsort(-means)[:10] >= 30).all()
    model = rf.Recommender(rank_by="rating").fit(pairs, values)
    careful, careless = (np.mean(model.set_params(caution=caution).recommend(n=5).item >= 30) for caution in (1, 0))
    assert careful < min(0.2, careless / 2)


def test_similar_items_share_a_genre(model):
    for item in (0, "33"):
        near = model.similar_items(item, n=20)
        assert (near.item % 2 == int(item) % 2).all()
        assert int(item) not in near.item
        assert 1 >= near.similarity[0] >= near.similarity[-1] > 0.8
    assert len(model.similar_items(0, n=1000).item) == 119
    with pytest.raises(rf.InputError, match="does not know the item 'x'"):
        model.similar_items("x")


def test_a_new_user_is_served_like_a_fitted_one(world, model):
    before = model.fit_.left.copy()
    ratings = {int(item): world.noisy[3, item] for item in np.flatnonzero(world.seen[3])}
    fitted = model.predict([(3, item) for item in range(120)])
    np.testing.assert_allclose(model.predict_new(ratings, range(120)), fitted, atol=0.05)
    shortlist = model.recommend_new(ratings | {"unheard of": 5}, n=200)
    assert set(shortlist.item) == set(range(120)) - set(ratings)
    assert len(set(shortlist.item[:10]) & set(model.recommend(3).item)) >= 9
    assert shortlist.unknown_items == ["unheard of"]
    np.testing.assert_array_equal(model.fit_.left, before)


def test_a_new_user_with_no_ratings_is_an_average_one(model):
    assert model.recommend_new({}).item.tolist() == model.recommend([0, "nobody"]).item[10:].tolist()
    with pytest.raises(rf.InputError, match="knows none of these items"):
        model.recommend_new({"unheard of": 5})


def test_a_warm_refit_takes_in_new_ids_and_is_as_good_in_fewer_sweeps(world, model):
    late = (world.pairs[:, 0] < 10) | (world.pairs[:, 1] == 50)
    warm = rf.Recommender().partial_fit(world.pairs[~late], world.values[~late])
    warm.partial_fit(world.pairs[late].astype(str), world.values[late])
    assert world.error(warm) < 1.05 * world.error(model)
    assert warm.fit_.n_iter < model.fit_.n_iter
    lists = warm.recommend()
    assert not world.seen[lists.user.astype(int), lists.item.astype(int)].any()


def test_a_refit_for_a_few_more_ratings_takes_a_few_sweeps():
    ratings = planted.ratings(1000, 500, 120_000, np.random.default_rng(0))
    rows = np.c_[*ratings.coords, ratings.data]
    model = rf.Recommender().fit(rows[1000:])
    afresh = model.fit_.n_iter
    assert model.partial_fit(rows[:1000]).fit_.n_iter < afresh / 2


def test_a_refit_replaces_a_rating_and_a_failed_one_changes_nothing(world):
    warm = rf.Recommender().fit(world.pairs, world.values)
    with pytest.warns(UserWarning, match="1 rating"):
        warm.partial_fit([(*world.pairs[0], 2.5)])
    assert warm.model_.ratings.data.tolist() == [2.5, *world.values[1:]]
    before = warm.model_
    with pytest.raises(rf.InputError):
        warm.partial_fit([("new", "new", np.inf)])
    assert warm.model_ is before


def test_a_saved_model_answers_the_same(world, tmp_path):
    names = np.array(["", "NA", "007", 'a,"b"\n', "名前\0", "x" * 5000, *map(str, range(6, 300))], object)
    model = rf.Recommender().fit(np.c_[names[world.pairs[:, 0]], world.pairs[:, 1]], world.values)
    model.save(tmp_path / "model.npz")
    for loaded in (rf.Recommender.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))):
        for theirs, ours in zip(loaded.recommend(), model.recommend(), strict=True):
            np.testing.assert_array_equal(theirs, ours)
    with np.load(tmp_path / "model.npz", allow_pickle=False) as members:
        assert members["user_ids"].nbytes < 8000
    np.testing.assert_array_equal(rf.load(tmp_path / "model.npz").left, model.fit_.left)


def test_a_model_saved_without_ratings_says_what_it_cannot_do(world, model, tmp_path):
    model.save(tmp_path / "model.npz", ratings=False)
    assert not any(name.startswith("ratings") for name in np.load(tmp_path / "model.npz"))
    loaded = rf.Recommender.load(tmp_path / "model.npz")
    assert loaded.recommend(0, include_rated=True).item.tolist() == model.recommend(0, include_rated=True).item.tolist()
    for attempt in (loaded.recommend, lambda: loaded.partial_fit(world.pairs, world.values)):
        with pytest.raises(rf.InputError, match="without its ratings"):
            attempt()


def test_a_model_needs_only_a_fit_and_two_lists_of_ids(world, model):
    fit = rf.complete(np.where(world.seen, world.noisy, np.nan))
    bare = RatingsModel(fit=fit, users=Ids(np.arange(300)), items=Ids.of_text(f"#{j}" for j in range(120)))
    np.testing.assert_allclose(
        bare.predict(bare.users.find([4], "user"), bare.items.find(["#9"], "item")), fit.predict(4, 9)
    )
    (lists,) = Lister(bare, caution=0).recommend(None, 1, include_rated=True)
    assert lists.item.tolist() == [f"#{j}" for j in fit.to_dense().argmax(1)]


@pytest.mark.parametrize("value", [0, 4])
@pytest.mark.parametrize("pairs", [["ax"], ["ax", "az", "bx", "by", "bz", "cx", "cy", "cz"]])
def test_one_rating_or_one_value_works(pairs, value, tmp_path):
    rows = [(*pair, value) for pair in pairs]
    with warnings.catch_warnings(action="ignore", category=rf.ConvergenceWarning):
        rf.Recommender(feedback="ratings").fit(rows).save(tmp_path / "model.npz")
    model = rf.Recommender.load(tmp_path / "model.npz")
    assert model.predict([("a", "x"), ("a", "new")], return_known=True)[0].tolist() == [rows[0][2]] * 2
    assert model.recommend("a").item.tolist() == ["y"] * (len(rows) > 1)
    assert np.isfinite(model.similar_items("x").similarity).all()
    assert "x" not in model.recommend_new({"x": 2}).item


@pytest.mark.parametrize("shape", [(1, 40), (40, 1), (40, 40)])
def test_one_user_one_item_or_one_rating_each_works(shape):
    pairs, values = np.c_[np.arange(40) % shape[0], np.arange(40) % shape[1]], 1 + np.arange(40) % 5
    with warnings.catch_warnings(action="ignore", category=rf.ConvergenceWarning):
        model = rf.Recommender().fit(pairs, values)
    predictions = model.predict([(0, 0), (0, "new"), ("new", 0)], return_known=True)[0]
    assert ((predictions >= 1) & (predictions <= 5)).all()
    assert np.isfinite(model.recommend(include_rated=True).score).all()


def test_a_rating_or_two_for_each_user_and_item_works():
    rng = np.random.default_rng(0)
    pairs = np.unique(rng.integers(1000, size=(1500, 2)), axis=0)
    quality = rng.normal(3, 1, 1000)
    with warnings.catch_warnings(action="ignore", category=rf.ConvergenceWarning):
        model = rf.Recommender().fit(pairs, quality[pairs[:, 1]] + rng.normal(0, 0.5, len(pairs)))
    assert np.std(model.predict(np.c_[np.roll(pairs[:, 0], 700), pairs[:, 1]]) - quality[pairs[:, 1]]) < 0.9


def test_the_input_is_left_as_it_was_and_each_pair_is_answered_alone(world, model):
    matrix = scipy.sparse.coo_array((world.values, world.pairs.T)).tocsr()
    frame = pd.DataFrame({"user": world.pairs[:, 0], "item": world.pairs[:, 1], "rating": world.values, "note": "x"})
    copies = matrix.copy(), frame.copy()
    for X in (matrix, frame):
        rf.Recommender().fit(X).predict(X)
    assert (matrix != copies[0]).nnz == 0
    assert frame.equals(copies[1])
    pairs = [*world.others[:300].tolist(), ["new", 0]]
    alone = [model.predict([pair], return_known=True)[0][0] for pair in pairs]
    assert model.predict(pairs, return_known=True)[0].tolist() == alone


@pytest.mark.filterwarnings("ignore::rankfold.errors.ConvergenceWarning")  # single huge values take directions
def test_predictions_of_positive_values_are_positive(world):
    model = rf.Recommender().fit(world.pairs, np.exp(2 * world.values))
    assert model.fit_.to_dense().min() < 0 == model.predict(world.others).min() == model.interval(world.others)[0].min()


def test_an_unfinished_fit_says_so_and_a_high_rank_does_no_harm(world, model):
    with pytest.warns(rf.ConvergenceWarning, match="max_iter"):
        rf.Recommender(max_iter=2).fit(world.pairs, world.values)
    assert world.error(rf.Recommender(rank=1000).fit(world.pairs, world.values)) < 1.05 * world.error(model)


def test_memory_follows_the_ratings_and_not_the_matrix():
    rng, side = np.random.default_rng(0), 12_000
    pairs = np.unique(rng.integers(side, size=(4 * side, 2)), axis=0) * 10**9
    tracemalloc.start()
    try:
        model = rf.Recommender(rank_by="rating", callback=lambda progress: progress.n_iter > 1)
        model.fit(pairs, rng.random(len(pairs))).recommend()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < side * side / 2  # half a byte for each cell


@pytest.mark.parametrize(("shift", "unit", "dtype"), [(0, 1, "f4"), (1e4, 1, "f8"), (0, 1e-50, "f8"), (0, 1e50, "f8")])
def test_a_long_log_is_rounded_to_float32_only_where_that_is_harmless(world, monkeypatch, shift, unit, dtype):
    monkeypatch.setattr("rankfold.schema.log_values._LONG_LOG", 1000)
    values = world.values * unit + shift
    kept = log_of(world.pairs, values).ratings.data
    assert kept.dtype == dtype
    assert np.abs(kept - values).max() < 1e-6 * values.std()


def test_hiding_ratings_leaves_the_log_as_it_was(world):
    log, places = log_of(world.pairs, world.values), np.array([0, 1, 77, len(world.values) - 1])

    def fail_in_a_trial():
        with log.hiding(places) as rest:
            kept = rest.ratings.tocoo()
            np.testing.assert_array_equal(np.c_[*kept.coords, kept.data], np.delete(whole, places, 0))
            raise KeyboardInterrupt

    whole = np.c_[world.pairs, world.values]
    with pytest.raises(KeyboardInterrupt):
        fail_in_a_trial()
    np.testing.assert_array_equal(np.c_[*log.ratings.tocoo().coords, log.ratings.data], whole)


def fitted_lists(world, n_threads):
    return rf.Recommender(n_threads=n_threads).fit(world.pairs, world.values).recommend().score


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_gets_the_same_answer_at_any_thread_count(world):
    if "fork" not in multiprocessing.get_all_start_methods():
        pytest.skip("no fork on this system")
    expected, context = fitted_lists(world, 3), multiprocessing.get_context("fork")
    child = context.Process(target=lambda: np.testing.assert_array_equal(fitted_lists(world, 2), expected), daemon=True)
    child.start()
    child.join(200)
    assert child.exitcode == 0


def test_queries_are_safe_from_threads(world):
    fresh = rf.Recommender().fit(world.pairs, world.values)
    with ThreadPoolExecutor(4) as pool:
        lists = list(pool.map(lambda user: fresh.recommend(user).item, range(40)))
    np.testing.assert_array_equal(np.concatenate(lists), fresh.recommend(range(40)).item)


def test_works_in_a_grid_search(world, model):
    with pytest.raises(NotFittedError):
        clone(model).recommend()
    search = GridSearchCV(rf.Recommender(), {"max_rank": [1, 8]}, cv=KFold(2, shuffle=True, random_state=0), n_jobs=2)
    assert search.fit(world.pairs, world.values).best_params_ == {"max_rank": 8}


def test_a_pair_of_strangers_gets_the_spread_of_all_ratings():
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(200, 3)) @ rng.normal(size=(3, 200)) + rng.normal(0, NOISE, (200, 200))
    users, items = np.nonzero(rng.random((200, 200)) < 0.3)
    model = rf.Recommender().fit(np.c_[users, items], truth[users, items])
    with pytest.warns(UserWarning, match="unseen"):
        low, high = model.interval([(0, 0), (250, 250)], level=0.9)
    assert (high[1] - low[1]) / 2 == pytest.approx(1.645 * truth.std(), rel=0.05)


@pytest.mark.parametrize("library", [pd, pl])
def test_columns_with_arbitrary_names_are_followed_when_they_move(library):
    rng = np.random.default_rng(0)
    a, b = np.nonzero(rng.random((30, 30)) < 0.6)
    frame = library.DataFrame({"a": a, "b": b, "c": a / 10 + rng.normal(0, 0.5, len(a))})
    model = rf.Recommender().fit(frame[:-50]).partial_fit(frame[-50:][["c", "b", "a"]])
    assert len(model.users_) == len(model.items_) == 30
    assert np.sqrt(np.mean((model.predict(frame[["b", "a"]]) - a / 10) ** 2)) < 0.2
