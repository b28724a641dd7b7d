"""`StreamingPCA`: scikit-learn's face on the tracker."""

from typing import Any, Self

import numpy as np
import scipy.sparse
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from rankfold.base.archive import read_archive, write_archive
from rankfold.base.arrays import Array
from rankfold.base.atomic import PathLike
from rankfold.data.entries.triplets import as_dense
from rankfold.errors import InputError
from rankfold.kernels.threads import using_threads
from rankfold.streaming.subspace import PrincipalSubspace
from rankfold.streaming.tracker import ARCHIVE_KIND, Rows, Tracker, dense_blocks

_FLOATS = (np.float64, np.float32)


class StreamingPCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Principal components of a stream of rows, in one pass and constant memory.

    NaN marks a gap, anywhere. In a sparse matrix an absent cell is zero, as for scikit-learn's own PCA. The result
    depends on the rows alone, never on how they were cut into batches.

    Args:
        n_components: By default a third of the columns, and at most 10.
        half_life: The number of later rows after which a row counts half. By default nothing is forgotten.
        standardize: Divide each column by its running standard deviation, for columns in different units.

    Attributes:
        components_: Orthonormal rows, the one with most variance first.
        explained_variance_: The variance along each; `explained_variance_ratio_` is its share of the total.
        mean_: The running mean; NaN for a column that has never had a value.
        scale_: What each column is divided by: ones, unless `standardize`.
        n_samples_seen_: The rows so far.
    """

    def __init__(
        self, n_components: int | None = None, *, half_life: float | None = None, standardize: bool = False
    ) -> None:
        self.n_components = n_components
        self.half_life = half_life
        self.standardize = standardize

    def fit(self, X: Any, y: Any = None) -> Self:
        """Start afresh from these rows."""
        self.__dict__.pop("tracker_", None)
        return self.partial_fit(X)

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Take in one or more rows. If one is refused, none is taken."""
        tracker, rows = self._ready_for(X)
        tracker.update(rows)
        self.tracker_ = tracker
        return self

    def follow(self, X: Any) -> tuple[Array, Array]:
        """As `partial_fit`, and return each row's `residual_scores` and `fill`, judged by the rows before it."""
        tracker, rows = self._ready_for(X)
        results = tracker.follow(rows)
        self.tracker_ = tracker
        return results

    def transform(self, X: Any) -> Array:
        """The coordinates of each row along the components, with its gaps inferred."""
        subspace, rows = self._subspace, self._rows(X)
        with using_threads():
            return np.concatenate([subspace.project(part) for part in dense_blocks(rows)], dtype=rows.dtype)

    def inverse_transform(self, X: Any) -> Array:
        """The rows that have these coordinates."""
        subspace, coordinates = self._subspace, check_array(X, dtype=_FLOATS)
        if coordinates.shape[1] != self.n_components_:
            raise InputError(f"X must have a column per component, {self.n_components_}; got {coordinates.shape[1]}.")
        return subspace.rebuild(coordinates).astype(coordinates.dtype, copy=False)

    def fill(self, X: Any) -> Array:
        """The rows with their gaps filled. A column that has never had a value stays NaN."""
        subspace, rows = self._subspace, self._rows(X)
        with using_threads():
            return np.concatenate([subspace.assess(part)[1] for part in dense_blocks(rows)], dtype=rows.dtype)

    def residual_scores(self, X: Any) -> Array:
        """Each row's distance from the subspace over its observed cells: about 1 if usual, NaN if it has none."""
        subspace, rows = self._subspace, self._rows(X)
        with using_threads():
            return np.concatenate([subspace.assess(part)[0] for part in dense_blocks(rows)])

    def save(self, path: PathLike) -> None:
        """Write the whole state, with no pickle, for `StreamingPCA.load` or `rankfold track --state`."""
        check_is_fitted(self)
        names = {"names": self.feature_names_in_.astype(str)} if hasattr(self, "feature_names_in_") else {}
        write_archive(path, ARCHIVE_KIND, self.tracker_.to_arrays() | names)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """A model that continues exactly as the saved one would have."""
        with read_archive(path, ARCHIVE_KIND) as arrays:
            tracker = Tracker.from_arrays(arrays)
            rank, half_life, standardize = tracker.settings
            self = cls(rank, half_life=None if half_life == np.inf else half_life, standardize=standardize)
            self.tracker_, self.n_features_in_ = tracker, tracker.n_columns
            if "names" in arrays:
                self.feature_names_in_ = arrays["names"].reshape(tracker.n_columns).astype(object)
        return self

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
        return self.tracker_.settings.rank

    @property
    def n_samples_seen_(self) -> int:
        return self.tracker_.n_rows

    _n_features_out = n_components_

    @property
    def _subspace(self) -> PrincipalSubspace:
        check_is_fitted(self)
        return self.tracker_.subspace()

    def _ready_for(self, X: Any) -> tuple[Tracker, Rows]:
        rows = self._rows(X, reset=not hasattr(self, "tracker_"))
        settings = {"rank": self.n_components, "half_life": self.half_life, "standardize": self.standardize}
        if not hasattr(self, "tracker_"):
            return Tracker(rows.shape[1], **settings), rows  # type: ignore[arg-type]
        if self.tracker_.differences(**settings | {"half_life": self.half_life or np.inf}):
            raise InputError("The parameters have changed since the stream began. Restore them, or call fit.")
        return self.tracker_, rows

    def _rows(self, X: Any, reset: bool = False) -> Rows:
        plain = type(X) is np.ndarray and X.ndim == 2 and X.dtype in _FLOATS and len(X)
        if plain and not reset and X.shape[1] == self.n_features_in_ and not hasattr(self, "feature_names_in_"):
            return X  # scikit-learn's checks take several times as long as a row does
        given = as_dense(X) if np.ma.isMaskedArray(X) else X
        rows = validate_data(self, given, reset=reset, accept_sparse="csr", dtype=_FLOATS, ensure_all_finite=False)
        return scipy.sparse.csr_array(rows) if scipy.sparse.issparse(rows) else rows

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "tracker_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
