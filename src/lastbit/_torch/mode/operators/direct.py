"""For routes with a loop of their own, which runs with the dispatch modes off and so costs little for each step.

There, any of torch's operators that it calls must be exact, or one IEEE operation on every device.
"""

from collections.abc import Hashable, Iterable
from functools import cache, partial

import torch
from torch import Tensor

from ...._engines.cpu.products.panels import MOST_ELEMENTS, Panels
from ...._frameworks.torch import compat as torch_compat
from ...._frameworks.torch import gpu_queue
from ...._frameworks.torch.access import PLAIN, span
from ...._frameworks.torch.dispatch import Plan, plan_for
from ...._operations.products import Product
from ..fusion import Term, fused
from .common import dtype_name, kernel

_LABELS = {2: ("mk", "kn", "mn"), 3: ("bmk", "bkn", "bmn")}


@cache
def _product(dtype: torch.dtype, rank: int) -> Product:
    return Product(dtype_name(dtype), *_LABELS[rank])


def multiply(x: Tensor, y: Tensor) -> Tensor:
    """`mm` or `bmm`, in the dtype of `x`. Unlike theirs, a zero may be −0."""
    return kernel(_product(x.dtype, x.ndim), x, y)


class Repeated:
    """`multiply`, for a loop in which `y` keeps its values. A CPU packs it once, if the same layouts come twice."""

    def __init__(self) -> None:
        self._layouts: Hashable = None
        self._plan: Plan | None = None
        self._y: Tensor | None = None  # so that no other tensor can take its address

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        layouts = x.shape, x.stride(), y.data_ptr(), y.stride()
        if layouts != self._layouts:
            self._layouts = layouts
            self._plan = None
            self._y = y
        elif self._plan is None:
            self._plan = _keeping_panels(x, y)
        out = self._plan.run([x, y]) if self._plan else None
        return multiply(x, y) if out is None else out


def _keeping_panels(x: Tensor, y: Tensor) -> Plan | None:
    if not x.is_cpu or gpu_queue.available("cpu") or y.numel() > MOST_ELEMENTS:
        return None
    plan = plan_for(_product(x.dtype, x.ndim), [x, y])
    return plan and plan._replace(fill=partial(plan.fill, panels=Panels()))


@fused
def total(x: Term) -> Term:
    """The mode's `sum` over the axes in `over=`, which it keeps."""
    return x.sum(x.dtype)


def is_followed(tensors: Iterable[Tensor | None]) -> bool:
    """Whether a transform or a tensor subclass must see each step."""
    if torch_compat.in_functorch() or torch_compat.in_forward_mode():
        return True
    return any(type(x) not in PLAIN for x in tensors if x is not None)


def is_recorded(tensors: Iterable[Tensor | None]) -> bool:
    """Whether autograd needs a node for what is made of these."""
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors if x is not None)


def backward_is_followed(gradients: Iterable[Tensor | None]) -> bool:
    """As `is_followed`, in a backward pass. Autograd follows it for higher derivatives, and may batch its gradients."""
    return torch.is_grad_enabled() or is_followed(()) or not all(span(x) for x in gradients if x is not None)
