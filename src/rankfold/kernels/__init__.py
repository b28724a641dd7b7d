"""Compiled inner loops. Each has a NumPy counterpart among the tests."""
