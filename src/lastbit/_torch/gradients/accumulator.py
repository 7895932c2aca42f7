"""One parameter's exact sum, and the hooks that add to it in place of autograd."""

import threading
import time
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ..._frameworks.torch import access, unseen
from ..._frameworks.torch.compat import is_view
from ..._frameworks.torch.memory import is_dtensor
from ..tensors import FLOAT_NAMES
from . import compat, kernels
from .sums import Spill, Sums
from .tensors import accumulating_node, check_dense, is_zero, local, memory_order, plain_work, thawed

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

# Seconds between looks at whether another thread has stored the first term.
_PAUSE = 1e-4


def _plain(gradient: Tensor, name: str) -> Tensor:
    """A tensor on the same memory that autograd does not follow."""
    check_dense(gradient, name)
    if gradient.dtype.to_real() not in FLOAT_NAMES:
        raise TypeError(f"{name} has a {gradient.dtype} gradient; set its grad_dtype to a float of 16 bits or more")
    own = access.without_subclass(gradient, name)
    if access.is_wrapper(own) or access.is_transformed(own) or own.is_meta:
        raise TypeError(
            f"the gradient of {name} is a {type(gradient).__name__} whose values are not in plain memory; "
            "leave it out of the parameters of exact_gradients"
        )
    if not access.span(own):
        access.check_storage(own, f"the gradient of {name}")
    return own.detach()


class _Kept(NamedTuple):
    """The rest of a sum. `high` is None if `.grad` holds it."""

    high: Tensor | None
    low: Tensor | None
    spill: Spill | None


class Mark(NamedTuple):
    """What `.grad` was when a sum was kept."""

    gradient: "weakref.ref[Tensor]"
    version: int
    form: tuple[object, ...]
    checksum: int


class _Storing:
    """Says that a thread's first term is on its way to `.grad`. Only that thread's backward pass holds it, as a
    callback, so it goes when the pass does, even if a hook has raised."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        compat.at_end_of_backward(self)

    def __call__(self) -> None:
        pass


class Accumulator:
    """A sum is a vector in the order of the parameter's memory, with a complex number as two.

    It lasts until `.grad` is replaced or written. torch counts most writes, and a checksum finds those through `.data`,
    NumPy or a fused kernel.

    Attributes:
        by_value: Whether only the checksum counts, because DDP moves the gradient between its buckets.
        copies: How many times this rank counts a `.grad` that was written, so that ranks which share it count it right.
        attached: Whether FSDP's reduction is exact for this parameter.
        hooks: Those that the last `release` removes.
    """

    split = "fixed"

    def __init__(self, parameter: Tensor, name: str) -> None:
        self.parameter = parameter
        self.name = name
        self.by_value = False
        self.copies = 1
        self.attached = False
        self._kept: _Kept | None = None
        self._mark: Mark | None = None
        self._storing: weakref.ref[_Storing] | None = None
        self._users = 1
        self._arrived = False
        self._lock = threading.RLock()
        with thawed(parameter):
            self.hooks = [parameter.register_hook(self._on_gradient)]
            if is_dtensor(parameter):
                self.hooks.append(parameter.register_post_accumulate_grad_hook(self._check_dtensor))

    @staticmethod
    def find(parameter: Tensor) -> "Accumulator | None":
        """The parameter's one accumulator, if it has one."""
        for hook in compat.hooks_of(parameter):
            if isinstance(found := getattr(hook, "__self__", None), Accumulator):
                return found
        return None

    def shared(self) -> "Accumulator":
        """For one more user, who must `release` it too."""
        self._users += 1
        return self

    @property
    def released(self) -> bool:
        return not self._users

    def release(self) -> None:
        self._users -= 1
        if not self._users:
            self.forget()
            for hook in self.hooks:
                hook.remove()

    # Autograd

    @torch.compiler.disable
    def _on_gradient(self, gradient: Tensor | None) -> None:
        """This also runs for `autograd.grad`, and ahead of hooks that change the gradient. The node's hook does not.

        torch replaces the node when the parameter is converted, or when no graph holds it, so find it each time.
        """
        self._arrived = True
        node = accumulating_node(self.parameter)
        with self._lock:
            if self not in node.metadata:
                node.metadata[self] = node.register_prehook(self._accumulate), node.register_hook(self._after)

    @torch.compiler.disable
    def _accumulate(self, gradients: tuple[Tensor | None]) -> tuple[None] | None:
        (term,) = gradients
        if not self._users:
            return None
        if term is not None:
            check_dense(term, self.name)
        with self._lock:
            # Autograd stores the first term itself, with no copy. Another thread's may be on its way there.
            while self._storing_thread() not in (None, threading.get_ident()):
                time.sleep(_PAUSE)
            if (held := self.parameter.grad) is None:
                self.forget()
            self._storing = weakref.ref(_Storing()) if held is None else None
        if term is None or held is None:
            return None
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"backward(create_graph=True) would add to the gradient of {self.name}, and an exact sum has no graph; "
                "use torch.autograd.grad, or set the gradients to None first"
            )
        if is_dtensor(term):
            held = _place_gradient(self.parameter)
            term = _placed_like(term, held)
        term = local(term)
        with self._lock, plain_work():
            term = access.readable(term, f"the gradient of {self.name}") if term.numel() else term
            self.add(Sums(self.flatten(term.to(held.dtype))))
            self.copies = 1
        return (None,)

    def _storing_thread(self) -> int | None:
        reference = self._storing
        storing = reference and reference()
        return storing.thread if storing else None

    @torch.compiler.disable
    def _after(self, *_: object) -> None:
        if self._storing_thread() == threading.get_ident():
            self._storing = None

    @torch.compiler.disable
    def _check_dtensor(self, parameter: Tensor) -> None:
        arrived = self._arrived
        self._arrived = False
        if not (arrived or self.attached):
            raise RuntimeError(
                f"FSDP has reduced and rounded the gradient of {self.name} by itself; "
                "call gradients.attach(model) before the first backward pass"
            )
        if self.held is not None:
            _place_gradient(parameter)

    # Layout

    @property
    def order(self) -> tuple[int, ...] | None:
        return memory_order(local(self.parameter))

    @property
    def held(self) -> Tensor | None:
        """`.grad`, as it lies in memory."""
        return compat.GRAD.__get__(self.parameter)

    @property
    def dtype(self) -> torch.dtype:
        """That of the gradient."""
        held = self.held
        return held.dtype if held is not None else getattr(self.parameter, "grad_dtype", None) or self.parameter.dtype

    @property
    def sum_dtype(self) -> torch.dtype:
        """That of the `high` of its sums."""
        return self.dtype.to_real()

    @property
    def _gradient(self) -> Tensor:
        """A `.grad` that exists."""
        held = self.held
        assert held is not None
        return held

    def _arrange(self, x: Tensor) -> Tensor:
        x = _plain(x, self.name)
        shape = local(self.parameter).shape
        if x.shape != shape:
            raise ValueError(f"{self.name} has shape {tuple(shape)}, but its gradient has {tuple(x.shape)}; clear that")
        return x if (order := self.order) is None else x.permute(order)

    def flatten(self, x: Tensor) -> Tensor:
        """A tensor of the parameter's shape as a vector: a view if possible, and else a copy."""
        x = self._arrange(x)
        if not (x.is_contiguous() and access.span(x)):
            x = torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x)
        return (torch.view_as_real(x) if x.is_complex() else x).view(-1)

    def vector(self) -> Tensor:
        """`.grad`, flattened. Pass it to `show` after any change."""
        return self.flatten(local(self._gradient))

    def show(self, vector: Tensor) -> None:
        """Make `.grad` hold what was written into its vector."""
        own = local(self._gradient)
        if vector.data_ptr() != own.data_ptr():
            access.check_writable(own, f"the gradient of {self.name}")
            target = self._arrange(own)
            values = torch.view_as_complex(vector.view(-1, 2)) if own.is_complex() else vector
            target.data.copy_(values.view(target.shape))
        if not is_view(own):  # or every gradient in the same buffer would seem to have been written
            torch.autograd.graph.increment_version(own)
        unseen.note_exact_gradient(own)

    # The sum

    def forget(self) -> None:
        self._drop_sum()
        self.copies = 1

    def _drop_sum(self) -> None:
        self._kept = None
        self._mark = None

    def _version(self) -> int:
        held = self._gradient
        return compat.version(held) + compat.version(local(held))

    def _form(self, vector: Tensor) -> tuple[object, ...]:
        return vector.dtype, vector.device, vector.shape, self.order

    def keep(self, sums: Sums, vector: Tensor, checksum: int | None = None) -> None:
        """Hold on to the sum for as long as `.grad`, whose vector this is, stays as it is now."""
        high = None if sums.high is vector else sums.high
        if high is None and sums.low is None and sums.spill is None:
            self._drop_sum()
            return
        self._kept = _Kept(high, sums.low, sums.spill)
        self._set_mark(vector, checksum)

    def _set_mark(self, vector: Tensor, checksum: int | None = None) -> None:
        self._mark = Mark(
            gradient=weakref.ref(self._gradient, self._on_gradient_gone),
            version=self._version(),
            form=self._form(vector),
            checksum=checksum or kernels.checksum(vector),
        )

    def _on_gradient_gone(self, gradient: "weakref.ref[Tensor]") -> None:
        if (mark := self._mark) and mark.gradient is gradient and not self.by_value:
            self._drop_sum()

    def _is_as_marked(self, vector: Tensor) -> bool:
        mark = self._mark
        return bool(
            mark
            and (self.by_value or (mark.gradient() is self.held and mark.version == self._version()))
            and mark.form == self._form(vector)
            and mark.checksum == kernels.checksum(vector)
        )

    def take(self, vector: Tensor) -> Sums:
        """The exact sum, which is then the caller's. Its `high` may be the vector of `.grad` itself."""
        kept = self._kept if self._is_as_marked(vector) else None
        self._drop_sum()
        if kept:
            return Sums(vector if kept.high is None else kept.high, kept.low, kept.spill)
        return self._written(vector)

    def put_back(self, sums: Sums, vector: Tensor) -> None:
        """Undo `take`."""
        self.keep(sums, vector)

    def _written(self, vector: Tensor) -> Sums:
        """The sum that a `.grad` stands for after a write to it."""
        if self.copies == 1 or is_zero(vector):
            return Sums(vector)
        sums = Sums(torch.full_like(vector, -0.0))
        for _ in range(self.copies):
            sums.add(Sums(vector))
        return sums

    def nothing(self, vector: Tensor) -> Sums:
        """The sum of no terms."""
        return Sums(torch.full_like(vector, -0.0, dtype=self.sum_dtype))

    def add(self, other: Sums) -> None:
        """Add to a `.grad` that exists."""
        vector = self.vector()
        sums = self.take(vector)
        if sums.high is not vector:
            sums.high = vector.copy_(sums.high)
        if abs(other.high.data_ptr() - vector.data_ptr()) < vector.nbytes:  # they share memory
            other = Sums.joined([other])
        # After `zero_grad(set_to_none=False)`, the first term leaves no rest.
        checksum = sums.add(other, keep_rest=sums.low is not None or other.low is not None or not is_zero(vector))
        self.show(vector)
        self.keep(sums, vector, checksum)


def _place_gradient(parameter: Any) -> Any:
    """Give a DTensor's `.grad` the shards of its parameter. Autograd leaves it as the first term came, and torch 2.11
    replicates one whose shards are uneven. A replicated parameter may keep its gradient in parts."""
    held = compat.GRAD.__get__(parameter)
    pairs = zip(held.placements, parameter.placements, strict=True)
    wanted = tuple(has if has.is_partial() and own.is_replicate() else own for has, own in pairs)
    if held.placements != wanted:
        held = parameter.grad = parameter.grad.redistribute(placements=wanted)
    return held


def _placed_like(x: "DTensor", model: Any) -> Tensor:
    return x if x.placements == model.placements else x.redistribute(placements=model.placements)
