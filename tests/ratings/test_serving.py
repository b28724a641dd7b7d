"""Candidates and blocked items, reasons, embeddings and removal, for each way of ranking."""

import io
from copy import copy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.everyday import numbered_log, rated_purchases
from support.scale import members

import rankfold as rf

RATED = rated_purchases(200, 60)
CLICKS = RATED[["user", "item"]]


@pytest.fixture(scope="module", params=["clicks", "chance", "rating"])
def model(request):
    if request.param == "clicks":
        return rf.Recommender().fit(CLICKS)
    return rf.Recommender(rank_by=request.param).fit(RATED)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(found):
    return pd.DataFrame(found._asdict())


def test_a_block_list_may_be_short_or_have_other_columns(cli):
    model = rf.Recommender().fit(CLICKS)
    model.save("model.npz")
    first, second = model.recommend(0, n=2).item

    def run(text):
        Path("items.csv").write_text(text)
        return cli("recommend", "model.npz", "--user", 0, "-n", 1, "--blocked", "items.csv")

    for text in f"{first}\n", f"why,film\nsold out,{first}\n", f"rank,item\n{second},{first}\n":
        assert pd.read_csv(io.StringIO(run(text).out))["item"].tolist() == [second]
    assert pd.read_csv(io.StringIO(run("item\n").out))["item"].tolist() == [first]
    with pytest.warns(UserWarning, match="none of the blocked"):
        model.recommend(0, blocked=[f"{first}.0"])


def test_a_test_whose_ids_are_spelled_otherwise_is_named():
    with pytest.warns(UserWarning, match="100% of the test's pairs the item"):
        rf.evaluate(CLICKS, test=CLICKS[:50].assign(item=CLICKS["item"].astype(float).astype(str)))


@pytest.mark.parametrize("given", [{"candidates": [*range(0, 60, 3), "unheard of"]}, {"blocked": [1, 5, 9]}])
def test_a_restricted_list_is_the_whole_list_less_the_others(model, given, cli):
    whole = table(model.recommend(n=60))
    whole = whole[
        whole["item"].isin(given.get("candidates", range(60))) & ~whole["item"].isin(given.get("blocked", []))
    ]
    expected, found = whole.groupby("user").head(4), table(model.recommend(n=4, **given))
    assert found.user.tolist() == expected.user.tolist()
    np.testing.assert_allclose(found.score, expected.score, atol=1e-5)
    assert np.mean(found["item"].to_numpy() == expected["item"].to_numpy()) > 0.98
    ((name, items),) = given.items()
    assert np.isin(model.recommend_new({13: 5}, **given).item, whole["item"]).all()
    model.save("model.npz"), Path("items.txt").write_text("\n".join(map(str, items)))
    said = cli("recommend", "model.npz", "-n", 4, f"--{name}", "items.txt").out
    assert pd.read_csv(io.StringIO(said))["item"].tolist() == found["item"].tolist()


def test_one_user_is_answered_as_in_a_batch(model):
    batch = table(model.recommend([7, "nobody"]))
    with pytest.warns(UserWarning, match="No user asked for is known"):
        alone = pd.concat(table(model.recommend(user)) for user in (7, "nobody"))
    assert alone["item"].tolist() == batch["item"].tolist()
    np.testing.assert_allclose(alone[["prediction", "score"]], batch[["prediction", "score"]], atol=1e-5)


def test_reasons_are_the_users_own_items_of_the_same_kind(model, cli):
    lists = model.recommend(range(40), n=2)
    found = table(model.explain(lists, n=2))
    assert len(found.merge(CLICKS, left_on=["user", "because_of"], right_on=["user", "item"])) == len(found) > 120
    assert (found.groupby(["user", "item"]).contribution.diff().dropna() <= 0).all()
    if model.rank_by == "rating":  # a liking in the item's half, or a dislike in the other
        given = found.merge(RATED, left_on=["user", "because_of"], right_on=["user", "item"]).rating
        assert np.mean((found.because_of // 4 % 2 == found["item"] // 4 % 2) == (given > 3)) > 0.9
    else:
        assert np.mean(found.because_of % 4 == found["item"] % 4) > 0.85
    model.save("model.npz")
    said = pd.read_csv(io.StringIO(cli("recommend", "model.npz", "-n", 2, "--user", 3, "--explain", 1).out))
    assert said.because_1.dropna().tolist() == model.explain(said, n=1).because_of.tolist()


def test_embeddings_give_the_score_and_outlast_a_refit(model, cli):
    before = model.embeddings()
    if model.feedback_ == "clicks" or model.rank_by == "rating":
        np.testing.assert_allclose(before.user_vectors @ before.item_vectors.T, model.fit_.to_dense(), atol=1e-4)
    after = copy(model).partial_fit([("new", 3, 5)[: 2 + (model.feedback_ == "ratings")]]).embeddings()
    assert after.item_vectors.shape == before.item_vectors.shape
    stale, fresh = (after.user_vectors @ items.T for items in (before.item_vectors, after.item_vectors))
    assert np.std(stale - fresh) < 0.15 * np.std(fresh)
    model.save("model.npz")
    cli("export", "model.npz", "--items", "items.parquet", "--users", "users.csv")
    np.testing.assert_array_equal(pd.read_parquet("items.parquet").set_index("item"), before.item_vectors)
    np.testing.assert_allclose(pd.read_csv("users.csv", index_col="user"), before.user_vectors, rtol=1e-6)


def test_factors_widen_only_for_a_direction_that_matters():
    log = numbered_log()
    model = rf.Recommender(rank_by="rating", max_rank=2).fit(log[1:])
    with pytest.warns(UserWarning, match="need wider factors"):
        model.set_params(max_rank=None).partial_fit(log[:1])
    assert np.std(model.predict(log) - log.rating) < 0.2


def test_a_log_that_has_doubled_is_fitted_afresh():
    model = rf.Recommender().fit(CLICKS[:100])
    with pytest.warns(UserWarning, match="more than doubled"):
        model.partial_fit(CLICKS[100:])
    assert model.embeddings().item_vectors.shape == rf.Recommender().fit(CLICKS).embeddings().item_vectors.shape
    assert np.mean((lists := model.recommend(n=3)).user % 4 == lists.item % 4) > 0.9


def test_what_is_removed_leaves_no_trace(model, cli):
    model.save("model.npz")
    assert "has no user 'nobody'" in cli("remove", "model.npz", "-o", "model.npz", "--user", "nobody").err
    assert cli("remove", "model.npz", "-o", "model.npz", "--user", 7, "--item", 12).status == 0
    saved, rest = members(Path("model.npz")), CLICKS.query("user != 7 and item != 12")
    assert (7 in saved["user_ids"], 12 in saved["item_ids"], len(saved["ratings_data"])) == (False, False, len(rest))
    lists = rf.Recommender.load("model.npz").recommend(n=60)
    assert len(lists.item) == 199 * 59 - len(rest)
    assert table(lists).merge(rest, on=["user", "item"]).empty
    assert lists.item.tolist() == copy(model).remove(users=7, items=[12]).recommend(n=60).item.tolist()
