"""The gradient checker: one algorithm on float64 vectors, whatever the framework and dtype.

`user_function` calls the user's code, and `flat_function` makes it a map between vectors at one precision. `search`
looks for disagreements with `finite_differences`, `disagreement` decides if one is real, and `check` gives the verdict.
"""
