"""All that lastbit knows of NumPy."""
