"""The private names of torch that interception needs. The tests of `check_outputs` fail if one changes its meaning."""

from functools import cache
from typing import Any

import torch

try:
    from torch._decomp import decomposition_table as DECOMPOSITIONS  # noqa: F401
    from torch.utils._python_dispatch import TorchDispatchMode

    without_function_modes = torch._C.DisableTorchFunction
except (AttributeError, ImportError) as error:
    raise ImportError(
        f"torch {torch.__version__} lacks a name that lastbit needs ({error}); upgrade lastbit, or use torch 2.13"
    ) from error


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the guard would import Dynamo, which is off during interception anyway


@cache
def is_composite(operator: Any) -> bool:
    """Whether torch defines the operator by calls to others, and has no kernel of its own for it."""
    name = operator.name()
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    known = torch._C._dispatch_has_kernel(name)
    return bool(known and has_kernel(name, "CompositeImplicitAutograd") and not has_kernel(name, "CPU"))


def schema(operator: Any) -> Any:
    return operator._schema
