"""Kernels on plain local tensors. Every fast path of the package is in this layer."""
