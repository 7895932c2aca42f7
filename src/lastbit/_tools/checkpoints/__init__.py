"""Reads, compares, converts and writes checkpoints."""
