"""NumPy's own operations, called as its users would, for the audit."""

from collections.abc import Callable
from typing import Any

import numpy as np

VERSION = np.__version__
REFUSALS = (TypeError,)
OPERATIONS: dict[str, Callable[..., Any]] = {
    "sum": np.sum,
    "mean": np.mean,
    "var": np.var,
    "norm": np.linalg.norm,
    "dot": np.dot,
    "matmul": np.matmul,
    "cumsum": np.cumsum,
    "cast": lambda x, dtype: x.astype(dtype),
    **{f"math.{name}": getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "sqrt")},
    "logsumexp": np.logaddexp.reduce,
}
