"""What is known of autograd's nodes, by the names of their operators."""

from enum import IntEnum, auto
from functools import cache
from typing import NamedTuple

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ...mode.operators.attention import entry as attention
from ...mode.operators.recurrent import steps
from .. import compat
from ..compat import Node
from .terms import Shape


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


MOVING = _names(
    "Alias Cat Clone ConstantPadNd Flip Neg Permute ReshapeAlias Roll Select Slice Split SplitWithSizes Squeeze Stack "
    "T ToCopy Transpose Tril Triu Unbind UnsafeSplit UnsafeView Unsqueeze View"
)
ADDING = _names("Add MaskedFill Rsub Sub Where")
TILING = _names("Expand Repeat")
SPREADING = TILING | _names("Embedding Gather Index IndexSelect")
BROADCASTING = ADDING | _names(
    "Addcdiv Addcmul Atan2 CopyBackwards Div Hypot Lerp Maximum Minimum Mul Pow PreluKernel Xlogy"
)
LOSSES = _names("BinaryCrossEntropyWithLogits HuberLoss MseLoss SmoothL1Loss")
# These return what an inner backward pass left, or what they were given.
RELAYS = _names("BackwardHookFunction CheckpointFunction RegisterPostBackwardFunction")
# These change where a DTensor's values lie. Terms are made whole, or cut to a shard, only at the parameter.
CONVERSIONS = _names("Redistribute.apply _FromTorchTensor.apply")
# The node of any write into a view. Its first operand is the base, and the others are those of a hidden operator.
IN_VIEW = "CopySlices"
WRITING = frozenset([IN_VIEW, "IndexPut"])
ATTENTION = "Attention"
ATTENTION_MASK = 3
# The names of the mode's own functions, by their modules.
_OF_THE_MODE: dict[str | None, str] = {attention.__name__: ATTENTION, steps.__name__: "a recurrent layer"}


class Layer(NamedTuple):
    """The places of a node's operands.

    Attributes:
        exact: Those whose gradients can stay unrounded.
        weights: Those whose gradients are sums over the examples.
        factors: The two that are multiplied, of which the first usually holds the examples.
        added: One that is broadcast.
    """

    exact: tuple[int, ...]
    weights: tuple[int, ...] = ()
    factors: tuple[int, ...] = ()
    added: int | None = None


_WITH_BIAS = Layer(exact=(1, 2), weights=(1, 2))
LAYERS = {
    "Mm": Layer(exact=(0, 1), weights=(1,), factors=(0, 1)),
    "Addmm": Layer(exact=(0, 1, 2), weights=(2,), factors=(1, 2), added=0),
    "Bmm": Layer(exact=(0, 1), factors=(0, 1)),
    "Baddbmm": Layer(exact=(0, 1, 2), factors=(1, 2), added=0),
    "Mv": Layer(exact=(1,), weights=(1,), factors=(0, 1)),
    "GroupedMm": Layer(exact=(1,), weights=(1,), factors=(0, 1)),
    "Convolution": _WITH_BIAS,
    "NativeBatchNorm": _WITH_BIAS,
    "NativeGroupNorm": _WITH_BIAS,
    "NativeLayerNorm": _WITH_BIAS,
    ATTENTION: Layer(exact=(ATTENTION_MASK,), added=ATTENTION_MASK),
}


class Kind(IntEnum):
    """What a tensor of the forward pass was, from the nearest to a parameter."""

    PARAMETER = auto()  # or a view or cast of one, or its sum with a constant
    SPREAD = auto()  # gathered or expanded from such a tensor
    COMPUTED = auto()  # from parameters and from tensors that may be constants, with no axis for examples
    TILED = auto()  # any other, repeated along a first axis that only its use will show to be the examples' or not
    EXAMPLES = auto()


UNROUNDED = Kind.PARAMETER, Kind.SPREAD


class Edge(NamedTuple):
    """An operand of a node, and the nearest parameter that it depends on."""

    place: int
    node: Node
    output: int
    kind: Kind
    parameter: Tensor

    @property
    def shape(self) -> Shape:
        return compat.result_shapes(self.node)[self.output]


def name_of(node: Node) -> str:
    kind: type = type(node)
    return _name_of_type(kind)


@cache
def _name_of_type(kind: type) -> str:
    if own := _OF_THE_MODE.get(compat.module_of_function(kind)):
        return own
    name = kind.__name__.rstrip("0123456789").removesuffix("Backward")
    is_unknown = issubclass(kind, BackwardCFunction) and name not in RELAYS
    return f"{name}.apply" if is_unknown else name


def count_trained(node: Node) -> int:
    """Of its operands that need a gradient."""
    return sum(parent is not None for parent, _ in node.next_functions)


def may_be_batched(shape: Shape) -> bool:
    """Whether a larger micro-batch might have been broadcast against it."""
    return bool(shape) and shape[0] == 1
