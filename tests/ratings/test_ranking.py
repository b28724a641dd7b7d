"""The top-N search and the grouping of a log, against plain NumPy."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from support.scale import log_of

from rankfold.kernels.threads import using_threads
from rankfold.ratings.ranking import NO_ITEM, Ranker


def problem(n_users, n_items, width, decay, seed, density=0.2):
    rng = np.random.default_rng(seed)
    users, items = (
        rng.standard_normal((n_users, width)),
        rng.standard_normal((n_items, width)) * decay ** np.arange(width),
    )
    rated = scipy.sparse.csr_array(rng.random((n_users, n_items)) < density)
    return users + 1, items + 1, rng.standard_normal(n_items), rated


def assert_best(chosen, scores, n):
    """The chosen scores are the largest, to float32's rounding; -inf marks what may not be chosen."""
    got = np.where(chosen == NO_ITEM, -np.inf, np.take_along_axis(scores, chosen, 1))
    spread = np.ptp(scores[np.isfinite(scores)]) if np.isfinite(scores).any() else 0
    np.testing.assert_allclose(np.sort(got), np.sort(scores)[:, -n:], rtol=0, atol=1e-5 * spread)
    assert all(len(set(row[row != NO_ITEM])) == np.sum(row != NO_ITEM) for row in chosen)
    assert np.isfinite(got[chosen != NO_ITEM]).all()


@given(
    n_users=st.sampled_from([1, 2, 40, 300]),
    n_items=st.sampled_from([1, 3, 63, 64, 65, 1000]),
    width=st.sampled_from([1, 2, 7, 33]),
    decay=st.sampled_from([0.0, 0.3, 1.0]),
    n=st.sampled_from([1, 2, 10, 70]),
    seed=st.integers(0, 99),
)
def test_search_matches_a_full_sort(n_users, n_items, width, decay, n, seed):
    users, items, bonus, rated = problem(n_users, n_items, width, decay, seed)
    chosen = Ranker(users, items, bonus).best(users, min(n, n_items), rated, np.arange(n_users, dtype=np.int32))
    assert_best(chosen, np.where(rated.toarray(), -np.inf, users @ items.T + bonus), min(n, n_items))


@pytest.mark.parametrize(("unit", "level"), [(1e-30, 0), (1e30, 0), (1, 1e9)])
def test_search_holds_at_any_scale_and_level(unit, level):
    users, items, bonus, _ = problem(50, 500, 5, 0.5, 0)
    wide = np.c_[users, np.ones(50)], np.c_[items, np.full(500, level)] * unit
    chosen = Ranker(*wide, bonus * unit).best(wide[0], 10, None, np.arange(50))
    assert_best(chosen, users @ items.T + bonus, 10)


def test_search_is_exact_for_a_user_unlike_all_the_others():
    users, items, bonus, _ = problem(3, 2000, 8, 0.7, 1)
    stranger, rated = 50 * np.random.default_rng(2).standard_normal(8), np.arange(0, 2000, 3, dtype=np.int32)
    scores = items @ stranger + bonus
    scores[rated] = -np.inf
    assert_best(Ranker(users, items, bonus).best_for_one(stranger, 10, rated)[0][None], scores[None], 10)


@pytest.mark.parametrize("n", [1, 2, 3, 4, 10, 200, 300])
@pytest.mark.parametrize("decay", [0.0, 0.7])
def test_one_list_is_a_full_sort_with_ties_by_item(n, decay):
    users, items, bonus, rated = problem(20, 300, 6, decay, n)
    if n == 300:
        items[100:], bonus[100:] = items[100], bonus[100]
    own, products = rated[[3]].indices, (items * users[3]).sum(1)
    order = np.argsort(-(products + bonus), kind="stable")
    best = order[~np.isin(order, own)][:n]
    chosen, *values = Ranker(users, items, bonus).best_for_one(users[3], n, own)
    np.testing.assert_array_equal(chosen, best)
    np.testing.assert_allclose(values, [products[best], (products + bonus)[best]])


def test_threads_change_nothing():
    users, items, bonus, rated = problem(1500, 700, 6, 0.5, 3)
    found = []
    for n_threads in (1, 3):
        with using_threads(n_threads):
            found.append(Ranker(users, items, bonus).best(users, 5, rated, np.arange(1500, dtype=np.int32)))
    np.testing.assert_array_equal(*found)


@given(seed=st.integers(0, 99), count=st.sampled_from([1, 5, 200]), dtype=st.sampled_from([np.float32, np.float64]))
def test_a_log_keeps_the_last_value_of_each_pair(seed, count, dtype):
    rng = np.random.default_rng(seed)
    rows, cols, values = (
        rng.integers(9, size=count),
        rng.integers(7, size=count),
        rng.integers(3, size=count).astype(dtype),
    )
    latest = dict(zip(zip(rows.tolist(), cols.tolist(), strict=True), values.tolist(), strict=True))
    log = log_of(np.c_[rows, cols], values, feedback="ratings")
    kept = log.ratings.tocoo()
    assert list(
        zip(zip(log.users.labels[kept.row], log.items.labels[kept.col], strict=True), kept.data.tolist(), strict=True)
    ) == sorted(latest.items())
    assert log.repeats == count - len(latest)
