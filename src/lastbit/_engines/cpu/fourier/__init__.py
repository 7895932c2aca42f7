"""Fourier transforms. A kernel copies a few lines into its own memory, side by side, and takes all the steps there."""
