"""Finds out whether a loss uses Trainer's count of the step's labels.

Trainer assumes so of any model that takes `**kwargs`. Many of those return a micro-batch's mean all the same, and their
gradients then grow with the number of micro-batches and ranks.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..._tree import leaves

COUNT = "num_items_in_batch"
_TO_PYTHON = Tensor.item, Tensor.tolist, Tensor.__float__, Tensor.__int__


class _Uses(TorchFunctionMode):
    """Follows a tensor through the functions that are called meanwhile."""

    def __init__(self, count: Tensor) -> None:
        super().__init__()
        self._made_from = WeakIdKeyDictionary({count: True})
        self._became_a_number = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if any(isinstance(x, Tensor) and x in self._made_from for _, x in leaves([args, kwargs])):
            self._became_a_number |= function in _TO_PYTHON
            self._made_from.update({x: True for _, x in leaves(result) if isinstance(x, Tensor)})
        return result

    def reach(self, loss: Tensor) -> bool:
        return self._became_a_number or loss in self._made_from


class CountUse:
    """What one model's loss does with the count.

    Attributes:
        is_ignored: None until the first loss has shown it.
    """

    def __init__(self, ranks: int) -> None:
        self.is_ignored: bool | None = None
        self._ranks = ranks

    def loss(self, forward: Callable[..., Tensor], count: Tensor) -> Tensor:
        """A loss that ignores the count is not given it, since Trainer would multiply by the number of ranks."""
        if self.is_ignored is None:
            with _Uses(count) as uses:
                loss = forward(**{COUNT: count})
            self.is_ignored = not uses.reach(loss)
            if not self.is_ignored or self._ranks == 1:
                return loss
        return forward(**{COUNT: None if self.is_ignored else count})
