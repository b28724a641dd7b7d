"""Tables that are learned from a sample of their rows, and filled in blocks."""

import gc
import tracemalloc

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose, assert_array_equal
from support.tables import hide, planted_series, planted_table, rms

from rankfold import LowRankImputer
from rankfold.tables import model, sampling


def test_filling_a_memory_mapped_array_takes_little_more_than_the_result(tmp_path):
    block = hide(planted_table(10_000, 20), 0.01).astype(np.float32)
    imputer = LowRankImputer().fit(block)
    np.save(tmp_path / "long.npy", np.tile(block, (100, 1)))
    mapped = np.load(tmp_path / "long.npy", mmap_mode="r")
    expected = imputer.transform(block)
    gc.collect()
    tracemalloc.start()
    filled = imputer.transform(mapped)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * mapped.nbytes  # the result is one of the two
    assert_allclose(filled[-len(block) :], expected, atol=1e-6)


def test_series_in_blocks_are_filled_as_they_are_whole(monkeypatch):
    truth = planted_series(15_000, 4)
    given, groups = hide(truth, run=5), np.arange(15_000) // 9000
    given[1500:4500, 0] = np.nan  # its ends lie far from the cut at row 4096, and the cut at 2048
    imputer = LowRankImputer(time_series=True).fit(hide(truth, run=5), groups=groups)
    whole, (low, _) = imputer.transform(given, groups=groups), imputer.interval(given, groups=groups)
    monkeypatch.setattr(model, "_CHUNK_CELLS", 1)
    assert_allclose(imputer.transform(given, groups=groups), whole, atol=0.01)
    assert_allclose(imputer.interval(given, groups=groups)[0], low, atol=0.01)


def test_a_sample_keeps_a_rare_level_and_a_sparse_column(monkeypatch):
    monkeypatch.setattr(sampling, "_ENOUGH_ROWS", 2000)
    truth = planted_table(40_000, 4)
    frame = pd.DataFrame(truth, columns=list("abcd")).assign(kind=np.where(truth[:, 0] > 0, "high", "low"))
    rare = np.arange(20_040, 20_100)  # within one stretch, which the sample passes over
    frame.loc[rare, "kind"], frame.loc[rare, ["a", "b"]] = "rare", [2.5, -2.5]
    given = frame.copy()
    given.loc[rare[::4], "kind"] = None
    filled = LowRankImputer().fit_transform(given)
    assert_array_equal(filled.kind[rare], "rare")

    given = truth.copy()
    given[:20_000, 3] = given[20_300:, 3] = np.nan
    assert rms((LowRankImputer().fit_transform(given) - truth)[:, 3]) < 0.7 * truth[:, 3].std()
