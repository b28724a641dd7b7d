"""NumPy's `.npy` arrays."""

import io
import math
from typing import BinaryIO

import numpy as np
import polars as pl

from rankfold.base.arrays import Array
from rankfold.errors import InputError
from rankfold.io.appending import Appending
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
    """Not by `np.save`, which would write past gzip."""
    header = np.lib.format.header_data_from_array_1_0(array := np.ascontiguousarray(array))
    if not isinstance(file, Appending):
        np.lib.format.write_array_header_1_0(file, header)
    elif not file.is_started:
        np.lib.format.write_array_header_1_0(file, header | {"shape": (file.n_rows, *array.shape[1:])})
    file.write(array.reshape(-1).view(np.uint8).data)
