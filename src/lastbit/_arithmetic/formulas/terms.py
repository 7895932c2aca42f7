"""Traces a formula, which is a Python function of `Term`s, into a graph.

Terms act as tensors do in the reproducible mode, but for one thing: a step on 16-bit values gives a float32, and only
`to` rounds to 16 bits. Numbers act as Python's: among themselves they are float64, and beside a tensor they are first
rounded to its dtype.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from ..functions.rules import RULES
from .graph import BOOL, DTYPES, FLOAT32, FLOAT64, NARROW, RARE, Graph, Node, working

Operand: TypeAlias = "Term | float"


class Tracer:
    """Collects a graph's nodes. Equal steps share one."""

    def __init__(self) -> None:
        self._nodes: dict[Node, int] = {}
        self._inputs: list[str] = []
        self._numbers = 0

    def add(self, node: Node, is_number: bool = False) -> "Term":
        return Term(self, self._nodes.setdefault(node, len(self._nodes)), node.dtype, is_number)

    def input(self, dtype: str, has_axes: bool = True) -> "Term":
        term = self.add(Node("input", dtype, detail=len(self._inputs)))
        term.has_axes = has_axes
        self._inputs.append(dtype)
        return term

    def number(self) -> "Term":
        self._numbers += 1
        return self.add(Node("number", FLOAT64, detail=self._numbers - 1), is_number=True)

    def term(self, value: Operand) -> "Term":
        if isinstance(value, Term):
            return value
        return self.add(Node("constant", FLOAT64, detail=float(value).hex()), is_number=True)

    def graph(self, outputs: Sequence["Term"]) -> Graph:
        return Graph(tuple(self._inputs), self._numbers, tuple(self._nodes), tuple(x.node for x in outputs)).pruned()


def _common(tracer: Tracer, *operands: Operand) -> list["Term"]:
    """The operands in the dtype of their step."""
    terms = [tracer.term(x) for x in operands]
    tensors = [x for x in terms if not x.is_number]
    dtype = FLOAT32 if tensors and all(x.dtype != FLOAT64 for x in tensors) else FLOAT64
    return [x if working(x.dtype) == dtype else x.to(dtype) for x in terms]


def _binary(step: str, dtype: str | None = None, reflected: bool = False) -> Callable[["Term", Operand], "Term"]:
    def method(self: "Term", other: Operand) -> "Term":
        a, b = _common(self.tracer, *((other, self) if reflected else (self, other)))
        node = Node(step, dtype or working(a.dtype), (a.node, b.node))
        return self.tracer.add(node, a.is_number and b.is_number)

    return method


def _logical(step: str) -> Callable[..., "Term"]:
    def method(*masks: "Term") -> "Term":
        if any(x.dtype != BOOL for x in masks):
            raise TypeError(f"{step} takes the results of comparisons")
        return masks[0].tracer.add(Node(step, BOOL, tuple(x.node for x in masks)), all(x.is_number for x in masks))

    return method


def _function(name: str) -> Callable[["Term"], "Term"]:
    assert name in RULES
    return lambda self: self._step("function", detail=name)


class Term:
    """A value in a formula.

    Attributes:
        dtype: The narrowest that is known to hold it. An output is stored in this.
        has_axes: False for an input with no dimensions, which torch's promotion treats otherwise.
    """

    __slots__ = ("dtype", "has_axes", "is_number", "node", "tracer")

    def __init__(self, tracer: Tracer, node: int, dtype: str, is_number: bool) -> None:
        self.tracer = tracer
        self.node = node
        self.dtype = dtype
        self.is_number = is_number
        self.has_axes = True

    def _step(self, step: str, dtype: str | None = None, detail: str | None = None) -> "Term":
        [x] = _common(self.tracer, self)
        return self.tracer.add(Node(step, dtype or working(x.dtype), (x.node,), detail), x.is_number)

    def to(self, dtype: str) -> "Term":
        """Rounded to nearest. float64 goes to 16 bits by way of float32, and a mask gives 0 or 1."""
        if dtype == self.dtype:
            return self
        if dtype == BOOL or dtype not in DTYPES:
            raise TypeError(f"a formula cannot convert to {dtype}")
        x = self.to(FLOAT32) if dtype in NARROW and working(self.dtype) != FLOAT32 else self
        return self.tracer.add(Node("convert", dtype, (x.node,)))

    __add__, __radd__ = _binary("add"), _binary("add", reflected=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", reflected=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", reflected=True)
    # A true quotient, where torch's `2 / x` is a reciprocal and then a product.
    __truediv__, __rtruediv__ = _binary("truediv"), _binary("truediv", reflected=True)
    __lt__, __le__ = _binary("lt", BOOL), _binary("le", BOOL)
    __gt__, __ge__ = _binary("gt", BOOL), _binary("ge", BOOL)
    __eq__, __ne__ = _binary("eq", BOOL), _binary("ne", BOOL)  # type: ignore[assignment]
    __and__, __or__, __invert__ = _logical("and_"), _logical("or_"), _logical("invert")

    def __neg__(self) -> "Term":
        return self._step("neg")

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on a value; use where()")

    def abs(self) -> "Term":
        return self._step("abs")

    def isnan(self) -> "Term":
        return self != self

    exp, expm1, log, log1p = map(_function, ("exp", "expm1", "log", "log1p"))
    sin, cos, tanh, erf = map(_function, ("sin", "cos", "tanh", "erf"))
    sigmoid, sqrt, rsqrt = map(_function, ("sigmoid", "sqrt", "rsqrt"))

    def sum(self, dtype: str | None = None) -> "Term":
        return self._step("sum", dtype)

    def mean(self, dtype: str | None = None) -> "Term":
        return self._step("mean", dtype)

    def max(self) -> "Term":
        return self._step("max")

    def clamp(self, low: "Operand | None" = None, high: "Operand | None" = None) -> "Term":
        """As the mode's: NaN in any operand gives NaN, and a zero is +0."""
        x = self
        if low is not None:
            x = where((x > low) | x.isnan(), x, low)
        if high is not None:
            x = where((x < high) | x.isnan(), x, high)
        return x + 0


def where(condition: Term, if_true: Operand, if_false: Operand, rare: bool = False) -> Term:
    """Between two numbers it gives a number, which is rounded when it meets a tensor.

    If the condition is `rare`, a kernel may leave `if_true` out, and have the rows that need it redone.
    """
    if condition.dtype != BOOL:
        raise TypeError("where takes the result of a comparison")
    a, b = _common(condition.tracer, if_true, if_false)
    dtype = a.dtype if a.dtype == b.dtype else working(a.dtype)
    node = Node("where", dtype, (condition.node, a.node, b.node), RARE if rare else None)
    return condition.tracer.add(node, a.is_number and b.is_number)
