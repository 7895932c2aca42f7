"""Whether the reproducible mode gives the stored bits on this machine's CPU and GPUs, and at what cost in time.

It runs each family of the mode's operators but for the collectives, which need several processes, and trains a few
small models. Nothing here needs a network, or any package but torch.
"""

from ..section import Audit, Section


def run(audit: Audit) -> Section | None:
    if "torch" not in audit.frameworks:
        return None
    from .report import measure

    return measure(audit.progress)
