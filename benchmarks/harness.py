"""What every benchmark shares: the clock, the memory gauge, the options and the table."""

import argparse
import os
import platform
import subprocess
import sys
import time
from pathlib import Path


def options(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, help="folder of public data sets; without it, planted data only")
    parser.add_argument("--full", action="store_true", help="include the largest cases")
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    return parser.parse_args()


def timed(work, repeats=3):
    """The best of several runs in seconds, and the last result."""
    seconds = []
    for _ in range(repeats):
        began = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - began)
    return min(seconds), result


# A child's peak starts from its parent's size, so a small process stands between this one and the one measured.
_GAUGE = """
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def process_cost(*arguments):
    """Seconds and peak resident bytes of `python ARGUMENTS`."""
    run = subprocess.run([sys.executable, "-c", _GAUGE, sys.executable, *map(str, arguments)], capture_output=True)
    if run.returncode:
        raise RuntimeError(run.stderr.decode())
    seconds, peak = run.stdout.split()
    return float(seconds), int(peak) * (1 if sys.platform == "darwin" else 1024)


def best_cost(*arguments, repeats=3):
    """The least `process_cost`. A long run is not repeated: neither noise nor compiling adds much to it."""
    first = process_cost(*arguments)
    return min([first, *(process_cost(*arguments) for _ in range(repeats - 1) if first[0] < 6)])


def table(*headings):
    """Start a Markdown table, and return the function that prints a row of it."""

    def row(*cells):
        print(
            "|", " | ".join(f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True
        )

    print()
    row(*headings)
    row(*["---"] * len(headings))
    return row
