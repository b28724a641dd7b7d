"""The background of a clip of any length, by robust PCA of its values × frames, in bounded memory.

That matrix is never held. A few thousand of its rows, followed through every frame, give the rank and each frame's
factor. A few hundred of its columns, the *stills*, then give each value's factor by robust regression.

Whatever covers a spot for less than half of the time must stay out of both steps. So rows in which something waits are
not followed, and each regression starts from the factor that the value's median over time foretells.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from rankfold.base.arrays import Array, check_memory, on_host
from rankfold.core.fit import delivered
from rankfold.core.loop import Prior
from rankfold.data.cells.reading import as_cells
from rankfold.errors import InputError
from rankfold.kernels.cpu.frames import draw
from rankfold.kernels.threads import slices, using_threads
from rankfold.robust.call import auto_limits, split
from rankfold.robust.reweighted import RobustSettings

SEGMENT_FRAMES = 2048
LEAST_FRAMES = 5
_TRACED_VALUES = 8192
_STILL_BYTES, _FEWEST_STILLS, _MOST_STILLS = 1 << 28, 32, 256
_STILLS_PER_RANK = 10  # with fewer, a pixel's regression could follow a passing object
_BLOCK_VALUES = 1 << 16
_LEAST_CONTRAST = 10.0  # grey levels; compression leaves smaller differences around everything that moves


class Layers(NamedTuple):
    """A frame, its background, and the frame again in 8-bit colour, green where it matches the background."""

    frame: Array
    background: Array
    foreground: Array
    share: float
    """Of the pixels, in the foreground."""


@dataclass(frozen=True)
class Segment:
    """The background of a run of frames. That of frame t is `weights[t] @ images`."""

    images: Array
    weights: Array
    value_limits: Array
    frame_limits: Array
    """A value is foreground if it differs from the background by more than the product of its two limits."""
    span: tuple[float, float]
    """The values that are shown as black and as white, if frames have 16 bits."""

    def shown(self, pixels: Array) -> Array:
        """In 8 bits. A deep clip may use only a sliver of its range."""
        if pixels.dtype == np.uint8:
            return pixels
        low, high = self.span
        return ((pixels - np.float32(low)) * np.float32(255 / max(high - low, 1))).clip(0, 255).astype(np.uint8)

    def layers(self, frames: Iterator[Array], threshold: float = 1.0) -> Iterator[Layers]:
        """Split as many frames as this segment has. `threshold` multiplies the limits."""
        for weights, limit, frame in zip(self.weights, self.frame_limits, frames, strict=False):
            height, width, channels = np.atleast_3d(frame).shape
            behind, before = np.empty(frame.shape, frame.dtype), np.empty((height, width, 3), np.uint8)
            limits = self.value_limits, np.float32(limit * threshold)
            given = frame.ravel(), self.shown(frame).ravel(), channels
            count = draw(*given, self.images, weights, limits, behind.ravel(), before.ravel())
            yield Layers(frame, behind, before, count / (height * width))


def segments(
    frames: Iterable[Array], *, rank: int | None = None, seed: int = 0, length: int = SEGMENT_FRAMES
) -> Iterator[Segment]:
    """Fit each `length` of these 8-bit or 16-bit frames. A short last segment also learns from the frames before it."""
    rng, source = np.random.default_rng(seed), iter(frames)
    first = next(source)
    most_stills = min(max(_STILL_BYTES // first.nbytes, _FEWEST_STILLS), _MOST_STILLS)
    check_memory(
        1.5 * most_stills * first.nbytes, f"Frames of {first.size:,} values", "Shrink them, or make them grey."
    )
    traced = np.sort(rng.choice(first.size, min(first.size, _TRACED_VALUES), replace=False))
    traces: deque[Array] = deque(maxlen=length)
    stills: dict[int, Array] = {}
    stride, count = 1, 0

    def fitted(n_new: int) -> Segment:
        in_window = {number - (count - len(traces)): still for number, still in stills.items()}
        with using_threads():
            return _fit(np.array(traces).T, in_window, n_new, rank, rng)

    for frame in chain([first], source):
        traces.append(frame.reshape(-1)[traced])
        stills.pop(count - length, None)
        if count % stride == 0:
            stills[count] = frame.reshape(-1)
        if len(stills) > most_stills:
            stride *= 2
            stills = {number: still for number, still in stills.items() if number % stride == 0}
        count += 1
        if count % length == 0:
            yield fitted(length)
    if count < LEAST_FRAMES:
        raise InputError(f"Telling what moves takes at least {LEAST_FRAMES} frames, and the clip has {count}.")
    if count % length:
        yield fitted(count % length)


def _fit(traces: Array, stills: dict[int, Array], n_new: int, rank: int | None, rng: np.random.Generator) -> Segment:
    """`traces` is (values, frames), and `stills` are by their column of it. Only the last `n_new` frames are kept."""
    max_rank = None if rank else max(len(stills) // _STILLS_PER_RANK, 2)
    span, traces = (float(traces.min()), float(traces.max())), traces[_unoccupied(traces)]
    fit, model, _ = split(
        as_cells(traces), rng, auto_limits(), RobustSettings(rank=rank, max_rank=max_rank, scattered=False)
    )
    delivered(fit)
    regressors = np.c_[np.ones(len(traces)), _medians(traces[:, list(stills)])]
    foretelling = np.linalg.lstsq(regressors, fit.left)[0]
    surprise = fit.left - regressors @ foretelling
    of_stills, size = model.of_columns(np.array(list(stills))), len(next(iter(stills.values())))
    images, value_limits = np.empty((fit.right.shape[1], size), np.float32), np.empty(size, np.float32)
    for block in slices(size, _BLOCK_VALUES):
        values = np.array([still[block] for still in stills.values()]).T
        start = Prior(foretelling[0] + _medians(values)[:, None] * foretelling[1], surprise.T @ surprise / len(traces))
        rows = of_stills.fold_in(as_cells(values), np.float32, start)
        images[:, block], value_limits[block] = on_host(rows.left.T), on_host(rows.excuse)
    frame_limits = model.limit * model.unit
    # A frame that is quieter than most still has the same leaves and water in it.
    frame_limits = np.maximum(frame_limits, max(np.median(frame_limits), _LEAST_CONTRAST))
    weights = np.ascontiguousarray(fit.right[-n_new:], np.float32)
    return Segment(images, weights, value_limits, frame_limits[-n_new:], span)


def _unoccupied(traces: Array) -> Array:
    """The rows that do not jump between two ranges, unless most do, as at a cut. What waits would earn a direction."""
    levels = _sorted(traces)[:, np.linspace(0, traces.shape[1] - 1, 21)[1:-1].astype(int)]
    jump = np.diff(levels).max(1)
    occupied = (jump > _LEAST_CONTRAST) & (jump > (levels[:, -1] - levels[:, 0]) / 3)
    return ~occupied if occupied.mean() < 0.5 else np.full(len(traces), True)


def _medians(values: Array) -> Array:
    return _sorted(values)[:, values.shape[1] // 2]


def _sorted(values: Array) -> Array:
    return np.sort(values.astype(np.uint16, order="C"))  # whose sort is vectorised
