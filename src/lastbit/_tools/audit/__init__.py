"""Measures the installed frameworks against exact results.

Each name in `SECTIONS` is a module here with `run(audit: Audit) -> Section | None`, which is imported only when its
turn comes. It returns None if it has nothing to measure, as when the frameworks that it needs are absent.
"""

from importlib import import_module

from .section import Audit, Section

SECTIONS: list[str] = [
    # One module a line, in the order shown.
    "reductions",
    "growth",
    "order",
    "edges",
    "casts",
    "optimizers",
    "gradients",
]


def run_section(name: str, audit: Audit) -> Section | None:
    """Measure one of `SECTIONS`."""
    return import_module(f"{__name__}.{name}").run(audit)
