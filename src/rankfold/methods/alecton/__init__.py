"""Alecton: leading eigenpairs from a stream of samples."""
