"""Losses other than the square, for which the low-rank matrix is the logit or the log of the entries' mean.

Called on values and predictions, a likelihood gives the working values and weights of a least-squares problem with
the same gradient, as in iteratively reweighted least squares. That is all the half-sweep knows of it, on any device.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import scipy

from rankfold.base.arrays import Array, DeviceArray

_LARGEST = 40.0  # logit or log, so that weights and their sums fit in float32
_LONGEST_STEP = 8.0  # of a working value from its logit


@dataclass(frozen=True)
class Logistic:
    """Each entry is 1 with the chance expit(`centre` + prediction). The weight of a share is its trials."""

    name: ClassVar[str] = "logistic"
    limits: ClassVar[tuple[float, float]] = 0.0, 1.0
    takes: ClassVar[str] = "0 and 1, or shares between them"
    centre: float = 0.0
    dispersion: float = 0.0
    """Always zero."""

    def __call__(self, values: DeviceArray, predictions: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
        odds = np.exp((predictions + self.centre).clip(-_LARGEST, _LARGEST))
        against = 1 / (1 + odds)
        scores = (values - (1 - values) * odds) * against
        # Newton's weight would send the working value of a confident mistake off to infinity.
        weights = np.maximum(odds * against * against, abs(scores) / _LONGEST_STEP)
        return predictions + scores / weights, weights

    @classmethod
    def around(cls, values: Array) -> "Logistic":
        return cls(float(np.log((values.sum(dtype=float) + 0.5) / ((1 - values).sum(dtype=float) + 0.5))))

    def flattening(self, variance: Any) -> Any:
        """How many times nearer zero the logit of the expected chance is, if the true logit has this variance."""
        return np.sqrt(1 + np.pi / 8 * variance)

    def mean(self, logits: DeviceArray) -> DeviceArray:
        return 1 / (1 + np.exp(-logits.clip(-_LARGEST, _LARGEST)))

    def interval(self, logits: Array, deviations: Array, level: float, weights: Array) -> tuple[Array, Array]:
        """Of the chance, since one of a new entry would nearly always run from 0 to 1.

        Fitted logits are those of the expected chance, and so nearer zero than the true ones by as much as they are
        uncertain. The gain that undoes this is the probit approximation's, with the variance doubled as measured.
        """
        margin, gain = scipy.special.ndtri((1 + level) / 2) * deviations, self.flattening(2 * deviations**2)
        low, high = np.minimum(gain * (logits - margin), logits), np.maximum(gain * (logits + margin), logits)
        return self.mean(low), self.mean(high)


@dataclass(frozen=True)
class Poisson:
    """Each entry is a count of mean μ = exp(`centre` + prediction), and variance μ + `dispersion` μ².

    Real counts vary more than Poisson's law allows, and without the dispersion the rank would grow to explain that.
    """

    name: ClassVar[str] = "poisson"
    limits: ClassVar[tuple[float, float]] = 0.0, 1e15
    takes: ClassVar[str] = "counts from 0 to 1e15"
    centre: float = 0.0
    dispersion: float = 0.0

    def __call__(self, values: DeviceArray, predictions: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
        # The working value is the count's own log, which Newton's would overshoot without bound. A zero has no log,
        # and stands for half a count, or for Newton's step if that goes further.
        means = self.mean(predictions + self.centre)
        steps = np.log(np.maximum(values, np.minimum(means / np.e, 0.5)) / means)
        is_close = abs(steps) < 0.01
        weights = np.where(is_close, (values + means) / 2, (values - means) / np.where(is_close, 1.0, steps))
        return predictions + steps, weights / (1 + self.dispersion * means)

    @classmethod
    def around(cls, values: Array) -> "Poisson":
        """With all the values's spread put down to dispersion, which falls as the fit explains it."""
        logs = np.log(values + 0.5, dtype=float)
        mean = (values.sum(dtype=float) + 0.5) / len(values)
        return cls(float(min(np.log(mean), logs.mean())), float(logs.var() / 2))

    def flattening(self, variance: float) -> float:
        """An unknown part of the log only shifts that of the expected count."""
        return 1.0

    def mean(self, logs: DeviceArray) -> DeviceArray:
        return np.exp(logs.clip(-_LARGEST, _LARGEST))

    def dispersion_shown(self, values: Array, weights: Array, logs: Array, deviations: Array) -> float:
        """One step of Fisher scoring on fitted entries, each predicted as if it had been left out.

        What the fit does not know of a new entry's log adds to the dispersion, as it does in `interval`.
        """
        counts, fitted = weights * values, weights * self.mean(logs)
        pulls = deviations**2 * (counts - fitted) / (1 + self.dispersion / weights * fitted)
        means = weights * self.mean(logs - pulls.clip(-3 * deviations, 3 * deviations))
        total = (self.dispersion / weights + deviations**2).clip(1e-6)
        slopes = scipy.special.digamma(1 / total) - scipy.special.digamma(counts + 1 / total) + np.log1p(total * means)
        scores = slopes / total**2 + (counts - means) / (total * (1 + total * means))
        information = np.sum((means / (1 + total * means) / weights) ** 2) / 2
        return self.dispersion + float(np.sum(scores / weights) / (information + 1))

    def interval(self, logs: Array, deviations: Array, level: float, weights: Array) -> tuple[Array, Array]:
        """Of a new count: the negative binomial whose dispersion includes what is not known of the mean."""
        from scipy.stats import nbinom  # slow to import

        means = self.mean(logs)
        size = 1 / (self.dispersion / weights + deviations**2).clip(1e-9)
        low, high = (nbinom.ppf((1 + sign * level) / 2, size, size / (size + weights * means)) for sign in (-1, 1))
        return np.minimum(low / weights, means), np.maximum(high / weights, means)


Likelihood = Logistic | Poisson
LIKELIHOODS: dict[str, type[Likelihood]] = {Logistic.name: Logistic, Poisson.name: Poisson}
