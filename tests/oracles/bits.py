"""The one comparison of bits."""

import ml_dtypes  # noqa: F401  (names the narrow dtypes for NumPy)
import numpy as np


def as_array(x):
    """Any framework's array as NumPy's, with no code of lastbit's."""
    if not hasattr(x, "untyped_storage"):
        return np.asarray(x)
    import torch

    memory = x.detach().cpu().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    data = memory.as_strided((x.numel(),), (1,)).view(torch.uint8).numpy()
    return data.view(str(x.dtype).removeprefix("torch.")).reshape(x.shape)


def assert_same_bits(actual, expected, inputs=None):
    """One dtype, one shape and the same bits, but any NaN equals any other. `inputs` is only for the message."""
    actual, expected = as_array(actual), as_array(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    a, e = actual.ravel(), expected.ravel()
    with np.errstate(invalid="ignore"):
        wrong = (a.view(f"V{a.itemsize}") != e.view(f"V{e.itemsize}")) & ((a == a) | (e == e))
    if wrong.any():
        i = int(wrong.argmax())
        given = "" if inputs is None else f" for {np.ravel(inputs)[i]!r}"
        raise AssertionError(f"{wrong.sum()} of {wrong.size} differ; element {i} is {a[i]!r}, not {e[i]!r}{given}")
