"""Predict ratings that were hidden from the fit, and recommend items.

python examples/recommendation.py [--data RATINGS] [-o PICTURE.png]

RATINGS has rows of user, item and rating, as in MovieLens's u.data. Without it, the ratings are planted.
"""

import argparse

import numpy as np
import polars as pl
from matplotlib.figure import Figure

import rankfold as rf
from rankfold import planted
from rankfold.io.ratings import RatingsReader


def planted_ratings():
    ratings = planted.ratings(1000, 1500, 130_000, np.random.default_rng(0))
    return pl.DataFrame({"user": ratings.row, "item": ratings.col, "value": ratings.data.round().clip(1, 5)})


def with_means(test, train):
    """Add the baselines: each item's mean, and that plus the user's mean departure from it, both damped."""
    mean, value = train["value"].mean(), pl.col("value")
    items = train.group_by("item").agg(item_mean=mean + (value - mean).sum() / (pl.len() + 5))
    users = train.join(items, "item").group_by("user").agg(lean=(value - pl.col("item_mean")).sum() / (pl.len() + 5))
    test = (
        test.join(items, "item", "left").join(users, "user", "left").with_columns(pl.col("item_mean").fill_null(mean))
    )
    return test.with_columns(both_means=pl.col("item_mean") + pl.col("lean").fill_null(0))


def draw(truth, predictions, errors, path):
    figure = Figure(figsize=(7, 3), dpi=80, layout="constrained")
    left, right = figure.subplots(1, 2)
    left.bar_label(left.barh(list(errors), list(errors.values()), color=["C0", "0.7", "0.7"]), fmt="%.3f", padding=3)
    left.set(title="Error on hidden ratings", xlabel="RMSE", xlim=(0, 1.25 * max(errors.values())))
    left.invert_yaxis()
    tenths = np.array_split(np.argsort(predictions), 10)
    given = [truth[tenth].mean() for tenth in tenths]
    right.axline((given[0], given[0]), slope=1, color="0.8")
    right.plot([predictions[tenth].mean() for tenth in tenths], given, "o")
    right.set(title="Hidden ratings, in tenths", xlabel="mean prediction", ylabel="mean rating given")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", metavar="RATINGS")
    parser.add_argument("-o", "--output", metavar="PICTURE")
    options = parser.parse_args()
    ratings = pl.concat(RatingsReader(options.data).batches()) if options.data else planted_ratings()
    hidden = np.random.default_rng(0).random(len(ratings)) < 0.1
    train = ratings.filter(~hidden)
    test = with_means(ratings.filter(hidden), train)

    model = rf.Recommender().fit(train)
    ours, _ = model.predict(test, return_known=True)

    truth = test["value"].to_numpy()
    rules = {"rankfold": ours, "user and item means": test["both_means"], "item means": test["item_mean"]}
    errors = {name: np.sqrt(np.mean((np.asarray(values) - truth) ** 2)) for name, values in rules.items()}
    print(f"RMSE on {len(test):,} hidden ratings:", ", ".join(f"{name} {error:.3f}" for name, error in errors.items()))
    user = model.users_[0]
    print(f"Top five for user {user}:", *model.recommend(user, n=5).item)
    if options.output:
        draw(truth, ours, errors, options.output)


if __name__ == "__main__":
    main()
