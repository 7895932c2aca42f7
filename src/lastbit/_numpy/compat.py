"""All that lastbit knows of NumPy's C interface and of CPython's insides, which it reaches through ctypes."""

import ctypes
import gc
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, PYFUNCTYPE, c_char_p, c_int, c_size_t, c_void_p, py_object
from opcode import opmap
from types import FunctionType
from typing import Any, TypeVar

import numpy as np
from numpy._core._multiarray_umath import _UFUNC_API  # type: ignore[import-not-found]

T = TypeVar("T")

LoopFunction = CFUNCTYPE(None, c_void_p, c_void_p, c_void_p, c_void_p)
"""Takes the addresses of the operands' pointers, of the lengths and of the steps, and then NumPy's own data."""


def _python(name: str, result: Any, *arguments: Any) -> Any:
    """A function of its own, since those of `ctypes.pythonapi` are shared with other libraries."""
    return PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def address_of(function: Any) -> int:
    return ctypes.cast(function, c_void_p).value or 0


def forever(thing: T) -> T:
    """Keep an object alive while the interpreter shuts down, as compiled code has its address."""
    _python("Py_IncRef", None, py_object)(thing)
    return thing


# NumPy's table of functions, whose places are part of its binary interface

_TABLE = (c_size_t * 31).from_address(_python("PyCapsule_GetPointer", c_void_p, py_object, c_char_p)(_UFUNC_API, None))
_replace = PYFUNCTYPE(c_int, py_object, c_void_p, c_void_p, c_void_p)(_TABLE[30])  # PyUFunc_ReplaceLoopBySignature
take_errors = PYFUNCTYPE(c_int)(_TABLE[28])  # PyUFunc_getfperr
"""Returns the thread's floating-point errors, and clears them."""


def replace_loop(ufunc: np.ufunc, dtypes: Sequence[np.dtype], loop: int, before: c_void_p | None = None) -> None:
    """The address of the loop that was there goes into `before` in the same step, so that no interrupt can lose it."""
    signature = (c_int * len(dtypes))(*(dtype.num for dtype in dtypes))
    if _replace(ufunc, loop, signature, None if before is None else ctypes.addressof(before)):
        raise RuntimeError(f"NumPy {np.__version__} has changed its loops for {ufunc.__name__}; upgrade lastbit")


# A setting for each thread, which compiled code can read too

KEY: int = _python("PyThread_tss_alloc", c_void_p)()
_python("PyThread_tss_create", c_int, c_void_p)(KEY)
read_key = _python("PyThread_tss_get", c_void_p, c_void_p)
_write_key = _python("PyThread_tss_set", c_int, c_void_p, c_void_p)


def stepped_out() -> bool:
    """Whether the calling thread gets stock NumPy."""
    return bool(read_key(KEY))


def step_out(out: bool) -> bool:
    """Give the calling thread stock NumPy, or stop doing so. Returns the setting before."""
    before = stepped_out()
    _write_key(KEY, int(out))
    return before


# Functions and types

_AFTER_YIELD_FROM = 2


def without_check_on_entry(function: Callable[..., T]) -> Callable[..., T]:
    """Python runs signal handlers as it enters a function, before any `try`. This one leaves that to its first call."""
    assert isinstance(function, FunctionType)
    code = bytearray(function.__code__.co_code)
    code[2 * code[::2].index(opmap["RESUME"]) + 1] = _AFTER_YIELD_FROM
    function.__code__ = function.__code__.replace(co_code=bytes(code))
    return function


_POWER_SLOT = 33  # Py_nb_power
_get_slot = _python("PyType_GetSlot", c_void_p, py_object, c_int)
_modified = _python("PyType_Modified", None, py_object)
_WORD = ctypes.sizeof(c_void_p)


def power_slot(kind: type) -> int:
    """The C function behind `**` for a type. For a class written in Python, it looks for the methods."""
    return int(_get_slot(kind, _POWER_SLOT))


def set_methods(kind: type, methods: dict[str, Any]) -> None:
    """Change some methods of a type written in C."""
    gc.get_referents(vars(kind))[0].update(methods)
    _modified(kind)


def set_power(kind: type, slot: int, methods: dict[str, Any]) -> None:
    """Change `**` for a type written in C."""
    # tp_as_number is the tenth word after an object's header, and nb_power the sixth of that table.
    numbers = c_size_t.from_address(id(kind) + object.__basicsize__ + 10 * _WORD).value
    place = c_size_t.from_address(numbers + 5 * _WORD)
    if place.value != power_slot(kind):
        raise RuntimeError("this Python lays out its types in a new way; upgrade lastbit")
    set_methods(kind, methods)
    place.value = slot
