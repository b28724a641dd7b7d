"""A log is read alike by `Recommender` and by the commands."""

import re
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.everyday import gap_mask, numbered_log, star_log

import rankfold as rf

pytestmark = pytest.mark.filterwarnings("ignore::rankfold.errors.ConvergenceWarning")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def learned(model):
    """Each rating that a model was fitted on, by user and item."""
    kept = model.model_.ratings.tocoo()
    pairs = zip(map(str, model.users_[kept.row]), map(str, model.items_[kept.col]), strict=True)
    return dict(zip(pairs, kept.data.tolist(), strict=True))


def given_in(log):
    return dict(zip(zip(log.user, log["item"], strict=True), log.rating, strict=True))


def contradicted(log, time):
    return log.head(500).assign(rating=6 - log.rating, timestamp=time)


@st.composite
def logs(draw):
    """A log with some of the usual blemishes, and settings for it."""
    log, told = star_log(40, 25, draw(st.integers(0, 9))), {}
    log["timestamp"] += np.arange(len(log))
    if draw(st.booleans()):
        log = pd.concat([log, contradicted(log.head(30), 1_700_000_010)], ignore_index=True)
    if code := draw(st.sampled_from([None, None, "nan", "99", "-1", "0"])):
        log.loc[gap_mask(len(log), draw(st.sampled_from([0.01, 0.6]))), "rating"] = float(code)
        told = draw(st.sampled_from([{}, {"missing": code}, {"keep": code}]))
    if spelling := draw(st.sampled_from([None, "%Y-%m-%d %H:%M:%S", "%d/%m/%Y %H:%M:%S"])):
        log["timestamp"] = pd.to_datetime(log.timestamp, unit="s").dt.strftime(spelling)
    if draw(st.booleans()):
        log["shop"] = "north"
    if draw(st.booleans()):
        log = log.rename(columns={"user": "who", "item": "what"})
        told |= draw(st.sampled_from([{}, {"user": "who", "item": "what"}]))
    return log[draw(st.permutations(list(log.columns)))], told


@given(case=logs(), library=st.sampled_from([pd.DataFrame, pl.from_pandas]))
@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_the_estimator_and_the_command_answer_or_refuse_alike(cli, case, library):
    log, told = case
    log.to_csv("log.csv", index=False)
    run = cli("fit", "log.csv", "-o", "model.npz", *(f"--{name}={value}" for name, value in told.items()))
    try:
        with warnings.catch_warnings(record=True, action="always") as said:
            ours = rf.Recommender(**told).fit(library(log))
    except rf.InputError as error:
        cause = re.search(r"holds [-\d]+|holds the \w+", str(error))[0]
    else:
        cause = None
    assert run.status == bool(cause), run.err
    if cause:
        assert cause in run.err
        return
    theirs = rf.Recommender.load("model.npz")
    assert learned(ours) == learned(theirs)
    assert ("shop" in log) == ("shop" in run.err) == any("shop" in str(warning.message) for warning in said)
    pairs = list(learned(ours))
    assert np.array_equal(ours.predict(pairs), theirs.predict(pairs))
    assert all(map(np.array_equal, ours.recommend(), theirs.recommend()))


@pytest.mark.parametrize(("lowest", "code", "share"), [(1, 99, 0.2), (6, -1, 0.2), (6, 0, 0.1), (1, 0, 0.6)])
def test_a_code_for_not_rated_is_refused_until_it_is_explained(lowest, code, share):
    log = star_log().eval(f"rating = rating + {lowest - 1}")
    coded = log.assign(rating=log.rating.mask(unrated := gap_mask(len(log), share), code))
    with pytest.raises(rf.InputError, match=rf"missing=\[?{code}"):
        rf.Recommender().fit(coded)
    model = rf.Recommender(missing=code, max_iter=1).fit(coded[:-50])
    model.save("model.npz")
    assert learned(rf.Recommender.load("model.npz", max_iter=1).partial_fit(coded[-50:])) == given_in(log[~unrated])
    assert learned(rf.Recommender(keep=code, max_iter=1).fit(coded)) == given_in(coded)


@pytest.mark.parametrize("typed", [[45], [45, 35, 10], [-40]])
def test_a_mistyped_rating_is_named_and_not_learned_from(cli, typed):
    log = star_log()
    log.loc[: len(typed) - 1, "rating"] = typed
    log.to_csv("log.csv", index=False)
    assert f"{typed[0]} (1 row)" in cli("fit", "log.csv", "-o", "model.npz", "--max-iter", 1).err
    model = rf.Recommender.load("model.npz", max_iter=1)
    assert (learned(model), model.model_.bounds) == (given_in(log[len(typed) :]), (1, 5))
    with pytest.warns(UserWarning, match=r"not learned from: 45 \(1 row"):
        assert 45 not in learned(model.partial_fit([("ann", "f1", 45), ("ann", "f2", 4)])).values()
    assert learned(rf.Recommender(keep=typed, max_iter=1).fit(log)) == given_in(log)


def test_a_stray_rating_past_a_skipped_step_is_not_learned_from():
    log = star_log().eval("rating = rating.clip(1, 4)")
    log.loc[0, "rating"] = 6
    with pytest.warns(UserWarning, match=r"not learned from: 6 \(1 row"):
        assert rf.Recommender(max_iter=1).fit(log).model_.bounds == (1, 4)


def test_rare_ends_of_a_scale_are_not_wild():
    log = star_log().eval("rating = rating.clip(3)")
    log.loc[:2, "rating"] = [1, 1, 0.5]
    model = rf.Recommender(max_iter=1).fit(log)
    assert (learned(model), model.feedback_) == (given_in(log), "ratings")


@pytest.mark.parametrize(
    ("levels", "shares", "code"),
    [
        ([-1, *np.arange(1, 11) / 2], [7, 1, 3, 2, 7, 5, 20, 13, 26, 8, 13], -1),
        (range(-1, 11), [7, 1, 1, 2, 3, 5, 9, 14, 22, 20, 10, 7], -1),
        (range(6), [25, 6, 11, 27, 34, 21], 0),
        (range(6), [14, 4, 12, 27, 30, 13], 0),
        ([1, 2, 3, 4, 5, 7], [6, 11, 27, 30, 16, 10], 7),
        (range(11), [5, 1, 2, 2, 3, 7, 7, 12, 20, 16, 25], None),
        (range(-1, 3), [10, 20, 40, 30], None),
        (range(-2, 8), [4, 5, 6, 9, 12, 20, 20, 12, 8, 4], None),
    ],
)
def test_a_code_close_to_the_scale_is_told_from_its_lowest_step(levels, shares, code):
    log = star_log(60, 40, 0)
    log["rating"] = np.random.default_rng(0).permutation(np.resize(np.repeat(levels, shares), len(log)))
    if code is not None:
        with pytest.raises(ValueError, match=f"missing={code} "):
            rf.Recommender().fit(log)
    model = rf.Recommender(missing=code, rank_by="rating").fit(log)
    assert set(learned(model).values()) == set(levels) - {code}


def test_a_scale_that_starts_at_zero_is_no_code():
    log = star_log().eval("rating = rating - 1")
    assert learned(rf.Recommender(max_iter=1).fit(log)) == given_in(log)


@pytest.mark.parametrize("spelled", [int, float, lambda time: pd.Timestamp(time, unit="s", tz="Asia/Tokyo")])
def test_the_latest_rating_in_a_frame_counts(spelled):
    new = star_log()
    log = pd.concat([new, contradicted(new, 1_600_000_000)])
    with pytest.warns(UserWarning, match="500 ratings repeat .* latest by timestamp"):
        model = rf.Recommender(max_iter=1).fit(log.assign(timestamp=log.timestamp.map(spelled)))
    assert learned(model) == given_in(new)


@pytest.mark.parametrize("unit", [1, 1000])
def test_added_ratings_replace_only_older_ones(cli, unit):
    first = star_log()
    first["timestamp"] += 10 * np.arange(len(first))
    added = contradicted(first, (1_700_000_000 + 2005) * unit)
    first.to_csv("first.csv", index=False), added.to_csv("added.csv", index=False)
    cli("fit", "first.csv", "-o", "first.npz", "--max-iter", 1)
    cli("fit", "added.csv", "--add-to", "first.npz", "-o", "both.npz", "--max-iter", 1)
    assert learned(rf.Recommender.load("both.npz")) == given_in(first) | given_in(added[:201])


@pytest.mark.parametrize("rescaled", ["20 * rating", "2 * rating", "rating / 5"])
def test_ratings_on_another_scale_are_not_added(cli, rescaled):
    log = star_log()
    (model := rf.Recommender(max_iter=1).fit(log[:-300])).save("model.npz")
    (more := log[-300:].eval(f"rating = {rescaled}")).to_csv("more.csv", index=False)
    with pytest.raises(rf.InputError, match="model's ratings from 1 to 5"):
        model.partial_fit(more)
    assert "model's ratings from 1 to 5" in cli("fit", "more.csv", "--add-to", "model.npz", "-o", "both.npz").err


def test_a_saved_model_keeps_its_caution_and_its_columns(cli):
    log = star_log().rename(columns={"user": "who", "item": "what"})[["what", "rating", "who"]]
    model = rf.Recommender(user="who", item="what", caution=3).fit(log)
    model.save("model.npz"), log.to_csv("log.csv", index=False)
    loaded = rf.Recommender.load("model.npz")
    cli("recommend", "model.npz", "-o", "top.csv"), cli("predict", "model.npz", "log.csv", "-o", "out.csv")
    assert loaded.recommend().item.tolist() == model.recommend().item.tolist() == list(pd.read_csv("top.csv")["item"])
    np.testing.assert_allclose([loaded.predict(log), pd.read_csv("out.csv").prediction], [model.predict(log)] * 2)


def test_a_dask_frame_is_asked_about_by_name():
    dd = pytest.importorskip("dask.dataframe")
    model = rf.Recommender().fit(log := numbered_log(2000, 60, 60)[["item", "user", "rating"]])
    np.testing.assert_array_equal(model.predict(dd.from_pandas(log, npartitions=3)), model.predict(log))


def test_pairs_in_a_frame_can_be_left_out_of_lists():
    model = rf.Recommender().fit(star_log())
    lists = pd.DataFrame(model.recommend(n=3)._asdict())
    rest = model.recommend(n=2, exclude=lists[lists["rank"] == 1])
    assert rest.item.tolist() == lists[lists["rank"] > 1]["item"].tolist()


def test_keeping_nan_changes_nothing():
    assert learned(rf.Recommender(keep="nan", max_iter=1).fit(star_log())) == given_in(star_log())
