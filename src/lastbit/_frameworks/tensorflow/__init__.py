"""All that lastbit knows of TensorFlow."""
