"""Numba kernels. Each has a NumPy counterpart among the tests."""
