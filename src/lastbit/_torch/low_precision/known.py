"""The optimizers whose steps are known, and what each can do without. Any other gets all its parameters, in float32.

State *bears* 16 bits if rounding it at random leaves the steps right on average. Averages and sums of gradients, or of
their squares, do. A difference of two close ones does not, nor a running maximum of one, which keeps the noise's peaks.
"""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple


class Traits(NamedTuple):
    """What `low_precision` may do to an optimizer. The defaults are right for any.

    Attributes:
        separable: A parameter's step depends on no other parameter.
        elementwise: An element's step depends on no other element.
        bears_16_bits: Its state does, unless the setting named by `unless` is on.
    """

    separable: bool = False
    elementwise: bool = False
    bears_16_bits: bool = False
    unless: str | None = None

    def state_dtype(self, group: Mapping[str, Any]) -> str:
        """The narrowest that is safe for this parameter group."""
        needs_more = self.unless is not None and group.get(self.unless)
        return "bfloat16" if self.bears_16_bits and not needs_more else "float32"


_BY_ELEMENT = Traits(separable=True, elementwise=True, bears_16_bits=True)
_BY_TENSOR = Traits(separable=True, bears_16_bits=True)

KNOWN = {
    "torch.optim.ASGD": _BY_ELEMENT._replace(bears_16_bits=False),  # its result is an average that it keeps as state
    "torch.optim.Adadelta": _BY_ELEMENT,
    "torch.optim.Adafactor": _BY_TENSOR,
    "torch.optim.Adagrad": _BY_ELEMENT,
    "torch.optim.Adam": _BY_ELEMENT._replace(unless="amsgrad"),
    "torch.optim.AdamW": _BY_ELEMENT._replace(unless="amsgrad"),
    "torch.optim.Adamax": _BY_ELEMENT,  # its maximum decays, and is of the gradients, which have no noise
    "torch.optim.Muon": _BY_TENSOR,
    "torch.optim.NAdam": _BY_ELEMENT,
    "torch.optim.RAdam": _BY_ELEMENT,
    "torch.optim.RMSprop": _BY_ELEMENT._replace(unless="centered"),
    "torch.optim.Rprop": _BY_ELEMENT,
    "torch.optim.SGD": _BY_ELEMENT,
    "torch.optim.SparseAdam": _BY_TENSOR,
    "transformers.optimization.Adafactor": _BY_TENSOR,
}
UNKNOWN = Traits()


def traits_of(optimizer: object) -> Traits:
    """A subclass may change the step in any way, so only these very classes are known."""
    for path, traits in KNOWN.items():
        module, _, name = path.rpartition(".")
        if type(optimizer) is getattr(sys.modules.get(module), name, None):
            return traits
    return UNKNOWN
