"""Keeps a signal's handler from running while weights, state and counts disagree."""

from .._engines.cpu.interrupts import defer_signals

__all__ = ["defer_signals"]
