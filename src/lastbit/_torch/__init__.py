"""What lastbit adds to torch. It stands on the adapter in `_frameworks/torch/`."""

from .._frameworks import torch as _adapter  # noqa: F401  (it refuses a torch that is too old)
