"""The results of Flax NNX modules. They have no hooks, so each class's `__call__` is wrapped for a while."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import jax
from flax import nnx

from ..layers import Inputs, Observer, Site, Watcher, replaced, roots
from .linen_layers import in_training, widened


def _subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_subclasses, type.__subclasses__(kind)))


def _keep(root: Any, undo: ExitStack) -> None:
    """Have `undo` put back each variable, such as a batch norm's statistics or a generator's count."""
    for _, node in nnx.iter_graph(root):
        if isinstance(node, nnx.Variable) and not isinstance(value := node.get_raw_value(), jax.core.Tracer):
            undo.callback(_put_back, node, value)


def _put_back(variable: Any, value: Any) -> None:
    if variable.get_raw_value() is not value:
        variable.set_raw_value(value)


class _Nnx(Watcher):
    def __init__(self, found: dict[str, Any]) -> None:
        super().__init__(found)
        self._stateful = {id(x): x for x in found.values() if isinstance(x, nnx.Module | nnx.Rngs)}

    def inputs_of(self, model: Any) -> Inputs | None:
        return Inputs("jax") if isinstance(model, nnx.Module) else None

    @contextmanager
    def run(self, observer: Observer | None) -> Iterator[None]:
        thread, names, running = threading.get_ident(), dict[int, tuple[str, Any]](), list[Any]()

        def adopt(prefix: str, root: Any) -> None:
            for path, node in nnx.iter_graph(root):
                if isinstance(node, nnx.Module):
                    names.setdefault(id(node), (".".join(map(str, (prefix, *path) if prefix else path)), node))

        def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
            @wraps(original)
            def call(module: Any, *args: Any, **kwargs: Any) -> Any:
                if observer is None or threading.get_ident() != thread or (running and running[-1] is module):
                    return original(module, *args, **kwargs)
                if id(module) not in names:  # such as the copy that a transformation makes
                    outer = names[id(running[-1])][0] if running else None
                    is_model = outer is None and next(nnx.iter_children(module), None) is not None
                    adopt("" if is_model else ".".join(filter(None, [outer, type(module).__name__])), module)
                    if outer is None and not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(module)):
                        _keep(self._stateful.setdefault(id(module), module), undo)
                running.append(module)
                try:
                    with widened(module, observer):
                        result = original(module, *args, **kwargs)
                finally:
                    running.pop()
                name = names[id(module)][0]
                if in_training(module, kwargs):
                    observer.training.append(name)
                return observer.see(Site(name, type(module).__name__), result) if name else result

            return call

        with ExitStack() as undo:
            for root in self._stateful.values():
                _keep(root, undo)
            if observer:
                for prefix, root in roots(self.found, nnx.Module):
                    adopt(prefix, root)
                for kind in _subclasses(nnx.Module):
                    if "__call__" in vars(kind):
                        undo.enter_context(replaced(kind, "__call__", wrap))
            yield


WATCHER = _Nnx
