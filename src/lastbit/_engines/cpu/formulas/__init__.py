"""Turns a formula's graph into one loop."""
