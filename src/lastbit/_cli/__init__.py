"""The `lastbit` command: arguments and rendering. `commands` declares each, and a module prints its output."""

from .commands import app, main

__all__ = ["app", "main"]
