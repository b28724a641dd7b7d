"""The files of matrix sensing: measurement matrices and their values in, the recovered matrix out."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from rankfold.base.arrays import Array
from rankfold.base.atomic import PathLike
from rankfold.errors import InputError
from rankfold.io.formats.npy import dump_npy, map_npy
from rankfold.io.frames import write_frame
from rankfold.io.grids import open_grid
from rankfold.io.options import ReadOptions
from rankfold.io.streams import Format, Source, format_named, suffix_of, writing
from rankfold.io.tables import Table, select_measurements


def read_measurements(
    matrices: PathLike, values: PathLike, shape: tuple[int, int] | None, options: ReadOptions, ignore: Sequence[str]
) -> tuple[Array, Array, int]:
    """A and y without the measurements that have no value, and how many those were. `ignore` names columns of y."""
    A, y = _read_matrices(Source(matrices), options), _read_values(Source(values), options, ignore)
    if A.ndim == 2 and shape is None:
        raise InputError(f"{matrices} holds flattened matrices of {A.shape[1]:,} cells. Give their --shape, as 30x40.")
    if A.ndim not in (2, 3) or len(A) != len(y):
        blanks = " Empty lines count only between values: write NA for a first or last one that is lacking."
        raise InputError(
            f"{values} has {len(y):,} values, but {matrices} has shape {A.shape}. Give a matrix for each."
            + blanks * (format_named(values) == Format.TEXT)
        )
    lacking = np.isnan(y)
    if lacking.all():
        raise InputError(f"{values} has no value that is a number.")
    return (A[~lacking], y[~lacking], int(lacking.sum())) if lacking.any() else (A, y, 0)


def write_matrix(matrix: Array, path: PathLike) -> None:
    """In the format that the suffix names, with no header. Only `.npy` can hold complex numbers."""
    if format_named(path) == Format.NUMPY:
        with writing(path) as file:
            dump_npy(matrix, file)
    else:
        write_frame(pl.DataFrame(matrix, orient="row"), path, header=False)


def _read_matrices(source: Source, options: ReadOptions) -> Array:
    if source.format == Format.NUMPY:
        return map_npy(source)
    table = _read_table(source, options)
    if (gaps := np.argwhere(np.isnan(table.values))).size:
        raise InputError(f"{table.place(*gaps[0])} has no number. A measurement matrix needs every cell, zeros too.")
    return table.values


def _read_values(source: Source, options: ReadOptions, ignore: Sequence[str]) -> Array:
    values = map_npy(source) if source.format == Format.NUMPY else _read_table(source, options, ignore).values
    if values.size != max(values.shape, default=1):
        raise InputError(f"{source.name} has shape {values.shape}, and one column is needed. --ignore the others.")
    return values.ravel()


def _read_table(source: Source, options: ReadOptions, ignore: Sequence[str] = ()) -> Table:
    return select_measurements(open_grid(source, options), options, suffix_of(source.path), ignore=ignore)
