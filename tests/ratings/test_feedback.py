"""Clicks, amounts and ratings through one `Recommender` and one `fit`; weights, features and evaluation."""

import io
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.everyday import gap_mask, numbered_log, purchases, rated_purchases, star_log
from support.scale import log_of

import rankfold as rf

pytestmark = pytest.mark.filterwarnings("ignore:The values are taken for")
RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def share_from_own_group(lists):
    return np.mean(np.asarray(lists["user"], int) % 4 == np.asarray(lists["item"], int) % 4)


@pytest.mark.parametrize(
    ("values", "name", "feedback"),
    [
        (np.ones(999), "rating", "clicks"),
        (RNG.geometric(0.7, 999), "rating", "amounts"),
        (RNG.lognormal(5, 1.5, 999).round(), "value", "amounts"),
        (RNG.poisson(4, 999) + 1, "plays", "amounts"),
        (np.r_[RNG.geometric(0.3, 990), [-1] * 9], "value", "amounts"),
        (RNG.choice(5, 999, p=[0.06, 0.11, 0.27, 0.34, 0.22]) + 1, "count", "ratings"),
        (RNG.choice(5, 999, p=[0.3, 0.3, 0.2, 0.1, 0.1]) + 1, "value", "ratings"),
        (RNG.choice(5, 999, p=[0.1, 0.05, 0.05, 0.1, 0.7]) + 1, "value", "ratings"),
        (RNG.random(999) < 0.1, "value", "ratings"),
        (RNG.uniform(-10, 10, 999), "value", "ratings"),
        (RNG.normal(60, 10, 999), "value", "ratings"),
    ],
)
def test_the_values_show_their_kind(values, name, feedback):
    assert (
        log_of(pd.DataFrame({"user": np.arange(999) % 37, "item": np.arange(999), name: values})).feedback == feedback
    )


@pytest.mark.parametrize(
    ("extra", "feedback"),
    [({}, "clicks"), ({"rating": 1}, "clicks"), ({"plays": lambda log: RNG.geometric(0.2, len(log))}, "amounts")],
)
def test_python_and_the_command_give_the_same_personal_lists(cli, extra, feedback):
    (log := purchases().assign(**extra)).to_csv("log.csv", index=False)
    said = cli("fit", "log.csv", "-o", "model.npz", "--report", "page.html").err
    assert f"Read {len(log):,} {feedback}" in said
    assert "NDCG" in said
    assert "no better" not in said
    assert "The model beats the simple rules" in Path("page.html").read_text("utf-8")
    lists, model = pd.read_csv(io.StringIO(cli("recommend", "model.npz", "-n", 5).out)), rf.Recommender().fit(log)
    assert model.feedback_ == feedback
    assert share_from_own_group(lists) > 0.95
    assert lists["item"].tolist() == model.recommend(n=5).item.tolist()
    assert lists.merge(log, on=["user", "item"]).empty
    newcomer = pd.read_csv(io.StringIO(cli("recommend", "model.npz", "--rated", 1, "--rated", 5, "--rated", 9).out))
    assert newcomer["item"].tolist() == model.recommend_new([1, 5, 9]).item.tolist()
    assert set(newcomer["item"] % 4) == {1}
    assert set(model.similar_items(2).item % 4) == {2}


def test_amounts_are_predicted_on_their_own_scale():
    log = numbered_log()
    log = log.assign(plays=np.ceil(np.exp(log.rating / 2))).drop(columns="rating")
    model = rf.Recommender().fit(log[600:])
    assert model.feedback_ == "amounts"
    assert model.score(log[:600], log.plays[:600]) > 0.5


@pytest.mark.filterwarnings("ignore::rankfold.errors.ConvergenceWarning")  # two pairs determine nothing
def test_amounts_add_up_and_none_is_no_interest():
    rows = [("a", "x", 2), ("a", "y", 0), ("a", "x", 3), ("b", "y", 1), ("b", "x", -1)]
    model = rf.Recommender(feedback="amounts").fit(rows, sample_weight=[1, 1, 2, 1, 1]).partial_fit([("b", "y", 4)])
    assert model.model_.ratings.toarray().tolist() == [[8, 0], [0, 5]]
    assert log_of(rows, feedback="clicks", value=2).ratings.toarray().tolist() == [[2, 0], [0, 1]]


def test_a_model_keeps_its_kind():
    model = rf.Recommender().fit(purchases(40, 16))
    with pytest.raises(rf.InputError, match="Intervals are for ratings"):
        model.interval([(1, 1)])
    with pytest.raises(rf.InputError, match="was fitted on clicks"):
        model.partial_fit([(1, 1, 5), (1, 2, 1)])
    with pytest.raises(rf.InputError, match="ratings cannot be added"):
        model.set_params(feedback="ratings").partial_fit([(1, 1, 5)])
    with pytest.raises(rf.InputError, match="Clicks cannot be ranked by rating"):
        rf.Recommender(rank_by="rating").fit(purchases(40, 16))


def test_other_columns_beside_clicks_need_a_word(cli):
    purchases(40, 16).assign(event="view", device="phone").to_csv("log.csv", index=False)
    assert "--feedback clicks" in cli("fit", "log.csv", "-o", "model.npz").err
    assert "not used: event, device." in cli("fit", "log.csv", "-o", "model.npz", "--feedback", "clicks").err
    assert log_of(purchases(40, 16).assign(session_id=lambda log: log.index // 3)).feedback == "clicks"


def test_lists_from_ratings_hold_what_a_user_would_meet_and_like():
    model = rf.Recommender().fit(rated_purchases())
    lists = model.recommend(n=3)
    assert np.mean(lists.user % 8 == lists.item % 8) > 0.9
    assert np.array_equal(model.recommend(n=80).item[model.recommend(n=80).rank <= 3], lists.item)
    by_rating = model.set_params(rank_by="rating", caution=0).recommend(n=3)
    np.testing.assert_allclose(by_rating.score.clip(1, 5), model.predict(np.c_[by_rating.user, by_rating.item]))
    assert by_rating.prediction.mean() > lists.prediction.mean()


def test_weights_tell_careless_ratings_from_careful_ones(cli):
    truth = numbered_log(4000)
    careless = gap_mask(len(truth), 0.5)
    log = truth.assign(rating=truth.rating + careless * RNG.normal(0, 2, len(truth)), care=np.where(careless, 0.01, 1))
    log.to_csv("log.csv", index=False)
    cli("fit", "log.csv", "-o", "model.npz", "--weight", "care", "--rank-by", "rating")
    X, y = log[["user", "item"]], log.rating
    plain, *weighted = (rf.Recommender(rank_by="rating").fit(X, y, weights) for weights in (None, log.care))
    weighted.append(rf.Recommender.load("model.npz").partial_fit([(0, 0, 3)]))
    errors = [np.std((model.predict(X) - truth.rating)[careless]) for model in (plain, *weighted)]
    assert max(errors[1:]) < 0.7 * errors[0]
    with pytest.raises(rf.InputError, match="sample_weight holds -1"):
        rf.Recommender().fit(X, y, -log.care.clip(1))


def test_feature_files_are_read_by_their_own_flags(cli):
    purchases(40, 16).to_csv("log.csv", index=False)
    Path("items.txt").write_bytes("1#чай#7\n2#сок#0\n3#чай#5\n".encode("koi8-r"))
    fit = "fit", "log.csv", "-o", "model.npz", "--item-features", "items.txt"
    told = "separator=#", "encoding=koi8-r", "header=no", "missing=0"
    assert not cli(*fit, *(f"--item-reading={setting}" for setting in told)).status
    table = rf.Recommender.load("model.npz").model_.log().features["item"]
    assert {name.partition("=")[2] for name in table.names.labels} == {"", "сок", "чай"}
    assert sorted(table.cells.data) == [1, 1, 1, 5, 7]
    assert "--item-reading encoding" in cli(*fit, "--item-reading", "encoding=nonsense").err
    for wrong in "skip=two", "header=perhaps", "colour=red", "sheet":
        assert "--item-reading" in cli(*fit, "--item-reading", wrong).err
    assert "--user-features" in cli(*fit, "--user-reading", "skip=1").err


def test_an_item_or_a_user_with_only_features_is_listed_and_predicted(cli):
    log = rated_purchases().query("item < 72 and user > 0")
    items = pd.DataFrame(
        {"id": range(80), "tags": [f"g{at % 4}|h{at % 8}" for at in range(80)], "year": RNG.random(80)}
    )
    users = pd.DataFrame({"id": range(400), "kind": [f"k{at % 8}" for at in range(400)]})
    log.to_csv("log.csv", index=False), items[:76].to_csv("items.csv", index=False), users.to_parquet("users.parquet")
    cli("fit", "log.csv", "-o", "model.npz", "--item-features", "items.csv", "--user-features", "users.parquet")
    added = rf.Recommender.load("model.npz").partial_fit(item_features=items[76:])
    for model in (added, rf.Recommender().fit(log, item_features=items, user_features=users)):
        lists = model.recommend(n=1, candidates=range(72, 80))
        assert np.mean(lists.user.astype(int) % 8 == lists.item.astype(int) % 8) > 0.8
        assert set(model.recommend(0, n=5).item.astype(int) % 8) == {0}
        assert np.subtract(*model.predict([(6, 78), (2, 78)])) > 1
    for table, message in ((items.assign(id=items.id + 500), "look like"), (pd.concat([items, items]), "several rows")):
        with pytest.raises(rf.InputError, match=message):
            rf.Recommender().fit(log, item_features=table)


def quality(lists, test, n):
    """NDCG and recall, one user at a time."""
    found = []
    for user, wanted in test.groupby("user")["item"]:
        hits = np.isin(lists[user], wanted)
        gain = sum(1 / np.log2(at + 2) for at in np.flatnonzero(hits))
        found.append((gain / sum(1 / np.log2(at + 2) for at in range(min(n, len(wanted)))), hits.sum() / len(wanted)))
    return np.mean(found, 0)


def test_evaluation_agrees_with_a_count_by_hand(cli):
    log = rated_purchases()
    is_late = gap_mask(len(log), 0.2, 5) & log.duplicated("user")
    fitted, test = log[~is_late], log[is_late]
    model, wanted = rf.Recommender().fit(fitted), test.query("rating >= 4")
    lists = {user: model.recommend(user, n=5).item for user in wanted.user.unique()}
    found = rf.evaluate(fitted, test=pd.concat([test, fitted[:9]]), n=5)
    np.testing.assert_allclose([found.ndcg[0], found.recall[0]], quality(lists, wanted, 5))
    assert (found.n_users[0], found.coverage[0]) == (len(lists), len(np.unique(np.concatenate([*lists.values()]))) / 80)
    assert found.rmse[0] == pytest.approx(np.sqrt(np.mean((model.predict(test) - test.rating) ** 2)))
    popular = fitted["item"].value_counts().index.to_numpy()
    lists = {user: popular[~np.isin(popular, fitted["item"][fitted.user == user])][:5] for user in lists}
    np.testing.assert_allclose([found.ndcg[1], found.recall[1]], quality(lists, wanted, 5), atol=0.02)  # ties

    fitted.to_csv("fitted.csv", index=False), test.to_csv("test.csv", index=False)
    log.assign(timestamp=1_700_000_000 + is_late).to_csv("log.csv", index=False)
    for arguments in (["fitted.csv", "--test", "test.csv"], ["log.csv", "--split", "time"]):
        table = pd.read_csv(io.StringIO(cli("evaluate", *arguments, "-n", 5, "--test-share", 0.1).out))
        assert table.method.tolist() == ["rankfold", "popularity"]
        np.testing.assert_allclose(table[["ndcg", "rmse"]].T, [found.ndcg, found.rmse], atol=0.01)


def test_a_random_split_and_a_score_for_clicks():
    log = purchases()
    found = rf.evaluate(log)
    assert found.ndcg[0] > 3 * found.ndcg[1]
    assert np.isnan(found.rmse).all()
    hidden = gap_mask(len(log), 0.2, 5)
    assert rf.Recommender().fit(log[~hidden]).score(log[hidden]) == pytest.approx(found.ndcg[0], abs=0.05)
    with pytest.raises(rf.InputError, match="needs times"), warnings.catch_warnings(action="ignore"):
        rf.evaluate(star_log(), split="time")
