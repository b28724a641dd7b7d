"""What scikit-learn's estimators are given, checked against what they were fitted on."""

from typing import Any

import numpy as np
from sklearn.utils.validation import validate_data

from rankfold.errors import InputError
from rankfold.schema.containers import Container, as_frame


def checked_table(estimator: Any, X: Any, reset: bool) -> Container:
    """A frame or a dense array. Its columns must be those of the last call with `reset`, in the same order."""
    if reset:
        estimator._frame_names = None
    fitted = getattr(estimator, "_frame_names", None)
    if (reset or fitted is not None) and (frame := as_frame(X)):
        if frame.names != fitted:
            validate_data(estimator, X, reset=reset, skip_check_array=True)
            if reset:
                estimator._frame_names = frame.names
            # scikit-learn compares only names that are text, and up to 1.6 only those of pandas.
            elif moved := [now for now, was in zip(frame.names, fitted or [], strict=True) if now != was]:
                raise InputError(f"The column {moved[0]!r} is not where it was in fit. Put the columns in that order.")
        return frame
    if np.ma.isMaskedArray(X):
        X = np.where(np.ma.getmaskarray(X), np.nan, X.data)
    return Container(validate_data(estimator, X, reset=reset, dtype=(np.float64, np.float32), ensure_all_finite=False))
