"""The errors of `split="any"`, which name a parameter as its model does."""

import gc
from typing import NoReturn

import torch
from torch import Tensor

from ..accumulator import Accumulator

OR_FIXED = 'or use split="fixed"'


def _path_to(parameter: Tensor) -> str | None:
    """A parameter does not know its model, so look at every module. The outermost gives the longest name."""
    modules = [x for x in gc.get_objects() if issubclass(type(x), torch.nn.Module) and "_modules" in vars(x)]
    inner = {id(child) for module in modules for child in module.children()}
    outermost = (module for module in modules if id(module) not in inner)
    names = [name for module in outermost for name, x in module.named_parameters() if x is parameter]
    return max(names, key=len, default=None)


def describe(parameter: Tensor) -> str:
    accumulator = Accumulator.find(parameter)
    name = accumulator.name if accumulator else "a parameter"
    path = _path_to(parameter)
    return f"{name} ({path or f'of shape {tuple(parameter.shape)}'})"


def refuse(parameter: Tensor, route: str) -> NoReturn:
    raise RuntimeError(
        f'with split="any", the gradient of {describe(parameter)} {route}; hand the parameter straight to a layer or a '
        f"broadcast, freeze it, {OR_FIXED}"
    )


def refuse_shared(parameter: Tensor, meeting: str) -> NoReturn:
    raise RuntimeError(
        f'with split="any", the gradient of {describe(parameter)} would be rounded for each micro-batch: a tensor is '
        f"computed from it once for all the examples, and meets them in {meeting}; expand that tensor's input to the "
        f"batch first, freeze the parameter, {OR_FIXED}"
    )


def refuse_write(parameter: Tensor) -> NoReturn:
    raise RuntimeError(
        f'with split="any", a hook has written to one micro-batch\'s gradient of {describe(parameter)}; '
        f"change .grad after the last backward pass, {OR_FIXED}"
    )


def rounded_in(node: str) -> str:
    return f"passes through {node}, which rounds it for each micro-batch"


def summed_in(node: str) -> str:
    return f"is summed over each micro-batch in {node}, and rounded before it goes on"
