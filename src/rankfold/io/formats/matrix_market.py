"""Matrix Market files. SciPy is imported only when one is met."""

import io
from typing import Any, BinaryIO

import numpy as np
import polars as pl

from rankfold.base.arrays import Array
from rankfold.errors import InputError
from rankfold.io.streams import Format, Source, damage_reported

_VALUES = {
    "real": r"[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eEdD][-+]?[0-9]+)?|(?i:nan|inf|infinity))",
    "integer": r"[-+]?[0-9]+(?:\.0*)?",
}
_FORTRAN_EXPONENTS = bytes.maketrans(b"Dd", b"ee")


def read_matrix_market(source: Source) -> Any:
    """A dense array, or a COO array that keeps stored zeros and repeated positions."""
    import scipy.io

    data = source.whole().rstrip() + b"\n"
    with damage_reported(source.name, Format.MATRIX_MARKET):
        if b"\0" in data:
            raise ValueError("it is not text")
        n_rows, n_columns, count, form, field, symmetry = scipy.io.mminfo(io.BytesIO(data))
        if max(n_rows, n_columns) >= 2**31 or not 0 < count <= 2 * len(data):
            raise ValueError(f"it claims {count:,} entries of {n_rows:,} × {n_columns:,} in {len(data):,} bytes")
        if symmetry != "general" and n_rows != n_columns:
            raise ValueError(f"it claims to be {symmetry}, but is not square")
        if field in ("complex", "pattern"):
            raise InputError(f"{source.name} is a {field} matrix, and real values are needed. Save it with those.")
        _check_entries(source.name, data, form, "integer" if "integer" in field else "real")
        banner, _, rest = data.partition(b"\n")
        return scipy.io.mmread(io.BytesIO(banner + b"\n" + rest.translate(_FORTRAN_EXPONENTS)), spmatrix=False)


def _check_entries(name: str, data: bytes, form: str, field: str) -> None:
    """SciPy stops reading a line where it ceases to be a number, and says nothing: `1,5` would be 1."""
    lines = pl.read_lines(data if data.isascii() else data.decode("latin-1").encode()).to_series()
    entry = r"[0-9]+\s+" * 2 * (form == "coordinate") + _VALUES[field]
    sizes = (~lines.str.contains(r"^\s*(?:%|$)")).arg_max() or 0
    if len(odd := (~lines[sizes + 1 :].str.contains(rf"^\s*(?:{entry}\s*)?(?:%|$)")).arg_true()):
        at = sizes + 1 + odd[0]
        raise InputError(
            f"{name}, line {at + 1} holds {lines[at][:60]!r}, which is no entry of a {field} matrix in {form} form. "
            "Correct it, or the file's first line."
        )


def read_entries(source: Source) -> pl.DataFrame:
    """Rows of user, item and value. The ids are the file's own positions, from 1."""
    matrix = read_matrix_market(source)
    if isinstance(matrix, np.ndarray):
        (rows, cols), values = np.indices(matrix.shape).reshape(2, -1), matrix.ravel()
    else:
        (rows, cols), values = matrix.coords, matrix.data
    return pl.DataFrame({"user": rows + 1, "item": cols + 1, "value": values})


def dump_matrix_market(array: Array, file: BinaryIO, *, sparse: bool = True) -> None:
    """In coordinate form, which leaves out the gaps, or else in array form."""
    import scipy.io
    import scipy.sparse

    seen = ~np.isnan(array)
    matrix = scipy.sparse.coo_array((array[seen].astype(float), np.nonzero(seen)), array.shape) if sparse else array
    scipy.io.mmwrite(buffer := io.BytesIO(), matrix, symmetry="general")  # given a file, SciPy writes past gzip
    file.write(buffer.getbuffer())
