"""Linear measurements of a matrix, for `rankfold.sense`. Subclass `Operator` to add your own."""

from rankfold.problems.operators.base import Operator
from rankfold.problems.operators.distances import Distances
from rankfold.problems.operators.fourier import Fourier
from rankfold.problems.operators.hankel import Hankel
from rankfold.problems.operators.rank_one import Bilinear, Quadratic
from rankfold.problems.operators.stack import Gaussian, Stack

__all__ = ["Bilinear", "Distances", "Fourier", "Gaussian", "Hankel", "Operator", "Quadratic", "Stack"]
