"""Short sums over the positions of images: depthwise convolution, pooling and resampling.

A kernel copies a box of sixteen channels into its own memory, with a lane for each channel. There every position is one
vector, so strides, padding and uneven taps are only tables of offsets, and no shape or layout needs another kernel.
"""
