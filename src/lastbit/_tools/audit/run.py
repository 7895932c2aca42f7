"""Runs the audit's sections, on tensors of its own or on a file's.

Each name in `SECTIONS` is a module here with `run(audit: Audit) -> Section | None`, which is imported only when its
turn comes. It returns None if it has nothing to measure, as when the frameworks that it needs are absent.

With a file, the sections `reductions`, `growth` and `order` use its float tensors in place of seeded ones:

- A tensor keeps its dtype, unless `--dtype` rounds it to another. Formats under 16 bits are widened to float32.
- It is taken as a matrix, its first axis by the rest. `dot` takes its two halves, and `cumsum` runs over all of it and
  is checked at up to 1024 evenly spaced places.
- One of over 2**22 elements is cut across its longer axis into equal blocks of at most that size, which bounds the
  frameworks' temporaries. Each block is measured as a tensor, and named like `embed.weight[0:7022]`.
- Tensors that hold NaN or infinity, and tensor files that can't be read, are named and left out.

Frameworks run eagerly, on their default device. One that fails to import is reported and left out. No advice is given
for an error that prints as 0.50 ULP, which is a correctly rounded result or a near tie that went the other way.
"""

from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

import numpy as np

import lastbit as lb

from ..._arithmetic.formats import FLOATS
from ..checkpoints.cast import target_named
from ..checkpoints.errors import UserError
from ..checkpoints.folders import open_model
from ..checkpoints.selection import FILTERED, Filter
from ..checkpoints.tensor import Tensor
from ..wording import first_few
from .implementations import DTYPES
from .section import Audit, Section, Tensors

# In the order shown.
SECTIONS = (
    "mode",
    "reductions",
    "growth",
    "order",
    "edges",
    "products",
    "functions",
    "casts",
    "optimizers",
    "gradients",
    "formats",
)


def run_section(name: str, audit: Audit) -> Section | None:
    return import_module(f"{__package__}.{name}").run(audit)


def tensor_reader(file: Path, dtype: str | None, wanted: Filter, skipped: dict[str, str], name_all: bool) -> Tensors:
    """Reads the float tensors that have exact sums, and notes the other floats and unread files in `skipped`.

    With `name_all`, for a table that lists each tensor, it also notes integers, empty tensors and unwanted ones.
    """
    target = None if dtype is None else target_named(dtype, "--dtype", DTYPES)
    model = open_model(file, wanted)
    skipped |= {str(name): f"is not read ({why})" for name, why in model.unread_tensor_files.items()}
    floats: dict[str, Tensor] = {}
    unwanted: list[str] = []
    for group in model.sets:
        if group.preferred and group.is_copy():
            skipped[str(group.file)] = f"is a copy of {group.preferred.file}"
            continue
        selected, rest = model.select(group, wanted)
        for key, tensor in selected.items():
            if tensor.dtype.name in FLOATS and tensor.size:
                floats[model.name(group, key)] = tensor
            elif name_all:
                skipped[model.name(group, key)] = f"holds {tensor.dtype.name}" if tensor.size else "is empty"
        skipped |= {item.name: f"is not read ({item.reason})" for item in rest if item.reason != FILTERED}
        unwanted += [item.name for item in rest if item.reason == FILTERED]
    if unwanted and name_all:
        skipped[f"Each of {first_few(unwanted)}" if unwanted[1:] else unwanted[0]] = "fails --include or --exclude"

    def tensors() -> Iterator[tuple[str, np.ndarray]]:
        for name, tensor in floats.items():
            array = tensor.read()
            if target is not None or array.dtype.name not in DTYPES:
                array = lb.cast(array, target or np.float32)
            with np.errstate(invalid="ignore"):
                finite = np.isfinite(array).all()
            if finite:
                yield name, array
            else:
                skipped[name] = f"holds NaN or infinity as {array.dtype.name}"

    if next(tensors(), None) is None:
        filtered = " that pass --include and --exclude" if wanted else ""
        raise UserError(
            f"{file}: has no finite floating-point tensors{filtered}; without FILE, the audit makes its own"
        )
    return tensors
