"""Drawing one frame's background and foreground."""

import numpy as np

from rankfold.base.arrays import Array
from rankfold.kernels.cpu.jit import kernel

KEY = (0, 177, 64)  # the green of a green screen: dark objects would be lost on black
_BAND = 3 * 1024  # values at a time: whole pixels, whose sums stay in the cache


@kernel
def draw(
    frame: Array,
    shown: Array,
    channels: int,
    images: Array,
    weights: Array,
    limits: tuple[Array, float],
    background: Array,
    foreground: Array,
) -> int:
    """`background` = `weights @ images`, and `foreground` = the pixels that differ from it by more than their limit.

    Frames are flat, of 8 or 16 bits. `foreground` is drawn from `shown`, the frame in 8 bits. It always has three
    channels, and `KEY` in its other pixels. `limits` has two factors: one for each value, then one for the whole frame.
    Returns the number of foreground pixels.
    """
    fitted, differs, count = np.empty(_BAND, np.float32), np.empty(_BAND, np.uint8), 0
    white = np.float32(np.iinfo(frame.dtype).max)
    for first in range(0, len(frame), _BAND):
        seen, picture, own_limit = frame[first : first + _BAND], shown[first:], limits[0][first:]
        behind, before = background[first:], foreground[3 * first // channels :]
        fitted[:] = 0
        for component in range(len(weights)):
            image, weight = images[component, first:], weights[component]
            for at in range(len(seen)):
                fitted[at] += weight * image[at]
        for at in range(len(seen)):
            value = min(max(fitted[at], np.float32(0)), white)
            behind[at] = np.int32(value + np.float32(0.5))
            differs[at] = abs(np.float32(seen[at]) - value) > own_limit[at] * limits[1]
        step = np.uint64(channels // 3)  # from one channel to the next; a grey value serves for all three
        for pixel in range(len(seen) // channels):
            red = np.uint64(pixel * channels)
            green, blue = red + step, red + step + step
            moving = differs[red] | differs[green] | differs[blue]
            colour = (picture[red], picture[green], picture[blue])
            for channel in range(3):
                before[3 * pixel + channel] = colour[channel] if moving else KEY[channel]
            count += moving
    return count
