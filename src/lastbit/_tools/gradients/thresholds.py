"""Relative sizes that several parts of the gradient check go by."""

SINGLE_EPS = 2.0**-23
BFLOAT16_EPS = 2.0**-7

FINER_THAN_16_BITS = 2.0**-16
"""Between the spacings of float32 and float16."""
FINER_THAN_SINGLE = 2.0**-40
"""Between those of float64 and float32."""

COARSEST_ROUNDING = 2.0**-6
"""Two steps of bfloat16. A larger error, noise or stair is not put down to a rounding inside the function."""
LEAST_SLACK = 5e-7
"""Constants and special functions are often good to float32 only, even in float64."""
LEAST_NUDGE = 2.0**-44
"""A smaller move of an input may be lost in the first few operations, even in float64."""
HALF_THE_DIGITS = 1.5
"""A gradient may be off by this many times the square root of the spacing before it is imprecise."""
NOISE_MARGIN = 16
"""Two gradients for the same values may differ by this many times the noise that was measured."""
JUMP_SHARE = 1 / 3
"""An element of a gradient jumps if it changes by this part of itself between neighbouring points."""
