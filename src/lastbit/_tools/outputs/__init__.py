"""The check of a kernel's outputs against a reference, with an allowance for rounding that it derives for each element.

`calling` runs the kernel, and `reference` finds how to run the reference in float64. `pairing` matches their results.
`allowance` runs the reference again under `roundings`, which moves each operation's result at random, by as much as
`precision` allows. `comparison` sets an output beside the spread of those runs, or beside its `ties`. `judge` gives
the verdict, with `faults` to weigh an error and `patterns` and `places` to describe it. A pass must then stand at
`other_calls`, and `unmeasured` and `blanks` make sure that the inputs hid nothing.

The method is Monte Carlo arithmetic:

1. The reference runs in float64, for the true result.
2. It runs 24 more times, and each operation's result is moved at random, in proportion to one rounding at the kernel's
   precision. A sum also gets the error of a float32 accumulator that adds in order, and of rounding each term, which
   covers other orders, tiles and splits. Values that come from constants alone, such as RoPE's angles, get float32's
   roundings.
3. An element's allowance is 4.5 to 9 standard deviations of its moves, more for larger outputs, plus one ULP. It is
   wider where a rounding can tip a comparison, and narrower for a 16-bit kernel whose elements are nearly all correctly
   rounded.
4. Rounding errors average out, and a wrong constant doesn't. So a factor, a bias or excess noise can fail an output in
   which no single element would. If a 16-bit kernel rounds just once, a factor far below one rounding shows too, such
   as a variance divided by n − 1.

That makes 27 runs, and a few more if the reference is opaque or in another framework, or if an input is all zeros or
ones. Indices at ties take up to 96 more.
"""
