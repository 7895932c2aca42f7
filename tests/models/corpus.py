"""Model-labelled ports, right and wrong. The limits in `measure.py` were tuned on these."""

from models import convnets, decoders, library_models

CASES = [*decoders.CASES, *convnets.CASES, *library_models.CASES]
