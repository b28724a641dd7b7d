"""A radar image of point scatterers, from a fifth of its pulses' frequency samples.

Each scatterer adds a wave in frequency times a wave in pulse number, so the phase history has a rank of at most their
number, wherever they lie. Its 2-D Fourier transform is the image. The baseline is compressed sensing on the image's
grid, by iterative soft thresholding, at whichever of three thresholds comes nearest to the truth.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import rankfold as rf

SIZE, SHARE = 192, 0.2
AIRCRAFT = [
    (0, 3),
    (0, 1.2),
    (0, -1),
    (0, -2.9),
    (-1.4, 0.5),
    (1.4, 0.5),
    (-2.8, -0.3),
    (2.8, -0.3),
    (-1, -3.2),
    (1, -3.2),
]


def phase_history(rng):
    """Of ten scatterers, turned off the grid, the weakest a fifth as strong as the first; and the same with noise."""
    places = (np.array(AIRCRAFT) @ [1, 1j]) * np.exp(0.4j) / 30
    across, along = (np.exp(2j * np.pi * np.outer(np.arange(SIZE), part)) for part in (places.imag, places.real))
    echoes = across * np.geomspace(1, 0.2, 10) * np.exp(2j * np.pi * rng.random(10)) @ along.T
    return echoes, echoes + rng.normal(0, 0.03, (SIZE, SIZE, 2)) @ [1, 1j]


def soft_thresholding(given, share_of_peak, steps=60):
    """By FISTA; then the samples are put back."""
    seen = ~np.isnan(given)
    threshold = share_of_peak * np.abs(np.fft.fft2(np.nan_to_num(given))).max()
    estimate = ahead = np.zeros_like(given)
    for step in range(steps):
        pixels = np.fft.fft2(np.where(seen, given, ahead))
        pixels *= 1 - threshold / np.maximum(np.abs(pixels), threshold)
        before, estimate = estimate, np.fft.ifft2(pixels)
        ahead = estimate + step / (step + 3) * (estimate - before)
    return np.where(seen, given, estimate)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, metavar="PATH", help="a complex phase history, pulses by frequencies, as .npy")
parser.add_argument("-o", "--output", type=Path, metavar="PICTURE.png")
arguments = parser.parse_args()

rng = np.random.default_rng(0)
truth, observed = [np.load(arguments.data).astype(complex)] * 2 if arguments.data else phase_history(rng)
given = np.where(rng.random(truth.shape) < SHARE, observed, np.nan)


def error(history):
    return np.linalg.norm(history - truth) / np.linalg.norm(truth)


results = {
    "Gaps as zeros": np.nan_to_num(given) / SHARE,
    "Compressed sensing": min((soft_thresholding(given, share) for share in (0.01, 0.003, 0.001)), key=error),
    "rankfold": rf.complete(given).to_dense(),
}
for name, history in results.items():
    print(f"{name}: relative error {error(history):.1%}")

figure = Figure(figsize=(10, 2.9), dpi=90, layout="constrained")
window = np.outer(*map(np.hanning, truth.shape))
peak = np.abs(np.fft.fft2(truth * window)).max()
shown = np.s_[:, :] if arguments.data else np.s_[SIZE // 3 : -SIZE // 3, SIZE // 3 : -SIZE // 3]
for axes, (name, history) in zip(figure.subplots(1, 4), {**results, "All samples": observed}.items(), strict=True):
    decibels = 20 * np.log10(np.abs(np.fft.fftshift(np.fft.fft2(history * window))) / peak + 1e-9)
    picture = axes.imshow(decibels[shown], vmin=-65, vmax=0, cmap="magma", origin="lower")
    axes.set(title=f"{name}, {error(history):.1%}", xticks=[], yticks=[])
figure.colorbar(picture, label="dB")
if arguments.output:
    figure.savefig(arguments.output)
