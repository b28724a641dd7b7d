"""The page for a model of ratings, amounts or clicks."""

from typing import NamedTuple

import numpy as np
import scipy.sparse

from rankfold.base.arrays import Array
from rankfold.base.phrases import counted
from rankfold.core.factors import thin_svd
from rankfold.data.entries.sharded import ShardedMatrix
from rankfold.kernels.threads import slices
from rankfold.ratings.evaluation import RatingTrial, TrialFit
from rankfold.ratings.model import RatingsModel
from rankfold.report.charts import Chart, Curve, Heatmap, bin_edges, chart, grid
from rankfold.report.page import Shortfall, Verdict, block_shortfall, cautions, render, shortfall, stray_blocks

_FEW_RATINGS = 5
_GROUPS = (1, _FEW_RATINGS, 20, 100, 1000)
_ITEMS_LISTED = 10
_SAMPLES, _SHOWN = "ABCD", 60


class Group(NamedTuple):
    name: str
    held_out: int
    errors: tuple[float, ...]
    """Of the model, the overall mean and item means."""


def ratings_page(model: RatingsModel, trial: TrialFit | None, *, title: str, notes: list[str]) -> str:
    """The HTML for a model that holds its ratings. `notes` are things to know about how they were read."""
    assert model.ratings is not None
    assert model.fit.counts
    fit, n_held_out, (user_counts, item_counts) = model.fit, trial.n_held_out if trial else 0, model.fit.counts
    rated = trial.ratings if trial else None
    coverage = rated.coverage if rated else {}
    return render(
        "ratings.html",
        title=title,
        verdict=_verdict(trial),
        cautions=cautions(fit.stop_reason, coverage, n_held_out) + notes,
        shape=fit.shape,
        has_ratings=model.has_ratings,
        has_values=model.has_values,
        lists=trial.lists if trial else None,
        n_ratings=model.ratings.nnz,
        n_held_out=n_held_out,
        errors=rated.errors() if rated else {},
        gaps=_density(model.ratings, user_counts, item_counts),
        groups=_groups(model, rated, user_counts, item_counts) if rated else [],
        coverage=coverage,
        samples=_samples(rated) if rated else [],
        shortfalls=_shortfalls(model, user_counts, item_counts),
        stop_reason=fit.stop_reason,
        spectrum=_tastes(model),
        rank=fit.rank,
        history=np.concatenate([trial.history, fit.history]) if trial else fit.history,
    )


def _verdict(trial: TrialFit | None) -> Verdict:
    findings = {}
    if trial and (lists := trial.lists):
        reason = f"lists of {lists.n} have an NDCG of {lists.model.ndcg:.3f}, and popularity {lists.popular.ndcg:.3f}"
        findings["lists"] = lists.helps, f"On pairs hidden from the fit, {reason}."
    if trial and trial.ratings:
        errors = trial.ratings.errors()
        rival, rule = min((errors["mean"], "the overall mean"), (errors["item mean"], "each item's mean"))
        reason = f"predicting {rule} does as well"
        if trial.ratings.helps:
            reason = f"the error is {1 - errors['model'] / rival:.0%} below that of {rule}"
        findings["predicted values"] = trial.ratings.helps, f"On values hidden from the fit, {reason}."
    if not findings:
        return Verdict("poor", "The model could not be checked.", "There are too few pairs to hold any out.")
    good, reason = (
        [what for what, (helps, _) in findings.items() if helps],
        " ".join(why for _, why in findings.values()),
    )
    if not good:
        return Verdict("poor", "Low rank does not help with this log.", reason)
    if len(good) < len(findings):
        return Verdict("mixed", f"The model beats the simple rules only in its {good[0]}.", reason)
    return Verdict("good", "The model beats the simple rules.", reason)


def _tastes(model: RatingsModel) -> Array:
    """The spectrum around the average user and item: the overall level would dwarf everything else."""
    left, right = ((factor - factor.mean(0)) / np.sqrt(len(factor)) for factor in (model.fit.left, model.fit.right))
    spectrum = thin_svd(left, right)[1]
    return spectrum[spectrum >= 1e-3 * spectrum.max(initial=0)]


def _density(ratings: scipy.sparse.csr_array | ShardedMatrix, user_counts: Array, item_counts: Array) -> Heatmap:
    """The share of pairs rated, on a log scale, with the busiest users and items first."""
    bins, sizes = [], []
    for counts, most in ((user_counts, 50), (item_counts, 120)):
        sizes.append(np.diff(bin_edges(len(counts), most)))
        bins.append(np.repeat(np.arange(len(sizes[-1])), sizes[-1])[np.argsort(np.argsort(-counts, kind="stable"))])
    room = np.outer(*sizes)
    rated = np.zeros(room.size)
    for users in slices(len(user_counts), max(1, len(user_counts) * 2**20 // ratings.nnz)):
        part = ratings[users].tocoo()
        rated += np.bincount(bins[0][users][part.row] * room.shape[1] + bins[1][part.col], minlength=room.size)
    shares = rated.reshape(room.shape) / room
    levels = np.log1p(shares / shares[shares > 0].min())
    return grid(levels / levels.max())


def _groups(model: RatingsModel, trial: RatingTrial, user_counts: Array, item_counts: Array) -> list[Group]:
    chosen = {"All": np.ones(len(trial.truth), bool)}
    for noun, counts in (("Users", user_counts[trial.rows]), ("Items", item_counts[trial.cols])):
        for low, high in zip(_GROUPS, (*_GROUPS[1:], np.inf), strict=True):
            span = f"{low:,} to {high - 1:,}" if high < np.inf else f"{low:,} or more"
            chosen[f"{noun} with {span} ratings"] = (low <= counts) & (counts < high)
    for col in np.argsort(-item_counts, kind="stable")[:_ITEMS_LISTED]:
        chosen[f"Item {model.items.labels[col]}"] = trial.cols == col
    return [Group(name, int(at.sum()), tuple(trial.errors(at).values())) for name, at in chosen.items() if at.any()]


def _samples(trial: RatingTrial) -> list[tuple[str, Chart]]:
    """The users with most ratings held out. Neither they nor their items are named."""
    users, counts = np.unique(trial.rows, return_counts=True)
    predictions, samples = trial.predictions["model"], []
    for letter, user in zip(_SAMPLES, users[np.argsort(-counts, kind="stable")], strict=False):
        at = np.flatnonzero(trial.rows == user)
        at = at[np.argsort(predictions[at], kind="stable")][bin_edges(len(at), _SHOWN)[:-1]]
        x = np.arange(1, len(at) + 1)
        traces = [
            Curve("band", x, trial.band[:, at]),
            Curve("line model", x, predictions[at]),
            Curve("dots observed", x, trial.truth[at]),
        ]
        samples.append((f"User {letter}", chart("held-out item, by prediction", traces)))
    return samples


def _shortfalls(model: RatingsModel, user_counts: Array, item_counts: Array) -> list[Shortfall]:
    few = f"with under {counted(_FEW_RATINGS, 'rating' if model.has_ratings else 'pair')}."
    users, items = np.flatnonzero(user_counts < _FEW_RATINGS), np.flatnonzero(item_counts < _FEW_RATINGS)
    item = model.items.labels.__getitem__
    return [
        Shortfall(len(users), f"Users {few} Their predictions stay near an average user's.", []),
        shortfall(items, f"Items {few} Little is known of them, and they are seldom listed.", item),
        block_shortfall(*stray_blocks(model.ratings), ("user", "item"), item),
    ]
