"""NumPy's `.npy` arrays."""

import io
import math
from typing import BinaryIO

import numpy as np
import polars as pl

from rankfold.base.arrays import Array
from rankfold.errors import InputError
from rankfold.io.streams import Format, Source, damage_reported


def read_npy(source: Source) -> Array:
    """An array of numbers, of any shape."""
    file = io.BytesIO(data := source.whole())
    with damage_reported(source.name, Format.NUMPY):
        old = np.lib.format.read_magic(file) == (1, 0)
        shape, _, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(file)
        if dtype.kind not in "fiubc":
            raise InputError(f"{source.name} holds {dtype}, not numbers. Save it as floats, with NaN in its gaps.")
        if math.prod(shape) * dtype.itemsize > len(data):
            raise ValueError(f"it claims the shape {shape}, but has only {len(data):,} bytes")
        file.seek(0)
        return np.load(file, allow_pickle=False)


def map_npy(source: Source) -> Array:
    """As `read_npy`, but a plain file is not copied: a stack of matrices may fill most of memory."""
    if not source.is_plain_file:
        return read_npy(source)
    with damage_reported(source.name, Format.NUMPY):
        array = np.load(source.path, mmap_mode="c")
        if array.dtype.kind not in "fiubc":
            raise ValueError(f"it holds {array.dtype}, not numbers")
        return np.asarray(array)


def read_entries(source: Source) -> pl.DataFrame:
    """Rows of user, item and value."""
    array = read_npy(source)
    if array.ndim != 2 or not 2 <= array.shape[1] <= 4 or array.dtype.kind == "c":
        raise InputError(
            f"{source.name} has shape {array.shape}, and rows of user, item and value are needed. "
            "For a matrix with NaN in its gaps, use `rankfold fill`."
        )
    native = array.astype(np.float64 if array.dtype.kind == "f" else array.dtype.newbyteorder("="))
    return pl.DataFrame(native, ["user", "item", "value", "time"][: array.shape[1]], orient="row")


def dump_npy(array: Array, file: BinaryIO) -> None:
    np.save(buffer := io.BytesIO(), array, allow_pickle=False)  # given a file, NumPy writes past gzip
    file.write(buffer.getbuffer())
