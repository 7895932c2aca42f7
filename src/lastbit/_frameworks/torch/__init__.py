"""All that lastbit knows of PyTorch."""

from ..versions import require

require("torch")
