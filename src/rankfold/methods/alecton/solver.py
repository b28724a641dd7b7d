"""Alecton (De Sa, Olukotun and Ré 2015): the leading eigenpairs of A from independent samples Ã whose mean is A.

Angular phase: Y ← Y + η Ã Y from a random n × p start, which finds the span Ŷ. Radial phase: R = the mean of ŶᵀÃŶ over
fresh samples. The estimate is Ŷ R Ŷᵀ. Memory is O(np), and an entry sample costs O(p).

Y grows like exp(ηλ₁t) and its columns fall together, so the angular phase runs in stages, each ended by an
orthonormalisation when Y has grown by about e. That leaves the span alone.

With a step size given, this is the published method. Without one, η = 1/√(Σ‖Ãy‖²) over the samples so far, which
needs no eigengap, and Ŷ is an average over the stages, which removes the noise that so slow a decay leaves.
"""

import math
from collections.abc import Iterator

import numpy as np

from rankfold.base.arrays import Array
from rankfold.core.loop import Estimate, Step, StopReason
from rankfold.data.samples import Batch, Entries, Samples
from rankfold.kernels.cpu.lanes import aligned_zeros, padded_width
from rankfold.kernels.cpu.products import paired_dots

RADIAL_SHARE = 0.1
_STAGE_GROWTH = 1.0  # the logarithm of the growth that a stage aims at
_RECENCY = 3  # the average weighs the stage at time t by t ** (_RECENCY - 1)


class Angular:
    """The angular phase, for directions orthogonal to those of `found`, an estimate that is deducted from entries."""

    def __init__(
        self,
        samples: Samples,
        rank: int,
        step_size: float | None,
        rng: np.random.Generator,
        found: tuple[Array, Array] | None = None,
    ) -> None:
        self.samples, self.rank, self.step_size, self.found = samples, rank, step_size, found
        self.layout = samples.layout
        self.factor = aligned_zeros((self.layout.size, padded_width(rank, np.float32)), np.float32)
        self.basis = self._deflated(rng.standard_normal((self.layout.size, rank), np.float32))
        for _ in range(2):  # a nearly square Gaussian matrix is too ill-conditioned for one round
            self.basis = self.basis @ _inverse_root(self.basis)[0].astype(np.float32)
        self.average = self.basis.copy()
        self.core = np.zeros((rank, rank))
        """ŶᵀAŶ, as the growth of Y shows it."""
        self.used, self.energies, self.travelled, self.movement = 0, np.zeros(2), 0.0, 1.0
        self.stage_length = self.layout.size if isinstance(samples.peek(1), Entries) else 2
        self.last_batch: Batch | None = None

    @property
    def step(self) -> float:
        return self.step_size or 1 / math.sqrt(self.energies.max() or math.inf)

    def advance(self, count: int) -> None:
        """Use `count` more samples, or all that are left."""
        end = self.used + count
        while self.used < end and math.isfinite(self.movement) and self.samples.peek(end - self.used):
            self.stage(end - self.used)

    def stage(self, most: int) -> None:
        self.factor[:, : self.rank] = self.basis
        before, time = self.used, 0.0
        for batch in self._take(min(self.stage_length, most)):
            self.energies += batch.energy(self.basis, self.layout)
            batch.add_products(self.factor, self.factor, self.step, self.layout)
            self.used += len(batch.values)
            time += self.step * len(batch.values)
        self.travelled += time
        if time:
            self._orthonormalise(self.used - before, time)

    def _orthonormalise(self, length: int, time: float) -> None:
        grown = self.factor[:, : self.rank]
        if not -1e12 < grown.min() <= grown.max() < 1e12:
            self.movement = math.inf
            return
        grown = self._deflated(grown)
        whitening, growth = _inverse_root(grown)
        overlap = (self.basis.T @ grown).astype(float)
        self.movement = math.sqrt(max(1 - np.sum((overlap @ whitening) ** 2) / self.rank, 0))
        weight = 1 - (1 - length / self.used) ** _RECENCY
        factors, axes = np.linalg.eigh((overlap + overlap.T) / 2)  # on average, exp(time · ŶᵀAŶ)
        self.core += weight * ((axes * np.log(factors.clip(0.01))) @ axes.T / time - self.core)

        u, _, vt = np.linalg.svd(whitening @ (grown.T @ self.average))  # the rotation that best matches the average
        np.matmul(grown, (whitening @ u @ vt).astype(np.float32), out=self.basis)
        self.average *= 0 if self.step_size else 1 / weight - 1
        self.average += self.basis
        self.average *= 1 if self.step_size else weight

        # Directions already found grow too, unseen, until they are projected out.
        rate = max(math.log(growth), time * self.found[1].max() if self.found else 0, 1e-9) / length
        self.stage_length = max(1, int(min(4 * self.stage_length, _STAGE_GROWTH / rate)))

    def span(self) -> Array:
        """Ŷ, in float64."""
        average = self.average.astype(float)
        return average @ _inverse_root(average)[0]

    def radial(self, count: int) -> None:
        """Replace `core` by the mean of ŶᵀÃŶ over `count` fresh samples, if there are so many."""
        span, products, before = self.span(), aligned_zeros(self.factor.shape, np.float32), self.samples.used
        self.factor[:, : self.rank] = span
        gain = self.step or 1.0  # keeps the sums within the range of float32
        total, pending = np.zeros_like(self.core), 0
        for batch in self._take(count):
            batch.add_products(products, self.factor, gain, self.layout)
            pending += len(batch.values)
            if pending > 1000 * self.layout.size:  # and within its precision
                total += span.T @ products[:, : self.rank]
                products[:], pending = 0, 0
        total += span.T @ products[:, : self.rank]
        self.core += ((total + total.T) / (2 * gain) - (self.samples.used - before) * self.core) / count

    def eigenpairs(self) -> tuple[Array, Array]:
        """With those of `found`. Sampling error can make an eigenvalue negative; it is then zero."""
        values, axes = np.linalg.eigh(self.core)
        vectors, values = self.span() @ axes[:, ::-1], values[::-1].clip(0)
        return (np.c_[self.found[0], vectors], np.r_[self.found[1], values]) if self.found else (vectors, values)

    def locked_on(self) -> bool:
        """Whether the leading direction can have outgrown both the random start and the noise of the steps."""
        if not self.energies.max():
            return False
        noise = self.energies.max() / self.used
        leading = np.linalg.eigvalsh(self.core)[-1]
        return bool(leading * self.travelled > math.log(self.layout.size) / 2 and leading > 4 * self.step * noise)

    def _take(self, count: int) -> Iterator[Batch]:
        deducted = self.found and factors(self.samples, *self.found)
        for batch in self.samples.take(count):
            self.last_batch = batch
            if deducted and isinstance(batch, Entries):  # lowers the variance too, which projecting does not
                batch = batch._replace(values=batch.values - paired_dots(*deducted, batch.rows, batch.cols))
            yield batch

    def _deflated(self, columns: Array) -> Array:
        return (columns - self.found[0] @ (self.found[0].T @ columns)).astype(np.float32) if self.found else columns


class Alecton:
    """Both phases, `width` components at a time. A step is a stage. With no `n_samples`, it uses the whole stream."""

    def __init__(
        self,
        samples: Samples,
        rank: int,
        width: int,
        n_samples: int | None,
        step_size: float | None,
        rng: np.random.Generator,
    ) -> None:
        self.samples, self.width, self.step_size, self.rng = samples, width, step_size, rng
        self.rounds_left = rank // width
        share = n_samples // self.rounds_left if n_samples else 2**62
        self.radial_count = math.ceil(RADIAL_SHARE * share)
        self.angular_count = share - self.radial_count
        self.phase = Angular(samples, width, step_size, rng)
        self.locked_on = False

    def step(self) -> Step:
        phase, stop_reason = self.phase, None
        if phase.used < self.angular_count and self.samples.peek(self.angular_count - phase.used):
            phase.stage(self.angular_count - phase.used)
        else:
            phase.radial(self.radial_count)
            self.locked_on |= phase.locked_on()
            self.rounds_left -= 1
            if self.rounds_left and self.samples.peek(1):
                self.phase = Angular(self.samples, self.width, self.step_size, self.rng, phase.eigenpairs())
            else:
                whole = self.locked_on and not self.rounds_left
                stop_reason = StopReason.SAMPLES_USED if whole else StopReason.UNDERDETERMINED
        return Step(phase.movement, self.width + (len(phase.found[1]) if phase.found else 0), stop_reason)

    def estimate(self) -> Estimate:
        phase = self.phase
        left, right = factors(self.samples, *phase.eigenpairs())
        if isinstance(batch := phase.last_batch, Entries) and len(batch.values) >= 100:
            rows, cols, values = (part[: 1 << 14] for part in batch)
            return Estimate(left, right, math.sqrt(np.mean(np.square(values - paired_dots(left, right, rows, cols)))))
        # Each direction is off by the mean of its samples' Ãy, on both sides of the matrix.
        error = 2 * left.shape[1] * phase.energies.max() / max(phase.used, 1) ** 2
        return Estimate(left, right, math.sqrt(error / phase.layout.cells))


def factors(samples: Samples, vectors: Array, values: Array) -> tuple[Array, Array]:
    """Of the sampled matrix. A dilation has eigenvectors (u, v)/√2, so the matrix is twice its upper right block."""
    layout = samples.layout
    factor = vectors * np.sqrt(values if layout.symmetric else 2 * values)
    return factor[: layout.shape[0]], factor[layout.offset :]


def _inverse_root(columns: Array) -> tuple[Array, float]:
    """(YᵀY)^(−1/2), and the largest singular value of Y."""
    values, axes = np.linalg.eigh((columns.T @ columns).astype(float))
    sizes = np.sqrt(values.clip(1e-7 * values[-1] + 1e-30))
    return (axes / sizes) @ axes.T, float(sizes[-1])
