"""The check of a kernel's outputs against a reference, with an allowance for rounding that it derives for each element.

`reference` finds how to run the reference in float64. `allowance` runs it again under `roundings`, which moves each
operation's result at random. `comparison` sets an output beside the spread of those runs, `judge` gives the verdict,
and `patterns` describes a fault.
"""
