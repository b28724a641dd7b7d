"""Lists from clicks beside implicit's tuned ALS, and what the second model adds to a fit on ratings.

python benchmarks/clicks.py [--data FOLDER] [--full]
"""

import gzip
import warnings
from functools import partial

import numpy as np
import scipy.io
import scipy.sparse
from harness import options, table, timed
from implicit.cpu.als import AlternatingLeastSquares
from threadpoolctl import threadpool_limits

import rankfold as rf

# implicit's factors, regularization and alpha. For the public logs they were tuned on the test pairs.
RIVAL = {"planted": (64, 10, 4), "ml-1m": (64, 30, 2), "citeulike-a": (512, 30, 64), "gowalla": (256, 100, 64)}
LISTED = 20


def planted_log(rng, n_users=4000, n_items=2000):
    """Tastes of rank 20 and skewed popularity decide both which items are rated and the stars."""
    liking = rng.normal(size=(n_users, 20)) * np.arange(1, 21) ** -0.5 @ rng.normal(size=(20, n_items))
    users, items = np.nonzero(rng.logistic(size=liking.shape) < liking + rng.normal(-6, 1, n_items))
    return users, items, (2 + 0.4 * liking[users, items] + rng.normal(size=len(users))).round().clip(1, 5)


def baskets(path, ids_first):
    """A line for each user, whose first number is their id or their count."""
    with gzip.open(path, "rt") as lines:
        rows = [np.array(line.split(), int) for line in lines]
    users = np.repeat([row[0] for row in rows] if ids_first else range(len(rows)), [len(row) - 1 for row in rows])
    return users, np.concatenate([row[1:] for row in rows])


def read(name, folder):
    """The pairs to fit and those held out: a random fifth, or Gowalla's published ones."""
    rng, held = np.random.default_rng(0), None
    if name == "planted":
        users, items, values = planted_log(np.random.default_rng(1))
    elif name == "ml-1m":
        parts = scipy.io.loadmat(folder / name / "moviedata.mat")
        users, items, values = np.vstack([parts["train_vec"], parts["probe_vec"]]).T
    elif name == "gowalla":
        train, test = (baskets(folder / name / f"{part}.txt.gz", True) for part in ("train", "test"))
        users, items = np.hstack([train, test])
        values, held = np.ones(len(users)), np.arange(len(users)) >= len(train[0])
    else:
        users, items = baskets(folder / name / "users.dat.gz", False)
        values = np.ones(len(users))
    users, items = (np.unique(ids, return_inverse=True)[1].astype(np.int32) for ids in (users, items))
    order, shape = np.lexsort((items, users)), (users.max() + 1, items.max() + 1)
    held = rng.random(len(users)) < 0.2 if held is None else held[order]
    return [
        scipy.sparse.csr_array((values[at], (users[at], items[at])), shape, "f4") for at in (order[~held], order[held])
    ]


def quality(lists, wanted):
    """NDCG@10 and recall@20."""
    hits = wanted[np.arange(len(lists)).repeat(LISTED), lists.ravel()].reshape(lists.shape) > 0
    sizes, discounts = np.diff(wanted.indptr), 1 / np.log2(np.arange(2, 12))
    return np.mean(hits[:, :10] @ discounts / discounts.cumsum()[sizes.clip(max=10) - 1]), np.mean(hits.sum(1) / sizes)


def race(row, name, train, test):
    users, clicks = np.flatnonzero(np.diff(train.indptr) * np.diff(test.indptr)), train.sign()
    pairs, matrix = np.column_stack(clicks.nonzero()), scipy.sparse.csr_matrix(clicks)
    with threadpool_limits(1, "blas"):
        rival = AlternatingLeastSquares(*RIVAL[name], random_state=0)
        their_time, _ = timed(lambda: rival.fit(matrix, show_progress=False), 1)
        theirs = quality(rival.recommend(users, matrix[users], LISTED)[0], test[users])

    def ours(max_iter):
        with warnings.catch_warnings(action="ignore", category=rf.ConvergenceWarning):
            seconds, model = timed(lambda: rf.Recommender(max_iter=max_iter).fit(pairs), 1)
        return seconds, model, quality(model.recommend(users, n=LISTED).item.reshape(-1, LISTED), test[users])

    seconds, model, found = ours(None)
    one, _ = timed(lambda: [model.recommend(user) for user in users[:200].tolist()])
    attempts = map(ours, (1, 2, 4, 8, 16, None))
    sooner = next((their_time / spent for spent, _, reached in attempts if reached[0] >= theirs[0]), "never")
    row(name, found[0], theirs[0], found[1], theirs[1], seconds, their_time, sooner, 5 * one)


def ratings_cost(row, name, ratings):
    pairs = np.column_stack(ratings.nonzero())
    plain, _ = timed(partial(rf.complete, ratings), 2)
    fits = (partial(rf.Recommender(rank_by=by).fit, pairs, ratings.data) for by in ("rating", "chance"))
    row(name, plain, *(timed(fit, 2)[0] for fit in fits))


def few_pairs_each(row, n_users):
    rng = np.random.default_rng(0)
    for name in "Skewed items", "One item for all":
        items = (rng.pareto(1, (n_users, 2)) * 200).astype(int) % 20_000
        if name == "One item for all":
            items[:, 0] = 20_001
        items[:, 1] += items[:, 0] == items[:, 1]
        stars = rng.normal(3.5, 0.4, (n_users, 1)) + rng.normal(0, 0.4, 20_002)[items] + rng.normal(0, 0.8, items.shape)
        pairs = np.column_stack([np.arange(n_users).repeat(2), items.ravel()])
        row(
            name,
            *(timed(partial(rf.Recommender().fit, pairs, y), 1)[0] for y in (None, stars.round().clip(1, 5).ravel())),
        )


if __name__ == "__main__":
    given = options(__doc__)
    names = list(RIVAL)[: 1 if given.data is None else 4 if given.full else 2]
    logs = {name: read(name, given.data) for name in names}
    rf.Recommender().fit(np.column_stack(logs["planted"][0].nonzero()))  # loads the kernels
    headings = "NDCG@10", "implicit", "Recall@20", "implicit", "Seconds", "implicit", "Times sooner to its NDCG"
    row = table("Clicks", *headings, "One list, ms")
    for name, log in logs.items():
        race(row, name, *log)
    row = table("Ratings", "complete, s", "By rating, s", "By chance, s")
    for name in names[:2]:
        ratings_cost(row, name, logs[name][0])
    n_users = 1_000_000 if given.full else 50_000
    few_pairs_each(table(f"{n_users:,} users with two pairs", "Clicks, s", "Ratings, s"), n_users)
