"""How long each command's first run spends compiling, from an empty cache."""

import os
import subprocess
import sys
import tempfile
from contextlib import chdir

import numpy as np
import pandas as pd
from harness import options, table

from rankfold import planted

COMMANDS = [
    "fill numbers.csv -o out.csv",
    "fill mixed.csv -o out.csv",
    "fill cube.npy -o out.npy",
    "fit clicks.csv -o clicks.npz",
    "fit ratings.csv -o model.npz --memory 1GB",
    "fit ratings.csv -o model.npz",
    "recommend model.npz -o out.csv",
    "evaluate ratings.csv",
    "separate numbers.csv",
    "track numbers.csv -o tracked.csv",
    "sense a.npy y.npy -o out.npy",
    "demo",
]
# Processor time while any thread holds or awaits Numba's compiler lock.
CLOCKED = """
import atexit, sys, time
from numba.core import event
class Clock(event.Listener):
    depth = seconds = 0
    def on_start(self, _):
        self.seconds -= 0 if self.depth else time.process_time()
        self.depth += 1
    def on_end(self, _):
        self.depth -= 1
        self.seconds += 0 if self.depth else time.process_time()
event.register("numba:compiler_lock", clock := Clock())
atexit.register(lambda: print(clock.seconds))
from rankfold.cli.app import main
main()
"""


def write_inputs(rng):
    numbers = pd.DataFrame(100 * planted.low_rank((600, 12), 3, 2, rng) + 0.1 * rng.standard_normal((600, 12)))
    numbers = numbers.add_prefix("x").round(3)
    mixed = numbers.assign(curve=(numbers.x0 * numbers.x1).round(3), side=np.where(numbers.x2 > 0, "left", "right"))
    for name, frame in {"numbers": numbers, "mixed": mixed}.items():
        frame.mask(rng.random(frame.shape) < 0.1).to_csv(f"{name}.csv", index=False)
    cube = planted.low_rank((30, 400), 3, 2, rng).reshape(30, 20, 20) + 1e-3 * rng.standard_normal((30, 20, 20))
    np.save("cube.npy", np.where(rng.random(cube.shape) < 0.3, np.nan, cube))
    known = planted.ratings(3000, 1500, 200_000, rng)
    log = pd.DataFrame({"user": known.row, "item": known.col, "rating": known.data.round().clip(1, 5)})
    log.to_csv("ratings.csv", index=False)
    log[["user", "item"]].to_csv("clicks.csv", index=False)
    stack = rng.standard_normal((300, 12, 12))
    np.save("a.npy", stack)
    np.save("y.npy", np.tensordot(stack, planted.low_rank((12, 12), 2, 2, rng)))


def compile_seconds(command):
    with tempfile.TemporaryDirectory() as empty:
        arguments = [sys.executable, "-c", CLOCKED, *command.split()]
        run = subprocess.run(arguments, env=os.environ | {"NUMBA_CACHE_DIR": empty}, capture_output=True, text=True)
    if run.returncode:
        raise RuntimeError(run.stderr)
    return float(run.stdout.split()[-1])


if __name__ == "__main__":
    data = options(__doc__).data
    commands = COMMANDS + ([f"separate {data.resolve() / 'video/escalator.avi'} -o ."] if data else [])
    row = table("command", "compiling, s")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_inputs(np.random.default_rng(0))
        for command in commands:
            row(command, compile_seconds(command))
