"""How each framework shows the results of a model's layers, and keeps the model as it was."""

import inspect
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import import_module
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

# The watcher of each library, which is used only if the user has imported that library.
_WATCHERS = {
    "torch": "torch.layers",
    "jax": "jax.layers",
    "flax.linen": "jax.linen_layers",
    "flax.nnx": "jax.nnx_layers",
    "tensorflow": "tensorflow.layers",
    "keras": "tensorflow.keras_layers",
    "onnxruntime": "onnx.layers",
}


class Site(NamedTuple):
    """Where an array comes from: a layer's name and class, and which of its results this is, unless the first."""

    name: str
    kind: str
    part: str = ""


ROW = 1 << 30
"""A group of weights that is longer than any row."""


class Scales(NamedTuple):
    """How a layer is quantised.

    Attributes:
        weights: How many weights of a row share a scale, at most. None if the whole tensor does.
        inputs: Whether its input stays "float", or has a scale for each of its "rows", or one for the "tensor", or one
            that was "calibrated" beforehand.
        spare_bit: Whether the weights use half of their range, so that a kernel's sums can't overflow.
        everywhere: Whether layers with no weights round their inputs and results too.
        is_table: Whether it looks its weights up, as an embedding does.
        spare_input_bit: Whether its inputs use half of their range.
        is_assumed: Whether the port shows none of this. A float format may then have no scale at all.
    """

    format: str
    weights: int | None
    inputs: Literal["float", "rows", "tensor", "calibrated"]
    spare_bit: bool = False
    everywhere: bool = False
    is_table: bool = False
    spare_input_bit: bool = False
    is_assumed: bool = False


class Observer(Protocol):
    """What watchers report to. The model must go on with whatever `see` and `move` return."""

    training: list[str]  # the layers that were called in training mode
    widens: bool  # whether 16-bit layers are to compute in float32 in this run, as far as the library allows
    takes_operands: bool  # whether to call `operand`

    def operand(self, x: Any, weight: Any) -> Any:
        """Take an input of a layer that multiplies it by `weight`, or looks it up there. It gives the one to use.

        For a norm's input, `weight` is None.
        """

    def see(self, site: Site, result: Any) -> Any:
        """Take a layer's result: an array, or a collection of them."""

    def move(self, table: Any) -> Any:
        """Take a rounded constant, such as rotary frequencies."""

    def computes_in(self, dtype: np.dtype) -> None:
        """Learn that this dtype is in use, though no result may have it."""


class Inputs(NamedTuple):
    """What a module takes: a framework's arrays, floats of this dtype if it casts none itself, and on this device.

    It takes the arguments in `by_place` only by their places, though the model that it came from takes their names.
    """

    framework: str
    dtype: np.dtype | None = None
    like: Any = None
    keywords: bool = True
    by_place: tuple[str, ...] = ()


class Watcher:
    """One library's part in the runs of one model. `found` holds what the model is seen to refer to, by name."""

    def __init__(self, found: dict[str, Any]) -> None:
        self.found = found

    def inputs_of(self, model: Any) -> Inputs | None:
        """What `model` takes, if it is one of this library's modules."""
        return None

    @contextmanager
    def run(self, observer: Observer | None) -> Iterator[None]:
        """Surround one call of the model, and then undo its changes. Without an observer, it runs as it always does."""
        yield

    def confirm(self) -> None:
        """Raise a ValueError if the layers that were shown are another model's. It is asked if the outputs differ."""

    def scales(self) -> list[Scales]:
        """Those of each layer that can be seen to be quantised."""
        return []

    def defer(self, site: Site, x: Any) -> Any:
        """For an array that has no values yet, one that shows them to the observer later. Else None."""
        return None

    def lineage(self, x: Any, add: int = 0) -> int | None:
        """The union of the bits that were added to `x` and to all that it was computed from. None if it is unknown.

        In a run that widens, each 16-bit weight that is no norm's starts with a bit.
        """
        return None

    def shaped_like(self, new: Any, old: Any) -> Any:
        """`new`, with whatever else the model may read from `old`, such as strides."""
        return new


def watchers_for(model: Any, arguments: tuple[Any, ...]) -> list[Watcher]:
    found = _referents(model) | {f"inputs[{i}]": x for i, x in enumerate(arguments)}
    homes = [home for library, home in _WATCHERS.items() if library in sys.modules]
    return [_Generators(found), *(import_module(f"{__package__}.{home}").WATCHER(found) for home in homes)]


def _referents(model: Any) -> dict[str, Any]:
    """The model, and the objects that it is bound to or names. Other modules are found when they are called."""
    found = {"": model}
    if isinstance(model, partial):
        return _referents(model.func) | {f"args[{i}]": x for i, x in enumerate(model.args)} | model.keywords
    if inspect.ismethod(model):
        return {"self": model.__self__}
    if inspect.isfunction(model):
        with suppress(ValueError):  # a variable that is not yet assigned
            names = inspect.getclosurevars(model)
            found |= {**names.globals, **names.nonlocals}
    return found


def roots(found: dict[str, Any], kind: type) -> list[tuple[str, Any]]:
    """The modules among `found`, each with the prefix for its layers' names. One alone needs none."""
    modules = [(name, x) for name, x in found.items() if isinstance(x, kind)]
    return [("", modules[0][1])] if len(modules) == 1 else modules


@contextmanager
def replaced(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Wrap an attribute for a while."""
    original = vars(owner)[name]
    setattr(owner, name, wrap(original))
    try:
        yield
    finally:
        setattr(owner, name, original)


def keep_generator(x: Any, undo: ExitStack) -> None:
    """Have `undo` put `x` back, if it is a NumPy generator."""
    if isinstance(x, np.random.Generator):
        undo.callback(setattr, x.bit_generator, "state", x.bit_generator.state)
    elif isinstance(x, np.random.RandomState):
        undo.callback(x.set_state, x.get_state())


class _Generators(Watcher):
    """Python's and NumPy's."""

    @contextmanager
    def run(self, observer: Observer | None) -> Iterator[None]:
        with ExitStack() as undo:
            undo.callback(random.setstate, random.getstate())
            undo.callback(np.random.set_state, np.random.get_state(legacy=False))
            for x in self.found.values():
                keep_generator(x, undo)
            yield
