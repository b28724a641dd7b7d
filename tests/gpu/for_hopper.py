"""Compile, for an H100, whatever the passes launch, and print what each binary is like as JSON. No GPU is needed.

Run as a script, since a process has either the interpreter or the compiler. Launches go through Triton's own
handling of arguments, but nothing runs.
"""

import json
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import scipy.sparse
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from rankfold.data.cells.gpu import as_gpu_cells
from rankfold.data.cells.gpu_refit import Visit
from rankfold.data.entries.backend import HalfSweep
from rankfold.data.entries.gpu.backend import GpuBackend
from rankfold.data.entries.gpu.least_squares import GpuEntryProblem, padded_factor
from rankfold.data.entries.gpu.triplets import as_gpu_triplets
from rankfold.kernels.gpu import narrow, products, runtime
from rankfold.kernels.gpu.tukey import Task


class Hopper:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


def described(binary):
    tools = triton.knobs.nvidia
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(binary.asm["cubin"])
        usage = subprocess.check_output([tools.cuobjdump.path, "-res-usage", path], text=True)
        is_hot = binary.name in ("_gradient", "_curvature", "_narrow")  # the rest are not worth the time to disassemble
        assembly = subprocess.check_output([tools.nvdisasm.path, "-c", path], text=True) if is_hot else ""
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    order = "".join(code[0] for code in re.findall(r"LDG\.E\.128|[FD]FMA|[FD]MUL", assembly))
    return {
        "name": binary.name,
        "registers": registers,
        "stack": stack,
        "shared": binary.metadata.shared,
        "wide_loads_in_flight": max(map(len, re.findall("L+", order)), default=0),
        "wide_loads": assembly.count("LDG.E.128"),
        "atomics": bool(re.search(r"\b(atom|red)\.", binary.asm["ptx"])),
        "tf32": "tf32" in binary.asm["ptx"],
    }


def launch_everything():
    rng = np.random.default_rng(0)
    long_rows, short_rows = (as_gpu_triplets(rng.random(shape)) for shape in ((96, 80), (1, 3)))
    unweighted = [(long_rows, 64, None), (long_rows, 32, None), (long_rows, 200, None), (short_rows, 3, None)]
    for triplets, width, weights in [*unweighted, (long_rows, 64, long_rows.values)]:
        entries, identity = GpuBackend(triplets, weights), np.eye(width)
        for side, length in enumerate(triplets.shape):
            entries.assign(side, np.ones((length, width)))
        entries.improve(0, HalfSweep(identity, identity, identity, identity[:3], np.float64(0.5), 1.0))
    for triplets, width in ((long_rows, 40), (short_rows, 1)):
        problem, factors = GpuEntryProblem(triplets), [np.ones((length, width)) for length in triplets.shape]
        problem.gradient(*factors), problem.along(*factors, *factors), problem.misfit(*factors)
        products.paired_dots(*map(padded_factor, factors), triplets.rows[:1], triplets.cols[:1].long())
    frames, narrow.LARGE = rng.random((256, 512)), 2
    for matrix, axis, rank, probes, dtype in (
        (frames.astype(np.float32), 0, 3, 0, torch.float32),
        (frames.astype(np.float32), 1, 3, 0, torch.float32),
        (frames.astype(np.uint8), 1, 0, 3, torch.float32),
        (frames[:1, :1], 0, 0, 0, torch.float32),
        (frames[:99, :299], 0, 7, 0, torch.float64),
        (frames.astype(np.float32), 1, 10, 0, torch.float32),
        (frames.astype(np.float32), 1, 8, 8, torch.float32),
        (frames.astype(np.uint8), 1, 16, 0, torch.float32),
        (frames[:1, :1], 0, 32, 16, torch.float64),
        (scipy.sparse.coo_array(frames), 0, 8, 8, torch.float32),
        (scipy.sparse.coo_array(frames[:, :3]), 0, 2, 3, torch.float64),
    ):
        cells = as_gpu_cells(matrix)
        lengths = cells.shape[axis], cells.shape[1 - axis]
        line_gain, place_gain = (runtime.zeros(length, dtype=dtype) for length in lengths)
        task, own = Task(line_gain, place_gain, place_gain.expand(rank + probes, -1), dtype), line_gain.expand(rank, -1)
        for direction in (None, own):
            cells._read(axis, Visit(task, own, line_gain == 0, direction))


def main():
    binaries, run = {}, JITFunction.run

    def compile_only(self, *arguments, warmup, **options):
        binary = run(self, *arguments, warmup=True, **options)
        width = next((value for name, value in zip(self.arg_names, arguments, strict=True) if name == "WIDTH"), None)
        if binary.hash not in binaries:
            binaries[binary.hash] = described(binary) | {"width": width}

    driver.set_active(Hopper())
    JITFunction.run, runtime.INTERPRETED = compile_only, True  # which puts tensors in main memory
    with np.errstate(all="ignore"):
        launch_everything()
    print(json.dumps(list(binaries.values())))  # noqa: T201


if __name__ == "__main__":
    main()
