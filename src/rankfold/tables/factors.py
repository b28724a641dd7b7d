"""A factor model of a row, with a noise level per column, for tables too wide or too empty for a free covariance.

It is fitted by the solver of `rankfold.complete`, whose sweeps cost the same for a table and for its transpose.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from rankfold.base.arrays import Array
from rankfold.core.factors import matrix_root
from rankfold.core.loop import Estimate
from rankfold.data.entries.triplets import as_triplets
from rankfold.kernels.cpu.products import paired_dots
from rankfold.kernels.threads import map_blocks, slices, using_threads
from rankfold.tables.order import RowOrder
from rankfold.tables.predictor import Prediction

if TYPE_CHECKING:
    from rankfold.completion.learned_damping import LearnedDamping

_MAX_RANK = 120
_ROUND = 6  # sweeps before the noise levels are measured again, and between checks of the error
_SETTLED = 0.004  # the relative gain in a round
_PRIOR_CELLS = 4  # the weight of the common noise level in each column's own
_LEAST_NOISE = 1e-6
_BLOCK_CELLS = 2**17


@dataclass(frozen=True)
class Factors:
    """A row is `mean + noise × (loadings @ z + e)`, with z and e standard normal."""

    mean: Array
    noise: Array
    loadings: Array
    loading_variance: Array
    """The variance of a loading in each direction, given the data."""

    @classmethod
    def of(cls, estimate: Estimate, weights: Array, count: float) -> "Factors":
        """From a fit to columns that were divided by `weights`, and had `count` values each."""
        assert estimate.priors is not None
        (rows, cols), noise = estimate.priors, max(estimate.noise, _LEAST_NOISE)
        root = matrix_root(rows.covariance)
        gram = count * estimate.left.T @ estimate.left / len(estimate.left) / noise**2
        uncertainty = root.T @ np.linalg.solve(np.eye(len(gram)) + cols.covariance @ gram, cols.covariance) @ root
        loading_variance, rotation = np.linalg.eigh(uncertainty / noise**2)
        loadings = estimate.right @ (root @ rotation) / noise
        return cls(weights * (estimate.right @ rows.mean), weights * noise, loadings, loading_variance.clip(0))

    def predict(self, scores: Array, order: RowOrder | None) -> Prediction:
        def moments(gaps: Array, loadings: Array, factors: Array, roots: Array) -> Array:
            spread, noise = loadings @ roots, self.noise[gaps]
            variance = 1 + (factors**2 @ self.loading_variance)[:, None] + np.einsum("rgk,rgk->rg", spread, spread)
            return np.array([self.mean[gaps] + noise * (loadings @ factors[..., None])[..., 0], noise**2 * variance])

        return Prediction(*self._at_gaps(scores, moments, 2))

    def scatter(self, scores: Array, order: RowOrder | None, rng: np.random.Generator) -> Array:
        loading_errors = np.sqrt(self.loading_variance) * rng.standard_normal(self.loadings.shape)

        def errors(gaps: Array, loadings: Array, factors: Array, roots: Array) -> Array:
            drawn = roots @ rng.standard_normal((*factors.shape, 1))
            error = (loadings @ drawn + loading_errors[gaps] @ factors[..., None])[..., 0]
            return self.noise[gaps] * (error + rng.standard_normal(gaps.shape))

        with using_threads(1):  # so that the draws come in one order
            drawn = self._at_gaps(scores, errors, 1)[0]
        return drawn / np.sqrt(self.predict(scores, order).variance)

    def residuals(self, filled: Array) -> Array:
        centred = (filled - self.mean) / self.noise
        precision = self.loadings.T @ self.loadings + np.diag(1 + len(self.mean) * self.loading_variance)
        return (centred - centred @ self.loadings @ np.linalg.solve(precision, self.loadings.T)) * self.noise

    def deviations(self, units: Array) -> Array:
        return np.linalg.svd(self.loadings * (self.noise / units)[:, None], compute_uv=False)

    def _at_gaps(self, scores: Array, rule: Callable[[Array, Array, Array, Array], Array], count: int) -> Array:
        """`count` values for each gap. Rows with equally many gaps go to `rule` together, as the columns of those,
        their loadings, the mean of each row's z, and a root of its covariance."""
        (p, k), missing, gram = self.loadings.shape, np.isnan(scores), self.loadings.T @ self.loadings
        sizes, weighted = missing.sum(1), self.loadings / self.noise[:, None]
        found, firsts = np.empty((count, sizes.sum())), sizes.cumsum() - sizes

        def solve(rows: Array) -> None:
            size, lacks, centred = sizes[rows[0]], missing[rows], scores[rows] - self.mean
            centred.put(cells := np.flatnonzero(lacks), 0)
            loadings = self.loadings.take(gaps := (cells % p).reshape(len(rows), size), 0)
            fewer = loadings if 2 * size < p else self.loadings[np.nonzero(~lacks)[1].reshape(len(rows), p - size)]
            precision = gram - fewer.swapaxes(1, 2) @ fewer if 2 * size < p else fewer.swapaxes(1, 2) @ fewer
            precision += np.diag(1 + (p - size) * self.loading_variance + 1e-14 * gram.trace())
            roots = np.linalg.inv(np.linalg.cholesky(precision).swapaxes(1, 2))
            factors = (roots @ ((centred @ weighted)[:, None] @ roots).swapaxes(1, 2))[..., 0]
            found[:, firsts[rows, None] + np.arange(size)] = rule(gaps, loadings, factors, roots)

        alike = (np.flatnonzero(sizes == size) for size in np.unique(sizes[sizes > 0]))
        most = 1 + 8 * _BLOCK_CELLS // ((p + k) * (k + 1))
        map_blocks(solve, [rows[part] for rows in alike for part in slices(len(rows), most)])
        return found


class FactorTrial:
    """Alternates rounds of sweeps with rescaling each column by its own noise, until `judge` sees no more gain."""

    def __init__(self, scores: Array, judge: Callable[[Array], float], cells: tuple[Array, Array], seed: int) -> None:
        """`judge` is given the predictions at `cells`."""
        self._scores, self._judge, self._cells, self._seed = scores, judge, cells, seed
        self._weights, self._usual_square, self.error = np.ones(scores.shape[1]), np.inf, np.inf
        self._solver, self._n_sweeps = self._start(None), 0
        self._predicted: tuple[int, Prediction] | None = None

    @property
    def model(self) -> Factors:
        count = np.count_nonzero(~np.isnan(self._scores)) / self._scores.shape[1]
        return Factors.of(self._estimate(), self._weights, count)

    @property
    def prediction(self) -> Prediction:
        if not self._predicted or self._predicted[0] != self._n_sweeps:
            self._predicted = self._n_sweeps, self.model.predict(self._scores, None)
        return self._predicted[1]

    def sweeps(self) -> Iterator[None]:
        rescalings = 2
        while True:
            for sweep in range(_ROUND):
                settled = self._step()
                if not sweep and np.isinf(self.error):
                    self.error = self._error()
                yield
            before, self.error = self.error, self._error()
            if rescalings:
                rescalings -= 1
                self._rescale()
            elif settled or self.error >= (1 - _SETTLED) * before:
                return

    def refit(self, scores: Array) -> Iterator[None]:
        self._scores = scores
        self._solver = self._start(self._estimate())
        for _ in range(3):
            self._step()
            yield

    def widened(self, scores: Array) -> Factors:
        """The model of a table with the same rows, of which the trial saw some columns: each is regressed on z."""
        left, right, noise, priors, *_ = self._estimate()
        assert priors is not None
        (n, p), common = scores.shape, max(noise, _LEAST_NOISE) ** 2
        right = right * self._weights[:, None]
        centre = right.mean(0)
        uncertainty = np.linalg.pinv(left.T @ left / common + np.linalg.pinv(priors[1].covariance), hermitian=True)
        root = matrix_root((right - centre).T @ (right - centre) / len(right) + uncertainty)
        inputs, baseline, eye = left @ root, left @ centre, np.eye(len(root))
        squares = (inputs[:, :, None] * inputs[:, None]).reshape(n, -1)

        def regress(cols: slice) -> tuple[Array, Array, Array]:
            seen = ~np.isnan(scores[:, cols].T)
            targets, counts = np.where(seen, scores[:, cols].T - baseline, 0), seen.sum(1)
            grams, rhs = (seen @ squares).reshape(len(seen), *eye.shape), (targets @ inputs)[..., None]
            variances = np.full(len(seen), common)
            for _ in range(2):
                slopes = np.linalg.solve(grams + variances[:, None, None] * eye, rhs)[..., 0]
                misses = (targets - slopes @ inputs.T) * seen
                totals = np.einsum("ji,ji->j", misses, misses)
                variances = common * _noise_weights(totals, counts, self._usual_square) ** 2
            return centre + slopes @ root.T, np.sqrt(variances / common), counts

        blocks = slices(p, max(64, _BLOCK_CELLS // (n + eye.size)))
        right, weights, counts = map(np.concatenate, zip(*map_blocks(regress, blocks), strict=True))
        return Factors.of(Estimate(left, right / weights[:, None], noise, priors), weights, counts.mean())

    def _start(self, start: Estimate | None) -> "LearnedDamping":
        from rankfold.completion.learned_damping import LearnedDamping  # most tables need none of its imports
        from rankfold.data.entries.backend import LocalBackend

        entries = LocalBackend.from_triplets(as_triplets((self._scores / self._weights).astype(np.float32)))
        return LearnedDamping(entries, max_rank=_MAX_RANK, seed=self._seed, start=start)

    def _step(self) -> bool:
        """Whether the solver has settled."""
        self._n_sweeps += 1
        return self._solver.step().stop_reason is not None

    def _estimate(self) -> Estimate:
        return self._solver.estimate()

    def _error(self) -> float:
        estimate = self._estimate()
        return self._judge(paired_dots(estimate.left, estimate.right, *self._cells) * self._weights[self._cells[1]])

    def _rescale(self) -> None:
        estimate = self._estimate()
        right = estimate.right * self._weights[:, None]

        def squares(rows: slice) -> Array:
            return np.nansum((self._scores[rows] - estimate.left[rows] @ right.T) ** 2, 0)

        n, p = self._scores.shape
        totals, counts = np.sum(map_blocks(squares, slices(n, 1 + 2**18 // p)), 0), n - np.isnan(self._scores).sum(0)
        self._usual_square = float(np.median(totals / counts)) + _LEAST_NOISE**2
        weights = _noise_weights(totals, counts, self._usual_square)
        noise = estimate.noise * np.sqrt(np.mean((self._weights / weights) ** 2))
        self._weights = weights
        self._solver = self._start(Estimate(estimate.left, right / weights[:, None], noise))


def _noise_weights(totals: Array, counts: Array, usual: float) -> Array:
    """Each column's noise level as a multiple of the usual one, from the sum of its squared residuals."""
    return np.sqrt((totals / usual + _PRIOR_CELLS) / (counts + _PRIOR_CELLS))
