"""Runs a PyTorch function in float64, one operator at a time, below autograd."""

import copy
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from ..._tree import leaves, map_leaves, replace_leaves
from ..autodiff import Flat
from ..interception import Arithmetic, Operation, Precision, Runner, Value, operation_named
from . import memory
from .interception_compat import DECOMPOSITIONS, DispatchMode, is_composite, schema, without_function_modes

aten = torch.ops.aten
_ESCAPES = ("numpy", "__array__", "tolist", "data_ptr", "__dlpack__")
_DTYPES = {2.0**-8: torch.bfloat16, 2.0**-11: torch.float16, 2.0**-24: torch.float32}
_MATRIX_PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "vdot": 0, "addmm": 1, "addmv": 1, "baddbmm": 1}


def copies(arrays: Sequence[Any], values: Sequence[Any] | None = None) -> list[Any]:
    """A deep copy keeps strides, offsets and shared memory, which a kernel may mishandle."""
    plain = values or copy.deepcopy([x.detach() for x in arrays])
    return [new.requires_grad_() if old.requires_grad else new for new, old in zip(plain, arrays, strict=True)]


def intercept(fn: Flat, examples: Sequence[Any]) -> Runner:
    def run(arithmetic: Arithmetic, values: Sequence[Value]) -> list[Value]:
        mode = _Operators(arithmetic)
        tensors = [memory.from_numpy(v.data.copy(), x.device) for v, x in zip(values, examples, strict=True)]
        for tensor, value, example in zip(tensors, values, examples, strict=True):
            mode.mark(tensor.requires_grad_(example.requires_grad), value.precision)
        compiled = "torch._dynamo" in sys.modules
        eager = torch.compiler.set_stance("force_eager") if compiled else nullcontext()
        with eager, sdpa_kernel(SDPBackend.MATH), _Functions(mode), mode:
            results = fn(tensors)
        return [mode.value(y) for y in results]

    return run


def _is_tensor(x: Any) -> bool:
    return isinstance(x, torch.Tensor)


def _is_float(dtype: Any) -> bool:
    return isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex)


def _wide(dtype: Any) -> Any:
    return (torch.complex128 if dtype.is_complex else torch.float64) if _is_float(dtype) else dtype


def _tensors(tree: Any) -> list[Any]:
    return [x for _, x in leaves(tree) if _is_tensor(x)]


def _is_narrow(x: Any) -> bool:
    """Whether an argument, or a list of them, has a tensor to widen. Most have none."""
    return any(map(_is_narrow, x)) if isinstance(x, list | tuple) else _is_tensor(x) and x.dtype != _wide(x.dtype)


class _Functions(TorchFunctionMode):
    """Widens weights before torch's composite functions can object to mixed dtypes, and sees values leave torch."""

    def __init__(self, operators: "_Operators") -> None:
        super().__init__()
        self._operators = operators

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        operators = self._operators
        if name in _ESCAPES and _is_float(args[0].dtype) and operators.precision(args[0]).varies:
            operators.arithmetic.escape()
        if name not in ("__get__", "__set__", "grad", "backward") and _is_narrow((args, [*kwargs.values()])):
            args, kwargs = map_leaves(operators.widened, (args, kwargs))
        if name == "rms_norm" and len(args) < 4 and kwargs.get("eps") is None and operators.single:
            kwargs = kwargs | {"eps": torch.finfo(torch.float32).eps}  # the default depends on the dtype
        result = func(*args, **kwargs)
        return torch.float64 if name == "__get__" and result is torch.float32 else result  # an RNN checks its weights'


class _Operators(DispatchMode):
    """Precisions belong to storages, so that views and writes through them share one."""

    def __init__(self, arithmetic: Arithmetic) -> None:
        super().__init__()
        self.arithmetic = arithmetic
        self.single = arithmetic.join([]).unit > 2.0**-30
        self._precisions: WeakKeyDictionary[Any, Precision | None] = WeakKeyDictionary()
        self._wide_copies: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
        self._decomposing: set[Any] = set()
        self._passive = False

    def mark(self, x: Any, precision: Precision | None) -> None:
        self._precisions[x.untyped_storage()] = precision

    def precision(self, x: Any) -> Precision:
        storage = x.untyped_storage()
        if storage not in self._precisions:
            self._precisions[storage] = self.arithmetic.held(x.dim(), _is_float(x.dtype))
        return self._precisions[storage] or self.arithmetic.join([])

    def value(self, x: Any) -> Value:
        if not _is_tensor(x):
            return Value(np.asarray(x), None)
        x = self.widened(x)
        return Value(memory.to_numpy(x), self._precisions.get(x.untyped_storage()))

    def widened(self, x: Any) -> Any:
        """A narrow tensor, such as a weight, as a view of a float64 copy of its storage. Writes go to the copy."""
        if not _is_tensor(x) or x.dtype == _wide(x.dtype):
            return x
        passive = self._passive
        self._passive = True
        try:
            storage = x.untyped_storage()
            if storage not in self._wide_copies:
                whole = x.detach().as_strided((storage.nbytes() // x.itemsize,), (1,), 0)
                self._wide_copies[storage] = whole.to(_wide(x.dtype))
                self.mark(self._wide_copies[storage], self.precision(x))
            whole = self._wide_copies[storage]
            if whole.is_complex() != x.is_complex():
                whole = torch.view_as_real(whole).flatten() if whole.is_complex() else whole.view(torch.complex128)
            return whole.as_strided(x.shape, x.stride(), x.storage_offset())
        finally:
            self._passive = passive

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._passive:
            return func(*args, **(kwargs or {}))
        with without_function_modes():
            if _is_narrow((args, [*(kwargs or {}).values()])):
                args, kwargs = map_leaves(self.widened, (args, kwargs))
            return self._run(func, args, dict(kwargs or {}))

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        if is_composite(func):  # only inference mode lets these through whole
            with self:
                return func.decompose(*args, **kwargs)
        if func is aten.view.dtype:
            return self._reinterpret(*args)
        if func.is_view or name in ("_local_scalar_dense", "_unsafe_view", "resize_", "set_"):
            return func(*args, **kwargs)
        if name.startswith("_foreach_"):
            return self._each(name.removeprefix("_foreach_"), args, kwargs)
        target = kwargs.get("dtype")
        if name == "_to_copy" and _is_float(target):
            return self._cast(func(*args, **kwargs | {"dtype": _wide(target)}), self.precision(args[0]), target)
        if torch.Tag.nondeterministic_seeded in func.tags and "dropout" not in name and "attention" not in name:
            return self._draw(func, args, kwargs)
        if name.endswith("_like") or name.startswith("new_") or not _tensors((args, kwargs)):
            return self._create(func(*args, **kwargs), "empty" in name)
        if _is_float(target):
            kwargs["dtype"] = _wide(target)
        if "out_dtype" in [argument.name for argument in schema(func).arguments]:
            func = func.overloadpacket.default
            args = [x for x in args if not isinstance(x, torch.dtype)]
        operation = _describe(name, args, kwargs)
        writes = [a.name for a in schema(func).arguments if a.alias_info is not None and a.alias_info.is_write]
        discrete = len(schema(func).returns) > 1 or (target is not None and not _is_float(target))
        if torch.Tag.nondeterministic_seeded in func.tags or (operation.kind == "exact" and (writes or not discrete)):
            return self._select(func, args, kwargs)
        if writes == ["self"] and hasattr(aten, name[:-1]):
            with self:
                return args[0].copy_(getattr(aten, name[:-1])(*args, **kwargs))
        if writes and all(key in kwargs for key in writes):
            outs = [kwargs.pop(key) for key in writes]
            with self:
                results = _tensors(func.overloadpacket(*args, **kwargs))
                outs = [out.resize_(y.shape).copy_(y) for out, y in zip(outs, results, strict=True)]
            return outs[0] if len(outs) == 1 else tuple(outs)
        formula = _FORMULAS.get(func) or (DECOMPOSITIONS.get(func) if operation.kind == "fused" else None)
        if formula is not None and func not in self._decomposing:
            self._decomposing.add(func)
            try:
                with self:
                    result = formula(*args, **kwargs)
                if result is not NotImplemented:
                    return result
            finally:
                self._decomposing.discard(func)
        if operation.kind == "fused" and torch.Tag.pointwise in func.tags:
            operation = operation._replace(kind="function")
        return self._compute(func, operation, args, kwargs)

    def _create(self, result: Any, empty: bool) -> Any:
        def wide(y: Any) -> Any:
            precision = self.arithmetic.join([], memory.numpy_dtype(y.dtype))
            y = y.to(_wide(y.dtype))
            self.mark(y.zero_() if empty else y, None if empty else precision)
            return y

        return map_leaves(lambda y: wide(y) if _is_tensor(y) else y, result)

    def _draw(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Random numbers depend on their dtype, so they are drawn in the one that the kernel would use."""
        dtype = _DTYPES.get(self.arithmetic.held(2, True).unit, torch.float64)
        narrow = map_leaves(lambda x: x.to(dtype) if _is_tensor(x) and x.dtype == torch.float64 else x, args)
        result = func(*narrow, **kwargs | ({"dtype": dtype} if kwargs.get("dtype") == torch.float64 else {}))
        return args[0].copy_(result) if narrow and result is narrow[0] else self._create(result, empty=False)

    def _select(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = _tensors((args, kwargs))
        precisions = [self.precision(x) for x in tensors if _is_float(x.dtype)] or [*map(self.precision, tensors)]
        result = map_leaves(self._made_wide, func(*args, **kwargs))
        for y in _tensors(result):
            self.mark(y, self.arithmetic.join(precisions))
        return result

    def _made_wide(self, y: Any) -> Any:
        return y.to(_wide(y.dtype)) if _is_tensor(y) else y

    def _cast(self, y: Any, precision: Precision, dtype: Any) -> Any:
        given = Value(memory.to_numpy(y), precision)
        value = self.arithmetic.cast(given, memory.numpy_dtype(dtype))
        if value.data is not given.data:
            y.copy_(memory.from_numpy(value.data))
        self.mark(y, value.precision)
        return y

    def _reinterpret(self, x: Any, dtype: Any) -> Any:
        """The bits of a float are taken to be those of the float of the target's width."""
        precision = self.precision(x)
        if x.is_floating_point():
            if _is_float(dtype):
                return x.view_as(x)
            x = x.to({8: torch.float64, 4: torch.float32, 2: _DTYPES[max(precision.unit, 2.0**-11)]}[dtype.itemsize])
            self.arithmetic.apply(operation_named("floor"), [Value(np.zeros(0), precision)], lambda _: [])
        y = self._made_wide(x.view(dtype))
        self.mark(y, precision)
        return y

    def _each(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        with self:
            rows = [[x[i] if isinstance(x, list | tuple) else x for x in args] for i in range(len(args[0]))]
            if name.startswith(("addcmul", "addcdiv")) and len(args) == 4:
                results = [getattr(aten, name)(*row[:3], value=row[3]) for row in rows]
            else:
                results = [getattr(aten, name)(*row, **kwargs) for row in rows]
        return None if name.endswith("_") else results

    def _compute(self, func: Any, operation: Operation, args: Any, kwargs: dict[str, Any]) -> Any:
        """Python's numbers are operands too, where they are the second of two."""
        tensors = _tensors((args, kwargs))
        operands = [Value(memory.to_numpy(x), self.precision(x)) for x in tensors]
        binary = operation.kind in ("add", "multiply", "quotient", "step") and _is_float(tensors[0].dtype)
        scalar = binary and len(args) == 2 and type(args[1]) in (int, float) and "arg" not in operation.name
        if scalar:
            operands.append(Value(np.array(float(args[1])), self.arithmetic.join([])))
        returned = []

        def call(data: list[np.ndarray]) -> list[np.ndarray]:
            moved = [
                x if new is old.data else _laid_out_as(x, new)
                for x, old, new in zip(tensors, operands, data, strict=False)
            ]
            new_args, new_kwargs = replace_leaves((args, kwargs), _is_tensor, moved)
            returned.append(func(*((new_args[0], float(data[-1])) if scalar else new_args), **new_kwargs))
            return [memory.to_numpy(y) for y in _tensors(returned)]

        values = self.arithmetic.apply(operation, operands, call)
        pairs = zip(_tensors(returned), values, strict=True)
        results = [_laid_out_as(y, value.data) if _is_float(y.dtype) else y for y, value in pairs]
        for y, value in zip(results, values, strict=True):
            self.mark(y, value.precision)
        return replace_leaves(returned[0], _is_tensor, results)


def _laid_out_as(x: Any, values: np.ndarray) -> Any:
    """Later views may rely on the strides."""
    new = memory.from_numpy(values, x.device)
    return new if x.is_contiguous() else torch.empty_like(x, dtype=new.dtype).copy_(new)


def _describe(name: str, args: Any, kwargs: dict[str, Any]) -> Operation:
    operation = operation_named(name)
    name = operation.name
    if name == "div" and kwargs.get("rounding_mode"):
        return operation_named("floordiv")
    if name == "sort" and kwargs.get("stable"):
        return operation_named("argmax")
    if name in ("add", "sub", "rsub") and kwargs.get("alpha", 1) != 1:
        return operation._replace(kind="fused")
    if name in ("indexput", "unsafeindexput") and args[3:] and args[3]:
        return Operation(name, "sum", args[2].numel() // max(args[0][:1].numel(), 1) + 1)
    if operation.kind not in ("sum", "product"):
        return operation
    if name in _MATRIX_PRODUCTS:
        return operation.over(args[_MATRIX_PRODUCTS[name]].shape, -1, _MATRIX_PRODUCTS[name])
    if name in ("sum", "mean", "nansum", "cumsum", "prod", "cumprod"):
        axes = args[1] if args[1:] else kwargs.get("dim")
        return operation.over(args[0].shape, None if axes == [] else axes)
    if name == "convolution":
        return operation._replace(terms=math.prod(args[1].shape[1:]))
    if name == "convolutionbackward":
        return operation._replace(terms=max(args[0].numel() // args[0].shape[1], args[2][:, 0].numel()))
    return operation


def _moments(x: Any, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> tuple[Any, Any]:
    axes = list(dim or range(x.dim()))
    count = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    deviations = (x - x.mean(axes, keepdim=True)).abs()
    return (deviations * deviations).sum(axes, keepdim=keepdim) / max(count, 0), x.mean(axes, keepdim=keepdim)


_FORMULAS: dict[Any, Callable[..., Any]] = {
    aten.var_mean.correction: _moments,
    aten.var.correction: lambda *args, **kwargs: _moments(*args, **kwargs)[0],
    aten.std.correction: lambda *args, **kwargs: _moments(*args, **kwargs)[0].sqrt(),
    aten.add.Tensor: lambda x, y, alpha=1: NotImplemented if alpha == 1 else x + y * alpha,
    aten.sub.Tensor: lambda x, y, alpha=1: NotImplemented if alpha == 1 else x - y * alpha,
}
"""Operators whose decompositions in torch end in one that is just as fused."""
