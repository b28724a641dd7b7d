"""What a process pays before any work: imports, the first compilation, and loading what was compiled."""

import os
import tempfile
from pathlib import Path

from harness import best_cost, options, process_cost, table

FIRST_FIT = """
import numpy as np
from rankfold import complete, planted
complete(planted.ratings(900, 500, 50_000, np.random.default_rng(0))).predict(0, 0)
"""


# The floor under a command: its libraries with no rankfold, and no time spent on collecting garbage.
BARE = "import gc; gc.disable(); import {}; gc.freeze()"
ONE_KERNEL = "import numba\nnumba.njit(cache=True)(lambda x: x + 1)(1)\n"


def best(*arguments):
    return best_cost(*arguments, repeats=7)


if __name__ == "__main__":
    options(__doc__)
    row = table("process", "s", "MB")
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["NUMBA_CACHE_DIR"] = os.environ["PYTHONPATH"] = empty_cache
        Path(empty_cache, "one_kernel.py").write_text(ONE_KERNEL)
        costs = {
            "import numpy": best("-c", "import numpy"),
            "import numpy, polars": best("-c", BARE.format("numpy, polars")),
            "Numba and one cached kernel": best("-c", BARE.format("one_kernel")),
            "the same, with polars and scipy.sparse": best("-c", BARE.format("one_kernel, polars, scipy.sparse")),
            "rankfold --help": best("-m", "rankfold", "--help"),
            "first complete, compiling": process_cost("-c", FIRST_FIT),
            "a later one": best("-c", FIRST_FIT),
        }
    for name, (seconds, peak) in costs.items():
        row(name, seconds, peak / 1e6)
