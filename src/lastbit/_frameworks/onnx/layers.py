"""The layers of each session that runs, whether it is the model or a function calls it."""

import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime as ort

from ..layers import Observer, Scales, Site, Watcher
from . import model_of
from .traced import Traced, Value

if TYPE_CHECKING:
    from .model import Model


class _Onnx(Watcher):
    def __init__(self, found: dict[str, Any]) -> None:
        super().__init__(found)
        kind = getattr(sys.modules.get(f"{__package__}.model"), "Model", ())
        self._models: dict[int, Model] = {id(x.session): x for x in found.values() if isinstance(x, kind)}
        self._traced: dict[int, Traced] = {}  # the arrays that the observer may ask about, by their ids

    @contextmanager
    def run(self, observer: Observer | None) -> Iterator[None]:
        thread, own_run = threading.get_ident(), ort.InferenceSession.run

        def run(session: Any, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
            if observer is None or threading.get_ident() != thread:
                return own_run(session, output_names, input_feed, run_options)
            if id(session) not in self._models:
                self._models[id(session)] = model_of(session)
            return self._in_pieces(self._models[id(session)], observer, output_names, input_feed)

        with ExitStack() as undo:
            if observer:
                undo.callback(self._traced.clear)
                ort.InferenceSession.run = run
                undo.callback(delattr, ort.InferenceSession, "run")  # the runtime's own is inherited
                for model in self._models.values():
                    model.watched = partial(self._in_pieces, model, observer, None)
                    undo.callback(setattr, model, "watched", None)
            yield

    def _in_pieces(
        self, model: "Model", observer: Observer, names: Sequence[str] | None, feeds: Mapping[str, Any]
    ) -> list[Value]:
        # What a function does between two sessions is unseen, so an input may come from any earlier output.
        earlier = 0
        for output in self._traced.values():
            earlier |= output.bits
        operand = observer.operand if observer.takes_operands else None
        outputs = model.in_pieces(feeds, earlier, partial(self._show, observer), operand)
        self._traced |= {id(output.value): output for output in outputs.values()}
        return [outputs[name].value for name in names or outputs]

    def _show(self, observer: Observer, site: Site, layer: Traced) -> Traced:
        if not isinstance(layer.value, np.ndarray):
            return layer
        self._traced[id(layer.value)] = layer
        new = observer.see(site, layer.value)
        return Traced(np.asarray(new, layer.value.dtype), self._traced.pop(id(layer.value)).bits)

    def confirm(self) -> None:
        for model in self._models.values():
            model.confirm()

    def scales(self) -> list[Scales]:
        return [scales for model in self._models.values() for scales in model.scales]

    def lineage(self, x: Any, add: int = 0) -> int | None:
        if (known := self._traced.get(id(x))) is None:
            return None
        self._traced[id(x)] = Traced(x, known.bits | add)
        return known.bits | add


WATCHER = _Onnx
