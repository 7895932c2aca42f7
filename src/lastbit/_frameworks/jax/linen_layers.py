"""The results of Flax linen modules, by an interceptor."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import jax.numpy as jnp
from flax import linen

from ..layers import Inputs, Observer, Site, Watcher, roots

_NARROW = (jnp.bfloat16, jnp.float16, "bfloat16", "float16")


def in_training(module: Any, kwargs: dict[str, Any]) -> bool:
    """Whether this is a call, in training mode, of Flax's dropout or batch norm. Linen and NNX have the same flags."""
    flag = "deterministic" if getattr(module, "rate", 0) else "use_running_average"
    given = kwargs.get(flag)
    return (getattr(module, flag, None) if given is None else given) is False


@contextmanager
def widened(module: Any, observer: Observer | None) -> Iterator[None]:
    """Have a 16-bit module compute in float32 for one call, if the observer asks for that."""
    dtype = vars(module).get("dtype")
    with ExitStack() as undo:
        if observer and observer.widens and dtype is not None and dtype in _NARROW:
            undo.callback(vars(module).update, dtype=dtype)
            vars(module)["dtype"] = jnp.float32
        yield


class _Linen(Watcher):
    def inputs_of(self, model: Any) -> Inputs | None:
        if not isinstance(model, linen.Module):
            return None
        if model.scope is None and self.found.get("") is model and not self.found.keys() & {"args[0]", "variables"}:
            raise TypeError(
                "a Flax linen module holds no weights; pass model.bind(variables), "
                "or a function that calls model.apply(variables, ...)"
            )
        return Inputs("jax")

    @contextmanager
    def run(self, observer: Observer | None) -> Iterator[None]:
        def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            with widened(module := context.module, observer):
                result = call(*args, **kwargs)
            if observer is None or context.method_name == "setup" or module.scope is None or not module.path:
                return result
            name = "/".join(module.path)
            if in_training(module, kwargs):
                observer.training.append(name)
            if context.method_name != "__call__":
                if context.method_name.startswith("_"):
                    return result
                name += f".{context.method_name}"
            return observer.see(Site(name, type(module).__name__), result)

        with ExitStack() as undo:
            for _, module in roots(self.found, linen.Module):
                if module.scope is not None:  # a bound module counts the keys that it has drawn, and may be mutable
                    _keep(module.scope.rng_counters, undo)
                    for collection in module.scope.variables().values():
                        _keep(collection, undo)
            if observer:
                undo.enter_context(linen.intercept_methods(intercept))
            yield


def _keep(tree: Any, undo: ExitStack) -> None:
    if isinstance(tree, dict):
        undo.callback(tree.update, dict(tree))
        undo.callback(tree.clear)
        for child in tree.values():
            _keep(child, undo)


WATCHER = _Linen
