"""Calls a kernel or a reference on a flat list of arrays, and collects what it returns and what it may have written."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..._frameworks import framework_of, part, to_numpy
from ..._frameworks.autodiff import Storage
from ..._frameworks.base import Framework
from ..._tree import format_path, leaves, replace_leaves
from ..caches import with_caches_opened
from ..checks.arrays import arrays_within, is_data
from .reference import Randomness


def storage_of(x: Any) -> Storage:
    return part(framework_of(x).name, "autodiff").STORAGE


def named_leaves(arguments: Sequence[Any], roots: Sequence[str]) -> dict[str, Any]:
    """Each leaf of the arguments, under the name that the user would write. `roots` names the arguments."""
    return {roots[path[0]] + format_path(path[1:]): x for path, x in leaves(arguments)}


class FlatCall:
    """A user's function, from the arrays among its arguments to its results.

    The results are its outputs, and then the arguments and buffers that it can write, as it leaves them.

    Attributes:
        state: The parameters and buffers of its modules.
        outputs, targets: The place of each output, and of each array that it can write, at the latest call.
        unreached: The names of arrays that it returned inside objects that are no collections.
    """

    def __init__(
        self, fn: Callable[..., Any], arguments: tuple[Any, ...], roots: Sequence[str], framework: Framework
    ) -> None:
        self._fn = fn
        self._arguments = arguments
        self._roots = roots
        self._storage = part(framework.name, "autodiff").STORAGE
        given = named_leaves(arguments, roots)
        self._names = [name for name, x in given.items() if is_data(x)]
        self.state, self._with_state = self._storage.modules({"fn": getattr(fn, "__self__", fn), **given})
        self.outputs: dict[str, int] = {}
        self.targets: dict[str, int] = {}
        self.unreached: list[str] = []

    def __call__(self, arrays: list[Any]) -> list[Any]:
        storage = self._storage
        arguments = replace_leaves(self._arguments, is_data, arrays)
        buffers = {name: storage.copy(x, x) for name, x in self.state.items() if not storage.is_trainable(x)}
        state = self.state | buffers
        result = with_caches_opened(self._with_state(state, lambda: self._fn(*arguments)))
        outputs = {
            "output" + format_path(path): y
            for path, y in leaves(result)
            if is_data(y) or isinstance(y, int | float | complex)
        }
        self.unreached = list(arrays_within([("output", result)], outputs.values(), storage.is_module))
        # A function may also put a new array into a dict that it was given, or into its module.
        left = named_leaves(arguments, self._roots) | state
        handed = dict(zip(self._names, arrays, strict=True)) | buffers if storage.assignable else {}
        targets = {name: left[name] if is_data(left.get(name)) else x for name, x in handed.items()}
        self.outputs = {name: place for place, name in enumerate(outputs)}
        self.targets = {name: place for place, name in enumerate(targets, len(outputs))}
        return [*outputs.values(), *targets.values()]

    @contextmanager
    def holding(self, values: Mapping[str, np.ndarray]) -> Iterator[None]:
        """Within this, the parameters and buffers of these names have other values."""
        original = self.state
        self.state = {name: like(values[name], x) if name in values else x for name, x in original.items()}
        try:
            yield
        finally:
            self.state = original


class Kernel:
    """The function under test. Each call gets fresh copies of the inputs, and the same random numbers.

    Attributes:
        inputs: The user's arrays, by name.
        results: Those of its call on these, in NumPy.
        in_place: The inputs in whose memory that call returned an output.
        spills: The inputs that are views, and around which the latest call wrote.
        is_random: Whether it drew random numbers that follow an array's layout.
    """

    def __init__(self, flat: FlatCall, inputs: dict[str, Any], home: Framework, randomness: Randomness) -> None:
        self.flat = flat
        self.inputs = inputs
        self._home = home
        self._randomness = randomness
        self.spills: list[str] = []
        results = self._call(inputs)
        self.results = _on_host(results)
        self.is_random = randomness.follows_layout()
        self.in_place = [
            name
            for name, place in flat.targets.items()
            if any(self._is_same_array(results, output, place) for output in flat.outputs.values())
        ]

    def again(self, replacements: Mapping[str, Any]) -> list[np.ndarray] | None:
        """The results with other arrays in place of some inputs, or None if the kernel refuses them."""
        try:
            with part(self._home.name, "autodiff").STORAGE.without_recompiling(), np.errstate(all="ignore"):
                results = _on_host(self._call(self.inputs | dict(replacements)))
        except Exception:
            return None
        return results if len(results) == len(self.results) else None

    def _call(self, inputs: Mapping[str, Any]) -> list[Any]:
        self._randomness.replay(self._home)
        originals = list(inputs.values())
        copies = _copies(originals)
        results = self.flat(copies)
        spilt = part(self._home.name, "autodiff").STORAGE.written_around(copies, originals)
        self.spills = [name for place, name in enumerate(inputs) if place in spilt]
        return results

    def _is_same_array(self, results: list[Any], first: int, second: int) -> bool:
        x = results[first]
        y = results[second]
        shared = framework_of(x) is framework_of(y) and storage_of(x).may_share_memory(x, y)
        return shared and same_bits(self.results[first], self.results[second])


def like(values: np.ndarray, x: Any) -> Any:
    """These values as an array of the framework, dtype and device of `x`."""
    framework = framework_of(x)
    new = framework.from_numpy(values.astype(framework.dtype(x)), x)
    return part(framework.name, "interception").copies([x], [new])[0]


def same_bits(x: np.ndarray, y: np.ndarray) -> bool:
    return x.tobytes() == y.tobytes()


def _on_host(arrays: Sequence[Any]) -> list[np.ndarray]:
    return [np.array(to_numpy(x)) for x in arrays]


def _copies(arrays: Sequence[Any]) -> list[Any]:
    """Each in its own framework, since NumPy arrays may come along with another's."""
    result = list(arrays)
    for framework in dict.fromkeys(map(framework_of, arrays)):
        places = [i for i, x in enumerate(arrays) if framework_of(x) is framework]
        copies = part(framework.name, "interception").copies([arrays[i] for i in places])
        for i, copy in zip(places, copies, strict=True):
            result[i] = copy
    return result
