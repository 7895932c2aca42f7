"""Element-wise rules as inner loops of NumPy's ufuncs: C functions, which need neither Python nor the GIL.

A loop takes the addresses of its operands' pointers, of their length and of their steps. It calls back into Python only
for what is rare: results in doubt, floating-point errors, and a thread that flushes subnormals.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

from llvmlite import ir

from ..._arithmetic.formats import FLOAT64, Format
from ..._arithmetic.functions.complex_arithmetic import FORMULAS
from ..._arithmetic.functions.estimates import Estimate, round_estimate, round_normal
from ..._arithmetic.functions.multiword import Multiword
from ..._arithmetic.functions.powers import SIMPLE_EXPONENTS, simple_power
from ..._arithmetic.functions.rules import RULES, UNCERTIFIED, Rule
from ..._arithmetic.symbolic import Value
from .compiler import has_feature, kernel
from .elements import reals_of
from .float_errors import Codes
from .llvm_ops import F64, U32, U64, LlvmOps, traced, word_type

DOUBT_WORDS = 3
"""A doubt is listed as the address of its result, and then its two arguments as float64."""

_MOST_DOUBTS = 512


class Hosts(NamedTuple):
    """The addresses of what a loop calls. It is given these as an array of words.

    Attributes:
        stock: NumPy's own loop.
        in_python: A loop that calls this one again, with subnormals on.
        read_key: Reads one of the thread's keys.
        key: The key that is not null while the thread has stepped out.
        take_errors: Returns the floating-point errors so far, and clears them.
        give_errors: Sets some of them.
        settle: Takes a list of doubts and their count, and writes their results.
    """

    stock: int
    in_python: int
    read_key: int
    key: int
    take_errors: int
    give_errors: int
    settle: int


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


def _call(ops: LlvmOps, function: Value, result: ir.Type, *arguments: Value) -> Value:
    signature = ir.FunctionType(result, [x.raw.type for x in arguments])
    pointer = ops.builder.inttoptr(function.raw, signature.as_pointer())
    return Value(ops, ops.builder.call(pointer, [x.raw for x in arguments]))


class _Operand:
    """Moves vectors to and from memory with any step. Lanes beyond the count repeat the first."""

    def __init__(self, ops: LlvmOps, start: Value, step: Value, bits: int, parts: int, lanes: int) -> None:
        self.ops = ops
        self.start = start
        self.step = step
        self._bits = bits
        self._parts = parts
        self._lanes = lanes
        self._size = parts * bits // 8
        self._staging = ops.scratch(lanes * self._size)

    def _is_ragged(self, count: Value) -> Value:
        return (count != self._lanes) | (self.step != self._size)

    def _copy(self, source: Value, target: Value) -> None:
        self.ops.store(target, self.ops.load(source, word_type(8 * self._size)))

    def read(self, index: Value, count: Value) -> list[Value]:
        """The codes of each part."""
        ops, first = self.ops, self.start + index * self.step
        word, length = word_type(self._bits), self._lanes * self._parts

        def staged() -> list[Value]:
            repeated = ops.shuffle(ops.load(first, word, self._parts), [*range(self._parts)] * self._lanes)

            def gathered() -> list[Value]:
                ops.store(self._staging, repeated)
                ops.count(1, count, lambda k: self._copy(first + k * self.step, self._staging + k * self._size))
                return [ops.load(self._staging, word, length)]

            return ops.branch((count != 1) & (self.step != 0), gathered, lambda: [repeated])

        def adjacent() -> list[Value]:
            for line in range(0, self._lanes * self._size, 64):
                ops.prefetch(first + (1024 + line))
            return [ops.load(first, word, length)]

        (codes,) = ops.branch(self._is_ragged(count), staged, adjacent)
        return [ops.shuffle(codes, range(part, length, self._parts)) for part in range(self._parts)]

    def write(self, index: Value, count: Value, parts: Sequence[Value]) -> None:
        ops, first = self.ops, self.start + index * self.step
        order = [lane + part * self._lanes for lane in range(self._lanes) for part in range(self._parts)]
        codes = ops.shuffle(parts[0], order, parts[-1])

        def staged() -> None:
            ops.store(self._staging, codes)
            ops.count(0, count, lambda k: self._copy(self._staging + k * self._size, first + k * self.step))

        ops.branch(self._is_ragged(count), staged, lambda: ops.store(first, codes))


def _lanes(spec: Spec) -> int:
    """Several of the CPU's vectors, so that one's polynomial runs while another's waits."""
    if spec.rule in FORMULAS:
        return 8
    if spec.format == FLOAT64:
        return 16
    return 64 if has_feature("avx512f") else 32


class _Loop:
    """The code of one loop."""

    def __init__(self, ops: LlvmOps, spec: Spec, hosts: Value, pointers: Value, lengths: Value, steps: Value) -> None:
        self.ops = ops
        self.spec = spec
        self._hosts = hosts
        self._codes = Codes(ops, spec.format)
        self.lanes = _lanes(spec)
        self.length = ops.load(lengths, U64)
        *self.inputs, self.output = (
            _Operand(
                ops, ops.load(pointers + 8 * k, U64), ops.load(steps + 8 * k, U64), spec.format.bits, parts, self.lanes
            )
            for k, parts in enumerate(spec.parts)
        )
        # In `reduce` and `accumulate`, each result is the next one's first argument.
        first = self.inputs[0]
        self.chained = (self.output.step == 0) | (self.output.start == first.start + first.step)

    def host(self, name: str) -> Value:
        return self.ops.load(self._hosts + 8 * Hosts._fields.index(name), U64)

    def take_errors(self) -> Value:
        return _call(self.ops, self.host("take_errors"), U32)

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
        return self.take_errors()

    def _run_rule(self, rule: Rule, certified: bool) -> Value:
        ops, format = self.ops, self.spec.format
        wide = Multiword(ops, 2 if format == FLOAT64 else 1, branches=True)
        doubts = ops.scratch(8 * DOUBT_WORDS * (_MOST_DOUBTS + self.lanes))
        none = ops.constant(0, U64)

        def settle(listed: Value) -> list[Value]:
            _call(ops, self.host("settle"), ir.VoidType(), doubts, listed)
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
        self.take_errors()  # the rules raise some that the results do not deserve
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


def _keeps_subnormals(ops: LlvmOps) -> Value:
    """And rounds to nearest, as `ieee_mode` asks."""
    tiny = ops.from_bits(ops.opaque(ops.constant(1, U64)))
    return (ops.opaque(ops.bits_of(tiny + tiny)) != 0) & (1 + tiny == 1 - tiny)


def _write_loop(ops: LlvmOps, spec: Spec, hosts: Value, arguments: Sequence[Value]) -> None:
    loop = _Loop(ops, spec, hosts, *arguments[:3])

    def hand_on(name: str) -> None:
        _call(ops, loop.host(name), ir.VoidType(), *arguments)

    def in_python() -> list[Value]:
        loop.take_errors()  # the test itself underflowed
        hand_on("in_python")
        return [ops.constant(0, U32)]

    def give(errors: Value) -> None:
        _call(ops, loop.host("give_errors"), ir.VoidType(), errors)

    def inside() -> None:
        earlier = loop.take_errors()  # NumPy may call a loop many times, and casts between, before it looks
        errors = earlier | ops.branch(~_keeps_subnormals(ops), in_python, lambda: [loop.run()])[0]
        ops.branch(errors != 0, lambda: give(errors), lambda: None)

    stepped_out = _call(ops, loop.host("read_key"), U64, loop.host("key")) != 0
    ops.branch(stepped_out | (loop.length == 0), lambda: hand_on("stock"), inside)


@kernel
def link_loop(ufunc: str, spec: Spec) -> Callable[[int], int]:
    """Takes the address of the `Hosts` for a ufunc, which must stay there, and returns that of its loop."""

    @traced
    def link(ops: LlvmOps, hosts: Value) -> Value:
        module, name = ops.builder.module, ops.builder.function.name
        slot = ir.GlobalVariable(module, U64, f"{name}.hosts")
        slot.initializer = U64(0)
        slot.linkage = "internal"
        ops.builder.store(hosts.raw, slot)
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [U64] * 4), f"{name}.loop")
        function.linkage = "internal"
        inner = LlvmOps(ir.IRBuilder(function.append_basic_block()))
        _write_loop(inner, spec, Value(inner, inner.builder.load(slot)), [Value(inner, x) for x in function.args])
        inner.builder.ret_void()
        return Value(ops, ops.builder.ptrtoint(function, U64))

    return lambda hosts: link(hosts)
