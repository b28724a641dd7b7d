"""`Recommender` and the ratings commands on planted ratings, beside pandas, Surprise and implicit.

python benchmarks/recommender.py [--full]
"""

import tempfile
from copy import copy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import scipy.sparse
import surprise
from harness import best_cost, options, table, timed
from implicit.cpu.als import AlternatingLeastSquares
from threadpoolctl import threadpool_limits

import rankfold as rf
from rankfold import planted
from rankfold.ratings.lists import Lister
from rankfold.ratings.model import RatingsModel
from rankfold.ratings.training import try_out
from rankfold.report.ratings import ratings_page
from rankfold.schema.ids import Ids, distinct

SIZES = {
    "tiny": (300, 200, 14_000),
    "small": (2_000, 1_000, 125_000),
    "usual": (10_000, 4_000, 1_220_000),
    "ten times": (100_000, 10_000, 11_100_000),
}
MOST_FOR_SURPRISE = 2_000_000  # it needs minutes and gigabytes beyond this
PAIRS = 1_000_000

SURPRISE_FIT = """
import sys, surprise
reader = surprise.Reader(line_format="user item rating", sep=",", skip_lines=1)
ratings = surprise.Dataset.load_from_file(sys.argv[1], reader).build_full_trainset()
surprise.dump.dump(sys.argv[2], algo=surprise.SVD(random_state=0).fit(ratings))
"""
SURPRISE_PREDICT = """
import csv, sys, surprise
model = surprise.dump.load(sys.argv[1])[1]
with open(sys.argv[2]) as pairs, open(sys.argv[3], "w") as out:
    csv.writer(out).writerows((user, item, model.predict(user, item).est) for user, item in csv.reader(pairs))
"""


def write_ratings(size, folder):
    """Half stars, with text ids, which cost more than numbers."""
    rng = np.random.default_rng(1)
    ratings = planted.ratings(*SIZES[size], rng)
    users, items = (pl.Series([f"{rng.integers(2**48):012x}" for _ in range(n)]) for n in ratings.shape)
    stars = (2 * ratings.data).round().clip(1, 10) / 2
    frame = pl.DataFrame({"user": users[ratings.row], "item": items[ratings.col], "rating": stars})
    frame.write_csv(folder / "ratings.csv")
    frame[:, :2].write_csv(folder / "clicks.csv")
    frame[:PAIRS, :2].write_csv(folder / "pairs.csv")
    return len(frame)


def commands(n_ratings, folder):
    row = table("Command", "Seconds", "Peak MB", "Bytes a rating", "Surprise s", "Surprise MB", "Speed-up")
    ratings, pairs, model, out, dump = (folder / name for name in ("ratings.csv", "pairs.csv", "m.npz", "o.csv", "s"))

    def run(name, arguments, *peer):
        seconds, peak = best_cost("-m", "rankfold", *arguments)
        theirs = "", "", ""
        if peer and n_ratings <= MOST_FOR_SURPRISE:
            peer_seconds, peer_peak = best_cost("-c", *peer)
            theirs = peer_seconds, peer_peak // 10**6, peer_seconds / seconds
        row(name, seconds, peak // 10**6, round(peak / n_ratings), *theirs)

    run("fit --rank-by rating", ["fit", ratings, "-o", model, "--rank-by", "rating"], SURPRISE_FIT, ratings, dump)
    run("fit, as clicks", ["fit", folder / "clicks.csv", "-o", model])
    run("fit", ["fit", ratings, "-o", model])
    run("fit --report", ["fit", ratings, "-o", model, "--report", folder / "page.html"])
    run("predict", ["predict", model, pairs, "-o", out], SURPRISE_PREDICT, dump, pairs, out)
    run("predict --interval", ["predict", model, pairs, "-o", out, "--interval", 0.9])
    run("recommend", ["recommend", model, "-o", out])


def implicit_twin(model):
    """implicit's model with the same factors, and the ratings in the form that it takes."""
    twin = AlternatingLeastSquares(factors=model.fit.left.shape[1])
    twin.user_factors, twin.item_factors = (np.ascontiguousarray(f, "f4") for f in (model.fit.left, model.fit.right))
    return twin, scipy.sparse.csr_matrix(model.ratings, dtype="f4")


def calls(folder):
    """Of the model that `commands` left in the folder."""
    row = table("Call", "Milliseconds", "Peer", "Its milliseconds", "Speed-up")

    def race(name, ours, peer=None, theirs=None, repeats=3):
        seconds = timed(ours, repeats)[0]
        peer_seconds = theirs and timed(theirs, repeats)[0]
        row(name, 1e3 * seconds, *((peer, 1e3 * peer_seconds, peer_seconds / seconds) if theirs else ("", "", "")))

    recommender, by_chance = (rf.Recommender.load(folder / "m.npz", rank_by=how) for how in ("rating", "chance"))
    model, pairs = recommender.model_, pd.read_csv(folder / "pairs.csv", dtype=str)
    twin, rated = implicit_twin(model)
    user, item = pairs.iloc[0]
    numbers = pd.Series(model.users.find(pairs["user"], "user") * np.int64(7))
    for kind, ids in (("text", pairs["user"]), ("integer", numbers)):
        race(f"map {len(ids):,} {kind} ids", lambda ids=ids: distinct(ids, "user"), "pandas", ids.factorize, 9)
    svd = surprise.dump.load(str(folder / "s"))[1] if (folder / "s").exists() else None
    theirs = svd and (lambda: list(map(svd.predict, pairs["user"].tolist(), pairs["item"].tolist())))
    recommender.interval(pairs)  # loads the kernel
    race(f"predict {len(pairs):,}", lambda: recommender.predict(pairs), "Surprise", theirs, 1 + (len(pairs) < 1e5))
    theirs = svd and (lambda: svd.predict(user, item))
    race("predict one", lambda: recommender.predict([(user, item)]), "Surprise", theirs, 200)
    race(f"interval {len(pairs):,}", lambda: recommender.interval(pairs))

    race(
        "top 10 of one user", lambda: recommender.recommend(user), "implicit", lambda: twin.recommend(0, rated[0]), 200
    )
    race("the same, by chance", lambda: by_chance.recommend(user), repeats=200)
    few = scipy.sparse.csr_matrix(([5, 1] * 5, range(10), [0, 10]), (1, rated.shape[1]), "f4")
    given = dict(zip(recommender.items_[:10], few.data.tolist(), strict=True))
    theirs = lambda: twin.recommend(0, few, recalculate_user=True)  # noqa: E731
    race("top 10 of a new user", lambda: recommender.recommend_new(given), "implicit", theirs, 200)
    race("similar items", lambda: recommender.similar_items(item), "implicit", lambda: twin.similar_items(0), 200)

    def save_twin():
        twin.save(folder / "twin.npz")
        scipy.sparse.save_npz(folder / "rated.npz", rated, compressed=False)

    def load_twin():
        return twin.load(folder / "twin.npz"), scipy.sparse.load_npz(folder / "rated.npz")

    def save_all():
        """What our file holds, by the plain calls."""
        ids = {f"{side}_ids": np.array(getattr(recommender, f"{side}s_"), str) for side in ("user", "item")}
        np.savez(folder / "all.npz", **model.fit.to_arrays(), **ids)
        scipy.sparse.save_npz(folder / "rated.npz", rated, compressed=False)

    def load_all():
        with np.load(folder / "all.npz") as file:
            arrays = dict(file)
        return arrays["user_ids"].tolist(), arrays["item_ids"].tolist(), scipy.sparse.load_npz(folder / "rated.npz")

    for peer, save, load in (("implicit: no ids, float32", save_twin, load_twin), ("np.savez", save_all, load_all)):
        race("save", lambda: recommender.save(folder / "copy.npz"), peer, save, 7)
        race("load", lambda: rf.Recommender.load(folder / "copy.npz"), peer, load, 7)
    more = pairs[:: len(pairs) // 1000 + 1].assign(user=lambda frame: "new " + frame["user"], rating=3.0)
    race(f"refit with {len(more):,} more", lambda: copy(recommender).partial_fit(more), repeats=1)
    trial = try_out(model.log(), max_iter=2, callback=lambda _: True)[1]
    race("report", lambda: ratings_page(model, trial, title="", notes=[]))


def top_ten(folder):
    """Every user's list, from the fitted factors and from random ones, which leave the search nothing to skip."""
    row = table("Top 10 for all", "Width", "Seconds", "implicit s", "Speed-up", "Same items")
    fitted, rng = RatingsModel.load(folder / "m.npz"), np.random.default_rng(0)
    left, right = (rng.standard_normal((length, 64)) for length in fitted.fit.shape)
    random = replace(fitted, fit=replace(fitted.fit, left=left, right=right, priors=None))
    for name, model in (("fitted", fitted), ("random", random)):
        model = replace(model, items=Ids(np.arange(len(model.items))))
        twin, rated = implicit_twin(model)
        everyone = np.arange(len(model.users))
        seconds, lists = timed(lambda model=model: list(Lister(model, 0, "rating").recommend(None, 10)), 2)
        peer_seconds, (theirs, _) = timed(lambda: twin.recommend(everyone, rated), 1)  # noqa: B023
        places = np.concatenate([block.rank for block in lists]) - 1
        same = np.concatenate([block.item for block in lists]) == theirs[np.cumsum(places == 0) - 1, places]
        shape = "{:,} × {:,}".format(*model.fit.shape)
        row(f"{shape}, {name}", model.fit.left.shape[1], seconds, peer_seconds, peer_seconds / seconds, same.mean())


def measure(n_ratings, folder):
    commands(n_ratings, folder)
    with threadpool_limits(1, "blas"):  # as implicit asks: it has threads of its own
        calls(folder)
        top_ten(folder)


if __name__ == "__main__":
    for size in list(SIZES)[: None if options(__doc__).full else -1]:
        with tempfile.TemporaryDirectory() as scratch:
            n_ratings = write_ratings(size, Path(scratch))
            print(f"\n## {size}: {n_ratings:,} ratings")
            measure(n_ratings, Path(scratch))
