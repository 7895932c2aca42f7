"""Recurrent layers and their cells. A layer gives the bits of its cell in a loop, and so can run in chunks."""

from . import layers  # noqa: F401
