"""Observed entries in main memory, and the choice between those and a GPU's."""

from rankfold.base.arrays import Array
from rankfold.data.devices import on_gpu
from rankfold.data.entries.backend import Backend, LocalBackend, Recoding
from rankfold.data.entries.grouped import Units
from rankfold.data.entries.least_squares import EntryProblem
from rankfold.data.entries.protocol import ObservedEntries, ResidentEntries
from rankfold.data.entries.sharded import ShardedMatrix
from rankfold.data.entries.triplets import SAMPLE_SIZE, Triplets, as_triplets, one_in
from rankfold.data.entries.weights import digest_of
from rankfold.data.problem import LeastSquares
from rankfold.errors import InputError


def as_entries(X: object, weights: Array | None = None) -> ObservedEntries:
    """On the device in use, from anything that `complete` takes. `weights` are for `Triplets`, and in their order."""
    if isinstance(X, ShardedMatrix):
        if on_gpu():
            raise InputError("Shards are fitted by CPUs. Use the device 'cpu', or read the entries into memory.")
        return X
    if on_gpu():
        from rankfold.data.entries.gpu.observed import GpuEntries

        return GpuEntries(X, weights)
    return HostEntries(X, weights)


class HostEntries(ResidentEntries):
    """A CSR matrix is quickly read again, so its row numbers are not kept through a solve."""

    def __init__(self, X: object, weights: Array | None = None) -> None:
        self.weights = weights
        self._source, self._read = X, [read := as_triplets(X)]
        self.shape, self.itemsize, self.n_entries = read.shape, read.values.itemsize, len(read.values)
        self.sample = read.values[one_in(1 + self.n_entries // SAMPLE_SIZE, self.n_entries)].copy()

    def triplets(self, stride: int = 1) -> Triplets:
        chosen = one_in(stride, self.n_entries)
        if getattr(self._source, "format", None) == "csr":
            return (self._read.pop() if self._read else as_triplets(self._source)).take(chosen)
        return self._read[0].take(chosen)

    def backend(self, units: Units | None = None, recode: Recoding | None = None) -> Backend:
        triplets = self.triplets()
        values, weights = recode(triplets.values, self.weights) if recode else (triplets.values, self.weights)
        return LocalBackend.from_triplets(triplets._replace(values=values), weights, units)

    def least_squares(self, scale: float = 1.0) -> LeastSquares:
        return EntryProblem(self.triplets(), scale)

    def digest(self) -> int:
        return digest_of(self.triplets(), self.weights)
