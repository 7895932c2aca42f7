"""The private names of torch that carry the mode to backward passes, workers and the whole process."""

from collections.abc import Callable
from multiprocessing.process import BaseProcess
from operator import methodcaller
from typing import Any

import torch
from torch.autograd.graph import Node

try:
    from torch._dynamo import eval_frame as _eval_frame
    from torch._functorch import eager_transforms as _transforms
    from torch.optim.optimizer import _global_optimizer_post_hooks as STEP_POST_HOOKS  # noqa: F401
    from torch.optim.optimizer import _global_optimizer_pre_hooks as STEP_PRE_HOOKS  # noqa: F401
    from torch.utils.checkpoint import _CheckpointFrame
    from torch.utils.data.dataloader import _BaseDataLoaderIter

    Engine = torch._C._ImperativeEngine
    current_node = torch._C._current_autograd_node
    _current_pass = torch._C._current_graph_task_id
    INFERENCE_GUARD = torch._C._InferenceMode
    next_node_number = torch._C._autograd._get_sequence_nr
    EAGER = _eval_frame.DynamoStance("force_eager")
    set_stance = _eval_frame._set_stance
    _skip_code = _eval_frame.skip_code
    _eval_frame._stance, _transforms._vjp_with_argnums, torch.autograd.Variable._execution_engine  # noqa: B018
except (AttributeError, ImportError) as error:
    raise ImportError(
        f"torch {torch.__version__} lacks a name that lastbit needs ({error}); upgrade lastbit, or use torch 2.13"
    ) from error

node_number: Callable[[Node], int] = methodcaller("_sequence_nr")

# Each is an object, and the name of its attribute.
ENGINE = torch.autograd.Variable, "_execution_engine"
VJP = _transforms, "_vjp_with_argnums"
RECOMPUTATION = _CheckpointFrame, "recompute_fn"
NEXT_BATCH = _BaseDataLoaderIter, "__next__"


def never_compile(function: Callable[..., object]) -> None:
    """Have Dynamo pass over this function's frames, as it does over torch's own, and not over those that it calls."""
    _skip_code(function.__code__)


def is_in_backward_pass() -> bool:
    return bool(_current_pass() != -1)


def stance() -> Any:
    return _eval_frame._stance


def target_of(process: BaseProcess) -> Any:
    return getattr(process, "_target", None)


def set_target(process: BaseProcess, target: Any) -> None:
    process._target = target  # type: ignore[attr-defined]


def is_loader_worker(process: BaseProcess) -> bool:
    """Whether it is about to work for a DataLoader: torch's, or a copy of it such as torchdata's."""
    return getattr(target_of(process), "__name__", None) == "_worker_loop"


def workers_of(iterator: Any) -> list[BaseProcess]:
    return list(getattr(iterator, "_workers", ()))


def kept_iterator(loader: Any) -> Any:
    """The iterator that holds a DataLoader's persistent workers, or None."""
    return getattr(loader, "_iterator", None)


def drop_kept_iterator(loader: Any) -> None:
    loader._iterator = None
