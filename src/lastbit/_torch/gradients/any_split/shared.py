"""Refuses a trained tensor that is computed once for all the examples, wherever and however it meets them.

Its gradient is a sum over the examples, which autograd rounds before it goes back through the arithmetic.
"""

import math
from typing import NamedTuple

from torch import Tensor

from ...mode.sharing import Use, marked_use
from .. import compat
from ..compat import Node
from . import nodes
from .nodes import UNROUNDED, Edge, Kind
from .refusals import refuse_shared

# These give each element of an operand a gradient from one element of their result, unless they broadcast it.
_ONE_TO_ONE = nodes.BROADCASTING | nodes.LOSSES
_ONLY_MOVING = {"Cat", "Stack", "NllLoss", "NllLoss2D"}
_ANY_AXIS_SUMS = {"Mm", "Addmm", "Mv", "Embedding", "Index", "IndexSelect"}
_WITHOUT_ARITHMETIC = nodes.MOVING | nodes.ADDING | nodes.CONVERSIONS | {"Expand"}


class _Past(NamedTuple):
    """What is known of a node's results.

    Attributes:
        sources: If no example has gone into them, the nodes that first did arithmetic for all the examples at once.
        is_plain: Whether nothing may have repeated them since.
        table: The node that gathered them from a parameter for all the examples, if they have only been moved since.
        meetings: A bit for each meeting of such a table with the examples that they depend on.
    """

    use: Use
    sources: frozenset[Node] = frozenset()
    is_plain: bool = True
    table: Node | None = None
    meetings: int = 0


class _Meeting(NamedTuple):
    bit: int
    name: str
    others: list[tuple[Node, int]]  # the operands beside the table


class _Doubt(NamedTuple):
    """Two meetings of one sort, of which neither depends on the other."""

    bits: int
    name: str
    parameter: Tensor


class _Masking(NamedTuple):
    """The meetings that only an attention's mask depends on, and those that its other operands do."""

    own: int
    earlier: int

    def explains(self, doubt: _Doubt) -> bool:
        """T5 masks one table anew in each layer. The queries show that an earlier mask was for the same examples."""
        return bool(doubt.bits & self.own and doubt.bits & self.earlier)


class SharedTensors:
    """Give it each node of one backward pass, after those that the node hands gradients to, and then call `finish`."""

    def __init__(self) -> None:
        self._pasts: dict[Node, _Past] = {}
        self._have_met: set[Node] = set()
        self._meetings: dict[Node, list[_Meeting]] = {}  # by table
        self._doubts: list[_Doubt] = []
        self._maskings: list[_Masking] = []
        self._next_bit = 1

    def _past(self, edge: Edge) -> _Past:
        return self._pasts.get(edge.node) or _Past(Use.SHARED if edge.kind is Kind.PARAMETER else Use.EXAMPLES)

    def visit(self, node: Node, name: str, edges: list[Edge], kind: Kind) -> None:
        pasts = [self._past(edge) for edge in edges]
        use = marked_use(node) or _presumed_use(kind, pasts)
        if use is not Use.EXAMPLES and not _only_hands_on(name, kind, pasts):
            self._pasts[node] = self._without_examples(node, name, edges, kind, use)
            return
        if name == nodes.ATTENTION:
            self._maskings.append(self._masking(edges))
        meetings = 0
        for past in pasts:
            meetings |= past.meetings
        for edge, past in zip(edges, pasts, strict=True):
            if past.table is not None and name not in nodes.RELAYS:
                meetings |= self._meet_table(node, name, edge, past.table, meetings)
            elif past.use is not Use.EXAMPLES and edge.kind not in UNROUNDED:
                self._meet(node, name, edge, past)
        self._pasts[node] = _Past(Use.EXAMPLES, meetings=meetings)

    def finish(self) -> None:
        for doubt in self._doubts:
            if not any(masking.explains(doubt) for masking in self._maskings):
                refuse_shared(doubt.parameter, f"several calls of {doubt.name}")

    def _without_examples(self, node: Node, name: str, edges: list[Edge], kind: Kind, use: Use) -> _Past:
        pasts = [self._past(edge) for edge in edges]
        if kind in UNROUNDED:
            if kind is Kind.PARAMETER or use is not Use.SHARED:
                return _Past(use)
            return _Past(use, table=(pasts[0].table if name in nodes.MOVING else None) or node)
        sources = frozenset[Node]().union(*(past.sources for past in pasts))
        is_repeated = any(edge.kind not in UNROUNDED and _may_repeat(node, name, edge, edges) for edge in edges)
        if not sources and (use is Use.SHARED or (is_repeated and name in nodes.TILING)):
            sources = frozenset([node])
        is_plain = use is Use.SHARED and not is_repeated and all(past.is_plain for past in pasts)
        return _Past(use, sources, is_plain or not sources)

    def _meet(self, node: Node, name: str, edge: Edge, past: _Past) -> None:
        """A tensor that fits the batch element for element, just once, must hold a copy for each example."""
        is_broadcast = name in _ONE_TO_ONE and _grows(node, edge)
        if not past.sources:
            is_own = not is_broadcast and name not in _ANY_AXIS_SUMS
        else:
            fits = name in _ONLY_MOVING or (name in _ONE_TO_ONE and not is_broadcast)
            is_own = fits and past.is_plain and self._have_met.isdisjoint(past.sources)
            self._have_met |= past.sources
        if not is_own:
            refuse_shared(edge.parameter, name)

    def _meet_table(self, node: Node, name: str, edge: Edge, table: Node, earlier: int) -> int:
        """Uses in one layer after another are each example's own. Like uses side by side are a loop over examples."""
        others = [operand for place, operand in enumerate(node.next_functions) if place != edge.place]
        is_known = all(parent is not None for parent, _ in others)
        meetings = self._meetings.setdefault(table, [])
        bit = self._next_bit
        self._next_bit <<= 1
        for meeting in meetings:
            if meeting.name == name and not meeting.bit & earlier and not (is_known and meeting.others == others):
                self._doubts.append(_Doubt(meeting.bit | bit, name, edge.parameter))
        meetings.append(_Meeting(bit, name, others))
        return bit

    def _masking(self, edges: list[Edge]) -> _Masking:
        in_mask = in_others = 0
        for edge in edges:
            if edge.place == nodes.ATTENTION_MASK:
                in_mask = self._past(edge).meetings
            else:
                in_others |= self._past(edge).meetings
        return _Masking(own=in_mask & ~in_others, earlier=in_others)


def _only_hands_on(name: str, kind: Kind, pasts: list[_Past]) -> bool:
    """Whether it moves or masks a table that came through a relay. Beside one example, that is the example's own."""
    is_relayed = all(past.use is Use.EXAMPLES for past in pasts)
    return is_relayed and kind not in UNROUNDED and name in _WITHOUT_ARITHMETIC


def _presumed_use(kind: Kind, pasts: list[_Past]) -> Use:
    """For a node with no mark. Untrained examples may have gone into it."""
    return max(past.use for past in pasts) if kind in UNROUNDED else Use.EXAMPLES


def _grows(node: Node, edge: Edge) -> bool:
    return math.prod(edge.shape) < math.prod(compat.result_shapes(node)[0])


def _may_repeat(node: Node, name: str, edge: Edge, edges: list[Edge]) -> bool:
    """Whether a node may make several copies of an operand. A layer with a parameter makes more features."""
    is_layer = name in nodes.LAYERS and any(each.kind is Kind.PARAMETER for each in edges)
    return not is_layer and _grows(node, edge)
