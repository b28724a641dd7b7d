"""Repair a hyperspectral cube that has dead pixels and stripes, without being told where they are.

Each pixel's spectrum mixes a few materials, so pixels × bands is nearly of low rank, and the damage is not.
"""

import argparse

import numpy as np
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter, median_filter

import rankfold as rf


def planted_cube(rng, side=64, bands=100, materials=5):
    shares = np.exp(60 * gaussian_filter(rng.standard_normal((side, side, materials)), (4, 4, 0)))
    spectra = 1 + 2 * gaussian_filter(rng.standard_normal((materials, bands)), (0, 6))
    return shares / shares.sum(2, keepdims=True) @ spectra + rng.normal(0, 0.005, (side, side, bands))


def damaged(cube, rng):
    """In each band, 5% of the pixels read zero, and 10% of the image's columns are off by 2 to 5 deviations."""
    lines = cube.shape[1:]
    stripes = (rng.random(lines) < 0.1) * rng.choice([-1, 1], lines) * rng.uniform(2, 5, lines) * cube.std((0, 1))
    return np.where(rng.random(cube.shape) < 0.05, 0, cube + stripes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a .npz whose `cube` is (height, width, bands), such as Indian Pines")
    parser.add_argument("-o", "--output", default="hyperspectral.png")
    options, rng = parser.parse_args(), np.random.default_rng(0)
    cube = np.load(options.data)["cube"].astype(float) if options.data else planted_cube(rng)
    given = damaged(cube, rng)

    spectra = given.reshape(-1, cube.shape[2])
    model = rf.RobustPCA().fit(spectra)
    # `clean` would keep a stripe, whose pixels deviate alike. Here that is known to be damage, so every suspect goes.
    suspects, repaired = model.suspects(spectra), given.copy()
    repaired.reshape(spectra.shape)[suspects["row"], suspects["column"]] = suspects["expected"]

    cubes = {"Damaged": given, "3 × 3 × 3 median filter": median_filter(given, 3), "rankfold": repaired}
    band, figure = cube.shape[2] // 7, Figure(figsize=(10, 2.9), layout="constrained")
    low, high = np.quantile(cube[..., band], [0.001, 0.999])
    for axes, (name, shown) in zip(figure.subplots(1, 4), (cubes | {"Original": cube}).items(), strict=True):
        if shown is not cube:
            error = np.sqrt(np.mean(((shown - cube) / cube.std((0, 1))) ** 2))
            print(f"{name}: RMS error of {error:.3f} band deviations")
        axes.imshow(shown[..., band], "gray", vmin=low, vmax=high, interpolation="nearest")
        axes.set(title=name, xticks=[], yticks=[])
    print(f"Rank {model.n_components_}, of {cube.shape[2]} bands")
    figure.savefig(options.output, dpi=90)


if __name__ == "__main__":
    main()
