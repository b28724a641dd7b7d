"""Recover a low-rank matrix from missing entries, gross errors, linear measurements or a stream."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rankfold.completion.call import complete
    from rankfold.core.array_fit import ArrayFit
    from rankfold.core.fit import Fit, Interrupted
    from rankfold.core.loop import Progress, StopReason
    from rankfold.core.saved import load
    from rankfold.data import operators, samplers
    from rankfold.errors import ConvergenceWarning, InputError
    from rankfold.methods.alecton.call import alecton, alecton_horizon, alecton_step_size, rho
    from rankfold.ratings.estimator import Recommender, evaluate
    from rankfold.robust.call import robust_pca
    from rankfold.robust.estimator import RobustPCA
    from rankfold.sensing.call import sense
    from rankfold.streaming.estimator import StreamingPCA
    from rankfold.tables.estimator import LowRankImputer
    from rankfold.tables.pooling import pool

# Names load on first use: Numba and scikit-learn take seconds to import, and `rankfold --help` needs neither.
_HOMES = {
    "complete": "completion.call",
    "robust_pca": "robust.call",
    "sense": "sensing.call",
    "alecton": "methods.alecton.call",
    "alecton_step_size": "methods.alecton.call",
    "alecton_horizon": "methods.alecton.call",
    "rho": "methods.alecton.call",
    "Fit": "core.fit",
    "ArrayFit": "core.array_fit",
    "load": "core.saved",
    "Interrupted": "core.fit",
    "Progress": "core.loop",
    "StopReason": "core.loop",
    "ConvergenceWarning": "errors",
    "InputError": "errors",
    "LowRankImputer": "tables.estimator",
    "pool": "tables.pooling",
    "Recommender": "ratings.estimator",
    "evaluate": "ratings.estimator",
    "RobustPCA": "robust.estimator",
    "StreamingPCA": "streaming.estimator",
}
_MODULES = {"operators": "data.operators", "samplers": "data.samplers"}
__all__ = [*_HOMES, *_MODULES]


def __getattr__(name: str) -> object:
    if name in _MODULES:
        return import_module(f".{_MODULES[name]}", __name__)
    if name in _HOMES:
        return getattr(import_module(f".{_HOMES[name]}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
