"""The observers of a model's runs: one that keeps each layer's result, and one that moves each by a rounding."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..._frameworks import framework_of, is_array
from ..._frameworks.layers import Site, Watcher
from ..._tree import Path, leaves, map_with_paths
from .layer import OUTPUT, Layer, coarser, is_float, unit
from .noise import is_whole, moved, moved_table, sample_of
from .sums import Sums, sums

_DEEPEST = 3  # levels of attributes, which reach the arrays of a cache
_OUTLIER = 20  # times a layer's root mean square

Held = Mapping[str, np.ndarray]
"""Discrete choices, by the label of the layer that makes them."""


def outputs_of(result: Any, path: Path = (), depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Each array or number in a result, by name, even inside an object such as a cache of keys and values."""
    for keys, x in leaves(result, path):
        if is_array(x) or (not depth and isinstance(x, int | float | complex)):
            yield OUTPUT + _suffix(keys), x
        elif depth < _DEEPEST and not callable(x) and isinstance(getattr(x, "__dict__", None), dict):
            yield from outputs_of(vars(x), keys, depth + 1)


def _suffix(path: Path) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)


def as_real(values: np.ndarray) -> np.ndarray:
    return np.stack([values.real, values.imag], -1) if values.dtype.kind == "c" else values


class _Run:
    """Names each array that the watchers show, and reads it. The model goes on with `held` in place of its own."""

    def __init__(self, watchers: list[Watcher], precision: str, held: Held) -> None:
        self.watchers, self.given, self.precision = watchers, precision, precision
        self._held = held
        self.training: list[str] = []
        self.unread: dict[str, str] = {}
        self.calls: Counter[tuple[str, str]] = Counter()
        self.deferred: dict[tuple[str, str], None] = {}

    def see(self, site: Site, result: Any) -> Any:
        arrays = [(path, x) for path, x in leaves(result) if is_array(x)]
        new = {}
        for place, (path, x) in enumerate(arrays):
            own = site._replace(part=site.part + _suffix(path)) if place else site
            if (y := self._see_array(own, x)) is not x:
                new[path] = y
        return map_with_paths(lambda path, x: new.get(path, x), result) if new else result

    def _see_array(self, site: Site, x: Any) -> Any:
        for watcher in self.watchers:
            if (later := watcher.defer(site, x)) is not None:
                self.deferred[site.name, site.part] = None
                return later
        self.calls[site.name, site.part] += 1
        if (call := self.calls[site.name, site.part]) > 1:
            site = site._replace(name=f"{site.name}#{call}")
        values = self.read(site.name + site.part, x)
        if values is None:
            return x
        x = self.take(site, x, values)
        choices = self._held.get(site.name + site.part)
        if choices is None or choices.shape != values.shape:
            return x
        new = framework_of(x).from_numpy(np.array(choices, values.dtype, order="C"), x)
        self._lineage(new, self._lineage(x) or 0)
        return new

    def _lineage(self, x: Any, add: int = 0) -> int | None:
        return next((bits for watcher in self.watchers if (bits := watcher.lineage(x, add)) is not None), None)

    def read(self, label: str, x: Any) -> np.ndarray | None:
        """The values of `x`, unless it has none, or they are no numbers."""
        framework = framework_of(x)
        try:
            if framework.compiling():
                raise TypeError("it is computed inside a graph")
            values = np.asarray(framework.to_numpy(x))
            if values.dtype.kind in "OSUmM" or values.dtype.names:
                raise TypeError("it holds no numbers")
        except (TypeError, ValueError, RuntimeError) as error:
            self.unread[label] = str(error).split(";")[0].partition("\n")[0]
            return None
        if is_float(dtype := values.real.dtype) and dtype.itemsize > 1:
            self.computes_in(dtype)
        return values if values.size else None

    def computes_in(self, dtype: np.dtype) -> None:
        self.precision = coarser(self.precision, dtype.name)

    def take(self, site: Site, x: Any, values: np.ndarray) -> Any:
        raise NotImplementedError

    def move(self, table: Any) -> Any:
        return table

    def enter(self, x: Any) -> Any:
        """Take one of the model's inputs."""
        return x


class Recorder(_Run):
    """Keeps a copy of each distinct result."""

    def __init__(self, watchers: list[Watcher], precision: str, held: Held) -> None:
        super().__init__(watchers, precision, held)
        self.layers: list[Layer] = []
        self._by_sample: dict[tuple[Any, ...], list[Layer]] = {}

    def _alike(self, values: np.ndarray) -> list[Layer]:
        sample = sample_of(values).tobytes()
        return self._by_sample.setdefault((values.shape, values.dtype, sample), [])

    def _same(self, values: np.ndarray) -> Layer | None:
        bits = f"u{min(values.itemsize, 8)}"
        return next((old for old in self._alike(values) if (old.values.view(bits) == values.view(bits)).all()), None)

    def take(self, site: Site, x: Any, values: np.ndarray) -> Any:
        values = as_real(values)
        if same := self._same(values):
            same.aliases.append(site.name + site.part)
        else:
            same = Layer(site.name, site.part, site.kind, values.copy(), self.precision, len(self.layers))
            same.ancestors = self._lineage(x)
            self.layers.append(same)
            self._alike(values).append(same)
        self._lineage(x, 1 << same.index)
        return x

    def enter(self, x: Any) -> Any:
        self.read("", x)
        self.unread.pop("", None)
        return x

    def outputs(self, result: Any) -> list[Layer]:
        """The model's outputs. One that is a layer's result shares that layer's array."""
        found: list[Layer] = []
        for name, x in outputs_of(result):
            if (values := self.read(name, x)) is not None:
                same = self._same(values := as_real(values))
                layer = Layer(name, "", OUTPUT, same.values if same else values.copy(), self.precision, -1)
                layer.index, layer.ancestors = len(self.layers) + len(found), self._lineage(x)
                found.append(layer)
        return found


class Mover(_Run):
    """Measures how far each result is from the recorded one, and then moves it by a rounding."""

    def __init__(
        self, watchers: list[Watcher], precision: str, held: Held, layers: list[Layer], seed: int, constants: bool
    ) -> None:
        super().__init__(watchers, precision, held)
        self._moves_constants = constants
        self.moved_constants = False
        self.changes: dict[int, Sums] = {}
        self._layers = {(layer.label, layer.is_output): layer for layer in layers}
        # A result is rounded to the format of the layer that takes it, as a float32 norm's is under autocast.
        self._taken_in = [layer.precision for layer in layers] or [precision]
        self._rng = np.random.default_rng([seed, round(1 / unit(layers[-1].precision))] if layers else seed)

    def _measure(self, label: str, is_output: bool, values: np.ndarray) -> Layer | None:
        layer, values = self._layers.get((label, is_output)), as_real(values)
        if layer is None or layer.values.shape != values.shape:
            return None
        self.changes[layer.index] = sums(layer.values, values, masks=not is_output)
        return layer

    def take(self, site: Site, x: Any, values: np.ndarray) -> Any:
        if (layer := self._measure(site.name + site.part, False, values)) is None:
            return x
        found, precision = self.changes[layer.index], self._taken_in[min(layer.index + 1, len(self._taken_in) - 1)]
        outliers = _OUTLIER * found.whole[2] ** 0.5
        return self._moved(x, values, precision, outliers if found.peak > outliers else None)

    def enter(self, x: Any) -> Any:
        values = self.read("", x)
        return x if values is None else self._moved(x, values, self._taken_in[0] if values.ndim > 1 else self.given)

    def move(self, table: Any) -> Any:
        if not self._moves_constants:
            return table
        precision, values = self.precision, self.read("", table)
        self.precision = precision
        if values is None or not is_float(values.dtype) or values.itemsize < 2:
            return table
        if unit(values.dtype.name) > unit(self._taken_in[-1]):
            return table  # it is narrower than all that the model computes, so its rounding is no excuse
        self.moved_constants = True
        return framework_of(table).from_numpy(moved_table(values, values.dtype.name, self._rng), table)

    def _moved(self, x: Any, values: np.ndarray, precision: str, outliers: float | None = None) -> Any:
        if not is_float(dtype := values.real.dtype) or dtype.itemsize < 2 or is_whole(as_real(values)):
            return x
        new = framework_of(x).from_numpy(moved(values, coarser(precision, dtype.name), self._rng, outliers), x)
        for watcher in self.watchers:
            new = watcher.shaped_like(new, x)
        return new

    def outputs(self, result: Any) -> None:
        for name, x in outputs_of(result):
            if (values := self.read(name, x)) is not None:
                self._measure(name, True, values)
