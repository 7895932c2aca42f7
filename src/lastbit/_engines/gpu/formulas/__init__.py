"""Turns a formula's graph into a kernel."""
