"""Keeps CUDA tensors on the CPU's path, where torch's Python code would send them along another.

With deterministic algorithms, `torch.nn.functional` swaps some operators for decompositions, which round otherwise. The
mode's own entries are deterministic already.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from ...._frameworks.torch import compat as torch_compat
from .. import compat
from ..settings import Patch
from . import compat as private


def _resize_linearly(x: Tensor, *args: Any) -> Tensor:
    return (private.upsample_bilinear2d if x.ndim == 4 else private.upsample_trilinear3d)(x, *args)


_AS_ON_THE_CPU: dict[str, Callable[..., Any]] = {
    private.LINEAR_RESIZE: _resize_linearly,
    private.CUBIC_RESIZE: private.upsample_bicubic2d,
    private.REPLICATE: lambda x, pads: private.pad(x, pads, "replicate", None),
    private.MAX_POOL: private.max_pool3d_with_indices,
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
