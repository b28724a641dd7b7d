"""Files that released versions wrote, from the made-up table below, must go on opening. Never write them again."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import rankfold as rf

ROWS, COLS = np.indices((24, 8))
TABLE = 3 + np.sign(ROWS % 5 - 1.5) * (COLS - 3) / 4 + (ROWS * ROWS * 7 + COLS * COLS * ROWS * 3 + COLS) % 11 / 32
SEEN = (ROWS + 3 * COLS) % 7 > 0
GAPPY = np.where(SEEN, TABLE, np.nan)
MIXED = pd.DataFrame(GAPPY, columns=list("abcdefgh"))
MIXED["side"] = pd.Series(np.where(ROWS[:, 0] % 5 < 2, "left", "right")).where(SEEN[:, 1])
CLICKS = np.argwhere(SEEN & (TABLE > 3.2))
SECOND = Path(__file__).with_name("saved") / "2"


@pytest.fixture(params=sorted(Path(__file__).with_name("saved").iterdir()), ids=lambda folder: folder.name)
def saved(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "saved")


def test_recommender(saved):
    model = rf.Recommender.load(saved / "recommender.npz")
    pairs = [(f"u{row}", f"i{col}") for row, col in zip(ROWS[~SEEN], COLS[~SEEN], strict=True)]
    np.testing.assert_allclose(model.predict(pairs), np.load(saved / "predictions.npy"), rtol=1e-9)
    assert set(model.recommend(["u0"]).item) == {"i0", "i7"}


def test_stream(saved):
    resumed = rf.StreamingPCA.load(saved / "stream.npz").partial_fit(TABLE[16:])
    np.testing.assert_allclose(resumed.explained_variance_, np.linalg.eigvalsh(np.cov(TABLE.T))[:-3:-1], rtol=1e-4)


def test_checkpoint(saved):
    with np.load(saved / "checkpoint.npz") as members:
        before = members["history"]
    fit = rf.complete(GAPPY, checkpoint=saved / "checkpoint.npz")
    assert np.array_equal(fit.history[: len(before)], before)
    assert np.std((fit.to_dense() - TABLE)[~SEEN]) < 0.2


@pytest.fixture(scope="module")
def answers():
    with np.load(SECOND / "answers.npz") as members:
        return dict(members)


def test_lists_of_version_1_go_by_rating():
    model = rf.Recommender.load(SECOND.with_name("1") / "recommender.npz", caution=0)
    lists, unrated = model.recommend(), model.fit_.to_dense()[~SEEN]
    np.testing.assert_allclose(lists.score, unrated[np.lexsort((-unrated, ROWS[~SEEN]))])
    assert len(lists.item) == (~SEEN).sum()


def test_lists_by_chance(answers):
    rated, clicked = (rf.Recommender.load(SECOND / name) for name in ("recommender.npz", "clicks.npz"))
    np.testing.assert_allclose(rated.recommend(n=1).score, answers["lists"], atol=1e-5)
    np.testing.assert_allclose(clicked.recommend(n=2).score, answers["clicks"], atol=1e-5)
    history = rated.model_.history
    np.testing.assert_array_equal([history.weights, history.times % 1000], [1 + ROWS[SEEN] % 2, range(SEEN.sum())])
    assert history.features["item"].names.labels.tolist() == ["size", "kind=a", "kind=b"]


def test_imputer(answers):
    filled = rf.LowRankImputer.load(SECOND / "imputer.npz").transform(MIXED)
    np.testing.assert_allclose(filled.drop(columns="side"), answers["filled"], rtol=1e-4)
    assert filled.side.tolist() == answers["sides"].tolist()


@pytest.mark.parametrize("name", ["weighted", "logistic", "array"])
def test_fit(answers, name):
    np.testing.assert_allclose(rf.load(SECOND / f"{name}.npz").to_dense(), answers[name], rtol=1e-6)
