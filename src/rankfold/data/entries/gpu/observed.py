"""`ResidentEntries` on a GPU."""

from rankfold.base.arrays import Array
from rankfold.data.entries.backend import Recoding
from rankfold.data.entries.gpu.backend import GpuBackend
from rankfold.data.entries.gpu.least_squares import GpuEntryProblem
from rankfold.data.entries.gpu.triplets import as_gpu_triplets
from rankfold.data.entries.grouped import Units
from rankfold.data.entries.protocol import ResidentEntries
from rankfold.data.entries.triplets import SAMPLE_SIZE, Triplets, one_in
from rankfold.data.entries.weights import digest_of
from rankfold.kernels.cpu.digest import DIGEST_RANGE
from rankfold.kernels.gpu.array import unwrapped, wrapped
from rankfold.kernels.gpu.runtime import download, upload
from rankfold.kernels.threads import slices

_DIGEST_CHUNK = 1 << 22


class GpuEntries(ResidentEntries):
    def __init__(self, X: object, weights: Array | None = None, name: str = "X") -> None:
        self.weights = weights
        self._read = read = as_gpu_triplets(X, name)
        self.shape, self.itemsize, self.n_entries = read.shape, read.values.itemsize, len(read.values)
        self.sample = self.triplets(1 + self.n_entries // SAMPLE_SIZE).values.copy()

    def triplets(self, stride: int = 1) -> Triplets:
        return self._fetch(one_in(stride, self.n_entries))

    def backend(self, units: Units | None = None, recode: Recoding | None = None) -> GpuBackend:
        values, weights = self._read.values, None if self.weights is None else upload(self.weights)
        if recode:
            values, weights = unwrapped(recode(*wrapped((values, weights))))
        return GpuBackend(self._read._replace(values=values), weights, units)

    def least_squares(self, scale: float = 1.0) -> GpuEntryProblem:
        return GpuEntryProblem(self._read, scale)

    def digest(self) -> int:
        def digest(chunk: slice) -> int:
            return digest_of(self._fetch(chunk), None if self.weights is None else self.weights[chunk])

        return sum(map(digest, slices(self.n_entries, _DIGEST_CHUNK))) % DIGEST_RANGE

    def _fetch(self, chosen: Array | slice) -> Triplets:
        chosen = unwrapped(chosen)
        rows, cols, values = (download(part[chosen]) for part in self._read[:3])
        return Triplets(rows, cols, values, self.shape)
