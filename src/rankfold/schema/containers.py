"""One view of a table, be it an array, a pandas frame or a polars frame.

Each library is called on whole blocks of columns, since a call per column would cost more than filling a row.
"""

import re
import sys
from collections.abc import Collection, Hashable, Mapping, Sequence
from decimal import Decimal
from functools import cached_property
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rankfold.base.arrays import Array
from rankfold.errors import InputError
from rankfold.schema.codes import are_gaps, is_gap
from rankfold.schema.kinds import Kind

if TYPE_CHECKING:
    import polars as pl

_TRUTHS = {spell(str(truth)): truth for truth in (True, False) for spell in (str, str.lower, str.upper)}
_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]*)?")
_FEW_WORDS = 256  # which Python reads sooner than polars starts


class Words(NamedTuple):
    """A column, as its distinct words and each cell's place among them."""

    distinct: Sequence[str]
    codes: Array

    def as_series(self) -> "pl.Series":
        """Null where a code is negative."""
        import polars as pl

        return pl.Series([*self.distinct, None], dtype=pl.String).gather(self.codes)


class Container:
    """An array, whose columns are named by their positions."""

    source = "The table"
    uses_flags = False
    """Whether the user gives settings as flags, or as keywords."""
    percentages: Collection[int] = ()
    """The columns that are written like `12%`."""

    def __init__(self, table: Any) -> None:
        self.table, self.n_rows, self._cells = table, table.shape[0], dict[int, "pl.Series"]()
        self._words: dict[int, Words] = {}

    @cached_property
    def names(self) -> list[Any]:
        return list(range(self.table.shape[1]))

    @cached_property
    def titles(self) -> list[str]:
        return list(map(str, self.names))

    @cached_property
    def has_labels(self) -> bool:
        """Whether some columns may be ids or times. A bare matrix has none."""
        return all(isinstance(name, str) for name in self.names)

    @cached_property
    def stored(self) -> dict[int, Kind]:
        """What the way in which a column is stored says of its kind. Floats say nothing."""
        return {}

    @property
    def times(self) -> Array | None:
        """Those that the table itself gives its rows."""
        return None

    @property
    def row_labels(self) -> "pl.Series | None":
        """The words at the start of each row, in a typed table that has such."""
        return self.cells(0) if self.stored.get(0) in (Kind.TEXT, Kind.CATEGORY) else None

    def level_order(self, at: int) -> list[str]:
        """Of a column that is stored as an ordered scale."""
        return []

    def position_of(self, title: str) -> int:
        if title not in self.titles:
            raise InputError(f"{self.source} has no column {title!r}, which the model has. Add it, even empty.")
        return self.titles.index(title)

    def positions(self, wanted: Sequence[Hashable], setting: str) -> list[int]:
        if lacking := [name for name in wanted if name not in self.names]:
            raise InputError(f"{setting} names {lacking[0]!r}, which is not a column. The first are {self.names[:10]}.")
        return [self.names.index(name) for name in wanted]

    def place(self, row: int, at: int) -> str:
        return f"Row {row}, column {self.names[at]!r}"

    def spelled(self, setting: str, value: object = None, *, column: int | None = None) -> str:
        """A setting with a value or a column, as the user would type it."""
        return f"{setting}=[{value if column is None else self.names[column]!r}]"

    def numeric(self) -> list[int]:
        return [at for at in range(len(self.names)) if self.stored.get(at, Kind.WHOLE) is Kind.WHOLE]

    def cells(self, at: int) -> "pl.Series":
        """A column as text, in which an empty cell is the empty string. Typed dates stay dates."""
        if at not in self._cells:
            self._cells[at] = self._as_cells(at)
        return self._cells[at]

    def _as_cells(self, at: int) -> "pl.Series":
        import polars as pl

        return as_cells(pl.Series(self.table[:, at]))

    def as_written(self, at: int) -> "pl.Series | None":
        """A column that came as text. Unlike `cells`, it is not kept."""
        return self._as_cells(at) if self.stored.get(at) is Kind.TEXT else None

    def words(self, at: int) -> Words:
        """`cells`, for a column that repeats itself."""
        if at not in self._words:
            self._words[at] = self._as_words(at)
        return self._words[at]

    def _as_words(self, at: int) -> Words:
        distinct = (cells := self.cells(at).cast(str).fill_null("")).unique()
        return Words(distinct.to_list(), cells.replace_strict(distinct, np.arange(len(distinct))).to_numpy())

    def has_gaps(self, at: int) -> bool:
        return bool(self.cells(at).cast(str).fill_null("").eq("").any())

    def values(self, positions: Array) -> Array:
        """These columns as floats, with NaN in their gaps."""
        return self.table if _is_all(positions, self.table) else self.table.take(positions, 1)

    def parsed(self, positions: Array) -> tuple[Array, Array]:
        """As `values`, for columns of any type; and which cells hold text, and so are NaN though they are no gaps."""
        if not self.stored or (is_numeric := np.isin(positions, self.numeric())).all():
            return (values := self.values(positions)), np.broadcast_to(False, values.shape)
        shape = self.n_rows, len(positions)
        values, is_text = np.full(shape, np.nan), np.zeros(shape, bool)
        if is_numeric.any():
            values[:, is_numeric] = self.values(positions[is_numeric])
        for place in np.flatnonzero(~is_numeric).tolist():
            values[:, place], is_text[:, place] = self._parsed_text(int(positions[place]))
        return values, is_text

    def _parsed_text(self, at: int) -> tuple[Array | float, Array]:
        if self.stored[at] in (Kind.CATEGORY, Kind.ORDINAL) and len((words := self.words(at)).distinct) <= _FEW_WORDS:
            numbers = np.array([float(word) if _NUMBER.fullmatch(word) else np.nan for word in words.distinct])
            return numbers[words.codes], (np.isnan(numbers) & [not is_gap(word) for word in words.distinct])[
                words.codes
            ]
        if (cells := self.cells(at)).dtype.is_temporal():
            return np.nan, cells.is_not_null().to_numpy()
        numbers = (cells := cells.str.strip_chars()).cast(float, strict=False).to_numpy()
        return numbers, np.isnan(numbers) & ~are_gaps(cells)

    def like(self, values: Array, names: Sequence[str]) -> Any:
        """A new table of this one's type, with a row for each of its rows."""
        return values

    def with_words(self, words: Mapping[int, Words]) -> "Container":
        """With these in the columns at these positions, but for negative codes. The columns keep their types."""
        return self

    def replaced(self, positions: Array, values: Array, gappy: Array) -> Any:
        """A copy with `values` at `positions`. Only the `gappy` ones of these differ.

        They become floats, unless they are stored as whole numbers and can stay so.
        """
        if len(positions) == self.table.shape[1]:
            return values.astype(self.table.dtype, copy=False)
        result = self.table.copy()
        result[:, positions] = values
        return result


class Pandas(Container):
    @cached_property
    def names(self) -> list[Any]:
        return list(self.table.columns)

    @cached_property
    def stored(self) -> dict[int, Kind]:
        def kind(at: int, dtype: Any) -> Kind | None:
            if dtype == np.dtype(object):
                types = set(map(type, self.table.iloc[:, at].dropna()))
                if types and types <= {bool, np.bool_}:
                    return Kind.CATEGORY
                if bool not in types and all(issubclass(each, Real | Decimal) for each in types):
                    return Kind.WHOLE if types and all(issubclass(each, Integral) for each in types) else None
            if dtype.kind == "b" or dtype.name == "category":
                return Kind.ORDINAL if getattr(dtype, "ordered", False) else Kind.CATEGORY
            if dtype.kind in "mM" or dtype.name.startswith("period"):
                return Kind.TIME
            return Kind.WHOLE if dtype.kind in "iu" else None if dtype.type is Decimal else Kind.TEXT

        dtypes = ((at, dtype) for at, dtype in enumerate(self.table.dtypes) if dtype.kind not in "fc")
        return {at: found for at, dtype in dtypes if (found := kind(at, dtype))}

    @property
    def times(self) -> Array | None:
        return _moments(self.table.index)

    @property
    def row_labels(self) -> "pl.Series | None":
        if self.table.index.inferred_type != "string":
            return super().row_labels
        return Pandas(self.table.index.to_frame()).cells(0)

    def level_order(self, at: int) -> list[str]:
        return list(map(str, self.table.dtypes.iloc[at].categories))

    def like(self, values: Array, names: Sequence[str]) -> Any:
        return sys.modules["pandas"].DataFrame(values, self.table.index, list(names))

    def with_words(self, words: Mapping[int, Words]) -> "Pandas":
        pandas, table = sys.modules["pandas"], self.table.copy(deep=False)
        for at, (distinct, codes) in words.items():
            column, rows = table.iloc[:, at], np.flatnonzero(codes >= 0)
            array = (column.astype(object) if column.dtype.kind == "f" else column).array.copy()
            # A word stands for the value that prints as it does, be that a number or a boolean.
            known: dict[str, object] = {} if self.stored.get(at) is Kind.TEXT else dict(_TRUTHS)
            known |= {str(value): value for value in getattr(array, "categories", ())}
            used, codes = np.unique(codes[rows], return_inverse=True)
            values = [known.get(distinct[code], distinct[code]) for code in used]
            if hasattr(array, "categories") and (new := [value for value in values if value not in array.categories]):
                array = array.add_categories(new)
            array[rows] = pandas.array(values, array.dtype).take(codes)
            table.isetitem(at, pandas.Series(array, table.index, array.dtype, copy=False))
        return Pandas(table)

    def _as_cells(self, at: int) -> "pl.Series":
        import polars as pl

        column = self.table.iloc[:, at]
        if self.stored.get(at) is Kind.TIME and (moments := _moments(sys.modules["pandas"].Index(column))) is not None:
            return as_cells(pl.Series(moments.astype(f"{moments.dtype.kind}8[us]")))
        return self.words(at).as_series()

    def _as_words(self, at: int) -> Words:
        column = self.table.iloc[:, at]
        codes, found = (column.map(str, na_action="ignore") if column.dtype == object else column).array.factorize()
        return Words([*map(str, found), ""], codes % (len(found) + 1))  # pandas codes a gap as -1

    def values(self, positions: Array) -> Array:
        part = self.table if _is_all(positions, self.table) else self.table.iloc[:, positions]
        if (values := part.to_numpy()).dtype == object:
            values = np.where(part.isna().to_numpy(), np.nan, values)
        return _as_floats(values, list(part.columns) if values.dtype == object else [])

    def replaced(self, positions: Array, values: Array, gappy: Array) -> Any:
        pandas, table = sys.modules["pandas"], self.table
        dtypes = table.dtypes.to_numpy()[positions]
        if len(positions) == table.shape[1] and set(dtypes) == {np.dtype(float)}:
            result = pandas.DataFrame(values, table.index, table.columns, copy=False)
        else:
            kinds = np.array(
                [self._type_for(dtype, values[:, at]) if gappy[at] else "" for at, dtype in enumerate(dtypes)]
            )
            chosen = {kind: gappy & (kinds == kind) for kind in sorted(set(kinds[gappy]))}
            changed = [positions[columns] for columns in chosen.values()]
            kept = np.setdiff1d(np.arange(table.shape[1]), positions[gappy])
            parts = [pandas.DataFrame(values[:, columns], table.index, dtype=kind) for kind, columns in chosen.items()]
            result = pandas.concat([table.iloc[:, kept], *parts], axis=1)
            result = result.iloc[:, np.argsort(np.concatenate([kept, *changed]))].set_axis(table.columns, axis=1)
        result.attrs = table.attrs
        return result

    @staticmethod
    def _type_for(dtype: Any, values: Array) -> str:
        if dtype.kind in "iu" and _fit(values, getattr(dtype, "numpy_dtype", dtype), gaps=hasattr(dtype, "na_value")):
            return str(dtype)
        bits = 32 if dtype.kind == "f" and np.dtype(getattr(dtype, "numpy_dtype", dtype.type)) == np.float32 else 64
        return f"float{bits}" if isinstance(dtype, np.dtype) or dtype.name == "str" else f"Float{bits}"


class Polars(Container):
    @cached_property
    def names(self) -> list[Any]:
        return self.table.columns

    @cached_property
    def stored(self) -> dict[int, Kind]:
        polars = sys.modules["polars"]

        def kind(dtype: Any) -> Kind:
            if dtype in (polars.Boolean, polars.Categorical, polars.Enum):
                return Kind.CATEGORY
            return Kind.WHOLE if dtype.is_integer() else Kind.TIME if dtype.is_temporal() else Kind.TEXT

        dtypes = enumerate(self.table.dtypes)
        return {at: kind(dtype) for at, dtype in dtypes if not (dtype.is_float() or dtype.is_decimal())}

    def _as_cells(self, at: int) -> "pl.Series":
        return as_cells(self.table.to_series(at))

    def values(self, positions: Array) -> Array:
        part = self.table if _is_all(positions, self.table) else self.table[:, positions.tolist()]
        if all(dtype.is_numeric() for dtype in part.dtypes):
            return (part if all(dtype.is_float() for dtype in part.dtypes) else part.cast(float)).to_numpy(order="c")
        return _as_floats(np.column_stack([column.to_numpy() for column in part]), part.columns)

    def like(self, values: Array, names: Sequence[str]) -> Any:
        return sys.modules["polars"].DataFrame(values, list(names), orient="row")

    def with_words(self, words: Mapping[int, Words]) -> "Polars":
        columns = (with_words(self.table.to_series(at), new.as_series()) for at, new in words.items())
        return Polars(self.table.with_columns(columns))

    def replaced(self, positions: Array, values: Array, gappy: Array) -> Any:
        polars, columns = sys.modules["polars"], self.table.get_columns()
        for position, filled in zip(positions[gappy], values.T[gappy], strict=True):
            old, new = columns[position], polars.Series(columns[position].name, filled, nan_to_null=True)
            fits = old.dtype.is_integer() and new.cast(old.dtype, strict=False).cast(float).equals(new)
            columns[position] = new.cast(old.dtype) if fits or old.dtype == polars.Float32 else new
        return polars.DataFrame(columns)


def as_frame(table: Any) -> Container | None:
    """Neither library is imported for this: whoever has a frame has done that already."""
    for library, kind in (("pandas", Pandas), ("polars", Polars)):
        if library in sys.modules and isinstance(table, sys.modules[library].DataFrame):
            return kind(table)
    return None


def frame_values(table: Any) -> Any:
    """A frame as floats with NaN in its gaps, whatever types hold its numbers. Anything else comes back as it is."""
    return frame.values(np.arange(len(frame.names))) if (frame := as_frame(table)) else table


def _as_floats(values: Array, names: list[Any]) -> Array:
    if values.dtype != object:
        return values if values.dtype == np.float32 or values.dtype.kind == "c" else values.astype(float, copy=False)
    floats = np.empty(values.shape)
    for at, name in enumerate(names):
        try:
            floats[:, at] = values[:, at]
        except (TypeError, ValueError) as error:
            raise InputError(f"Column {name!r} must hold numbers: {error}. Convert it, or leave it out.") from None
    return floats


def with_words(column: "pl.Series", words: "pl.Series") -> "pl.Series":
    """See `Container.with_words`."""
    import polars as pl

    if column.dtype == pl.Boolean or (column.dtype == pl.Null and words.is_in(list(_TRUTHS)).all()):
        return (words.str.to_lowercase() == "true").fill_null(column).alias(column.name)
    text = words.fill_null(column.cast(pl.String)).alias(column.name)
    typed = text.cast(column.dtype, strict=False)
    return typed if typed.null_count() == text.null_count() else text


def as_cells(column: "pl.Series") -> "pl.Series":
    """See `Container.cells`."""
    import polars as pl

    column = column.ext.storage()  # pandas' periods and intervals are extension types
    if column.dtype in (pl.Date, pl.Datetime):
        return column
    if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Object):
        return pl.int_range(len(column), eager=True).cast(pl.String).set(column.is_null(), "")  # each is its own word
    if column.dtype == pl.Duration:
        column = column.dt.total_microseconds() / 1e6
    if column.dtype.is_float():
        return column.fill_nan(None).cast(pl.String).str.strip_suffix(".0").fill_null("")
    return column.cast(pl.String).fill_null("")


def _fit(values: Array, dtype: np.dtype[Any], *, gaps: bool) -> bool:
    """Whether a type of whole numbers can hold them."""
    known, limits = values[~np.isnan(values)] if gaps else values, np.iinfo(dtype)
    return bool(((known == np.rint(known)) & (limits.min <= known) & (known <= limits.max)).all())


def _moments(index: Any) -> Array | None:
    index = index.to_timestamp() if hasattr(index, "to_timestamp") else index
    index = index.tz_convert(None) if getattr(index, "tz", None) else index
    return moments if index.dtype.kind in "mM" and (moments := index.to_numpy()).dtype != object else None


def _is_all(positions: Array, table: Any) -> bool:
    return len(positions) == table.shape[1] and bool((positions[1:] > positions[:-1]).all())
