import numpy as np
import scipy.signal


def planted_table(n, p, rank=2, noise=0.3, seed=0):
    rng = np.random.default_rng(seed)
    return rng.standard_normal((n, rank)) @ rng.standard_normal((rank, p)) + noise * rng.standard_normal((n, p))


def planted_series(n, p, persistence=0.95, seed=0):
    """The factors and the noise are both AR(1) processes."""
    return scipy.signal.lfilter([np.sqrt(1 - persistence**2)], [1, -persistence], planted_table(n, p, seed=seed), 0)


def hide(truth, share=0.2, run=1, seed=1):
    n, p = truth.shape
    hidden = np.random.default_rng(seed).random((n // run + 1, p)) < share
    return np.where(hidden.repeat(run, 0)[:n], np.nan, truth)


def rms(x):
    return float(np.sqrt(np.mean(np.square(x))))
