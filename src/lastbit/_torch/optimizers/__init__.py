"""The in-place updates behind `lastbit.torch`: from parameters and their state to a kernel on their device."""
