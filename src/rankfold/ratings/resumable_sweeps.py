"""The checkpoint of a fit of clicks: the factors of each trial in its search for settings (docs/scale.md).

The search is a function of those, so it is simply run again, and the sweeps that led to them are skipped.
"""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from rankfold.base.archive import read_archive, write_archive
from rankfold.base.atomic import PathLike
from rankfold.completion.checkpoint import Checkpoint, as_checkpoint, check_origin, origin_of
from rankfold.data.entries.observed import as_entries
from rankfold.ratings.faint_sweeps import Factors, FaintSweeps
from rankfold.ratings.interactions import Tuning


def discard(given: PathLike | Checkpoint | None) -> None:
    """Once the search and the fit that follows it have ended by themselves."""
    if (checkpoint := as_checkpoint(given, None)) and not checkpoint.keep:
        checkpoint.path.unlink(missing_ok=True)


class ResumableSweeps(FaintSweeps):
    def __init__(
        self, checkpoint: Checkpoint, settings: Mapping[str, Any], met: object, typical: float, rng: np.random.Generator
    ) -> None:
        super().__init__(met, typical, rng)
        self._path = checkpoint.path
        self._origin = origin_of(checkpoint, as_entries(met), {"loss": "clicks", **settings})
        self._done, self._residuals, self._trials = 0, list[float](), dict[int, Factors]()
        if self._path.exists():
            with read_archive(self._path, "checkpoint") as arrays:
                check_origin(self._path, arrays, self._origin)
                self._residuals = arrays["residuals"].tolist()
                for done in arrays["trials"].tolist():
                    left, right = self._trials[done] = arrays[f"row_factor.{done}"], arrays[f"col_factor.{done}"]
                    if (len(left), len(right)) != self.entries.shape or left.shape[1] != right.shape[1]:
                        raise ValueError("a factor has the wrong shape")  # kernels index without checks
            logging.getLogger("rankfold").warning(
                "Resuming from %s, after %d sweeps.", self._path, len(self._residuals)
            )

    def sweep(self, tuning: Tuning) -> float:
        self._done += 1
        if self._done > len(self._residuals):
            self._residuals.append(super().sweep(tuning))
        elif self._done in self._trials:
            self.load(self._trials[self._done])
            self.is_warm = True
        return self._residuals[self._done - 1]

    def factors(self) -> Factors:
        factors = super().factors()
        if self._done == len(self._residuals) and self._done not in self._trials:
            self._trials[self._done] = factors
            members: dict[str, Any] = {"residuals": self._residuals, "trials": list(self._trials)}
            for done, (left, right) in self._trials.items():
                members |= {f"row_factor.{done}": left, f"col_factor.{done}": right}
            write_archive(self._path, "checkpoint", self._origin | members)
        return factors
