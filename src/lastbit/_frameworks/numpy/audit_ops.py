"""NumPy's own operations, called as its users would, for the audit."""

from contextlib import nullcontext

import numpy as np

VERSION = np.__version__
REFUSALS = (TypeError,)
with_float64 = nullcontext
OPERATIONS = {
    "sum": np.sum,
    "mean": np.mean,
    "var": np.var,
    "norm": np.linalg.norm,
    "dot": np.dot,
    "cumsum": np.cumsum,
    "cast": lambda x, dtype: x.astype(dtype),
}
