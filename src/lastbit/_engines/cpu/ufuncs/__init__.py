"""Inner loops for NumPy's ufuncs: C functions, which need neither Python nor the GIL. Importing this loads no Numba."""
