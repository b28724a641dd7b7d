"""Saving the default solver between sweeps, so that a fit which is killed can go on (docs/scale.md).

The state is a few k × k matrices and the two stored factors, wherever the entries are. It is saved only while learned
damping runs; a float64 finish that is cut short is repeated from the last save before it.
"""

import json
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, fields, is_dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from rankfold.base.archive import read_archive, write_archive
from rankfold.base.arrays import Array
from rankfold.base.atomic import PathLike
from rankfold.completion.automatic import Automatic
from rankfold.completion.learned_damping import LearnedDamping
from rankfold.core.fit import Fit, solve
from rankfold.core.loop import HISTORY, Limits, Progress, StopReason, continued
from rankfold.data.entries.protocol import ObservedEntries
from rankfold.errors import InputError

_WORK_PER_SAVE = 20  # seconds of solving for each second of saving
_UNFINISHED = StopReason.INTERRUPTED, StopReason.CALLBACK, StopReason.MAX_ITER
_SIDES = "row", "col"
_NONE = ""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    keep: bool = False
    """Leave the finished fit in the file, for a caller with more to do, instead of removing it."""
    seed: int | None = None
    """The fit's `random_state`, if that was a number."""


def as_checkpoint(given: PathLike | Checkpoint | None, random_state: Any) -> Checkpoint | None:
    if given is None:
        return None
    checkpoint = given if isinstance(given, Checkpoint) else Checkpoint(Path(given))
    if checkpoint.path.exists() and not checkpoint.path.is_file():
        raise InputError(f"Cannot keep a checkpoint in {checkpoint.path}: it is not a file. Name a file.")
    return replace(checkpoint, seed=int(random_state) if isinstance(random_state, Integral) else None)


def solve_resumably(
    build: Callable[[], Automatic],
    limits: Limits,
    checkpoint: Checkpoint,
    data: ObservedEntries,
    rng: np.random.Generator,
    settings: Mapping[str, Any],
) -> Fit:
    """Run the solver from the checkpoint, if there is one. It must have been made with this `data` and `settings`.

    `rng` is the solver's generator, and is left as an unbroken run would leave it.
    """
    origin = origin_of(checkpoint, data, {**settings, "tol": limits.tol})
    history: list[tuple[float, int, float]] = []
    if checkpoint.path.exists():
        with read_archive(checkpoint.path, "checkpoint") as arrays:
            check_origin(checkpoint.path, arrays, origin)
            resumed = None if "stop_reason" in arrays else _restored(build(), _migrated(arrays))
            rng.bit_generator.state = json.loads(str(arrays["generator"]))
            if resumed is None:
                return Fit.from_arrays(arrays)
            solver = resumed
            history = arrays["history"].astype(HISTORY, casting="equiv").tolist()
            arrays.clear()
        logging.getLogger("rankfold").warning("Resuming from %s, after %d sweeps.", checkpoint.path, len(history))
    else:
        solver = build()
    if len(history) >= limits.max_iter:
        ending: dict[str, Any] = {"stop_reason": StopReason.MAX_ITER, "history": np.array(history, HISTORY)}
        return Fit(**solver.estimate()._asdict(), method="auto", counts=solver.counts, **ending)
    spent, due = history[-1][2] if history else 0.0, 0.0

    def write(arrays: Mapping[str, Any]) -> None:
        generator = json.dumps(rng.bit_generator.state, default=np.ndarray.tolist)
        write_archive(checkpoint.path, "checkpoint", {**origin, "generator": generator, **arrays})

    def save() -> None:
        nonlocal due
        began = time.perf_counter()
        write(_state(solver) | {"history": np.array(history, HISTORY)})
        due = time.perf_counter() + _WORK_PER_SAVE * (time.perf_counter() - began)

    def after_sweep(progress: Progress) -> bool | None:
        history.append((progress.residual, progress.width, spent + progress.seconds))
        if solver.resumable and progress.residual >= limits.tol and time.perf_counter() >= due:
            save()
        return limits.callback and limits.callback(replace(progress, n_iter=len(history), seconds=history[-1][2]))

    past = np.array(history, HISTORY)
    with closing(solver):
        fit = solve(solver, replace(limits, max_iter=limits.max_iter - len(past), callback=after_sweep), "auto")
    fit = replace(fit, history=continued(past, fit.history), counts=solver.counts)
    if fit.stop_reason in _UNFINISHED:
        if solver.resumable:
            save()
    elif checkpoint.keep:
        write(fit.to_arrays())
    else:
        checkpoint.path.unlink(missing_ok=True)
    return fit


def _migrated(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Format version 1 had other names for the posteriors and their covariances, and no regressors or counts."""
    renamed = {
        name.replace("_belief.", "_posterior.").replace(".doubt", ".covariance"): arrays[name] for name in arrays
    }
    absent = (f"{side}_posterior.{part}" for side in _SIDES for part in ("moments.crossed", "regression"))
    return dict.fromkeys(absent, np.array(_NONE)) | {"schedule.dispersion": np.array(0.0)} | renamed


def origin_of(checkpoint: Checkpoint, data: ObservedEntries, settings: Mapping[str, Any]) -> dict[str, str]:
    told = json.dumps({**settings, "random_state": checkpoint.seed}, default=float)
    return {"data": f"{data.shape[0]}x{data.shape[1]}:{data.digest():016x}", "settings": told}


def check_origin(path: Path, arrays: Mapping[str, Array], origin: Mapping[str, str]) -> None:
    way_out = "To start afresh, delete it or name another file."
    saved = {"loss": "squared"} | json.loads(str(arrays["settings"]))
    for name, value in json.loads(origin["settings"]).items():
        if saved[name] != value:
            raise InputError(f"The checkpoint {path} was made with {name}={saved[name]}, not {value}. {way_out}")
    if str(arrays["data"]) != origin["data"]:
        raise InputError(f"The checkpoint {path} was made from other data. {way_out}")


def _damping(solver: Automatic) -> LearnedDamping:
    assert isinstance(solver.stage, LearnedDamping)
    return solver.stage


def _state(solver: Automatic) -> dict[str, Any]:
    stage = _damping(solver)
    state: dict[str, Any] = {"seed": stage.seed, "worth_trying": solver.worth_trying}
    state.update(_flattened("schedule", stage.schedule))
    for side, name in enumerate(_SIDES):
        state.update(_flattened(f"{name}_posterior", stage.posteriors[side]))
        state[f"{name}_factor"] = stage.entries.export(side, np.eye(stage.width)).astype(np.float32)
        if stage.likelihood:
            state[f"{name}_totals"] = stage.entries.totals[side]
    return state


def _restored(solver: Automatic, arrays: Mapping[str, Array]) -> Automatic:
    stage = _damping(solver)
    solver.worth_trying, stage.seed = float(arrays["worth_trying"]), int(arrays["seed"])
    stage.schedule = _rebuilt("schedule", stage.schedule, arrays)
    for side, name in enumerate(_SIDES):
        stage.posteriors[side] = _rebuilt(f"{name}_posterior", stage.posteriors[side], arrays)
        if arrays[f"{name}_factor"].shape != (stage.entries.shape[side], stage.width):  # kernels index without checks
            raise ValueError(f"{name}_factor has the wrong shape")
        if stage.likelihood:
            stage.entries.totals[side][:] = arrays[f"{name}_totals"]
        stage.entries.assign(side, arrays[f"{name}_factor"])
    return solver


def _field_names(record: Any) -> list[str]:
    """Of a dataclass or a named tuple; anything else has none."""
    return [field.name for field in fields(record)] if is_dataclass(record) else list(getattr(record, "_fields", ()))


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if not (parts := _field_names(value)):
        yield name, _NONE if value is None else value
    for part in parts:
        yield from _flattened(f"{name}.{part}", getattr(value, part))


def _rebuilt(name: str, like: Any, arrays: Mapping[str, Array]) -> Any:
    if parts := _field_names(like):
        return type(like)(**{part: _rebuilt(f"{name}.{part}", getattr(like, part), arrays) for part in parts})
    if arrays[name].ndim:
        return arrays[name]
    return None if arrays[name].item() == _NONE else arrays[name].item()
