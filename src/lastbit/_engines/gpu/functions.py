"""Correctly rounded element-wise functions: one kernel, whose pass in two words runs only for tiles that need it."""

import struct
from collections.abc import Callable, Sequence

from ..._arithmetic.casts.conversion import CastSpec
from ..._arithmetic.formats import BFLOAT16, FLOAT64, FLOATS, Format, storage_bits
from ..._arithmetic.functions.estimates import FAST_FORMATS, round_ball, round_fast, to_ball
from ..._arithmetic.functions.multiword import Multiword
from ..._arithmetic.functions.rules import RULES, Rule
from ..._arithmetic.symbolic import Value
from .compiler import Device, OnHost, Tensor, ceiling, kernel
from .elementwise import convert_tensor
from .triton_ops import F64, TritonOps

_TILE = 256


def as_floats(device: Device, x: Tensor) -> tuple[Tensor, Format] | None:
    """The same values, contiguous, in a float dtype of 16 bits or more; or None for 64-bit integers, whose size only
    the host checks."""
    name = device.dtype(x)
    if name is None or name.endswith("int64"):
        return None
    if name not in FLOATS:
        return x.double().contiguous(), FLOAT64
    if x.itemsize == 1:
        return convert_tensor(device, CastSpec(FLOATS[name], BFLOAT16), x, "bfloat16"), BFLOAT16
    return x.detach().contiguous(), FLOATS[name]


def load_reals(ops: TritonOps, format: Format, address: Value, index: Value, mask: Value) -> Value:
    codes = ops.load(ops.array(address, f"uint{format.bits}"), index, mask)
    return ops.to_float(ops.from_bits(ops.resize(codes, 32) << 16 if format == BFLOAT16 else codes), F64)


def _in_two_words(ops: TritonOps, rule: Rule, arguments: Sequence[Value], target: Format) -> tuple[Value, Value]:
    return round_ball(ops, target, *to_ball(ops, rule(Multiword(ops, 2), *arguments)))


def settle(
    ops: TritonOps, rule: Rule, arguments: Sequence[Value], target: Format, first: Sequence[Value], inside: Value
) -> list[Value]:
    """The codes and doubts of the pass in one word, after that in two if a tile needs it.

    That settles every function of one argument of 32 bits or fewer: `make test-exhaustive` checks it.
    """
    likely, doubtful = first

    def mended() -> list[Value]:
        code, doubt = _in_two_words(ops, rule, arguments, target)
        return [ops.select(doubtful, ops.resize(code, target.bits), likely), doubtful & doubt]

    return ops.branch(ops.any(inside & doubtful), mended, lambda: first)


@kernel
def _function(name: str, sources: tuple[Format | None, ...], target: Format, flagged: bool) -> Callable[..., None]:
    """A source of None is a constant, whose bits come in the place of an address."""
    fast = target in FAST_FORMATS and set(sources) <= {target, None}

    def body(ops: TritonOps, x: Value, y: Value, out: Value, doubts: Value, size: Value) -> None:
        index = ops.program() * _TILE + ops.iota(_TILE, 1)[0]
        inside = index < size
        arguments = [
            ops.spread(ops.from_bits(at), (_TILE, 1)) if source is None else load_reals(ops, source, at, index, inside)
            for at, source in zip((x, y), sources, strict=False)
        ]
        if fast:
            first = round_fast(ops, target, RULES[name](Multiword(ops, 1), *arguments))
            code, doubt = settle(ops, RULES[name], arguments, target, first, inside)
        else:
            code, doubt = _in_two_words(ops, RULES[name], arguments, target)
        ops.store(ops.array(out, f"uint{storage_bits(target)}"), index, code, inside)
        if flagged:
            ops.store(ops.array(doubts, "uint8"), index, doubt, inside)

    return body


def _may_stay_in_doubt(
    name: str, given: Sequence[Tensor | float], sources: Sequence[Format | None], target: Format
) -> bool:
    """After the pass in two words. That holds a square or a cube of 24 bits exactly, as rsqrt's derivative needs."""
    if target == FLOAT64:
        return name != "sqrt"
    if name != "pow":
        return False
    return sources[0] == FLOAT64 or sources[1] is not None or given[1] not in (2, 3)


def apply_function(device: Device, name: str, given: Sequence[Tensor | float], dtype: str, on_host: OnHost) -> Tensor:
    """One of `RULES`, of numbers and of tensors of one shape; or None if there is no kernel for them."""
    tensors = []
    sources: list[Format | None] = []
    words = []
    for x in given:
        if isinstance(x, float):
            sources.append(None)
            words.append(struct.unpack("Q", struct.pack("d", x))[0])
        elif found := as_floats(device, x):
            tensors.append(found[0])
            sources.append(found[1])
            words.append(device.hold(found[0]))
        else:
            return None
    out = device.empty(tensors[0].shape, dtype)
    if size := out.numel():
        flagged = _may_stay_in_doubt(name, given, sources, FLOATS[dtype])
        doubts = device.empty((size * flagged,), "uint8")
        run = _function(name, tuple(sources), FLOATS[dtype], flagged)
        device.launch(run, ceiling(size, _TILE), words[0], words[-1], out.data_ptr(), doubts.data_ptr(), size)
        if flagged:
            device.settle_on_host(doubts, out, [x.view(-1) for x in tensors], on_host)
    return out
