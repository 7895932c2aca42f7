"""The loops around element-wise rules. They list the results that are in doubt, for Python to settle."""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

from ...._arithmetic.formats import FLOAT64, Format
from ...._arithmetic.functions.complex_arithmetic import FORMULAS
from ...._arithmetic.functions.estimates import Estimate, round_estimate, round_normal
from ...._arithmetic.functions.multiword import Multiword
from ...._arithmetic.functions.powers import SIMPLE_EXPONENTS, simple_power
from ...._arithmetic.functions.rules import RULES, UNCERTIFIED, Rule
from ...._arithmetic.symbolic import Value
from ..compiler import has_feature, kernel
from ..elements import reals_of
from ..llvm_ops import F64, U32, U64, word_type
from .entry import Entry, Outcome, linker
from .errors import Codes
from .operands import Operand

DOUBT_WORDS = 3
"""A doubt is listed as the address of its result, and then its two arguments as float64."""

_MOST_DOUBTS = 512


class Spec(NamedTuple):
    """What a loop computes.

    Attributes:
        rule: A name in `RULES`, `UNCERTIFIED` or `FORMULAS`.
        format: Of each operand, or of each part of a complex one.
        parts: For each operand, the result last: 1 if it is real, and 2 if it is complex.
        half_is_root: For `pow`: whether one exponent of 0.5 for a whole array means `sqrt`, which differs at −0 and −∞.
    """

    rule: str
    format: Format
    parts: tuple[int, ...]
    half_is_root: bool = False


def _lanes(spec: Spec) -> int:
    """Several of the CPU's vectors, so that one's polynomial runs while another's waits."""
    if spec.rule in FORMULAS:
        return 8
    if spec.format == FLOAT64:
        return 16
    return 64 if has_feature("avx512f") else 32


class _Loop:
    """The code of one loop."""

    def __init__(self, entry: Entry, spec: Spec) -> None:
        self.ops = entry.ops
        self.spec = spec
        self._entry = entry
        self._codes = Codes(self.ops, spec.format)
        self.lanes = _lanes(spec)
        self.length = entry.length(0)
        *self.inputs, self.output = (
            Operand(self.ops, entry.pointer(k), entry.step(k), spec.format.bits, parts, self.lanes)
            for k, parts in enumerate(spec.parts)
        )
        # In `reduce` and `accumulate`, each result is the next one's first argument.
        first = self.inputs[0]
        self.chained = (self.output.step == 0) | (self.output.start == first.start + first.step)

    def _each_vector(self, body: Callable[..., Sequence[Value] | None], *state: Value) -> list[Value]:
        """Do `state = body(index, count, codes, *state)`."""
        width = self.ops.select(self.chained, 1, self.ops.constant(self.lanes, U64))

        def step(index: Value, *carried: Value) -> Sequence[Value] | None:
            count = self.ops.minimum(self.length - index, width)
            return body(index, count, [part for x in self.inputs for part in x.read(index, count)], *carried)

        return self.ops.loop(0, self.length, width, step, *state)

    def run(self) -> Value:
        """Write the results, and return their floating-point errors."""
        name = self.spec.rule
        if name in FORMULAS:
            return self._run_formula()
        if name != "pow":
            return self._run_rule((RULES | UNCERTIFIED)[name], certified=name in RULES)
        # NumPy has short cuts for these too.
        ops, exponents = self.ops, self.inputs[1]
        exponent = reals_of(ops, self.spec.format, ops.load(exponents.start, word_type(self.spec.format.bits)))
        simple = (exponents.step == 0) & reduce(or_, (exponent == y for y in SIMPLE_EXPONENTS))

        def by_one_operation(wide: Multiword, x: Value, y: Value) -> Estimate:
            return simple_power(wide, x, exponent, self.spec.half_is_root)

        return ops.branch(
            simple,
            lambda: [self._run_rule(by_one_operation, certified=False)],
            lambda: [self._run_rule(RULES[name], certified=True)],
        )[0]

    def _run_formula(self) -> Value:
        ops = self.ops

        def body(index: Value, count: Value, codes: Sequence[Value]) -> None:
            parts = FORMULAS[self.spec.rule](ops, *map(ops.from_bits, codes))
            self.output.write(index, count, [ops.bits_of(part) for part in parts])

        self._each_vector(body)
        return self._entry.take_errors()

    def _run_rule(self, rule: Rule, certified: bool) -> Value:
        ops, format = self.ops, self.spec.format
        wide = Multiword(ops, 2 if format == FLOAT64 else 1, branches=True)
        doubts = ops.scratch(8 * DOUBT_WORDS * (_MOST_DOUBTS + self.lanes))
        none = ops.constant(0, U64)

        def settle(listed: Value) -> list[Value]:
            self._entry.call("settle", doubts, listed)
            return [none]

        def body(index: Value, count: Value, codes: Sequence[Value], listed: Value, errors: Value) -> list[Value]:
            found = rule(wide, *(reals_of(ops, format, x) for x in codes))
            quick, unsure = round_normal(ops, format, found)
            # Zeros are common, and a function that passes through one is exact there.
            unusual = ~self._codes.is_normal(quick) & (self._codes.size(quick | codes[0]) != 0)

            def with_care() -> list[Value]:
                code, doubt = round_estimate(ops, format, found)
                self.output.write(index, count, [self._codes.with_one_nan(code)])
                more = self._list_doubts(doubts, listed, index, count, doubt & certified, codes)
                due = (more >= _MOST_DOUBTS) | (self.chained & (more != 0))
                (left,) = ops.branch(due, lambda: settle(more), lambda: [more])
                return [left, errors | self._codes.errors(self.spec.rule, codes, code)]

            def plainly() -> list[Value]:
                self.output.write(index, count, [quick])
                return [listed, errors]

            return ops.branch(ops.any(unsure | unusual), with_care, plainly)

        listed, errors = self._each_vector(body, none, ops.constant(0, U32))
        ops.branch(listed != 0, lambda: settle(listed), lambda: [none])
        self._entry.take_errors()  # the rules raise some that the results do not deserve
        return errors

    def _list_doubts(
        self, doubts: Value, listed: Value, index: Value, count: Value, doubt: Value, codes: Sequence[Value]
    ) -> Value:
        ops = self.ops

        def append_all() -> list[Value]:
            flags = ops.resize(ops.mask_bits(doubt), 64)
            planes = [ops.scratch(8 * self.lanes) for _ in codes]
            for plane, x in zip(planes, codes, strict=True):
                ops.store(plane, reals_of(ops, self.spec.format, x))

            def append(lane: Value, total: Value) -> list[Value]:
                entry = doubts + total * (8 * DOUBT_WORDS)
                ops.store(entry, self.output.start + (index + lane) * self.output.step)
                for k, plane in enumerate(planes, 1):
                    ops.store(entry + 8 * k, ops.load(plane + 8 * lane, F64))
                return [total + ((flags >> lane) & 1)]

            return ops.count(0, count, append, listed)

        return ops.branch(ops.any(doubt), append_all, lambda: [listed])[0]


@kernel
def link_elementwise(ufunc: str, spec: Spec) -> Callable[[int], int]:
    """See `linker`. Each ufunc needs its own."""
    return linker(lambda entry: Outcome(_Loop(entry, spec).run()))
