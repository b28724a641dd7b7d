"""The implicit-feedback model, swept on a GPU."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

from rankfold.data.devices import using_device
from rankfold.ratings.interaction_path import fit_interactions


@pytest.mark.filterwarnings("ignore::rankfold.errors.ConvergenceWarning")
def test_amounts_are_swept_as_on_the_cpu():
    met = scipy.sparse.csr_array(np.float32([[1, 0, 7, 0], [0, 2, 0, 0], [3, 0, 1, 0], [0, 0, 0, 0], [0, 9, 1, 0]]))
    with using_device("cpu"):
        start = fit_interactions(met, amounts=True, max_iter=1)
        expected = fit_interactions(met, amounts=True, start=start, max_iter=2).fit
    with using_device("cuda"):
        found, fresh = (fit_interactions(met, amounts=True, start=s, max_iter=2).fit for s in (start, None))
    assert np.abs(expected.right - start.fit.right).max() > 0.01
    assert_allclose(found.left, expected.left, atol=1e-4)
    assert_allclose(found.right, expected.right, atol=1e-4)
    assert np.all(fresh.predict(*met.nonzero()) > 0)
