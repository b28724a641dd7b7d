"""Recover a low-rank matrix from missing entries, gross errors, linear measurements or a stream."""

from importlib import import_module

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
