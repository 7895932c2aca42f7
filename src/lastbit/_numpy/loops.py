"""One replaced inner loop of a ufunc, and the kind that Python runs."""

import ctypes
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from .._engines.cpu.float_mode import ieee_mode
from .._engines.cpu.interrupts import followed_by
from .callbacks import callback, give_errors
from .compat import LoopFunction, replace_loop, step_out, stepped_out, take_errors

_COMPILER = "numba", "llvmlite", "ml_dtypes"


class Call(NamedTuple):
    """The addresses with which NumPy calls a loop."""

    pointers: int
    lengths: int
    steps: int
    data: int | None


def words_at(address: int, count: int) -> list[int]:
    return (ctypes.c_ssize_t * count).from_address(address)[:]


_MEMORY = ctypes.c_char * (sys.maxsize - 1)


def view_at(address: int, shape: Sequence[int], steps: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """Steps may be negative, so the buffer is all of memory."""
    return np.ndarray(shape, dtype, _ALL, address - 1, steps)


_ALL = memoryview(_MEMORY.from_address(1))


def _can_load() -> bool:
    """Numba calls NumPy while it loads, and can then be neither imported nor asked to compile."""
    frame = sys._getframe(1)
    while frame := frame.f_back:  # type: ignore[assignment]
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in _COMPILER or (package == "lastbit" and frame.f_code.co_name == "<module>" and frame.f_back):
            return False
    return not sys.is_finalizing()


class Loop(ABC):
    """What stands in for one of NumPy's loops. It loads what it needs at its first call."""

    def __init__(self, ufunc: np.ufunc, types: str) -> None:
        """`types` has the letter of each operand's dtype, the result's last."""
        self.ufunc = ufunc
        self.dtypes = [np.dtype(letter) for letter in types]
        self.stock = ctypes.c_void_p()
        self.installed = False
        self._loaded = False

    @cached_property
    def in_python(self) -> int:
        return callback(LoopFunction, self._enter, self._spoil)

    @property
    def address(self) -> int:
        """Of the C function that NumPy is to call."""
        return self.in_python

    def install(self) -> None:
        self.installed = True
        replace_loop(self.ufunc, self.dtypes, self.address, None if self.stock else self.stock)

    def uninstall(self) -> None:
        """Calls that are under way on other threads may still need `stock`, so it is kept."""
        if self.installed and self.stock.value:
            replace_loop(self.ufunc, self.dtypes, self.stock.value)
        self.installed = False

    @abstractmethod
    def load(self) -> None:
        """Import and compile, while the thread has stepped out."""

    @abstractmethod
    def run(self, call: Call) -> int:
        """Write the results, and return their floating-point errors."""

    def operands(self, call: Call) -> list[np.ndarray]:
        count = len(self.dtypes)
        shape = words_at(call.lengths, 1)
        fields = zip(words_at(call.pointers, count), words_at(call.steps, count), self.dtypes, strict=True)
        return [view_at(address, shape, [step], dtype) for address, step, dtype in fields]

    def run_stock(self, call: Call) -> None:
        LoopFunction(self.stock.value or 0)(*call)

    def _enter(self, *addresses: int) -> None:
        call = Call(*addresses)
        if stepped_out() or not (self._loaded or _can_load()):
            self.run_stock(call)
            return
        errors = take_errors()  # NumPy may call a loop many times, and casts between, before it looks
        with np.errstate(all="ignore"), ieee_mode():
            if not self._loaded:
                outside(self.load)
                self._loaded = True
            take_errors()
            errors |= self.run(call)
        take_errors()
        give_errors(errors)

    def _spoil(self, *addresses: int) -> None:
        self.operands(Call(*addresses))[-1].fill(np.nan)


def outside(work: Callable[[], object]) -> None:
    """Do some work with stock NumPy."""

    def stepped() -> None:
        step_out(True)
        work()

    followed_by(stepped, partial(step_out, stepped_out()))
