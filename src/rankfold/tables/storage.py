"""A `TableModel` as named arrays, for an archive with no pickle. One of them is JSON that says how they nest."""

import json
from collections.abc import Mapping
from dataclasses import fields, is_dataclass

import numpy as np

from rankfold.base.arrays import Array
from rankfold.core.loop import StopReason
from rankfold.schema.limits import Fences
from rankfold.tables.blend import Blend
from rankfold.tables.calibration import Calibration
from rankfold.tables.censoring import Floors
from rankfold.tables.columns import ColumnStatistics, Scale
from rankfold.tables.cycles import Cycles
from rankfold.tables.drift import Drift
from rankfold.tables.encoding import Encoding
from rankfold.tables.ensemble import Ensemble
from rankfold.tables.factors import Factors
from rankfold.tables.forest import Forest
from rankfold.tables.gaussian import GaussianModel
from rankfold.tables.learned import Learned
from rankfold.tables.levels import Levels
from rankfold.tables.mixture import Mixture
from rankfold.tables.model import TableModel
from rankfold.tables.valid import ValidValues
from rankfold.tables.validation import Errors, Validation

_PREFIX = "model."
_PARTS = (
    Blend, Calibration, ColumnStatistics, Cycles, Drift, Encoding, Ensemble, Errors, Factors, Fences, Floors, Forest,
    GaussianModel, Learned, Levels, Mixture, Scale, TableModel, Validation, ValidValues,
)  # fmt: skip
_BY_NAME: dict[str, type] = {part.__name__: part for part in _PARTS}  # all that a file can have built


def to_arrays(model: TableModel) -> dict[str, Array]:
    arrays: dict[int, tuple[str, Array]] = {}  # by identity, since parts share arrays

    def outline(part: object) -> object:
        if isinstance(part, np.ndarray):
            return {"array": arrays.setdefault(id(part), (f"{_PREFIX}{len(arrays)}", part))[0]}
        if isinstance(part, _PARTS):
            names = [each.name for each in fields(part) if each.init] if is_dataclass(part) else part._fields
            return {"class": type(part).__name__, "fields": {name: outline(getattr(part, name)) for name in names}}
        if isinstance(part, StopReason):
            return {"stop_reason": part.value}
        if isinstance(part, dict):
            return {"pairs": [[key, outline(value)] for key, value in part.items()]}
        if isinstance(part, list):
            return [outline(each) for each in part]
        return part.item() if isinstance(part, np.generic) else part

    text = json.dumps(outline(model))
    return {f"{_PREFIX}outline": np.frombuffer(text.encode(), np.uint8), **dict(arrays.values())}


def from_arrays(arrays: Mapping[str, Array]) -> TableModel:
    """Other members are ignored. Damage raises the errors that `read_archive` reports."""

    def built(part: object) -> object:
        match part:
            case {"array": name}:
                return arrays[name]
            case {"class": name, "fields": dict(given)}:
                return _BY_NAME[name](**{field: built(value) for field, value in given.items()})
            case {"stop_reason": value}:
                return StopReason(value)
            case {"pairs": pairs}:
                return {key: built(value) for key, value in pairs}
            case list():
                return [built(each) for each in part]
        return part

    model = built(json.loads(arrays[f"{_PREFIX}outline"].tobytes()))
    if not isinstance(model, TableModel):
        raise ValueError("it holds no model of a table")
    return model
