"""The list that `rankfold compile` builds must keep up with the kernels. If these fail, run `make signatures`."""

import subprocess
import sys
from pathlib import Path

from support.signatures import kernels

from rankfold.kernels.cpu.signatures import listed

# In a process of its own, where no other test has called a kernel.
DEFAULT_CALLS = """
import numpy as np
import rankfold as rf
from rankfold.kernels.cpu.signatures import listed
from support.signatures import kernels

rng = np.random.default_rng(0)
table = rng.normal(size=(200, 3)) @ rng.normal(size=(3, 30)) + 0.1 * rng.normal(size=(200, 30))
gappy = np.where(rng.random(table.shape) < 0.2, np.nan, table)
rf.complete(gappy)
rf.robust_pca(table)
rf.LowRankImputer().fit_transform(gappy)
rf.StreamingPCA(3).fit(table)
rf.Recommender().fit(np.argwhere(table > 1)).recommend(7)

ready = set(listed())
for name, kernel in kernels().items():
    for signature in kernel.signatures:
        print("listed" if (kernel, signature) in ready else f"{name}{signature}")
"""


def test_every_kernel_is_listed_with_its_number_of_arguments():
    counts = {(kernel, len(signature)) for kernel, signature in listed()}
    assert counts == {(kernel, kernel.py_func.__code__.co_argcount) for kernel in kernels().values()}


def test_default_calls_use_only_listed_signatures():
    tests = Path(__file__).parents[1]
    run = subprocess.run([sys.executable, "-c", DEFAULT_CALLS], cwd=tests, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert set(run.stdout.splitlines()) == {"listed"}
