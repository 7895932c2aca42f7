"""The gradient checker: one algorithm on float64 vectors, whatever the framework and dtype.

`user_function` calls the user's code, and `flat_function` makes it a map between vectors at one precision. `search`
looks for disagreements with `finite_differences`, `disagreement` decides if one is real, and `check` gives the verdict.

For a random direction `v`, a random cotangent `u` and a step `h`, it compares these two. All elements move at once, so
a few directions cover a tensor of any size.

    predicted = (grad(fn(x), x, u) * v).sum()
    measured = ((fn(x + h * v) - fn(x - h * v)) * u).sum() / (2 * h)

1. Choose the step. Rounding swamps a small one, and over a large one the function curves or crosses a kink. Steps run
   from the smallest that the dtype can take to half the input's size, and each output keeps the one at which its
   neighbours agree best.
2. Estimate the noise, which is whatever those steps still disagree by. It takes the place of a tolerance, and gives the
   smallest error that a pass claims to have seen. Noisy outputs get small entries in `u`, so that they can't hide the
   others.
3. Find the element, by halving the outputs and the inputs until one of each is left, and measure that pair again.
4. Rule out innocent causes. The difference must remain at smaller steps and at nearby inputs, and no kink, jump or
   rounding inside the function may explain it. Only then is the verdict "fail".
5. Try a wider dtype. If the function accepts one, the steps above run there, and the gradient in the user's dtype is
   compared with that one. Right there but far off here is "imprecise".
6. Vary the cotangent. `u` is negated, and multiplied by up to 2**40 and down to 2**-40 (only up, to 2**10, where
   float16 is involved). A cotangent of ones must give the sum of the gradients of its parts. Strided, transposed and
   expanded cotangents must give what contiguous ones do.
7. Vary inputs that hide faults: a whole array of zeros or ones, as in a fresh layer, or inputs at which a gradient is
   zero or equals `u`. A failure at other values makes the check "inconclusive".

Steps 6 and 7 also run with a reference.
"""
