"""Triton kernels on PyTorch tensors. No sum uses atomics, so a run repeats exactly."""
