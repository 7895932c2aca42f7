"""All that lastbit knows of PyTorch."""
