"""What all the replaced inner loops share."""

import ctypes
import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from traceback import walk_stack
from typing import TypeVar

import numpy as np

from .._engines.cpu.float_mode import ieee_mode
from .._engines.cpu.interrupts import defer_signals, followed_by
from .callbacks import callback, give_errors
from .calls import Call, run_at, view_at, words_at
from .compat import KEY, LoopFunction, address_of, forever, read_key, replace_loop, step_out, stepped_out, take_errors

T = TypeVar("T")

_COMPILER = "numba", "llvmlite", "ml_dtypes"
_GiveErrors = ctypes.CFUNCTYPE(None, ctypes.c_int)

# This makes `weakref` watch for the exit now. Numba's finalizers fail if they are the first, and come during `atexit`.
weakref.finalize(_GiveErrors, int)


def _can_load() -> bool:
    """Numba and its kin call NumPy while they load or compile, and nothing of theirs can be used until they finish."""
    for frame, _ in walk_stack(sys._getframe()):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in _COMPILER or (package == "lastbit" and frame.f_code.co_name == "<module>"):
            return False
    return not sys.is_finalizing()


class Loop(ABC):
    """What stands in for one of NumPy's loops. It loads what it needs at its first call."""

    def __init__(self, ufunc: np.ufunc, types: str) -> None:
        """`types` has the letter of each operand's dtype, the result's last."""
        self.ufunc = ufunc
        self.dtypes = [np.dtype(letter) for letter in types]
        self.stock = ctypes.c_void_p()
        self.compiled = 0
        self._installed = False
        self._loaded = False

    @cached_property
    def in_python(self) -> int:
        return callback(LoopFunction, self._enter, self._spoil)

    @property
    def address(self) -> int:
        """Of the C function that NumPy is to call."""
        return self.compiled or self.in_python

    def install(self) -> None:
        if not self.stock:  # it is kept for ever, as calls under way on other threads may need it
            replace_loop(self.ufunc, self.dtypes, self.address, before=self.stock)
        self._installed = True
        self.publish()

    def uninstall(self) -> None:
        self._installed = False
        self.publish()

    def publish(self) -> None:
        """Give NumPy the loop that it should have, even if another thread changes that meanwhile."""
        given = None
        while given != (wanted := self.address if self._installed else self.stock.value):
            replace_loop(self.ufunc, self.dtypes, given := wanted or 0)

    def link(self, linker: Callable[[int], int], settle: int = 0) -> None:
        """From now on, have NumPy call the machine code that a kernel gives."""
        from .._engines.cpu.ufuncs.entry import Hosts

        hosts = Hosts(
            stock=self.stock.value or 0,
            in_python=self.in_python,
            read_key=address_of(read_key),
            key=KEY,
            take_errors=address_of(take_errors),
            give_errors=callback(_GiveErrors, give_errors, lambda errors: None),
            settle=settle,
        )
        self.compiled = linker(ctypes.addressof(forever((ctypes.c_size_t * len(hosts))(*hosts))))
        self.publish()

    @abstractmethod
    def load(self) -> None:
        """Import and compile, while the thread has stepped out."""

    @abstractmethod
    def run(self, call: Call) -> int:
        """Write the results of a call that reaches Python, and return their floating-point errors."""

    def operands(self, call: Call) -> list[np.ndarray]:
        count = len(self.dtypes)
        shape = words_at(call.lengths, 1)
        fields = zip(words_at(call.pointers, count), words_at(call.steps, count), self.dtypes, strict=True)
        return [view_at(address, shape, [step], dtype) for address, step, dtype in fields]

    def run_stock(self, call: Call) -> int:
        return run_at(self.stock.value or 0, call)

    def _enter(self, *addresses: int) -> None:
        call = Call(*addresses)
        errors = take_errors()  # NumPy may call a loop many times, and casts between, before it looks
        if stepped_out() or not (self._loaded or _can_load()):
            give_errors(errors | self.run_stock(call))
            return
        with np.errstate(all="ignore"):
            work = self._run_in_ieee_mode if self._loaded else self._load_and_run
            errors |= unless_torn_down(partial(work, call), partial(self.run_stock, call))
        take_errors()
        give_errors(errors)

    def _run_in_ieee_mode(self, call: Call) -> int:
        with ieee_mode():
            return self.run(call)

    def _load_and_run(self, call: Call) -> int:
        with ieee_mode(), defer_signals():  # a library cannot be imported again once that was cut short
            outside(self.load)
        self._loaded = True
        return run_at(self.address, call)

    def _spoil(self, *addresses: int) -> None:
        self.operands(Call(*addresses))[-1].fill(np.nan)


def outside(work: Callable[[], T]) -> T:
    """Do some work with stock NumPy."""

    def stepped() -> T:
        step_out(True)
        return work()

    return followed_by(stepped, partial(step_out, stepped_out()))


def unless_torn_down(ours: Callable[[], T], stock: Callable[[], T]) -> T:
    """Destructors may run after `atexit`, when Python imports nothing more. A kernel that is missing then stays so."""
    try:
        return ours()
    except Exception:
        if not sys.is_finalizing():
            raise
        return stock()
