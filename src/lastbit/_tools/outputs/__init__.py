"""The check of a kernel's outputs against a reference, with an allowance for rounding that it derives for each element.

`calling` runs the kernel, and `reference` finds how to run the reference in float64. `pairing` matches their results.
`allowance` runs the reference again under `roundings`, which moves each operation's result at random, by as much as
`precision` allows. `comparison` sets an output beside the spread of those runs, or beside its `ties`. `judge` gives
the verdict, with `faults` to weigh an error and `patterns` and `places` to describe it. A pass must then stand at
`other_calls`, and `unmeasured` and `blanks` make sure that the inputs hid nothing.
"""
