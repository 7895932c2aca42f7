"""Runs any torch optimizer on float32 copies of 16-bit weights and state."""
