"""The results of Keras layers, on any backend. They have no hooks, so `Operation.__call__` is wrapped for a while."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras

from .. import framework_of, to_numpy
from ..layers import Inputs, Observer, Site, Watcher, replaced

_FUSED = ("Dense", "EinsumDense", "Conv", "DepthwiseConv", "SeparableConv")


def _keep(layer: Any, undo: ExitStack) -> None:
    """Have `undo` put back what a call may change: statistics, and the states of generators and recurrent layers."""
    weights = {id(x) for x in layer.weights if not x.name.startswith("moving_")} if not layer.trainable else set()
    for variable in layer.non_trainable_variables:
        if id(variable) not in weights and not framework_of(variable.value).is_symbolic(variable.value):
            undo.callback(_put_back, variable, to_numpy(variable.value).copy())


def _put_back(variable: Any, values: Any) -> None:
    if to_numpy(variable.value).tobytes() != values.tobytes():
        variable.assign(values)


class _Keras(Watcher):
    def __init__(self, found: dict[str, Any]) -> None:
        super().__init__(found)
        self._roots = {id(x): x for x in found.values() if isinstance(x, keras.Layer)}

    def inputs_of(self, model: Any) -> Inputs | None:
        return Inputs(keras.backend.backend(), keywords=False) if isinstance(model, keras.Layer) else None

    @contextmanager
    def run(self, observer: Observer | None) -> Iterator[None]:
        thread, running = threading.get_ident(), list[str]()

        def observed(observer: Observer, original: Callable[..., Any], layer: Any, args: Any, kwargs: Any) -> Any:
            kind, is_model = type(layer).__name__, not running and isinstance(layer, keras.Model)
            if not running and isinstance(layer, keras.Layer) and id(layer) not in self._roots:
                _keep(self._roots.setdefault(id(layer), layer), undo)
            running.append("" if is_model else layer.name)
            name = "/".join(filter(None, running))
            if kwargs.get("training") is True:
                observer.training.append(name)

            def watched(activation: Callable[[Any], Any]) -> Callable[[Any], Any]:
                return lambda x: activation(observer.see(Site(name, kind, " (before its activation)"), x))

            try:
                with ExitStack() as inside:
                    if observer.widens and getattr(layer, "compute_dtype", None) in ("bfloat16", "float16"):
                        inside.callback(vars(layer).update, _dtype_policy=layer._dtype_policy)
                        vars(layer)["_dtype_policy"] = keras.DTypePolicy("float32")
                    # Other frameworks have the product and its activation as two layers.
                    activation = vars(layer).get("activation")
                    if kind.startswith(_FUSED) and activation not in (None, keras.activations.linear):
                        inside.callback(vars(layer).update, activation=activation)
                        vars(layer)["activation"] = watched(activation)
                    result = original(layer, *args, **kwargs)
            finally:
                running.pop()
            return observer.see(Site(name, kind), result) if name else result

        def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
            def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
                if observer is None or threading.get_ident() != thread:
                    return original(layer, *args, **kwargs)
                return observed(observer, original, layer, args, kwargs)

            return call

        with ExitStack() as undo:
            for root in self._roots.values():
                _keep(root, undo)
            if observer:
                undo.enter_context(replaced(keras.Operation, "__call__", wrap))
            yield


WATCHER = _Keras
