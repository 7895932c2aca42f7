"""PyTorch's own operations, called as its users would, for the audit."""

import torch

VERSION: str = torch.__version__
REFUSALS = (RuntimeError, TypeError)
_FUNCTIONS = ("exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf", "sigmoid", "sqrt", "rsqrt")
OPERATIONS = {
    "sum": lambda x, axis=None: torch.sum(x, dim=axis),
    "mean": lambda x, axis=None: torch.mean(x, dim=axis),
    "var": lambda x, axis=None: torch.var(x, dim=axis, correction=0),
    "norm": lambda x, axis=None: torch.linalg.vector_norm(x, dim=axis),
    "dot": torch.dot,
    "matmul": torch.matmul,
    "cumsum": lambda x: torch.cumsum(x, dim=0),
    "cast": lambda x, dtype: x.to(getattr(torch, dtype)),
    **{f"math.{name}": getattr(torch, name) for name in _FUNCTIONS},
    "softmax": lambda x, axis: torch.softmax(x, axis),
    "log_softmax": lambda x, axis: torch.log_softmax(x, axis),
    "logsumexp": lambda x, axis: torch.logsumexp(x, axis),
}
