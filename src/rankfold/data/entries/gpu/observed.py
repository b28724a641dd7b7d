"""`ResidentEntries` on a GPU."""

from rankfold.data.entries.gpu.backend import GpuBackend
from rankfold.data.entries.gpu.least_squares import GpuEntryProblem
from rankfold.data.entries.gpu.triplets import as_gpu_triplets
from rankfold.data.entries.triplets import SAMPLE_SIZE, Triplets
from rankfold.kernels.cpu.digest import DIGEST_RANGE, digest_entries
from rankfold.kernels.gpu.runtime import download
from rankfold.kernels.threads import slices

_DIGEST_CHUNK = 1 << 22


class GpuEntries:
    def __init__(self, X: object) -> None:
        self._read = read = as_gpu_triplets(X)
        self.shape, self.itemsize, self.n_entries = read.shape, read.values.itemsize, len(read.values)
        self.sample = download(read.values[:: 1 + self.n_entries // SAMPLE_SIZE]).copy()

    def triplets(self, stride: int = 1) -> Triplets:
        return self._fetch(slice(None, None, stride))

    def backend(self) -> GpuBackend:
        return GpuBackend(self._read)

    def least_squares(self, scale: float = 1.0) -> GpuEntryProblem:
        return GpuEntryProblem(self._read, scale)

    def digest(self) -> int:
        chunks = map(self._fetch, slices(self.n_entries, _DIGEST_CHUNK))
        return sum(int(digest_entries(*chunk[:3], 0, 0)) for chunk in chunks) % DIGEST_RANGE

    def _fetch(self, chosen: slice) -> Triplets:
        rows, cols, values = (download(part[chosen]) for part in self._read[:3])
        return Triplets(rows, cols, values, self.shape)
