"""What `tests/robust/test_robust.py` asks of robust PCA, asked of it on a GPU."""

import pytest
from robust import test_robust

pytestmark = pytest.mark.usefixtures("gpu", "quick_kernels")

OF_THE_CPU = {
    "test_threads_change_nothing",
    "test_no_dense_copy",
    "test_quantiles_are_those_of_numpy",
    "test_scikit_learn_contract",
}
globals().update(
    (name, test) for name, test in vars(test_robust).items() if name.startswith("test_") and name not in OF_THE_CPU
)
