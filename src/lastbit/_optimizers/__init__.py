"""Takes an optimizer's step: checks its tensors, and hands them to the engine for their device."""
