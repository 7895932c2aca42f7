"""The route for bfloat16: short chains in float32, and then one float64 sum for each result in doubt."""
