"""Files of `torch.save`, read with `weights_only=True`."""

import pickle
import re
import warnings
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Mapping
from datetime import date, datetime, timedelta
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from ..._tree import Path as Keys
from ..._tree import map_with_paths, node_of
from .arrays import FRAMEWORK

# Pages of a mapped file count as the process's memory, so the file is mapped afresh once this many bytes are read.
_REMAP_BYTES = 1 << 25
# For the same reason, only the files that were mapped last stay so.
_MAPPED: deque["TorchFile"] = deque(maxlen=4)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_FLOAT4 = "float4_e2m1fn_x2"
_ABSENT = object()

# Python makes paths of its own system only, so those of the other are read as pure paths.
_PATHS = {"PosixPath": PurePosixPath, "WindowsPath": PureWindowsPath, type(Path()).__name__: type(Path())}
_PATHS |= {"PurePosixPath": PurePosixPath, "PureWindowsPath": PureWindowsPath}
_PATH_MODULES = "pathlib", "pathlib._local"  # the second is Python 3.13's

# Plain data, whose constructors run no code of the file's. NumPy's object dtype is not among it.
_PLAIN_DATA: list[Any] = [
    *(Namespace, SimpleNamespace, date, datetime, timedelta, slice),
    *((kind, f"{module}.{name}") for name, kind in _PATHS.items() for module in _PATH_MODULES),
    *(np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bhilqBHILQefdFDSU"}),
    *(
        (function, f"numpy.{core}.multiarray.{name}")
        for name, function in {
            "scalar": np.float32(0).__reduce__()[0],
            "_reconstruct": np.empty(0).__reduce__()[0],
        }.items()
        for core in ("core", "_core")
    ),
]


class UnreadableError(Exception):
    """The file is sound, but can't be read here. The message gives the cause and the next step."""


class Layout(NamedTuple):
    """How a tensor is stored. If it is `packed`, the dtype and shape are of bytes that hold two float4 values each."""

    dtype: np.dtype
    shape: tuple[int, ...]
    fortran: bool = False
    packed: bool = False


class TorchFile:
    """The leaves of a file, named by their keys joined with dots.

    Attributes:
        layouts: Those of its tensors and NumPy arrays.
        unreadable: A description of each tensor that has no plain values.
        others: The leaves that are not tensors.
    """

    def __init__(self, path: Path, mapped: bool) -> None:
        self._path = path
        self._mapped = mapped
        self._touched = 0
        self._loaded: tuple[Any, dict[str, Any]] | None = None
        self.layouts: dict[str, Layout] = {}
        self.unreadable: dict[str, str] = {}
        self.others: dict[str, Any] = {}
        for name, leaf in self._contents()[1].items():
            if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
                self.layouts[name] = Layout(leaf.dtype.newbyteorder("="), leaf.shape)
            elif not isinstance(leaf, torch.Tensor):
                self.others[name] = leaf.tolist() if isinstance(leaf, np.generic | np.ndarray) else leaf
            elif leaf.layout != torch.strided or leaf.is_nested or leaf.is_meta:
                self.unreadable[name] = "a sparse, nested or meta tensor"
            elif (dtype := str(leaf.dtype).removeprefix("torch.")) == _FLOAT4 and leaf.ndim:
                self.layouts[name] = Layout(np.dtype(np.uint8), tuple(leaf.shape), packed=True)
            elif dtype not in np.sctypeDict or not FRAMEWORK.has_dtype(np.dtype(dtype)):
                self.unreadable[name] = f"a {leaf.dtype} tensor"
            else:
                fortran = not leaf.is_contiguous() and _reverse_axes(leaf).is_contiguous()
                self.layouts[name] = Layout(np.dtype(dtype), tuple(leaf.shape), fortran)

    def _contents(self) -> tuple[Any, dict[str, Any]]:
        """The tree, and its leaves by name."""
        if self._loaded is None or (self._mapped and self._touched >= _REMAP_BYTES):
            tree = _load(self._path, self._mapped)
            named = {}

            def record(keys: Keys, leaf: Any) -> Any:
                if _name(keys) in named:
                    raise UnreadableError(f"holds two entries named {_name(keys)!r}; rename one")
                named[_name(keys)] = leaf
                return leaf

            _map(record, tree)
            self._loaded = (tree, named)
            self._touched = 0
            if self._mapped and self not in _MAPPED:
                if len(_MAPPED) == _MAPPED.maxlen:
                    _MAPPED[0].unmap()
                _MAPPED.append(self)
        return self._loaded

    def unmap(self) -> None:
        """Let go of the file, until it is next read."""
        self._loaded = None

    def block(self, name: str, index: tuple[slice, ...], transposed: bool) -> np.ndarray:
        """Part of a tensor, or of its transpose. It may be mapped from the file."""
        leaf = self._contents()[1][name]
        dtype = self.layouts[name].dtype
        if isinstance(leaf, np.ndarray):
            return np.asarray(leaf[index], dtype)
        part = (_reverse_axes(leaf) if transposed else leaf).detach()[index].resolve_conj().resolve_neg()
        self._touched += part.nbytes
        return (part if dtype.itemsize > 8 else part.view(_INTEGERS[dtype.itemsize])).numpy().view(dtype)

    def nest(self, arrays: Mapping[str, Any]) -> Any:
        """What the file holds, with these for its tensors. A NumPy array stays one, if NumPy has its new dtype.

        A tensor of a dict that is not among them is taken out of the dict.
        """

        def replace(keys: Keys, leaf: Any) -> Any:
            if (array := arrays.get(_name(keys))) is None:
                return _ABSENT if _name(keys) in self.layouts else leaf
            return array if isinstance(leaf, np.ndarray) and array.dtype.isbuiltin != 2 else _tensor(array)

        tree = _map(replace, self._contents()[0])
        _remove_absent(tree)
        return tree


def _remove_absent(tree: Any) -> None:
    entries = vars(tree) if isinstance(tree, Namespace | SimpleNamespace) else tree
    if isinstance(entries, dict):
        for key in [key for key, value in entries.items() if value is _ABSENT]:
            del entries[key]
    if node := node_of(entries):
        for _, child in node.items:
            _remove_absent(child)


def _load(path: Path, mapped: bool) -> Any:
    with warnings.catch_warnings(record=True, action="always") as caught, torch.serialization.safe_globals(_PLAIN_DATA):
        try:
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
        except (pickle.UnpicklingError, RuntimeError) as error:
            if cause := _cause(str(error), " ".join(str(warning.message) for warning in caught)):
                raise UnreadableError(cause) from error
            raise


def _cause(error: str, warned: str) -> str | None:
    """Why torch refused a file; None if it is damaged."""
    advice = "and lastbit runs no pickle; save the tensors alone, as a state_dict()"
    if "TorchScript" in error:
        return f"holds a TorchScript program, {advice}"
    if "DTensor" in error:
        return "holds DTensors, which are one rank's shards; save each one's full_tensor()"
    if found := re.search(r"GLOBAL (\S+)|but got <class '(\S+)'>", error):
        return f"holds {found[1] or found[2]}, {advice}"
    if "Unsupported operand" in error and (found := re.search(r"pickle protocol (\d+)", warned)):
        return f"uses pickle protocol {found[1]}, which torch can't read with weights_only; save it with the default, 2"
    if "WeightsUnpickler error" in error and "Unsupported operand" not in error:
        return f"holds more than tensors and plain data, {advice}"
    return None


def _map(function: Callable[[Keys, Any], Any], tree: Any, path: Keys = ()) -> Any:
    """`map_with_paths`, which also enters a Namespace."""

    def visit(keys: Keys, leaf: Any) -> Any:
        return Namespace(**_map(function, vars(leaf), keys)) if isinstance(leaf, Namespace) else function(keys, leaf)

    return map_with_paths(visit, tree, path)


def _name(keys: Keys) -> str:
    return ".".join(map(str, keys)) if keys else "arr_0"


def _reverse_axes(x: Any) -> Any:
    return x.permute(tuple(reversed(range(x.ndim))))


def _tensor(array: Any) -> Any:
    if isinstance(array, torch.Tensor):
        return array
    if array.dtype.isbuiltin == 2:  # A dtype of ml_dtypes, which torch takes only as bits.
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
    return FRAMEWORK.from_numpy(array)


def float4_tensor(packed: np.ndarray) -> Any:
    return torch.from_numpy(packed).view(getattr(torch, _FLOAT4))


def state_dict(arrays: Mapping[str, Any]) -> Any:
    return {name: _tensor(array) for name, array in arrays.items()}


def save(tree: Any, path: Path) -> None:
    with open(path, "wb") as stream:
        try:
            torch.save(tree, stream)
        except RuntimeError as error:
            # When a write fails, torch raises an error of its own while closing the archive.
            raise error.__context__ if isinstance(error.__context__, OSError | KeyboardInterrupt) else error from None
