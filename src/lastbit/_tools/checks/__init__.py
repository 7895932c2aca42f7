"""What the checks of outputs, gradients and models share."""
