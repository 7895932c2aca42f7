"""Triton kernels. They take addresses and sizes, and know no framework."""
