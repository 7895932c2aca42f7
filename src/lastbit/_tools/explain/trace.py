"""A run of an optimizer, and its file format."""

import json
import math
import os
import re
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from ..._arithmetic.optimizers.dialects import all_rules, optimizer_names
from ..._engines.array.float_ops import round_to_dtype
from ..._frameworks import to_numpy
from ..._frameworks.recording import OTHER
from ..._optimizers.host_step import DTYPES, ieee, is_real

_VERSION = 1
_MOST_STEPS = 100_000
_FIELDS = ("version", "optimizer", "dtype", "hyperparameters", "start", "gradients", "values", "steps")
_ALIASES = {"lr": "learning_rate", "eps": "epsilon", "initialaccumulatorvalue": "initial_accumulator"}


class Trace:
    """A run of an optimizer on one variable.

    Args:
        optimizer: "sgd", "adagrad", "rmsprop", "adadelta", "adam", "adamw", "adamax" or "nadam". Any other
            is written like "other:lion", and `explain` then tries each of those on it.
        hyperparameters: In the names of `lastbit.optim`. `learning_rate` may be a list, with a rate for each step.
            `explain` tries the dialects' defaults for those left out. `other` maps any further names to text.
        start: The variable before the first step, of any shape.
        gradients: A row for each step, or one gradient that is the same at every step.
        values: A row for each step, holding the variable after it, or only the final values.
        steps: The number of steps, at most 100,000 if there are no rows to count.
        dtype: What the run computed in; numbers are rounded to it. The default is that of `start`, `values` or
            `gradients`, or float32 if they are all lists.

    A file is a JSON object with these fields and `"version": 1`. Other fields are ignored.

    - Write numbers with enough digits to read back: 9 significant digits for float32. An element may also be "NaN",
      "Infinity", "-Infinity", null (read as NaN), or its bits, as in "0x3f800000".
    - Hyper-parameters may also be named in camelCase, and one that is null counts as left out. torch's `dampening`,
      `maximize`, `lr_decay`, `momentum_decay` and `decoupled_weight_decay` are understood.

    >>> Trace("sgd", {"learning_rate": 0.5}, [0, 0], [1, -2], [-5, 10], steps=10)
    Trace('sgd', {'learning_rate': 0.5}, 10 steps of 2 float32 elements)
    """

    def __init__(
        self,
        optimizer: str,
        hyperparameters: Mapping[str, Any],
        start: Any,
        gradients: Any,
        values: Any,
        steps: int | None = None,
        *,
        dtype: Any = None,
    ) -> None:
        self.optimizer = optimizer.strip().lower() if isinstance(optimizer, str) else ""
        if self.optimizer not in optimizer_names() and not re.fullmatch(rf"{OTHER}\w{{1,100}}", self.optimizer):
            raise ValueError(
                f"optimizer must be one of {', '.join(optimizer_names())}, not {optimizer!r:.60}; "
                f"write any other like '{OTHER}lion'"
            )
        self.dtype = dtype_for(dtype, start, values, gradients)
        self.start = numbers("start", start, self.dtype)
        if not self.start.size:
            raise ValueError("start is empty; a trace needs one element or more")
        self.gradients = numbers("gradients", gradients, self.dtype)
        self.values = numbers("values", values, self.dtype)
        self.steps = step_count(self.start, steps, gradients=self.gradients, values=self.values)
        self.hyperparameters = _hyperparameters(self.optimizer, hyperparameters, self.steps)

    @property
    def _stepwise(self) -> bool:
        """Whether the values after every step are known."""
        return self.values.ndim > self.start.ndim or self.steps == 1

    @property
    def _gradient_rows(self) -> np.ndarray:
        return np.broadcast_to(self.gradients.reshape(-1, self.start.size), (self.steps, self.start.size))

    @property
    def _value_rows(self) -> np.ndarray:
        """A row for each step, or just the last."""
        return self.values.reshape(-1, self.start.size)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the trace as JSON."""
        document = {
            "version": _VERSION,
            "optimizer": self.optimizer,
            "dtype": self.dtype.name,
            "hyperparameters": self.hyperparameters,
            "steps": self.steps,
            **{name: _to_lists(getattr(self, name)) for name in ("start", "gradients", "values")},
        }
        lines = [f"{json.dumps(key)}: {json.dumps(value, allow_nan=False)}" for key, value in document.items()]
        Path(path).write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Trace":
        """Read a trace from JSON. A malformed one raises `ValueError`, naming the file and the field."""
        try:
            # Integers are read as floats because Swift and C# write negative zero as -0.
            document = json.loads(Path(path).read_bytes(), parse_int=float, object_pairs_hook=_without_repeats)
            if not isinstance(document, dict):
                raise ValueError(f"a trace is a JSON object with the fields {', '.join(_FIELDS)}")
            found = {key.lower(): value for key, value in document.items() if value is not None}
            version = _refuse_text("version", found.get("version", _VERSION))
            if version != _VERSION:
                shown = f"{version!r:.20}".removesuffix(".0")
                raise ValueError(f"version must be {_VERSION}, not {shown}; later ones need a newer lastbit")
            if missing := [name for name in _FIELDS[:-1] if name not in found]:
                raise ValueError(f"the trace lacks {', '.join(missing)}")
            return cls(**{name: found[name] for name in _FIELDS[1:] if name in found})
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    def __repr__(self) -> str:
        shown = {k: "per step" if isinstance(v, list) else v for k, v in self.hyperparameters.items()}
        return f"Trace({self.optimizer!r}, {shown}, {self.steps} steps of {self.start.size} {self.dtype} elements)"


def dtype_for(dtype: Any, *arrays: Any) -> np.dtype:
    """A stated dtype, or else that of the first float array."""
    if dtype is None:
        names = [to_numpy(x).dtype.name for x in arrays if hasattr(x, "dtype")]
        return np.dtype(next((name for name in names if name in DTYPES), "float32"))
    name = str(getattr(dtype, "name", getattr(dtype, "__name__", dtype))).removeprefix("torch.").strip().lower()
    if name not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r:.60}")
    return np.dtype(name)


def numbers(field: str, given: Any, dtype: np.dtype) -> np.ndarray:
    """A copy of an array or of nested lists, in a dtype."""
    if isinstance(given, np.ma.MaskedArray):
        raise ValueError(f"{field} is a masked array; pass its .filled(0)")
    with ieee():
        array = to_numpy(given) if hasattr(given, "dtype") else _parse(field, given, dtype)
        if not is_real(array.dtype):
            raise ValueError(f"{field} must hold real numbers, not {array.dtype}")
        return round_to_dtype(array, dtype)


def _parse(field: str, item: Any, dtype: np.dtype) -> np.ndarray:
    if hasattr(item, "dtype"):
        return numbers(field, item, dtype).astype(np.float64)
    if not isinstance(item, list | tuple):
        return _parse_floats([_number(field, item, dtype)], dtype).reshape(())
    if all(type(x) is float for x in item):
        return _parse_floats(item, dtype)
    rows = [_parse(f"{field}[{index}]", x, dtype) for index, x in enumerate(item)]
    for index, row in enumerate(rows):
        if row.shape != rows[0].shape:
            raise ValueError(f"{field}[{index}] has shape {row.shape}, but {field}[0] has {rows[0].shape}")
    return np.stack(rows)


def _parse_floats(item: Any, dtype: np.dtype) -> np.ndarray:
    array = np.array(item, np.float64)
    if dtype == np.float32:
        # A float32's shortest decimal, such as 7.038531e-26, can parse to the double halfway to its neighbour.
        for index in np.flatnonzero(array.view(np.uint64) & (2**29 - 1) == 2**28):
            x = float(array[index])
            if len(repr(x)) < 17 and (side := Decimal(repr(x)).compare(Decimal.from_float(x))):
                array[index] = math.nextafter(x, float(side) * math.inf)
    return array


def _number(field: str, item: Any, dtype: np.dtype) -> float:
    """A number, null for NaN, or a string that holds a number or its bits in hexadecimal."""
    try:
        if isinstance(item, str) and item.lower().startswith("0x"):
            return float(np.frombuffer(bytes.fromhex(item[2:])[::-1], dtype).item())
        if not isinstance(item, bool):
            return math.nan if item is None else float(item)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(
        f'{field} must be a number, "NaN", "Infinity", or "0x" and {2 * dtype.itemsize} hex digits, not {item!r:.60}'
    )


def _refuse_text(field: str, value: Any) -> Any:
    if isinstance(value, str):
        raise ValueError(f"{field} is the text {value!r:.60}; write its value without quotes")
    return value


def step_count(start: np.ndarray, steps: Any, **arrays: np.ndarray) -> int:
    """The number of steps, on which `steps` and every array that has rows must agree."""
    counts = {}
    if _refuse_text("steps", steps) is not None:
        if isinstance(steps, bool) or not isinstance(steps, int | float | np.integer) or not steps >= 1 or steps % 1:
            raise ValueError(f"steps must be a whole number, 1 or more, not {steps!r:.60}")
        counts["steps"] = int(steps)
    for field, array in arrays.items():
        if array.shape == start.shape:
            continue
        if array.shape[1:] != start.shape or not array.size:
            raise ValueError(
                f"{field} has shape {array.shape}; it needs the shape of start, {start.shape}, or one such row a step"
            )
        counts[field] = len(array)
    if not counts:
        raise ValueError("steps is missing; it is needed when there are no rows to count")
    if len(set(counts.values())) > 1:
        stated = " and ".join(f"{field} gives {count}" for field, count in counts.items())
        raise ValueError(
            f"the step counts disagree: {stated}; values has a row after each step, and none for the start"
        )
    if list(counts) == ["steps"] and counts["steps"] > _MOST_STEPS:
        raise ValueError(f"steps is {steps:g}, past the limit of {_MOST_STEPS}; record a shorter run")
    return next(iter(counts.values()))


def _hyperparameters(optimizer: str, given: object, steps: int) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise ValueError(f"hyperparameters must map names to values, not be a {type(given).__name__}")
    # A port may state its other optimizers' settings too, which their rules check. Its own rules come last, and win.
    rules = sorted(all_rules(), key=lambda rule: rule.optimizer == optimizer)
    owners = {name: rule for rule in rules for name in rule.all_defaults}
    names = "learning_rate", *owners
    known = {**{name.replace("_", ""): name for name in names}, **_ALIASES}
    found: dict[str, Any] = {}
    for key, value in given.items():
        name = known.get(str(key).replace("_", "").lower())
        if value is None:
            continue
        if key == "other":
            if not isinstance(value, Mapping) or not all(isinstance(x, str) for item in value.items() for x in item):
                raise ValueError('hyperparameters.other must map names to text, as in {"etas": "(0.5, 1.2)"}')
            found[key] = dict(value)
            continue
        if name is None:
            raise ValueError(f"hyperparameters has the unknown name {key!r:.60}; use {', '.join(names)}")
        if name in found:
            raise ValueError(f"hyperparameters gives {name} twice")
        if name != "learning_rate":
            _refuse_text(f"hyperparameters.{name}", value)
        try:
            found[name] = owners[name].check_setting(name, value) if name in owners else _rates(value, steps)
        except (ValueError, TypeError) as error:
            raise ValueError(f"hyperparameters.{name}: {str(error).removeprefix(name + ' '):.200}") from None
    return found


def _rates(given: Any, steps: int) -> float | list[float]:
    rates = numbers("learning_rate", given, np.dtype(np.float64))
    if rates.shape not in ((), (steps,)) or not np.all((rates >= 0) & (rates < np.inf)):
        raise ValueError(f"must be a finite number, 0 or more, or a list of {steps} of them, one for each step")
    return float(rates.flat[0]) if np.all(rates == rates.flat[0]) else rates.tolist()


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    seen = set()
    for key, _ in pairs:
        if key.lower() in seen:
            raise ValueError(f"the field {key!r:.60} appears twice")
        seen.add(key.lower())
    return dict(pairs)


def _to_lists(array: np.ndarray) -> Any:
    """Nested lists of short decimals that read back exactly, with strings for what JSON has no number for."""
    with ieee():
        wide = (array.astype(str) if array.dtype == np.float32 else array).astype(np.float64)
    listed = wide.astype(object)
    for text, where in (("NaN", np.isnan(wide)), ("Infinity", wide == np.inf), ("-Infinity", wide == -np.inf)):
        listed[where] = text
    return listed.tolist()
