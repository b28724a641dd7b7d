"""The estimators, given data that are on a GPU."""

import pickle

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from robust.test_robust import corrupted
from support.gpu import Foreign, ForeignCsr

import rankfold as rf
from rankfold.kernels.gpu.runtime import download, upload

pytestmark = pytest.mark.filterwarnings("ignore::rankfold.errors.ConvergenceWarning", "ignore:.* ratings repeat")

RATINGS = np.array([[10, 5, 1], [-2, 5, 2], [9, 7, 3], [10, 5, 4], [77, 8, np.nan], [9, 5, 5], [100, 6, 2], [9, 6, 1]])


def resident(array):
    return Foreign(upload(array))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint8])
@pytest.mark.usefixtures("quick_kernels")
def test_robust_pca_answers_in_tensors_what_it_would_in_arrays(dtype):
    table = (100 + 6 * corrupted((80, 30), noise=0.1, share=0.03)[1]).clip(0, 255).astype(dtype)
    table[:, 0] = np.arange(80) % 9 == 0
    expected, model, given = rf.RobustPCA(device="cuda").fit(table), rf.RobustPCA(), resident(table)
    assert b"torch" not in pickle.dumps(model.fit(given))
    assert_array_equal(download(model.clean(given))[:, 0], table[:, 0])
    for name in ("transform", "low_rank", "clean", "residual_scores"):
        assert_allclose(download(getattr(model, name)(given)), getattr(expected, name)(table), strict=True)
    coordinates = expected.transform(table)
    restored = download(model.inverse_transform(resident(coordinates)))
    assert_allclose(restored, expected.inverse_transform(coordinates), rtol=1e-6, strict=True)
    assert model.outliers(given).nnz == expected.outliers(table).nnz > 0
    assert_array_equal(download(given.tensor), table)
    with pytest.raises(ValueError, match="X has 29 features"):
        model.transform(resident(table[:, 1:]))


@pytest.mark.parametrize(
    "given",
    [
        lambda: (resident(RATINGS),),
        lambda: (resident(RATINGS.astype(np.float32)),),
        lambda: (resident(RATINGS[:, :2].astype(np.int16)), resident(RATINGS[:, 2])),
        lambda: (resident(RATINGS[:, :2]), RATINGS[:, 2].tolist()),
    ],
)
def test_a_recommender_reads_the_same_log(given, monkeypatch):
    expected = rf.Recommender(rank_by="rating", max_iter=1, device="cuda").fit(RATINGS)
    monkeypatch.setattr("rankfold.ratings.log.latest", None)
    monkeypatch.setattr("rankfold.data.entries.gpu.triplets._from_stored", None)  # which uploads
    model = rf.Recommender(rank_by="rating", max_iter=1).fit(*given())
    assert (model.users_.tolist(), model.items_.tolist(), model.n_repeats_) == ([9, -2, 10, 100], [5, 6, 7], 1)
    assert_array_equal(model.model_.ratings.toarray(), expected.model_.ratings.toarray())
    assert_allclose(model.fit_.to_dense(), expected.fit_.to_dense())
    assert b"torch" not in pickle.dumps(model)


def test_a_recommender_takes_a_sparse_matrix_and_more_ratings():
    model = rf.Recommender(max_iter=1).fit(ForeignCsr(scipy.sparse.csr_array([[1.0, 0, 2], [0, 0, 0], [3, 0, 0]])))
    model.partial_fit(resident([[2, 0, 5], [4, 2, 1]]))
    assert model.users_.tolist() == [0, 2, 4]
    assert model.model_.ratings.toarray().tolist() == [[1, 2], [5, 0], [0, 1]]


def test_a_recommender_answers_in_tensors_what_it_would_in_arrays():
    model, pairs = rf.Recommender().fit(RATINGS), np.array([[9, 5], [3, 5], [100, 7], [10, 99]])
    for found, expected in zip(*(model.predict(x, return_known=True) for x in (resident(pairs), pairs)), strict=True):
        assert_allclose(download(found), expected, strict=True)
    with pytest.warns(UserWarning, match="2 of 4 pairs .* position 1"):
        ends = model.interval(resident(pairs))
    assert_allclose([download(end)[::2] for end in ends], model.interval(pairs[::2]))
    assert_array_equal(model.recommend(resident([10, 9])).item, model.recommend([10, 9]).item)
    with pytest.raises(rf.InputError, match="knows none of these"):
        model.predict(resident([[1, 1], [2, 2]]))
    assert model.score(resident(pairs[::2]), resident([1.0, 4.0])) == pytest.approx(model.score(pairs[::2], [1, 4]))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ([[5, 1, 1], [np.nan, 1, 1], [0, 1, 1]], "user id at position 1"),
        (np.float32([[0, 2**25, 1], [0, 1, 1]]), "item id at position 0"),
        ([[0, 1, 1], [1, 1, np.inf]], "position 1 is infinite"),
        ([[0, 1, 1e200]], "beyond the limit"),
        ([[0, 1, np.nan]], "no rating"),
        (np.ones((0, 3)), "no rating"),
        (np.ones((3, 7)), r"got shape \(3, 7\)"),
    ],
)
@pytest.mark.parametrize("place", [np.asarray, resident])
def test_bad_ratings_are_refused_alike(table, message, place):
    with pytest.raises(rf.InputError, match=message):
        rf.Recommender().fit(place(table))
