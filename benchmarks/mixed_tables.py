"""Race LowRankImputer against missForest, miceforest and KNNImputer on real tables with categories.

Peers: `pip install pandas miceforest`. They are slow, and run on the tables of over 1,100 rows only with --full.
"""

import warnings

import numpy as np
import pandas as pd
from harness import options, table, timed
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier, RandomForestRegressor
from sklearn.impute import KNNImputer

import rankfold as rf
from rankfold.tables.forest import Forest

NAMES = ("penguins", "pbc", "titanic", "heart", "concrete", "bfi", "diamonds", "adult", "letter", "nhanes")
LABELS = ["rownames", "id", "ID", "name", "ticket", "cabin"]
CODED = {
    "titanic": ["survived"],
    "pbc": ["status", "trt", "ascites", "hepato", "spiders"],
    "heart": ["sex", "cp", "fbs", "restecg", "exang", "slope", "thal"],
    "bfi": ["gender"],
}


def read(folder, name):
    """With every column as floats or as a category."""
    path = folder / "mixed" / f"{name}.csv.gz"
    frame = pd.read_csv(path, na_values=["", "?"], keep_default_na=False, skipinitialspace=True)
    frame = frame.drop(columns=LABELS, errors="ignore")
    numbers = frame.select_dtypes("number").columns.difference(CODED.get(name, []))
    return frame.astype({column: float if column in numbers else "category" for column in frame})


def miss_forest(given):
    """Stekhoven and Bühlmann's method on scikit-learn's forests: up to five rounds, until the fills stop settling."""
    words = list(given.select_dtypes("category"))
    filled = given.fillna(given.mean(numeric_only=True)).fillna({name: given[name].mode()[0] for name in words})
    moved = np.full(2, np.inf)
    for _ in range(5):
        before = filled.copy()
        for name in given.isna().sum().sort_values(kind="stable").index:
            inputs = filled.assign(**{word: filled[word].cat.codes for word in words}).drop(columns=name).to_numpy()
            forest = RandomForestClassifier() if name in words else RandomForestRegressor(min_samples_split=6)
            gaps = given[name].isna().to_numpy()
            forest.set_params(max_features="sqrt", n_jobs=-1, random_state=0).fit(inputs[~gaps], given[name][~gaps])
            filled.loc[gaps, name] = forest.predict(inputs[gaps])
        shifts = (filled.drop(columns=words) - before.drop(columns=words)) / given.std(numeric_only=True)
        earlier, moved = moved, np.array([np.sum(shifts.to_numpy() ** 2), (filled != before)[words].to_numpy().sum()])
        if (moved >= earlier).all():
            return before
    return filled


def mice_forest(given):
    """Two rounds, and predictions in place of its default random matches, which would raise its error."""
    from miceforest import ImputationKernel

    kernel = ImputationKernel(
        given.set_axis(range(given.shape[1]), axis=1).add_prefix("c"), mean_match_candidates=0, random_state=0
    )
    kernel.mice(2)
    return kernel.complete_data().set_axis(given.columns, axis=1)


def neighbours(given):
    """On standardised numbers, and a 0/1 column for each level."""
    numbers, filled = given.select_dtypes("number"), given.copy()
    parts = {
        name: pd.get_dummies(column, dtype=float).mask(column.isna(), axis=0)
        for name, column in given.drop(columns=numbers.columns).items()
    }
    wide = pd.concat({"": (numbers - numbers.mean()) / numbers.std(), **parts}, axis=1)
    wide.iloc[:] = KNNImputer().fit_transform(wide.to_numpy())
    filled[numbers.columns] = wide[""] * numbers.std() + numbers.mean()
    return filled.assign(**{name: wide[name].idxmax(axis=1) for name in parts})


PEERS = {"missForest": miss_forest, "miceforest": mice_forest, "KNNImputer": neighbours}


def errors(filled, truth, hidden):
    """Of numbers, in column standard deviations; and the share of categories that are wrong."""
    numbers = truth.select_dtypes("number")
    misses = ((filled[numbers.columns] - numbers) / numbers.std(ddof=0)).to_numpy()[hidden[numbers.columns]]
    words = truth.columns.difference(numbers.columns)
    wrong = (filled[words].astype(object) != truth[words].astype(object)).to_numpy()[hidden[words].to_numpy(bool)]
    return np.sqrt(np.mean(misses**2)), wrong.mean() if len(wrong) else np.nan


def shown(numbers, wrong):
    return f"{numbers:.3f}" + (f", {wrong:.1%}" if wrong == wrong else "")


def race_trees(folder):
    """Our forest beside the libraries', each with 32 trees or rounds, on one core: a class from the other columns."""
    from lightgbm import LGBMClassifier

    def ours(inputs, labels, asked):
        forest = Forest.of(inputs, labels, labels.max() + 1, 32, np.random.default_rng(0))
        return forest.probabilities(asked).argmax(1)

    peers = {
        "scikit-learn": ExtraTreesClassifier(32, min_samples_leaf=3, max_features=0.5, random_state=0),
        "LightGBM": LGBMClassifier(n_estimators=32, n_jobs=1, verbose=-1),
    }
    row = table("Wrong classes, and time", "rankfold's trees", *peers)
    for name, column in (("penguins", "sex"), ("heart", "cp"), ("adult", "occupation"), ("letter", "letter")):
        frame = read(folder, name).dropna(subset=column)
        labels = frame.pop(column).cat.codes.to_numpy(int)
        inputs = pd.get_dummies(frame.fillna(frame.mean(numeric_only=True)), dtype=float).to_numpy()
        asked = np.arange(len(labels)) % 5 == 0
        task = inputs[~asked], labels[~asked], inputs[asked]
        runs = [timed(lambda task=task: ours(*task), 2)]
        runs += [timed(lambda peer=peer, t=task: peer.fit(*t[:2]).predict(t[2]), 2) for peer in peers.values()]
        row(name, *(f"{np.mean(found != labels[asked]):.0%} ({1000 * seconds:.0f} ms)" for seconds, found in runs))


def main():
    settings, ours = options(__doc__), []
    if not settings.data:
        return print("This benchmark needs --data.")
    warnings.simplefilter("ignore")
    print("Error of numbers, and share of wrong categories (a peer's time as a multiple of ours).")
    row = table("Table", "rankfold", *PEERS)
    for name in NAMES:
        rng, truth = np.random.default_rng(0), read(settings.data, name)
        truth = truth.iloc[rng.permutation(len(truth))].reset_index(drop=True)
        given = truth.mask(rng.random(truth.shape) < 0.2)
        hidden, is_small = given.isna() & truth.notna(), len(truth) <= 1100
        seconds, filled = timed(lambda given=given: rf.LowRankImputer().fit_transform(given), 2)
        ours.append(errors(filled, truth, hidden))
        cells = [f"{shown(*ours[-1])} ({1000 * seconds:.0f} ms)"]
        for peer in PEERS.values():
            if is_small or settings.full:
                theirs, filled = timed(lambda peer=peer, given=given: peer(given), 1)
                cells.append(f"{shown(*errors(filled, truth, hidden))} ({float(f'{theirs / seconds:.2g}'):g}×)")
        row(f"{name}, {truth.shape[0]} × {truth.shape[1]}", *cells, *["not run"] * (len(PEERS) + 1 - len(cells)))
    row("mean", shown(*np.nanmean(ours, 0)), *[""] * len(PEERS))
    return race_trees(settings.data)


if __name__ == "__main__":
    main()
