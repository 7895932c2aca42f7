"""The private names of torch that `exact_gradients` needs. Its tests fail if one changes its meaning."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import cache, partial, wraps
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

try:
    from torch._dynamo import compiled_autograd as _compiled_autograd
    from torch.utils._python_dispatch import TorchDispatchMode  # noqa: F401

    GRAD: Any = vars(torch._C.TensorBase)["grad"]  # the descriptor, whatever a subclass has put in its place
    _storage_users = torch._C._storage_Use_Count
    without_modes = torch._C._DisableTorchDispatch
    at_end_of_backward = torch.autograd.Variable._execution_engine.queue_callback
    _graph_task = torch._C._current_graph_task_id
except (AttributeError, ImportError, KeyError) as error:
    raise ImportError(
        f"torch {torch.__version__} lacks a name that lastbit needs ({error}); upgrade lastbit, or use torch 2.13"
    ) from error

T = TypeVar("T", bound=Tensor)
Node = Any
"""One of autograd's. torch's stubs lack most of what a node has."""
Watcher = Callable[..., None]


def in_backward() -> bool:
    return bool(_graph_task() != -1)


def in_compiled_autograd() -> bool:
    return bool(_compiled_autograd.in_compiled_autograd_region)


def version(x: Tensor) -> int:
    """It grows when torch writes into the tensor, or into any view of the same base."""
    return int(x._version)


def hooks_of(x: Tensor) -> list[Callable[..., Any]]:
    return list((x._backward_hooks or {}).values())


def replace_grad(kind: type[Tensor], descriptor: property) -> None:
    for name in ("grad", "_grad"):
        setattr(kind, name, descriptor)


def _holders_of_grad(x: Tensor) -> tuple[int, int]:
    """Counts that grow with the references to `.grad`, and to its memory."""
    grad = GRAD.__get__(x)
    own = getattr(grad, "_local_tensor", grad)
    references = sys.getrefcount(grad) - (own is grad)
    return references, _storage_users(own.untyped_storage()._cdata)


@cache
def _fewest_holders() -> tuple[int, int]:
    probe = torch.empty(0, device="cpu")
    GRAD.__set__(probe, torch.empty(0, device="cpu"))
    return _holders_of_grad(probe)


def is_grad_held(x: Tensor, with_memory: bool) -> bool:
    """Whether anything but `x` refers to its `.grad`, or else to the memory of that."""
    if GRAD.__get__(x) is None:
        return False
    references, users = _holders_of_grad(x)
    least_references, least_users = _fewest_holders()
    return references > least_references or (with_memory and users > least_users)


def wrapper(kind: type[T], shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> T:
    """A contiguous tensor of a subclass, with no memory."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def result_shapes(node: Node) -> list[tuple[int, ...]]:
    """Those of the results of the operator that made a node."""
    return [tuple(each.shape) for each in node._input_metadata]


def module_of_function(kind: type) -> str | None:
    """For the class of a node, the module that defines its `autograd.Function`, if it has one."""
    return getattr(getattr(kind, "_forward_cls", None), "__module__", None)


def base_of(x: Tensor) -> Tensor:
    """The tensor that it is a view of, or else itself."""
    return x if x._base is None else x._base


def around_backward(function: Callable[..., Any]) -> None:
    """Have it run each pass that adds to `.grad`. It takes the roots, `create_graph`, and what starts the pass."""
    run = torch.autograd._engine_run_backward

    @wraps(run)
    def around(roots: Any, *args: Any, **kwargs: Any) -> Any:
        work = partial(run, roots, *args, **kwargs)
        if not kwargs.get("accumulate_grad"):
            return work()
        return function(roots, args[2] if len(args) > 2 else kwargs.get("create_graph", False), work)

    torch.autograd._engine_run_backward = around  # type: ignore[assignment]


def own_parameter(module: torch.nn.Module, name: str) -> Tensor | None:
    """Without running any property of that name."""
    return module._parameters.get(name)


def run_first_after_accumulating(x: Tensor, handle: RemovableHandle) -> None:
    """Put a post-accumulate hook ahead of the others, as FSDP calls them."""
    hooks = x._post_accumulate_grad_hooks
    assert isinstance(hooks, OrderedDict)
    hooks.move_to_end(handle.id, last=False)


def local_tensor(x: "DTensor") -> Tensor:
    """A DTensor's own part, as the same object each time."""
    return x._local_tensor


def _watch(owner: Any, name: str, before: Watcher | None = None, after: Watcher | None = None) -> None:
    """Make a class's or module's function pass its arguments to these too. torch has no hook for such calls."""
    function = getattr(owner, name)

    @wraps(function)
    def watched(*args: Any, **kwargs: Any) -> Any:
        if before:
            before(*args, **kwargs)
        result = function(*args, **kwargs)
        if after:
            after(*args, **kwargs)
        return result

    setattr(owner, name, watched)


def after_swapping(function: Callable[[Tensor], None]) -> None:
    """Call it with any tensor whose contents are swapped for another's, as `Module.to` does to a DTensor."""

    def notify(t1: Tensor, t2: Tensor) -> None:
        function(t1)
        function(t2)

    _watch(torch.utils, "swap_tensors", after=notify)


def reconnect_hooks(x: Tensor) -> None:
    """A swapped tensor still lists its hooks, but autograd calls them only once they are assigned again."""
    x._backward_hooks = x._backward_hooks
    if x._post_accumulate_grad_hooks is not None:
        x._post_accumulate_grad_hooks = x._post_accumulate_grad_hooks


def before_ddp_pass(function: Callable[[Any], None]) -> None:
    """Call it with any DistributedDataParallel that begins a pass, or stands in for one under `Join`."""

    @torch.compiler.disable
    def notify(wrapper: Any, /, *_: Any, **__: Any) -> None:
        function(wrapper)

    for name in ("_pre_forward", "_match_all_reduce_for_bwd_pass"):
        _watch(torch.nn.parallel.DistributedDataParallel, name, before=notify)


def ddp_bypasses_hook(wrapper: Any) -> bool:
    """Whether it reduces any gradient outside its buckets."""
    return bool(wrapper._use_python_reducer or wrapper._delay_all_reduce_params)


def after_sharding(function: Callable[[Tensor, Tensor], None]) -> None:
    """Call it with any parameter that `fully_shard` replaces, and with the replacement."""
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

    _watch(FSDPParam, "__init__", after=lambda self, param, *_, **__: function(param, self.sharded_param))


def before_flattening(function: Callable[[Sequence[Tensor]], None]) -> None:
    """Call it with the parameters that any FullyShardedDataParallel, the first FSDP, takes over."""
    from torch.distributed.fsdp._flat_param import FlatParamHandle

    _watch(FlatParamHandle, "__init__", before=lambda self, params, *_, **__: function(params))


def is_flattened(x: Tensor) -> bool:
    return hasattr(x, "_fsdp_flattened") or hasattr(x, "_is_flat_param")


class FsdpParameter(NamedTuple):
    """One parameter as FSDP2 manages it."""

    inner: Any

    @property
    def sharded(self) -> Tensor:
        return self.inner.sharded_param

    @property
    def unsharded(self) -> Tensor | None:
        """The parameter that the model computes with. It is made at the first all-gather, and stays."""
        return getattr(self.inner, "_unsharded_param", None)

    @property
    def axis(self) -> int:
        return int(self.inner.fsdp_placement.dim)

    def plain_gradient(self, gradient: Tensor) -> Tensor:
        """Under tensor parallelism, this rank's part of a gradient of `unsharded`."""
        return self.inner._get_grad_inner_tensor(gradient)


class FsdpGroup(NamedTuple):
    """The parameters that one `fully_shard` reduces together."""

    inner: Any

    @property
    def parameters(self) -> list[FsdpParameter]:
        return [FsdpParameter(parameter) for parameter in self.inner.fsdp_params]

    def find_replacements(self) -> None:
        """FSDP would notice a parameter that was replaced after `fully_shard` only in its first forward pass."""
        if not self.inner._reset_sharded_params:
            for parameter in self.inner.fsdp_params:
                parameter.reset_sharded_param()

    @property
    def process_groups(self) -> tuple["torch.distributed.ProcessGroup | None", "torch.distributed.ProcessGroup | None"]:
        """Those of the ranks that share out a parameter, and of the ranks that hold the same shard. Or None."""
        mesh = self.inner.mesh_info
        return getattr(mesh, "shard_process_group", None), getattr(mesh, "replicate_process_group", None)

    @property
    def is_customized(self) -> bool:
        return self.inner._all_reduce_hook is not None or self.inner.gradient_divide_factor is not None

    def customize(self, module: Any, reduce_scatter: Any, hook: Callable[[Tensor], None]) -> Callable[[], None]:
        """Set both through the module's public methods, and return what undoes that."""
        before = self.inner._reduce_scatter_comm
        module.set_custom_reduce_scatter(reduce_scatter)
        module.set_all_reduce_hook(hook)

        def undo() -> None:
            module.set_custom_reduce_scatter(before)
            module.set_all_reduce_hook(None)

        return undo


def fsdp_groups(module: Any) -> list[FsdpGroup]:
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [FsdpGroup(group) for group in groups if group is not None]
