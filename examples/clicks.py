"""Lists from a log that says only who clicked what, judged on a hidden fifth beside the most popular items.

`--data` takes any log that `rankfold fit` reads, such as MovieLens's u.data. Its values are left out.
"""

import argparse

import numpy as np
import polars as pl
from matplotlib.figure import Figure

import rankfold as rf
from rankfold.io.ratings import RatingsReader


def planted_clicks(n_users=2000, n_items=800):
    """Each user has a few of twelve interests, and each item serves one. Some items are far better known."""
    rng = np.random.default_rng(0)
    interests, topic = rng.dirichlet(np.full(12, 0.15), n_users), rng.integers(12, size=n_items)
    appeal = interests[:, topic] * rng.lognormal(0, 1, n_items) * rng.lognormal(-1.2, 0.5, (n_users, 1))
    user, item = np.nonzero(rng.poisson(appeal))
    return pl.DataFrame({"user": user, "item": item})


def draw(found, clicks, lists, path):
    figure = Figure(figsize=(7, 3), dpi=80, layout="constrained")
    left, right = figure.subplots(1, 2)
    scores = np.array([found.ndcg, found.recall, found.coverage])
    for at, colour in enumerate(["C0", "0.7"]):
        bars = left.bar(np.arange(3) + 0.4 * at - 0.2, scores[:, at], 0.4, color=colour, label=found.method[at])
        left.bar_label(bars, fmt="%.2f")
    left.set(
        title="Lists of ten", xticks=range(3), xticklabels=["NDCG", "recall", "coverage"], ylim=(0, 1.25 * scores.max())
    )
    left.legend(frameon=False, loc="upper left")
    for items, colour, name in ((clicks["item"], "0.7", "clicks"), (lists.item, "C0", "places in lists")):
        counts = np.sort(np.unique(np.asarray(items), return_counts=True)[1])[::-1]
        right.plot(counts.cumsum() / counts.sum(), color=colour, label=name)
    right.set(title="How widely they spread", xlabel="items, the most frequent first", ylabel="share so far")
    right.legend(frameon=False)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", metavar="LOG")
    parser.add_argument("-o", "--output", metavar="PICTURE")
    options = parser.parse_args()
    clicks = pl.concat(RatingsReader(options.data, pairs=True).batches()) if options.data else planted_clicks()

    found = rf.evaluate(clicks)
    for method, ndcg, recall in zip(found.method, found.ndcg, found.recall, strict=True):
        print(f"{method}: NDCG@10 {ndcg:.3f}, recall@10 {recall:.3f}")

    model = rf.Recommender().fit(clicks)
    reasons = model.explain(model.recommend(user := model.users_[0], n=3), n=1)
    for item, own in zip(reasons.item, reasons.because_of, strict=True):
        print(f"For user {user}: item {item}, because they clicked {own}")
    if options.output:
        draw(found, clicks, model.recommend(), options.output)


if __name__ == "__main__":
    main()
