"""`StreamingPCA`: scikit-learn's face on the tracker."""

import sys
import warnings
from collections.abc import Callable, Hashable, Mapping
from copy import copy
from dataclasses import replace
from typing import Self, TypeAlias

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from rankfold.base.arrays import Array
from rankfold.base.atomic import PathLike
from rankfold.errors import InputError
from rankfold.kernels.threads import using_threads
from rankfold.schema.containers import Container, Pandas, Polars, as_frame
from rankfold.schema.estimators import checked_table
from rankfold.schema.kinds import Kind
from rankfold.schema.settings import Codes, DataSettings, Names, as_list
from rankfold.streaming.subspace import PrincipalSubspace
from rankfold.streaming.table import OPENING_ROWS, TrackedTable
from rankfold.streaming.tracker import Rows, dense, dense_blocks
from rankfold.streaming.wild import WildCells

Batch: TypeAlias = ArrayLike | scipy.sparse.sparray
_FLOATS = (np.float64, np.float32)


class StreamingPCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Principal components of a stream of rows, in one pass and constant memory.

    NaN marks a gap, anywhere. In a sparse matrix an absent cell is zero, as for scikit-learn's own PCA. The result
    depends on the rows alone, never on how they were cut into batches.

    Args:
        n_components: By default a third of the columns, and at most 10.
        half_life: The number of later rows after which a row counts half. By default nothing is forgotten.
        standardize: Divide each column by its running standard deviation, for columns in different units.
        missing: A number or word that marks a gap, a list of them, or a dict of those by column.
        keep: Numbers that look like such a mark or like spikes, but are data. "all" learns from every value.
        use: Measurements that were taken for counters, ids or times.
        ignore: Columns to leave out.

    Attributes:
        components_: Orthonormal rows, the one with most variance first.
        explained_variance_: The variance along each; `explained_variance_ratio_` is its share of the total.
        mean_: The running mean; NaN for a column that has never had a value.
        scale_: What each column is divided by: ones, unless `standardize`.
        n_samples_seen_: The rows so far.
        wild_cells_: The `rows`, `columns` and `values` of the latest spikes and codes, which were not learned from.
        schema_: What each column was taken for. Print it.
        measured_columns_: The positions of the columns that the attributes above, and the fills, are of.
    """

    _held: list[Container]
    """The frames so far, while they are too few to settle what each column is."""
    _unnamed_from: int
    """The row of the stream from which wild cells have yet to be warned of."""

    def __init__(
        self,
        n_components: int | None = None,
        *,
        half_life: float | None = None,
        standardize: bool = False,
        missing: Codes | Mapping[Hashable, Codes] = None,
        keep: Codes = None,
        use: Names = None,
        ignore: Names = None,
    ) -> None:
        self.n_components = n_components
        self.half_life = half_life
        self.standardize = standardize
        self.missing = missing
        self.keep = keep
        self.use = use
        self.ignore = ignore

    def fit(self, X: Batch, y: object = None) -> Self:
        """Start afresh from these rows."""
        self.__dict__.pop("stream_", None)
        stream, table = self._ready_for(X)
        stream.update(self._rows(stream, table), table)
        self._adopt(stream, table, stream.tracker.all_wild())
        return self

    def partial_fit(self, X: Batch, y: object = None) -> Self:
        """Take in one or more rows. If one is refused, none is taken."""
        stream, table = self._ready_for(X)
        stream.update(self._rows(stream, table), table)
        self._adopt(stream, table, stream.tracker.wild)
        return self

    def follow(self, X: Batch) -> tuple[Array, Array]:
        """As `partial_fit`, and return each row's `residual_scores` and `fill`, judged by the rows before it."""
        stream, table = self._ready_for(X)
        scores, filled = stream.follow(self._rows(stream, table), table)
        may_be_wild = len(scores) > OPENING_ROWS or (scores > 3).any()  # a look at the waiting rows costs a pass
        self._adopt(stream, table, stream.tracker.all_wild() if may_be_wild else stream.tracker.wild)
        return scores, filled

    def transform(self, X: Batch) -> Array:
        """The coordinates of each row along the components, with its gaps inferred."""
        return self._by_blocks(X, lambda rows: self._subspace.project(rows).astype(rows.dtype))

    def inverse_transform(self, X: ArrayLike) -> Array:
        """The rows that have these coordinates."""
        subspace, coordinates = self._subspace, check_array(X, dtype=_FLOATS)
        if coordinates.shape[1] != self.n_components_:
            raise InputError(f"X must have a column per component, {self.n_components_}; got {coordinates.shape[1]}.")
        return subspace.rebuild(coordinates).astype(coordinates.dtype, copy=False)

    def fill(self, X: Batch) -> Array:
        """The measured columns with their gaps filled. A column that has never had a value stays NaN."""
        return self._by_blocks(X, lambda rows: self.stream_.assess(rows)[1].astype(rows.dtype))

    def residual_scores(self, X: Batch) -> Array:
        """Each row's distance from the subspace over its observed cells: about 1 if usual, NaN if it has none."""
        return self._by_blocks(X, lambda rows: self._subspace.assess(rows)[0])

    def save(self, path: PathLike) -> None:
        """Write the whole state, with no pickle, for `StreamingPCA.load` or `rankfold track --state`."""
        check_is_fitted(self)
        self.stream_.save(path)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """A model that continues exactly as the saved one would have."""
        stream = TrackedTable.load(path)
        rank, half_life, standardize = stream.tracker.settings
        self = cls(rank, half_life=None if half_life == np.inf else half_life, standardize=standardize)
        self.stream_, self._codes, self._held = stream, (None, None), []
        self._unnamed_from = stream.tracker.n_rows
        self.n_features_in_ = len(stream.decided.columns) if stream.decided else stream.tracker.n_columns
        if stream.is_named:
            self._frame_names = [column.name for column in stream.schema.columns]
            self.feature_names_in_ = np.array(self._frame_names, object)
        return self

    @property
    def schema_(self) -> object:
        return self.stream_.schema

    @property
    def wild_cells_(self) -> WildCells:
        return self.stream_.tracker.all_wild()

    @property
    def measured_columns_(self) -> Array:
        return self.stream_.schema.measured

    @property
    def components_(self) -> Array:
        return self._subspace.components

    @property
    def explained_variance_(self) -> Array:
        return self._subspace.variances

    @property
    def explained_variance_ratio_(self) -> Array:
        return self._subspace.variance_shares

    @property
    def mean_(self) -> Array:
        return self._subspace.mean

    @property
    def scale_(self) -> Array:
        return self._subspace.scale

    @property
    def n_components_(self) -> int:
        return self.stream_.tracker.settings.rank

    @property
    def n_samples_seen_(self) -> int:
        return self.stream_.tracker.n_rows

    _n_features_out = n_components_

    @property
    def _subspace(self) -> PrincipalSubspace:
        check_is_fitted(self)
        return self.stream_.tracker.subspace()

    def _adopt(self, stream: TrackedTable, table: Container, wild: WildCells) -> None:
        is_alike = table.names == self._held[0].names if self._held else not hasattr(self, "stream_")
        is_opening = is_alike and stream.tracker.n_rows < OPENING_ROWS and type(table) is not Container
        self.stream_, self._held = stream, [*self._held, type(table)(copy(table.table))] if is_opening else []
        if len(wild.rows) and wild.rows[-1] >= self._unnamed_from:
            new, self._unnamed_from = wild.since(self._unnamed_from), wild.rows[-1] + 1
            warnings.warn(new.described(lambda row, at: f"row {row}, column {stream.name_of(at)!r}"), stacklevel=3)

    def _by_blocks(self, X: Batch, method: Callable[[Array], Array]) -> Array:
        check_is_fitted(self)
        with using_threads():
            return np.concatenate(list(map(method, dense_blocks(self._rows(self.stream_, self._table(X))))))

    def _ready_for(self, X: Batch) -> tuple[TrackedTable, Container]:
        if not hasattr(self, "stream_"):
            self._held, self._unnamed_from = [], 0
            return self._begun(table := self._table(X, reset=True), None), table
        stream, rank, half_life = self.stream_, self.n_components, self.half_life or np.inf
        if stream.tracker.differences(rank=rank, half_life=half_life, standardize=self.standardize):
            raise InputError("The parameters have changed since the stream began. Restore them, or call fit.")
        table = self._table(X)
        if self._held and type(table) is type(self._held[0]) and table.names == self._held[0].names:
            begun = self._begun(_joined([*self._held, table]), stream)
            if begun.schema.to_json() != stream.schema.to_json():
                for earlier in self._held:
                    begun.update(self._rows(begun, earlier), earlier)
                return begun, table
        return stream, table

    def _begun(self, table: Container, earlier: TrackedTable | None) -> TrackedTable:
        self._codes = self.missing, self.keep
        stream = TrackedTable.begin(
            *_opening(table, DataSettings.of(self)),
            is_named=type(table) is not Container and table.has_labels,
            rank=self.n_components,
            half_life=self.half_life,
            standardize=self.standardize,
        )
        is_news = stream.decided and not (earlier and earlier.schema.left == stream.schema.left)
        if is_news and set(stream.schema.left.values()) - {Kind.IGNORED}:
            warnings.warn(f"{''.join(stream.schema.describe())} Name such a column in `use` or `ignore`.", stacklevel=4)
        return stream

    def _table(self, X: Batch, reset: bool = False) -> Container:
        plain = type(X) is np.ndarray and X.ndim == 2 and X.dtype in _FLOATS and len(X)
        if plain and not reset and np.shape(X)[1] == self.n_features_in_ and not self.stream_.is_named:
            return Container(X)  # scikit-learn's checks take several times as long as a row does
        if scipy.sparse.issparse(X):
            if self.missing is not None or self.ignore is not None:
                raise InputError("`missing` and `ignore` need dense rows. Store NaN in a sparse matrix's gaps.")
            rows = validate_data(self, X, reset=reset, accept_sparse="csr", dtype=_FLOATS, ensure_all_finite=False)
            return Container(scipy.sparse.csr_array(rows))
        if not reset and (schema := self.stream_.decided) and schema.left:  # the labels may be left out
            table = as_frame(X) or Container(check_array(X, dtype=None, ensure_all_finite=False))
            if table.names in ([schema.columns[at].name for at in schema.measured], list(range(len(schema.measured)))):
                return table
        return checked_table(self, X, reset)

    def _rows(self, stream: TrackedTable, table: Container) -> Rows:
        if self.missing is not self._codes[0] or self.keep is not self._codes[1]:
            stream.add_codes(table, stream.positions(table, False), DataSettings.of(self))
            self._codes = self.missing, self.keep
        if scipy.sparse.issparse(table.table):
            return table.table[:, stream.positions(table, False)] if stream.decided else table.table
        if stream.decided:
            return stream.decided.values(table, stream.positions(table, False))
        return table.table if type(table) is Container else table.values(np.arange(self.n_features_in_))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "stream_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _joined(tables: list[Container]) -> Container:
    frames = [table.table.head(OPENING_ROWS) for table in tables]
    if isinstance(tables[0], Pandas):
        return Pandas(sys.modules["pandas"].concat(frames))
    return Polars(sys.modules["polars"].concat(frames, how="vertical_relaxed"))


def _opening(table: Container, settings: DataSettings) -> tuple[Container, DataSettings]:
    """One late word makes a frame's whole column text. It opens with numbers all the same, as it would in a file."""
    if type(table) is Container:
        return Container(dense(table.table[:OPENING_ROWS])), settings
    opening = type(table)(table.table.head(OPENING_ROWS))
    text = np.array([at for at, kind in table.stored.items() if kind is Kind.TEXT], int)
    text = text[~opening.parsed(text)[1].any(0)] if len(text) else text
    numeric = [table.names[at] for at in text if table.parsed(np.array([at]))[1].any()]
    return opening, replace(settings, use=as_list(settings.use) + numeric)
