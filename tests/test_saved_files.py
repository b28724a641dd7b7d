"""Files that released versions wrote, from the made-up table below, must go on opening. Never write them again."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import rankfold as rf

ROWS, COLS = np.indices((24, 8))
TABLE = 3 + np.sign(ROWS % 5 - 1.5) * (COLS - 3) / 4 + (ROWS * ROWS * 7 + COLS * COLS * ROWS * 3 + COLS) % 11 / 32
SEEN = (ROWS + 3 * COLS) % 7 > 0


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
    fit = rf.complete(np.where(SEEN, TABLE, np.nan), checkpoint=saved / "checkpoint.npz")
    assert np.array_equal(fit.history[: len(before)], before)
    assert np.std((fit.to_dense() - TABLE)[~SEEN]) < 0.2
