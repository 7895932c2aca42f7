"""Traces a JAX function once, and runs its primitives one at a time in float64."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from ..autodiff import Flat
from ..interception import Arithmetic, Operation, Runner, Value, holds_floats, is_inexact, operation_named, wide_dtype

_CALLS = ("jit", "pjit", "closed_call", "core_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
_DTYPE_PARAMETERS = ("dtype", "new_dtype", "preferred_element_type")


def copies(arrays: Sequence[Any], values: Sequence[Any] | None = None) -> list[Any]:
    """A kernel may donate its inputs' memory."""
    return list(values or [x.copy() for x in arrays])


def intercept(fn: Flat, examples: Sequence[Any]) -> Runner:
    """The trace is in float32 if it can be, since a 16-bit one would round the function's constants."""
    own = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in examples]
    narrow = [jax.numpy.issubdtype(x.dtype, np.floating) and x.dtype.itemsize == 2 for x in own]
    single = [jax.ShapeDtypeStruct(x.shape, np.float32) if low else x for x, low in zip(own, narrow, strict=True)]
    try:
        traced = jax.make_jaxpr(lambda arrays: list(fn(arrays)))(single)
    except TypeError:
        traced = jax.make_jaxpr(lambda arrays: list(fn(arrays)))(own)

    def run(arithmetic: Arithmetic, values: Sequence[Value]) -> list[Value]:
        with jax.enable_x64(True):
            return _evaluate(arithmetic, traced, values)

    return run


def _host(x: Any) -> Any:
    """A NumPy array, unless `x` is a random key or the like."""
    plain = hasattr(x, "dtype") and not jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended)
    return np.asarray(x) if plain else x


def _held(arithmetic: Arithmetic, x: Any) -> Value:
    x = _host(x)
    data = x.astype(wide_dtype(x.dtype)) if holds_floats(x) else x
    return Value(data, arithmetic.held(np.ndim(x), holds_floats(x)))


def _evaluate(arithmetic: Arithmetic, program: Any, arguments: Sequence[Value]) -> list[Value]:
    jaxpr = getattr(program, "jaxpr", program)
    constants = [_held(arithmetic, x) for x in getattr(program, "consts", ())]
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))
    last_use = {v: eqn for eqn in jaxpr.eqns for v in eqn.invars if not isinstance(v, core.Literal)}
    kept = {v for v in jaxpr.outvars if not isinstance(v, core.Literal)}

    def read(v: Any) -> Value:
        return _held(arithmetic, np.asarray(v.val, v.aval.dtype)) if isinstance(v, core.Literal) else known[v]

    for eqn in jaxpr.eqns:
        known.update(zip(eqn.outvars, _equation(arithmetic, eqn, [*map(read, eqn.invars)]), strict=True))
        for v in eqn.invars:
            if not isinstance(v, core.Literal) and last_use[v] is eqn and v not in kept:
                known.pop(v, None)
    return [*map(read, jaxpr.outvars)]


def _equation(arithmetic: Arithmetic, eqn: Any, operands: list[Value]) -> list[Value]:
    name, parameters = eqn.primitive.name, eqn.params
    if name in _CALLS:
        return _evaluate(arithmetic, parameters.get("jaxpr") or parameters["call_jaxpr"], operands)
    if name == "cond":
        return _evaluate(arithmetic, parameters["branches"][int(operands[0].data)], operands[1:])
    if name == "while":
        tests, bodies = parameters["cond_nconsts"], parameters["cond_nconsts"] + parameters["body_nconsts"]
        carry = operands[bodies:]
        while _evaluate(arithmetic, parameters["cond_jaxpr"], operands[:tests] + carry)[0].data:
            carry = _evaluate(arithmetic, parameters["body_jaxpr"], operands[tests:bodies] + carry)
        return carry
    if name == "scan" and parameters["length"]:
        return _scan(arithmetic, parameters, operands)
    if name == "convert_element_type" and is_inexact(parameters["new_dtype"]) and operands[0].data.dtype.kind != "c":
        return [arithmetic.cast(operands[0], parameters["new_dtype"])]
    operation = _describe(eqn, operands)
    # A primitive that holds a program of its own, or reads bits, needs the dtypes that it was traced with.
    as_traced = name == "bitcast_convert_type" or any(True for _ in core.jaxprs_in_params(parameters))
    if operation.kind == "fused" and name in ("pallas_call", "pure_callback", "ffi_call", "shard_map"):
        as_traced = True
        arithmetic.escape()

    def call(data: list[Any]) -> list[Any]:
        options = dict(parameters)
        if as_traced:
            data = [x.astype(v.aval.dtype) if holds_floats(x) else x for x, v in zip(data, eqn.invars, strict=True)]
        elif any(map(holds_floats, data)):
            options |= {key: wide_dtype(np.dtype(options[key])) for key in _DTYPE_PARAMETERS if options.get(key)}
            options |= {"precision": None} if "precision" in options else {}
        with eqn.ctx.manager:
            results = eqn.primitive.bind(*data, **eqn.primitive.get_bind_params(options))
        return [*map(_host, results if eqn.primitive.multiple_results else [results])]

    return arithmetic.apply(operation, operands, call)


def _scan(arithmetic: Arithmetic, parameters: dict[str, Any], operands: list[Value]) -> list[Value]:
    fixed, carried = parameters["num_consts"], parameters["num_carry"]
    carry, rows = operands[fixed : fixed + carried], []
    order = slice(None, None, -1 if parameters["reverse"] else 1)
    for i in range(parameters["length"])[order]:
        slices = [Value(x.data[i, ...], x.precision) for x in operands[fixed + carried :]]
        results = _evaluate(arithmetic, parameters["jaxpr"], operands[:fixed] + carry + slices)
        carry = results[:carried]
        rows.append(results[carried:])
    stack = operation_named("stack")
    return carry + [arithmetic.apply(stack, ys, lambda x: [np.stack(x)])[0] for ys in zip(*rows[order], strict=True)]


def _describe(eqn: Any, operands: Sequence[Value]) -> Operation:
    name, parameters = eqn.primitive.name, eqn.params
    operation = operation_named({"bitcast_convert_type": "floor"}.get(name, name))
    if name == "dot_general":
        return operation.over(operands[0].data.shape, parameters["dimension_numbers"][0][0])
    if name in ("reduce_sum", "reduce_prod", "cumsum", "cumprod"):
        return operation.over(operands[0].data.shape, parameters.get("axes", parameters.get("axis")))
    if name == "conv_general_dilated":
        kernel = operands[1].data
        return operation._replace(terms=kernel.size // kernel.shape[parameters["dimension_numbers"].rhs_spec[0]])
    if name == "reduce_window_sum":
        return operation._replace(terms=int(np.prod(parameters["window_dimensions"])))
    return operation_named("argmax") if name == "sort" and parameters["is_stable"] else operation
