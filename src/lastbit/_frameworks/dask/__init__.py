"""Dask arrays, which stay lazy."""
