"""What optimizers do alike in every framework: the host optimizer, and keeping a step whole."""
