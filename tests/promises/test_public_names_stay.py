"""The public surface may grow, and may never lose or change anything.

Each `public_names.json` is what this file printed, run as a script with the source of a release on the path: commit
6e233e1 for v1, and 9bce100 for v2.
"""

import dataclasses
import importlib
import inspect
import json
from pathlib import Path

import numpy as np
import pytest
from typer.main import get_command

import lastbit as lb
from lastbit._cli import app

MODULES = ("lastbit", *(f"lastbit.{name}" for name in ("math", "testing", "optim", "torch", "jax", "keras")))
PARTS = (*MODULES, "results", "commands")
HERE = Path(__file__).parent
# The defaults that were changed on purpose: each name's old argument, and today's. The changelog explains each.
NEW_DEFAULTS = {
    "lastbit.quantize": {"scale='standard'": "scale=None"},
    "lastbit.jax.low_precision": {"state_dtype='bfloat16'": "state_dtype=None"},
    "lastbit.torch.ExponentialAverage": {"dtype=torch.bfloat16": "dtype=None"},
    "lastbit.torch.LowPrecision": {"state_dtype=torch.bfloat16": "state_dtype=None"},
    "lastbit.torch.low_precision": {"state_dtype=torch.bfloat16": "state_dtype=None"},
    "lastbit.testing.assert_gradients": {"strict=False": "strict=True"},
    "lastbit.testing.assert_outputs": {"strict=False": "strict=True"},
    "lastbit.testing.assert_same_model": {"strict=False": "strict=True"},
}


def arguments(thing):
    """A callable's arguments as written, without annotations: `*` stands before those that need their names."""
    if not callable(thing):
        return None
    bare = [argument.replace(annotation=argument.empty) for argument in inspect.signature(thing).parameters.values()]
    words = [str(argument) for argument in bare]
    kinds = [argument.kind.name for argument in bare]
    if "KEYWORD_ONLY" in kinds and "VAR_POSITIONAL" not in kinds:
        words.insert(kinds.index("KEYWORD_ONLY"), "*")
    if "POSITIONAL_ONLY" in kinds:
        words.insert(kinds.count("POSITIONAL_ONLY"), "/")
    return words


def members(label, kind):
    """The methods, properties and fields that lastbit gives a class."""
    names = {name for base in kind.__mro__ if base.__module__.startswith("lastbit") for name in vars(base)}
    names |= {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    return {f"{label}.{name}": arguments(getattr(kind, name, None)) for name in sorted(names) if name[0] != "_"}


def module_surface(name):
    module, found = importlib.import_module(name), {}
    for public in module.__all__:
        thing = getattr(module, public)
        found[public] = arguments(thing)
        found |= members(public, thing) if isinstance(thing, type) else {}
    return found


def results_surface():
    """The classes that users reach only through results."""
    comparison = lb.compare([1.0], [2.0])
    (row,) = lb.check_gradients(lambda x: 2 * x, [1.0], grad=lambda cotangent, x: cotangent).inputs
    traces = (lb.optim.Trace("sgd", {"learning_rate": 1}, [0], [1], [value], steps=1) for value in (-1, -2))
    (output,) = lb.check_outputs(lambda x: 2 * x, [1.0], reference=lambda x: x + x).outputs
    (layer,) = lb.compare_models(lambda x: 2 * x, lambda x: x + x, [np.ones(4)]).layers
    results = [
        *(comparison, comparison.worst, comparison.first),
        *(row, row.failure, lb.numerical_gradient(lambda x: 2 * x, 1.0)),
        *(lb.optim.explain(*traces).divergence[0], output, layer),
    ]
    return {name: x for result in results for name, x in members(type(result).__name__, type(result)).items()}


def commands_surface():
    root, found = get_command(app), {}
    for name, command in {"lastbit": root, **root.commands}.items():
        positions = [x for x in command.params if x.param_type_name == "argument"]
        for x in command.params:
            facts = f"default {x.default!r}" + ", required" * x.required + ", repeatable" * x.multiple
            found |= {f"{name} {flag}": facts for flag in ([positions.index(x)] if x in positions else x.opts)}
    return found


def surface(part):
    return {"results": results_surface, "commands": commands_surface}.get(part, lambda: module_surface(part))()


def without_additions(today, pinned):
    """Leave out new optional arguments that no old call can reach: those by name only, or after all old positions."""
    if not isinstance(today, list) or not isinstance(pinned, list):
        return today
    star = next((i for i, word in enumerate(today) if word[0] == "*"), len(today))
    by_position, by_name = today[:star], [word for word in today[star:] if word in pinned or "=" not in word]
    while by_position and by_position[-1] not in pinned and "=" in by_position[-1]:
        by_position.pop()
    return by_position + ([] if by_name == ["*"] else by_name)


def pinned_surface(release, part):
    """What a release had, with the defaults that have been changed since."""
    pinned = json.loads((HERE / release / "public_names.json").read_bytes())[part]
    for name, words in pinned.items():
        if changes := NEW_DEFAULTS.get(f"{part}.{name}"):
            pinned[name] = [changes.get(word, word) for word in words]
    return pinned


@pytest.mark.parametrize(
    ("release", "part"), [*(("v1", x) for x in PARTS if x != "lastbit.math"), *(("v2", x) for x in PARTS)]
)
def test_names_arguments_and_flags(release, part):
    today = surface(part)
    pinned = pinned_surface(release, part)
    assert pinned
    assert {name: without_additions(today[name], pinned[name]) for name in pinned if name in today} == pinned


@pytest.mark.parametrize(
    ("today", "kept"),
    [
        (lambda x, axis=0, more=1, *, other=2: 0, True),
        (lambda x, more=1, axis=0: 0, False),
        (lambda x, axis=0, *, needed: 0, False),
        (lambda x, *, axis=0: 0, False),
        (lambda x, /, axis=0: 0, False),
        (lambda x, axis=1: 0, False),
        (lambda x: 0, False),
    ],
)
def test_only_harmless_additions_pass(today, kept):
    assert (without_additions(arguments(today), ["x", "axis=0"]) == ["x", "axis=0"]) == kept


@pytest.mark.parametrize("name", NEW_DEFAULTS)
def test_the_changelog_has_each_new_default(name):
    assert name.rpartition(".")[2] in (HERE.parents[1] / "CHANGELOG.md").read_text(encoding="utf-8")


def test_every_other_module_is_private():
    package = Path(lb.__file__).parent
    public = {f"lastbit.{path.stem}" for path in package.iterdir() if path.name[0] != "_" and path.name != "py.typed"}
    assert public == set(MODULES) - {"lastbit"}


if __name__ == "__main__":
    parts = {part: surface(part) for part in PARTS}
    rows = {
        part: ",\n".join(f"  {json.dumps(name)}: {json.dumps(x)}" for name, x in names.items())
        for part, names in parts.items()
    }
    print("{\n" + ",\n".join(f' "{part}": {{\n{text}\n }}' for part, text in rows.items()) + "\n}")
