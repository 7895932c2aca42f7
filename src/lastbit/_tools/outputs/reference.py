"""Finds the framework that a reference is written in, and the best way to run it in float64."""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from ..._frameworks import NAMES, framework_named, framework_of, part, to_numpy
from ..._frameworks.autodiff import Flat, Generators
from ..._frameworks.base import Framework
from ..._frameworks.interception import Arithmetic, Precision, Runner, Value, holds_floats, is_inexact, widen
from ..checks.verdicts import Verdict
from .precision import KernelPrecision
from .roundings import FINER_THAN_SINGLE, SINGLE_UNIT, RandomRoundings

NOT_REPEATABLE = (
    "The reference is non-deterministic, with the global random state replayed, so nothing was compared. "
    "Pass it any random values as inputs."
)

_DOUBLE = np.dtype(np.float64)
_SINGLE = np.dtype(np.float32)


class Randomness:
    """Makes each call draw the same numbers from the global generators, and leaves them as they were."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._generators: dict[str, Generators] = {}

    def replay(self, framework: Framework) -> None:
        for name in {"numpy", framework.name} - self._generators.keys():
            self._generators[name] = part(name, "autodiff").RandomState(self._seed)
        for generator in self._generators.values():
            generator.replay(True)

    def follows_layout(self) -> bool:
        """Whether numbers were drawn since the last replay, of a kind that an array's layout reorders."""
        return any(generator.follows_layout() for generator in self._generators.values())

    def __enter__(self) -> "Randomness":
        return self

    def __exit__(self, *_: object) -> None:
        for generator in self._generators.values():
            generator.restore()


def convert(x: Any, framework: Framework) -> Any:
    """An array in a framework."""
    return x if framework_of(x) is framework else framework.from_numpy(np.array(to_numpy(x)))


@dataclass
class Attempt:
    """The reference, as a function of one framework's arrays.

    Attributes:
        native: Its results on the inputs as they are, if it takes them.
        native_dtypes: The dtypes that those had.
        opaque: Whether its operations are out of sight, so that only its inputs and results can be moved.
        dtype: What its floating-point inputs are in these runs, or None for their own dtypes.
    """

    framework: Framework
    flat: Flat
    examples: list[Any]
    native: list[np.ndarray] | None = None
    native_dtypes: list[np.dtype] = field(default_factory=list)
    runner: Runner | None = None
    truth: list[Value] = field(default_factory=list)
    opaque: bool = False
    dtype: np.dtype | None = _DOUBLE


class Reference:
    """A reference that is ready to run.

    Attributes:
        values: The inputs in float64, each with the precision that the kernel may hold it in.
        working: The unit of rounding of the kernel's coarsest dtype.
        calls: How many times the reference has been run.
    """

    def __init__(
        self,
        build: Callable[[Framework], Flat],
        arrays: Sequence[Any],
        precision: KernelPrecision,
        home: Framework,
        randomness: Randomness,
    ) -> None:
        """`build` gives the reference as a function of `arrays` in a framework. `home` is tried first."""
        self._build = build
        self._arrays = arrays
        self._randomness = randomness
        self.calls = 0
        given = [np.asarray(to_numpy(x)) for x in arrays]
        self.precision = precision
        self.working = precision.unit
        constant = self.arithmetic().join([])
        self.values = [
            Value(widen(x), Precision(precision.unit_of_input(x.dtype), True))
            if holds_floats(x)
            else Value(x, constant)
            for x in given
        ]
        self._dtypes = [x.dtype for x in given]
        self._errors: dict[str, Exception] = {}
        self.attempt = self._choose(home)

    def arithmetic(self, rng: np.random.Generator | None = None) -> RandomRoundings:
        return RandomRoundings(self.working, self.precision.finest_output, rng)

    def run(self, arithmetic: Arithmetic, values: Sequence[Value], attempt: Attempt | None = None) -> list[Value]:
        attempt = attempt or self.attempt
        assert attempt.runner is not None
        with self._calling(attempt.framework):
            return [Value(widen(np.asarray(y.data)), y.precision) for y in attempt.runner(arithmetic, values)]

    def notes(self, home: Framework, verdict: Verdict | None = None) -> list[str]:
        """What a report should say of how the reference was run."""
        attempt = self.attempt
        notes = []
        if attempt.framework is not home:
            notes.append(f"The reference was given {attempt.framework.name} arrays.")
        if attempt.opaque:
            dtype = (
                "" if attempt.dtype is _DOUBLE else f" It ran in {attempt.dtype or 'the given dtypes'}, not float64."
            )
            notes.append(
                "The reference's operations could not be run one by one, so the allowances come from moving its "
                f"inputs and results, and are looser for small elements.{dtype}"
            )
        if verdict == "pass" and self.working > SINGLE_UNIT:
            notes.append("In 16 bits a slightly wrong constant or formula can hide in rounding; check float32 too.")
        return notes

    @contextmanager
    def _calling(self, framework: Framework, count: int = 1) -> Iterator[None]:
        self.calls += count
        self._randomness.replay(framework)
        wide = part(framework.name, "autodiff").allow_float64 if self.working < FINER_THAN_SINGLE else nullcontext
        with wide(), np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # those of the wrong framework, or of moved values
            yield

    @contextmanager
    def _trying(self, framework: Framework) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._errors.setdefault(framework.name, error)

    def _choose(self, home: Framework) -> Attempt:
        attempts: list[Attempt] = []
        for name in dict.fromkeys([home.name, *NAMES]):
            usable = [attempt for attempt in attempts if attempt.native is not None]
            if name not in sys.modules or (usable and name != "numpy"):
                continue
            framework = framework_named(name)
            with self._trying(framework):
                if attempt := self._first_run(framework):
                    attempts.append(attempt)
                    if self._intercepts(attempt):
                        return attempt
        for attempt in [attempt for attempt in attempts if attempt.native is not None] or attempts:
            for dtype in (_DOUBLE, _SINGLE, None) if self.working > SINGLE_UNIT else (_DOUBLE, None):
                attempt.runner = partial(self._run_whole, attempt, dtype)
                attempt.dtype = dtype
                with self._trying(attempt.framework):
                    attempt.truth = self.run(self.arithmetic(), self.values, attempt)
                    attempt.opaque = True
                    return attempt
        (name, error), *others = self._errors.items()
        error.add_note(f"The reference raised this on {name} arrays. It must take the arguments that fn takes.")
        for name, other in others:
            error.add_note(f"On {name} arrays it raised {type(other).__name__}: {str(other).partition(chr(10))[0]}")
        raise error

    def _first_run(self, framework: Framework) -> Attempt | None:
        """None if the results belong to another framework. This run also fills any cache that the reference keeps."""
        with self._calling(framework):
            attempt = Attempt(framework, self._build(framework), [convert(x, framework) for x in self._arrays])
            with self._trying(framework):
                results = attempt.flat(part(framework.name, "interception").copies(attempt.examples))
                if {framework_of(y).name for y in results} - {framework.name, "numpy"}:
                    return None
                native = [np.asarray(to_numpy(y)) for y in results]
                attempt.native = [*map(widen, native)]
                attempt.native_dtypes = [y.dtype for y in native]
        return attempt

    def _intercepts(self, attempt: Attempt) -> bool:
        """Whether each operation of the reference can be run apart."""
        with self._calling(attempt.framework, count=0):
            attempt.runner = part(attempt.framework.name, "interception").intercept(attempt.flat, attempt.examples)
        arithmetic = self.arithmetic()
        attempt.truth = self.run(arithmetic, self.values, attempt)
        unseen = [y for y in attempt.truth if y.precision is None and holds_floats(y.data) and y.data.any()]
        return not (arithmetic.escaped or unseen)

    def _run_whole(
        self, attempt: Attempt, dtype: np.dtype | None, _: Arithmetic, values: Sequence[Value]
    ) -> list[Value]:
        framework = attempt.framework
        with part(framework.name, "autodiff").allow_float64() if dtype is _DOUBLE else nullcontext():
            arrays = [
                framework.from_numpy(x.data.astype(_widest(own, dtype)), like)
                for x, own, like in zip(values, self._dtypes, attempt.examples, strict=True)
            ]
            arrays = part(framework.name, "interception").copies(attempt.examples, arrays)
            return [Value(to_numpy(y), None) for y in attempt.flat(arrays)]


def _widest(own: np.dtype, dtype: np.dtype | None) -> np.dtype:
    if dtype is None or not is_inexact(own):
        return own
    return np.promote_types(own, dtype) if own.itemsize > 2 else dtype
