"""Elementary functions and the softmax family, in up to three passes: float64, pairs of float64, and intervals."""
