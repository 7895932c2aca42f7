"""Files of `torch.save`, read with `weights_only=True`."""

import copy
import pickle
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..._tree import children, leaves
from .arrays import FRAMEWORK

# Pages of a mapped file count as the process's memory, so the file is mapped afresh once this many bytes are read.
_REMAP_BYTES = 1 << 25


class Unsafe(Exception):
    """The file needs more than `weights_only=True` allows. The message says what."""


class TorchFile:
    """The leaves of a file, named by their keys joined with dots.

    Attributes:
        layouts: The dtype and shape of each tensor.
        unreadable: A description of each tensor that has no plain values.
        others: The leaves that are not tensors.
    """

    def __init__(self, path: Path, mapped: bool) -> None:
        self._path, self._mapped, self._touched = path, mapped, 0
        self._load()
        self.layouts: dict[str, tuple[np.dtype, tuple[int, ...]]] = {}
        self.unreadable: dict[str, str] = {}
        self.others: dict[str, Any] = {}
        for name, leaf in self._leaves.items():
            if not isinstance(leaf, torch.Tensor):
                self.others[name] = leaf
            elif leaf.layout != torch.strided or leaf.is_nested or leaf.is_meta:
                self.unreadable[name] = "a sparse, nested or meta tensor"
            elif str(leaf.dtype).removeprefix("torch.") not in np.sctypeDict:
                self.unreadable[name] = f"a {leaf.dtype} tensor"
            else:
                self.layouts[name] = FRAMEWORK.dtype(leaf), tuple(leaf.shape)

    def _load(self) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):
                self._tree = torch.load(self._path, map_location="cpu", weights_only=True, mmap=self._mapped)
        except pickle.UnpicklingError as error:
            found = re.search(r"GLOBAL (\S+)", str(error))
            raise Unsafe(found[1] if found else "more than tensors") from error
        except RuntimeError as error:
            if "TorchScript" in str(error):
                raise Unsafe("a TorchScript program") from error
            raise
        self._leaves: dict[str, Any] = {}
        for keys, leaf in leaves(self._tree):
            if _name(keys) in self._leaves:
                raise Unsafe(f"two entries named {_name(keys)!r}")
            self._leaves[_name(keys)] = leaf

    def array(self, name: str) -> np.ndarray:
        """The values of a tensor, which may be mapped from the file."""
        if self._mapped and self._touched > _REMAP_BYTES:
            self._touched = 0
            self._load()
        self._touched += self._leaves[name].nbytes
        return FRAMEWORK.to_numpy(self._leaves[name])

    def nest(self, arrays: Mapping[str, np.ndarray]) -> Any:
        """What the file holds, with these arrays for its tensors."""

        def rebuild(node: Any, keys: tuple[Any, ...]) -> Any:
            items = children(node)
            if items is None:
                return FRAMEWORK.from_numpy(arrays[_name(keys)]) if _name(keys) in arrays else node
            if not isinstance(node, dict):
                return type(node)([rebuild(child, (*keys, key)) for key, child in items])
            rebuilt = copy.copy(node)  # A state dict carries its modules' versions as an attribute.
            for key, child in items:
                rebuilt[key] = rebuild(child, (*keys, key))
            return rebuilt

        return rebuild(self._tree, ())


def _name(keys: tuple[Any, ...]) -> str:
    return ".".join(map(str, keys)) if keys else "arr_0"


def flat(arrays: Mapping[str, np.ndarray]) -> Any:
    """A state dict of these arrays."""
    return {name: FRAMEWORK.from_numpy(array) for name, array in arrays.items()}


def save(tree: Any, path: Path) -> None:
    with open(path, "wb") as stream:
        try:
            torch.save(tree, stream)
        except RuntimeError as error:
            # When a write fails, torch raises an error of its own while closing the archive.
            raise error.__context__ if isinstance(error.__context__, OSError | KeyboardInterrupt) else error from None
