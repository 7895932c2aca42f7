"""Derivatives of PyTorch functions."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FunctionType
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.autograd.function import FunctionCtx
from torch.overrides import TorchFunctionMode

from ..._tree import leaves
from ..autodiff import Flat, Generators, NoSecondOrder, Pullback, Storage
from ..strides import overlaps_itself
from .compat import AccumulateGrad, is_view

MATH = torch
CONJUGATES = False
allow_float64 = nullcontext

_REENTRANT = re.compile(r"compatible\s+with \.grad\(\)")
"""How a reentrant checkpoint refuses `torch.autograd.grad`."""
_MARGIN = 1024
"""The elements to each side of a padded copy. That keeps its alignment, and covers a tile."""
_FILLER = -6.0
"""What the margins of floats hold. Those of integers hold 0, which is a safe index."""


def vjp(fn: Flat, primals: Sequence[Any], *, differentiable: bool = False) -> tuple[list[Any], Pullback]:
    """Tensors that require a gradient are used as they are, so `fn` may close over them. `.grad` is left alone."""
    with torch.enable_grad():
        primals = [x if x.requires_grad else x.detach().requires_grad_() for x in primals]
        outputs = list(fn(primals))

    def pullback(cotangents: Sequence[Any]) -> list[Any]:
        live = [(y, u) for y, u in zip(outputs, cotangents, strict=True) if y.requires_grad]
        if not live:
            return [None] * len(primals)
        ys, us = zip(*live, strict=True)
        try:
            gradients: Sequence[Any] = torch.autograd.grad(
                ys, primals, us, allow_unused=True, create_graph=differentiable
            )
        except RuntimeError as error:
            if not _REENTRANT.search(str(error)):
                raise
            if differentiable:
                raise NoSecondOrder(
                    "a reentrant checkpoint's gradient cannot be differentiated; pass it use_reentrant=False"
                ) from error
            gradients = _by_backward(fn, primals, cotangents)
        return [g if g is None or g.layout == torch.strided else g.to_dense() for g in gradients]

    return outputs, pullback


class _Observer(TorchFunctionMode):
    """Shows the tensors that go into each operation, and those that come out."""

    def __init__(self, see: Callable[[list[Any], list[Any]], None]) -> None:
        super().__init__()
        self._see = see

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._see(*([x for _, x in leaves(tree) if isinstance(x, torch.Tensor)] for tree in ((args, kwargs), result)))
        return result


def _by_backward(fn: Flat, primals: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
    """Runs `fn` again, and then `backward()`. Each `.grad` that this writes is put back."""
    primals = [x if x.is_leaf else x.detach().requires_grad_() for x in primals]
    used = list(primals)
    with torch.enable_grad(), _Observer(lambda inputs, _: used.extend(x for x in inputs if x.requires_grad)):
        outputs = list(fn(primals))
    live = [(y, u) for y, u in zip(outputs, cotangents, strict=True) if y.requires_grad]
    saved = [(x, x.grad) for x in _leaves_under([*used, *(y for y, _ in live)])]
    try:
        for x, _ in saved:
            x.grad = None
        torch.autograd.backward([y for y, _ in live], [u for _, u in live], retain_graph=True)
        return [x.grad for x in primals]
    finally:
        for x, gradient in saved:
            x.grad = gradient


def _leaves_under(tensors: list[Any]) -> list[Any]:
    """The tensors whose `.grad` a backward pass from these would add to."""
    found = {id(x): x for x in tensors if x.is_leaf}
    pending = [x.grad_fn for x in tensors]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if isinstance(node, AccumulateGrad):
                found[id(node.variable)] = node.variable
            pending += [earlier for earlier, _ in node.next_functions]
    return list(found.values())


def jvp(fn: Flat, primals: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(x, v) for x, v in zip(primals, tangents, strict=True)]
        return [forward_ad.unpack_dual(y).tangent for y in fn(duals)]


def compile_function(fn: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        return fn(*args)

    # Dynamo counts compilations for each code object, and past a limit it runs eagerly. So each gets its own.
    return torch.compile(FunctionType(call.__code__.replace(), globals(), closure=call.__closure__), dynamic=False)


def _memory(x: Any) -> Any:
    """All the bytes of a tensor's storage."""
    return torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())


class _Holder(torch.nn.Module):
    """Lets `functional_call` swap the tensors of several modules around any call."""

    def forward(self, call: Callable[[], Any]) -> Any:
        return call()


class _Tensors(Storage):
    mutable = assignable = True

    def track(self, x: Any) -> Any:
        return x.requires_grad_()

    def is_marked(self, x: Any) -> bool:
        return x.requires_grad and not isinstance(x, torch.nn.Parameter)

    def is_trainable(self, x: Any) -> bool:
        return isinstance(x, torch.Tensor) and x.requires_grad

    def may_share_memory(self, x: Any, y: Any) -> bool:
        return x.layout == y.layout == torch.strided and x.untyped_storage() is y.untyped_storage()

    def is_contiguous(self, x: Any) -> bool:
        return x.is_contiguous()

    def laid_out(self, x: Any, order: Sequence[int]) -> Any:
        copy = torch.empty_permuted(x.shape, list(order), dtype=x.dtype, device=x.device).copy_(x.detach())
        return copy.requires_grad_(x.requires_grad)

    def padded(self, x: Any) -> Any:
        buffer = torch.full((x.numel() + 2 * _MARGIN,), _FILLER if x.is_floating_point() else 0, device=x.device)
        view = buffer.to(x.dtype)[_MARGIN:-_MARGIN].view(x.shape).copy_(x.detach())
        return view.requires_grad_(x.requires_grad)

    def written_around(self, copies: Sequence[Any], originals: Sequence[Any]) -> list[int]:
        tensors = {place: x for place, x in enumerate(copies) if isinstance(x, torch.Tensor)}
        places = []
        for place, x in tensors.items():
            after = _memory(x)
            before = _memory(originals[place])
            if (x.is_contiguous() and x.nbytes == len(after)) or len(after) != len(before):
                continue
            changed = after != before
            for view in (y for y in tensors.values() if self.may_share_memory(x, y)):
                size = view.itemsize
                strides = [size * stride for stride in view.stride()]
                changed.as_strided((*view.shape, size), (*strides, 1), size * view.storage_offset()).fill_(False)
            if changed.any():
                places.append(place)
        return places

    def without_recompiling(self) -> AbstractContextManager[Any]:
        """Past Dynamo's limit a function runs eagerly for good, and later tests would not reach its kernel."""
        return torch.compiler.set_stance("eager_on_recompile") if "torch._dynamo" in sys.modules else nullcontext()

    def is_module(self, x: Any) -> bool:
        return isinstance(x, torch.nn.Module)

    @contextmanager
    def enable_tape(self) -> Iterator[None]:
        with torch.inference_mode(False), torch.enable_grad():
            yield

    def off_tape(self, outputs: Sequence[Any]) -> list[int]:
        return [i for i, y in enumerate(outputs) if not self.is_trainable(y)]

    def declared_constants(self, call: Callable[[], list[Any]]) -> list[int]:
        """A marked tensor looks like a detached one afterwards, so the marking itself is watched, and followed."""
        declared: list[Any] = []
        mark = FunctionCtx.mark_non_differentiable

        def note_marks(ctx: Any, *tensors: Any) -> None:
            declared.extend(tensors)
            mark(ctx, *tensors)

        def is_declared(x: Any) -> bool:
            is_float = isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())
            return is_float and not x.requires_grad and any(self.may_share_memory(x, y) for y in declared)

        def see(inputs: list[Any], outputs: list[Any]) -> None:
            if any(y.requires_grad for y in outputs):  # a built-in operation, such as native_layer_norm
                declared.extend(y for y in outputs if not (y.requires_grad or is_view(y) or id(y) in map(id, inputs)))
            elif any(map(is_declared, inputs)):
                declared.extend(outputs)

        FunctionCtx.mark_non_differentiable = note_marks  # type: ignore[assignment, method-assign]
        try:
            with _Observer(see):
                results = call()
        finally:
            FunctionCtx.mark_non_differentiable = mark  # type: ignore[method-assign]
        return [place for place, y in enumerate(results) if is_declared(y)]

    def copy(self, x: Any, like: Any) -> Any:
        if x.layout != torch.strided or like.is_contiguous() or overlaps_itself(like.shape, like.stride(), 1):
            return x.clone()
        return x.new_empty_strided(like.shape, like.stride()).copy_(x)

    def alias(self, x: Any) -> Any:
        return x.view_as(x)

    def cast(self, x: Any, like: Any) -> Any:
        return x.to(like.dtype)

    def history(self, x: Any) -> Any:
        return x.grad_fn

    def strided_view(self, buffer: Any, shape: Sequence[int], strides: Sequence[int]) -> Any:
        return buffer.as_strided(tuple(shape), tuple(strides))

    def modules(self, candidates: dict[str, Any]) -> tuple[dict[str, Any], Callable[..., Any]]:
        holder = _Holder()
        prefixes: dict[str, str] = {}
        for name, module in candidates.items():
            if self.is_module(module):
                key = str(len(prefixes))
                prefixes[key] = name
                holder.add_module(key, module)
        if not prefixes:
            return super().modules(candidates)
        tensors = dict(holder.named_parameters()) | dict(holder.named_buffers())
        named = {f"{prefixes[key.partition('.')[0]]}.{key.partition('.')[2]}": x for key, x in tensors.items()}

        def run(state: dict[str, Any], call: Callable[[], Any]) -> Any:
            swapped = dict(zip(tensors, state.values(), strict=True))
            result = torch.func.functional_call(holder, swapped, (call,))
            state.update({name: swapped[key] for name, key in zip(state, tensors, strict=True)})
            return result

        return named, run


STORAGE: Storage = _Tensors()


class RandomState(Generators):
    def __init__(self, seed: int) -> None:
        self._cpu = torch.get_rng_state()
        self._gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def follows_layout(self) -> bool:
        now = RandomState(0)
        return not all(map(torch.equal, [self._cpu, *self._gpus], [now._cpu, *now._gpus]))

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        torch.cuda.set_rng_state_all(self._gpus)
