"""`RobustPCA`: scikit-learn's face on `robust_pca`, for new rows too."""

from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np
import scipy.sparse
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from rankfold.arrays import Array, check_memory
from rankfold.cleaning import Cleaner, Suspects
from rankfold.devices import using_device
from rankfold.errors import InputError, check_amount, check_count
from rankfold.fit import delivered
from rankfold.kernels.threads import using_threads
from rankfold.problems.cells import as_cells
from rankfold.problems.passes import Cells
from rankfold.problems.triplets import as_dense
from rankfold.robust import auto_limits, split
from rankfold.solvers.line_model import Folded


class RobustPCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Principal components that gross errors cannot move, and the errors themselves.

    NaN marks a gap, as does a cell absent from a sparse matrix. Columns of a frame that are not numbers are passed
    over. After `fit`, every method treats each row on its own. The data are not centred: a mean is part of the rank.

    Args:
        n_components: The rank. Directions that cannot be told from noise are left out. Default: chosen.
        threshold: Multiplies the learned limits beyond which a cell is an outlier.

    `tol`, `max_iter`, `random_state`, `n_threads` and `device` are as for `robust_pca`.

    Attributes:
        components_: Orthonormal rows, the strongest first; `singular_values_` are those of the low-rank part.
        noise_: Each column's standard deviation around the low-rank part.
        n_components_, n_iter_, stop_reason_: How the fit ended.
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        threshold: float = 1.0,
        tol: float | None = None,
        max_iter: int | None = None,
        random_state: int | np.random.Generator | None = 0,
        n_threads: int | None = None,
        device: Any = None,
    ) -> None:
        self.n_components = n_components
        self.threshold = threshold
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.n_threads = n_threads
        self.device = device

    def fit(self, X: Any, y: Any = None) -> Self:
        check_count("n_components", self.n_components)
        check_amount("threshold", self.threshold)
        values, rng = self._values(X, reset=True), np.random.default_rng(self.random_state)
        with using_threads(self.n_threads), using_device(self.device):
            cells = as_cells(values, "X")
            result = split(cells, rng, auto_limits(self.max_iter, self.tol), rank=self.n_components)
            fit = delivered(result.fit)
            self.cleaner_ = Cleaner.learn(values, cells, result, self.threshold)
            _, self.singular_values_, self.components_ = fit.svd()
        self.noise_ = result.model.noise * result.model.unit
        self.n_components_, self.n_iter_, self.stop_reason_ = len(self.components_), fit.n_iter, fit.stop_reason
        return self

    def transform(self, X: Any) -> Array:
        """The coordinates of each row's low-rank part along the components."""
        values, _, rows = self._fold_in(X)
        return (rows.left @ (self.components_ @ self.cleaner_.model.loadings).T).astype(_float_type(values))

    def inverse_transform(self, X: Any) -> Array:
        """The rows that have these coordinates."""
        check_is_fitted(self)
        coordinates = check_array(X, dtype=(np.float64, np.float32), ensure_min_features=0)
        if coordinates.shape[1] != self.n_components_:
            raise InputError(f"X must have a column per component, {self.n_components_}; got {coordinates.shape[1]}.")
        return (coordinates @ self.components_).astype(coordinates.dtype, copy=False)

    def low_rank(self, X: Any) -> Any:
        """Every cell's expected value, gaps included, as a dense array or a frame like `X`."""
        values, _, rows = self._fold_in(X)
        check_memory(8 * values.shape[0] * values.shape[1], "A dense result", "Use transform(), or fewer rows.")
        fitted: Array = (rows.left @ self.cleaner_.model.loadings.T).astype(_float_type(values), copy=False)
        return self._like(X, fitted, np.arange(fitted.shape[1]))

    def clean(self, X: Any) -> Any:
        """`X` with each outlier replaced by its expected value. All else, gaps included, is left as it is."""
        values, found = self._suspects(X)
        cleaned = values.astype(_float_type(values))
        cleaned[found.rows, found.cols] = found.expected
        return self._like(X, cleaned, np.unique(found.cols))

    def outliers(self, X: Any) -> scipy.sparse.csr_array:
        """Value minus fit at each gross error, with a column for each column of numbers."""
        _, cells, rows = self._fold_in(X)
        with using_threads(self.n_threads), using_device(self.device):
            return self.cleaner_.model.outliers(cells, rows)

    def residual_scores(self, X: Any) -> Array:
        """Each row's root-mean-square residual, in deviations of the noise: 1 for a usual row, NaN for an empty one."""
        _, cells, rows = self._fold_in(X)
        with using_threads(self.n_threads), using_device(self.device):
            found = self.cleaner_.suspects(cells, rows)
        # A row's other cells count at its robust spread, which is all that is kept of them.
        excess = found.deviations.clip(-1e150, 1e150) ** 2 - rows.spread[found.rows] ** 2
        counts = np.where(cells.counts[0] > 0, cells.counts[0], np.nan)
        return np.sqrt(rows.spread**2 + np.bincount(found.rows, excess, len(counts)) / counts)

    def _suspects(self, X: Any) -> tuple[Any, Suspects]:
        values, cells, rows = self._fold_in(X)
        with using_threads(self.n_threads), using_device(self.device):
            return values, self.cleaner_.suspects(cells, rows)

    def _fold_in(self, X: Any) -> tuple[Any, Cells, Folded]:
        check_is_fitted(self)
        values = self._values(X)
        with using_threads(self.n_threads), using_device(self.device):
            cells = as_cells(values, "X")
            return values, cells, self.cleaner_.model.fold_in(cells)

    def _values(self, X: Any, reset: bool = False) -> Any:
        """An array or a CSR array."""
        if (frame := _as_frame(X)) is not None:
            validate_data(self, X, reset=reset, skip_check_array=True)
            if reset:
                self._measured = [at for at, dtype in enumerate(frame.schema.dtypes()) if dtype.is_numeric()]
            if not self._measured:
                raise InputError("The table has no column of numbers. Convert the measurements from text first.")
            return as_dense(frame[:, self._measured].select(nw.all().cast(nw.Float64)).to_numpy())
        given = as_dense(X) if np.ma.isMaskedArray(X) else X
        values = validate_data(self, given, reset=reset, accept_sparse=("csr", "coo"), ensure_all_finite=False)
        if reset:
            self._measured = list(range(values.shape[1]))
        if scipy.sparse.issparse(values):
            if values.format == "coo":
                as_cells(values, "X")  # refuses repeated cells, which the conversion would add up
            values = scipy.sparse.csr_array(values)
        return values if len(self._measured) == values.shape[1] else values[:, self._measured]

    def _like(self, X: Any, values: Any, changed: Array) -> Any:
        if (frame := _as_frame(X)) is None:
            return values
        names, backend = [frame.columns[at] for at in self._measured], frame.implementation
        columns = [nw.new_series(names[at], values[:, at], backend=backend).fill_nan(None) for at in changed]
        return (frame.with_columns(columns) if columns else frame.clone()).to_native()

    @property
    def _n_features_out(self) -> int:
        return self.n_components_

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "cleaner_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _as_frame(X: Any) -> nw.DataFrame[Any] | None:
    frame = nw.from_native(X, eager_only=True, pass_through=True)
    return frame if isinstance(frame, nw.DataFrame) else None


def _float_type(values: Any) -> type:
    return np.float32 if values.dtype == np.float32 else np.float64
