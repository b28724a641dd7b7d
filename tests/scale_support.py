"""What the tests of fits on disk and on a cluster share: a log with the usual blemishes, and the comparison."""

import numpy as np
import polars as pl

from rankfold import planted


def messy_log(n_users, n_items, draws=12_000):
    """Text ids for users and integers for items, ratings on a scale, some repeated pairs and some blanks."""
    rng = np.random.default_rng(0)
    ratings = planted.ratings(n_users, n_items, draws, rng, rank=3)
    values = (2 * ratings.data).round().clip(1, 10) / 2
    log = pl.DataFrame({"user": [f"u{row}" for row in ratings.row], "item": 3 * ratings.col, "rating": values})
    again = log.sample(200, seed=0).with_columns(rating=5.5 - pl.col("rating"))
    return pl.concat([log, again, log.head(7).with_columns(rating=pl.lit(None, pl.Float32))])


def write_folder(log, folder, rows=3000):
    folder.mkdir()
    for number, part in enumerate([log.clear(), *log.iter_slices(rows)]):
        part.write_parquet(folder / f"part-{number:02}.parquet")
    return folder


def assert_same_model(path, expected_path):
    """The same members, and all but those of the fit identical. Sums are taken in another order, so that may round."""
    with np.load(path) as model, np.load(expected_path) as expected:
        assert model.files == expected.files
        for name in expected.files:
            assert (model[name].dtype, model[name].shape) == (expected[name].dtype, expected[name].shape), name
            if name not in ("left", "right", "history", "noise") and "prior" not in name:
                np.testing.assert_array_equal(model[name], expected[name], name)
        dense, expected_dense = (fit["left"] @ fit["right"].T for fit in (model, expected))
        np.testing.assert_allclose(dense, expected_dense, atol=1e-3 * abs(expected_dense).max())
        np.testing.assert_allclose(model["noise"], expected["noise"], rtol=1e-4)
