"""Decides whether a tensor's memory may be read or written. Kernels take bare addresses, so each caller asks here.

A tensor that has a `span` goes to a kernel as it is. Any other is copied through its own operations, or is refused.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from operator import add, attrgetter, le
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from ..._arithmetic.optimizers.optimizer_step import Placement, placement
from ..strides import overlaps_itself
from . import compat

PLAIN = (Tensor, torch.nn.Parameter)
# The wrapper subclasses that have given back what was copied into them.
_LOSSLESS: set[tuple[type, torch.dtype]] = set()


def span(x: Tensor) -> tuple[int, int] | None:
    """The addresses between which the values of `x` lie, as its strides say. None if they don't, or if it is empty."""
    if type(x) not in PLAIN or not (x.is_cpu or x.is_cuda) or x.layout != torch.strided or x.is_nested or x.is_conj():
        return None
    found = _spans([x], [x.nbytes if x.is_contiguous() else extent(x)])
    return (found[0], found[1]) if found else None


def spans_alike(tensors: Sequence[Tensor], itemsizes: Sequence[int]) -> tuple[list[int], Placement] | None:
    """The ends of each `span` and the one placement, if the real tensors all have one dense layout on one device.

    It spares an optimizer's step most of the questions that `span` would ask of each tensor.
    """
    model = tensors[0]
    if type(model) not in PLAIN or not (model.is_cpu or model.is_cuda):
        return None
    try:
        shape, strides, device = model.shape, model.stride(), model.device
        for x in tensors[1:]:
            if type(x) not in PLAIN or x.stride() != strides or x.shape != shape or x.device != device:
                return None
    except RuntimeError:  # a nested or sparse tensor
        return None
    where = placement(shape, strides, 0, None)
    found = where and _spans(tensors, itemsizes, where.size)
    return (found, where) if found and where else None


def _spans(tensors: Sequence[Tensor], sizes: Sequence[int], count: int = 1) -> list[int] | None:
    """Each plain tensor's start and stop, if its storage holds `count` times its size in bytes, just as they read."""
    found: list[int] = []
    try:
        for x, size in zip(tensors, sizes, strict=True):
            storage, start = x.untyped_storage(), x.data_ptr()
            first, stop = storage.data_ptr(), start + size * count
            if not 0 < first <= start < stop <= first + storage.nbytes() or x.is_neg():
                return None
            found += start, stop
    except RuntimeError:  # a transform's wrapper has no storage to ask for
        return None
    return found


def addresses(tensors: Sequence[Tensor], extents: Sequence[int]) -> list[int] | None:
    """The start of each one's `span`, if all have one. It is for real tensors whose `extent` is known already."""
    found = []
    try:
        for x, size in zip(tensors, extents, strict=True):
            storage, start = x.untyped_storage(), x.data_ptr()
            first = storage.data_ptr()
            if type(x) not in PLAIN or not 0 < first <= start <= first + storage.nbytes() - size or x.is_neg():
                return None
            found.append(start)
    except RuntimeError:  # a sparse tensor or a transform's wrapper has no storage to ask for
        return None
    return found


def extent(x: Tensor) -> int:
    """The bytes from the start of the first element to the end of the last."""
    return (
        bool(x.numel())
        * (1 + sum((length - 1) * stride for length, stride in zip(x.shape, x.stride(), strict=True)))
        * x.itemsize
    )


def is_wrapper(x: Tensor) -> bool:
    """Whether `x` is of a subclass that defines its own operations, so that its storage means nothing."""
    return type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_transformed(x: Tensor) -> bool:
    """Whether `x` stands for another tensor, inside `torch.func` or functionalization."""
    return compat.is_functorch_wrapper(x) or (
        compat.is_functional(x) and (x.is_cpu or x.is_cuda)  # XLA's ordinary tensors are functional
    )


def has_values(x: Tensor) -> bool:
    return not (x.is_meta or (is_wrapper(x) and compat.is_fake(x)))


def _inner_tensors(x: Tensor) -> list[Tensor]:
    names = x.__tensor_flatten__()[0] if hasattr(x, "__tensor_flatten__") else ()
    return [inner for name in names if isinstance(inner := getattr(x, name), Tensor)]


def without_subclass(x: Tensor, name: str) -> Tensor:
    """A plain tensor on the same memory, if `x` is of a subclass that only adds to it. Otherwise `x`."""
    if type(x) in PLAIN or is_wrapper(x):
        return x
    with compat.without_torch_function():
        plain = Tensor.detach(x)
    if (plain.shape, plain.dtype) != (x.shape, x.dtype):
        raise TypeError(f"{name} is a {type(x).__name__} that is stored in another shape or dtype; unpack it first")
    return plain


def check_storage(x: Tensor, name: str) -> None:
    """Raise if torch's own operations would run off the end of the memory of `x`. They don't check."""
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} is a sparse, nested or MKL-DNN tensor; convert it to a dense one first")
    if is_wrapper(x):
        for inner in _inner_tensors(x):
            check_storage(inner, name)
        return
    x = without_subclass(x, name)
    if not x.numel() or x.is_meta or compat.is_zero_tensor(x) or is_transformed(x) or compat.is_functional(x):
        return
    needed, held = x.storage_offset() * x.itemsize + extent(x), x.untyped_storage().nbytes()
    if held < needed:
        raise ValueError(
            f"{name} needs {needed} bytes of storage but has {held}, as after sharding or offloading has freed it; "
            "make this call while the tensor is in memory"
        )


def check_readable(x: Tensor, name: str) -> None:
    """Raise unless the values of `x` can be copied into a plain tensor."""
    check_storage(x, name)
    if not has_values(x):
        raise ValueError(f"{name} is a meta or fake tensor, so it has no values; load or initialize it first")
    if is_transformed(x):
        raise TypeError(f"{name} belongs to a torch.func transform, which hides its memory; make this call outside it")
    if is_wrapper(x) and sum((t.shape, t.dtype) == (x.shape, x.dtype) for t in _inner_tensors(x)) > 1:
        raise TypeError(f"{name} is a {type(x).__name__}, which holds several tensors; pass each of them")


def readable(x: Tensor, name: str = "a tensor") -> Tensor:
    """The values of `x` in a plain tensor that a kernel may read: `x` itself if possible, and else a copy."""
    if span(x):
        return x
    check_readable(x, name)
    x = without_subclass(x, name)
    if span(x) or not (is_wrapper(x) or x.is_cpu or x.is_cuda):
        return x
    return plain_copy(x.detach(), torch.empty(x.shape, device="meta").stride())


def are_dense(tensors: Sequence[Tensor]) -> bool:
    """Whether all are of no subclass, and neither sparse nor nested. One `map` is far quicker than a loop."""
    return (
        set(map(type, tensors)) <= set(PLAIN)
        and set(map(attrgetter("layout"), tensors)) <= {torch.strided}
        and not any(map(attrgetter("is_nested"), tensors))
    )


def each_readable(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """`readable` of each. If there are many, and all are contiguous, it asks `span`'s questions of all at once."""
    if len(tensors) > 8 and are_dense(tensors):
        with suppress(RuntimeError):  # a transform's wrapper has no storage to ask for
            storages, starts = list(map(Tensor.untyped_storage, tensors)), list(map(Tensor.data_ptr, tensors))
            firsts = list(map(torch.UntypedStorage.data_ptr, storages))
            stops = map(add, starts, map(attrgetter("nbytes"), tensors))
            if (
                all(firsts)
                and all(map(le, stops, map(add, firsts, map(torch.UntypedStorage.nbytes, storages))))
                and all(map(Tensor.is_contiguous, tensors))
                and not (any(map(Tensor.is_neg, tensors)) or any(map(Tensor.is_conj, tensors)))
            ):
                return tensors
    return list(map(readable, tensors))


def plain_copy(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    """A copy, with these dense strides, of a tensor that has passed `check_readable`."""
    copy = torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device)
    copy.copy_(x)  # a subclass may wrap what this returns
    return copy


def check_writable(x: Tensor, name: str) -> None:
    """Raise unless torch's in-place operations can give each element of `x` its own value."""
    check_storage(x, name)
    if compat.is_zero_tensor(x):
        raise ValueError(f"{name} is one of autograd's zero tensors, which have no memory; pass its .clone()")
    if not x.is_contiguous() and overlaps_itself(x.shape, x.stride(), 1):
        raise ValueError(f"{name} is expanded or overlaps itself, so its elements share memory; pass its .clone()")


def check_replaceable(x: Tensor, name: str) -> None:
    """Raise unless `x` can be read into a copy, and then be given that copy's new values with `write`."""
    check_readable(x, name)
    check_writable(x, name)
    if not is_wrapper(x) or not x.numel() or (type(x), x.dtype) in _LOSSLESS:
        return
    refusal = TypeError(
        f"{name} is a {type(x).__name__}, which does not keep the values that are copied into it; "
        "use plain tensors, or torch's own operation"
    )
    trial = torch.arange(1, x.numel() + 1, dtype=torch.float64, device="cpu").sin().mul(99).to(x.device, x.dtype)
    try:
        with torch.no_grad():
            twin = x.detach().clone()
            twin.copy_(trial.view(x.shape))
            kept = torch.equal(plain_copy(twin, trial.view(x.shape).stride()).view(-1), trial)
    except Exception as error:  # a subclass refuses an operation with whatever exception it likes
        raise refusal from error
    if not kept:
        raise refusal
    _LOSSLESS.add((type(x), x.dtype))


def writing(x: Tensor) -> AbstractContextManager[object]:
    """The mode in which torch writes into `x`. Outside it, torch would write an inference tensor and then raise."""
    return torch.inference_mode() if not torch.compiler.is_compiling() and x.is_inference() else nullcontext()


def write(x: Tensor, values: Tensor) -> None:
    with torch.no_grad(), writing(x):
        x.copy_(values)


def share_memory(x: Tensor, y: Tensor) -> bool:
    """Whether two tensors that have spans have a byte in common."""
    return np.shares_memory(_outline(x), _outline(y))


def _outline(x: Tensor) -> np.ndarray:
    """An array at the tensor's addresses, on whatever device. It must never be read."""
    strides = tuple(stride * x.itemsize for stride in x.stride())
    fields = {"shape": tuple(x.shape), "strides": strides, "typestr": f"|V{x.itemsize}", "data": (x.data_ptr(), True)}
    return np.asarray(SimpleNamespace(__array_interface__={**fields, "version": 3}))
