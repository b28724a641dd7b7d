"""Positions of points from noisy distances to their nearest neighbours, as in sensor localisation.

Squared distances are linear measurements of the points' Gram matrix, which has rank 2. The baseline is MDS-MAP:
classical scaling of the shortest paths between all the points.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.linalg import eigh, orthogonal_procrustes
from scipy.sparse import coo_array
from scipy.sparse.csgraph import shortest_path
from scipy.spatial import KDTree

import rankfold as rf

POINTS, NEIGHBOURS, NOISE = 800, 30, 0.05


def horseshoe(rng):
    angle, radius = rng.uniform(0.3, 1.7, POINTS) * np.pi, np.sqrt(rng.uniform(0.15, 1, POINTS))
    return np.c_[radius * np.cos(angle), radius * np.sin(angle)]


def cities(path, rng):
    """Some points of a TSPLIB file of latitudes and west longitudes."""
    lines = path.read_text().partition("NODE_COORD_SECTION")[2].partition("EOF")[0].splitlines()
    north, west = rng.permutation(np.loadtxt(lines, usecols=(1, 2)))[:POINTS].T
    return np.c_[-west, north]


def mds_map(n, first, second, distances):
    squares = shortest_path(coo_array((distances, (first, second)), shape=(n, n)), directed=False) ** 2
    gram = -(squares - squares.mean(0) - squares.mean(1)[:, None] + squares.mean()) / 2
    values, axes = eigh(gram, subset_by_index=(n - 2, n - 1))
    return axes * np.sqrt(values)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, metavar="PATH", help="a TSPLIB file of coordinates, such as usa13509.tsp")
parser.add_argument("-o", "--output", type=Path, metavar="PICTURE.png")
arguments = parser.parse_args()

rng = np.random.default_rng(0)
truth = cities(arguments.data, rng) if arguments.data else horseshoe(rng)
truth, n = truth - truth.mean(0), len(truth)
nearest = KDTree(truth).query(truth, min(NEIGHBOURS + 1, n))[1]
first, second = np.unique(np.sort([(row[0], other) for row in nearest for other in row[1:]]), axis=0).T
distances = np.linalg.norm(truth[first] - truth[second], axis=1) * rng.normal(1, NOISE, len(first))

fit = rf.sense(rf.operators.Distances(n, first, second), distances**2, rank=2)

print(f"{n} points from {len(first) / (n * (n - 1) / 2):.1%} of their distances, each with {NOISE:.0%} noise")
figure = Figure(figsize=(9, 3.4), dpi=90, layout="constrained")
answers = {"rankfold": fit.left, "MDS-MAP": mds_map(n, first, second, distances)}
for axes, (name, points) in zip(figure.subplots(1, 2, sharex=True, sharey=True), answers.items(), strict=True):
    points = points @ orthogonal_procrustes(points, truth)[0]  # distances cannot tell a rotation or reflection
    error = np.linalg.norm(points - truth) / np.linalg.norm(truth)
    print(f"{name}: position error {error:.1%} of the map's radius")
    axes.plot(*np.stack([truth, points]).transpose(2, 0, 1), color="C3", linewidth=0.5)
    axes.plot(*truth.T, ".", color="0.2", markersize=2)
    axes.set(title=f"{name}: error {error:.1%}", aspect="equal", xticks=[], yticks=[])
figure.supxlabel("True positions, with a red line to each estimate", fontsize=10)
if arguments.output:
    figure.savefig(arguments.output)
