"""The gradient checker: one algorithm on float64 vectors, whatever the framework and dtype.

`program` wraps the user's function, and `subject` turns it into a map between vectors at one precision. `ladder` takes
differences. `search` looks for disagreements and `trial` decides whether one is real. `check` gives the verdict.
"""
