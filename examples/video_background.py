"""Recover a video's background from behind a slow-moving object.

With a frame in each column, a fixed camera's background is of low rank, even as the light changes. A disc is drawn
over the clip, so that what lies behind it is known. `rankfold separate` does this job from file to files.
"""

import argparse
from itertools import islice

import numpy as np
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter

import rankfold as rf


def planted_clip(rng, n_frames=150, shape=(90, 120)):
    """A textured scene, with noise, and sunlight that comes and goes on its right side."""
    scene = 110 + 200 * gaussian_filter(rng.standard_normal(shape), 2)
    sun = np.sin(np.linspace(0, 9, n_frames))[:, None, None] * np.linspace(0, 0.35, shape[1])
    return (scene * (1 + sun) + rng.normal(0, 2, (n_frames, *shape))).round().clip(0, 255).astype(np.uint8)


def read_clip(path, most_frames=400):
    from rankfold.io.video import Clip

    return np.array([frame[..., 0] for frame in islice(Clip(path, grey=True).frames(), most_frames)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a video from a fixed camera; needs rankfold[video]")
    parser.add_argument("-o", "--output", default="video_background.png")
    options = parser.parse_args()
    clip = read_clip(options.data) if options.data else planted_clip(np.random.default_rng(0))
    t, y, x = np.indices(clip.shape, sparse=True)
    n_frames, height, width = clip.shape
    disc = np.hypot(x - width * t / n_frames, y - 0.7 * height) < 0.1 * width  # a fifth of the clip on each spot
    frames = np.where(disc, np.uint8(255), clip)

    fit = rf.robust_pca(frames.reshape(n_frames, -1).T)
    background = fit.to_dense().T.reshape(clip.shape)

    matrix = frames.reshape(n_frames, -1).astype(np.float32)
    leading = np.linalg.eigh(matrix @ matrix.T)[1][:, -fit.rank :]
    plain = (leading @ (leading.T @ matrix)).reshape(clip.shape)
    for name, estimate in {"rankfold": background, "Median over time": np.median(frames, 0), "PCA": plain}.items():
        error = np.abs(estimate - clip)
        print(f"{name}: mean error of {error[disc].mean():.2f} grey levels behind the disc, {error.mean():.2f} in all")
    print(f"Rank {fit.rank}, of {n_frames} frames")

    at, figure = 2 * n_frames // 3, Figure(figsize=(10, 2.4), layout="constrained")
    moving = fit.outliers[:, [at]].toarray().reshape(height, width) != 0
    images = {"Frame": frames[at], "PCA of that rank": plain[at], "rankfold": background[at], "Outliers": 255 * moving}
    for axes, (name, image) in zip(figure.subplots(1, 4), images.items(), strict=True):
        axes.imshow(image, "gray", vmin=0, vmax=255)
        axes.set(title=name, xticks=[], yticks=[])
    figure.savefig(options.output, dpi=90)


if __name__ == "__main__":
    main()
