"""Keeps old pickles loading. A pickle names each class by its module, and these private modules have moved."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

# Each module that a stored pickle may name, and the module that holds its classes today.
MOVED = {
    "_compare.report": "_tools.compare.report",
    "_gradients.report": "_tools.gradients.report",
    "_gradients.tools": "_tools.gradients.numerical",
    "optim._explanation": "_tools.explain.report",
    "optim._trace": "_tools.explain.trace",
    "optim._optimizer": "_optimizers.host_optimizer",
    "_arithmetic.dialects.base": "_arithmetic.optimizers.rule",
    **{
        f"_arithmetic.dialects.{dialect}": f"_arithmetic.optimizers.dialects.{dialect}"
        for dialect in ("torch", "tf1", "keras2", "keras3", "optax", "swift")
    },
}


class Importer:
    """Makes a stand-in for an old module, or for a package above one. Python asks it only when it finds no file."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        known = name.startswith("lastbit.") and any(f"lastbit.{old}.".startswith(f"{name}.") for old in MOVED)
        # importlib.abc.Loader, which the type asks for, takes milliseconds to import.
        return ModuleSpec(name, self, is_package=True) if known else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if new := MOVED.get(module.__name__.removeprefix("lastbit.")):
            names = vars(importlib.import_module(f"lastbit.{new}"))
            vars(module).update({name: x for name, x in names.items() if not name.startswith("__")})


sys.meta_path.append(Importer())
