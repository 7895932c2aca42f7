"""The user's function, as a function of a flat list of floating-point arrays."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._frameworks import framework_named, framework_of, part, to_numpy
from .._frameworks.base import Framework
from .._tree import Path, format_path, leaves, map_leaves

DIFFERENTIABLE = ("float64", "float32", "float16", "bfloat16", "complex128", "complex64")


class MalformedGradient(ValueError):
    """A gradient that doesn't have its input's shape."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name


@dataclass(frozen=True)
class Argument:
    """A floating-point input: the user's array, a private copy of its values, and whether it is differentiated."""

    name: str
    original: Any
    values: np.ndarray
    checked: bool


def is_array(x: Any) -> bool:
    return isinstance(x, np.ndarray | np.generic) or framework_of(x).name != "numpy"


def is_differentiable(x: Any) -> bool:
    """Whether `x` is an array of a dtype that has gradients."""
    return is_array(x) and getattr(x.dtype, "name", str(x.dtype).rpartition(".")[2]) in DIFFERENTIABLE


def as_arguments(inputs: Any) -> tuple[Any, ...]:
    """The arguments of a call. With no array among them, Python's floats and lists of floats count as NumPy's."""
    arguments = tuple(inputs) if type(inputs) in (tuple, list) else (inputs,)
    if any(is_differentiable(leaf) for _, leaf in leaves(arguments)):
        return arguments
    return tuple(map(_numbers_as_arrays, arguments))


def _numbers_as_arrays(x: Any) -> Any:
    if isinstance(x, Mapping):
        return {key: _numbers_as_arrays(child) for key, child in x.items()}
    kinds = {type(leaf) for _, leaf in leaves(x)}
    return np.array(x) if float in kinds and kinds <= {float, int} else x


def framework_among(values: Sequence[Any]) -> Framework:
    names = sorted({framework_of(x).name for x in values} - {"numpy"})
    if len(names) > 1:
        raise TypeError(f"the inputs mix arrays of {' and '.join(names)}; convert them to one framework")
    return framework_named(names[0] if names else "numpy")


def refill(tree: Any, values: Sequence[Any]) -> Any:
    """A tree of the same shape with these leaves."""
    remaining = iter(values)
    return map_leaves(lambda _: next(remaining), tree)


def _argument_names(fn: Any, count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(getattr(fn, "forward", fn)).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [names[i] if i < len(names) else f"inputs[{i}]" for i in range(count)]


class Program:
    """Calls `fn` on copies of the inputs, with the random state replayed, and reaches its derivatives.

    `call`, `pull` and `push` take an array for each of `arguments`. Derivatives are for the checked ones only.
    """

    def __init__(self, fn: Any, inputs: Any, grad: Any = None, compile: bool = False, *, modules: bool = True) -> None:
        for name, value in (("fn", fn), ("grad", fn if grad is None else grad)):
            if not callable(value):
                raise TypeError(f"{name} must be a function, not {type(value).__name__}")
        self.inputs = as_arguments(inputs)
        self._paths, given = _unzip(leaves(self.inputs))
        self.framework = framework_among(given)
        self.autodiff = part(self.framework.name, "autodiff")
        self.storage = storage = self.autodiff.STORAGE
        roots = _argument_names(fn, len(self.inputs))
        names = [roots[path[0]] + format_path(path[1:]) for path in self._paths]
        state, self._with_state = storage.modules(
            {"fn": getattr(fn, "__self__", fn), **dict(zip(names, given, strict=True))}
        )
        self._state_names = list(state)
        self._leaves = [*given, *state.values()]
        self._own = [is_array(x) and framework_of(x) is self.framework for x in self._leaves]
        self._positions = [i for i, x in enumerate(self._leaves) if self._own[i] and is_differentiable(x)]
        selective = any(storage.marked(self._leaves[i]) for i in self._positions if i < len(given))
        self.arguments, self.notes = [], []
        for i, (name, x) in enumerate(zip([*names, *state], self._leaves, strict=True)):
            inner = i >= len(given)
            if i in self._positions:
                held = ((inner or selective) and storage.frozen(x)) or (inner and (grad is not None or not modules))
                self.arguments.append(Argument(name, x, np.array(to_numpy(x)), not held))
                if held and not inner:
                    self.notes.append(f"{name} is held constant: other inputs require a gradient, and it doesn't.")
            elif is_differentiable(x):
                self.notes.append(f"{name} is held constant: it is a NumPy array among {self.framework.name}'s.")
        if not any(a.checked and a.values.size for a in self.arguments):
            raise ValueError(
                "there is nothing to differentiate: inputs must hold a floating-point array of 16 bits or more "
                "that isn't empty, as in (x,) or (x, {'weight': w})"
            )
        self._fn = self.autodiff.compiled(fn) if compile else fn
        self._grad = self.autodiff.compiled(grad) if compile and grad is not None else grad
        self.by_hand = grad is not None
        self.thorough = False
        self.output_names: list[str] = []
        self.handed: list[tuple[Any, Any]] = []
        self._generators: list[Any] = []
        self._picked: list[int] = []

    @contextmanager
    def replaying(self, seed: int) -> Iterator[None]:
        """Within this, each call draws the same random numbers. After it, none have been drawn."""
        self._generators = [part(name, "autodiff").RandomState(seed) for name in {"numpy", self.framework.name}]
        try:
            with np.errstate(all="ignore"):
                yield
        finally:
            for generator in self._generators:
                generator.restore()

    def _invoke(self, fn: Callable[..., Any], arrays: Sequence[Any], *first: Any) -> Any:
        values = list(self._leaves)
        for position, array in zip(self._positions, arrays, strict=True):
            values[position] = array
        values = [
            self.storage.copy(x, like) if own else x
            for x, like, own in zip(values, self._leaves, self._own, strict=True)
        ]
        self.handed = [(values[i], self.storage.history(values[i])) for i in self._positions]
        count = len(self._paths)
        arguments = refill(self.inputs, values[:count])
        for generator in self._generators:
            generator.replay(self.thorough)
        state = dict(zip(self._state_names, values[count:], strict=True))
        return self._with_state(state, lambda: fn(*first, *arguments))

    def _outputs(self, result: Any) -> list[Any]:
        paths, found = _unzip(leaves(result))
        if not self._picked:
            self._picked = [i for i, y in enumerate(found) if isinstance(y, float) or is_differentiable(y)]
            self.output_names = ["output" + format_path(paths[i]) for i in self._picked]
            if not self._picked:
                raise ValueError(
                    f"fn returned {type(result).__name__} with no floating-point array in it; "
                    "return an array, or a tuple, list or dict of them"
                )
        return [found[i] for i in self._picked]

    def call(self, arrays: Sequence[Any]) -> list[Any]:
        """The floating-point outputs."""
        return self._outputs(self._invoke(self._fn, arrays))

    def _of_checked(self, arrays: Sequence[Any]) -> tuple[Callable[[list[Any]], list[Any]], list[Any]]:
        def fn(checked: list[Any]) -> list[Any]:
            remaining = iter(checked)
            outputs = self.call(
                [next(remaining) if a.checked else x for a, x in zip(self.arguments, arrays, strict=True)]
            )
            # What has left the framework has left its tape, and so is a constant.
            plain = np.ndarray | np.generic | float
            return [self.framework.from_numpy(np.asarray(y)) if isinstance(y, plain) else y for y in outputs]

        return fn, [x for a, x in zip(self.arguments, arrays, strict=True) if a.checked]

    def pull(self, arrays: Sequence[Any], cotangents: Sequence[Any], differentiable: bool = False) -> list[Any]:
        """Reverse mode. Each use runs the forward pass afresh, since a backward pass may spoil what that saved."""
        if self._grad is None:
            return self.autodiff.vjp(*self._of_checked(arrays), differentiable=differentiable)[1](cotangents)
        result = self._invoke(self._fn, arrays)
        given = dict(zip(self._picked, cotangents, strict=True))
        cotangent = refill(result, [given.get(i) for i, _ in enumerate(leaves(result))])
        return self._sort_out(self._invoke(self._grad, arrays, cotangent))

    def push(self, arrays: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        """Forward mode."""
        return self.autodiff.jvp(*self._of_checked(arrays), tangents)

    def _sort_out(self, result: Any) -> list[Any]:
        """Match what `grad` returned, for all arguments or only those with gradients, to the checked arrays."""
        paths = [self._paths[i] for i, a in zip(self._positions, self.arguments, strict=True) if a.checked]
        roots = sorted({self._paths[i][0] for i in self._positions if i < len(self._paths)})
        several = type(result) in (tuple, list)
        if len(roots) == 1 and (not several or _depth(result) == _depth(self.inputs[roots[0]])):
            by_root = {roots[0]: result}
        elif several and len(result) in (len(self.inputs), len(roots)):
            by_root = dict(enumerate(result) if len(result) == len(self.inputs) else zip(roots, result, strict=True))
        else:
            raise ValueError(
                f"grad must return a tuple with a gradient or None for each of the {len(self.inputs)} inputs, "
                f"but it returned {len(result) if several else 'one value'}"
            )
        return [_follow(by_root, path) for path in paths]

    def as_inputs(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """A value for each checked array, arranged as the inputs are, with None for all else."""
        positions = [i for i, a in zip(self._positions, self.arguments, strict=True) if a.checked]
        placed = dict(zip(positions, values, strict=True))
        return refill(self.inputs, [placed.get(i) for i in range(len(self._paths))])


class Backward(Program):
    """A program's reverse pass as a function of its inputs and cotangents, whose gradient is the second order."""

    def __init__(self, first: Program, cotangents: Sequence[np.ndarray], likes: Sequence[Any]) -> None:
        self.framework, self.autodiff, self.storage = first.framework, first.autodiff, first.storage
        extra = zip(first.output_names, likes, cotangents, strict=True)
        self.arguments = [*first.arguments, *(Argument(f"cotangent of {n}", y, u, True) for n, y, u in extra)]
        self.output_names = [f"gradient of {a.name}" for a in first.arguments if a.checked]
        self._first, self._grad, self.by_hand = first, None, False

    def call(self, arrays: Sequence[Any]) -> list[Any]:
        first, count = self._first, len(self._first.arguments)
        cotangents = [self.storage.copy(u, self.storage.contents(u)) for u in arrays[count:]]
        gradients = first.pull(arrays[:count], cotangents, differentiable=True)
        checked = [a for a in first.arguments if a.checked]
        return [
            np.zeros(a.values.shape, a.values.dtype) if g is None else g
            for a, g in zip(checked, gradients, strict=True)
        ]


def _unzip(pairs: Iterator[tuple[Path, Any]]) -> tuple[list[Path], list[Any]]:
    listed = list(pairs)
    return [path for path, _ in listed], [leaf for _, leaf in listed]


def _depth(tree: Any) -> int:
    return max((len(path) for path, _ in leaves(tree)), default=0)


def _follow(tree: Any, path: Path) -> Any:
    for key in path:
        if tree is not None:
            tree = tree.get(key) if isinstance(tree, Mapping) else tree[key]
    return tree
