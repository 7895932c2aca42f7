"""Traces a TensorFlow function once, and runs its graph's operations one at a time in float64."""

import inspect
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf

from ..autodiff import Flat
from ..interception import Arithmetic, Operation, Runner, Value, holds_floats, operation_named, widen
from . import memory
from .interception_compat import graph_of_function

_NUMERIC = ("is_floating", "is_complex", "is_integer", "is_bool")
_EXACT_SHAPES = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")


def copies(arrays: Sequence[Any], values: Sequence[Any] | None = None) -> list[Any]:
    pairs = zip(values or arrays, arrays, strict=True)
    return [tf.Variable(new, trainable=old.trainable) if isinstance(old, tf.Variable) else new for new, old in pairs]


def intercept(fn: Flat, examples: Sequence[Any]) -> Runner:
    """The trace is in float32 if it can be, since a 16-bit one would round the function's constants."""

    def trace(dtypes: list[Any]) -> Any:
        specs = [tf.TensorSpec(x.shape, dtype) for x, dtype in zip(examples, dtypes, strict=True)]
        flat = tf.function(lambda *arrays: [*map(tf.convert_to_tensor, fn(list(arrays)))], autograph=False)
        return flat.get_concrete_function(*specs)

    try:
        traced = trace([tf.float32 if x.dtype in (tf.bfloat16, tf.float16) else x.dtype for x in examples])
    except (TypeError, ValueError):
        traced = trace([x.dtype for x in examples])

    def run(arithmetic: Arithmetic, values: Sequence[Value]) -> list[Value]:
        captured = [_held(arithmetic, x) for x in traced.captured_inputs]
        return _evaluate(arithmetic, traced.graph, [*values, *captured])

    return run


def _host(x: Any) -> Any:
    """A NumPy array, unless `x` is a variable's handle or the like."""
    return memory.to_numpy(x) if any(getattr(x.dtype, test) for test in _NUMERIC) else x


def _held(arithmetic: Arithmetic, x: Any) -> Value:
    data = _host(x)
    return Value(widen(data), arithmetic.held(len(x.shape), holds_floats(data)))


def _evaluate(arithmetic: Arithmetic, graph: Any, arguments: Sequence[Value]) -> list[Value]:
    """Operations that only have effects, such as an update of a moving average, are left out."""
    known = {x.name: value for x, value in zip(graph.inputs, arguments, strict=True)}
    uses = dict.fromkeys((x.name for x in graph.outputs), -1)
    needed = []
    for op in reversed(graph.get_operations()):
        if op.type != "Placeholder" and any(y.name in uses for y in op.outputs):
            needed.append(op)
            uses |= {x.name: len(needed) for x in op.inputs if x.name not in uses}
        elif op.type.startswith(("Assign", "ResourceScatter")):
            arithmetic.escape()
    for place, op in reversed(list(enumerate(needed, 1))):
        results = _operation(arithmetic, op, [known[x.name] for x in op.inputs])
        known.update(zip((y.name for y in op.outputs), results, strict=False))
        for name in {x.name for x in op.inputs if uses[x.name] == place}:
            del known[name]
    return [known[y.name] for y in graph.outputs]


def _operation(arithmetic: Arithmetic, op: Any, operands: list[Value]) -> list[Value]:
    def call(attribute: str, arguments: list[Value]) -> list[Value]:
        return _evaluate(arithmetic, graph_of_function(op.graph, op.get_attr(attribute).name), arguments)

    if op.type.endswith("PartitionedCall"):
        return call("f", operands)
    if op.type in ("If", "StatelessIf"):
        return call("then_branch" if operands[0].data else "else_branch", operands[1:])
    if op.type in ("While", "StatelessWhile"):
        while call("cond", operands)[0].data:
            operands = call("body", operands)
        return operands
    if op.type in ("Identity", "IdentityN", "StopGradient"):
        return operands
    if op.type == "Const":
        return [_held(arithmetic, tf.constant(tf.make_ndarray(op.get_attr("value")), op.outputs[0].dtype))]
    if op.type in ("ReadVariableOp", "ResourceGather"):
        return [_held(arithmetic, y) for y in _execute(op, [x.data for x in operands], wide=False)]
    if op.type == "Cast" and op.outputs[0].dtype.is_floating and not op.inputs[0].dtype.is_complex:
        return [arithmetic.cast(operands[0], memory.numpy_dtype(op.outputs[0]))]
    if op.type in ("Softmax", "LogSoftmax"):
        return [_softmax(arithmetic, operands[0], op.type == "LogSoftmax")]
    if op.type in _EXACT_SHAPES:
        operands = [Value(x.data, None) for x in operands]

    def compute(data: list[Any]) -> list[Any]:
        if op.type != "Bitcast" and "Random" not in op.type:
            try:
                return [*map(_host, _execute(op, data, wide=True))]
            except (tf.errors.NotFoundError, tf.errors.InvalidArgumentError, tf.errors.UnimplementedError):
                pass  # it has no float64 kernel
        return [*map(_host, _execute(op, data, wide=False))]

    return arithmetic.apply(_describe(op, operands), operands, compute)


def _execute(op: Any, data: list[Any], wide: bool) -> list[Any]:
    """Through `tf.raw_ops`, which infers the attributes that the inputs imply."""

    def dtype(traced: Any) -> Any:
        numeric = traced.is_floating or traced.is_complex
        return (tf.complex128 if traced.is_complex else tf.float64) if wide and numeric else traced

    def tensor(x: Any, traced: Any) -> Any:
        return memory.from_numpy(np.asarray(x, dtype(traced).as_numpy_dtype)) if isinstance(x, np.ndarray) else x

    tensors = [tensor(x, traced.dtype) for x, traced in zip(data, op.inputs, strict=True)]
    arguments, implied = [], set()
    for argument in op.op_def.input_arg:
        implied |= {argument.type_attr, argument.number_attr, argument.type_list_attr}
        if argument.number_attr or argument.type_list_attr:
            length = op.get_attr(argument.number_attr or argument.type_list_attr)
            arguments.append([tensors.pop(0) for _ in range(length if argument.number_attr else len(length))])
        else:
            arguments.append(tensors.pop(0))
    for attribute in sorted(op.op_def.attr, key=lambda attribute: attribute.HasField("default_value")):
        if attribute.name not in implied:
            value = op.get_attr(attribute.name)
            arguments.append(dtype(value) if isinstance(value, tf.DType) else value)
    results = getattr(tf.raw_ops, op.type)(**dict(zip(_parameters(op.type), arguments, strict=True)))
    return list(tf.nest.flatten(results))


@cache
def _parameters(name: str) -> list[str]:
    """Python renames some, but keeps their order: the inputs, the required attributes, the others, and `name`."""
    return list(inspect.signature(getattr(tf.raw_ops, name)).parameters)[:-1]


def _softmax(arithmetic: Arithmetic, x: Value, log: bool) -> Value:
    def step(function: Any, *operands: Value) -> Value:
        operation, options = operation_named(function.__name__), {}
        if function in (np.max, np.sum):
            operation, options = operation.over(x.data.shape, -1), {"axis": -1, "keepdims": True}
        return arithmetic.apply(operation, operands, lambda data: [function(*data, **options)])[0]

    shifted = step(np.subtract, x, step(np.max, x))
    weights = step(np.exp, shifted)
    total = step(np.sum, weights)
    return step(np.subtract, shifted, step(np.log, total)) if log else step(np.divide, weights, total)


def _describe(op: Any, operands: Sequence[Value]) -> Operation:
    operation = operation_named({"Bitcast": "floor"}.get(op.type, op.type))
    name = operation.name
    if op.type in _EXACT_SHAPES:
        return operation._replace(kind="exact")
    if name in ("matmul", "batchmatmul"):
        transposed = op.get_attr("transpose_a" if name == "matmul" else "adj_x")
        return operation.over(operands[0].data.shape, -2 if transposed else -1)
    if name in ("sum", "mean", "prod", "cumsum", "cumprod"):
        return operation.over(operands[0].data.shape, operands[1].data)
    if name in ("conv", "conv2d", "conv3d"):
        return operation._replace(terms=operands[1].data[..., 0].size)
    return operation
