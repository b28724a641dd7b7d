"""The result of every solve."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import scipy  # loads `sparse` on first use: a short prediction never needs it
from numpy.typing import ArrayLike

from rankfold.base.archive import write_archive
from rankfold.base.arrays import Array, check_memory
from rankfold.base.atomic import PathLike
from rankfold.core.factors import thin_svd
from rankfold.core.likelihoods import LIKELIHOODS, Likelihood
from rankfold.core.loop import HISTORY, Limits, Prior, Solver, StopReason, iterate
from rankfold.core.posterior import Posterior
from rankfold.data.devices import on_gpu, using_device
from rankfold.errors import ConvergenceWarning, InputError, check_level, check_within
from rankfold.kernels.cpu.queries import queried_dots

if TYPE_CHECKING:
    from rankfold.core.array_fit import ArrayFit

Result = TypeVar("Result", "Fit", "ArrayFit")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Solved:
    """How a solve ended."""

    stop_reason: StopReason
    history: Array
    """A record per sweep: `residual` (relative to the data), `width` of the factors, and `seconds` so far."""

    @property
    def n_iter(self) -> int:
        return len(self.history)

    @property
    def converged(self) -> bool:
        return self.stop_reason.converged


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Fit(Solved):
    """A low-rank matrix, kept as `left @ right.conj().T`, with how it was reached and how far to trust it."""

    left: Array
    right: Array
    method: str
    noise: float = 0.0
    """The standard deviation of an observation around the low-rank matrix."""
    counts: tuple[Array, Array] | None = None
    """The observed entries in each row and in each column, when the data were entries."""
    priors: tuple[Prior, Prior] | None = None
    """The distributions of the rows of `left` and of `right`, when the method learned them."""
    likelihood: Likelihood | None = None
    """With one, the factors, `noise`, `rank` and `svd` are of the logit or log of the entries' mean."""
    weight: float = 1.0
    """That of an observation whose standard deviation is `noise`."""
    totals: tuple[Array, Array] | None = None
    """If entries had weights or a likelihood: how many such observations each row's and each column's are worth."""
    scales: tuple[Array, Array] | None = None
    """If noise levels differ: an entry's is `noise` times its row's and its column's scale. `priors` are then of the
    factors divided by the scales."""
    outliers: "scipy.sparse.csr_array | None" = None
    """From `robust_pca`: the gross errors, as data minus fit."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.left), len(self.right)

    @property
    def loss(self) -> str:
        return self.likelihood.name if self.likelihood else "squared"

    @cached_property
    def rank(self) -> int:
        """The numerical rank of the whole estimate, offsets included."""
        finite = np.isfinite(self.left).all() and np.isfinite(self.right).all()
        return len(self.svd()[1]) if finite else self.left.shape[1]

    @cached_property
    def posterior(self) -> Posterior:
        """The uncertainty of the factors, and the factor of a new row."""
        return Posterior(self.left, self.right, self.noise, self.counts, self.priors, self.totals, self.scales)

    def predict(self, rows: ArrayLike, cols: ArrayLike, *, device: Any = None) -> Array:
        """The entries at these positions, which broadcast against each other. Positions on a GPU give a tensor."""
        with using_device(device, rows, cols):
            if on_gpu():
                from rankfold.data.entries.gpu.predictions import predict

                return predict(self, rows, cols)
        i, j = checked_positions({"rows": rows, "cols": cols}, self.shape)
        return self._mean(queried_dots(self.left, self.right, i, j))

    def interval(
        self, rows: ArrayLike, cols: ArrayLike, *, level: float = 0.9, weights: ArrayLike | None = None
    ) -> tuple[Array, Array]:
        """(low, high) for a new observation at each position: noise, and what is not known of its row and column.

        `weights` are those of the observations, which by default are as noisy as the average one that was fitted.
        With the logistic loss, the interval is of the chance of a 1.
        """
        check_level(level)
        if np.iscomplexobj(self.left):
            raise InputError("Intervals need a real matrix, and this fit is complex. Its `noise` gives their scale.")
        i, j = checked_positions({"rows": rows, "cols": cols}, self.shape)
        weights = np.asarray(self.weight if weights is None else weights, float)
        if weights.shape not in ((), i.shape) or not np.all((weights > 0) & (weights < np.inf)):
            raise InputError(f"weights must be finite and above 0: one number, or one for each position, {i.shape}.")
        if self.likelihood:
            products = queried_dots(self.left, self.right, i, j)
            return self.likelihood.interval(products, self.posterior.deviation(i, j, np.inf), level, weights)
        margin = NormalDist().inv_cdf((1 + level) / 2) * self.posterior.deviation(i, j, weights / self.weight)
        centre = self.predict(rows, cols)
        return centre - margin, centre + margin

    def to_dense(self) -> Array:
        n1, n2 = self.shape
        check_memory(n1 * n2 * self.left.itemsize, f"A dense {n1:,} × {n2:,} matrix", "Use predict() or svd().")
        return self._mean(self.left @ self.right.conj().T)

    def svd(self) -> tuple[Array, Array, Array]:
        """(U, s, Vt), with `rank` singular values."""
        is_noisy = self.stop_reason is StopReason.NOISE_FLOOR and self.noise > 0
        return thin_svd(self.left, self.right, self.noise * max(self.shape) ** 0.5 if is_noisy else np.inf)

    def save(self, path: PathLike) -> None:
        """Write a `.npz` that `rankfold.load` reads (docs/formats.md)."""
        write_archive(path, "fit", self.to_arrays())

    def to_arrays(self) -> dict[str, ArrayLike]:
        """The members of the saved file. Models that contain a fit add their own to these."""
        arrays: dict[str, ArrayLike] = {name: getattr(self, name) for name in ("left", "right", "history", "noise")}
        arrays |= {"method": self.method, "stop_reason": self.stop_reason.value}
        for name in _PAIRS:
            arrays |= {f"{side}_{name}": part for side, part in zip(_SIDES, getattr(self, name) or (), strict=False)}
        if self.likelihood:
            arrays |= {"loss": self.loss, "dispersion": self.likelihood.dispersion}
        if self.weight != 1:
            arrays["weight"] = self.weight
        for side, prior in zip(_SIDES, self.priors or (), strict=False):
            arrays |= {f"{side}_prior_mean": prior.mean, f"{side}_prior_covariance": prior.covariance}
        if self.outliers is not None:
            arrays |= {f"outliers_{part}": getattr(self.outliers, part) for part in _CSR_PARTS}
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> "Fit":
        """The inverse of `to_arrays`. Shapes are checked, because kernels index without checks."""
        (n1, width), (n2, _) = arrays["left"].shape, arrays["right"].shape

        def member(name: str, shape: tuple[int, ...], kinds: str = "f") -> Array:
            if arrays[name].shape != shape or arrays[name].dtype.kind not in kinds:
                raise ValueError(f"{name} has the wrong shape or type")
            return arrays[name]

        def prior(side: str) -> Prior:
            return Prior(member(f"{side}_prior_mean", (width,)), member(f"{side}_prior_covariance", (width, width)))

        extras: dict[str, Any] = {}
        for name, kinds in _PAIRS.items():
            if f"row_{name}" in arrays or f"col_{name}" in arrays:
                extras[name] = member(f"row_{name}", (n1,), kinds), member(f"col_{name}", (n2,), kinds)
        if "loss" in arrays:
            extras["likelihood"] = LIKELIHOODS[str(arrays["loss"])](dispersion=float(member("dispersion", ())))
        if "weight" in arrays:
            extras["weight"] = float(member("weight", ()))
        if "row_prior_mean" in arrays:
            extras["priors"] = prior("row"), prior("col")
        positive = np.r_[*extras.get("scales", ()), extras.get("weight", 1)]
        not_negative = np.r_[*extras.get("totals", ()), arrays.get("dispersion", 0)]
        if not (positive.min() > 0 <= not_negative.min() and max(positive.max(), not_negative.max()) < np.inf):
            raise ValueError("a scale, a weight or the dispersion is out of range")
        if "outliers_data" in arrays:
            parts = tuple(arrays[f"outliers_{part}"] for part in _CSR_PARTS)
            extras["outliers"] = scipy.sparse.csr_array(parts, shape=(n1, n2))
            extras["outliers"].check_format()
        return cls(
            left=member("left", (n1, width), "fc"),
            right=member("right", (n2, width), "fc"),
            method=str(arrays["method"]),
            stop_reason=StopReason(str(arrays["stop_reason"])),
            history=arrays["history"].astype(HISTORY, casting="equiv").reshape(-1),
            noise=float(member("noise", ())),
            **extras,
        )

    def _mean(self, products: Array) -> Array:
        return self.likelihood.mean(products) if self.likelihood else products

    def __repr__(self) -> str:
        return (
            f"Fit(shape={self.shape}, rank={self.rank}, method={self.method!r}, "
            f"n_iter={self.n_iter}, stop_reason={self.stop_reason.value!r})"
        )


_SIDES = ("row", "col")
_PAIRS = {"counts": "iu", "totals": "f", "scales": "f"}  # and the kinds of their values
_CSR_PARTS = ("data", "indices", "indptr")


def checked_positions(named: dict[str, ArrayLike], shape: tuple[int, ...]) -> tuple[Array, ...]:
    """An array of integers for each axis, broadcast against the others."""
    given = [np.asarray(index) for index in named.values()]
    for name, index, length in zip(named, given, shape, strict=True):
        if index.size and index.dtype.kind not in "iu":
            raise InputError(f"{name} must be integer positions, not {index.dtype}. Recommender takes raw ids.")
        if index.size:
            check_within(name, index.min(), index.max(), length)
    try:
        return tuple(np.broadcast_arrays(*given))
    except ValueError:
        shapes = " and ".join(str(index.shape) for index in given)
        raise InputError(f"{' and '.join(named)} must pair up; got shapes {shapes}.") from None


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during a solve. `fit` is the estimate after the last whole sweep."""

    def __init__(self, fit: "Fit | ArrayFit") -> None:
        super().__init__(StopReason.INTERRUPTED.advice)
        self.fit = fit


def solve(solver: Solver, limits: Limits, method: str, counts: tuple[Array, Array] | None = None) -> Fit:
    """Run a solver to its end. Amend the result if need be, then hand it to the user through `delivered`."""
    reason, history = iterate(solver, limits)
    return Fit(**solver.estimate()._asdict(), method=method, stop_reason=reason, history=history, counts=counts)


def delivered(fit: Result) -> Result:
    """The last step of every public call, so that no unconverged answer passes in silence."""
    if fit.stop_reason is StopReason.INTERRUPTED:
        raise Interrupted(fit)
    if not fit.converged and fit.stop_reason is not StopReason.CALLBACK:
        warnings.warn(f"Stopped after {fit.n_iter} sweeps. {fit.stop_reason.advice}", ConvergenceWarning, stacklevel=3)
    return fit
