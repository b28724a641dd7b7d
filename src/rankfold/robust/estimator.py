"""`RobustPCA`: scikit-learn's face on `robust_pca`, for new rows too."""

from collections.abc import Hashable, Iterator, Mapping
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
from rankfold.errors import InputError, check_amount, check_count
from rankfold.kernels.threads import using_threads
from rankfold.robust.call import auto_limits
from rankfold.robust.cleaning import Cleaner, Reason
from rankfold.robust.line_model import Folded
from rankfold.robust.marginals import Values
from rankfold.schema.containers import Container, as_frame
from rankfold.schema.estimators import checked_table
from rankfold.schema.kinds import Column
from rankfold.schema.settings import Codes, DataSettings, Names
from rankfold.schema.summaries import without_summaries
from rankfold.schema.table import Schema, find_schema


class RobustPCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Principal components that gross errors cannot move, and the errors themselves.

    NaN marks a gap, as does a cell absent from a sparse matrix. Text, ids, counters and times in a frame are passed
    over. The data are not centred: a mean is part of the rank. After `fit`, each row is regressed on its own. A cell
    far from the fit is an error only if it stands alone and its column's own distribution cannot explain it.

    Args:
        n_components: The rank. Directions that cannot be told from noise are left out. Default: chosen.
        threshold: Multiplies the learned limits beyond which a cell is an outlier.

    `missing`, `keep`, `use` and `ignore` are as for `LowRankImputer`, and as the flags of `rankfold separate`.
    `tol`, `max_iter`, `random_state`, `n_threads` and `device` are as for `robust_pca`.

    Attributes:
        schema_: What each column was taken for.
        components_: Orthonormal rows, the strongest first; `singular_values_` are those of the low-rank part.
        noise_: Each column's standard deviation around the low-rank part.
        n_components_, n_iter_, stop_reason_: How the fit ended.
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        threshold: float = 1.0,
        missing: Codes | Mapping[Hashable, Codes] = None,
        keep: Codes = None,
        use: Names = None,
        ignore: Names = None,
        tol: float | None = None,
        max_iter: int | None = None,
        random_state: int | np.random.Generator | None = 0,
        n_threads: int | None = None,
        device: Any = None,
    ) -> None:
        self.n_components = n_components
        self.threshold = threshold
        self.missing = missing
        self.keep = keep
        self.use = use
        self.ignore = ignore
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
            limits, (values, cells) = auto_limits(self.max_iter, self.tol), self._read(X, reset=True, judged=True)
            self.cleaner_, fit = Cleaner.learn(values, cells, rng, limits, self.n_components, self.threshold)
            delivered(fit)
            # Not `fit.svd()`, which would drop every direction beside a huge mean.
            core = np.linalg.qr(fit.left, mode="r") @ fit.right.T
            _, self.singular_values_, self.components_ = np.linalg.svd(core, full_matrices=False)
        self.noise_ = self.cleaner_.model.noise * self.cleaner_.model.unit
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
        """`X` with each error replaced by its expected value. All else, gaps included, is left as it is."""
        with self._folded(X, judged=True) as (values, cells, rows):
            errors, table = _errors(self.cleaner_.suspects(values, cells, rows)), self._table(X)
            is_blanked = table and (self.missing is not None or table.row_labels is not None)
            given = table.parsed(self.schema_.measured)[0] if table and is_blanked else values
            cleaned: Any = given.astype(_float_type(cells))
            cleaned[errors["row"].copy(), errors["column"].copy()] = errors["expected"].copy()
            return self._like(X, cleaned, errors["column"])

    def suspects(self, X: Any) -> Array:
        """A record for each cell far from the fit: its `row` and `column` in X, and the `reason` that it is kept.

        The reason is "error" where `clean` puts the `expected` number in place of the `value`. `deviations` is value
        minus fit, in deviations of the column's noise.
        """
        with self._folded(X, judged=True) as (values, cells, rows):
            found = self.cleaner_.suspects(values, cells, rows)
        found["column"] = self.schema_.measured[found["column"]]
        return found

    def outliers(self, X: Any) -> scipy.sparse.csr_array:
        """Value minus fit at each error, with a column for each column of measurements."""
        with self._folded(X, judged=True) as (values, cells, rows):
            errors = _errors(self.cleaner_.suspects(values, cells, rows))
        residuals = errors["deviations"] * self.noise_[errors["column"]]
        return scipy.sparse.csr_array((residuals, (errors["row"], errors["column"])), shape=cells.shape)

    def residual_scores(self, X: Any) -> Any:
        """Each row's root-mean-square residual, in deviations of the noise: 1 for a usual row, NaN for an empty one."""
        with self._folded(X) as (_, cells, rows):
            found, spread = self.cleaner_.model.outliers(cells, rows).tocoo(), on_host(rows.spread)
            # A row's other cells count at its robust spread, which is all that is kept of them.
            excess = (found.data / self.noise_[found.col]).clip(-1e150, 1e150) ** 2 - spread[found.row] ** 2
            counts = np.where(cells.counts[0] > 0, cells.counts[0], np.nan)
            return answer_for(X, np.sqrt(spread**2 + np.bincount(found.row, excess, len(counts)) / counts))

    @contextmanager
    def _folded(self, X: Any, judged: bool = False) -> Iterator[tuple[Values, Cells, Folded]]:
        check_is_fitted(self)
        with using_threads(self.n_threads), using_device(self.device, X):
            values, cells = self._read(X, judged=judged)
            yield values, cells, self.cleaner_.model.fold_in(cells)

    def _read(self, X: Any, reset: bool = False, judged: bool = False) -> tuple[Values, Cells]:
        """Where the cells are to be `judged`, a row of totals or averages is blank."""
        if not (is_gpu_array(X) or scipy.sparse.issparse(X)):
            table = checked_table(self, X, reset)
            if reset:
                self.schema_ = find_schema(table, DataSettings.of(self))
            if not len(self.schema_.measured):
                raise InputError(f"The table has no column of measurements. {' '.join(self.schema_.describe())}")
            values = without_summaries(table.row_labels if judged else None, self.schema_.values(table))
            if type(X) is np.ndarray and X.dtype == np.uint8 and np.array_equal(X, values):
                values = X  # an eighth of the memory to read
            return values, as_cells(np.ascontiguousarray(values) if as_frame(X) else values, "X")  # as from a file
        if DataSettings.of(self) != DataSettings():
            raise InputError("missing, keep, use and ignore are for frames and NumPy arrays. Prepare X yourself.")
        if scipy.sparse.issparse(X):
            X = check_array(X, accept_sparse=("csr", "coo"), ensure_all_finite=False)
        else:
            from rankfold.data.entries.gpu.triplets import is_sparse

            if is_sparse(X):
                raise InputError("On a GPU, X must be dense, with NaN in its gaps. robust_pca takes it sparse.")
        cells = as_cells(X, "X")
        validate_data(self, np.empty((0, cells.shape[1])), reset=reset, skip_check_array=True)
        if reset:
            self.schema_ = Schema(tuple(Column(str(at)) for at in range(cells.shape[1])))
        cells = cells.take(1, self.schema_.measured) if self.schema_.left else cells
        return cells.dense() if is_gpu_array(X) else scipy.sparse.csr_array(X)[:, self.schema_.measured], cells

    def _table(self, X: Any) -> Container | None:
        return None if is_gpu_array(X) or scipy.sparse.issparse(X) else checked_table(self, X, False)

    def _like(self, X: Any, values: Any, changed: Array) -> Any:
        if not (table := self._table(X)):
            return answer_for(X, values)
        return table.replaced(self.schema_.measured, on_host(values), np.isin(np.arange(values.shape[1]), changed))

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


def _errors(suspects: Array) -> Array:
    return suspects[suspects["reason"] == Reason.ERROR]


def _float_type(cells: Cells) -> type:
    return np.float32 if cells.dtype == np.float32 else np.float64
