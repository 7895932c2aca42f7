"""A formula's graph: element-wise steps, correctly rounded functions and exact sums.

Each step rounds once, and nothing is ever rearranged, so the graph alone says which bits the formula gives. All inputs
broadcast together. Some of their axes may be summed, the same ones for every sum. A row is what one sum takes in.
"""

from collections.abc import Iterable
from typing import NamedTuple

FLOAT32, FLOAT64, BOOL = "float32", "float64", "bool"
NARROW = ("bfloat16", "float16")
"""Values of these dtypes are held as float32, and a step on them gives a float32."""
DTYPES = (BOOL, *NARROW, FLOAT32, FLOAT64)

# The steps, with what `detail` holds:
#   input     a tensor's elements                             which tensor
#   number    a float64 that may change from call to call     which number
#   constant                                                  its `float.hex`
#   convert   the nearest value of the node's dtype
#   function  correctly rounded                               its name in `functions.rules.RULES`
#   lookup    a table's entry for a 16-bit input's code       which tensor, and which table (tables.py)
#   where                                                     RARE, if its condition seldom holds
#   unless    its second operand, in doubt where the first holds
#   neg, abs, and those below
RARE = "rare"
ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "truediv": "/"}
COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
LOGIC = {"and_": "&", "or_": "|", "invert": "~"}
REDUCTIONS = ("sum", "mean", "max")
"""Of a row, rounded once to the node's dtype. A zero is +0, and NaN is the largest value."""


class Node(NamedTuple):
    """One step. Its operands are the numbers of earlier nodes."""

    step: str
    dtype: str
    operands: tuple[int, ...] = ()
    detail: int | str | tuple[int, int] | None = None


class Graph(NamedTuple):
    """Its `repr` says all about it, so it can name a compiled kernel.

    Attributes:
        inputs: The dtype of each tensor.
        numbers: How many numbers it takes.
    """

    inputs: tuple[str, ...]
    numbers: int
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    def needed_by(self, targets: Iterable[int], through_reductions: bool = True) -> list[int]:
        """Some nodes and all that they are made from, in order."""
        found = set(targets)
        for number in reversed(range(len(self.nodes))):
            node = self.nodes[number]
            if number in found and (through_reductions or node.step not in REDUCTIONS):
                found.update(node.operands)
        return sorted(found)

    def pruned(self) -> "Graph":
        """Without the nodes that no output needs."""
        new_numbers = {old: new for new, old in enumerate(self.needed_by(self.outputs))}
        kept = (self.nodes[old] for old in new_numbers)
        nodes = tuple(node._replace(operands=tuple(new_numbers[n] for n in node.operands)) for node in kept)
        return self._replace(nodes=nodes, outputs=tuple(new_numbers[n] for n in self.outputs))

    def without_rare(self) -> "Graph":
        """For an engine that has its doubts redone: each rare case becomes a doubt."""
        nodes = tuple(
            Node("unless", node.dtype, node.operands[::2]) if node.detail == RARE else node for node in self.nodes
        )
        return self._replace(nodes=nodes).pruned()

    def by_element(self) -> list[bool]:
        """For each node, whether it has a value for each element. Otherwise it has one for each row."""
        flags: list[bool] = []
        for node in self.nodes:
            inherits = node.step not in REDUCTIONS and any(flags[n] for n in node.operands)
            flags.append(inherits or node.step in ("input", "lookup"))
        return flags

    def passes(self) -> list["Pass"]:
        """The fewest walks along a row that give all the reductions, and all the outputs that are by element."""
        waits: list[int] = []  # how many passes must end before each node is known
        for node in self.nodes:
            waits.append(max((waits[n] for n in node.operands), default=0) + (node.step in REDUCTIONS))
        by_element = self.by_element()
        reductions = [n for n, node in enumerate(self.nodes) if node.step in REDUCTIONS]
        written = [(slot, waits[n]) for slot, n in enumerate(self.outputs) if by_element[n]]
        found = [
            Pass([n for n in reductions if waits[n] == turn + 1], [slot for slot, wait in written if wait == turn])
            for turn in range(max(waits) + 1)
        ]
        return [each for each in found if each.reductions or each.outputs]

    @property
    def reduces(self) -> bool:
        return any(node.step in REDUCTIONS for node in self.nodes)

    @property
    def compiles(self) -> bool:
        """Whether the engines have a kernel for it. In float64 they have no reduction, and no function but sqrt."""
        hard = [node for node in self.nodes if node.step in ("function", *REDUCTIONS) and node.detail != "sqrt"]
        return all(self.nodes[node.operands[0]].dtype != FLOAT64 for node in hard)


class Pass(NamedTuple):
    """The nodes that one walk along a row reduces, and the places in `Graph.outputs` of those that it writes."""

    reductions: list[int]
    outputs: list[int]


def working(dtype: str) -> str:
    """The dtype in which values of this one are held."""
    return FLOAT32 if dtype in NARROW else dtype
