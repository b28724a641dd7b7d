"""A signal made of a few tones, such as a radar return, from a fifth of its samples.

Its Hankel matrix has a rank equal to the number of tones, whatever their frequencies. The baseline is compressed
sensing on the Fourier grid, by orthogonal matching pursuit, stopped where it is nearest to the truth.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import rankfold as rf

LENGTH, SHARE = 1000, 0.2


def tones(rng):
    """Six echoes, some fading, the weakest a tenth as strong as the first; and the same with noise."""
    rates = 2j * np.pi * rng.uniform(-0.5, 0.5, 6) - rng.uniform(0, 2 / LENGTH, 6)
    signal = np.exp(np.outer(np.arange(LENGTH), rates)) @ np.geomspace(1, 0.1, 6)
    return signal, signal + rng.normal(0, 0.02, (LENGTH, 2)) @ [1, 1j]


def matching_pursuit(length, positions, values, steps):
    """The signal after each step."""
    waves, chosen, residual = np.fft.ifft(np.eye(length)), [], values
    for _ in range(steps):
        chosen.append(np.abs(residual.conj() @ waves[positions]).argmax())
        signal = waves[:, chosen] @ np.linalg.lstsq(waves[np.ix_(positions, chosen)], values)[0]
        residual = values - signal[positions]
        yield signal if np.iscomplexobj(values) else signal.real


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, metavar="PATH", help="text with a series in each column, and no header")
parser.add_argument("--column", type=int, default=0, help="of that file, from 0")
parser.add_argument("-o", "--output", type=Path, metavar="PICTURE.png")
arguments = parser.parse_args()

rng = np.random.default_rng(0)
if arguments.data:
    truth = observed = np.loadtxt(arguments.data, usecols=arguments.column, max_rows=2 * LENGTH)
else:
    truth, observed = tones(rng)
length = len(truth)
seen = np.sort(rng.permutation(length)[: int(SHARE * length)])

operator = rf.operators.Hankel(length, seen)
fit = rf.sense(operator, observed[seen])
recovered = operator.signal(fit.left, fit.right)


def error(signal):
    return np.linalg.norm(np.delete(signal - truth, seen)) / np.linalg.norm(np.delete(truth - truth.mean(), seen))


baseline = min(matching_pursuit(length, seen, observed[seen], len(seen) // 3), key=error)
print(f"{len(seen)} of {length} samples; errors are on the others, relative to their spread")
print(f"rankfold, at the rank {fit.rank} that it found: {error(recovered):.1%}")
print(f"matching pursuit on the Fourier grid, at its best: {error(baseline):.1%}")
print(f"linear interpolation: {error(np.interp(np.arange(length), seen, observed[seen])):.1%}")

figure = Figure(figsize=(9, 3.4), dpi=90, layout="constrained")
course, spectrum = figure.subplots(1, 2)
shown = length if arguments.data else 80
course.plot(truth.real[:shown], color="0.75", linewidth=3, label="truth")
course.plot(recovered.real[:shown], color="C0", linewidth=1, label="rankfold")
course.plot(seen[seen < shown], observed[seen[seen < shown]].real, "k.", markersize=4, label="samples")
course.set(xlabel="sample", title="The signal")
frequencies, window = np.fft.fftshift(np.fft.fftfreq(length)), np.hanning(length)
for signal, label, style in [
    (truth, "truth", {"color": "0.75", "linewidth": 3}),
    (baseline, f"matching pursuit, {error(baseline):.1%}", {"color": "C3", "linewidth": 0.5}),
    (recovered, f"rankfold, {error(recovered):.1%}", {"color": "C0", "linewidth": 1}),
]:
    heights = np.abs(np.fft.fftshift(np.fft.fft(signal * window))) / window.sum()
    spectrum.semilogy(frequencies, heights.clip(2e-5 * heights.max()), label=label, **style)
spectrum.set(xlabel="cycles per sample", title="Its spectrum")
for axes in (course, spectrum):
    axes.margins(y=0.18)
    axes.legend(fontsize=8, ncols=3, loc="upper center", columnspacing=1)
if arguments.output:
    figure.savefig(arguments.output)
