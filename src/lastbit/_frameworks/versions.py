"""The oldest release of each framework that lastbit works with. An older one costs only its own arrays."""

import re
from importlib import import_module

OLDEST = {"torch": "2.11", "jax": "0.10", "optax": "0.2.9", "tensorflow": "2.19", "keras": "3.10"}


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def too_old(name: str) -> bool:
    """Whether this library, which is imported if need be, is older than lastbit needs."""
    return name in OLDEST and _numbers(import_module(name).__version__) < _numbers(OLDEST[name])


def require(*names: str) -> None:
    for name in filter(too_old, names):
        raise ImportError(
            f"lastbit needs {name} {OLDEST[name]} or later, not {import_module(name).__version__}; "
            f"run `pip install '{name}>={OLDEST[name]}'`",
            name=name,
        )
