"""Sums with error bounds, exact sums, and the statistics that come from them."""
