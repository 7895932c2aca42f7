"""The user's function, as a function of a flat list of floating-point arrays."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..._frameworks import framework_of, part, to_numpy
from ..._frameworks.autodiff import Generators
from ..._tree import Field, Path, format_path, leaves, node_of, refill
from ..caches import with_caches_opened
from ..checks.arguments import argument_names, as_arguments, framework_among
from ..checks.arrays import arrays_within, dtype_of, is_array, is_differentiable, is_floating
from ..checks.wording import UNCHECKED
from ..progress import Progress
from ..wording import first_few

_DELAY = 2.0  # seconds before any progress is shown
_OPAQUE = "out of reach. Hold arrays in the fields of a dataclass, in a dict, or in a registered tree."
_CLOSE_OVER = "If an array needs no gradient, let fn close over it."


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


class UserFunction:
    """Calls `fn` on copies of the inputs, with the random state replayed, and reaches its derivatives.

    `call`, `pull` and `push` take an array for each of `arguments`. Derivatives are for the checked ones only.

    Attributes:
        named_leaves: The leaves of the inputs. `holders` adds `fn`, as all that may hold parameters.
        notes: What is held constant or cannot be reached. The outputs add theirs at the first call.
        handed, returned: The arrays that the latest call was given, each with its history; and its checked outputs.
        replaced: The values that stand in for some arguments, within `at`.
        off_tape: The outputs that are checked, though the tape did not record them.
        closes_over_input: Whether `fn` holds one of the checked arrays itself, as well as being passed it.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        inputs: Any,
        grad: Callable[..., Any] | None = None,
        compile: bool = False,
        *,
        autodiff: bool = True,
    ) -> None:
        """Without `autodiff`, only differences will be taken, and only of the arrays among `inputs`."""
        for name, value in (("fn", fn), ("grad", fn if grad is None else grad)):
            if not callable(value):
                raise TypeError(f"{name} must be a function, not {type(value).__name__}")
        self.inputs = as_arguments(inputs)
        self._paths, given = _unzip(leaves(self.inputs))
        self._nested = self._paths != [(i,) for i in range(len(self.inputs))]
        self.framework = framework_among(given)
        self.autodiff = part(self.framework.name, "autodiff")
        self.storage = storage = self.autodiff.STORAGE
        self._roots = roots = argument_names(fn, len(self.inputs))
        names = [roots[path[0]] + format_path(path[1:]) for path in self._paths]
        self.named_leaves = dict(zip(names, given, strict=True))
        self.holders = {"fn": getattr(fn, "__self__", fn), **self.named_leaves}
        state, self._with_state = storage.modules(self.holders)
        self._state_names = list(state)
        self._leaves = [*given, *state.values()]
        self._own = [is_array(x) and framework_of(x) is self.framework for x in self._leaves]
        self._positions = [i for i, x in enumerate(self._leaves) if self._own[i] and is_differentiable(x)]
        selective = any(storage.is_marked(self._leaves[i]) for i in self._positions if i < len(given))
        self._taped = autodiff and grad is None
        self.arguments: list[Argument] = []
        self.notes: list[str] = []
        reasons: dict[str, list[str]] = {}
        for i, (name, x) in enumerate(zip([*names, *state], self._leaves, strict=True)):
            inner, why = i >= len(given), None
            if i in self._positions:
                held = ((inner or selective) and not storage.is_trainable(x)) or (inner and not self._taped)
                self.arguments.append(Argument(name, x, np.array(to_numpy(x)), not held))
                if held and not inner:
                    why = "{} held constant: other inputs require a gradient."
                elif held and storage.is_trainable(x):
                    why = "{} held constant: grad= gives the gradients of the inputs only."
                elif held:
                    why = "{} held constant: buffers and frozen parameters have no gradient."
            elif is_differentiable(x):
                why = f"{{}} held constant: NumPy arrays have no gradient in {self.framework.name}."
            elif is_floating(x) and (inner or selective) and not storage.is_trainable(x):
                why = "{} held constant: sparse or narrow arrays that require no gradient."
            elif is_floating(x):
                why = UNCHECKED + f"{{}} sparse, or too narrow for differences ({dtype_of(x)}). {_CLOSE_OVER}"
            elif isinstance(x, float):
                why = "{} held constant: pass Python's floats as arrays to have them checked."
            if why:
                reasons.setdefault(why, []).append(name)
        for why, group in reasons.items():
            self._note(why, group)
        self._note_closure(fn)
        if not any(a.checked and a.values.size for a in self.arguments):
            raise ValueError(
                "there is nothing to differentiate: inputs must hold a floating-point array of 16 bits or more "
                "that isn't empty, as in (x,) or (x, {'weight': w})"
                + _advice(self._hidden_arrays(self.inputs, self._leaves))
            )
        self._plain = fn
        self._fn = self.autodiff.compile_function(fn) if compile else fn
        self._grad = self.autodiff.compile_function(grad) if compile and grad is not None else grad
        self.by_hand = grad is not None
        self.thorough = False
        self.output_names: list[str] = []
        self.handed: list[tuple[Any, Any]] = []
        self.returned: list[Any] = []
        self.replaced: Mapping[str, np.ndarray] = {}
        self._generators: list[Generators] = []
        self._picked: list[int] = []
        self.off_tape: list[str] = []
        self.progress, self._stage, self._calls = Progress(1, delay=_DELAY), "first gradients", 0

    def begin_stage(self, label: str, done: int, total: int) -> None:
        self._stage, self.progress.done, self.progress.total = label, done, total

    def _note(self, words: str, names: Sequence[str]) -> None:
        """`words` has a place for the names and their verb."""
        if names:
            self.notes.append(words.format(first_few(names, 4) + (" are" if names[1:] else " is")))

    def _note_closure(self, fn: Any) -> None:
        """Name the weights that `fn` brings along. Other arrays count only if they are attributes of `fn` itself."""
        storage, state = self.storage, self._leaves[len(self._paths) :]
        found = arrays_within([("fn", fn)], state)
        passed = {id(a.original) for a in self.arguments if a.checked}
        self.closes_over_input = any(id(x) in passed for x in found.values())
        own = not storage.is_module(getattr(fn, "__self__", fn))
        names = [
            name
            for name, x in found.items()
            if id(x) not in passed and (storage.is_trainable(x) or (own and name.startswith(("fn.", "fn["))))
        ]
        self._note("{} held constant: only the arguments of fn are checked, and not what it holds.", names)

    def _hidden_arrays(self, arguments: Sequence[Any], known: Sequence[Any]) -> list[str]:
        """The arrays in the arguments that aren't leaves. A module's count only if they are trainable."""
        roots, arrays = list(zip(self._roots, arguments, strict=True)), [x for x in known if is_floating(x)]
        outside = arrays_within(roots, arrays, lambda x: self.storage.is_module(x) or inspect.isfunction(x))
        anywhere = arrays_within(roots, arrays)
        return [name for name, x in anywhere.items() if name in outside or self.storage.is_trainable(x)]

    @contextmanager
    def replay_randomness(self, seed: int) -> Iterator[None]:
        """Within this, each call draws the same random numbers. After it, none have been drawn."""
        self._generators = [part(name, "autodiff").RandomState(seed) for name in {"numpy", self.framework.name}]
        try:
            with self.progress, np.errstate(all="ignore"), self.storage.enable_tape() if self._taped else nullcontext():
                yield
        finally:
            for generator in self._generators:
                generator.restore()

    def rewind(self) -> None:
        """Make the global generators draw what they drew in each call so far."""
        for generator in self._generators:
            generator.replay(self.thorough)

    def draws_by_layout(self) -> bool:
        """Whether the latest call drew random numbers that an array's layout reorders."""
        return any(generator.follows_layout() for generator in self._generators)

    def own_arrays(self) -> dict[str, Any]:
        """The arrays among the inputs that belong to the function's framework."""
        return {name: x for (name, x), own in zip(self.named_leaves.items(), self._own, strict=False) if own}

    @contextmanager
    def laid_out_as(self, name: str, copy: Any) -> Iterator[None]:
        """Within this, an input is passed in the layout of this copy of it."""
        position = list(self.named_leaves).index(name)
        original = self._leaves[position]
        self._leaves[position] = copy
        try:
            yield
        finally:
            self._leaves[position] = original

    @contextmanager
    def at(self, values: Mapping[str, np.ndarray]) -> Iterator[None]:
        """Within this, the arguments of these names have other values."""
        original = self.arguments
        self.arguments = [replace(a, values=values.get(a.name, a.values)) for a in original]
        self.replaced = values
        try:
            yield
        finally:
            self.arguments = original
            self.replaced = {}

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
        arguments = refill(self.inputs, values[:count]) if self._nested else values[:count]
        if not self._picked:
            hidden = self._hidden_arrays(arguments, [*values, *self._leaves[count:]])
            self._note(UNCHECKED + f"{{}} {_OPAQUE} {_CLOSE_OVER}", hidden)
        self._calls += 1
        self.progress.name(f"Checking gradients, {self._calls:,} calls: {self._stage}")
        self.rewind()
        self._state = dict(zip(self._state_names, values[count:], strict=True))
        return with_caches_opened(self._with_state(self._state, lambda: fn(*first, *arguments)))

    def _pick_outputs(self, result: Any, arrays: Sequence[Any]) -> None:
        """Choose, at the first call, which outputs are checked."""
        paths, found = _unzip(leaves(result))
        names = ["output" + format_path(path) for path in paths]
        self._picked = [i for i, y in enumerate(found) if isinstance(y, float) or is_differentiable(y)]
        unreached = arrays_within([("output", result)], [found[i] for i in self._picked], self.storage.is_module)
        opaque = [name for name in unreached if name not in names]
        if not self._picked:
            raise ValueError(
                f"fn returned {type(result).__name__} with no floating-point array in it; "
                "return an array of 16 bits or more, or a tuple, dict or dataclass of them" + _advice(opaque)
            )
        self._note(UNCHECKED + "{} sparse, or too narrow for differences.", [n for n in unreached if n in names])
        self._note(UNCHECKED + f"{{}} {_OPAQUE}", opaque)
        off = [self._picked[i] for i in self.storage.off_tape([found[i] for i in self._picked])] if self._taped else []
        if 0 < len(off) < len(self._picked):
            places = self.storage.declared_constants(lambda: _unzip(leaves(self._invoke(self._plain, arrays)))[1])
            marked = [i for i in off if i in places]
            self._picked = [i for i in self._picked if i not in marked]
            self._note("{} left out, as marked non-differentiable.", [names[i] for i in marked])
            self.off_tape = [names[i] for i in off if i not in marked]
        self.output_names = [names[i] for i in self._picked]

    def call(self, arrays: Sequence[Any]) -> list[Any]:
        """The floating-point outputs."""
        result = self._invoke(self._fn, arrays)
        if not self._picked:
            self._pick_outputs(result, arrays)
        found = [y for _, y in leaves(result)]
        self.returned = [found[i] for i in self._picked]
        return list(self.returned)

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
            pullback = self.autodiff.vjp(*self._of_checked(arrays), differentiable=differentiable)[1]
            return self._under_state(lambda: pullback(cotangents))
        result = self._invoke(self._fn, arrays)
        given = dict(zip(self._picked, cotangents, strict=True))
        cotangent = refill(result, [given.get(i) for i, _ in enumerate(leaves(result))])
        return self._match_to_inputs(self._invoke(self._grad, arrays, cotangent))

    def _under_state(self, call: Callable[[], list[Any]]) -> list[Any]:
        """A checkpoint runs its module again in the backward pass, and must find the same parameters there."""
        return self._with_state(self._state, call)

    def push(self, arrays: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        """Forward mode."""
        return self.autodiff.jvp(*self._of_checked(arrays), tangents)

    def _match_to_inputs(self, result: Any) -> list[Any]:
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


class Backward(UserFunction):
    """A reverse pass as a function of the inputs and cotangents, whose gradient is the second order."""

    def __init__(self, first: UserFunction, cotangents: Sequence[np.ndarray], likes: Sequence[Any]) -> None:
        self.framework, self.autodiff, self.storage = first.framework, first.autodiff, first.storage
        extra = zip(first.output_names, likes, cotangents, strict=True)
        self.arguments = [*first.arguments, *(Argument(f"cotangent of {n}", y, u, True) for n, y, u in extra)]
        self.output_names = [f"gradient of {a.name}" for a in first.arguments if a.checked]
        self._first, self._grad, self.by_hand = first, None, False

    def _under_state(self, call: Callable[[], list[Any]]) -> list[Any]:
        return self._first._under_state(call)

    def call(self, arrays: Sequence[Any]) -> list[Any]:
        first, count = self._first, len(self._first.arguments)
        cotangents = [self.storage.copy(u, self.storage.contents(u)) for u in arrays[count:]]
        gradients = first.pull(arrays[:count], cotangents, differentiable=True)
        checked = [a for a in first.arguments if a.checked]
        return [
            np.zeros(a.values.shape, a.values.dtype) if g is None else g
            for a, g in zip(checked, gradients, strict=True)
        ]


def _advice(hidden: Sequence[str]) -> str:
    names = first_few(hidden, 4)
    return names and f". It cannot reach {names}; hold arrays in a dataclass, a dict or a registered tree"


def _unzip(pairs: Iterator[tuple[Path, Any]]) -> tuple[list[Path], list[Any]]:
    listed = list(pairs)
    return [path for path, _ in listed], [leaf for _, leaf in listed]


def _depth(tree: Any) -> int:
    return max((len(path) for path, _ in leaves(tree)), default=0)


def _follow(tree: Any, path: Path) -> Any:
    """The leaf at a path, or None if it is absent. A dict's entry may stand for a field of that name."""
    for key in path:
        if node := node_of(tree):
            entries = dict(node.items)
            tree = entries.get(key, entries.get(key.name) if isinstance(key, Field) else None)
        elif tree is not None:
            tree = tree[key]
    return tree
