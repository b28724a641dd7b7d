"""A picture of a separated clip: a few evenly spaced frames, above their backgrounds and foregrounds."""

from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from rankfold.base.arrays import Array

_ROWS = ("Frame", "Background", "Foreground")
_COLUMNS, _SIDE, _GAP, _LEFT, _TOP = 6, 240, 6, 100, 26  # the last four in pixels


class ContactSheet:
    """Offer it every frame's layers. It keeps a bounded number of thumbnails, without knowing the clip's length."""

    def __init__(self, rate: Fraction, pixel_aspect: Fraction) -> None:
        self.rate, self.pixel_aspect = rate, pixel_aspect
        self.thumbnails: dict[int, list[Image.Image]] = {}
        self.count, self.stride = 0, 1

    def offer(self, layers: Iterable[Array]) -> None:
        if self.count % self.stride == 0:
            self.thumbnails[self.count] = [self._thumbnail(layer) for layer in layers]
        if len(self.thumbnails) > 4 * _COLUMNS:
            self.stride *= 2
            self.thumbnails = {number: kept for number, kept in self.thumbnails.items() if number % self.stride == 0}
        self.count += 1

    def save(self, path: Path) -> None:
        numbers = [int(run[len(run) // 2]) for run in np.array_split(list(self.thumbnails), _COLUMNS) if len(run)]
        width, height = (side + _GAP for side in self.thumbnails[0][0].size)
        sheet = Image.new("RGB", (_LEFT + width * len(numbers), _TOP + height * len(_ROWS)), "white")
        pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(15)
        for row, name in enumerate(_ROWS):
            pen.text((_GAP, _TOP + (row + 0.5) * height), name, "black", font, "lm")
        for column, number in enumerate(numbers):
            pen.text((_LEFT + column * width, _GAP), f"{float(number / self.rate):.1f} s", "black", font)
            for row, thumbnail in enumerate(self.thumbnails[number]):
                sheet.paste(thumbnail, (_LEFT + column * width, _TOP + row * height))
        sheet.save(path, "PNG", compress_level=3)

    def _thumbnail(self, pixels: Array) -> Image.Image:
        sides = np.array([pixels.shape[1] * float(self.pixel_aspect), pixels.shape[0]])
        width, height = np.ceil(sides * _SIDE / sides.max()).astype(int)
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        return image.resize((width, height), Image.Resampling.BOX)
