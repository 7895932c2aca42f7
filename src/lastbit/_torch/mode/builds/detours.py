"""Keeps CUDA tensors on the CPU's path, where torch's Python code would send them along another.

With deterministic algorithms, `torch.nn.functional` swaps some operators for decompositions, which round otherwise. The
mode's own entries are deterministic already.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...._frameworks.torch import compat as torch_compat
from .. import compat
from ..settings import Patch
from . import compat as private

_CUBIC_SLOPE = -0.75


def _resize_linearly(x: Tensor, *args: Any) -> Tensor:
    return (private.upsample_bilinear2d if x.ndim == 4 else private.upsample_trilinear3d)(x, *args)


def _cubic_weights(fraction: Tensor) -> tuple[Tensor, ...]:
    """Those of four neighbours in `grid_sample`. Autograd adds up their gradients in the order of these steps."""
    near = torch.stack([fraction, 1.0 - fraction])
    far = torch.stack([fraction + 1.0, 2.0 - fraction])
    outer = private.outer_cubic_weight(far, _CUBIC_SLOPE)
    inner = private.inner_cubic_weight(near, _CUBIC_SLOPE)
    first, last = outer.unbind()
    return first, *inner.unbind(), last


_AS_ON_THE_CPU: dict[str, Callable[..., Any]] = {
    private.LINEAR_RESIZE: _resize_linearly,
    private.CUBIC_RESIZE: private.upsample_bicubic2d,
    private.REPLICATE: lambda x, pads: private.pad(x, pads, "replicate", None),
    private.MAX_POOL: private.max_pool3d_with_indices,
    private.CUBIC_WEIGHTS: _cubic_weights,
}


def _in_the_mode(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    """Other threads keep torch's function. So does a tracer, which calls it to take the operator apart."""

    def run(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        chosen = ours if compat.current_block() and not (x.is_meta or torch_compat.compiling()) else theirs
        return chosen(x, *args, **kwargs)

    return run


# A version of torch that lacks one of the functions takes no such detour.
WHILE_ON = [
    Patch(private.decompositions, name, partial(_in_the_mode, function))
    for name, function in _AS_ON_THE_CPU.items()
    if hasattr(private.decompositions, name)
]
