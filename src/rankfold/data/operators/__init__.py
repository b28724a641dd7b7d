"""Linear measurements of a matrix, for `rankfold.sense`. Subclass `Operator` to add your own."""

from rankfold.data.operators.base import Operator
from rankfold.data.operators.distances import Distances
from rankfold.data.operators.fourier import Fourier
from rankfold.data.operators.hankel import Hankel
from rankfold.data.operators.rank_one import Bilinear, Quadratic
from rankfold.data.operators.stack import Gaussian, Stack

__all__ = ["Bilinear", "Distances", "Fourier", "Gaussian", "Hankel", "Operator", "Quadratic", "Stack"]
