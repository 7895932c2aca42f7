"""Finds the outermost method of a module that this thread is running. Hooks would see only `__call__`."""

import inspect
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from types import CodeType, FrameType

from torch import Tensor
from torch.nn import Module, Sequential

from ... import _tree
from . import compat
from .reach_compat import is_in_backward_pass

_OF_OTHER_CLASSES: set[CodeType] = set()


@dataclass
class ModelCall:
    module: Module
    frame: FrameType

    @cached_property
    def _arguments(self) -> list[object]:
        found = inspect.getargvalues(self.frame)
        names = [*found.args[1:], found.varargs, found.keywords]
        return [leaf for _, leaf in _tree.leaves([found.locals.get(name) for name in names if name])]

    @property
    def takes_only_tensors(self) -> bool:
        """Whether no example can have come in any other form."""
        values = [x for x in self._arguments if x is not None and not isinstance(x, bool)]
        return bool(values) and all(isinstance(x, Tensor) for x in values) and not is_in_backward_pass()

    @property
    def is_one_step(self) -> bool:
        """Whether it may be just a part of the model: a plain layer, or what a checkpoint runs again."""
        return isinstance(self.module, Sequential) or not any(self.module.children()) or is_in_backward_pass()

    def takes(self, x: Tensor) -> bool:
        return _is_among(x, self._arguments)

    def holds(self, x: Tensor) -> bool:
        """As a buffer or an attribute, at any depth."""
        return any(_is_among(x, [*each.buffers(False), *vars(each).values()]) for each in self.module.modules())


def _is_among(x: Tensor, values: Iterable[object]) -> bool:
    memory = compat.memory_of(x)
    return any(isinstance(value, Tensor) and compat.memory_of(value) is memory for value in values)


def outermost_call() -> ModelCall | None:
    methods = []
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",) and frame.f_code not in _OF_OTHER_CLASSES:
            methods.append(frame)
        frame = frame.f_back
    for frame in reversed(methods):
        owner = frame.f_locals.get("self")
        if isinstance(owner, Module):
            return ModelCall(owner, frame)
        _OF_OTHER_CLASSES.add(frame.f_code)
    return None
