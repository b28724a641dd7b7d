"""Who rated what is kept beside the model, and not in it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from support.everyday import star_log

import rankfold as rf


@pytest.fixture(scope="module")
def model():
    return rf.Recommender().fit(star_log())


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_neither_the_model_nor_the_report_says_who_rated_what(cli):
    (log := star_log()).to_csv("log.csv", index=False)
    assert "model.history.npz" in cli("fit", "log.csv", "-o", "model.npz", "--report", "page.html").err
    with np.load("model.npz") as members:
        assert all(members[name].size != len(log) for name in members)
    assert "example.org" not in Path("page.html").read_text("utf-8")
    assert rf.Recommender.load("model.npz").model_.ratings.nnz == len(log)


@pytest.mark.parametrize(("others", "cause"), [(False, "is not there"), (True, "belongs to another model")])
def test_a_model_without_its_own_history_says_what_lists_need(cli, model, others, cause):
    model.save("first.npz"), shutil.copy("first.npz", "shared.npz")
    if others:  # the same users, items and pairs
        rf.Recommender().fit(star_log().eval("rating = 6 - rating")).save("other.npz")
        shutil.copy("other.history.npz", "shared.history.npz")
    star_log().to_csv("log.csv", index=False)
    said = cli("recommend", "shared.npz").err
    assert all(part in said for part in (cause, "--exclude", "--include-rated"))
    assert cause in cli("fit", "log.csv", "--add-to", "shared.npz", "-o", "more.npz").err
    assert cli("recommend", "shared.npz", "--exclude", "log.csv").out == cli("recommend", "first.npz").out


def test_a_link_finds_the_history_of_its_target(model):
    model.save("model.npz"), Path("current.npz").symlink_to("model.npz")
    assert rf.Recommender.load("current.npz").recommend().item.tolist() == model.recommend().item.tolist()


def test_saving_removes_only_the_history_of_the_model_that_it_replaces(model):
    model.save("model.npz"), shutil.copy("model.history.npz", "other.history.npz")
    model.save("model.npz", ratings=False), model.save("other.npz", ratings=False)
    assert sorted(map(str, Path().iterdir())) == ["model.npz", "other.history.npz", "other.npz"]
    Path("model.history.npz").write_text("mine")
    with pytest.raises(rf.InputError, match="would be lost"):
        model.save("model.npz")
