"""Exact sums across the ranks of a process group."""
