"""The public surface. Add to public_names.json on purpose, and never take anything out."""

import importlib
import inspect
import json
from pathlib import Path

import pytest

PINNED = json.loads(Path(__file__).with_name("public_names.json").read_bytes())


def arguments(thing):
    """A callable's signature, without its annotations."""
    if not callable(thing):
        return None
    signature = inspect.signature(thing)
    bare = [argument.replace(annotation=argument.empty) for argument in signature.parameters.values()]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def surface(name):
    module = importlib.import_module(name)
    return {public: arguments(getattr(module, public)) for public in module.__all__}


@pytest.mark.parametrize("name", PINNED)
def test_names_and_arguments(name):
    assert surface(name) == PINNED[name]


def test_every_other_module_is_private():
    package = Path(importlib.import_module("lastbit").__file__).parent
    public = {f"lastbit.{path.stem}" for path in package.iterdir() if path.name[0] != "_" and path.name != "py.typed"}
    assert public == set(PINNED) - {"lastbit"}
