"""The observers of a model's runs: one that keeps each layer's result, and one that moves each by a rounding."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._frameworks import framework_of, is_array
from ..._frameworks.layers import Site, Watcher
from ..._tree import Path, leaves, map_with_paths
from .layer import OUTPUT, Layer, coarser, is_float, unit
from .noise import is_whole, moved, moved_table, sample_of
from .standins import StandIns
from .sums import Sums, sums

_DEEPEST = 3  # levels of attributes, which reach the arrays of a cache
_OUTLIER = 20  # times a layer's root mean square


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


def _sample(values: np.ndarray) -> tuple[Any, ...]:
    return values.shape, values.dtype, sample_of(values).tobytes()


def _equal(one: np.ndarray | None, other: np.ndarray) -> bool:
    bits = f"u{min(other.itemsize, 8)}"
    return one is not None and bool((one.view(bits) == other.view(bits)).all())


class Run:
    """Names each array that the watchers show, and reads it."""

    takes_operands = False
    widens = False

    def __init__(self, watchers: list[Watcher], precision: str, stand_ins: StandIns | None = None) -> None:
        self.watchers, self.given, self.precision = watchers, precision, precision
        self._stand_ins = stand_ins or StandIns()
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
        return x if values is None else self.take(site, x, values)

    def _stand_in(self, label: str, values: np.ndarray) -> np.ndarray | None:
        new = self._stand_ins.get(label, as_real(values))
        return new.view(values.dtype)[..., 0] if new is not None and values.dtype.kind == "c" else new

    def _like(self, x: Any, values: np.ndarray) -> Any:
        """An array for the model to go on with in place of `x`."""
        new = framework_of(x).from_numpy(values, x)
        for watcher in self.watchers:
            new = watcher.shaped_like(new, x)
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

    def operand(self, x: Any, weight: Any) -> Any:
        return x

    def enter(self, x: Any) -> Any:
        """Take one of the model's inputs."""
        return x


class Recorder(Run):
    """Keeps a copy of each distinct result. The model goes on with a result's stand-in, if it has one."""

    def __init__(self, watchers: list[Watcher], precision: str, stand_ins: StandIns | None = None) -> None:
        super().__init__(watchers, precision, stand_ins)
        self.layers: list[Layer] = []
        self._by_sample: dict[tuple[Any, ...], list[Layer]] = {}
        self._by_stand_in: dict[tuple[Any, ...], list[Layer]] = {}

    def _same(self, values: np.ndarray) -> Layer | None:
        return next((old for old in self._by_sample.get(_sample(values), ()) if _equal(old.values, values)), None)

    def _passed_on(self, values: np.ndarray) -> Layer | None:
        """The layer whose stand-in this is, as a container's result is that of its last layer."""
        alike = self._by_stand_in.get(_sample(values), ())
        return next((old for old in alike if _equal(self._stand_ins.get(old.label, old.values), values)), None)

    def take(self, site: Site, x: Any, values: np.ndarray) -> Any:
        label, real, same = site.name + site.part, as_real(values), None
        if label not in self._stand_ins and not (same := self._passed_on(real)):
            same = self._same(real)
            if same and same.label in self._stand_ins:
                self._stand_ins.share(label, same.label)
        if same:
            same.aliases.append(label)
        else:
            same = Layer(site.name, site.part, site.kind, real.copy(), self.precision, len(self.layers))
            same.ancestors = self._lineage(x)
            self.layers.append(same)
            self._by_sample.setdefault(_sample(real), []).append(same)
        self._lineage(x, 1 << same.index)
        if (new := self._stand_in(label, values)) is None:
            return x
        self._by_stand_in.setdefault(_sample(as_real(new)), []).append(same)
        return self._like(x, new)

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


class Mover(Run):
    """Measures how far each result is from the recorded one, and then moves it, or its stand-in, by a rounding."""

    def __init__(
        self,
        watchers: list[Watcher],
        precision: str,
        stand_ins: StandIns | None,
        layers: list[Layer],
        seed: int,
        constants: bool,
    ) -> None:
        super().__init__(watchers, precision, stand_ins)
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
        layer = self._measure(site.name + site.part, False, values)
        if (new := self._stand_in(site.name + site.part, values)) is not None:
            values = new
        if layer is None:
            return x if new is None else self._like(x, self._moved(values, self.precision))
        found, precision = self.changes[layer.index], self._taken_in[min(layer.index + 1, len(self._taken_in) - 1)]
        outliers = _OUTLIER * found.whole[2] ** 0.5
        result = self._moved(values, precision, outliers if found.peak > outliers else None)
        return x if new is None and result is values else self._like(x, result)

    def enter(self, x: Any) -> Any:
        if (values := self.read("", x)) is None:
            return x
        result = self._moved(values, self._taken_in[0] if values.ndim > 1 else self.given)
        return x if result is values else self._like(x, result)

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

    def _moved(self, values: np.ndarray, precision: str, outliers: float | None = None) -> np.ndarray:
        if not is_float(dtype := values.real.dtype) or dtype.itemsize < 2 or is_whole(as_real(values)):
            return values
        return moved(values, coarser(precision, dtype.name), self._rng, outliers)

    def outputs(self, result: Any) -> None:
        for name, x in outputs_of(result):
            if (values := self.read(name, x)) is not None:
                self._measure(name, True, values)
