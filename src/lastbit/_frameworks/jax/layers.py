"""Runs JAX code without `jit`, so that its layers have values, and reads those under `vmap` and `checkpoint`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ..layers import Inputs, Observer, Site, Watcher

# The identity, which shows its argument once that has values. JAX caches traces, so they must not hold an observer.
_SHOW = Primitive("lastbit_show")
_OBSERVERS: list[Observer] = []


def _batch(arrays: Sequence[Any], axes: Sequence[int], site: Site) -> tuple[Any, int]:
    return _SHOW.bind(jnp.moveaxis(arrays[0], axes[0], 0), site=site), 0


_SHOW.def_impl(lambda x, site: _OBSERVERS[-1].see(site, x) if _OBSERVERS else x)
_SHOW.def_abstract_eval(lambda x, site: x)
mlir.register_lowering(_SHOW, lambda context, x, site: [x])
ad.primitive_jvps[_SHOW] = lambda arrays, tangents, site: (_SHOW.bind(arrays[0], site=site), tangents[0])
batching.primitive_batchers[_SHOW] = _batch


class _Jax(Watcher):
    def inputs_of(self, model: Any) -> Inputs | None:
        return Inputs("jax") if isinstance(model, jax.stages.Wrapped) else None

    @contextmanager
    def run(self, observer: Observer | None) -> Iterator[None]:
        if observer is None:
            yield
            return
        _OBSERVERS.append(observer)
        try:
            with jax.disable_jit():
                yield
        finally:
            _OBSERVERS.pop()

    def defer(self, site: Site, x: Any) -> Any:
        return _SHOW.bind(x, site=site) if isinstance(x, jax.core.Tracer) else None


WATCHER = _Jax
