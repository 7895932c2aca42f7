"""What the optimizers share: their variables, their state, and the checks that come before a step."""

import inspect
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, SupportsFloat

import numpy as np

from .._arithmetic.optimizers.dialects import rule_for
from .._arithmetic.optimizers.rule import Numbers
from .._engines.array.float_ops import round_to_dtype
from .._frameworks import framework_of, installed, part, to_numpy
from .._frameworks.protocols import Variables
from .host_step import DTYPES, State, Stepper, ieee, is_real

LearningRate = SupportsFloat | Callable[..., SupportsFloat]

_STATE_VERSION = 1


@dataclass(frozen=True)
class _Entry:
    """One variable's history. An entry that was loaded has no variable until it meets one."""

    variable: Any
    step: int
    carried: Numbers
    state: State


class Optimizer:
    """The base of lastbit's optimizers.

    Variables are NumPy arrays, torch tensors or `tf.Variable`s of float16, bfloat16, float32 or float64, and are
    updated in place. NaN and infinities spread as they do in the library that the dialect follows.

    Args:
        learning_rate: A number, a one-element tensor that is read at each step, or a function of the number of steps
            taken so far. The default is the dialect's, if it has one.
        dialect: "torch", "tf1", "keras2", "keras3", "optax" or "swift". Hyper-parameters left out take its defaults.
        native: Borrow the root, the power and the fused multiply-add from the installed library, whose results depend
            on the CPU. The default is IEEE arithmetic, which gives the same bits everywhere.
    """

    _name: ClassVar[str]

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        """`arguments` are the `locals()` of a subclass's constructor."""
        hyperparameters = {name: x for name, x in arguments.items() if name not in ("self", "__class__")}
        learning_rate, dialect, native = map(hyperparameters.pop, ("learning_rate", "dialect", "native"))
        self._rule = rule_for(dialect, self._name)
        self._settings = self._rule.settings(**hyperparameters)
        self._native = native
        if native and self._rule.framework is None:
            raise ValueError(f"the {dialect} dialect has no library to borrow from; leave native=False")
        if native and self._rule.framework not in installed():
            library = self._rule.framework
            raise ModuleNotFoundError(
                f"native=True borrows from {library}; run `pip install {library}`, or leave native=False", name=library
            )
        self.learning_rate = self._rule.learning_rate if learning_rate is None else learning_rate
        if self.learning_rate is None:
            raise TypeError(f"{self._name} has no default learning rate in the {dialect} dialect; pass one")
        if not callable(self.learning_rate):
            self._rate(0)
        self._reset()

    def _fresh_copy(self) -> Self:
        fresh = object.__new__(type(self))
        vars(fresh).update(vars(self))
        fresh._reset()
        return fresh

    def _reset(self) -> None:
        self._step = 0
        self._carried = self._rule.initial_carried(self._settings)
        self._entries: list[_Entry] = []

    @property
    def dialect(self) -> str:
        """Which library's arithmetic this optimizer follows."""
        return self._rule.dialect

    @property
    def hyperparameters(self) -> dict[str, Any]:
        """The hyper-parameters in force, the dialect's defaults included."""
        return {name: getattr(self._settings, name) for name in self._rule.defaults}

    def compute_gradients(self, loss: Callable[..., Any], var_list: Iterable[Any]) -> list[tuple[Any, Any]]:
        """Pairs of gradient and variable, for `loss(*var_list)`, which is summed if it isn't a scalar.

        With NumPy variables, write `loss` with `autograd.numpy`. With `tf.Variable`s, and torch tensors that require
        gradients, it may also take no arguments.
        """
        if not callable(loss):
            raise TypeError(f"loss must be a function of the variables, not a {type(loss).__name__}")
        if hasattr(var_list, "shape"):
            raise TypeError("var_list must be a list of variables; write [variable]")
        variables = list(var_list)
        for index, x in enumerate(variables):
            _check_variable(x, f"variable {index}")
        if len({framework_of(x) for x in variables}) != 1:
            raise ValueError("var_list must hold one or more variables, all of one framework")
        gradients = _gradients(loss, variables)
        if all(gradient is None for gradient in gradients):
            raise ValueError(
                "loss does not depend on any variable; compute it from its arguments, with their framework's operations"
            )
        return list(zip(gradients, variables, strict=True))

    def minimize(self, loss: Callable[..., Any], var_list: Iterable[Any], global_step: Any = None) -> None:
        """`compute_gradients`, then `apply_gradients`."""
        self.apply_gradients(self.compute_gradients(loss, var_list), global_step)

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Any, Any]], global_step: Any = None) -> None:
        """Take one step, and add 1 to `global_step`, a one-element variable. On an error, nothing changes.

        A gradient has its variable's shape and dtype, or is None, which skips the variable. Variables that share some
        memory step in order.
        """
        pairs = list(grads_and_vars)
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
            raise TypeError("grads_and_vars must hold pairs; write [(gradient, variable), ...]")
        entries, indices = self._entries_for([variable for _, variable in pairs])
        count = None if global_step is None else _next_count(global_step)
        rate, carried = self._rate(self._step), None
        with ieee(), _undo_on_error() as assign:
            # A gradient may be a view of a variable, so each is copied before the first write.
            work = [
                (_gradient_values(gradient, _values(variable), f"gradient {number}").copy(), variable, index)
                for number, ((gradient, variable), index) in enumerate(zip(pairs, indices, strict=True))
                if gradient is not None
            ]
            for gradient, variable, index in work:
                old = _values(variable).copy()
                new, entries[index] = self._step_variable(entries[index], old, gradient, rate)
                carried = entries[index].carried if carried is None else carried
                assign(variable, old, new)
            if count is not None:
                assign(global_step, _values(global_step).copy(), count)
        self._entries = entries
        if carried is not None:
            self._step += 1
            self._carried = self._carried if self._rule.counts_each_variable else carried

    def _step_variable(self, entry: _Entry, values: Any, gradient: Any, rate: float) -> tuple[np.ndarray, _Entry]:
        stepper = Stepper(self._rule, self._settings, values.dtype, self._native)
        own = self._rule.counts_each_variable
        step, carried = (entry.step, entry.carried) if own else (self._step, self._carried)
        coefficients, carried = stepper.coefficients(rate, step + 1, carried)
        state = {name: array.ravel() for name, array in entry.state.items()} or stepper.initial_state(values.size)
        new, state = stepper.update(values.ravel(), gradient.ravel(), state, coefficients)
        state = {name: array.reshape(values.shape) for name, array in state.items()}
        return new.reshape(values.shape), _Entry(entry.variable, step + 1, carried, state)

    def _entries_for(self, variables: list[Any]) -> tuple[list[_Entry], list[int]]:
        """A copy of the entries with any new variables added, and the index of each variable in it."""
        entries = list(self._entries)
        known = {_location(entry.variable): i for i, entry in enumerate(entries) if entry.variable is not None}
        bound, numbers = sum(entry.variable is not None for entry in entries), dict[int, int]()
        for number, variable in enumerate(variables):
            _check_variable(variable, f"variable {number}")
            index = known.setdefault(_location(variable), bound)
            if numbers.setdefault(index, number) != number:
                raise ValueError(f"variables {numbers[index]} and {number} are the same; add their gradients first")
            if index == len(entries):
                entries.append(_Entry(None, 0, self._rule.initial_carried(self._settings), {}))
            if index == bound:
                entries[index], bound = replace(entries[index], variable=variable), bound + 1
            shape, dtype = tuple(variable.shape), framework_of(variable).dtype(variable).name
            for array in entries[index].state.values():
                if (array.shape, array.dtype.name) != (shape, dtype):
                    raise ValueError(
                        f"variable {number} is {dtype} {shape}, but its state is {array.dtype} {array.shape}; "
                        "after load_state_dict, pass the variables in the order that they first had"
                    )
        return entries, list(numbers)

    def _rate(self, step: int) -> float:
        given = _call(self.learning_rate, step) if callable(self.learning_rate) else self.learning_rate
        array = to_numpy(given)
        rate = float(array.item()) if array.size == 1 and is_real(array.dtype) else math.nan
        if not 0 <= rate < math.inf:
            raise ValueError(f"learning_rate must be one finite number, 0 or more, not {given!r}")
        return rate

    def variables(self) -> list[Any]:
        """Copies of the state tensors, each in its variable's framework. Plain SGD has none."""
        return [
            framework_of(entry.variable).from_numpy(array.copy(), like=entry.variable)
            for entry in self._entries
            for array in entry.state.values()
        ]

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state, as NumPy arrays and numbers, with the variables in the order first seen."""
        return {
            "version": _STATE_VERSION,
            "optimizer": self._name,
            "dialect": self.dialect,
            "step": self._step,
            "scalars": dict(self._carried),
            "variables": [
                {"step": e.step, "scalars": dict(e.carried), "state": {k: v.copy() for k, v in e.state.items()}}
                for e in self._entries
            ],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from `state_dict()`. Variables are matched by order. The hyper-parameters stay this optimizer's."""
        names = list(self._rule.initial_state(self._settings))
        scalars = list(self._rule.initial_carried(self._settings))
        try:
            for key, value in (("version", _STATE_VERSION), ("optimizer", self._name), ("dialect", self.dialect)):
                if state_dict[key] != value:
                    raise ValueError(f"the state's {key} is {state_dict[key]!r}, but this optimizer needs {value!r}")
            step, carried = int(state_dict["step"]), {name: float(state_dict["scalars"][name]) for name in scalars}
            entries = []
            for index, saved in enumerate(state_dict["variables"]):
                if saved["step"] and sorted(saved["state"]) != sorted(names):
                    raise ValueError(
                        f"the state holds {list(saved['state'])}, but this optimizer keeps {names}; "
                        "create it with the options that the saved one had"
                    )
                variable = self._entries[index].variable if index < len(self._entries) else None
                state = {name: _values(saved["state"][name]).copy() for name in names if saved["step"]}
                own = {name: float(saved["scalars"][name]) for name in scalars}
                entries.append(_Entry(variable, int(saved["step"]), own, state))
        except (KeyError, TypeError) as error:
            raise ValueError(f"this is not from an optimizer's state_dict(): {error!r}") from None
        self._step, self._carried, self._entries = step, carried, entries

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds no private class, and its state has a version."""
        rest = {name: x for name, x in vars(self).items() if name not in ("_rule", "_step", "_carried", "_entries")}
        variables = [entry.variable for entry in self._entries]
        return {**rest, "_settings": self.hyperparameters, "_state": self.state_dict(), "_variables": variables}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_state" in state:  # older pickles hold the attributes themselves
            saved, variables = vars(self).pop("_state"), vars(self).pop("_variables")
            self._rule = rule_for(saved["dialect"], self._name)
            self._settings = self._rule.settings(**state["_settings"])
            self._entries = [_Entry(variable, 0, {}, {}) for variable in variables]
            self.load_state_dict(saved)

    def __repr__(self) -> str:
        settings = "".join(f", {name}={value!r}" for name, value in self.hyperparameters.items())
        native = ", native=True" if self._native else ""
        return f"{type(self).__name__}({self.learning_rate!r}, dialect={self.dialect!r}{settings}{native})"


@contextmanager
def _undo_on_error() -> Iterator[Callable[[Any, np.ndarray, np.ndarray], None]]:
    """Gives `assign(variable, old, new)`. If the block raises, as on Ctrl-C, each variable gets its old values back."""
    written: list[tuple[Any, np.ndarray]] = []

    def assign(variable: Any, old: np.ndarray, new: np.ndarray) -> None:
        written.append((variable, old))
        _module(variable).assign(variable, new)

    try:
        yield assign
    except BaseException:
        for variable, old in reversed(written):
            _module(variable).assign(variable, old)
        raise


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function with these arguments, or with none if it takes none, as TensorFlow's users write them."""
    closure = (
        inspect.isroutine(function) and not inspect.isbuiltin(function) and not inspect.signature(function).parameters
    )
    return function() if closure else function(*arguments)


def _module(x: Any) -> Variables:
    return part(framework_of(x).name, "variables")


def _location(variable: Any) -> Hashable:
    return _module(variable).location(variable)


def _values(x: Any) -> np.ndarray:
    array = to_numpy(x)
    return array.astype(array.dtype.newbyteorder("="), copy=False) if not array.dtype.isnative else array


def _check_variable(x: Any, name: str) -> None:
    _module(x).check_variable(x, name)
    dtype = framework_of(x).dtype(x)
    if dtype.name not in DTYPES:
        raise TypeError(f"{name} has dtype {dtype}; convert it to one of {', '.join(DTYPES)}")


def _gradients(loss: Callable[..., Any], variables: list[Any]) -> list[Any]:
    framework, connected = framework_of(variables[0]), []

    def outputs(arguments: Any) -> list[Any]:
        result = _call(loss, *arguments)
        if not hasattr(result, "shape") and not isinstance(result, int | float):
            raise TypeError(f"loss must return one array, not a {type(result).__name__}")
        connected.append(_module(variables[0]).is_traced(result))
        return [result] if connected[0] else list(arguments[:1])

    (result,), pullback = part(framework.name, "autodiff").vjp(outputs, variables)
    if not connected[0]:
        return [None]
    ones = framework.from_numpy(np.ones(tuple(result.shape), framework.dtype(result)), like=result)
    # autograd widens a gradient when a constant in the loss is wider than the variable.
    return [
        round_to_dtype(np.asarray(g), x.dtype) if isinstance(x, np.ndarray) and g is not None else g
        for g, x in zip(pullback([ones]), variables, strict=True)
    ]


def _gradient_values(gradient: Any, values: np.ndarray, name: str) -> np.ndarray:
    _module(gradient).check_dense(gradient, name)
    array = _values(gradient)
    if not hasattr(gradient, "dtype") and is_real(array.dtype):
        array = round_to_dtype(array, values.dtype)
    if array.dtype != values.dtype:
        raise TypeError(f"{name} has dtype {array.dtype}, but its variable has {values.dtype}; cast the gradient")
    if array.shape != values.shape:
        raise ValueError(f"{name} has shape {array.shape}, but its variable has {values.shape}; reshape the gradient")
    return array


def _next_count(global_step: Any) -> np.ndarray:
    _module(global_step).check_variable(global_step, "global_step")
    count = _values(global_step)
    if count.size != 1 or not is_real(count.dtype):
        raise ValueError(f"global_step must hold one number, not {count.dtype} {count.shape}")
    return np.asarray(count + np.ones_like(count))
