"""Find the communities of a graph from a stream of its edges, without building its matrix.

python examples/graph_communities.py [--data EDGES] [--labels GROUPS] [--communities K] [-o PICTURE.png]

EDGES has two node numbers on each line, and GROUPS a node and its known group. Without them, the graph is planted.
"""

import argparse

import numpy as np
import scipy.sparse
from matplotlib.figure import Figure
from sklearn.cluster import KMeans, SpectralClustering
from sklearn.metrics import normalized_mutual_info_score
from sklearn.preprocessing import normalize

import rankfold as rf


def planted_graph(rng, n=2000, count=8):
    """Degrees vary widely, and about half of the edges stay within a community."""
    groups, activity = rng.integers(0, count, n), rng.lognormal(0, 0.8, n)
    pairs = rng.choice(n, (80 * n, 2), p=activity / activity.sum())
    return pairs[(groups[pairs[:, 0]] == groups[pairs[:, 1]]) | (rng.random(len(pairs)) < 0.12)], groups


def communities(edges, n, count, rng):
    """Cluster the leading eigenvectors of the adjacency matrix, scaled by degrees that are raised by their mean."""
    degrees = np.bincount(edges[:, 0], minlength=n)
    weights = (degrees + degrees.mean()) ** -0.5
    picks = (edges[rng.integers(0, len(edges), 100_000)].T for _ in range(1 + n * count // 400))
    batches = ((i, j, weights[i] * weights[j]) for i, j in picks)
    vectors = rf.alecton(batches, rank=count, shape=(n, n), psd=True).svd()[0]
    return KMeans(count, n_init=10, random_state=0).fit_predict(normalize(vectors))


def modularity(edges, groups):
    ends = groups[edges]
    return np.mean(ends[:, 0] == ends[:, 1]) - np.sum((np.bincount(ends[:, 0]) / len(ends)) ** 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", metavar="EDGES")
    parser.add_argument("--labels", metavar="GROUPS")
    parser.add_argument("--communities", type=int, help="by default, as many as the known groups, or 8")
    parser.add_argument("-o", "--output", metavar="PICTURE")
    options, rng = parser.parse_args(), np.random.default_rng(0)
    if options.data:
        pairs = np.loadtxt(options.data, int, usecols=(0, 1))
        known = dict(np.loadtxt(options.labels, int)) if options.labels else None
    else:
        pairs, known = planted_graph(rng)
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    nodes, pairs = np.unique(pairs, return_inverse=True)
    edges, n = np.unique(np.r_[pairs, pairs[:, ::-1]], axis=0).astype(np.int32), len(nodes)
    truth = None if known is None else [known[node] for node in nodes]
    count = options.communities or (len(set(truth)) if truth else 8)

    adjacency = scipy.sparse.csr_array((np.ones(len(edges)), tuple(edges.T)), (n, n))
    baseline = SpectralClustering(count, affinity="precomputed", eigen_solver="lobpcg", random_state=0)
    results = {"Alecton": communities(edges, n, count, rng), "SpectralClustering": baseline.fit_predict(adjacency)}
    for name, groups in results.items():
        agreement = f", NMI with the known groups {normalized_mutual_info_score(truth, groups):.3f}" if truth else ""
        print(f"{name}: modularity {modularity(edges, groups):.3f}{agreement}")

    if options.output:
        figure = Figure(figsize=(7, 3.7), dpi=80, layout="constrained")
        orders = {"Nodes as numbered": np.arange(n), "Sorted by community": results["Alecton"].argsort(kind="stable")}
        for axes, (title, order) in zip(figure.subplots(1, 2), orders.items(), strict=True):
            density = np.histogram2d(*order.argsort()[edges.T], bins=min(n, 130))[0]
            axes.imshow(density, cmap="Blues", interpolation="nearest", vmax=np.percentile(density, 99))
            axes.set(title=title, xticks=[], yticks=[])
        figure.savefig(options.output)


if __name__ == "__main__":
    main()
