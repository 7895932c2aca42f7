"""The CPU engine: Numba kernels around explicit vector code."""
