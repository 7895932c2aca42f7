"""Runs rules as whole-array operations."""
