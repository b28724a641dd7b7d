"""Every benchmark that needs no GPU or cluster, each in a process of its own: `python benchmarks`."""

import subprocess
import sys
from pathlib import Path

from harness import options

PARTS = [
    "startup",
    "first_run",
    "completion",
    "arrays",
    "varpro",
    "tables",
    "mixed_tables",
    "files",
    "large_tables",
    "recommender",
    "clicks",
    "robust",
    "sensing",
    "streaming",
]

options(__doc__)
failed = []
for part in PARTS:
    print(f"\n# {part}\n", flush=True)
    if subprocess.run([sys.executable, Path(__file__).with_name(f"{part}.py"), *sys.argv[1:]]).returncode:
        failed.append(part)
sys.exit(f"Failed: {', '.join(failed)}. Has benchmarks/install-peers been run?" if failed else 0)
