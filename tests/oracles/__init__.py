"""Slow, independent references. Nothing here imports lastbit."""
