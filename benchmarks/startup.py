"""What a process pays before any work: imports, the first compilation, and loading what was compiled."""

import os
import tempfile

from harness import options, process_cost, table

FIRST_FIT = """
import numpy as np
from rankfold import complete, planted
complete(planted.ratings(900, 500, 50_000, np.random.default_rng(0))).predict(0, 0)
"""


def best(*arguments):
    return min(process_cost(*arguments) for _ in range(7))


if __name__ == "__main__":
    options(__doc__)
    row = table("process", "s", "MB")
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["NUMBA_CACHE_DIR"] = empty_cache
        costs = {
            "import numpy": best("-c", "import numpy"),
            "rankfold --help": best("-m", "rankfold", "--help"),
            "first complete, compiling": process_cost("-c", FIRST_FIT),
            "a later one": best("-c", FIRST_FIT),
        }
    for name, (seconds, peak) in costs.items():
        row(name, seconds, peak / 1e6)
