"""Keeps transformers' `tp_plan` on DTensors, where it would leave them and add up the ranks' rounded parts.

A style that cannot be kept so is refused. The changes stay for good, and do nothing outside the mode.
"""

import inspect
import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

from .. import compat
from ..settings import Changes, Patch

_STYLES = "transformers.distributed.tensor_parallel"
_ADVICE = 'give those layers "colwise", "rowwise" or no style in the tp_plan'
_CHANGES = Changes()


def _refusing(styles: str, backward_only: bool, method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def refuse_in_the_mode(*args: Any, **kwargs: Any) -> Any:
        is_split = any(isinstance(x, DeviceMesh | ProcessGroup) and x.size() > 1 for x in args)
        if is_split and compat.current_block() and (torch.is_grad_enabled() or not backward_only):
            _refuse(styles)
        return method(*args, **kwargs)

    return refuse_in_the_mode


def _refuse(styles: str) -> None:
    compat.current_mode().visits.report(f"transformers' sum of each rank's rounded part, under {styles}", _ADVICE)


def _never_local(is_local: Callable[[Any, nn.Module], bool]) -> Callable[[Any, nn.Module], bool]:
    """Without gradients, a row-parallel layer multiplies its own part and calls `all_reduce`."""

    @wraps(is_local)
    def is_local_outside_the_mode(style: Any, module: nn.Module) -> bool:
        if compat.current_block() is None:
            return is_local(style, module)
        if is_quantized := getattr(module, "_hf_quantized_needs_local_tp", False):
            _refuse('"rowwise" with quantized weights')
        return bool(is_quantized)

    return is_local_outside_the_mode


class _OnLocalHeads:
    """A replicated layer, such as Qwen3's `q_norm`, to which each rank gives its own heads.

    transformers adds up the ranks' gradients of its weights, in a hook. In the mode the layer takes the heads of all
    ranks as one DTensor instead, and needs no hook.
    """

    def __init__(self, module: nn.Module, key: int) -> None:
        self._module = module
        self._add_their_hooks = module._forward_pre_hooks.pop(key)
        theirs = inspect.getclosurevars(self._add_their_hooks).nonlocals
        self._hooked: dict[str, Any] = theirs["is_already_hooked"]
        self._their_hook = theirs["_all_reduce_grad"]
        self._mesh = inspect.getclosurevars(self._their_hook).nonlocals["mesh"]
        self._forward = module.forward
        module.forward = self._run

    def _drop_their_hooks(self) -> None:
        while self._hooked:
            hooks = self._hooked.popitem()[1]._post_accumulate_grad_hooks
            for key in [key for key, hook in hooks.items() if hook is self._their_hook]:
                del hooks[key]

    def _run(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if compat.current_block() is None or not torch.is_grad_enabled():
            self._add_their_hooks(self._module, ())
            return self._forward(x, *args, **kwargs)
        self._drop_their_hooks()
        own: dict[str, Any] = self._module._parameters
        before = dict(own)
        try:
            own.update({name: DTensor.from_local(w, self._mesh) for name, w in before.items() if w is not None})
            tensors = map(self._side_by_side, [x, *args])
            return self._forward(*tensors, **kwargs).redistribute(placements=[Shard(0)]).to_local().squeeze(0)
        finally:
            own.update(before)

    def _side_by_side(self, x: Any) -> Any:
        return DTensor.from_local(x.unsqueeze(0), self._mesh, [Shard(0)]) if isinstance(x, Tensor) else x


def _finding_layers(call: Callable[..., Any]) -> Callable[..., Any]:
    """A model may have been loaded before the mode began, so its layers are found when it runs."""

    def call_with_layers_found(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if getattr(model, "_tp_size", None) and compat.current_block():
            for module in model.modules():
                for key, hook in list(module._forward_pre_hooks.items()):
                    if getattr(hook, "__qualname__", "").startswith("ReplicatedWithGradAllReduce."):
                        _OnLocalHeads(module, key)
        return call(model, *args, **kwargs)

    return call_with_layers_found


def adapt() -> None:
    """Make the changes, if transformers has been imported since the last call and ranks have been started."""
    if _CHANGES or "transformers.modeling_utils" not in sys.modules or not torch.distributed.is_initialized():
        return
    if (styles := sys.modules.get(_STYLES)) is None:
        return
    sums = sys.modules["transformers.distributed.parallel_utils"]
    before, after = "transform_inputs_pre_forward", "transform_output_post_forward"
    of_gradients = '"unit_colwise", "mla_kv_a_proj", parallel experts or quantized weights, with gradients on'
    _CHANGES.extend(
        [
            Patch(styles.RowwiseParallel, "should_use_local_tensors", _never_local),
            Patch(sys.modules["transformers.modeling_utils"].PreTrainedModel, "__call__", _finding_layers),
            Patch(styles.AllReduceParallel, after, partial(_refusing, '"all_reduce"', False)),
            Patch(styles.PackedColwiseParallel, before, partial(_refusing, '"packed_colwise" with gradients on', True)),
            Patch(sums._AllReduceForward, "forward", partial(_refusing, "parallel experts", False)),
            Patch(sums._AllReduceBackward, "forward", partial(_refusing, of_gradients, False)),
        ]
    )
    _CHANGES.set(True)


class _AtEntry:
    def make(self) -> None:
        adapt()

    def undo(self) -> None:
        """The changes stay."""


WHILE_ON = [_AtEntry()]
