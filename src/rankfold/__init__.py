"""Recover a low-rank matrix from missing entries, gross errors, linear measurements or a stream."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rankfold.completion import complete
    from rankfold.eigen import alecton, alecton_horizon, alecton_step_size, rho
    from rankfold.errors import ConvergenceWarning, InputError
    from rankfold.estimators.imputer import LowRankImputer
    from rankfold.estimators.recommender import Recommender
    from rankfold.estimators.robust_pca import RobustPCA
    from rankfold.estimators.streaming_pca import StreamingPCA
    from rankfold.fit import Fit, Interrupted, load
    from rankfold.problems import operators, samplers
    from rankfold.robust import robust_pca
    from rankfold.sensing import sense
    from rankfold.solvers.loop import Progress, StopReason

# Names load on first use: Numba and scikit-learn take seconds to import, and `rankfold --help` needs neither.
_HOMES = {
    "complete": "completion",
    "robust_pca": "robust",
    "sense": "sensing",
    "alecton": "eigen",
    "alecton_step_size": "eigen",
    "alecton_horizon": "eigen",
    "rho": "eigen",
    "Fit": "fit",
    "load": "fit",
    "Interrupted": "fit",
    "Progress": "solvers.loop",
    "StopReason": "solvers.loop",
    "ConvergenceWarning": "errors",
    "InputError": "errors",
    "LowRankImputer": "estimators.imputer",
    "Recommender": "estimators.recommender",
    "RobustPCA": "estimators.robust_pca",
    "StreamingPCA": "estimators.streaming_pca",
}
_MODULES = {"operators": "problems.operators", "samplers": "problems.samplers"}
__all__ = [*_HOMES, *_MODULES]


def __getattr__(name: str) -> object:
    if name in _MODULES:
        return import_module(f".{_MODULES[name]}", __name__)
    if name in _HOMES:
        return getattr(import_module(f".{_HOMES[name]}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
