"""`RobustPCA`: scikit-learn's face on `robust_pca`, for new rows too."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import scipy.sparse
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from rankfold.base.arrays import Array, check_memory, is_gpu_array, on_host
from rankfold.core.fit import delivered
from rankfold.data.cells.protocol import Cells
from rankfold.data.cells.reading import as_cells
from rankfold.data.devices import answer_for, using_device
from rankfold.data.entries.triplets import as_dense
from rankfold.errors import InputError, check_amount, check_count
from rankfold.kernels.threads import using_threads
from rankfold.robust.call import auto_limits, split
from rankfold.robust.reweighted import Search
from rankfold.robust.cleaning import Cleaner
from rankfold.robust.line_model import Folded
from rankfold.schema.containers import as_frame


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
        rng = np.random.default_rng(self.random_state)
        with using_threads(self.n_threads), using_device(self.device, X):
            values, cells = self._read(X, reset=True)
            result = split(cells, rng, auto_limits(self.max_iter, self.tol), Search(rank=self.n_components))
            fit = delivered(result.fit)
            self.cleaner_ = Cleaner.learn(values(), cells, result, self.threshold)
            _, self.singular_values_, self.components_ = fit.svd()
        self.noise_ = result.model.noise * result.model.unit
        self.n_components_, self.n_iter_, self.stop_reason_ = len(self.components_), fit.n_iter, fit.stop_reason
        return self

    def transform(self, X: Any) -> Any:
        """The coordinates of each row's low-rank part along the components."""
        with self._folded(X) as (_, cells, rows):
            coordinates = rows.left @ (self.components_ @ self.cleaner_.model.loadings).T
            return answer_for(X, coordinates.astype(_float_type(cells)))

    def inverse_transform(self, X: Any) -> Any:
        """The rows that have these coordinates."""
        check_is_fitted(self)
        with using_device(None, X):
            floats = np.float64, np.float32
            given = as_cells(X, "X").dense() if is_gpu_array(X) else check_array(X, dtype=floats, ensure_min_features=0)
            if given.shape[1] != self.n_components_:
                raise InputError(f"X must have a column per component, {self.n_components_}; got {given.shape[1]}.")
            return answer_for(X, (given.astype(float) @ self.components_).astype(given.dtype, copy=False))

    def low_rank(self, X: Any) -> Any:
        """Every cell's expected value, gaps included, as a dense array or a frame like `X`."""
        with self._folded(X) as (_, cells, rows):
            check_memory(8 * cells.shape[0] * cells.shape[1], "A dense result", "Use transform(), or fewer rows.")
            fitted: Array = (rows.left @ self.cleaner_.model.loadings.T).astype(_float_type(cells), copy=False)
            return self._like(X, fitted, np.arange(cells.shape[1]))

    def clean(self, X: Any) -> Any:
        """`X` with each outlier replaced by its expected value. All else, gaps included, is left as it is."""
        with self._folded(X) as (values, cells, rows):
            cleaned, found = values().astype(_float_type(cells)), self.cleaner_.suspects(cells, rows)
            cleaned[found.rows, found.cols] = found.expected
            return self._like(X, cleaned, found.cols)

    def outliers(self, X: Any) -> scipy.sparse.csr_array:
        """Value minus fit at each gross error, with a column for each column of numbers."""
        with self._folded(X) as (_, cells, rows):
            return self.cleaner_.model.outliers(cells, rows)

    def residual_scores(self, X: Any) -> Any:
        """Each row's root-mean-square residual, in deviations of the noise: 1 for a usual row, NaN for an empty one."""
        with self._folded(X) as (_, cells, rows):
            found, spread = self.cleaner_.suspects(cells, rows), on_host(rows.spread)
            # A row's other cells count at its robust spread, which is all that is kept of them.
            excess = found.deviations.clip(-1e150, 1e150) ** 2 - spread[found.rows] ** 2
            counts = np.where(cells.counts[0] > 0, cells.counts[0], np.nan)
            return answer_for(X, np.sqrt(spread**2 + np.bincount(found.rows, excess, len(counts)) / counts))

    @contextmanager
    def _folded(self, X: Any) -> Iterator[tuple[Callable[[], Any], Cells, Folded]]:
        check_is_fitted(self)
        with using_threads(self.n_threads), using_device(self.device, X):
            values, cells = self._read(X)
            yield values, cells, self.cleaner_.model.fold_in(cells)

    def _read(self, X: Any, reset: bool = False) -> tuple[Callable[[], Any], Cells]:
        """What gives the values, as an array on their own device or a CSR array; and their cells."""
        if not is_gpu_array(X):
            values = self._host_values(X, reset)
            return lambda: values, as_cells(values, "X")
        from rankfold.data.entries.gpu.triplets import is_sparse

        if is_sparse(X):
            raise InputError("On a GPU, X must be dense, with NaN in its gaps. rankfold.robust_pca takes it sparse.")
        cells = as_cells(X, "X")
        validate_data(self, np.empty((0, cells.shape[1])), reset=reset, skip_check_array=True)
        if reset:
            self._measured = np.arange(cells.shape[1])
        cells = cells if len(self._measured) == cells.shape[1] else cells.take(1, self._measured)
        return cells.dense, cells

    def _host_values(self, X: Any, reset: bool) -> Any:
        if frame := as_frame(X):
            validate_data(self, X, reset=reset, skip_check_array=True)
            if reset:
                self._measured = np.array(frame.numeric(), int)
            if not self._measured.size:
                raise InputError("The table has no column of numbers. Convert the measurements from text first.")
            return as_dense(frame.values(self._measured))
        given = as_dense(X) if np.ma.isMaskedArray(X) else X
        values = validate_data(self, given, reset=reset, accept_sparse=("csr", "coo"), ensure_all_finite=False)
        if reset:
            self._measured = np.arange(values.shape[1])
        if scipy.sparse.issparse(values):
            if values.format == "coo":
                as_cells(values, "X")  # refuses repeated cells, which the conversion would add up
            values = scipy.sparse.csr_array(values)
        return values if len(self._measured) == values.shape[1] else values[:, self._measured]

    def _like(self, X: Any, values: Any, changed: Array) -> Any:
        if not (frame := as_frame(X)):
            return answer_for(X, values)
        return frame.replaced(self._measured, on_host(values), np.bincount(changed, minlength=values.shape[1]) > 0)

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


def _float_type(cells: Cells) -> type:
    return np.float32 if cells.dtype == np.float32 else np.float64
