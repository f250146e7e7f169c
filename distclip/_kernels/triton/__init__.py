"""This is the Triton back end. Only `kernels` imports Triton, and it is loaded on first use."""
