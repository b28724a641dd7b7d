"""Left-out cells, against cells that really were hidden."""

import numpy as np
import pytest

import rankfold as rf
from rankfold import planted
from rankfold.completion.left_out import LeftOut
from rankfold.data.entries.triplets import as_triplets


@pytest.mark.parametrize("shape", [(400, 60), (60, 400), (150, 150)])
@pytest.mark.parametrize("options", [{}, {"method": "scaled_gd", "rank": 4, "step": 0.3}])
def test_left_out_misses_are_as_large_as_those_in_the_gaps(shape, options):
    rng = np.random.default_rng(0)
    truth = planted.low_rank(shape, 4, 2, rng)
    noisy, seen = truth / truth.std() + 0.2 * rng.standard_normal(shape), rng.random(shape) < 0.3
    X = np.where(seen, noisy, np.nan)
    fit = rf.complete(X, **options)
    misses = np.abs(fit.to_dense() - noisy)
    assert misses[seen].mean() < 0.85 * misses[~seen].mean()
    assert LeftOut(as_triplets(X), fit.counts).misses(fit).mean() == pytest.approx(misses[~seen].mean(), rel=0.06)
