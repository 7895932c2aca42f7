"""A reader and a writer for each format of tensor file.

- safetensors needs no framework, even for bfloat16, float8 and packed float4. Float6 is refused.
- `.npy` and `.npz` may be in Fortran order, big-endian or compressed. A `.npy` file's array is named `arr_0`. Object
  arrays are refused.
- In a PyTorch file, nested keys are joined with dots, and a bare tensor is `arr_0`. A NumPy array counts as a tensor,
  and `cast` makes it one if NumPy lacks the new dtype.
- PyTorch files are loaded with `weights_only=True`, which here also admits NumPy's scalars and arrays, `Namespace`,
  paths and dates. Other pickled objects are refused, and so is pickle protocol 4 or 5, which torch can't read that way.
  Sparse and quantized tensors can't be read, but once excluded they are copied, like float6, to a file of the same
  format.

Tensors are read a piece at a time. A Fortran-order or transposed array of over 32 MiB is reordered through a temporary
file of its size, in `TMPDIR`. Reading a PyTorch file in the format from before 1.6, and writing any PyTorch file, hold
that file in memory.
"""
