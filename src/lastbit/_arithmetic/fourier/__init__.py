"""The discrete Fourier transform of one line of numbers. `_torch/mode/operators/fourier.py` states the formula."""
