"""Follow a changing subspace with half the cells missing, and fill each row as it arrives.

python examples/subspace_tracking.py [--data TABLE] [-o PICTURE.png]

TABLE holds numbers between spaces, a row per moment. Without it, the rows come from a subspace that jumps twice.
"""

import argparse

import numpy as np
from matplotlib.figure import Figure

import rankfold as rf


def jumping_stream(width, rank, noise, lengths, seed=0):
    """Noisy rows with half their cells missing, the same rows whole, and the basis of each stretch."""
    rng = np.random.default_rng(seed)
    bases = [rng.standard_normal((width, rank)) / np.sqrt(rank) for _ in lengths]
    whole = np.vstack([rng.standard_normal((n, rank)) @ basis.T for n, basis in zip(lengths, bases, strict=True)])
    whole += noise * rng.standard_normal(whole.shape)
    return np.where(rng.random(whole.shape) < 0.5, np.nan, whole), whole, bases


def grouse(rows, rank, step):
    """The baseline: turn the basis toward each row. Yields the basis, and the row as predicted before the turn."""
    basis = np.linalg.qr(np.random.default_rng(0).standard_normal((rows.shape[1], rank)))[0]
    for row in rows:
        seen = ~np.isnan(row)
        weights = np.linalg.lstsq(basis[seen], row[seen])[0]
        predicted = basis @ weights
        residual = np.where(seen, row - predicted, 0)
        size, miss = np.linalg.norm(weights), np.linalg.norm(residual)
        if size and miss:
            angle = step * np.arctan(miss / size)
            turn = (np.cos(angle) - 1) * predicted / size + np.sin(angle) * residual / miss
            basis = basis + np.outer(turn, weights / size)
        yield basis, predicted


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", metavar="TABLE")
    parser.add_argument("--rank", type=int, default=5)
    parser.add_argument("--half-life", type=float, default=16)
    parser.add_argument("-o", "--output", metavar="PICTURE")
    options = parser.parse_args()
    if options.data:
        whole = np.loadtxt(options.data)
        rows = np.where(np.random.default_rng(0).random(whole.shape) < 0.5, np.nan, whole)
    else:
        rows, whole, _ = jumping_stream(100, options.rank, 0.1, [500, 500, 500])

    scores, filled = rf.StreamingPCA(options.rank, half_life=options.half_life).follow(rows)

    def errors(estimate):
        """Squared, per row, in its hidden cells. The first tenth of the stream is left for learning."""
        return np.ma.masked_invalid(np.where(np.isnan(rows), estimate - whole, np.nan) ** 2).mean(1)[len(rows) // 10 :]

    tried = (np.array([row for _, row in grouse(rows, options.rank, step)]) for step in (0.1, 0.3, 1.0))
    results = {"StreamingPCA": errors(filled), "GROUSE, best of 3 steps": min(map(errors, tried), key=np.mean)}
    for name, squares in results.items():
        print(f"{name}: RMS error {np.sqrt(squares.mean()):.3g} in the hidden cells")

    if options.output:
        figure = Figure(figsize=(7, 4), dpi=80, layout="constrained")
        top, bottom = figure.subplots(2, sharex=True, height_ratios=(2, 1))
        for name, squares in results.items():
            smooth = np.sqrt(np.convolve(squares.filled(0), np.ones(10) / 10, "valid"))
            top.semilogy(np.arange(len(rows))[-len(smooth) :], smooth, label=name)
        top.set(ylabel="error in hidden cells")
        figure.legend(loc="outside upper center", ncols=2, frameon=False)
        bottom.plot(scores)
        bottom.set(xlabel="row", ylabel="residual score")
        figure.savefig(options.output)


if __name__ == "__main__":
    main()
