"""NumPy's bit for each floating-point error."""

DIVIDE, OVERFLOW, UNDERFLOW, INVALID = 1, 2, 4, 8
