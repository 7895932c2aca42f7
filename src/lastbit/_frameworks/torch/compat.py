"""Every private name of torch that lastbit uses. Importing this checks that each exists, and a test what each does.

Two more are read from `sys.modules`, by code that must not import torch: Dynamo's frame hook and the tree registry.
The optimizers set a third, `_step_supports_amp_scaling`, without which their test with `GradScaler` fails.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

try:
    from torch._C._dynamo.eval_frame import get_eval_frame_callback  # noqa: F401
    from torch._C._dynamo.guards import TensorGuards
    from torch._subclasses.fake_tensor import is_fake  # noqa: F401
    from torch.utils._pytree import SUPPORTED_NODES  # noqa: F401

    EXTENSION = torch._C.__file__
    AccumulateGrad = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]  # torch's stubs omit it
    below_autograd = torch._C._AutoDispatchBelowAutograd
    without_torch_function = torch._C.DisableTorchFunctionSubclass
    set_forward_mode = forward_ad._set_fwd_grad_enabled
    in_functorch = torch._C._are_functorch_transforms_active
    is_functorch_wrapper = torch._C._functorch.is_functorch_wrapped_tensor
    is_functional = torch._is_functional_tensor
    add_to_each = torch._foreach_add_
    is_view = torch.Tensor._is_view
    is_zero_tensor = torch.Tensor._is_zerotensor
    dispatch_mode_count = torch._C._len_torch_dispatch_stack
    _mode = torch._C._get_dispatch_mode
    _early_mode = torch._ops._get_dispatch_mode_pre_dispatch
    _PROXY, _FAKE, _FUNCTIONAL = (
        getattr(torch._C._TorchDispatchModeKey, key) for key in ("PROXY", "FAKE", "FUNCTIONAL")
    )
    forward_ad._current_level  # noqa: B018
except (AttributeError, ImportError) as error:
    raise ImportError(
        f"torch {torch.__version__} lacks a name that lastbit needs ({error}); upgrade lastbit, or use torch 2.13"
    ) from error


def layout_check(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A function that tells whether as many others have the types, dtypes, devices, shapes, strides and dispatch keys
    of these. It is torch.compile's own check, and holds no tensor. A nested tensor would crash it."""
    sizes: list[Any] = [list(x.shape) for x in tensors]  # torch's stubs declare one level of lists, and it takes two
    strides: list[Any] = [list(x.stride()) for x in tensors]
    return TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def in_forward_mode() -> bool:
    return bool(forward_ad._current_level >= 0)


def in_fake_mode() -> bool:
    return _mode(_FAKE) is not None


def recording() -> bool:
    """Whether torch is writing the operations that run into a graph, which would miss a kernel's work."""
    return (_mode(_PROXY) or _early_mode(_PROXY)) is not None or torch.jit.is_tracing()


def compiling() -> bool:
    """Whether torch is recording the operations that run, or running them on stand-ins. Other modes only watch."""
    return torch.compiler.is_compiling() or recording() or (_mode(_FAKE) or _mode(_FUNCTIONAL)) is not None
